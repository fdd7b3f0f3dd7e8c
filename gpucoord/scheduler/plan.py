"""The scheduler's entry point: `plan` decides what should change, given a snapshot and the time."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice

from gpucoord.lifecycle import booked_jobs, restarts, steps
from gpucoord.lifecycle.progress import advance
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Lease, Reclaim, State
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import Gpu, Node, NodeState, Snapshot
from gpucoord.resources.feasibility import Allocation, candidates, first_of_one_model, has_enough_nodes
from gpucoord.scheduler.order.queue import Queue, Subqueue, Tier
from gpucoord.scheduler.placement import best_fit, bookings
from gpucoord.scheduler.placement.capacity import Capacity, Hold
from gpucoord.scheduler.placement.holds import choose_hold
from gpucoord.scheduler.placement.inside_booking import BegunBooking, begun_bookings
from gpucoord.scheduler.placement.why_blocked import explain
from gpucoord.scheduler.reclaim import Reclaimer
from gpucoord.text.reasons import End, Reason, Wait

FRESH_S, FRESH_FOR_MANY_S = 1.0, 3.0
# A request that may use only spare GPUs never stops anybody's ordinary work.
MAY_TAKE = {Tier.OVER_CAP: (Reclaim.IDLE, Reclaim.PREEMPTIBLE), Tier.PREEMPTIBLE: (Reclaim.IDLE,)}


@dataclass(frozen=True)
class Ready:
    """A request that fits, and needs only a fresh reading, its gate or its client."""

    reason: Reason
    allocations: tuple[Allocation, ...]  # the best comes first


@dataclass
class Plan:
    capacity: Capacity
    queue: Queue
    changes: list[Change]
    booked: dict[int, list[Gpu]]  # this field and the next two are keyed by lease id
    ready: dict[int, Ready] = field(default_factory=dict)
    holds: dict[int, Hold] = field(default_factory=dict)
    begun: dict[int, BegunBooking] = field(default_factory=dict)  # by the id of each booking that has its GPUs
    wanted: dict[str, set[str]] = field(default_factory=dict)  # by node: who waits for it and is within their caps
    cleared_for: set[int] = field(default_factory=set)  # waiters for whom GPUs have been taken back
    is_contended: bool = False  # a request that could fit has to wait
    reread: set[str] = field(default_factory=set)  # the nodes to read now, without waiting for their timers
    gates_to_connect: set[tuple[str, str]] = field(default_factory=set)  # as (account, node)

    @cached_property
    def hold_starts(self) -> dict[int, float]:
        """For each request that GPUs are kept idle or taken back for, when it should start.

        A request stays listed while other work borrows those GPUs, so that lending them does not cost it its place.
        """
        taken, before = set(self.capacity.taken), self.capacity.snapshot.holds
        starts = {
            number: hold.until
            for number, hold in self.holds.items()
            if hold.victims is not None or hold.uuids - taken or number in before
        }
        return starts | {number: self.capacity.now for number in self.ready if number in before}

    def why_waiting(self, lease: Lease) -> Reason:
        """Return what keeps a request from its GPUs, whether it waits in the queue or for its booking."""
        if not (booking := self.capacity.open_bookings.get(lease.request.booking or 0)):
            return explain(lease, self.capacity, self.queue.limits)
        if booking.id in self.begun:
            return self.begun[booking.id].why_not(lease)
        if booking.waiting_since > self.capacity.now:
            return Wait.BOOKING_AHEAD(label=booking.label, start=booking.waiting_since)
        return Wait.BOOKING_LATE(label=booking.label)


def plan(snapshot: Snapshot, now: float) -> Plan:
    """Advance the leases that hold GPUs, assign the bookings, serve the queue, and end what will wait no longer."""
    changes: list[Change] = []
    holding: list[Lease] = []
    waiting: list[Lease] = []
    open_bookings = snapshot.open_bookings(now)
    in_use = booked_jobs.bookings_with_jobs(snapshot.leases, now) if open_bookings else set()
    for lease in snapshot.leases:
        if lease.holding:
            change = advance(lease, snapshot, now)
            if lease.id in open_bookings:
                change = booked_jobs.next_step(lease, change, lease.id in in_use, now)
            if change:
                changes.append(change)
            # GPUs given back here stay taken: they are granted again only after a later reading.
            holding.append(change.lease if change and change.lease.holding else lease)
        elif change := (
            _withdraw_if_useless(lease, snapshot, now)
            or _undo_clock_jump(lease, snapshot, now)
            or booked_jobs.leave_if_ended(lease, open_bookings, snapshot, now)
        ):
            changes.append(change)
        else:
            waiting.append(lease)

    capacity = Capacity(snapshot, holding, now)
    booked = bookings.assign((lease for lease in waiting if lease.request.start_at), capacity)
    inside = [lease for lease in waiting if lease.request.booking] if open_bookings else []
    if booked:
        awaited = {lease.request.booking for lease in inside}
        waiting = [_ready_to_begin(each, booked, awaited, capacity) if each.id in booked else each for each in waiting]
    queue = Queue(waiting, holding, snapshot, now)
    if booked:
        _withdraw_capped_bookings([lease for lease in waiting if lease.id in booked], queue, capacity)
    ending = {change.lease.id for change in changes if not change.lease.holding}
    result = Plan(capacity, queue, changes, booked, begun=begun_bookings(holding, ending, capacity))
    result.cleared_for = {lease.id for lease in waiting if lease.id in snapshot.cleared_for}
    reclaimer = Reclaimer(capacity, holding, ending)
    one_pass = _Pass(result, reclaimer, waiting)
    one_pass.serve_bookings(inside)
    one_pass.serve_queue()
    one_pass.serve_without_gpus()
    result.changes += reclaimer.withdraw_warnings()
    _lend_gpus(result)
    _give_up([lease for lease in waiting if _has_waited_enough(lease, now)], result)
    return result


def _ready_to_begin(
    booking: Lease, booked: Mapping[int, list[Gpu]], awaited: Container[int | None], capacity: Capacity
) -> Lease:
    """Return a waiting booking as the queue should see it."""
    if booking.id in awaited and booking.admission.booked_on:  # The files of its jobs are only on that node.
        booking = replace(booking, staging=replace(booking.staging, nodes=(booking.admission.booked_on,)))
    return bookings.around_own_work(booking, booked[booking.id], capacity)


def _withdraw_capped_bookings(waiting: Sequence[Lease], queue: Queue, capacity: Capacity) -> None:
    """A booking that would take its owner over a cap gives way to others, so no GPUs are kept idle for it."""
    for lease in (lease for lease in waiting if lease.waiting_since <= capacity.now):
        if queue.limits.exceeded(lease) or queue.limits.exceeded(lease, lease.admission.booked_on):
            bookings.withdraw(lease, capacity)


def _lend_gpus(result: Plan) -> None:
    """Add the grants inside bookings. The ledger takes each only after its booking has let go of the GPUs."""
    latest = {change.lease.id: change.lease for change in result.changes} if result.begun else {}
    for number, booking in result.begun.items():
        if change := booking.lending(latest.get(number, booking.lease)):
            result.changes.append(change)
        result.changes += booking.grants


class _Pass:
    """One pass down the queue."""

    def __init__(self, result: Plan, reclaimer: Reclaimer, waiting: Sequence[Lease]) -> None:
        self._result, self._capacity, self._queue, self._reclaimer = result, result.capacity, result.queue, reclaimer
        self._claimed: set[str] = set()  # the nodes that an earlier request with a hold could use
        self._tried: set[object] = set()
        self._in_queue = [each for each in waiting if each.joins_queue_at <= self._capacity.now] if result.begun else []
        owners = {lease.owner for lease in self._in_queue}
        self._own_bookings = [each for each in result.begun.values() if each.lease.owner in owners]

    def serve_bookings(self, inside: Sequence[Lease]) -> None:
        """Start the requests with --in, oldest first. One that does not fit holds up only those that are like it."""
        blocked: set[object] = set()
        for lease in inside:
            booking = self._result.begun.get(lease.request.booking or 0)
            is_due = booking and lease.may_start_at <= self._capacity.now and lease.subqueue_key not in blocked
            if booking and is_due and not self._enter(lease, booking):
                blocked.add(lease.subqueue_key)

    def serve_queue(self) -> None:
        while not self._is_exhausted() and (subqueue := self._queue.pop()):
            lease, nodes = subqueue.leases[0], self._nodes_for(subqueue)
            options = best_fit.allocations(self._capacity, lease, nodes)
            if allocations := first_of_one_model(options, lease.needs.node_count, lambda each: each.gpus):
                self._capacity.take(self._offer(lease, allocations, nodes), allocations)
                self._queue.granted(subqueue, (allocation.node.name for allocation in allocations))
            elif any(self._may_borrow(lease, each) and self._enter(lease, each) for each in self._own_bookings):
                self._queue.skip(subqueue)  # Those GPUs count as its owner's already.
            elif _has_waited_enough(lease, self._capacity.now) or lease.request.kind is Kind.ADOPTED:
                if self._is_capped(lease, nodes) and not subqueue.is_over_cap:
                    self._queue.demote(subqueue)
                else:
                    self._queue.skip(subqueue)
            elif cleared := self._clear_for(lease, subqueue.tier, nodes):
                self._result.is_contended = True
                self._queue.granted(subqueue, cleared)
            else:
                self._hold_for(subqueue, nodes)
                if self._is_capped(lease, nodes):
                    self._queue.demote(subqueue)

    def serve_without_gpus(self) -> None:
        """Give the requests with -g 0 what the requests for GPUs have left."""
        queue, capacity, claimed = self._queue.without_gpus, self._capacity, set[str]()
        while lease := queue.first():
            nodes = capacity.open_to(lease)
            allocations = list(islice(best_fit.allocations(capacity, lease, nodes), lease.needs.node_count))
            if len(allocations) == lease.needs.node_count:
                capacity.take(self._offer(lease, allocations, nodes), allocations)
                queue.granted(lease)
            elif _has_waited_enough(lease, capacity.now):
                queue.skip(lease)
            elif self._clear_for(lease, Tier.PREEMPTIBLE if lease.request.preemptible else Tier.WITHIN_SHARE, nodes):
                queue.granted(lease)
            else:
                queue.blocked(lease)
                unclaimed = [node for node in nodes if node.name not in claimed]
                if hold := choose_hold(lease, unclaimed, capacity, lease.waiting_since):
                    self._keep(hold)
                    claimed.update(node.name for node in nodes)

    def _may_borrow(self, lease: Lease, booking: BegunBooking) -> bool:
        """Whether a job without --in, which would have to wait, may use its owner's booking.

        Nothing ends such a job with the booking. So it must end by then anyway, or be in nobody's way.
        """
        request, capacity = lease.request, self._capacity
        if lease.owner != booking.lease.owner or request.kind is not Kind.JOB or request.preemptible:
            return False
        if request.rendezvous or any(
            slot.uuid in capacity.kept and capacity.kept[slot.uuid].victims for slot in booking.lease.gpus
        ):
            return False
        if capacity.now + (request.time_s or math.inf) <= booking.lease.booking_end:
            return True
        others = (each for each in self._in_queue if each.owner != lease.owner and not each.request.preemptible)
        return not any(node.name == booking.node.name for each in others for node in capacity.open_to(each))

    def _enter(self, lease: Lease, booking: BegunBooking) -> bool:
        """Offer the lease GPUs of a booking. Return False if it does not fit there now."""
        if not (allocation := booking.place(lease)):
            return False
        if reason := self._what_comes_first(lease, [allocation.node]):
            self._result.ready[lease.id] = Ready(reason, (allocation,))
        else:
            ends_by = booking.lease.booking_end if lease.request.booking else None
            if ends_by:  # Reports count its wait only from the start of the booking.
                lease = replace(lease, eligible_at=max(lease.waiting_since, booking.lease.started_at or 0))
            change = steps.grant(lease, [allocation], (), self._capacity.snapshot, self._capacity.now, ends_by)
            booking.grants.append(change)
            lease = change.lease
        booking.take(lease, allocation)
        return True

    def _is_capped(self, lease: Lease, nodes: Sequence[Node]) -> bool:
        """Whether a cap keeps the request off some node. A soft cap may still let it run after everybody else."""
        return len(nodes) < len(self._capacity.open_to(lease))

    def _is_exhausted(self) -> bool:
        """Whether no request further down the queue could change anything."""
        if len(self._claimed) < len(self._capacity.free) or self._reclaimer.has_any or self._own_bookings:
            return False
        return self._capacity.most_free < self._queue.smallest and not self._queue.can_start_on_busy_gpus

    def _nodes_for(self, subqueue: Subqueue) -> list[Node]:
        lease, limits, wanted = subqueue.leases[0], self._queue.limits, self._result.wanted
        nodes = self._capacity.open_to(lease)
        if not limits.any_apply:
            return nodes
        own_cap = limits.exceeded(lease)

        def is_allowed(name: str) -> bool:
            caps = [cap for cap in (own_cap, limits.exceeded(lease, name)) if cap]
            is_spare = subqueue.tier is Tier.OVER_CAP and wanted.get(name, set()) <= {lease.owner}
            return not caps or ((is_spare or subqueue.tier is Tier.CLEARED) and not any(cap.is_hard for cap in caps))

        return [node for node in nodes if is_allowed(node.name)]

    def _offer(self, lease: Lease, allocations: Sequence[Allocation], nodes: Sequence[Node]) -> Lease:
        """Grant the GPUs, or record what must happen first. Return the lease as it will be."""
        result, capacity = self._result, self._capacity
        if not (reason := self._what_comes_first(lease, [allocation.node for allocation in allocations])):
            change = steps.grant(lease, allocations, self._with_rendezvous(), capacity.snapshot, capacity.now)
            result.changes.append(change)
            return change.lease
        # Only a client that is about to stage its job file needs the alternatives.
        if not lease.token and len(allocations) == 1:
            allocations = list(best_fit.allocations(capacity, lease, nodes))
        result.ready[lease.id] = Ready(reason, tuple(allocations))
        return lease

    def _with_rendezvous(self) -> Iterator[Lease]:
        """Yield the leases that have a port for their ranks to meet on, with those that this plan has granted."""
        leases = chain(self._capacity.snapshot.leases, (change.lease for change in self._result.changes))
        yield from (lease for lease in leases if lease.rendezvous_port)

    def _what_comes_first(self, lease: Lease, chosen: Sequence[Node]) -> Reason | None:
        """Return what must happen before a request that fits on these nodes is granted, and ask for that."""
        result = self._result
        if _is_deserted(lease, self._capacity.snapshot):
            return Wait.CLIENT_AWAY()
        if offline := [node for node in chosen if lease.runs_as and not node.access(lease.account).connected]:
            result.gates_to_connect.update((lease.account, node.name) for node in chosen)
            return Wait.LOGGING_IN(node=offline[0].name, login=offline[0].access(lease.account).login)
        if unread := [node.name for node in chosen if not _is_fresh_for(lease, node)]:
            result.reread.update(unread)
            return Wait.READING_NODE(node=chosen[0].name) if len(chosen) == 1 else Wait.READING_NODES()
        return None

    def _clear_for(self, lease: Lease, tier: Tier, nodes: Sequence[Node]) -> list[str] | None:
        """Try to take back what the request needs. Return the nodes where that is, or None if it cannot be done."""
        result = self._result
        if not self._reclaimer.has_any or _is_deserted(lease, self._capacity.snapshot):
            return None
        clearing = self._reclaimer.clear_for(lease, nodes, MAY_TAKE.get(tier, tuple(Reclaim)))
        if clearing is None:
            return None
        self._keep(clearing.hold)
        result.changes += clearing.changes
        if any(change.lease.state is not State.RUNNING for change in clearing.changes):
            result.cleared_for.add(lease.id)
        return clearing.nodes

    def _hold_for(self, subqueue: Subqueue, nodes: Sequence[Node]) -> None:
        result, capacity, lease = self._result, self._capacity, subqueue.leases[0]
        if not nodes or (lease.needs.node_count > 1 and not has_enough_nodes(lease.needs, nodes)):
            return
        result.is_contended = True
        time_s = lease.request.time_s if capacity.has_appointments else None
        attempt = lease.owner, lease.placement_key, len(nodes), time_s
        if attempt in self._tried:
            return
        self._tried.add(attempt)
        for node in nodes if subqueue.tier < Tier.OVER_CAP else ():
            result.wanted.setdefault(node.name, set()).add(lease.owner)
        unclaimed = [node for node in nodes if node.name not in self._claimed]
        if unclaimed and (hold := choose_hold(lease, unclaimed, capacity, self._queue.needed_since(lease))):
            self._keep(hold)
            self._claimed.update(node.name for node in nodes)

    def _keep(self, hold: Hold) -> None:
        self._capacity.keep(hold)
        self._result.holds[hold.lease.id] = hold


def _withdraw_if_useless(lease: Lease, snapshot: Snapshot, now: float) -> Change | None:
    if lease.request.attended and now >= snapshot.deserted.get(lease.id, math.inf):
        return steps.end(lease, State.RELEASED, now, End.CLIENT_GONE())
    if lease.request.start_at and now >= (lease.booked_until or 0):
        return steps.end(lease, State.EXPIRED, now, End.BOOKING_PASSED())
    return None


def _undo_clock_jump(lease: Lease, snapshot: Snapshot, now: float) -> Change | None:
    """Let a request join the queue if the clock was set back, which would otherwise delay it by as much."""
    latest = max(now + restarts.pause_s(lease.restarts, snapshot.policy), lease.request.not_before or 0)
    if lease.eligible_at and lease.eligible_at > latest:
        return Change(replace(lease, eligible_at=now), "eligible")
    return None


def _is_deserted(lease: Lease, snapshot: Snapshot) -> bool:
    return lease.request.attended and lease.id in snapshot.deserted


def _has_waited_enough(lease: Lease, now: float) -> bool:
    return lease.request.wait_s is not None and now >= lease.submitted_at + lease.request.wait_s


def _give_up(leases: Sequence[Lease], result: Plan) -> None:
    capacity = result.capacity
    for lease in (lease for lease in leases if lease.id not in capacity.served):
        # Read the nodes again before giving up, because what was in the way may just have gone.
        nodes = candidates(lease, capacity.snapshot.nodes)
        unread = [n.name for n in nodes if n.state is NodeState.UP and not n.lagging and not _has_seen(lease, n)]
        result.reread.update(unread)
        # A gate that logs in again rejects the start that it was given, but is back in a moment.
        is_returning = lease.attempt and any(node.state is NodeState.CONNECTING for node in nodes)
        if not (unread or is_returning):
            reason = End.NO_ROOM(why=result.why_waiting(lease))
            result.changes.append(steps.end(lease, State.EXPIRED, capacity.now, reason))


def _has_seen(lease: Lease, node: Node) -> bool:
    return node.newest_lease_seen >= (lease.sweep or lease.id) and not node.outdated


def _is_fresh_for(lease: Lease, node: Node) -> bool:
    """Whether the reading would show work started by hand just before the request, or left by the last lease."""
    # Each of several nodes may be slow, and they must all be fresh at once.
    limit = FRESH_S if lease.needs.node_count == 1 else FRESH_FOR_MANY_S
    return _has_seen(lease, node) and node.age_s is not None and node.age_s <= limit
