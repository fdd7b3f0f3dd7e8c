"""Deciding which messages each change causes, and which hooks and inboxes get them."""

import secrets
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

from gpucoord.api.leases import LeaseView
from gpucoord.common.strings import names_of
from gpucoord.common.units import HOUR
from gpucoord.config.live import LiveConfig
from gpucoord.ledger.ledger import WHOLE_NODE, Ledger
from gpucoord.lifecycle.booked_jobs import LEFT_BOOKING
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Lease, State
from gpucoord.model.messages import FOR_THE_TEAM, BatchJob, Event, HookHealth, Message, OutboxRow, RaisedAlarm
from gpucoord.model.settings import Hook
from gpucoord.model.snapshot import NodeState
from gpucoord.model.sweep import numbers
from gpucoord.notifications.destinations import Destinations
from gpucoord.notifications.outbox_filter import inbox
from gpucoord.notifications.rules import alarms, lease_messages, sweep_summaries, team_news
from gpucoord.notifications.rules.relevance import INBOX_LIFETIME_S, RAISING, Situation
from gpucoord.notifications.rules.shortages import ShortageAlarms
from gpucoord.notifications.rules.sweep_summaries import SWEEP_SIZE
from gpucoord.resources.shortage import find_shortages
from gpucoord.scheduler.explain.outlook import Outlook

REAL_WAIT_S = 2.0  # A shorter wait only means that the previous lease was still being cleaned up.
LOOK_EVERY_S = 0.2  # for alarms, because a busy coordinator has many more cycles than that
CLEAN_UP_EVERY_S = 1.0 * HOUR
SUMMED_UP = {"completed": Event.FINISHED, "failed": Event.FAILED, "lost": Event.FAILED, "expired": Event.STOPPED}


def wants(hook: Hook, message: Message) -> bool:
    if hook.person and message.event in (Event.BOOSTED, Event.BOOST_ENDED):  # A boost of `kim` is one of `lab/kim` too.
        return not set(message.to).isdisjoint(names_of(hook.person))
    if hook.person:  # Only the whole name counts, because anybody can set $GPU_USER.
        return message.is_posted and hook.person in message.to and message.event not in FOR_THE_TEAM
    names = {name for owner in message.to for name in names_of(owner)}
    is_for_them = not hook.users or not names.isdisjoint(hook.users)
    # A summary stands in for the messages of its jobs.
    events = {message.event, *map(SUMMED_UP.get, message.sweep["states"] if message.sweep else ())}
    return message.is_posted and is_for_them and (not hook.events or not events.isdisjoint(hook.events))


