"""A window's log on disk. One file has every byte of output, and another has the offsets where the stream changes."""

import os
import re
import struct
import time
from collections import deque
from collections.abc import Iterable, Iterator

from gpucoord.node_programs.common import files, wire
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.json_types import JobFile, LogTail

KEPT_AT_EACH_END = 8 * 2**20  # bytes that stay when standard output has been delivered to a pipe or a file
PUNCH_HOLE_AND_KEEP_SIZE = 3  # fallocate(2)
BLOCK, MOST_CHUNKS = 2**18, 2048
# The part of a line before a CR, if more text follows on that line. A progress bar leaves this behind at each update.
DRAWN_OVER = rb"(?m)^[^\n]*\r(?=(?:\x1b\[[0-9;?]*[A-Za-z])*[^\r\n\x1b])"

_SWITCH = struct.Struct("!Qc")


def remark(job: JobFile, text: str) -> tuple[bytes, bytes]:
    """Return the stream and the bytes for a line of gpucoord's own in a job's log. A raw terminal needs the CR."""
    foreground = job.get("foreground")
    _, stdout, stderr = foreground["streams"] if foreground else ["pipe"] * 3
    line_end = "\r\n" if (stdout if stderr == "stdout" else stderr) == "terminal" else "\n"
    return wire.STDERR, f"gpu: {text}{line_end}".encode(errors="replace")


class RecentOutput:
    """The last output, with the time of each part. It is kept in memory, because the log's disk may be full."""

    def __init__(self) -> None:
        self._chunks: deque[tuple[float, bytes, bytearray]] = deque()
        self._size = 0

    def add(self, stream: bytes, data: bytes, now: float) -> None:
        last = self._chunks[-1] if self._chunks else None
        if last and last[1] == stream and now - last[0] < 1 and len(last[2]) < BLOCK // 16:
            last[2].extend(data)
        else:
            self._chunks.append((now, stream, bytearray(data)))
        self._size += len(data)
        while len(self._chunks) > MOST_CHUNKS or self._size - len(self._chunks[0][2]) >= BLOCK:
            self._size -= len(self._chunks.popleft()[2])

    def chunks(self) -> list[tuple[float, bytes, bytes]]:
        return [(at, stream, bytes(data)) for at, stream, data in self._chunks]


class LogWriter:
    def __init__(self, run: Run, window: str) -> None:
        self._paths = [run.path(f"{window}.{ending}") for ending in ("streams", "log")]
        self.lost_bytes, self.recent = 0, RecentOutput()
        self._open()

    def _open(self) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._streams, self._log = [os.open(path, flags, 0o600) for path in self._paths]
        self._stream = wire.TERMINAL
        self.size = self._switches = 0

    @property
    def exists(self) -> bool:
        return all(map(os.path.exists, self._paths))

    def reopen_if_deleted(self) -> None:
        """Start an empty log if the log was deleted, because whoever deleted it wanted the disk space."""
        if not self.exists:
            old = self._streams, self._log
            for path in self._paths:
                files.remove(path)
            self._open()
            for fd in old:
                os.close(fd)

    def write(self, stream: bytes, data: bytes) -> None:
        """Append to the log. If the disk is full, count the lost bytes and let the job continue."""
        self.recent.add(stream, data, time.monotonic())
        try:
            if stream != self._stream:
                os.ftruncate(self._streams, self._switches * _SWITCH.size)  # drop a record that was cut short
                wire.write_all(self._streams, _SWITCH.pack(self.size, stream))
                self._stream, self._switches = stream, self._switches + 1
            while data:
                written = os.write(self._log, data)
                self.size, data = self.size + written, data[written:]
        except OSError:
            self.lost_bytes += len(data)

    def close(self) -> None:
        os.close(self._streams)
        os.close(self._log)


