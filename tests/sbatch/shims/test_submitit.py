"""The real submitit, through the shims."""

import ast
import sys

import pytest

from tests.support.shims import put_on_path, recipe

# All its jobs are submitted first, so that they run side by side.
EVERYTHING = """
import os, pathlib, sys, time, submitit

def until(condition):
    while not condition():
        time.sleep(0.1)

def fail():
    raise ValueError("the loss is NaN")

def rank():
    env = submitit.JobEnvironment()
    return env.global_rank, env.node, env.num_tasks

class Counter:
    starts = 0
    def __call__(self):
        self.starts += 1
        pathlib.Path("counting").touch()
        until(lambda: self.starts == 2)
        return self.starts, os.environ["SLURM_RESTART_COUNT"]
    def checkpoint(self):
        return submitit.helpers.DelayedSubmission(self)

def executor(**settings):
    made = submitit.AutoExecutor(folder="logs/%j")
    made.update_parameters(timeout_min=60, slurm_partition="a100", **settings)
    assert made.cluster == "slurm"
    return made

counting = executor(gpus_per_node=1).submit(Counter())
failing, ranks = executor().submit(fail), executor(nodes=2, tasks_per_node=2).submit(rank)
running, waiting, last = executor(slurm_array_parallelism=1).map_array(time.sleep, [600, 600, 0])

until(lambda: running.get_info()["State"] == "RUNNING")
print(waiting.get_info()["State"])
waiting.cancel()
running.cancel()
until(pathlib.Path("counting").exists)
counting._interrupt(timeout=True)
print(counting.result(), ranks.results(), last.result())
print("ValueError: the loss is NaN" in str(failing.exception()))
jobs = counting, failing, running, waiting, last
until(lambda: all(job.get_info()["State"] not in ("RUNNING", "COMPLETING") for job in jobs))
print(*(job.state for job in jobs))
"""


@pytest.mark.timeout(400)
def test_submitit_runs_arrays_returns_exceptions_cancels_and_requeues(cluster):
    pytest.importorskip("submitit", reason="submitit comes with the extra `dev`")
    put_on_path(cluster)
    results = ast.literal_eval(cluster.run(sys.executable, "-c", recipe("submitit")).stdout)
    assert [rate for rate, _ in results] == [0.1, 0.01, 0.001]
    assert all(gpus.isdigit() for _, gpus in results)
    assert cluster.lease("1")["sweep"]["at_once"] == 2

    output, errors = cluster.spawn(sys.executable, "-c", EVERYTHING).communicate()
    assert output.decode().splitlines() == [
        "PENDING",
        "(2, '1') [(0, 0, 4), (1, 0, 4), (2, 1, 4), (3, 1, 4)] None",
        "True",
        "COMPLETED FAILED CANCELLED CANCELLED COMPLETED",
    ], errors
