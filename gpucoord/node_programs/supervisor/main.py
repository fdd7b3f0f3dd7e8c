"""The supervisor runs the command of one tmux window to its end, even if tmux or the coordinator dies.

It is a subreaper, so every process that the command starts stays its descendant, even one that detaches.
"""

import contextlib
import os
import signal
import socket
import sys
import time

from gpucoord.node_programs.common import files, json_types, procs, wire
from gpucoord.node_programs.common.files import MAIN, Run
from gpucoord.node_programs.jobs import recipes, unix_groups
from gpucoord.node_programs.jobs.joblog import LogWriter, remark
from gpucoord.node_programs.supervisor import fork_server, launch, shells
from gpucoord.node_programs.supervisor.batch import batch_programs, batch_script
from gpucoord.node_programs.supervisor.console import Console
from gpucoord.node_programs.supervisor.ending import activity, kill_tree
from gpucoord.node_programs.supervisor.ending.failure import Diagnosis
from gpucoord.node_programs.supervisor.host_limits import HostLimits
from gpucoord.node_programs.supervisor.job_folder import JobFolder
from gpucoord.node_programs.supervisor.output_watch import OutputWatch
from gpucoord.node_programs.supervisor.window_files import WindowFiles

AFTER_FAILURE_S = 2  # time for a `tee` or an upload to finish after the command has failed
GO_POLL_S = 0.02
FILES_EVERY_S = 1
LONGEST_WAIT_S = 2.5
COMING_BACK = ("preempted", "requeued")
FATAL_SIGNALS = (signal.SIGILL, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGKILL, signal.SIGSEGV)
TERM_FOR_ALL = "all its processes were sent TERM, as at a shutdown or a logout"


