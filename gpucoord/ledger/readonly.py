"""The slow queries of history and reports. Each opens its own connection, so it can run in a thread beside grants."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sqlite_utils import Database

from gpucoord.common.errors import GpuError
from gpucoord.common.strings import full_name
from gpucoord.common.units import DAY
from gpucoord.ledger import usage
from gpucoord.ledger.rows import read_leases
from gpucoord.model.lease import Lease
from gpucoord.model.use.past_use import Span
from gpucoord.model.use.usage import SLOT_S, Figures, Footprint, GaveUp, JobShape, PeriodUsage, UsageKey, project_key

# A sweep ran wherever one of its members did. A lease with no GPU has its nodes only in `cpus`.
RAN_ON_NODE = """? IN (
    SELECT node FROM lease_gpus WHERE lease_id = leases.id UNION ALL
    SELECT json_extract(value, '$.node') FROM json_each(leases.cpus) UNION ALL
    SELECT node FROM leases AS member JOIN lease_gpus ON lease_id = member.id WHERE member.sweep = leases.id UNION ALL
    SELECT json_extract(value, '$.node') FROM leases AS member, json_each(member.cpus)
        WHERE member.sweep = leases.id)"""
# The requests that ended while they were in the queue. A sweep counts once.
GAVE_UP = """SELECT account, user, request, count(DISTINCT coalesce(sweep, id)), max(waited) FROM (
    SELECT *, ended_at - coalesce(json_extract(request, '$.start_at'), eligible_at, submitted_at) AS waited
    FROM leases INDEXED BY never_started
    WHERE attempt = 0 AND ended_at >= ? AND ended_at < ? AND json_extract(request, '$.members') IS NULL
        AND (eligible_at IS NOT NULL OR NOT coalesce(json_array_length(request, '$.after'), 0))
) WHERE waited >= 1 GROUP BY account, user, json_extract(request, '$.project')"""


@dataclass(frozen=True)
class Search:
    """The filters of `gpu history`."""

    since: float | None = None  # this and `until` are compared with the lease's end
    until: float | None = None
    user: str | None = None
    state: str | None = None
    name: str | None = None  # any part of the name
    node: str | None = None
    sweep: int | None = None  # only the members of this sweep
    with_members: bool = False
    before: tuple[float, int] | None = None  # the end and the id of the last lease on the previous page


def _bindable(value: object) -> object:
    """Return the nearest value that SQLite accepts. It refuses text that is not Unicode, and integers over 64 bits."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return max(-(2**62), min(value, 2**62)) if isinstance(value, int) else value


@dataclass(frozen=True)
class ReadOnlyLedger:
    path: Path

    def history(self, search: Search, limit: int) -> list[Lease]:
        """Return the ended leases that match, newest first."""
        conditions: list[tuple[str, object]] = [
            ("ended_at >= ?", search.since),
            ("ended_at < ?", search.until),
            ("? IN (account, user, account || '/' || user)", search.user),
            ("state = ?", search.state),
            ("instr(lower(json_extract(request, '$.name')), lower(?))", search.name),
            (RAN_ON_NODE, search.node),
            ("sweep = ?", search.sweep),
        ]
        used = [(text, _bindable(value)) for text, value in conditions if value is not None]
        kept = ["ended_at IS NOT NULL", "(ended_at, id) < (?, ?)"] if search.before else ["ended_at IS NOT NULL"]
        if search.sweep is None and not search.with_members:
            kept.append("sweep IS NULL")
        where = " AND ".join([*kept, *(text for text, _ in used)]) + " ORDER BY ended_at DESC, id DESC LIMIT ?"
        with self._open() as db:
            return list(read_leases(db, where, *(search.before or ()), *(value for _, value in used), limit))

    def period_usage(self, slots: range, running: Sequence[Span], now: float) -> PeriodUsage:
        """Return the totals of these slots. Held time is stored only when a lease ends, so `running` is added."""
        start, end = slots.start * SLOT_S, min(now, slots.stop * SLOT_S)
        within, edges = "FROM books WHERE slot >= ? AND slot < ?", [slots.start, slots.stop]
        with self._open() as db:
            names = {row[0]: UsageKey(*row[1:]) for row in db.execute("SELECT * FROM parties")}
            key_rows = db.execute(f"SELECT party, {usage.SUMS} {within} GROUP BY party", edges)
            by_key = {names[row[0]]: Figures(*row[1:]) for row in key_rows}
            slot_rows = db.execute(f"SELECT slot, {usage.SUMS} {within} GROUP BY slot", edges)
            timeline = {row[0]: Figures(*row[1:]) for row in slot_rows}
            footprints = db.execute(
                """SELECT owner, name, gpus, share_mib, total_mib, sum(seconds), max(peak_mib), max(gpus_used)
                FROM footprints WHERE day >= ? AND day * ? < ? GROUP BY 1, 2, 3, 4, 5""",
                [start // DAY, DAY, end],
            ).fetchall()
            [first_slot] = db.execute("SELECT min(slot) FROM books").fetchone()
            trespasses = "SELECT count(*) FROM events WHERE kind = 'trespass' AND at >= ? AND at < ?"
            found = _contended_s(db, start, end), db.execute(trespasses, [start, end]).fetchone()[0]
            gave_up = _gave_up(db, start, end)
        for slot, key, figures in (entry for span in running for entry in usage.held(span.within(start, end))):
            by_key.setdefault(key, Figures()).add(figures)
            timeline.setdefault(slot, Figures()).add(figures)
        by_job = {JobShape(*row[:5]): Footprint(*row[5:]) for row in footprints}
        covered_s = 0 if first_slot is None else max(0, end - max(start, first_slot * SLOT_S))
        return PeriodUsage(by_key, timeline, by_job, *found, covered_s, gave_up)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Database]:
        try:
            with contextlib.closing(Database(self.path, execute_plugins=False)) as db:
                db.execute("PRAGMA query_only = ON")
                yield db
        except sqlite3.DatabaseError as error:
            raise GpuError(f"cannot read the ledger: {error}. Check its disk") from None


def _gave_up(db: Database, start: float, end: float) -> dict[UsageKey, GaveUp]:
    found: dict[UsageKey, GaveUp] = {}
    for account, user, request, requests, longest_s in db.execute(GAVE_UP, [start, end]):
        # Python reads the project, because SQLite cannot return a name that has bytes which are not text.
        key = UsageKey(full_name(account, user), "", "", project_key(json.loads(request).get("project")))
        others = found.get(key, GaveUp(0, 0))
        found[key] = GaveUp(others.requests + requests, max(others.longest_s, longest_s))
    return found


def _contended_s(db: Database, start: float, end: float) -> float:
    turns = "SELECT at, kind FROM events WHERE kind IN ('contention_began', 'contention_ended') AND at < ? ORDER BY at"
    total, since = 0.0, None
    for at, kind in [*db.execute(turns, [end]), (end, "contention_ended")]:
        if since is not None:
            total += max(0, at - max(since, start))
        since = at if kind == "contention_began" else None
    return total
