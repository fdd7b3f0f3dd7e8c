from dataclasses import replace

import pytest

from gpucoord.coordinator.idle_clocks import IdleClocks
from gpucoord.lifecycle.progress import advance
from gpucoord.model.lease import CpuSlot, Reclaim
from gpucoord.model.reading import HostReading, Use
from gpucoord.model.request import Kind
from gpucoord.model.settings import Policy
from gpucoord.model.snapshot import Snapshot
from gpucoord.scheduler.reclaim import grounds_for
from tests.support.builders import node, queued


@pytest.mark.parametrize(
    ("kind", "use", "is_empty"),
    [
        (Kind.SHELL, Use(0, 20), True),
        (Kind.SHELL, Use(0.5, 20), False),
        (Kind.SHELL, Use(0, 9000), False),
        (Kind.SHELL, Use(None, 20), False),
        (Kind.SHELL, None, False),
        (Kind.JOB, Use(0, 20), False),
    ],
)
def test_a_reservation_with_no_gpu_is_empty_while_it_has_only_a_shell(kind, use, is_empty):
    lease = queued(1, 0, kind, cpus=2).grant((), 0, (CpuSlot("n1", (0, 1)),)).confirm_start()
    nodes = (replace(node("n1", "."), host=HostReading(leases={lease.token: use} if use else {})),)
    clocks, policy = IdleClocks(), Policy()
    clocks.follow([lease], nodes, 0)
    snapshot = Snapshot(nodes, (lease,), empty_since=clocks.empty_since)
    assert grounds_for(lease, snapshot, policy.idle_after) == (Reclaim.IDLE if is_empty else None)
    change = advance(lease, snapshot, policy.empty_limit)
    assert (change and change.lease.reason) == ("nothing ran in it for 4h" if is_empty else None)
