"""Keys that arrive together, as they do over a slow link, act as if they had been typed one by one.

Textual hands each key at once to whatever has the focus, though the key before it may be about to move the focus.
"""

import asyncio
import contextlib

from textual import events
from textual.app import App
from textual.message_pump import MessagePump

PATIENCE_S = 0.5  # a widget that is removed meanwhile never answers


class OrderlyApp(App[None]):
    def __init__(self) -> None:
        super().__init__(ansi_color=True)  # or NO_COLOR would turn colours into black
        self.typed: asyncio.Queue[events.Event] = asyncio.Queue()

    def on_mount(self) -> None:
        self.run_worker(self._hand_out_keys())

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste) and not event.is_forwarded:
            self.typed.put_nowait(event)
        else:
            await super().on_event(event)

    async def _hand_out_keys(self) -> None:
        while True:
            await super().on_event(await self.typed.get())
            for _ in ("the key", "what its action posts"):
                for pump in (self.focused or self.screen).ancestors_with_self:
                    await _caught_up(pump)
            self.typed.task_done()


async def _caught_up(pump: MessagePump) -> None:
    done = asyncio.Event()
    if pump.call_later(done.set):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(done.wait(), PATIENCE_S)
