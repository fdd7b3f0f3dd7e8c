"""What the coordinator and a node's gate tell each other about a lease."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from gpucoord.model.lease import Lease
from gpucoord.model.request import LONGEST_LABEL
from gpucoord.model.text import printable


@dataclass(frozen=True)
class Order:
    """One verb for a gate. Carrying it out twice is the same as once."""

    node: str
    verb: str
    token: str
    attempt: int
    args: dict[str, Any] = field(default_factory=dict)
    account: str | None = None  # whose gate; None for the coordinator's own


class Outcome(StrEnum):
    RUNNING = "running"
    EXITED = "exited"  # by itself
    STOPPED = "stopped"  # on request
    PREEMPTED = "preempted"  # on request, and it may be started again
    TIMED_OUT = "timed_out"  # by its supervisor, under --strict or max_time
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

    @classmethod
    def from_gate(cls, news: dict[str, Any], now: float) -> Self:
        """A teammate can rewrite their gate, so no value is taken on trust."""
        codes = [news.get(key) for key in ("exit_code", "signal")]
        if any(code is not None and (type(code) is not int or not 0 <= code <= 255) for code in codes):
            raise ValueError("malformed exit code")
        seconds_ago = float(news.get("seconds_ago", 0))
        return cls(
            str(news["token"]),
            int(news["attempt"]),
            Outcome(news["outcome"]),
            now - seconds_ago if 0 <= seconds_ago <= now else now,
            exit_code=codes[0],
            signal=codes[1],
            detail=printable(str(news["detail"])[:LONGEST_LABEL]) if news.get("detail") else None,
        )


@dataclass(frozen=True)
class Change:
    """A lease as it now is, the event to log, and the orders that follow. They are committed together."""

    lease: Lease
    event: str
    orders: tuple[Order, ...] = ()
    detail: str | None = None  # for the log, in place of the lease's reason
    other: str | None = None  # the other person in it: who needs its GPUs, or trespasses
