"""The supervisor: runs one tmux window's command, and needs neither tmux nor the coordinator to see it through.

It is a subreaper, so whatever the command starts stays its descendant, however it detaches.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import time
from typing import Any

from . import files, launch, procs, recipes, sweep
from .console import Console
from .files import MAIN, Run
from .joblog import LogWriter

LEFTOVER_GRACE_S = 2  # for a `tee` or an upload to finish after the command has
GO_POLL_S = 0.02
EXIT_RECORD_SIZE = 1024


class Supervisor:
    def __init__(self, run: Run, window: str, listener: socket.socket) -> None:
        self._run, self._window = run, window
        self._lease = run.read("lease.json")
        self._is_job = window == MAIN and not self._lease["shell"]
        self._orders = run.read("orders.json")
        self._log = LogWriter(run, window)
        self._sweep: sweep.Sweep | None = None
        self._outcome = "exited"
        self._ended_at: float | None = None
        self._signals: set[int] = set()
        self._told_over = False

        job = files.read_json(self._lease["job"])
        if job is None and self._is_job:
            raise OSError(f"its job file {self._lease['job']} is gone")
        self._job = job or {}
        self._child, is_foreground = launch.prepare(run, window, self._lease, self._job)
        self.code_changed = launch.changed_code(self._lease, self._job) if self._is_job else None
        self._console = Console(self._child, self._log, listener, self._catch_signals(), is_foreground)
        self._console.follow_pane_size()

    def _catch_signals(self) -> int:
        wakeup, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGWINCH, signal.SIGHUP):
            signal.signal(number, lambda number, _: self._signals.add(number))
        return wakeup

    def see_through(self) -> dict[str, Any]:
        """Run the command to its end, and say how that was."""
        if self._window == MAIN and self._job.get("nodes", 1) > 1:
            self._await_other_nodes()
        stop = self._run.stop_request()
        if stop and not self._run.is_over:
            return {"outcome": "preempted" if stop[0] == "preempted" else "stopped", "is_gone": True}
        if self._window == MAIN and not self._run.claim_start():
            return {"outcome": "broken", "detail": "it has been started before"}
        self._child.start()
        self._reread_orders()
        while not self._is_finished():
            if self._console.pump(self._next_look_s()):
                self._reread_orders()
            self._react()
        self._console.drain()
        is_gone = not (self._sweep and self._sweep.has_survivors)
        if self._is_job:
            self._hand_back(is_gone)
        status = self._child.status
        killer = os.WTERMSIG(status) if status is not None and os.WIFSIGNALED(status) else None
        remarks = []
        if self._is_job and self._sweep and self._sweep.found and self._outcome == "exited":
            remarks.append(f"processes that it left running were stopped: {len(self._sweep.found)}")
        if self._log.lost_bytes:
            remarks.append(f"{self._log.lost_bytes} bytes of its output could not be written to the log")
        return {
            "outcome": self._outcome,
            "exit_code": None if status is None else 128 + killer if killer else os.WEXITSTATUS(status),
            "signal": killer,
            "detail": "; ".join(remarks) or None,
            "is_gone": is_gone,
            "lost_bytes": self._log.lost_bytes,
            "input_read": self._console.input_given - self._child.unread_input(),
        }

    def _await_other_nodes(self) -> None:
        while not (self._orders.get("go") or self._run.stop_request()):
            time.sleep(GO_POLL_S)
            self._orders = self._run.read("orders.json") or self._orders

    def _hand_back(self, is_gone: bool) -> None:
        """One that may come back gives up its claim. Any other's secrets need not wait for the coordinator."""
        job, has_failed = self._job, self._outcome != "exited" or self._child.status != 0
        has_crashed = self._outcome == "exited" and has_failed
        if "starts" in job and (self._outcome == "preempted" or "peers" in job or (job.get("restart") and has_crashed)):
            if is_gone or not job.get("restart"):
                self._run.give_up_claim()
        elif "sweep" not in job and not ("peers" in job and not has_failed):
            with contextlib.suppress(OSError):
                recipes.retire(self._lease["job"], keep_recipe=has_failed)

    def _is_finished(self) -> bool:
        if self._child.all_gone:
            return True
        if self._sweep:
            return self._sweep.is_over
        # What somebody left under nohup is theirs to keep, once the lease has ended without a stop.
        return self._child.status is not None and not self._is_job and self._told_over

    def _next_look_s(self) -> float:
        if self._sweep or (self._ended_at and self._is_job):
            return sweep.STEP_S
        return max(0.0, min(5.0, self._seconds_left()))

    def _seconds_left(self) -> float:
        stop_at = None if self._told_over else self._orders.get("stop_at")
        return float("inf") if stop_at is None else float(stop_at) - time.clock_gettime(time.CLOCK_BOOTTIME)

    def _react(self) -> None:
        signals, self._signals = self._signals, set()
        self._child.reap()
        if signal.SIGWINCH in signals:
            self._console.follow_pane_size()
        if signal.SIGHUP in signals:
            self._console.lose_pane()
            # A job outlives its pane. A shell that nobody can type into is hung up, as tmux would.
            if not self._is_job and not self._sweep:
                self._signal_command(signal.SIGHUP)
        if self._child.status is not None and not self._ended_at:
            self._ended_at = time.monotonic()
            if not self._is_job and not self._is_finished():
                with contextlib.suppress(OSError):
                    self._run.mark(f"{self._window}.closed")
                self._console.close_pane()
                self._reread_orders()
        if self._sweep:
            self._sweep.step()
        elif self._ended_at and self._is_job:
            if time.monotonic() - self._ended_at > LEFTOVER_GRACE_S:
                self._begin_sweep("exited", signal.SIGTERM)
        elif self._seconds_left() <= 0:
            self._reread_orders()  # it may just have been extended
            if self._seconds_left() <= 0 and not self._sweep:
                self._console.announce(f"lease {self._lease['id']} has reached its time limit, and is stopped")
                with contextlib.suppress(OSError):
                    self._run.ask_to_stop("timed_out", signal.SIGTERM)
                self._begin_sweep("timed_out", signal.SIGTERM)

    def _reread_orders(self) -> None:
        try:
            orders, stop, is_over = self._run.read("orders.json"), self._run.stop_request(), self._run.is_over
        except OSError:
            return  # a home on NFS can be away for a while, and the job may not need it
        if orders:
            if orders.get("notice_at") != self._orders.get("notice_at"):
                self._console.announce(orders["notice"])
            self._orders = orders
        if is_over:
            if not self._told_over and not self._is_job:
                self._signal_command(signal.SIGURG)
            self._told_over = True
        elif stop and not self._sweep:
            self._child.reap()
            self._begin_sweep(stop[0] if self._child.status is None else "exited", stop[1])

    def _begin_sweep(self, outcome: str, first_signal: int) -> None:
        self._outcome = outcome
        self._sweep = sweep.Sweep(self._child, first_signal, self._orders["kill_after"])

    def _signal_command(self, number: int) -> None:
        if self._child.pid and self._child.status is None:
            with contextlib.suppress(OSError):
                os.kill(self._child.pid, number)


