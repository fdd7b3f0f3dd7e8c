"""Exit code 0 means that a job finished, with all that it started."""

import os
import signal
import subprocess
import sys

import pytest

from gpucoord.node_programs.common import procs
from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually, is_running

POLITE = ["bash", "-c", 'trap "exit 0" TERM; echo $$ > started.$GPU_LEASE_ID; sleep 99 & wait']


@pytest.mark.shared
def test_a_job_that_exits_with_0_at_its_limit_gives_124(cluster):
    lease = cluster.next_id()
    assert "time" in cluster.gpu("run", "-t", "2s", "--strict", "--", *POLITE, code=124).stderr
    cluster.gpu("wait", lease, code=124)
    assert [cluster.lease(lease)[key] for key in ("state", "exit_code")] == ["expired", 0]
    assert "never start" in cluster.gpu("run", "--after", lease, "true", code=2).stderr
    cluster.gpu("run", "--array", "0-1", "-t", "2s", "--strict", "--", *POLITE, code=124)


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_job_that_is_released_gives_143(cluster):
    lease = cluster.next_id()
    foreground = cluster.spawn("gpu", "run", "--on", "n2", "--", *POLITE)
    cluster.written(f"started.{lease}")
    cluster.gpu("release", lease)
    assert foreground.wait(40) == 143
    cluster.gpu("wait", lease, code=143)
    assert cluster.lease(lease)["exit_code"] == 0


@pytest.mark.shared
def test_a_released_job_or_sweep_gives_143_and_can_be_retried(cluster):
    single, job = cluster.next_id(), ("--", "bash", "-c", f"[ -e mended ] || {{ {POLITE[-1]}; }}")
    for flags, first in (((), ""), (("--array", "0-1"), ".0")):
        lease = cluster.detach("run", *flags, *job)
        cluster.written(f"started.{lease}{first}")
        cluster.gpu("release", lease)
        cluster.gpu("wait", lease, code=143)
    (cluster.project / "mended").touch()
    for what in (single, f"{lease}.0", lease):
        cluster.gpu("wait", cluster.gpu("retry", what).stdout.strip())


@pytest.mark.only("n2")
def test_a_job_that_exits_with_0_on_ctrl_c_has_not_completed_unless_more_was_typed(cluster):
    terminal = cluster.terminal()
    for lease, keys, code in (("1", [], 143), ("2", ["go on"], 0)):
        job = f'trap "echo sav""ed; {"read more; " * bool(keys)}exit 0" INT; echo $$ > started.{lease}; sleep 99'
        terminal.type(f"clear; gpu run -- bash -c '{job}'; echo code $?.")
        cluster.written(f"started.{lease}")
        terminal.press("C-c")
        terminal.shows("saved")
        for line in keys:
            terminal.type(line)
        terminal.shows(f"code {code}.")


@pytest.mark.shared
@pytest.mark.only("n2")
def test_work_that_was_left_on_a_gpu_and_fails_there_fails_the_job_and_a_helper_does_not(cluster):
    crashes = cluster.detach("run", "--", "sh", "-c", "(python train.py 6; exit 7) &")
    helper = cluster.detach("run", "--", "sh", "-c", "python train.py 6 & (sleep 3; exit 7) &")
    assert "left running on the GPUs failed" in cluster.gpu("wait", crashes, code=7).stderr
    cluster.gpu("wait", helper)
    cluster.gpu("retry", crashes)


