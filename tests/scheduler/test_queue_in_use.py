"""The queue as its users meet it. ann and bob are two people on the lab's one account."""

import csv
import json
import signal
import sqlite3
from datetime import datetime

from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually, is_running

ANN, BOB = {"GPU_USER": "ann"}, {"GPU_USER": "bob"}
QUICK = 'idle_after = "1s"\ngrace = "3s"\n'
# Counts its starts, saves on TERM, and ends when the test makes `resumed`.
CHECKPOINTING = """
echo . >> starts; echo "start $(wc -l < starts)"
trap 'echo saving; echo saved > checkpoint; exit 0' TERM
until [ -e resumed ]; do sleep 0.15; done; exit 7
"""


def logged(lab, like):
    lab.gpu("backup", "--force", "copy.db")
    with sqlite3.connect(lab.project / "copy.db") as db:
        return [kind for (kind,) in db.execute("SELECT kind FROM events WHERE kind LIKE ? ORDER BY id", [like])]


def noting(word):
    return ["--", "sh", "-c", f"echo {word} >> order"]


def test_fair_share_decides_across_a_restart_and_contention_is_one_episode(lab):
    lab.boot(n1=1).serve()
    lab.gpu("run", "--", "true", env=BOB)  # a new name would start with the average
    lab.gpu("run", "--", "sleep", "1", env=ANN)
    assert (lab.status()["contended"], "Waiting" in lab.gpu().stdout) == (False, False)
    blocker = lab.hold("-t", "1h")
    anns, bobs = lab.detach("run", *noting("ann"), env=ANN), lab.detach("run", *noting("bob"), env=BOB)
    lab.kill_coordinator()
    lab.restart_coordinator()

    status, first = lab.status(), lab.lease(bobs)
    assert status["contended"] and (first["position"], lab.lease(anns)["position"]) == (1, 2)
    assert first["eta"] == lab.lease(blocker)["expires_at"]
    assert f"#{bobs}" in lab.gpu("show", anns).stdout.partition("Behind")[2]
    assert "start in about 1h" in lab.gpu().stdout

    lab.finish()
    lab.gpu("wait", anns, bobs)
    assert lab.written("order") == "bob\nann"
    eventually(lambda: not lab.status()["contended"])
    assert logged(lab, "contention%") == ["contention_began", "contention_ended"]


def test_work_with_no_lease_is_charged_to_its_owner(lab):
    lab.boot(n1=1).serve()
    lab.work_by_hand("n1", 0)
    eventually(lambda: [share for share in lab.status()["shares"] if share["gpu_hours"] > 0])
    lab.gpu("serve", "--stop")
    lab.restart_coordinator()
    assert lab.status()["shares"][0]["gpu_hours"] > 0


def test_what_is_offered_does_start(cluster):
    cluster.hold("--on", "n1", "-g", "3", "-t", "1h")
    wide = cluster.gpu("run", "-d", "-g", "4", "--", "true")
    assert "expected start: in about 1h" in wide.stderr and "would start now with -g 1" in wide.stderr
    outlook = json.loads(cluster.gpu("run", "--dry-run", "--json", "--on", "n1", "--", "true").stdout)
    assert (outlook["position"], outlook["eta"]) == (2, None)
    assert [offer["flags"] for offer in outlook["offers"]] == ["--on n2", "--time 55m", "--preemptible"]
    for offer in outlook["offers"]:
        cluster.gpu("run", "--on", "n1", *offer["flags"].split(), "--no-wait", "--", "true")
    assert cluster.lease(wide.stdout.strip())["state"] == "queued"


