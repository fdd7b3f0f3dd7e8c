"""Everything that `plan` knows."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from gpucoord.model.gate_orders import Report
from gpucoord.model.lease import Lease
from gpucoord.model.maintenance import Maintenance
from gpucoord.model.reading import GpuReading, HostReading, Process
from gpucoord.model.settings import Policy, Quotas
from gpucoord.model.sweep import Tally
from gpucoord.model.team import Boost
from gpucoord.model.use.past_use import History


class NodeState(StrEnum):
    UP = "up"
    CONNECTING = "connecting"
    UNREACHABLE = "unreachable"
    ERROR = "error"
    DRAINED = "drained"


class GpuState(StrEnum):
    FREE = "free"
    LEASED = "leased"
    UNLEASED = "unleased"
    UNHEALTHY = "unhealthy"
    DRAINED = "drained"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Gpu:
    """A GPU as its reading shows it, without regard to leases. So `state` is never LEASED."""

    reading: GpuReading
    state: GpuState
    detail: str | None = None
    work: tuple[Process, ...] = ()
    empty: bool = False  # it was seen to have no work on it
    in_service: bool = False  # it could be granted once it is empty and has no lease
    desktop: bool = False
    drained: str | None = None  # who drained it and why, whatever its state

    @property
    def index(self) -> int:
        return self.reading.index

    @cached_property
    def uuid(self) -> str:
        return self.reading.uuid or ""


@dataclass(frozen=True)
class Access:
    """Whether one account can start work on one node."""

    login: str | None = None  # the account's name on the node
    closed: str | None = None  # why nothing can be started there as that account
    connected: bool = True  # whether its gate is ready for an order
    set_aside: str | None = None  # why its last start there failed, during the pause before the next try


NO_KNOWN_PROBLEM = Access()


@dataclass(frozen=True)
class Node:
    name: str
    state: NodeState
    gpus: tuple[Gpu, ...]
    detail: str | None = None
    has_tmux: bool = True
    team: Mapping[str, Access] = field(default_factory=dict)  # by account
    age_s: float | None = None  # the age of its reading
    newest_lease_seen: int = 0  # the id of the newest lease when that reading was asked for
    outdated: bool = False  # a lease on it has ended since then
    lagging: bool = False  # its next reading is late
    maintenance: tuple[Maintenance, ...] = ()  # in force or planned, soonest first
    lasting_drains: Container[str] = ()  # the UUIDs that are drained with no end; an empty string is the whole node
    host: HostReading = field(default_factory=HostReading)  # without a current reading, it has only the node's size
    unrecorded: tuple[Lease, ...] = ()  # what an earlier coordinator has started here, and the ledger cannot take in

    @property
    def is_read(self) -> bool:
        """Whether the node answers with readings. A drained node does, though it takes no new work."""
        return self.state in (NodeState.UP, NodeState.DRAINED)

    def access(self, account: str) -> Access:
        return self.team.get(account, NO_KNOWN_PROBLEM)

    def maintenance_of(self, gpu: Gpu) -> list[Maintenance]:
        targets = self._drain_targets(gpu)
        return [each for each in self.maintenance if each.uuid in targets]

    def is_only_in_maintenance(self, gpu: Gpu, now: float) -> bool:
        """Whether the GPU is out of service now, and should come back when its maintenance ends."""
        has_other_cause = gpu.reading.fault or any(each in self.lasting_drains for each in self._drain_targets(gpu))
        return not has_other_cause and any(each.is_in_force(now) for each in self.maintenance_of(gpu))

    def _drain_targets(self, gpu: Gpu) -> list[str]:
        return ["", gpu.uuid, *(each.uuid for each in self.gpus if each.index == gpu.reading.parent)]

    @cached_property
    def whole_gpus(self) -> list[Gpu]:
        """The GPUs that MIG has not split."""
        return [gpu for gpu in self.devices if gpu.reading.parent is None]

    @cached_property
    def devices(self) -> list[Gpu]:
        """Everything that can be leased: whole GPUs and MIG instances."""
        return [gpu for gpu in self.gpus if gpu.reading.mig_instances is None]

    @cached_property
    def is_uniform(self) -> bool:
        """Whether all its GPUs have the same model and the same links, so that the choice does not matter."""
        readings = [gpu.reading for gpu in self.devices]
        links = {link for reading in readings for link in reading.links} - {"X"}
        return len(links) <= 1 and len({each.name for each in readings}) <= 1 and self.devices == self.whole_gpus

    @cached_property
    def is_in_service(self) -> bool:
        return all(gpu.in_service for gpu in self.devices)

    @cached_property
    def free_gpus(self) -> list[Gpu]:
        """The GPUs that read as free. Those that run a desktop come last."""
        return sorted((gpu for gpu in self.devices if gpu.state is GpuState.FREE), key=lambda gpu: gpu.desktop)

    @cached_property
    def working_gpus(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.work]


@dataclass(frozen=True)
class Snapshot:
    nodes: tuple[Node, ...]
    leases: tuple[Lease, ...]  # the leases that have not ended, oldest first
    policy: Policy = field(default_factory=Policy)
    reports: Mapping[str, Report] = field(default_factory=dict)  # the latest, by `Lease.report_key`
    empty_since: Mapping[int, float] = field(default_factory=dict)  # leases with nothing on their GPUs
    quiet_since: Mapping[int, float] = field(default_factory=dict)  # leases whose processes leave their GPUs idle
    freed_at: Mapping[str, float] = field(default_factory=dict)  # when each GPU's last lease ended, by UUID
    deserted: Mapping[int, float] = field(default_factory=dict)  # when to withdraw each request whose client left
    holds: Mapping[int, float] = field(default_factory=dict)  # from the last plan: when each held request is due
    cleared_for: Container[int] = ()  # the last plan's `cleared_for`
    quotas: Quotas = field(default_factory=Quotas)
    boosts: tuple[Boost, ...] = ()
    history: History = field(default_factory=History)
    tallies: Mapping[int, Tally] = field(default_factory=dict)  # by the id of each sweep that has not ended
    hand_habits: Mapping[str, int] = field(default_factory=dict)  # by UUID, how often work is started there by hand
    stops_overtime: bool = True  # a replay of a trace cannot stop a job early

    def node(self, name: str | None) -> Node | None:
        return next((node for node in self.nodes if node.name == name), None)

    def open_bookings(self, now: float) -> dict[int, Lease]:
        return {each.id: each for each in self.leases if each.request.start_at and each.is_open_booking(now)}

    def holders(self) -> dict[str, list[Lease]]:
        """Return the leases on each GPU, by UUID. Only leases with --share are ever on a GPU together."""
        found: dict[str, list[Lease]] = {}
        for lease in self.leases:
            for slot in lease.held_gpus:
                found.setdefault(slot.uuid, []).append(lease)
        return found
