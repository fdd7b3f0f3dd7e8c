"""Finds where a job's own code sets CUDA_VISIBLE_DEVICES, which would take it off the GPUs of its lease.

It reads the command or script, the programs that this names, and the project's modules that those import. `gpu run`
does this for every job, so the module imports little, and looks closely only at files that mention the variable.
"""

import os
import re
from collections.abc import Iterator, Mapping

from gpucoord.common.records import record

VARIABLE = "CUDA_VISIBLE_DEVICES"
FIX = "remove that setting, because the job gets the variable with its own GPUs"
IN_SHELL = rf"""(?m)^(?!\s*(?:echo|printf)\b)[^#\n]*?(?<![\w$]){VARIABLE}=["']?([\d$\{{][^\s;]*)"""
IN_PYTHON = (
    rf"""(?m)^[^#\n]*?(?:\[["']{VARIABLE}["']\] *=(?!=)|putenv\(["']{VARIABLE}["'],"""
    rf"""|env.*?["']{VARIABLE}["']: |["']{VARIABLE}["']: (?=["']\d)"""
    rf"""|[(,] *{VARIABLE}=(?=f?["']|str\()|\b(?:system|run|call|Popen)\(.*?{VARIABLE}=(?=[\d{{%]))(.+)"""
)
SHELL_READS = rf"(?m)^(?!\s*(?:echo|printf)\b)[^#\n]*\$\{{?{VARIABLE}"
IN_A_BRANCH = r"^\n*[ \t]|\bthen\b|&&|\|\|"
PYTHON_READS = (
    rf"""(?m)^(?!.*(?:print|log))[^#\n]*"""
    rf"""(?:(?:get|getenv)\(["']{VARIABLE}|{VARIABLE}["'](?:\](?! *=[^=])| (?:not )?in ))"""
)
FROM_THE_JOB = f"{VARIABLE}|SLURM_(JOB|STEP)_GPUS"  # A value that is made from these has the real numbers.
IMPORT = r"""(?m)^[ \t]*(?:from +([\w.]+) +)?import +(\([^)]*|[\w., *]+)"""
# These have words that look like code, and run none of them. Text that goes into a pipe or a file may be run later.
USAGE_TEXT = r"""(?ms)^[ \t]*cat +(?:>&2 +)?<<-? *["']?(\w+)["']?(?: +>&2)?\s*?\n.*?^\t*\1\r?$"""
ONLY_NAMES_FILES = (
    r"(?m)(?:^|(?<=[;&])|(?<=sh -c ))[ \t]*(?:echo|printf|cat|cp|mv|rsync|tar|git|wc|ls|chmod|ruff|black|mypy) "
    r"[^\n;&|>`(]*(?=$|[;&]|>&2)"
)
LONG_STRING = r"""(?s)#[^\n]*|(\"{3}|'{3}).*?\1|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
SCRIPTS = (".sh", ".bash", ".env")
MOST_FILES, LARGEST_FILE = 1000, 4 * 2**20


@record
class GpuSetting:
    place: str  # in words
    numbers: tuple[int, ...]  # empty if the value is computed
    is_certain: bool  # False if the line may never run: under Python's `if`, or in a function that may not be called

    @property
    def warning(self) -> str:
        return f"the job may set {self.place}. If it does, it can end up on somebody else's GPU"


def settings_in(script: str, directory: str | None, env: Mapping[str, str], name: str = "") -> list[GpuSetting]:
    """`script` is shell text. Without a `directory` on this machine, only that text is read."""
    found, commands = list(_in_shell(script, name)), _what_runs(script)
    for path, text, is_imported in _Programs(directory, env).reached_from(script) if directory else ():
        if not _is_python(path, text):
            commands += "\n" + _what_runs(text)
            found += _in_shell(text, os.path.relpath(path, directory))
        elif VARIABLE in text:
            found += _in_python(_without_docstrings(text), os.path.relpath(path, directory), is_imported, commands)
    is_passed_on = VARIABLE in script and re.search(SHELL_READS, script)  # as in `--gpu $CUDA_VISIBLE_DEVICES`
    return [setting for setting in found if setting.numbers or not is_passed_on]


def _what_runs(script: str) -> str:
    script = _without_usage_text(script)
    script = re.sub(r"(?m)(^|\s)#.*", r"\1", script) if "#" in script else script
    return re.sub(ONLY_NAMES_FILES, "", script)


def _without_usage_text(script: str) -> str:
    return re.sub(USAGE_TEXT, _only_line_ends, script) if "<<" in script else script


def _without_docstrings(python: str) -> str:
    """A long string that starts its line is a docstring, or code that is switched off."""

    def blank(match: re.Match[str]) -> str:
        before = python[python.rfind("\n", 0, match.start()) + 1 : match.start()]
        return _only_line_ends(match) if match[1] and before.strip() in ("", "r") else match[0]

    return re.sub(LONG_STRING, blank, python)


def _only_line_ends(match: re.Match[str]) -> str:
    return "\n" * match[0].count("\n")


def _in_shell(text: str, name: str) -> Iterator[GpuSetting]:
    text = _without_usage_text(text)
    for match in re.finditer(IN_SHELL, text) if VARIABLE in text else ():
        is_computed = re.search("[${]", match[1])
        may_be_own = is_computed or re.search(IN_A_BRANCH, match[0])  # a part of what it was given, or a default
        if not (re.search(FROM_THE_JOB, match[1]) or (may_be_own and re.search(SHELL_READS, text))):
            yield GpuSetting(_place(text, match, name), () if is_computed else _numbers(match[1]), True)
    if VARIABLE in text and "os.environ" in text:  # as after `python -c`
        yield from _in_python(text, name, is_imported=False)


def _in_python(text: str, name: str, is_imported: bool, commands: str = "") -> Iterator[GpuSetting]:
    if is_imported:
        text = re.split(r"(?m)^if __name__ *==", text)[0]
    for match in re.finditer(IN_PYTHON, text):
        value, is_indented = match[1].strip(), match[0][0].isspace()
        literal = re.match(r"""(?:["']|str\()?(\d[\d, ]*)(?:["')] *(?:[,;#)}]|$)|(?<= )\w)""", value)
        if re.match(r"""["'](-1)?["'](?! *\.)""", value) or re.search(FROM_THE_JOB, value):
            continue
        if not (literal and not is_indented) and re.search(PYTHON_READS, text):
            continue  # This code chooses among the GPUs that it was given, or only gives a default.
        numbers = _numbers(literal[1]) if literal else _traced(value, text, commands)
        may_not_run = (is_imported and is_indented) or _may_be_skipped(text[: match.end()], text)
        yield GpuSetting(_place(text, match, name), numbers, not may_not_run)


def _traced(value: str, python: str, commands: str) -> tuple[int, ...]:
    """Return the numbers in a constant such as `GPU`, or in a flag such as `args.gpu`, if they are plain to see."""
    if not (match := re.fullmatch(r"(?:str\()?((?:args|opts?|FLAGS)\.)?(\w+)\)?\s*(?:#.*)?", value)):
        return ()
    name = match[2]
    if not match[1]:
        values = re.findall(rf"(?m)^{name} *= *([^#\n]*)", python)
        if len(re.findall(rf"\b{name} *=(?!=)|(?:def|for) .*\b{name}\b", python)) > 1:
            return ()
    elif re.search(rf"\.{name} *=(?!=)", python):
        return ()
    else:
        flag = "--" + name.replace("_", "[-_]")
        values = re.findall(rf"{flag}[ =]+([^\s;&]+)", commands)
        if f"--{name[0]}" not in commands:  # The flag is not given, not even in short.
            default = rf"""add_argument\(\s*["']{flag}["'],(?!\s*["'])[^()]*?default *= *("[^"]*"|'[^']*'|[^,)]*)"""
            values = re.findall(default, python)
    is_plain = all(re.fullmatch(r"""["']?\d[\d, ]*["']?\s*""", each) for each in values)
    return tuple(dict.fromkeys(_numbers(" ".join(values)))) if is_plain else ()


def _may_be_skipped(python: str, whole_file: str) -> bool:
    """Return whether the last line of this code is in a branch, or in a function that nothing uses.

    A program's `if __name__` is always taken.
    """
    outer = len(python)
    for line in reversed(python.splitlines()):
        code = line.lstrip()
        if code and code[0] not in "#)" and len(line) - len(code) < outer:
            outer = len(line) - len(code)
            if re.match(r"(if|elif|else|except|case)\b(?! __name__)", code):
                return True
            if function := re.match(r"def (\w+)", line):
                is_decorated = re.search(rf"(?m)^[@)].*\n{function[0]}\b", whole_file)
                return not is_decorated and len(re.findall(rf"\b{function[1]}\b", whole_file)) == 1
    return False


def _numbers(value: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d{1,9}", value))


def _place(text: str, match: re.Match[str], name: str) -> str:
    number = text.count("\n", 0, match.end()) + 1
    return f"{VARIABLE} in line {number}" + (f" of {name}" if name else "")


def _is_python(path: str, text: str) -> bool:
    return path.endswith(".py") or (text.startswith("#!") and "python" in text.partition("\n")[0])


class _Programs:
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
                if not _is_python(path, text):
                    named += self._named_in(text)
                    continue
                if paths is named and os.path.dirname(path) not in self._search:
                    self._search.append(os.path.dirname(path))
                imported += self._imported_by(path, text)

    def _named_in(self, script: str) -> list[str]:
        script = _what_runs(script)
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
                    return file.read(LARGEST_FILE).decode(errors="replace")
    except OSError:
        pass
    return None
