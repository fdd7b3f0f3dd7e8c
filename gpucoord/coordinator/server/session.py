"""One connected client: who it is, what it is allowed to do, and the readings that its answers wait for."""

import shlex
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpucoord.api.cluster import Part
from gpucoord.common.errors import BadRequest, NotYours
from gpucoord.coordinator import lease_lookup
from gpucoord.coordinator.cycle import Coordinator
from gpucoord.coordinator.fleet.pollers import FIRST_READING_S
from gpucoord.coordinator.fleet.team import Origin
from gpucoord.coordinator.job_retries import Retry
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Lease
from gpucoord.model.messages import Message, OutboxRow
from gpucoord.model.needs import LONGEST_LABEL
from gpucoord.model.snapshot import Node, NodeState, Snapshot
from gpucoord.model.team import Caller
from gpucoord.resources.feasibility import allowed, candidates, has_enough_nodes
from gpucoord.scheduler.admission import check_possible

STOPPING = "the coordinator is stopping: try again when it is back"


def check_note(note: str | None) -> None:
    if len(note or "") > LONGEST_LABEL:
        raise BadRequest(f"--note must be at most {LONGEST_LABEL} characters: shorten it")


class Undelivered(NamedTuple):
    node: str
    refusal: str | None  # None if the node did not answer in time


class Session:
    def __init__(self, coordinator: Coordinator, origin: Origin) -> None:
        self.coordinator, self.origin = coordinator, origin
        self.ledger, self.fleet, self.team = coordinator.ledger, coordinator.fleet, coordinator.team
        self.gpu_user: object = None  # as the latest request gave it
        self.invitation: str | None = None
        self.will_return = False  # only its link has broken, so it will connect again
        self.watched: dict[str, Part] = {}  # the parts of the cluster that it has been sent
        self.retry: Retry | None = None  # what its next submission runs again
        self._attended: set[int] = set()
        self._staging: tuple[str, str, list[str]] | None = None  # a token, its account, and the nodes

    def close(self) -> None:
        self.team.invitations.pop(self.invitation or "", None)
        for lease_id in self._attended:
            self.coordinator.waiting_clients.desert(lease_id, self.will_return)
        self._end_staging()

    def begin_staging(self, token: str, nodes: list[str]) -> None:
        """Note that the client is about to leave a job file on these nodes. Without a lease, those are removed."""
        if not self._staging or self._staging[0] != token:
            self._end_staging()
            self._staging = token, self.caller().account, nodes
            self.coordinator.job_file_cleanup.being_staged.add(token)

    def _end_staging(self) -> None:
        if self._staging:
            self.coordinator.job_file_cleanup.client_left(*self._staging)

    def caller(self) -> Caller:
        """Work out who is calling. This is done for each request, so that an edit of `admins` applies at once."""
        self.coordinator.follow_config()
        return self.team.identify(self.origin, self.gpu_user)

    def member(self) -> Caller:
        caller = self.caller()
        if caller.account not in self.team.accounts:
            raise NotYours(f"{caller.account} has not joined: run `{self.team.join_line}`")
        return caller

    def admin(self, action: str) -> Caller:
        caller = self.caller()
        if not caller.is_admin:
            raise NotYours(f"only an admin may {action}: ask {self.team.owner}")
        return caller

    def require_owner(self, action: str) -> None:
        """Refuse everybody but the coordinator's own account, on its own machine."""
        if self.origin != Origin(self.team.own_login):
            raise NotYours(f"only {self.coordinator.greeting['address']} may {action}")

    def rows_for(self, *news: Message) -> list[OutboxRow]:
        """Return the outbox rows to write together with the change that this news is about."""
        return [row for message in news for row in self.coordinator.notifier.address(message, message.at)]

    def lease(self, label: str) -> Lease:
        return lease_lookup.find(self.ledger, label)

    def managed_lease(self, label: str) -> Lease:
        lease, caller = self.lease(label), self.caller()
        if caller.may_manage(lease):
            return lease
        if caller.account != lease.account:
            raise NotYours(
                f"lease {lease.label} is {lease.owner}'s, and you are no admin: ask them, or {self.team.owner}"
            )
        fix = "unset GPU_USER" if lease.user == lease.account else f"export GPU_USER={shlex.quote(lease.user)}"
        raise NotYours(f"lease {lease.label} is {lease.owner}'s, and you are {caller.name}. If that is you too: {fix}")

    def attend(self, lease: Lease) -> None:
        if lease.request.attended and not lease.ended and lease.id not in self._attended:
            self._attended.add(lease.id)
            self.coordinator.waiting_clients.attend(lease.id)

    def live_members(self, sweep: Lease) -> list[Lease]:
        return [lease for lease in self.ledger.live.values() if lease.sweep == sweep.id]

    async def deliver_now(self, changes: Sequence[Change]) -> list[Undelivered]:
        """Commit the changes, and wait for their orders. One that came hours late would surprise, so it is dropped."""
        coordinator, outbox = self.coordinator, self.ledger.outbox
        earlier, refusals = set(outbox), coordinator.node_events.refusals
        coordinator.commit(changes, time.time())
        nodes = {order_id: order.node for order_id, order in outbox.items() if order_id not in earlier}
        refusals.update(dict.fromkeys(nodes))
        undelivered = []
        try:
            patience = coordinator.config.settings.coordinator.timeout
            await coordinator.until(lambda: nodes.keys().isdisjoint(self.ledger.outbox), patience)
        finally:
            for order_id, node in nodes.items():
                if refusal := refusals.pop(order_id):
                    undelivered.append(Undelivered(node, refusal))
                elif order_id in self.ledger.outbox:
                    self.ledger.delivered(order_id)
                    undelivered.append(Undelivered(node, None))
        return undelivered

    async def settled_snapshot(self) -> Snapshot:
        """Wait briefly for the readings that are on their way, so that an answer is not out of date as it is given."""
        awaited = self.fleet.about_to_report()
        await self.coordinator.until(lambda: awaited.isdisjoint(self.fleet.about_to_report()), FIRST_READING_S)
        return self.coordinator.snapshot(time.time())

    async def snapshot_for(self, lease: Lease) -> Snapshot:
        """Return a snapshot once new nodes have been read, and refuse the request if no node could ever meet it."""
        coordinator = self.coordinator

        def can_tell(nodes: Sequence[Node]) -> bool:
            if not (connecting := {node.name for node in allowed(lease, nodes) if node.state is NodeState.CONNECTING}):
                return True
            up = [node for node in candidates(lease, nodes) if node.state is NodeState.UP]
            return has_enough_nodes(lease.needs, up) and connecting.isdisjoint(self.fleet.about_to_report())

        snapshot = coordinator.snapshot(time.time())
        if not can_tell(snapshot.nodes):
            patience = 3 * coordinator.config.settings.coordinator.timeout
            await coordinator.until(lambda: can_tell(coordinator.snapshot(time.time()).nodes), patience)
            snapshot = coordinator.snapshot(time.time())
        check_possible(lease, snapshot.nodes)
        return snapshot
