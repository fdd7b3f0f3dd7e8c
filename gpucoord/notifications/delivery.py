"""Sending each hook's messages in order, each at least once. Every hook has its own task, so none waits for another."""

import asyncio
import contextlib
import logging
import time
from collections import Counter

from gpucoord.common.backoff import Backoff
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.units import MINUTE, format_duration
from gpucoord.config.hooks import check_usable, url_of
from gpucoord.config.live import LiveConfig
from gpucoord.ledger.outbox import MessageOutbox
from gpucoord.model.messages import HookHealth, Message, OutboxRow
from gpucoord.model.settings import Hook
from gpucoord.notifications.destinations import Send
from gpucoord.notifications.hooks.attempt import attempt, check_url
from gpucoord.notifications.hooks.payloads import handles
from gpucoord.notifications.hooks.responses import Result, Verdict
from gpucoord.notifications.notifier import Notifier
from gpucoord.notifications.outbox_filter import next_for_hook

LOOK_EVERY_S = 0.5
FIRST_READINGS_S = 2.0  # After a start, the nodes are read first, because waiting messages may be out of date.
PACE_S = {"slack": 1.0, "discord": 1.0, "apprise": 1.0}
FOR_PROGRAMS = ("json", "command")
LONGEST_BACKOFF_S = 5.0 * MINUTE
BACKOFF = Backoff(1.0, LONGEST_BACKOFF_S)
MOST_TRIES = 5  # of a message whose attempts end in `Verdict.FAILED`
WORTH_TELLING = 8  # The coordinator's owner is told after this many failures in a row, or about two minutes.
log = logging.getLogger(__name__)


class Sender:
    def __init__(
        self,
        hook: Hook,
        outbox: MessageOutbox,
        notifier: Notifier,
        config: LiveConfig,
        address: str,
        send: Send | None = None,
    ) -> None:
        self.hook, self._outbox, self._notifier, self._config, self._address = hook, outbox, notifier, config, address
        self._send = send
        self._url_check: tuple[str, asyncio.Task[Result]] | None = None  # the URL, and what Apprise says of it
        self._turn = asyncio.Lock()  # so that a trial is sent between two messages
        self._paced_until = time.monotonic() + PACE_S.get(hook.kind, 0)  # the last coordinator may just have posted
        self._tries: Counter[int] = Counter()  # of the row that is being sent
        self._backoff_until = time.monotonic() + FIRST_READINGS_S

    @property
    def health(self) -> HookHealth:
        return self._outbox.hook_health.get(self.hook.destination, HookHealth())

    def adopt(self, hook: Hook) -> None:
        """Use the hook's current settings. If they have changed, try again at once, because that may be the fix."""
        if hook != self.hook:
            self.hook, self._backoff_until = hook, 0

    async def run(self) -> None:
        while True:
            try:
                while await self._deliver_next():
                    pass
            except GpuError:  # The ledger cannot be written, and the coordinator's cycle reports that.
                await asyncio.sleep(10 * LOOK_EVERY_S)
            except Exception as error:  # The error's text is not logged, because it may contain the URL.
                log.error("%s: %s while sending", self.hook.label, type(error).__name__)
                await asyncio.sleep(LONGEST_BACKOFF_S)
            await asyncio.sleep(LOOK_EVERY_S)

    async def check_url(self) -> Result:
        """Any member can ask this, and it starts a process. So callers share one check, and a good result is kept."""
        url = url_of(self.hook)
        known, task = self._url_check or ("", None)
        if task is None or known != url or (task.done() and task.result().problem):
            task = asyncio.create_task(check_url(self.hook))
            self._url_check = url, task
        return await asyncio.shield(task)

    async def trial(self, message: Message) -> Result:
        """Send a message now, even to a URL that was given up. If that works, the waiting messages follow."""
        if (left := self.health.not_before - time.time()) > PACE_S["slack"]:
            return Result(Verdict.RETRY, f"it has asked for a pause of {format_duration(left)} more", "try again then")
        async with self._turn:
            result = await self._attempt(message, None)
            self._record(result, is_lost=False)
        return result

    def _may_send(self) -> bool:
        return time.monotonic() >= max(self._backoff_until, self._paced_until) and time.time() >= self.health.not_before

    async def _deliver_next(self) -> bool:
        """Try to send the next message, and return whether there was one."""
        async with self._turn:
            situation = self._notifier.situation(time.time())
            destination, is_for_people = self.hook.destination, self.hook.kind not in FOR_PROGRAMS
            row = next_for_hook(self._outbox, destination, situation, is_for_people) if self._may_send() else None
            if row:
                await self._deliver(row)
        return row is not None

    async def _deliver(self, row: OutboxRow) -> None:
        self._tries = Counter({row.number: self._tries[row.number] + 1})
        message = row.message.for_reader(self.hook.person) if self.hook.person else row.message
        result = await self._attempt(message, self.health.gone)
        is_last_try = result.verdict is Verdict.FAILED and self._tries[row.number] >= MOST_TRIES
        is_lost = result.verdict is Verdict.REFUSED or is_last_try
        self._record(result, is_lost)
        while is_lost or result.verdict is Verdict.SENT:
            try:
                if is_lost:
                    self._outbox.drop([row])
                else:
                    self._outbox.mark_sent([row], time.time())
                return
            except GpuError:  # Going on would post the same message again for as long as the disk is full.
                await asyncio.sleep(10 * LOOK_EVERY_S)

    async def _attempt(self, message: Message, gone: str | None) -> Result:
        await asyncio.sleep(self._paced_until - time.monotonic())
        if self._send:
            result = await self._send(self.hook, message)
        else:
            mentions = handles(self.hook, message, self._config.settings)
            result = await attempt(self.hook, message, mentions, self._address, gone)
        self._paced_until = time.monotonic() + PACE_S.get(self.hook.kind, 0)
        return result

    def _record(self, result: Result, is_lost: bool) -> None:
        before, now = self.health, time.time()
        after = HookHealth(not_before=now + result.pause_s if result.pause_s else 0)
        self._backoff_until = 0
        if result.problem:
            counts = before.failures + 1, before.lost + is_lost
            after = HookHealth(result.problem, result.fix, *counts, after.not_before, result.gone or before.gone)
            if not is_lost and result.verdict is not Verdict.SENT:
                self._backoff_until = time.monotonic() + BACKOFF.after(after.failures)
        if after.problem != before.problem:
            log.info("%s: %s", self.hook.label, after.problem or "it works again")
        with contextlib.suppress(GpuError):
            self._outbox.set_hook_health(self.hook.destination, after)
            is_news = (is_lost and after.lost == 1) or after.failures == WORTH_TELLING or after.gone != before.gone
            if after.problem and is_news:
                self._notifier.report_failing_hook(self.hook, after, now)


