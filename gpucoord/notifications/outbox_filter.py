"""Taking messages out of the outbox. A message that went out of date while it waited is dropped here."""

import contextlib
from dataclasses import replace

from gpucoord.common.errors import GpuError
from gpucoord.ledger.outbox import MessageOutbox
from gpucoord.model.messages import Message, OutboxRow
from gpucoord.notifications.rules import series
from gpucoord.notifications.rules.relevance import HOOK_LIFETIME_S, NO_REPEAT_S, RAISING, Situation


def inbox(owner: str, on_terminal: bool) -> str:
    """Each person has two inboxes, so that a script which runs `gpu` does not take messages that they have not seen."""
    return f"{'terminal' if on_terminal else 'script'} {owner}"


def next_for_hook(
    outbox: MessageOutbox, destination: str, situation: Situation, is_for_people: bool = False
) -> OutboxRow | None:
    """Return the next row to send. The row stays in the outbox until the caller marks it as sent.

    People get one post for a series. A program gets each of its events.
    """
    dropped: list[OutboxRow] = []
    found = None
    rows, in_series = list(outbox.waiting(destination)), dict[str, list[OutboxRow]]()
    for row in rows if is_for_people else ():
        is_fresh = situation.now <= row.message.at + HOOK_LIFETIME_S
        if (topic := series.topic(row.message)) and is_fresh and not situation.is_of_sweep(row.message):
            in_series.setdefault(topic, []).append(row)
    firsts = {members[0].number: topic for topic, members in in_series.items()}
    followers = {each.number for members in in_series.values() for each in members[1:]}
    for row in rows:
        if topic := firsts.get(row.number):
            if found := _if_due(outbox, topic, in_series[topic], situation.now):
                break
            continue
        if situation.now < situation.due_at(row) or row in dropped or row.number in followers:
            continue
        if situation.now <= row.message.at + HOOK_LIFETIME_S and (found := _if_news(outbox, row, situation)):
            break
        dropped += [row, *_end_messages_of(outbox, row)]
    outbox.drop(dropped)
    return found


def take_inbox(
    outbox: MessageOutbox, owner: str, on_terminal: bool, about: list[str] | None, situation: Situation
) -> list[Message]:
    """Take the owner's messages, oldest first. With `about`, take only the messages about those leases."""
    shown: list[Message] = []
    for destination in dict.fromkeys([inbox(owner, on_terminal), inbox(owner, False)]):
        waiting = (each for each in outbox.waiting(destination) if about is None or str(each.message.lease_id) in about)
        rows = [each for each in waiting if situation.now >= each.message.not_before]
        news = {found.topic: found for each in rows if (found := _if_news(outbox, each, situation))}
        numbers = {each.number for each in news.values()}
        with contextlib.suppress(GpuError):  # The messages are then shown again next time.
            outbox.drop([each for each in rows if each.number not in numbers])
            outbox.mark_sent(list(news.values()), situation.now)
        shown += [each.message for each in news.values() if destination == inbox(owner, on_terminal)]
    return sorted(shown, key=lambda message: message.at)


def _if_due(outbox: MessageOutbox, topic: str, rows: list[OutboxRow], now: float) -> OutboxRow | None:
    """Return one row for a whole series, unless more of it may still come."""
    if not series.is_due(rows, outbox.last_sent(rows[0].destination, topic), now):
        return None
    message = series.as_one([row.message for row in rows])
    return replace(rows[0], topic=topic, message=message, merged=tuple(row.number for row in rows[1:]))


def _if_news(outbox: MessageOutbox, row: OutboxRow, situation: Situation) -> OutboxRow | None:
    """Return the row as it should be sent now, or None if it is a repeat or out of date."""
    message, topic = row.message, situation.topic(row.message)
    is_repeat = 0 <= situation.now - outbox.last_sent(row.destination, topic) < NO_REPEAT_S.get(message.event, 0)
    if is_repeat or not situation.is_current(message):
        return None
    return replace(row, topic=topic, message=situation.with_its_sweep(message))


def _end_messages_of(outbox: MessageOutbox, dropped: OutboxRow) -> list[OutboxRow]:
    """Return the rows that announce the end of a dropped alarm. Whoever never heard of it need not hear of its end."""
    if dropped.message.event not in RAISING:
        return []
    heard_at = outbox.last_sent(dropped.destination, dropped.topic)
    return [
        row
        for row in outbox.waiting(dropped.destination)
        if row.message.alarms == dropped.message.alarms and row.message.event not in RAISING
        if heard_at <= outbox.last_sent(row.destination, row.topic)
    ]
