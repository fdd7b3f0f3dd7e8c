"""People who come and go, and nodes that do, with real accounts."""

import json
import signal
from pathlib import Path

from tests.support.site import PASSWORD
from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually, is_running

IGNORES_TERM = ["sh", "-c", f"trap '' TERM; {UNTIL_DONE[-1]}"]


def member(roster, person):
    return next((each for each in roster["members"] if each["account"] == person.name), None)


def test_an_admin_keeps_somebody_out_stops_their_work_and_lets_them_back(team, chat):
    ann, bob = team.ann, team.bob
    team.configure(more=chat.hook("json", 'events = ["joined", "left"]'))
    foreground = bob.spawn("gpu", "run", "--on", "n2", "-g", "2", "--", *IGNORES_TERM)
    pid = team.written("started.1")
    sweep = bob.hold("--on", "n2", "--array", "1-3")
    booking = bob.detach("reserve", "--at", "+2h", "-t", "1h")
    seen = member(ann.json("team"), bob)
    assert (list(seen["nodes"]), seen["leases"], seen["admin"]) == (["n1", "n2"], ["1", sweep, booking], False)
    assert seen["version"] == seen["nodes"]["n2"]["gate_version"] == ann.status()["coordinator"]["version"]

    refusal = ann.gpu("leave", "--account", bob.name, code=1).stderr
    assert f"lease 1 (running on n2), sweep {sweep}, lease {booking} (booked)" in refusal
    assert "neither a member nor an account" in ann.gpu("leave", "--account", "nobody-at-all", code=2).stderr
    assert f"leases 1, {sweep}, {booking} have ended" in ann.gpu("leave", "--account", bob.name, "--force").stderr
    assert not is_running(pid)
    way_back = f"ask {ann.name} to run `gpu team --allow {bob.name}`"
    assert way_back in foreground.communicate(timeout=90)[1].decode()
    assert foreground.returncode

    ann.gpu("serve", "--stop")
    ann.restart_coordinator()
    for here in (bob, bob.on("n2")):
        for words in ("status", "run -- true", f"join -y {team.address}"):
            assert way_back in here.gpu(*words.split(), code=77).stderr
    roster = ann.json("team")
    [out] = roster["kept_out"]
    assert (member(roster, bob), out["account"], out["by"], out["leases"]) == (None, bob.name, ann.name, [])
    assert out["last_used_at"] >= seen["last_used_at"]
    assert {each["state"] for each in ann.json("history")} == {"released"}

    assert chat.receives("json")[0]["text"] == f"{ann.name} has taken {bob.name} out of the team."
    assert "need not join again" in ann.gpu("team", "--allow", bob.name).stderr
    assert "taken out of the team" in bob.gpu("status").stderr
    bob.gpu("run", "--on", "n2", "--", "true")
    eventually(lambda: chat.accepted("json")[-1]["text"] == f"{ann.name} has let {bob.name} back into the team.")


def test_work_on_a_silent_node_is_stopped_when_it_returns_though_its_owner_is_out(team):
    lease = team.bob.hold("--on", "n2")
    pid = team.written(f"started.{lease}")
    team.signal_sshd("n2", signal.SIGKILL)
    team.ann.node_reaches("n2", "unreachable")
    said = team.ann.gpu("leave", "--account", team.bob.name, "--force", code=1).stderr
    assert f"lease {lease} has not stopped yet: n2 is not answering" in said
    assert is_running(pid)
    team.nodes["n2"].start()
    team.ann.reaches(lease, "released")
    assert not is_running(pid)
    team.bob.gpu("leave")
    assert "gpucoord" not in (team.bob.on("n2").ssh / "authorized_keys").read_text()
    assert "--allow" in team.bob.join(code=77).stderr
    assert f"can join with `gpu join {team.address}`" in team.ann.gpu("team", "--allow", team.bob.name).stderr


def test_only_those_on_the_list_may_join_and_members_stay(site):
    site.build(n1=1)
    site.serve(coordinator=f"may_join = {json.dumps([site.bob.name])}")
    assert f"ask {site.ann.name} to add {site.eve.name} to `may_join`" in site.eve.join(code=77).stderr
    assert not site.eve.state.exists()
    site.bob.join()
    site.configure("may_join = []", nodes=["n1"])
    assert "Only admins may still join" in site.bob.gpu("team").stdout
    site.bob.join()


