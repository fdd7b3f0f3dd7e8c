"""When a waiting message is due, whether it is still true, and whether it repeats an earlier one."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from gpucoord.common.units import DAY, HOUR, MINUTE
from gpucoord.model.lease import Lease, State
from gpucoord.model.messages import Event, Message, OutboxRow
from gpucoord.model.snapshot import Snapshot
from gpucoord.notifications.rules.sweep_summaries import AFTER_S, SWEEP_SIZE, some_leases
from gpucoord.resources.trespass import find_incidents

HOOK_LIFETIME_S, INBOX_LIFETIME_S = 1.0 * DAY, 7.0 * DAY
# After a message, a destination gets no other message on the same topic for this long.
NO_REPEAT_S = {
    **dict.fromkeys((Event.STARTED, Event.FAILED, Event.STOPPED), 1.0 * DAY),
    **dict.fromkeys((Event.PREEMPTED, Event.TRESPASS, Event.WRONG_GPU, Event.TIME_LOW, Event.RESTARTED), 6.0 * HOUR),
    **dict.fromkeys((Event.IDLE, Event.OVERTIME, Event.AWAITS_INPUT), 15.0 * MINUTE),
    Event.COORDINATOR_BACK: 10.0 * MINUTE,  # in case it keeps crashing
}
RAISING = (Event.NODE_DOWN, Event.GPU_DOWN, Event.CONTENTION_BEGAN, Event.HOOK_FAILED)
ENDS = (Event.FINISHED, Event.FAILED, Event.STOPPED)
SHORTAGES = (Event.SHORT_OF_CPUS, Event.SHORT_OF_RAM)


@dataclass(frozen=True)
class Situation:
    snapshot: Snapshot  # of the last cycle
    live: Mapping[int, Lease]  # as they are now
    batch_sizes: Mapping[int | None, int]
    raised: Container[str]  # the subjects of raised alarms, and the destinations of failing hooks
    long_job: float
    now: float
    declared: Container[int | None] = ()  # batches that are sweeps by --array or --param, however small
    configured: Container[str | None] = ()  # the nodes in the config

    def is_of_sweep(self, message: Message) -> bool:
        if message.batch is None:  # it is about a node, a reservation or the whole queue
            return False
        return self.batch_sizes[message.batch] >= SWEEP_SIZE or message.batch in self.declared

    def topic(self, message: Message) -> str:
        """Return a key that is the same for messages that say the same thing. The ledger stores these keys."""
        if message.alarms:
            return f"{message.event} {' '.join(message.alarms)}"
        if message.subject:
            return message.subject
        if message.event in (Event.RESTORED, *SHORTAGES):
            return f"{message.event} {message.id}"
        if self.is_of_sweep(message):
            is_new_warning = message.event is Event.OVERTIME and message.deadline  # Each gives time to save work.
            return f"{message.event} sweep {message.batch} {is_new_warning or message.other or message.note}"
        # After an extension, running out of time is news again.
        lease = self.live.get(message.lease_id or 0)
        term = lease and message.deadline and (lease.expires_at, lease.kept_until)
        return f"{message.event} lease {message.lease_id} {message.other or term}"

    def due_at(self, row: OutboxRow) -> float:
        """Return when a hook may get the row. It waits in case more jobs follow, or its sweep's summary comes soon."""
        if row.message.sweep:
            return row.message.not_before
        is_in_summary = row.message.event in ENDS and self.is_of_sweep(row.message) and not row.message.note
        return row.queued_at + AFTER_S + self.long_job * is_in_summary

    def is_routine(self, message: Message) -> bool:
        """Of a sweep's starts and successes, only its first start is news."""
        is_later_start = message.event is Event.STARTED and message.lease_id != message.batch
        return (is_later_start or message.event is Event.FINISHED) and self.is_of_sweep(message)

    def with_its_sweep(self, message: Message) -> Message:
        """If the message is about a job of a sweep, add that it stands for the other jobs too."""
        if message.sweep or not self.is_of_sweep(message):
            return message
        size = self.batch_sizes[message.batch]
        aside = f"It is one of {f'a sweep of {size}' if message.batch in self.declared else f'{size} similar'} jobs"
        others = [each for each in self.live.values() if each.batch == message.batch and each.id != message.lease_id]
        if message.event is Event.OVERTIME and (warned := [each.label for each in others if each.reclaim_at]):
            aside += f", and this goes for {some_leases(warned)} too."
        else:
            aside += ". The same may happen to the others, with no message until the summary."
        return replace(message, aside=" ".join(filter(None, [message.aside, aside])))

    def is_current(self, message: Message) -> bool:
        if message.alarms:
            return any(alarm in self.raised for alarm in message.alarms) == (message.event in RAISING)
        if message.note or message.subject:  # No summary repeats a note, and later team news replaces earlier.
            return True
        if message.sweep:
            return bool(self.batch_sizes[message.batch] == message.sweep["jobs"])
        if self.is_of_sweep(message) and message.event in (*ENDS, Event.STARTED):
            goes_on = any(lease.batch == message.batch for lease in self.live.values())
            return goes_on and not self.is_routine(message)
        if message.event in (*ENDS, Event.RESTARTED, Event.RESTORED, Event.DIGEST, *SHORTAGES):
            return True
        lease = self.live.get(message.lease_id or 0)
        return lease is not None and self._still_holds(message, lease)

    def _still_holds(self, message: Message, lease: Lease) -> bool:
        if message.event is Event.NODE_REMOVED:
            return lease.state is State.QUEUED and message.node not in self.configured
        if message.event in (Event.MAINTENANCE, Event.BOOKING):
            return True
        if message.event is Event.PREEMPTED:
            return lease.state in (State.STOPPING, State.QUEUED)
        if lease.state not in (State.STARTING, State.RUNNING):
            return False
        node = self.snapshot.node(lease.node)
        cannot_tell = node is None or not node.is_read
        match message.event:
            case Event.TIME_LOW:
                return lease.time_up_at == message.deadline and self.now < (message.deadline or 0)
            case Event.IDLE if message.deadline is None:
                is_wanted = any(each.state is State.QUEUED for each in self.live.values())
                return is_wanted and (cannot_tell or lease.id in self.snapshot.quiet_since)
            case Event.IDLE | Event.OVERTIME:
                is_no_show = message.event is Event.IDLE and lease.request.start_at and not lease.shown_up
                return bool(is_no_show) or lease.reclaim_at == message.deadline
            case Event.AWAITS_INPUT:
                reports = [self.snapshot.reports.get(lease.report_key(name)) for name in lease.nodes]
                return any(report is None or report.awaits_input for report in reports)
            case Event.TRESPASS | Event.WRONG_GPU:
                found = ((each.lease.id, each.kind.value) for each in find_incidents(self.snapshot, self.now))
                return cannot_tell or (lease.id, message.event.value) in found
        return True
