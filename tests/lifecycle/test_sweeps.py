"""Sweeps, `--after` and `gpu retry`."""

import json
import signal

import pytest

from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually

FAILS_ODD_UNTIL_FIXED = (
    "sh",
    "-c",
    "echo ran $GPU_LEASE_ID $SEED $HF_TOKEN; [ -e fixed ] || exit $((GPU_ARRAY_INDEX % 2 * 3))",
)


def states(cluster, sweep):
    return {state: number for state, number in cluster.lease(sweep)["sweep"]["states"].items() if number}


def test_a_grid_runs_each_point_once_and_no_shell_reads_a_value(cluster):
    values = ["$(touch hacked)", "a b;'c\"", "*"]
    write = "import json, os, sys; json.dump(sys.argv[1:], open('out.' + os.environ['GPU_ARRAY_INDEX'], 'w'))"
    grid = ["--param", "lr=1e-3,1e-4", "--param", "text=" + ",".join(values)]
    result = cluster.gpu("run", *grid, "--", "python", "-c", write, "--lr={lr}", "{text}")
    assert "completed: 6 of 6 done" in result.stderr
    written = [json.loads((cluster.project / f"out.{n}").read_text()) for n in range(6)]
    assert written == [[f"--lr={lr}", text] for lr in ("1e-3", "1e-4") for text in values]
    assert not (cluster.project / "hacked").exists()
    assert "lr=1e-4 text=*" in cluster.gpu("logs", "1.5").stderr
    assert cluster.lease("1.5")["params"] == {"lr": "1e-4", "text": "*"}
    assert [lease["id"] for lease in cluster.json("history")] == ["1"]
    eventually(lambda: not cluster.job_files())


def test_a_large_sweep_is_one_row_keeps_its_limit_and_outlives_the_coordinator(cluster):
    sweep = cluster.hold("--array", "0-9999%2")
    cluster.written("started.1.1")
    assert [lease["id"] for lease in cluster.status()["leases"]] == ["1", "1.0", "1.1"]
    assert "0 of 10000 done, 2 running" in cluster.gpu("status").stdout
    assert "awaits its turn" in cluster.lease("1.9999")["reason"]
    assert "no member 10000" in cluster.gpu("show", "1.10000", code=2).stderr
    assert "gpu attach 1.0" in cluster.run("script", "-qec", "gpu attach 1", "/dev/null", code=2).stdout

    cluster.gpu("release", "1.2")
    cluster.kill_coordinator()
    assert "looked up on its node" in cluster.gpu("logs", "1.1").stderr
    cluster.restart_coordinator()
    cluster.gpu("release", "1.0")
    cluster.written("started.1.3")
    assert states(cluster, sweep) == {"queued": 9996, "released": 2, "running": 2}
    cluster.gpu("release")
    cluster.reaches(sweep, "released")
    assert (states(cluster, sweep), cluster.status()["leases"]) == ({"released": 10000}, [])
    assert sorted(path.name for path in cluster.project.glob("started.*")) == [f"started.1.{n}" for n in (0, 1, 3)]


def test_a_sweep_lets_other_work_go_first_and_is_extended_and_interrupted_as_one(lab):
    lab.boot(n1=1).serve()
    sweep = lab.spawn("gpu", "run", "--array", "0-99", "-t", "1h", "--", *UNTIL_DONE)
    lab.written("started.1.0")
    other = lab.detach("run", "--name", "other", "--", "sleep", "600")
    lab.gpu("release", "1.0")
    lab.reaches(other, "running")
    lab.gpu("extend", "1", "1h")
    assert [lab.lease(each)["time_s"] for each in ("1.1", "1.99")] == [7200, 7200]
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait(40) == 130
    lab.reaches("1", "released")
    assert lab.lease(lab.gpu("retry", "1").stdout.strip())["sweep"]["members"] == 100


