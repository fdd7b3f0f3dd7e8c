"""Completed and released jobs run again, and a retry may ask for other GPUs, time or nodes."""

import json
import re
import shutil
import signal

import pytest

from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually

OUT_OF_MEMORY = ("sh", "-c", 'echo "torch.OutOfMemoryError: CUDA out of memory." >&2; [ $HOSTNAME = big ]')


def retry(lab, *words, **options):
    return lab.gpu("retry", *words, **options).stdout.strip()


def recipes(lab):
    eventually(lambda: not lab.job_files(), lab.job_files)
    return {path.name[33:-5]: json.loads(path.read_text()) for path in lab.root.rglob("recipes/*.json")}


@pytest.mark.only("n1")
def test_a_completed_job_runs_again_at_each_call_and_a_failure_of_that_is_retried_once(cluster):
    cluster.gpu("run", "--", "sh", "-c", f'if [ "$WAIT" ]; then {UNTIL_DONE[-1]}; fi; exit "${{CODE:-0}}"')
    assert [retry(cluster, "1", "-e", "WAIT=1") for _ in range(2)] == ["2", "3"]
    assert "has not ended" in cluster.gpu("retry", "2", code=2).stderr
    cluster.gpu("wait", retry(cluster, "1", "-e", "CODE=3"), code=3)
    cluster.kill_coordinator()
    cluster.restart_coordinator()
    assert retry(cluster, "4", "-e", "CODE=0", "-e", "WAIT=1") == "5"
    repeated = cluster.gpu("retry", "4", "-g", "2")
    assert repeated.stdout == "5\n" and "`gpu release 5`" in repeated.stderr
    cluster.finish()
    cluster.gpu("wait", "2,3,5")
    assert "`gpu retry 5` runs that once more" in cluster.gpu("retry", "4").stderr
    assert [cluster.lease(each)["retry_of"] for each in ("4", "5", retry(cluster, "5"))] == ["1", "4", "5"]


@pytest.mark.shared
def test_a_completed_sweep_or_member_runs_again_and_a_failed_sweep_only_in_part(cluster):
    lease = cluster.next_id()
    job = "echo $GPU_ARRAY_INDEX >> ran; [ $GPU_ARRAY_INDEX != ${BAD:-none} ]"
    cluster.gpu("run", "--array", "0-2", "--", "sh", "-c", job)
    cluster.gpu("wait", second := retry(cluster, lease, "-e", "BAD=1"), code=1)
    cluster.gpu("wait", retry(cluster, f"{second}.2"))
    cluster.gpu("wait", retry(cluster, second, "-e", "BAD="))
    assert sorted(cluster.written("ran").split()) == list("00111222")


def test_a_completed_job_is_kept_once_and_can_still_run_on_its_other_nodes(cluster):
    cluster.gpu("node", "drain", "n2")
    cluster.gpu("run", "--", "sh", "-c", "echo $HOSTNAME $HF_TOKEN $HOME", env={"HF_TOKEN": "hush"})
    kept = recipes(cluster)
    assert list(kept) == ["n1"] and "hush" not in str(kept)
    cluster.gpu("node", "resume", "n2")
    cluster.gpu("node", "drain", "n1")
    cluster.gpu("wait", again := retry(cluster, "1", env={"HF_TOKEN": "new"}))
    assert cluster.gpu("logs", again).stdout == f"n2 new {cluster.user_env('n2')['HOME']}\n"


def test_a_job_released_in_the_queue_is_kept_and_a_refused_one_or_a_shell_is_not(cluster):
    cluster.gpu("run", "--nodes", "2", "--", "no-such-program", code=2)
    shell = cluster.detach("reserve", "-g", "4")
    waiting = cluster.detach("run", "-g", "4", "--", "echo", "at last")
    cluster.gpu("release", "-y", waiting, shell)
    assert [each["command"] for each in recipes(cluster).values()] == [["echo", "at last"]]
    assert "is a reservation" in cluster.gpu("retry", shell, code=2).stderr
    assert cluster.gpu("logs", "-f", retry(cluster, waiting)).stdout == "at last\n"


@pytest.fixture
def unequal(lab):
    lab.add_node("small", 2, "NVIDIA T4", 16384)
    lab.add_node("big", 2)
    return lab


def offered(said):
    return re.search(r"`gpu retry (\S+ -[^`]*)`", said)[1].split()


