"""`ssh gpu-12`, with real accounts that are not root, from a laptop and from nodes."""

import os
import shlex
import signal
import subprocess

import pytest

from gpucoord.node_programs.common import procs
from tests.node_programs.entry.test_exec import BUSY, EVERY_BYTE, own_files, reserve
from tests.support.waiting import eventually, fetch, free_port, is_running

COMMIT = "ab" * 20
# This does what matters of Remote-SSH's script: it sets the folder, and reuses a server whose pid is written there.
EDITOR = f"""\
COMMIT_ID="{COMMIT}"
VSCODE_AGENT_FOLDER="$HOME/.vscode-server"
at=$VSCODE_AGENT_FOLDER/cli/servers/Stable-$COMMIT_ID
if [ ! -f "$VSCODE_AGENT_FOLDER/code-$COMMIT_ID" ]; then
    echo downloading; mkdir -p "$at/server" "$VSCODE_AGENT_FOLDER/extensions"
    echo x > "$at/server/node"; echo x > "$VSCODE_AGENT_FOLDER/code-$COMMIT_ID"
fi
if ! kill -0 "$(cat "$at/pid.txt" 2>/dev/null)" 2>/dev/null; then
    test -f "$at/server/node" || exit 9
    setsid sleep 600 </dev/null >/dev/null 2>&1 &
    echo $! > "$at/pid.txt"
fi
touch "$VSCODE_AGENT_FOLDER/extensions/from-${{GPU_LEASE_ID:-outside}}"
echo "terminal=$(echo 'echo sees $CUDA_VISIBLE_DEVICES' | bash -i 2>/dev/null | grep -o 'sees.*')"
cat "$at/pid.txt"
"""


@pytest.fixture
def laptop(site):
    """bob on a machine that shares no files with the nodes. His start-up file on n2 chooses a GPU."""
    site.build(people=("ann", "bob"), n1=2, n2=2, laptop=0).serve()
    bob = site.bob.on("laptop")
    bob.project = bob.env["HOME"]
    # On some sandboxes' /dev/pts, an sshd that is not root's can open terminals only for members of this group.
    subprocess.run(["usermod", "--append", "--groups", "tty", bob.name], check=True)
    there = bob.on("n2")
    there.prepend(there.home / ".bashrc", "export CUDA_VISIBLE_DEVICES=7")
    bob.join()
    bob.gpu("ssh-config", "--install", "-y")
    return bob


def test_commands_copies_and_forwards_from_a_laptop(laptop):
    site, there = laptop.site, laptop.on("n2")
    site.ann.hold("--on", "n2")
    host = "gpu-" + reserve(laptop, "--on", "n2", "--chdir", str(site.project), "-e", "GIVEN=a 'b' $c")
    line = 'echo "$(whoami) $(hostname) $HOME $PWD $CUDA_VISIBLE_DEVICES $GIVEN"; cat; echo no >&2; exit 3'
    data = EVERY_BYTE * 40_000

    result = laptop.run("ssh", host, line, input=data, code=3)

    assert result.stdout == f"{laptop.name} n2 {there.env['HOME']} {site.project} 1 a 'b' $c\n" + os.fsdecode(data)
    assert result.stderr == "no\n"
    assert laptop.run("ssh", host, "yes | head -1").stderr == ""

    laptop.write(laptop.home / "data", data)
    for number, copy in enumerate([["scp"], ["scp", "-O"], ["rsync", "-a"]]):
        assert laptop.run(*copy, "data", f"{host}:~/copy{number}").stderr == ""
        laptop.run(*copy, f"{host}:copy{number}", f"back{number}")
        assert (there.home / f"copy{number}").read_bytes() == (laptop.home / f"back{number}").read_bytes() == data

    ours, its = free_port(), free_port()
    (site.project / "page").write_text("served")
    serve = f"exec python3 -m http.server --bind 127.0.0.1 {its} 2>/dev/null"
    laptop.spawn("ssh", "-L", f"127.0.0.1:{ours}:127.0.0.1:{its}", host, serve)
    eventually(lambda: fetch(ours, "/page") == "served")


def test_a_shell_has_the_leases_gpus_and_ends_with_the_lease(laptop):
    site = laptop.site
    lease = reserve(laptop, "--on", "n2", "--chdir", str(site.project))
    terminal = laptop.terminal()
    terminal.type(f"ssh gpu-{lease}; echo left=$?")
    terminal.shows("n2$")
    terminal.type("echo sees=$CUDA_VISIBLE_DEVICES; setsid sleep 600 & ")
    terminal.shows("sees=0")
    laptop.run("ssh", f"gpu-{lease}", "nohup sleep 600 >/dev/null 2>&1 & echo $! > daemon")
    terminal.type("""sh -c 'trap "sleep 0.5; echo saved-$?; exit" TERM; echo $$ > pid; while :; do sleep 0.1; done'""")
    pids = [site.written("daemon"), site.written("pid")]
    assert {procs.origins(int(pid))["token"] for pid in pids} == {site.ask("track", lease=lease)["token"]}

    laptop.gpu("release", lease)

    laptop.reaches(lease, "released")
    assert not any(map(is_running, pids))
    terminal.shows("saved-0")
    terminal.shows("\nleft=")
    assert "has ended: released" in laptop.run("ssh", f"gpu-{lease}", "true", code=255).stderr
    assert not list(laptop.on("n2").state.glob("runs/*/without-tmux-*/"))


