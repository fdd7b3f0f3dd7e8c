"""Who may do what, and who is really on a GPU."""

import json
import os
import sqlite3
import subprocess

import pytest

from tests.support.waiting import eventually


def events(site, kind):
    ledger = site.ann.state.glob("ledger*.db")
    db = sqlite3.connect(f"file:{next(ledger)}?mode=ro", uri=True)
    try:
        return db.execute("SELECT lease_id, detail FROM events WHERE kind = ?", [kind]).fetchall()
    finally:
        db.close()


@pytest.mark.parametrize("machine", ["n1", "n2"], ids=["at the coordinator", "through a node's probe"])
def test_no_variable_and_no_edited_request_gets_another_accounts_lease(team, machine):
    team.eve.join()
    bob, eve, lease = team.bob.name, team.eve.on(machine), team.bob.hold("-t", "1h")
    readings = dict.fromkeys(("usage", "usage_series"))  # These change from one look to the next.
    before = team.bob.reaches(lease, "running") | readings
    assert eve.lease(lease) | readings == before | dict.fromkeys(("log", "command", "image", "directory", "code"))
    disguise = {"USER": bob, "LOGNAME": bob, "GPU_USER": bob, "GPU_LEASE_ID": lease}
    for words in (f"release {lease}", "release", f"extend {lease} 1h", f"logs {lease}", f"attach {lease}"):
        assert f"is {bob}'s" in eve.gpu(*words.split(), env=disguise, code=77).stderr
    assert "you have no lease" in eve.gpu("release", "--all", env=disguise).stderr
    eve.gpu("node", "drain", "n1", env={"GPU_USER": team.ann.name}, code=77)
    for words in ("serve --stop", "backup copy.db", "node remove n2"):
        eve.gpu(*words.split(), env={"USER": team.ann.name}, code=77)

    [tracking] = eve.ask({"op": "track", "lease": lease})
    answers = eve.ask(
        {"op": "release", "lease": lease, "gpu_user": bob},
        {"op": "extend", "lease": lease, "seconds": 1},
        {"op": "track", "lease": lease, "attend": True},
        {"op": "submit", "token": tracking["result"]["token"], "request": {"kind": "job"}, "gpu_user": bob},
        {"op": "shutdown"},
        {"op": "backup", "path": "/tmp/copy", "overwrite": False},
        {"op": "vouch", "node": machine, "invitation": "0" * 32},
        {"op": "release", "lease": lease, "account": bob},
        {"op": "submit", "token": "1" * 32, "request": {"kind": "job", "user": bob}},
    )
    assert [answer["code"] for answer in answers] == [77] * 7 + [2] * 2
    assert team.bob.lease(lease) | readings == before

    assert eve.gpu("run", "--", "id", "-un", env=disguise).stdout == f"{eve.name}\n"
    assert [lease["user"] for lease in team.bob.json("history")] == [f"{eve.name}/{bob}"]


def test_an_account_that_has_not_joined_gets_nothing_done_by_hand(team):
    lease = team.bob.hold()
    requests = [{"op": "release", "lease": lease}, {"op": "submit", "token": "0" * 32, "request": {"kind": "shell"}}]
    for machine in team.nodes:
        assert [answer["code"] for answer in team.eve.on(machine).ask(*requests)] == [77, 77]
    assert team.eve.on("n2").ask({"op": "track", "lease": lease})[0]["code"] == 77


def test_admins_release_and_extend_but_get_no_login_from_it(team):
    team.eve.join()
    first, second = team.bob.hold("-t", "1h"), team.bob.hold("--on", "n2")
    team.configure(f'admins = ["{team.eve.name}"]')
    team.eve.gpu("extend", first, "1h")
    team.eve.gpu("node", "drain", "n2:1")
    assert "you have no lease" in team.ann.gpu("release", "--all").stderr
    assert "gives no login" in team.eve.gpu("logs", second, code=77).stderr

    bob = team.bob.on("n2")
    bob.prepend(bob.ssh / "authorized_keys", (team.root / f"{team.eve.name}.pub").read_text())
    team.eve.gpu("logs", second)

    assert "add -y" in team.eve.gpu("release", second, code=2).stderr
    assert team.bob.state_of(second) == "running"
    team.eve.gpu("release", "-y", second)
    team.bob.reaches(second, "released")

    terminal = team.ann.terminal()
    terminal.type(f"gpu release {first}")
    terminal.shows(f"Stop {bob.name}'s sh")
    terminal.type("y")
    assert team.bob.reaches(first, "released")["reason"] == f"by {team.ann.name}"


