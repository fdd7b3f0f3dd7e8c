"""The gate: starts, stops and watches leases as their owner.

It takes no command, path or variable name from the coordinator, and checks every value that it does take.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import select
import shutil
import signal
import sys
import time
from typing import Any

from . import files, host, tmux, wire
from .files import Run
from .watch import HolderWatch, SessionWatch, Watch

START_DEADLINE_S = 30


class Gate:
    def __init__(self, node: str, supervisor: str) -> None:
        self._node = node
        self._supervisor = supervisor
        self.watches: dict[tuple[str, int], Watch] = {}

    def obey(self, verb: str, token: str, attempt: int, args: dict[str, Any]) -> None:
        run = Run.of(token, self._node, attempt)
        if verb == "start":
            self.watches[token, attempt] = self._start(run, files.job_path(token, self._node), token, **args)
        elif verb == "watch":
            self.watches.setdefault(
                (token, attempt), HolderWatch(args["holder"]) if args["holder"] else SessionWatch(run)
            )
        elif verb == "forget":
            files.remove(files.job_path(token, self._node))
            self.watches = {key: watch for key, watch in self.watches.items() if key[0] != token or watch.lingers}
        elif verb not in ("stop", "lapse", "limit", "warn"):
            raise ValueError(f"unknown verb {verb!r}")
        elif not os.path.isdir(run.directory) or run.is_over:
            return
        elif verb == "stop":
            run.ask_to_stop("stopped", signal.SIGTERM)
        elif verb == "lapse":
            run.mark_over()
        elif verb == "limit":
            _amend_orders(run, **_limits(**args))
        else:
            _warn(run, **args)

    def _start(
        self, run: Run, job: str, token: str, lease: int, shell: bool, indexes: Any, uuids: Any, **limits: Any
    ) -> SessionWatch:
        variables, orders = lease_variables(lease, indexes, uuids), _limits(**limits)
        if os.path.exists(run.directory):
            return SessionWatch(run)  # a repeated order, or one that came too late
        try:
            files.make_private_dir(run.directory)
            session = tmux.unused_session_name(f"gpu-{lease:d}", token[:6])
            run.write("lease.json", {"id": lease, "shell": bool(shell), "job": job, "variables": variables})
            run.write("orders.json", orders)
            command = [sys.executable, "-I", "-S", "-X", "utf8", self._install_supervisor(), run.directory]
            tmux.open_session(session, [*command, files.MAIN], command)
        except (OSError, tmux.TmuxError) as error:
            return SessionWatch(run, failure=f"could not start on {self._node}: {error}")
        return SessionWatch(run, START_DEADLINE_S, f"tmux on {self._node} did not start it")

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
    if coordinator:
        with contextlib.suppress(OSError):
            path = host.managed_by_path(host.cluster_name(cluster))
            files.make_private_dir(os.path.dirname(path))
            files.write(path, coordinator)
    gate, lines = Gate(node, supervisor), wire.Lines()
    wire.send(
        seat=host.seat(),
        boot_id=host.boot_id(),
        account=host.user_name(os.getuid()),
        tmux=bool(shutil.which("tmux")),
        ends_at_logout=tmux.ends_at_logout(),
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
                    gate.obey(**order)
                except (OSError, ValueError, TypeError, KeyError) as error:
                    wire.send(failed=f"could not {order.get('verb')} a lease: {error}")
                else:
                    wire.send(done=True)
        for (token, attempt), watch in list(gate.watches.items()):
            if not watch.line or watch.line.fileno() in ready:
                news = watch.check()
                if news:
                    wire.send(report=dict(news, token=token, attempt=attempt))
                    if news["outcome"] != "running":
                        del gate.watches[token, attempt]
