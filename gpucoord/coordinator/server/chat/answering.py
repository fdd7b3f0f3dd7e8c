"""Running the Slack app, and answering each command and click."""

import asyncio
import logging
import time

from gpucoord.common.errors import GpuError, NotYours
from gpucoord.coordinator.cycle import Coordinator
from gpucoord.coordinator.server.chat import clicks, commands, watches
from gpucoord.coordinator.server.chat.chat_session import ChatSession
from gpucoord.coordinator.server.chat.lease_cards import own_leases
from gpucoord.slack_app import blocks, envelopes
from gpucoord.slack_app.app import SlackApp
from gpucoord.slack_app.blocks import Post
from gpucoord.slack_app.envelopes import Command, Incoming

MOST_TRIES, LONGEST_PAUSE_S = 3, 60  # Slack takes five posts to a response_url, within 30 minutes.
log = logging.getLogger(__name__)


async def run(coordinator: Coordinator) -> None:
    app = coordinator.slack = SlackApp(
        coordinator.ledger,
        coordinator.config,
        lambda: coordinator.outlook.plan.capacity.snapshot,
        lambda: coordinator.team.accounts,
        lambda: coordinator.succession.successor is not None,
    )
    coordinator.notifier.destinations.add(app.source)
    # A coordinator that has been replaced while it was away must neither take clicks nor write on the board.
    await coordinator.until(lambda: coordinator.succession.is_confirmed, None)
    envelope_filter = envelopes.EnvelopeFilter()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(app.run())
        tasks.create_task(watches.follow(coordinator, app))
        while True:
            envelope = await app.incoming.get()
            if (incoming := envelopes.read(envelope)) and envelope_filter.admits(envelope, incoming, time.time()):
                tasks.create_task(_answer(coordinator, app, incoming))


async def _answer(coordinator: Coordinator, app: SlackApp, incoming: Incoming) -> None:
    try:
        post = await _reply_to(ChatSession(coordinator, incoming.user), app, incoming)
    except GpuError as error:
        post = blocks.post(blocks.without_paths(f"Sorry, {error}."))
    except Exception:  # One bad request must not end the app.
        log.exception("a request from Slack failed")
        post = blocks.post("Sorry, the coordinator could not do that. Its log has the details.")
    # The URL is not logged, because anybody who has it can post as the app.
    message = {"replace_original": False, "response_type": "ephemeral"} | post
    if message["replace_original"]:
        del message["response_type"]
    for tries in range(1, MOST_TRIES + 1):
        if not app.connection:
            return
        answer = await app.connection.call("respond", url=incoming.response_url, message=message)
        if not (problem := answer.get("error")):
            return
        if problem.startswith("HTTP 4") or tries == MOST_TRIES or answer.get("retry_after", 0) > LONGEST_PAUSE_S:
            log.info("Slack: an answer to %s was lost (%s)", incoming.user.id, problem)
            return
        await asyncio.sleep(max(tries, answer.get("retry_after", 0)))


async def _reply_to(session: ChatSession, app: SlackApp, incoming: Incoming) -> Post:
    if incoming.user.workspace != app.workspace:
        session.record_refusal("it is from another workspace")
        raise NotYours("gpucoord answers only the people of its own workspace")
    if isinstance(what := incoming.what, Command):
        return await commands.answer(session, app, what.channel, what.text)
    said, shown = await clicks.click(session, what.action, what.ticket)
    # The answer replaces a whole list. Other leases' buttons stay away, because a second tap could land on one.
    if what.is_in_list and any(lease.label != what.ticket.lease for lease in own_leases(session)):
        shown = [*shown, blocks.footnote("Type `/gpu mine` to see your other leases again.")]
    return blocks.post(said, *what.news, blocks.plain(said), *shown) | {"replace_original": True}
