"""The cause of a failure on its way from the node to the lease's owner, and to everybody else."""

import json
import re
import sys
from dataclasses import replace

import pytest

from gpucoord.lifecycle.progress import advance
from gpucoord.model.failure import Cause
from gpucoord.model.gate_orders import Report
from gpucoord.model.lease import Outcome, Slot, State
from gpucoord.model.snapshot import Snapshot
from tests.support.builders import node, queued, running
from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually

SECRET = "patient-4711"
OOM = "torch.OutOfMemoryError: CUDA out of memory."


def failing(line):
    return "sh", "-c", f'echo "{line}" >&2; exit 1'


@pytest.mark.parametrize("code", [SECRET, "", 7, ["exception"], {"a": 1}, None])
def test_a_gate_can_send_nothing_but_a_known_code(code):
    news = {"token": "t", "attempt": 1, "outcome": "exited", "exit_code": 1}
    assert Report.from_gate(news | {"cause": code}, 5).cause is None
    assert Report.from_gate(news | {"cause": "disk_full"}, 5).cause is Cause.DISK_FULL


@pytest.mark.parametrize(
    ("first", "second", "second_outcome", "blamed"),
    [
        (Cause.EXCEPTION, Cause.GPU_OUT_OF_MEMORY, Outcome.EXITED, (Cause.EXCEPTION, "b")),
        (None, Cause.PEER_LOST, Outcome.EXITED, (None, None)),
        (None, Cause.EXCEPTION, Outcome.STOPPED, (None, None)),
        (Cause.PEER_LOST, Cause.GPU_OUT_OF_MEMORY, Outcome.STOPPED, (Cause.GPU_OUT_OF_MEMORY, "a")),
        (Cause.NCCL_TIMEOUT, Cause.PEER_LOST, Outcome.EXITED, (Cause.NCCL_TIMEOUT, "b")),
    ],
)
def test_the_first_rank_to_fail_gives_the_cause_unless_it_only_missed_another(first, second, second_outcome, blamed):
    slots = tuple(Slot(name, 0, f"GPU-{name}-0") for name in "ab")
    lease = queued(1, node_count=2, rendezvous=True).grant(slots, 0).confirm_start()
    snapshot = Snapshot((node("a", "."), node("b", ".")), (lease,))
    reports = {lease.report_key("b"): Report(lease.token, 1, Outcome.EXITED, 5, 1, cause=first)}
    reports[lease.report_key("a")] = Report(lease.token, 1, Outcome.RUNNING, 0)
    lease = advance(lease, replace(snapshot, reports=reports), 5).lease
    reports[lease.report_key("a")] = Report(lease.token, 1, second_outcome, 6, 1, cause=second)
    lease = advance(lease, replace(snapshot, reports=reports), 6).lease
    assert (lease.state, lease.cause, lease.cause_node) == (State.FAILED, *blamed)


def test_a_restart_names_the_cause_and_then_forgets_it():
    lease = running(1, "a", 0, restart=True)
    report = Report(lease.token, 1, Outcome.EXITED, 5, 1, is_gone=True, cause=Cause.CUDA_ERROR)
    change = advance(lease, Snapshot((node("a", "."),), (lease,), reports={lease.token: report}), 5)
    assert "CUDA error" in change.detail
    assert (change.lease.state, change.lease.cause) == (State.QUEUED, None)


def test_everybody_gets_the_code_and_only_the_owner_the_line(lab):
    posts = lab.root / "posts"
    lab.boot(n1=1, n2=1).serve(more=f'[[hooks]]\nkind = "command"\ncommand = ["sh", "-c", "cat >> {posts}"]\n')
    (lab.project / "train.py").write_text(f"raise LookupError('\\x1b[2J\\x9b\\u202e' + '{SECRET}')")
    job = lab.detach("run", "--on", "n2", "--", "python3", "train.py")
    eventually(lambda: posts.exists() and posts.read_text().rstrip().endswith("}"))
    assert json.loads(posts.read_text())["lease"]["failure"] == {"cause": "exception", "node": "n2"}
    assert "with exit code 1: exception. Its log is on n2" in lab.gpu("status").stderr
    line = f"LookupError: ??{SECRET}"
    assert lab.gpu("wait", job, code=1).stderr == (
        f"gpu: lease 1 failed (exception; exit code 1)\ngpu: lease 1 printed: {line}\n"
    )
    assert lab.json("wait", job, code=1)[0]["failure"] == {"cause": "exception", "node": "n2", "line": line}
    assert re.search(rf"(?m)^Error +{re.escape(line)}$", lab.gpu("show", job).stdout)
    assert lab.json("show", job, env={"GPU_USER": "kim"})["failure"] == {"cause": "exception", "node": "n2"}
    lab.kill_coordinator()
    lab.restart_coordinator()
    assert lab.lease(job)["failure"]["line"] == line
    kept = [posts, *lab.ledger_path.parent.glob("ledger-*.db*"), *lab.root.glob("**/coordinator*.log")]
    assert not [path for path in kept if SECRET.encode() in path.read_bytes()]


@pytest.mark.only("n1")
def test_a_foreground_run_names_the_cause_and_is_quiet_without_one(cluster):
    assert cluster.gpu("run", "--", *failing("KeyError: 1"), code=1).stderr.endswith(
        "KeyError: 1\ngpu: lease 1 failed (exception; exit code 1)\n"
    )
    assert "failed" not in cluster.gpu("run", "--", *failing("giving up"), code=1).stderr
    cluster.gpu("run", "--", "sh", "-c", "kill -SEGV $$", code=139)
    cluster.gpu("run", "--", "sh", "-c", f"echo {OOM}")
    failures = [cluster.lease(job)["failure"] for job in "234"]
    assert failures == [None, {"cause": "signal", "node": "n1", "line": None}, None]


