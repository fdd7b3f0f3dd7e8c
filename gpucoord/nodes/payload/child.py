"""The supervised command: starting it on a terminal of its own, and learning how it ended."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import signal
import struct
import termios
from typing import NoReturn

from . import wire


class Child:
    """`streams` says what standard input, output and error are: "terminal", "pipe", or for the last, "stdout"."""

    def __init__(self, command: list[str], directory: str, env: dict[str, str], streams: list[str]) -> None:
        self._command, self._directory, self._env = command, directory, env
        self.terminal, self._its_terminal = os.openpty()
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
        self.leader = self.pid = 0
        self.status: int | None = None  # as wait() gives it
        self.all_gone = False  # whether its descendants have ended too

    def resize(self, rows: int, columns: int) -> None:
        with contextlib.suppress(OSError):
            fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def adjust_for_job(self, echo: bool) -> None:
        """With no shell to resume it, Ctrl-Z or Ctrl-S would freeze a job that still holds its GPUs."""
        mode = termios.tcgetattr(self._its_terminal)
        mode[0] &= ~termios.IXON
        mode[3] &= ~(0 if echo else termios.ECHO)
        mode[6][termios.VSUSP] = b"\0"
        termios.tcsetattr(self._its_terminal, termios.TCSANOW, mode)

    def start(self) -> None:
        self._news, news = os.pipe()
        self.leader = os.fork()
        if self.leader == 0:
            self._lead_session(news)
        # We keep its terminal open, so that it can close and reopen /dev/tty; and its input, to see what is left.
        for fd in {news, *self._its_streams[1:]} - {self._its_terminal}:
            os.close(fd)
        self.pid = int(os.read(self._news, 16) or 0)

    def unread_input(self) -> int:
        return int(struct.unpack("i", fcntl.ioctl(self._its_streams[0], termios.FIONREAD, b"\0" * 4))[0])

    def reap(self) -> None:
        """Collect whatever has ended: as a subreaper we inherit every orphan."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self.all_gone = True
                return
            if pid == 0:
                return
            if pid == self.leader:
                told = os.read(self._news, 16)
                self.status = int(told) if told else self.status
            elif pid == self.pid and self.status is None:  # its leader was killed
                self.status = status

    def _lead_session(self, news: int) -> NoReturn:
        """Stand in for a shell. If the command led the session, its exit would hang up a `tee` behind it."""
        try:
            os.setsid()
            fcntl.ioctl(self._its_terminal, termios.TIOCSCTTY, 0)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGTTOU):
                signal.signal(number, signal.SIG_IGN)
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            pid = os.fork()
            if pid == 0:
                self._become_command()
            for fd in {int(name) for name in os.listdir("/proc/self/fd")} - {news, self._its_terminal}:
                with contextlib.suppress(OSError):
                    os.close(fd)
            os.write(news, b"%16d" % pid)
            os.write(news, b"%16d" % os.waitpid(pid, 0)[1])
            os.tcsetpgrp(self._its_terminal, os.getpgrp())
        finally:
            os._exit(0)

    def _become_command(self) -> NoReturn:
        code = 126
        try:
            os.setpgid(0, 0)
            os.tcsetpgrp(self._its_terminal, os.getpid())
            for number, fd in enumerate(self._its_streams):
                os.dup2(fd, number)
            for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
                signal.signal(number, signal.SIG_DFL)
            os.chdir(self._directory)
            try:
                os.execvpe(self._command[0], self._command, self._env)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                # A script with no #! line, which a shell would run itself.
                os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *self._command], self._env)
        except OSError as error:
            code = 127 if error.errno == errno.ENOENT else 126
            what = f"enter {self._directory}" if error.filename == self._directory else f"run {self._command[0]}"
            os.write(2, os.fsencode(f"gpu: cannot {what}: {error.strerror}\n"))
        finally:
            os._exit(code)
