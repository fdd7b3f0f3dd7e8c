"""Choosing the nodes that hold a copy of the ledger, and keeping those copies current."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import replace

from gpucoord.api.cluster import CopyView
from gpucoord.common.errors import GpuError
from gpucoord.config.live import LiveConfig
from gpucoord.coordinator.fleet.pollers import Fleet
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.custody import Belongings, CopyLabel
from gpucoord.model.settings import NodeSpec
from gpucoord.nodes.standby_client import StandbyClient
from gpucoord.ssh.link import Link, open_link

SEND_EVERY_S, CONFIRM_EVERY_S = 1, 15
AWAY_S = 20  # A node that is cut off for longer is replaced, so that some copy is less than a minute old.
RETRY_S = 60  # after a node could not store its copy
LAST_SEND_S = 3
SPARE_BYTES = 2**22  # A copy is sent anew when its changes are this much larger than its first state.
log = logging.getLogger(__name__)


class Copy:
    """One node's copy. It outlives a link, so that a short break does not send the whole ledger again."""

    def __init__(self, ledger: Ledger, node: str, belongings: Callable[[], Belongings]) -> None:
        self._ledger, self._node, self._belongings = ledger, node, belongings
        self.standby: StandbyClient | None = None
        self.linked_at = time.monotonic()
        self.sealed_at: float | None = None
        self.is_final = False
        self._updating = asyncio.Lock()
        self._begin()

    def _begin(self) -> None:
        self._name, self._feed = name_of(self._ledger, self._node), self._ledger.feeds.open()
        self._size = self._sealed_size = self._first_size = 0
        self._unconfirmed: bytes | None = None  # the piece that a broken link may have lost

    async def update(self) -> None:
        async with self._updating:
            if not (standby := self.standby):
                return
            if self._first_size and self._size > 2 * self._first_size + SPARE_BYTES:
                self._begin()
            while piece := self._unconfirmed or self._feed.next_piece():
                self._unconfirmed = piece
                await standby.write(self._name, self._size, piece)
                self._size, self._unconfirmed = self._size + len(piece), None
            now, ledger = time.monotonic(), self._ledger
            if self.is_final or self._size > self._sealed_size or now >= (self.sealed_at or 0) + CONFIRM_EVERY_S:
                state = ledger.custody.term, ledger.newest_event(), time.time()
                label = CopyLabel(self._name, self._size, ledger.id, self._node, *state, self._belongings())
                await standby.seal(replace(label, is_final=self.is_final))
                self._sealed_size, self._first_size, self.sealed_at = self._size, self._first_size or self._size, now


def name_of(ledger: Ledger, node: str) -> str:
    return f"{ledger.id}+{node}+{ledger.custody.term}+{secrets.token_hex(4)}"


