"""Following the whole cluster. This imports little, so the first question is sent before `gpu top` has loaded."""

from __future__ import annotations

from functools import cached_property

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.text import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from gpucoord.api import cluster
    from gpucoord.api.cluster import Part, WatchedLease, WatchedNode
    from gpucoord.api.leases import LeaseView
    from gpucoord.api.nodes import GpuView

NO_CLUSTER: cluster.WatchedCluster = {"address": "", "problems": [], "contended_since": None, "nodes": []}
NOBODY: cluster.Watcher = {"name": "", "account": "", "user": "", "admin": False}
SILENCE_S = 15  # three of the coordinator's heartbeats


class ClusterState:
    """The whole cluster at one moment, built from the changes that the back end sends."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._parts: dict[str, Any] = dict(parts)  # The key of a part decides its type, which mypy cannot follow.
        self.about: cluster.WatchedCluster = self._parts.get("about", NO_CLUSTER)
        self.you: cluster.Watcher = self._parts.get("you", NOBODY)
        self.shares: list[cluster.ShareView] = self._parts.get("shares", [])
        self.boosts: list[cluster.BoostView] = self._parts.get("boosts", [])
        self.events: list[cluster.WatchedEvent] = self._parts.get("events", [])
        self.nodes: list[WatchedNode] = [self._parts[f"node {name}"] for name in self.about["nodes"]]

    def after(self, changed: Mapping[str, Part], removed: list[str]) -> ClusterState:
        parts = {**self._parts, **changed}
        for key in removed:
            del parts[key]
        return ClusterState(parts)

    def node(self, name: str | None) -> WatchedNode | None:
        return self._parts.get(f"node {name}")

    def lease(self, lease_id: str | None) -> WatchedLease | None:
        return self._parts.get(f"lease {lease_id}")

    def holder(self, gpu: GpuView) -> WatchedLease | None:
        return self.lease(gpu["leases"][0]) if gpu["leases"] else None

    def trend(self, node: str, index: int) -> list[int | None]:
        """Return the GPU's recent utilization, a reading every few seconds, oldest first."""
        return list(self._parts.get(f"trails {node}", {}).get(str(index), ()))

    def is_mine(self, lease: LeaseView) -> bool:
        return describe.owner(lease) == self.you["name"]

    @cached_property
    def leases(self) -> list[WatchedLease]:
        return [part for key, part in self._parts.items() if key.startswith("lease ")]

    @cached_property
    def waiting(self) -> list[WatchedLease]:
        return sorted((each for each in self.leases if each["position"]), key=describe.order_in_line)

    @cached_property
    def not_in_line(self) -> list[WatchedLease]:
        """The jobs that wait for other jobs or for a restart, and the sweeps that have no waiting member."""
        return [each for each in self.leases if not (describe.nodes(each) or each["position"] or each["booked_at"])]

    @cached_property
    def booked(self) -> list[WatchedLease]:
        """The bookings whose time has not come, soonest first."""
        ahead = (each for each in self.leases if each["state"] == "queued" and not each["position"])
        booked = [(-describe.seconds_since(each["booked_at"]), each) for each in ahead if each["booked_at"]]
        return [lease for _, lease in sorted(booked, key=lambda pair: pair[0])]


class Watch:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._state = backend, ClusterState({})
        self.interrupt, self.close = backend.interrupt, backend.close  # Another thread may interrupt a `next`.
        try:
            self._answer = backend.start(ops.WatchCluster())
        except BaseException:
            backend.close()
            raise

    def next(self) -> ClusterState:
        """Return the cluster once something has changed, or a few seconds have passed."""
        changes = self._answer(SILENCE_S)
        self._state = self._state.after(changes["changed"], changes["removed"])
        self._answer = self._backend.start(ops.WatchCluster())
        return self._state
