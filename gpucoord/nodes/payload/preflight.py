"""What is looked at just before a job starts."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import time

AT_ONCE_S = 1.0  # a job that starts this soon has not waited
PATIENCE_S = 3
CODE = (".py", ".sh", ".yaml", ".yml", ".toml")  # where git cannot say what is code
MOST_NAMED = 3


def is_listening(port: int) -> bool:
    with socket.socket() as line:
        line.settimeout(1)
        return line.connect_ex(("127.0.0.1", port)) == 0


def command_problem(program: str, directory: str, env: dict[str, str]) -> str | None:
    import shutil  # slow to import, and most starts have no use for it

    search = os.pathsep.join(os.path.join(directory, entry) for entry in os.get_exec_path(env))
    beside = os.path.join(directory, program)
    if shutil.which(beside if "/" in program else program, path=search):
        return None
    if os.path.isfile(beside):
        if os.access(beside, os.X_OK):
            return f"{program} is not on the PATH: write ./{program}"
        return f"{program} is not executable: put its interpreter before it, or `chmod +x` it"
    if "=" in program.partition(" ")[0]:
        return "the command starts with a variable: set that with --env NAME=VALUE"
    if " " in program:
        return f"there is no command {program!r}: give its words separately, or use `bash -c '...'`"
    return f"there is no command {program!r}: check its spelling and your PATH"


def changed_code(directory: str, command: list[str], since: float) -> str | None:
    """The files of its git repository, and the scripts that it names, that were modified while it waited."""
    if time.time() - since < AT_ONCE_S:
        return None
    named = [word for word in command if word.endswith(CODE)]
    changed, deadline = set(), time.monotonic() + PATIENCE_S
    for name in (*named, *_code_in_git(directory)):
        with contextlib.suppress(OSError, ValueError):
            if time.monotonic() < deadline and os.stat(os.path.join(directory, name)).st_mtime > since:
                changed.add(os.path.normpath(os.path.join(directory, name)))
    names = sorted(os.path.basename(path)[:64] for path in changed)
    return ", ".join(names[:MOST_NAMED]) + f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED) or None


def _code_in_git(directory: str) -> list[str]:
    words = ["git", "-C", directory, "ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard", ":/"]
    listing = _output_of(words)
    entries = os.fsdecode(listing).split("\0")[:-1]  # a letter, which is ? if it is not tracked, and a path
    return [entry[2:] for entry in entries if entry[0] != "?" or entry.endswith(CODE)]


def _output_of(words: list[str]) -> bytes:
    """As much as comes in time. `subprocess` takes as long to import as git does to run."""
    ours, theirs = os.pipe()
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 2)]
    with open(ours, "rb", buffering=0) as pipe:
        try:
            pid = os.posix_spawnp(words[0], words, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 1), *quiet])
        except OSError:
            return b""
        finally:
            os.close(theirs)
        output, deadline = bytearray(), time.monotonic() + PATIENCE_S
        while select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0] and (chunk := pipe.read(65536)):
            output += chunk
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return bytes(output)
