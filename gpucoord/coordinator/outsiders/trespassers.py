"""Having a trespasser told on their own terminal, once for each lease that they land on.

A member's own gate can always write there. For anybody else the coordinator's gate tries, and the node may refuse.
These orders are not in the outbox, because a notice that comes late or twice is worse than none.
"""

import asyncio
import contextlib
import math
import time

from gpucoord.common.errors import GpuError
from gpucoord.common.strings import printable
from gpucoord.common.units import MINUTE
from gpucoord.coordinator.fleet.node_events import NodeEvents
from gpucoord.coordinator.outsiders.status_files import free_indexes, public_holder
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.gate_orders import Change, Commit, Order
from gpucoord.model.snapshot import Node, Snapshot
from gpucoord.node_programs.common.json_types import Trespass
from gpucoord.resources.trespass import Incident, Trouble, account_of, find_incidents
from gpucoord.scheduler.placement.capacity import Capacity

TOLD = "trespasser_told"
QUIET_S = 30  # between two tries for one person, so that ranks which start one by one do not fill a screen
ANSWER_S, LOGIN_POLL_S = 30, 0.5
BROKEN_GATE_S = 30 * MINUTE  # After frequent refusals, fail2ban would shut the coordinator out of the node.
Person = tuple[str, str]  # a login and its node


class Trespassers:
    def __init__(self, ledger: Ledger, nodes: NodeEvents, commit: Commit) -> None:
        self._ledger, self._nodes, self._commit = ledger, nodes, commit
        self._tried: set[tuple[str, int | None, int]] = set()  # a node, a process that is still there, and a lease
        self._quiet_until: dict[Person, float] = {}
        self._broken_until: dict[Person, float] = {}
        self._tasks: dict[Person, asyncio.Task[None]] = {}

    def follow(self, snapshot: Snapshot, capacity: Capacity, is_public: bool) -> None:
        now, incidents = time.monotonic(), list(find_incidents(snapshot, capacity.now))
        self._tried &= set(map(_key, incidents))
        self._quiet_until = {person: until for person, until in self._quiet_until.items() if until > now}
        self._tasks = {person: task for person, task in self._tasks.items() if not task.done()}
        strays = {(each.node, each.process.pid) for each in incidents if each.kind is Trouble.WRONG_GPU}
        for person, theirs in self._untold(incidents).items():
            if node := snapshot.node(person[1]):
                is_stray = any((each.node, each.process.pid) in strays for each in theirs)
                free = free_indexes(node, snapshot.holders(), capacity)
                self._tasks[person] = asyncio.create_task(self._tell(person, theirs, node, free, is_public, is_stray))

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _untold(self, incidents: list[Incident]) -> dict[Person, list[Incident]]:
        found: dict[Person, list[Incident]] = {}
        for each in incidents:
            # The owner of a job that strays is told in its window. On its terminal, the notice would join its output.
            is_in_window = each.process.token is not None
            if each.kind is not Trouble.TRESPASS or is_in_window or not (each.process.user and each.process.pid):
                continue
            person = each.process.user, each.node
            if _key(each) in self._tried or person in self._quiet_until or person in self._tasks:
                continue
            self._tried.add(_key(each))
            # The ledger is asked, so that a restart of the coordinator repeats no notice.
            if all(event["detail"] != _detail(person) for event in self._ledger.events(each.lease.id, [TOLD])):
                found.setdefault(person, []).append(each)
        return found

    async def _tell(
        self, person: Person, incidents: list[Incident], node: Node, free: list[int], is_public: bool, is_stray: bool
    ) -> None:
        login, team = person[0], self._nodes.team
        account = account_of(login, node)
        is_member = node.access(account).login == login
        may_see = is_public or is_member
        holders = {each.index: each.lease for each in sorted(incidents, key=lambda each: each.index)}
        trespass = Trespass(
            node=node.name,
            login=login,
            pids=sorted({each.process.pid for each in incidents if each.process.pid}),
            gpus=[{"index": i, "holder": public_holder(lease) if may_see else None} for i, lease in holders.items()],
            free=free if may_see else [],
            address=None if is_member else self._nodes.greeting["address"],
            may_search=not is_stray,  # On a shared account, another terminal may be another person's.
        )
        order = Order(node.name, "tell_trespasser", "", 0, {"trespass": trespass})
        has_gate = is_member and any(gate for gate, _ in team.gates_of(account, [node.name]))
        is_told = (has_gate and await self._ask_their_gate(person, account, order)) or await self._ask_our_gate(order)
        self._quiet_until[person] = time.monotonic() + QUIET_S
        leases = filter(None, map(self._ledger.live.get, sorted({each.lease.id for each in incidents})))
        with contextlib.suppress(GpuError):
            if is_told:
                self._commit([Change(lease, TOLD, detail=_detail(person)) for lease in leases], time.time())

    async def _ask_our_gate(self, order: Order) -> bool:
        poller = self._nodes.fleet.pollers.get(order.node)
        return poller is not None and await poller.gate_client.try_once(order, ANSWER_S) is True

    async def _ask_their_gate(self, person: Person, account: str, order: Order) -> bool:
        """A gate of an earlier release refuses the order."""
        gates, deadline = self._nodes.gates, time.monotonic() + ANSWER_S
        if time.monotonic() < self._broken_until.get(person, -math.inf):
            return False
        while time.monotonic() < deadline and not gates.trouble(account, order.node):
            gates.want([(account, order.node)])
            if client := gates.connected_client(account, order.node):
                return await client.try_once(order, ANSWER_S) is True
            self._nodes.wake()
            await asyncio.sleep(LOGIN_POLL_S)
        self._broken_until[person] = time.monotonic() + BROKEN_GATE_S
        return False


def _key(incident: Incident) -> tuple[str, int | None, int]:
    return incident.node, incident.process.pid, incident.lease.id


def _detail(person: Person) -> str:
    return printable(" on ".join(person))
