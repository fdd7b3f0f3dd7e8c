"""Requests that do not fit at once."""

import signal

import pytest

from tests.support.waiting import eventually


def test_requests_wait_in_order_and_start_by_themselves(cluster):
    first = cluster.hold("--on", "n1", "-g", "3")
    large = cluster.detach("run", "--on", "n1", "-g", "4", "--", "sh", "-c", "echo large >> order")
    small = cluster.detach("run", "--on", "n1", "--", "sh", "-c", "echo small >> order")
    elsewhere = cluster.detach("run", "--", "true")

    cluster.gpu("wait", elsewhere)
    assert cluster.lease(large)["reason"] == "n1: only GPU 3 is free"
    assert f"GPU 3 is kept for lease {large}" in cluster.lease(small)["reason"]
    assert "number 2 in line" in cluster.gpu("show", small).stdout
    assert cluster.status()["contended"] is True
    assert "Waiting" in cluster.gpu().stdout

    cluster.finish()
    cluster.gpu("wait", first, large, small)
    assert cluster.written("order") == "large\nsmall"
    assert "Waiting" not in cluster.gpu().stdout


def test_a_request_that_will_not_wait_gives_up_and_holds_nothing(cluster):
    holder = cluster.hold("-g", "4")
    for flags in (["--no-wait"], ["--wait", "1s"], ["--no-wait", "-d"]):
        result = cluster.gpu("run", "-g", "3", *flags, "--", "touch", "ran", code=75)
        assert "n1: all GPUs are in use" in result.stderr, flags
        assert result.stdout == ""
        assert [lease["id"] for lease in cluster.status()["leases"]] == [holder]
        eventually(lambda: len(cluster.job_files()) == 1, cluster.job_files)


@pytest.mark.only("n1")
def test_a_waiting_request_says_why_and_goes_with_its_client(cluster):
    cluster.hold("-g", "4")
    for lease, number in enumerate([signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], 2):
        client = cluster.spawn("gpu", "run", "-g", "4", "--", "touch", "ran")
        news = client.stderr.readline().decode()
        assert "n1: all GPUs are in use" in news and "Number 1 in line; expected start: unknown" in news
        client.send_signal(number)
        assert client.wait() in (128 + number, -number)
        assert cluster.reaches(str(lease), "released")["started_at"] is None
        cluster.gpu("wait", str(lease), code=1)


def test_a_dry_run_says_what_would_happen_and_leaves_no_trace_and_gpu_ids_keep_their_order(cluster):
    assert (
        cluster.gpu("run", "--dry-run", "-g", "2", "--on", "n2", "--", "true").stdout == "would start now on n2:0,1\n"
    )
    assert (cluster.status()["leases"], cluster.json("history"), cluster.job_files()) == ([], [], [])
    assert cluster.gpu("run", "--gpu-ids", "3,1", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "3,1\n"
    cluster.hold("-g", "4")
    outlook = cluster.json("reserve", "--dry-run", "-g", "3")
    assert outlook["starts_now"] is False
    assert outlook["reason"] == "n1: all GPUs are in use"
    cluster.gpu("reserve", "--dry-run", "--no-wait", "-g", "3", code=75)


def test_work_started_by_hand_a_moment_ago_is_not_granted_over(lab):
    lab.boot(n1=2).serve()
    lab.config.write_text(lab.config.read_text().replace('poll = "0.3s"', 'poll = "1h"'))
    assert lab.states("n1") == ["free", "free"]
    by_hand = lab.work_by_hand("n1", 0)

    assert lab.gpu("run", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "1\n"
    assert "unleased" in lab.gpu("run", "-g", "2", "--no-wait", "--", "true", code=75).stderr
    assert by_hand.poll() is None

    by_hand.kill()
    by_hand.wait()
    lab.gpu("run", "-g", "2", "--no-wait", "--", "true")


def test_a_gpu_is_granted_again_only_once_it_reads_clear(lab):
    lab.boot(n1=1).serve()
    first, second = lab.hold(), lab.detach("run", "--", "true")
    lab.set_gpu("n1", 0, unlisted=30_000)
    lab.finish()
    lab.gpu("wait", first)
    eventually(lambda: "unleased" in lab.lease(second)["reason"], lambda: lab.lease(second))
    lab.set_gpu("n1", 0)
    lab.gpu("wait", second)


def test_drained_gpus_take_no_new_work_and_stay_drained_after_a_restart(cluster):
    running = cluster.hold("--on", "n2")
    cluster.gpu("node", "drain", "n2", "n1:0", "--note", "new driver")
    eventually(lambda: (cluster.nodes["n2"].driver / "handles").read_text() == "0")
    cluster.kill_coordinator()
    cluster.restart_coordinator()

    assert cluster.states("n1") == ["drained", "free", "free", "free"]
    assert (cluster.node("n2")["state"], cluster.states("n2")) == ("drained", ["leased", "drained"])
    assert cluster.gpu("run", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "1\n"
    waiting = cluster.detach("run", "--on", "n2", "--", "true")
    assert "new driver" in cluster.lease(waiting)["reason"]

    cluster.gpu("node", "resume", "n2")
    cluster.gpu("wait", waiting)
    assert cluster.lease(running)["state"] == "running"


def test_a_node_that_is_slow_to_log_in_to_is_used_when_it_is_needed(lab):
    lab.boot(n1=1, n2=4).serve()
    (lab.nodes["n2"].home / ".bashrc").write_text("sleep 2\n")
    clients = [lab.spawn("gpu", "run", "-d", "--", "sleep", "600") for _ in range(3)]
    assert [client.wait() for client in clients] == [0] * 3
    eventually(lambda: [lease["state"] for lease in lab.status()["leases"]] == ["running"] * 3, lab.status)
