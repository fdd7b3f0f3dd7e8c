"""`gpu exec`: what the command gets, what comes back, and whose it is."""

import os
import select
import signal
import subprocess

import pytest

from gpucoord.node_programs.common import procs
from tests.support.waiting import eventually, is_running

HOSTILE = "a'b\"c $(touch hacked) `touch hacked`\n; -- * \udcff"
EVERY_BYTE = bytes(range(256))
STAYS = "echo $$ > pid; exec sleep 600"
BUSY = "import os; open('busy', 'w').write(str(os.getpid()))\nwhile True: pass"


def reserve(user, *flags, **options):
    lease = user.detach("reserve", *flags, **options)
    user.reaches(lease, "running")
    return lease


def close_shell(cluster, lease, node="n1"):
    cluster.tmux(node, "kill-session", "-t", f"=gpu-{lease}")


def own_files(cluster, node="n1"):
    return sorted(path.name for path in cluster.state_dir(node).glob("runs/*/without-tmux-*"))


@pytest.mark.parametrize("place", ["its node", "another node", "a laptop"])
def test_a_command_has_the_leases_surroundings_and_my_streams(cluster, place):
    node = "n1" if place == "its node" else "n2"
    cluster.hold("--on", node)
    lease = reserve(cluster, "--on", node, env={"GIVEN": "at reserve"})
    here = {"env": (cluster.laptop() if place == "a laptop" else {}) | {"GIVEN": "at exec"}, "cwd": "/"}
    script = 'echo "$PWD $GIVEN $GPU_LEASE_ID $CUDA_VISIBLE_DEVICES $HOSTNAME $1"; cat; printf "no\\r\\n" >&2; exit 255'
    data = EVERY_BYTE * 12_000

    result = cluster.gpu("exec", lease, "--", "sh", "-c", script, "sh", HOSTILE, input=data, code=255, **here)

    assert result.stdout == f"{cluster.project} at reserve {lease} 1 {node} {HOSTILE}\n" + os.fsdecode(data)
    assert result.stderr == "no\r\n"
    assert not (cluster.project / "hacked").exists()
    cluster.gpu("exec", lease, "--", "sh", "-c", "kill -9 $$", code=137, **here)
    assert "no-such-program" in cluster.gpu("exec", lease, "--", "no-such-program", code=127, **here).stderr
    eventually(lambda: not own_files(cluster, node), lambda: own_files(cluster, node))
    assert cluster.state_of(lease) == "running"


@pytest.mark.shared
def test_it_behaves_in_pipelines_and_scripts(cluster):
    lease = cluster.hold("--on", "n2")
    cluster.add_to_file("n2", ".profile", "export CUDA_VISIBLE_DEVICES=7")
    inside = f"gpu exec {lease} --"

    def shell(line):
        return cluster.run("bash", "-c", line).stdout

    assert shell(f"{inside} yes | head -1; echo ${{PIPESTATUS[0]}}") == "y\n141\n"
    assert shell(f"printf 'a\\nb\\n' | while read x; do {inside} echo $x; done") == "a\nb\n"
    assert shell(f"{inside} sh -c 'echo 1; echo 2 >&2; echo 3' 2>&1") == "1\n2\n3\n"
    assert shell(f"{inside} bash -lc 'echo $CUDA_VISIBLE_DEVICES'") == "0\n"
    assert shell(f"{inside} sh -c 'true < /dev/tty' 2>/dev/null || echo no terminal") == "no terminal\n"
    assert shell(f"gpu exec '#{lease}' --on n2 echo --on -- x; gpu exec -- echo implied") == "--on -- x\nimplied\n"
    assert "No space" in cluster.run("sh", "-c", f"{inside} echo x > /dev/full", code=1).stderr

    talk = cluster.spawn("gpu", "exec", lease, "--", "cat", stdin=subprocess.PIPE)
    for line in (b"one\n", b"two\n"):  # a debugger's protocol needs each answer before the next question
        os.write(talk.stdin.fileno(), line)
        assert talk.stdout.readline() == line
    assert talk.communicate() == (b"", b"") and talk.returncode == 0


@pytest.mark.shared
@pytest.mark.only("n2")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_command_although_its_input_is_blocked(cluster, number):
    lease = cluster.hold("--on", "n2")
    script = "trap 'echo caught; exit 7' INT TERM; echo $$ > pid; while :; do sleep 0.05; done"
    with open("/dev/zero", "rb") as endless:
        client = cluster.spawn("gpu", "exec", lease, "--", "sh", "-c", script, stdin=endless)
    cluster.written("pid")
    client.send_signal(number)
    assert (client.communicate(timeout=40)[0], client.returncode) == (b"caught\n", 7)
    assert cluster.state_of(lease) == "running"


