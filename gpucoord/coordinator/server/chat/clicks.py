"""What a button does. It acts only if its lease is still as the message showed it, and otherwise says what is new."""

import contextlib
import time

from gpucoord.api import operations as ops
from gpucoord.common.errors import BadRequest, GpuError, NotYours
from gpucoord.common.units import HOUR, MINUTE, format_duration
from gpucoord.coordinator.server.chat.chat_session import ChatSession
from gpucoord.coordinator.server.chat.lease_cards import card, title
from gpucoord.coordinator.server.operations import leases
from gpucoord.model.lease import Lease
from gpucoord.model.request import Kind
from gpucoord.slack_app import blocks, buttons
from gpucoord.slack_app.blocks import Block
from gpucoord.slack_app.buttons import Action, Ticket

QUESTION_S = 5.0 * MINUTE  # After this, a "yes" is too old to count, and the question is asked again.
FRESH_S = 1.0 * HOUR  # A message that is older may have been tapped by accident, so Release always asks.
UNKNOWN = (
    "Nothing was done. This button is for a lease that the coordinator does not have, "
    "perhaps because it has started from a backup since. Type `/gpu mine` to see your leases."
)


async def click(session: ChatSession, action: Action, ticket: Ticket) -> tuple[str, list[Block]]:
    """Return what to say, and the blocks that follow it. Raise NotYours if the button is not the caller's."""
    lease = None
    with contextlib.suppress(BadRequest):
        lease = session.lease(ticket.lease)
    try:
        caller = session.caller()
        if lease is None or Ticket.of(lease, 0).digest != ticket.digest:
            return UNKNOWN, []
        if not caller.owns(lease):  # Even an admin gets no buttons for the leases of others.
            raise NotYours(f"lease {lease.label} is not yours, so nothing was done")
    except NotYours:
        session.record_refusal(f"{action} on lease {lease.label if lease else '?'}")
        raise
    if action is Action.CANCEL:
        return "Nothing was done.", card(session, lease)
    if news := _news(lease, ticket):
        return f"Nothing was done, because {news} since this message.", card(session, lease)
    if action in (Action.RELEASE, Action.CONFIRM) and (question := _question(session, lease, action, ticket)):
        return question, buttons.for_question(lease, time.time())
    try:
        said = await _act(session, action, lease)
    except GpuError as error:
        said = blocks.without_paths(f"Nothing was done: {error}.")
    return said, card(session, session.lease(ticket.lease))


def _news(lease: Lease, ticket: Ticket) -> str | None:
    current = Ticket.of(lease, 0)
    if lease.ended:
        return "the lease has ended"
    if lease.is_called_off or lease.is_ending:
        return "the lease has begun to stop"
    if current.attempt != ticket.attempt:
        return "the lease has started again" if ticket.attempt else "the lease has started"
    if current.ends != ticket.ends:
        return "the lease's time has been changed"
    return None


def _question(session: ChatSession, lease: Lease, action: Action, ticket: Ticket) -> str | None:
    """Return what to ask before a release. This is decided now, because work may have begun since the message."""
    age = abs(time.time() - ticket.made_at)
    if action is Action.CONFIRM and age < QUESTION_S:
        return None
    at_stake = _at_stake(session, lease)
    if not at_stake and age < FRESH_S and action is Action.RELEASE:
        return None
    return f"Release {title(lease)}? {at_stake or 'This cannot be undone.'}"


def _at_stake(session: ChatSession, lease: Lease) -> str | None:
    if lease.is_sweep:
        return "Its running jobs are stopped, and the others never start."
    if not lease.holding:
        return "The booking is cancelled, and somebody else may take its time." if lease.request.start_at else None
    if lease.request.kind.has_session:  # Only the owner's own ssh can see what runs in a shell.
        return "The job is stopped." if lease.request.kind is Kind.JOB else "Whatever runs in its shell is stopped."
    snapshot = session.coordinator.snapshot(time.time())
    empty = {gpu.uuid for node in snapshot.nodes for gpu in node.gpus if gpu.empty}
    if all(slot.uuid in empty for slot in lease.unlent_gpus):
        return "The jobs in it go on, and those that wait go to the ordinary queue." if lease.lent else None
    return "There may be work on its GPUs. That work is not stopped, but it will have no lease."


async def _act(session: ChatSession, action: Action, lease: Lease) -> str:
    if action in (Action.RELEASE, Action.CONFIRM):
        await session.act(f"release lease {lease.label}", leases.release, ops.Release(lease=lease.label))
        return "You have released it."
    seconds = buttons.EXTENSION_S if action is Action.EXTEND else buttons.keeping_s(lease)
    what = f"extend lease {lease.label} by {format_duration(seconds)}"
    answer = await session.act(what, leases.extend, ops.Extend(lease=lease.label, seconds=seconds))
    if action is Action.KEEP:
        return "Noted: you are still using it."
    if answer["refusal"]:
        return blocks.without_paths(f"It is kept, but its end cannot move: {answer['refusal']}.")
    late = "" if answer["delivered"] else " Its node has not heard of this yet, and keeps the old limit until it does."
    return f"You have extended it by {format_duration(seconds)}.{late}"