@pytest.mark.shared
def test_the_line_comes_from_the_rank_that_failed(cluster):
    lease = cluster.next_id()
    script = "if [ $NODE_RANK = 1 ]; then echo 'KeyError: 1'; exit 1; fi; sleep 600"
    said = cluster.gpu("run", "--nodes", "2", "--", "sh", "-c", script, code=None).stderr
    assert "exception on n2" in said
    assert f"lease {lease} printed: KeyError: 1" in said


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_sweep_counts_its_causes(cluster, is_declared):
    script = (
        f'until [ -e done ]; do sleep 0.15; done; case $I in 0) echo "KeyError: 0";; 1) ;; *) echo {OOM};; esac; false'
    )
    if is_declared:
        cluster.detach("run", "--array", "0-4", "--", "sh", "-c", f"I=$GPU_ARRAY_INDEX; {script}")
    for index in () if is_declared else range(5):
        cluster.detach("run", "-e", f"I={index}", "--", "sh", "-c", script)
    cluster.finish()
    eventually(lambda: "Causes: 3 × out of GPU memory, 1 × exception." in cluster.gpu("status").stderr)
    if is_declared:
        assert cluster.lease("1")["sweep"]["causes"] == {"gpu_out_of_memory": 3, "exception": 1}
        said = cluster.gpu("wait", "1", code=1).stderr
        assert "5 of 5 members failed; 3 × out of GPU memory, 1 × exception" in said
        assert f"lease 1.2 printed: {OOM}" in said


@pytest.mark.parametrize("flags", [("--on", "n1"), ("--gpu-ids", "0"), ("--share", "10G", "--type", "t4")])
def test_the_advised_command_runs_the_job_on_a_larger_gpu(lab, flags):
    lab.add_node("n1", 1, "NVIDIA T4", 16384)
    lab.add_node("big", 1)
    lab.boot().serve()
    job = lab.detach("run", *flags, "--", "sh", "-c", f"echo {OOM}; [ $HOSTNAME = big ]")
    lab.reaches(job, "failed")
    [command] = re.findall(r"`gpu (retry .*)`", lab.lease(job)["advice"])
    lab.gpu("wait", lab.gpu(*command.split()).stdout.strip())
    assert lab.lease(job)["advice"] is None


def test_a_larger_node_that_has_its_own_disk_is_named(lab):
    lab.add_node("n1", 1, "NVIDIA T4", 16384)
    lab.add_node("big", 1)
    lab.nodes["big"].sshd.launcher = lab.own_disk_at(lab.project)
    said = lab.boot().serve().gpu("run", "--", "sh", "-c", f"echo {OOM}; [ $HOSTNAME = big ]", code=1).stderr
    assert "`gpu retry 1 --min-mem 80G --on big`. Files that it wrote on another disk stay there" in said
    lab.gpu("wait", lab.gpu("retry", "1", "--min-mem", "80G", "--on", "big").stdout.strip())


def test_no_command_is_advised_that_a_limit_would_refuse(lab):
    lab.add_node("n1", 1, "NVIDIA T4", 16384)
    lab.add_node("big", 1)
    lab.boot().serve(nodes=["n1"], more='[nodes.big]\nmax_time = "1h"\n')
    said = lab.gpu("run", "-t", "2h", "--", *failing(OOM), code=1).stderr
    assert "out of GPU memory" in said
    assert "gpu retry" not in said
    assert "max_time" in lab.gpu("retry", "1", "--min-mem", "80G", code=2).stderr


@pytest.mark.only("n1")
def test_a_job_that_used_one_of_its_gpus_is_told_so_unless_it_was_short(cluster):
    script = (
        "CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES%%,*} python3 train.py 600 & "
        + UNTIL_DONE[-1]
        + "; kill -9 $!; wait"
    )
    job = cluster.detach("run", "-g", "4", "--", "sh", "-c", script)
    eventually(lambda: (cluster.ask("track", lease=job)["lease"]["usage"] or {}).get("gpus_used"))
    cluster.finish()
    assert cluster.gpu("wait", job).stderr == "gpu: lease 1 completed\n"
    as_if_long = "import gpucoord.text.advice as it, gpucoord.__main__ as gpu; it.LONG_S = it.COVERED = 0; gpu.main()"
    said = cluster.run(sys.executable, "-c", as_if_long, "wait", job).stderr
    assert said.endswith("gpu: lease 1: it used 1 of its 4 GPUs, so `-g 1` would do\n")


def test_a_full_disk_is_found_although_the_log_is_on_it(lab):
    lab.add_node("n1", 1)
    far = lab.add_node("n2", 1)
    far.sshd.launcher = lab.own_disk_at(far.home / ".local", "4m")
    (far.home / ".local").mkdir()
    # The many lines fill the log's last block, so that the error itself cannot be written there.
    script = "cat /dev/zero > ~/.local/full 2>/dev/null; seq 9999; echo more | cat >> ~/.local/other"
    said = lab.boot().serve().gpu("wait", lab.detach("run", "--on", "n2", "--", "sh", "-c", script), code=1).stderr
    assert "could not be written to the log; out of disk space" in said
    assert "printed: cat: write error: No space left on device" in said
