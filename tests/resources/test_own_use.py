"""Which part of a reading counts as a lease's own use."""

from dataclasses import replace

import pytest

from gpucoord.model.lease import CpuSlot, Slot, State
from gpucoord.model.reading import GpuReading, HostReading, Process, Use
from gpucoord.model.request import Kind
from gpucoord.model.settings import Policy
from gpucoord.model.snapshot import NodeState
from gpucoord.model.use.lease_usage import Measure
from gpucoord.resources.occupancy import judge
from gpucoord.resources.own_use import sample_of
from tests.support.builders import node, queued, running

NOW = 100
JOB, SHARE = running(1, "n1", 0), running(1, "n1", 0, share_mib=10_000)
NEIGHBOUR = running(2, "n1", 0, share_mib=10_000)
STRANGER, CONTAINER = Process(7, "C", "python", "bob", 30_000), Process(8, "C", "python", "root", 2000)


def work(lease, mib):
    return Process(lease.id, "C", "python", lease.account, mib, token=lease.token)


def machine(*gpus, name="n1", percent=80, use=None, busy_cpus=None, reading=None, **changes):
    """Each GPU is given as a list of its processes. The node has 8 CPUs, and `use` is that of lease 1."""
    readings = [
        GpuReading(index, f"GPU-{name}-{index}", memory_total_mib=80_000, processes=tuple(processes))
        for index, processes in enumerate(gpus)
    ]
    judged = []
    for each in readings:
        used = sum(process.memory_mib or 0 for process in each.processes)
        figures = {"memory_used_mib": used, "utilization_pct": percent} | (reading or {})
        judged.append(judge(replace(each, **figures), Policy()))
    cores = tuple((number,) for number in range(8))
    host = HostReading(cores, busy_cpus=busy_cpus, leases={JOB.token: use} if use else {})
    return replace(node(name, "", **changes), gpus=tuple(judged), host=host)


def sample(lease, *nodes, others=()):
    return sample_of(lease, {each.name: each for each in nodes}, [lease, *others], NOW)


def figures(lease, *nodes, others=()):
    """Return GPU use, GPU memory, CPUs and RAM."""
    found = sample(lease, *nodes, others=others)
    return [found.values.get(measure) if found else None for measure in Measure]


def test_gpu_use_is_the_mean_of_its_gpus_and_gpu_memory_is_that_of_the_fullest():
    lease = running(1, "n1", 0, 1, 2, 3)
    n1 = machine([work(lease, 9000)], [work(lease, 500)], [], [], [STRANGER], use=Use(3.5, 2048))
    assert figures(lease, n1) == [40, 9000, 3.5, 2048]
    assert sample(lease, n1).used_gpus == {"GPU-n1-0", "GPU-n1-1"}


def test_a_share_has_only_its_own_memory_and_no_gpu_use():
    both = machine([work(SHARE, 4000), work(NEIGHBOUR, 7000), STRANGER])
    assert figures(SHARE, both, others=[NEIGHBOUR]) == [None, 4000, None, None]
    without_it = machine([work(NEIGHBOUR, 7000)])
    assert figures(SHARE, without_it, others=[NEIGHBOUR]) == [None, 0, None, None]
    assert sample(SHARE, without_it, others=[NEIGHBOUR]).used_gpus == set()


@pytest.mark.parametrize("n1", [machine([CONTAINER]), machine([], reading={"memory_used_mib": 9000})])
def test_work_of_no_known_lease_is_unknown_for_a_share_and_counts_for_a_whole_gpu(n1):
    assert sample(SHARE, n1) is None
    assert figures(JOB, n1)[:2] == [80, n1.gpus[0].reading.memory_used_mib]


def test_a_stranger_or_another_lease_on_the_gpu_is_not_counted():
    assert figures(JOB, machine([work(JOB, 4000), STRANGER]))[:2] == [None, 4000]
    assert figures(JOB, machine([work(JOB, None), STRANGER]))[:2] == [None, None]
    straying = running(2, "n1", 1)
    found = sample(JOB, machine([work(straying, 5000)], []), others=[straying])
    assert (found.values, found.used_gpus) == ({Measure.GPU_MEMORY: 0}, set())


