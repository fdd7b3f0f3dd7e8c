"""The messages that wait for hooks and for people's next commands, the raised alarms, and each hook's health."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, astuple

from msgspec import convert
from sqlite_utils import Database

from gpucoord.ledger.file import transaction
from gpucoord.model.messages import HookHealth, Message, OutboxRow, RaisedAlarm

MOST_WAITING = 1000  # for each destination; beyond that, the oldest are dropped


class MessageOutbox:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.raised = {
            row["subject"]: RaisedAlarm(row["since"], tuple(json.loads(row["people"])))
            for row in db.table("alarms").rows
        }
        self.hook_health = {row.pop("destination"): HookHealth(**row) for row in db.table("hooks").rows}

    def write(self, rows: Sequence[OutboxRow]) -> None:
        """Add rows within the caller's transaction. A replacement keeps the old id, in case that message arrived."""
        for row in rows:
            if row.message.subject:  # Later team news needs a new row, because the old one may be on its way now.
                waiting = "destination = ? AND topic = ? AND sent_at IS NULL"
                self._db.execute(f"DELETE FROM mail WHERE {waiting}", [row.destination, row.topic])
            self._db.execute(
                """INSERT INTO mail VALUES (NULL, ?, ?, ?, ?, NULL)
                ON CONFLICT (destination, topic) WHERE sent_at IS NULL
                DO UPDATE SET message = json_set(excluded.message, '$.id', json_extract(message, '$.id'))""",
                [row.destination, row.topic, json.dumps(asdict(row.message)), row.queued_at],
            )
        for destination in {row.destination for row in rows}:
            waiting = "SELECT id FROM mail WHERE destination = ? AND sent_at IS NULL ORDER BY id DESC"
            self._db.execute(f"DELETE FROM mail WHERE id IN ({waiting} LIMIT -1 OFFSET ?)", [destination, MOST_WAITING])

    def announce(self, rows: Sequence[OutboxRow], raised: Mapping[str, RaisedAlarm]) -> None:
        """Add rows and replace the raised alarms, in one transaction."""
        with transaction(self._db):
            self.write(rows)
            self._db.execute("DELETE FROM alarms")
            values = [[subject, alarm.since, json.dumps(alarm.people)] for subject, alarm in raised.items()]
            self._db.conn.executemany("INSERT INTO alarms VALUES (?, ?, ?)", values)
        self.raised = dict(raised)

    def waiting(self, destination: str) -> Iterator[OutboxRow]:
        """Yield the rows that have not been sent, oldest first."""
        query = "SELECT topic, message, queued_at, id FROM mail WHERE destination = ? AND sent_at IS NULL ORDER BY id"
        for topic, message, queued_at, number in self._db.execute(query, [destination]).fetchall():
            yield OutboxRow(destination, topic, convert(json.loads(message), Message), queued_at, number)

    def count_waiting(self, destination: str) -> int:
        return self._db.table("mail").count_where("destination = ? AND sent_at IS NULL", [destination])

    def last_sent(self, destination: str, topic: str) -> float:
        query = "SELECT coalesce(max(sent_at), 0) FROM mail WHERE destination = ? AND topic = ?"
        return float(self._db.execute(query, [destination, topic]).fetchone()[0])

    def mark_sent(self, rows: Sequence[OutboxRow], now: float) -> None:
        """Drop the messages, but keep their topics for a while, so that the same news is not sent again."""
        if rows:
            with transaction(self._db):
                values = [[row.topic, now, number] for row in rows for number in (row.number, *row.merged)]
                self._db.conn.executemany("UPDATE mail SET topic = ?, message = NULL, sent_at = ? WHERE id = ?", values)

    def drop(self, rows: Sequence[OutboxRow]) -> None:
        if rows:
            with transaction(self._db):
                numbers = [[number] for row in rows for number in (row.number, *row.merged)]
                self._db.conn.executemany("DELETE FROM mail WHERE id = ?", numbers)

    def forget_before(self, moment: float) -> None:
        with transaction(self._db):
            self._db.execute("DELETE FROM mail WHERE coalesce(sent_at, queued_at) < ?", [moment])

    def note_stop(self, now: float) -> None:
        with transaction(self._db):
            self._db.execute("REPLACE INTO meta VALUES ('stopped_at', ?)", [str(now)])

    def stopped_at(self) -> float | None:
        row = self._db.execute("SELECT value FROM meta WHERE key = 'stopped_at'").fetchone()
        return float(row[0]) if row else None

    def note_start(self, rows: Sequence[OutboxRow]) -> None:
        with transaction(self._db):
            self._db.execute("DELETE FROM meta WHERE key = 'stopped_at'")
            self.write(rows)

    def forget_destination(self, destination: str, rows: Sequence[OutboxRow] = ()) -> None:
        """Drop a destination's messages and its health, and add these rows."""
        with transaction(self._db):
            self._db.execute("DELETE FROM mail WHERE destination = ?", [destination])
            self._db.execute("DELETE FROM hooks WHERE destination = ?", [destination])
            self.write(rows)
        self.hook_health.pop(destination, None)

    def set_hook_health(self, destination: str, health: HookHealth) -> None:
        if self.hook_health.get(destination) != health:
            self.hook_health[destination] = health  # This comes first, so that a full disk cannot cancel a pause.
            with transaction(self._db):
                self._db.execute("REPLACE INTO hooks VALUES (?, ?, ?, ?, ?, ?, ?)", [destination, *astuple(health)])
