"""A lease, and every step it can take. Each step returns a new lease."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

from gpucoord.model.request import Request
from gpucoord.model.text import full_name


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
    State.QUEUED: frozenset({State.STARTING, State.RUNNING, State.RELEASED, State.EXPIRED}),
    State.STARTING: ENDED | {State.QUEUED, State.RUNNING, State.STOPPING},
    State.RUNNING: ENDED | {State.STOPPING},
    State.STOPPING: ENDED,
} | dict.fromkeys(ENDED, frozenset())


class IllegalStep(Exception):
    """A bug: nothing may take a lease this way."""


@dataclass(frozen=True)
class Slot:
    """One granted GPU. The UUID identifies it; the index is the one it had at the grant."""

    node: str
    index: int
    uuid: str


@dataclass(frozen=True)
class Lease:
    id: int
    token: str  # names its files on nodes, because ids repeat after a restore
    account: str  # whose it is, and who it runs as
    user: str  # the person, where several share that account
    request: Request
    submitted_at: float
    state: State = State.QUEUED
    gpus: tuple[Slot, ...] = ()
    attempt: int = 0  # counts grants, so that a late order for an earlier one starts nothing
    started_at: float | None = None
    expires_at: float | None = None
    kept_until: float | None = None  # for a reservation with no end: not given up as empty before this
    overtime: bool = False
    ended_at: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    reason: str | None = None

    @property
    def owner(self) -> str:
        return full_name(self.account, self.user)

    @property
    def runs_as(self) -> str | None:
        """Whose gate it needs. One that starts nothing needs nobody's."""
        return self.account if self.request.kind.has_session else None

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def holding(self) -> bool:
        return self.state in HOLDING

    @property
    def node(self) -> str | None:
        return self.gpus[0].node if self.gpus else None

    def grant(self, gpus: tuple[Slot, ...], now: float) -> Self:
        if self.state is not State.QUEUED or len(gpus) != self.request.gpus:
            raise IllegalStep(f"lease {self.id} is {self.state} and asked for {self.request.gpus} GPUs")
        return self._become(
            State.STARTING if self.request.kind.has_session else State.RUNNING,
            gpus=gpus,
            attempt=self.attempt + 1,
            started_at=now,
            expires_at=None if self.request.time_s is None else now + self.request.time_s,
        )

    def confirm_start(self) -> Self:
        if self.state is not State.STARTING:
            raise IllegalStep(f"lease {self.id} is {self.state}, not starting")
        return self._become(State.RUNNING)

    def requeue(self) -> Self:
        return self._become(State.QUEUED, gpus=(), started_at=None, expires_at=None)

    def stop(self, reason: str) -> Self:
        return self._become(State.STOPPING, reason=reason)

    def end(
        self, state: State, at: float, reason: str | None, exit_code: int | None = None, signal: int | None = None
    ) -> Self:
        if state not in ENDED:
            raise IllegalStep(f"{state} is not an end")
        at = max(at, self.started_at or self.submitted_at)
        return self._become(state, ended_at=at, reason=reason, exit_code=exit_code, signal=signal, overtime=False)

    def extend(self, seconds: float, now: float) -> Self:
        if self.ended or self.state is State.STOPPING:
            raise IllegalStep(f"lease {self.id} is {self.state}")
        if self.expires_at is not None:
            return replace(self, expires_at=max(self.expires_at, now) + seconds, overtime=False)
        if self.request.time_s is not None:
            return replace(self, request=replace(self.request, time_s=self.request.time_s + seconds))
        return replace(self, kept_until=max(self.kept_until or now, now) + seconds)

    def _become(self, state: State, **changes: Any) -> Self:
        if state not in NEXT_STATES[self.state]:
            raise IllegalStep(f"lease {self.id} cannot go from {self.state} to {state}")
        return replace(self, state=state, **changes)
