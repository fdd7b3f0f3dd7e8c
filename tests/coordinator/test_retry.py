"""A job that runs again is the same job, runs once, and finds its files."""

import socket
from dataclasses import replace

import pytest

from gpucoord.ledger.file import open_database
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.lease import State
from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually

FAILS_ONCE = "[ -e failed ] || { touch failed; exit 1; }"
# The first start leaves a checkpoint, and the second says whether it found it.
RESUMES = "if [ -e checkpoint ]; then echo resumed on $HOSTNAME; else touch checkpoint; {}; fi"


@pytest.mark.shared
@pytest.mark.only("n2")
def test_settings_are_kept_and_a_missing_secret_is_refused_by_name(cluster):
    lease = cluster.next_id()
    job = ("--", "sh", "-c", 'echo "$MAX_TOKENS $HF_TOKEN"; exit 1')
    cluster.gpu("run", *job, env={"MAX_TOKENS": "512", "HF_TOKEN": "hush"}, code=1)
    refusal = cluster.gpu("retry", lease, code=2).stderr
    assert "HF_TOKEN" in refusal and "MAX_TOKENS" not in refusal
    assert cluster.status()["leases"] == []
    again = cluster.gpu("retry", lease, env={"HF_TOKEN": "new", "MAX_TOKENS": "8"}).stdout.strip()
    cluster.reaches(again, "failed")
    assert cluster.gpu("logs", again).stdout == "512 new\n"


@pytest.mark.only("n2")
def test_a_second_retry_starts_nothing_while_the_first_lives_or_once_it_has_succeeded(cluster):
    cluster.gpu("run", "--", "sh", "-c", f"{FAILS_ONCE}; {UNTIL_DONE[-1]}", code=1)
    racers = [cluster.spawn("gpu", "retry", "1") for _ in range(4)]
    assert [(racer.communicate()[0], racer.returncode) for racer in racers] == [(b"2\n", 0)] * 4
    cluster.gpu("release", "2")
    cluster.reaches("2", "released")
    assert cluster.gpu("retry", "1").stdout == "3\n"
    cluster.finish()
    cluster.gpu("wait", "3")
    cluster.kill_coordinator()
    cluster.restart_coordinator()
    result = cluster.gpu("retry", "1")
    assert result.stdout == "3\n" and "nothing was started" in result.stderr
    assert "give --after 3" in cluster.gpu("run", "--after", "1", "true", code=2).stderr


@pytest.mark.shared
def test_a_sweep_leaves_out_the_members_that_were_retried_alone(cluster):
    lease = cluster.next_id()
    job = "echo $GPU_ARRAY_INDEX >> ran; [ -e mended ]"
    cluster.gpu("run", "--array", "0-2", "--", "sh", "-c", job, code=1)
    (cluster.project / "mended").touch()
    for what in (f"{lease}.1", lease, lease, f"{lease}.2"):
        cluster.gpu("wait", cluster.gpu("retry", what).stdout.strip())
    assert sorted(cluster.written("ran").split()) == list("001122")


def test_failed_members_that_are_too_scattered_to_list_in_a_request_are_retried(lab):
    lab.boot(n1=1).serve().gpu("node", "drain", "n1")
    lab.detach("run", "--array", "100000-119999", "true")
    lab.kill_coordinator()
    with open_database(lab.ledger_path, socket.gethostname()) as db:
        sweep = Ledger(db).lease(1)
    succeeded = replace(sweep, request=replace(sweep.request, members=None), state=State.COMPLETED, sweep=1)
    numbers = range(100_200, 120_000, 2)  # the first few have a lease already
    lab.begin_with(replace(succeeded, id=number, token=f"{number:032x}", member=number) for number in numbers)
    lab.gpu("release", "1")
    again = lab.lease(lab.gpu("retry", "1").stdout.strip())
    assert again["sweep"]["states"]["queued"] == 20_000 - len(numbers)


@pytest.mark.shared
@pytest.mark.only("n2")
def test_advice_to_retry_is_given_only_where_retry_would_work(cluster):
    lease = cluster.next_id()
    cluster.gpu("run", "-d", "sh", "-c", f"{UNTIL_DONE[-1]}; exit 1")
    follower = cluster.detach("run", "--after", lease, "true")
    cluster.finish()
    cluster.reaches(follower, "failed")
    assert "gpu retry" not in cluster.gpu("run", "--after", follower, "true", code=2).stderr
    assert f"`gpu retry {lease}`" in cluster.gpu("run", "--after", lease, "true", code=2).stderr
    assert "gpu retry" not in cluster.gpu("run", "--after", lease, "true", env={"GPU_USER": "kim"}, code=2).stderr


