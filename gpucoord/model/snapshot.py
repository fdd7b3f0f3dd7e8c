"""Everything that `plan` knows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

from gpucoord.model.lease import Lease
from gpucoord.model.orders import Report
from gpucoord.model.reading import GpuReading, Process
from gpucoord.model.settings import Policy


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
    """A GPU as its reading alone shows it. Leases are laid over this, so `state` is never LEASED."""

    reading: GpuReading
    state: GpuState
    detail: str | None = None
    work: tuple[Process, ...] = ()
    empty: bool = False  # seen to have nobody's work on it
    in_service: bool = False  # could be granted once it is empty and has no lease
    desktop: bool = False
    drained: str | None = None  # by whom and why, whatever its state

    @property
    def index(self) -> int:
        return self.reading.index

    @property
    def uuid(self) -> str:
        return self.reading.uuid or ""


@dataclass(frozen=True)
class Access:
    """How one account stands with one node."""

    login: str | None = None  # its name there
    closed: str | None = None  # why nothing can be started there as that account
    connected: bool = True  # whether its gate is ready for an order


@dataclass(frozen=True)
class Node:
    name: str
    state: NodeState
    gpus: tuple[Gpu, ...]
    detail: str | None = None
    has_tmux: bool = True
    team: Mapping[str, Access] = field(default_factory=dict)  # by account
    access: Access = Access()  # of the account that it is seen by
    age_s: float | None = None  # since its reading arrived
    newest_lease_seen: int = 0  # the newest lease there was when that reading was asked for
    outdated: bool = False  # a lease on it has ended since then
    lagging: bool = False  # it is being slow with the next one

    def seen_by(self, account: str) -> Self:
        return replace(self, access=self.team.get(account, Access()))


@dataclass(frozen=True)
class Snapshot:
    nodes: tuple[Node, ...]
    leases: tuple[Lease, ...]  # those that have not ended, oldest first
    policy: Policy = field(default_factory=Policy)
    reports: Mapping[str, Report] = field(default_factory=dict)  # the latest, by token
    empty_since: Mapping[int, float] = field(default_factory=dict)  # leases with nothing on their GPUs
    deserted: Mapping[int, float] = field(default_factory=dict)  # requests without their client: when to give up

    def node(self, name: str | None) -> Node | None:
        return next((node for node in self.nodes if node.name == name), None)

    def nodes_for(self, account: str) -> tuple[Node, ...]:
        return tuple(node.seen_by(account) for node in self.nodes)

    def holders(self) -> dict[str, Lease]:
        """Who holds each GPU, by UUID."""
        return {slot.uuid: lease for lease in self.leases if lease.holding for slot in lease.gpus}
