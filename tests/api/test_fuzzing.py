"""A real coordinator and a real gate answer whatever they are sent, and go on working."""

import json
import math
import os
import socket
import subprocess
import sys
import time
from itertools import count

from hypothesis import HealthCheck, assume, example, given, settings

from gpucoord.api.leases import Progress
from gpucoord.api.wire import BY_WIRE_NAME
from gpucoord.client.submit.job import Job
from gpucoord.coordinator.server.listener import HANDLERS
from gpucoord.model.request import Kind, Request
from gpucoord.model.request_json import to_json
from gpucoord.node_programs import bundle
from gpucoord.node_programs.common import host
from tests.support.builders import asking
from tests.support.mutations import damaged_json
from tests.support.waiting import eventually

TOKEN, SWEEP = "a" * 32, "b" * 32
SLOW = settings(suppress_health_check=[HealthCheck.too_slow])


def request(kind, **fields):
    return to_json(*asking(kind, **fields))


def calls():
    now = time.time()
    requests = [
        request(Kind.JOB, gpus=1, gpu_ids=(0,), nodes=("n1",), time_s=60, strict=True, wait_s=1, name="x", note="y"),
        request(Kind.JOB, members="1-3", at_once=2, after=("1",), model="a", min_mib=1, ruled_out={"n2": "why"}),
        request(Kind.JOB, share_mib=1000, port=8000, typed_on="n1", files_on=("n1",), snapshot="/x", restart=True),
        request(Kind.JOB, node_count=2, rendezvous=True, preemptible=True),
        request(Kind.SHELL, start_at=now + 3600, time_s=60),
        request(Kind.PROCESS, holder="a:1:1"),
        request(Kind.BOOKING, start_at=now + 3600, time_s=60, booked_for=f"{host.user_name(os.getuid())}/kim"),
        request(Kind.JOB, booking=1),
    ]
    period = {"since": now - 3600, "until": now + 3600}
    progress = dict.fromkeys(Progress.__annotations__) | {"state": "x", "attempt": 0, "is_false_start": False}
    samples = [
        *({"op": "preview", "request": each, "with_advice": True} for each in requests),
        *({"op": "submit", "request": each, "token": TOKEN, "only_with_room": False} for each in requests),
        *({"op": op, "lease": "2"} for op in ("advise", "again", "members", "release", "usage")),
        *({"op": op, "gpu_user": "ann"} for op in ("status", "routes", "rules", "mine", "soonest", "standing")),
        {"op": "track", "lease": "1", "unless": progress, "attend": False, "to_manage": True},
        {"op": "add_nodes", "lease": "2", "ready": {"n1": None, "n2": "x"}, "ruled_out": {"n2": "why"}},
        {"op": "extend", "lease": "1", "seconds": 60},
        {"op": "adoptable", "nodes": ["n1"]},
        {"op": "drain", "node": "n2", "index": 1, "note": "x"},
        {"op": "resume", "node": "n2", "index": 1},
        {"op": "maintenance", "node": "n2", "index": 1, "at": now + 60, "until": now + 3600, "note": "x"},
        {"op": "resume", "node": "n2", "index": None, "at": now + 60},
        {"op": "give_back", "lease": "1", "indexes": [0], "tells_holder": False},
        {"op": "signal", "lease": "2", "signal": 10, "to_steps": True, "to_script": False},
        {"op": "requeue", "lease": "2"},
        {"op": "boost", "user": host.user_name(os.getuid()), "until": now + 3600, "note": "x"},
        {"op": "vouch", "node": "n1", "invitation": "x", "may_replace": False},
        {"op": "gate_replaced", "node": "n2", "version": "9.0.0"},
        {"op": "history", "limit": 5, "before": "2"},
        {"op": "preview", "request": request(Kind.JOB, own_disks={"n2": "x"}, alternatives=("n2",)), "token": TOKEN},
        {"op": "leave", "account": "bob"},
        {"op": "keep_out", "account": "bob", "force": True},
        {"op": "let_back", "account": "bob"},
        {"op": "waiting_for", "node": "n2"},
        {"op": "release", "lease": "2", "note": "x"},
        *({"op": op, "gpu_version": "0.9.0"} for op in ("roster", "logins")),
        {"op": "notices", "on_terminal": True, "about": ["1"]},
        {"op": "destinations", "trial": True},
        {"op": "set_url", "url": "x"},
        {"op": "remove_url"},
        *({"op": op} for op in ("slack", "slack_code", "slack_unlink")),
        {"op": "slack_claim", "code": "x"},
        {"op": "slack_link", "code": "x", "is_accepted": True},
        {"op": "standby", "patience_s": 1},
        {"op": "hooks", "trial": False},
        {"op": "history", "limit": 5, "user": "x", "state": "failed", "name": "x", "node": "n1", "sweep": "2"} | period,
        {"op": "report", "by": "user", "edges": [now - 3600, now]} | period,
    ]
    untried = {"backup", "shutdown", "watch", "invite", "prove"}  # these write files, or take no argument
    assert {sample["op"] for sample in samples} | untried == set(BY_WIRE_NAME)
    assert set(HANDLERS) == set(BY_WIRE_NAME.values())
    return json.loads(json.dumps(samples))