def test_params_reach_variables_and_a_small_sweep_is_one_notice(cluster):
    flags = ("--param", "lr=1,2", "-e", "OUT=out-{lr}", "--", "sh", "-c", "touch $OUT; exit 1")
    assert "it would have 2 members" in cluster.gpu("run", "--dry-run", *flags).stderr
    cluster.reaches(cluster.detach("run", *flags), "failed")
    assert sorted(path.name for path in cluster.project.glob("out-*")) == ["out-1", "out-2"]
    [notice] = cluster.gpu("status").stderr.splitlines()
    assert "2 failed" in notice
    cluster.gpu("run", *flags, code=1)
    assert cluster.gpu("status").stderr == ""


def test_retry_runs_only_the_failed_members_as_they_were_with_secrets_from_now(cluster):
    flags = ("--array", "0-5", "-e", "SEED=7", "--", *FAILS_ODD_UNTIL_FIXED)
    assert "gpu retry 1" in cluster.gpu("run", *flags, env={"HF_TOKEN": "old-secret"}, code=3).stderr
    assert "1,3,5" in cluster.gpu("show", "1").stdout
    assert cluster.gpu("logs", "1").stdout == "".join(f"ran 1.{n} 7 old-secret\n" for n in range(6))
    eventually(lambda: not cluster.job_files())
    assert not [path for path in cluster.root.rglob("*.json") if "old-secret" in path.read_text()]

    (cluster.project / "fixed").touch()
    again = cluster.gpu("retry", "1", env={"HF_TOKEN": "new"}, cwd="/").stdout.strip()
    assert cluster.gpu("logs", again, "-f").stdout == "".join(f"ran {again}.{n} 7 new\n" for n in (1, 3, 5))
    cluster.gpu("wait", again)
    assert cluster.gpu("retry", "1.3").stdout.strip() == again


def test_after_waits_for_success_and_holds_nothing_meanwhile(cluster):
    first = cluster.hold("--array", "0-1")
    second = cluster.detach("run", "--after", first, "--", "./made-by-the-first")
    lease = cluster.lease(second)
    assert (lease["state"], lease["position"], lease["reason"]) == ("queued", None, f"it runs after lease {first}")
    assert f"it runs after lease {first}" in cluster.gpu("status").stdout
    assert not cluster.status()["contended"]
    (cluster.project / "made-by-the-first").symlink_to("/bin/true")
    cluster.finish()
    cluster.gpu("wait", second)
    cluster.gpu("run", "--after", f"{first}.1,{second}", "true")


@pytest.mark.shared
def test_a_failure_runs_down_the_chain_and_the_chain_can_be_retried(cluster):
    first = cluster.detach("run", "--", "sh", "-c", "until [ -e done ]; do sleep 0.15; done; [ -e fixed ]")
    second = cluster.detach("run", "--after", first, "--array", "0-1", "true")
    third = cluster.detach("run", "--after", second, "true")
    cluster.finish()
    assert f"lease {second} has ended as failed" in cluster.gpu("wait", third, code=1).stderr
    assert "would never start" in cluster.gpu("run", "--after", first, "true", code=2).stderr
    assert "no lease '99'" in cluster.gpu("run", "--after", "99", "true", code=2).stderr
    assert "would never start" in cluster.gpu("retry", second, code=2).stderr

    (cluster.project / "fixed").touch()
    again = cluster.gpu("retry", first).stdout.strip()
    cluster.gpu("wait", cluster.gpu("retry", second, "--after", again).stdout.strip())


def test_a_sweep_is_one_message(lab):
    record = ["sh", "-c", f"(cat; echo) >> {lab.project}/posted"]
    lab.boot(n1=4).serve(more=f'[[hooks]]\nkind = "command"\ncommand = {json.dumps(record)}')
    lab.gpu("run", "--array", "0-7", "--", *FAILS_ODD_UNTIL_FIXED, code=3)
    [message] = map(json.loads, filter(None, lab.written("posted").splitlines()))
    assert (message["event"], sorted(message["sweep"]["failed"])) == ("sweep_ended", ["1.1", "1.3", "1.5", "1.7"])
