"""The nodes: a poller for each, and their readings in the form that `plan` takes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Container, Iterable, Sequence
from typing import cast

from gpucoord.api.nodes import Route
from gpucoord.common.errors import GpuError
from gpucoord.common.strings import printable
from gpucoord.config.read import this_machine
from gpucoord.ledger.ledger import WHOLE_NODE, KnownNode, Ledger
from gpucoord.model.gate_orders import Order
from gpucoord.model.lease import State
from gpucoord.model.messages import Message, OutboxRow
from gpucoord.model.reading import GpuReading, HostReading
from gpucoord.model.settings import LOCAL, Policy, Settings
from gpucoord.model.snapshot import Gpu, GpuState, Node, NodeState
from gpucoord.node_programs.common import host
from gpucoord.nodes.poller import Poller, PollerHost, Sample
from gpucoord.notifications.rules import team_news
from gpucoord.resources import inventory
from gpucoord.resources.occupancy import judge

RETIRING = "no longer in the config; watched until its leases end"
TWIN = "it has a GPU of {0}: correct `ssh` in the config, or if the GPU has moved, run `gpu node remove {0}`"
FIRST_READING_S = 3  # how long an answer may wait for a reading
log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, ledger: Ledger, coordinator: PollerHost) -> None:
        self._ledger, self._coordinator = ledger, coordinator
        self._machine = host.location()["machine"], host.cluster_name()
        self._twins: dict[str, str] = {}  # for each node that is refused, the node whose GPUs it has too
        self._compared: list[tuple[str, float | None]] = []
        self.pollers: dict[str, Poller] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.before_reboot: set[tuple[int, int, str]] = set()  # a lease, its attempt, and the node that rebooted
        self.removed: set[str] = set()  # the nodes that have left the config, and that the ledger still has
        self._retiring: set[str] = set()
        self._judged: dict[str, tuple[Sample, object, tuple[Gpu, ...]]] = {}
        self._recorded: dict[str, Sample] = {}
        self._logged_state: dict[str, NodeState] = {}
        # This gives the outbox rows for a message. The coordinator sets it once it has a notifier.
        self.address: Callable[[Message, float], Sequence[OutboxRow]] = lambda message, now: ()

    def follow(self, settings: Settings, orders: Iterable[Order]) -> None:
        """Poll the nodes in the config, and those that have left it for as long as they have leases or `orders`."""
        specs = {spec.name: spec for spec in settings.nodes or (this_machine(),)}
        dropped = self.removed = self._ledger.nodes.keys() - specs.keys()
        with_orders = {order.node for order in orders}
        self._retiring = {name for name in dropped if self._is_still_needed(name, with_orders)}
        specs |= {name: self._ledger.nodes[name].spec for name in sorted(self._retiring)}
        for name, poller in list(self.pollers.items()):
            if specs.get(name) != poller.spec or poller.settings.timeout != settings.coordinator.timeout:
                if name not in specs:
                    poller.status_sender.send(None)
                self._tasks.pop(name).cancel()
                self._judged.pop(name, None)
                del self.pollers[name]
            elif poller.settings != settings.coordinator:
                poller.settings = settings.coordinator
                poller.reread()
        for name, spec in specs.items():
            if name not in self.pollers:
                self.pollers[name] = Poller(spec, settings.coordinator, self._coordinator)
                self._tasks[name] = asyncio.create_task(self.pollers[name].run())
        self.pollers = {name: self.pollers[name] for name in specs}

    def forget_removed(self) -> None:
        now = time.time()
        for name in self.removed - self._retiring:
            self._ledger.forget_node(name, self.address(team_news.of_removed_node(name, now), now))

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def check_term(self) -> None:
        for poller in self.pollers.values():
            poller.gate_client.repeat_notes()

    def is_this_machine(self, name: str) -> bool:
        if (poller := self.pollers.get(name)) and poller.facts:
            return (poller.facts["seat"]["machine"], poller.facts["cluster"]) == self._machine
        return bool(poller and poller.spec.ssh == LOCAL)

    def nodes(self, policy: Policy) -> tuple[Node, ...]:
        return tuple(self._node(name, poller, policy) for name, poller in self.pollers.items())

    def about_to_report(self) -> set[str]:
        """Return the nodes whose first reading, or first after a lease's end, is due. Slow nodes are left out."""
        return {name for name, poller in self.pollers.items() if _is_about_to_report(poller)}

    def record_changes(self) -> None:
        """Write to the ledger which nodes have changed their state, have rebooted, or have other GPUs now."""
        self._end_maintenance(time.time())
        for name, poller in self.pollers.items():
            state, detail = self._condition(poller)
            self._log_change(name, state, detail)
            if state is NodeState.UP and poller.sample and self._recorded.get(name) is not poller.sample:
                self._recorded[name] = poller.sample
                self._remember(poller, poller.sample)

    def route(self, name: str) -> Route:
        poller = self.pollers[name]
        return cast(Route, {**vars(poller.spec), **(poller.facts or {}), "is_slow": poller.is_slow})

    def _end_maintenance(self, now: float) -> None:
        for over in [each for each in self._ledger.maintenance if each.end <= now]:
            left = (each for each in self._ledger.maintenance if each != over)
            with contextlib.suppress(GpuError):  # It is no longer in force, whether or not this can be written.
                rows = self.address(team_news.of_ended_maintenance(over, now), now)
                detail = f"{over.target} after its maintenance"
                self._ledger.set_maintenance(left, over.node, "resumed", detail, now, rows)

    def _is_still_needed(self, name: str, with_orders: Container[str]) -> bool:
        if any(lease.holding and name in lease.nodes for lease in self._ledger.live.values()):
            return True
        reachable = name in self.pollers and self.pollers[name].condition()[0] is NodeState.UP
        has_job_files = any(name in lease.staging.files_on for lease in self._ledger.live.values())
        return reachable and (has_job_files or name in with_orders)

    def _condition(self, poller: Poller) -> tuple[NodeState, str | None]:
        state, detail = poller.condition()
        if state is NodeState.UP and (twin := self._twin_of(poller.spec.name)):
            return NodeState.ERROR, TWIN.format(twin)
        return state, detail

    def _twin_of(self, name: str) -> str | None:
        """A node that is leaving the config grants nothing, so its GPUs may have a new name already."""
        pollers = [poller for other, poller in self.pollers.items() if other not in self._retiring]
        compared = [(each.spec.name, each.sample.taken if each.sample else None) for each in pollers]
        if compared != self._compared:
            read = {each.spec.name: each.sample.reading.gpus if each.sample else None for each in pollers}
            known = {other: node.gpus for other, node in self._ledger.nodes.items()}
            self._twins, self._compared = inventory.twins(read, known), compared
        return self._twins.get(name)

    def _node(self, name: str, poller: Poller, policy: Policy) -> Node:
        state, detail = self._condition(poller)
        now, retiring = time.time(), {WHOLE_NODE: RETIRING} if name in self._retiring else {}
        drains = self._ledger.drains_at(name, now) | retiring
        sample = poller.sample
        host = sample.reading.host if sample else HostReading()
        if state is NodeState.UP and sample:
            gpus = self._judge(poller, sample, policy, drains)
            if WHOLE_NODE in drains:
                state, detail = NodeState.DRAINED, drains[WHOLE_NODE]
        else:
            known = self._ledger.nodes.get(name)
            host = HostReading(host.cores, memory_total_mib=host.memory_total_mib)
            gpus = tuple(Gpu(gpu, GpuState.UNKNOWN) for gpu in (known.gpus if known else ()))
        return Node(
            name,
            state,
            gpus,
            detail,
            has_tmux=poller.facts is None or poller.facts["tmux"],
            age_s=time.monotonic() - sample.taken if sample else None,
            newest_lease_seen=sample.newest_lease_seen if sample else 0,
            outdated=poller.outdated,
            lagging=poller.lagging,
            maintenance=tuple(each for each in self._ledger.maintenance if each.node == name and now < each.end),
            lasting_drains=self._ledger.drains.get(name, {}) | retiring,
            host=host,
        )

    def _judge(self, poller: Poller, sample: Sample, policy: Policy, drains: dict[str, str]) -> tuple[Gpu, ...]:
        """Return the state of each GPU in the sample. It is cached, because most snapshots see no new sample."""
        name = poller.spec.name
        if (cached := self._judged.get(name)) and cached[0] is sample and cached[1] == (policy, drains):
            return cached[2]
        readings = self._readings(poller, sample)
        drained = {gpu.index: drains.get(gpu.uuid or "") or drains.get(WHOLE_NODE) for gpu in readings}
        gpus = tuple(
            judge(gpu, policy, drained[gpu.index] or drained[gpu.index if gpu.parent is None else gpu.parent])
            for gpu in readings
        )
        self._judged[name] = (sample, (policy, drains), gpus)
        return gpus

    def _readings(self, poller: Poller, sample: Sample) -> tuple[GpuReading, ...]:
        known = self._ledger.nodes.get(poller.spec.name)
        is_same_boot = known and known.boot_id == self.route(poller.spec.name)["boot_id"]
        return inventory.reconcile(sample.reading.gpus, known.gpus if known and is_same_boot else ())

    def _remember(self, poller: Poller, sample: Sample) -> None:
        name = poller.spec.name
        known, boot_id = self._ledger.nodes.get(name), self.route(name)["boot_id"]
        if known and known.boot_id != boot_id:
            running = (lease for lease in self._ledger.live.values() if lease.state in (State.RUNNING, State.STOPPING))
            self.before_reboot |= {(lease.id, lease.attempt, name) for lease in running if name in lease.nodes}
        current = KnownNode(poller.spec, boot_id, tuple(map(inventory.identity, self._readings(poller, sample))))
        if current != known:
            with contextlib.suppress(GpuError):  # This is tried again with the next reading.
                self._ledger.remember_node(current)

    def _log_change(self, name: str, state: NodeState, detail: str | None) -> None:
        if self._logged_state.get(name, NodeState.CONNECTING) is not state:
            self._logged_state[name] = state
            log.info("node %s: %s %s", name, state, printable(detail or ""))
            with contextlib.suppress(GpuError):
                self._ledger.log_event(name, f"node_{state}", detail, time.time())


def _is_about_to_report(poller: Poller) -> bool:
    state = poller.condition()[0]
    if state is NodeState.CONNECTING:
        return time.monotonic() - poller.created < FIRST_READING_S
    return state is NodeState.UP and poller.outdated and not poller.lagging
