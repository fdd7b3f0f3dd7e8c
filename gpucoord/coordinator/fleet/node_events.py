"""What pollers and gate clients ask the coordinator, and what they report to it."""

import asyncio
import socket
import time
from pathlib import Path

from msgspec import to_builtins

from gpucoord.api.cluster import Greeting
from gpucoord.common.backoff import Backoff
from gpucoord.config import belongings
from gpucoord.config.live import LiveConfig
from gpucoord.coordinator.fleet.copies import Copies
from gpucoord.coordinator.fleet.job_file_cleanup import JobFileCleanup
from gpucoord.coordinator.fleet.pollers import Fleet
from gpucoord.coordinator.fleet.restore_recovery import Recovery
from gpucoord.coordinator.fleet.succession import Succession
from gpucoord.coordinator.fleet.team import Origin, Team
from gpucoord.coordinator.fleet.teammate_gates import Gates
from gpucoord.ledger.ledger import Ledger
from gpucoord.lifecycle import restore, steps
from gpucoord.model.custody import Belongings, CopyPlace, KnownLogin
from gpucoord.model.gate_orders import Fault, FoundRun, Order, Report, WaitingJob
from gpucoord.model.lease import Lease, Outcome, State
from gpucoord.model.snapshot import Access
from gpucoord.node_programs.common.json_types import NodeNotes, Term
from gpucoord.ssh.link import Link

PAUSES = Backoff(first_s=15, longest_s=120)


class FailingNodes:
    """Sets a node aside for one account whose jobs cannot start there, for example because its home is full."""

    def __init__(self) -> None:
        # By account and node: the reason, the failures in a row, and the monotonic time of the next try.
        self._failing: dict[tuple[str, str], tuple[str | None, int, float]] = {}

    def reason(self, account: str, node: str) -> str | None:
        """Return None once it is time to try again. A try that fails only sends its lease back to the queue."""
        reason, _, until = self._failing.get((account, node), (None, 0, 0))
        return reason if time.monotonic() < until else None

    def note_failure(self, account: str, node: str, reason: str) -> None:
        if not self.reason(account, node):  # Starts that were on their way together count as one failure.
            failures = self._failing.get((account, node), (None, 0, 0))[1] + 1
            self._failing[account, node] = reason, failures, time.monotonic() + PAUSES.after(failures)

    def note_success(self, account: str, node: str) -> None:
        self._failing.pop((account, node), None)


