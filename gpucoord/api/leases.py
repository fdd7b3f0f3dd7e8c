"""The answers about leases. Scripts depend on LeaseView: add to it, and change nothing.

Moments are in ISO 8601, and what is unknown is None. A coordinator of protocol 7 leaves out the NotRequired keys.
"""

from typing import Any, NotRequired, TypedDict

from gpucoord.api.nodes import MaintenanceView, ProcessView, Route


class GpuSlot(TypedDict):
    node: str
    index: int | None
    uuid: str | None


class SweepView(TypedDict):
    members: int
    at_once: int | None
    states: dict[str, int]
    causes: NotRequired[dict[str, int]]  # how many members have failed with each cause


class IncidentView(ProcessView):
    kind: str
    node: str
    index: int
    detail: str


class UsageView(TypedDict):
    """What a lease uses. CPUs and RAM are added up over its nodes. GPU memory is that of its fullest GPU."""

    cpus: float | None  # this and the next are the latest reading, while the lease runs
    memory_mib: int | None
    peak_gpu_memory_mib: int | None
    mean_gpu_memory_mib: int | None
    peak_gpu_utilization_pct: int | None
    mean_gpu_utilization_pct: int | None
    peak_cpus: float | None
    mean_cpus: float | None
    peak_memory_mib: int | None
    mean_memory_mib: int | None
    gpus_used: int | None  # how many of its GPUs had work of its own at some time
    starved_pct: int | None  # for how much of its time its GPUs were mostly idle while its CPUs were full
    measured_s: float  # how much of its run these figures cover


class UsageSeries(TypedDict):
    """One value for each step from `since` on: the peak for memory, the mean otherwise, and None in a gap."""

    since: str
    until: str
    step_s: float
    gpu_utilization_pct: list[float | None]
    gpu_memory_mib: list[float | None]
    cpus: list[float | None]
    memory_mib: list[float | None]


class UsageOverTime(TypedDict):
    usage: UsageView
    series: UsageSeries | None  # It is deleted once many other leases have ended.
    gpu_memory_total_mib: int | None  # of its largest GPU


class FailureView(TypedDict):
    cause: str  # a code, such as gpu_out_of_memory
    node: str | None  # where that happened
    line: NotRequired[str | None]  # the output behind it. The owner's own command fetches this from the node


class LeaseView(TypedDict):
    id: str
    user: str
    account: str
    state: str
    kind: str
    name: str | None
    note: str | None
    project: NotRequired[str | None]
    gpus: list[GpuSlot]
    gpu_count: int | None
    node_count: int
    type: str | None
    min_memory_mib: int | None
    share_mib: int | None
    cpus: NotRequired[int | None]  # this and the next are its --cpus and --mem, for each node
    memory_mib: NotRequired[int | None]
    nodes: NotRequired[list[str]]  # where it runs or ran, in the order of the ranks
    cpu_ids: NotRequired[dict[str, list[int]]]  # by node, the CPUs that --cpus gave it
    usage: NotRequired[UsageView | None]
    failure: NotRequired[FailureView | None]
    after: list[str]
    restart: bool
    restarts: int
    port: int | None  # the first of `ports`
    ports: NotRequired[list[int | None]]  # An automatic one is None until its owner's command has asked the node.
    snapshot: str | None  # this and the next are shown only to the lease's owner
    code_changed: str | None
    retry_of: NotRequired[str | None]
    member_of: str | None
    job_id: NotRequired[str]  # only for a member of an array from `gpu sbatch`: its $SLURM_JOB_ID
    in_booking: NotRequired[str | None]  # the booking in its --in
    booked_by: NotRequired[str | None]  # the admin who booked it with --for
    lent: NotRequired[list[GpuSlot]]  # those of a booking's `gpus` that its owner's other leases hold for now
    sweep: SweepView | None
    time_s: float | None
    strict: bool
    overtime: bool
    preemptible: bool
    max_time_s: dict[str, float]
    submitted_at: str | None
    booked_at: str | None
    started_at: str | None
    expires_at: str | None
    stop_at: str | None
    ended_at: str | None
    idle_since: NotRequired[str | None]  # since when all its GPUs have done nothing
    exit_code: int | None
    signal: int | None
    reason: str | None
    release_note: NotRequired[str | None]  # the --note of `gpu release`
    position: int | None
    tier: str | None
    eta: str | None
    reclaim: str | None
    reclaim_at: str | None
    gate_trouble: str | None
    incidents: list[IncidentView]


