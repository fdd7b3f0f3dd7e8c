"""The order of waiting requests. It is updated after every grant, because a grant changes somebody's share."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from gpucoord.common.units import HOUR, MINUTE
from gpucoord.model.lease import Lease
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import Snapshot
from gpucoord.model.sweep import SWEEP
from gpucoord.model.use.past_use import SHORT_S
from gpucoord.scheduler.order.fair_share import ROUNDING, FairShares, used_by_hand
from gpucoord.scheduler.order.quotas import Allowances
from gpucoord.scheduler.order.run_time_estimates import expected_run, is_short
from gpucoord.scheduler.order.without_gpus import QueueWithoutGpus

# Requests in a tier go in order of age. But a request counts as this much newer each time that its expected
# GPU time doubles, and its owner's past use delays it on the same scale.
DOUBLING_S = 12.0 * HOUR
NEGLIGIBLE_S = 1.0 * MINUTE
NEARLY_DUE_S = 1.0 * HOUR


class Tier(IntEnum):
    CLEARED = -1  # GPUs were taken back for this request, so it must be the one that gets them
    BOOKED = 0
    BOOSTED = 1
    GUARANTEED = 2
    WITHIN_SHARE = 3
    OVER_SHARE = 4
    OVER_CAP = 5
    PREEMPTIBLE = 6


@dataclass(slots=True)
class Subqueue:
    """Requests that differ only in age, oldest first."""

    leases: deque[Lease]
    run_s: float
    is_sweep: bool = False
    is_over_cap: bool = False
    tier: Tier = Tier.WITHIN_SHARE


@dataclass(slots=True)
class Person:
    name: str
    largest: int = 0  # the size of their largest request
    subqueues: list[tuple[bool, bool, Tier, float, int, Subqueue]] = field(default_factory=list)  # a heap
    status: tuple[bool, int, bool, bool] = (False, 0, False, False)  # the last four arguments of `_tier`
    penalty_s: float = 0


class Queue:
    """`pop` returns each subqueue once. It returns again only if `granted`, `skip` or `demote` puts it back."""

    def __init__(self, waiting: Sequence[Lease], holding: Sequence[Lease], snapshot: Snapshot, now: float) -> None:
        self._history, self._holds, self._now = snapshot.history, snapshot.holds, now
        self._cleared_for = snapshot.cleared_for
        by_key: defaultdict[object, deque[Lease]] = defaultdict(deque)
        for lease in waiting:
            if lease.joins_queue_at <= now and lease.needs.gpus:
                by_key[lease.subqueue_key].append(lease)
        self._subqueues = [Subqueue(leases, expected_run(leases[0], self._history)) for leases in by_key.values()]
        self._people = {name: Person(name) for name in {subqueue.leases[0].owner: None for subqueue in self._subqueues}}
        by_hand = self.by_hand = used_by_hand(snapshot, holding)
        self.limits = Allowances(snapshot, holding, by_hand, now)
        self.shares = FairShares(snapshot, holding, by_hand, self._people, self.limits.weight, now)
        self.without_gpus = QueueWithoutGpus(waiting, holding, self.limits.is_boosted, self._cleared_for, now)
        self.is_in_use, self.can_start_on_busy_gpus = bool(by_key) or self.without_gpus.is_in_use, False
        self._oldest: dict[int, float] = {}  # by size, when the oldest request of that size began to wait
        self._with_holds: dict[int, Subqueue] = {}  # the requests that GPUs are kept idle for, until they are popped
        self._overtaken: list[Subqueue] = []
        self._heads: list[tuple[Tier, float, int, str]] | None = None  # a heap of each person's first subqueue
        self._index_requests()
        self.smallest = min((subqueue.leases[0].needs.gpus for subqueue in self._subqueues), default=1)
        for person in self._people.values():
            self._rerank(person)
        self._put_back(self._subqueues)

    def needed_since(self, lease: Lease) -> float:
        """Return when the oldest request that is at least as large began to wait."""
        return min(since for size, since in self._oldest.items() if size >= lease.needs.size)

    def pop(self) -> Subqueue | None:
        while subqueue := self._pop_best():
            if self._with_holds.pop(subqueue.leases[0].id, None):
                self._put_back(self._overtaken)
                self._overtaken = []
            elif self._with_holds and not self._may_pass_holds(subqueue):
                self._overtaken.append(subqueue)
                continue
            return subqueue
        return None

    def granted(self, subqueue: Subqueue, nodes: Iterable[str] = ()) -> None:
        lease = subqueue.leases[0]
        self.shares.add(lease)
        self.limits.add(lease, nodes)
        for person in self._people.values():
            self._rerank(person)
        self.skip(subqueue)

    def skip(self, subqueue: Subqueue) -> None:
        subqueue.leases.popleft()
        self._put_back([subqueue] if subqueue.leases else [])

    def demote(self, subqueue: Subqueue) -> None:
        """Move a subqueue behind everybody who is within their caps. If it is there already, it has had its turn."""
        if not subqueue.is_over_cap:
            subqueue.is_over_cap = True
            self._put_back([subqueue])

    def _index_requests(self) -> None:
        alike: Counter[object] = Counter()
        for subqueue in self._subqueues:
            first = subqueue.leases[0]
            request, person, size = first.request, self._people[first.owner], first.needs.size
            person.largest = max(person.largest, size)
            self._oldest[size] = min(self._oldest.get(size, math.inf), first.waiting_since)
            self.can_start_on_busy_gpus |= request.kind is Kind.ADOPTED or bool(first.needs.share_mib or first.lent)
            if request.name and not request.start_at:
                alike[first.work_key] += len(subqueue.leases)
            if first.id in self._holds:
                self._with_holds[first.id] = subqueue
        for subqueue in self._subqueues if alike else ():
            first = subqueue.leases[0]
            subqueue.is_sweep = alike.get(first.work_key, 0) >= SWEEP or first.sweep is not None

    def _may_pass_holds(self, subqueue: Subqueue) -> bool:
        """A request that GPUs are kept idle for keeps its place in its tier. Only short work may pass it."""
        starts = [self._holds[number] for number, held in self._with_holds.items() if held.tier <= subqueue.tier]
        return not starts or (min(starts) > self._now + NEARLY_DUE_S and is_short(subqueue.leases[0], self._history))

    def _pop_best(self) -> Subqueue | None:
        if self._heads is None:
            self._heads = sorted(self._head(person) for person in self._people.values() if person.subqueues)
        if not self._heads:
            return None
        person = self._people[heapq.heappop(self._heads)[-1]]
        subqueue = heapq.heappop(person.subqueues)[-1]
        if person.subqueues:
            heapq.heappush(self._heads, self._head(person))
        return subqueue

    def _head(self, person: Person) -> tuple[Tier, float, int, str]:
        _, _, tier, rank, number, _ = person.subqueues[0]
        return tier, rank if tier is Tier.BOOKED else rank + person.penalty_s, number, person.name

    def _put_back(self, subqueues: list[Subqueue]) -> None:
        for subqueue in subqueues:
            self._push(subqueue)
        self._heads = None

    def _rerank(self, person: Person) -> None:
        name = person.name
        is_over = self.shares.use_ratio(name) > 1 + ROUNDING
        person.penalty_s = DOUBLING_S * math.log2(1 + self.shares.use_ratio_in_queue(name))
        guaranteed = min(person.largest, int(self.limits.guaranteed(name)))
        status = self.limits.is_boosted(name), guaranteed, is_over, is_over and self.shares.may_run_short_work(name)
        if status != person.status:
            person.status, entries, person.subqueues = status, person.subqueues, []
            for entry in entries:
                self._push(entry[-1])

    def _push(self, subqueue: Subqueue) -> None:
        first = subqueue.leases[0]
        person = self._people[first.owner]
        subqueue.tier = tier = _tier(subqueue, first.id in self._cleared_for, *person.status)
        rank = first.waiting_since
        if tier is not Tier.BOOKED:
            rank += DOUBLING_S * math.log2(max(subqueue.run_s, NEGLIGIBLE_S) * first.needs.size)
        gives_way = subqueue.is_sweep and tier is not Tier.CLEARED  # a sweep goes after its owner's other work
        heapq.heappush(person.subqueues, (tier >= Tier.OVER_CAP, gives_way, tier, rank, first.id, subqueue))


def _tier(
    subqueue: Subqueue, is_cleared: bool, is_boosted: bool, guaranteed: int, is_over: bool, may_run_short_work: bool
) -> Tier:
    request = subqueue.leases[0].request
    if request.preemptible:
        return Tier.PREEMPTIBLE
    if subqueue.is_over_cap:
        return Tier.OVER_CAP
    if is_cleared:
        return Tier.CLEARED
    if request.start_at:
        return Tier.BOOKED
    if is_boosted:
        return Tier.BOOSTED
    if guaranteed and request.needs.size <= guaranteed:
        return Tier.GUARANTEED
    if is_over and not (may_run_short_work and subqueue.run_s <= SHORT_S):
        return Tier.OVER_SHARE
    return Tier.WITHIN_SHARE