class Supervisor:
    def __init__(self, run: Run, window: str, own_files: WindowFiles, listener: socket.socket) -> None:
        self._run, self._window, self._files = run, window, own_files
        self._lease, self._orders = run.lease(), run.orders()
        self._is_job = window == MAIN and not self._lease["shell"]
        self.log = LogWriter(run, window)
        self._killer: kill_tree.TreeKiller | None = None
        self._stop: json_types.StopRequest | None = None
        self._leftovers: activity.Leftovers | None = None
        self._outcome: json_types.Outcome = "exited"
        self._status: json_types.StatusFile = {}
        self._ended_at: float | None = None
        self._files_seen_at = time.monotonic()
        self._signals: set[int] = set()
        self._knows_lease_is_over = self._is_hung_up = False
        job = files.read_job(self._lease["job"])
        if job is None and self._is_job:
            raise launch.CannotStart("its job file is not there")
        self._job = job or {}
        self.folder = JobFolder(run, self._job, self.log)
        kill_after = self._orders["kill_after"]
        try:
            self._child, is_foreground, self._script = launch.prepare(
                run, window, self._lease, self._job, kill_after, self.folder.enter
            )
        except BaseException:
            self.folder.leave()
            raise
        self.changed_files = launch.changed_code(self._lease, self._job) if self._is_job else []
        self._limits = HostLimits(run, self._lease, self._child)
        self._diagnosis = Diagnosis(self.log.recent, self._job.get("directory", "."), "peers" in self._job)
        self._batch = None
        if self._script:
            # This is imported here, so that other jobs start without it.
            from gpucoord.node_programs.supervisor.batch.batch_signals import BatchSignals

            self._batch = BatchSignals(run, self._job, self._child)
        self._outputs: OutputWatch | None = None
        self._prompt = activity.Prompt(self._child)
        self._console = Console(self._child, self.log, listener, self._catch_signals(), is_foreground)
        self._console.follow_pane_size()

    def remark(self, text: str) -> None:
        self.log.write(*remark(self._job, text))

    def _tell_owner(self, text: str) -> None:
        """A job's owner reads its log, and a reservation's owner reads its terminal."""
        if self._is_job:
            self.remark(text)
        else:
            self._console.announce(text)
        self._console.wake_clients()

    def _catch_signals(self) -> int:
        wakeup, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGWINCH, signal.SIGHUP):
            signal.signal(number, lambda number, _: self._signals.add(number))
        return wakeup

    def run_to_end(self) -> json_types.Ending:
        """Run the command to its end, and return the exit record."""
        if self._window == MAIN and self._job.get("nodes", 1) > 1:
            self._await_other_nodes()
        problem = self._batch and self._batch.steps.open()
        stop = self._run.stop_request()
        if stop and not self._run.is_over:
            return {"outcome": stop[0] if stop[0] in COMING_BACK else "stopped", "is_gone": True}
        if problem:
            return {"outcome": "broken", "detail": problem}
        try:
            if self._window == MAIN and not self._run.claim_start():
                return {"outcome": "broken", "detail": "it has been started before"}
            if self._script:
                self._script.begin()
            self._child.start(self._limits.apply)
        except OSError as error:
            self._run.give_up_claim()
            return _failure(error)
        if self._is_job and "sweep" in self._job:
            self._outputs = OutputWatch(self._run, self._child, self._job["directory"])
        for text in self._limits.remarks:
            self._tell_owner(text)
        if self._batch:
            self._batch.steps.serve()
        self.folder.watch()
        self._child.containers.watch()
        self._reread_orders()
        while not self._is_finished():
            if self._console.pump(self._next_check_s()):
                self._reread_orders()
            self._react()
        self._console.drain()
        if self._batch and self._batch.steps.asked_for:  # This counts even if the script has exited at once after it.
            self._outcome = self._batch.steps.asked_for
        if self._script:
            self._console.copy(self._script.last_output())
            self._script.conclude(self._lease["id"], self._outcome)
            self._console.copy(self._script.new_output())
            if self._script.lacks_module:
                self.remark(batch_script.MODULE_HINT)
        self._child.containers.remove_own()
        self.folder.leave()
        self._restore_files()
        record = self._conclude()
        record.update(self._diagnosis.conclude(record) if self._is_job else {})
        return record

    def _await_other_nodes(self) -> None:
        while not (self._orders.get("go") or self._run.stop_request()):
            time.sleep(GO_POLL_S)
            self._orders = self._run.orders() or self._orders

    def _conclude(self) -> json_types.ExitRecord:
        status, remarks = self._child.status, []
        if self._is_job and self._outcome == "exited" and status == 0:
            if self._child.was_told_to_end:
                self._outcome, remarks = "lost", [TERM_FOR_ALL]
            elif self._console.last_key_was_ctrl_c:  # nothing was typed after it, so it did not just cancel a prompt
                self._outcome = "stopped"
            elif self._leftovers and (failure := self._leftovers.failure(self._killer.found if self._killer else [])):
                status, remarks = failure, ["what it left running on the GPUs failed"]
        if self._is_job and self._killer and self._killer.found and self._outcome == "exited":
            why = f"was idle for {activity.IDLE_S}s, and " if self._leftovers else ""
            remarks.append(f"what it left running {why}was stopped: {activity.names_of(self._killer.found)}")
        if self.log.lost_bytes:
            remarks.append(f"{self.log.lost_bytes} bytes of its output could not be written to the log")
        is_gone = not (self._child.containers.has_own_left or (self._killer and self._killer.has_survivors))
        if self._is_job:
            self._release_job_file(is_gone, has_failed=self._outcome != "exited" or status != 0)
        killer = exit_code = None
        if status is not None:
            killer = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
            exit_code = 128 + killer if killer else os.WEXITSTATUS(status)
            if self._child.containers.own and exit_code - 128 in FATAL_SIGNALS:  # An engine turns a signal into a code.
                killer = exit_code - 128
        return {
            "outcome": self._outcome,
            "exit_code": exit_code,
            "signal": killer,
            "detail": "; ".join(remarks) or None,
            "is_gone": is_gone,
            "lost_bytes": self.log.lost_bytes,
            "input_read": self._console.input_given - self._child.unread_input(),
        }

    def _release_job_file(self, is_gone: bool, has_failed: bool) -> None:
        """Give up the start claim if the job may start again. Otherwise remove its secrets from the disk at once."""
        job = self._job
        has_crashed = self._outcome in ("exited", "lost") and has_failed
        may_follow_peer = "peers" in job and not self._script  # A batch job comes back only if its script's node says.
        if "starts" in job and (
            self._outcome in COMING_BACK or may_follow_peer or (job.get("restart") and has_crashed)
        ):
            if is_gone or not job.get("restart"):
                self._run.give_up_claim()
        elif "sweep" not in job:
            with contextlib.suppress(OSError):
                recipes.retire(self._lease["job"], keep_recipe=True)

    def _is_finished(self) -> bool:
        if self._child.all_gone:
            return True
        if self._killer:
            return self._killer.is_over
        # If the lease ended without a stop, processes that the user left under nohup may keep running.
        return self._child.status is not None and not self._is_job and self._knows_lease_is_over

    def _next_check_s(self) -> float:
        if self._killer or (self._ended_at and self._is_job and not self._leftovers):
            return kill_tree.STEP_S
        outputs = self._outputs if self._child.status is None else None
        next_look_s = outputs.seconds_to_next_look if outputs else LONGEST_WAIT_S
        longest_s = batch_script.LOOK_EVERY_S if self._script else LONGEST_WAIT_S
        return max(0.0, min(longest_s, next_look_s, self._seconds_left()))

    def _seconds_left(self) -> float:
        stop_at = None if self._knows_lease_is_over else self._orders.get("stop_at")
        return float("inf") if stop_at is None else float(stop_at) - procs.uptime()

    def _react(self) -> None:
        signals, self._signals = self._signals, set()
        self._child.reap()
        if self._script:
            self._console.copy(self._script.new_output())
        # The cgroup of an engine's command says nothing about its container.
        self._diagnosis.follow(
            0 if self._child.containers.own else self._child.pid, is_being_stopped=bool(self._killer)
        )
        if signal.SIGWINCH in signals:
            self._console.follow_pane_size()
        if signal.SIGWINCH in signals or time.monotonic() - self._files_seen_at >= FILES_EVERY_S:
            self._restore_files()
        if signal.SIGHUP in signals:
            self._console.lose_pane()
        if not self._killer and (warning := self._limits.follow()):
            with contextlib.suppress(OSError):
                self._run.mark(files.OVER_RAM)
            (self._script.remark if self._script else self._tell_owner)(warning)
        if self._batch and not self._killer:
            self._batch.follow(self._orders)
        if self._killer:
            self._killer.step()
        elif self._seconds_left() <= 0:
            self._stop_at_limit()
        elif self._is_job and not self._child.all_gone:
            self._follow_job()
        if not self._is_job:
            self._follow_shell()

    def _stop_at_limit(self) -> None:
        self._reread_orders()  # the limit may just have been extended
        if self._seconds_left() <= 0 and not self._killer and not self._child.all_gone:
            self._console.announce(f"lease {self._lease['id']} has reached its time limit, and is stopped")
            with contextlib.suppress(OSError):
                self._run.ask_to_stop("timed_out", signal.SIGTERM)
            self._begin_stop(("timed_out", signal.SIGTERM))

    def _follow_job(self) -> None:
        if self._child.status is None:
            if self._outputs:
                self._outputs.follow()
            self._prompt.follow(self.log.size)
            awaits_input = self._prompt.is_waiting and not self._console.has_foreground
            self._publish({"awaits_input": True} if awaits_input else {})
            return
        self._ended_at = self._ended_at or time.monotonic()
        has_waited = time.monotonic() - self._ended_at > AFTER_FAILURE_S
        if self._child.status != 0 or self._script:  # As under Slurm, nothing outlives a batch script.
            if has_waited:
                self._begin_kill("exited", signal.SIGTERM)
            return
        self._leftovers = self._leftovers or activity.Leftovers(self._child)
        if self._console.has_late_ctrl_c:
            self._begin_stop(("stopped", signal.SIGTERM))
        elif self._leftovers.are_done():
            self._begin_kill("exited", signal.SIGTERM)
        elif has_waited:
            left = activity.names_of(self._leftovers.processes)
            self._publish({"left": left} if left else {})

    def _follow_shell(self) -> None:
        if not (self._console.has_pane or self._is_hung_up or self._killer):
            self._is_hung_up = True  # nobody can type into the shell, so send it HUP, as tmux would
            self._child.send_signal(signal.SIGHUP)
        if self._child.status is not None and not self._ended_at:
            self._ended_at = time.monotonic()
            if not self._is_finished():
                with contextlib.suppress(OSError):
                    self._run.mark(f"{self._window}.closed")
                self._console.close_pane()
                self._reread_orders()
        if self._knows_lease_is_over and (name := shells.close_shell_without_trap(self._child)):
            notice = f"lease {self._lease['id']} has ended. This {name} still had its GPUs, so it is closed"
            self._console.announce(notice)

    def _publish(self, status: json_types.StatusFile) -> None:
        """Write the status file for the gate and for a foreground `gpu run`, and wake them."""
        if status != self._status:
            self._status = status
            with contextlib.suppress(OSError):
                self._run.write(f"{self._window}.status", status)
            self._console.wake_clients()

    def _restore_files(self) -> None:
        self._files_seen_at = time.monotonic()
        with contextlib.suppress(OSError):
            if not self._is_job:  # a reservation's GPUs can change, and the old ones must not be written again
                self._lease = self._run.lease() or self._lease
            if not (self._knows_lease_is_over or (self.log.exists and self._files.are_whole)):
                files.make_private_dir(self._run.directory)
                self.log.reopen_if_deleted()
                self._files.restore(self._lease, self._orders, self._stop)

    def _reread_orders(self) -> None:
        try:
            orders, stop, is_over = self._run.orders(), self._run.stop_request(), self._run.is_over
        except OSError:
            return  # an NFS home can be unreachable for a while, and the job may not need it
        if orders:
            if orders.get("notice_at") != self._orders.get("notice_at"):
                self._console.announce(orders["notice"])
            self._orders = orders
        if is_over:
            if not self._knows_lease_is_over and not self._is_job:
                self._limits.lift()
                shells.signal_shells(self._child)
            self._knows_lease_is_over = True
        elif stop and not self._killer:
            self._begin_stop(stop)

    def _begin_stop(self, stop: json_types.StopRequest) -> None:
        """Stop the command. If it has already ended, its own outcome counts, unless the stop kills work it left."""
        self._stop = stop
        self._child.reap()
        is_cut_short = self._child.status is None or (self._child.status == 0 and bool(self._child.work()))
        self._begin_kill(stop[0] if is_cut_short else "exited", stop[1])

    def _begin_kill(self, outcome: json_types.Outcome, first_signal: int) -> None:
        self._outcome = outcome
        self._killer = kill_tree.TreeKiller(self._child, first_signal, self._orders["kill_after"])


