"""What one connected client may ask. Each method that is marked `@operation` is one `op` of the protocol."""

import asyncio
import os
import re
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpucoord.coordinator import readiness
from gpucoord.coordinator.cycle import Coordinator
from gpucoord.coordinator.views import lease_view, node_view
from gpucoord.ledger.file import back_up
from gpucoord.ledger.ledger import WHOLE_NODE
from gpucoord.model.errors import BadRequest, GpuError
from gpucoord.model.lease import Lease, State
from gpucoord.model.orders import Change
from gpucoord.model.request import Kind, Request
from gpucoord.model.snapshot import Node, NodeState, Snapshot
from gpucoord.model.text import commas
from gpucoord.model.units import LONGEST_S
from gpucoord.nodes.payload import procs
from gpucoord.policy import steps
from gpucoord.policy.placement import candidates, is_adoptable
from gpucoord.policy.plan import Wait, plan

DELIVERY_S = 3
Json = dict[str, Any]

OPERATIONS: dict[str, Callable[..., Awaitable[object]]] = {}


def operation(method: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
    OPERATIONS[method.__name__] = method
    return method


class Session:
    def __init__(self, coordinator: Coordinator, ledger_path: Path, user: str) -> None:
        self._coordinator, self._ledger_path, self._user = coordinator, ledger_path, user
        self._ledger, self._fleet = coordinator.ledger, coordinator.fleet
        self._attended: set[int] = set()
        self.will_return = False

    def close(self) -> None:
        for lease_id in self._attended:
            self._coordinator.desert(lease_id, self.will_return)

    @operation
    async def status(self) -> Json:
        snapshot = await readiness.settled(self._coordinator)
        holders, greeting, waits = snapshot.holders(), self._coordinator.greeting, self._coordinator.waits
        samples = {name: poller.sample for name, poller in self._fleet.pollers.items()}
        return {
            "coordinator": {
                "address": greeting["address"],
                "pid": os.getpid(),
                "ledger": str(self._ledger_path),
                "version": greeting["version"],
                "config": str(self._coordinator.config.path),
                "problems": list(filter(None, (self._coordinator.config.problem, self._coordinator.ledger_problem))),
            },
            "contended": any(not wait.spots for wait in waits.values()),
            "nodes": [
                node_view(node, sample.reading.source if (sample := samples[node.name]) else None, holders)
                for node in snapshot.nodes
            ],
            "leases": [lease_view(lease, waits) for lease in snapshot.leases],
        }

    @operation
    async def routes(self) -> Json:
        await readiness.settled(self._coordinator)
        return {name: self._fleet.route(name) for name in self._fleet.pollers}

    @operation
    async def preview(self, request: Json) -> Json:
        """What would become of a request, with nothing held. One that can never be met is refused."""
        wanted = Request.from_json(request)
        snapshot = await readiness.fitting(self._coordinator, wanted)
        wait = self._try_out(wanted, snapshot)
        return {
            "spots": [[vars(slot) for slot in spot.slots] for spot in wait.spots],
            "reason": None if wait.spots else wait.reason,
            "candidates": {
                node.name: None if node.state in (NodeState.UP, NodeState.DRAINED) else f"{node.state}: {node.detail}"
                for node in candidates(wanted, snapshot.nodes)
            },
            "empty_limit_s": snapshot.policy.empty_limit,
        }

    @operation
    async def submit(self, token: str, request: Json, only_with_room: bool = False) -> Json | None:
        """Repeating it with the same token gives the same lease."""
        if not re.fullmatch(r"[0-9a-f]{32}", token):
            raise BadRequest("a token is 32 hexadecimal digits")
        wanted = Request.from_json(request)
        snapshot = await readiness.fitting(self._coordinator, wanted)
        if only_with_room and not self._try_out(wanted, snapshot).spots:
            return None
        lease = self._ledger.lease_by_token(token) or self._enter(token, wanted)
        self._attend(lease)
        self._coordinator.cycle()
        return self._tracking(self._lease(lease.id))

    @operation
    async def adoptable(self, nodes: list[str]) -> Json:
        """The indexes, by node, of GPUs that have no lease and only the caller's work."""
        await readiness.fitting(self._coordinator, Request(Kind.ADOPTED, nodes=tuple(nodes)))
        for poller in self._fleet.pollers.values():
            poller.outdate()  # the work may have begun a moment ago
        snapshot = await readiness.settled(self._coordinator)
        holders = snapshot.holders()
        found = {
            node.name: [gpu.index for gpu in node.gpus if gpu.uuid not in holders and is_adoptable(node, gpu)]
            for node in snapshot.nodes
            if not nodes or node.name in nodes
        }
        return {name: indexes for name, indexes in found.items() if indexes}

    @operation
    async def track(self, lease: str, unless: Json | None = None, attend: bool = False) -> Json:
        """A lease, with what a client needs to find its files. With `unless`, waits until it differs from that."""
        found = self._lease(lease)
        if attend:
            self._attend(found)
        await self._coordinator.until(lambda: self._progress(self._lease(found.id)) != unless, None)
        return self._tracking(self._lease(found.id))

    @operation
    async def history(self, limit: int) -> list[Json]:
        return [lease_view(lease, {}) for lease in self._ledger.history(limit)]

    @operation
    async def release(self, lease: str, force: bool = False) -> Json:
        if change := steps.release(self._lease(lease), self._user, time.time(), force):
            self._commit(change)
        return self._tracking(self._lease(lease))

    @operation
    async def extend(self, lease: str, seconds: float) -> Json:
        found = self._lease(lease)
        if not 0 < seconds <= LONGEST_S:
            raise BadRequest("a lease is extended by more than zero and at most 3650d")
        if found.ended or found.state is State.STOPPING:
            raise GpuError(f"it is too late to extend lease {found.id} ({found.state}): ask for a new one")
        self._commit(steps.extend(found, seconds, self._coordinator.config.settings.policy, time.time()))
        await self._coordinator.until(lambda: self._is_delivered(found), DELIVERY_S)
        return self._tracking(self._lease(lease)) | {"delivered": self._is_delivered(found)}

    @operation
    async def drain(self, node: str, index: int | None, note: str | None) -> None:
        target, label = self._drain_target(await self._node(node), index)
        why = f"drained by {self._user}" + (f": {note}" if note else "")
        drains = self._ledger.drains.get(node, {}) | {target: why}
        self._ledger.set_drains(node, drains, "drained", f"{label} {why}", time.time())
        self._fleet.pollers[node].outdate()

    @operation
    async def resume(self, node: str, index: int | None) -> None:
        target, label = self._drain_target(await self._node(node), index)
        drains = self._ledger.drains.get(node, {})
        if target != WHOLE_NODE and WHOLE_NODE in drains:
            raise BadRequest(f"all of {node} is drained: resume it with `gpu node resume {node}`")
        left = {uuid: note for uuid, note in drains.items() if target not in (WHOLE_NODE, uuid)}
        self._ledger.set_drains(node, left, "resumed", f"{label} by {self._user}", time.time())
        self._fleet.pollers[node].outdate()

    @operation
    async def backup(self, path: str, overwrite: bool) -> None:
        await asyncio.to_thread(back_up, self._ledger_path, Path(path), overwrite)

    @operation
    async def shutdown(self) -> str:
        asyncio.get_running_loop().call_later(0.05, signal.raise_signal, signal.SIGTERM)  # after the reply
        return procs.identify(os.getpid())

    def _try_out(self, request: Request, snapshot: Snapshot) -> Wait:
        trial = Lease(self._ledger.newest_id + 1, "", self._user, replace(request, wait_s=None), time.time())
        return plan(replace(snapshot, leases=(*snapshot.leases, trial)), time.time()).waits[trial.id]

    def _enter(self, token: str, request: Request) -> Lease:
        lease = Lease(self._ledger.newest_id + 1, token, self._user, request, time.time())
        self._commit(Change(lease, "submitted"))
        return lease

    def _commit(self, change: Change) -> None:
        self._coordinator.commit([change], time.time())

    def _attend(self, lease: Lease) -> None:
        if lease.request.attended and not lease.ended and lease.id not in self._attended:
            self._attended.add(lease.id)
            self._coordinator.attend(lease.id)

    def _lease(self, lease_id: str | int) -> Lease:
        lease = self._ledger.lease(int(lease_id)) if re.fullmatch(r"[0-9]{1,18}", str(lease_id)) else None
        if lease is None:
            raise BadRequest(f"there is no lease {lease_id!r}: `gpu status` and `gpu history` list them")
        return lease

    async def _node(self, name: str) -> Node:
        snapshot = await readiness.settled(self._coordinator)
        if node := snapshot.node(name):
            return node
        raise BadRequest(f"there is no node {name!r}; the nodes are {commas(self._fleet.pollers)}")

    def _drain_target(self, node: Node, index: int | None) -> tuple[str, str]:
        if index is None:
            return WHOLE_NODE, node.name
        uuids = {gpu.index: gpu.uuid for gpu in node.gpus if gpu.uuid}
        if index not in uuids:
            raise BadRequest(f"{node.name} has no GPU {index}; it has {commas(uuids) or 'none that has been seen'}")
        return uuids[index], f"{node.name}:{index}"

    def _is_delivered(self, lease: Lease) -> bool:
        return all(order.token != lease.token for order in self._ledger.outbox.values())

    def _progress(self, lease: Lease) -> Json:
        """The part of a lease's situation that a waiting client wants to hear of."""
        wait = self._coordinator.waits.get(lease.id) if lease.state is State.QUEUED else None
        poller = self._fleet.pollers.get(lease.node or "")
        state, detail = poller.condition() if poller else (NodeState.ERROR, "it is not in the config")
        return {
            "state": lease.state,
            "attempt": lease.attempt,
            "blocked": wait.reason if wait and not wait.spots and lease.request.wait_s != 0 else None,
            "node_trouble": detail if lease.holding and state is not NodeState.UP else None,
        }

    def _tracking(self, lease: Lease) -> Json:
        node = self._coordinator.snapshot(time.time()).node(lease.node)
        return {
            "lease": lease_view(lease, self._coordinator.waits),
            "progress": self._progress(lease),
            "token": lease.token,
            "route": node and self._fleet.route(node.name),
            "needs_uuids": node is not None and steps.needs_uuids(node),
        }
