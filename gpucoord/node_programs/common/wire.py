"""The wire formats: JSON lines for the coordinator and for RPC answers, and frames for a job's input and output."""

import _thread
import json
import os
import select
import struct
from collections.abc import Callable, Iterable

from gpucoord.node_programs.common import host
from gpucoord.node_programs.common.json_types import Any, BinaryIO

# Frames from a job.
TERMINAL, STDOUT, STDERR, EXIT = b"t", b"o", b"e", b"x"
# Frames about a job: it has read all input so far; it has left these programs running; this many log bytes are gone.
INPUT_READ, LEFT_RUNNING, SKIPPED = b"r", b"l", b"s"
REDRAWN = b"v"  # this number of log bytes was left out, because a progress bar has drawn over them
NEXT_LOG = b"m"  # another member of a sweep begins
# Frames to a job.
FOLLOW, INPUT, END_OF_INPUT, RESIZE = b"f", b"i", b"z", b"w"
# Frames of a project that travels, and of its results: a part of a file; the file has ended.
CONTENT, END_OF_CONTENT = b"p", b"d"
STILL_WRITTEN = "the job is still writing it"
# Only for `gpu exec`, to the node: what to run; a signal for it; nobody reads this stream of its output any more.
REQUEST, SIGNAL, CLOSE_OUTPUT = b"q", b"k", b"c"
# Only for `gpu exec`, from the node: it runs; this many bytes of input were passed on; a line for the lease's owner.
STARTED, INPUT_TAKEN, NOTICE = b"b", b"a", b"n"

_HEADER = struct.Struct("!cI")
_sending = _thread.allocate_lock()  # `threading` would slow down a supervisor's start


def read_ready(fd: int) -> bytes | None:
    """Return the bytes that are ready, None if there are none yet, or b"" at the end of the stream."""
    try:
        return os.read(fd, 65536)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def write_all(fd: int, data: bytes | bytearray) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:  # another process that shares the descriptor has made it non-blocking
            select.select([], [fd], [])


def send(**message: Any) -> None:
    with _sending:
        write_all(1, json.dumps(message).encode() + b"\n")


def answer_call(
    verbs: Iterable[Callable[..., object]], verb: str, args: dict[str, Any], state_home: str | None
) -> None:
    """Call the function named `verb` and send its answer. A function that sends its own answer returns None."""
    if state_home and state_home != os.path.dirname(host.state_dir()):
        os.environ["XDG_STATE_HOME"] = state_home
    answer = call_verb(next(call for call in verbs if call.__name__ == verb), args)
    if answer is not None:
        send(**answer)


def call_verb(call: Callable[..., object], args: dict[str, Any]) -> Any:
    try:
        return call(**args)
    except OSError as error:
        return {"failed": f"{error.strerror}: {error.filename}" if error.filename else str(error)}


class Lines:
    """Turns chunks of bytes into the JSON messages that they complete."""

    def __init__(self, longest: int | None = None) -> None:
        self._rest = b""
        self._longest = longest

    def feed(self, chunk: bytes) -> list[dict[str, Any]]:
        if self._longest and len(self._rest) > self._longest:
            raise ValueError("the line is too long")
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        return [json.loads(line) for line in lines]


def length_in_log(kind: bytes, data: bytes) -> int:
    """Return how many bytes of the log a frame from a job stands for."""
    if kind in (SKIPPED, REDRAWN):
        return int(data)
    return len(data) if kind in (TERMINAL, STDOUT, STDERR) else 0


def frame(kind: bytes, data: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(data)) + data


def read_frame(stream: BinaryIO) -> tuple[bytes, bytes]:
    """Wait for one frame. Raise EOFError if the stream ends first."""
    header = stream.read(_HEADER.size)
    if len(header) == _HEADER.size:
        kind, length = _HEADER.unpack(header)
        if len(data := stream.read(length)) == length:
            return kind, data
    raise EOFError


class Frames:
    """Turns chunks of bytes into the frames that they complete."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        self._rest += chunk
        frames = []
        while len(self._rest) >= _HEADER.size:
            kind, length = _HEADER.unpack_from(self._rest)
            end = _HEADER.size + length
            if len(self._rest) < end:
                break
            frames.append((kind, bytes(self._rest[_HEADER.size : end])))
            del self._rest[:end]
        return frames
