"""Operations on the Slack app: linking a member's Slack account from their shell, and checking the app."""

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING

from gpucoord.api import operations as ops
from gpucoord.api.cluster import Level, SlackAccount
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.coordinator.server.session import Session
from gpucoord.model.slack import Link, SlackUser

if TYPE_CHECKING:  # A team without Slack never loads the app.
    from gpucoord.slack_app.app import SlackApp

CONNECTING_S = 10


async def offer_code(session: Session, op: ops.OfferSlackCode) -> str:
    name, app = session.member().name, await _app(session)
    await session.coordinator.until(lambda: app.is_listening, CONNECTING_S)
    if not app.is_listening:
        raise GpuError("the coordinator is not connected to Slack: `gpu doctor` says why")
    return app.codes.offer(name, time.time()).code


async def await_claim(session: Session, op: ops.AwaitSlackClaim) -> SlackAccount:
    name, codes = session.member().name, (await _app(session)).codes
    offer = codes.find(name, op.code, time.time())
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(offer.is_over.wait(), offer.expires_at - time.time())
    finally:
        if not offer.claimant:  # The code also ends if its command is interrupted.
            codes.withdraw(name, offer)
    claimant = codes.find(name, op.code, time.time()).claimant
    assert claimant
    return _view(claimant)


async def finish_link(session: Session, op: ops.FinishSlackLink) -> None:
    caller, app, now = session.member(), await _app(session), time.time()
    app.codes.withdraw(caller.name, offer := app.codes.find(caller.name, op.code, now))
    if not op.is_accepted:
        return
    if offer.claimant is None:
        raise BadRequest("nobody has typed that code in Slack: run `gpu notify slack` again")
    if other := session.ledger.slack.link_of(offer.claimant):
        raise BadRequest(f"that Slack account is linked to {other.person} already: type `/gpu unlink` there first")
    session.ledger.slack.link(link := Link(offer.claimant, caller.account, caller.user), now)
    await app.welcome(link)


async def unlink(session: Session, op: ops.UnlinkSlack) -> SlackAccount | None:
    if link := session.ledger.slack.links.get(session.member().name):
        session.ledger.slack.unlink(link, "in a shell", time.time())
    return _view(link.slack) if link else None


async def check(session: Session, op: ops.CheckSlack) -> list[tuple[Level, str, str, str | None]]:
    session.caller()
    if not (settings := session.coordinator.config.settings.slack):
        return []
    from gpucoord.slack_app import checks

    app = await _app(session)
    async with app.checking:  # Each check starts a process.
        return [*await checks.check(settings, app)]


async def _app(session: Session) -> "SlackApp":
    coordinator = session.coordinator
    if coordinator.config.settings.slack:  # It may have been added a moment ago.
        await coordinator.until(lambda: coordinator.slack, CONNECTING_S)
    if not (coordinator.config.settings.slack and coordinator.slack):
        raise BadRequest(f"this team has no Slack app: ask {session.team.owner} to set one up, as docs/slack.md says")
    return coordinator.slack


def _view(user: SlackUser) -> SlackAccount:
    return {"id": user.id, "name": user.name}
