"""`gpu exec` and `ssh gpu-12` in a real Slurm job."""

import os

from gpucoord.node_programs.common import procs
from tests.node_programs.entry.test_exec import EVERY_BYTE
from tests.support.waiting import eventually


def test_a_command_and_ssh_run_in_the_job_and_end_with_it(on_slurm):
    lease = on_slurm.hold("-g", "2", "--on", "n1")
    on_slurm.reaches(lease, "running")
    on_slurm.gpu("ssh-config", "--install", "-y")
    script, data = 'echo "$PWD $SLURM_JOB_ID $CUDA_VISIBLE_DEVICES"; cat; echo no >&2; exit 3', EVERY_BYTE * 4000
    for way in (["gpu", "exec", lease, "--", "sh", "-c"], ["ssh", f"gpu-{lease}"]):
        result = on_slurm.run(*way, script, input=data, code=3)
        assert (result.stdout, result.stderr) == (f"{on_slurm.project} {lease} 0,1\n" + os.fsdecode(data), "no\n")

    def sleepers():  # The cluster has pids of its own, so the processes are found by their arguments.
        return [pid for pid in on_slurm.processes() if procs.command_line(pid) == ["sleep", "654"]]

    on_slurm.gpu("exec", lease, "--", "sh", "-c", "sleep 654 &")
    on_slurm.run("ssh", f"gpu-{lease}", "sleep 654 >/dev/null 2>&1 &")
    client = on_slurm.spawn("gpu", "exec", lease, "--", "sleep", "654")
    eventually(lambda: len(sleepers()) == 3, sleepers)
    on_slurm.gpu("exec", lease, "--", "true")
    assert len(sleepers()) == 3
    on_slurm.gpu("release", lease)
    assert client.wait(timeout=40) == 143
    eventually(lambda: not sleepers())
    assert "has ended" in on_slurm.gpu("exec", lease, "--", "true", code=1).stderr
