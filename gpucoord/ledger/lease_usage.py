"""What each lease has used. Peaks and means are kept for good, and the series for the leases that ended last."""

import json
from collections.abc import Iterable
from typing import Any, cast

from msgspec import convert
from sqlite_utils import Database

from gpucoord.api.leases import UsageSeries, UsageView
from gpucoord.common.units import iso
from gpucoord.ledger.file import transaction
from gpucoord.model.lease import Lease
from gpucoord.model.use.lease_usage import MEMORIES, Measure, Stretch, UsageRecord, UsageSample

SERIES_KEPT = 10_000
COLUMNS = [name for name in UsageView.__annotations__ if name not in ("cpus", "memory_mib")]


class LeaseUsage:
    def __init__(self, db: Database) -> None:
        self._db = db
        rows = db.execute("SELECT lease_id, record FROM usage_series WHERE ended_at IS NULL")
        self.live = {lease_id: _decoded(text) for lease_id, text in rows}  # The meter adds to these.
        self.latest: dict[int, UsageSample] = {}  # of the leases that run and can be read now
        self._ended_since_pruning = False

    def view(self, lease: Lease) -> UsageView | None:
        """Return the lease's peaks and means. This also works for a lease whose end is about to be committed."""
        if record := self.live.get(lease.id):
            return _view(record, self.latest.get(lease.id) if lease.holding else None) if record.is_telling else None
        query = f"SELECT NULL AS cpus, NULL AS memory_mib, {', '.join(COLUMNS)} FROM lease_usage WHERE lease_id = ?"
        return cast(UsageView | None, next(self._db.query(query, [lease.id]), None)) if lease.ended else None

    def series(self, lease: Lease, now: float) -> UsageSeries | None:
        if not (record := self._record(lease)):
            return None
        # A sweep, and a job that waits to start again, are drawn only as far as they were measured.
        until = max(record.since, record.measured_until if lease.started_at is None else lease.ended_at or now)
        record = record.reaching(until)
        use, gpu_memory, cpus, memory = (record.series(measure, until) for measure in Measure)
        return {
            "since": iso(record.since),
            "until": iso(until),
            "step_s": record.step_s,
            "gpu_utilization_pct": use,
            "gpu_memory_mib": gpu_memory,
            "cpus": cpus,
            "memory_mib": memory,
        }

    def save(self, lease_ids: Iterable[int]) -> None:
        """Write the records of these live leases, and delete the oldest series."""
        records = {each: self.live[each] for each in lease_ids if self.live[each].is_telling}
        if not (records or self._ended_since_pruning):
            return
        with transaction(self._db):
            for lease_id, record in records.items():
                self._write_series(lease_id, record, None)
            oldest = "SELECT lease_id FROM usage_series WHERE ended_at NOT NULL ORDER BY ended_at DESC"
            self._db.execute(f"DELETE FROM usage_series WHERE lease_id IN ({oldest} LIMIT -1 OFFSET ?)", [SERIES_KEPT])
        self._ended_since_pruning = False

    def write_end(self, lease: Lease) -> None:
        """This is part of the transaction that ends the lease. Call `forget` once that is committed."""
        if (record := self.live.get(lease.id)) and record.is_telling:
            figures = cast(dict[str, object], _view(record, None))
            insert = f"REPLACE INTO lease_usage (lease_id, {', '.join(COLUMNS)}) VALUES (?{', ?' * len(COLUMNS)})"
            self._db.execute(insert, [lease.id, *(figures[name] for name in COLUMNS)])
            self._write_series(lease.id, record, lease.ended_at)
            self._ended_since_pruning = True

    def forget(self, lease_id: int) -> None:
        self.live.pop(lease_id, None)
        self.latest.pop(lease_id, None)

    def _record(self, lease: Lease) -> UsageRecord | None:
        if record := self.live.get(lease.id):
            return record if record.is_telling else None
        row = self._db.execute("SELECT record FROM usage_series WHERE lease_id = ?", [lease.id]).fetchone()
        return _decoded(row[0]) if row else None

    def _write_series(self, lease_id: int, record: UsageRecord, ended_at: float | None) -> None:
        self._db.execute("REPLACE INTO usage_series VALUES (?, ?, ?)", [lease_id, ended_at, _encoded(record)])


def _view(record: UsageRecord, latest: UsageSample | None) -> UsageView:
    now = latest.values if latest else {}
    use, gpu_memory, cpus, memory = map(record.whole, Measure)
    return {
        "cpus": round(now[Measure.CPUS], 2) if Measure.CPUS in now else None,
        "memory_mib": round(now[Measure.MEMORY]) if Measure.MEMORY in now else None,
        "peak_gpu_memory_mib": round(gpu_memory.peak) if gpu_memory else None,
        "mean_gpu_memory_mib": round(gpu_memory.mean) if gpu_memory else None,
        "peak_gpu_utilization_pct": round(use.peak) if use else None,
        "mean_gpu_utilization_pct": round(use.mean) if use else None,
        "peak_cpus": round(cpus.peak, 2) if cpus else None,
        "mean_cpus": round(cpus.mean, 2) if cpus else None,
        "peak_memory_mib": round(memory.peak) if memory else None,
        "mean_memory_mib": round(memory.mean) if memory else None,
        "gpus_used": record.gpus_used,
        "starved_pct": round(record.starved.mean) if use and record.starved.seconds else None,
        "measured_s": round(record.measured_s, 1),
    }


def _encoded(record: UsageRecord) -> str:
    """Return JSON, because the ledger's copies carry no binary values. A stretch is a list of three short numbers."""

    def brief(stretch: Stretch, digits: int) -> list[float]:
        rounded = round(stretch.seconds, 2), round(stretch.mean, digits), round(stretch.peak, digits)
        return [int(each) if each == int(each) else each for each in rounded]

    stored = {name: getattr(record, name) for name in UsageRecord.__slots__} | {
        "steps": {
            measure: [brief(each, 0 if measure in MEMORIES else 2) for each in steps]
            for measure, steps in record.steps.items()
        },
        "starved": brief(record.starved, 2),
        "used_gpus": sorted(record.used_gpus),
    }
    return json.dumps(stored, separators=(",", ":"))


def _decoded(text: str) -> UsageRecord:
    stored: dict[str, Any] = json.loads(text)
    steps = {measure: [Stretch(*each) for each in steps] for measure, steps in stored["steps"].items()}
    return convert(stored | {"steps": steps, "starved": Stretch(*stored["starved"])}, UsageRecord)
