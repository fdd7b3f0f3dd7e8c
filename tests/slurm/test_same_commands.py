"""Each of these runs twice: against a coordinator, and against a real Slurm."""

import signal
from datetime import datetime

import pytest

from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually

HOSTILE = "a'b\"c $(touch hacked)\n#SBATCH --hold\n%j|"


def test_a_foreground_job_has_my_directory_environment_streams_and_its_own_exit_code(either):
    script = 'echo "$PWD $GIVEN $CUDA_VISIBLE_DEVICES $1"; cat; echo complaint >&2; exit 3'
    words = ("run", "-g", "2", "--on", "n1", "--", "sh", "-c", script, "sh", HOSTILE)
    result = either.gpu(*words, env={"GIVEN": "yes"}, input=b"in\0\n\r\xff", code=3)
    assert result.stdout == f"{either.project} yes 0,1 {HOSTILE}\nin\0\n\r\udcff"
    assert result.stderr == "complaint\n"
    killed = either.detach("run", "--", "sh", "-c", "kill -9 $$")
    assert either.json("wait", killed, code=137)[0]["signal"] == 9
    eventually(lambda: not either.job_files())


def test_a_detached_job_shows_waits_logs_and_is_in_history(either):
    first = either.hold("-g", "4", "-t", "1h", "--name", HOSTILE, "--note", HOSTILE, "--project", HOSTILE)
    either.gpu("extend", first, "30m")
    second = either.detach("run", "-g", "3", "--", "echo", "done at last")
    status, waiting = either.status(), either.lease(second)
    assert [(gpu["state"], gpu["leases"]) for gpu in status["nodes"][0]["gpus"]] == [("leased", [first])] * 4
    assert (status["leases"][0]["note"], status["contended"]) == (HOSTILE, True)
    assert (status["leases"][0]["project"], waiting["project"]) == (HOSTILE, None)
    began, ends = (datetime.fromisoformat(status["leases"][0][key]) for key in ("started_at", "expires_at"))
    assert (ends - began).total_seconds() == pytest.approx(5400, abs=1)
    assert (waiting["state"], waiting["position"], bool(waiting["reason"])) == ("queued", 1, True)
    assert "2 of 6 GPUs free" in either.gpu("status").stdout
    either.gpu("run", "-g", "3", "--no-wait", "true", code=75)

    either.finish()
    assert either.gpu("logs", second, "-f").stdout == "done at last\n"
    either.gpu("wait", first, second)
    assert {first, second} <= {lease["id"] for lease in either.json("history", "--state", "completed")}
    assert not (either.project / "hacked").exists()


def test_release_and_interrupt_stop_a_job_after_it_has_saved(either):
    saves = ("sh", "-c", "trap 'echo saved; exit 143' TERM; echo up > up; sleep 600 & wait")
    lease = either.detach("run", "--", *saves)
    either.written("up")
    either.gpu("release")
    assert either.reaches(lease, "released")["exit_code"] == 143
    assert "saved" in either.gpu("logs", lease).stdout

    run = either.spawn("gpu", "run", "--", "sh", "-c", "echo $GPU_LEASE_ID; sleep 600")
    lease = run.stdout.readline().decode().strip()
    run.send_signal(signal.SIGTERM)
    assert run.wait(60) == 143
    either.reaches(lease, "released")


def test_a_sweep_and_what_comes_after_it(either):
    script = "echo {id}; until [ -e done ]; do sleep 0.15; done; exit {code}"
    sweep = either.detach("run", "--param", "code=0,5,0", "--array", "%2", "--", "sh", "-c", script)
    doomed = either.detach("run", "--after", sweep, "true")
    fine = either.detach("run", "--after", f"{sweep}.0", "true")
    eventually(lambda: "0 of 3 done, 2 running" in either.gpu("status").stdout)
    either.finish()
    [ended] = either.json("wait", sweep, code=5)
    assert (ended["state"], ended["sweep"]["states"]["completed"]) == ("failed", 2)
    assert either.lease(f"{sweep}.1")["exit_code"] == 5
    assert either.gpu("logs", sweep).stdout.split() == [f"{sweep}.{n}" for n in range(3)]
    assert "--after can no longer be met" in either.gpu("wait", doomed, code=1).stderr
    either.gpu("wait", fine)
    for members in (either.json("history", "--sweep", sweep), either.lease(sweep)["member_table"]):
        found = sorted((each["index"], each["params"]["code"], each["exit_code"]) for each in members)
        assert found == [(0, "0", 0), (1, "5", 5), (2, "0", 0)]
    for slip, said in [(["--sweep", f"{sweep}.1"], "is a member"), (["--on", "n9"], "the nodes are n1, n2")]:
        nothing = either.gpu("history", *slip, "--json")
        assert (nothing.stdout, said in nothing.stderr) == ("[]\n", True)
    node = either.lease(f"{sweep}.0")["gpus"][0]["node"]
    assert sweep in [lease["id"] for lease in either.json("history", "--on", node)]
    either.gpu("history", "--until", "1970-01-01T00:00Z", code=2)
    either.gpu("run", "--after", sweep, "true", code=2)
    eventually(lambda: not either.job_files())


def test_many_nodes_and_types(either):
    lease = either.detach("run", "--nodes", "2", "--type", "a100", "--", "sh", "-c", "echo $PET_NODE_RANK/$NNODES")
    either.gpu("wait", lease)
    assert either.gpu("logs", lease).stdout == "0/2\n1/2\n"
    either.gpu("run", "--nodes", "2", "--", "sh", "-c", "[ $NODE_RANK = 0 ] && sleep 600; exit 7", code=7)
    assert [(each["state"], each["exit_code"]) for each in either.json("history", "-n", "1")] == [("failed", 7)]
    held = either.hold("--type", "4090")
    assert [(gpu["node"], gpu["index"]) for gpu in either.lease(held)["gpus"]] == [("n2", 1)]


def test_what_can_never_be_is_refused(either):
    for flags, said in [(["-g", "9"], "the most is -g 4"), (["--type", "h100"], "4090"), (["--on", "n9"], "n1, n2")]:
        assert said in either.gpu("run", *flags, "true", code=2).stderr
    either.gpu("run", "no-such-program", code=2)
    either.gpu("show", "99999", code=2)
    assert either.gpu("run", "--dry-run", "-g", "3", "true").stdout == "would start now on n1:0,1,2\n"


def test_in_a_terminal_reserve_attach_and_top(either):
    terminal = either.terminal(rows=24)
    terminal.type("gpu reserve --on n1 -t 1h --name desk")
    terminal.shows("(lease ")
    terminal.type("echo has-$CUDA_VISIBLE_DEVICES")
    terminal.shows("has-0")
    terminal.press("C-b", "d")
    terminal.shows("goes on")
    terminal.type("clear; gpu top")
    terminal.shows("5 of 6 free")
    terminal.press("Down", "2", "1", "Enter")
    terminal.shows("desk")
    terminal.press("a")
    terminal.shows("has-0")
    terminal.type("exit")
    terminal.shows("6 of 6 free")
    terminal.press("q")
    eventually(lambda: either.json("history", "--name", "desk", "--state", "completed"))
    assert "Traceback" not in terminal.screen()


def test_the_json_has_the_same_keys(on_slurm, cluster):
    def keys(user):
        user.detach("run", "--", *UNTIL_DONE)
        status = user.status()
        parts = status, status["coordinator"], status["nodes"][0], status["nodes"][0]["gpus"][0], status["leases"][0]
        return [sorted(each) for each in (*parts, status["leases"][0]["gpus"][0], user.json("show"))]

    assert keys(on_slurm) == keys(cluster)
