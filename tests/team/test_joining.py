"""`gpu join` and `gpu leave`."""

import contextlib
import signal
import sqlite3
import subprocess
from pathlib import Path

import pytest

from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually

ODD_KEYS = (
    b"# caf\xe9 \r\n\n\tssh-rsa AAAA  not gpucoord-gate at all \r\n# old gpucoord-gate\n%s"  # and no last newline
)


def everything_in(home):
    return {path: path.is_file() and path.read_bytes() for path in home.rglob("*")}


def test_a_queued_job_starts_as_its_owner_after_the_submitting_shell_has_gone(team):
    team.ann.hold("-g", "2")
    team.ann.hold("-g", "2")
    shell = team.bob.terminal()
    shell.type("gpu run -d -- sh -c 'echo $(id -un) $HOME > who'")
    shell.shows("lease 3 waits")
    shell.close()
    team.bob.log_out()
    team.finish()
    assert team.written("who") == f"{team.bob.name} {team.bob.env['HOME']}"
    assert team.ann.reaches("3", "completed")["user"] == team.bob.name
    eventually(lambda: not list(team.root.glob("*/homes/*/.local/state/gpucoord/jobs/*")))


def test_join_says_what_it_will_change_and_waits_for_a_yes(site):
    bob = site.build(n1=1).serve().bob
    before = everything_in(bob.home)
    refusal = bob.gpu("join", site.address, code=2).stderr
    assert "~/.ssh/authorized_keys" in refusal
    assert "add -y" in refusal
    terminal = bob.terminal()
    terminal.type(f"gpu join {site.address}")
    terminal.shows("Go ahead?")
    terminal.type("n")
    terminal.shows("nothing was changed")
    assert everything_in(bob.home) == before
    terminal.type(f"clear; gpu join {site.address}")
    eventually(lambda: terminal.last_line().endswith("[y/N]"))
    terminal.type("y")
    terminal.shows(f"n1  ready as {bob.name}")


@pytest.mark.parametrize("shared", [(), ("n1", "n2")], ids=["homes apart", "one home"])
def test_join_adds_one_line_however_often_it_runs_and_leave_undoes_it_all(site, shared):
    site.build(shared, n1=1, n2=1).serve()
    logins = [site.bob, site.bob.on("n2")]
    original = ODD_KEYS % (site.bob.ssh / "authorized_keys").read_bytes().strip()
    for bob in logins:
        (bob.ssh / "authorized_keys").unlink()
        bob.write(bob.home / "dotfiles-keys", original, 0o640)
        (bob.ssh / "authorized_keys").symlink_to("../dotfiles-keys")
        (bob.home / ".local/state").mkdir(parents=True, exist_ok=True)
        subprocess.run(["chown", "-Rh", bob.name, bob.home], check=True)
    before = [everything_in(bob.home) for bob in logins]

    assert site.bob.join().stdout.split() == f"n1 ready as {bob.name} n2 ready as {bob.name}".split()
    logins[1].gpu("join", "-y")
    for bob in logins:
        ours, _, rest = (bob.home / "dotfiles-keys").read_bytes().partition(b"\n")
        assert ours.startswith(b'restrict,command="')
        assert (rest, (bob.home / "dotfiles-keys").stat().st_mode & 0o777) == (original, 0o640)
        assert bob.gpu("reserve", "--dry-run").stdout == f"would start now on {bob.machine}:0\n"

    site.bob.gpu("leave")
    assert [everything_in(bob.home) for bob in logins] == before
    assert f"gpu join {site.address}" in logins[1].gpu("history", code=77).stderr
    eventually(lambda: "tmux" not in site.ann.run("ps", "-u", bob.name, code=None).stdout)


def test_with_shared_homes_a_job_runs_on_either_node_and_only_once(site):
    bob = site.build(("n1", "n2"), n1=1, n2=1).serve().bob
    bob.join()
    first = bob.hold()
    assert bob.gpu("run", "--", "sh", "-c", "hostname; id -un").stdout == f"n2\n{bob.name}\n"
    assert bob.on("n2").gpu("release", first).stderr == f"gpu: lease {first} released\n"
    eventually(lambda: not list(bob.state.glob("jobs/*")))


