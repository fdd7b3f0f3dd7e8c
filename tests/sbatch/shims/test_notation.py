"""Leases in Slurm's words, for the ends and the times that no lab test waits for."""

from dataclasses import replace
from datetime import datetime

import pytest

from gpucoord.common.errors import BadRequest
from gpucoord.coordinator.views import lease_view
from gpucoord.model.failure import Cause
from gpucoord.model.lease import State
from gpucoord.model.snapshot import Snapshot
from gpucoord.node_programs.jobs.slurm_notation import long_span
from gpucoord.sbatch.shims import spelling
from gpucoord.sbatch.shims.jobs import Job
from gpucoord.scheduler.explain.outlook import Outlook
from gpucoord.scheduler.plan import plan
from tests.support.builders import node, queued, running

JOB = running(1, "n1", 0)


@pytest.mark.parametrize(
    ("lease", "told"),
    [
        (JOB.end(State.EXPIRED, 9, None, 0), "TIMEOUT 0:0"),
        (JOB.end(State.RELEASED, 9, None, 143, 15), "CANCELLED 0:15"),
        (JOB.end(State.LOST, 9, None), "NODE_FAIL 1:0"),
        (JOB.end(State.FAILED, 9, "could not start"), "FAILED 1:0"),
        (replace(JOB.end(State.FAILED, 9, None, 137, 9), cause=Cause.HOST_OUT_OF_MEMORY), "OUT_OF_MEMORY 0:9"),
        (replace(JOB.end(State.FAILED, 9, None, 1), cause=Cause.GPU_OUT_OF_MEMORY), "FAILED 1:0"),
        (queued(1, after=("7",)).end(State.FAILED, 9, "--after can no longer be met"), "CANCELLED 0:0"),
        (JOB.stop("by ann"), "COMPLETING 0:0"),
    ],
)
def test_each_end_of_a_lease_has_slurms_state_and_exit_code(lease, told):
    job = Job(lease_view(lease, Outlook(plan(Snapshot((node("n1", "."),), ()), 9))))
    assert f"{job.state} {job.exit_code}" == told


def test_lengths_of_time():
    lengths = 0, 59, 600, 3600, 36000, 90061, None
    assert " ".join(map(spelling.short_span, lengths)) == "0:00 0:59 10:00 1:00:00 10:00:00 1-01:01:01 UNLIMITED"
    assert long_span(61) == "00:01:01"


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("now-2days", "2026-06-13 10:30"),
        ("now-90", "2026-06-15 10:28:30"),
        ("now-1hour", "2026-06-15 09:30"),
        ("today", "2026-06-15"),
        ("8:05", "2026-06-15 08:05"),
        ("0301", "2026-03-01"),
        ("12/31/25-23:00", "2025-12-31 23:00"),
        ("2026-01-02T03:04:05", "2026-01-02 03:04:05"),
    ],
)
def test_the_moments_of_sacct(text, meant):
    now = datetime(2026, 6, 15, 10, 30).timestamp()
    assert spelling.read_moment(text, now) == datetime.fromisoformat(meant).timestamp()


@pytest.mark.parametrize("text", ["last week", "13/40", "25:00", "0000-01-01"])
def test_a_bad_moment_is_refused(text):
    with pytest.raises(BadRequest, match="Invalid time"):
        spelling.read_moment(text, 0)
