"""--cpus, --mem and -g 0 on a real Slurm, which has 64 CPUs and 64G on each node here."""

import json
import sys

import pytest

from gpucoord.slurm import notation, views
from gpucoord.slurm.records import Step
from tests.slurm.test_other_sites import wrapped
from tests.support.waiting import eventually

SEES = 'echo "$SLURM_CPUS_ON_NODE $OMP_NUM_THREADS ${SLURM_MEM_PER_NODE-} [${CUDA_VISIBLE_DEVICES-unset}]"'


def test_slurm_grants_the_cpus_and_ram_and_the_lease_shows_them(on_slurm):
    result = on_slurm.gpu("run", "-g", "2", "--cpus", "6", "--mem", "3G", "--", "sh", "-c", SEES)
    assert result.stdout == "6 3 3072 [0,1]\n"
    assert "--mem 3G is enforced only if this Slurm" in result.stderr
    lease = on_slurm.json("history")[0]
    assert (lease["cpus"], lease["memory_mib"], len(lease["nodes"]), lease["failure"]) == (6, 3072, 1, None)
    assert on_slurm.gpu("run", "--", "sh", "-c", 'echo "${OMP_NUM_THREADS-unset}"').stdout == "unset\n"


def test_jobs_without_gpus_run_in_sweeps_and_before_others_while_every_gpu_is_taken(on_slurm):
    for node, gpus in (("n1", "4"), ("n2", "2")):
        on_slurm.reaches(on_slurm.hold("--on", node, "-g", gpus), "running")
    flags, env = ("-g", "0", "--cpus", "2", "--mem", "1G", "--on", "n2"), {"CUDA_VISIBLE_DEVICES": "3"}
    sweep = on_slurm.detach("run", *flags, "--array", "0-1", "--", "sh", "-c", SEES, env=env)
    assert on_slurm.gpu("run", "-g", "0", "--after", sweep, "--", "sh", "-c", SEES).stdout == "1   []\n"
    assert on_slurm.gpu("logs", sweep).stdout.splitlines().count("2 2 1024 []") == 2
    member = on_slurm.lease(f"{sweep}.1")
    assert (member["gpus"], member["gpu_count"], member["nodes"]) == ([], 0, ["n2"])
    assert sweep in [lease["id"] for lease in on_slurm.json("history", "--on", "n2")]


def test_a_reservation_without_gpus_is_listed_and_can_be_entered(on_slurm):
    lease = on_slurm.detach("reserve", "-g", "0", "--cpus", "3")
    on_slurm.reaches(lease, "running")
    assert [each["id"] for each in on_slurm.status()["leases"]] == [lease]
    assert on_slurm.gpu("exec", lease, "--", "sh", "-c", SEES).stdout == "3 3  []\n"


def test_each_node_of_a_job_gets_the_cpus_and_ram(on_slurm):
    script = f"{SEES} > seen.$NODE_RANK"
    on_slurm.gpu("run", "--nodes", "2", "--cpus", "4", "--mem", "2G", "--", "sh", "-c", script)
    assert {(on_slurm.project / f"seen.{rank}").read_text() for rank in (0, 1)} == {"4 4 2048 [0]\n"}


def test_ram_is_not_promised_twice(on_slurm):
    on_slurm.reaches(on_slurm.hold("--on", "n1", "--cpus", "5", "--mem", "40G"), "running")
    host = on_slurm.node("n1")["host"]
    assert [host[key] for key in ("cpus", "cpus_leased", "memory_total_mib", "memory_leased_mib")] == [
        64,
        5,
        65536,
        40960,
    ]
    on_slurm.gpu("run", "--on", "n1", "--mem", "40G", "--no-wait", "true", code=75)


def test_more_than_any_node_has_is_refused_with_a_size_that_works(on_slurm):
    for too_much, most in (("--cpus 65", "--cpus 64"), ("--mem 65G", "--mem 65536M")):
        assert f"the most is {most}," in on_slurm.gpu("run", *too_much.split(), "true", code=2).stderr
        on_slurm.gpu("run", *most.split(), "true")


def test_the_flags_override_options_of_the_config_that_slurm_would_refuse_beside_them(on_slurm):
    options = ["--cpus-per-gpu=5", "--mem-per-cpu", "10M"]
    (config := on_slurm.project / "site.toml").write_text(
        f'backend = "slurm"\n[slurm]\noptions = {json.dumps(options)}'
    )
    job = ("run", "--cpus", "2", "--mem", "1G", "--", "sh", "-c", SEES)
    assert on_slurm.gpu(*job, env={"GPUCOORD_CONFIG": str(config)}).stdout == "2 2 1024 [0]\n"


def test_a_job_that_slurm_killed_for_its_ram_says_so(on_slurm):
    lease = on_slurm.detach("run", "--", "sh", "-c", "kill -9 $$")
    assert on_slurm.reaches(lease, "failed")["failure"]["cause"] == "signal"
    # Slurm needs cgroups to find that out.
    env = wrapped(on_slurm, "squeue", '$real "$@" | sed s/FAILED/OUT_OF_MEMORY/')
    assert on_slurm.json("show", lease, env=env)["failure"]["cause"] == "host_out_of_memory"


def test_an_ended_job_has_the_use_that_slurm_measured(on_slurm):
    work = "import os, time\nheld = b'x' * 200 * 2**20\nwhile time.process_time() < 1: pass\ntime.sleep(4)"
    # This Slurm has no cgroups, so it can follow only a job that runs without tmux.
    env = wrapped(on_slurm, "tmux", "exit 1")
    lease = on_slurm.detach("run", "-g", "0", "--mem", "1G", "--", sys.executable, "-c", work, env=env)
    on_slurm.reaches(lease, "completed")
    wrapped(on_slurm, "scontrol", '$real "$@" | sed s,proctrack/linuxproc,proctrack/cgroup,')
    usage = eventually(lambda: on_slurm.json("show", lease, env=env)["usage"])
    assert on_slurm.lease(lease)["usage"] is None
    assert f"{usage['peak_memory_mib']}M" in on_slurm.gpu("show", lease, env=env).stdout
    assert 200 <= usage["peak_memory_mib"] < 400 and usage["peak_gpu_memory_mib"] is None
    assert usage["mean_cpus"] * usage["measured_s"] > 0.8


@pytest.mark.parametrize(("seconds", "every_s", "peak"), [(600, 30, 9000), (40, 30, None), (600, 0, None)])
def test_a_job_that_slurm_has_hardly_looked_at_has_no_usage(seconds, every_s, peak):
    steps = [Step("batch", seconds, 1, 5), Step("0", seconds, 1, 12), Step("1", seconds, 1200, 9000)]
    assert (views.usage_view(steps, 2, every_s) or {}).get("peak_memory_mib") == peak


def test_use_as_slurm_writes_it():
    assert [notation.read_span(text) for text in ("00:01.500", "01:00:02", "1-00:00:00")] == [1.5, 3602, 86400]
    sizes = ("cpu=00:00:01,mem=2048K,vmem=9G", "mem=3145728", "mem=1.50G", "energy=0,vmem=1G", "mem=0")
    assert [notation.memory_in_tres(text) for text in sizes] == [2, 3, 1536, None, None]
