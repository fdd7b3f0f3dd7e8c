"""Who has a node's CPUs and RAM, and who they are kept for. `Capacity` has one of these for each node."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gpucoord.model.lease import Lease
from gpucoord.model.snapshot import Node
from gpucoord.resources.cpus_and_ram import KEPT_FOR_GPUS, Amounts, claim_of, leasable, total, use_of, wanted_by
from gpucoord.text.reasons import Reason, Wait


@dataclass(frozen=True)
class Claim:
    lease: Lease
    amounts: Amounts


class HostCapacity:
    def __init__(self, node: Node, holding: Iterable[Lease]) -> None:
        self.node, self.size = node, leasable(node) or Amounts()
        here = [lease for lease in holding if node.name in lease.nodes and node.name not in lease.vacated]
        self.claims = {lease.id: Claim(lease, claim_of(lease, node, self.size)) for lease in here}
        # Unrecorded work takes its part too. It has no claim, because nothing can stop it or count on its end.
        others = total(claim_of(lease, node, self.size) for lease in node.unrecorded)
        here += node.unrecorded
        self.taken_cpus = {cpu for each in here for slot in each.cpus if slot.node == node.name for cpu in slot.ids}
        # RAM that work with no lease uses cannot be leased. What the leases use is part of their claims.
        for_leases = (node.host.memory_available_mib or 0) + sum(use_of(each, node).memory_mib or 0 for each in here)
        start = self.size._replace(memory_mib=min(self.size.memory_mib, for_leases))
        self.spare = start.minus(total(claim.amounts for claim in self.claims.values())).minus(others)

    @property
    def is_known(self) -> bool:
        return bool(self.size.cpus) and self.node.host.memory_available_mib is not None

    def take(self, lease: Lease, cpus: Sequence[int]) -> None:
        if lease.id not in self.claims:  # A lease that starts in a booking is noted both inside and outside it.
            claim = self.claims[lease.id] = Claim(lease, claim_of(lease, self.node, self.size))
            self.spare = self.spare.minus(claim.amounts)
            self.taken_cpus.update(cpus)

    def wanted_by(self, lease: Lease, free_gpus: int) -> Amounts:
        """Return what must be spare for the lease to start. A job with no GPU must leave RAM for the free GPUs."""
        needs, wanted = lease.needs, wanted_by(lease.needs)
        # A single job that names no RAM always starts, as it would with a GPU.
        if needs.gpus or not (needs.memory_mib or any(not each.lease.needs.gpus for each in self.claims.values())):
            return wanted
        kept = KEPT_FOR_GPUS * self.size.memory_mib * free_gpus / max(1, len(self.node.devices))
        return wanted._replace(memory_mib=(needs.memory_mib or 1) + kept, memory_without_gpus=needs.memory_mib or 1)

    def must_end(self, wanted: Amounts, in_order: Iterable[Claim], freed: Amounts | None = None) -> list[Claim] | None:
        """Return the claims whose end leaves enough, taking them in order, or None if even all would not."""
        spare, ending = self.spare.plus(freed or Amounts()), []
        for claim in in_order:
            if spare.covers(wanted):
                break
            if _helps(claim.amounts, spare, wanted):
                spare = spare.plus(claim.amounts)
                ending.append(claim)
        return ending if self.is_known and spare.covers(wanted) else None

    def freed_by(self, is_going: Callable[[Lease], bool]) -> Amounts:
        return total(claim.amounts for claim in self.claims.values() if is_going(claim.lease))

    def why_not(self, lease: Lease, wanted: Amounts) -> Reason | None:
        """Return what is lacking, without regard to holds."""
        needs, spare = lease.needs, self.spare
        if not self.is_known:
            return Wait.HOST_UNREAD()
        if spare.covers(wanted):
            return None
        if needs.cpus and needs.cpus > spare.cpus:
            return Wait.FEW_CPUS(wanted=needs.cpus, spare=_whole(spare.cpus))
        if needs.memory_mib and needs.memory_mib > spare.memory_mib:
            return Wait.LITTLE_RAM(wanted=needs.memory_mib, spare=_rounded_down(spare.memory_mib))
        if wanted.cpus_without_gpus > spare.cpus_without_gpus:
            return Wait.CPUS_FOR_GPUS(spare=_whole(spare.cpus_without_gpus))
        left = spare.memory_mib - wanted.memory_mib + (needs.memory_mib or 0)
        return Wait.RAM_FOR_GPUS(spare=_rounded_down(min(left, spare.memory_without_gpus)))


def _helps(freed: Amounts, spare: Amounts, wanted: Amounts) -> bool:
    return any(more and need and need > has for more, has, need in zip(freed, spare, wanted, strict=True))


def _whole(amount: float) -> int:
    return max(0, int(amount))


def _rounded_down(mib: float) -> int:
    """RAM in use changes with each reading, and the reason for a wait should not."""
    return _whole(mib) // 1024 * 1024 if mib >= 1024 else _whole(mib) // 128 * 128
