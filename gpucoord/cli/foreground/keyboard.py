"""Passing this process's input and terminal size on to a job."""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import signal
import termios
import threading
import time
import tty
from collections.abc import Iterator

from gpucoord.cli.foreground.piped_input import PipedInput
from gpucoord.cli.output.terminal import say
from gpucoord.node_programs.common import wire
from gpucoord.ssh.node_access import JobRpc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from gpucoord.node_programs.common.json_types import Foreground

CHUNK = 65536
CTRL_C, CTRL_D = b"\x03", b"\x04"


class Keyboard:
    def __init__(self) -> None:
        self._on_terminal = [os.isatty(fd) for fd in range(3)]
        # In a pipeline the terminal is also the next command's, so its mode is left alone.
        self._raw = self._on_terminal[0] and self._on_terminal[1]
        self.piped = None if self._on_terminal[0] else PipedInput()
        self.saw_ctrl_c, self.ctrl_c_at = False, -math.inf
        self.passes_ctrl_z = False  # A shell with job control needs that key itself.
        self._saved_mode: list[Any] | None = None
        self._link: JobRpc | None = None
        self._sending = threading.Lock()
        self._reader = threading.Thread(target=self._pass_keys, daemon=True)

    def describe(self) -> Foreground:
        """Return what the supervisor needs to give the job the same kinds of streams as this process has."""
        streams = ["terminal" if on_terminal else "pipe" for on_terminal in self._on_terminal]
        if os.path.sameopenfile(1, 2):
            streams[2] = "stdout"  # after 2>&1, their order matters
        return {"streams": streams, "raw": self._raw, "size": self._size()}

    def connect(self, link: JobRpc, is_new_start: bool, job_confirms: bool) -> None:
        is_first, self._link = self._link is None, link
        self._send_size()
        if self.piped and is_new_start:
            self.piped.feed(self._send, job_confirms)
        elif self.piped:
            self.piped.cut(self._send)
        elif is_first:
            self._reader.start()

    def confirm(self) -> None:
        if self.piped:
            self.piped.confirm()

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # in the background, reading fails rather than stops us
        signal.signal(signal.SIGWINCH, lambda *_: self._send_size())
        signal.signal(signal.SIGTSTP, self._suspend)
        signal.signal(signal.SIGCONT, lambda *_: self._enter_raw_mode())
        self._raw = self._on_terminal[0] and self._on_terminal[1]
        self._enter_raw_mode()
        try:
            yield
        finally:
            self._leave_raw_mode()
            self._raw = False

    def _pass_keys(self) -> None:
        while True:
            try:
                self._wait_for_our_turn()
                data = os.read(0, CHUNK)
            except BlockingIOError:
                continue
            except (OSError, termios.error):
                time.sleep(0.2)  # we are in the background, or the terminal is gone
                continue
            if not data and (self._raw or not os.isatty(0)):
                break
            if self._raw and CTRL_C in data:
                self.saw_ctrl_c, self.ctrl_c_at = True, time.monotonic()
            if not self._send(wire.INPUT, data or CTRL_D) and self._raw and CTRL_C in data:
                os.kill(os.getpid(), signal.SIGINT)  # with the link down, the key must still do something
        self._send(wire.END_OF_INPUT)

    def _wait_for_our_turn(self) -> None:
        """Wait for input. While a pager later in the pipeline has turned off line mode, the keys belong to it."""
        select.select([0], [], [])
        while not self._raw and not termios.tcgetattr(0)[tty.LFLAG] & termios.ICANON:
            time.sleep(0.2)
            select.select([0], [], [])

    def _send(self, kind: bytes, data: bytes = b"") -> bool:
        with self._sending:
            return self._link is not None and self._link.send(wire.frame(kind, data))

    def _send_size(self) -> None:
        # This needs a thread, because input that the job is not reading may be blocking the link.
        threading.Thread(target=self._send, args=(wire.RESIZE, json.dumps(self._size()).encode()), daemon=True).start()

    def _size(self) -> list[int]:
        for fd in (1, 2, 0):
            with contextlib.suppress(OSError):
                columns, rows = os.get_terminal_size(fd)
                return [rows or 24, columns or 80]
        return [24, 80]

    def _enter_raw_mode(self) -> None:
        with contextlib.suppress(OSError, termios.error):
            if self._raw and os.tcgetpgrp(0) == os.getpgrp():
                self._saved_mode = self._saved_mode or termios.tcgetattr(0)
                tty.setraw(0, termios.TCSADRAIN)
                mode = termios.tcgetattr(0)
                if not self.passes_ctrl_z:
                    mode[tty.LFLAG] |= termios.ISIG  # Ctrl-Z stays ours; Ctrl-C and Ctrl-\ are the job's
                mode[tty.CC][termios.VINTR] = mode[tty.CC][termios.VQUIT] = b"\0"
                termios.tcsetattr(0, termios.TCSADRAIN, mode)
                self._send_size()

    def _leave_raw_mode(self) -> None:
        with contextlib.suppress(OSError, termios.error):
            if self._saved_mode and os.tcgetpgrp(0) == os.getpgrp():
                termios.tcsetattr(0, termios.TCSADRAIN, self._saved_mode)
        self._saved_mode = None

    def _suspend(self, number: int, frame: object) -> None:
        self._leave_raw_mode()
        say("the job keeps running; `fg` returns to it")
        os.kill(os.getpid(), signal.SIGSTOP)
