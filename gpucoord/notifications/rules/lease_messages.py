"""The messages about one lease's start, end and warnings. Each function returns None if no message is needed."""

import signal
from dataclasses import replace
from functools import partial

from gpucoord.common.strings import commas, count, excerpt
from gpucoord.common.units import MINUTE, format_duration, format_moment
from gpucoord.lifecycle import booked_jobs, steps
from gpucoord.model.failure import Cause
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Lease, Reclaim, State
from gpucoord.model.messages import Event, Message, Series
from gpucoord.model.request import Kind
from gpucoord.model.settings import Policy
from gpucoord.notifications.rules import lease_warnings
from gpucoord.notifications.rules.series import INSTANT_S
from gpucoord.resources.trespass import Trouble
from gpucoord.text import failures, retry_advice

STILL_AT_THE_KEYBOARD_S = 1.0 * MINUTE
LONGEST_NOTE = 200


def of_start(lease: Lease, is_watched: bool, now: float) -> Message | None:
    """Announce a lease that had to wait or was booked. `is_watched` says that its client runs in the foreground."""
    waited = now - lease.waiting_since
    is_restart = lease.request.may_start_again and lease.attempt > 1
    if is_restart or (is_watched and waited < STILL_AT_THE_KEYBOARD_S):
        return None
    news = "has begun, as booked," if lease.request.start_at else f"waited {format_duration(waited)}, and has started"
    commands = {Kind.JOB: f"gpu logs -f {lease.label}", Kind.SHELL: f"gpu attach {lease.label}"}
    commands[Kind.BOOKING] = f"gpu reserve --in {lease.label}"
    command = commands.get(lease.request.kind, f"gpu show {lease.label}")
    return replace(_about(lease, now, Event.STARTED, f" {news} on {_place(lease)}", command), is_kept=not is_watched)


def of_end(before: Lease, lease: Lease, is_watched: bool, long_job: float, now: float) -> Message | None:
    is_job = lease.request.kind is Kind.JOB
    is_own_doing = lease.is_released_by_owner or (is_watched and lease.exit_code == 128 + signal.SIGINT)
    its_command_knows = before.state is State.QUEUED and (lease.request.attended or lease.request.wait_s == 0)
    if is_own_doing or its_command_knows:
        return None
    seconds = (lease.ended_at or 0) - lease.started_at if lease.started_at else 0
    is_long = is_job and seconds >= long_job
    if not is_long and (lease.state is State.COMPLETED or (is_watched and is_job)):
        return None
    event, verb = {
        State.COMPLETED: (Event.FINISHED, "finished"),
        State.FAILED: (Event.FAILED, "failed"),
        State.LOST: (Event.FAILED, "was lost"),
        State.RELEASED: (Event.STOPPED, "was released"),
    }.get(lease.state, (Event.STOPPED, "ended"))
    text = f" {verb} after {format_duration(seconds)}" if lease.started_at else f" {verb} without starting"
    if lease.exit_code and event is Event.FAILED:
        text += f", {failures.killed_by(lease.signal)}" if lease.signal else f", with exit code {lease.exit_code}"
    cause = failures.in_words(lease.cause, lease.signal, lease.cause_node if len(lease.nodes) > 1 else None)
    text += f": {why}" if (why := "; ".join(filter(None, (lease.reason, cause)))) else ""
    if is_job and lease.node:
        # `gpu show` has the advice for these. It must ask the nodes, so the advice cannot be in a message.
        verb = "show" if lease.cause in (Cause.GPU_OUT_OF_MEMORY, Cause.HOST_OUT_OF_MEMORY) else "logs"
        message = _about(lease, now, event, f"{text}. Its log is on {lease.node}", f"gpu {verb} {lease.label}")
        if lease.state is State.FAILED and seconds < INSTANT_S:
            message = replace(message, series=_as_instant_failure(lease, cause))
        if lease.state is State.EXPIRED and lease.started_at:
            message = replace(message, aside=f"{_more_time(lease, seconds)}.")
    else:
        message = _about(lease, now, event, text, "gpu status" if is_job else "gpu reserve")
    # A reservation that simply reaches its end is not worth a post in chat.
    has_lapsed = not is_job and lease.state is State.EXPIRED and before.holding and before.reclaim is not Reclaim.IDLE
    return replace(message, is_posted=not has_lapsed, is_kept=not (is_watched and is_job))


