"""Starts the supervised command on its own terminal, and finds out how it ended."""

import contextlib
import errno
import fcntl
import os
import signal
import struct
import termios
import time
from collections.abc import Callable

from gpucoord.node_programs.common import procs, wire
from gpucoord.node_programs.common.json_types import NoReturn
from gpucoord.node_programs.containers import monitors
from gpucoord.node_programs.containers.running import Containers

STOPPING = {signal.SIGINT, signal.SIGTERM}
CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
SAVING_S = 300  # a command that ends this soon after a TERM is taken to have ended because of it


class Child:
    """The supervised command. `streams` has the same meaning as in `json_types.Foreground`."""

    def __init__(
        self, command: list[str], directory: str, env: dict[str, str], streams: list[str], inherit: Callable[[], None]
    ) -> None:
        self._command, self._directory, self.env, self._inherit = command, directory, env, inherit
        self.program, self.containers = command[0], Containers()
        self.terminal, self._its_terminal = os.openpty()
        self.terminal_path = os.ttyname(self._its_terminal)
        self.input = self.terminal
        self.outputs = {self.terminal: wire.TERMINAL}
        self._its_streams = [self._its_terminal] * 3
        if streams[0] == "pipe":
            self._its_streams[0], self.input = os.pipe()
        for number, stream in ((1, wire.STDOUT), (2, wire.STDERR)):
            if streams[number] == "pipe":
                ours, self._its_streams[number] = os.pipe()
                self.outputs[ours] = stream
        if streams[2] == "stdout":
            self._its_streams[2] = self._its_streams[1]
        for fd in (self.input, *self.outputs):
            os.set_blocking(fd, False)
        self.has_dev_tty = True  # without a controlling terminal, a prompt for a password fails and does not wait
        self.leader = self.pid = 0
        self.status: int | None = None  # the status from wait()
        self.all_gone = False  # whether its descendants have ended too
        self.failed_orphans: dict[int, int] = {}  # by pid, the statuses of processes that failed after the command
        self.was_told_to_end = False  # whether its session leader got a TERM, which gpucoord never sends

    def resize(self, rows: int, columns: int) -> None:
        with contextlib.suppress(OSError):
            fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def adjust_for_job(self, echo: bool) -> None:
        """Turn off Ctrl-Z and Ctrl-S. With no shell to resume it, a paused job would hold its GPUs for ever."""
        mode = termios.tcgetattr(self._its_terminal)
        mode[0] &= ~termios.IXON
        mode[3] &= ~(0 if echo else termios.ECHO)
        mode[6][termios.VSUSP] = b"\0"
        termios.tcsetattr(self._its_terminal, termios.TCSANOW, mode)

    def start(self, limit: Callable[[int], None]) -> None:
        """Start the command. It inherits whatever `limit` does to the process with that pid."""
        # A thread loads a library as it ends. A child forked at that moment crashes in ld.so, with exit code 127.
        while len(os.listdir("/proc/self/task")) > 1:
            time.sleep(0.001)
        self._status_pipe, status_pipe = os.pipe()
        awaits_limits, has_limits = os.pipe()
        self.leader = os.fork()
        if self.leader == 0:
            os.close(has_limits)
            self._lead_session(status_pipe, awaits_limits)
        os.close(awaits_limits)
        try:
            limit(self.leader)
        finally:
            os.close(has_limits)
        # Keep its terminal open, so that it can reopen /dev/tty. Keep its input open, to count the unread bytes.
        for fd in {status_pipe, *self._its_streams[1:]} - {self._its_terminal}:
            os.close(fd)
        self.pid = int(os.read(self._status_pipe, 16) or 0)
        if not self.pid:
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    def work(self) -> list[procs.Stat]:
        """Return the command and its descendants, except those that only happen to have been started from here."""
        found = [process for process in procs.descendants(skip=self._is_not_ours) if process.pid != self.leader]
        return self.containers.with_their_processes(found)

    def _is_not_ours(self, process: procs.Stat) -> bool:
        """The lease's shell may restart the coordinator, or use `gpu exec` to start something in another lease."""
        if process.name == procs.SUPERVISOR and process.pid not in (self.leader, self.pid):
            return any("/gpucoord/lib/entry-" in word for word in procs.command_line(process.pid))
        return process.name == procs.COORDINATOR or monitors.is_pause(process)

    def send_signal(self, number: int) -> None:
        if self.pid and self.status is None:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def unread_input(self) -> int:
        return int(struct.unpack("i", fcntl.ioctl(self._its_streams[0], termios.FIONREAD, b"\0" * 4))[0])

    def reap(self) -> None:
        """Collect every process that has ended. A subreaper also inherits the command's orphans."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self.all_gone = True
                return
            if pid == 0:
                return
            if pid == self.leader:
                told = os.read(self._status_pipe, 17)
                self.status = int(told[:16]) if told else self.status
                self.was_told_to_end = told[16:] == b"1"
            elif pid == self.pid and self.status is None:  # its session leader was killed
                self.status = status
            elif status and self.status is not None:
                self.failed_orphans[pid] = status

    def _lead_session(self, status_pipe: int, awaits_limits: int) -> NoReturn:
        """Lead the session, as a shell would. If the command led it, its exit would send HUP to a `tee` after it."""
        try:
            os.setsid()
            if self.has_dev_tty:
                fcntl.ioctl(self._its_terminal, termios.TIOCSCTTY, 0)
            signal.set_wakeup_fd(-1)
            # These are blocked and not ignored, so that a signal that comes before the command's exec still reaches it.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
            terms: list[float] = []
            signal.signal(signal.SIGTERM, lambda *_: terms.append(time.monotonic()))
            signal.signal(signal.SIGINT, lambda *_: None)
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            os.read(awaits_limits, 1)
            pid = os.fork()
            if pid == 0:
                self._become_command()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
            for fd in {int(name) for name in os.listdir("/proc/self/fd")} - {status_pipe, self._its_terminal}:
                with contextlib.suppress(OSError):
                    os.close(fd)
            os.write(status_pipe, b"%16d" % pid)
            status = os.waitpid(pid, 0)[1]
            os.write(status_pipe, b"%16d%d" % (status, any(time.monotonic() - at < SAVING_S for at in terms)))
            os.tcsetpgrp(self._its_terminal, os.getpgrp())
        finally:
            os._exit(0)

    def _become_command(self) -> NoReturn:
        code = 126
        try:
            os.setpgid(0, 0)
            if self.has_dev_tty:
                os.tcsetpgrp(self._its_terminal, os.getpid())
            for number, fd in enumerate(self._its_streams):
                os.dup2(fd, number)
            for number in CATCHABLE:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            os.chdir(self._directory)
            self._inherit()
            try:
                os.execvpe(self._command[0], self._command, self.env)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                # The file is a script without a #! line. Run it as a shell would.
                os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *self._command], self.env)
        except OSError as error:
            code = 127 if error.errno == errno.ENOENT else 126
            what = f"enter {self._directory}" if error.filename == self._directory else f"run {self._command[0]}"
            os.write(2, os.fsencode(f"gpu: cannot {what}: {error.strerror}\n"))
        finally:
            os._exit(code)
