"""Similar jobs that were submitted together form a batch. A large batch counts as a sweep, and gets one summary."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

from gpucoord.common.strings import commas, count, excerpt
from gpucoord.common.units import MINUTE, format_duration
from gpucoord.model.lease import Lease, State
from gpucoord.model.messages import BatchJob, Event, Message, SweepOutcome
from gpucoord.model.request import Kind
from gpucoord.text.failures import counted
from gpucoord.text.lists import first_few

SWEEP_SIZE = 5
LARGE_SWEEP = 50  # A sweep of this size gets a summary, however quickly it ended.
BESIDE_S = 1.0 * MINUTE  # Similar jobs that are submitted within this time of each other join one batch.
AFTER_S = 5.0  # A script submits its next job within this time after the last one ends. People take longer.
MOST_NAMED = 5


def batch_for(lease: Lease, live: Iterable[Lease], last_ended: Lease | None) -> int | None:
    """Return the id of the first job in the lease's batch, which may be the lease itself."""
    if lease.request.kind is not Kind.JOB:
        return None
    now, likeness = lease.submitted_at, _likeness(lease)
    has_run = last_ended and last_ended.started_at and last_ended.state is not State.RELEASED
    recent = [each for each in ([last_ended, *live] if last_ended and has_run else live) if _is_recent(each, now)]
    return next((each.batch for each in reversed(recent) if _likeness(each) == likeness), lease.id)


def _is_recent(lease: Lease, now: float) -> bool:
    """Return whether a new job may join this one's batch. Repeated tries in the foreground do not form a batch."""
    is_beside = now - lease.submitted_at <= BESIDE_S and not (lease.ended and lease.request.attended)
    is_loose = bool(lease.batch) and not (lease.is_sweep or lease.sweep)
    return is_loose and (is_beside or (lease.ended_at is not None and now - lease.ended_at < AFTER_S))


def some_leases(ids: Sequence[str]) -> str:
    return f"{'leases' if len(ids) > 1 else 'lease'} {first_few(ids, MOST_NAMED)}"


def _likeness(lease: Lease) -> tuple[object, ...]:
    """Return a key that similar jobs share, such as `lr-0.1` and `lr-3e-4`. A retry never joins the first batch."""
    stem = re.sub(r"[0-9][0-9.e+-]*", "0", lease.request.name or "")
    return lease.owner, lease.needs.gpus, stem, lease.request.fingerprint, bool(lease.retry_of)


def summary(last: Lease, members: Sequence[BatchJob], is_watched: bool, long_job: float, now: float) -> Message:
    """Return the summary of a sweep whose members have all ended. `last` is the lease that has just ended."""
    states = Counter(member.state for member in members)
    failures = [member for member in members if member.state not in (State.COMPLETED, State.RELEASED)]
    failed, logs = [member.id for member in failures], [member.id for member in failures if member.has_started]
    seconds = now - members[0].submitted_at
    outcome = commas(f"{states[state]} {state}" for state in State if states[state])
    jobs = f"sweep of {count(len(members), 'job')}" if last.is_sweep else f"{len(members)} similar jobs"
    text = f"{jobs} ({excerpt(last.request.name or 'unnamed')}) ended after {format_duration(seconds)}: {outcome}" + (
        f" ({some_leases(failed)})" if failed else ""
    )
    causes = dict(Counter(member.cause for member in failures if member.cause))
    text += f". Causes: {counted(causes)}" if causes else ""
    is_notable = seconds >= long_job or len(members) >= LARGE_SWEEP or (bool(failed) and not is_watched)
    is_called_off = last.is_released_by_owner and states[State.RELEASED] > len(members) / 2
    is_news, counts = is_notable and not is_called_off, {state.value: number for state, number in states.items()}
    return Message(
        Event.SWEEP_ENDED,
        now,
        (last.owner,),
        f"{last.owner}'s {text}",
        f"gpu logs {logs[0]}" if logs else f"gpu show {last.label}" if last.is_sweep else "gpu history",
        not_before=now if last.is_sweep else max(now + AFTER_S, _surely_over_at(members)),
        lease_id=last.id if last.is_sweep else None,
        batch=last.batch,
        sweep=SweepOutcome(
            jobs=len(members), states=counts, failed=failed[:LARGE_SWEEP], seconds=round(seconds, 3), causes=causes
        ),
        is_posted=is_news,
        is_kept=is_news and not is_watched,
        own_texts={last.owner: f"Your {text}"},
    )


def _surely_over_at(members: Sequence[BatchJob]) -> float:
    """Return when no more jobs can be expected. A script that pauses between its jobs may still submit more."""
    times = [member.submitted_at for member in members[-SWEEP_SIZE:]]
    pause = max((later - earlier for earlier, later in pairwise(times)), default=0)
    return times[-1] + min(2 * pause, BESIDE_S + AFTER_S)