@pytest.mark.shared
def test_the_ids_that_a_retry_prints_cover_every_member(cluster):
    lease = cluster.next_id()
    cluster.gpu("run", "--array", "0-1", "--", "sh", "-c", 'exit "${CODE:-1}"', code=1)
    alone = cluster.gpu("retry", f"{lease}.0", "-e", "CODE=0").stdout.strip()
    both = cluster.gpu("retry", lease, "-e", "CODE=5").stdout.strip()
    assert both.split(",")[:-1] == [alone]
    cluster.gpu("wait", both, code=5)


def test_a_retry_does_without_a_node_that_has_been_removed(cluster):
    cluster.gpu("run", "--", "sh", "-c", FAILS_ONCE, code=1)
    cluster.gpu("run", "--on", "n1,n2", "--", "sh", "-c", "rm failed; exit 1", code=1)
    cluster.configure(nodes=["n1"])
    eventually(lambda: len(cluster.status()["nodes"]) == 1)
    for lease in "21":
        assert cluster.reaches(cluster.gpu("retry", lease).stdout.strip(), "failed")["gpus"][0]["node"] == "n1"


@pytest.fixture
def apart(lab):
    """Each node has a project directory of its own, and one GPU."""
    lab.add_node("n1", 1)
    lab.add_node("n2", 1).sshd.launcher = lab.own_disk_at(lab.project)
    lab.boot().serve()
    lab.gpu("node", "drain", "n1")
    return lab


def waits_for_n2_and_resumes_there(lab, lease, blocker):
    eventually(lambda: "files are on n2" in str(lab.lease(lease)["reason"]), lambda: lab.lease(lease))
    lab.gpu("release", "-y", blocker)
    lab.gpu("wait", lease)
    assert "resumed on n2" in lab.gpu("logs", lease).stdout


def test_a_preempted_job_starts_again_only_where_its_files_are(apart):
    job = RESUMES.format("echo saved; sleep 600")
    lease = apart.detach("run", "--preemptible", "--on", "n1,n2", "--", "sh", "-c", job)
    eventually(lambda: "saved" in apart.gpu("logs", lease, code=None).stdout)
    apart.gpu("node", "resume", "n1")
    waits_for_n2_and_resumes_there(apart, lease, apart.detach("run", "--on", "n2", "sleep", "600"))


@pytest.mark.parametrize("how", ["retry", "retry of a sweep", "after"])
def test_so_does_what_comes_after_it(apart, how):
    job = ("--on", "n1,n2", "--", "sh", "-c", RESUMES.format("true" if how == "after" else "exit 1"))
    apart.gpu("wait", apart.detach("run", *["--array", "0-0"] * ("sweep" in how), *job), code=None)
    apart.gpu("node", "resume", "n1")
    blocker = apart.detach("run", "--on", "n2", "sleep", "600")
    lease = apart.detach("run", "--after", "1", *job) if how == "after" else apart.gpu("retry", "1").stdout.strip()
    waits_for_n2_and_resumes_there(apart, lease + ".0" * ("sweep" in how), blocker)


def test_and_a_service_that_is_restarted(apart):
    job = RESUMES.format("echo saved; exec sleep 600")
    lease = apart.detach("run", "--restart", "--on", "n1,n2", "--", "sh", "-c", f"echo pid $$; {job}")
    log = eventually(lambda: "saved" in (text := apart.gpu("logs", lease, code=None).stdout) and text)
    apart.gpu("node", "resume", "n1")
    apart.gpu("node", "drain", "n2")
    apart.run("kill", log.split()[1])
    eventually(lambda: "files are on n2" in str(apart.lease(lease)["reason"]), lambda: apart.lease(lease))
    apart.gpu("node", "resume", "n2")
    apart.gpu("wait", lease)
    assert "resumed on n2" in apart.gpu("logs", lease).stdout


def test_another_node_is_offered_only_if_the_job_could_run_there(apart):
    apart.gpu("node", "resume", "n1")
    apart.hold("--on", "n1")
    (apart.project / "only-here").mkdir()
    assert "--on n2" in apart.gpu("run", "-d", "--on", "n1", "true").stderr
    assert "--on n2" not in apart.gpu("run", "-d", "--on", "n1", "--chdir", "only-here", "true").stderr
