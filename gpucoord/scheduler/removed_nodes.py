"""What the removal of nodes from the config means for the requests that wait, and for bookings.

No request is ended for it. A node may be removed by mistake, or only for a repair, and then a request keeps its place.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from gpucoord.common.errors import GpuError
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Lease, State
from gpucoord.model.messages import Event
from gpucoord.model.snapshot import Node, Snapshot
from gpucoord.resources.feasibility import candidates, has_enough_nodes
from gpucoord.scheduler.admission import admit
from gpucoord.text.reasons import NodeGone

EVENT = Event.NODE_REMOVED.value


def consequences(
    snapshot: Snapshot, removed: Sequence[Node], now: float, seen: Container[int] = ()
) -> Iterator[Change]:
    """Yield a change for each lease whose owner must be told. Leases whose id is in `seen` are not looked at."""
    names = {node.name for node in removed}
    rest = replace(snapshot, nodes=tuple(node for node in snapshot.nodes if node.name not in names))
    moved: dict[int | None, str | None] = {}  # the node that each booking has left
    for lease in _waiting(snapshot):
        if lease.id in seen:
            continue
        if lease.request.start_at and lease.admission.booked_on in names:
            change = _move_booking(lease, rest, now)
            # The next booking must not be moved to the same GPUs.
            rest = replace(rest, leases=tuple(change.lease if each.id == lease.id else each for each in rest.leases))
            if change.lease.admission != lease.admission:
                moved[lease.id] = lease.admission.booked_on
            yield change
        elif (booking := lease.request.booking) in moved:
            left = replace(lease.request, booking=None)
            news = NodeGone.LEFT_BEHIND(booking=booking, label=lease.sweep or lease.id)
            yield Change(replace(lease, request=left), EVENT, detail=str(news), removed_node=moved[booking])
        elif not lease.request.start_at and (found := _of_request(lease, rest.nodes, removed)):
            if lease.sweep and _is_told_with_sweep(lease, rest, removed):
                continue
            yield found


def _waiting(snapshot: Snapshot) -> Iterable[Lease]:
    for lease in snapshot.leases:
        tally = snapshot.tallies.get(lease.id)
        if lease.state is State.QUEUED and not lease.is_called_off and not (tally and tally.have_all_started):
            yield lease


def _of_request(lease: Lease, rest: Sequence[Node], removed: Sequence[Node]) -> Change | None:
    """A request that may go anywhere, and has other nodes to go to, did not wait for the removed ones."""
    lost = tuple(node.name for node in candidates(lease, removed))
    if not lost:
        return None
    others = candidates(lease, rest)
    if not has_enough_nodes(lease.needs, others):
        news = NodeGone.STRANDED(nodes=lost, label=lease.label)
    elif lease.request.on:
        news = NodeGone.NARROWED(nodes=lost, others=tuple(node.name for node in others))
    else:
        return None
    return Change(lease, EVENT, detail=str(news), removed_node=lost[0])


def _is_told_with_sweep(member: Lease, rest: Snapshot, removed: Sequence[Node]) -> bool:
    """A member that must go back to its files may be stranded although its sweep is not."""
    return any(each.id == member.sweep and _of_request(each, rest.nodes, removed) for each in rest.leases)


def _move_booking(booking: Lease, rest: Snapshot, now: float) -> Change:
    """Book it on another node that its owner allowed, by the rules for a new booking. Its limits stay as they were."""
    node = booking.admission.booked_on
    others = replace(rest, leases=tuple(each for each in rest.leases if each.id != booking.id))
    try:
        # A booking whose time has come, and that still waits, would be refused as being in the past.
        other = admit(booking, others, min(now, booking.waiting_since)).admission.booked_on
    except GpuError:
        news = NodeGone.BOOKING_STRANDED(node=node, label=booking.label)
        return Change(booking, EVENT, detail=str(news), removed_node=node)
    moved = replace(booking, admission=replace(booking.admission, booked_on=other))
    return Change(moved, EVENT, detail=str(NodeGone.BOOKING_MOVED(node=node, other=other)))
