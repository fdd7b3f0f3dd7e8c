"""Two months of the simulated team's past, so that the demo has something to report.

The requests are made up. The real scheduler decides when they start, and the ledger records them as it does any others.
"""

import random
import socket
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpucoord.common.units import DAY, HOUR
from gpucoord.ledger.file import open_database
from gpucoord.ledger.ledger import KnownNode, Ledger
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Lease, Slot, State
from gpucoord.model.needs import Needs
from gpucoord.model.reading import GpuReading
from gpucoord.model.request import Kind, Request
from gpucoord.model.settings import NodeSpec, Policy, Quotas
from gpucoord.model.use.usage import NOBODY, SLOT_S, Figures, UsageKey, slices, slot_of
from gpucoord.scheduler.simulator.live import Live
from gpucoord.scheduler.simulator.replay import Run, replay
from gpucoord.scheduler.simulator.trace import TraceJob

DAYS = 62
FIRST_LOAD, LAST_LOAD = 0.4, 1.0  # the part of the GPUs that people ask for; a deadline is coming
WEEKEND_LOAD = 0.5
BUSY_W, IDLE_W = 320, 60


class Work(NamedTuple):
    """Something that one person does again and again."""

    person: str
    project: str
    name: str
    gpus: int
    hours: float
    busy: float  # the part of its time in which it computes
    weight: float  # how often, compared with the others


TEAM = (
    Work("amara", "speech-lm", "pretrain.py", 4, 14, 0.96, 2),
    Work("amara", "speech-lm", "evaluate.py", 1, 3, 0.8, 2),
    Work("chen", "video-diffusion", "train.py", 2, 15, 0.92, 3),
    Work("chen", "video-diffusion", "sample.py", 1, 4, 0.85, 1),
    Work("diego", "speech-lm", "finetune.py", 2, 9, 0.85, 2),
    Work("diego", "thesis", "ablation.py", 1, 8, 0.9, 1),
    Work("fatima", "protein-folding", "fold.py", 1, 20, 0.88, 3),
    Work("lena", "video-diffusion", "jupyter", 1, 14, 0.3, 3),
    Work("omar", "protein-folding", "dock.py", 2, 6, 0.7, 1),
)
CONFIG = """\
# gpucoord's settings. Edits apply at once; `gpu doctor` checks them.

[prices]
gpu_hour = { a100 = 1.2, other = 0.4 }
currency = "EUR"

[groups.language]
members = ["amara", "diego"]

[groups.vision]
members = ["chen", "lena"]

[groups.biology]
members = ["fatima", "omar"]
"""

Nodes = Mapping[str, Sequence[GpuReading]]


def write_history(path: Path, nodes: Nodes, now: float, team: Sequence[Work] = TEAM, days: int = DAYS) -> int:
    """Write a new ledger, and return how many leases it has."""
    began, chance, sizes = now - days * DAY, random.Random(days), {name: len(gpus) for name, gpus in nodes.items()}
    works = dict(_requests(team, sum(sizes.values()), began, now, chance))
    runs = [run for run in replay(list(works), Live(sizes, Policy(), Quotas()), until=now) if run.start_s < now]
    leases = list(_leases(runs, works, nodes))
    with open_database(path, socket.gethostname()) as db:
        db.execute("PRAGMA synchronous = OFF")  # A demo need not survive a power cut.
        ledger = Ledger(db)
        for name, gpus in nodes.items():
            ledger.remember_node(KnownNode(NodeSpec(name, name), None, tuple(gpus)))
        readings: defaultdict[tuple[int, UsageKey], Figures] = defaultdict(Figures)
        for lease, run in zip(leases, runs, strict=True):
            end = min(run.end_s, now)
            [span] = ledger.spans(lease, end)
            ledger.commit([Change(lease.end(State.COMPLETED, end, None, 0), "completed")], end, [span])
            key = UsageKey(span.owner, span.node or "", span.model or "", span.project or "")
            readings[slot_of(run.start_s), key].add(Figures(starts=1, waited=run.wait_s, longest_wait=run.wait_s))
            busy = min(1, works[run.job].busy * chance.uniform(0.9, 1.1))
            for slot, seconds in slices(span.started_at, end):
                _add_reading(readings[slot, key], seconds * span.gpus, busy)
        # Every GPU was seen all the time, and drew its idle power.
        for name, gpus in nodes.items():
            key = UsageKey(NOBODY, name, gpus[0].name or "")
            for slot, seconds in slices(slot_of(began) * SLOT_S, now):
                readings[slot, key] = Figures(seen=seconds * len(gpus), joules=seconds * len(gpus) * IDLE_W)
        ledger.add_usage(((*at, figures) for at, figures in readings.items()), {}, now)
        for since, until in _shortages(runs):
            ledger.log_event(None, "contention_began", None, since)
            ledger.log_event(None, "contention_ended", None, until)
        for name in nodes:  # `gpu init` finds them again, with all that a real reading says.
            ledger.forget_node(name)
    return len(leases)


def _requests(
    team: Sequence[Work], gpus: int, began: float, now: float, chance: random.Random
) -> Iterator[tuple[TraceJob, Work]]:
    weights = [work.weight for work in team]
    mean_gpu_s = HOUR * sum(work.gpus * work.hours * work.weight for work in team) / sum(weights)
    at = began
    while at < now:
        [work] = chance.choices(team, weights)
        seconds = work.hours * HOUR * chance.uniform(0.4, 1.6)
        yield TraceJob(str(at), work.person, at, seconds, work.gpus, 2 * work.hours * HOUR, work.name), work
        load = FIRST_LOAD + (LAST_LOAD - FIRST_LOAD) * (at - began) / (now - began)
        is_weekend = at // DAY % 7 in (2, 3)  # Day 0 was a Thursday.
        at += chance.expovariate(gpus * load * (WEEKEND_LOAD if is_weekend else 1) / mean_gpu_s)


def _leases(runs: Sequence[Run], works: Mapping[TraceJob, Work], nodes: Nodes) -> Iterator[Lease]:
    free_at: defaultdict[str | None, float] = defaultdict(float)  # by UUID
    for number, run in enumerate(runs, 1):
        job, node = run.job, list(nodes)[run.nodes[0]]
        gpus = [gpu for gpu in nodes[node] if free_at[gpu.uuid] <= run.start_s][: job.gpus]
        free_at.update({gpu.uuid: run.end_s for gpu in gpus})
        request = Request(Kind.JOB, Needs(job.gpus), time_s=job.limit_s, name=job.name, project=works[job].project)
        lease = Lease(number, f"{number:032x}", job.user, job.user, request, job.submit_s)
        yield lease.grant(tuple(Slot(node, gpu.index, gpu.uuid or "") for gpu in gpus), run.start_s).confirm_start()


def _add_reading(figures: Figures, gpu_s: float, busy: float) -> None:
    figures.active += gpu_s * busy
    figures.idle += gpu_s * (1 - busy)
    figures.joules += gpu_s * busy * (BUSY_W - IDLE_W)


def _shortages(runs: Sequence[Run]) -> list[tuple[float, float]]:
    """Return the times in which at least one request waited."""
    joined: list[tuple[float, float]] = []
    for since, until in sorted((run.job.submit_s, run.start_s) for run in runs if run.wait_s):
        if joined and since <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], until)
        else:
            joined.append((since, until))
    return joined
