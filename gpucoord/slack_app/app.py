"""The Slack app while the coordinator runs. It follows the config and the tokens' file, so neither needs a restart."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Container
from dataclasses import replace

from gpucoord.common.backoff import Backoff
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.units import MINUTE
from gpucoord.config.live import LiveConfig
from gpucoord.config.slack import Tokens, read_tokens
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.messages import Event, Message
from gpucoord.model.settings import Hook, SlackSettings
from gpucoord.model.slack import Link
from gpucoord.model.snapshot import Snapshot
from gpucoord.notifications.destinations import Source, personal_hook
from gpucoord.notifications.hooks.responses import Result, Verdict
from gpucoord.slack_app import blocks, buttons, problems
from gpucoord.slack_app.board import Board
from gpucoord.slack_app.connection import Connection, Envelope, check_installed, connect
from gpucoord.slack_app.link_codes import LinkCodes

LOOK_EVERY_S = 1.0
REPEAT_S = 10.0 * MINUTE
MOST_WAITING = 200  # envelopes
log = logging.getLogger(__name__)


class SlackApp:
    def __init__(
        self,
        ledger: Ledger,
        config: LiveConfig,
        look: Callable[[], Snapshot],
        accounts: Callable[[], Container[str]],  # those that may use the cluster now
        is_superseded: Callable[[], bool],
    ) -> None:
        self._is_superseded, self.checking = is_superseded, asyncio.Lock()
        self._ledger, self._config, self._look, self._accounts = ledger, config, look, accounts
        self.codes, self.source = LinkCodes(), Source(self._hooks, self._send_message)
        self.incoming = asyncio.Queue[Envelope](MOST_WAITING)
        self.connection: Connection | None = None
        self.board: Board | None = None
        self.workspace: str | None = None  # It is known once Slack has accepted the bot token.
        self.problem: str | None = None
        self._refused_at: dict[tuple[str, str], float] = {}
        self._known: tuple[object, list[Hook]] = None, []

    @property
    def is_listening(self) -> bool:
        return self.connection is not None and self.connection.socket_problem is None

    async def run(self) -> None:
        backoff = Backoff(LOOK_EVERY_S, MINUTE)
        while True:
            pause, began = LOOK_EVERY_S, time.monotonic()
            try:
                if wanted := self._wanted():
                    await self._stay_connected(*wanted)
                    if wanted == self._wanted() and time.monotonic() - began < MINUTE:
                        self._note("slack_sdk's process has ended, and is started again")
                        pause = backoff.next()
                    else:
                        backoff.reset()
            except (BadRequest, OSError) as error:
                self._note(str(error))
            except Exception:
                log.exception("the Slack app failed")
                pause = MINUTE
            await asyncio.sleep(pause)

    async def send(self, link: Link, post: blocks.Post) -> Result:
        """Try once to send a direct message. With a person's id as the channel, Slack needs no further scope."""
        if not (self.connection and self.workspace):
            return Result(Verdict.RETRY, "the coordinator is not connected to Slack", "see `gpu doctor`")
        if link.slack.workspace != self.workspace:
            return problems.of_direct_message({"error": "user_not_found"})
        return problems.of_direct_message(await self.connection.call("chat.postMessage", channel=link.slack.id, **post))

    async def welcome(self, link: Link) -> None:
        await self.send(link, blocks.post(f"You are linked to {link.person}. Type /gpu help to see what you can do."))

    def _wanted(self) -> tuple[SlackSettings, Tokens] | None:
        if not (settings := self._config.settings.slack):
            return None
        check_installed()
        return settings, read_tokens(settings)

    def _is_still(self, settings: SlackSettings, tokens: Tokens) -> bool:
        with contextlib.suppress(BadRequest):
            return self._config.settings.slack == settings and read_tokens(settings) == tokens
        return False

    async def _stay_connected(self, settings: SlackSettings, tokens: Tokens) -> None:
        async with connect(settings.api_url, tokens, self._hear) as connection:
            self.connection, serving = connection, asyncio.create_task(self._serve(connection, settings.channel))
            try:
                while not connection.has_ended and not serving.done() and self._is_still(settings, tokens):
                    await asyncio.sleep(LOOK_EVERY_S)
                if serving.done():
                    serving.result()
                if self._config.settings.slack and self._config.settings.slack.channel:
                    connection.send({"farewell": None})  # The next connection takes the board over.
            finally:
                serving.cancel()
                self.connection = self.board = self.workspace = None
                if self._is_superseded():  # The board is now that of the new coordinator.
                    connection.send({"farewell": None})

    async def _serve(self, connection: Connection, channel: str | None) -> None:
        backoff = Backoff(LOOK_EVERY_S, MINUTE)
        while "team_id" not in (answer := await connection.call("auth.test")):
            self._note(f"Slack has not accepted the bot token ({answer.get('error')})")
            await asyncio.sleep(max(backoff.next(), answer.get("retry_after", 0)))
        self.workspace = answer["team_id"]
        connection.send({"listen": True})
        async with asyncio.TaskGroup() as tasks:
            if channel:
                self.board = Board(connection, self._ledger.slack, channel, self._look)
                tasks.create_task(self.board.run())
            while True:
                await asyncio.sleep(LOOK_EVERY_S)
                self._note(connection.socket_problem and f"Socket Mode is down ({connection.socket_problem})")

    def _note(self, problem: str | None) -> None:
        if problem != self.problem:
            log.info("Slack: %s", problem or "connected")
        self.problem = problem

    def _hear(self, envelope: Envelope) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            self.incoming.put_nowait(envelope)

    def _hooks(self) -> list[Hook]:
        """Return a destination for each link. This is asked several times in a cycle, so the answer is kept."""
        links = self._ledger.slack.links
        if self._known[0] is not links:
            self._known = links, [personal_hook("slack", name, f"Slack {it.slack.title}") for name, it in links.items()]
        return self._known[1] if self._config.settings.slack else []

    async def _send_message(self, hook: Hook, message: Message) -> Result:
        link, now = self._ledger.slack.links.get(hook.person or ""), time.time()
        if link is None or link.account not in self._accounts():
            return Result(Verdict.REFUSED, "it is no longer linked", "run `gpu notify slack`")
        sentence = blocks.without_paths(message.sentence(now))
        shown = [blocks.plain(sentence, blocks.NEWS), blocks.footnote(f"In a shell: `{message.command}`")]
        # A message about a trespass also goes to the trespasser, who gets no buttons.
        if (lease := self._ledger.live.get(message.lease_id or 0)) and lease.owner == link.person:
            shown += buttons.for_lease(lease, now, is_asked=message.event is Event.IDLE)
        return await self.send(link, blocks.post(sentence, *shown))

    def is_new_refusal(self, slack_id: str, what: str) -> bool:
        now = time.monotonic()
        self._refused_at = {key: at for key, at in self._refused_at.items() if now - at < REPEAT_S}
        return self._refused_at.setdefault((slack_id, what), now) == now

    def forget_watch(self, link: Link) -> None:
        """Clear this watch, unless its owner has replaced it meanwhile."""
        if self._ledger.slack.links.get(link.person) == link:
            with contextlib.suppress(GpuError):
                self._ledger.slack.update(replace(link, watch=None))
