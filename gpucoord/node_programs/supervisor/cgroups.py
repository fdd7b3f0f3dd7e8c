"""What a supervisor needs to know about cgroups, and the kernel's count of the processes that it has killed for RAM."""

import contextlib
import os
import re

ROOT, PROC = "/sys/fs/cgroup", "/proc"
# Every start needs these, and a forked supervisor then finds them compiled.
MEMORY_V1, V2 = re.compile(r"(?m)^\d+:memory:(.*)"), re.compile(r"(?m)^0::(.*)")
OOM_KILLS = re.compile(r"(?m)^oom_kill (\d+)")


def of(pid: int | str) -> str | None:
    """Return the process's cgroup of version 2, or None if it has none."""
    found = V2.search(_read(f"{PROC}/{pid}/cgroup"))
    return found[1] if found else None


def setting(cgroup: str, name: str) -> str:
    return _read(f"{ROOT}{cgroup}/{name}").strip()


def join_that_of(pid: int) -> None:
    if (wanted := of(pid)) and wanted != of("self"):
        with contextlib.suppress(OSError), open(f"{ROOT}{wanted}/cgroup.procs", "r+") as members:
            members.write(str(os.getpid()))


def oom_file_of(pid: int) -> str | None:
    """Return the file that counts the OOM kills in the process's cgroup, of version 1 or 2."""
    text = _read(f"{PROC}/{pid}/cgroup")
    if found := MEMORY_V1.search(text):
        return f"{ROOT}/memory{found[1]}/memory.oom_control"
    return f"{ROOT}{found[1]}/memory.events" if (found := V2.search(text)) else None


def oom_kills_in(path: str) -> int | None:
    """Linux has counted OOM kills since 4.13."""
    found = OOM_KILLS.search(_read(path))
    return int(found[1]) if found else None


def oom_kills_on_node() -> int | None:
    return oom_kills_in(f"{PROC}/vmstat")


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""
