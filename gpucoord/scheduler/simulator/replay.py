"""The simulator's clock: jobs arrive and end, and a scheduler says which start."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypedDict

from gpucoord.common.units import HOUR
from gpucoord.scheduler.simulator.trace import TraceJob

Start = tuple[TraceJob, tuple[int, ...]]  # a job and its nodes, which are counted from 0


class Scheduler(Protocol):
    """A scheduler must not read a job's `duration_s` before the job has finished."""

    wake_at: float  # when it may start something though no job comes or goes

    def submit(self, job: TraceJob) -> None: ...
    def finish(self, job: TraceJob, now: float) -> None: ...
    def starts(self, now: float) -> Iterable[Start]: ...


@dataclass(frozen=True)
class Run:
    job: TraceJob
    start_s: float
    nodes: tuple[int, ...]

    @property
    def end_s(self) -> float:
        return self.start_s + self.job.duration_s

    @property
    def wait_s(self) -> float:
        return self.start_s - self.job.submit_s


def spread(gpus: int, sizes: Sequence[int]) -> tuple[int, int]:
    """Return the GPUs on each node, and the number of nodes. A job larger than any node takes whole nodes."""
    largest = max(sizes)
    return (gpus, 1) if gpus <= largest else (largest, math.ceil(gpus / largest))


def subqueue_of(job: TraceJob) -> tuple[object, ...]:
    """Return a key. Jobs with the same key start in order, so a scheduler is shown only the first few of them.

    That changes nothing if the jobs are exactly alike. Limits within a factor of two count as alike, because a trace
    with a different limit for each job would otherwise take quadratic time.
    """
    return job.user, job.gpus, job.name, math.frexp(job.limit_s)[1] if job.limit_s else None


def can_fit(gpus: int, sizes: Sequence[int]) -> bool:
    each, nodes = spread(gpus, sizes)
    return sum(size >= each for size in sizes) >= nodes


def replay(
    jobs: Sequence[TraceJob],
    scheduler: Scheduler,
    progress: Callable[[int], None] = lambda started: None,
    until: float = math.inf,
) -> list[Run]:
    """Return the runs in the order in which they start."""
    arrivals = deque(sorted(jobs, key=lambda job: job.submit_s))
    ends: list[tuple[float, int, TraceJob]] = []
    runs: list[Run] = []
    while len(runs) < len(jobs):
        now = min(arrivals[0].submit_s if arrivals else math.inf, ends[0][0] if ends else math.inf, scheduler.wake_at)
        if now >= until:
            break
        while ends and ends[0][0] <= now:
            scheduler.finish(heapq.heappop(ends)[-1], now)
        while arrivals and arrivals[0].submit_s <= now:
            scheduler.submit(arrivals.popleft())
        for job, nodes in scheduler.starts(now):
            runs.append(Run(job, now, nodes))
            heapq.heappush(ends, (runs[-1].end_s, len(runs), job))
            progress(len(runs))
    return runs


class Waits(TypedDict):
    jobs: int
    mean_wait_h: float
    p95_wait_h: float
    max_wait_h: float
    gpu_hours: float


class Summary(Waits):
    utilization: float
    users: dict[str, Waits]


def summarize(runs: Sequence[Run], gpus: int) -> Summary:
    by_user = defaultdict(list)
    for run in runs:
        by_user[run.job.user].append(run)
    length = max(run.end_s for run in runs) - min(run.job.submit_s for run in runs)
    whole = _figures(runs)
    utilization = whole["gpu_hours"] * HOUR / (gpus * length) if length else 0.0
    return {**whole, "utilization": utilization, "users": {user: _figures(by_user[user]) for user in sorted(by_user)}}


def _figures(runs: Sequence[Run]) -> Waits:
    waits = sorted(run.wait_s / HOUR for run in runs)
    return {
        "jobs": len(runs),
        "mean_wait_h": sum(waits) / len(waits),
        "p95_wait_h": waits[math.ceil(0.95 * len(waits)) - 1],
        "max_wait_h": waits[-1],
        "gpu_hours": sum(run.job.gpus * run.job.duration_s for run in runs) / HOUR,
    }
