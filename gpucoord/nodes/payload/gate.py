"""The gate: starts, stops and watches leases as their owner.

It takes no command, path or variable name from the coordinator, and checks every value that it does take.
"""

from __future__ import annotations

import hashlib
import os
import re
import select
import shutil
import signal
import socket
import sys
import time
from typing import Any

from . import files, host, notice, tmux, wire
from .files import Run
from .watch import HolderWatch, SessionWatch, Watch

PROTOCOL = 1  # raised whenever a coordinator could not use a gate of the last one
START_DEADLINE_S = 30
LONGEST_LINE = 65536


class Gate:
    """`is_own` is for the coordinator's account, which may open a shell that no job file asks for."""

    def __init__(self, node: str, supervisor: str, is_own: bool = False) -> None:
        self.node, self._supervisor, self._is_own = node, supervisor, is_own
        self.watches: dict[tuple[str, int], Watch] = {}

    def obey(self, verb: str, token: str, attempt: int, args: dict[str, Any]) -> object:
        if verb == "ensure_tmux":  # for `gpu join` to see whether it is the same server at the next login
            return tmux.ensure_server()
        run = Run.of(token, self.node, attempt)
        if verb == "start":
            self.watches[token, attempt] = self._start(run, token, attempt, **args)
        elif verb == "watch":
            self.watches.setdefault(
                (token, attempt), HolderWatch(args["holder"]) if args["holder"] else SessionWatch(run)
            )
        elif verb == "forget":
            files.remove(files.job_path(token, self.node))
            self.watches = {key: watch for key, watch in self.watches.items() if key[0] != token or watch.lingers}
        elif verb not in ("stop", "preempt", "lapse", "limit", "warn"):
            raise ValueError(f"unknown verb {verb!r}")
        elif not os.path.isdir(run.directory) or run.is_over:
            pass
        elif verb in ("stop", "preempt"):
            run.ask_to_stop("stopped" if verb == "stop" else "preempted", signal.SIGTERM)
        elif verb == "lapse":
            run.mark_over()
        elif verb == "limit":
            _amend_orders(run, **_limits(**args))
        else:
            _warn(run, **args)
        return None

    def _start(
        self, run: Run, token: str, attempt: int, lease: int, shell: bool, indexes: Any, uuids: Any, **limits: Any
    ) -> SessionWatch:
        variables, orders = lease_variables(lease, indexes, uuids), _limits(**limits)
        if os.path.exists(run.directory):
            return SessionWatch(run)  # a repeated order, or one that came too late
        path, started = files.job_path(token, self.node), files.started_path(token)
        job = files.read_json(path)
        if os.path.lexists(started):
            raise ValueError("it has been started before")
        if job is None and not (shell and self._is_own):
            raise ValueError(f"its job file is not on {self.node}")
        if job and "starts" in job and not 1 <= attempt <= job["starts"]:
            raise ValueError("it has been started as often as its job file allows")
        record = {"id": lease, "shell": not (job and job["command"]), "job": path, "started": started}
        record.update(variables=variables, host=socket.gethostname(), user=job and job.get("user"))
        try:
            files.make_private_dir(run.directory)
            session = tmux.unused_session_name(f"gpu-{lease:d}", token[:6])
            run.write("lease.json", record)
            run.write("orders.json", orders)
            command = [sys.executable, "-I", "-S", "-X", "utf8", self._install_supervisor(), run.directory]
            tmux.open_session(session, [*command, files.MAIN], command)
        except (OSError, tmux.TmuxError) as error:
            return SessionWatch(run, failure=f"could not start on {self.node}: {error}")
        return SessionWatch(run, START_DEADLINE_S, f"tmux on {self.node} did not start it")

    def _install_supervisor(self) -> str:
        """Named by its content, so that an upgrade never changes the code of a running lease."""
        digest = hashlib.sha256(self._supervisor.encode()).hexdigest()[:16]
        path = os.path.join(host.state_dir(), "lib", f"supervisor-{digest}")
        if not os.path.exists(path):
            files.make_private_dir(os.path.dirname(path))
            files.write(path, self._supervisor)
        return path


def lease_variables(lease: int, indexes: list[int] | None, uuids: list[str]) -> dict[str, str]:
    """With no indexes, CUDA is given UUIDs, which some frameworks cannot read."""
    if not uuids or not all(re.fullmatch(r"GPU-[\w-]+", uuid, re.ASCII) for uuid in uuids):
        raise ValueError("malformed GPU UUID")
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(uuids if indexes is None else (f"{index:d}" for index in indexes)),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "NVIDIA_VISIBLE_DEVICES": ",".join(uuids),
        "GPU_LEASE_ID": f"{lease:d}",
    }


def _limits(seconds_left: float | None, kill_after: float) -> dict[str, float | None]:
    # On the boot clock, so that neither a wrong wall clock nor a jump in it stops a job early.
    now = time.clock_gettime(time.CLOCK_BOOTTIME)
    return {"stop_at": None if seconds_left is None else now + float(seconds_left), "kill_after": float(kill_after)}


def _amend_orders(run: Run, **changes: object) -> None:
    run.write("orders.json", dict(run.read("orders.json") or {}, **changes))
    run.nudge()


def _warn(run: Run, text: str) -> None:
    if not text.isprintable():
        raise ValueError("a notice must be one plain line")
    _amend_orders(run, notice=text, notice_at=time.time())


def main(node: str, supervisor: str, cluster: str, coordinator: str | None) -> None:
    """The coordinator's own gate, which is sent down the link."""
    if coordinator:
        notice.keep_posted(host.cluster_name(cluster), coordinator)
    serve(Gate(node, supervisor, is_own=True), cluster=host.cluster_name(cluster), hostname=socket.gethostname())


def serve(gate: Gate, **more_facts: object) -> None:
    lines = wire.Lines(LONGEST_LINE)
    wire.send(
        protocol=PROTOCOL,
        seat=host.seat(),
        boot_id=host.boot_id(),
        account=host.user_name(os.getuid()),
        tmux=bool(shutil.which("tmux")),
        ends_at_logout=tmux.ends_at_logout(),
        **more_facts,
    )
    while True:
        watches = gate.watches.values()
        timeout = min((watch.poll_s for watch in watches if not watch.line), default=None)
        ready = select.select([0, *(watch.line.fileno() for watch in watches if watch.line)], [], [], timeout)[0]
        if 0 in ready:
            chunk = os.read(0, 65536)
            if not chunk:
                return
            for order in lines.feed(chunk):
                try:
                    answer = gate.obey(**order)
                except (OSError, ValueError, TypeError, KeyError, tmux.TmuxError) as error:
                    wire.send(failed=f"could not {order.get('verb')}: {error}")
                else:
                    wire.send(done=True, answer=answer)
        for (token, attempt), watch in list(gate.watches.items()):
            if not watch.line or watch.line.fileno() in ready:
                news = watch.check()
                if news:
                    wire.send(report=dict(news, token=token, attempt=attempt))
                    if news["outcome"] != "running":
                        del gate.watches[token, attempt]
