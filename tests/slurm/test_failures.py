"""The cause of a failure, and the tail of a log, on a real Slurm."""

from tests.support.waiting import eventually

OOM = "torch.OutOfMemoryError: CUDA out of memory."


def test_a_job_a_sweep_and_a_rank_say_why_they_failed(on_slurm):
    job = on_slurm.detach("run", "--", "sh", "-c", f"seq 9; echo {OOM}; exit 1")
    sweep = on_slurm.detach("run", "--array", "0-2", "--", "sh", "-c", "[ $GPU_ARRAY_INDEX = 0 ] || ! echo KeyError: 1")
    script = "if [ $NODE_RANK = 1 ]; then echo 'ValueError: 1'; exit 1; fi; sleep 600"
    ranks = on_slurm.detach("run", "--nodes", "2", "--", "sh", "-c", script)
    said = on_slurm.gpu("wait", job, sweep, ranks, code=1).stderr
    assert f"lease {job} failed (out of GPU memory; exit code 1)\ngpu: lease {job} printed: {OOM}\n" in said
    assert "2 of 3 members failed; 2 × exception" in said
    assert "gpu retry" not in said
    assert on_slurm.lease(ranks)["failure"] == {"cause": "exception", "node": "n2", "line": "ValueError: 1"}
    assert on_slurm.gpu("logs", job, "--tail", "2").stdout == f"9\n{OOM}\n"


def test_following_begins_at_the_tail(on_slurm):
    job = on_slurm.detach("run", "--", "sh", "-c", "seq 9; until [ -e done ]; do sleep 0.15; done; echo 10")
    eventually(lambda: on_slurm.gpu("logs", job).stdout.endswith("9\n"))
    follower = on_slurm.spawn("gpu", "logs", job, "-f", "--tail", "1")
    assert follower.stdout.read(2) == b"9\n"
    on_slurm.finish()
    assert follower.stdout.read() == b"10\n"
