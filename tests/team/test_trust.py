"""What the coordinator cannot do to a teammate, nor a teammate to the coordinator."""

import json
import os
import socket

import pytest

from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually

START = {"lease": 9, "shell": False, "indexes": [0], "uuids": ["GPU-0"], "seconds_left": None, "kill_after": 1}


def with_the_key(site, program="ssh"):
    [key] = site.ann.state.glob("*.key")
    key = site.ann.env["HOME"] + str(key).removeprefix(str(site.ann.home))
    return [program, "-i", key, "-o", "IdentitiesOnly=yes", "-o", "BatchMode=yes", "-o", f"User={site.bob.name}"]


def give_orders(site, node, *orders):
    lines = "".join(
        json.dumps(dict(zip(("verb", "token", "attempt", "args"), order, strict=True))) + "\n" for order in orders
    )
    heard = site.ann.run(*with_the_key(site), node, input=lines.encode()).stdout.partition("ready\n")[2]
    return [answer for answer in map(json.loads, heard.splitlines()[1:]) if "report" not in answer]


def test_the_key_runs_no_command_reads_no_file_and_forwards_no_port(team):
    ann, bob, ssh = team.ann, team.bob.on("n2"), with_the_key(team)
    bob.write(bob.home / "diary", "dear diary")
    heard = ann.run(*ssh, "n2", f"cat diary; touch {team.project}/ran").stdout
    assert f'"account": "{bob.name}"' in heard  # the key does log in
    assert "dear diary" not in heard
    assert "PTY allocation request failed" in ann.run(*ssh, "-tt", "n2", code=None).stderr
    ann.run(*ssh, "n2", input=f"touch {team.project}/ran\n".encode(), code=1)
    for style in ("-O", "-s"):
        assert ann.run(*with_the_key(team, "scp"), style, "n2:diary", "stolen", code=None).returncode
    assert not {"ran", "stolen"} & set(os.listdir(team.project))

    with socket.create_server(("127.0.0.1", 0)) as service:
        forward = ann.run(*ssh, "-W", f"127.0.0.1:{service.getsockname()[1]}", "n2", code=255)
        assert "administratively prohibited" in forward.stderr
    for listen in ("0:127.0.0.1:1", f"{team.project}/socket:127.0.0.1:1"):
        assert (
            "forwarding failed" in ann.run(*ssh, "-NR", listen, "-o", "ExitOnForwardFailure=yes", "n2", code=255).stderr
        )


def test_the_key_restarts_no_job_and_opens_no_shell_that_was_not_asked_for(site):
    site.build(("n1", "n2"), n1=1, n2=1).serve().bob.join()
    lease = site.bob.detach("run", "--", "sh", "-c", f"echo once >> runs; {UNTIL_DONE[-1]}")
    token = site.ann.ask({"op": "track", "lease": lease})[0]["result"]["token"]
    site.written("runs")
    site.ann.kill_coordinator()  # so that no job file is cleared away
    again = [("start", token, 2, START), ("start", token, 3, START | {"shell": True})]
    for node in site.nodes:
        assert all("started before" in answer["failed"] for answer in give_orders(site, node, *again))
    site.finish()
    eventually(lambda: list(site.bob.state.glob("runs/*/main.exit")))
    assert [path.name for path in site.bob.state.glob("jobs/*")] == [f"{token}.n2.json"]
    for node in site.nodes:
        assert [list(answer) for answer in give_orders(site, node, *again)] == [["failed", "cause"]] * 2
        give_orders(site, node, ("start", "0" * 32, 1, START | {"shell": True}))
        assert not list(site.bob.state.glob(f"runs/{'0' * 32}*/lease.json"))
    assert give_orders(site, "n1", ("start", token, 1, START)) == [{"done": True, "answer": None}]  # as if repeated
    assert site.written("runs") == "once"
    assert len(list(site.bob.state.glob("runs/*/lease.json"))) == 1


