"""Fair share: what each person has used and holds, against what their weight entitles them to."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from gpucoord.common.units import HOUR
from gpucoord.model.lease import Lease
from gpucoord.model.snapshot import Snapshot
from gpucoord.model.use.past_use import PREEMPTIBLE_RATE, SHORT_S, Span
from gpucoord.resources.trespass import account_of

LOOKAHEAD_S = 12.0 * HOUR  # each GPU that is held now counts as this much extra use
ROUNDING = 1e-9


@dataclass(slots=True)
class FairShare:
    weight: float
    used: float  # decayed GPU-seconds
    used_on_short: float
    held: float = 0

    @property
    def charge(self) -> float:
        return self.used + self.held * LOOKAHEAD_S


class FairShares:
    """The fair shares of those who hold or wait for GPUs. No share is set aside for anybody else."""

    def __init__(
        self,
        snapshot: Snapshot,
        holding: Sequence[Lease],
        by_hand: Counter[str],
        waiting: Collection[str],
        weight_of: Callable[[str], float],
        now: float,
    ) -> None:
        history, holding = snapshot.history, [lease for lease in holding if lease.gpus]
        owners = dict.fromkeys((*waiting, *by_hand, *(lease.owner for lease in holding)))
        self.of = {owner: FairShare(weight_of(owner), *history.used(owner, now)) for owner in owners}
        for owner, gpus in by_hand.items():
            self.of[owner].held += gpus
        for lease in holding:
            share, charged = self.of[lease.owner], _charged(lease)
            seconds = now - (lease.counted_from or lease.started_at or 0)
            cost = charged * history.decayed(seconds)
            share.held += charged
            share.used += cost
            share.used_on_short += cost if seconds <= SHORT_S else 0
        self._gpus = sum(gpu.reading.parent is None for node in snapshot.nodes for gpu in node.gpus)
        self._weights = sum(share.weight for share in self.of.values())
        self._total = sum(share.charge for share in self.of.values())
        self._waiting_weights = sum(self.of[owner].weight for owner in waiting)
        self._waiting_total = sum(self.of[owner].charge for owner in waiting)

    def add(self, lease: Lease) -> None:
        self.of[lease.owner].held += _charged(lease)
        self._total += _charged(lease) * LOOKAHEAD_S
        self._waiting_total += _charged(lease) * LOOKAHEAD_S

    def entitled(self, owner: str) -> float:
        return self.of[owner].weight / self._weights

    def use_ratio(self, owner: str) -> float:
        """Return a person's use divided by their fair share, so that 1 is exactly their share."""
        share = self.of[owner]
        return share.charge * self._weights / (self._total * share.weight or 1)

    def use_ratio_in_queue(self, owner: str) -> float:
        """Compare only with those who wait, so that a heavy user who does not wait cannot hide their differences."""
        share = self.of[owner]
        return share.charge * self._waiting_weights / (self._waiting_total * share.weight or 1)

    def may_run_short_work(self, owner: str) -> bool:
        """A long run does not delay its owner's short work, as long as that work alone is within their share."""
        share, entitled = self.of[owner], self.entitled(owner)
        return share.held < entitled * self._gpus and share.used_on_short <= entitled * self._total


def starting_use(lease: Lease, snapshot: Snapshot, now: float) -> list[Span]:
    """Anybody can pick a new $GPU_USER, so a new name starts with the average use of its account's people."""
    history = snapshot.history
    people = {*history.people, *(each.owner for each in snapshot.leases)}
    used = {name: history.used(name, now)[0] for name in people if name.partition("/")[0] == lease.account}
    if lease.owner in people or not used:
        return []
    running = (each for each in snapshot.leases if each.holding and each.owner in used)
    total = sum(used.values()) + sum(_charged(each) * history.decayed(now - (each.started_at or 0)) for each in running)
    return [Span(lease.owner, total / len(used), now - 1, now)] if total else []


def _charged(lease: Lease) -> float:
    return lease.amount * (PREEMPTIBLE_RATE if lease.request.preemptible else 1)


def used_by_hand(snapshot: Snapshot, holding: Iterable[Lease]) -> Counter[str]:
    """Count the GPUs that each person uses without a lease. Memory with no process counts for nobody."""
    found: Counter[str] = Counter()
    nodes = [node for node in snapshot.nodes if node.working_gpus]
    leased = {slot.uuid for lease in holding for slot in lease.held_gpus} if nodes else set()
    for node in nodes:
        for gpu in node.working_gpus:
            if gpu.uuid not in leased:
                found.update({account_of(each.user, node) for each in gpu.work if each.user})
    return found
