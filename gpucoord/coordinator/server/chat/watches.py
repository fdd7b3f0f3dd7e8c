"""`/gpu tell 4`: one direct message when that many GPUs are free."""

import asyncio
import contextlib
import time
from dataclasses import replace

from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.strings import count
from gpucoord.common.units import DAY
from gpucoord.coordinator.cycle import Coordinator
from gpucoord.coordinator.server.chat.chat_session import ChatSession
from gpucoord.model.lease import Lease
from gpucoord.model.needs import Needs
from gpucoord.model.request import Kind, Request
from gpucoord.model.slack import Link, Watch
from gpucoord.model.snapshot import Snapshot
from gpucoord.notifications.hooks.responses import Verdict
from gpucoord.scheduler.admission import admit
from gpucoord.scheduler.explain.offers import try_out
from gpucoord.slack_app import blocks
from gpucoord.slack_app.app import SlackApp
from gpucoord.slack_app.overview import free_by_node

LIFETIME_S = 3.0 * DAY
LOOK_EVERY_S, RETRY_S = 2.0, 20.0
REST_PER_WORK = 20  # Each look may need a plan, so a long queue makes the looks rarer.


def set_watch(session: ChatSession, gpus: int | None) -> str:
    link, now = session.link, time.time()
    if gpus is None:
        session.ledger.slack.update(replace(link, watch=None))
        return "You will not be told when GPUs are free."
    snapshot = session.coordinator.snapshot(now)
    largest = max((len(node.whole_gpus) for node in snapshot.nodes), default=0)
    if not 0 < gpus <= largest:
        raise BadRequest(f"give a number from 1 to {largest}, which is the most that one node has")
    if news := _news(session.coordinator, snapshot, link, gpus, now):
        session.ledger.slack.update(replace(link, watch=None))
        return news
    session.ledger.slack.update(replace(link, watch=Watch(gpus, now + LIFETIME_S)))
    return f"You will be told once when one node has {count(gpus, 'GPU')} free, if that is within 3 days."


async def follow(coordinator: Coordinator, app: SlackApp) -> None:
    """A watch stays until Slack has taken its message, and that is sent only while it is true."""
    told: set[Link] = set()  # for when the ledger cannot be written
    while True:
        await asyncio.sleep(LOOK_EVERY_S)
        told &= set(links := list(coordinator.ledger.slack.links.values()))
        for link in links:
            began, now, news = time.process_time(), time.time(), None
            if link.watch is None or link != coordinator.ledger.slack.links.get(link.person) or not app.workspace:
                continue
            if link in told or now > link.watch.until:
                app.forget_watch(link)
                continue
            with contextlib.suppress(GpuError):  # A hard cap may have come since.
                news = _news(coordinator, coordinator.outlook.plan.capacity.snapshot, link, link.watch.gpus, now)
            rest = REST_PER_WORK * (time.process_time() - began)
            if news and (await app.send(link, blocks.post(news))).verdict is Verdict.RETRY:
                rest = RETRY_S
            elif news:
                told.add(link)
                app.forget_watch(link)
            await asyncio.sleep(rest)


def _news(coordinator: Coordinator, snapshot: Snapshot, link: Link, gpus: int, now: float) -> str | None:
    """GPUs count as free only if this person's request would get them now. They may be held for the queue."""
    request = Request(Kind.SHELL, Needs(gpus))
    asked = admit(Lease(coordinator.ledger.newest_id + 1, "", link.account, link.user, request, now), snapshot, now)
    if max(free_by_node(snapshot).values(), default=0) < gpus:
        return None
    if not (ready := try_out(asked, coordinator.snapshot(now), now).ready.get(asked.id)):
        return None
    are, them = ("is", "it") if gpus == 1 else ("are", "them")
    where = f", on {ready.allocations[0].node.name}" if ready.allocations else ""
    return f"{count(gpus, 'GPU')} {are} free now{where}. To take {them}, run: gpu reserve -g {gpus}"
