"""Supervises one command that has entered a running lease, and stops it when the lease ends.

To the gate and the probe it is one more window of the lease, although tmux does not have it. So its processes count as
the lease's, a release waits for them, and a reservation lasts while its command runs.
"""

import contextlib
import json
import os
import select
import signal
import socket
import time

from gpucoord.node_programs.common import files, host, json_types, procs, wire
from gpucoord.node_programs.common.files import MAIN, WITHOUT_TMUX, Run
from gpucoord.node_programs.entry import sshd
from gpucoord.node_programs.entry.commands import HAS_ENDED, CannotEnter, Inside, is_bare_shell
from gpucoord.node_programs.entry.relay import Relay, signal_group
from gpucoord.node_programs.jobs.joblog import LogWriter
from gpucoord.node_programs.supervisor import shells
from gpucoord.node_programs.supervisor.child import Child
from gpucoord.node_programs.supervisor.ending import activity, kill_tree
from gpucoord.node_programs.supervisor.host_limits import HostLimits

LOOK_EVERY_S = 1
LATE_OUTPUT_S = 0.5  # time for a `tee` to pass on the last output of a command that has exited


class Window:
    def __init__(self, run: Run) -> None:
        self._run, self._name = run, f"{WITHOUT_TMUX}-{os.urandom(6).hex()}"
        self._folder = Run(run.path(self._name))
        self._listener = socket.socket(socket.AF_UNIX)
        self._watchers: dict[int, socket.socket] = {}  # the gate's connection, which we close to tell it of our end
        self._log: LogWriter | None = None
        self._killer: kill_tree.TreeKiller | None = None
        self._after_lapse: activity.Leftovers | None = None
        self._exited_at: float | None = None
        self._looked_at = 0.0
        self._is_closed = self._is_stopped = False

    def start(self, request: json_types.EntryRequest) -> None:
        """Start the command, or raise CannotEnter."""
        run, inside = self._run, Inside(self._run)
        self._lease, self._orders, self._main = inside.lease, run.orders(), run.window(MAIN).get("process")
        self._announce()
        # This check comes after the announcement, so that a stop either is seen here or waits for this window.
        if run.is_over or run.stop_request() or not self._has_other_window():
            raise CannotEnter(HAS_ENDED)
        os.mkdir(self._folder.directory, 0o700)
        self._is_ssh, is_shell = "ssh" in request, False
        if self._is_ssh:
            self._child: Child = sshd.prepare(run, self._folder, request["ssh"])
        else:
            self._child, is_shell = self._prepare(inside, request)
        if select.select([0], [], [], 0)[0]:  # the client sends nothing until we answer, so this is its end
            raise CannotEnter("its client has left")
        self._wakeup = _wake_on_children()
        self._limits = HostLimits(run, self._lease, self._child)
        self._child.start(self._limits.apply)
        self._prompt = activity.Prompt(self._child)
        self._relay = Relay(self._child, self._keep_output)
        self._relay.send(wire.STARTED, json.dumps({"is_shell": is_shell}).encode())

    def _prepare(self, inside: Inside, request: json_types.EntryRequest) -> tuple[Child, bool]:
        """Return the child, and whether it is a shell that somebody types into."""
        foreground, words = request["foreground"], request["command"] or [inside.shell]
        has_terminal, is_typed_into = "terminal" in foreground["streams"], foreground["streams"][0] == "terminal"
        if has_terminal and (term := request["term"]):
            inside.env["TERM"] = term
        command = inside.command(words, self._folder, is_typed_into)
        child = Child(command, inside.directory, inside.env, foreground["streams"], inside.inherit)
        child.has_dev_tty, is_shell = has_terminal, foreground["raw"] and is_bare_shell(words)
        if not is_shell:
            child.adjust_for_job(echo=foreground["raw"])
        child.resize(*foreground["size"])
        return child, is_shell

    def _announce(self) -> None:
        name = f"gpucoord-window/{os.urandom(12).hex()}"
        self._listener.bind("\0" + name)
        self._listener.listen(64)
        self._content: json_types.WindowFile = {"process": procs.identify(os.getpid()), "socket": name, "tmux": None}
        try:
            self._run.write(f"{self._name}.window", self._content)
        except OSError as error:
            raise CannotEnter(f"{files.why_unwritable(error)}: free some space, as with `gpu clean`") from None

    def _has_other_window(self) -> bool:
        """Return whether another window keeps the lease. That also proves that the lease is on this very machine."""
        if not self._lease["shell"]:
            return self._run.is_live(MAIN)
        return any(name != self._name and not self._run.has(f"{name}.closed") for name in self._run.live_windows())

    def run_to_end(self) -> None:
        while not (self._child.all_gone or (self._killer and self._killer.is_over)):
            is_in_a_hurry = self._killer or (self._exited_at and not self._is_closed)
            sources = [self._wakeup, self._listener.fileno(), *self._watchers]
            is_woken = self._answer(self._relay.pump(kill_tree.STEP_S if is_in_a_hurry else LOOK_EVERY_S, sources))
            if self._killer:
                self._killer.step()
                if isinstance(self._child, sshd.Server):
                    self._child.hang_up_if_unused()
            elif not self._child.all_gone:
                if is_woken or time.monotonic() - self._looked_at >= LOOK_EVERY_S:
                    self._follow_lease()
                self._follow_command()
            if self._is_closed and self._relay.has_sent_all:
                self._relay.let_go()
        self._report_end()
        self.remove_files()  # this comes before the last bytes, so that a client which does not read holds no GPU
        while not self._relay.has_sent_all:
            self._relay.pump(LOOK_EVERY_S, [])

    def _answer(self, ready: list[int]) -> bool:
        """Return whether somebody has connected, which is the sign of new orders."""
        if self._wakeup in ready:
            os.read(self._wakeup, 65536)
            self._child.reap()
        for fd in self._watchers.keys() & ready:  # a watcher sends nothing, so it has left
            self._watchers.pop(fd).close()
        if self._listener.fileno() in ready:
            watcher = self._listener.accept()[0]
            if host.peer_uid(watcher) == os.getuid():
                self._watchers[watcher.fileno()] = watcher
                return True
            watcher.close()
        return False

    def _follow_lease(self) -> None:
        run, self._looked_at = self._run, time.monotonic()
        try:
            orders, stop, is_over = run.orders(), run.stop_request(), run.is_over
        except OSError:  # an NFS home can be unreachable for a while, and the command may not need it
            orders, stop, is_over = self._orders, None, False
        if orders and orders.get("notice_at") != self._orders.get("notice_at"):
            self._relay.send(wire.NOTICE, orders["notice"].encode())
        self._orders = orders or self._orders
        stop_at = self._orders.get("stop_at")
        if stop:
            self._stop(stop[1])
        elif not self._lease["shell"] and (is_over or not (self._main and procs.is_alive(self._main))):
            self._stop(signal.SIGTERM)
        elif is_over or self._after_lapse:
            self._follow_lapse()
        elif stop_at is not None and procs.uptime() >= stop_at:  # this may be the lease's last window
            with contextlib.suppress(OSError):
                run.ask_to_stop("timed_out", signal.SIGTERM)
            self._stop(signal.SIGTERM)
        else:
            self._restore_files()
            if warning := self._limits.follow():
                self._relay.send(wire.NOTICE, warning.encode())

    def _follow_lapse(self) -> None:
        """Nobody has asked to stop a reservation that ends by itself, so what is busy then may finish its work."""
        if not self._after_lapse:
            self._after_lapse = activity.Leftovers(self._child, already_idle_s=activity.IDLE_S)
            self._limits.lift()
            shells.signal_shells(self._child)
        elif self._after_lapse.are_done():
            self._stop(signal.SIGTERM)

    def _stop(self, first_signal: int) -> None:
        self._child.reap()
        self._is_stopped = self._child.status is None
        self._killer = kill_tree.TreeKiller(self._child, first_signal, self._orders["kill_after"])

    def _follow_command(self) -> None:
        if self._child.status is None:
            if self._child.has_dev_tty and not self._relay.has_client:
                self._hang_up_at_prompt()
        elif not (self._is_closed or self._killer):
            self._exited_at = self._exited_at or time.monotonic()
            if not self._relay.may_get_more or time.monotonic() - self._exited_at >= LATE_OUTPUT_S:
                self._report_end()
                with contextlib.suppress(OSError):  # we stay for what the command has left running
                    self._run.mark(f"{self._name}.closed")
                self._dismiss_watchers()

    def _hang_up_at_prompt(self) -> None:
        """Work outlives a lost link. A program that only waits for a key would wait for ever, so it is sent HUP."""
        self._prompt.follow(self._relay.output_size)
        if self._prompt.is_waiting:
            signal_group(self._child, signal.SIGHUP)
            with contextlib.suppress(OSError):  # a shell's foreground job has a group of its own
                if (group := os.tcgetpgrp(self._child.terminal)) > 0:
                    os.killpg(group, signal.SIGHUP)

    def _report_end(self) -> None:
        self._relay.drain()
        if self._is_closed:
            return
        self._is_closed, status = True, self._child.status
        end: json_types.EntryEnd = {"exit_code": None, "signal": None, "is_stopped": self._is_stopped}
        if status is not None:
            end["signal"] = killer = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
            end["exit_code"] = 128 + killer if killer else os.WEXITSTATUS(status)
        end["input_read"] = self._relay.input_read
        self._relay.send(wire.EXIT, json.dumps(end).encode())
        with contextlib.suppress(OSError):  # if this window has kept a reservation, the gate dates its end by this file
            self._run.write(f"{WITHOUT_TMUX}.closed", {})

    def _keep_output(self, stream: bytes, data: bytes) -> None:
        if not self._is_ssh:  # sshd's output is encrypted for a client that has left
            with contextlib.suppress(OSError):
                self._log = self._log or LogWriter(self._run, self._name)
                self._log.write(stream, data)

    def _restore_files(self) -> None:
        """Write our files again if somebody deleted them, once a window in tmux has restored the lease's own."""
        with contextlib.suppress(OSError):
            if self._run.has(f"{MAIN}.window") and not self._run.has(f"{self._name}.window"):
                if self._is_closed:
                    self._run.mark(f"{self._name}.closed")
                self._run.write(f"{self._name}.window", self._content)

    def remove_files(self) -> None:
        """Leave nothing but a log, because an agent may run thousands of commands in one lease."""
        with contextlib.suppress(OSError):
            if self._log:
                self._run.write(f"{self._name}.exit", {"outcome": "stopped" if self._is_stopped else "exited"})
            else:
                files.remove(self._run.path(f"{self._name}.window"))
        _remove_tree(self._folder.directory)
        self._listener.close()
        for watcher in self._watchers.values():
            watcher.close()

    def _dismiss_watchers(self) -> None:
        while select.select([self._listener], [], [], 0)[0]:
            self._listener.accept()[0].close()
        while self._watchers:
            self._watchers.popitem()[1].close()


def _wake_on_children() -> int:
    """Return a descriptor that becomes readable when a child has ended."""
    wakeup, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return wakeup


def _remove_tree(path: str) -> None:
    try:
        os.rmdir(path)
    except OSError:
        import shutil  # imported here, because it is slow to load and most commands leave the folder empty

        shutil.rmtree(path, ignore_errors=True)
