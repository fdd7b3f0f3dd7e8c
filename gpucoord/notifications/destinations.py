"""Every place that messages are sent to: the config's hooks, and the destinations that belong to one person.

Each of them is a `Hook`, so all share the outbox, the order, the retries and the record of their health.
"""

import hashlib
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from gpucoord.config.live import LiveConfig
from gpucoord.model.messages import Message
from gpucoord.model.settings import Hook, Secret
from gpucoord.notifications.hooks.responses import Result

Send = Callable[[Hook, Message], Awaitable[Result]]  # makes one attempt; its `Result` quotes no secret


class Source(NamedTuple):
    hooks: Callable[[], Iterable[Hook]]  # This is asked in every cycle, so it must only read memory.
    send: Send | None = None  # None sends as for a hook of the config


def personal_hook(kind: str, person: str, label: str, url: Secret | None = None) -> Hook:
    """Return a hook that gets only the messages to this person, who is named as in `ann` or `lab/kim`."""
    destination = "person " + hashlib.sha256(f"{kind} {person}".encode()).hexdigest()[:16]
    return Hook(destination, label, kind, url, person=person)


class Destinations:
    def __init__(self, config: LiveConfig) -> None:
        self._sources = [Source(lambda: config.settings.hooks)]

    def add(self, source: Source) -> None:
        self._sources.append(source)

    def with_senders(self) -> list[tuple[Hook, Send | None]]:
        return [(hook, source.send) for source in self._sources for hook in source.hooks()]

    @property
    def hooks(self) -> list[Hook]:
        return [hook for source in self._sources for hook in source.hooks()]
