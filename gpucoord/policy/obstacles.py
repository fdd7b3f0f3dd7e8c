"""Why a request waits, in words."""

from gpucoord.model.lease import Lease
from gpucoord.model.snapshot import Gpu, GpuState, Node, NodeState
from gpucoord.model.text import commas, printable
from gpucoord.policy.placement import candidates, closed_because, wanted
from gpucoord.policy.quotas import Allowances, Cap
from gpucoord.policy.room import Room


def explain(lease: Lease, room: Room, limits: Allowances) -> str:
    """One clause a node."""
    request, nodes = lease.request, room.snapshot.nodes
    cap = limits.exceeded(lease)
    if cap and cap.is_hard:
        return printable(_over(cap))
    clauses = [f"{node.name}: {_obstacle(lease, node, room, limits)}" for node in candidates(request, nodes)]
    clauses += [_over(cap)] if cap and clauses else []
    clauses += [
        f"{node.name} has room, but {request.ruled_out[node.name]}"
        for node in nodes
        if node.name in request.ruled_out
        and node.state is NodeState.UP
        and len(room.usable(lease, node)) >= request.gpus
    ]
    return printable("; ".join(clauses)) or "no node in the config can run it any more"


def _over(cap: Cap) -> str:
    return f"it would pass {cap}" + ("" if cap.is_hard else ", so it gives way to anybody else who waits")


def _obstacle(lease: Lease, node: Node, room: Room, limits: Allowances) -> str:
    if node.state is not NodeState.UP:
        return f"{node.state} ({node.detail})" if node.detail else node.state
    if why := closed_because(lease.request, node.access(lease.account)):
        return why
    if cap := limits.exceeded(lease, node.name):
        return _over(cap)
    indexes: dict[str, list[int]] = {}
    for gpu in wanted(lease.request, node):
        indexes.setdefault(_cause(lease, gpu, room), []).append(gpu.index)
    return commas(f"GPU {','.join(map(str, group))} {cause}" for cause, group in indexes.items())


def _cause(lease: Lease, gpu: Gpu, room: Room) -> str:
    if holder := room.taken.get(gpu.uuid):
        going = holder.reclaim and f", being taken back as {holder.reclaim}"
        return f"{'held by' if holder.holding else 'kept for'} lease {holder.id} ({holder.owner}{going or ''})"
    if gpu.state is not GpuState.FREE:
        return f"{gpu.state} ({gpu.detail})"
    if hold := room.hold_against(lease, gpu):
        return f"kept for lease {hold.lease.id} ({hold.lease.owner})"
    if booking := room.booking_against(lease, gpu):
        return f"booked by lease {booking.id} ({booking.owner}) before this would end"
    return "free"
