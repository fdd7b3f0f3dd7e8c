"""Decides why a job has failed, from how it ended, from its last output, and from the kernel's count of OOM kills."""

import contextlib
import os
import re
import signal
import time

from gpucoord.node_programs.common import wire
from gpucoord.node_programs.common.json_types import Cause, ExitRecord
from gpucoord.node_programs.jobs.joblog import RecentOutput
from gpucoord.node_programs.supervisor import cgroups
from gpucoord.node_programs.supervisor.ending import error_text
from gpucoord.node_programs.supervisor.ending.error_text import AFTER_ANOTHER_FAILURE, Line

LOOK_EVERY_S = 2
RECENT_S = 120  # Older output says nothing about the end.
DYING_S = 30  # how long a large process may take to end after the kernel has killed it
MOST_LINES, LINE_BYTES = 3000, 500
FULL_BYTES = 2**24
# How a shell, a launcher or a data loader says that a process got KILL.
GOT_KILL = r"\bSIGKILL\b|(exitcode ?: |code =? ?)-9\b|signal: Killed|(^|\d )Killed\b"
SHELL_REPORT = r"(^|\d )(Killed|Segmentation fault|Aborted|Bus error|Illegal instruction|Floating point exception)\b"
# How the first process in a container of Podman or of Docker says that the command does not exist.
NOT_IN_IMAGE = r"(ERROR \(catatonit:\d+\): failed to exec pid1|\[FATAL tini \(\d+\)\] exec .* failed): No such file"
FAILED_SAVE = r"inline_container\.cc.*(unexpected pos|file write failed)"  # `torch.save` does not say why


class OomKills:
    """Follows how often the kernel has killed for lack of RAM, on the whole node and in the command's cgroup."""

    def __init__(self) -> None:
        self._on_node = cgroups.oom_kills_on_node()
        self._in_cgroup: int | None = None
        self._cgroup_file: str | None = None
        self._looked_at = self._on_node_at = self._in_cgroup_at = float("-inf")

    def follow(self, pid: int, now: float, every_s: float = LOOK_EVERY_S) -> None:
        if now - self._looked_at < every_s:
            return
        self._looked_at = now
        before, self._on_node = self._on_node, cgroups.oom_kills_on_node()
        if before is not None and (self._on_node or 0) > before:
            self._on_node_at = now
        path = cgroups.oom_file_of(pid) or self._cgroup_file
        before = self._in_cgroup if path == self._cgroup_file else None
        self._in_cgroup = cgroups.oom_kills_in(path) if path else None
        # If the first look at a cgroup comes after a kill, that kill may have been there.
        if (self._in_cgroup or 0) > (before or 0) and self._on_node_at == now:
            self._in_cgroup_at = now
        self._cgroup_file = path

    def explain_kill(self, since: float, of_the_command: bool) -> bool:
        """Return whether the kernel has killed for lack of RAM since that time.

        Only a kill of the command itself is looked for in its cgroup. That cgroup says nothing about containers, and
        systemd removes it when it is empty.
        """
        is_cgroup_known = of_the_command and self._in_cgroup is not None
        return (self._in_cgroup_at if is_cgroup_known else self._on_node_at) >= since


class Diagnosis:
    def __init__(self, output: RecentOutput, directory: str, has_peers: bool) -> None:
        self._output, self._directory, self._has_peers = output, directory, has_peers
        self._kills = OomKills()
        self._last_words: tuple[list[tuple[float, bytes, bytes]], float] | None = None
        self._pid = 0

    def follow(self, pid: int, is_being_stopped: bool) -> None:
        """Call this every few seconds. What the job prints once it is being stopped is no cause."""
        self._pid, now = pid, time.monotonic()
        self._kills.follow(pid, now)
        if is_being_stopped and not self._last_words:
            self._last_words = self._output.chunks(), now

    def conclude(self, ending: ExitRecord) -> ExitRecord:
        """Return the keys to add to the exit record."""
        with contextlib.suppress(Exception):  # A fault in here must not cost the job its exit record.
            return self._cause_of(ending)
        return {}

    def _cause_of(self, ending: ExitRecord) -> ExitRecord:
        """A rank that was stopped has a cause only if it was on its way out already."""
        has_failed = ending["outcome"] == "exited" and ending["exit_code"]
        if not (has_failed or (self._has_peers and ending["outcome"] in ("stopped", "preempted"))):
            return {}
        chunks, end = self._last_words or (self._output.chunks(), time.monotonic())
        lines = lines_of([chunk for chunk in chunks if chunk[0] >= end - RECENT_S])
        self._kills.follow(self._pid, time.monotonic(), every_s=0)
        if has_failed and any(re.match(NOT_IN_IMAGE, it.text) for it in lines[-2:]):
            return {"detail": "its image does not have its program"}
        if has_failed:
            cause, line = find_cause(lines, ending["exit_code"], ending["signal"], end, self._kills)
        else:
            error = error_text.first_error(lines, end)
            cause, line = (error.cause, error.line) if error and error.is_uncaught else (None, None)
        if cause == "exception" and line and re.search(FAILED_SAVE, line.text) and _is_full(self._directory):
            cause = "disk_full"
        text = line.text.strip().encode()[:LINE_BYTES].decode(errors="ignore") if line else None
        return {"cause": cause, "failure_line": text} if cause else {}