@pytest.mark.shared
@pytest.mark.only("n2")
def test_on_a_terminal(cluster):
    cluster.add_to_file("n2", ".bashrc", "export CUDA_VISIBLE_DEVICES=7")
    lease = reserve(cluster, "--on", "n2")
    terminal = cluster.terminal(columns=91, rows=33)
    terminal.type(f"gpu exec {lease} -- sh -c 'stty size; read x; echo got-$x; sleep 600'; echo code=$?")
    terminal.shows("33 91")
    terminal.type("key")
    terminal.shows("got-key")
    terminal.press("C-c")
    terminal.wait_for_prompt()
    terminal.type("echo code=$?")
    terminal.shows("code=130")

    terminal.type(f"gpu exec {lease}; echo left=$?")
    terminal.shows(f"n2 (lease {lease})")
    terminal.tmux("resize-window", "-x", "100", "-y", "40")
    terminal.type('until [ "$(stty size)" = "40 100" ]; do sleep 0.05; done; echo sees=$CUDA_VISIBLE_DEVICES')
    terminal.shows("sees=0")
    terminal.type(f"sh -c '{STAYS}'")
    cluster.written("pid")
    terminal.press("C-z")
    terminal.shows("Stopped")
    terminal.type("kill -9 %1; disown; exit 5")
    terminal.shows("left=5")


@pytest.mark.shared
@pytest.mark.only("n2")
def test_its_processes_are_the_leases_and_a_release_waits_for_them(cluster):
    lease = reserve(cluster, "--on", "n2")
    token = cluster.ask("track", lease=lease)["token"]
    daemon = "setsid sh -c 'trap \"\" TERM; echo $$ > daemon; exec sleep 600' &"
    cluster.gpu("exec", lease, "--", "sh", "-c", daemon)
    saves = "trap 'echo saved; exit 0' TERM; echo $$ > pid; while :; do sleep 0.05; done 2>/dev/null"
    client = cluster.spawn("gpu", "exec", lease, "--", "sh", "-c", saves)
    unread = cluster.spawn("gpu", "exec", lease, "--", "yes")
    eventually(lambda: select.select([unread.stdout], [], [], 0)[0])
    pids = [cluster.written("daemon"), cluster.written("pid")]
    assert [procs.origins(int(pid))["token"] for pid in pids] == [token] * 2

    cluster.gpu("release", lease)

    cluster.reaches(lease, "released")
    assert not any(map(is_running, pids))
    out, err = client.communicate(timeout=40)
    assert (client.returncode, out) == (143, b"saved\n") and f"lease {lease} has ended" in err.decode()
    assert "has ended: released" in cluster.gpu("exec", lease, "--", "touch", "late", code=1).stderr
    assert not (cluster.project / "late").exists()


@pytest.mark.only("n1")
def test_what_one_lease_starts_in_another_belongs_to_the_other(cluster):
    other = reserve(cluster, "--on", "n1")
    script = f"gpu exec {other} -- sh -c 'CUDA_VISIBLE_DEVICES=3 python train.py 600 & echo $! > pid'; touch back; "
    job = cluster.detach("run", "--on", "n1", "--", "sh", "-c", script + "exec sleep 600")
    pid = cluster.written("pid")
    eventually(lambda: "n1:3, which this lease was not given" in cluster.gpu("show", other).stdout)
    eventually((cluster.project / "back").exists)
    cluster.gpu("release", job)
    cluster.reaches(job, "released")
    assert is_running(pid)
    cluster.gpu("release", other)
    eventually(lambda: not is_running(pid))


@pytest.mark.only("n2")
def test_without_a_coordinator_it_still_enters_and_still_ends_with_the_job(cluster):
    lease = cluster.hold("--on", "n2")
    cluster.written(f"started.{lease}")
    cluster.kill_coordinator()
    client = cluster.spawn("gpu", "exec", lease, "--", "sh", "-c", STAYS)
    pid = cluster.written("pid")
    cluster.finish()
    assert client.wait(timeout=40) == 143 and not is_running(pid)
    assert "it has ended" in cluster.gpu("exec", lease, "--", "true", code=1).stderr


