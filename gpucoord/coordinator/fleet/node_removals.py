"""Telling those who wait for a node, or have booked it, that it has left the config."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from gpucoord.coordinator.fleet.pollers import Fleet
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.gate_orders import Change, Commit
from gpucoord.model.lease import Lease, State
from gpucoord.model.snapshot import Gpu, GpuState, Node, NodeState, Snapshot
from gpucoord.scheduler import removed_nodes


class NodeRemovals:
    """The ledger forgets a node only after its people are told, so a removal is noticed even across a restart."""

    def __init__(self, ledger: Ledger, fleet: Fleet, commit: Commit) -> None:
        self._ledger, self._fleet, self._commit = ledger, fleet, commit
        self._removed: set[str] | None = None  # as they were at the last look
        self._seen: set[int] = set()  # the waiting leases that have been looked at since then
        self._told: dict[int, Change] = {}

    def follow(self, take_snapshot: Callable[[float], Snapshot], now: float) -> None:
        """A node is watched until its leases end. Requests that begin to wait for it meanwhile are told too."""
        removed = self._fleet.removed
        self._told = {number: each for number, each in self._told.items() if self._is_current(each)}
        if not removed:
            self._removed, self._seen = set(), set()
            return
        snapshot = take_snapshot(now)
        if any(node.state is NodeState.CONNECTING and not node.gpus for node in snapshot.nodes):
            return  # The same edit has added a node, which may take the place of the removed one.
        seen = self._seen if removed <= (self._removed or set()) else set()
        changes = list(removed_nodes.consequences(snapshot, self._as_nodes(sorted(removed)), now, seen))
        self._commit([each for each in changes if not self._was_said(each)], now)
        self._told |= {change.lease.id: change for change in changes}
        self._removed, self._seen = removed, {each.id for each in snapshot.leases if each.state is State.QUEUED}
        self._fleet.forget_removed()

    def if_removed(self, name: str, snapshot: Snapshot, now: float) -> list[Lease]:
        """Return the leases whose owners would be told if this node were removed."""
        nodes = self._as_nodes([name] if name in self._ledger.nodes else [])
        staying = tuple(node for node in snapshot.nodes if node.name not in self._fleet.removed)
        return [change.lease for change in removed_nodes.consequences(replace(snapshot, nodes=staying), nodes, now)]

    def news(self, lease: Lease) -> str | None:
        """Return what a command that waits for this lease should print."""
        change = self._told.get(lease.id)
        return change.detail if change and lease.state is State.QUEUED else None

    def _is_current(self, change: Change) -> bool:
        is_back = change.removed_node in self._fleet.pollers and change.removed_node not in self._fleet.removed
        return change.lease.id in self._ledger.live and not is_back

    def _was_said(self, change: Change) -> bool:
        if change.lease != self._ledger.live[change.lease.id]:  # A booking that moves must be written.
            return False
        if self._removed is None:  # The coordinator has just started.
            return any(each["detail"] == change.detail for each in self._ledger.events(change.lease.id, [change.event]))
        return change.lease.id in self._told and self._told[change.lease.id].detail == change.detail

    def _as_nodes(self, names: Iterable[str]) -> list[Node]:
        known = self._ledger.nodes
        return [
            Node(name, NodeState.UNREACHABLE, tuple(Gpu(gpu, GpuState.UNKNOWN) for gpu in known[name].gpus))
            for name in names
        ]
