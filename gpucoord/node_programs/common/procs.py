"""Finds processes and reads facts about them from /proc."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable, Iterable

from gpucoord.node_programs.common.host import boot_id, user_name
from gpucoord.node_programs.common.json_types import Any

SUPERVISOR, COORDINATOR, FORK_SERVER = "gpu-supervisor", "gpu-coordinator", "gpu-fork-server"
PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 15, 36
MARKER = "GPU_LEASE_RUN"  # this variable marks the processes of a job that may be restarted
DEEPEST = 64
CLOCK_BOOTTIME = 7
SHELLS = ("bash", "zsh", "fish", "sh", "dash", "ksh", "tcsh", "csh")


class Stat:
    def __init__(self, pid: int) -> None:
        with open(f"/proc/{pid}/stat", errors="replace") as file:
            head, _, tail = file.read().rpartition(") ")
        fields = tail.split()
        if not fields:
            raise ProcessLookupError(pid)
        self.pid = pid
        self.name = head.partition("(")[2]
        # A process whose first thread has ended shows as a zombie while its other threads work on.
        self.dead = fields[0] in "ZX" and int(fields[17]) <= 1
        self.parent = int(fields[1])
        self.terminal = int(fields[4])  # the device number of its controlling terminal, or 0
        self.started = int(fields[19])
        self.cpu_s = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")  # this includes its reaped children
        self.ignored_signals, self._caught_signals = int(fields[30]), int(fields[31])
        self.arguments_at = [int(field) for field in fields[45:47]]  # the addresses where the arguments begin and end

    @property
    def age_s(self) -> float:
        return uptime() - self.started / os.sysconf("SC_CLK_TCK")

    def catches(self, number: int) -> bool:
        return bool(self._caught_signals >> (number - 1) & 1)

    @property
    def is_shell(self) -> bool:
        """The name is not enough, because a shell that runs a script has the script's name."""
        with contextlib.suppress(OSError):
            return self.name in SHELLS or os.path.basename(os.readlink(f"/proc/{self.pid}/exe")) in SHELLS
        return False

    @property
    def is_interactive_shell(self) -> bool:
        """A shell with job control ignores TTOU. Such a shell also ignores TERM, and exits on HUP."""
        return self.name in SHELLS and bool(self.ignored_signals >> (signal.SIGTTOU - 1) & 1)


def uptime() -> float:
    """Return the seconds since boot. The clock is given by number, because some of conda's Pythons lack its name."""
    return time.clock_gettime(CLOCK_BOOTTIME)


def identify(pid: int) -> str:
    """Return a name for the process that no later process will have, even after a reboot."""
    return f"{boot_id()}:{pid}:{Stat(pid).started}"


def is_alive(identity: str) -> bool:
    boot, pid, started = identity.split(":")
    try:
        stat = Stat(int(pid))
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return boot == boot_id() and belongs_to_other_user(int(pid))  # `hidepid` hides other users' processes
    return boot == boot_id() and stat.started == int(started) and not stat.dead


def belongs_to_other_user(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def origins(pid: int) -> dict[str, Any]:
    """Return the facts that show which lease started a process: its age, its ancestors and its supervisor's token."""
    found: dict[str, Any] = {"lineage": []}
    with contextlib.suppress(OSError):
        stat = Stat(pid)
        found["age_s"] = stat.age_s
        while stat.name != SUPERVISOR and len(found["lineage"]) < DEEPEST:
            found["lineage"].append(stat.pid)
            stat = Stat(stat.parent)  # this raises after process 1
        with open(f"/proc/{stat.pid}/cmdline", errors="replace") as file:
            run = re.search(r"/runs/([0-9a-f]{32})\.", file.read())
        found["token"] = run[1] if run else None
    return found


def owner(pid: int) -> str | None:
    """Return the process's user name, or None if the process has ended or `hidepid` hides it."""
    try:
        with open(f"/proc/{pid}/status", errors="replace") as file:
            return next((user_name(int(line.split()[1])) for line in file if line.startswith("Uid:")), None)
    except OSError:
        return None


def program_name(command_line: str) -> str:
    """Return only the program's name, because the driver may give a whole command line with secrets in it."""
    words = command_line.split()
    return words[0].rsplit("/", 1)[-1][:64] if words else "?"


def everything() -> list[Stat]:
    found = []
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            found.append(Stat(int(entry)))
    return found


def supervisors_of(run_directory: str) -> list[Stat]:
    return [stat for stat in everything() if stat.name == SUPERVISOR and run_directory in command_line(stat.pid)]


def command_line(pid: int) -> list[str]:
    return _strings(f"/proc/{pid}/cmdline")


def environment(pid: int) -> dict[str, str]:
    """Return the variables that the process started with, or {} if it has ended or belongs to another user."""
    return {entry.partition("=")[0]: entry.partition("=")[2] for entry in _strings(f"/proc/{pid}/environ")}


def _strings(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read()).split("\0")[:-1]
    except OSError:
        return []


def descendants(root: int | None = None, skip: Callable[[Stat], bool] = lambda stat: False) -> list[Stat]:
    """Return the live descendants of `root`, or of this process. Leave out each subtree whose top matches `skip`."""
    children: dict[int, list[Stat]] = {}
    for stat in everything():
        if not skip(stat):
            children.setdefault(stat.parent, []).append(stat)
    found = children.pop(root or os.getpid(), [])
    for stat in found:  # the list grows during the loop
        found.extend(children.pop(stat.pid, []))
    return [stat for stat in found if not stat.dead]


def any_marked(value: str) -> bool:
    """Return whether any process has this MARKER. This finds a job's processes after their supervisor has died."""
    return any(environment(stat.pid).get(MARKER) == value for stat in everything())


def open_file(pid: int, fd: int | str) -> str:
    """Return what a process has open as that descriptor, such as `pipe:[123]`, or "" if that is unknown."""
    try:
        return os.readlink(f"/proc/{pid}/fd/{fd}")
    except OSError:
        return ""


def name_this_process(name: str) -> None:
    """Rename this process, so that a `pkill python` that is meant for a job does not kill it."""
    libc().prctl(PR_SET_NAME, name.encode(), 0, 0, 0)


def set_command_line(words: list[str]) -> None:
    """Change what `ps` shows for this process. Raise OSError if that fails, or the words need more room than it has."""
    start, end = Stat(os.getpid()).arguments_at
    shown = b"".join(os.fsencode(word) + b"\0" for word in words)
    if len(shown) > end - start:
        raise OSError("the command line is too long")
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), shown.ljust(end - start, b"\0"), start)


def become_subreaper() -> None:
    libc().prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def libc() -> Any:
    import ctypes  # imported here, because it is slow to load and most commands do not need it

    return ctypes.CDLL(None)


def send_signal(processes: Iterable[Stat], *signals: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            for number in signals:
                os.kill(process.pid, number)
