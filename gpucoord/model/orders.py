"""What the coordinator and a node's gate tell each other about a lease."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from gpucoord.model.lease import Lease


@dataclass(frozen=True)
class Order:
    """One verb for a gate. Carrying it out twice is the same as once."""

    node: str
    verb: str
    token: str
    attempt: int
    args: dict[str, Any] = field(default_factory=dict)


class Outcome(StrEnum):
    RUNNING = "running"
    EXITED = "exited"  # by itself
    STOPPED = "stopped"  # on request
    TIMED_OUT = "timed_out"  # by its supervisor, under --strict
    UNSTARTED = "unstarted"  # the order never arrived, and can no longer take effect
    BROKEN = "broken"  # it could not be started
    LOST = "lost"


@dataclass(frozen=True)
class Report:
    token: str
    attempt: int
    outcome: Outcome
    at: float
    exit_code: int | None = None
    signal: int | None = None
    detail: str | None = None


@dataclass(frozen=True)
class Change:
    """A lease as it now is, the event to log, and the orders that follow. They are committed together."""

    lease: Lease
    event: str
    orders: tuple[Order, ...] = ()
