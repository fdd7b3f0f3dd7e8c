"""Making a report, and posting the weekly digest."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from gpucoord.api.reports import Report, StillWaiting, TimelineStep
from gpucoord.common.units import iso
from gpucoord.config.live import LiveConfig
from gpucoord.ledger.ledger import Ledger
from gpucoord.ledger.readonly import ReadOnlyLedger
from gpucoord.model.lease import State
from gpucoord.model.messages import Event, Message
from gpucoord.model.use.usage import SLOT_S, Figures, slot_of
from gpucoord.notifications.notifier import Notifier
from gpucoord.reports.meter import Meter
from gpucoord.reports.summary import digest, hours, summarize, within_held

DIGEST, DIGEST_HOUR = "digest", 9
LOOK_EVERY_S = 60

log = logging.getLogger(__name__)


@dataclass
class Reporter:
    ledger: Ledger
    readonly: ReadOnlyLedger
    meter: Meter
    config: LiveConfig
    notifier: Notifier
    _posted: set[str] = field(default_factory=set)

    async def make(self, since: float, until: float, by: str, edges: list[float], now: float) -> Report:
        """Return the report. The caller gives the `edges` of the chart's bars, because only it knows its time zone."""
        self.meter.save(now)
        slots = range(slot_of(since), math.ceil(until / SLOT_S))
        holders = [lease for lease in self.ledger.live.values() if lease.holding]
        running = [span for lease in holders for span in self.ledger.spans(lease, now)]
        usage = await asyncio.to_thread(self.readonly.period_usage, slots, running, now)
        start, end = slots.start * SLOT_S, min(now, slots.stop * SLOT_S)
        gpus = sum(gpu.parent is None for node in self.ledger.nodes.values() for gpu in node.gpus)
        summary = await asyncio.to_thread(summarize, usage, by, self.config.settings, gpus)
        marks = sorted({slots.start, *(slot_of(edge) for edge in edges if start < edge < end)})
        steps = [
            _step(first, {slot: usage.timeline[slot] for slot in range(first, last) if slot in usage.timeline}, end)
            for first, last in zip(marks, [*marks[1:], min(slots.stop, slot_of(now) + 1)], strict=True)
        ]
        first, last, waiting = iso(start), iso(max(start, end)), self._still_waiting(end, now)
        recorded = _recorded_h(usage.timeline, end)
        return Report(since=first, until=last, **summary, recorded_h=recorded, timeline=steps, still_waiting=waiting)

    def _still_waiting(self, end: float, now: float) -> StillWaiting | None:
        """Count the requests that joined the queue before `end` and have never started. A sweep counts once."""
        queued = (each for each in self.ledger.live.values() if each.state is State.QUEUED and not each.attempt)
        since = {each.sweep or each.id: each.waiting_since for each in queued if each.joins_queue_at <= now}
        waits = [now - moment for moment in since.values() if moment < end]
        return {"requests": len(waits), "max_wait_h": hours(max(waits))} if waits else None

    async def post_digests(self) -> None:
        while True:
            try:
                await self.post_digest_if_due(time.time())
            except Exception:  # The next turn of this loop tries again.
                log.exception("the digest could not be made")
            await asyncio.sleep(LOOK_EVERY_S)

    async def post_digest_if_due(self, now: float) -> None:
        """Post the digest of last week once, on Monday morning or as soon as possible after that."""
        today = datetime.fromtimestamp(now).replace(hour=0, minute=0, second=0, microsecond=0)
        monday = today - timedelta(days=today.weekday())
        week = str(monday.date())
        if not self.config.settings.notices.digest or now < monday.replace(hour=DIGEST_HOUR).timestamp():
            return
        if week in self._posted or any(each["detail"] == week for each in self.ledger.events(None, [DIGEST])):
            self._posted.add(week)
            return
        since = monday - timedelta(days=7)
        summary = await self.make(since.timestamp(), monday.timestamp(), "user", [], now)
        command = f"gpu report --since {since.date()} --until {week}"
        message = Message(Event.DIGEST, now, (), digest(summary), command)
        self.ledger.log_event(None, DIGEST, week, now, self.notifier.address(message, now) if summary["rows"] else ())


def _recorded_h(slots: Iterable[int], end: float) -> float:
    return hours(sum(max(0, min(SLOT_S, end - slot * SLOT_S)) for slot in slots))


def _step(first: int, slots: dict[int, Figures], end: float) -> TimelineStep:
    total = Figures()
    for each in slots.values():
        total.add(each)
    total = within_held(total)
    return {
        "since": iso(first * SLOT_S),
        "held_h": hours(total.held),
        "active_h": hours(total.active),
        "unleased_h": hours(total.unleased),
        "available_h": hours(total.seen),
        "idle_h": hours(total.idle),
        "recorded_h": _recorded_h(slots, end),
        "starts": round(total.starts),
        "mean_wait_h": hours(total.waited / total.starts) if total.starts else None,
    }
