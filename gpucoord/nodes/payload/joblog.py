"""A window's output on disk: every byte in one file, and beside it the offsets where the stream changes."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator

from . import wire
from .files import Run

_SWITCH = struct.Struct("!Qc")


class LogWriter:
    def __init__(self, run: Run, window: str) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._streams = os.open(run.path(f"{window}.streams"), flags, 0o600)
        self._log = os.open(run.path(f"{window}.log"), flags, 0o600)
        self._stream = wire.TERMINAL
        self._size = self._switches = 0
        self.lost_bytes = 0

    def write(self, stream: bytes, data: bytes) -> None:
        """A full disk costs the log, never the job."""
        try:
            if stream != self._stream:
                os.ftruncate(self._streams, self._switches * _SWITCH.size)  # drop a record that was cut short
                wire.write_all(self._streams, _SWITCH.pack(self._size, stream))
                self._stream, self._switches = stream, self._switches + 1
            while data:
                written = os.write(self._log, data)
                self._size, data = self._size + written, data[written:]
        except OSError:
            self.lost_bytes += len(data)


class LogReader:
    def __init__(self, run: Run, window: str, offset: int) -> None:
        self._streams = os.open(run.path(f"{window}.streams"), os.O_RDONLY)
        self._log = os.open(run.path(f"{window}.log"), os.O_RDONLY)
        self._stream = wire.TERMINAL
        self._offset = max(0, os.fstat(self._log).st_size + offset) if offset < 0 else offset  # from the end
        self._switches = 0

    def new_output(self) -> Iterator[tuple[bytes, bytes]]:
        """(stream, bytes) for what has been written since the last call."""
        size = os.fstat(self._log).st_size  # first: a switch is on disk before the bytes that follow it
        while self._offset < size:
            record = os.pread(self._streams, _SWITCH.size, self._switches * _SWITCH.size)
            switch_at, stream = _SWITCH.unpack(record) if len(record) == _SWITCH.size else (size, b"")
            if switch_at <= self._offset:
                self._stream, self._switches = stream, self._switches + 1
                continue
            data = os.pread(self._log, min(switch_at, size, self._offset + 65536) - self._offset, self._offset)
            if not data:
                return
            self._offset += len(data)
            yield self._stream, data
