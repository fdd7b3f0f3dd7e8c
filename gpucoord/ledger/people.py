"""The accounts that are kept out of the team, and when each account last used `gpu`."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import astuple

from sqlite_utils import Database

from gpucoord.common.errors import GpuError
from gpucoord.ledger.file import transaction
from gpucoord.ledger.outbox import MessageOutbox
from gpucoord.model.messages import OutboxRow
from gpucoord.model.team import Ban, LastUse

Log = Callable[[float, str, None, None, str], None]  # adds an event within the open transaction


class People:
    def __init__(self, db: Database, log: Log, messages: MessageOutbox) -> None:
        self._db, self._log, self._messages = db, log, messages
        self.kept_out = {row["account"]: Ban(**row) for row in db.table("kept_out").rows}
        self.last_use = {row.pop("account"): LastUse(**row) for row in db.table("last_use").rows}
        self._unsaved: set[str] = set()

    def keep_out(self, ban: Ban, rows: Sequence[OutboxRow] = ()) -> None:
        with transaction(self._db):
            self._db.execute("INSERT INTO kept_out VALUES (?, ?, ?)", astuple(ban))
            self._log(ban.since, "kept_out", None, None, f"{ban.account} by {ban.by}")
            self._messages.write(rows)
        self.kept_out[ban.account] = ban

    def let_back(self, account: str, by: str, now: float, rows: Sequence[OutboxRow] = ()) -> None:
        with transaction(self._db):
            self._db.execute("DELETE FROM kept_out WHERE account = ?", [account])
            self._log(now, "let_back", None, None, f"{account} by {by}")
            self._messages.write(rows)
        del self.kept_out[account]

    def note_use(self, account: str, use: LastUse) -> None:
        """This writes nothing, because it happens at every request."""
        self.last_use[account] = use
        self._unsaved.add(account)

    def save_last_use(self) -> None:
        if not self._unsaved:
            return
        rows = [(account, *astuple(self.last_use[account])) for account in self._unsaved]
        with contextlib.suppress(GpuError):  # The next save tries again.
            with transaction(self._db):
                self._db.conn.executemany("REPLACE INTO last_use VALUES (?, ?, ?)", rows)
            self._unsaved.clear()
