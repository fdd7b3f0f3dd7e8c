"""The colleague who installs nothing, or who has not joined: what he can see, and what he is told."""

import json
import re
import stat

from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually

NOTICE = "is on a GPU that somebody else has leased"


def status_text(site, node):
    """Return what `cat gpu-status.*` gives of the coordinator's own files."""
    paths = (path for path in site.nodes[node].folder.glob("gpu-status.*") if not path.is_symlink())
    try:
        return "".join(path.read_text() for path in paths)
    except FileNotFoundError:
        return status_text(site, node)


def file_shows(site, node, text):
    return eventually(lambda: text in (it := status_text(site, node)) and it, lambda: status_text(site, node))


def logged_in(person, node):
    """Return a terminal that sshd has made, so that it has the owner and the mode of a real login."""
    terminal = person.terminal(columns=120)
    terminal.type(f"ssh -t {node}")
    eventually(lambda: terminal.last_line().endswith((f"{node}$", f"{node}:~$")), terminal.screen)
    terminal.type(f"cd {person.project}")
    return terminal


def test_somebody_who_has_not_joined_sees_holders_and_times_and_nothing_private(team):
    bob, words = team.bob.name, ("--name", "secret-name", "--note", "secret-note", "--project", "secret-project")
    lease = team.bob.detach("run", "--on", "n2", "-t", "2h", *words, "--", *UNTIL_DONE)
    team.bob.detach("run", "--on", "n2", "-g", "2", *words, "--", "true")
    team.ann.gpu("node", "drain", "n1:1", "--note", "secret-fan")
    team.ann.gpu("boost", bob, "--until", "+1h", "--note", "secret-deadline")
    team.work_by_hand("n1", 0, name="secret-program")
    team.ann.gpus_reach("n1", ["unleased", "drained"])
    team.bob.reaches(lease, "running")

    private = [{"op": op, "lease": lease} for op in ("track", "advise", "members")]
    private += [{"op": op} for op in ("routes", "rules", "hooks", "mine", "soonest")]
    private += [{"op": "history", "limit": 5}, {"op": "notices", "on_terminal": True}]
    for eve in (team.eve, team.eve.on("n2")):
        shown = eve.gpu()
        assert re.search(rf"#{lease} {bob} job \(.* left\)", shown.stdout) and "root's work" in shown.stdout
        assert f"gpu join {team.address}" in shown.stderr
        status, watched, *refused = eve.ask({"op": "status"}, {"op": "watch"}, *private)
        assert [answer["code"] for answer in refused] == [77] * len(private)
        assert watched["result"]["changed"][f"lease {lease}"]["user"] == bob
        everything = shown.stdout + json.dumps([status, watched, refused])
        assert "secret" not in everything and "/homes/" not in everything
        assert not eve.state.exists()
    held = eve.json("status")["leases"][0]
    assert (held["user"], held["name"], held["note"]) == (bob, None, None) and held["expires_at"]
    assert held.keys() == team.bob.status()["leases"][0].keys()
    assert "secret-note" in team.bob.on("n2").gpu().stdout

    terminal = eve.terminal(columns=140)
    terminal.type("gpu top")
    screens = terminal.shows("You have not joined")
    for key, text in (
        ("2", bob),
        ("3", "Only members see shares"),
        ("4", "Only members see events"),
        ("r", "join first"),
    ):
        terminal.press(key)
        screens += terminal.shows(text)
    assert "secret" not in screens
    terminal.press("q")

    assert f"GPU 0  leased to {bob} until" in file_shows(team, "n2", bob)
    assert "secret" not in file_shows(team, "n1", "used by root without a lease") + status_text(team, "n2")

    team.configure("public_status = false")
    for eve in (team.eve, team.eve.on("n2")):
        assert f"gpu join {team.address}" in eve.gpu(code=77).stderr
    eventually(lambda: not status_text(team, "n1") + status_text(team, "n2"))
    assert "gpu-status" not in team.ann.gpu("init").stderr


