"""The posts about the team and its machines: boosts, drains, bookings, members, and the coordinator's return."""

from dataclasses import replace

from gpucoord.common.strings import count, excerpt
from gpucoord.common.units import format_duration, format_moment
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Lease, State
from gpucoord.model.maintenance import Maintenance
from gpucoord.model.messages import Event, Message, Series
from gpucoord.model.team import Ban, Boost
from gpucoord.notifications.rules.lease_messages import LONGEST_NOTE
from gpucoord.text.maintenance import period


def of_boost(boost: Boost, now: float) -> Message:
    if boost.until > now:
        event, rest = Event.BOOSTED, f"first in the queue until {format_moment(boost.until)}{_quoted(boost.note)}"
        text, own_text = (f"{boost.by} has put {name} {rest}" for name in (boost.name, "you"))
    else:
        event = Event.BOOST_ENDED
        text, own_text = f"{boost.by} has ended the boost of {boost.name}", f"{boost.by} has ended your boost"
    return replace(_news(event, f"boost {boost.name}", text, now), to=(boost.name,), own_texts={boost.name: own_text})


def of_drain(target: str, by: str, note: str | None, now: float) -> Message:
    """The target is a node, or a GPU as NODE:INDEX."""
    series = Series(f"{by} has drained ", target, _quoted(note))
    return replace(
        _of_target(Event.DRAINED, "drain", series, now), aside="Running work goes on, and no new work starts."
    )


def of_resume(target: str, by: str, now: float) -> Message:
    return _of_target(Event.RESUMED, "drain", Series(f"{by} has resumed ", target, ""), now)


def of_plan(planned: Maintenance, now: float) -> Message:
    rest = f" {period(planned)}{_quoted(planned.note)}"
    series = Series(f"{planned.by} has planned maintenance of ", planned.target, rest)
    return _of_target(Event.MAINTENANCE_PLANNED, f"maintenance {planned.start}", series, now)


def of_cancelled_plan(planned: Maintenance, by: str, now: float) -> Message:
    series = Series(f"{by} has called off the maintenance of ", planned.target, f" {period(planned)}")
    return _of_target(Event.MAINTENANCE_CANCELLED, f"maintenance {planned.start}", series, now)


def of_ended_maintenance(over: Maintenance, now: float) -> Message:
    series = Series("The maintenance of ", over.target, " is over")
    return _of_target(Event.RESUMED, f"maintenance {over.start}", series, now)


def of_removed_node(name: str, now: float) -> Message:
    return _of_target(Event.NODE_LEFT, "removal", Series("The team no longer has ", name, ""), now)


def of_booking(before: Lease | None, change: Change, now: float) -> Message | None:
    """Announce a new booking, or one that is released before it begins. One with --for has a message of its own."""
    lease = change.lease
    if not lease.request.start_at or lease.sweep or lease.attempt:
        return None
    what = count(lease.needs.gpus, "GPU") + (f" on {lease.admission.booked_on}" if lease.admission.booked_on else "")
    what += f" from {format_moment(lease.request.start_at)}"
    if change.event == "submitted" and lease.admission.booked_by in (None, lease.owner):
        length = f" for {format_duration(lease.request.time_s)}" if lease.request.time_s else ""
        event, text = Event.BOOKED, f"{lease.owner} has booked {what}{length}{_quoted(lease.request.note)}"
    elif before and before.state is State.QUEUED and lease.ended and lease.is_released_by_owner:
        event, text = Event.BOOKING_CANCELLED, f"{lease.owner} has cancelled the booking of {what}"
    else:
        return None
    message = _news(event, f"booking {lease.id}", text, now, f"gpu show {lease.label}")
    return replace(message, to=(lease.owner,), lease_id=lease.id, node=lease.admission.booked_on)


def of_join(account: str, now: float) -> Message:
    return _of_member(Event.JOINED, account, f"{account} has joined the team", now)


def of_return(account: str, by: str, now: float) -> Message:
    return _of_member(Event.JOINED, account, f"{by} has let {account} back into the team", now)


def of_leaving(account: str, now: float) -> Message:
    return _of_member(Event.LEFT, account, f"{account} has left the team", now)


def of_ban(ban: Ban) -> Message:
    return _of_member(Event.LEFT, ban.account, f"{ban.by} has taken {ban.account} out of the team", ban.since)


def of_coordinator(address: str, stopped_at: float | None, now: float) -> Message:
    """`stopped_at` is None if the last coordinator could not write it down, as in a crash or a power cut."""
    if stopped_at is None:
        subject, how = "coordinator after a crash", "after a stop of unknown length"
    else:
        subject, how = "coordinator", f"after {format_duration(max(1, now - stopped_at))}"
    return _news(Event.COORDINATOR_BACK, subject, f"The coordinator {address} is back, {how}", now)


def _of_member(event: Event, account: str, text: str, now: float) -> Message:
    return replace(_news(event, f"member {account}", text, now, "gpu team"), to=(account,))


def _of_target(event: Event, kind: str, series: Series, now: float) -> Message:
    node, _, index = series.item.partition(":")
    message = _news(event, f"{kind} {series.item}", series.before + series.item + series.after, now)
    return replace(message, node=node, gpus=(int(index),) if index else (), series=series)


def _news(event: Event, subject: str, text: str, now: float, command: str = "gpu status") -> Message:
    return Message(event, now, (), text, command, subject=subject, is_kept=False)


def _quoted(note: str | None) -> str:
    return f': "{excerpt(note, LONGEST_NOTE)}"' if note else ""
