"""--cpus, --mem and -g 0, from the command line to the node. Each node of the lab has 16 CPUs and 64G."""

import pytest

from tests.support.waiting import eventually


@pytest.mark.shared
def test_a_job_with_no_gpu_runs_while_all_gpus_are_taken_and_others_can_follow_it(cluster):
    cluster.hold("--on", "n1", "-g", str(len(cluster.node("n1")["gpus"])))
    assert cluster.gpu("run", "--dry-run", "-g", "0", "--on", "n1", "--", "true").stdout == "would start now on n1\n"
    result = cluster.gpu("run", "-g", "0", "--on", "n1", "--", "sh", "-c", 'echo "[${CUDA_VISIBLE_DEVICES-unset}]"')
    assert result.stdout == "[]\n"
    sweep = cluster.detach("run", "-g", "0", "--array", "1-3", "--", "true")
    assert cluster.gpu("run", "--after", sweep, "--", "echo", "next").stdout == "next\n"


@pytest.mark.only("n1")
def test_cpus_stay_leased_when_the_coordinator_restarts(cluster):
    assert "the most is --cpus 16" in cluster.gpu("run", "--cpus", "17", "--", "true", code=2).stderr
    first = cluster.hold("--on", "n1", "--cpus", "12")
    cluster.kill_coordinator()
    cluster.restart_coordinator()
    second = cluster.detach("run", "--on", "n1", "--cpus", "8", "--", "true")
    why = "n1: 4 CPUs left to lease, and it needs 8"
    eventually(lambda: cluster.lease(second)["reason"] == why, lambda: cluster.lease(second))
    cluster.gpu("release", first)
    assert len(cluster.reaches(second, "completed")["cpu_ids"]["n1"]) == 8


@pytest.mark.only("n1")
def test_a_job_waits_for_ram_that_is_in_use_without_a_lease(cluster):
    machine = cluster.nodes["n1"].machine
    machine.set_ram_in_use(50 * 1024)
    lease = cluster.detach("run", "--on", "n1", "--mem", "20G", "--", "true")
    eventually(lambda: "14G of RAM left" in (cluster.lease(lease)["reason"] or ""), lambda: cluster.lease(lease))
    machine.set_ram_in_use(0)
    cluster.reaches(lease, "completed")
