"""Reading and writing a ledger's `Custody`, also while no coordinator has the ledger open."""

import contextlib
import json
import sqlite3
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from msgspec import convert

from gpucoord.common.errors import GpuError
from gpucoord.ledger.file import check_usable, sole_use, unusable
from gpucoord.model.custody import Custody, Move


@dataclass(frozen=True)
class Summary:
    """What a take-over must know of a ledger's file."""

    id: str
    host: str
    custody: Custody
    newest_event: int
    changed_at: float
    gpus: dict[str, set[str]]  # the UUIDs, by node


def read(db: sqlite3.Connection) -> Custody:
    meta = dict(db.execute("SELECT key, value FROM meta"))
    if "custody" in meta:
        return convert(json.loads(meta["custody"]), Custody)
    return Custody(lost_since=float(meta["copied_at"]) if "copied_at" in meta else None)


def write(db: sqlite3.Connection, custody: Custody) -> None:
    db.execute("REPLACE INTO meta VALUES ('custody', ?)", [json.dumps(asdict(custody))])


def mark_as_copy(db: sqlite3.Connection, copied_at: float, lost_since: float | None) -> None:
    """A coordinator that finds this mark asks its nodes which leases have started since the copy was made."""
    write(db, replace(read(db), lost_since=lost_since, recovered=(), has_skipped_ids=False))
    db.execute("INSERT OR IGNORE INTO meta VALUES ('copied_at', ?)", [copied_at])


def begin_term(db: sqlite3.Connection, term: int, host: str, move: Move | None, now: float) -> None:
    earlier = read(db)
    superseded_at = min(earlier.successor.number, now) if earlier.successor else None  # A term's number is a time.
    db.execute("BEGIN IMMEDIATE")
    mark_as_copy(db, superseded_at or now, earlier.lost_since or superseded_at)
    write(db, replace(read(db), term=term, successor=None, move=move, boot_id=None))
    db.execute("REPLACE INTO meta VALUES ('host', ?)", [host])
    db.execute("COMMIT")


def take_charge(path: Path, term: int, host: str, move: Move | None, now: float) -> None:
    try:
        with sole_use(path), contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
            begin_term(db, term, host, move, now)
    except (OSError, sqlite3.Error) as error:
        raise unusable(path, error) from None


def summarize(path: Path) -> Summary | None:
    """Return None if there is no such ledger, or if it cannot be used."""
    with contextlib.suppress(OSError, sqlite3.Error, GpuError, ValueError, KeyError):
        check_usable(path, None)
        with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as db:
            meta = dict(db.execute("SELECT key, value FROM meta"))
            event = db.execute("SELECT id, at FROM events ORDER BY id DESC LIMIT 1").fetchone() or (0, 0)
            nodes = db.execute("SELECT name, gpus FROM nodes")
            gpus = {name: {gpu["uuid"] for gpu in json.loads(text) if gpu["uuid"]} for name, text in nodes}
            return Summary(meta["id"], meta["host"], read(db), event[0], event[1], gpus)
    return None
