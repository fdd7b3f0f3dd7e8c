"""Opening, writing and copying the ledger's file. One that is not ours to use is refused untouched."""

import contextlib
import fcntl
import os
import secrets
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from sqlite_utils import Database

from gpucoord.ledger.schema import APPLICATION_ID, migrations
from gpucoord.model.errors import BadRequest, GpuError

NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse", "9p", "afs")


@contextlib.contextmanager
def open_database(path: Path, host: str, take_over: bool = False) -> Iterator[Database]:
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            db = stack.enter_context(contextlib.closing(Database(path, execute_plugins=False)))
            _check_usable(db, path, None if take_over else host)
            fcntl.flock(stack.enter_context(open(f"{path}.lock", "w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            # WAL needs shared memory, which network file systems do not give.
            db.execute(f"PRAGMA journal_mode = {'TRUNCATE' if _is_on_network(path) else 'WAL'}")
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA foreign_keys = ON")
            migrations.apply(db)
            with db.atomic():
                db.execute("INSERT OR IGNORE INTO meta VALUES ('id', ?)", [secrets.token_hex(8)])
                db.table("meta").upsert({"key": "host", "value": host}, pk="key")
        except BlockingIOError:
            raise GpuError(f"another coordinator has {path} open: stop it with `gpu serve --stop`") from None
        except (OSError, sqlite3.Error) as error:
            raise GpuError(
                f"cannot open the ledger {path}: {error}. Put a backup in its place, "
                "or set `ledger` under [coordinator] to another file"
            ) from None
        yield db


@contextlib.contextmanager
def transaction(db: Database) -> Iterator[None]:
    try:
        db.execute("BEGIN IMMEDIATE")
        try:
            yield
            db.commit()
        finally:
            db.rollback()
    except sqlite3.IntegrityError:
        raise  # a bug, and not the disk
    except sqlite3.DatabaseError as error:
        raise GpuError(f"cannot write the ledger: {error}. Nothing was changed; check its disk") from None


def _check_usable(db: Database, path: Path, host: str | None) -> None:
    if db.table_names() in ([], [migrations.migrations_table]):
        return
    if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise GpuError(f"{path} is not a gpucoord ledger: set `ledger` under [coordinator] to another file")
    with contextlib.closing(Database(memory=True, execute_plugins=False)) as blank:
        known = {migration.name for migration in migrations.pending(blank)}
    if any(migration.name not in known for migration in migrations.applied(db)):
        raise GpuError(f"{path} was written by a newer gpucoord: upgrade this one")
    owner = db.execute("SELECT value FROM meta WHERE key = 'host'").fetchone()
    if host and owner and owner[0] != host:
        raise GpuError(
            f"the ledger {path} belongs to the coordinator on {owner[0]}: use `gpu` there, and `gpu node add` "
            "this machine. If that coordinator is gone for good, run `gpu serve -d --take-over` here"
        )


def _is_on_network(path: Path) -> bool:
    mounts = [line.split()[1:3] for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines()]
    types = {Path(point.replace(r"\040", " ")): kind for point, kind in mounts}
    kind = next((types[parent] for parent in path.resolve().parents if parent in types), "")
    return kind.startswith(NETWORK_FILE_SYSTEMS)


def back_up(ledger: Path, target: Path, overwrite: bool) -> None:
    """Write a consistent copy. It uses a connection of its own, so it may run in a thread."""
    if target.is_dir():
        raise BadRequest(f"{target} is a directory: name a file, as in {target / 'ledger.db'}")
    if target.resolve() in [Path(f"{ledger.resolve()}{suffix}") for suffix in ("", "-wal", "-shm", "-journal")]:
        raise BadRequest(f"{target} is the live ledger: name another file")
    if target.exists() and not overwrite:
        raise BadRequest(f"{target} exists: name another file, or replace it with --force")
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        partial.touch(0o600)
        try:
            with contextlib.closing(sqlite3.connect(ledger)) as source:
                source.execute("VACUUM INTO ?", [str(partial)])
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, sqlite3.Error) as error:
        raise GpuError(f"cannot write {target}: {getattr(error, 'strerror', error)}. Choose another place") from None