def test_the_status_file_follows_the_leases_the_coordinator_and_the_config(site):
    site.build(n1=2, n2=2)
    ann, eve, folder = site.ann, site.eve.on("n2"), site.nodes["n2"].folder
    ann.prepend(ann.on("n2").home / ".bashrc", "umask 077; export TZ=JST-9")
    (target := site.project / "anns-file").write_text("kept")
    target.chmod(0o666)
    eve.run("ln", "-s", str(target), str(folder / f"gpu-status.{ann.name}.{eve.env['GPUCOORD_CLUSTER']}"))
    site.serve()

    text = file_shows(site, "n2", "Free here: 0,1\nFree on other nodes: n1:0,1")
    assert "JST (UTC+0900)" in text and f"gpu join {site.address}" in text
    [path] = (path for path in folder.glob("gpu-status.*") if not path.is_symlink())
    assert (stat.S_IMODE(path.stat().st_mode), target.read_text()) == (0o644, "kept")

    [line] = re.findall(r"case \$- .*esac", ann.gpu("init").stderr)
    terminal = site.eve.terminal()
    terminal.type(line)
    terminal.shows("GPUs on n1, written")
    assert site.eve.run("bash", "-c", line).stdout == ""

    ann.detach("reserve", "--on", "n2")
    assert "Free here: 1\n" in file_shows(site, "n2", f"GPU 0  leased to {ann.name}, with no end time")
    ann.kill_coordinator()
    for node in site.nodes:
        assert "Free" not in file_shows(site, node, "The coordinator is down")
    assert f"leased to {ann.name}" in status_text(site, "n2")

    ann.restart_coordinator()
    assert file_shows(site, "n2", "Free here: 1\n").count("GPUs on n2") == 1
    ann.gpu("release", "--all")
    file_shows(site, "n2", "Free here: 0,1")
    ann.gpu("node", "remove", "n2")
    eventually(lambda: not status_text(site, "n2"))


def test_a_trespasser_is_told_once_on_their_own_terminal_and_leases_then_avoid_that_gpu(team):
    # This write(1) only keeps what it is given. The real one reaches a terminal only if it is set-gid `tty`.
    (team.bin / "write").write_text(f'#!/bin/sh\n{{ echo "$@"; cat; }} >> {team.project}/written\n')
    (team.bin / "write").chmod(0o755)
    lease = team.ann.detach("reserve", "--on", "n2", "-t", "2h")
    bob, eve = logged_in(team.bob, "n2"), logged_in(team.eve, "n2")
    for terminal in (bob, eve):
        terminal.type("mesg y; setsid -w python train.py 600 > /dev/null")

    screen = bob.shows("gpu run -- COMMAND")
    assert f"GPU 0 is leased to {team.ann.name} until" in screen and "free here now is GPU 1" in screen
    eventually(lambda: "gpu join" in team.written("written"))
    assert re.match(rf"{team.eve.name} pts/\d+\n.*{NOTICE}", team.written("written"))

    def told():
        events = team.ask("watch")["changed"]["events"]
        return sorted(event["detail"] for event in events if event["kind"] == "trespasser_told")

    eventually(lambda: told() == [f"{team.bob.name} on n2", f"{team.eve.name} on n2"], told)
    team.ann.kill_coordinator()
    team.ann.restart_coordinator()
    # Another lease's notice comes after any repeat of the first would have.
    other = team.ann.detach("reserve", "--on", "n2")
    team.bob.on("n2").spawn("python", "train.py", "600", env={"CUDA_VISIBLE_DEVICES": "1"})  # It has no terminal.
    assert bob.shows("GPU 1 is leased").count("GPU 0 is leased") == 1
    assert team.written("written").count(NOTICE) == 1

    team.ann.gpu("release", lease, other)
    assert [gpu["index"] for gpu in team.ann.json("reserve", "-d", "--on", "n1")["gpus"]] == [1]
