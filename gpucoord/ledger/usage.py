"""Adding to the totals for reports, within the caller's transaction. Times are whole milliseconds, to save space."""

from collections.abc import Iterable, Mapping
from operator import attrgetter, mul

from sqlite_utils import Database

from gpucoord.common.units import DAY
from gpucoord.model.use.past_use import Span
from gpucoord.model.use.usage import Figures, Footprint, JobShape, UsageKey, slices

Entry = tuple[int, UsageKey, Figures]  # the figures of one key in one slot

SCALES = {"held_ms": 1000, "active_ms": 1000, "idle_ms": 1000, "unleased_ms": 1000, "seen_ms": 1000, "joules": 1}
SCALES |= {"starts": 1, "waited_ms": 1000, "longest_wait_ms": 1000}  # in the order of `Figures`
SUMS = ", ".join(f"{'max' if 'longest' in name else 'sum'}({name}) * {1 / scale}" for name, scale in SCALES.items())
_values_of = attrgetter(*Figures.__slots__)
_ADD = f"INSERT INTO books VALUES (?, ?{', ?' * len(SCALES)}) ON CONFLICT (slot, party) DO UPDATE SET "
_ADD += ", ".join(
    f"{name} = max({name}, excluded.{name})" if "longest" in name else f"{name} = {name} + excluded.{name}"
    for name in SCALES
)


def add(db: Database, entries: Iterable[Entry]) -> None:
    numbers: dict[UsageKey, int] = {}
    rows = []
    for slot, key, figures in entries:
        if key not in numbers:
            numbers[key] = _number_of(db, key)
        rows.append((slot, numbers[key], *map(round, map(mul, _values_of(figures), SCALES.values()))))
    db.conn.executemany(_ADD, rows)


def _number_of(db: Database, key: UsageKey) -> int:
    known = db.execute("SELECT id FROM parties WHERE (owner, node, model, project) = (?, ?, ?, ?)", key).fetchone()
    return known[0] if known else db.execute("INSERT INTO parties VALUES (NULL, ?, ?, ?, ?)", key).lastrowid or 0


def held(span: Span) -> Iterable[Entry]:
    key = UsageKey(span.owner, span.node or "", span.model or "", span.project or "")
    for slot, seconds in slices(span.started_at, span.ended_at) if span.gpus else ():
        yield slot, key, Figures(held=seconds * span.gpus)


def add_footprints(db: Database, footprints: Mapping[JobShape, Footprint], now: float) -> None:
    db.conn.executemany(
        """INSERT INTO footprints VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (day, owner, name, gpus, share_mib, total_mib) DO UPDATE SET
            seconds = seconds + excluded.seconds,
            peak_mib = max(peak_mib, excluded.peak_mib),
            gpus_used = max(gpus_used, excluded.gpus_used)""",
        [(int(now // DAY), *work, *footprint) for work, footprint in footprints.items()],
    )