@pytest.mark.only("n1")
def test_a_command_keeps_a_reservation_as_a_window_does_and_what_it_leaves_does_not(cluster):
    lease = reserve(cluster, "--on", "n1")
    script = "sleep 600 & echo $! > left; until [ -e done ]; do sleep 0.15; done"
    client = cluster.spawn("gpu", "exec", lease, "--", "sh", "-c", script)
    left = cluster.written("left")
    close_shell(cluster, lease)
    eventually(lambda: list(cluster.state_dir("n1").glob("runs/*/main.exit")))
    assert cluster.gpu("exec", lease, "--", "echo", "still").stdout == "still\n"
    cluster.finish()
    assert client.wait(timeout=40) == 0
    cluster.reaches(lease, "completed")
    eventually(lambda: not is_running(left))


@pytest.mark.only("n1")
def test_a_strict_limit_holds_when_only_the_command_is_left(cluster):
    lease = reserve(cluster, "--on", "n1", "-t", "8s", "--strict")
    client = cluster.spawn("gpu", "exec", lease, "--", "sh", "-c", STAYS)
    cluster.written("pid")
    close_shell(cluster, lease)
    cluster.kill_coordinator()
    assert client.wait(timeout=40) == 143


@pytest.mark.only("n1")
def test_a_reservation_that_ends_by_itself_stops_what_is_idle_and_spares_what_works(cluster):
    lease = reserve(cluster, "--on", "n1", "-t", "8s")
    idle = cluster.spawn("gpu", "exec", lease, "--", "sh", "-c", STAYS)
    cluster.spawn("gpu", "exec", lease, "--", "python3", "-c", BUSY)
    busy = cluster.written("busy")
    cluster.reaches(lease, "expired")
    assert idle.wait(timeout=40) == 143
    worked_s = procs.Stat(int(busy)).cpu_s
    eventually(lambda: procs.Stat(int(busy)).cpu_s > worked_s + 2)


@pytest.mark.shared
@pytest.mark.only("n2")
def test_work_outlives_its_client_and_a_prompt_does_not(cluster):
    lease = reserve(cluster, "--on", "n2")
    script = "echo $$ > pid; cat; echo after-the-link; touch printed"
    client = cluster.spawn("gpu", "exec", lease, "--", "sh", "-c", script, stdin=subprocess.PIPE)
    cluster.written("pid")
    assert "window 2" not in cluster.gpu("logs", lease).stderr
    client.kill()
    eventually(lambda: "after-the-link" in cluster.gpu("logs", lease).stdout)

    terminal = cluster.terminal()
    terminal.type(f"gpu exec {lease}")
    terminal.shows(f"(lease {lease})")
    terminal.type("echo $$ > shell")
    shell = cluster.written("shell")
    terminal.close()
    eventually(lambda: not is_running(shell))


@pytest.mark.shared
def test_each_node_of_a_lease_and_each_member_of_a_sweep_can_be_entered(cluster):
    lease = cluster.hold("--nodes", "2")
    ranks = {cluster.gpu("exec", lease, "--on", node, "--", "printenv", "NODE_RANK").stdout for node in ("n1", "n2")}
    assert ranks == {"0\n", "1\n"}
    assert "it is on n" in cluster.gpu("exec", "--on", "n9", lease, "--", "true", code=2).stderr
    sweep = cluster.hold("--array", "3-4")
    assert f"gpu exec {sweep}.3 --" in cluster.gpu("exec", sweep, "--", "true", code=2).stderr
    assert cluster.gpu("exec", f"{sweep}.4", "--", "printenv", "GPU_ARRAY_INDEX").stdout == "4\n"


@pytest.mark.shared
def test_refusals_name_the_cause(cluster):
    held = cluster.hold("--on", "n2", "-g", "2")
    waiting = cluster.hold("--on", "n2")
    assert "has not started yet" in cluster.gpu("exec", waiting, "--", "true", code=75).stderr
    assert "only its owner" in cluster.gpu("exec", held, "--", "true", env={"GPU_USER": "eve"}, code=77).stderr
    assert "99" in cluster.gpu("exec", "99", "--", "true", code=None).stderr
    exported = 'eval "$(gpu reserve --export --on n1)"; gpu exec $GPU_LEASE_ID -- true'
    assert "started nothing" in cluster.run("bash", "-c", exported + "; exit $?", code=2).stderr
    for words, cause in [
        ([held], "no command"),
        ([held, "--"], "no command"),
        ([held, "--", ""], "no command"),
        (["python", "x.py"], "not a lease's id"),
        ([held, "--no", "--", "true"], "unrecognized"),
    ]:
        assert cause in cluster.gpu("exec", *words, code=2).stderr
