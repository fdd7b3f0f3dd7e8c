"""From other nodes and laptops, and with the coordinator down."""

import json
import signal
import subprocess

import pytest

from tests.support.site import PASSWORD
from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually

LIKE_A_MAC = """
import select, socket, sys, time
del socket.SO_PEERCRED, select.poll
time.clock_gettime = None
from gpucoord.cli.main import main
import ctypes.util, subprocess, zoneinfo  # which look at the platform as they load
sys.platform = "darwin"
sys.exit(main())
"""


@pytest.fixture
def remote(site):
    """bob's laptop shares no files. His ssh config knows only the bastion, and the coordinator's machine behind it."""
    site.build(people=("ann", "bob"), head=0, n1=1, n2=2, bastion=0, laptop=0).serve()
    bob = site.bob.on("laptop")
    bob.project = bob.env["HOME"]
    ports = {name: site.nodes[name].sshd.port for name in ("head", "bastion")}
    config = f"Host head\n  Port {ports['head']}\n  ProxyJump bastion\nHost bastion\n  Port {ports['bastion']}\n"
    bob.write(bob.ssh / "config", f"{config}Host *\n  HostName 127.0.0.1\n  Port 1\n")
    site.laptop = bob
    return site


def only_passwords(person):
    (person.ssh / "id_ed25519").unlink()


def answer_prompts(terminal, line):
    """Returns how many passwords it took."""
    terminal.type(f"clear; {line}; echo exit=$?")
    answered = 0

    def is_done():
        nonlocal answered
        screen = terminal.screen("-S", "0")
        if screen.count("password:") > answered:
            answered += 1
            terminal.type(PASSWORD)
        return "\nexit=" in f"\n{screen}"

    eventually(is_done, terminal.screen)
    assert "exit=0" in terminal.screen("-S", "0"), terminal.screen()
    terminal.type("clear")
    eventually(lambda: "exit=" not in terminal.screen("-S", "0"))
    return answered


def test_top_from_a_laptop_follows_my_log_and_leaves_others_leases_alone(remote):
    bob = remote.laptop
    bob.join()
    remote.ann.hold("--on", "n1", "--name", "hers")
    bob.detach("run", "--on", "n2", "--chdir", "/", "--", "sh", "-c", "echo from-$(whoami); sleep 600")
    terminal = bob.terminal(rows=24)
    terminal.type("gpu top")
    terminal.shows("1 of 3 free")
    terminal.press("Down", "x")
    terminal.shows("and you")
    terminal.press("m", "End", "Enter")
    terminal.shows(f"from-{bob.name}")
    assert [lease["state"] for lease in bob.status()["leases"]] == ["running", "running"]


def test_from_a_laptop_behind_a_bastion(remote):
    bob = remote.laptop
    assert "gpu join" in bob.gpu("status", code=69).stderr
    assert bob.join().stdout.count("ready") == 2
    assert f"Accepted publickey for {bob.name}" in remote.sshd_log("bastion")
    report = ["--", "sh", "-c", 'echo $(hostname) $PWD $GIVEN "[$LOCAL]"; cat; exit 3']
    result = bob.gpu("run", "-g", "2", "-e", "GIVEN", *report, env={"GIVEN": "yes", "LOCAL": "no"}, input=b"in", code=3)
    assert result.stdout == f"n2 {bob.env['HOME']} yes []\nin"
    assert "n2 does not share this directory" in result.stderr  # though it has the same name
    assert bob.gpu("logs").stdout == result.stdout

    terminal = bob.terminal()
    terminal.type("gpu reserve --on n1")
    terminal.shows("n1$")
    terminal.type("gpu extend 1h")  # with no ssh of its own there
    terminal.shows("at least 1h")
    terminal.close()
    for machine in ("head", "n2"):
        assert remote.bob.on(machine).json("show")["state"] == "running"
    assert remote.bob.on("n2").gpu("run", "-g", "2", "--", "hostname").stdout == "n2\n"

    bob.gpu("release")
    bob.gpu("leave")
    assert not list(remote.root.glob("*/homes/*/.local/state/gpucoord/team.json"))


def test_a_queued_job_starts_after_the_laptop_is_closed_and_says_where(remote):
    bob = remote.laptop
    bob.join()
    remote.ann.hold("-g", "2")
    queued = bob.gpu("run", "-d", "-g", "2", "--", "sh", "-c", f"id -un > {remote.project}/who")
    assert "n2 does not share this directory" in queued.stderr
    bob.log_out()
    remote.signal_sshd("bastion", signal.SIGKILL)
    only_passwords(bob)  # On loopback, he would otherwise find the coordinator through a node.
    assert "cannot reach bastion" in bob.gpu("status", code=69).stderr
    remote.finish()
    assert remote.written("who") == bob.name