@pytest.mark.parametrize("account", ["ann", "bob"], ids=["the coordinator's account", "a teammate's"])
def test_on_a_shared_account_mine_means_gpu_users(team, account):
    plain = getattr(team, account)
    kim, lee = plain.called("kim"), plain.called("lee o'neil")
    leases = [person.hold() for person in (kim, lee, plain)]
    assert f"#1 {plain.name}/kim" in plain.gpu().stdout
    assert (kim.json("show")["id"], kim.json("show")["user"], kim.json("show")["account"]) == ("1", "kim", plain.name)
    lee.gpu("release", "--all")
    plain.gpu("release", "--all")
    assert [plain.lease(lease)["state"] for lease in leases] == ["running", "released", "released"]
    assert lee.json("show")["id"] == "2"
    if account == "bob":
        assert "export GPU_USER=kim" in lee.gpu("release", "1", code=77).stderr


def test_a_token_reaches_the_job_and_nobody_else(team):
    secret = f"hf_{os.urandom(16).hex()}"
    bob = team.bob
    bob.env["HF_TOKEN"] = secret
    blocker = team.ann.hold("--on", "n2", "-g", "2")
    script = "echo $HF_TOKEN | sha256sum > seen.$GPU_LEASE_ID; exec python train.py 600"
    running = bob.detach("run", "--", "sh", "-c", script)
    queued = bob.detach("run", "--on", "n2", "-e", "HF_TOKEN", "--", "sh", "-c", script)
    bob.reaches(bob.detach("reserve"), "running")

    def places_that_hold_it():
        found = subprocess.run(["grep", "-rlsaFf-", "-Dskip", team.root], input=secret, capture_output=True, text=True)
        return found.stdout.split()

    def check_nobody_else_can_see_it():
        assert places_that_hold_it()
        for path in places_that_hold_it():
            assert f"/{bob.name}/.local/state/gpucoord/jobs/" in path
            team.ann.run("cat", path, code=1)
            assert os.stat(path).st_mode & 0o777 == 0o600
        seen = [
            team.ann.run("ps", "-eww", "e").stdout,
            team.ann.run("sh", "-c", "cat /proc/*/cmdline", code=None).stdout,
        ]
        seen += [team.ann.gpu(*words.split()).stdout for words in ("status --json", f"show {queued}", "history --json")]
        assert secret not in "".join(seen)

    check_nobody_else_can_see_it()
    team.ann.gpu("release", blocker)
    digest = subprocess.run(["sha256sum"], input=secret + "\n", capture_output=True, text=True).stdout.strip()
    assert [team.written(f"seen.{lease}") for lease in (running, queued)] == [digest, digest]
    check_nobody_else_can_see_it()
    bob.gpu("release", "--all")
    eventually(lambda: not places_that_hold_it(), places_that_hold_it)


def test_a_trespass_is_shown_told_and_recorded_once_and_nothing_is_killed(team):
    lease = team.bob.detach("reserve", "--on", "n2")
    team.work_by_hand("n2", 0, name="container")  # root's
    eve = team.eve.on("n2").spawn("python", "train.py", "600")
    [incident] = eventually(lambda: team.bob.lease(lease)["incidents"])
    assert (incident["kind"], incident["user"], incident["pid"]) == ("trespass", team.eve.name, eve.pid)
    assert f"! trespass: {team.eve.name}'s python (pid {eve.pid})" in team.ann.gpu().stdout
    assert "is trespassing on n2:0" in team.bob.gpu("show").stdout
    pane = ["tmux", "-L", "gpu", "capture-pane", "-pJ", "-t", f"=gpu-{lease}:"]
    eventually(lambda: "trespassing" in team.bob.on("n2").run(*pane).stdout)

    team.ann.kill_coordinator()
    team.ann.restart_coordinator()
    assert team.bob.lease(lease)["incidents"] == [incident]
    assert eve.poll() is None
    eve.kill()
    eventually(lambda: "Earlier" in team.bob.gpu("show").stdout)
    assert events(team, "trespass") == [(int(lease), incident["detail"])]