@pytest.mark.only("n2")
def test_a_foreground_job_gives_124_at_its_limit_without_the_coordinator(cluster):
    foreground = cluster.spawn("gpu", "run", "-t", "4s", "--strict", "--", *POLITE)
    cluster.written("started.1")
    cluster.reaches("1", "running")
    cluster.kill_coordinator()
    assert foreground.wait(40) == 124


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_job_that_a_shutdown_stops_has_not_completed(cluster):
    lease = cluster.detach("run", "--", *POLITE)
    job = procs.Stat(int(cluster.written(f"started.{lease}")))
    [sleep] = eventually(lambda: [each for each in procs.descendants(job.pid) if each.name == "sleep"])
    for pid in (job.parent, job.pid, sleep.pid):
        os.kill(pid, signal.SIGTERM)
    cluster.gpu("wait", lease, code=143)
    assert cluster.state_of(lease) == "lost"


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_lease_lasts_while_what_the_job_left_is_at_work(cluster):
    kinds = {"gpu": "python train.py 6", "cpu": "python -c 'import time\nwhile time.process_time() < 5: pass'"}
    leases = []
    for kind, work in kinds.items():
        first = cluster.detach("run", "--", "bash", "-c", f"({work}; touch {kind}) &")
        leases += [first, cluster.detach("run", "--after", first, "--", "test", "-e", kind)]
    cluster.gpu("wait", *leases)


@pytest.mark.only("n2")
def test_work_on_the_gpu_outlasts_the_limit_for_idle_processes_and_to_stop_it_is_no_success(cluster):
    idle = cluster.spawn("gpu", "run", "--", "sh", "-c", "sleep 600 & echo $! > idle")
    cluster.written("idle")
    lease = cluster.detach("run", "--", "sh", "-c", "python train.py 600 &")
    assert b"idle for 30s, and was stopped: sleep" in idle.communicate(timeout=80)[1]
    assert idle.returncode == 0 and not is_running(cluster.written("idle"))
    eventually(lambda: "step 37/" in cluster.gpu("logs", lease).stdout)
    cluster.gpu("release", lease)
    cluster.gpu("wait", lease, code=143)


def test_a_job_that_is_released_as_it_starts_stops_at_once(lab):
    lab.boot(n1=8).serve(policy="").configure()
    lab.config.write_text(lab.config.read_text().replace('kill_after = "2s"', 'kill_after = "60s"'))
    for _ in range(6):
        sweep = lab.detach("run", "--array", "0-7", "--", "sh", "-c", "sleep 100; true")
        lab.gpu("release", "-y", sweep)
        lab.reaches(sweep, "released")
        assert {each["signal"] for each in lab.json("history", "--sweep", sweep)} <= {None, signal.SIGTERM}


@pytest.mark.only("n2")
@pytest.mark.parametrize("doomed", ["runs/*", "."])
def test_a_job_whose_folder_was_deleted_still_stops(cluster, doomed):
    lease = cluster.hold("--on", "n2")
    pid = cluster.written(f"started.{lease}")
    cluster.reaches(lease, "running")
    cluster.run("sh", "-c", f"cd {cluster.state_dir('n2')} && rm -rf {doomed.replace('.', '$PWD')}")
    cluster.gpu("release", lease)
    assert cluster.reaches(lease, "released")["signal"] == signal.SIGTERM
    assert not is_running(pid)


@pytest.mark.only("n2")
def test_a_job_whose_folder_was_deleted_still_reports_its_own_end(cluster):
    lease = cluster.detach("run", "--on", "n2", "--", "sh", "-c", f"{UNTIL_DONE[-1]}; exit 7")
    cluster.written(f"started.{lease}")
    cluster.run("sh", "-c", f"rm -rf {cluster.state_dir('n2')}/runs/*")
    cluster.finish()
    cluster.gpu("wait", lease, code=7)


def test_a_job_is_not_forked_while_a_thread_is_still_ending():
    script = """
import os, threading, time
from gpucoord.node_programs.supervisor.child import Child
os.register_at_fork(before=lambda: print(len(os.listdir("/proc/self/task")), flush=True))
threading.Thread(target=time.sleep, args=(0.3,)).start()
Child(["true"], "/", dict(os.environ), ["terminal"] * 3, lambda: None).start(lambda pid: None)
"""
    threads_at_forks = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert threads_at_forks.split() == ["1", "1"]
