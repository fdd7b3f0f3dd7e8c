"""Bookings that work overnight, maintenance, and giving back part of a reservation, on real nodes."""

import pytest

from tests.support.waiting import eventually

NOTE_GPU = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES > on.$GPU_LEASE_ID; until [ -e done ]; do sleep 0.15; done"]


def test_a_booking_works_through_its_jobs_and_they_outlive_it(lab):
    lab.boot(n1=3).serve()
    in_the_way = lab.detach("reserve", "-g", "3", env={"GPU_USER": "kim"})
    booking = lab.gpu("reserve", "--at", "+1s", "-t", "1h", "--gpu-ids", "1,2").stdout.strip()
    assert "has only 2 GPUs" in lab.gpu("run", "--in", booking, "-g", "3", "--", "true", code=2).stderr
    assert "gpu exec" in lab.gpu("run", "--in", in_the_way, "--", "true", code=2).stderr
    queued = lab.gpu("run", "-d", "--in", booking, "--array", "0-2", "--", *NOTE_GPU)
    sweep = queued.stdout.strip()
    assert f"it runs in booking {booking}" in queued.stderr and "ordinary queue" in queued.stderr

    lab.gpu("release", "-y", in_the_way)
    assert sorted(lab.written(f"on.{sweep}.{member}") for member in (0, 1)) == ["1", "2"]
    assert [gpu["leases"] for gpu in lab.node("n1")["gpus"]] == [[], [f"{sweep}.0"], [f"{sweep}.1"]]
    assert "2 in use by its jobs" in lab.gpu("status").stdout
    assert lab.gpu("exec", booking, "--", "sh", "-c", "echo [$CUDA_VISIBLE_DEVICES]").stdout == "[]\n"
    lab.gpu("extend", booking, "1h")
    assert lab.lease(f"{sweep}.0")["expires_at"] == lab.lease(booking)["expires_at"]

    lab.tmux("n1", "send-keys", "-t", f"=gpu-{booking}:", "exit", "Enter")
    eventually(lambda: lab.lease(booking)["kind"] == "booking", lambda: lab.lease(booking))
    lab.kill_coordinator()
    lab.restart_coordinator()
    assert (lab.state_of(booking), lab.state_of(f"{sweep}.2")) == ("running", "queued")
    assert f"gpu release {sweep}" in lab.gpu("release", "-y", booking).stderr
    assert lab.written(f"on.{sweep}.2") == "0"
    lab.finish()
    lab.gpu("wait", sweep)


def test_an_admin_books_past_the_limit_for_somebody_and_nothing_runs_as_them(team):
    ann, bob = team.ann, team.bob
    too_long = ("reserve", "--at", "+1s", "-t", "300d", "-g", "2", "--on", "n2")
    assert "may book 400 GPU-hours" in bob.gpu(*too_long, code=2).stderr
    assert "only an admin" in bob.gpu(*too_long, "--for", bob.name, code=77).stderr
    assert "no member is called" in ann.gpu(*too_long, "--for", team.eve.name, code=2).stderr
    booked = ann.gpu(*too_long, "--for", bob.name)
    booking = booked.stdout.strip()
    assert "passes a limit" in booked.stderr
    assert (ann.reaches(booking, "running")["account"], ann.lease(booking)["booked_by"]) == (bob.name, ann.name)
    assert f"gpu run --in {booking}" in bob.gpu("status").stderr
    assert not list(bob.on("n2").home.glob(".local/state/gpucoord/runs/*"))

    assert "only its owner" in ann.gpu("run", "--in", booking, "--", "true", code=77).stderr
    refused = bob.gpu("extend", booking, "1h")
    assert "still ends" in refused.stdout and "may book 400" in refused.stderr
    assert "now ends" in ann.gpu("extend", booking, "1h").stdout
    assert f"gpu reserve --in {booking}" in bob.gpu("attach", booking, code=2).stderr
    assert bob.on("n2").gpu("run", "--in", booking, "--", "whoami").stdout.strip() == bob.name
    bob.gpu("release", booking, "--gpu-ids", "1")
    ann.gpus_reach("n2", ["leased", "free"])
    bob.gpu("release", booking)
    ann.gpus_reach("n2", ["free", "free"])


