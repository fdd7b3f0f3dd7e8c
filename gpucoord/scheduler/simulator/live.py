"""The real scheduler, on simulated nodes where nothing goes wrong and nothing is stopped."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice

from gpucoord.model.lease import Lease, State
from gpucoord.model.needs import Needs
from gpucoord.model.reading import GpuReading
from gpucoord.model.request import Kind, Request
from gpucoord.model.settings import Policy, Quotas
from gpucoord.model.snapshot import Node, NodeState, Snapshot
from gpucoord.model.sweep import SWEEP
from gpucoord.model.use.past_use import History, Span
from gpucoord.resources.occupancy import judge
from gpucoord.scheduler.explain.outlook import Outlook
from gpucoord.scheduler.plan import plan
from gpucoord.scheduler.simulator.replay import Start, spread, subqueue_of
from gpucoord.scheduler.simulator.trace import TraceJob

ALL_SEEN = 2**62


class Live:
    def __init__(self, sizes: Mapping[str, int], policy: Policy, quotas: Quotas) -> None:
        self._nodes = tuple(_node(name, size, policy) for name, size in sizes.items())
        self._sizes, self._policy, self._quotas = list(sizes.values()), policy, quotas
        self._numbers = {name: number for number, name in enumerate(sizes)}
        self._free, self._history = sum(self._sizes), History(policy.half_life)
        self._jobs: list[TraceJob] = []  # a lease's id is its job's place here, from 1
        self._subqueues: defaultdict[object, OrderedDict[TraceJob, Lease]] = defaultdict(OrderedDict)
        self._running: dict[TraceJob, Lease] = {}
        self._holds: dict[int, float] = {}
        self.wake_at = math.inf

    def submit(self, job: TraceJob) -> None:
        self._jobs.append(job)
        gpus, nodes = spread(job.gpus, self._sizes)
        request = Request(Kind.JOB, Needs(gpus, nodes), time_s=job.limit_s, name=job.name)
        self._subqueues[subqueue_of(job)][job] = Lease(len(self._jobs), "-", job.user, job.user, request, job.submit_s)

    def finish(self, job: TraceJob, now: float) -> None:
        lease = self._running.pop(job)
        self._free += len(lease.gpus)
        self._history.charge(Span.of(lease, now))
        self._history.add_run(lease, job.duration_s)

    def starts(self, now: float) -> Iterator[Start]:
        if not (self._free and self._subqueues):
            self._holds, self.wake_at = {}, math.inf
            return
        result = plan(self._snapshot(whole=False), now)
        self._holds = result.hold_starts
        self.wake_at = min((result.holds[number].lapses_at for number in self._holds), default=math.inf)
        for lease in (change.lease for change in result.changes if change.lease.state is State.STARTING):
            job = self._jobs[lease.id - 1]
            subqueue = self._subqueues[subqueue_of(job)]
            del subqueue[job]
            if not subqueue:
                del self._subqueues[subqueue_of(job)]
            self._running[job] = lease.confirm_start()
            self._free -= len(lease.gpus)
            yield job, tuple(sorted({self._numbers[slot.node] for slot in lease.gpus}))

    def expected_start(self, job: TraceJob, now: float) -> float | None:
        """Return the expected start that `gpu show` would give for a waiting job."""
        place = Outlook(plan(self._snapshot(whole=True), now)).place(self._subqueues[subqueue_of(job)][job].id)
        return place.eta if place else None

    def _snapshot(self, whole: bool) -> Snapshot:
        leases = list(self._running.values())
        for subqueue in self._subqueues.values():
            first = next(iter(subqueue))
            could_start = max(self._free // first.gpus + 1, SWEEP if first.name else 1)
            leases += islice(subqueue.values(), None if whole else could_start)
        return Snapshot(
            self._nodes,
            tuple(leases),
            self._policy,
            holds=self._holds,
            quotas=self._quotas,
            history=self._history,
            stops_overtime=False,
        )


def _node(name: str, size: int, policy: Policy) -> Node:
    gpus = tuple(judge(GpuReading(index, f"{name}:{index}"), policy) for index in range(size))
    return Node(name, NodeState.UP, gpus, age_s=0, newest_lease_seen=ALL_SEEN)
