"""What a booking and the jobs in it do to each other: they keep it alive, and they outlive it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gpucoord.lifecycle import steps
from gpucoord.model.gate_orders import Change, FoundRun
from gpucoord.model.lease import Lease, State
from gpucoord.model.request import Kind
from gpucoord.model.settings import Policy
from gpucoord.model.snapshot import Snapshot
from gpucoord.text.reasons import End, Notice

LEFT_BOOKING, SHELL_CLOSED = "left_booking", "shell_closed"


def bookings_with_jobs(leases: Iterable[Lease], now: float) -> set[int]:
    """Return the ids of the open bookings that a job runs in or waits for. Those are not idle."""
    leases = [each for each in leases if each.request.kind is Kind.JOB or each.request.start_at]
    if not (bookings := [each for each in leases if each.is_open_booking(now)]):
        return set()
    jobs = [each for each in leases if each.request.kind is Kind.JOB]
    named, held = {job.request.booking for job in jobs}, {slot.uuid for job in jobs for slot in job.held_gpus}
    return {each.id for each in bookings if each.id in named or not held.isdisjoint(each.lent)}


def next_step(booking: Lease, change: Change | None, is_in_use: bool, now: float) -> Change | None:
    """Return a begun booking's step, in place of the `change` that any other reservation would have."""
    if change is None:
        is_done = booking.request.kind is Kind.BOOKING and not (booking.admission.booked_by or is_in_use)
        return steps.end(booking, State.COMPLETED, now, End.BOOKING_DONE()) if is_done else None
    has_lost_its_shell = change.lease.state in (State.COMPLETED, State.FAILED, State.LOST)
    if not (has_lost_its_shell and is_in_use and booking.is_open_booking(now)):
        return change
    # The booking goes on for its jobs. It gets a new attempt, so that reports about the shell no longer apply.
    request, staging = replace(booking.request, kind=Kind.BOOKING), replace(booking.staging, files_on=())
    kept = replace(booking, request=request, staging=staging, state=State.RUNNING, attempt=booking.attempt + 1)
    return Change(kept, SHELL_CLOSED, change.orders, change.lease.reason)


def leave_if_ended(lease: Lease, bookings: Mapping[int, Lease], snapshot: Snapshot, now: float) -> Change | None:
    """Move a waiting request to the ordinary queue if its booking is not among the open `bookings`."""
    if lease.request.booking is None or lease.request.booking in bookings or lease.is_called_off:
        return None
    if (tally := snapshot.tallies.get(lease.id)) and tally.have_all_started:
        return None
    # It joins the queue as a new request, because the time in the booking's line was not spent in that queue.
    eligible_at = None if lease.awaits_others else max(now, lease.eligible_at or now)
    left = replace(lease, request=replace(lease.request, booking=None), eligible_at=eligible_at)
    return Change(left, LEFT_BOOKING, detail=str(Notice.LEFT_BOOKING(label=lease.request.booking)))


def lend_to_found(lease: Lease, runs: Sequence[FoundRun], leases: Iterable[Lease], now: float) -> list[Change]:
    """Return the steps that lend a booking's GPUs to work which has started in it after a ledger's backup."""
    uuids = {uuid for run in runs if not run.ending for uuid in run.uuids}
    bookings = (each for each in leases if each.request.start_at and each.account == lease.account)
    return [
        steps.lend(booking, {*booking.lent, *uuids}, now)
        for booking in bookings
        if not lease.request.start_at and any(slot.uuid in uuids for slot in booking.held_gpus)
    ]


def extend_jobs(extended: Lease, leases: Iterable[Lease], policy: Policy, now: float) -> Iterator[Change]:
    """Give the running jobs of a booking the time that it has just gained, up to their own --time."""
    for job in leases:
        if job.request.booking == extended.id and job.state in (State.STARTING, State.RUNNING) and job.expires_at:
            own_end = job.request.time_s and (job.started_at or 0) + job.request.time_s
            seconds = min(own_end or extended.booking_end, extended.booking_end) - max(job.expires_at, now)
            if seconds > 0:
                yield steps.extend(job, seconds, policy, now)
