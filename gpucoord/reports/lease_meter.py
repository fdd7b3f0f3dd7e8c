"""Sampling what each lease uses, for `gpu show` and `gpu top`. A lease that cannot be read gets a gap."""

import contextlib
from collections.abc import Sequence

from gpucoord.common.errors import GpuError
from gpucoord.common.units import MINUTE
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Lease, State
from gpucoord.model.snapshot import Snapshot
from gpucoord.model.use.lease_usage import MEMORIES, UsageRecord, UsageSample
from gpucoord.reports.meter import LONGEST_STEP_S
from gpucoord.resources.own_use import sample_of

SAMPLE_EVERY_S = 0.9  # A quiet coordinator has a cycle each second, and must not miss a reading.
# Each write is also sent to the ledger's copies. So a record is written early only to save a new peak of memory.
LOOK_EVERY_S, SAVE_EVERY_S, NEW_PEAK = 1.0 * MINUTE, 10.0 * MINUTE, 1.05


class LeaseMeter:
    def __init__(self, ledger: Ledger, now: float) -> None:
        self._ledger, self._usage = ledger, ledger.lease_usage
        self._sampled_at = self._looked_at = now
        self._saved: dict[int, tuple[float, list[float]]] = {}  # the measured time and the peaks at the last write

    def follow(self, snapshot: Snapshot, changes: Sequence[Change], now: float) -> None:
        """Call this before the changes are committed, so that a lease which ends gets its last reading."""
        step = now - self._sampled_at
        is_last = any(change.lease.ended and change.lease.id in self._usage.live for change in changes)
        if 0 <= step < SAMPLE_EVERY_S and not is_last:
            return
        nodes, self._usage.latest = {node.name: node for node in snapshot.nodes}, {}
        holders = [lease for lease in snapshot.leases if lease.holding and lease.id in self._ledger.live]
        for lease in holders if 0 < step <= LONGEST_STEP_S else ():
            if lease.state is not State.STARTING and (sample := sample_of(lease, nodes, holders, now)):
                self._add(lease, sample, max(self._sampled_at, lease.started_at or 0), now)
        self._sampled_at = now
        if abs(now - self._looked_at) >= LOOK_EVERY_S:
            self._looked_at = now
            self._save([lease_id for lease_id in self._usage.live if self._is_due(lease_id)])

    def save(self) -> None:
        self._save(list(self._usage.live))

    def _add(self, lease: Lease, sample: UsageSample, start: float, end: float) -> None:
        self._usage.latest[lease.id] = sample
        record = self._record(lease.id, lease)
        record.add(sample, start, end)
        if sample.used_gpus is not None:
            record.note_gpus(sample.used_gpus, lease.attempt)
        if lease.sweep and record.is_telling:
            sweep = self._record(lease.sweep, lease)
            sweep.add(sample, start, end)
            if record.gpus_used is not None:
                sweep.gpus_used = max(sweep.gpus_used or 0, record.gpus_used)

    def _record(self, lease_id: int, started: Lease) -> UsageRecord:
        if lease_id not in self._usage.live:
            self._usage.live[lease_id] = UsageRecord(started.started_at or 0)
        return self._usage.live[lease_id]

    def _is_due(self, lease_id: int) -> bool:
        if lease_id not in self._saved:
            return True
        record, (measured_s, peaks) = self._usage.live[lease_id], self._saved[lease_id]
        has_new_peak = any(new > NEW_PEAK * old for new, old in zip(_peaks(record), peaks, strict=True))
        is_paused = lease_id not in self._usage.latest and not self._ledger.live[lease_id].is_sweep
        unsaved_s = record.measured_s - measured_s
        return has_new_peak or unsaved_s >= SAVE_EVERY_S or (is_paused and unsaved_s > 0)

    def _save(self, lease_ids: list[int]) -> None:
        live = self._usage.live
        with contextlib.suppress(GpuError):  # The records stay in memory for the next try.
            self._usage.save(lease_ids)
            self._saved = {lease_id: saved for lease_id, saved in self._saved.items() if lease_id in live}
            written = (lease_id for lease_id in lease_ids if live[lease_id].is_telling)
            self._saved |= {lease_id: (live[lease_id].measured_s, _peaks(live[lease_id])) for lease_id in written}


def _peaks(record: UsageRecord) -> list[float]:
    return [max((step.peak for step in record.steps.get(measure, ())), default=0) for measure in MEMORIES]