class Copies:
    def __init__(self, ledger: Ledger, config: LiveConfig, fleet: Fleet, belongings: Callable[[], Belongings]) -> None:
        self._ledger, self._config, self._fleet, self._belongings = ledger, config, fleet, belongings
        self._began = time.monotonic()
        self._copies: dict[str, Copy] = {}
        self._linked: set[str] = set()
        self._failures: dict[str, tuple[float, str]] = {}  # by node: when, and why
        self._erasing: dict[str, asyncio.Task[None]] = {}

    @property
    def wanted(self) -> int:
        return min(self._config.settings.coordinator.copies, len(self._candidates()))

    def views(self) -> list[CopyView]:
        now, views = time.monotonic(), list[CopyView]()
        for node, copy in self._copies.items():
            views.append({"node": node, "age_s": copy.sealed_at and now - copy.sealed_at, "problem": None})
        failed = (node for node in self._candidates() if node in self._failures and node not in self._copies)
        return views + [{"node": node, "age_s": None, "problem": self._failures[node][1]} for node in failed]

    def follow(self) -> None:
        """Choose the nodes. Those that have a copy come first, and the others in the order of the config."""
        self._ledger.save_skipped_ids()  # A take-over from a copy that lacks this would give out our ids again.
        holders = {spec.name: spec for spec in self._ledger.custody.copies_on}
        usable = sorted(filter(self._is_usable, self._candidates()), key=lambda node: node not in holders)
        chosen = sorted(usable, key=lambda node: node not in self._copies)[: self.wanted]
        specs = holders | {node: self._fleet.pollers[node].spec for node in chosen}
        if specs != holders:  # This is on disk before a key leaves the machine.
            self._ledger.set_custody(replace(self._ledger.custody, copies_on=tuple(specs.values())))
        self._copies = {node: self._copies.get(node) or Copy(self._ledger, node, self._belongings) for node in chosen}
        for node in specs.keys() - self._fleet.pollers.keys() - self._erasing.keys():
            self._erasing[node] = asyncio.create_task(self._erase_from_removed(specs[node]))

    async def use_link(self, node: str, link: Link) -> None:
        """Keep the node's copy current whenever it is chosen, for as long as the link lasts."""
        self._linked.add(node)
        try:
            while True:
                try:
                    if copy := self._copies.get(node):
                        await self._send(node, copy, link)
                    elif self._is_spare(node):
                        await self._erase(node, link)
                except GpuError as error:
                    await asyncio.sleep(SEND_EVERY_S)  # If the whole link has broken, this task is cancelled here.
                    self._failures[node] = time.monotonic(), str(error)
                    self._copies.pop(node, None)
                await asyncio.sleep(SEND_EVERY_S)
        finally:
            self._linked.discard(node)
            if copy := self._copies.get(node):
                copy.linked_at = time.monotonic()

    async def close(self, is_final: bool) -> None:
        """Send the last changes, so that a planned move loses nothing."""
        for task in self._erasing.values():
            task.cancel()
        for copy in self._copies.values():
            copy.is_final = is_final
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_SEND_S):
                await asyncio.gather(*(copy.update() for copy in self._copies.values()), return_exceptions=True)

    async def _send(self, node: str, copy: Copy, link: Link) -> None:
        standby = copy.standby = await StandbyClient.start(link)
        try:
            while self._copies.get(node) is copy:
                await copy.update()
                self._failures.pop(node, None)
                await asyncio.sleep(SEND_EVERY_S)
        finally:
            copy.standby = None
            await standby.close()

    def _candidates(self) -> list[str]:
        names = (spec.name for spec in self._config.settings.nodes)
        return [name for name in names if name in self._fleet.pollers and not self._fleet.is_this_machine(name)]

    def _is_usable(self, node: str) -> bool:
        if node in self._linked:
            return not self._has_just_failed(node)
        if copy := self._copies.get(node):
            return time.monotonic() < copy.linked_at + AWAY_S
        return self._holds_one(node) and time.monotonic() < self._began + AWAY_S

    def _has_just_failed(self, node: str) -> bool:
        return node in self._failures and time.monotonic() < self._failures[node][0] + RETRY_S

    def _holds_one(self, node: str) -> bool:
        return any(spec.name == node for spec in self._ledger.custody.copies_on)

    def _is_spare(self, node: str) -> bool:
        """An old copy stays until enough other nodes have a whole one."""
        are_enough = sum(bool(copy.sealed_at) for copy in self._copies.values()) >= self.wanted
        return are_enough and self._holds_one(node) and not self._has_just_failed(node)

    async def _erase(self, node: str, link: Link) -> None:
        standby = await StandbyClient.start(link)
        try:
            await standby.erase(name_of(self._ledger, node))
        finally:
            await standby.close()
        self._forget(node)

    async def _erase_from_removed(self, spec: NodeSpec) -> None:
        try:
            async with open_link(spec, self._config.settings.coordinator.timeout) as link:
                await self._erase(spec.name, link)
        except GpuError as error:
            log.warning("%s keeps its copy of the ledger and the keys, in standby/: %s", spec.name, error)
            with contextlib.suppress(GpuError):
                self._forget(spec.name)
        finally:
            del self._erasing[spec.name]

    def _forget(self, node: str) -> None:
        if node not in self._copies:  # It may have been chosen again meanwhile.
            left = tuple(spec for spec in self._ledger.custody.copies_on if spec.name != node)
            self._ledger.set_custody(replace(self._ledger.custody, copies_on=left))