def main() -> None:
    run = Run(sys.argv[1])
    if sys.argv[2:3] == [shells.PRINT_ENVIRONMENT]:
        wire.write_all(1, os.fsencode("".join(f"{line}\n" for line in shells.restoring_commands(run, sys.argv[3]))))
        return
    if sys.argv[2:3] == [batch_programs.RUN_AS]:
        from gpucoord.node_programs.steps.main import run_program  # imported here, so that jobs start without it

        run_program(run, sys.argv[3], sys.argv[4:])
    if sys.argv[2:] == [MAIN] and not (run.lease().get("shell") or "slurm_id" in run.lease()):
        fork_server.leave_behind()
    _supervise(Run(sys.argv[1]))  # in a forked supervisor, this is another run than above


def _supervise(run: Run) -> None:
    # The supervisor must survive these signals, in order to record how the job ended.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    refused_groups = _join_groups(run)
    window = sys.argv[2] if len(sys.argv) > 2 else f"window-{os.getpid()}"
    procs.become_subreaper()
    procs.name_this_process(procs.SUPERVISOR)
    name = f"gpucoord-window/{os.urandom(12).hex()}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0" + name)
    listener.listen(64)
    own_files = WindowFiles(run, window)
    tmux = os.environ.get("TMUX")
    content: json_types.WindowFile = {"process": procs.identify(os.getpid()), "socket": name, "tmux": tmux}
    try:
        supervisor = Supervisor(run, window, own_files, listener)
    except (launch.CannotStart, OSError, ValueError) as error:
        record = _failure(error)
        if own_files.announce({**content, **record}):  # with an outcome in this file, the job never shows as running
            own_files.record_exit(record)
        return
    if refused_groups:
        supervisor.remark(f"`sg` would not let this lease into the group {', '.join(refused_groups)}")
    if own_files.announce({**content, "changed_files": supervisor.changed_files, "confirms_input": True}):
        own_files.record_exit(supervisor.run_to_end())
    supervisor.folder.leave()  # The job may not have started.


def _join_groups(run: Run) -> list[str]:
    lease = run.lease()
    if "slurm_id" in lease:  # Slurm has already set the right groups
        return []
    job: json_types.JobFile = {}
    with contextlib.suppress(OSError, ValueError):
        job = files.read_job(lease["job"]) or {}
    return unix_groups.join(job.get("inherits", {}).get("group"))


def _failure(error: Exception) -> json_types.Ending:
    """Return the exit record of a failed start. Everybody can read the detail, so it names no file."""
    if isinstance(error, OSError):
        return {"outcome": "broken", "fault": "node", "detail": f"nothing can be started there ({error.strerror})"}
    detail = str(error) if isinstance(error, launch.CannotStart) else "its job file is damaged"
    return {"outcome": "broken", "fault": "job", "detail": detail}
