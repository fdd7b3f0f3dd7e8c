"""The answers about the whole cluster. Scripts depend on Status: add to it, and change nothing."""

from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from gpucoord.api.leases import LeaseView
from gpucoord.api.nodes import NodeView


class Greeting(TypedDict):
    """The first line that the coordinator sends on each connection."""

    version: str
    id: str  # of its ledger
    address: str
    protocol: int
    oldest_client: int
    term: NotRequired[int]  # higher after each take-over
    relayed: NotRequired[bool]


class CoordinatorView(TypedDict):
    address: str
    pid: int | None
    ledger: str | None
    version: str
    config: str  # empty for somebody who has not joined
    problems: list[str]


class CopyView(TypedDict):
    node: str
    age_s: float | None  # None until the copy is whole
    problem: str | None


class LostJobView(TypedDict):
    owner: str
    submitted_at: str


class Losses(TypedDict):
    """What a coordinator that started from a backup or a copy may lack."""

    since: float | None
    jobs: list[LostJobView]
    unasked: list[str]  # the nodes that have not said what was started on them


class Standby(TypedDict):
    wanted: int  # how many copies there should be
    copies: list[CopyView]
    losses: Losses


class You(TypedDict):
    account: str
    user: str
    admin: bool
    is_visitor: NotRequired[bool]  # Only somebody who has not joined has this. Names and notes are then left out.


class ShareView(TypedDict):
    user: str
    gpu_hours: float
    weight: NotRequired[float]  # this and the rest are left out for somebody who neither holds nor waits for GPUs
    used: NotRequired[float]
    entitled: NotRequired[float]


class BoostView(TypedDict):
    user: str
    until: str
    by: str
    note: str | None


class Status(TypedDict):
    coordinator: CoordinatorView
    you: You
    contended: bool
    contended_since: str | None
    shares: list[ShareView]
    boosts: list[BoostView]
    nodes: list[NodeView]
    leases: list[LeaseView]


class WatchedCluster(TypedDict):
    address: str
    problems: list[str]
    contended_since: str | None
    nodes: list[str]


class Watcher(You):
    name: str  # as the owner of a lease is written


class WatchedNode(NodeView):
    stale_since: str | None
    drains: list[int]  # the GPUs that are drained one by one
    is_drained: bool


class WatchedLease(LeaseView):
    expected_gpus: list[str]  # UUIDs, for a lease that waits. Protocol 7 leaves this out for the others.
    expected_end: str | None


class EventLease(TypedDict):
    id: str
    owner: str
    name: str
    gpu_count: int
    exit_code: int | None


class WatchedEvent(TypedDict):
    id: int
    kind: str
    at: str
    node: str | None
    detail: str | None
    lease: EventLease | None


Utilization = dict[str, list[int | None]]  # by GPU index, a reading every few seconds
# The keys of these types are "about", "you", "node NAME", "trails NAME", "lease ID", "shares", "boosts" and "events".
Part = (
    WatchedCluster
    | Watcher
    | WatchedNode
    | Utilization
    | WatchedLease
    | list[ShareView]
    | list[BoostView]
    | list[WatchedEvent]
)


class Changes(TypedDict):
    changed: dict[str, Part]
    removed: list[str]


class Soonest(TypedDict):
    gpus: int
    now: bool
    eta: str | None


class Notice(TypedDict):
    event: str
    at: str
    text: str
    command: str


class HookView(TypedDict):
    hook: str
    problem: str | None
    fix: str | None
    waiting: int
    lost: int


class SlackAccount(TypedDict):
    id: str
    name: str


class GpuHardware(TypedDict):
    index: int
    name: str | None
    minor: int | None
    is_split: bool


class Hardware(TypedDict):
    hostname: str | None
    cpus: int | None
    memory_mib: int | None
    gpus: list[GpuHardware]


class Rules(TypedDict):
    sizes: dict[str, int]  # GPUs by node
    policy: dict[str, Any]  # `msgspec.convert` turns this and the next into the types of `model.settings`
    quotas: dict[str, Any]
    hardware: dict[str, Hardware]
    accounts: list[str]
    admins: list[str]


Level = Literal["ok", "warning", "problem"]


class Finding(NamedTuple):
    """One line of `gpu doctor`."""

    level: Level
    subject: str
    text: str
    fix: str | None = None