def _as_instant_failure(lease: Lease, cause: str | None) -> Series:
    how = f"signal {lease.signal}" if lease.signal else lease.exit_code and f"exit code {lease.exit_code}"
    facts = commas(excerpt(each) for each in (lease.request.name, cause or how or lease.reason) if each)
    item = f"{lease.label} ({facts})" if facts else lease.label
    rest = "jobs failed within a minute of their start: leases "
    return Series(f"of {lease.owner}'s {rest}", item, "", own_before=f"of your {rest}")


def of_release_note(before: Lease | None, lease: Lease, now: float) -> Message | None:
    """Pass an admin's note on at once. The lease may take long to stop, and nobody may be watching its terminal."""
    if not lease.release_note or lease.is_released_by_owner or (before and before.release_note == lease.release_note):
        return None
    text = f' was released by {lease.released_by}: "{lease.release_note}"'
    return replace(_about(lease, now, Event.STOPPED, text, f"gpu show {lease.label}"), note=lease.release_note)


def of_node_removal(change: Change, now: float) -> Message:
    lease = change.lease
    message = _about(lease, now, Event.NODE_REMOVED, f" {change.detail}", f"gpu show {lease.label}")
    return replace(message, node=change.removed_node)


def of_warning(change: Change, policy: Policy, long_job: float, now: float) -> Message | None:
    lease, other = change.lease, change.other
    about, extend = partial(_about, lease, now), f"gpu extend {lease.label} 1h"
    enter = f"gpu {'attach' if lease.request.kind.has_session else 'release'} {lease.label}"
    match change.event:
        case "idle_warning":
            text = f" has empty GPUs, and {other} needs them. Unless they are used or it is extended, it ends"
            if not lease.gpus:
                text = f" runs nothing, and {other} needs its CPUs or RAM. Unless it is used or extended, it ends"
            return replace(about(Event.IDLE, text, extend, lease.reclaim_at), aside="If you are done, release it.")
        case lease_warnings.NO_SHOW:
            text = " is a booking that has not been used. Unless it is, or it is extended, it ends"
            return about(Event.IDLE, text, f"gpu extend {lease.label} 1m", now + policy.grace)
        case lease_warnings.QUIET:
            text = f" has left its GPUs idle for {format_duration(policy.idle_after)}, and somebody is waiting"
            return about(Event.IDLE, text, f"gpu release {lease.label}")
        case "overtime_warning":
            text = f" is past its time, and {other} needs its {lease.needs.in_words}. Save your work: it is stopped"
            return about(Event.OVERTIME, text, enter, lease.reclaim_at)
        case lease_warnings.TIME_LOW if now - (lease.started_at or 0) >= long_job * (1 - lease_warnings.LAST_PART):
            if lease.time_up_at != lease.stop_at:  # with somebody next in line, it cannot be extended
                text = f" has somebody waiting for its {lease.needs.in_words}. Save your work: its time is up"
                return about(Event.TIME_LOW, text, enter, lease.time_up_at)
            command = extend if lease.time_up_at == lease.expires_at else enter  # max_time is final
            return about(Event.TIME_LOW, " is near its limit, and is stopped", command, lease.time_up_at)
        case lease_warnings.MAINTENANCE:
            return about(Event.MAINTENANCE, f": {change.detail}", f"gpu show {lease.label}")
        case booked_jobs.LEFT_BOOKING:
            return about(Event.BOOKING, f": {change.detail}", f"gpu show {lease.label}")
        case steps.GAVE_BACK if other != lease.owner:
            return about(Event.STOPPED, f": {change.detail}, and it keeps {_place(lease)}", f"gpu show {lease.label}")
        case "submitted" if lease.admission.booked_by not in (None, lease.owner):
            return _of_booking_by_admin(lease, policy, now)
        case "preempted":
            text = f" was preempted for {other}. It starts again when there is room"
            return about(Event.PREEMPTED, text, f"gpu show {lease.label}")
        case "restarted":
            return about(Event.RESTARTED, f" went down: {change.detail}", f"gpu logs {lease.label}")
        case lease_warnings.AWAITS_INPUT:
            return about(Event.AWAITS_INPUT, " waits for somebody to type something, and holds its GPUs", enter)
        case lease_warnings.OVER_MEMORY:
            return about(Event.OVER_MEMORY, f": {change.detail}", f"gpu show {lease.label}")
        case Trouble.TRESPASS:
            message = _of_incident(change, Event.TRESPASS, now)
            return replace(message, to=tuple(dict.fromkeys((lease.owner, other or lease.owner))), other=other)
        case Trouble.WRONG_GPU:
            has = _place(lease) if lease.gpus else "no GPU"
            aside = f"It has {has}: leave CUDA_VISIBLE_DEVICES as the lease set it."
            return replace(_of_incident(change, Event.WRONG_GPU, now), aside=aside)
    return None


