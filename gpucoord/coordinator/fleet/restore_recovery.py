"""After a restore or a take-over: asking a node's gates what they have started, before anything is granted there."""

import contextlib
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

from gpucoord.common.errors import GpuError
from gpucoord.common.strings import full_name
from gpucoord.common.units import DAY, HOUR
from gpucoord.coordinator.fleet.team import Gate, Team
from gpucoord.ledger.ledger import Ledger
from gpucoord.lifecycle import booked_jobs, restore
from gpucoord.model.custody import LostJob
from gpucoord.model.gate_orders import Commit, FoundRun, Order, WaitingJob
from gpucoord.model.snapshot import Node, NodeState, Snapshot
from gpucoord.model.team import Login
from gpucoord.node_programs.common.json_types import FoundNotes

PAUSE_S = 60  # the longest that grants wait for a gate
PATIENCE_S = 1.0 * DAY  # how long a teammate's gate that does not answer is still asked, on a node that does
ASK_AGAIN_S = 5  # while a gate has work that the ledger cannot take in
CLOCK_SLACK_S = 1.0 * HOUR
STAGING_S = 600  # A job file is written before its request is made.
MOST_IDS_LOST = 10**6  # A teammate can rewrite their gate, so a larger step is not believed.
LOOKING = "looking for work that began after the ledger was copied"
GateTrouble = Callable[[str | None, str], str | None]  # `Gates.trouble`


@dataclass
class Listing:
    """One gate's answer."""

    at: float
    runs: list[FoundRun]  # those that are not in the ledger yet
    waiting: list[WaitingJob]