def lines_of(chunks: list[tuple[float, bytes, bytes]]) -> list[Line]:
    """Split the output into lines. Each has the time at which it was finished."""
    found, unfinished = [], {False: (b"", 0.0), True: (b"", 0.0)}
    for at, stream, data in chunks:
        is_stdout = stream == wire.STDOUT
        *whole, rest = (unfinished[is_stdout][0] + data).split(b"\n")
        found += [(text, at, is_stdout) for text in whole]
        unfinished[is_stdout] = rest, at
    found += [(text, at, is_stdout) for is_stdout, (text, at) in unfinished.items() if text]
    return [Line(text.decode(errors="replace"), at, is_stdout) for text, at, is_stdout in found[-MOST_LINES:]]


def find_cause(
    lines: list[Line], exit_code: int | None, killer: int | None, end: float, kills: OomKills
) -> tuple[Cause | None, Line | None]:
    """Return the cause, and the line of output that shows it. `killer` is the signal that ended the command."""
    report = error_text.launcher_report(lines)
    cause, line = _from_launcher(*report) if report else _from_command(lines, exit_code, killer, end)
    if cause not in (None, "signal", "peer_lost"):
        return cause, line
    if killer == signal.SIGKILL and not report:
        return "host_out_of_memory" if kills.explain_kill(end - DYING_S, of_the_command=True) else "signal", None
    told = [it for it in lines if re.search(GOT_KILL, it.text)] if cause == "peer_lost" else [line] if line else []
    told = [it for it in told if re.search(GOT_KILL, it.text)]
    # A container's engine and a shell exit with 137 for a process that got KILL.
    since = (told[0].at if told else end) - DYING_S
    if (told or exit_code == 128 + signal.SIGKILL) and kills.explain_kill(since, of_the_command=False):
        return "host_out_of_memory", told[0] if told else None
    return cause, line


def _from_launcher(output: list[Line], report: Line, status: str) -> tuple[Cause | None, Line | None]:
    """A launcher says only how its first process ended. The error itself is in the output before that."""
    error, is_signal = error_text.first_error(output, report.at), not status.isdigit()
    if is_signal and status not in ("-6", "SIGABRT"):
        has_failed_first = error and error.is_uncaught and error.cause not in AFTER_ANOTHER_FAILURE
        if status in ("-9", "SIGKILL") or not has_failed_first:
            return "signal", report
    if error and (error.cause != "peer_lost" or not is_signal):
        return error.cause, error.line
    if is_signal:
        return "signal", report
    return ("exception", report) if report.text.startswith("subprocess.") else (None, None)


def _from_command(
    lines: list[Line], exit_code: int | None, killer: int | None, end: float
) -> tuple[Cause | None, Line | None]:
    last = [line for line in lines if line.text][-1:]
    from_shell = next((it for it in last if (exit_code or 0) > 128 and re.search(SHELL_REPORT, it.text)), None)
    # C++ aborts after an uncaught error. Any other signal is itself the cause.
    if exit_code == 128 + signal.SIGABRT or not (killer or from_shell or exit_code == 128 + signal.SIGKILL):
        error = error_text.final_error(lines, exit_code, end)
        if error and error.line.text != "KeyboardInterrupt":
            return error.cause, error.line
    return ("signal", from_shell) if killer or from_shell else (None, None)


def _is_full(directory: str) -> bool:
    with contextlib.suppress(OSError):
        disk = os.statvfs(directory)
        return disk.f_bavail * disk.f_frsize < FULL_BYTES
    return False
