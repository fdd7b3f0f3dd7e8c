"""What the shims must do that the comparison with Slurm does not show."""

from tests.support.shims import put_on_path
from tests.support.waiting import eventually

# As a ~/.bashrc would, it puts the shims before the job's own commands.
OUTER = """#!/bin/bash
#SBATCH --array=7 --ntasks=2 --gres=gpu:1 --output=outer.out
export PATH="$SHIMS:$PATH"
srun sh -c 'echo step of $SLURM_JOB_ID'
squeue -h -j $SLURM_JOB_ID -o '%i %A %T'
scontrol show job $SLURM_JOB_ID | grep -o 'Command=.*'
sbatch --wait --quiet -o inner.out --wrap 'srun echo inner ${SLURM_ARRAY_TASK_ID-plain} "[$CUDA_VISIBLE_DEVICES]"'
"""


def test_in_a_job_srun_starts_steps_and_the_other_commands_reach_the_queue(cluster):
    put_on_path(cluster)
    (cluster.project / "outer.sh").write_text(OUTER)
    for shims in (cluster.root / "my shims", "/nowhere"):
        array = cluster.run("sbatch", "--parsable", "--wait", "outer.sh", env={"SHIMS": str(shims)}).stdout.strip()
        own = cluster.lease(f"{array}.7")["job_id"]
        lines = [*[f"step of {own}"] * 2, f"{array}_7 {own} RUNNING", f"Command={cluster.project}/outer.sh"]
        assert cluster.written("outer.out").splitlines() == lines
        assert cluster.written("inner.out") == "inner plain []"
        assert cluster.run("sacct", "-nXP", "-j", own, "-o", "jobid,state").stdout == f"{array}_7|COMPLETED\n"


def test_only_the_owner_cancels_a_job_or_sees_its_command_and_names_stay_text(cluster):
    put_on_path(cluster)
    kim = {"GPU_USER": "kim"}
    cluster.run("sbatch", "-J", "a|COMPLETED\n\x1b[2J", "-o", "secret.out", "--wrap", "sleep 600", env=kim)
    cluster.reaches("1", "running")
    assert "secret.out" in cluster.run("scontrol", "show", "job", "1", env=kim).stdout
    seen = cluster.run("scontrol", "show", "job", "1").stdout
    assert "JobState=RUNNING" in seen and "secret" not in seen and str(cluster.project) not in seen
    assert cluster.run("sacct", "-anXP", "-o", "jobname,state").stdout == "a_COMPLETED ?[2J|RUNNING\n"
    assert cluster.run("squeue", "-h", "--me").stdout == cluster.run("sacct", "-n").stdout == ""

    # The caller is an admin, and has the same account.
    for line in ("scancel 1", "scancel -u kim", "scancel -s USR1 1", "scontrol requeue 1"):
        assert "permission denied" in cluster.run(*line.split(), code=1).stderr
    booking = cluster.detach("reserve", "--at", "+2h", "-t", "1h")
    cluster.run("scancel", "--me")
    cluster.run("scancel", "-t", "RUNNING")
    assert (cluster.state_of("1"), cluster.state_of(booking)) == ("running", "queued")

    cluster.run("scontrol", "requeue", "1", env=kim)
    eventually(lambda: "Restarts=1" in cluster.run("scontrol", "show", "jobid=1").stdout)
    cluster.run("scancel", "--me", env=kim)
    cluster.reaches("1", "released")


def test_srun_gives_a_shell_on_a_terminal_and_enters_a_job(cluster):
    terminal = put_on_path(cluster).terminal()
    terminal.type("srun -p any -G 2 -n 2 --pty bash --norc")
    terminal.shows("lease 1 has")
    cluster.reaches("1", "running")
    assert cluster.run("srun", "--jobid=1", "--overlap", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "0,1\n"
    assert "room" in cluster.run("srun", "-I", "-G", "4", "true", code=1).stderr
    terminal.type("[ -t 0 ] && : </dev/tty && srun printenv SLURM_PROCID | sort | xargs > ranks; exit 5")
    assert cluster.written("ranks") == "0 1"
    cluster.reaches("1", "failed")
    terminal.type("echo $? > code")
    assert cluster.written("code") == "5"

    terminal.type("""srun sh -c '(echo up$((1+1)); exec sleep 600); true'""")
    terminal.shows("up2")
    terminal.press("C-c")
    eventually(lambda: not cluster.status()["leases"], terminal.screen)