def test_a_leases_own_process_on_another_gpu_is_traced_to_it(team):
    stray = "env $(echo cuda_visible_devices | tr a-z A-Z)=1 setsid -f python train.py 600; sleep 600"
    job = team.bob.detach("run", "--on", "n2", "--", "sh", "-c", stray)
    team.bob.spawn("bash", "-c", 'eval "$(gpu reserve --export)"; CUDA_VISIBLE_DEVICES=1 python train.py 600; true')
    eventually(lambda: len(events(team, "wrong_gpu")) == 2)
    assert f"belongs to #{job}, on n2:0" in team.ann.gpu().stdout
    assert "n1:1, which this lease was not given" in team.ann.gpu("show", "2").stdout
    assert team.ann.states("n2") == ["leased", "unleased"]
    assert events(team, "trespass") == []


def test_adopting_takes_only_my_own_work(team):
    team.bob.on("n2").spawn("python", "train.py", "600")
    team.eve.on("n2").spawn("python", "train.py", "600", env={"CUDA_VISIBLE_DEVICES": "1"})
    team.ann.gpus_reach("n2", ["unleased", "unleased"])
    assert "nothing to adopt" in team.ann.gpu("reserve", "--adopt", code=1).stderr
    assert [gpu["index"] for gpu in team.bob.json("reserve", "--adopt")["gpus"]] == [0]


def test_a_teammates_export_lasts_where_their_processes_are_hidden(site):
    site.build(n1=1, n2=1).serve().bob.join()
    inside = ["nsenter", f"--target={site.nodes['n2'].sshd.process.pid}", "--mount"]
    subprocess.run([*inside, "mount", "-t", "proc", "-o", "hidepid=2", "proc", "/proc"], check=True)
    shell = site.bob.on("n2").spawn("bash", "-c", 'eval "$(gpu reserve --export)"; echo held; exec sleep 600')
    assert shell.stdout.readline() == b"held\n"
    site.ann.kill_coordinator()
    site.ann.restart_coordinator()  # which asks after each lease before its first reading
    assert site.ann.lease("1")["state"] == "running"
    shell.kill()
    shell.wait()
    site.ann.reaches("1", "completed")


def test_a_job_on_a_login_that_is_shared_with_the_coordinator_is_still_its_owners(site):
    site.build(n1=1, n2=1).serve()
    ann, bob = site.ann.on("n2"), site.bob
    ann.prepend(ann.ssh / "authorized_keys", (bob.ssh / "authorized_keys").read_text())
    bob.join("--ssh", f"n2={ann.name}@n2")
    anns = site.ann.hold("--on", "n1")
    you = json.loads(bob.gpu("run", "--on", "n2", "--", "gpu", "status", "--json").stdout)["you"]
    assert you == {"account": bob.name, "user": bob.name, "admin": False}
    assert ann.json("show")["id"] == anns
    bob.gpu("leave")
    site.ann.gpu("run", "--on", "n2", "--", "true")


def test_a_job_has_a_group_that_its_owner_joined_after_their_first_job(team):
    logins = [(person, node) for person in (team.ann, team.bob) for node in ("n1", "n2")]
    for person, node in logins:
        person.reaches(person.hold("--on", node, "--share", "1G"), "running")  # this keeps each tmux server alive
    for person in (team.ann, team.bob):
        join = ["usermod", "--append", "--groups", team.eve.name, person.name]
        eventually(lambda join=join: not subprocess.run(join, capture_output=True).returncode)
    for person, node in logins:
        main, groups = person.gpu("run", "--on", node, "--", "sh", "-c", "id -gn; id -Gn").stdout.splitlines()
        assert (main, set(groups.split())) == (person.name, {person.name, team.eve.name})