def test_an_account_may_have_another_name_on_a_node(site):
    site.build(people=("ann", "bob", "rob"), n1=1, n2=1).serve()
    bob, rob = site.bob, site.rob.on("n2")
    rob.write(rob.ssh / "authorized_keys", (bob.ssh / "authorized_keys").read_text())
    assert f"n2  ready as {rob.name}" in bob.join("--ssh", f"n2={rob.name}@n2").stdout
    assert bob.gpu("run", "--on", "n2", "--", "id", "-un").stdout == f"{rob.name}\n"
    lease = bob.detach("run", "--on", "n2", "--", "python", "train.py", "600")
    eventually(lambda: bob.node("n2")["gpus"][0]["processes"])
    assert bob.lease(lease)["incidents"] == []
    assert rob.json("status")["you"]["account"] == bob.name
    assert "has not joined" in bob.on("n2").ask({"op": "release", "lease": lease})[0]["error"]
    rob.gpu("release")
    bob.reaches(lease, "released")


def test_the_next_command_picks_up_a_new_node_and_one_that_was_down(site):
    site.build(n1=1, n2=1, n3=1).serve(nodes=["n1", "n2"])
    site.signal_sshd("n2", signal.SIGKILL)
    joined = site.bob.join()
    assert "n2  not joined" in joined.stdout
    assert "for n2, run `gpu join` again" in joined.stderr
    site.nodes["n2"].start()
    site.ann.gpu("node", "add", "n3")
    for name in ("n2", "n3"):
        site.ann.node_reaches(name, "up")
    at_once = [site.bob.spawn("gpu", "run", "--on", name, "--", "hostname") for name in ("n2", "n3")]
    printed, said = zip(*(each.communicate(timeout=90) for each in at_once), strict=True)
    assert printed == (b"n2\n", b"n3\n"), said
    assert b"".join(said).count(b"ready as") == 2
    assert site.bob.on("n3").status()["you"]["account"] == site.bob.name
    site.bob.gpu("doctor")
    assert site.bob.gpu("join", "-y").stdout.count("ready") == 3


def test_where_a_site_forbids_user_keys_it_says_so_and_export_works(site):
    site.build(n1=1, n2=1)
    for person in (site.ann, site.bob):
        (site.root / f"approved-{person.name}").write_text((person.ssh / "authorized_keys").read_text())
    site.reconfigure_sshd("n2", AuthorizedKeysFile=f"{site.root}/approved-%u", StrictModes="no")
    joined = site.serve().bob.join().stdout
    assert "n2  only `gpu reserve --export` works here" in joined
    assert "forbid" in joined
    assert "--export" in site.bob.gpu("run", "--on", "n2", "--", "true", code=1).stderr

    script = f'eval "$(gpu reserve --export)"; echo $CUDA_VISIBLE_DEVICES > device; {UNTIL_DONE[-1]}'
    site.bob.on("n2").spawn("bash", "-c", script)
    assert (site.written("device"), site.ann.states("n2")) == ("0", ["leased"])
    site.finish()
    assert site.ann.reaches("1", "completed")["user"] == site.bob.name


def test_a_home_that_sshd_distrusts_is_named(site):
    site.build(n1=1).serve().bob.home.chmod(0o777)
    assert "chmod go-w" in site.bob.join().stdout


def test_join_notices_that_tmux_does_not_survive_logout(site):
    bob = site.build(n1=1, n2=1).serve().bob.on("n2")
    at_logout = "exec 9> >(exec >/dev/null 2>&1; cat; tmux -L gpu kill-server)"
    bob.write(bob.home / ".bashrc", at_logout)
    on_n1, on_n2 = site.bob.join().stdout.splitlines()
    assert "logout" not in on_n1
    assert "loginctl enable-linger" in on_n2


def test_leave_waits_for_leases_and_for_nodes_that_are_down(team):
    lease = team.bob.hold()
    assert f"still has lease {lease}" in team.bob.gpu("leave", code=1).stderr
    team.bob.gpu("release")
    team.signal_sshd("n2", signal.SIGKILL)
    assert "n2 could not be cleaned" in team.bob.gpu("leave", code=1).stderr
    team.nodes["n2"].start()
    team.bob.gpu("leave")
    assert "gpucoord" not in (team.bob.on("n2").ssh / "authorized_keys").read_text()
    assert list(team.bob.state.glob("runs/*/main.log"))


def test_the_key_can_be_taken_back_with_the_coordinator_down(team):
    team.ann.kill_coordinator()
    assert "--force" in team.bob.gpu("leave", code=69).stderr
    team.bob.gpu("leave", "--force")
    for machine in team.nodes:
        assert "gpucoord" not in (team.bob.on(machine).ssh / "authorized_keys").read_text()


