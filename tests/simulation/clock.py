"""An event loop that never waits: its clock jumps to whatever is due next."""

import asyncio
import contextlib
import selectors
from unittest.mock import patch

EPOCH = 1_800_000_000
GRAIN_S = 0.02  # What is due within this time is seen together, as by a busy coordinator. That also saves cycles.
MOST_TURNS = 3000


class Clock(selectors.SelectSelector):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.jumps = []  # of the wall clock: when, and how far
        self._offset = EPOCH
        self._turns = 0  # of the loop, since it last had to wait

    def select(self, timeout=None):
        self._turns = 0 if timeout else self._turns + 1
        assert self._turns < MOST_TURNS, "the coordinator never comes to rest"
        self.now += timeout + 1e-6
        if timeout:
            self.now += -self.now % GRAIN_S
        return []

    def jump(self, seconds):
        self._offset += seconds
        self.jumps.append((self.now, seconds))

    def wall(self):
        return self.now + self._offset

    @contextlib.contextmanager
    def running(self):
        with (
            patch("time.monotonic", lambda: self.now),
            patch("time.time", self.wall),
            asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(self)) as runner,
        ):
            yield runner


def after(seconds, action, *arguments):
    asyncio.get_running_loop().call_later(seconds, action, *arguments)
