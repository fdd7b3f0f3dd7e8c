"""The scheduler: what should change, given how things are."""

import math
from dataclasses import dataclass, field
from functools import cache

from gpucoord.model.lease import Lease, State
from gpucoord.model.orders import Change
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import GpuState, Node, NodeState, Snapshot
from gpucoord.policy import steps
from gpucoord.policy.obstacles import explain
from gpucoord.policy.placement import Spot, candidates, fit, is_open, place, wanted
from gpucoord.policy.progress import advance

FRESH_S = 1.0


@dataclass(frozen=True)
class Wait:
    position: int
    reason: str
    spots: tuple[Spot, ...] = ()  # it fits in these, best first, and needs only a fresh reading, or its gate


@dataclass
class Plan:
    changes: list[Change] = field(default_factory=list)
    waits: dict[int, Wait] = field(default_factory=dict)  # by lease id
    reread: set[str] = field(default_factory=set)  # nodes to read now, ahead of their timer
    summon: set[tuple[str, str]] = field(default_factory=set)  # gates to connect, as (account, node)

    def keep_waiting(self, lease: Lease, reason: str, spots: tuple[Spot, ...] = ()) -> None:
        self.waits[lease.id] = Wait(len(self.waits) + 1, reason, spots)


def plan(snapshot: Snapshot, now: float) -> Plan:
    result = Plan()
    for lease in snapshot.leases:
        if lease.holding and (change := advance(lease, snapshot, now)):
            result.changes.append(change)

    # GPUs given back above stay taken here: they are granted again only after a later reading.
    taken = snapshot.holders()
    blocked: dict[object, str] = {}  # a long queue is mostly one request, repeated
    nodes_for = cache(snapshot.nodes_for)
    for lease in (lease for lease in snapshot.leases if lease.state is State.QUEUED):
        request, nodes = lease.request, nodes_for(lease.account)
        shape = (*_shape(lease), len(taken))
        if now >= snapshot.deserted.get(lease.id, math.inf):
            result.changes.append(steps.end(lease, State.RELEASED, now, "the command that waited for it is gone"))
        elif shape not in blocked and (spot := place(request, nodes, taken)):
            holder = _offer(lease, spot, snapshot, taken, result, now)
            taken.update((gpu.uuid, holder) for gpu in spot.gpus)
        else:
            reason = blocked.get(shape) or explain(request, nodes, taken)
            if _gives_up(lease, snapshot, result, now):
                result.changes.append(steps.end(lease, State.EXPIRED, now, f"gave up for lack of room: {reason}"))
                continue
            result.keep_waiting(lease, reason)
            if shape not in blocked and request.kind is not Kind.ADOPTED:
                _keep_its_place(lease, candidates(request, nodes), taken)
            blocked[shape] = reason
    return result


def _shape(lease: Lease) -> tuple[object, ...]:
    """All that decides whether it fits."""
    request = lease.request
    return lease.account, request.kind, request.gpus, request.gpu_ids, request.nodes, *request.ruled_out.items()


def _offer(lease: Lease, spot: Spot, snapshot: Snapshot, taken: dict[str, Lease], result: Plan, now: float) -> Lease:
    """Grant the spot, or say what must happen first. Returns the lease as it will be."""
    lacks_gate = lease.runs_as is not None and not spot.node.access.connected
    if lease.id in snapshot.deserted:
        result.keep_waiting(lease, "its `gpu` command has yet to reconnect")
    elif not lacks_gate and _is_fresh_for(lease, spot.node):
        result.changes.append(steps.grant(lease, spot, snapshot.policy, now))
        return result.changes[-1].lease
    else:
        nodes = candidates(lease.request, snapshot.nodes_for(lease.account))
        others = (node for node in nodes if node.name != spot.node.name)
        spots = (spot, *filter(None, (fit(lease.request, node, taken) for node in others)))
        if lacks_gate:
            result.keep_waiting(lease, f"logging in to {spot.node.name} as {spot.node.access.login}", spots)
            result.summon.add((lease.account, spot.node.name))
        else:
            result.keep_waiting(lease, f"checking that {spot.node.name} is still clear", spots)
            result.reread.add(spot.node.name)
    return lease


def _gives_up(lease: Lease, snapshot: Snapshot, result: Plan, now: float) -> bool:
    if lease.request.wait_s is None or now < lease.submitted_at + lease.request.wait_s:
        return False
    # Before saying no, look again: what was in the way may just have gone.
    prompt = (n for n in candidates(lease.request, snapshot.nodes) if n.state is NodeState.UP and not n.lagging)
    unread = [node.name for node in prompt if not _has_seen(lease, node)]
    result.reread.update(unread)
    return not unread


def _keep_its_place(lease: Lease, nodes: list[Node], taken: dict[str, Lease]) -> None:
    """Keep free GPUs from later requests, but only on nodes where this one can start once work there ends."""
    for node in nodes:
        usable = [gpu for gpu in wanted(lease.request, node) if gpu.in_service]
        if is_open(lease.request, node) and len(usable) >= lease.request.gpus:
            for gpu in usable:
                if gpu.state is GpuState.FREE:
                    taken.setdefault(gpu.uuid, lease)


def _has_seen(lease: Lease, node: Node) -> bool:
    return node.newest_lease_seen >= lease.id and not node.outdated


def _is_fresh_for(lease: Lease, node: Node) -> bool:
    """Work started by hand just before the request, or left by the last lease, must be in the reading."""
    return _has_seen(lease, node) and node.age_s is not None and node.age_s <= FRESH_S