def test_the_coordinator_answers_every_request(cluster):
    held, tokens, answered = cluster.hold(), count(), set()
    cluster.detach("run", "--array", "1-2", "false")

    def ask(call):
        if call.get("token") == TOKEN:
            call["token"] = f"{next(tokens):032x}"
        with socket.socket(socket.AF_UNIX) as end, end.makefile("rwb") as line:
            end.connect(host.socket_name(cluster.env["GPUCOORD_CLUSTER"]))
            line.readline()
            end.sendall(json.dumps(call).encode() + b"\n")
            return json.loads(line.readline())

    @SLOW
    @given(damaged_json(calls()))
    @example({"op": "drain", "node": "n2", "index": 1, "note": "\ud800"})
    @example({"op": "boost", "user": host.user_name(os.getuid()), "until": time.time() + 3600, "note": "\ud800"})
    @example({"op": "history", "limit": 5, "since": 2**63, "user": "\ud800"})
    @example({"op": "preview", "request": request(Kind.JOB) | {"min_mib": 10**400}})
    @example({"op": "preview", "request": request(Kind.SHELL, time_s=60) | {"start_at": -math.inf}})
    def fuzz(call):
        assume((call.get("op"), call.get("lease")) != ("release", held))
        answer = ask(dict(call))
        assert "its log has the details" not in answer.get("error", "")
        if "result" in answer:
            answered.add(call["op"])
        if call.get("op") == "submit" and answer.get("result"):
            assert "result" in ask({"op": "release", "lease": str(answer["result"]["lease"]["id"]), "force": True})

    fuzz()
    assert answered >= {"preview", "submit", "status", "history"} and cluster.state_of(held) == "running"
    assert not cluster.status()["coordinator"]["problems"]
    cluster.gpu("node", "resume", "n1")
    assert cluster.gpu("run", "--on", "n1", "echo", "served").stdout == "served\n"


def orders():
    limits = {"seconds_left": 60, "kill_after": 2}
    start = {"lease": 1, "shell": False, "indexes": [0], "uuids": ["GPU-a"], **limits}
    added = [{}, {"share": [1000, 2000]}, {"ranks": {"nodes": ["n1", "n2"], "port": 20000}}, {"member": [SWEEP, 1]}]
    verbs = [
        *(("start", start | each) for each in added),
        *((verb, {}) for verb in ("stop", "preempt", "requeue", "lapse", "go")),
        ("signal", {"serial": 1, "number": 10, "to_steps": True, "to_script": False}),
        ("watch", {"holder": "a:1:1"}),
        ("watch", {"holder": None}),
        *((verb, {"uuids": ["GPU-a"]}) for verb in ("lend", "give_back")),
        ("forget", {"keep_recipe": True}),
        ("limit", limits),
        ("warn", {"text": "hello"}),
        ("list", {"seconds": 60, "page": 0}),
        ("tidy", {}),
        ("discard", {}),
    ]
    return [{"verb": verb, "token": TOKEN, "attempt": 1, "args": args} for verb, args in verbs]


def test_a_gate_answers_every_order_and_starts_a_job_once(lab):
    lab.boot(n1=1)
    job = lab.state_dir("n1") / f"jobs/{TOKEN}.n1.json"
    job.parent.mkdir(parents=True)
    submitted = Job(["sh", "-c", "echo ran >> runs"], str(lab.project), request=Request(Kind.JOB))
    recipe = submitted.for_nodes(None) | {"env": lab.env}
    program = "import sys; from gpucoord.node_programs.gate.main import *; serve(Gate('n1', open(sys.argv[1]).read()))"
    (supervisor := lab.root / "supervisor").write_text(bundle.script("supervisor", on_channel=False))
    gate = lab.spawn(sys.executable, "-c", program, str(supervisor), stdin=subprocess.PIPE)
    gate.stdout.readline()
    last_words = []

    def give(order):
        job.write_text(json.dumps(recipe))
        gate.stdin.write(json.dumps(order).encode() + b"\n")
        gate.stdin.flush()
        return next((answer for answer in map(json.loads, gate.stdout) if "report" not in answer), None)

    @SLOW
    @given(damaged_json(orders()))
    @example({"verb": "watch", "token": TOKEN, "attempt": 10**400, "args": {"holder": None}})
    def fuzz(order):
        if not (last_words or give(order)):  # not raised here: with the gate gone, nothing can be shrunk
            last_words.append(f"{order} ended the gate: {gate.stderr.read().decode()}")

    assert "done" in give(orders()[0])
    eventually(lambda: (lab.project / "runs").exists())
    fuzz()
    assert not last_words, last_words[0]
    assert lab.written("runs") == "ran"
