"""Every action of `gpu top`, against a real coordinator."""

import os
import re
import signal
from unittest.mock import patch

import pytest

from gpucoord.ssh import login
from tests.support.terminal import needs_ssh_terminals
from tests.support.top import running_top
from tests.support.waiting import eventually


@pytest.fixture
def top(cluster, monkeypatch):
    monkeypatch.chdir(cluster.project)
    login._target.cache_clear()  # another lab's n2 had another port
    with patch.dict(os.environ, cluster.env, clear=True), running_top(size=(120, 30)) as top:
        top.shows("6 of 6 free")
        yield top


def test_reserving_says_at_once_what_would_happen_and_selects_the_lease(cluster, top):
    top.press("r")
    top.shows("Starts now, on n1:0")
    top.press("9")
    top.shows("9 GPUs")
    top.press("backspace", "4", "tab", "2")
    top.shows("has no unit")
    top.press("h", "tab", "tab", "tab", *"ls [/data/x]")
    top.shows("After 2h, it is stopped if somebody needs its GPUs")
    top.press("enter")
    top.tells("Lease 1 has n1:0,1,2,3")
    assert (cluster.lease("1")["note"], cluster.lease("1")["time_s"]) == ("ls [/data/x]", 7200)
    eventually(lambda: "#1" in top.selected(), top.screen)

    top.press("r", "3")
    assert "It would start now with GPUs 2" in top.shows("Waits, as number 1 in line; expected start: in about 2h")
    top.click("Enter reserve")
    top.tells("Lease 2 waits")
    eventually(lambda: "#2" in top.selected(), top.screen)
    top.press("2")
    assert re.search(r"1 GPU now +2 GPUs now +4 GPUs ", top.shows("You can get"))
    top.press("tab", "x", "y")
    top.tells("Lease 2 is withdrawn")
    top.hides("Queue")


def test_the_selection_follows_a_request_to_its_gpus_and_never_takes_the_keys_from_the_filter(cluster, top):
    cluster.hold("-g", "4")
    cluster.detach("reserve", "-g", "3")
    top.shows("Queue")
    top.press("tab", "slash")
    cluster.finish()
    top.shows("3 of 6 free")
    top.press(*"node:n1", "enter")
    top.shows("filter: node:n1")
    assert "#2" in top.selected()


def test_each_share_has_a_row_and_a_sweep_is_extended_and_released_whole(cluster, top):
    for name in ("first", "second"):
        cluster.hold("--share", "10G", "--name", name)
    sweep = cluster.hold("-g", "2", "-t", "1h", "--array", "0-9")
    top.click("second")
    top.press("x")
    top.shows("Release your lease 2 (second)")
    top.press("n")
    top.click("0 of 10 done, 2 running")
    top.press("e", "enter")
    top.tells("members that run have 1h more")
    top.press("x", "y")
    cluster.reaches(sweep, "released")


def test_a_booking_is_made_in_the_form_and_shows_in_the_timeline(cluster, top):
    top.press("r", "down", *"1h", "down", *"n2", "down", *"+2h")
    top.shows("it is booked on n2")
    top.press("enter")
    top.tells("Lease 1 is booked on n2")
    top.press("2")
    top.shows("Booked #1")
    assert cluster.lease("1")["booked_at"]


def test_extending_and_releasing_by_mouse_and_only_with_a_yes(cluster, top):
    lease = cluster.hold("-t", "1h", "--name", "[bold]")
    top.click("[bold]")
    top.click("extend")
    top.press(*"30", "enter")
    top.shows("has no unit")
    top.press("m", "enter")
    top.tells("now ends at")
    eventually(lambda: "1h30m" in top.selected() or "1h29m" in top.selected(), top.screen)

    top.click("release")
    top.shows("Release your lease 1 ([bold])")
    top.press("enter", "n")
    top.hides("Release your")
    assert cluster.lease(lease)["state"] == "running"
    top.press("x")
    top.click("y release")
    cluster.reaches(lease, "released")
    top.click("4 Events")
    top.shows("[bold] released")


