"""A `Connection` with Slurm at its other end, so that commands and `gpu top` need not know."""

import socket
import threading
import time
from collections.abc import Mapping
from functools import cache
from typing import Any

from gpucoord import __version__
from gpucoord.client.access import NodeAccess
from gpucoord.client.connection import Connection
from gpucoord.client.slurm.access import Allocation
from gpucoord.client.slurm.cluster import Cluster
from gpucoord.client.slurm.operations import Operations
from gpucoord.model.errors import BadRequest, GpuError, Unreachable
from gpucoord.model.lease import ENDED
from gpucoord.model.protocol import PROTOCOL
from gpucoord.model.settings import LOCAL, SlurmSettings

Json = dict[str, Any]

WATCH_EVERY_S, ENDING_S = 10, 40
NOT_ON_SLURM = {
    "adoptable": "--adopt cannot be honoured on Slurm, where only a job has GPUs",
    "again": "`gpu retry` does not work on Slurm: submit it again, with --array for the members that failed",
    "report": "`gpu report` does not work on Slurm: its own `sreport` has the accounts",
}

_cluster = cache(Cluster)  # one for all of a process's connections, so that they share its answers


class SlurmConnection(Connection):
    has_ledger = False

    def __init__(self, settings: SlurmSettings, may_prompt: bool) -> None:
        self._cluster, self.is_own, self.team = _cluster(settings), False, None
        where = socket.gethostname() if settings.ssh == LOCAL else settings.ssh.split()[-1].rpartition("@")[2]
        self.greeting = {"version": __version__, "protocol": PROTOCOL, "id": "slurm", "address": f"slurm@{where}"}
        self._operations = Operations(self._cluster, self.greeting["address"])
        self._is_interrupted, self._watched, self._watched_at = threading.Event(), dict[str, Any](), -float("inf")
        self._asked: tuple[str, dict[str, Any]] = "", {}
        if may_prompt:
            try:
                self._cluster.login.log_in()
            except GpuError as error:
                raise error if isinstance(error, Unreachable) else Unreachable(str(error)) from None

    @property
    def closed(self) -> bool:
        return False

    def interrupt(self) -> None:
        self._is_interrupted.set()

    def close(self) -> None:
        """Nothing is held open."""

    def access_to(self, route: Mapping[str, Any]) -> NodeAccess:
        if "lease" not in route:
            return self._cluster.login
        if not route["is_ours"]:
            raise BadRequest(
                f"job {route['lease']} was not submitted with `gpu`: `scontrol show job` says where its output is"
            )
        return Allocation(self._cluster.settings, route["name"], route["job"], lambda: self._has_ended(route["lease"]))

    def ask(self, op: str, **args: object) -> None:
        self._asked = op, args

    def answer(self, timeout: float | None) -> Any:
        op, args = self._asked
        if op == "watch":
            return self._changes()
        if not hasattr(Operations, op):
            raise BadRequest(NOT_ON_SLURM.get(op) or 'that needs a coordinator, and the config has backend = "slurm"')
        return getattr(self._operations, op)(**args, **{"timeout": timeout} if op == "track" else {})

    def _has_ended(self, label: str) -> bool:
        """Gives one that is ending the time to."""
        tracking, deadline = self._operations.track(label), time.monotonic() + ENDING_S
        while tracking["lease"]["state"] not in ENDED and time.monotonic() < deadline:
            patience = ENDING_S if tracking["lease"]["state"] == "stopping" else 2
            before, tracking = tracking, self._operations.track(label, tracking["progress"], timeout=patience)
            if tracking["progress"] == before["progress"]:
                break
        return tracking["lease"]["state"] in ENDED

    def _changes(self) -> Json:
        """Slurm pushes nothing, so it is asked now and then, and soon after a deed of this process."""
        while (
            since := time.monotonic() - self._watched_at
        ) < WATCH_EVERY_S and self._cluster.changed_at < self._watched_at:
            if self._is_interrupted.wait(min(0.25, WATCH_EVERY_S - since)):
                raise Unreachable("the watch was ended")
        self._watched_at = time.monotonic()
        status, before = self._operations.status(), self._watched
        about: Json = {"address": self.greeting["address"], "problems": [], "contended_since": None}
        parts = {"about": about | {"nodes": [node["name"] for node in status["nodes"]]}}
        parts["you"] = status["you"] | {"name": status["you"]["user"]}
        for node in status["nodes"]:
            parts[f"node {node['name']}"] = node | {
                "stale_since": None,
                "drains": [],
                "is_drained": node["state"] == "drained",
            }
        for lease in status["leases"]:
            parts[f"lease {lease['id']}"] = lease | {"expected_gpus": [], "expected_end": lease["expires_at"]}
        self._watched = parts
        return {"changed": parts, "removed": list(before.keys() - parts.keys())}
