"""The coordinator's one loop: snapshot, plan, commit, act."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpucoord.api.cluster import Greeting
from gpucoord.api.leases import LeaseView
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.config.live import LiveConfig
from gpucoord.coordinator.event_recorder import EventRecorder
from gpucoord.coordinator.fair_share_usage import FairShareUsage
from gpucoord.coordinator.fleet.member_access import MemberAccess
from gpucoord.coordinator.fleet.node_events import NodeEvents
from gpucoord.coordinator.fleet.node_removals import NodeRemovals
from gpucoord.coordinator.fleet.succession import refusal
from gpucoord.coordinator.idle_clocks import IdleClocks
from gpucoord.coordinator.lease_lookup import Awaiting
from gpucoord.coordinator.outsiders.hand_habits import HandHabits
from gpucoord.coordinator.outsiders.publicity import Publicity
from gpucoord.coordinator.rate_limits import Rates
from gpucoord.coordinator.views import lease_view
from gpucoord.coordinator.waiting_clients import WaitingClients
from gpucoord.coordinator.watch_feed import WatchFeed
from gpucoord.ledger.ledger import Ledger
from gpucoord.ledger.readonly import ReadOnlyLedger
from gpucoord.lifecycle import restore, sweeps
from gpucoord.model.custody import LostJob
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Lease, Slot
from gpucoord.model.messages import OutboxRow
from gpucoord.model.snapshot import Node, Snapshot
from gpucoord.model.use.past_use import Span
from gpucoord.node_programs.common import coordinator_marker, host
from gpucoord.notifications import losses
from gpucoord.notifications.delivery import Delivery
from gpucoord.notifications.destinations import Source
from gpucoord.notifications.member_urls import MemberUrls
from gpucoord.notifications.notifier import Notifier
from gpucoord.reports.lease_meter import LeaseMeter
from gpucoord.reports.meter import Meter
from gpucoord.reports.reporter import Reporter
from gpucoord.scheduler.explain.outlook import Outlook
from gpucoord.scheduler.order.quotas import check_guarantees_fit, without_guarantees
from gpucoord.scheduler.plan import plan

if TYPE_CHECKING:
    from gpucoord.slack_app.app import SlackApp

TICK_S, QUEUE_TICK_S = 1.0, 0.25
log = logging.getLogger(__name__)


@contextlib.contextmanager
def _without_holding_up_grants() -> Iterator[None]:
    """Swallow any error of work that grants do not depend on, so that the cycle goes on."""
    try:
        yield
    except GpuError:
        pass  # The ledger could not be written. The next cycle tries again.
    except Exception:
        log.exception("a message or a copy could not be made")


class Coordinator:
    def __init__(self, ledger: Ledger, path: Path, config: LiveConfig, greeting: Greeting) -> None:
        self.ledger, self.ledger_path, self.config, self.greeting = ledger, path, config, greeting
        events = self.node_events = NodeEvents(ledger, config, greeting, path)
        self.copies, self.succession = events.copies, events.succession
        self.fleet, self.team, self.gates, self.wake = events.fleet, events.team, events.gates, events.wake
        self.recovery, self.job_file_cleanup = events.recovery, events.job_file_cleanup
        self.waiting_clients, self.rates = WaitingClients(ledger, self.wake), Rates()
        self.event_recorder = EventRecorder(ledger, self.commit, time.time())
        self.notifier = Notifier(ledger, config, self.team.owner, lambda: self.outlook, self._view_with_usage)
        self.fleet.address = self.notifier.address
        self.member_urls = MemberUrls(path, config, lambda: self.team.accounts)
        self.notifier.destinations.add(Source(self.member_urls.hooks))
        self.delivery = Delivery(ledger.messages, self.notifier, config, greeting["address"])
        self.feed, self._meter = WatchFeed(ledger), Meter(ledger, time.time())
        self._lease_meter = LeaseMeter(ledger, time.time())
        self.reports = Reporter(ledger, ReadOnlyLedger(path), self._meter, config, self.notifier)
        self._usage, self._idle_clocks = FairShareUsage(ledger, time.time()), IdleClocks()
        self._awaiting = Awaiting(ledger)
        self._noted = ledger.events_logged, ledger.custody
        self._habits, self._publicity = HandHabits(ledger), Publicity(ledger, config, events, self.commit)
        self.member_access = MemberAccess(ledger, config, self.team, self.gates)
        self.node_removals = NodeRemovals(ledger, self.fleet, self.commit)
        self._marked_as: tuple[str, float] | None = None
        self.outlook = Outlook(plan(Snapshot((), ()), time.time()))  # of the last cycle
        self.ledger_problem: str | None = None
        self.slack: SlackApp | None = None  # It is loaded once the config has [slack].
        self.is_stopping = False
        self._cycled = asyncio.Event()

    @property
    def problems(self) -> list[str]:
        quota_problem = self._quota_problem(self.fleet.nodes(self.config.settings.policy))
        return list(filter(None, (self.config.problem, self.ledger_problem, quota_problem)))

    @property
    def contended_since(self) -> float | None:
        return self.event_recorder.contention.since

    async def run(self) -> None:
        """Run until this is cancelled, or until a node says that another coordinator has taken over."""
        with _without_holding_up_grants():
            self.notifier.announce_return(self.greeting["address"], time.time())
        digests = asyncio.create_task(self.reports.post_digests())
        try:
            while not self.succession.successor:
                try:
                    self.cycle()
                except Exception:  # Stay up, because `gpu release` may be what puts it right.
                    log.exception("a cycle failed")
                    await asyncio.sleep(5 * TICK_S)
                await asyncio.sleep(0)  # A commit wakes this loop again, and its orders should leave first.
                try:
                    async with asyncio.timeout(QUEUE_TICK_S if self.outlook.plan.queue.is_in_use else TICK_S):
                        await self.node_events.woken.wait()
                except TimeoutError:
                    self.ledger.clear_delivered()
        finally:
            self.is_stopping = True
            digests.cancel()
            self._usage.save(time.time())
            self._meter.save(time.time())
            self._lease_meter.save()
            with contextlib.suppress(GpuError):
                self.ledger.messages.note_stop(time.time())
            self.ledger.people.save_last_use()
            self.ledger.clear_delivered()
            self.config.refresh()  # The last copy must have an edit that came just before the stop.
            await self.copies.close(is_final=not self.succession.successor)
            await asyncio.gather(self.fleet.close(), self.gates.close(), self.delivery.close(), self._publicity.close())

    def cycle(self) -> None:
        # The coordinator hangs up on its clients as it stops, and their requests must stay.
        if self.is_stopping or self.succession.successor:
            return
        self.node_events.woken.clear()
        now = time.time()
        snapshot = self._with_those_due(self._after_recovery(self._observe(now), now), now)
        self.node_events.report_for_silent_gates(now)
        result = plan(snapshot, now)
        with _without_holding_up_grants():
            self._lease_meter.follow(snapshot, result.changes, now)
        with contextlib.suppress(GpuError):  # Nothing was written, so the next cycle plans the same again.
            self.commit(result.changes, now)
            self.event_recorder.follow(result)
        self._usage.meter(result.queue.by_hand, now)
        self._meter.follow(snapshot, now)
        self.outlook = Outlook(result)
        self.feed.observe(snapshot, now)
        with _without_holding_up_grants():
            self.copies.follow()
        with _without_holding_up_grants():
            self.delivery.follow()
            self.notifier.follow(now)
        with _without_holding_up_grants():
            self._habits.follow(snapshot, now)
            self._publicity.follow(result.capacity)
        for name in sorted(result.reread):
            self.fleet.pollers[name].reread()
        self.gates.want(result.gates_to_connect)
        if due := self.job_file_cleanup.gates_to_call():
            self.gates.want(due)
            self._deliver_orders()
        if (noted := (self.ledger.events_logged, self.ledger.custody)) != self._noted:  # The nodes' notes may be old.
            self._noted = noted
            self._deliver_orders()
        self.member_access.follow(now)
        self.gates.follow()
        self._mark_machine()
        self._cycled.set()
        self._cycled = asyncio.Event()

    def follow_config(self) -> None:
        """Apply an edit of the config now, so that a command which comes right after the edit sees it."""
        self.config.refresh()
        settings, orders = self.config.settings, self.ledger.outbox.values()
        self.fleet.follow(settings, (order for order in orders if not self.gates.trouble(order.account, order.node)))
        self._usage.load(settings.policy.half_life, time.time())

    def snapshot(self, now: float) -> Snapshot:
        """Return all that `plan` needs. This only reads."""
        settings, leases = self.config.settings, tuple(self.ledger.live.values())
        accounts = {*self.team.accounts, *(lease.account for lease in leases)}
        nodes = tuple(
            replace(node, team={account: self.node_events.access(account, node.name) for account in accounts})
            for node in map(self.recovery.shown, map(self.succession.shown, self.fleet.nodes(settings.policy)))
        )
        return Snapshot(
            nodes,
            leases,
            settings.policy,
            self.node_events.reports,
            deserted=self.waiting_clients.deserted,
            holds=self.outlook.plan.hold_starts,
            cleared_for=self.outlook.plan.cleared_for,
            quotas=without_guarantees(settings.quotas) if self._quota_problem(nodes) else settings.quotas,
            boosts=tuple(boost for boost in self.ledger.boosts.values() if boost.until > now),
            history=self._usage.history,
            tallies=self.ledger.tallies,
            empty_since=self._idle_clocks.empty_since,
            quiet_since=self._idle_clocks.quiet_since,
            freed_at=self._idle_clocks.freed_at,
            hand_habits=self._habits.strengths(now),
        )

    def commit(self, changes: Sequence[Change], now: float, charges: Sequence[Span] = ()) -> None:
        """Put changes on disk, and only then let nodes hear of them. `charges` is use that no lease accounts for."""
        if not changes:
            return
        if self.succession.successor:
            raise refusal(self.succession.successor)
        freed = {slot.uuid for change in changes for slot in self._slots_given_back(change)}
        with_more_ram = {node for change in changes for node in self._hosts_given_back(change)}
        spans = [*charges, *self._usage.spans_ended_by(changes, now)]
        rows: list[OutboxRow] = []
        with _without_holding_up_grants():
            rows = self.notifier.rows_for(changes, self.waiting_clients.deserted, now)
        try:
            self.ledger.commit(changes, now, spans, rows)
        except GpuError as error:
            if self.ledger_problem != str(error):
                log.error("%s", error)
            self.ledger_problem = str(error)
            raise
        self.ledger_problem = None
        self._usage.learn(spans, [change.lease for change in changes])
        self.notifier.learn(changes)
        self._idle_clocks.freed_at.update(dict.fromkeys(freed, now))
        for change in changes:
            log.info("lease %s: %s %s", change.lease.label, change.event, change.detail or change.lease.reason or "")
            if change.lease.ended:
                for node in change.lease.nodes:
                    self.node_events.reports.pop(change.lease.report_key(node), None)
                self.waiting_clients.deserted.pop(change.lease.id, None)
            if change.event == "extended":
                self._idle_clocks.empty_since.pop(change.lease.id, None)
        self._deliver_orders()
        for poller in self.fleet.pollers.values():
            if poller.sample and any(gpu.uuid in freed for gpu in poller.sample.reading.gpus):
                poller.mark_outdated()
        for name in with_more_ram & self.fleet.pollers.keys():
            self.fleet.pollers[name].reread()
        self.wake()

    async def until(self, condition: Callable[[], object], timeout: float | None) -> None:
        """Wait until the condition holds after some cycle, or the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._cycled.wait()

    def _observe(self, now: float) -> Snapshot:
        """Put on record what has changed in the config and on the nodes, and return a snapshot."""
        self.follow_config()
        self.fleet.record_changes()
        self.succession.follow()
        with contextlib.suppress(GpuError):  # Nothing was written, so the next cycle tries again.
            self.node_removals.follow(self.snapshot, now)
        snapshot = self.snapshot(now)
        self._idle_clocks.follow(snapshot.leases, snapshot.nodes, now)
        return replace(snapshot, empty_since=self._idle_clocks.empty_since, quiet_since=self._idle_clocks.quiet_since)

    def _view_with_usage(self, lease: Lease, outlook: Outlook) -> LeaseView:
        return lease_view(lease, outlook, usage=self.ledger.lease_usage.view(lease))

    def _deliver_orders(self) -> None:
        self.gates.deliver_orders()
        for poller in self.fleet.pollers.values():
            poller.gate_client.deliver_orders()

    def _slots_given_back(self, change: Change) -> tuple[Slot, ...]:
        before = self.ledger.live.get(change.lease.id)
        return tuple(slot for slot in before.held_gpus if slot not in change.lease.held_gpus) if before else ()

    def _hosts_given_back(self, change: Change) -> tuple[str, ...]:
        """Until its node is read again, the RAM that a lease has used looks as if somebody else used it."""
        before = self.ledger.live.get(change.lease.id)
        return before.nodes if before and before.holding and not (before.gpus or change.lease.holding) else ()

    def _after_recovery(self, snapshot: Snapshot, now: float) -> Snapshot:
        if self.ledger.copied_at is None:
            return snapshot
        self.gates.want(self.recovery.unasked(list(self.fleet.pollers)))
        lost = self.recovery.follow(snapshot, self.gates.trouble, self.commit, self.job_file_cleanup.being_staged, now)
        with _without_holding_up_grants():
            self._tell_of_losses(lost, now)
        self._deliver_orders()  # The gates that have answered may now remove old job files.
        return self.snapshot(now)

    def _tell_of_losses(self, jobs: list[LostJob], now: float) -> None:
        custody, messages = self.ledger.custody, list(losses.of_lost_jobs(jobs, now))
        if custody.lost_since is not None and not self.recovery.is_pausing:
            leases = list(self.ledger.live.values())
            messages[:0] = losses.of_restore(
                self.greeting["address"], custody.lost_since, self.team.accounts, leases, now
            )
        if messages:
            rows = [row for message in messages for row in self.notifier.address(message, now)]
            self.ledger.set_custody(replace(custody, lost_since=None), rows)

    def _with_those_due(self, snapshot: Snapshot, now: float) -> Snapshot:
        """Put in the queue the jobs whose --after is met, and the next members of sweeps. Return the new snapshot."""
        logged = self.ledger.events_logged
        with contextlib.suppress(GpuError):
            self.commit(self._awaiting.follow(snapshot.leases, now), now)
            if self.ledger.tallies and not self.recovery.is_pausing:
                current = replace(snapshot, leases=tuple(self.ledger.live.values()))
                due, by_token = sweeps.feed(current, self.ledger.newest_id + 1, now), self.ledger.lease_by_token
                self.commit([restore.unless_found(each, by_token(each.lease.token), now) for each in due], now)
        return snapshot if logged == self.ledger.events_logged else self.snapshot(now)

    def _quota_problem(self, nodes: Sequence[Node]) -> str | None:
        """If the guarantees cannot all be kept, none is in force. The other quotas still are."""
        try:
            if all(node.gpus for node in nodes):
                check_guarantees_fit(self.config.settings.quotas, sum(len(node.whole_gpus) for node in nodes))
        except BadRequest as error:
            return f"no guarantee is in force: {error}"
        return None

    def _mark_machine(self) -> None:
        """Mark this machine as managed. Somebody who works alone does not, so others can start a coordinator later."""
        address = self.greeting["address"] if self.config.settings.nodes or self.ledger.members else ""
        if (wanted := (address, time.time() // coordinator_marker.RENEW_S)) != self._marked_as:
            coordinator_marker.post(host.cluster_name(), address)
            self._marked_as = wanted