def test_each_host_asks_for_its_password_once_and_an_expired_login_is_named(remote):
    bob = remote.laptop
    only_passwords(bob)
    terminal = bob.terminal()
    assert answer_prompts(terminal, f"gpu join -y {remote.address}") == 4
    assert answer_prompts(terminal, "gpu && gpu run --on n1 -- true && gpu run -g 2 -- true && gpu logs 1") == 0
    bob.gpu("logs", "2")  # and scripts can use those logins

    bob.log_out()
    assert "run `gpu doctor`" in bob.gpu("status", code=69).stderr
    assert answer_prompts(terminal, "gpu status") == 2
    for words in ("logs 1", "run -- true"):
        assert "run `gpu doctor`" in bob.gpu(*words.split(), code=69).stderr
    assert answer_prompts(terminal, "gpu run -- true") == 1  # only for the node that it lands on
    assert answer_prompts(terminal, "gpu doctor") == 1
    bob.gpu("run", "-g", "2", "--", "true")


def test_a_bastion_in_a_proxy_command_is_shared_too(remote):
    bob = remote.laptop
    config = bob.ssh / "config"
    bob.write(config, config.read_text().replace("ProxyJump bastion", "ProxyCommand ssh -q -W %h:%p bastion"))
    bob.prepend(config, f"Host n2\n  Port {remote.nodes['n2'].sshd.port}\n  ProxyCommand ssh bastion -W %h:%p")
    assert bob.join().stdout.count("ready") == 2
    assert remote.sshd_log("bastion").count("Accepted") == 1


def test_a_waiting_client_rides_out_a_cut_link_but_not_an_expired_login(remote):
    bob = remote.laptop
    bob.join()
    lease = remote.ann.hold()
    waiting = bob.spawn("gpu", "wait", lease)
    eventually(lambda: remote.ann.run("pgrep", "-u", bob.name, "-f", "^python3 .*gpucoord-dial", code=None).stdout)
    follower = bob.spawn("gpu", "run", "-g", "2", "--", "sh", "-c", f"echo on; cd {remote.project}; {UNTIL_DONE[-1]}")
    assert follower.stdout.readline() == b"on\n"
    remote.signal_sshd("bastion", signal.SIGKILL)
    assert b"lost the coordinator" in waiting.stderr.readline()
    only_passwords(bob)
    remote.nodes["bastion"].start()
    assert (waiting.wait(), follower.wait()) == (69, 69)
    assert b"carries on" in follower.stderr.read()
    assert remote.ann.lease("2")["state"] == "running"


def test_from_a_machine_with_none_of_linuxs_interfaces(remote, installation):
    bob = remote.laptop
    (remote.root / "mac.py").write_text(LIKE_A_MAC)
    (remote.driverless_bin / "mac").write_text(f'#!/bin/sh\nexec {installation} {remote.root}/mac.py "$@"\n')
    (remote.driverless_bin / "mac").chmod(0o755)
    inside = ["nsenter", f"--target={remote.nodes['laptop'].sshd.process.pid}", "--mount"]
    subprocess.run([*inside, "mount", "-t", "tmpfs", "none", "/proc"], check=True)
    bob.run("mac", "join", "-y", remote.address)
    assert bob.run("mac", "run", "--on", "n1", "--", "hostname").stdout == "n1\n"
    for words in ("status", "logs", "doctor", "reserve -d", "extend 1h", "release", "history"):
        bob.run("mac", *words.split())
    reads_one_line = bob.run("mac", "run", "--on", "n1", "--", "sh", "-c", "read n", input=b"1\n2\n3\n")
    assert "did not read 4 bytes" in reads_one_line.stderr
    assert "not a node" in bob.run("mac", "reserve", "--export", code=2).stderr
    bob.run("mac", "leave")


def test_the_coordinators_own_account_joins_from_a_laptop_and_changes_no_node(remote):
    ann = remote.ann.on("laptop").called("kim")
    ann.join()
    assert ann.gpu("run", "--on", "n2", "--", "id", "-un").stdout == f"{ann.name}\n"
    assert "gpucoord" not in (ann.on("n2").ssh / "authorized_keys").read_text()
    assert ann.json("show")["user"] == "kim"
    ann.gpu("backup", "copy.db", code=77)
    ann.gpu("leave")
    remote.ann.gpu("run", "--", "true")


