"""`--nodes`: on all of them or on none."""

import os
import signal
import socket

import pytest

from gpucoord.lifecycle.steps import port_for
from gpucoord.node_programs.common import procs
from tests.support.waiting import eventually, is_running

EACH_RANK = "echo $$ > pid.$NODE_RANK; until [ -e done.$NODE_RANK ]; do sleep 0.15; done; exit $(cat done.$NODE_RANK)"
TWO = ("--nodes", "2")


def pids(cluster):
    return [int(cluster.written(f"pid.{rank}")) for rank in (0, 1)]


def assert_nothing_is_left(cluster):
    cluster.gpus_reach("n1", ["free"] * 4)
    cluster.gpus_reach("n2", ["free"] * 2)
    eventually(
        lambda: not cluster.job_files() and not any(cluster.tmux(node, "ls", code=None) for node in cluster.nodes)
    )


def test_each_rank_knows_its_place_and_has_its_own_log(cluster):
    say = "echo $HOSTNAME $NODE_RANK/$NNODES $PET_NODE_RANK/$PET_NNODES $PET_NPROC_PER_NODE $PET_MASTER_ADDR"
    assert cluster.gpu("run", *TWO, "-g", "2", "--", "sh", "-c", say).stdout == "n1 0/2 0/2 2 127.0.0.1\n"
    assert cluster.gpu("logs", "1", "--on", "n2").stdout == "n2 1/2 1/2 2 127.0.0.1\n"
    assert cluster.gpu("logs", "1").stdout.count("\n") == 2
    assert "it is on n1, n2" in cluster.gpu("logs", "1", "--on", "n3", code=2).stderr
    assert "the most is --nodes 1" in cluster.gpu("run", *TWO, "-g", "3", "true", code=2).stderr
    assert_nothing_is_left(cluster)


@pytest.mark.shared
def test_a_port_that_a_stranger_has_is_passed_over(cluster):
    lease = cluster.detach("run", *TWO, "--after", cluster.hold(), "--", "sh", "-c", "echo $MASTER_PORT > port")
    token = cluster.ask("track", lease=lease)["token"]
    with socket.create_server(("127.0.0.1", port_for(token, 1))):
        cluster.finish()
        cluster.reaches(lease, "completed")
    assert cluster.written("port") == str(port_for(token, 2))


def test_if_one_rank_fails_all_stop_with_its_code_also_across_a_coordinators_death(cluster):
    lease = cluster.detach("run", *TWO, "--", "sh", "-c", EACH_RANK)
    first, second = pids(cluster)
    cluster.kill_coordinator()
    (cluster.project / "done.1").write_text("7")
    eventually(lambda: not is_running(second))
    cluster.restart_coordinator()
    assert "rank 1, on n2" in cluster.gpu("wait", lease, code=7).stderr
    assert not is_running(first)
    assert_nothing_is_left(cluster)


def test_a_rank_that_cannot_start_lets_none_run(cluster):
    blocker = cluster.hold("--on", "n2", "-g", "2")
    lease = cluster.detach("run", *TWO, "--", "touch", "ran")
    assert cluster.states("n1") == ["free"] * 4
    [job_file] = [path for path in cluster.state_dir("n2").glob("jobs/*") if '"peers"' in path.read_text()]
    job_file.write_text(job_file.read_text().replace('"touch"', '"no-such-program"'))
    cluster.gpu("release", blocker)
    assert "could not start on n2" in cluster.gpu("wait", lease, code=1).stderr
    assert not (cluster.project / "ran").exists()
    assert_nothing_is_left(cluster)


def test_a_silent_node_stops_nothing_and_a_lost_one_stops_all(cluster):
    lease = cluster.detach("run", *TWO, "--", "sh", "-c", EACH_RANK)
    first, second = pids(cluster)
    cluster.signal_sshd("n2", signal.SIGKILL)
    cluster.node_reaches("n2", "unreachable")
    assert cluster.lease(lease)["state"] == "running"
    os.kill(procs.Stat(procs.Stat(second).parent).parent, signal.SIGKILL)
    cluster.nodes["n2"].start()
    assert "rank 1, on n2: its supervisor was killed" in cluster.reaches(lease, "lost")["reason"]
    assert not is_running(first)


def test_all_ranks_are_restarted_together_and_released_together(lab):
    lab.boot(n1=4, n2=2).serve(policy='restart_after = "0.1s"')
    lease = lab.detach("run", *TWO, "--restart", "--", "sh", "-c", EACH_RANK)
    before = pids(lab)
    os.kill(before[1], signal.SIGKILL)
    eventually(lambda: set(pids(lab)).isdisjoint(before))
    assert not any(map(is_running, before))
    lab.gpu("release", lease)
    lab.reaches(lease, "released")
    assert_nothing_is_left(lab)


@pytest.mark.shared
def test_a_reservation_has_a_shell_on_each_node(cluster):
    lease = cluster.detach("reserve", *TWO)
    cluster.tmux("n2", "send-keys", "-t", f"=gpu-{lease}:", "echo $NODE_RANK > rank; exit", "Enter")
    assert (cluster.written("rank"), cluster.lease(lease)["state"]) == ("1", "running")
    cluster.tmux("n1", "send-keys", "-t", f"=gpu-{lease}:", "exit", "Enter")
    cluster.reaches(lease, "completed")