class BatchSizes(dict[int | None, int]):
    """How many jobs each batch has. A size is read from the ledger when it is first needed."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self.declared = ledger, set[int | None]()  # `declared`: sweeps by --array or --param

    def __missing__(self, batch: int | None) -> int:
        first = self._ledger.lease(batch) if batch else None
        if first and first.request.members:
            self.declared.add(batch)
            return self.setdefault(batch, len(numbers(first.request.members)))
        return self.setdefault(batch, len(self._ledger.batch(batch)) if batch else 0)


class Notifier:
    def __init__(
        self,
        ledger: Ledger,
        config: LiveConfig,
        operator: str,
        outlook: Callable[[], Outlook],
        view: Callable[[Lease, Outlook], LeaseView],
    ) -> None:
        self._view, self.destinations = view, Destinations(config)
        self._ledger, self._config, self._operator, self._outlook = ledger, config, operator, outlook
        self._batch_sizes, self._alarms = BatchSizes(ledger), alarms.Alarms()
        self._shortages = ShortageAlarms()
        self._has_waited: set[int] = set()
        self._cleaned_at = self._looked_at = 0.0

    def situation(self, now: float) -> Situation:
        outbox, snapshot = self._ledger.messages, self._outlook().plan.capacity.snapshot
        hooks = [hook.destination for hook in self.destinations.hooks]
        failing = (hook for hook in hooks if outbox.hook_health.get(hook, HookHealth()).problem)
        long_job = self._config.settings.notices.long_job
        live, sizes, raised = self._ledger.live, self._batch_sizes, {*outbox.raised, *failing}
        configured = [spec.name for spec in self._config.settings.nodes]
        return Situation(snapshot, live, sizes, raised, long_job, now, sizes.declared, configured)

    def in_batch(self, lease: Lease) -> Lease:
        if lease.is_sweep:
            return replace(lease, batch=lease.id)
        last = self._ledger.last_lease_of(lease.account, lease.user)
        return replace(lease, batch=sweep_summaries.batch_for(lease, self._ledger.live.values(), last))

    def rows_for(self, changes: Sequence[Change], deserted: Container[int], now: float) -> list[OutboxRow]:
        """Return the rows to commit with these changes. `deserted` has the leases whose foreground client has gone."""
        rows: list[OutboxRow] = []
        ends = {change.lease.id: change.lease for change in changes if change.lease.ended}
        changed = {change.lease.id for change in changes}
        for change in changes:
            lease, before = change.lease, self._ledger.live.get(change.lease.id)
            is_watched = lease.request.attended and lease.id not in deserted
            # If a whole sweep is released, its own message has the note, and those of its members need not.
            noted = None if lease.sweep in changed else lease_messages.of_release_note(before, lease, now)
            message = noted or self._message(change, is_watched, now) or team_news.of_booking(before, change, now)
            if message and not self.situation(now).is_routine(message):
                rows += self.address(replace(message, lease=self._view(lease, self._outlook())), now)
            if summary := self._summary(lease, ends, is_watched, now):
                rows += self.address(summary, now)
        return rows

    def learn(self, changes: Sequence[Change]) -> None:
        """Update what is remembered of batches and waits, once these changes have been committed."""
        for change in changes:
            batch = None if change.lease.sweep else change.lease.batch
            if change.event == "submitted" and batch is not None and batch in self._batch_sizes:
                self._batch_sizes[batch] += 1
            if change.lease.ended or change.event == "granted":
                self._has_waited.discard(change.lease.id)

    def follow(self, now: float) -> None:
        """Raise and clear alarms, and delete old messages. The coordinator calls this after each cycle."""
        if abs(now - self._looked_at) < LOOK_EVERY_S:
            return
        self._looked_at = now
        outlook, outbox = self._outlook(), self._ledger.messages
        snapshot = outlook.plan.capacity.snapshot
        queued = (lease for lease in self._ledger.live.values() if lease.state is State.QUEUED)
        blocked = [each for each in queued if each.joins_queue_at <= now and each.id not in outlook.plan.ready]
        self._has_waited.update(lease.id for lease in blocked if now - lease.waiting_since >= REAL_WAIT_S)
        drained = [node.name for node in snapshot.nodes if WHOLE_NODE in self._ledger.drains_at(node.name, now)]
        observations = list(alarms.observe_nodes(snapshot, drained, self._operator))
        if all(node.state is not NodeState.CONNECTING for node in snapshot.nodes):
            large = {each.batch for each in blocked if self._batch_sizes[each.batch] >= SWEEP_SIZE or each.sweep}
            observations.append(alarms.observe_queue(blocked if outlook.plan.is_contended else [], large))
        settle = self._config.settings.notices.settle
        messages = self._alarms.follow(observations, outbox.raised, settle, now)
        known = {alarms.CONTENTION, *(node.name for node in snapshot.nodes)}
        raised = {subject: alarm for subject, alarm in outbox.raised.items() if subject.partition(":")[0] in known}
        for message in messages:
            for subject in message.alarms:
                if message.event in RAISING:
                    raised[subject] = RaisedAlarm(message.at, message.to)
                else:
                    del raised[subject]
        of_shortages, raised = self._shortages.follow(find_shortages(snapshot), raised, settle, now)
        if raised != outbox.raised:
            outbox.announce(
                [row for message in (*messages, *of_shortages) for row in self.address(message, now)], raised
            )
        if abs(now - self._cleaned_at) >= CLEAN_UP_EVERY_S:
            self._cleaned_at = now
            self._batch_sizes = BatchSizes(self._ledger)
            outbox.forget_before(now - INBOX_LIFETIME_S)

    def announce_return(self, address: str, now: float) -> None:
        """Tell the hooks that an earlier coordinator has used. A start from a copy has a message of its own."""
        outbox = self._ledger.messages
        stopped_at, rows = outbox.stopped_at(), []
        if outbox.hook_health and self._ledger.copied_at is None:
            addressed = self.address(team_news.of_coordinator(address, stopped_at, now), now)
            rows = [row for row in addressed if row.destination in outbox.hook_health]
        if rows or stopped_at:
            outbox.note_start(rows)

    def report_failing_hook(self, hook: Hook, health: HookHealth, now: float) -> None:
        text = f"Messages are not getting through {hook.label}: {health.problem}"
        who, command = (hook.person, "gpu notify") if hook.person else (self._operator, "gpu doctor")
        message = Message(Event.HOOK_FAILED, now, (who,), text, command, alarms=(hook.destination,))
        outbox = self._ledger.messages
        outbox.announce(self.address(replace(message, is_posted=False), now), outbox.raised)

    def address(self, message: Message, now: float) -> list[OutboxRow]:
        message = replace(message, id=secrets.token_hex(16))  # random, because numbers repeat after a restore
        hooks = [hook.destination for hook in self.destinations.hooks if wants(hook, message)]
        inboxes = [inbox(owner, each) for owner in message.to if message.is_kept for each in (True, False)]
        topic = self.situation(now).topic(message)
        brief = replace(message, lease=None)
        return [OutboxRow(to, topic, message if to in hooks else brief, now) for to in (*hooks, *inboxes)]

    def _message(self, change: Change, is_watched: bool, now: float) -> Message | None:
        lease, policy, long_job = change.lease, self._config.settings.policy, self._config.settings.notices.long_job
        if change.event == Event.NODE_REMOVED:
            return lease_messages.of_node_removal(change, now)
        if change.event == LEFT_BOOKING:  # A sweep's own message stands for its members.
            return None if lease.sweep else lease_messages.of_warning(change, policy, long_job, now)
        if lease.is_sweep and (not lease.ended or self._ledger.tally(lease).states):
            return None  # The messages of its members, or its summary, say enough.
        if lease.ended:
            return lease_messages.of_end(self._ledger.live.get(lease.id, lease), lease, is_watched, long_job, now)
        if change.event == "granted":
            is_news = lease.id in self._has_waited or lease.request.start_at
            message = lease_messages.of_start(lease, is_watched, now) if is_news else None
            is_first_member = lease.sweep and not self._ledger.tallies[lease.sweep].started_at
            return replace(message, lease_id=lease.sweep) if message and is_first_member else message
        return lease_messages.of_warning(change, policy, long_job, now)

    def _summary(self, lease: Lease, ends: Mapping[int, Lease], is_watched: bool, now: float) -> Message | None:
        """Return the summary of the lease's sweep, if the leases in `ends` are its last ones."""
        if not (lease.ended and lease.batch):
            return None
        if self._batch_sizes[lease.batch] < SWEEP_SIZE and not lease.is_sweep:
            return None
        if any(each.batch == lease.batch and each.id not in ends for each in self._ledger.live.values()):
            return None
        if lease.is_sweep:
            tally = self._ledger.tally(lease)
            if not tally.states:
                return None
            states = ((number, State(tally.states.get(number, lease.state))) for number in tally.numbers)
            members = [
                BatchJob(f"{lease.id}.{n}", state, lease.submitted_at, n in tally.states, tally.causes.get(n))
                for n, state in states
            ]
        else:
            jobs = self._ledger.batch(lease.batch)
            members = [
                job._replace(state=end.state, cause=end.cause) if (end := ends.get(int(job.id))) else job
                for job in jobs
            ]
        return sweep_summaries.summary(lease, members, is_watched, self._config.settings.notices.long_job, now)