class NodeEvents:
    def __init__(self, ledger: Ledger, config: LiveConfig, greeting: Greeting, path: Path) -> None:
        self._ledger, self._config, self._path, self.greeting = ledger, config, path, greeting
        self.fleet = Fleet(ledger, self)
        self.team = Team(ledger, config, self.fleet, greeting["address"])
        self.recovery = Recovery(ledger, self.team)
        self.gates = Gates(ledger, self.fleet, self.team, belongings.gate_key_path(path), self)
        self.succession = Succession(ledger, self.fleet, greeting["address"])
        self.copies = Copies(ledger, config, self.fleet, self.belongings)
        self._known_logins: dict[str, KnownLogin] = {}
        self.term, self.learn_notes = self.succession.term, self.recovery.learn
        self._failing = FailingNodes()
        self.job_file_cleanup = JobFileCleanup(ledger, self.team, self.recovery, self.succession)
        self.reports: dict[str, Report] = {}  # the latest, by `Lease.report_key`
        self.refusals: dict[int, str | None] = {}  # by the id of each order whose answer a client waits for
        self.relayed: asyncio.Queue[tuple[socket.socket, Origin]] = asyncio.Queue()  # clients, for the server
        self.woken = asyncio.Event()
        self.wake, self.seconds_to_recover = self.woken.set, self.recovery.seconds_to_recover
        self.is_cleanup_due, self.orphans = self.job_file_cleanup.is_due, self.job_file_cleanup.orphans

    def access(self, account: str, node: str) -> Access:
        return self.gates.access(account, node, self._failing.reason(account, node))

    def admit(self, node: str, client: socket.socket, login: str) -> None:
        self.relayed.put_nowait((client, Origin(login, node)))

    def belongings(self) -> Belongings:
        return belongings.collect(self._config, self._path, self.team.owner, self._known_logins)

    async def use_link(self, node: str, link: Link) -> None:
        if link.address and (login := self.team.login(self.team.owner, node)):
            self._known_logins[node] = KnownLogin(
                login.name, link.address["hostname"], link.address["port"], link.host_key
            )
        await self.copies.use_link(node, link)

    def notes_for(self, node: str) -> NodeNotes:
        """Return what a node keeps for whoever takes over or restores a backup, because a backup may lack it."""
        ledger = self._ledger
        logins = {account: each[node] for account, each in ledger.members.items() if node in each}
        return {
            "last_id": restore.last_id_before(ledger.newest_id),
            "drains": dict(ledger.drains.get(node, {})),
            "logins": {account: login.name for account, login in logins.items() if not login.problem},
            "node": node,
            "coordinator": None if self.fleet.is_this_machine(node) else self.greeting["address"],
            "copies": [
                to_builtins(CopyPlace(spec, self._known_logins.get(spec.name))) for spec in ledger.custody.copies_on
            ],
        }

    def supersede(self, later: Term) -> None:
        self.succession.supersede(later)
        self.wake()

    def newest_lease(self) -> int:
        return self._ledger.newest_id

    def is_drained(self, node: str) -> bool:
        return bool(self._ledger.drains_at(node, time.time()))

    def found(self, node: str, account: str | None, runs: list[FoundRun], waiting: list[WaitingJob]) -> None:
        self.recovery.note(node, account, runs, waiting)
        self.wake()

    def watch_orders(self, node: str, account: str | None) -> list[Order]:
        orders = (order for lease in self._leases_at(node, account) for order in steps.watch_orders(lease))
        return [order for order in orders if order.node == node]

    def pending_orders(self, node: str, account: str | None) -> dict[int, Order]:
        return {
            order_id: order
            for order_id, order in self._ledger.outbox.items()
            if order.node == node and self.team.gate_of(order.account, node) == account
        }

    def is_obsolete(self, order: Order) -> bool:
        """Whether this is an order about GPUs that have since been given back, and may be somebody else's."""
        starts = ((lease.token, lease.attempt) for lease in self._ledger.live.values() if lease.holding)
        return order.verb in ("start", "lend") and (order.token, order.attempt) not in starts

    def order_done(self, order_id: int) -> None:
        order = self._ledger.outbox.get(order_id)
        self._ledger.delivered(order_id)
        if not (order and order.verb in ("start", "forget")):  # Every job has these two, and nobody waits for them.
            self.wake()

    def order_refused(self, order_id: int, why: str) -> None:
        if order_id in self.refusals:
            self.refusals[order_id] = why

    def report(self, node: str, account: str | None, report: Report) -> None:
        """Accept a report only about that account's leases on that node. A reported end is final."""
        for lease in self._leases_at(node, account):
            if (report.token, report.attempt) == (lease.token, lease.attempt):
                known = self.reports.get(lease.report_key(node))
                has_ended = known and known.attempt == report.attempt and known.outcome is not Outcome.RUNNING
                if has_ended and report.outcome is Outcome.RUNNING:
                    continue
                if report.fault is Fault.NODE:
                    self._failing.note_failure(lease.account, node, str(report.detail))
                elif report.outcome is Outcome.RUNNING and lease.state is State.STARTING:
                    self._failing.note_success(lease.account, node)
                self.reports[lease.report_key(node)] = report
                self.wake()

    def report_for_silent_gates(self, now: float) -> None:
        """Report a lease as lost if its node has rebooted and its owner's gate cannot be asked how it ended."""
        live = self._ledger.live
        self.fleet.before_reboot = {each for each in self.fleet.before_reboot if each[0] in live}
        for lease_id, attempt, node in self.fleet.before_reboot:
            lease = live[lease_id]
            # A job with --restart waits for its gate, because only the gate can tell that a restart is safe.
            if lease.attempt == attempt and not lease.request.restart and self.gates.trouble(lease.runs_as, node):
                lost = Report(lease.token, attempt, Outcome.LOST, now, detail="the node rebooted")
                self.reports[lease.report_key(node)] = lost

    def _leases_at(self, node: str, account: str | None) -> list[Lease]:
        here = (lease for lease in self._ledger.live.values() if lease.holding and node in lease.nodes)
        return [lease for lease in here if self.team.gate_of(lease.runs_as, node) == account]
