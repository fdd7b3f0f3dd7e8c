"""Runs short commands for their output. `subprocess` takes as long to import as git takes to run."""

import os
import select
import signal
import time
from collections.abc import Callable


def start(words: list[str], timeout_s: float, env: dict[str, str] | None = None) -> Callable[[], bytes]:
    """Start a command. Return a function that must be called once, and returns what the command prints in time."""
    ours, theirs = os.pipe()
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 2)]
    actions = [(os.POSIX_SPAWN_DUP2, theirs, 1), *quiet]
    try:
        pid = os.posix_spawnp(words[0], words, env or os.environ, file_actions=actions)
    except OSError:
        os.close(ours)
        return lambda: b""
    finally:
        os.close(theirs)
    return lambda: _read_to_end(pid, ours, timeout_s)


def output_of(words: list[str], timeout_s: float) -> bytes:
    return start(words, timeout_s)()


def _read_to_end(pid: int, fd: int, timeout_s: float) -> bytes:
    output, deadline = bytearray(), time.monotonic() + timeout_s
    with open(fd, "rb", buffering=0) as pipe:
        while select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0] and (chunk := pipe.read(65536)):
            output += chunk
    os.kill(pid, signal.SIGKILL)
    if time.monotonic() < deadline:  # a process stuck in the GPU driver may never end; if it does, it is reaped later
        os.waitpid(pid, 0)
    return bytes(output)