def test_a_preempted_job_saves_comes_back_and_keeps_its_client_and_its_logs(lab):
    lab.boot(n1=1).serve()
    client = lab.spawn("gpu", "run", "--preemptible", "--", "sh", "-c", CHECKPOINTING)
    assert client.stdout.readline() == b"start 1\n"
    urgent = lab.hold()
    lab.reaches(urgent, "running")
    assert lab.written("checkpoint") == "saved"
    assert (lab.lease("1")["state"], lab.gpu("logs", "1").stdout.split("\n")[0]) == ("queued", "start 1")

    lab.finish()
    eventually(lambda: lab.written("starts") == ".\n.")
    (lab.project / "resumed").touch()
    out, err = client.communicate()
    assert (client.returncode, out) == (7, b"saving\nstart 2\n")
    assert b"was preempted" in err
    assert [line for line in lab.gpu("logs", "1").stdout.split("\n") if "start" in line] == ["start 1", "start 2"]
    eventually(lambda: not lab.job_files(), lab.job_files)


def test_interrupting_the_client_of_a_preempted_job_withdraws_it(lab):
    lab.boot(n1=1).serve()
    client = lab.spawn("gpu", "run", "--preemptible", "--", "sleep", "600")
    eventually(lambda: [lease["state"] for lease in lab.status()["leases"]] == ["running"])
    lab.hold()
    assert b"was preempted" in client.stderr.readline()
    client.send_signal(signal.SIGTERM)
    assert client.wait() == 143
    lab.reaches("1", "released")


def test_overtime_is_stopped_only_for_a_waiter_and_only_after_a_warning(lab):
    lab.boot(n1=1).serve(policy='grace = "1h"')
    started = lab.gpu("run", "-d", "-t", "1s", "--", *UNTIL_DONE)
    assert "stopped if somebody needs its GPUs" in started.stderr
    eventually(lambda: lab.lease("1")["overtime"])
    waiter = lab.detach("run", "--", "true")
    eventually(lambda: "It is stopped in 1h" in lab.tmux("n1", "capture-pane", "-pJ", "-t", "=gpu-1:"))
    assert "past its time and needed" in lab.gpu().stdout
    assert f"lease {waiter} (" in lab.gpu("extend", "1", "2h", code=1).stderr
    lab.gpu("release", waiter)
    eventually(lambda: lab.lease("1")["reclaim"] is None)

    lab.configure(policy='grace = "1s"')
    lab.gpu("run", "--", "true")
    assert (lab.lease("1")["state"], is_running(lab.written("started.1"))) == ("expired", False)


def test_a_foreground_job_is_told_of_its_terms_and_of_the_warning(lab):
    lab.boot(n1=1).serve(policy='grace = "1h"')
    client = lab.spawn("gpu", "run", "-t", "1s", "--", *UNTIL_DONE)
    assert b"stopped if somebody needs its GPUs" in client.stderr.readline()
    waiter = lab.detach("run", "--", "true")
    assert b"it is stopped in 1h" in client.stderr.readline()
    lab.gpu("release", waiter)
    assert b"goes on" in client.stderr.readline()
    lab.finish()
    assert client.wait() == 0


def test_an_idle_reservation_is_asked_and_is_kept_by_an_answer(lab):
    lab.boot(n1=1).serve(policy='idle_after = "1s"\ngrace = "1h"')
    shell = lab.detach("reserve", "-t", "8h")
    end, waiter = lab.lease(shell)["expires_at"], lab.detach("run", "--", "true")
    eventually(lambda: lab.lease(shell)["reclaim"] == "idle")
    assert "is kept, and still ends" in lab.gpu("extend", shell, "5s").stdout
    assert (lab.lease(shell)["reclaim"], lab.lease(shell)["expires_at"]) == (None, end)

    lab.configure(policy='idle_after = "1s"\ngrace = "1s"')
    lab.gpu("wait", waiter)
    assert f"lease {waiter} (" in lab.reaches(shell, "expired")["reason"]
    assert f"gpu-{shell}" in lab.tmux("n1", "list-sessions")


