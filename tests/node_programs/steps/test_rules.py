"""The rules of `srun` and of --signal. The layouts and exit codes are what Slurm 22.05 gave for the same lines."""

import signal
from types import SimpleNamespace

import pytest

from gpucoord.node_programs.common import procs
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.steps import layout, srun, task_environment
from gpucoord.node_programs.steps.srun_options import Options, Refused
from gpucoord.node_programs.steps.tasks import Output
from gpucoord.node_programs.supervisor.batch.batch_signals import BatchSignals, warning_time

JOB = {"nodes": ["n1", "n2"], "gpus": 2, "cpus": 4, "has_own_cpus": True}
ENV = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "2", "SLURM_CPUS_PER_TASK": "2"}


def tasks_of(line, env=ENV, taken=()):
    """Return each task as NODE:GPUS, in the order of the ranks."""
    wish = Options([*line.split(), "true"], env).wish()
    if not (parts := layout.place(wish, JOB, taken)):
        return None
    tasks = {
        rank: f"{part['node']}:{''.join(map(str, layout.gpus_of_task(part['gpus'], wish['binding'], local_id)))}"
        for part in parts
        for local_id, rank in enumerate(part["ranks"])
    }
    return " ".join(tasks[rank] for rank in range(len(tasks)))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "n1:01 n1:01 n2:01 n2:01"),
        ("-n1", "n1:01"),
        ("--ntasks 2", "n1:01 n2:01"),
        ("-n3", "n1:01 n1:01 n2:01"),
        ("-N1", "n1:01 n1:01 n1:01 n1:01"),
        ("--ntasks-per-node=1", "n1:01 n1:01 n2:01 n2:01"),
        ("-w n2", "n1:01 n1:01 n2:01 n2:01"),
        ("-w n2 -N1 -n1", "n2:01"),
        ("-r1 -N1 -n1", "n2:01"),
        ("-m cyclic", "n1:01 n2:01 n1:01 n2:01"),
        ("--gpus-per-task=1", "n1:0 n1:1 n2:0 n2:1"),
        ("--gpu-bind=single:1", "n1:0 n1:1 n2:0 n2:1"),
        ("--gres=gpu:1", "n1:0 n1:0 n2:0 n2:0"),
        ("--gres=none", "n1: n1: n2: n2:"),
        ("-G1 -n1 -N1", "n1:0"),
    ],
)
def test_tasks_are_laid_out_as_by_slurm(line, expected):
    assert tasks_of(line) == expected


def test_a_step_inherits_the_jobs_gpus_per_task_and_has_a_task_on_each_node_if_none_were_asked_for():
    assert tasks_of("-n3", {"SLURM_GPUS_PER_TASK": "1"}) == "n1:0 n1:1 n2:0"
    assert tasks_of("--gres=gpu:a100:2 --cpu-bind=cores -lK", {"SLURM_GPUS_PER_TASK": "1"}) == "n1:01 n2:01"


def test_a_step_takes_what_other_steps_have_left():
    taken = [{"node": "n1", "ranks": [0], "cpus": 2, "gpus": [0]}]
    assert tasks_of("-n1 --gres=gpu:1", taken=taken) == "n1:1"
    assert tasks_of("-n1", taken=taken) == "n2:01"
    assert tasks_of("-n1 -c3 --gres=gpu", taken=taken) == "n2:0"
    assert tasks_of("-n1 -w n1", taken=taken) is tasks_of("", taken=taken) is None
    assert tasks_of("-n1 -w n1 --overlap", taken=taken) == "n1:01"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-N3", "needs 3 nodes"),
        ("-w n9", "cannot have n9"),
        ("-w n[1-2] -n1", "contradict"),
        ("-w n[x]", "--nodelist"),
        ("--gres=gpu:5", "5 GPUs"),
        ("--gres=scratch:1", "--gres=scratch:1"),
        ("-N1 --gpus-per-task=1", "4 GPUs"),
        ("-c 9", "18 CPUs"),
        ("-n0", "--ntasks"),
        ("--mpi=pmix", "--mpi"),
        ("--jobid=8", "gpu exec"),
        ("--multi-prog", "--multi-prog"),
        ("--container-image=x", "--container-image"),
        ("--gpu-bind=map_gpu:1,0", "--gpu-bind"),
        ("-m arbitrary", "--distribution"),
        ("-t soon", "--time"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, words):
    with pytest.raises(Refused, match=words):
        tasks_of(line)


def test_options_end_at_the_command_and_export_chooses_variables():
    options = Options(["--export=A,C='x,y'", "-t", "1-2", "python", "-n", "3"], {"A": "1", "B": "2", **ENV})
    assert (options.command, options.time_s) == (["python", "-n", "3"], 26 * 3600)
    assert options.exported() == {"A": "1", "C": "x,y", **ENV}


def test_a_death_by_signal_outranks_exit_codes():
    assert [srun.exit_code(each) for each in ([0, 0], [2 << 8, 3 << 8], [200 << 8, signal.SIGTERM])] == [0, 3, 143]


@pytest.mark.parametrize("is_buffered", [True, False])
def test_each_line_gets_one_label_however_it_is_cut(is_buffered):
    output = Output(b"o", None, b"3: ", is_buffered)
    pieces = [output.take(chunk) for chunk in (b"a", b"b\nc", b"\n\n", b"d", b"")]
    assert b"".join(pieces) == b"3: ab\n3: c\n3: \n3: d\n"
    assert all(piece.endswith(b"\n") for piece in pieces if piece) == is_buffered


def test_another_node_has_its_own_home_and_its_own_place_for_the_project():
    there = {"HOME": "/a", "PWD": "/a/p", "GPU_BATCH_PROGRAMS": "/a/bin", "PATH": "/a/bin:/bin", "DISPLAY": ":0"}
    here = {"HOME": "/b", "PWD": "/b/p", "GPU_BATCH_PROGRAMS": "/b/bin", "PATH": "/b/bin:/bin"}
    env = there | {"PATH": "/a/p/venv:/a/bin:/bin", "NEW": "/a/pq"}
    launch = {"first_env": there, "env": env, "command": ["/a/p/x"], "directory": "/a/p/sub", "files": [None]}
    task_environment.for_this_node(launch, here)
    assert launch["env"] == here | {"PATH": "/b/p/venv:/b/bin:/bin", "NEW": "/a/pq"}
    assert (launch["command"], launch["directory"]) == (["/b/p/x"], "/b/p/sub")


def test_each_signal_is_sent_once_and_the_warning_comes_again_after_an_extension(tmp_path, monkeypatch):
    clock, sent, run = SimpleNamespace(now=0), [], Run(str(tmp_path / "token.n1.1"))
    monkeypatch.setattr(procs, "uptime", lambda: clock.now)
    monkeypatch.setattr(run, "lease", lambda: {"variables": {"CUDA_VISIBLE_DEVICES": ""}})
    warning = {"number": 12, "before_s": 90, "to_script": False}
    signals = BatchSignals(run, {"batch": {"signal": warning, "cpus_per_node": 1}}, SimpleNamespace(env={}))
    signals.steps.signal_steps = lambda number: sent.append((clock.now, number))
    order = {"serial": 5, "number": 10, "to_steps": True, "to_script": False}
    for clock.now, stop_at in ((1, 600), (509, 600), (510, 600), (520, 600), (530, 900), (815, 900)):
        signals.follow({"stop_at": stop_at, "signals": [order]})
    assert sent == [(1, 10), (510, 12), (815, 12)]
    assert warning_time(warning, 0, 60) == 30  # and not at the very start
