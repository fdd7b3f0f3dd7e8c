"""Keeping one message in the channel up to date. Edits notify nobody."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from gpucoord.common.backoff import Backoff
from gpucoord.common.errors import GpuError
from gpucoord.common.units import MINUTE, format_moment
from gpucoord.ledger.slack import SlackRecords
from gpucoord.model.slack import BoardMessage
from gpucoord.model.snapshot import Snapshot
from gpucoord.slack_app import blocks
from gpucoord.slack_app.connection import Answer, Connection
from gpucoord.slack_app.overview import overview

LOOK_EVERY_S = 3.0  # Slack allows chat.update about 50 times a minute.
REFRESH_S = 1.0 * MINUTE  # so that readers can tell a quiet cluster from a board that nobody updates
CANNOT_BE_EDITED = ("message_not_found", "cant_update_message", "edit_window_closed")
STOPPED = "The coordinator has stopped, so there is no board for now. Running work carries on."
log = logging.getLogger(__name__)


class Board:
    def __init__(self, connection: Connection, records: SlackRecords, channel: str, look: Callable[[], Snapshot]):
        self._connection, self._records, self._channel, self._look = connection, records, channel, look
        self._turn = asyncio.Lock()  # Two first posts at once would make two boards.
        self._shown: object = None
        self._shown_at = 0.0
        self._problem: str | None = None

    async def run(self) -> None:
        backoff = Backoff(LOOK_EVERY_S, REFRESH_S)
        while True:
            answer = await self.refresh(is_forced=False)
            if "error" not in answer:
                backoff.reset()
            await asyncio.sleep(max(backoff.next(), answer.get("retry_after", 0)))

    async def refresh(self, is_forced: bool) -> Answer:
        async with self._turn:
            snapshot, now = await self._settled(), time.time()
            headline, shown = overview(snapshot, now)
            if shown == self._shown and abs(now - self._shown_at) < REFRESH_S and not is_forced:
                return {}
            note = f"As of {blocks.moment(now, format_moment(now))}. For your own leases, type `/gpu mine`."
            answer = await self._show(blocks.post(headline, *shown, blocks.footnote(note)))
            if (problem := answer.get("error")) != self._problem:
                log.info("Slack's board: %s", problem or "it works again")
            self._shown, self._shown_at, self._problem = None if problem else shown, now, problem
            return answer

    async def _settled(self) -> Snapshot:
        """A reading from before a lease ended would show its work as having no lease, so the next is awaited."""
        deadline = time.monotonic() + LOOK_EVERY_S
        while any(node.outdated and not node.lagging for node in self._look().nodes) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        return self._look()

    async def _show(self, post: blocks.Post) -> Answer:
        old = self._records.board
        if old and old.channel == self._channel:
            answer = await self._connection.call("chat.update", **_edit(old, post))
            if answer.get("error") not in CANNOT_BE_EDITED:
                self._leave_farewell(old)
                return answer
        answer = await self._connection.call("chat.postMessage", channel=self._channel, **post)
        if "error" not in answer and "ts" in answer:
            self._leave_farewell(new := BoardMessage(self._channel, answer["ts"]))
            with contextlib.suppress(GpuError):
                self._records.set_board(new)
            if old:
                await self._connection.call("chat.delete", channel=old.channel, ts=old.ts)
        return answer

    def _leave_farewell(self, board: BoardMessage) -> None:
        """Without this, the board would show GPUs as free for as long as the coordinator is away."""
        self._connection.send({"farewell": _edit(board, blocks.post(STOPPED))})


def _edit(board: BoardMessage, post: blocks.Post) -> blocks.Post:
    return {"channel": board.channel, "ts": board.ts, "text": post["text"], "blocks": post["blocks"], "parse": "none"}
