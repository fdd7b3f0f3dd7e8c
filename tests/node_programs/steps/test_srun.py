"""`srun`, signals and requeueing in real batch jobs. One lab serves all the tests, and its nodes have two GPUs each."""

import os
import signal

import pytest

from gpucoord.node_programs.common import procs
from gpucoord.node_programs.common.files import Run
from tests.support.waiting import eventually, is_running

pytestmark = pytest.mark.xdist_group("srun")
TWO_NODES = ("-N2", "--gres=gpu:2")
# Says that it is ready, and writes down each signal until it gets TERM or the file `done` is there.
LISTENER = """\
import os, signal, sys, time
def note(number, _):
    with open(f"got.{sys.argv[1]}{os.environ['SLURM_PROCID']}", "a") as file:
        file.write(signal.Signals(number).name + " ")
    if number == signal.SIGTERM:
        sys.exit()
for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGTERM):
    signal.signal(number, note)
with open(f"pid.{sys.argv[1]}{os.environ['SLURM_PROCID']}", "w") as file:
    file.write(str(os.getpid()))
while not os.path.exists("done"):
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def _lab(new_lab):
    with new_lab() as lab:
        yield lab.boot(n1=2, n2=2).serve()


@pytest.fixture
def jobs(_lab):
    _lab.enter_new_project()
    (_lab.project / "listen.py").write_text(LISTENER)
    yield _lab
    _lab.finish()
    for node in _lab.nodes:
        _lab.gpus_reach(node, ["free"] * 2)


def submit(lab, script, *options, shell="/bin/bash"):
    (lab.project / "job.sh").write_text(f"#!{shell}\n{script}\n")
    return lab.gpu("sbatch", "--parsable", "-o", "out", *options, "job.sh").stdout.strip()


def output_of(lab, script, *options, code=0, **more):
    result = lab.gpu("wait", submit(lab, script, *options, **more), code=None)
    text = (lab.project / "out").read_text()
    assert result.returncode == code and "Traceback" not in text, (result, text)
    return text


def has_got(lab, **signals):
    def got():
        return {path.suffix[1:]: path.read_text().split() for path in lab.project.glob("got.*")}

    eventually(lambda: got() == {name: text.split() for name, text in signals.items()}, got)


def test_tasks_run_on_both_nodes_with_their_own_variables_streams_and_files(jobs):
    script = """
        who() { echo $HOSTNAME $SLURMD_NODENAME $SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID $CUDA_VISIBLE_DEVICES $A; }
        export -f who; export A="it's set"
        srun --gpus-per-task=1 bash -c who | sort
        echo hi | srun -l cat | sort
        srun -n2 -o 'log-%s-%2t-n%n' sh -c 'echo out; echo err >&2'; tail log-*
        srun -N1 -n1 -w n2 --export=NONE /bin/sh -c 'echo ${A-unset} $SLURM_STEP_NODELIST $CUDA_VISIBLE_DEVICES'
        head -c 3000000 /dev/urandom > noise; srun -n1 -w n2 cat < noise | cmp - noise && echo same bytes
        srun -u -n1 -w n2 sh -c 'test -t 1 && echo terminal'
        srun -n1 -w n2 yes 2> /dev/null | head -1
        scontrol show hostnames
        scontrol show job $SLURM_JOB_ID | grep -o -e 'TimeLimit=[^ ]*' -e "Command=$PWD/job.sh" | cut -d/ -f1
    """
    assert output_of(
        jobs, script, *TWO_NODES, "--ntasks-per-node=2", "-t", "90", shell="/bin/bash -l"
    ).splitlines() == [
        *("n1 n1 0/4 0 0 it's set", "n1 n1 1/4 1 1 it's set", "n2 n2 2/4 0 0 it's set", "n2 n2 3/4 1 1 it's set"),
        *("0: hi", "1: hi", "2: hi", "3: hi"),
        *("==> log-2-00-n0 <==", "out", "err", "", "==> log-2-01-n1 <==", "out", "err"),
        *("unset n2 0,1", "same bytes", "terminal", "y", "n1", "n2", "TimeLimit=01:30:00", "Command="),
    ]


def test_srun_has_slurms_exit_codes_and_leaves_nothing_running(jobs):
    script = """
        exec 2> errors
        srun sh -c 'exit $((SLURM_PROCID + 2))'; echo $?
        srun sh -c 'test $SLURM_PROCID = 0 && exit 200; kill -KILL $$'; echo $?
        srun -K sh -c 'test $SLURM_PROCID = 1 && exit 3; exec sleep 600'; echo $?
        srun no-such-program; echo $?
        srun --pty true; echo $?
        srun --gres=gpu:3 true; echo $?
        srun sh -c 'setsid sleep 600 & echo $! > left.$SLURM_PROCID'; kill -0 $(cat left.*); echo $?
        srun python3 listen.py t & until [ -s pid.t0 -a -s pid.t1 ]; do sleep 0.05; done
        kill -USR1 $!; until [ -s got.t0 -a -s got.t1 ]; do sleep 0.05; done
        kill $!; wait $!; echo $?
        srun -n1 -w n2 sh -c 'exit 7'
    """
    assert output_of(jobs, script, *TWO_NODES, code=7).split() == ["3", "137", "143", "2", "1", "1", "1", "137"]
    errors = (jobs.project / "errors").read_text()
    for line in ("n2: task 1: Exited with exit code 3", "--pty cannot be honoured", "needs 3 GPUs on a node"):
        assert line in errors


def test_steps_in_the_background_get_different_gpus_and_wait_for_their_turn(jobs):
    script = """
        hold='echo $CUDA_VISIBLE_DEVICES > has.$0; until [ -e end.$0 ]; do sleep 0.15; done'
        for name in a b; do
            srun -n1 --exact --gres=gpu:1 sh -c "$hold" $name & until [ -s has.$name ]; do sleep 0.05; done
        done
        srun -n1 --exact --gres=gpu:1 sh -c "$hold" c 2> waits & until [ -s waits ]; do sleep 0.05; done
        srun -n1 --overlap sh -c 'echo all: $CUDA_VISIBLE_DEVICES'; ls has.*
        touch end.b end.c; wait $!; touch end.a; wait; cat has.*
    """
    assert output_of(jobs, script, "-n2", "--gres=gpu:2").split() == ["all:", "0,1", "has.a", "has.b", "0", "1", "1"]


def test_an_owners_signal_reaches_the_steps_or_the_script_and_a_release_gives_tasks_their_term(jobs):
    script = "srun python3 listen.py t & python3 listen.py child & exec python3 listen.py script"
    lease = submit(jobs, script, *TWO_NODES)
    pids = [int(jobs.written(f"pid.{name}")) for name in ("t0", "t1", "child0", "script0")]
    jobs.ask("signal", lease=lease, signal=signal.SIGUSR1)
    has_got(jobs, t0="SIGUSR1", t1="SIGUSR1")
    jobs.ask("signal", lease=lease, signal=signal.SIGUSR2, to_steps=False, to_script=True)
    has_got(jobs, t0="SIGUSR1", t1="SIGUSR1", script0="SIGUSR2")
    jobs.ask("signal", lease=lease, signal=signal.SIGURG, to_script=True)
    has_got(jobs, t0="SIGUSR1 SIGURG", t1="SIGUSR1 SIGURG", script0="SIGUSR2 SIGURG", child0="SIGURG")
    jobs.gpu("release", lease)
    jobs.reaches(lease, "released")
    assert all((jobs.project / f"got.t{rank}").read_text().split()[-1] == "SIGTERM" for rank in (0, 1))
    assert not any(map(is_running, pids))


def test_a_job_is_requeued_by_a_task_on_another_node_by_its_owner_and_from_a_trap_and_then_cancels_itself(jobs):
    script = """
        echo start $SLURM_JOB_ID ${SLURM_RESTART_COUNT-0}
        case ${SLURM_RESTART_COUNT-0} in
            0) srun -n1 -w n2 scontrol requeue $SLURM_JOB_ID 2> /dev/null; exit 1;;
            1) srun python3 listen.py t;;
            2) trap 'scontrol requeue $SLURM_JOB_ID; exit 0' USR1; scancel -b -s USR1 $SLURM_JOB_ID; sleep 600 & wait;;
            3) scancel $SLURM_JOB_ID;;
        esac
    """
    lease = submit(jobs, script, *TWO_NODES, "--open-mode=append")
    jobs.written("pid.t0"), jobs.written("pid.t1")
    assert jobs.ask("requeue", lease=lease)
    assert jobs.reaches(lease, "released")["restarts"] == 3
    starts = [line for line in (jobs.project / "out").read_text().splitlines() if line.startswith("start")]
    assert starts == [f"start {lease} {count}" for count in range(4)]
    has_got(jobs, t0="SIGTERM", t1="SIGTERM")


def test_a_requeue_that_reaches_another_node_first_does_not_fail_the_script(jobs):
    script = "test $SLURM_RESTART_COUNT || { srun -n1 -w n2 python3 listen.py t; exit 1; }"
    lease = submit(jobs, script, *TWO_NODES)
    folder = procs.environment(int(jobs.written("pid.t0")))["GPU_BATCH_PROGRAMS"]
    jobs.kill_coordinator()
    Run(os.path.dirname(folder)).ask_to_stop("requeued", signal.SIGTERM)  # as that node's gate does
    eventually(lambda: "was requeued" in (jobs.project / "out").read_text())
    jobs.restart_coordinator()
    assert jobs.reaches(lease, "completed")["restarts"] == 1


def test_the_script_gets_its_signal_before_the_time_limit(jobs):
    lease = submit(jobs, "exec sleep 600", "--gres=gpu:1", "-t", "60", "--signal=B:USR1@3599")
    jobs.gpu("wait", lease, code=128 + signal.SIGUSR1)


def test_no_requeue_is_kept_and_another_job_cannot_use_this_jobs_srun(jobs):
    script = """
        scontrol requeue $SLURM_JOB_ID; scancel 999999
        echo $GPU_BATCH_PROGRAMS > programs; until [ -e done ]; do sleep 0.15; done
    """
    lease = submit(jobs, script, "--gres=gpu:1", "--no-requeue")
    srun = os.path.join(jobs.written("programs"), "srun")
    assert "works only inside that job" in jobs.run(srun, "true", code=1).stderr
    assert jobs.ask("requeue", lease=lease) is None
    jobs.finish()
    assert jobs.reaches(lease, "completed")["restarts"] == 0
    said = (jobs.project / "out").read_text()
    assert "submitted with --no-requeue" in said and "gpu shims" in said
