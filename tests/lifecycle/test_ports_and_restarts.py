"""`--port` and `--restart`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from gpucoord.node_programs.common import procs
from tests.support.waiting import eventually, fetch, free_port, is_running

NOTES_EACH_START = "echo $$ >> pids; echo on $HOSTNAME:$CUDA_VISIBLE_DEVICES; until [ -e done ]; do sleep 0.15; done"


@pytest.fixture
def quick(lab):
    return lab.boot(n1=1, n2=1).serve(policy='restart_after = "0.1s"\nrestart_limit = 2')


def starts(cluster, number):
    eventually(lambda: len(cluster.written("pids").split()) >= number)
    return list(map(int, cluster.written("pids").split()))


def supervisor_of(pid):
    return procs.Stat(procs.Stat(pid).parent).parent


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_tunnel_leads_to_the_server_for_as_long_as_the_command_runs(cluster):
    lease = cluster.next_id()
    port = free_port()
    (cluster.project / "page").write_text("served")
    server = ("--port", str(port), "--on", "n2", "--", "python", "-m", "http.server", "-b", "127.0.0.1", str(port))
    run = cluster.spawn("gpu", "run", *server)
    ours = int(re.search(rf"localhost:(\d+) leads to port {port} on n2", run.stderr.readline().decode())[1])
    eventually(lambda: fetch(ours, "/page") == "served")
    assert f"ssh -N -L {port}:localhost:{port} n2" in cluster.gpu("show", lease).stdout
    assert f"has port {port}" in cluster.gpu("run", "--no-wait", *server, code=75).stderr

    run.kill()
    eventually(lambda: fetch(ours) is None)
    logs = cluster.spawn("gpu", "logs", lease, "-f")
    assert fetch(int(re.search(r"localhost:(\d+)", logs.stderr.readline().decode())[1]), "/page") == "served"


@pytest.mark.shared
def test_automatic_ports_differ_and_reach_commands_shells_members_and_retries(cluster):
    lease = cluster.next_id()
    (cluster.project / "page").write_text("served")
    fixed, script = free_port(), "echo {port2} $GPU_PORT2 > second; exec python -m http.server -b 127.0.0.1 {port}"
    run = cluster.spawn("gpu", "run", "--on", "n2", "--port", "auto", "--port", str(fixed), "sh", "-c", script)
    (ours, first), (_, second) = (
        re.findall(r"(\d+) leads to port (\d+)", run.stderr.readline().decode())[0] for _ in "12"
    )
    eventually(lambda: fetch(int(ours), "/page") == "served")
    assert cluster.written("second").split() == [second, second] == [str(fixed)] * 2
    shown = cluster.json("show", lease)
    assert (shown["port"], shown["ports"]) == (int(first), [int(first), fixed])
    assert (
        f"has port {fixed}"
        in cluster.gpu("run", "--no-wait", "--on", "n2", "--port", str(fixed), "true", code=75).stderr
    )

    shell = cluster.json("reserve", "-d", "--on", "n2", "--port", "auto")
    assert cluster.gpu("exec", shell["id"], "--", "printenv", "GPU_PORT").stdout.split() == [str(shell["port"])]
    assert (
        "another lease there has" in cluster.gpu("run", "-g", "0", "--port", str(shell["port"]), "true", code=1).stderr
    )
    sweep = cluster.hold("--array", "0-1", "--port", "auto")
    cluster.written(f"started.{sweep}.0"), cluster.written(f"started.{sweep}.1")
    of_members = [cluster.json("show", f"{sweep}.{number}")["port"] for number in (0, 1)]
    assert len({int(first), shell["port"], *filter(None, of_members)}) == 4

    cluster.gpu("release", lease, sweep, shell["id"])
    cluster.reaches(lease, "released")
    cluster.gpu("run", "--nodes", "2", "--port", "auto", "sh", "-c", "echo {port} > rank$NODE_RANK")
    assert min(int(cluster.written(f"rank{rank}")) for rank in (0, 1)) >= 61000
    assert "{port2}, and no --port is left" in cluster.gpu("retry", lease, "--port", "auto", code=None).stderr
    again = cluster.json("retry", lease)
    eventually(lambda: fetch(cluster.json("show", again["id"])["port"], "/page") == "served")


def test_an_automatic_port_avoids_a_program_without_a_lease(tmp_path):
    take = "import sys; from gpucoord.node_programs.jobs import ports; ports.take(ports.Run(sys.argv[1]), [0])"
    (folder := tmp_path / f"{os.urandom(16).hex()}.n1.1").mkdir()

    def chosen():
        subprocess.run([sys.executable, "-c", take, folder], check=True)
        return json.loads((folder / "ports.json").read_text())[0]

    with socket.create_server(("127.0.0.2", usual := chosen())):
        assert chosen() != usual


def test_the_tunnel_follows_an_automatic_port_through_a_restart(quick):
    (quick.project / "page").write_text("served")
    script = "echo $$ >> pids; exec python -m http.server -b 127.0.0.1 {port}"
    run = quick.spawn("gpu", "run", "--restart", "--port", "auto", "sh", "-c", script)
    ours = int(next(filter(None, (re.search(rb"localhost:(\d+) leads", line) for line in run.stderr)))[1])
    eventually(lambda: fetch(ours, "/page") == "served")
    os.kill(starts(quick, 1)[0], signal.SIGKILL)
    starts(quick, 2)
    eventually(lambda: fetch(ours, "/page") == "served")


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_port_that_something_else_has_is_never_tunnelled_to(cluster):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = str(stranger.getsockname()[1])
        assert "something else already listens" in cluster.gpu("run", "--port", port, "true", code=1).stderr


def test_a_crashing_job_comes_back_a_bounded_number_of_times(quick):
    result = quick.gpu("run", "--restart", "--", "sh", "-c", "echo try; exit 4", code=4)
    assert result.stdout == quick.gpu("logs", "1").stdout == "try\n" * 3
    assert "restarted 2 times in a row" in result.stderr
    assert quick.gpu("run", "--restart", "--", "echo", "once").stdout == "once\n"
    eventually(lambda: not quick.job_files())


def test_starts_that_are_over_before_their_followers_hear_of_them_are_shown(quick):
    crashes = "echo try; until [ -e done ]; do sleep 0.15; done; exit 4"
    followers = [quick.spawn("gpu", "run", "--restart", "--", "sh", "-c", crashes)]
    assert followers[0].stdout.readline() == b"try\n"
    followers.append(quick.spawn("gpu", "logs", "1", "-f"))
    assert followers[1].stdout.readline() == b"try\n"
    for follower in followers:
        follower.send_signal(signal.SIGSTOP)
    quick.finish()
    quick.reaches("1", "failed")
    for follower in followers:
        follower.send_signal(signal.SIGCONT)
        assert follower.stdout.read() == b"try\n" * 2


def test_it_moves_off_a_failed_gpu(quick):
    lease = quick.detach("run", "--restart", "--", "sh", "-c", NOTES_EACH_START)
    [first] = starts(quick, 1)
    quick.set_gpu("n1", 0, "ecc")
    starts(quick, 2)
    assert not is_running(first)
    quick.finish()
    quick.gpu("wait", lease)
    assert re.findall(r"on \S+", quick.gpu("logs", lease).stdout) == ["on n1:0", "on n2:0"]
    assert "n1:0 failed" in quick.gpu("show", lease).stdout


def test_it_comes_back_from_a_lost_node_only_on_proof(quick):
    lease = quick.detach("run", "--restart", "--on", "n2", "--", "sh", "-c", NOTES_EACH_START)
    [first] = starts(quick, 1)
    quick.signal_sshd("n2", signal.SIGKILL)
    quick.node_reaches("n2", "unreachable")
    os.kill(supervisor_of(first), signal.SIGKILL)
    eventually(lambda: not is_running(first))
    assert quick.lease(lease)["state"] == "running"
    quick.nodes["n2"].start()
    starts(quick, 2)
    assert quick.lease(lease)["restarts"] == 1


def test_it_does_not_come_back_beside_a_copy_that_outlived_its_supervisor(quick):
    lease = quick.detach("run", "--restart", "--", "sh", "-c", f"trap '' HUP; {NOTES_EACH_START}")
    [first] = starts(quick, 1)
    os.kill(supervisor_of(first), signal.SIGKILL)
    assert "may still be running" in quick.reaches(lease, "lost")["reason"]
    assert (starts(quick, 1), is_running(first)) == ([first], True)


@pytest.mark.shared
@pytest.mark.only("n2")
def test_ctrl_c_ends_it_for_good_whatever_it_exits_with(cluster):
    lease = cluster.next_id()
    terminal = cluster.terminal()
    terminal.type("gpu run --restart -- sh -c 'trap \"exit 1\" INT; echo rea''dy; sleep 600'")
    terminal.shows("ready")
    terminal.press("C-c")
    cluster.reaches(lease, "released")
