"""A lease, and every step it can take. Each step returns a new lease."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

from gpucoord.common.strings import full_name
from gpucoord.common.units import LONGEST_S
from gpucoord.model.failure import Cause
from gpucoord.model.needs import Needs
from gpucoord.model.request import Admission, Kind, Request, Staging

LABEL = r"([0-9]{1,18})(?:\.([0-9]{1,9}))?"  # a lease's id, or a sweep's id and a member's number
TOKEN = r"[0-9a-f]{32}"


class State(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    COMPLETED = "completed"
    FAILED = "failed"
    RELEASED = "released"
    EXPIRED = "expired"
    LOST = "lost"


ENDED = frozenset({State.COMPLETED, State.FAILED, State.RELEASED, State.EXPIRED, State.LOST})
HOLDING = frozenset({State.STARTING, State.RUNNING, State.STOPPING})
NEXT_STATES: dict[State, frozenset[State]] = {
    State.QUEUED: ENDED - {State.LOST} | {State.STARTING, State.RUNNING},
    State.STARTING: ENDED | {State.QUEUED, State.RUNNING, State.STOPPING},
    State.RUNNING: ENDED | {State.STOPPING},
    State.STOPPING: ENDED | {State.QUEUED},
} | dict.fromkeys(ENDED, frozenset())


class Outcome(StrEnum):
    """What a node reports about one start of a lease."""

    RUNNING = "running"
    EXITED = "exited"  # it ended by itself
    STOPPED = "stopped"  # somebody asked it to stop
    PREEMPTED = "preempted"  # it was asked to stop, and may be started again
    REQUEUED = "requeued"  # it was stopped so that it goes back to the queue
    TIMED_OUT = "timed_out"  # its supervisor stopped it, under --strict or max_time
    UNSTARTED = "unstarted"  # the order never arrived, and can no longer take effect
    BROKEN = "broken"  # it could not be started
    LOST = "lost"


class Reclaim(StrEnum):
    """The only grounds on which GPUs are taken back, least harmful first."""

    IDLE = "idle"
    PREEMPTIBLE = "preemptible"
    OVERTIME = "overtime"


# What a lease's fields go back to before it starts again.
BEFORE_A_START: dict[str, Any] = {"gpus": (), "cpus": (), "vacated": (), "lent": (), "overtime": False}
BEFORE_A_START |= dict.fromkeys(
    ("started_at", "counted_from", "expires_at", "rendezvous_port", "reclaim", "reclaim_at")
)
BEFORE_A_START |= dict.fromkeys(("reason", "failure", "exit_code", "signal", "released_by", "release_note"))
BEFORE_A_START |= dict.fromkeys(("cause", "cause_node"))


class IllegalStep(Exception):
    """A lease was asked to take a step that its state does not allow. This is always a bug."""


@dataclass(frozen=True)
class Slot:
    """One granted GPU. The UUID identifies it; the index is the one it had at the grant."""

    node: str
    index: int
    uuid: str


@dataclass(frozen=True)
class CpuSlot:
    """The CPUs that a lease has on one node. A lease with no GPU has such a slot even without --cpus."""

    node: str
    ids: tuple[int, ...] = ()


class _WithCache:
    """Adds a `__dict__` for cached properties only. With the fields in it too, planning takes twice as long."""


@dataclass(frozen=True, slots=True)
class Lease(_WithCache):
    id: int
    token: str  # names its files on nodes, because ids repeat after a restore
    account: str  # the account that owns it, and that it runs as
    user: str  # the person, where several share that account
    request: Request
    submitted_at: float
    staging: Staging = field(default_factory=Staging)
    admission: Admission = field(default_factory=Admission)
    state: State = State.QUEUED
    gpus: tuple[Slot, ...] = ()
    cpus: tuple[CpuSlot, ...] = ()
    attempt: int = 0  # counts grants, so that a late order for an earlier one starts nothing
    started_at: float | None = None
    expires_at: float | None = None
    kept_until: float | None = None  # a reservation is not given up as empty before this
    overtime: bool = False
    ended_at: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    reason: str | None = None
    reclaim: Reclaim | None = None  # its GPUs are being taken back
    reclaim_at: float | None = None  # when they are taken back, as its owner was warned
    shown_up: bool = False  # whether a booking has been used
    batch: int | None = None  # the id of the first of the jobs that it was submitted with
    sweep: int | None = None  # the id of the sweep that it is a member of
    member: int | None = None
    gpu_fraction: float = 1.0  # how much of each GPU it counts as, less for --share or MIG; a guess until the grant
    eligible_at: float | None = None  # when it joins the queue, after --after or the pause before a restart
    restarts: int = 0  # how many times in a row it has been restarted
    failure: Outcome | None = None  # what went wrong on a node or a GPU, if that is why it is stopping
    vacated: tuple[str, ...] = ()  # the nodes that it has given back, while another has yet to answer
    rendezvous_port: int | None = None
    code_changed: str | None = None  # what was modified while it waited
    retry_of: int | None = None  # the job or sweep that it runs again
    released_by: str | None = None  # the person who asked for its end
    release_note: str | None = None  # the reason that they gave
    lent: tuple[str, ...] = ()  # the UUIDs of a booking's GPUs that its owner's other leases hold for now
    counted_from: float | None = None  # when its number of GPUs last changed; its use before that is in the ledger
    cause: Cause | None = None  # why the job has failed, if its node can tell
    cause_node: str | None = None

    @cached_property
    def label(self) -> str:
        """The id that people see. For a sweep's member, `id` is used only in the ledger."""
        return str(self.id) if self.sweep is None else f"{self.sweep}.{self.member}"

    @property
    def is_sweep(self) -> bool:
        """A sweep represents its members and holds no GPUs, so its state stays `queued` until it ends."""
        return self.request.members is not None

    @cached_property
    def owner(self) -> str:
        return full_name(self.account, self.user)

    @property
    def title(self) -> str:
        return f"lease {self.label} ({self.owner})"

    @cached_property
    def needs(self) -> Needs:
        return self.request.needs

    @cached_property
    def listed_nodes(self) -> tuple[str, ...]:
        """The nodes that its staging or its --on limits it to. It is empty if neither does."""
        return self.staging.nodes or self.request.on

    @property
    def recipe_nodes(self) -> tuple[str, ...]:
        """The nodes that keep the job's command once it has ended.

        Most jobs complete and never run again, so only the nodes that have their logs keep a copy of those.
        """
        if self.request.kind is not Kind.JOB:
            return ()
        return self.nodes if self.state is State.COMPLETED and self.nodes else self.staging.files_on

    @cached_property
    def ruled_out(self) -> dict[str, str]:
        return self.staging.ruled_out | self.admission.ruled_out

    def may_use(self, node: str) -> bool:
        return (not self.listed_nodes or node in self.listed_nodes) and node not in self.admission.ruled_out

    @cached_property
    def placement_key(self) -> tuple[object, ...]:
        """Everything that decides which GPUs the lease could ever have. Its account comes first."""
        # This is a plain tuple because `plan` hashes it many times, and a record does that slowly.
        needs = tuple(getattr(self.needs, name) for name in Needs.__annotations__)
        where = self.listed_nodes, *self.admission.ruled_out
        return self.account, self.request.kind, needs, where, self.request.preemptible

    @cached_property
    def amount(self) -> float:
        """How many GPUs the lease counts as, for fair share and caps."""
        return (self.needs.size - len(self.lent)) * self.gpu_fraction

    @cached_property
    def work_key(self) -> tuple[object, ...]:
        """Leases with the same key are the same work again: they run about as long, and wait in order."""
        return self.owner, self.request.kind, self.needs.size, self.request.time_s, self.request.name

    @cached_property
    def subqueue_key(self) -> tuple[object, ...]:
        """Among the requests with the same key, none can start before the oldest."""
        return *self.placement_key, *self.work_key, self.id if self.request.start_at else self.request.booking

    @property
    def waiting_since(self) -> float:
        return self.request.start_at or self.eligible_at or self.submitted_at

    @property
    def awaits_others(self) -> bool:
        return bool(self.request.after) and self.eligible_at is None

    @cached_property
    def joins_queue_at(self) -> float:
        """A request with --in waits for its booking, and so is not in the queue."""
        return math.inf if self.request.booking else self.may_start_at

    @property
    def may_start_at(self) -> float:
        return math.inf if self.is_sweep or self.awaits_others else self.request.start_at or self.eligible_at or 0

    @property
    def booked_until(self) -> float | None:
        return None if self.request.start_at is None else self.request.start_at + (self.request.time_s or 0)

    @property
    def booking_end(self) -> float:
        """When a booking ends, with its extensions."""
        return self.expires_at or self.booked_until or 0

    def is_open_booking(self, now: float) -> bool:
        """Whether it is a booking, begun or not, that can still take jobs."""
        is_live = not self.ended and self.state is not State.STOPPING
        return bool(self.request.start_at) and is_live and not self.overtime and now < self.booking_end

    @cached_property
    def stop_at(self) -> float | None:
        """When the lease is stopped even if nobody is waiting."""
        longest = min(filter(None, map(self.admission.max_time.get, self.nodes)), default=None)
        limits = [self.expires_at if self.request.strict else None, longest and (self.started_at or 0) + longest]
        return min(filter(None, limits), default=None)

    @property
    def time_up_at(self) -> float | None:
        """When the lease reaches its next time limit."""
        return min(filter(None, (self.stop_at, None if self.overtime else self.expires_at)), default=None)

    @property
    def time_with_extensions(self) -> float | None:
        """The --time that the lease gets if it starts again."""
        if self.expires_at is None or self.started_at is None or self.request.start_at or self.request.booking:
            return self.request.time_s
        return min(LONGEST_S, max(self.request.time_s or 0, round(self.expires_at - self.started_at)))

    @property
    def comes_back(self) -> bool:
        """Whether the lease is stopping only to start again."""
        is_restarted = self.request.restart and self.failure is not None
        is_requeued = self.failure in (Outcome.UNSTARTED, Outcome.REQUEUED)
        return self.reclaim is Reclaim.PREEMPTIBLE or is_requeued or is_restarted

    @property
    def is_ending(self) -> bool:
        """Whether the lease has ended, or is stopping and will not start again."""
        return self.ended or (self.state is State.STOPPING and not self.comes_back)

    @property
    def is_called_off(self) -> bool:
        """Whether somebody has released it. A sweep then starts no more members, and ends after its last one."""
        return self.released_by is not None

    @property
    def is_released_by_owner(self) -> bool:
        """Whether its owner ended it, with `gpu release` or by interrupting its `gpu run`."""
        return self.released_by == self.owner

    @property
    def runs_as(self) -> str | None:
        """The account whose gate the lease needs. A lease that starts nothing needs no gate."""
        return self.account if self.request.kind.has_session else None

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @cached_property
    def holding(self) -> bool:
        return self.state in HOLDING

    @property
    def node(self) -> str | None:
        return self.nodes[0] if self.nodes else None

    @cached_property
    def nodes(self) -> tuple[str, ...]:
        """The lease's nodes, in the order of their ranks."""
        return tuple(dict.fromkeys(slot.node for slot in self.gpus or self.cpus))

    @cached_property
    def held_gpus(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in self.unlent_gpus if slot.node not in self.vacated) if self.holding else ()

    @property
    def unlent_gpus(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in self.gpus if slot.uuid not in self.lent) if self.lent else self.gpus

    def report_key(self, node: str) -> str:
        return self.token if node == self.node else f"{self.token} {node}"

    def grant(self, gpus: tuple[Slot, ...], now: float, cpus: tuple[CpuSlot, ...] = ()) -> Self:
        if self.state is not State.QUEUED or len(gpus) != self.needs.size:
            raise IllegalStep(f"lease {self.label} is {self.state} and asked for {self.needs.size} GPUs")
        state = State.STARTING if self.request.kind.has_session else State.RUNNING
        times = {"started_at": now, "expires_at": self._expiry(now)}
        return self._become(state, gpus=gpus, cpus=cpus, attempt=self.attempt + 1, **times)

    def found(self, gpus: tuple[Slot, ...], attempt: int, at: float, cpus: tuple[CpuSlot, ...] = ()) -> Self:
        """Return the lease as a node has it, when the node knows of a later start than a restored ledger does."""
        as_new = replace(self, state=State.STARTING, eligible_at=at, **BEFORE_A_START)
        return replace(as_new, gpus=gpus, cpus=cpus, attempt=attempt, started_at=at, expires_at=self._expiry(at))

    def confirm_start(self) -> Self:
        if self.state is not State.STARTING:
            raise IllegalStep(f"lease {self.label} is {self.state}, not starting")
        return self._become(State.RUNNING)

    def requeue(self) -> Self:
        """Put the lease back with its age and extensions. A job that has run waits on even if its client ends."""
        request, staging = replace(self.request, time_s=self.time_with_extensions), self.staging
        if self.state is State.STOPPING and self.failure is not Outcome.UNSTARTED:
            if self.reclaim is not Reclaim.PREEMPTIBLE and not self.failure:
                raise IllegalStep(f"lease {self.label} was not preempted")
            request = replace(request, wait_s=None, attended=False)
            staging = replace(staging.near(self.nodes), alternatives=())
        return self._become(State.QUEUED, request=request, staging=staging, **BEFORE_A_START)

    def stop(self, reason: str, reclaim: Reclaim | None = None) -> Self:
        return self._become(State.STOPPING, reason=reason, reclaim=reclaim, reclaim_at=None)

    def end(
        self, state: State, at: float, reason: str | None, exit_code: int | None = None, signal: int | None = None
    ) -> Self:
        if state not in ENDED:
            raise IllegalStep(f"{state} is not an end")
        at = max(at, self.started_at or self.submitted_at)
        over = {"overtime": False, "reclaim": None, "reclaim_at": None, "failure": None, "vacated": ()}
        return self._become(state, ended_at=at, reason=reason, exit_code=exit_code, signal=signal, **over)

    def extend(self, seconds: float, now: float) -> Self:
        if self.is_ending:
            raise IllegalStep(f"lease {self.label} is {self.state}")
        if self.state is State.STOPPING:  # it must stay marked as preempted
            return replace(self, expires_at=self.expires_at and self.expires_at + seconds)
        if self.expires_at is not None:
            kept = self.keep(seconds, now) if self.reclaim is Reclaim.IDLE else self.keep(0, now)
            return replace(kept, expires_at=max(self.expires_at, now) + seconds, overtime=False)
        if self.request.time_s is not None:
            return replace(self, request=replace(self.request, time_s=self.request.time_s + seconds))
        return self.keep(seconds, now)

    def keep(self, seconds: float, now: float) -> Self:
        """Record that the owner is still using the lease, and cancel any warning."""
        until = max(self.kept_until or now, now) + seconds
        return replace(self, kept_until=until, reclaim=None, reclaim_at=None, shown_up=True)

    def lend(self, uuids: Collection[str], now: float) -> Self:
        """Return the booking with exactly these of its GPUs held by other leases."""
        return replace(self, lent=tuple(slot.uuid for slot in self.gpus if slot.uuid in uuids), counted_from=now)

    def without(self, uuids: Collection[str], now: float) -> Self:
        """Return the lease after it has given these GPUs back for good."""
        gpus = tuple(slot for slot in self.gpus if slot.uuid not in uuids)
        if self.state is not State.RUNNING or len(self.nodes) != 1 or not gpus:
            raise IllegalStep(f"lease {self.label} cannot give back part of its GPUs")
        named = tuple(slot.index for slot in gpus) if self.needs.gpu_ids else ()
        request = replace(self.request, needs=replace(self.needs, gpus=len(gpus), gpu_ids=named))
        return replace(self, request=request, gpus=gpus).lend(self.lent, now)

    def _expiry(self, start: float) -> float | None:
        return self.booked_until or (None if self.request.time_s is None else start + self.request.time_s)

    def _become(self, state: State, **changes: Any) -> Self:
        if state not in NEXT_STATES[self.state]:
            raise IllegalStep(f"lease {self.label} cannot go from {self.state} to {state}")
        return replace(self, state=state, **changes)
