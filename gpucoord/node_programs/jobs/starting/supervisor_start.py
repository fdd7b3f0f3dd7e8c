"""Starts a lease's first supervisor with a pane in tmux. If tmux fails, a job's supervisor is started without it."""

import contextlib
import subprocess
import sys
import time

from gpucoord.node_programs.common import files, host, procs
from gpucoord.node_programs.common.files import MAIN, Run
from gpucoord.node_programs.common.json_types import Fault, Report
from gpucoord.node_programs.jobs.starting import tmux, warm_start

DEADLINE_S = 30


def failure(fault: Fault, detail: str) -> Report:
    """Return the report of a start that failed."""
    return {"outcome": "broken", "fault": fault, "detail": detail}


def unwritable(error: OSError) -> Report:
    return failure("node", files.why_unwritable(error))


class Start:
    def __init__(self, run: Run, session: str, supervisor_path: str, is_shell: bool, env: dict[str, str]) -> None:
        self._run, self._is_shell = run, is_shell
        self._command = [sys.executable, *host.BARE_PYTHON, supervisor_path, run.directory]
        self._deadline = time.monotonic() + DEADLINE_S
        self._without_tmux: subprocess.Popen[bytes] | None = None
        self._pane: int | None = None
        self._forked: int | None = None
        self._problem = "tmux closed its window at once: check ~/.tmux.conf"
        try:
            server = tmux.ensure_server()
            self._forked = None if is_shell else _fork(server, supervisor_path, run)
            first_window = warm_start.pane_command(self._forked) if self._forked else [*self._command, MAIN]
            self._pane = tmux.open_session(session, run.key[0][:6], first_window, self._command, env)
        except tmux.TmuxError as error:
            self._problem = str(error)
        except (OSError, ValueError) as error:
            self._problem = f"cannot reach tmux: {error}"

    def failure(self) -> Report | None:
        """Return why the supervisor will never write its first file, or None while it still may."""
        if time.monotonic() > self._deadline:
            return failure("node", f"nothing started there in {DEADLINE_S}s")
        if self._is_under_way() or self._run.has(f"{MAIN}.window"):
            return None
        try:
            files.check_writable()
        except OSError as error:
            return unwritable(error)
        if self._is_shell:
            return failure("job", self._problem)
        if self._without_tmux:
            return failure("node", f"the supervisor ends at once there, with exit code {self._without_tmux.returncode}")
        return self._start_without_tmux()

    def _is_under_way(self) -> bool:
        if self._without_tmux:
            return self._without_tmux.poll() is None
        # The pane is looked at first. A forked supervisor takes its name before it takes the pane.
        return _name_if_alive(self._pane) is not None or _name_if_alive(self._forked) == procs.SUPERVISOR

    def _start_without_tmux(self) -> Report | None:
        """Start the supervisor without tmux. Nobody can attach to the job, but it runs and has a log."""
        try:
            self._without_tmux = subprocess.Popen(
                [*tmux.own_scope(), *self._command, MAIN],
                env=tmux.environment(),
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            return failure("node", f"no process can be started there ({error.strerror})")
        self._deadline = time.monotonic() + DEADLINE_S
        return None


def _fork(tmux_server: int, supervisor_path: str, run: Run) -> int | None:
    """Return the pid of a forked supervisor, or None if the pane must start a new Python."""
    if not (connection := warm_start.connect(tmux_server, supervisor_path)):
        return None
    with connection:
        if tmux.is_outdated(host.peer_pid(connection)):  # somebody has used `renice` or `prlimit` on it
            warm_start.end_server(connection)
            return None
        return warm_start.request(connection, run.directory)


def _name_if_alive(pid: int | None) -> str | None:
    with contextlib.suppress(OSError):
        if pid and not (stat := procs.Stat(pid)).dead:
            return stat.name
    return None
