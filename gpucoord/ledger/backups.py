"""Backing the ledger up, and putting a backup or a node's copy in its place.

A backup is an SQLite file, followed by a zip archive with the config and the keys. SQLite ignores what follows its
pages, so no query can show those secrets.
"""

import contextlib
import gzip
import json
import os
import secrets
import sqlite3
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO

from msgspec import convert
from sqlite_utils import Database

from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.ledger import custody, row_feed
from gpucoord.ledger.file import check_usable, is_out_of_space, sole_use
from gpucoord.ledger.ledger import Ledger
from gpucoord.ledger.schema import migrations
from gpucoord.model.custody import Belongings, CopyLabel

PARTS = ("", "-wal", "-shm", "-journal")
BELONGINGS = "coordinator.json"
UNREADABLE = (OSError, sqlite3.Error, EOFError, StopIteration, zlib.error, zipfile.BadZipFile)
DAMAGED = (*UNREADABLE, ValueError, LookupError, TypeError, OverflowError)


def back_up(ledger: Path, target: Path, overwrite: bool, belongings: Belongings | None = None) -> None:
    """Write a consistent copy of the ledger. This opens its own connection, so it may run in a thread."""
    if target.is_dir():
        raise BadRequest(f"{target} is a directory: name a file, as in {target / 'ledger.db'}")
    if target.resolve() in [Path(f"{ledger.resolve()}{suffix}") for suffix in PARTS]:
        raise BadRequest(f"{target} is the live ledger: name another file")
    if target.exists() and not overwrite:
        raise BadRequest(f"{target} exists: name another file, or replace it with --force")
    now = time.time()
    try:
        with _temporary(target.with_name(f".{target.name}.{secrets.token_hex(4)}")) as partial:
            with _opened(partial) as db:
                _copy_into(db, ledger)
                custody.mark_as_copy(db, now, lost_since=now)
            if belongings:
                with zipfile.ZipFile(partial, "a") as archive:
                    archive.writestr(BELONGINGS, json.dumps(asdict(belongings)))
            partial.replace(target)
    except (OSError, sqlite3.Error) as error:
        raise GpuError(f"cannot write {target}: {getattr(error, 'strerror', error)}. Choose another place") from None


def belongings_in(backup: Path) -> Belongings | None:
    """Return None for a backup that has only the ledger."""
    with _explaining(str(backup), backup), open(backup, "rb") as file:
        if not zipfile.is_zipfile(file):
            return None
        with zipfile.ZipFile(file) as archive:
            return convert(json.loads(archive.read(BELONGINGS)), Belongings)


def restore(backup: Path, ledger: Path) -> Path | None:
    """Put a backup in the ledger's place. Return where the replaced ledger is kept, if there was one."""

    def fill(db: sqlite3.Connection) -> None:
        _copy_into(db, backup)
        meta, replaced = dict(db.execute("SELECT key, value FROM meta")), custody.summarize(ledger)
        if "copied_at" not in meta:  # It is a ledger that was copied by hand.
            custody.mark_as_copy(db, 0, lost_since=backup.stat().st_mtime)
        if replaced and replaced.id == meta["id"]:  # The nodes must still take it for the same coordinator.
            its, ours = custody.read(db), replaced.custody
            custody.write(db, replace(its, term=max(its.term, ours.term), copies_on=ours.copies_on))

    if backup.resolve() == ledger.resolve():
        raise BadRequest(f"{backup} is the ledger itself: name a backup")
    with _explaining(str(backup), ledger):
        check_usable(backup, None)
        return _replace(ledger, fill)


def restore_rows(rows: IO[bytes], name: str, label: CopyLabel, ledger: Path) -> Path | None:
    """Do the same with the rows that a node has kept."""

    def fill(db: sqlite3.Connection) -> None:
        with gzip.open(rows) as lines:
            row_feed.rebuild(lines, db)
        custody.mark_as_copy(db, label.at, lost_since=custody.read(db).lost_since if label.is_final else label.at)
        _check_opens(db, _partial(ledger))

    with _explaining(name, ledger):
        return _replace(ledger, fill)


def _check_opens(db: sqlite3.Connection, path: Path) -> None:
    """Raise unless a coordinator can start with this ledger. A take-over can then still try another copy."""
    check_usable(path, None)
    migrations.apply(upgraded := Database(db, execute_plugins=False))
    Ledger(upgraded)
    if not custody.summarize(path):
        raise ValueError("a part of it is missing")


def _partial(ledger: Path) -> Path:
    return Path(f"{ledger}.partial")


def _replace(ledger: Path, fill: Callable[[sqlite3.Connection], None]) -> Path | None:
    aside = Path(f"{ledger}.replaced-{time.strftime('%F-%H%M%S')}-{os.getpid()}")
    ledger.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with sole_use(ledger), _temporary(_partial(ledger)) as partial:
        with _opened(partial) as db:
            fill(db)
        # The main file is moved first, so that a crash never leaves it there without its journal.
        for suffix in (suffix for suffix in PARTS if os.path.exists(f"{ledger}{suffix}")):
            os.rename(f"{ledger}{suffix}", f"{aside}{suffix}")
        partial.rename(ledger)
    return aside if aside.exists() else None


@contextlib.contextmanager
def _explaining(source: str, ledger: Path) -> Iterator[None]:
    try:
        yield
    except DAMAGED as error:
        cause = getattr(error, "strerror", None) or error
        is_full = is_out_of_space(ledger.parent, error)
        fix = f"Free some space for {ledger}" if is_full else "Try another backup, from `gpu backup`"
        raise GpuError(f"cannot restore {source}: {cause}. {fix}") from None


@contextlib.contextmanager
def _temporary(path: Path) -> Iterator[Path]:
    """Make an empty, private file. It is deleted afterwards, unless the caller has renamed it."""
    path.unlink(missing_ok=True)
    path.touch(0o600)
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def _opened(path: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(path, isolation_level=None))


def _copy_into(copy: sqlite3.Connection, source: Path) -> None:
    with contextlib.closing(sqlite3.connect(f"{source.resolve().as_uri()}?mode=ro", uri=True)) as db:
        db.backup(copy)
    copy.execute("PRAGMA journal_mode = DELETE")  # a copy is one file, which can be read from any kind of disk