def _of_incident(change: Change, event: Event, now: float) -> Message:
    lease, culprit = change.lease, change.other
    message = _about(lease, now, event, f": {change.detail}", f"gpu show {lease.label}")
    if not (culprit and change.detail_for_other):
        return message
    for_culprit = _about(lease, now, event, f": {change.detail_for_other}", message.command).for_reader(culprit)
    return replace(message, own_texts=message.own_texts | {culprit: for_culprit.text})


def _of_booking_by_admin(lease: Lease, policy: Policy, now: float) -> Message:
    """Tell somebody that an admin has booked GPUs for them."""
    gpus, length = count(lease.needs.gpus, "GPU"), format_duration(lease.request.time_s or 0)
    text = f" is a booking that {lease.admission.booked_by} has made: {gpus} on {lease.admission.booked_on}"
    text += f", from {format_moment(lease.waiting_since)} for {length}"
    aside = (
        f"Queue jobs into it with `gpu run --in {lease.label}`, or cancel it with `gpu release {lease.label}`. "
        f"It ends if it is not used in its first {format_duration(policy.idle_after + policy.grace)}."
    )
    return replace(_about(lease, now, Event.BOOKING, text, f"gpu show {lease.label}"), aside=aside)


def _more_time(lease: Lease, held_s: float) -> str:
    had_s = min(held_s, lease.stop_at - (lease.started_at or 0)) if lease.stop_at else held_s
    limits = [limit for node, limit in lease.admission.max_time.items() if node in lease.nodes]
    return retry_advice.for_more_time(lease.label, round(had_s), limits)


def _place(lease: Lease) -> str:
    indexes = {node: [str(slot.index) for slot in lease.gpus if slot.node == node] for node in lease.nodes}
    return " and ".join(f"{node}:{','.join(each)}" if each else node for node, each in indexes.items())


def _about(lease: Lease, now: float, event: Event, rest: str, command: str, deadline: float | None = None) -> Message:
    name, note = lease.request.name, lease.request.note
    labels = commas(filter(None, (name and excerpt(name), note and f'"{excerpt(note, LONGEST_NOTE)}"')))
    news = f"lease {lease.label}" + (f" ({labels})" if labels else "") + rest
    return Message(
        event,
        now,
        (lease.owner,),
        f"{lease.owner}'s {news}",
        command,
        deadline,
        lease_id=lease.id,
        batch=None if lease.is_sweep else lease.batch,
        node=lease.node,
        gpus=tuple(slot.index for slot in lease.gpus if slot.node == lease.node),
        own_texts={lease.owner: f"Your {news}"},
    )
