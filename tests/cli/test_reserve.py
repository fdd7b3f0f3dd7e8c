"""Reservations: their time limits, and the kinds that start nothing."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.waiting import eventually, is_running


def python(cluster, source, **options):
    return cluster.run(sys.executable, "-c", textwrap.dedent(source), **options)


@pytest.mark.only("n1")
def test_a_reservation_past_its_time_lasts_while_it_works_and_no_longer(cluster):
    lease = cluster.detach("reserve", "--gpu-ids", "0", "-t", "4s")
    work = cluster.work_by_hand("n1", 0)
    eventually(lambda: cluster.lease(lease)["overtime"], lambda: cluster.lease(lease))
    assert "over)" in cluster.gpu().stdout
    work.kill()
    assert cluster.reaches(lease, "expired")["reason"] == "its time was up"
    cluster.gpu("wait", lease, code=124)


@pytest.mark.shared
@pytest.mark.only("n2")
def test_without_a_terminal_reserve_prints_the_id_and_its_limit(cluster):
    lease = cluster.next_id()
    result = cluster.gpu("reserve", "--on", "n2")
    assert result.stdout == f"{lease}\n"
    assert "empty for 4h" in result.stderr
    assert cluster.lease(lease)["state"] == "running"
    assert "needs a terminal" in cluster.gpu("attach", code=2).stderr


@pytest.mark.only("n1")
@pytest.mark.parametrize("form", ["{}", "true; timeout 60 {} 2>/dev/null", "{} | tee copy"])
def test_an_exported_lease_lasts_as_long_as_its_shell(cluster, form):
    script = f'eval "$({form.format("gpu reserve --export -g 2")})"; echo $CUDA_VISIBLE_DEVICES; read line'
    shell = cluster.spawn("bash", "-c", script, stdin=subprocess.PIPE)
    assert shell.stdout.readline() == b"0,1\n"
    cluster.kill_coordinator()
    cluster.restart_coordinator()
    assert cluster.states("n1") == ["leased", "leased", "free", "free"]
    shell.communicate(b"\n")
    cluster.reaches("1", "completed")


@pytest.mark.shared
@pytest.mark.only("n1")
def test_releasing_an_exported_lease_signals_nothing(cluster):
    lease = cluster.next_id()
    script = 'eval "$(gpu reserve --export)"; sleep 600 >/dev/null 2>&1 & gpu release; echo $!'
    assert is_running(cluster.run("bash", "-c", script).stdout)
    assert cluster.lease(lease)["state"] == "released"


@pytest.mark.shared
def test_a_failed_export_fails_its_eval(cluster):
    cluster.hold("--on", "n1", "-g", "4")
    for flags, code in [("--no-wait", 75), ("-g 99", 2), ("--no-such-flag", 2), ("--on n2", 2), ("-d", 2)]:
        result = cluster.run("sh", "-c", f'eval "$(gpu reserve --export {flags})" && echo went on', code=code)
        assert result.stdout == ""


def test_adopting_leases_my_work_where_it_is_and_never_signals_it(cluster):
    assert "nothing to adopt" in cluster.gpu("reserve", "--adopt", code=1).stderr
    work = [cluster.work_by_hand("n2", 1), cluster.work_by_hand("n1", 1), cluster.work_by_hand("n1", 3)]
    assert cluster.gpu("reserve", "--adopt", "--note", "mine").stdout == "1\n2\n"
    assert (cluster.states("n1"), cluster.states("n2")) == (["free", "leased"] * 2, ["free", "leased"])
    cluster.gpu("release", "--all")
    assert cluster.states("n1") == ["free", "unleased"] * 2
    assert [process.poll() for process in work] == [None] * 3


@pytest.mark.only("n1")
def test_the_python_api_sets_and_restores_this_processs_variables(cluster):
    source = """
        import os, subprocess, gpucoord
        os.environ["CUDA_VISIBLE_DEVICES"] = "before"
        with gpucoord.reserve(gpus=2, time="2h", note="notebook", project="thesis") as lease:
            print(lease.id, lease.node, lease.gpu_ids, os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
            if os.fork() == 0:
                lease.release()
                os._exit(0)
            os.wait()
            print("running" in subprocess.check_output(["gpu", "show"], text=True))
        print(os.environ["CUDA_VISIBLE_DEVICES"], "GPU_LEASE_ID" in os.environ)
    """
    assert python(cluster, source).stdout == "1 n1 (0, 1) 0,1\nTrue\nbefore False\n"
    lease = cluster.lease("1")
    assert (lease["state"], lease["time_s"], lease["note"], lease["project"]) == (
        "released",
        7200,
        "notebook",
        "thesis",
    )


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_python_lease_ends_with_its_process_and_refusals_are_exceptions(cluster):
    lease = cluster.next_id()
    source = """
        import os, gpucoord
        gpucoord.reserve(gpu_ids=[0, 1, 2, 3])
        for arguments in ({"wait": False}, {"gpus": 9}, {"time": 30}):
            try:
                gpucoord.reserve(**arguments)
            except gpucoord.GpuError as error:
                print(type(error).__name__, flush=True)
        os.kill(os.getpid(), 9)
    """
    assert python(cluster, source, code=-9).stdout.split() == ["NoRoom", "BadRequest", "BadRequest"]
    cluster.reaches(lease, "completed")
