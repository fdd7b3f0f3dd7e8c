"""Detects idle processes: those that a job left running when it exited, and a job that waits for a key."""

import contextlib
import os
import re
import termios
import time

from gpucoord.node_programs.common import commands, procs
from gpucoord.node_programs.supervisor.child import Child

BUSY_CORES, BUSY_BYTES_A_SECOND = 0.1, 100_000  # a monitor that polls stays below both
IDLE_S = 30
LOOK_EVERY_S = 2
DRIVER_EVERY_S, DRIVER_TIMEOUT_S = 5, 20
MOST_NAMED = 5


class Meter:
    def __init__(self, processes: list[procs.Stat]) -> None:
        self._totals, self._read_at = _totals(processes), time.monotonic()

    def is_busy(self, processes: list[procs.Stat]) -> bool:
        """Return whether the processes have computed, read or written much since the last call."""
        before, seconds = self._totals, time.monotonic() - self._read_at
        self._totals, self._read_at = _totals(processes), time.monotonic()
        cpu_s = sum(total[0] - before.get(pid, (0, 0))[0] for pid, total in self._totals.items())
        moved = sum(total[1] - before.get(pid, (0, 0))[1] for pid, total in self._totals.items())
        return cpu_s >= BUSY_CORES * seconds or moved >= BUSY_BYTES_A_SECOND * seconds


class Leftovers:
    """The processes that still run after a job's command has exited with 0. The job lasts while they are busy."""

    def __init__(self, child: Child, already_idle_s: float = 0) -> None:
        self._child, self.processes = child, child.work()
        self._meter = Meter(self.processes)
        self._workers: set[int] = set()  # the pids that have used a GPU, and their ancestors
        self._looked_at = time.monotonic()
        self._active_at = self._looked_at - already_idle_s
        self._driver_asked_at = self._looked_at - DRIVER_EVERY_S

    def are_done(self) -> bool:
        """Return whether the processes have all ended, or have been idle for IDLE_S."""
        if time.monotonic() - self._looked_at < LOOK_EVERY_S:
            return False
        self.processes = self._child.work()
        if any([self._is_on_a_gpu(), self._meter.is_busy(self.processes)]):  # both calls update their state
            self._active_at = time.monotonic()
        self._looked_at = time.monotonic()
        return not self.processes or self._looked_at - self._active_at >= IDLE_S

    def failure(self, stopped: list[procs.Stat]) -> int | None:
        """Return the wait status of a GPU process that failed by itself. Other processes do not fail the job."""
        ended = self._workers - {stat.pid for stat in stopped}
        return next((status for pid, status in self._child.failed_orphans.items() if pid in ended), None)

    def _is_on_a_gpu(self) -> bool:
        """Ask the driver, because a monitor also has the GPUs open. If the driver does not answer, return True."""
        if not self.processes or time.monotonic() - self._driver_asked_at < DRIVER_EVERY_S:
            return False
        self._driver_asked_at = time.monotonic()
        listing = commands.output_of(["nvidia-smi", "-q", "-x"], DRIVER_TIMEOUT_S)
        if time.monotonic() - self._driver_asked_at >= DRIVER_TIMEOUT_S:
            return True
        parents = {stat.pid: stat.parent for stat in self.processes}
        found = parents.keys() & map(int, re.findall(rb"<pid>(\d+)<", listing))
        for pid in found:
            while pid in parents:
                self._workers.add(pid)
                pid = parents[pid]
        return bool(found)


class Prompt:
    """Notices a job that does nothing but wait for a key."""

    def __init__(self, child: Child) -> None:
        self._child, self._looked_at, self._output_size = child, time.monotonic(), 0
        self._meter: Meter | None = None
        self.is_waiting = False

    def follow(self, output_size: int) -> None:
        if time.monotonic() - self._looked_at < LOOK_EVERY_S:
            return
        has_printed, self._output_size = output_size != self._output_size, output_size
        self._looked_at = time.monotonic()
        if has_printed or not self._is_reading():
            self._meter, self.is_waiting = None, False
        elif self._meter:
            self.is_waiting = not self._meter.is_busy(self._child.work())
        else:
            self._meter = Meter(self._child.work())

    def _is_reading(self) -> bool:
        """A pager or a line editor takes the terminal out of line mode. Any other program blocks in a read."""
        own = self._child.containers.own  # An engine reads its own terminal all the time.
        path = own.terminal_path if own else self._child.terminal_path
        try:
            terminal = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError:
            return False
        try:
            os.read(terminal, 0)  # Linux allows one reader at a time, so this raises if the job is reading
            return not termios.tcgetattr(terminal)[3] & termios.ICANON
        except (OSError, termios.error) as error:
            return isinstance(error, BlockingIOError)
        finally:
            os.close(terminal)


def names_of(processes: list[procs.Stat]) -> str:
    names = list(dict.fromkeys(stat.name for stat in processes))
    shown = ", ".join(names[:MOST_NAMED])
    return f"{shown} and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else shown


def _totals(processes: list[procs.Stat]) -> dict[int, tuple[float, int]]:
    """Return, by pid, the CPU seconds used and the bytes read and written."""
    totals = {}
    for stat in processes:
        moved = 0
        with contextlib.suppress(OSError), open(f"/proc/{stat.pid}/io") as file:
            moved = sum(int(line.split()[1]) for line in file if line.startswith(("rchar", "wchar")))
        totals[stat.pid] = stat.cpu_s, moved
    return totals
