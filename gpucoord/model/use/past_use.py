"""What each person has used, and how long their work has run."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from gpucoord.common.units import HOUR, MINUTE
from gpucoord.model.lease import Lease
from gpucoord.model.request import Kind
from gpucoord.model.settings import Policy

SHORT_S = 2.0 * HOUR
PREEMPTIBLE_RATE = 0.5
RUNS_REMEMBERED = 20
TRIAL_RUN_S = 1.0 * MINUTE  # a shorter run was probably a try-out of the real one
MOST_TRIALS = 10  # with this many short runs and no others, the work really is short


@dataclass(frozen=True)
class Span:
    """GPUs that somebody had for a while, in one start of a lease or for work with no lease."""

    owner: str
    gpus: float
    started_at: float
    ended_at: float
    rate: float = 1.0
    lease_id: int | None = None
    attempt: int | None = None
    node: str | None = None
    model: str | None = None
    project: str | None = None

    def within(self, start: float, end: float) -> Self:
        first = max(self.started_at, start)
        return replace(self, started_at=first, ended_at=max(first, min(self.ended_at, end)))

    @classmethod
    def of(cls, lease: Lease, until: float) -> Self:
        start = lease.counted_from or lease.started_at or 0
        rate = PREEMPTIBLE_RATE if lease.request.preemptible else 1.0
        return cls(lease.owner, lease.amount, start, max(start, until), rate, lease.id, lease.attempt, lease.node)


class History:
    def __init__(self, half_life: float = Policy.half_life) -> None:
        self.half_life = half_life
        self._mean_life = half_life / math.log(2)
        self._used: dict[str, tuple[float, float, float]] = {}  # by person: all use, short work, and the date of both
        self._runs: defaultdict[object, deque[float]] = defaultdict(lambda: deque(maxlen=RUNS_REMEMBERED))

    @property
    def people(self) -> list[str]:
        return list(self._used)

    def decayed(self, seconds: float) -> float:
        """Return how many GPU-seconds it now counts for to have held one GPU for the last `seconds`."""
        return -self._mean_life * math.expm1(-max(0.0, seconds) / self._mean_life)

    def charge(self, span: Span) -> None:
        length = span.ended_at - span.started_at
        now = max(span.ended_at, self._used.get(span.owner, (0, 0, span.ended_at))[2])
        cost = span.gpus * span.rate * self.decayed(length) * self._fade(now - span.ended_at)
        total, short = self.used(span.owner, now)
        is_short = span.lease_id is not None and length <= SHORT_S
        self._used[span.owner] = total + cost, short + cost if is_short else short, now

    def used(self, owner: str, now: float) -> tuple[float, float]:
        """Return the decayed GPU-seconds of the spans that have ended: for all work, and for short work."""
        total, short, as_of = self._used.get(owner, (0.0, 0.0, now))
        fade = self._fade(now - as_of)
        return total * fade, short * fade

    def add_run(self, lease: Lease, seconds: float) -> None:
        self._runs[lease.work_key].append(seconds)
        self._runs[lease.owner, lease.request.kind].append(seconds)

    def runs_like(self, lease: Lease) -> Sequence[float]:
        return _without_trials(self._runs.get(lease.work_key, ()), lease)

    def runs_of_owner(self, lease: Lease) -> Sequence[float]:
        return _without_trials(self._runs.get((lease.owner, lease.request.kind), ()), lease)

    def _fade(self, seconds: float) -> float:
        return math.exp(-max(0.0, seconds) / self._mean_life)


def _without_trials(runs: Sequence[float], lease: Lease) -> Sequence[float]:
    if not runs or lease.sweep or lease.request.kind is not Kind.JOB:
        return runs
    return [seconds for seconds in runs if seconds >= TRIAL_RUN_S] or (runs if len(runs) >= MOST_TRIALS else ())


@dataclass(frozen=True)
class HandStarts:
    """How often work has been started on one GPU without a lease. The count fades, and was this high at that time."""

    count: float
    at: float
