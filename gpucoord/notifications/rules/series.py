"""Making one post of messages that differ in one item, such as one person's jobs that fail as they start."""

from collections.abc import Sequence
from dataclasses import replace

from gpucoord.common.units import MINUTE
from gpucoord.model.messages import Event, Message, OutboxRow
from gpucoord.notifications.rules.sweep_summaries import AFTER_S
from gpucoord.text.lists import first_few

INSTANT_S = 1.0 * MINUTE  # A job that fails within this time of its start has failed instantly.
# Each pair says when a series is posted: after this long with nothing added, or this long after its first message.
OF_FAILURES, OF_MORE_FAILURES, OF_OTHERS = (10.0, 1.0 * MINUTE), (1.0 * MINUTE, 10.0 * MINUTE), (AFTER_S, 1.0 * MINUTE)
MOST_ITEMS = {Event.FAILED: 8}


def topic(message: Message) -> str | None:
    """Return what the messages of one series share."""
    return f"series {message.event} {message.series.before}|{message.series.after}" if message.series else None


def is_due(rows: Sequence[OutboxRow], last_posted_at: float, now: float) -> bool:
    """Somebody who has just been told of a failure is probably mending it, so their next failures wait longer."""
    quiet_s, longest_s = OF_OTHERS
    if rows[0].message.event is Event.FAILED:
        is_told = rows[0].queued_at - last_posted_at < OF_MORE_FAILURES[0]
        quiet_s, longest_s = OF_MORE_FAILURES if is_told else OF_FAILURES
    return now >= min(max(row.queued_at for row in rows) + quiet_s, rows[0].queued_at + longest_s)


def as_one(messages: Sequence[Message]) -> Message:
    """The result has the first one's id and command."""
    first, items = messages[0], [each.series.item for each in messages if each.series]
    if len(messages) == 1 or not first.series:
        return first
    listed = first_few(items, MOST_ITEMS.get(first.event, len(items)))
    number = f"{len(items)} " if first.event is Event.FAILED else ""
    series = first.series
    text, own_text = (f"{number}{before}{listed}{series.after}" for before in (series.before, series.own_before))
    return replace(
        first, text=text, own_texts=dict.fromkeys(first.to if series.own_before else (), own_text), lease=None
    )
