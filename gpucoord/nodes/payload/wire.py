"""How node programs talk: JSON lines to the coordinator, and frames for a job's input and output."""

from __future__ import annotations

import json
import os
import select
import struct
import threading
from typing import Any

# Frames from a job.
TERMINAL, STDOUT, STDERR, EXIT = b"t", b"o", b"e", b"x"
# Frames to a job.
FOLLOW, INPUT, END_OF_INPUT, RESIZE = b"f", b"i", b"z", b"w"

_HEADER = struct.Struct("!cI")
_sending = threading.Lock()


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:  # whoever shares the descriptor has made it so
            select.select([], [fd], [])


def send(**message: Any) -> None:
    with _sending:
        write_all(1, json.dumps(message).encode() + b"\n")


class Lines:
    """Turns chunks of bytes into the JSON messages that they complete."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> list[dict[str, Any]]:
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        return [json.loads(line) for line in lines]


def frame(kind: bytes, data: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(data)) + data


class Frames:
    """Turns chunks of bytes into the frames that they complete."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        self._rest += chunk
        frames = []
        while len(self._rest) >= _HEADER.size:
            kind, length = _HEADER.unpack_from(self._rest)
            end = _HEADER.size + length
            if len(self._rest) < end:
                break
            frames.append((kind, self._rest[_HEADER.size : end]))
            self._rest = self._rest[end:]
        return frames