def main() -> None:
    run = Run(sys.argv[1])
    window = sys.argv[2] if len(sys.argv) > 2 else f"window-{os.getpid()}"
    procs.become_subreaper()
    procs.name_this_process(procs.SUPERVISOR)
    # Somebody must live to record how the job ended.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)

    name = f"gpucoord-window/{os.urandom(12).hex()}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0" + name)
    listener.listen(64)
    # Take the room for the exit record now, because the disk may be full by then.
    pending = run.path(f"{window}.pending")
    files.write(pending, " " * EXIT_RECORD_SIZE)
    record: dict[str, Any] = {}
    try:
        supervisor = Supervisor(run, window, listener)
    except (OSError, ValueError) as error:
        record = {"outcome": "broken", "detail": f"could not start: {error}"[:150]}
    whereabouts = {"process": procs.identify(os.getpid()), "socket": name, "tmux": os.environ.get("TMUX")}
    whereabouts.update(record or {"code_changed": supervisor.code_changed})  # one that is broken never seems to run
    if not run.write(f"{window}.window", whereabouts, replace=False):
        return  # the gate has given up on this start
    record = record or supervisor.see_through()
    with open(pending, "r+") as file:
        json.dump(record, file)
    os.rename(pending, run.path(f"{window}.exit"))