def test_a_key_that_was_removed_by_hand_holds_up_nobody_and_is_not_hammered(team):
    bob = team.bob.on("n2")
    bob.write(bob.ssh / "authorized_keys", (bob.ssh / "authorized_keys").read_text().partition("\n")[2])
    team.ann.kill_coordinator()  # The daily clean-up may have connected his gate while the key was there.
    team.serve()
    waiting = team.ann.hold("--on", "n2", "-g", "2"), team.bob.hold("--on", "n2", "-g", "2")
    team.ann.gpu("release", waiting[0])
    eventually(lambda: "must run `gpu join`" in team.bob.lease(waiting[1])["reason"])
    team.ann.gpu("run", "--on", "n2", "--no-wait", "--", "true")
    assert team.sshd_log("n2").count(f"authenticating user {bob.name}") == 1
    team.bob.join()
    team.bob.reaches(waiting[1], "running")


def test_a_teammates_work_outlives_the_coordinator_and_its_gate_goes_when_it_is_done(team):
    lease = team.bob.hold("--on", "n2")
    team.written(f"started.{lease}")
    team.ann.kill_coordinator()
    team.ann.restart_coordinator()
    assert "gate.py" in eventually(
        lambda: team.ann.run("pgrep", "-au", team.bob.name, "-f", "gate.py", code=None).stdout
    )
    team.finish()
    team.bob.gpu("wait", lease)
    eventually(lambda: not team.ann.run("pgrep", "-u", team.bob.name, "-f", "gate.py", code=None).stdout)


def test_somebody_who_has_not_joined_gets_the_join_line_and_no_ledger_and_a_member_learns_whom_to_ask(team):
    line = f"gpu join {team.address}"
    for eve in (team.eve, team.eve.on("n2")):
        assert line in eve.gpu().stderr
        for words in ("run -- true", "init", "serve -d", "join"):
            assert line in eve.gpu(*words.split(), code=77).stderr
    team.ann.gpu("serve", "--stop")
    for eve in (team.eve, team.eve.on("n2")):
        for words in ("", "run -- true", "init", "serve -d", "serve"):
            assert line in eve.gpu(*words.split(), code=69).stderr
        assert not eve.state.exists()
    for bob in (team.bob, team.bob.on("n2")):
        error = bob.gpu("status", code=69).stderr
        assert team.ann.name in error and "gpu serve -d" in error
        assert "taken its place" not in error and "gpu leave" not in error
    assert f"ask {team.ann.name}" in team.bob.gpu("serve", "-d", code=77).stderr
    team.eve.on("n2").gpu("serve", "-d", "--take-over")


def test_somebody_who_only_tried_it_alone_keeps_nobody_out(site):
    site.build(n1=1).ann.gpu("status")
    site.ann.gpu("serve", "--stop")
    assert site.bob.status()["coordinator"]["address"] == f"{site.bob.name}@n1"


def test_bad_addresses_name_the_fix(team):
    eve = team.eve
    assert f"gpu join {team.address}" in eve.gpu("join", "-y", f"{eve.name}@n1", code=77).stderr
    assert f"gpu join {team.address}" in eve.gpu("join", "-y", f"{team.ann.name}@n2", code=2).stderr
    assert "cannot reach nowhere" in eve.gpu("join", "-y", "ann@nowhere", code=69).stderr
    assert "not an address" in eve.gpu("join", "-y", "ann@-oProxyCommand=x", code=2).stderr
    assert "the nodes are n1, n2" in eve.join("--ssh", "n9=x", code=2).stderr
    assert "nothing to join" in team.ann.join().stderr
    assert "-p 2222" in eve.gpu("join", "-y", f"{team.address}:22", code=2).stderr
    assert not eve.state.exists()
    assert "--python n2=PATH" in eve.join("--python", "n2=/opt/nope").stdout
    team.bob.write(team.bob.state / "team.json", "{")
    assert "gpu join ADDRESS" in team.bob.gpu("status", code=1).stderr
    team.bob.join()


def test_joining_again_from_a_shell_with_another_state_folder_loses_no_lease(team):
    lease, elsewhere = team.bob.hold("--on", "n2"), {"XDG_STATE_HOME": team.bob.env["HOME"] + "/elsewhere"}
    team.bob.on("n2").gpu("join", "-y", env=elsewhere)
    team.bob.on("n2").gpu("run", "--on", "n2", "--", "true", env=elsewhere)
    team.bob.gpu("run", "--on", "n2", "--", "true")
    team.finish()
    team.bob.gpu("wait", lease)


