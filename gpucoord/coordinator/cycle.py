"""The coordinator's one loop: snapshot, plan, commit, act."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from gpucoord.coordinator.fleet import Fleet
from gpucoord.coordinator.live_config import LiveConfig
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.errors import GpuError
from gpucoord.model.lease import Slot, State
from gpucoord.model.orders import Change, Order, Report
from gpucoord.model.snapshot import Node, Snapshot
from gpucoord.policy import steps
from gpucoord.policy.plan import Wait, plan

TICK_S, QUEUE_TICK_S = 1.0, 0.25
RECONNECT_GRACE_S = 30  # for waiting clients to find us again, after our restart or their link's
log = logging.getLogger(__name__)


class Coordinator:
    def __init__(self, ledger: Ledger, config: LiveConfig, greeting: dict[str, Any]) -> None:
        self.ledger, self.config, self.greeting = ledger, config, greeting
        self.fleet = Fleet(ledger, self)
        self.waits: dict[int, Wait] = {}
        self.ledger_problem: str | None = None
        self._reports: dict[str, Report] = {}
        self._empty_since: dict[int, float] = {}
        self._attendants: Counter[int] = Counter()
        self._deserted = {
            lease.id: time.time() + RECONNECT_GRACE_S for lease in ledger.live.values() if lease.request.attended
        }
        self._stopped = False
        self._woken, self._cycled = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        try:
            while True:
                self._woken.clear()
                try:
                    self.cycle()
                except Exception:  # stay up: `gpu release` may be what puts it right
                    log.exception("a cycle failed")
                    await asyncio.sleep(5 * TICK_S)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(QUEUE_TICK_S if self.waits else TICK_S):
                        await self._woken.wait()
        finally:
            self._stopped = True
            await self.fleet.close()

    def cycle(self) -> None:
        if self._stopped:  # clients that we hang up on as we leave have not deserted their requests
            return
        now = time.time()
        result = plan(self.snapshot(now), now)
        with contextlib.suppress(GpuError):  # nothing changed, so the next cycle plans the same again
            self.commit(result.changes, now)
        self.waits = result.waits
        for name in result.reread:
            self.fleet.pollers[name].reread()
        self._cycled.set()
        self._cycled = asyncio.Event()

    def snapshot(self, now: float) -> Snapshot:
        self.config.refresh()
        settings = self.config.settings
        self.fleet.follow(settings)
        nodes = self.fleet.nodes(settings.policy)
        self._track_emptiness(nodes, now)
        leases = tuple(self.ledger.live.values())
        return Snapshot(nodes, leases, settings.policy, self._reports, self._empty_since, self._deserted)

    def commit(self, changes: Sequence[Change], now: float) -> None:
        """Put changes on disk, and only then let nodes hear of them."""
        if not changes:
            return
        freed = {slot.uuid for change in changes for slot in self._slots_given_back(change)}
        try:
            self.ledger.commit(changes, now)
        except GpuError as error:
            if self.ledger_problem != str(error):
                log.error("%s", error)
            self.ledger_problem = str(error)
            raise
        self.ledger_problem = None
        for change in changes:
            log.info("lease %d: %s %s", change.lease.id, change.event, change.lease.reason or "")
            if change.lease.ended:
                self._reports.pop(change.lease.token, None)
                self._deserted.pop(change.lease.id, None)
            if change.event == "extended":
                self._empty_since.pop(change.lease.id, None)
        for poller in self.fleet.pollers.values():
            poller.deliver_orders()
            if poller.sample and any(gpu.uuid in freed for gpu in poller.sample.reading.gpus):
                poller.outdate()
        self.wake()

    async def until(self, condition: Callable[[], object], timeout: float | None) -> None:
        """Wait until the condition holds after some cycle, or the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._cycled.wait()

    def attend(self, lease_id: int) -> None:
        """A client waits for it in the foreground."""
        self._attendants[lease_id] += 1
        self._deserted.pop(lease_id, None)

    def desert(self, lease_id: int, will_return: bool) -> None:
        """When the last such client goes, so does a request that still waits."""
        self._attendants -= Counter([lease_id])
        if lease_id not in self._attendants and lease_id in self.ledger.live:
            self._deserted[lease_id] = time.time() + (RECONNECT_GRACE_S if will_return else 0)
            self.wake()

    def _slots_given_back(self, change: Change) -> tuple[Slot, ...]:
        before = self.ledger.live.get(change.lease.id)
        return before.gpus if before and not change.lease.holding else ()

    def _track_emptiness(self, nodes: Sequence[Node], now: float) -> None:
        empty = {gpu.uuid for node in nodes for gpu in node.gpus if gpu.empty}
        self._empty_since = {
            lease.id: self._empty_since.get(lease.id, now)
            for lease in self.ledger.live.values()
            if lease.state is State.RUNNING and all(slot.uuid in empty for slot in lease.gpus)
        }

    # What pollers ask and tell.

    def wake(self) -> None:
        self._woken.set()

    def newest_lease(self) -> int:
        return self.ledger.newest_id

    def is_drained(self, node: str) -> bool:
        return bool(self.ledger.drains.get(node))

    def watch_orders(self, node: str) -> list[Order]:
        here = [lease for lease in self.ledger.live.values() if lease.holding and lease.node == node]
        return [order for lease in here for order in steps.watch_orders(lease)]

    def pending_orders(self, node: str) -> dict[int, Order]:
        return {order_id: order for order_id, order in self.ledger.outbox.items() if order.node == node}

    def order_done(self, order_id: int) -> None:
        self.ledger.delivered(order_id)
        self.wake()

    def report(self, report: Report) -> None:
        if any((lease.token, lease.attempt) == (report.token, report.attempt) for lease in self.ledger.live.values()):
            self._reports[report.token] = report
            self.wake()
