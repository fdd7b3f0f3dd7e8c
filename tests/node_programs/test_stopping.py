"""Release, time limits, and what the supervisor withstands."""

import os
import signal

import pytest

from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually, is_running

SIX_KINDS_OF_CHILD = """
sleep 600 & echo $! >> pids
nohup sleep 600 >/dev/null 2>&1 & echo $! >> pids
setsid sleep 600 & echo $! >> pids
(setsid sh -c 'sleep 600 & echo $! >> pids' &)
env -i sleep 600 & echo $! >> pids
(trap '' TERM HUP; exec sleep 600) & echo $! >> pids
until [ $(wc -l < pids) = 6 ]; do sleep 0.02; done
echo yes > ready
"""


@pytest.mark.only("n2")
def test_release_leaves_no_child_and_touches_nothing_else(cluster):
    lease = cluster.detach("run", "--on", "n2", "--", "sh", "-c", SIX_KINDS_OF_CHILD + "wait")
    neighbour = cluster.hold("--on", "n2")
    trespasser = cluster.work_by_hand("n2", 0, env={"GPU_LEASE_ID": lease})
    cluster.written("ready")

    cluster.gpu("release", lease)

    assert cluster.reaches(lease, "released")["exit_code"] == 143
    assert [pid for pid in cluster.written("pids").split() if is_running(pid)] == []
    assert trespasser.poll() is None
    assert is_running(cluster.written(f"started.{neighbour}"))
    assert cluster.states("n2") == ["unleased", "leased"]
    eventually(lambda: cluster.tmux("n2", "ls", "-F", "#S") == f"gpu-{neighbour}\n")


@pytest.mark.shared
@pytest.mark.only("n2")
def test_what_a_failed_job_leaves_running_is_stopped_and_named(cluster):
    result = cluster.gpu("run", "--", "sh", "-c", f"{SIX_KINDS_OF_CHILD}\nexit 3", code=3)
    assert "what it left running was stopped: sleep" in result.stderr
    assert [pid for pid in cluster.written("pids").split() if is_running(pid)] == []


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_job_gets_term_first_and_kill_if_it_stays(cluster):
    lease = cluster.detach("run", "--", "sh", "-c", f"trap 'echo saved > checkpoint' TERM; {UNTIL_DONE[-1]}")
    cluster.written(f"started.{lease}")
    cluster.gpu("cancel")
    assert cluster.written("checkpoint") == "saved"
    assert cluster.reaches(lease, "released")["signal"] == signal.SIGKILL


@pytest.mark.shared
@pytest.mark.only("n1")
def test_release_with_no_id_never_guesses(cluster):
    assert "no lease" in cluster.gpu("release", code=1).stderr
    one, two = cluster.hold("-g", "4"), cluster.hold("-g", "4")
    assert f"gpu release {one}" in cluster.gpu("release", code=2).stderr
    cluster.gpu("release", one, "99", code=2)
    assert cluster.lease(one)["state"] == "running"

    cluster.gpu("release", "--all")
    assert cluster.reaches(two, "released")["started_at"] is None
    cluster.reaches(one, "released")
    three = cluster.hold()
    assert "already ended" in cluster.gpu("release", env={"GPU_LEASE_ID": one}).stderr
    assert cluster.lease(three)["state"] == "running"


@pytest.mark.only("n2")
def test_a_strict_limit_holds_with_the_coordinator_down(cluster):
    result = cluster.gpu("run", "-d", "-t", "4s", "--strict", "--", *UNTIL_DONE)
    assert "for 4s, then it is stopped" in result.stderr
    pid = cluster.written("started.1")
    cluster.kill_coordinator()
    eventually(lambda: not is_running(pid))
    cluster.restart_coordinator()
    assert cluster.reaches("1", "expired")["exit_code"] == 143


@pytest.mark.shared
@pytest.mark.only("n2")
def test_extending_moves_a_strict_limit(cluster):
    extended = cluster.hold("-t", "6s", "--strict")
    assert "left" in cluster.gpu("extend", "1h").stdout
    witness = cluster.hold("-t", "6s", "--strict")
    cluster.reaches(witness, "expired")
    assert is_running(cluster.written(f"started.{extended}"))
    assert "too late" in cluster.gpu("extend", witness, "1h", code=1).stderr


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_job_past_a_plain_limit_is_told_and_keeps_running(cluster):
    lease = cluster.hold("-t", "1s")
    eventually(lambda: f"gpu extend {lease}" in cluster.tmux("n1", "capture-pane", "-pJ", "-t", f"=gpu-{lease}:"))
    assert (cluster.lease(lease)["state"], cluster.lease(lease)["overtime"]) == ("running", True)
    cluster.gpu("extend", lease, "1h")
    assert cluster.lease(lease)["overtime"] is False


@pytest.mark.only("n1")
def test_a_killed_supervisor_is_proof_that_the_lease_is_lost(cluster):
    lease = cluster.hold()
    os.kill(int(cluster.tmux("n1", "display", "-p", "-t", f"=gpu-{lease}:", "#{pane_pid}")), signal.SIGKILL)
    assert cluster.reaches(lease, "lost")["reason"] == "its supervisor was killed"
    cluster.gpu("wait", lease, code=1)


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_job_behind_a_tee_can_still_save_its_checkpoint(cluster):
    (cluster.project / "job").write_text(
        f"trap 'sleep 0.4; echo saving && echo yes > saved; exit' TERM; {UNTIL_DONE[-1]}"
    )
    lease = cluster.detach("run", "--", "sh", "-c", "sh job | (read line; sleep 0.15; echo $line) | tee log")
    cluster.written(f"started.{lease}")
    cluster.gpu("release")
    assert (cluster.written("saved"), cluster.written("log")) == ("yes", "saving")


@pytest.mark.only("n2")
def test_a_coordinator_restarted_from_a_lease_outlives_that_lease(cluster):
    lease = cluster.detach(
        "run",
        "--",
        "sh",
        "-c",
        f"until [ -e go ]; do sleep 0.15; done; gpu serve --stop; gpu serve -d; {UNTIL_DONE[-1]}",
    )
    (cluster.project / "go").touch()
    cluster.written(f"started.{lease}")
    cluster.gpu("release", lease)
    assert cluster.reaches(lease, "released")["exit_code"] == 143
