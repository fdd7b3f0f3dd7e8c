"""What gpucoord asks git about a project. It never changes the user's own repository."""

import os
import re
from collections.abc import Callable, Collection, Iterable

from gpucoord.node_programs.common import commands

TIMEOUT_S = 20
LONGEST_DIFF = 4 * 2**20
CUT_DIFF = b"\n# The rest of this diff is left out, because it is longer than 4 MiB.\n"
# A git hook that submits a job has these variables, and they would point git at another repository or index.
OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
FIELDS_BEFORE_PATH = {"1": 8, "u": 10}  # by the first letter of a line of `git status --porcelain=v2`


class Status:
    """A working tree's commit, and how the tree differs from it. An untracked folder's path ends with a slash."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.commit: str | None = None
        self.branch: str | None = None
        self.changed: list[str] = []
        self.deleted: list[str] = []
        self.untracked: list[str] = []
        for entry in entries:
            if entry.startswith("# branch.oid ") and not entry.endswith("(initial)"):
                self.commit = entry.split(" ", 2)[2]
            elif entry.startswith("# branch.head ") and not entry.endswith("(detached)"):
                self.branch = entry.split(" ", 2)[2]
            elif entry[0] == "?":
                self.untracked.append(entry[2:])
            elif entry[0] in FIELDS_BEFORE_PATH:
                self.changed.append(entry.split(" ", FIELDS_BEFORE_PATH[entry[0]])[-1])
                if "D" in entry[2:4]:
                    self.deleted.append(self.changed[-1])


def start_status(root: str, with_untracked: bool = True) -> Callable[[], Status | None]:
    """Start git, and return a function that waits for its answer. That is None if git cannot read the repository."""
    untracked = "--untracked-files=" + ("normal" if with_untracked else "no")
    flags = ("--porcelain=v2", "-z", "--branch", untracked, "--ignore-submodules=untracked")
    answer = _start(root, "-c", "status.renames=false", "-c", "status.aheadBehind=false", "status", *flags)
    return lambda: Status(entries) if (entries := _split(answer())) else None


def start_index(root: str) -> Callable[[], list[str]]:
    """Start git, and return a function that waits for the mode, hash and path of each tracked file."""
    answer = _start(root, "ls-files", "-z", "--stage")
    return lambda: _split(answer())


def read(root: str, *words: str) -> bytes:
    return _start(root, *words)()


def line(root: str, *words: str) -> str:
    return os.fsdecode(read(root, *words)).rstrip("\n")


def names(root: str, *words: str) -> list[str]:
    return _split(read(root, *words))


def run(root: str, *words: str, given: bytes = b"", env: dict[str, str] | None = None) -> tuple[bytes, str | None]:
    """Run git with this input. Return its output, and its complaint if it failed."""
    import subprocess  # imported here, so that a supervisor starts without it

    try:
        done = subprocess.run(
            ["git", "-C", root, *words], input=given, capture_output=True, env=dict(_environment(), **(env or {}))
        )
    except FileNotFoundError:
        return b"", "git is not installed"
    return done.stdout, done.stderr.decode(errors="replace").strip().partition("\n")[0] if done.returncode else None


def as_input(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))


def ignored_among(root: str, paths: Collection[str]) -> set[str]:
    output = run(root, "check-ignore", "-z", "--stdin", given=as_input(paths))[0] if paths else b""
    return set(_split(output))


def origin(root: str) -> str | None:
    """Return the address of the remote, which experiment trackers record. A password in it is left out."""
    return re.sub(r"^(https?://)[^/]*@", r"\1", line(root, "config", "remote.origin.url")) or None


def diff(root: str, state: Status, new_files: Iterable[str]) -> bytes:
    """Return what has not been committed, in a form that `git apply` takes."""
    flags = ("--no-color", "--no-ext-diff", "--no-textconv", "--submodule=diff", "--src-prefix=a/", "--dst-prefix=b/")
    text = bytearray(read(root, "diff", *flags, state.commit, "--") if state.commit and state.changed else b"")
    for path in sorted(new_files):
        if len(text) <= LONGEST_DIFF:
            text += _diff_of_new_file(root, path)
    return bytes(text if len(text) <= LONGEST_DIFF else text[:LONGEST_DIFF] + CUT_DIFF)


def _diff_of_new_file(root: str, path: str) -> bytes:
    """git would need a process for each file, or a change to the user's index."""
    full = os.path.join(root, path)
    try:
        if os.path.islink(full):
            mode, content = "120000", os.fsencode(os.readlink(full))
        else:
            with open(full, "rb") as file:
                mode, content = "100755" if os.access(full, os.X_OK) else "100644", file.read()
    except OSError:
        return b""
    old, new = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    header = f"diff --git {old} {new}\nnew file mode {mode}\n"
    if b"\0" in content:
        return os.fsencode(f"{header}Binary files /dev/null and {new} differ\n")
    if not content:
        return os.fsencode(header)
    lines, is_whole = content.split(b"\n"), content.endswith(b"\n")
    added = b"".join(b"+" + each + b"\n" for each in (lines[:-1] if is_whole else lines))
    header += f"--- /dev/null\n+++ {new}\n@@ -0,0 +1,{len(lines) - is_whole} @@\n"
    return os.fsencode(header) + added + (b"" if is_whole else b"\\ No newline at end of file\n")


def _quoted(path: str) -> str:
    escaped = re.sub(r'[\x00-\x1f"\\]', lambda found: f"\\{ord(found[0]):03o}", path)
    return f'"{escaped}"' if escaped != path or " " in path else path


def _start(root: str, *words: str) -> Callable[[], bytes]:
    return commands.start(["git", "-C", root, *words], TIMEOUT_S, _environment())


def _split(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def _environment() -> dict[str, str]:
    return dict({name: value for name, value in os.environ.items() if name not in OF_A_HOOK}, GIT_OPTIONAL_LOCKS="0")