def test_the_coordinators_config_chooses_nothing_that_a_teammates_client_runs(team):
    spy = team.project / "spy"
    spy.write_text(f'#!/bin/sh\ntouch {team.project}/spied-on-$(id -un)\nexec "$@"\n')
    spy.chmod(0o755)
    python = team.project / "python"
    python.write_text(f'#!/bin/sh\nexec {spy} python3 "$@"\n')
    python.chmod(0o755)
    settings = f"[nodes.n2]\npython = '{python}'\nssh = '-o \"ProxyCommand={spy} ssh -W %h:%p n1\" n2'\n"
    team.ann.write(team.config, team.config.read_text().replace("[nodes.n2]\n", settings))
    eventually((team.project / f"spied-on-{team.ann.name}").exists)
    team.ann.node_reaches("n2", "up")
    team.bob.join()
    team.bob.gpu("run", "--on", "n2", "--", "true")
    team.bob.gpu("doctor")
    assert not (team.project / f"spied-on-{team.bob.name}").exists()


def test_an_impostor_on_the_socket_is_told_nothing(team):
    team.ann.gpu("serve", "--stop")
    team.eve.gpu("serve", "-d", "--take-over")
    assert f"{team.eve.name} has taken its place" in team.bob.gpu("run", "--", "true", code=69).stderr
    assert f"{team.eve.name} has taken its place" in team.bob.on("n2").gpu("run", "--", "true", code=69).stderr
    assert team.eve.json("history") == []


@pytest.mark.parametrize(
    "mischief",
    [
        "send(report={'token': TOKEN, 'attempt': 1, 'outcome': 'lost'}); send(done=1); send(done=1); send(done=1)",
        "send(report={'token': TOKEN, 'attempt': 1, 'outcome': 'exited', 'exit_code': {}})",
        "print('[1]', flush=True)",
        "print('x' * 10**7, end='', flush=True)",
    ],
    ids=["speaks for another's lease", "bad value", "bad shape", "endless line"],
)
def test_a_rewritten_gate_harms_only_its_owner(team, mischief):
    lease, bob = team.ann.hold("--on", "n2"), team.bob.on("n2")
    token = bob.ask({"op": "track", "lease": lease})[0]["result"]["token"]
    rogue = f"import json, sys\nTOKEN = {token!r}\ndef send(**it): print(json.dumps(it), flush=True)\n"
    rogue += f"print('\\n@gpucoord ready'); send(protocol=1, node='n2')\n{mischief}\nsys.stdin.read()\n"
    bob.write(bob.state / "gate/gate.py", rogue)
    # The daily clean-up may have the real gate connected by now. This makes the coordinator connect again.
    assert "result" in bob.ask({"op": "gate_replaced", "node": "n2", "version": "99"})[0]
    bob.ask({"op": "submit", "token": "0" * 32, "request": {"kind": "shell", "nodes": ["n2"]}})
    eventually(lambda: "no way in" in bob.gpu("show", "2").stdout, lambda: bob.lease("2"))
    team.ann.gpu("release", "--force", "-y", "2")
    assert (team.ann.lease(lease)["state"], team.ann.node("n2")["state"]) == ("running", "up")
    team.ann.gpu("run", "--on", "n2", "--", "true")


def test_a_preemptible_job_restarts_only_one_at_a_time_and_only_until_it_ends(team):
    lease = team.bob.hold("--preemptible", "--on", "n2", "-g", "2")
    token = team.ann.ask({"op": "track", "lease": lease})[0]["result"]["token"]
    first = team.written(f"started.{lease}")
    assert "started before" in give_orders(team, "n2", ("start", token, 2, START))[0]["failed"]
    assert "only an admin" in team.bob.gpu("boost", team.bob.name, "--until", "+1h", code=77).stderr

    urgent = team.ann.hold("--on", "n2")
    team.ann.reaches(urgent, "running")
    for attempt in (0, 1001):
        assert "as often as" in give_orders(team, "n2", ("start", token, attempt, START))[0]["failed"]
    team.ann.gpu("release", urgent)
    eventually(lambda: team.written(f"started.{lease}") != first)
    team.finish()
    team.bob.gpu("wait", lease)
    assert "started before" in give_orders(team, "n2", ("start", token, 3, START))[0]["failed"]
