"""Who has each GPU and who it is kept for, as one plan goes along."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpucoord.model.history import SHORT_S
from gpucoord.model.lease import Lease, State
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import Gpu, Node, Snapshot
from gpucoord.model.units import DAY
from gpucoord.policy.estimates import expected_run
from gpucoord.policy.placement import Spot, closed_because, in_service, is_adoptable, wanted

CLEARING_S = 30  # for a GPU's memory to go after its lease has
BOOKING_LEAD_S = DAY  # work with no declared time is kept off booked GPUs at least this long ahead


@dataclass(frozen=True)
class Hold:
    """GPUs, busy or not, that are set aside for a waiting request."""

    lease: Lease
    uuids: frozenset[str]
    until: float  # when it should have them all; infinite behind work with no known end
    lapses_at: float = math.inf
    victims: tuple[Lease, ...] | None = None  # set when the GPUs are being cleared for it, and nobody may borrow them


class Room:
    def __init__(self, snapshot: Snapshot, holding: Iterable[Lease], now: float) -> None:
        self.snapshot, self.now = snapshot, now
        self.taken: dict[str, Lease] = {}
        self.kept: dict[str, Hold] = {}
        self.booked: dict[str, list[Lease]] = {}
        self._busy_until: dict[str, float] = {}  # by node
        self._open: dict[object, list[Node]] = {}
        for lease in holding:
            self._note(lease)
        self.free = {
            node.name: {gpu.uuid: gpu for gpu in node.clear_gpus if gpu.uuid not in self.taken}
            for node in snapshot.nodes
        }
        self.most_free = max(map(len, self.free.values()), default=0)

    def open_to(self, lease: Lease) -> list[Node]:
        """The nodes where nothing but other work can be in its way."""
        if (nodes := self._open.get(lease.shape)) is None:
            account, anybodys = lease.account, lease.shape[1:]
            if anybodys not in self._open:
                self._open[anybodys] = in_service(lease.request, self.snapshot.nodes)
            nodes = self._open[lease.shape] = [
                node
                for node in self._open[anybodys]
                if account not in node.team or not closed_because(lease.request, node.team[account])
            ]
        return nodes

    def spots(self, lease: Lease, nodes: Sequence[Node]) -> Iterator[Spot]:
        """Where it fits now, best first."""
        request, options = lease.request, []
        if request.gpus > self.most_free and request.kind is not Kind.ADOPTED:
            return
        is_plain = not (self.kept or self.booked or request.gpu_ids or request.kind is Kind.ADOPTED)
        end = self.now + (request.time_s or math.inf)
        for number, node in enumerate(nodes):
            free = self.free[node.name]
            if len(free) < request.gpus and request.kind is not Kind.ADOPTED:
                continue
            gpus = (list(free.values()) if is_plain else self.usable(lease, node))[: request.gpus]
            if len(gpus) == request.gpus:
                desktops = sum(gpu.desktop for gpu in gpus) if gpus[-1].desktop else 0
                is_booked = not is_plain and self._is_booked(gpus[-1], lease)
                # Beside work that outlasts it, it keeps no node from coming free.
                outlasts = end > self._busy_until.get(node.name, 0)
                cost = node.lagging, is_booked, desktops, node.name != request.prefer, outlasts, len(free), number
                options.append((cost, node, gpus))
        for _, node, gpus in sorted(options):
            yield Spot(node, tuple(gpus if request.gpu_ids else sorted(gpus, key=lambda gpu: gpu.index)))

    def usable(self, lease: Lease, node: Node) -> list[Gpu]:
        """The GPUs there that it may have now, those that nobody else has a claim on first."""
        request, free = lease.request, self.free[node.name]
        if request.kind is Kind.ADOPTED:
            access = node.access(lease.account)
            return [gpu for gpu in wanted(request, node) if gpu.uuid not in self.taken and is_adoptable(gpu, access)]
        gpus = [gpu for gpu in wanted(request, node) if gpu.uuid in free] if request.gpu_ids else free.values()
        gpus = [gpu for gpu in gpus if not (self.hold_against(lease, gpu) or self.booking_against(lease, gpu))]
        if len(gpus) > request.gpus:
            gpus.sort(key=lambda gpu: (self._is_booked(gpu, lease), gpu.uuid in self.kept))
        return gpus

    def hold_against(self, lease: Lease, gpu: Gpu) -> Hold | None:
        hold = self.kept.get(gpu.uuid)
        if hold is None or hold.lease.id == lease.id:
            return None
        if hold.victims is not None:
            return hold
        if lease.request.preemptible and not hold.lease.request.preemptible:
            return None if hold.until > self.now + self.snapshot.policy.kill_after else hold
        gap = SHORT_S if hold.until == math.inf else hold.until - self.now
        return None if lease.request.time_s is not None and lease.request.time_s <= gap else hold

    def booking_against(self, lease: Lease, gpu: Gpu, start: float | None = None) -> Lease | None:
        """The booking that it would run into, if it started now or at `start`."""
        if gpu.uuid not in self.booked or lease.request.preemptible:
            return None
        start, request = start or self.now, lease.request
        length = request.time_s or max(BOOKING_LEAD_S, expected_run(lease, self.snapshot.history))
        end = lease.booked_until or start + min(length, max(request.max_time.values(), default=math.inf))
        others = (each for each in self.booked[gpu.uuid] if each.id != lease.id)
        return next((each for each in others if each.waiting_since < end and start < (each.booked_until or 0)), None)

    def take(self, lease: Lease, spots: Sequence[Spot]) -> None:
        self._note(lease)
        uuids = [gpu.uuid for spot in spots for gpu in spot.gpus]
        self.taken.update(dict.fromkeys(uuids, lease))
        for free in self.free.values():  # one machine may be in the config under two names
            for uuid in uuids:
                free.pop(uuid, None)
        self.most_free = max(map(len, self.free.values()))

    def keep(self, hold: Hold) -> None:
        self.kept.update(dict.fromkeys(hold.uuids, hold))

    def is_clearing(self, gpu: Gpu) -> bool:
        """It has no lease, and is free or about to be."""
        if gpu.uuid in self.taken:
            return False
        return gpu.empty or self.now < self.snapshot.freed_at.get(gpu.uuid, -math.inf) + CLEARING_S

    def free_by(self, gpu: Gpu, waiter: Lease) -> float:
        """When a waiter can count on having it. Estimates play no part: infinite unless a limit says so."""
        holder, policy = self.taken.get(gpu.uuid), self.snapshot.policy
        if holder is None:
            return self.now if self.is_clearing(gpu) else math.inf
        if holder.state is State.QUEUED:  # granted, but for a fresh reading
            return self.now + (holder.request.time_s or math.inf)
        if holder.state is State.STOPPING or (holder.request.preemptible and not waiter.request.preemptible):
            return self.now + policy.kill_after
        end = holder.expires_at or math.inf
        if end <= self.now:
            can_stop = holder.request.kind.has_session and not holder.request.spared
            end = (holder.reclaim_at or self.now + policy.grace) + policy.kill_after if can_stop else math.inf
        return max(self.now, min(end, holder.stop_at or math.inf))

    def _is_booked(self, gpu: Gpu, unless_by: Lease) -> bool:
        return gpu.uuid in self.booked and all(each.id != unless_by.id for each in self.booked[gpu.uuid])

    def _note(self, lease: Lease) -> None:
        end = lease.expires_at or math.inf
        for slot in lease.gpus:
            self.taken[slot.uuid] = lease
            if end > self._busy_until.get(slot.node, 0):
                self._busy_until[slot.node] = end
