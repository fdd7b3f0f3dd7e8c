"""The scheduler: what should change, given how things are."""

from dataclasses import dataclass, field

from gpucoord.model.lease import Lease, State
from gpucoord.model.orders import Change
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import GpuState, Node, NodeState, Snapshot
from gpucoord.policy import steps
from gpucoord.policy.obstacles import explain
from gpucoord.policy.placement import Spot, candidates, fit, place, wanted
from gpucoord.policy.progress import advance

FRESH_S = 1.0


@dataclass(frozen=True)
class Wait:
    reason: str
    spots: tuple[Spot, ...] = ()  # it fits in these, best first, and needs only a fresh reading


@dataclass
class Plan:
    changes: list[Change] = field(default_factory=list)
    waits: dict[int, Wait] = field(default_factory=dict)  # by lease id, in the order of the queue
    reread: set[str] = field(default_factory=set)  # nodes to read now, ahead of their timer


def plan(snapshot: Snapshot, now: float) -> Plan:
    result = Plan()
    for lease in snapshot.leases:
        if lease.holding and (change := advance(lease, snapshot, now)):
            result.changes.append(change)
    # GPUs given back above stay taken here: they are granted again only after a later reading.
    taken = snapshot.holders()
    for lease in snapshot.leases:
        if lease.state is State.QUEUED:
            _serve(lease, snapshot, taken, result, now)
    return result


def _serve(lease: Lease, snapshot: Snapshot, taken: dict[str, Lease], result: Plan, now: float) -> None:
    """Grant, drop or keep one request. What it gets or waits for is added to `taken`."""
    request = lease.request
    deserted_until = snapshot.deserted.get(lease.id)
    if deserted_until is not None and now >= deserted_until:
        result.changes.append(steps.end(lease, State.RELEASED, now, "the command that waited for it is gone"))
        return

    nodes = candidates(request, snapshot.nodes)
    if spot := place(request, nodes, taken):
        if deserted_until is not None:
            result.waits[lease.id] = Wait("waiting for its `gpu` command to reconnect")
        elif _is_fresh_for(lease, spot.node):
            change = steps.grant(lease, spot, snapshot.policy, now)
            result.changes.append(change)
            lease = change.lease
        else:
            others = filter(None, (fit(request, node, taken) for node in nodes if node is not spot.node))
            result.waits[lease.id] = Wait(f"checking that {spot.node.name} is still clear", (spot, *others))
            result.reread.add(spot.node.name)
        taken.update((gpu.uuid, lease) for gpu in spot.gpus)
        return

    reason = explain(request, snapshot.nodes, taken)
    if request.wait_s is not None and now >= lease.submitted_at + request.wait_s:
        # Before saying no, look again: what was in the way may just have gone.
        unread = [n.name for n in nodes if n.state is NodeState.UP and not n.lagging and not _has_seen(lease, n)]
        if not unread:
            result.changes.append(steps.end(lease, State.EXPIRED, now, reason))
            return
        result.reread.update(unread)
    result.waits[lease.id] = Wait(reason)
    if request.kind is not Kind.ADOPTED:
        _keep_its_place(lease, nodes, taken)


def _keep_its_place(lease: Lease, nodes: list[Node], taken: dict[str, Lease]) -> None:
    """Keep free GPUs from later requests, but only on nodes where this one can start once work there ends."""
    for node in nodes:
        usable = [gpu for gpu in wanted(lease.request, node) if gpu.in_service]
        if node.state is NodeState.UP and len(usable) >= lease.request.gpus:
            for gpu in usable:
                if gpu.state is GpuState.FREE:
                    taken.setdefault(gpu.uuid, lease)


def _has_seen(lease: Lease, node: Node) -> bool:
    return node.newest_lease_seen >= lease.id and not node.outdated


def _is_fresh_for(lease: Lease, node: Node) -> bool:
    """Work started by hand just before the request, or left by the last lease, must be in the reading."""
    return _has_seen(lease, node) and node.age_s is not None and node.age_s <= FRESH_S
