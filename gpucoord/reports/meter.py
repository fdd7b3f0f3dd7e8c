"""Sampling what GPUs do, for reports. Samples are added up in memory, and written once a minute.

A node that cannot be read adds nothing, so its time is reported as unknown.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpucoord.common.errors import GpuError
from gpucoord.common.units import MINUTE
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.lease import Lease, State
from gpucoord.model.snapshot import Gpu, GpuState, Node, Snapshot
from gpucoord.model.use.usage import NOBODY, UNKNOWN, Figures, Footprint, JobShape, UsageKey, project_key, slices
from gpucoord.resources import gpu_shares
from gpucoord.resources.trespass import account_of

SAMPLE_EVERY_S, SAVE_EVERY_S = 2.0, 1.0 * MINUTE
LONGEST_STEP_S = 1.0 * MINUTE  # A longer step means that the clock jumped, or that the coordinator was not running.


class Meter:
    def __init__(self, ledger: Ledger, now: float) -> None:
        self._ledger, self._sampled_at, self._saved_at = ledger, now, now
        self._figures: defaultdict[tuple[int, UsageKey], Figures] = defaultdict(Figures)
        self._footprints: dict[JobShape, Footprint] = {}

    def follow(self, snapshot: Snapshot, now: float) -> None:
        step = now - self._sampled_at
        if 0 <= step < SAMPLE_EVERY_S:
            return
        if 0 < step <= LONGEST_STEP_S:
            for slot, seconds in slices(self._sampled_at, now):
                for key, figures in sample_figures(snapshot, seconds, now):
                    self._figures[slot, key].add(figures)
            for work, footprint in sample_footprints(snapshot, step, now):
                self._footprints[work] = footprint.plus(self._footprints.get(work, Footprint(0, 0, 0)))
        self._sampled_at = now
        if abs(now - self._saved_at) >= SAVE_EVERY_S:
            self.save(now)

    def save(self, now: float) -> None:
        self._saved_at = now
        with contextlib.suppress(GpuError):  # The samples stay in memory for the next try.
            if self._figures:
                self._ledger.add_usage([(*at, each) for at, each in self._figures.items()], self._footprints, now)
            self._figures, self._footprints = defaultdict(Figures), {}


def sample_figures(snapshot: Snapshot, seconds: float, now: float) -> Iterator[tuple[UsageKey, Figures]]:
    holders = snapshot.holders()
    for node, gpu in _readable(snapshot):
        reading, theirs = gpu.reading, holders.get(gpu.uuid, ())
        where, joules = (node.name, reading.name or ""), (reading.power_w or 0) * seconds
        leased = sum(lease.gpu_fraction for lease in theirs)
        for lease in theirs:
            is_active, time = _is_active(lease, gpu, theirs, node, now), seconds * lease.gpu_fraction
            share = Figures(active=time * (is_active is True), idle=time * (is_active is False))
            share.joules = joules * lease.gpu_fraction / leased
            yield UsageKey(lease.owner, *where, project_key(lease.request.project)), share
        users = [] if theirs or gpu.state is not GpuState.UNLEASED else _accounts(gpu, node)
        for user in users:
            time = seconds * gpu_shares.size_of(gpu, node)
            yield UsageKey(user, *where), Figures(unleased=time / len(users), joules=joules / len(users))
        if reading.parent is None:
            yield UsageKey(NOBODY, *where), Figures(seen=seconds, joules=0 if theirs or users else joules)


def sample_footprints(snapshot: Snapshot, seconds: float, now: float) -> Iterator[tuple[JobShape, Footprint]]:
    seen = {gpu.uuid: (node, gpu) for node, gpu in _readable(snapshot)}
    for lease in (lease for lease in snapshot.leases if lease.state is State.RUNNING and not lease.lent):
        gpus, request = [seen[slot.uuid] for slot in lease.gpus if slot.uuid in seen], lease.request
        totals = [gpu.reading.memory_total_mib or 0 for _, gpu in gpus]
        if not gpus or len(gpus) < len(lease.gpus) or not all(totals):
            continue
        needs = lease.needs
        used = [
            gpu_shares.used_by(lease, gpu, node, now) if needs.share_mib else gpu.reading.held_mib for node, gpu in gpus
        ]
        work = JobShape(lease.owner, request.name or request.kind, needs.size, needs.share_mib or 0, min(totals))
        yield work, Footprint(seconds, max(used), sum(not gpu.empty for _, gpu in gpus))


def _readable(snapshot: Snapshot) -> Iterator[tuple[Node, Gpu]]:
    nodes = (node for node in snapshot.nodes if node.is_read)
    return ((node, gpu) for node in nodes for gpu in node.gpus if not (gpu.reading.fault or gpu.reading.blind))


def _is_active(lease: Lease, gpu: Gpu, holders: Sequence[Lease], node: Node, now: float) -> bool | None:
    """Return None if the driver gives no utilization, as under MIG. An empty GPU is idle even if it reports some."""
    if gpu.empty or (lease.needs.share_mib and not gpu_shares.is_in_use(lease, gpu, holders, node, now)):
        return False
    return None if gpu.reading.utilization_pct is None else gpu.reading.utilization_pct > 0


def _accounts(gpu: Gpu, node: Node) -> list[str]:
    return sorted({account_of(each.user, node) if each.user else UNKNOWN for each in gpu.work}) or [UNKNOWN]
