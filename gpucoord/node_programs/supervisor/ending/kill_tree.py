"""Stops every descendant of the supervisor and the containers that those have started, and no other process."""

import signal
import time

from gpucoord.node_programs.common import procs
from gpucoord.node_programs.containers.stopping import ContainerStop
from gpucoord.node_programs.supervisor.child import Child

STEP_S = 0.1
DRAIN_S = 1  # time for a pipe's reader to pass on the last data that it got
UNKILLABLE_AFTER_S = 10
MOST_SCANS = 10
TORCHRUN_WORKER = "TORCHELASTIC_RUN_ID"


class TreeKiller:
    """Sends `first_signal`, then HUP to interactive shells whose jobs have ended, then KILL after `kill_after`."""

    def __init__(self, child: Child, first_signal: int, kill_after: float) -> None:
        self._child, self._signal, self._kill_after = child, first_signal, kill_after
        self._began = self._stepped = time.monotonic()
        self._scans_with_none = 0
        self._fed_at: dict[str, float] = {}  # when each pipe last had a writer
        self._containers = ContainerStop(child.containers, kill_after)
        self.found, frozen = _pause_all(child, self._containers)
        self._unsignalled = {process.pid for process in self.found}
        due = self._take_those_due(self.found, self._containers.engine_processes(self.found))
        procs.send_signal(due, first_signal)
        # Children resume first. If a parent ended while they were paused, the kernel would send them all HUP.
        woken = {process.pid for process in (*frozen, *due)}
        procs.send_signal([process for process in reversed(self.found) if process.pid in woken], signal.SIGCONT)
        self._containers.step(self.found)

    @property
    def is_over(self) -> bool:
        """A process that is stuck in the driver, or is root's, may stay. Its GPU reads as busy, and is not granted."""
        has_given_up = time.monotonic() - self._began > self._kill_after + UNKILLABLE_AFTER_S
        return has_given_up or (self._scans_with_none > 1 and self._child.status is not None)

    @property
    def has_survivors(self) -> bool:
        """Return whether another user's process still runs. A stuck process with KILL pending never runs again."""
        return self._containers.has_survivors() or (
            not self._child.all_gone and any(procs.belongs_to_other_user(process.pid) for process in self._child.work())
        )

    def step(self) -> None:
        now = time.monotonic()
        if now - self._stepped < STEP_S:
            return
        self._stepped, work = now, self._child.work()
        self._scans_with_none = 0 if work else self._scans_with_none + 1  # one scan can miss a fork
        self._containers.step(work)
        spared = self._containers.engine_processes(work)
        others = [process for process in work if process.pid not in spared]
        if now - self._began >= self._kill_after:
            procs.send_signal(others, signal.SIGKILL)
            return
        if (self._child.status is not None or self._containers.has_ended_command) and self._signal != signal.SIGTERM:
            # A script's background children ignore INT.
            self._signal, self._unsignalled = signal.SIGTERM, {process.pid for process in work}
        procs.send_signal(self._take_those_due(work, spared), self._signal, signal.SIGCONT)
        if all(process.is_interactive_shell for process in others):
            # Not sooner: a shell passes HUP on, and would cut short a job that is saving a checkpoint.
            procs.send_signal(others, signal.SIGHUP)

    def _take_those_due(self, work: list[procs.Stat], spared: set[int]) -> list[procs.Stat]:
        """Return the processes to signal now. A pipeline stops from the left, or a job would die writing to `tee`."""
        now, outputs = time.monotonic(), {procs.open_file(process.pid, fd) for process in work for fd in (1, 2)}
        self._fed_at.update((name, now) for name in outputs if name.startswith("pipe:"))
        pipes = {name for name, at in self._fed_at.items() if now - at < DRAIN_S}
        due = [p for p in work if p.pid in self._unsignalled and procs.open_file(p.pid, 0) not in pipes]
        launchers = _torchruns(work) if due else set()
        due = [process for process in due if process.pid not in launchers and process.pid not in spared]
        self._unsignalled -= {process.pid for process in due}
        return due


def _pause_all(child: Child, containers: ContainerStop) -> tuple[list[procs.Stat], list[procs.Stat]]:
    """Pause the processes, so that none forks before the signal. Return all processes, and those that were paused.

    A shell with job control would take the pause for a Ctrl-Z, so nothing is paused if there is such a shell.
    """
    work = child.work()
    frozen: dict[int, procs.Stat] = {}
    if any(process.is_interactive_shell for process in work):
        return work, []
    containers.hold_parents(work)
    for _ in range(MOST_SCANS):
        spared = containers.engine_processes(work)  # An engine would pass the CONT on to a held parent.
        new = [process for process in work if process.pid not in frozen and process.pid not in spared]
        if not new:
            break
        procs.send_signal(new, signal.SIGSTOP)
        frozen.update((process.pid, process) for process in new)
        work = child.work()
    return work, list(frozen.values())


def _torchruns(work: list[procs.Stat]) -> set[int]:
    """Return the torchruns that have workers. If signalled, some versions kill their workers after only 30 s."""
    workers = {process.pid: process for process in work if TORCHRUN_WORKER in procs.environment(process.pid)}
    return {process.parent for process in workers.values()} - workers.keys()
