"""Who has each GPU and who it is kept for. One plan updates this as it goes down the queue."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gpucoord.common.units import DAY
from gpucoord.model.lease import Lease, Slot, State
from gpucoord.model.maintenance import Maintenance
from gpucoord.model.snapshot import Gpu, Node, Snapshot
from gpucoord.model.use.past_use import SHORT_S
from gpucoord.resources.cpus_and_ram import Amounts
from gpucoord.resources.feasibility import Allocation, closed_because, in_service
from gpucoord.scheduler.order.run_time_estimates import expected_run
from gpucoord.scheduler.placement.host_capacity import HostCapacity
from gpucoord.text import maintenance
from gpucoord.text.reasons import Reason, Wait

CLEARING_S = 30  # how long a GPU's memory may stay in use after its lease has ended
BOOKING_LEAD_S = DAY  # work with no declared time keeps this far from a booking or from maintenance


@dataclass(frozen=True)
class Hold:
    """GPUs, CPUs and RAM, busy or not, that are kept for a waiting request."""

    lease: Lease
    uuids: frozenset[str]
    until: float  # when the request should have them all; infinite behind work with no known end
    lapses_at: float = math.inf
    victims: tuple[Lease, ...] | None = None  # set if the GPUs are being taken back; then nobody may borrow them
    hosts: Mapping[str, Amounts] = field(default_factory=dict)  # by node, the CPUs and RAM that must stay spare


class Capacity:
    def __init__(self, snapshot: Snapshot, holding: Iterable[Lease], now: float) -> None:
        self.snapshot, self.now = snapshot, now
        self.taken: dict[str, Lease] = {}
        self.sharers: dict[str, list[Lease]] = {}  # all the leases on a shared GPU; `taken` has only the last
        self._ports: dict[tuple[str, int], Lease] = {}  # by node and number
        self.kept: dict[str, Hold] = {}
        self.booked: dict[str, list[Lease]] = {}
        self.busy_until: dict[str, float] = {}  # by node
        self._open: dict[object, list[Node]] = {}
        self.guests: dict[str, list[Lease]] = {}  # the leases on a GPU that a booking has lent; `taken` has the booking
        self.open_bookings = snapshot.open_bookings(now)
        self.maintenance = {
            gpu.uuid: planned
            for node in snapshot.nodes
            for gpu in (node.gpus if node.maintenance else ())
            if (planned := node.maintenance_of(gpu))
        }
        holding = self._holding = list(holding)
        self.hosts: dict[str, HostCapacity] = {}  # by node; `host` adds each when it is first needed
        self._host_holds: dict[str, list[Hold]] = {}
        self.served: set[int] = set()  # the requests that this plan has found room for
        for lease in holding:
            self._note(lease)
        for lease in holding:
            if lease.lent:
                self._keep_lent(lease)
        self.free = {
            node.name: {gpu.uuid: gpu for gpu in self._in_order(node.free_gpus) if gpu.uuid not in self.taken}
            for node in snapshot.nodes
        }
        self.most_free = max(map(len, self.free.values()), default=0)

    @property
    def has_appointments(self) -> bool:
        """Whether a booking or maintenance lies ahead, so that a request's length and owner matter to its placement."""
        return bool(self.booked or self.maintenance)

    def open_to(self, lease: Lease) -> list[Node]:
        """Return the nodes where only other work can be in the lease's way."""
        if (nodes := self._open.get(lease.placement_key)) is None:
            any_account = lease.placement_key[1:]
            if any_account not in self._open:
                self._open[any_account] = in_service(lease, self.snapshot.nodes)
            nodes = self._open[lease.placement_key] = [
                node
                for node in self._open[any_account]
                if lease.account not in node.team or not closed_because(lease, node.team[lease.account])
            ]
        return nodes

    def hand_habit(self, gpu: Gpu) -> int:
        """Return how likely it is that somebody starts work on the GPU by hand. This only decides between equals."""
        return self.snapshot.hand_habits.get(gpu.uuid, 0)

    def holders(self, uuid: str) -> list[Lease]:
        if uuid in self.guests:
            return [self.taken[uuid], *self.guests[uuid]]
        return self.sharers.get(uuid) or ([self.taken[uuid]] if uuid in self.taken else [])

    def host(self, node: Node) -> HostCapacity:
        if node.name not in self.hosts:
            self.hosts[node.name] = HostCapacity(node, self._holding)
        return self.hosts[node.name]

    def shortage(self, lease: Lease, node: Node) -> Reason | None:
        """Return what the node now lacks for this lease, apart from GPUs."""
        return self.obstacle(lease, node) or (
            self._lack_of_host(lease, node) if lease.needs.takes_cpus_or_ram else None
        )

    def obstacle(self, lease: Lease, node: Node) -> Reason | None:
        """Return what keeps the lease off the node, and what a hold would not help against."""
        # If two servers had one port, somebody's tunnel would lead to the other's server.
        for port in lease.needs.fixed_ports:
            if other := self._ports.get((node.name, port)):
                return Wait.PORT_TAKEN(lease=other.title, port=port)
        for each in node.maintenance if not lease.needs.gpus else ():  # Other leases meet it at their GPUs.
            if not each.uuid and each.overlaps(self.now, self.end_of_run(lease, self.now)):
                return Wait.NODE_MAINTENANCE_FIRST(period=maintenance.period(each))
        return None

    def wanted_by(self, lease: Lease, node: Node) -> Amounts:
        """Return the CPUs and RAM that must be spare for the lease to start, if nothing is kept for others."""
        return self.host(node).wanted_by(lease, len(self.free[node.name]))

    def wanted_with_holds(self, lease: Lease, node: Node) -> Amounts:
        wanted = self.wanted_by(lease, node)
        for hold in self._holds_on_host(lease, node):
            pairs = zip(wanted, hold.hosts[node.name], strict=True)
            wanted = Amounts(*(own + kept if own else 0 for own, kept in pairs))
        return wanted

    def keep(self, hold: Hold) -> None:
        self.kept.update(dict.fromkeys(hold.uuids, hold))
        for name in hold.hosts:
            self._host_holds.setdefault(name, []).append(hold)

    def hold_against(self, lease: Lease, gpu: Gpu) -> Hold | None:
        hold = self.kept.get(gpu.uuid)
        return hold if hold and self._must_respect(lease, hold) else None

    def booking_against(self, lease: Lease, gpu: Gpu, start: float | None = None) -> Lease | None:
        """Return the booking that the lease would run into, if it started now or at `start`."""
        if gpu.uuid not in self.booked or lease.request.preemptible:
            return None
        start = start or self.now
        end = self.end_of_run(lease, start)
        # A booking can begin around its owner's work, but not around their other bookings.
        exempt = None if lease.request.start_at else lease.owner
        others = (each for each in self.booked[gpu.uuid] if each.id != lease.id and each.owner != exempt)
        return next((each for each in others if each.waiting_since < end and start < (each.booked_until or 0)), None)

    def maintenance_against(self, lease: Lease, gpu: Gpu, start: float | None = None) -> Maintenance | None:
        """Return the maintenance that the lease would run into, if it started now or at `start`."""
        if gpu.uuid not in self.maintenance:
            return None
        start = start or self.now
        if any(each.id == lease.id for each in self.booked.get(gpu.uuid, ())):
            # The booking was made before the maintenance was planned. It keeps the time that the maintenance leaves.
            return next((each for each in self.maintenance[gpu.uuid] if each.is_in_force(start)), None)
        end = self.end_of_run(lease, start)
        return next((each for each in self.maintenance[gpu.uuid] if each.overlaps(start, end)), None)

    def is_wanted_sooner(self, lease: Lease, gpu: Gpu) -> bool:
        return bool(self.booking_against(lease, gpu) or self.maintenance_against(lease, gpu))

    def end_of_run(self, lease: Lease, start: float) -> float:
        """Return until when work that starts at `start` must be expected to keep its GPUs."""
        length = lease.request.time_s or max(BOOKING_LEAD_S, expected_run(lease, self.snapshot.history))
        end = lease.booked_until or start + min(length, max(lease.admission.max_time.values(), default=math.inf))
        booking = self.open_bookings.get(lease.request.booking or 0)
        return min(end, booking.booking_end) if booking else end

    def can_be_kept(self, lease: Lease, gpu: Gpu) -> bool:
        """Whether a hold for this lease may include the GPU."""
        is_open = gpu.in_service and gpu.uuid not in self.kept
        return is_open and not ((self.booked or self.maintenance) and self.is_wanted_sooner(lease, gpu))

    def take(self, lease: Lease, allocations: Sequence[Allocation]) -> None:
        self._note(lease)
        self._take_hosts(lease, allocations)
        if lease.lent and lease.holding:
            self._keep_lent(lease)
        uuids = [gpu.uuid for allocation in allocations for gpu in allocation.gpus]
        if not lease.holding:
            self._claim(lease, [slot for allocation in allocations for slot in allocation.slots])
        for free in self.free.values():  # one machine may be in the config under two names
            for uuid in uuids:
                free.pop(uuid, None)
        self.most_free = max(map(len, self.free.values()))

    def take_as_guest(self, lease: Lease, allocation: Allocation) -> None:
        """Note a lease that starts on GPUs of a booking. To everybody else, those GPUs stay the booking's."""
        self._take_hosts(lease, [allocation])
        for slot in allocation.slots:
            self.guests.setdefault(slot.uuid, []).append(lease)

    def is_clearing(self, gpu: Gpu) -> bool:
        """Whether the GPU has no lease, and is free or about to be."""
        if gpu.uuid in self.taken:
            return False
        return gpu.empty or self.now < self.snapshot.freed_at.get(gpu.uuid, -math.inf) + CLEARING_S

    def free_by(self, gpu: Gpu, waiter: Lease) -> float:
        """Return when a waiter can count on having the GPU. Only limits count, so without one this is infinite."""
        if gpu.uuid in waiter.lent and not waiter.holding:  # the booking begins around its owner's work
            return self.now
        if gpu.uuid in self.guests:
            return max(self.gone_by(holder, waiter) for holder in self.holders(gpu.uuid))
        if gpu.uuid in self.sharers:
            return max(self.gone_by(holder, waiter) for holder in self.sharers[gpu.uuid])
        if gpu.uuid in self.taken:
            return self.gone_by(self.taken[gpu.uuid], waiter)
        return self.now if self.is_clearing(gpu) else math.inf

    def gone_by(self, holder: Lease, waiter: Lease) -> float:
        """Return when the waiter can count on the end of the holder."""
        policy = self.snapshot.policy
        if holder.state is State.QUEUED:  # it is granted as soon as there is a fresh reading
            return self.now + (holder.request.time_s or math.inf)
        if holder.state is State.STOPPING or (holder.request.preemptible and not waiter.request.preemptible):
            return self.now + policy.kill_after
        end = holder.expires_at or math.inf
        if end <= self.now:
            can_stop = holder.request.kind.has_session and self.snapshot.stops_overtime
            # A warning that has been given does not count. A hold would move to that GPU, the request that the warning
            # was for would warn another lease, and this would repeat in every plan.
            end = self.now + policy.grace + policy.kill_after if can_stop else math.inf
        return max(self.now, min(end, holder.stop_at or math.inf))

    def _must_respect(self, lease: Lease, hold: Hold) -> bool:
        """Whether the lease could delay the request that has the hold."""
        if hold.lease.id == lease.id:
            return False
        if hold.victims is not None:
            return True
        if lease.request.preemptible and not hold.lease.request.preemptible:
            return hold.until <= self.now + self.snapshot.policy.kill_after
        gap = SHORT_S if hold.until == math.inf else hold.until - self.now
        return lease.request.time_s is None or lease.request.time_s > gap

    def _holds_on_host(self, lease: Lease, node: Node) -> list[Hold]:
        """Nothing is kept from a request with GPUs for one without."""
        holds = self._host_holds.get(node.name, ())
        return [each for each in holds if (each.uuids or not lease.needs.gpus) and self._must_respect(lease, each)]

    def _lack_of_host(self, lease: Lease, node: Node) -> Reason | None:
        host = self.host(node)
        if lack := host.why_not(lease, self.wanted_by(lease, node)):
            return lack
        if host.spare.covers(wanted := self.wanted_with_holds(lease, node)):
            return None
        lacks_ram = host.spare.covers(Amounts(cpus=wanted.cpus, cpus_without_gpus=wanted.cpus_without_gpus))
        waiter = next(each.lease for each in self._holds_on_host(lease, node) if any(each.hosts[node.name]))
        return Wait.HOST_KEPT(what="RAM is" if lacks_ram else "CPUs are", lease=waiter.title)

    def _take_hosts(self, lease: Lease, allocations: Sequence[Allocation]) -> None:
        self.served.add(lease.id)
        for allocation in allocations if lease.needs.goes_beyond_gpus else ():
            self.host(allocation.node).take(lease, allocation.cpus)
            for port in lease.needs.fixed_ports:
                self._ports[allocation.node.name, port] = lease

    def _in_order(self, gpus: list[Gpu]) -> list[Gpu]:
        return sorted(gpus, key=lambda gpu: (gpu.desktop, self.hand_habit(gpu))) if self.snapshot.hand_habits else gpus

    def _note(self, lease: Lease) -> None:
        end = lease.expires_at or math.inf
        self._claim(lease, lease.held_gpus)
        for node in lease.nodes:
            if end > self.busy_until.get(node, 0):
                self.busy_until[node] = end
            for port in lease.needs.fixed_ports if node not in lease.vacated else ():
                self._ports[node, port] = lease

    def _keep_lent(self, booking: Lease) -> None:
        if booking.is_open_booking(self.now):
            for uuid in booking.lent:
                self.guests[uuid] = self.holders(uuid)
                self.sharers.pop(uuid, None)
                self.taken[uuid] = booking

    def _claim(self, lease: Lease, slots: Sequence[Slot]) -> None:
        for slot in slots:
            self.taken[slot.uuid] = lease
            if lease.needs.share_mib:
                self.sharers.setdefault(slot.uuid, []).append(lease)