class Recovery:
    def __init__(self, ledger: Ledger, team: Team) -> None:
        self._ledger, self._team, self._began = ledger, team, time.monotonic()
        self._listings: dict[Gate, Listing] = {}
        self._up_since: dict[str, float] = {}
        self._accounted_for: set[str] = set()  # the tokens of jobs that have run, or that are known to be lost
        self._stops: list[Order] = []  # those that were given to stranded ranks
        self._is_asking = self.is_pausing = ledger.copied_at is not None and not ledger.custody.recovered
        self.lost_since, self.lost_jobs = ledger.custody.lost_since, list[LostJob]()
        self._id_lane = restore.id_lane(ledger.custody)
        if ledger.copied_at is not None and not ledger.custody.has_skipped_ids:
            self._skip_ids(restore.last_id_before(ledger.newest_id))

    @property
    def tokens(self) -> set[str]:
        """The tokens of the leases that have been found, and are not in the ledger yet."""
        return {run.token for listing in self._listings.values() for run in listing.runs}

    def is_unsure_of(self, node: str) -> bool:
        return self._ledger.copied_at is not None and node not in self._ledger.custody.recovered

    def is_awaiting(self, node: str, account: str | None) -> bool:
        return self.is_pausing or (self.is_unsure_of(node) and (account, node) not in self._listings)

    def learn(self, node: str, found: FoundNotes) -> None:
        ledger, notes, now = self._ledger, found["notes"], time.time()
        if not self.is_unsure_of(node) or (None, node) in self._listings:
            return
        self._skip_ids(notes["last_id"])
        drains = ledger.drains.get(node, {})
        if now - found["seconds_ago"] <= (ledger.copied_at or 0):
            return
        if notes["drains"].keys() - drains.keys():
            ledger.set_drains(node, notes["drains"] | drains, "drained", "as the node remembered", now)
        for account, name in notes["logins"].items():  # Only their own gates can list what these members run.
            known = self._team.login(account, node)
            if not (self._team.ban(account) or account == self._team.owner or (known and not known.problem)):
                ledger.add_member(account, now)
                ledger.set_login(account, node, Login(name))

    def seconds_to_recover(self, node: str, account: str | None) -> float | None:
        """Return how many seconds back a gate must look now, or None if it need not look."""
        listing = self._listings.get((account, node))
        is_due = listing is None or (listing.runs and time.monotonic() > listing.at + ASK_AGAIN_S)
        if not (is_due and self.is_unsure_of(node)):
            return None
        return max(0, time.time() - (self._ledger.copied_at or 0)) + CLOCK_SLACK_S

    def note(self, node: str, account: str | None, runs: list[FoundRun], waiting: list[WaitingJob]) -> None:
        self._listings[account, node] = Listing(
            time.monotonic(), [replace(run, account=account) for run in runs], waiting
        )
        self._accounted_for.update(run.token for run in runs)

    def shown(self, node: Node) -> Node:
        """Return the node as `plan` should see it. It grants nothing on a node that is still connecting."""
        if not self.is_unsure_of(node.name) or node.state is not NodeState.UP:
            return node
        if self.is_pausing or self._awaits(node.name):
            return replace(node, state=NodeState.CONNECTING, detail=LOOKING)
        runs = (run for (_, name), listing in self._listings.items() if name == node.name for run in listing.runs)
        return restore.with_unrecorded([run for run in runs if not run.ending], node)

    def unasked(self, nodes: Sequence[str]) -> list[Gate]:
        """Return the gates that have not answered, or that must be asked again."""
        return [gate for gate in self._gates(nodes) if gate not in self._listings or self._listings[gate].runs]

    def follow(
        self, snapshot: Snapshot, trouble: GateTrouble, commit: Commit, being_staged: Container[str], now: float
    ) -> list[LostJob]:
        """Put the runs that were found in the ledger. Return the jobs that are now known to be lost."""
        names, clock = [node.name for node in snapshot.nodes], time.monotonic()
        away = {node.name for node in snapshot.nodes if node.state in (NodeState.UNREACHABLE, NodeState.ERROR)}
        self._up_since = {name: self._up_since.get(name, clock) for name in names if name not in away}
        silent = [gate for gate in self._gates(names) if gate not in self._listings]
        # All gates answer first, because a lease may span several nodes.
        is_any_due = any(gate[1] not in away and not trouble(*gate) for gate in silent)
        self._is_asking &= is_any_due and clock < self._began + PAUSE_S
        known = len(self.lost_jobs)
        with contextlib.suppress(GpuError):  # The ledger could not be written. The next cycle tries again.
            self._ledger.save_skipped_ids()
            if self._is_asking:
                return []
            self._take_in_all(snapshot, commit, now)
            self.is_pausing = False
            self._find_lost_jobs(being_staged)
            self._record_progress(names, now)
        return self.lost_jobs[known:]

    def _skip_ids(self, last_id: int) -> None:
        if last_id > self._ledger.newest_id:
            self._ledger.skip_ids(restore.round_up_to_lane(last_id, self._id_lane))

    def _gates(self, nodes: Sequence[str]) -> list[Gate]:
        names = list(filter(self.is_unsure_of, nodes))
        gates: list[Gate] = [(None, name) for name in names]
        return gates + [gate for account in self._ledger.members for gate in self._team.gates_of(account, names)]

    def _awaits(self, node: str) -> bool:
        is_any_silent = any(gate not in self._listings for gate in self._gates([node]))
        return is_any_silent and self._up_for_s(node) < PAUSE_S

    def _up_for_s(self, node: str) -> float:
        return time.monotonic() - self._up_since.get(node, time.monotonic())

    def _take_in_all(self, snapshot: Snapshot, commit: Commit, now: float) -> None:
        by_token: dict[str, list[FoundRun]] = {}
        for run in (run for listing in self._listings.values() for run in listing.runs):
            by_token.setdefault(run.token, []).append(run)
        numbers = (runs[0].number for runs in by_token.values())
        if unknown := [number for number in numbers if 0 < number - self._ledger.newest_id < MOST_IDS_LOST]:
            self._skip_ids(restore.last_id_before(max(unknown)))
        left: list[FoundRun] = []
        for runs in sorted(by_token.values(), key=lambda runs: runs[0].order):
            left += self._take_in(runs, replace(snapshot, leases=tuple(self._ledger.live.values())), commit, now)
        for listing in self._listings.values():
            listing.runs = [run for run in listing.runs if run in left]

    def _take_in(self, runs: list[FoundRun], snapshot: Snapshot, commit: Commit, now: float) -> list[FoundRun]:
        """Record one lease's runs. Return those that cannot be recorded now, and still matter."""
        ledger, first = self._ledger, runs[0]
        lease = ledger.lease_by_token(first.token) or restore.member_for(first, snapshot, ledger.newest_id + 1)
        if lease is None:
            is_own_id_free = first.member is None and 0 < first.number <= ledger.newest_id
            number = first.number if is_own_id_free and not ledger.lease(first.number) else ledger.newest_id + 1
            lease = restore.lease_for(runs, number, first.account or self._team.owner)
        runs = [run for run in runs if lease and self._team.gate_of(lease.runs_as, run.node) == run.account]
        commit(restore.give_back_missing(lease, runs, now) if lease else [], now)
        if lease and restore.is_behind(lease, runs):
            if lease.holding:  # Its own start must be seen to end first.
                return runs
            commit(booked_jobs.lend_to_found(lease, runs, snapshot.leases, now), now)
            if not (
                change := restore.catch_up(lease, runs, replace(snapshot, leases=tuple(ledger.live.values())), now)
            ):
                return runs
            commit([change], now)
            lease = change.lease
        if lease and (stops := [it for it in restore.stops_for_stranded(lease, runs) if it not in self._stops]):
            ledger.add_orders(stops)
            self._stops += stops
        return [run for run in runs if lease and not run.ending and not restore.accounts_for(lease, run)]

    def _find_lost_jobs(self, being_staged: Container[str]) -> None:
        """A job file with no lease is a request that another coordinator has accepted, and that this ledger lacks."""
        since = (self._ledger.copied_at or 0) - STAGING_S
        for (account, _), listing in self._listings.items():
            for job in listing.waiting:
                is_new = (
                    job.token not in self._accounted_for and job.token not in being_staged and since < job.submitted_at
                )
                if is_new and not self._ledger.lease_by_token(job.token):
                    owner = account or self._team.owner
                    self.lost_jobs.append(LostJob(full_name(owner, job.user or owner), job.submitted_at))
                self._accounted_for.add(job.token)
            listing.waiting = []

    def _record_progress(self, names: list[str], now: float) -> None:
        def is_done(node: str) -> bool:
            unasked = self.unasked([node])
            are_given_up = self._up_for_s(node) > PATIENCE_S and not any(gate in self._listings for gate in unasked)
            return not unasked or are_given_up

        self._ledger.save_skipped_ids()
        custody = self._ledger.custody
        recovered = tuple(filter(is_done, names))
        if len(recovered) == len(names):
            self._ledger.finish_restore(now)
        elif recovered != custody.recovered:
            self._ledger.set_custody(replace(custody, recovered=recovered))