def test_a_login_changes_only_by_name_and_other_machines_are_told(site):
    site.build(people=("ann", "bob", "rob"), n1=1, n2=1, laptop=0).serve()
    bob, laptop, rob = site.bob, site.bob.on("laptop"), site.rob.on("n2")
    laptop.join()
    rob.prepend(rob.ssh / "authorized_keys", (bob.ssh / "authorized_keys").read_text())
    bob.prepend(bob.ssh / "config", f"Host n2\n  User {rob.name}")
    assert f"n2  ready as {bob.name}" in bob.join().stdout
    assert f"n2  ready as {rob.name}" in bob.join("--ssh", "n2=n2").stdout
    assert "run `gpu join`" in laptop.gpu("run", "--on", "n2", "--", "true", code=1).stderr
    laptop.join()
    assert laptop.gpu("run", "--on", "n2", "--", "id", "-un").stdout == f"{rob.name}\n"


def test_leave_forgets_no_node_and_a_node_that_comes_back_needs_no_new_join(site):
    site.build(n1=1, n2=1, n3=1, laptop=0).serve(nodes=["n1", "n2"])
    bob, laptop = site.bob, site.bob.on("laptop")
    laptop.join()
    for nodes in (["n1"], ["n1", "n2", "n3"]):
        site.configure(nodes=nodes)
        eventually(lambda nodes=nodes: [node["state"] for node in site.ann.status()["nodes"]] == ["up"] * len(nodes))
    bob.gpu("run", "--on", "n2", "--", "true")
    assert "gpucoord" in (bob.on("n3").ssh / "authorized_keys").read_text()  # The laptop has not heard of n3.
    site.ann.gpu("node", "remove", "n2")
    eventually(lambda: len(bob.status()["nodes"]) == 2)
    laptop.gpu("leave")
    assert not any("gpucoord" in (bob.on(name).ssh / "authorized_keys").read_text() for name in site.nodes)


def test_of_two_who_share_a_login_the_last_to_leave_takes_the_gate(team):
    bob, eve = team.bob.on("n2"), team.eve
    bob.prepend(bob.ssh / "authorized_keys", (eve.ssh / "authorized_keys").read_text())
    eve.join("--ssh", f"n2={bob.name}@n2")
    assert bob.called(eve.name).status()["you"]["account"] == eve.name
    team.ann.kill_coordinator()
    assert "n2 keeps its gate" in eve.gpu("leave", "--force").stderr
    team.ann.restart_coordinator()
    team.bob.gpu("run", "--on", "n2", "--", "true")
    team.bob.gpu("leave", "--account", eve.name, code=77)
    team.ann.gpu("leave", "--account", eve.name)
    assert eve.ask({"op": "preview", "request": {"kind": "shell"}})[0]["code"] == 77
    team.bob.gpu("leave")
    assert "gpucoord" not in (bob.ssh / "authorized_keys").read_text()


def test_a_lease_whose_gate_is_gone_is_flagged_and_ends_when_its_node_has_rebooted(team):
    lease = team.bob.hold("--on", "n2")
    ledger = team.ann.home / Path(team.ann.status()["coordinator"]["ledger"]).relative_to(team.ann.env["HOME"])
    team.bob.gpu("leave", "--force")
    team.ann.gpu("serve", "--stop")
    team.ann.restart_coordinator()
    eventually(lambda: f"#{lease} cannot be watched" in team.ann.gpu().stdout)
    assert f"gpu release --force {lease}" in team.ann.gpu("doctor", code=1).stdout
    team.ann.gpu("serve", "--stop")
    with contextlib.closing(sqlite3.connect(ledger)) as db, db:
        db.execute("UPDATE nodes SET boot_id = 'an earlier one'")
    team.ann.restart_coordinator()
    assert team.ann.reaches(lease, "lost")["reason"] == "the node rebooted"


def test_leave_removes_what_was_kept_for_retry(team):
    team.bob.gpu("run", "--on", "n2", "--", "false", "--api-key", "hush", code=1)

    def has_the_key():
        return any(b"hush" in content for content in everything_in(team.bob.on("n2").state).values() if content)

    eventually(lambda: list(team.bob.on("n2").state.glob("recipes/*.json")))
    assert has_the_key()
    team.bob.gpu("leave")
    assert not has_the_key()
