"""Watches leases, so that the gate can report how they end. A lease is reported as lost only when there is proof."""

import contextlib
import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from gpucoord.node_programs.common import files, host, procs
from gpucoord.node_programs.common.files import MAIN, Run
from gpucoord.node_programs.common.json_types import Report, WindowFile

HANG_UP_S = 5  # how long the processes of a killed supervisor get to end from the HUP signal
QUICKEST_POLL_S = 0.005
DELETED: Report = {"outcome": "lost", "detail": "its files on the node were deleted"}


class Watch(ABC):
    connection: socket.socket | None = None  # becomes readable when there may be a report; without one, poll
    poll_s = 0.5
    outlives_lease = False  # whether the gate keeps watching after the coordinator has ended the lease

    @abstractmethod
    def check(self) -> Report | None:
        """Return a report for the coordinator, if something has changed."""


class HolderWatch(Watch):
    """Watches a lease that ends when somebody's shell or notebook ends."""

    def __init__(self, identity: str) -> None:
        procs.is_alive(identity)  # this raises now if the identity is malformed
        self._identity = identity

    def check(self) -> Report | None:
        return None if procs.is_alive(self._identity) else {"outcome": "exited"}


class SessionWatch(Watch):
    """Watches a lease that has a supervisor. Until the supervisor starts, `failure` says whether it never will."""

    poll_s = QUICKEST_POLL_S
    outlives_lease = True

    def __init__(self, run: Run, failure: Callable[[], Report | None] = lambda: {"outcome": "unstarted"}) -> None:
        self._run, self._failure = run, failure
        self._last_report: Report | None = None
        self._lost_at, self._began = 0.0, time.monotonic()

    def check(self) -> Report | None:
        self.close()
        main: WindowFile | None = self._run.read(f"{MAIN}.window")
        if main is None:
            # On a busy node a start is slow, and polling for it should not make it slower.
            self.poll_s = min(max(QUICKEST_POLL_S, (time.monotonic() - self._began) / 5), Watch.poll_s)
            report = DELETED if self._last_report else self._failure()
            if report and self._run.restore_files():
                return self.check()
            return report if report and (self._last_report or self._prevent_start(report)) else None
        if "outcome" in main:
            return main
        window = self._window_that_keeps_lease()
        if window is None:
            return self._ending(main)
        self.connection = self._run.connect(window)
        if self._window_that_keeps_lease() != window:  # the window closed while we connected, so nothing will wake us
            return self.check()
        self.poll_s = Watch.poll_s if self._last_report else self.poll_s
        awaits_input = self._run.status(MAIN).get("awaits_input", False)
        running: Report = {"outcome": "running", "code_changed": _changes(main), "awaits_input": awaits_input}
        if self._run.has(files.OVER_RAM):
            running["was_over_ram"] = True
        previous, self._last_report = self._last_report, running
        return None if previous == running else running

    def close(self) -> None:
        if self.connection:
            self.connection.close()
            self.connection = None

    def _prevent_start(self, report: Report) -> bool:
        """Write the main window's file, so that a late supervisor starts nothing. Return False if one was quicker."""
        try:
            files.make_private_dir(self._run.directory)
            return self._run.write(f"{MAIN}.window", report, replace=False)
        except OSError:
            return True  # a supervisor cannot write here either

    def _window_that_keeps_lease(self) -> str | None:
        """A job's lease ends with the job, and a reservation with its last shell. A stop waits for every process."""
        run = self._run
        live = run.live_windows()
        if run.is_over or not (run.lease().get("shell") or run.stop_request()):
            live = [window for window in live if window == MAIN]
        if not run.stop_request():
            live = [window for window in live if not run.has(f"{window}.closed")]
        return live[0] if live else None

    def _ending(self, main: WindowFile) -> Report | None:
        run = self._run
        stop, record = run.stop_request(), run.exit_record(MAIN)
        with contextlib.suppress(OSError):
            run.mark_over()
        if not record and not run.has(f"{MAIN}.closed"):
            return self._loss(rebooted=not main.get("process", "").startswith(host.boot_id()))
        outcome = record.get("outcome", "exited")
        if run.lease().get("shell") and outcome != "broken":
            outcome = stop[0] if stop else "exited"  # a reservation's first window may have closed long ago
        ends = [run.path(name) for name in os.listdir(run.directory) if name.endswith((".exit", ".closed"))]
        return {
            "outcome": outcome,
            "exit_code": record.get("exit_code"),
            "signal": record.get("signal"),
            "detail": record.get("detail"),
            "is_gone": record.get("is_gone"),
            "fault": record.get("fault"),
            "cause": record.get("cause"),
            "code_changed": _changes(main),
            "seconds_ago": max(0.0, time.time() - max(map(os.path.getmtime, ends))),
        }

    def _loss(self, rebooted: bool) -> Report | None:
        """Report a dead supervisor. For a job that may restart, return None while its processes may still end."""
        run = self._run
        report: Report = {"outcome": "lost", "detail": "the node rebooted" if rebooted else "its supervisor was killed"}
        with contextlib.suppress(OSError, ValueError, KeyError):
            if (files.read_job(run.lease()["job"]) or {}).get("restart"):
                self._lost_at = self._lost_at or time.monotonic()
                if procs.any_marked(os.path.basename(run.directory)):
                    self.poll_s = Watch.poll_s
                    return report if time.monotonic() - self._lost_at > HANG_UP_S else None
                run.give_up_claim()
                report["is_gone"] = True
        return report


def _changes(main: WindowFile) -> str | None:
    """Say how many files changed while the job waited. Their names are private, and stay on the node."""
    count = len(main.get("changed_files", ()))
    return f"{count} {'file' if count == 1 else 'files'}" if count else None