def refuse_unusable_hooks(config: LiveConfig, outbox: MessageOutbox) -> None:
    """Check new hooks at start-up. Known hooks are skipped, so that a variable unset at boot cannot stop grants."""
    for number, hook in enumerate(config.settings.hooks, 1):
        if hook.destination not in outbox.hook_health:
            try:
                check_usable(hook)
            except BadRequest as error:
                raise BadRequest(f"{config.path}: hooks[{number}].{error}") from None


class Delivery:
    def __init__(self, outbox: MessageOutbox, notifier: Notifier, config: LiveConfig, address: str) -> None:
        self._outbox, self._notifier, self._config, self._address = outbox, notifier, config, address
        self._running: dict[str, tuple[Sender, asyncio.Task[None]]] = {}

    @property
    def senders(self) -> list[Sender]:
        self.follow()
        return [self._running[hook.destination][0] for hook in self._notifier.destinations.hooks]

    def follow(self) -> None:
        hooks = {hook.destination: (hook, send) for hook, send in self._notifier.destinations.with_senders()}
        for destination, (sender, task) in list(self._running.items()):
            if destination in hooks:
                sender.adopt(hooks[destination][0])
            else:
                task.cancel()
                del self._running[destination]
        for destination in hooks.keys() - self._running.keys():
            with contextlib.suppress(GpuError):
                self._outbox.set_hook_health(destination, self._outbox.hook_health.get(destination, HookHealth()))
            hook, send = hooks[destination]
            sender = Sender(hook, self._outbox, self._notifier, self._config, self._address, send)
            self._running[destination] = sender, asyncio.create_task(sender.run())

    async def close(self) -> None:
        tasks = [task for _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
