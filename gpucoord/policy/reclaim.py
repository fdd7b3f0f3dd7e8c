"""Taking GPUs back: only for a waiter who then starts, and from as few leases as will do."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpucoord.model.lease import Lease, Reclaim, State
from gpucoord.model.orders import Change
from gpucoord.model.request import MOST_STARTS, Kind
from gpucoord.model.snapshot import Gpu, Node, Snapshot
from gpucoord.policy import steps
from gpucoord.policy.incidents import is_strangers
from gpucoord.policy.placement import wanted
from gpucoord.policy.room import Hold, Room

HARM = {grounds: number for number, grounds in enumerate(Reclaim)}


class Clearing(NamedTuple):
    node: str
    hold: Hold
    changes: list[Change]


def grounds_for(lease: Lease, snapshot: Snapshot, now: float) -> Reclaim | None:
    request = lease.request
    if lease.state is not State.RUNNING:
        return None
    if request.preemptible and lease.attempt < MOST_STARTS:
        return Reclaim.PREEMPTIBLE
    if request.kind is not Kind.JOB and lease.id in snapshot.empty_since:
        is_due = now >= max(snapshot.empty_since[lease.id] + snapshot.policy.idle_after, lease.kept_until or 0)
        return Reclaim.IDLE if is_due else None
    # A lease that started nothing can stop nothing, so ending it would free no GPU.
    return Reclaim.OVERTIME if lease.overtime and request.kind.has_session and not request.spared else None


class Reclaimer:
    def __init__(self, room: Room, holding: Sequence[Lease], ending: Iterable[int]) -> None:
        self._room, self._policy = room, room.snapshot.policy
        self._leaving = {*ending, *(lease.id for lease in holding if lease.state is State.STOPPING)}
        staying = [lease for lease in holding if lease.id not in self._leaving]
        self._grounds = {lease.id: why for lease in staying if (why := grounds_for(lease, room.snapshot, room.now))}
        self._warned = {lease.id: lease for lease in staying if lease.reclaim_at is not None}
        self._doomed: set[int] = set()
        self._nodes = {lease.node for lease in holding if lease.id in self._grounds or lease.id in self._leaving}
        self._hopeless: set[object] = set()

    @property
    def has_any(self) -> bool:
        return bool(self._nodes)

    def clear_for(self, waiter: Lease, nodes: Sequence[Node], grounds: tuple[Reclaim, ...]) -> Clearing | None:
        request = waiter.request
        key = waiter.shape, grounds, request.time_s if self._room.booked else None, *(node.name for node in nodes)
        if key in self._hopeless or request.node_count > 1:
            return None
        options = {node.name: self._option(waiter, node, grounds) for node in nodes if node.name in self._nodes}
        holds = [(hold, name) for name, hold in options.items() if hold]
        if not holds:
            self._hopeless.add(key)
            return None
        hold, node = min(holds, key=lambda each: self._cost(each[0]))
        if request.wait_s is not None and hold.until > waiter.submitted_at + request.wait_s:
            return None  # it would be gone by then
        changes = list(self._press(hold.victims or (), waiter))
        self._doomed.update(victim.id for victim in hold.victims or ())
        return Clearing(node, hold, changes)

    def call_off(self) -> list[Change]:
        """For those who were warned, and whose GPUs no waiter needs any more."""
        return [steps.call_off(lease) for number, lease in self._warned.items() if number not in self._doomed]

    def _option(self, waiter: Lease, node: Node, grounds: tuple[Reclaim, ...]) -> Hold | None:
        room, coming, yields = self._room, [], dict[int, list[str]]()
        leases: dict[int, Lease] = {}
        for gpu in wanted(waiter.request, node):
            if not gpu.in_service or gpu.uuid in room.kept or room.booking_against(waiter, gpu):
                continue
            holder = room.taken.get(gpu.uuid)
            if holder is None:
                coming += [gpu.uuid] * room.is_clearing(gpu)
            elif self._would_clear(gpu, holder, node):
                if holder.id in self._leaving or holder.id in self._doomed:
                    coming.append(gpu.uuid)
                elif self._grounds.get(holder.id) in grounds:
                    leases[holder.id] = holder
                    yields.setdefault(holder.id, []).append(gpu.uuid)
        preferred = sorted(leases.values(), key=self._harm)
        picks = _fewest([len(yields[each.id]) for each in preferred], waiter.request.gpus - len(coming))
        if picks is None:
            return None
        victims = tuple(preferred[number] for number in picks)
        uuids = [*(uuid for victim in victims for uuid in yields[victim.id]), *coming][: waiter.request.gpus]
        holders = [room.taken[uuid] for uuid in uuids if uuid in room.taken]
        until = max((self._due(each) for each in holders), default=room.now) + self._policy.kill_after
        return Hold(waiter, frozenset(uuids), until, victims=victims)

    def _would_clear(self, gpu: Gpu, holder: Lease, node: Node) -> bool:
        if holder.runs_as and node.access(holder.account).closed:  # the order could not reach it
            return False
        return not any(is_strangers(process, holder, node) for process in gpu.work)

    def _harm(self, lease: Lease) -> tuple[bool, int, int, float]:
        """A warning that has been given stands. Otherwise the least that is lost: the smallest, then the newest."""
        return lease.id not in self._warned, HARM[self._grounds[lease.id]], len(lease.gpus), -(lease.started_at or 0)

    def _cost(self, hold: Hold) -> tuple[object, ...]:
        harms = sorted(map(self._harm, hold.victims or ()), reverse=True)
        return len(harms), sum(harm[0] for harm in harms), [harm[1:] for harm in harms], hold.until

    def _due(self, lease: Lease) -> float:
        now, grounds = self._room.now, self._grounds.get(lease.id)
        if grounds in (None, Reclaim.PREEMPTIBLE):
            return now
        return max(now, lease.reclaim_at or 0) if lease.reclaim is grounds else now + self._policy.grace

    def _press(self, victims: Sequence[Lease], waiter: Lease) -> Iterator[Change]:
        """None goes before all may, since any one of them can still be kept."""
        now = self._room.now
        may_go = all(self._due(victim) <= now for victim in victims)
        for victim in victims:
            grounds = self._grounds[victim.id]
            if may_go:
                yield steps.take_back(victim, grounds, waiter, self._policy, now)
            elif grounds is not Reclaim.PREEMPTIBLE and victim.reclaim is not grounds:
                yield steps.warn_of_reclaim(victim, grounds, waiter, self._policy, now)


def _fewest(sizes: list[int], need: int) -> list[int] | None:
    """The positions of as few sizes as add up to `need`, the earliest that will do."""
    largest = sorted(sizes, reverse=True)
    left = next((number for number in range(len(sizes) + 1) if sum(largest[:number]) >= need), None)
    if left is None:
        return None
    picks = []
    for position, size in enumerate(sizes):
        if left and size + sum(sorted(sizes[position + 1 :], reverse=True)[: left - 1]) >= need:
            picks.append(position)
            need, left = need - size, left - 1
    return picks
