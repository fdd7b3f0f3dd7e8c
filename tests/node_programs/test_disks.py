"""What leases leave on a node's disk, and what happens when it is full."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest

from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually

MONTH_AGO = (time.time() - 31 * 86400,) * 2


def holding(cluster, secret):
    files = (path for node in cluster.nodes for path in cluster.state_dir(node).rglob("*.json"))
    return [path for path in files if path.exists() and secret in path.read_text()]


def test_a_node_with_a_full_home_is_set_aside_and_fails_no_member_of_a_sweep(lab):
    lab.add_node("n1", 1)
    node = lab.add_node("n2", 2)
    node.sshd.launcher = lab.own_disk_at(node.home / ".local", "4m")
    (node.home / ".local").mkdir()
    lab.boot().serve()
    first = lab.hold("--on", "n2", "-g", "2")
    lab.written(f"started.{first}")
    sweep = lab.detach("run", "--after", first, "--array", "0-11", "--", "printenv", "HOSTNAME")
    lab.run("ssh", "n2", "cat /dev/zero > ~/.local/full", code=1)
    lab.finish()
    assert "No space left" in str(eventually(lambda: lab.node("n2")["set_aside"]))
    assert lab.reaches(sweep, "completed")["sweep"]["states"]["completed"] == 12
    assert "No space left" in lab.gpu("doctor", code=1).stdout
    lab.run("ssh", "n2", "rm ~/.local/full")
    assert lab.gpu("run", "--on", "n2", "printenv", "HOSTNAME").stdout == "n2\n"


def test_the_job_file_of_a_client_that_was_stopped_at_any_moment_is_removed(cluster):
    for number in (signal.SIGINT, signal.SIGKILL) * 3:
        client = cluster.spawn("gpu", "run", "-d", "--on", "n1,n2", "true", env={"HF_TOKEN": "hush"})
        before = set(cluster.job_files())
        while client.poll() is None and set(cluster.job_files()) <= before:
            pass  # `eventually` would sleep through the moment between the file and the lease
        client.send_signal(number)
        client.wait()
    eventually(lambda: not holding(cluster, "hush"), lambda: holding(cluster, "hush"))


def test_an_old_recipe_and_a_job_file_that_a_restore_has_forgotten_are_removed(cluster):
    cluster.gpu("run", "--on", "n2", "--", "false", "--api-key", "old", code=1)
    cluster.gpu("run", "--on", "n2", "--", "false", "--api-key", "recent", env={"MYSQL_PWD": "hush"}, code=1)
    eventually(lambda: not cluster.job_files())
    assert not holding(cluster, "hush")
    [old] = [path for path in holding(cluster, '"old"') if path.parent.name == "recipes"]
    os.utime(old, MONTH_AGO)
    cluster.hold("--on", "n2", "-g", "2")
    kept = cluster.detach("run", "--on", "n2", "true", env={"HF_TOKEN": "needed"})
    cluster.gpu("backup", "copy.db")
    cluster.detach("run", "--on", "n2", "true", env={"HF_TOKEN": "hush"})
    cluster.kill_coordinator()
    cluster.gpu("backup", "--restore", "copy.db")
    cluster.restart_coordinator()
    eventually(lambda: not holding(cluster, "hush") and not old.exists())
    assert holding(cluster, '"recent"')
    cluster.finish()
    cluster.gpu("wait", kept)


@pytest.mark.only("n2")
def test_a_value_given_with_e_is_not_in_ps_while_the_job_runs(cluster):
    flags = ("-e", "HF_TOKEN=hush", "--env=KEY=hush", "-eOTHER=hush")
    client = cluster.spawn("gpu", "run", "--on", "n2", *flags, "--", "sh", "-c", f"env > seen; {UNTIL_DONE[-1]}")
    cluster.written("started.1")
    assert cluster.written("seen").count("=hush") == 3
    pids = list(cluster.processes())
    assert client.pid in pids
    shown = cluster.run("ps", "-ww", "-o", "args=", "-p", ",".join(map(str, pids))).stdout
    assert "HF_TOKEN=" in shown and "hush" not in shown


def test_clean_removes_the_old_logs_of_ended_leases_and_nothing_else(cluster):
    live = cluster.hold("--on", "n2")
    cluster.gpu("run", "--on", "n2", "echo", "old")
    cluster.gpu("run", "--on", "n2", "echo", "kims", env={"GPU_USER": "kim"})
    for path in cluster.state_dir("n2").glob("runs/**/*"):
        with contextlib.suppress(FileNotFoundError):  # the live one is replacing a file
            os.utime(path, MONTH_AGO)
    cluster.gpu("run", "--on", "n2", "echo", "new")
    log = Path(cluster.lease("2")["log"].replace("~", str(cluster.nodes["n2"].home)))
    assert log.read_text() == "old\n" and str(log.parent.name) in cluster.gpu("show", "2").stdout

    assert "n2: would remove" in cluster.gpu("clean", "--dry-run").stdout and log.exists()
    assert [each["leases"] for each in cluster.json("clean")] == [[], ["2"]]
    assert "deleted" in cluster.gpu("logs", "2", code=1).stderr and not log.parent.exists()
    assert cluster.gpu("logs", "4").stdout == "new\n"
    assert [each["leases"] for each in cluster.json("clean", "--older", "0")] == [[], ["4"]]
    assert cluster.gpu("logs", "3", env={"GPU_USER": "kim"}).stdout == "kims\n"
    cluster.finish()
    cluster.gpu("wait", live)
    assert "is not a time" in cluster.gpu("clean", "--older", "soon", code=2).stderr


def test_doctor_says_when_there_are_many_logs(cluster):
    assert "gpu clean" not in cluster.gpu("doctor").stdout
    (folder := cluster.state_dir("n2") / "runs/many").mkdir(parents=True)
    for number in range(5000):
        (folder / str(number)).touch()
    assert "gpu clean" in cluster.gpu("doctor", code=None).stdout


def test_a_full_disk_costs_the_log_and_not_the_job_or_its_exit_code(lab):
    lab.add_node("n2", 1).sshd.launcher = lab.own_disk_at(lab.root / "n2/home", size="1m")
    lab.boot(n1=1).serve()
    lease = lab.detach("run", "--on", "n2", "--", "sh", "-c", f"seq 500000; {UNTIL_DONE[-1]}; exit 4")
    lab.written(f"started.{lease}")
    lab.finish()
    lab.gpu("wait", lease, code=4)
    assert "bytes are missing" in lab.gpu("logs", lease).stderr


def test_an_order_that_fails_on_a_full_disk_holds_up_no_stop(lab):
    lab.add_node("n2", 1).sshd.launcher = lab.own_disk_at(lab.root / "n2/home", size="1m")
    lease = lab.boot(n1=1).serve().hold("--on", "n2", "-t", "1h", "--strict")
    lab.run("ssh", "n2", f"head -c 2M /dev/zero > {lab.nodes['n2'].home}/filler", code=1)
    assert "enforces the old limit" in lab.gpu("extend", "1h", code=1).stderr
    lab.gpu("release")
    assert lab.reaches(lease, "released")["exit_code"] == 143
