"""Checks that are made just before a job starts: free ports, and code that changed while the job waited."""

import contextlib
import os
import socket
import time

from gpucoord.node_programs.common.commands import output_of

AT_ONCE_S = 1.0  # a job that starts this soon has not waited
TIMEOUT_S = 3
CODE = (".py", ".sh", ".yaml", ".yml", ".toml")  # untracked files with these endings count as code
MOST_NAMED = 100


def is_listening(port: int) -> bool:
    with socket.socket() as connection:
        connection.settimeout(1)
        return connection.connect_ex(("127.0.0.1", port)) == 0


def free_port() -> int:
    with socket.socket() as connection:
        connection.bind(("127.0.0.1", 0))
        return int(connection.getsockname()[1])


def changed_code(directory: str, command: list[str], since: float) -> list[str]:
    """Return the names of the code files that changed after `since`: those in git, and those in the command."""
    if time.time() - since < AT_ONCE_S:
        return []
    named = [word for word in command if word.endswith(CODE)]
    changed, deadline = set(), time.monotonic() + TIMEOUT_S
    for name in (*named, *_code_in_git(directory)):
        with contextlib.suppress(OSError, ValueError):
            if time.monotonic() < deadline and os.stat(os.path.join(directory, name)).st_mtime > since:
                changed.add(os.path.normpath(os.path.join(directory, name)))
    return sorted(os.path.basename(path)[:64] for path in changed)[:MOST_NAMED]


def _code_in_git(directory: str) -> list[str]:
    words = ["git", "-C", directory, "ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard", ":/"]
    listing = output_of(words, TIMEOUT_S)
    entries = os.fsdecode(listing).split("\0")[:-1]  # each entry is a letter (? for untracked), a space and a path
    return [entry[2:] for entry in entries if entry[0] != "?" or entry.endswith(CODE)]