def test_only_the_owner_gets_in_and_only_while_it_runs(team):
    bob, ann = team.bob, team.ann
    for person in (bob, ann):
        person.gpu("ssh-config", "--install", "-y")
    lease, waiting = bob.hold("--on", "n1", "-g", "2"), bob.hold("--on", "n1")
    assert bob.run("ssh", f"gpu-{lease}", "echo $GPU_LEASE_ID $(hostname)").stdout == f"{lease} n1\n"
    assert "has not started yet" in bob.run("ssh", f"gpu-{waiting}", "true", code=255).stderr
    assert "only its owner" in ann.run("ssh", f"gpu-{lease}", "true", code=255).stderr
    assert f"`ssh {bob.name}@gpu-{lease}`" in bob.run("ssh", f"{ann.name}@gpu-{lease}", "true", code=255).stderr
    hers = ann.hold("--on", "n2")
    assert ann.run("ssh", f"gpu-lease-{hers}-on-N2", "hostname").stdout == "n2\n"

    his = reserve(bob, "--on", "n2")
    assert bob.gpu("exec", his, "--", "whoami").stdout == f"{bob.name}\n"
    assert f"is {bob.name}'s" in ann.gpu("exec", his, "--", "whoami", code=77).stderr  # although she is an admin


def test_each_lease_has_an_editors_server_of_its_own_and_shares_its_downloads(laptop):
    there = laptop.on("n2")
    first, second = (reserve(laptop, "--on", "n2") for _ in range(2))

    def connect(host, *shell):
        *said, pid = laptop.run("ssh", "-T", host, *shell, input=EDITOR.encode()).stdout.splitlines()
        return said, pid

    said, in_first = connect(f"gpu-{first}", "bash")
    assert said == ["downloading", "terminal=sees 0"]
    said, in_second = connect(f"gpu-{second}", "sh")
    assert said == ["terminal=sees 1"]
    said, outside = connect("n2", "bash")
    assert said == ["terminal=sees 7"]
    assert connect(f"gpu-{first}") == (["terminal=sees 0"], in_first)
    servers = [procs.environment(int(pid))["CUDA_VISIBLE_DEVICES"] for pid in (in_first, in_second, outside)]
    assert servers == ["0", "1", "7"]
    usual = there.home / ".vscode-server"
    assert {path.name for path in usual.glob("extensions/*")} == {f"from-{first}", f"from-{second}", "from-outside"}

    laptop.gpu("release", first)
    laptop.reaches(first, "released")
    assert [is_running(pid) for pid in (in_first, in_second, outside)] == [False, True, True]
    assert connect(f"gpu-{second}", "bash") == (["terminal=sees 1"], in_second)
    assert len(list(usual.glob("gpu-leases/*"))) == 1


@pytest.mark.only("n2")
@pytest.mark.parametrize("shell", ["zsh", "fish", "tcsh"])
def test_no_start_up_file_changes_the_gpus(cluster, shell):
    cluster.add_to_file("n2", ".zshenv", "export CUDA_VISIBLE_DEVICES=7")
    cluster.add_to_file("n2", ".config/fish/config.fish", "set -gx CUDA_VISIBLE_DEVICES 7")
    cluster.add_to_file("n2", ".cshrc", "setenv CUDA_VISIBLE_DEVICES 7")
    lease = cluster.detach("run", "--on", "n2", "-e", f"SHELL=/usr/bin/{shell}", "--", "sleep", "600")
    cluster.gpu("ssh-config", "--install", "-y")
    assert cluster.run("ssh", f"gpu-{lease}", "printenv CUDA_VISIBLE_DEVICES").stdout == "0\n"


@pytest.mark.only("n2")
def test_a_script_ends_its_session_although_its_input_stays_open(cluster):
    lease = cluster.hold("--on", "n2")
    cluster.gpu("ssh-config", "--install", "-y")
    client = cluster.spawn("ssh", "-T", f"gpu-{lease}", stdin=subprocess.PIPE)
    os.write(client.stdin.fileno(), b"echo ready\n")
    assert client.stdout.readline() == b"ready\n"
    os.write(client.stdin.fileno(), b"wait; exit 4\n")
    assert client.wait(timeout=40) == 4


@pytest.mark.only("n2")
def test_a_connection_that_is_cut_leaves_no_server_and_no_key(cluster):
    lease = reserve(cluster, "--on", "n2")
    cluster.gpu("ssh-config", "--install", "-y")
    client = cluster.spawn("ssh", f"gpu-{lease}", "echo $$ > pid; exec cat", stdin=subprocess.PIPE)
    pid = cluster.written("pid")
    assert own_files(cluster, "n2")
    os.killpg(client.pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    eventually(lambda: all(name.endswith(".closed") for name in own_files(cluster, "n2")))
    assert cluster.state_of(lease) == "running"


@pytest.mark.only("n1")
def test_an_open_connection_gets_no_new_session_after_the_end(cluster):
    cluster.gpu("ssh-config", "--install", "-y")
    lease = reserve(cluster, "--on", "n1", "-t", "10s")
    shared = ("ssh", "-S", str(cluster.root / "shared"))
    cluster.spawn(*shared, "-M", f"gpu-{lease}", shlex.join(["python3", "-c", BUSY]))
    cluster.written("busy")
    eventually(lambda: list(cluster.state_dir("n1").glob("runs/*/over")))
    assert "it has ended" in cluster.run(*shared, f"gpu-{lease}", "touch late", code=1).stderr
    assert not (cluster.project / "late").exists()
