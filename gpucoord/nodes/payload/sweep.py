"""Ending every descendant of this process, and nothing else."""

from __future__ import annotations

import signal
import time

from . import procs
from .child import Child

STEP_S = 0.1
UNKILLABLE_AFTER_S = 10


class Sweep:
    """First `first_signal`; HUP for interactive shells once their jobs are done; KILL after `kill_after`."""

    def __init__(self, child: Child, first_signal: int, kill_after: float) -> None:
        self._child, self._signal, self._kill_after = child, first_signal, kill_after
        self._began = self._stepped = time.monotonic()
        self.found = self._work()
        procs.send_signal(self.found, first_signal, signal.SIGCONT)

    @property
    def has_given_up(self) -> bool:
        """What is stuck in the driver, or is root's, stays. Its GPU will not read clear, so it is not granted."""
        return time.monotonic() - self._began > self._kill_after + UNKILLABLE_AFTER_S

    def step(self) -> None:
        now = time.monotonic()
        if now - self._stepped < STEP_S:
            return
        self._stepped, work = now, self._work()
        if now - self._began >= self._kill_after:
            procs.send_signal(work, signal.SIGKILL)
        elif self._child.status is not None and self._signal != signal.SIGTERM:
            self._signal = signal.SIGTERM  # a script's background children ignore INT
            procs.send_signal(work, signal.SIGTERM)
        elif all(process.is_interactive_shell for process in work):
            # Not sooner: a shell passes HUP on, and would cut short a job that is saving a checkpoint.
            procs.send_signal(work, signal.SIGHUP)

    def _work(self) -> list[procs.Stat]:
        return [process for process in procs.descendants() if process.pid != self._child.leader]
