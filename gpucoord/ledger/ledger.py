"""Reading and writing the ledger. The live state has a copy in memory, which changes only after a commit."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from typing import TypedDict, cast

from msgspec import convert
from sqlite_utils import Database

from gpucoord.common.errors import GpuError
from gpucoord.ledger import custody, usage
from gpucoord.ledger.file import transaction
from gpucoord.ledger.lease_usage import LeaseUsage
from gpucoord.ledger.outbox import MessageOutbox
from gpucoord.ledger.people import People
from gpucoord.ledger.row_feed import RowFeeds
from gpucoord.ledger.rows import read_leases, write_lease
from gpucoord.ledger.slack import SlackRecords
from gpucoord.ledger.usage import Entry
from gpucoord.model.custody import Custody
from gpucoord.model.gate_orders import Change, Order
from gpucoord.model.lease import Lease, Slot, State
from gpucoord.model.maintenance import Maintenance
from gpucoord.model.messages import BatchJob, OutboxRow
from gpucoord.model.reading import GpuReading
from gpucoord.model.settings import NodeSpec
from gpucoord.model.sweep import Tally
from gpucoord.model.team import Boost, Login
from gpucoord.model.use.past_use import HandStarts, Span
from gpucoord.model.use.usage import Figures, Footprint, JobShape, UsageKey, project_key, slot_of
from gpucoord.text.maintenance import drain_note

WHOLE_NODE = ""  # the target of a drain that is not for one GPU
NO_GPU = "(no GPU)"  # the model that reports give to a lease with -g 0


class EventRow(TypedDict):
    id: int
    at: float
    kind: str
    lease_id: int | None
    node: str | None
    detail: str | None


@dataclass(frozen=True)
class KnownNode:
    """What is remembered of a node while it is not connected: how to reach it, and which GPUs it had."""

    spec: NodeSpec
    boot_id: str | None = None
    gpus: tuple[GpuReading, ...] = ()


class Ledger:
    def __init__(self, db: Database) -> None:
        self._db = db
        meta = dict(db.execute("SELECT key, value FROM meta"))
        self.id: str = meta["id"]
        # This is set in a restored backup, until the coordinator has asked the nodes what has happened since.
        self.copied_at = float(meta["copied_at"]) if "copied_at" in meta else None
        self._skipped_to = 0
        self._delivered: list[tuple[int]] = []
        self.custody, self.feeds = custody.read(db.conn), RowFeeds(db)
        self.newest_id: int = max(db.execute("SELECT max(id) FROM leases").fetchone()[0] or 0, self.custody.last_id)
        self.live = {lease.id: lease for lease in read_leases(self._db, "ended_at IS NULL ORDER BY id")}
        self.tallies = {lease.id: self._read_tally(lease) for lease in self.live.values() if lease.is_sweep}
        orders = db.execute("SELECT id, node, verb, token, attempt, args, account FROM outbox ORDER BY id")
        self.outbox = {
            number: Order(node, verb, token, attempt, json.loads(args), account)
            for number, node, verb, token, attempt, args, account in orders
        }
        self.nodes: dict[str, KnownNode] = {}
        for row in db.table("nodes").rows:
            gpus = convert(json.loads(row["gpus"]), tuple[GpuReading, ...])
            self.nodes[row["name"]] = KnownNode(NodeSpec(**json.loads(row["spec"])), row["boot_id"], gpus)
        self.drains: dict[str, dict[str, str]] = {}
        for row in db.table("drains").rows:
            self.drains.setdefault(row["node"], {})[row["target"]] = row["note"]
        self.maintenance = [Maintenance(**row) for row in db.query("SELECT * FROM maintenance ORDER BY start")]
        self.members: dict[str, dict[str, Login]] = {row["account"]: {} for row in db.table("members").rows}
        for row in db.table("logins").rows:
            self.members[row["account"]][row["node"]] = Login(row["name"], row["problem"], row["gate_version"])
        self.boosts = {row["name"]: Boost(**row) for row in db.table("boosts").rows}
        self.hand_starts = convert(json.loads(meta.get("hand_starts", "{}")), dict[str, HandStarts])  # by UUID
        self.messages = MessageOutbox(db)
        self.people = People(db, self._log, self.messages)
        self.slack = SlackRecords(db, self._log)
        self.lease_usage = LeaseUsage(db)
        self.events_logged = 0  # since the ledger was opened

    def commit(
        self, changes: Sequence[Change], now: float, spans: Sequence[Span] = (), rows: Sequence[OutboxRow] = ()
    ) -> None:
        """Write the leases with their events, orders, usage and messages, in one transaction."""
        orders = {}
        with transaction(self._db):
            for change in changes:
                write_lease(self._db, change.lease)
                self._log(now, change.event, change.lease.id, change.lease.node, change.detail or change.lease.reason)
                if change.event == "granted" and change.lease.attempt == 1:
                    usage.add(self._db, [self._start_of(change.lease)])
                if change.lease.ended:
                    self.lease_usage.write_end(change.lease)
                for order in change.orders:
                    orders[self._enqueue(order)] = order
            for span in spans:
                self._db.execute("INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", astuple(span))
                usage.add(self._db, usage.held(span) if span.lease_id else ())
            self.messages.write(rows)
            self._db.conn.executemany("DELETE FROM outbox WHERE id = ?", self._delivered)
        self._delivered.clear()
        self.outbox.update(orders)
        for change in changes:
            self._copy_to_memory(change.lease)

    def add_orders(self, orders: Iterable[Order]) -> None:
        """Write orders that go with no change of a lease."""
        with transaction(self._db):
            added = {self._enqueue(order): order for order in orders}
        self.outbox.update(added)

    def add_usage(self, entries: Iterable[Entry], footprints: Mapping[JobShape, Footprint], now: float) -> None:
        with transaction(self._db):
            usage.add(self._db, entries)
            usage.add_footprints(self._db, footprints, now)

    def spans(self, lease: Lease, until: float) -> list[Span]:
        """Return one span for each node and GPU model that the lease holds. With no GPU, they say where it ran."""
        whole = replace(Span.of(lease, until), project=project_key(lease.request.project) or None)
        if not lease.gpus:
            return [replace(whole, node=node, model=NO_GPU) for node in lease.nodes]
        places = Counter((slot.node, self._model_of(slot)) for slot in lease.unlent_gpus)
        return [
            replace(whole, gpus=size * lease.gpu_fraction, node=node, model=model)
            for (node, model), size in places.items()
        ]

    def delivered(self, order_id: int) -> None:
        """Forget an order. A later commit deletes its row; after a crash it is sent again, which is harmless."""
        self.outbox.pop(order_id, None)
        self._delivered.append((order_id,))

    def clear_delivered(self) -> None:
        with contextlib.suppress(GpuError):
            if self._delivered:
                self.commit((), 0)

    def finish_restore(self, now: float) -> None:
        with transaction(self._db):
            self._db.execute("DELETE FROM meta WHERE key = 'copied_at'")
            custody.write(self._db.conn, finished := replace(self.custody, recovered=()))
            self._log(now, "restored", None, None, None)
        self.copied_at, self.custody = None, finished

    def set_custody(self, new: Custody, rows: Sequence[OutboxRow] = ()) -> None:
        with transaction(self._db):
            custody.write(self._db.conn, new)
            self.messages.write(rows)
        self.custody = new

    def skip_ids(self, last_id: int) -> None:
        """Give new leases higher ids than this one. This holds at once, even if the ledger cannot be written."""
        self.newest_id = max(self.newest_id, last_id)
        self._skipped_to = max(self._skipped_to, last_id)

    def save_skipped_ids(self) -> None:
        if self._skipped_to > self.custody.last_id:
            self.set_custody(replace(self.custody, last_id=self._skipped_to, has_skipped_ids=True))

    def newest_event(self) -> int:
        return self._db.execute("SELECT max(id) FROM events").fetchone()[0] or 0

    def remember_node(self, node: KnownNode) -> None:
        spec, gpus = json.dumps(asdict(node.spec)), json.dumps([asdict(gpu) for gpu in node.gpus])
        row = {"name": node.spec.name, "spec": spec, "boot_id": node.boot_id, "gpus": gpus}
        with transaction(self._db):
            self._db.table("nodes").upsert(row, pk="name")
        self.nodes[node.spec.name] = node

    def forget_node(self, name: str, rows: Sequence[OutboxRow] = ()) -> None:
        """Members' logins stay, so that nobody has to join again when the node comes back."""
        with transaction(self._db):
            self._db.execute("DELETE FROM nodes WHERE name = ?", [name])
            self._db.execute("DELETE FROM drains WHERE node = ?", [name])
            self._db.execute("DELETE FROM maintenance WHERE node = ?", [name])
            self.messages.write(rows)
        self.nodes.pop(name, None)
        self.drains.pop(name, None)
        self.maintenance = [each for each in self.maintenance if each.node != name]

    def add_member(self, account: str, now: float, rows: Sequence[OutboxRow] = ()) -> None:
        if account not in self.members:
            with transaction(self._db):
                self._db.execute("INSERT INTO members VALUES (?)", [account])
                self._log(now, "joined", None, None, account)
                self.messages.write(rows)
            self.members[account] = {}

    def set_login(self, account: str, node: str, login: Login) -> None:
        with transaction(self._db):
            self._db.table("logins").upsert({"account": account, "node": node} | vars(login), pk=("account", "node"))
        self.members[account][node] = login

    def remove_member(self, account: str, now: float, rows: Sequence[OutboxRow] = ()) -> None:
        """Remove the member, and the orders that wait for their gates."""
        with transaction(self._db):
            self._db.execute("DELETE FROM members WHERE account = ?", [account])
            self._db.execute("DELETE FROM outbox WHERE account = ?", [account])
            self._log(now, "left", None, None, account)
            self.messages.write(rows)
        self.members.pop(account, None)
        self.outbox = {number: order for number, order in self.outbox.items() if order.account != account}

    def set_drains(
        self, node: str, drains: dict[str, str], event: str, detail: str, now: float, rows: Sequence[OutboxRow] = ()
    ) -> None:
        with transaction(self._db):
            self._db.execute("DELETE FROM drains WHERE node = ?", [node])
            self._db.conn.executemany("INSERT INTO drains VALUES (?, ?, ?)", [(node, *each) for each in drains.items()])
            self._log(now, event, None, node, detail)
            self.messages.write(rows)
        self.drains[node] = drains

    def set_maintenance(
        self,
        planned: Iterable[Maintenance],
        node: str,
        event: str,
        detail: str,
        now: float,
        rows: Sequence[OutboxRow] = (),
    ) -> None:
        """Replace all planned maintenance, and log the event that has changed it."""
        planned = sorted(planned, key=lambda each: each.start)
        with transaction(self._db):
            self._db.execute("DELETE FROM maintenance")
            self._db.conn.executemany("INSERT INTO maintenance VALUES (?, ?, ?, ?, ?, ?, ?, ?)", map(astuple, planned))
            self._log(now, event, None, node, detail)
            self.messages.write(rows)
        self.maintenance = planned

    def drains_at(self, node: str, now: float) -> dict[str, str]:
        """Return the note of each drain that is in force on the node, planned maintenance included."""
        in_force = (each for each in self.maintenance if each.node == node and each.is_in_force(now))
        return {each.uuid: drain_note(each) for each in in_force} | self.drains.get(node, {})

    def set_boost(self, boost: Boost, now: float, rows: Sequence[OutboxRow] = ()) -> None:
        """Set a boost. A boost whose `until` has passed ends the person's current one."""
        with transaction(self._db):
            self._db.table("boosts").upsert(vars(boost), pk="name")
            self._log(now, "boosted" if boost.until > now else "unboosted", None, None, f"{boost.name} by {boost.by}")
            self.messages.write(rows)
        self.boosts[boost.name] = boost

    def set_hand_starts(self, starts: dict[str, HandStarts]) -> None:
        value = json.dumps({uuid: asdict(each) for uuid, each in starts.items()})
        with transaction(self._db):
            self._db.execute("INSERT OR REPLACE INTO meta VALUES ('hand_starts', ?)", [value])
        self.hand_starts = starts

    def log_event(
        self, node: str | None, event: str, detail: str | None, now: float, rows: Sequence[OutboxRow] = ()
    ) -> None:
        with transaction(self._db):
            self._log(now, event, None, node, detail)
            self.messages.write(rows)

    def lease(self, lease_id: int) -> Lease | None:
        return self.live.get(lease_id) or next(read_leases(self._db, "id = ?", lease_id), None)

    def lease_by_token(self, token: str) -> Lease | None:
        return next(read_leases(self._db, "token = ?", token), None)

    def member(self, sweep_id: int, number: int) -> Lease | None:
        return next(read_leases(self._db, "sweep = ? AND member = ?", sweep_id, number), None)

    def with_retries(self, first_id: int) -> list[Lease]:
        """Return a job or sweep and all its retries, oldest first."""
        return list(read_leases(self._db, "id = ? OR retry_of = ? ORDER BY id", first_id, first_id))

    def places(self, lease: Lease) -> dict[int, tuple[str, ...]]:
        """Return the nodes where each member of a sweep has run. A single job counts as member 0."""
        query = f"""SELECT DISTINCT coalesce(member, 0), node FROM leases JOIN usage ON lease_id = id
            WHERE {"sweep" if lease.is_sweep else "id"} = ? AND NOT (state = 'failed' AND exit_code IS NULL)
            ORDER BY usage.rowid"""
        found: dict[int, tuple[str, ...]] = {}
        for number, node in self._db.execute(query, [lease.id]):
            found[number] = (*found.get(number, ()), node)
        return found

    def tally(self, sweep: Lease) -> Tally:
        return self.tallies.get(sweep.id) or self._read_tally(sweep)

    def history(self, limit: int) -> Iterator[Lease]:
        """Yield the leases that have ended, newest first."""
        return read_leases(self._db, "ended_at IS NOT NULL ORDER BY ended_at DESC, id DESC LIMIT ?", limit)

    def batch(self, first_id: int) -> list[BatchJob]:
        query = "SELECT id || '', state, submitted_at, attempt > 0, cause FROM leases WHERE batch = ? ORDER BY id"
        rows = self._db.execute(query, [first_id])
        return [BatchJob(row[0], State(row[1]), row[2], bool(row[3]), row[4]) for row in rows]

    def usage(self, since: float) -> Iterator[Span]:
        return (Span(*row) for row in self._db.execute("SELECT * FROM usage WHERE ended_at >= ?", [since]))

    def starts_of(self, lease_id: int) -> list[Span]:
        """Return the lease's starts that are over, oldest first, with one span for each node."""
        query = "SELECT * FROM usage WHERE lease_id = ? GROUP BY attempt, node ORDER BY rowid"
        return [Span(*row) for row in self._db.execute(query, [lease_id])]

    def last_lease_of(self, account: str, user: str) -> Lease | None:
        where = "account = ? AND user = ? AND ended_at IS NOT NULL ORDER BY ended_at DESC, id DESC LIMIT 1"
        return next(read_leases(self._db, where, account, user), None)

    def past_bookings(self, account: str, since: float) -> list[Lease]:
        """Return the account's bookings that began, and have ended since then."""
        where = "ended_at >= ? AND +account = ? AND attempt > 0 AND json_extract(request, '$.start_at') IS NOT NULL"
        return list(read_leases(self._db, where, since, account))

    def events(self, lease_id: int | None, kinds: Sequence[str]) -> list[EventRow]:
        """Return the lease's events of these kinds, oldest first. With None, return those that are about no lease."""
        where = f"lease_id IS ? AND kind IN ({', '.join('?' * len(kinds))}) ORDER BY id"
        return self._read_events(where, lease_id, *kinds)

    def latest_events(self, after_id: int, but: Sequence[str], limit: int) -> list[EventRow]:
        """Return the last `limit` events that are not of the kinds in `but`, oldest first."""
        where = f"id > ? AND kind NOT IN ({', '.join('?' * len(but))}) ORDER BY id DESC LIMIT ?"
        return self._read_events(where, after_id, *but, limit)[::-1]

    def _read_events(self, where: str, *values: object) -> list[EventRow]:
        return cast(list[EventRow], list(self._db.query(f"SELECT * FROM events WHERE {where}", values)))

    def _model_of(self, slot: Slot) -> str | None:
        gpus = self.nodes[slot.node].gpus if slot.node in self.nodes else ()
        return next((gpu.name for gpu in gpus if gpu.uuid == slot.uuid), None)

    def _start_of(self, lease: Lease) -> Entry:
        model, at = self._model_of(lease.gpus[0]) if lease.gpus else NO_GPU, lease.started_at or 0
        key = UsageKey(lease.owner, lease.node or "", model or "", project_key(lease.request.project))
        waited = max(0, at - lease.waiting_since)
        return slot_of(at), key, Figures(starts=1, waited=waited, longest_wait=waited)

    def _copy_to_memory(self, lease: Lease) -> None:
        self.newest_id = max(self.newest_id, lease.id)
        self.live[lease.id] = lease
        if lease.request.members and lease.id not in self.tallies:
            self.tallies[lease.id] = Tally(lease.request.members)
        if lease.sweep and lease.member is not None:
            self.tallies[lease.sweep].note(lease.member, lease.state, lease.started_at, lease.exit_code, lease.cause)
        if lease.ended:
            del self.live[lease.id]
            self.tallies.pop(lease.id, None)
            self.lease_usage.forget(lease.id)

    def _read_tally(self, sweep: Lease) -> Tally:
        tally = Tally(sweep.request.members or "")
        query = "SELECT member, state, started_at, exit_code, cause FROM leases WHERE sweep = ? ORDER BY id"
        for row in self._db.execute(query, [sweep.id]):
            tally.note(*row)
        return tally

    def _log(self, at: float, kind: str, lease_id: int | None, node: str | None, detail: str | None) -> None:
        self.events_logged += 1
        self._db.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?)", [at, str(kind), lease_id, node, detail])

    def _enqueue(self, order: Order) -> int:
        values = [order.node, order.verb, order.token, order.attempt, json.dumps(order.args), order.account]
        return self._db.execute("INSERT INTO outbox VALUES (NULL, ?, ?, ?, ?, ?, ?)", values).lastrowid or 0