class MyLeases(TypedDict):
    live: list[LeaseView]
    last: LeaseView | None


class Progress(TypedDict):
    """The part of a lease's situation that wakes a waiting client when it changes."""

    state: str
    attempt: int
    is_false_start: bool  # it is stopping because one of its nodes could not start it
    reclaim_at: float | None
    blocked: str | None  # why it waits, unless it waits only for a fresh reading
    node_trouble: str | None
    troubled_node: str | None
    members: list[int] | None  # how many of a sweep's members are in each state
    news: NotRequired[str | None]  # that a node which it waits for has been removed
    missed: NotRequired[dict[str, str] | None]  # the state of each node of `Staging.missed` that may be reachable


class EarlierStart(TypedDict):
    attempt: int
    route: Route


class LeaseEvent(TypedDict):
    at: str
    kind: str
    detail: str | None


class Tracking(TypedDict):
    """A lease, and what a client needs to follow it and to find its files."""

    lease: LeaseView
    progress: Progress
    token: str
    route: Route | None  # to its first node
    routes: dict[str, Route]  # to its other nodes
    earlier: list[EarlierStart]
    events: list[LeaseEvent]  # what its owner has been told
    memory_total_mib: int | None  # of its first GPU
    needs_uuids: bool  # CUDA must be given UUIDs, because indexes cannot be trusted on that node
    is_mine: bool
    holder: NotRequired[str | None]
    other_login: str | None  # its owner's login on the node, if the caller has another account


class Extension(Tracking):
    delivered: bool  # its nodes have the new limit
    refusal: str | None  # why its end could not be moved, if it was only marked as still in use


class MaintenancePlan(TypedDict):
    replaced: list[MaintenanceView]  # earlier plans for some of the same time
    in_the_way: list[LeaseView]
    unleased: list[str]  # the work without a lease that is on those GPUs now


class Ahead(TypedDict):
    id: str
    user: str


class OfferView(TypedDict):
    flags: str
    node: str


class Advice(TypedDict):
    behind: list[Ahead]
    offers: list[OfferView]


class Preview(TypedDict):
    spots: list[list[GpuSlot]]  # where it would start now, best first
    nodes_with_room: NotRequired[list[str]]  # the nodes of those spots, which are empty lists with -g 0
    reason: str | None  # why it would wait
    candidates: dict[str, str | None]  # the nodes that are large enough, each with what is wrong with it now
    unread: NotRequired[list[str]]  # the nodes that have never been read, and so may be large enough too
    closed: dict[str, str]  # why the caller's jobs cannot start on some of those
    other_nodes: list[str]  # that could run it, if --on did not leave them out
    account: str | None
    empty_limit_s: float | None
    restart_limit: int
    no_show_s: float
    passed_limit: NotRequired[str | None]  # the limit on bookings that an admin's --for passes
    lease: NotRequired[LeaseView]  # this and the next come with `with_advice`, if the back end can tell
    offers: NotRequired[list[OfferView]]
    staged_at: NotRequired[Route]  # all nodes share the files of this place, so the job file goes only there
    strict_time_s: NotRequired[float]  # the back end stops it after this long, with or without --strict


class Retry(TypedDict):
    token: str  # of the job file that has the command
    request: dict[str, Any]  # as `model.request_json` reads it
    retried_as: list[str]  # the earlier retries that have taken over some of the work
    nothing_left: bool  # they have taken over all of it
    on: list[str]  # the retry's --on
    is_moved: bool  # whether that names other nodes than before, so that it leaves its files behind
    kept_on: list[str]  # the nodes that kept the job file, and first those that have the job's own files
    checked_on: list[str]  # the nodes where the job's directory was accepted when it was submitted
    own_disks: dict[str, str]  # as in `Staging`
