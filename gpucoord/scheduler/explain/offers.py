"""What a blocked request could change to start now. Each offer is tried out with `plan` before it is made."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from gpucoord.common.errors import GpuError
from gpucoord.common.units import LONGEST_S, MINUTE, format_duration
from gpucoord.model.lease import Lease
from gpucoord.model.request import Kind, Request
from gpucoord.model.snapshot import Snapshot
from gpucoord.model.use.past_use import SHORT_S
from gpucoord.scheduler.admission import admit
from gpucoord.scheduler.plan import Plan, plan

ROUND_TO_S = 5 * MINUTE
Variant = tuple[str, Request]  # the flags to type, and the request that they would make


@dataclass(frozen=True)
class Offer:
    flags: str
    node: str


def try_out(lease: Lease, snapshot: Snapshot, now: float) -> Plan:
    """Plan with one more request. It must be newer than every reading, so that it is ready but not granted."""
    trial = replace(lease, token="", request=replace(lease.request, wait_s=None, members=None, at_once=None))
    return plan(replace(snapshot, leases=(*snapshot.leases, trial)), now)


def offers(blocked: Lease, current: Plan, next_id: int) -> list[Offer]:
    """Return the smallest change of each kind with which `blocked` would start if it were submitted now."""
    capacity, request = current.capacity, blocked.request
    if (blocked.needs.gpus and not capacity.most_free) or request.start_at or blocked.joins_queue_at > capacity.now:
        return []
    if request.kind is Kind.ADOPTED:  # --adopt takes none of these flags
        return []
    others = tuple(lease for lease in capacity.snapshot.leases if lease.id != blocked.id)
    snapshot = replace(capacity.snapshot, leases=others)

    def first_that_starts(variants: Iterable[Variant]) -> Iterator[Offer]:
        for flags, changed in variants:
            staging = replace(blocked.staging, nodes=()) if changed.on != request.on else blocked.staging
            trial = Lease(next_id, "", blocked.account, blocked.user, changed, capacity.now, staging)
            try:
                ready = try_out(admit(trial, snapshot, capacity.now), snapshot, capacity.now).ready.get(next_id)
            except GpuError:
                continue
            if ready:
                node = ready.allocations[0].node.name
                yield Offer(flags.format(node=node), node)
                return

    return [offer for variants in _variants(blocked, current) for offer in first_that_starts(variants)]


def _variants(blocked: Lease, current: Plan) -> Iterator[list[Variant]]:
    """Yield each kind of change, with the smallest change of that kind first."""
    request, needs, most_free = replace(blocked.request, after=()), blocked.needs, current.capacity.most_free
    # Only a request with --gpu-ids is offered its own count, and no other. `describe.alternatives` relies on that.
    counts = [needs.gpus] if needs.gpu_ids else range(min(needs.gpus - 1, most_free), 0, -1)
    yield [(f"-g {gpus}", replace(request, needs=replace(needs, gpus=gpus, gpu_ids=()))) for gpus in counts]
    if needs.gpus > most_free:
        return
    if needs.takes_cpus_or_ram:
        yield from _with_less_of_the_host(blocked, request, current)
    others = [node.name for node in current.capacity.snapshot.nodes if not blocked.may_use(node.name)]
    if request.kind is Kind.JOB:  # Only its client can tell whether its directory and command are on another node.
        others = [name for name in others if name in blocked.staging.alternatives]
    else:
        others = [name for name in others if name not in blocked.staging.ruled_out]
    if others and needs.node_count == 1 and request.kind is not Kind.PROCESS:
        flag = "--anywhere" if request.kind is Kind.JOB and not request.on else "--on {node}"
        yield [(flag, replace(request, on=tuple(others)))]
    gaps = [gap for gap in _gaps(current) if gap < (request.time_s or math.inf) and gap <= LONGEST_S]
    yield [(f"--time {format_duration(gap)}", replace(request, time_s=gap)) for gap in gaps]
    if request.kind is Kind.JOB and not request.preemptible:
        yield [("--preemptible", replace(request, preemptible=True))]


def _with_less_of_the_host(blocked: Lease, request: Request, current: Plan) -> Iterator[list[Variant]]:
    """Offer what is spare of CPUs or RAM, if that is at least half of what was asked for."""
    needs, capacity = request.needs, current.capacity
    most = [capacity.host(node).spare.most_for(needs) for node in capacity.open_to(blocked)]
    cpus, gibs = {cpus for cpus, _ in most}, {mib // 1024 for _, mib in most}
    yield [
        (f"--cpus {each}", replace(request, needs=replace(needs, cpus=each)))
        for each in sorted(cpus, reverse=True)
        if needs.cpus and needs.cpus / 2 <= each < needs.cpus
    ]
    yield [
        (f"--mem {each}G", replace(request, needs=replace(needs, memory_mib=each * 1024)))
        for each in sorted(gibs, reverse=True)
        if needs.memory_mib and needs.memory_mib / 2 <= each * 1024 < needs.memory_mib
    ]


def _gaps(current: Plan) -> list[float]:
    """Return the values of --time to try, longest first. They are rounded down, to still work once typed."""
    capacity = current.capacity
    starts = [hold.until for hold in current.holds.values()]
    starts += [booking.waiting_since for some in capacity.booked.values() for booking in some]
    starts += [each.start for node in capacity.snapshot.nodes for each in node.maintenance]
    spans = [start - capacity.now - MINUTE for start in starts if start < math.inf]
    gaps = {span // ROUND_TO_S * ROUND_TO_S or span // MINUTE * MINUTE for span in spans}
    gaps |= {quota.max_time for quota in capacity.snapshot.quotas.nodes.values() if quota.max_time}
    return sorted((gap for gap in {*gaps, SHORT_S} if gap > 0), reverse=True)
