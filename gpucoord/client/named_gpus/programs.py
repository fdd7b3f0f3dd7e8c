"""Finds the project's files that a command runs: the programs that it names, and the modules that those import."""

import os
import re
from collections.abc import Iterator, Mapping

from gpucoord.client.named_gpus.shell import what_runs

IMPORT = r"""(?m)^[ \t]*(?:from +([\w.]+) +)?import +(\([^)]*|[\w., *]+)"""
SCRIPTS = (".sh", ".bash", ".env")
MOST_FILES, LARGEST_FILE = 1000, 4 * 2**20


def is_python(path: str, text: str) -> bool:
    return path.endswith(".py") or (text.startswith("#!") and "python" in text.partition("\n")[0])


class Programs:
    def __init__(self, directory: str, env: Mapping[str, str]) -> None:
        self._starts = [directory]  # the folders in which a script may name a file
        search = ["", "src", *filter(None, env.get("PYTHONPATH", "").split(":"))]
        self._search = [os.path.normpath(os.path.join(directory, each)) for each in search]
        self._entries: dict[str, set[str]] = {}

    def reached_from(self, script: str) -> Iterator[tuple[str, str, bool]]:
        """Yield each program's path and text, and whether it is only imported."""
        named, imported, seen = self._named_in(script), list[str](), set[str]()
        for paths in (named, imported):
            for path in paths:
                if path in seen or len(seen) >= MOST_FILES:
                    continue
                seen.add(path)
                if not (text := _read(path)):
                    continue
                yield path, text, paths is imported
                if not is_python(path, text):
                    named += self._named_in(text)
                    continue
                if paths is named and os.path.dirname(path) not in self._search:
                    self._search.append(os.path.dirname(path))
                imported += self._imported_by(path, text)

    def _named_in(self, script: str) -> list[str]:
        script = what_runs(script)
        words, paths = script.translate(dict.fromkeys(b"=;&|()<>'\"`\0", " ")).split(), list[str]()
        for before, word in zip(["", *words], words, strict=False):
            if before == "cd":
                self._starts.append(os.path.join(self._starts[0], os.path.expanduser(word)))
            elif before == "-m":
                paths += self._modules([*self._search, *self._starts], f"{word}.__main__")
            elif word.endswith((".py", *SCRIPTS)) or word.startswith("./"):
                paths += [os.path.normpath(os.path.join(start, os.path.expanduser(word))) for start in self._starts]
        return paths

    def _imported_by(self, path: str, text: str) -> list[str]:
        paths: list[str] = []
        for package, names in re.findall(IMPORT, text):
            absolute = package.lstrip(".")
            dots = len(package) - len(absolute)
            folders = [os.path.normpath(os.path.join(path, *[".."] * dots))] if dots else self._search
            for words in filter(None, map(str.split, names.lstrip("(").split(","))):
                paths += self._modules(folders, f"{absolute}.{words[0]}".lstrip("."))
        return paths

    def _modules(self, folders: list[str], dotted: str) -> Iterator[str]:
        """Yield the files that importing this name runs. Its last part may be a name in a module."""
        for folder in folders:
            for part in dotted.split("."):
                if f"{part}.py" in self._listed(folder):
                    yield f"{folder}/{part}.py"
                if part not in self._listed(folder):
                    break
                folder = f"{folder}/{part}"
                yield f"{folder}/__init__.py"

    def _listed(self, folder: str) -> set[str]:
        if folder not in self._entries:
            try:
                self._entries[folder] = set(os.listdir(folder))
            except OSError:
                self._entries[folder] = set()
        return self._entries[folder]


def _read(path: str) -> str | None:
    """A file without the ending of a program counts only if it starts with #!."""
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                if path.endswith((".py", *SCRIPTS)) or file.peek(2).startswith(b"#!"):
                    return file.read(LARGEST_FILE).decode("utf-8-sig", errors="replace")
    except OSError:
        pass
    return None
