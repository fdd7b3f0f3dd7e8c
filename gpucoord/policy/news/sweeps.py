"""Jobs that a script submitted together are a batch. A large batch is a sweep, and is spoken of as one."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

from gpucoord.model.lease import Lease, State
from gpucoord.model.messages import Event, Member, Message
from gpucoord.model.request import Kind
from gpucoord.model.text import commas, excerpt
from gpucoord.model.units import MINUTE, format_duration

SWEEP_SIZE = 5
LARGE_SWEEP = 50  # worth a summary, however quickly it went
BESIDE_S = 1.0 * MINUTE  # between submissions of jobs with like names
AFTER_S = 5.0  # a script submits the next job within this; people take longer
FAILURES_NAMED = 5


def batch_for(lease: Lease, live: Iterable[Lease], last_ended: Lease | None) -> int | None:
    """The id of its batch's first job, which may be its own."""
    if lease.request.kind is not Kind.JOB:
        return None
    now, stem = lease.submitted_at, _stem(lease)
    earlier = [last_ended, *live] if last_ended and last_ended.state is not State.RELEASED else live
    recent = [
        each
        for each in earlier
        if each.batch and (now - each.ended_at < AFTER_S if each.ended_at else now - each.submitted_at <= BESIDE_S)
    ]
    own = [each for each in reversed(recent) if (each.owner, each.request.gpus) == (lease.owner, lease.request.gpus)]
    alike = (each for each in own if _stem(each) == stem)
    scripted = (each for each in own if now - each.submitted_at < AFTER_S)
    return next((each.batch for each in chain(alike, scripted)), lease.id)


def _stem(lease: Lease) -> str:
    """`lr-0.1` and `lr-3e-4` share one."""
    return re.sub(r"[0-9][0-9.e+-]*", "0", lease.request.name or "")


def summary(last: Lease, members: Sequence[Member], is_watched: bool, long_job: float, now: float) -> Message:
    """`last` has just ended, and so has every other member."""
    states = Counter(member.state for member in members)
    failed = [member.id for member in members if member.state not in (State.COMPLETED, State.RELEASED)]
    seconds = now - min(member.submitted_at for member in members)
    outcome = commas(f"{states[state]} {state}" for state in State if states[state])
    text = (
        f"{last.owner}'s sweep of {len(members)} jobs, such as {excerpt(last.request.name or str(last.id))}, "
        f"ended after {format_duration(seconds)}: {outcome}"
    )
    if failed:
        text += f" (lease {commas(failed[:FAILURES_NAMED])}{' and more' * (len(failed) > FAILURES_NAMED)})"
    is_notable = seconds >= long_job or len(members) >= LARGE_SWEEP or (bool(failed) and not is_watched)
    is_news = is_notable and not last.is_released_by_owner
    return Message(
        Event.SWEEP_ENDED,
        now,
        (last.owner,),
        text,
        f"gpu logs {failed[0]}" if failed else "gpu history",
        batch=last.batch,
        sweep={
            "jobs": len(members),
            "states": dict(states),
            "failed": list(map(str, failed[:LARGE_SWEEP])),
            "seconds": round(seconds, 3),
        },
        is_posted=is_news,
        is_kept=is_news and not is_watched,
    )
