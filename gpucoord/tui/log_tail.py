"""Following the end of one lease's log as it grows."""

import codecs
import contextlib
import re
import threading

from gpucoord.client import actions
from gpucoord.common.errors import GpuError
from gpucoord.node_programs.common import wire
from gpucoord.ssh.login import LoginNeeded
from gpucoord.ssh.node_access import JobRpc

LAST_BYTES, MOST_LINES, LONGEST_LINE = 32768, 200, 1000
SETTLE_S = 0.3  # No ssh is started for a row that the user only scrolls past.
RETRY_S = 10
ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~])")


def after_output(lines: list[str], text: str) -> list[str]:
    """Add output to the lines, whose last is unfinished. A line that a progress bar rewrites keeps its last text."""
    new = (lines[-1] + text).split("\n")[-MOST_LINES:]
    latest = [line[line.rstrip("\r").rfind("\r") + 1 :][:LONGEST_LINE] for line in new]
    return (lines[:-1] + latest)[-MOST_LINES:]


class LogTail:
    def __init__(self, lease_id: str) -> None:
        self.lease_id, self.problem = lease_id, ""
        self._lines = [""]
        self._rpc: JobRpc | None = None
        self._closed = threading.Event()

    def last_lines(self, number: int) -> list[str]:
        lines = self._lines if self._lines[-1] else self._lines[:-1]
        return [ESCAPES.sub("", line).rstrip("\r").expandtabs() for line in lines[max(0, len(lines) - number) :]]

    def run(self) -> None:
        pause: float | None = SETTLE_S
        while not self._closed.wait(pause):
            try:
                return self._follow()
            except LoginNeeded:
                self.problem, pause = "the login to its node has expired: press L to log in", None
            except (GpuError, OSError, ValueError) as error:
                self.problem, pause = str(error), RETRY_S
        return None

    def close(self) -> None:
        self._closed.set()
        if self._rpc:
            self._rpc.abandon()

    def _follow(self) -> None:
        with contextlib.closing(actions.follow_log(self.lease_id, LAST_BYTES)) as self._rpc:
            if self._closed.is_set():
                return
            if self._rpc.answer().get("is_deleted"):
                raise GpuError("its log has been deleted")
            self._lines, self.problem, decoder = [""], "", codecs.getincrementaldecoder("utf-8")("replace")
            for stream, data in self._rpc.frames():
                if stream == wire.EXIT:
                    return
                if stream in (wire.TERMINAL, wire.STDOUT, wire.STDERR):
                    self._lines = after_output(self._lines, decoder.decode(data))