def test_draining_and_resuming_through_the_palette(cluster, top):
    top.press("down", "ctrl+p", *"drain")
    top.shows("Drain (d)")
    top.hides("Reserve (r)")
    top.press("enter")
    top.shows("Drain n1:0?")
    top.press(*"fan", "enter")
    top.shows(": fan")
    assert cluster.states("n1") == ["drained", "free", "free", "free"]
    top.press("d", "y")
    top.shows("6 of 6 free")
    top.press("up", "d", "enter")
    top.shows("2 of 6 free")
    top.press("down", "d", "y")
    top.tells("n1 takes work again")
    cluster.node_reaches("n1", "up")


def test_details_have_processes_and_follow_my_log_on_another_node_and_nobody_elses(cluster, top):
    script = "seq 200000; echo '[/data/x]'; until [ -e more ]; do sleep 0.15; done; echo later; python train.py 600"
    cluster.detach("run", "--on", "n2", "--name", "mine", "--", "sh", "-c", script)
    cluster.detach("run", "--name", "kims", "--", "sleep", "600", env={"GPU_USER": "kim"})
    top.shows("kims")
    top.press("m")
    top.hides("kims")
    top.click("mine   ", times=2)
    top.shows("200000\n [/data/x]")
    (cluster.project / "more").touch()
    top.shows("step 1/600")
    assert re.search(r"Processes +\d+ .* 48G  python", top.shows("Processes"))
    top.press("escape", "m")
    top.click("kims", times=2)
    assert "Log of" not in top.shows("kim's job")
    eventually(lambda: not cluster.node_programs("job_rpc"))


def test_a_stale_node_shows_its_age_and_a_lost_coordinator_is_said_and_found_again(cluster, top):
    cluster.signal_sshd("n2", signal.SIGKILL)
    assert re.search(r"n2  unreachable, last read \d+s ago", top.shows("? 2 stale"))
    cluster.kill_coordinator()
    assert "0 of 6 free" in top.shows("No word from the coordinator")
    top.press("r")
    top.tells("Cannot reserve while the coordinator cannot be reached")
    cluster.restart_coordinator()
    top.shows("4 of 6 free")
    top.hides("No word")


@needs_ssh_terminals
def test_in_a_real_terminal_it_reserves_attaches_comes_back_and_leaves_cleanly(cluster):
    assert "needs a terminal" in cluster.gpu("top", code=2).stderr
    terminal = cluster.terminal({"NO_COLOR": "1"}, rows=24)
    terminal.type("gpu top; echo left-$?")
    terminal.shows("6 of 6 free")
    terminal.press("/", "node:n2", "Enter", "r", "Tab", "Tab", "n2", "Tab", "Tab", "训练 🚀", "Enter")  # all at once
    terminal.shows("filter: node:n2")
    terminal.shows("Press a to enter")
    terminal.shows("#1 shell  训练 🚀")
    assert not re.search(r"\x1b\[[0-9;]*\b3[1-8]\b", terminal.screen("-e"))
    terminal.press("a")
    terminal.shows("(lease 1)")
    terminal.type("echo on-$HOSTNAME-$CUDA_VISIBLE_DEVICES")
    terminal.shows("on-n2-0")
    terminal.press("C-b", "d")
    terminal.shows("5 of 6 free")
    terminal.press("x")
    terminal.shows("Release your lease 1")
    terminal.press("y")
    terminal.shows("6 of 6 free")
    terminal.press("q")
    assert "Traceback" not in terminal.shows("left-0")


@needs_ssh_terminals
def test_attaching_to_a_shell_that_is_still_starting_waits_for_it(lab):
    terminal = lab.boot(n1=1).serve().terminal(rows=24)
    terminal.type("gpu top")
    terminal.shows("1 of 1 free")
    [gate] = lab.node_programs("gate")
    os.kill(gate, signal.SIGSTOP)
    terminal.press("Down")
    lab.spawn("gpu", "reserve", "-d")
    terminal.shows("#1 shell")
    terminal.press("a")
    eventually(lambda: "1 GPUs" not in terminal.screen(), terminal.screen)
    os.kill(gate, signal.SIGCONT)
    terminal.shows("(lease 1)")