def test_a_new_node_is_tried_once_from_a_laptop_and_again_when_it_is_named(site):
    site.build(n1=1, n2=1, laptop=0).serve(nodes=["n1"])
    bob, laptop, keys = site.bob, site.bob.on("laptop"), site.bob.on("n2").ssh / "authorized_keys"
    laptop.join()
    own_key = keys.read_text()
    keys.write_text("")
    site.configure(nodes=["n1", "n2"])
    site.ann.node_reaches("n2", "up")

    def refusals():
        return site.sshd_log("n2").count(f"authenticating user {bob.name}")

    assert "n2 is not set up for you" in laptop.gpu("status").stderr
    tried = eventually(refusals)
    for words in ("status", "run -- true", "history"):
        assert "n2" not in laptop.gpu(*words.split()).stderr
    assert refusals() == tried

    keys.write_text(own_key)
    done = laptop.gpu("run", "--on", "n2", "--", "hostname")
    assert (done.stdout, f"n2: ready as {bob.name}" in done.stderr) == ("n2\n", True)
    assert bob.gpu("logs", "2").stdout == "n2\n"  # This machine finds its own way there.


def test_those_who_wait_for_a_removed_node_are_told_and_so_is_the_owner_of_a_released_job(lab, chat):
    lab.boot(n1=1, n2=1, n3=1).serve(more=chat.hook("json"))
    kim = {"env": {"GPU_USER": "kim"}}
    lab.gpu("node", "drain", "n2", "n3")
    foreground = lab.spawn("gpu", "run", "--on", "n2", "--", "true", **kim)
    assert b"lease 1 waits" in foreground.stderr.readline()
    booking = lab.detach("reserve", "--on", "n3", "--at", "+2h", "-t", "1h", **kim)

    assert "/kim is told, because lease 1 waits for it" in lab.gpu("node", "remove", "n2").stderr
    eventually(lambda: b"lease 1 waits for n2, which left the cluster" in foreground.stderr.readline())
    eventually(lambda: "node_removed" in [each["event"] for each in chat.accepted("json")])
    lab.gpu("release", "-y", "1", "--note", "n2 is sold\x1b[2J")
    assert 'n2 is sold?[2J"' in foreground.communicate(timeout=90)[1].decode()

    lab.gpu("serve", "--stop")
    lab.configure(nodes=["n1"], more=chat.hook("json"))
    lab.restart_coordinator()
    eventually(lambda: {each["event"] for each in chat.accepted("json")} >= {"stopped"})
    eventually(lambda: any("is booked on n3, which left" in each["text"] for each in chat.accepted("json")))
    said = lab.gpu("status", **kim).stderr
    assert (said.count(f"lease {booking} is booked on n3, which left"), said.count("n2 is sold")) == (1, 1)

    foreground = lab.spawn("gpu", "run", "--", *UNTIL_DONE, **kim)
    lab.written("started.3")
    lab.gpu("release", "-y", "3", "--note", "the fan rattles")
    assert '"the fan rattles"' in foreground.communicate(timeout=90)[1].decode()
    for words in ("show 3", "history"):
        assert "the fan rattles" in lab.gpu(*words.split()).stdout


def test_on_a_terminal_ssh_asks_about_a_new_node_and_a_shared_home_works_on_the_node_itself(site):
    site.build(("n1", "n3"), n1=1, n2=1, n3=1).serve(nodes=["n1"]).bob.join()
    (site.bob.on("n2").ssh / "authorized_keys").write_text("")
    site.reconfigure_sshd("n2", PasswordAuthentication="yes")
    site.configure()
    for name in ("n2", "n3"):
        site.ann.node_reaches(name, "up")
    assert site.bob.on("n3").gpu("run", "--on", "n3", "--", "hostname").stdout == "n3\n"
    terminal = site.bob.terminal()
    terminal.type("gpu run --nodes 3 -- true; echo exit=$?")
    terminal.shows("password:")
    terminal.type(PASSWORD)
    assert f"n2: ready as {site.bob.name}" in terminal.shows("exit=0")


def test_joining_and_leaving_are_posted_and_a_members_url_leaves_with_them(site, chat):
    site.build(n1=1).serve().configure(more=chat.hook("json", 'events = ["joined", "left"]'))
    ann, bob, url = site.ann, site.bob, f"json://{chat.address}/own"
    bob.gpu("notify", "set", input=url.encode(), code=77)
    bob.join()
    # These accounts run an installation that has no extras.
    assert "-m pip install 'apprise>=" in bob.gpu("notify", "set", input=url.encode(), code=2).stderr
    assert chat.receives("json")[0]["text"] == f"{bob.name} has joined the team."
    urls = Path(ann.status()["coordinator"]["ledger"] + ".urls")
    ann.gpu("serve", "--stop")
    ann.run("tee", urls, input=json.dumps({bob.name: url}).encode())
    ann.restart_coordinator()
    assert [len(each.json("notify")["destinations"]) for each in (ann, bob)] == [0, 1]
    bob.gpu("leave")
    eventually(lambda: chat.accepted("json")[-1]["text"] == f"{bob.name} has left the team.")
    assert ann.run("cat", urls).stdout == "{}"