def test_the_retry_offered_after_a_full_gpu_runs_on_a_node_that_never_had_the_job(unequal):
    lab = unequal.boot().serve()
    said = lab.gpu("run", "--type", "t4", "--", *OUT_OF_MEMORY, code=1).stderr
    assert offered(said) == offered(lab.gpu("wait", "1", code=1).stderr)
    assert offered(said) == ["1", "--min-mem", "80G", "--without", "type"]
    assert "would start now on big" in lab.gpu("retry", *offered(said), "--dry-run").stdout
    lab.gpu("wait", retry(lab, *offered(said), cwd="/"))
    said = lab.gpu("run", "--share", "4G", "--type", "t4", "--array", "0-1", "--", *OUT_OF_MEMORY, code=1).stderr
    assert lab.lease(retry(lab, *offered(said)))["share_mib"] == 8192
    assert "gpu retry" not in lab.gpu("run", "false", code=1).stderr


def test_a_node_with_another_directory_is_used_only_when_it_is_named(unequal):
    unequal.nodes["big"].sshd.launcher = unequal.own_disk_at(unequal.project)
    lab = unequal.boot().serve()
    lab.gpu("run", "--", *OUT_OF_MEMORY, code=1)
    assert "add --on big" in lab.gpu("retry", "1", "--min-mem", "40G", code=2).stderr
    moved = lab.gpu("retry", "1", "--min-mem", "40G", "--on", "big")
    assert "the project travels to big" in moved.stderr
    lab.gpu("wait", "2")
    assert "where its files are" in lab.gpu("retry", "2", "--type", "t4", code=2).stderr


def test_the_retry_offered_after_a_timeout_passes_the_same_limits(lab):
    lab.boot(n1=2).serve(policy='max_time = "1h"')
    said = lab.gpu("run", "-t", "2s", "--strict", "--", *UNTIL_DONE, code=None).stderr
    assert offered(said) == ["1", "-t", "4s"]
    for flags in (("-t", "2h"), ("-g", "3"), ("--on", "n9"), ("--min-mem", "1T")):
        assert lab.gpu("retry", "1", *flags, code=2).stderr == lab.gpu("run", *flags, "true", code=2).stderr
    again = lab.lease(retry(lab, "1", "-t", "30m", "-g", "2"))
    assert (again["time_s"], again["strict"], again["gpu_count"]) == (1800, True, 2)


def test_the_job_file_follows_the_new_flags(cluster):
    cluster.gpu("run", "--on", "n1", "--", "sh", "-c", 'echo "$HOSTNAME ${NNODES:-alone}"')
    assert "--without on" in cluster.gpu("retry", "1", "--nodes", "2", code=2).stderr
    cluster.gpu("wait", both := retry(cluster, "1", "--nodes", "2", "--without", "on"))
    assert sorted(cluster.gpu("logs", both).stdout.splitlines()) == ["n1 2", "n2 2"]
    cluster.gpu("wait", alone := retry(cluster, both, "--without", "nodes", "--on", "n2"))
    assert cluster.gpu("logs", alone).stdout == "n2 alone\n"

    cluster.gpu("run", "--", "sh", "-c", "echo >> tries; [ $(wc -l < tries) = 3 ]", code=1)
    cluster.gpu("wait", retry(cluster, "4", "--restart"))


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_share_is_refused_if_the_kept_environment_would_switch_its_limit_off(cluster):
    lease = cluster.next_id()
    cluster.gpu("run", "-e", "PYTORCH_CUDA_ALLOC_CONF=", "true")
    assert "PYTORCH_CUDA_ALLOC_CONF" in cluster.gpu("retry", lease, "--share", "1G", code=2).stderr


def test_a_job_leaves_a_node_that_is_down_only_if_its_command_can_be_read(cluster):
    cluster.gpu("run", "--on", "n2", "false", code=1)
    assert list(recipes(cluster)) == ["n2"]
    cluster.signal_sshd("n2", signal.SIGKILL)
    eventually(lambda: cluster.node("n2")["state"] != "up")
    assert "n2 is not answering" in cluster.gpu("retry", "1", "--on", "n1", code=1).stderr
    shutil.copytree(cluster.state_dir("n2") / "recipes", cluster.state_dir("n1") / "recipes")  # as in a shared home
    assert cluster.reaches(retry(cluster, "1", "--on", "n1"), "failed")["gpus"][0]["node"] == "n1"