def test_with_the_coordinator_down_status_reads_this_machine_and_logs_and_attach_work(team):
    bob = team.bob
    job, shell = bob.detach("run", "--on", "n2", "--", "python", "train.py", "600"), bob.detach("reserve", "--on", "n2")
    ended = team.ann.detach("run", "--on", "n1", "--", "echo", "over")
    team.ann.gpu("wait", ended)
    eventually(lambda: bob.node("n2")["gpus"][0]["processes"])
    team.ann.kill_coordinator()

    for person in (bob.on("n2"), team.eve.on("n2")):
        status = eventually(lambda person=person: (it := person.gpu("status", code=None)).returncode == 69 and it)
        assert f"{bob.name}'s python" in status.stdout
        assert "free" not in status.stdout
        assert team.ann.name in status.stderr
    [here] = json.loads(bob.gpu("status", "--json", code=69).stdout)["nodes"]
    assert (here["name"], [gpu["memory_used_mib"] for gpu in here["gpus"]]) == ("n1", [0, 0])

    assert "training on n2" in bob.gpu("logs", job).stdout
    assert team.ann.gpu("logs").stdout == "over\n"
    assert "Say which" in bob.gpu("logs", code=2).stderr
    assert "No node within reach" in bob.gpu("logs", ended, code=69).stderr
    terminal = bob.terminal()
    terminal.type(f"gpu attach {shell}")
    terminal.shows("n2$")
    terminal.type("exit")
    terminal.shows("session has closed")


def test_waiting_on_a_node_with_no_ssh_of_ones_own_rides_out_a_restart(team):
    bob = team.bob.on("n2")
    only_passwords(bob)
    team.ann.hold("--on", "n2", "-g", "2")
    waiting = bob.spawn("gpu", "run", "--on", "n2", "--", "echo", "at last")
    assert b"waits" in waiting.stderr.readline()
    tries = team.sshd_log("n1").count(f"authenticating user {bob.name}")  # to see whether it could run there
    team.ann.gpu("serve", "--stop")
    assert b"lost the coordinator" in waiting.stderr.readline()
    assert f"ask {team.ann.name}" in bob.gpu("status", code=69).stderr
    team.ann.restart_coordinator()
    team.finish()
    assert waiting.communicate()[0] == b"at last\n"
    assert team.sshd_log("n1").count(f"authenticating user {bob.name}") == tries + 1 <= 2  # that `gpu status`


def test_logins_outlive_a_ctrl_c_of_the_command_that_made_them(remote):
    bob = remote.laptop
    bob.join()
    bob.log_out()
    lease, terminal = remote.ann.hold(), bob.terminal()
    terminal.type(f"sh -c 'gpu show {lease}; sleep 600'")
    terminal.shows("running")
    terminal.press("C-c")
    terminal.wait_for_prompt()
    only_passwords(bob)
    bob.gpu("status")


def test_a_laptops_own_user_name_is_not_taken_for_the_one_at_the_lab(site):
    site.build(n1=1, n2=1, laptop=0).serve()
    laptop = site.eve.on("laptop")
    laptop.write(laptop.ssh / "id_ed25519", (site.bob.ssh / "id_ed25519").read_text())
    assert f"gpu join {site.address}" in laptop.gpu("init", f"n2={site.bob.name}@n2", code=1).stderr
    assert laptop.join("--ssh", f"{site.bob.name}@n1").stdout.count(f"ready as {site.bob.name}") == 2
    for words in ("init", "node add n3", "node remove n2", "serve -d"):
        assert f"ask {site.ann.name} to do that on n1" in laptop.gpu(*words.split(), code=77).stderr


def test_a_teammate_runs_a_sweep_many_nodes_and_a_retry_through_their_own_gates(team):
    bob, both = team.bob, ("--on", "n1,n2", "--chdir", "/")
    bob.gpu("run", *both, "--nodes", "2", "--", "sh", "-c", "echo $(whoami) $(hostname) $NODE_RANK")
    assert bob.gpu("logs", "1").stdout == f"{bob.name} n1 0\n{bob.name} n2 1\n"
    bob.gpu("run", *both, "--param", "code=0,5", "--", "sh", "-c", "exit $(({code} - ${LESS:-0}))", code=5)
    assert "only they have its command" in team.ann.gpu("retry", "2", code=77).stderr
    bob.gpu("wait", bob.gpu("retry", "2", "-e", "LESS=5").stdout.strip())


def test_from_a_laptop_a_retry_moves_to_another_nodes_login_and_a_share_is_checked_against_the_login(remote):
    laptop, job = remote.laptop, ("--", "sh", "-c", 'echo $(hostname) $A $SITE "$(pwd)"')
    laptop.join()
    for name in ("n1", "n2"):
        bob = remote.bob.on(name)
        bob.prepend(bob.home / ".profile", f"export SITE=of-{name}")
    laptop.gpu("run", "--on", "n1", "-e", "A=1", *job)
    laptop.gpu("wait", again := laptop.gpu("retry", "1", "--on", "n2").stdout.strip())
    assert laptop.gpu("logs", again).stdout == f"n2 1 of-n2 {remote.bob.on('n2').env['HOME']}\n"

    bob = remote.bob.on("n1")
    bob.prepend(bob.home / ".profile", "export PYTORCH_CUDA_ALLOC_CONF=")  # This would switch PyTorch's limit off.
    assert "rename it" in laptop.gpu("run", "--on", "n1", "--share", "1G", "true", code=2).stderr
