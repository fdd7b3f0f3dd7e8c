"""Ending every descendant of this process, and nothing else."""

from __future__ import annotations

import signal
import time

from . import procs
from .child import Child

STEP_S = 0.1
DRAIN_S = 1  # for a reader to pass on the last that was written to it
UNKILLABLE_AFTER_S = 10


class Sweep:
    """First `first_signal`; HUP for interactive shells once their jobs are done; KILL after `kill_after`."""

    def __init__(self, child: Child, first_signal: int, kill_after: float) -> None:
        self._child, self._signal, self._kill_after = child, first_signal, kill_after
        self._began = self._stepped = time.monotonic()
        self._scans_with_none = 0
        self._fed_at: dict[str, float] = {}  # when each pipe last had a writer
        self.found = _work(child)
        self._unsignalled = {process.pid for process in self.found}
        self._signal_those_due(self.found)

    @property
    def is_over(self) -> bool:
        """What is stuck in the driver, or is root's, stays. Its GPU will not read clear, so it is not granted."""
        has_given_up = time.monotonic() - self._began > self._kill_after + UNKILLABLE_AFTER_S
        return has_given_up or (self._scans_with_none > 1 and self._child.status is not None)

    @property
    def has_survivors(self) -> bool:
        """One that is stuck with KILL pending will never run again. One that we may not signal goes on."""
        return not self._child.all_gone and any(procs.is_anothers(process.pid) for process in _work(self._child))

    def step(self) -> None:
        now = time.monotonic()
        if now - self._stepped < STEP_S:
            return
        self._stepped, work = now, _work(self._child)
        self._scans_with_none = 0 if work else self._scans_with_none + 1  # one scan can miss a fork
        if now - self._began >= self._kill_after:
            procs.send_signal(work, signal.SIGKILL)
            return
        if self._child.status is not None and self._signal != signal.SIGTERM:
            # A script's background children ignore INT.
            self._signal, self._unsignalled = signal.SIGTERM, {process.pid for process in work}
        self._signal_those_due(work)
        if all(process.is_interactive_shell for process in work):
            # Not sooner: a shell passes HUP on, and would cut short a job that is saving a checkpoint.
            procs.send_signal(work, signal.SIGHUP)

    def _signal_those_due(self, work: list[procs.Stat]) -> None:
        """A pipeline is stopped from the left: without its `tee`, a job would die of its first last word."""
        now, outputs = time.monotonic(), {procs.open_file(process.pid, fd) for process in work for fd in (1, 2)}
        self._fed_at.update((name, now) for name in outputs if name.startswith("pipe:"))
        pipes = {name for name, at in self._fed_at.items() if now - at < DRAIN_S}
        due = [p for p in work if p.pid in self._unsignalled and procs.open_file(p.pid, 0) not in pipes]
        self._unsignalled -= {process.pid for process in due}
        procs.send_signal(due, self._signal, signal.SIGCONT)


def _work(child: Child) -> list[procs.Stat]:
    """A coordinator that was restarted from a lease's shell serves everybody, and is not the lease's."""
    found = procs.descendants(spare=lambda process: process.name == procs.COORDINATOR)
    return [process for process in found if process.pid != child.leader]