def test_a_booking_keeps_its_gpus_clear_begins_on_time_and_lapses_unused(lab):
    lab.boot(n1=2).serve(policy=QUICK)
    kim = {"GPU_USER": "kim"}
    endless = lab.detach("run", "--", *UNTIL_DONE, env=kim)
    booked = lab.gpu("reserve", "--at", "2031-07-01 09:00", "-t", "8h", "-g", "2", env={"TZ": "EST5EDT,M3.2.0,M11.1.0"})
    assert (
        "Jul 01 09:00 EDT" in booked.stderr
        and f"lease {endless} (" in booked.stderr
        and "no time limit" in booked.stderr
    )
    when = lab.lease(booked.stdout.strip())["booked_at"]
    assert datetime.fromisoformat(when) == datetime.fromisoformat("2031-07-01T13:00Z")
    assert "no room to book" in lab.gpu("reserve", "--at", "2031-07-01 14:00Z", "-t", "1h", code=2).stderr
    assert "ago" in lab.gpu("reserve", "--at", "2020-01-01 09:00", "-t", "1h", code=2).stderr
    assert "add -t" in lab.gpu("reserve", "--at", "+1h", code=2).stderr
    assert ("Booked" in lab.gpu().stdout, lab.status()["contended"]) == (True, False)

    soon = lab.gpu("reserve", "--at", "+4s", "-t", "1h").stdout.strip()
    later = lab.detach("run", "-t", "5h", "--", "true", env=kim)
    lab.gpu("wait", later)
    ended = lab.lease(soon)
    assert (ended["state"], "not used" in ended["reason"]) == ("expired", True)
    assert ended["booked_at"] <= ended["started_at"] < ended["ended_at"] <= lab.lease(later)["started_at"]


def test_max_time_is_printed_and_enforced_and_caps_and_guarantees_are_checked(lab):
    lab.boot(n1=2).serve(policy='max_time = "2s"\nhard_cap = 1\n[groups.all]\nmembers = ["ann"]\nguarantee = 3')
    assert "guarantees add up to 3 GPUs, and there are 2" in lab.gpu("doctor", code=1).stdout.replace("\n", " ")
    assert "max_time is 2s" in lab.gpu("run", "-t", "1h", "--", "true", code=2).stderr
    assert "hard cap of 1 GPU" in lab.gpu("run", "-g", "2", "--", "true", code=2).stderr
    lab.gpu("run", "-g", "2", "--preemptible", "--", "true")
    result = lab.gpu("run", "--", "sleep", "600", code=143)
    assert "is stopped after 2s" in result.stderr and "stopped at max_time" in result.stderr


def test_a_boost_reorders_the_queue_for_all_to_see(lab):
    lab.boot(n1=1).serve()
    lab.hold()
    lab.detach("run", "--", "true", env=ANN)
    bobs = lab.detach("run", "--", "true", env=BOB)
    assert "the names are" in lab.gpu("boost", "bbo", "--until", "+1h", code=2).stderr
    lab.gpu("boost", "bob", "--until", "+1h", "--note", "deadline \x1b[31m")
    lab.kill_coordinator()
    lab.restart_coordinator()
    assert lab.lease(bobs)["position"] == 1
    assert "bob is boosted until" in (board := lab.gpu(env=ANN).stdout) and "\x1b" not in board
    lab.gpu("boost", "bob", "--off")
    assert (lab.lease(bobs)["position"], lab.status()["boosts"]) == (2, [])


def test_the_teams_own_history_is_replayed_on_one_more_node(lab):
    lab.boot(n1=1).serve()
    assert "nothing to replay" in lab.gpu("simulate", code=1).stderr
    jobs = [lab.hold(), lab.detach("run", "--", "true", env=BOB)]
    # A replay starts the first job as it is asked for, so it must last until the second is, counted from its start.
    first, second = (datetime.fromisoformat(lab.lease(job)["submitted_at"]) for job in jobs)
    started = datetime.fromisoformat(lab.reaches(jobs[0], "running")["started_at"])
    eventually(lambda: datetime.now().astimezone() - started > second - first)
    lab.finish()
    lab.gpu("wait", *jobs)
    summary = lab.json("simulate", "--add-nodes", "1", "--schedule", "out.csv")
    assert summary["today"]["mean_wait_h"] > summary["mean_wait_h"] == 0
    assert [row["nodes"] for row in csv.DictReader(lab.written("out.csv").splitlines())] == ["0", "1"]
    assert "today: 1 node" in lab.gpu("simulate", "--nodes", "2").stdout