class LogReader:
    def __init__(self, run: Run, window: str, offset: int) -> None:
        self._run, self._window = run, window
        self._streams = os.open(run.path(f"{window}.streams"), os.O_RDONLY)
        self._log = os.open(run.path(f"{window}.log"), os.O_RDONLY)
        self._stream = wire.TERMINAL
        # A negative offset counts from the end.
        self._offset = max(0, os.fstat(self._log).st_size + offset) if offset < 0 else offset
        self._switches = self._last_switch_before(self._offset)

    def _last_switch_before(self, offset: int) -> int:
        """Find it by bisection, because a long job can have changed its stream millions of times."""
        low, high = 0, os.fstat(self._streams).st_size // _SWITCH.size
        while high - low > 1:
            middle = (low + high) // 2
            is_before = _SWITCH.unpack(os.pread(self._streams, _SWITCH.size, middle * _SWITCH.size))[0] < offset
            low, high = (middle, high) if is_before else (low, middle)
        return low

    def close(self) -> None:
        os.close(self._streams)
        os.close(self._log)

    @property
    def was_replaced(self) -> bool:
        """Return whether the log that is being read was deleted, and the supervisor has started a new one."""
        try:
            is_another = not os.path.samestat(os.fstat(self._log), os.stat(self._run.path(f"{self._window}.log")))
        except OSError:
            return False
        return is_another and not (self._run.read(f"{self._window}.trimmed") or {}).get("is_final")

    def new_output(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield (stream, data) for what was written since the last call. For SKIPPED, the data is a byte count."""
        for stream, start, end in self.new_stretches():
            while start < end:
                data = os.pread(self._log, min(end - start, 65536), start)
                # This comes after the read, because `trim` records the range before it drops the bytes.
                gone = self._trimmed_until() if stream == wire.STDOUT and start + len(data) > KEPT_AT_EACH_END else 0
                if KEPT_AT_EACH_END <= start < gone:
                    yield wire.SKIPPED, b"%d" % (min(end, gone) - start)
                    start = min(end, gone)
                    continue
                data = data[: KEPT_AT_EACH_END - start] if start < gone else data
                if not data:
                    return
                start += len(data)
                yield stream, data

    def new_stretches(self) -> Iterator[tuple[bytes, int, int]]:
        """Yield (stream, start, end) for what was written since the last call."""
        size = os.fstat(self._log).st_size  # read first, because a switch reaches the disk before the bytes after it
        while self._offset < size:
            record = os.pread(self._streams, _SWITCH.size, self._switches * _SWITCH.size)
            switch_at, stream = _SWITCH.unpack(record) if len(record) == _SWITCH.size else (size, b"")
            if switch_at <= self._offset:
                self._stream, self._switches = stream, self._switches + 1
                continue
            start, self._offset = self._offset, min(switch_at, size)
            yield self._stream, start, self._offset

    def _trimmed_until(self) -> int:
        trimmed = self._run.read(f"{self._window}.trimmed") or {}
        return int(trimmed["until"]) if trimmed.get("inode") == os.fstat(self._log).st_ino else 0


def find_tail(run: Run, window: str, lines: int) -> LogTail:
    """Return where the log's last lines begin, and how many there are. The last one may be unfinished."""
    with open(run.path(f"{window}.log"), "rb") as log:
        size = os.fstat(log.fileno()).st_size
        if not (lines and size):
            return {"offset": size, "lines": 0}
        end, found = size - 1, 0  # A newline at the very end begins no line.
        while end > 0:
            start = max(0, end - BLOCK)
            block = os.pread(log.fileno(), end - start, start)
            here = block.count(b"\n")
            if found + here >= lines:
                return {"offset": start + len(block.rsplit(b"\n", lines - found)[0]) + 1, "lines": lines}
            end, found = start, found + here
    return {"offset": 0, "lines": found + 1}


def without_redraws(output: Iterable[tuple[bytes, bytes]]) -> Iterator[tuple[bytes, bytes]]:
    """Keep only the last state of each progress bar. For REDRAWN, the data is a byte count."""
    held, its_stream = b"", wire.TERMINAL  # an unfinished line, which may still be drawn over
    for stream, data in output:
        if held and (stream != its_stream or len(held) > BLOCK):
            yield its_stream, held
            held = b""
        if stream == wire.SKIPPED:
            yield stream, data
            continue
        kept = re.sub(DRAWN_OVER, b"", held + data)
        if dropped := len(held) + len(data) - len(kept):
            yield wire.REDRAWN, b"%d" % dropped
        lines, newline, held = kept.rpartition(b"\n")
        its_stream = stream
        if newline:
            yield stream, lines + newline
    if held:
        yield its_stream, held


def trim(run: Run, window: str, delivered: int | None) -> None:
    """Drop the middle of the standard output that a client has received, up to `delivered` or else up to the end.

    While the job runs, this punches holes in the log, if the disk supports that. After the job, it rewrites the log.
    """
    path = run.path(f"{window}.log")
    until = (os.path.getsize(path) if delivered is None else delivered) - KEPT_AT_EACH_END
    if until <= KEPT_AT_EACH_END:
        return
    trimmed = {"until": until, "inode": os.stat(path).st_ino}
    since = max(KEPT_AT_EACH_END, (run.read(f"{window}.trimmed") or {}).get("until", 0))
    run.write(f"{window}.trimmed", trimmed)
    stretches = LogReader(run, window, since).new_stretches()
    _punch_holes(path, [(start, min(end, until)) for stream, start, end in stretches if stream == wire.STDOUT])
    if run.has(f"{window}.exit"):
        _rewrite(run, window, trimmed)


def _punch_holes(path: str, stretches: list[tuple[int, int]]) -> None:
    import ctypes

    fallocate = ctypes.CDLL(None).fallocate
    with open(path, "r+b") as log:
        for start, end in stretches:
            if start < end:
                fallocate(log.fileno(), PUNCH_HOLE_AND_KEEP_SIZE, ctypes.c_int64(start), ctypes.c_int64(end - start))


def _rewrite(run: Run, window: str, trimmed: dict[str, int]) -> None:
    for ending in ("streams", "log"):
        files.remove(run.path(f"shorter.{ending}"))
    shorter, is_told = LogWriter(run, "shorter"), False
    for stream, data in LogReader(run, window, 0).new_output():
        if stream != wire.SKIPPED:
            shorter.write(stream, data)
        elif not is_told:
            shorter.write(wire.STDERR, b"\ngpu: the output that followed was piped elsewhere, and is not kept here\n")
            is_told = True
    shorter.close()
    if not shorter.lost_bytes:
        run.write(f"{window}.trimmed", dict(trimmed, is_final=True))
    for ending in ("streams", "log"):
        path = run.path(f"shorter.{ending}")
        if shorter.lost_bytes:
            files.remove(path)
        else:
            os.replace(path, run.path(f"{window}.{ending}"))
