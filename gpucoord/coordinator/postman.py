"""A sender for each hook in the config."""

import asyncio
import contextlib

from gpucoord.coordinator.live_config import LiveConfig
from gpucoord.coordinator.newsroom import Newsroom
from gpucoord.coordinator.sender import Sender
from gpucoord.hooks.secrets import check_usable
from gpucoord.ledger.mail import Mail
from gpucoord.model.errors import BadRequest, GpuError
from gpucoord.model.messages import Standing


def refuse_unusable_hooks(config: LiveConfig, mail: Mail) -> None:
    """At start-up. One that has run here before is spared: a variable that is unset at boot must not stop grants."""
    for hook in config.settings.hooks:
        if hook.destination not in mail.standings:
            try:
                check_usable(hook)
            except BadRequest as error:
                raise BadRequest(f"{config.path}: {error}") from None


class Postman:
    def __init__(self, mail: Mail, newsroom: Newsroom, config: LiveConfig, address: str) -> None:
        self._mail, self._newsroom, self._config, self._address = mail, newsroom, config, address
        self._running: dict[str, tuple[Sender, asyncio.Task[None]]] = {}

    @property
    def senders(self) -> list[Sender]:
        self.follow()
        return [self._running[hook.destination][0] for hook in self._config.settings.hooks]

    def follow(self) -> None:
        hooks = {hook.destination: hook for hook in self._config.settings.hooks}
        for destination, (sender, task) in list(self._running.items()):
            if destination in hooks:
                sender.adopt(hooks[destination])
            else:
                task.cancel()
                del self._running[destination]
        for destination in hooks.keys() - self._running.keys():
            with contextlib.suppress(GpuError):
                self._mail.set_standing(destination, self._mail.standings.get(destination, Standing()))
            sender = Sender(hooks[destination], self._mail, self._newsroom, self._config, self._address)
            self._running[destination] = sender, asyncio.create_task(sender.run())

    async def close(self) -> None:
        tasks = [task for _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
