"""A forked supervisor is like one that its pane has started, and shares no fate with the fork server."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest

from gpucoord.node_programs.common import host, procs
from gpucoord.node_programs.jobs.starting import warm_start
from gpucoord.node_programs.supervisor import cgroups
from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually, is_running

# What a job can see of the processes that started it.
REPORT = (
    "ulimit -a; umask; nice; ls /proc/$$/fd; grep -E '^(Sig[BIC]|Groups|Cpus_allowed:)' /proc/self/status; "
    "cat /proc/self/cgroup /proc/self/oom_score_adj; env | cut -d= -f1 | sort; echo $TERM"
)


def servers(lab):
    found = set()
    for pid in lab.processes():
        with contextlib.suppress(OSError):
            found |= {pid} if procs.Stat(pid).name == procs.FORK_SERVER and is_running(pid) else set()
    return found


def warm_up(lab):
    """Run a job, and return the pid of the fork server that it leaves."""
    lab.gpu("run", "true")
    return eventually(lambda: len(found := servers(lab)) == 1 and found.pop())


def supervisor_of(lab, lease):
    leader = procs.Stat(int(lab.written(f"started.{lease}"))).parent
    return procs.Stat(procs.Stat(leader).parent)


def forked(lab, script=UNTIL_DONE[-1]):
    """Start a job, and return its lease, its supervisor and the fork server that made that."""
    server = warm_up(lab)
    lease = lab.detach("run", "--", "sh", "-c", script)
    supervisor = supervisor_of(lab, lease)
    assert supervisor.parent == server
    return lease, supervisor.pid, server


def test_nothing_of_the_server_or_of_its_first_job_reaches_a_later_job(lab):
    lab.boot(n1=2).serve()

    def report():
        lease = lab.detach("run", "--", "sh", "-c", REPORT)
        lab.gpu("wait", lease)
        return lab.gpu("logs", lease).stdout

    from_a_new_python = report()
    os.kill(warm_up(lab), signal.SIGKILL)
    eventually(lambda: not servers(lab))
    lab.run("sh", "-c", "umask 077; ulimit -n 200; trap '' HUP; FIRST=secret nice -n 7 gpu run true")
    [server] = eventually(lambda: servers(lab))
    assert report() == from_a_new_python and servers(lab) == {server}

    os.setpriority(os.PRIO_PROCESS, server, 19)
    assert report() == from_a_new_python
    eventually(lambda: not is_running(server))


def test_a_forked_supervisor_has_its_pane_and_is_known_by_its_own_lease(lab):
    lab.boot(n1=2).serve()
    script = "trap 'stty size' WINCH; echo $$ > started.$GPU_LEASE_ID; echo ready; until read x; do :; done; echo $x"
    lease, supervisor, server = forked(lab, script)
    name, run_directory, window = filter(None, procs.command_line(supervisor))
    assert (name, window) == (procs.SUPERVISOR, "main") and "/runs/" not in " ".join(procs.command_line(server))
    assert procs.origins(int(lab.written(f"started.{lease}")))["token"] in run_directory
    assert [stat.pid for stat in procs.supervisors_of(run_directory)][:1] == [supervisor]
    pane = int(lab.tmux("n1", "list-panes", "-t", f"gpu-{lease}", "-F", "#{pane_pid}"))
    assert {stat.name for stat in procs.everything() if pane in (stat.pid, stat.parent)} == {"sh"}
    terminal = lab.terminal(columns=111)
    terminal.type(f"gpu attach {lease}")
    terminal.shows(" 111\n")
    terminal.tmux("resize-window", "-x", "93")
    terminal.shows(" 93\n")
    terminal.type("typed")
    terminal.shows(f"lease {lease} completed")
    assert lab.gpu("logs", lease).stdout.endswith("typed\n")
    eventually(lambda: lab.tmux("n1", "ls") == "")
    terminal.type(f"gpu attach {lease}")
    terminal.shows(f"lease {lease} has ended: completed")


def test_a_forked_supervisor_outlives_the_server_tmux_the_link_and_the_coordinator(lab):
    lab.boot(n1=4, n2=0).serve(nodes=["n1"])
    doomed, supervisor, _ = forked(lab)
    os.kill(supervisor, signal.SIGKILL)
    assert lab.reaches(doomed, "lost")["reason"] == "its supervisor was killed"
    eventually(lambda: lab.tmux("n1", "ls") == "")

    script = f"{UNTIL_DONE[-1]}; echo after; exit 5"
    first, _, server = forked(lab, script)
    os.killpg(os.getpgid(server), signal.SIGKILL)
    eventually(lambda: not servers(lab))
    second, _, server = forked(lab, script)
    lab.tmux("n1", "kill-server")
    eventually(lambda: not is_running(server))  # a new tmux server has another address for its own
    for gate in lab.node_programs("gate"):
        os.kill(gate, signal.SIGKILL)
    lab.kill_coordinator()
    lab.finish()
    lab.serve(nodes=["n1"])
    for lease in (first, second):
        lab.gpu("wait", lease, code=5)
        assert lab.gpu("logs", lease).stdout == "after\n"


def test_stopping_the_first_job_spares_those_that_were_forked_and_a_stalled_server_is_replaced(lab):
    lab.boot(n1=4).serve()
    first = lab.hold()
    lab.written(f"started.{first}")
    second, supervisor, server = forked(lab)
    lab.gpu("release", first)
    lab.reaches(first, "released")
    assert is_running(supervisor) and is_running(server)
    os.kill(server, signal.SIGSTOP)
    assert lab.gpu("run", "echo", "fine").stdout == "fine\n"
    eventually(lambda: not is_running(server))
    lab.finish()
    lab.gpu("wait", second)


def test_a_job_runs_once_if_tmux_closes_its_pane_at_once_or_has_its_name(lab):
    lab.boot(n1=4).serve()
    warm_up(lab)
    lab.tmux("n1", "new-session", "-d", "-s", "gpu-2", "sleep 600")
    lease = lab.hold()
    lab.written(f"started.{lease}")
    assert lab.tmux("n1", "ls", "-F", "#S").split()[1].startswith(f"gpu-{lease}-")
    lab.tmux("n1", "set-hook", "-g", "after-set-environment", "kill-session")
    sweep = lab.detach("run", "--array", "1-6", "--", "sh", "-c", "echo $GPU_ARRAY_INDEX >> ran")
    lab.gpu("wait", sweep)
    assert sorted(lab.written("ran").split()) == list("123456")


def test_an_idle_server_ends_by_itself_and_another_version_never_asks_it(tmp_path):
    program = tmp_path / "supervisor-1"
    program.write_text(
        "import sys; from gpucoord.node_programs.supervisor import cgroups, fork_server as it\n"
        "it.IDLE_S = float(sys.argv[1]); it.leave_behind()"
    )

    def start(idle_s):
        env = os.environ | {"TMUX": f"socket,{os.getpid()},0"}
        subprocess.run([sys.executable, program, idle_s, "room for its name" * 3], env=env, check=True)

    def server_of(path):
        with warm_start.connect(os.getpid(), str(path)) or contextlib.nullcontext() as connection:
            return connection and host.peer_pid(connection)

    start("600")
    server = eventually(lambda: server_of(program))
    try:
        assert server_of(tmp_path / "supervisor-2") is None
    finally:
        os.killpg(server, signal.SIGKILL)
    eventually(lambda: not is_running(server))
    start("0.2")

    def is_address_free():
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as trial, contextlib.suppress(OSError):
            trial.bind(warm_start.address(os.getpid(), str(program)))
            return True

    eventually(is_address_free)


def test_another_accounts_socket_at_the_address_is_not_asked(monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(warm_start.address(os.getpid(), "supervisor"))
        listener.listen()
        warm_start.connect(os.getpid(), "supervisor").close()
        monkeypatch.setattr(host, "peer_uid", lambda connection: os.getuid() + 1)
        assert warm_start.connect(os.getpid(), "supervisor") is None


@pytest.mark.parametrize(("of_pane", "joined"), [("0::/pane.scope\n", True), ("4:memory:/old\n", False)])
def test_a_forked_supervisor_joins_the_scope_that_tmux_gave_its_pane(tmp_path, monkeypatch, of_pane, joined):
    for name, text in {"7/cgroup": of_pane, "self/cgroup": "0::/first.scope\n", "pane.scope/cgroup.procs": ""}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    for name in ("PROC", "ROOT"):
        monkeypatch.setattr(cgroups, name, str(tmp_path))
    cgroups.join_that_of(7)
    assert (tmp_path / "pane.scope/cgroup.procs").read_text() == (str(os.getpid()) if joined else "")