def test_a_desktop_is_not_counted():
    xorg = Process(9, "G", "Xorg", "root", 600)
    assert figures(JOB, machine([xorg], percent=12))[:2] == [0, 0]
    assert figures(JOB, machine([xorg, work(JOB, 4000)]))[1] == 4000


def test_what_the_driver_does_not_say_is_unknown():
    """MIG has no utilization, and a GPU with unified memory gives a size only for each process."""
    assert figures(JOB, machine([work(JOB, 4000)], percent=None))[:2] == [None, 4000]
    assert figures(JOB, machine([], percent=None))[:2] == [None, 0]
    assert figures(JOB, machine([work(JOB, 4000)], reading={"memory_used_mib": None}))[1] == 4000
    assert figures(JOB, machine([work(JOB, None)], reading={"memory_used_mib": None}))[1] is None
    assert figures(JOB, machine([], reading={"fault": "lost"}, use=Use(1, 5))) == [None, None, 1, 5]


@pytest.mark.parametrize(
    "changes", [{"state": NodeState.UNREACHABLE}, {"lagging": True, "age_s": 8}, {"age_s": NOW + 1}], ids=str
)
def test_a_silent_node_or_a_reading_from_before_the_start_gives_no_sample(changes):
    assert sample(JOB, machine([], use=Use(1, 5), **changes)) is None


def test_a_job_on_many_nodes_is_added_up_only_when_all_of_them_are_read():
    slots = Slot("n1", 0, "GPU-n1-0"), Slot("n2", 0, "GPU-n2-0")
    lease = replace(JOB, gpus=slots)
    n1 = machine([work(lease, 100)], use=Use(2, 1000))
    n2 = machine([work(lease, 300)], name="n2", percent=40, use=Use(3, 500))
    assert figures(lease, n1, n2) == [60, 300, 5, 1500]
    assert figures(lease, n1, replace(n2, host=HostReading())) == [60, 300, None, None]
    assert sample(lease, n1, replace(n2, state=NodeState.ERROR)) is None


def test_a_lease_with_no_gpu_has_only_cpus_and_ram():
    lease = replace(queued(1, 0), state=State.RUNNING, started_at=0, cpus=(CpuSlot("n1"),))
    n1 = machine([STRANGER], use=Use(2, 1000))
    assert figures(lease, n1) == [None, None, 2, 1000]
    assert sample(lease, n1).used_gpus is None


def test_a_booking_is_measured_without_the_gpus_that_it_has_lent():
    booking, job = running(1, "n1", 0, 1, kind=Kind.SHELL).lend(["GPU-n1-1"], 0), running(2, "n1", 1)
    found = sample(booking, machine([], [work(job, 9000)]), others=[job])
    assert (found.values[Measure.GPU_MEMORY], found.used_gpus) == (0, {"GPU-n1-1"})


@pytest.mark.parametrize(
    ("asked", "percent", "own", "busy", "is_starved"),
    [
        (2, 20, 1.95, 2, True),
        (2, 90, 1.95, 2, False),
        (2, 20, 1.0, 8, False),
        (None, 20, 3, 7.9, True),
        (None, 20, 3, 4, False),
        (None, 0, 0.01, 8, False),
        (2, None, 2, 2, None),
        (2, 20, None, 2, None),
    ],
)
def test_a_lease_is_starved_when_its_gpu_waits_while_its_cpus_are_full(asked, percent, own, busy, is_starved):
    lease = running(1, "n1", 0, cpus=asked)
    n1 = machine([work(lease, 100)], percent=percent, use=Use(own, 1), busy_cpus=busy)
    assert sample(lease, n1).is_starved is is_starved


def test_a_lease_that_has_nothing_on_its_gpu_is_not_starved():
    assert sample(running(1, "n1", 0, cpus=2), machine([], use=Use(2, 1))).is_starved is False