def test_maintenance_is_planned_listed_kept_over_a_restart_cancelled_and_ends_by_itself(lab):
    lab.boot(n1=2).serve()
    holder = lab.hold()
    planned = lab.gpu("node", "drain", "n1", "--at", "+2h", "--until", "+1h", "--note", "new \x1b[2Jfans")
    assert planned.stdout.startswith(f"lease {holder} (") and planned.stdout.endswith("has n1:0 with no time limit\n")
    lab.kill_coordinator()
    lab.restart_coordinator()
    board = lab.gpu("status").stdout
    assert "Maintenance" in board and "new ?[2Jfans" in board
    assert "has maintenance from" in lab.gpu("show", holder).stdout

    waiter = lab.detach("run", "-t", "5h", "--", "true")
    assert "due for maintenance" in lab.lease(waiter)["reason"]
    assert lab.lease(waiter)["eta"] == lab.node("n1")["maintenance"][0]["until"]
    assert "maintenance of n1" in lab.gpu("reserve", "--at", "+1h", "-t", "2h", code=2).stderr
    assert "before it begins" in lab.gpu("node", "drain", "n1", "--until", "2020-01-01 09:00", code=2).stderr
    assert "no maintenance at that time" in lab.gpu("node", "resume", "n1", "--at", "+9h", code=2).stderr
    cancel = next(line for line in planned.stderr.splitlines() if "To cancel it: " in line).partition("it: ")[2]
    assert "cancelled the maintenance" in lab.run("sh", "-c", cancel).stderr
    lab.gpu("wait", waiter)

    lab.gpu("node", "drain", "n1:1", "--at", "+9h")
    assert "maintenance of n1:1" in lab.gpu("node", "resume", "n1").stderr
    lab.gpu("node", "drain", "n1", "--until", "+1h")
    assert (lab.node("n1")["state"], lab.state_of(holder)) == ("drained", "running")
    assert "this replaces" in lab.gpu("node", "drain", "n1", "--until", "+8s").stderr
    assert lab.node_reaches("n1", "up")["maintenance"] == []


def sees(terminal, gpus):
    mark = f"check{len(terminal.screen())}"
    terminal.type(f"sh -c 'echo {mark}:$CUDA_VISIBLE_DEVICES.'")
    terminal.shows(f"{mark}:{gpus}.")


def test_a_reservation_gives_back_empty_gpus_and_its_shells_lose_them(lab):
    lab.boot(n1=4).serve()
    terminal = lab.terminal(columns=200)
    terminal.type("gpu reserve -g 4")
    lab.gpus_reach("n1", ["leased"] * 4)
    eventually(lambda: "0:gpu" in terminal.screen(), terminal.screen)
    sees(terminal, "0,1,2,3")
    lab.work_by_hand("n1", 1)
    assert "n1:1 is not empty" in lab.gpu("release", "1", "--gpu-ids", "1,2", code=1).stderr
    assert "has no GPU 7" in lab.gpu("release", "1", "--gpu-ids", "7", code=2).stderr
    assert "leave out --gpu-ids" in lab.gpu("release", "1", "--gpu-ids", "0,1,2,3", code=2).stderr
    terminal.type("PS1='nested$((1+1)) ' dash -i")
    terminal.shows("nested2")
    refusal = lab.gpu("release", "1", "--gpu-ids", "2,3", code=1).stderr
    assert "a dash (pid " in refusal and "could not give_back" not in refusal
    terminal.type("exit")
    terminal.type("echo back$((1+1))")
    terminal.shows("back2")

    waiter = lab.detach("run", "-g", "2", "--", *NOTE_GPU)
    assert "keeps n1:0,1" in lab.gpu("release", "1", "--gpu-ids", "2,3").stderr
    sees(terminal, "0,1")
    assert lab.gpu("exec", "1", "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES").stdout == "0,1\n"
    assert (lab.written(f"on.{waiter}"), lab.lease("1")["gpu_count"]) == ("2,3", 2)
    assert "is a job" in lab.gpu("release", waiter, "--gpu-ids", "3", code=2).stderr


@pytest.mark.parametrize(
    ("shell", "line"),
    [
        ("zsh -f", 'eval "$(gpu reserve --export -g 2)"'),
        ("dash", 'eval "$(gpu reserve --export -g 2)"'),
        ("fish", "gpu reserve --export -g 2 | source"),
        ("tcsh", 'eval "`gpu reserve --export -g 2`"'),
    ],
)
def test_each_kind_of_shell_follows(lab, shell, line):
    terminal = lab.boot(n1=2).serve().terminal(shell=shell, columns=200)
    terminal.type(line)
    sees(terminal, "0,1")
    terminal.type("gpu release --gpu-ids 0")
    terminal.shows("keeps n1:1")
    sees(terminal, "1")
