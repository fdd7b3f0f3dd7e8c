"""The rules of `gpu sbatch` that need no node. test_like_slurm.py compares the rest with a real Slurm."""

import enum
import signal
from datetime import datetime

import pytest

from gpucoord.common.errors import BadRequest
from gpucoord.model.needs import Needs
from gpucoord.node_programs.jobs.batch_environment import file_name
from gpucoord.node_programs.jobs.slurm_notation import node_list
from gpucoord.sbatch import script, values
from gpucoord.sbatch.header import advice_for_run
from gpucoord.sbatch.translation import translate
from gpucoord.text.failures import SIGNALS

A100, RTX = "NVIDIA A100-SXM4-80GB", "NVIDIA GeForce RTX 4090"


def node(name, model, gpus, cpus):
    listed = [{"index": index, "name": model, "mig_of": None} for index in range(gpus)]
    return {"name": name, "gpus": listed, "host": {"cpus": cpus, "memory_total_mib": 65536}}


def live(lease_id, user, member_of=None):
    return {"id": lease_id, "account": user, "user": user, "name": "wrap", "kind": "job", "member_of": member_of}


STATUS = {
    "nodes": [node("big01", A100, 8, 64), node("big02", A100, 8, 64), node("small", RTX, 2, 16)],
    "you": {"account": "ann", "user": "ann"},
    "leases": [live("5", "ann"), live("5.0", "ann", "5"), live("7", "bob")],
}


def translated(options, env=None):
    return translate(script.read([*options.split(), "--wrap", "true"], env or {}), STATUS, env or {})


@pytest.mark.parametrize(
    ("options", "needs", "tasks", "on"),
    [
        ("", Needs(0), [1], ""),
        ("--gres=gpu:0", Needs(0), [1], ""),
        ("--gres=gres/gpu:a100 -n4", Needs(1, model="a100"), [4], ""),
        ("-n4", Needs(0, cpus=4), [4], ""),
        ("-n48", Needs(0, 2, cpus=24), [24, 24], ""),
        ("-N2 -n3 -c2 --mem-per-cpu=1G", Needs(0, 2, cpus=4, memory_mib=4096), [2, 1], ""),
        ("-G16", Needs(8, 2), [1, 1], ""),
        ("-G8 --gpus-per-node=4", Needs(4, 2), [1, 1], ""),
        ("-G4 --gpus-per-task=2", Needs(4), [2], ""),
        ("-n4 --ntasks-per-gpu=2", Needs(2), [4], ""),
        ("-N2-3 --gres=gpu:2 --mem=0", Needs(2, 2), [1, 1], ""),
        ("-G1 -C a100|h100", Needs(1, model="a100,h100"), [1], "big01 big02"),
        ("-w big[01-02]", Needs(0, 2), [1, 1], "big01 big02"),
        ("-x small,elsewhere[1-9]", Needs(0), [1], "big01 big02"),
        ("-x elsewhere", Needs(0), [1], ""),
        ("--exclusive", Needs(2, cpus=16), [1], "small"),
        ("--exclusive -G3", Needs(8, cpus=64), [1], "big01 big02"),
    ],
)
def test_tasks_and_gpus_become_the_same_needs_on_each_node(options, needs, tasks, on):
    request, job, _, misfit = translated(options)
    assert (request.needs, job.batch["tasks_per_node"], request.on, misfit) == (needs, tasks, tuple(on.split()), None)
    assert job.has_named_nodes == options.startswith("-w")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("-H", "--hold cannot"),
        ("--deadline=noon", "--deadline cannot"),
        ("--gres=gpu:1,mps:50", "--gres=mps:50 cannot"),
        ("--gres=gpu:a100:1,gpu:v100:1", "--gres=gpu:v100:1 cannot"),
        ("-N2 -G3", "--gpus=3 on 2 nodes cannot"),
        ("-N2 -n4 -m cyclic", "--distribution=cyclic cannot"),
        ("-C infiniband", "--constraint=infiniband cannot.*A100"),
        ("-N2 -w small", "--nodelist with fewer"),
        ("-N3 --exclusive", "--exclusive cannot"),
        ("-d aftercorr:5", "aftercorr:5 cannot"),
        ("-d after:5+10", "after:5.10 cannot"),
        ("-d afterok:5?afterok:7", r"with \? cannot"),
        ("--export=ALL,CUDA_VISIBLE_DEVICES=3", "the lease sets CUDA_VISIBLE_DEVICES"),
        ("--begin=soon", "--begin=soon cannot be read"),
        ("-w n[1-99999][1-99999]", "fewer nodes"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, named):
    with pytest.raises(BadRequest, match=named):
        translated(options)


def from_file(tmp_path, text):
    (tmp_path / "job.sh").write_bytes(f"#!/bin/sh{text}".encode())
    return translate(script.read([str(tmp_path / "job.sh")], {}), STATUS, {})


@pytest.mark.parametrize(
    ("options", "line", "gpu_ids"),
    [
        ("-G2", "export CUDA_VISIBLE_DEVICES=0,1", (0, 1)),
        ("-G2", 'for i in 0 1; do CUDA_VISIBLE_DEVICES="$i" python train.py & done', (0, 1)),
        ("-G2", 'echo "CUDA_VISIBLE_DEVICES=$x" # CUDA_VISIBLE_DEVICES=0', ()),
        ("-G2", "CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES%,*} python train.py", ()),
        ("-G2", "CUDA_VISIBLE_DEVICES= python prepare.py", ()),
        ("-N2 --gres=gpu:8", "export CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7", ()),
    ],
)
def test_a_script_that_numbers_its_gpus_gets_those(tmp_path, options, line, gpu_ids):
    request, _, remarks, _ = from_file(tmp_path, f"\n#SBATCH {options}\n{line}\n")
    assert (request.needs.gpu_ids, any("line 3" in each for each in remarks)) == (gpu_ids, bool(gpu_ids))


@pytest.mark.parametrize(
    ("line", "gpu_ids"),
    [("python train.py", (0, 1)), ("bash ./outer.sh", (0, 1)), ("python polite.py  # not train.py", ())],
)
def test_a_program_that_the_script_names_may_number_the_gpus_too(tmp_path, line, gpu_ids):
    (tmp_path / "train.py").write_text('import os\nos.environ["CUDA_VISIBLE_DEVICES"] = "0,1"\n')
    (tmp_path / "outer.sh").write_text("python train.py; . ./outer.sh\n")
    (tmp_path / "polite.py").write_text('os.environ.setdefault("CUDA_VISIBLE_DEVICES", "5")\n')
    request, _, remarks, _ = from_file(tmp_path, f"\n#SBATCH -G2 --chdir {tmp_path}\n{line}\n")
    assert (request.needs.gpu_ids, any("line 2 of train.py" in each for each in remarks)) == (gpu_ids, bool(gpu_ids))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("\n#SBATCH -G1\nexport CUDA_VISIBLE_DEVICES=1\n", "line 3.*the job has 1 GPU"),
        ("\nexport CUDA_VISIBLE_DEVICES=0\n", "the job has 0 GPUs"),
        ("\n#SBATCH -N2 --gres=gpu:2\nexport CUDA_VISIBLE_DEVICES=0,1\n", "other people's GPUs"),
        ("\r\n#SBATCH -G1\r\n", "DOS line ends"),
        ("\r#SBATCH -G1\r", "only CR"),
        ("\n#SBATCH \N{EN DASH}gres=gpu:1\n", "long dash"),
    ],
)
def test_a_script_that_would_run_wrongly_is_refused(tmp_path, text, named):
    with pytest.raises(BadRequest, match=named):
        from_file(tmp_path, text)


@pytest.mark.parametrize("line", ["  #SBATCH --gres=gpu:2", "#SBATCH -C a100", "#SBATCH -p gpu_a100"])
def test_a_script_that_seems_to_want_a_gpu_is_told_that_it_gets_none(tmp_path, line):
    assert "gets no GPU" in from_file(tmp_path, f"\n{line}\n").remarks[-1]


def test_what_has_no_meaning_is_named_in_one_line():
    [line] = translated("-G1 -p gpu -A lab --qos=long --mail-type=END -t 5").remarks
    assert all(name in line for name in ("--partition", "--account", "--qos", "--mail-type")) and "--time" not in line


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("30", 30), ("1:01", 2), ("2:00:00", 120), ("1-2", 1560), ("1-0:30", 1470), ("1-00:00:01", 1441), ("0", None)],
)
def test_a_time_is_a_hard_limit_in_whole_minutes(text, minutes):
    request = translated(f"-t {text}").request
    assert (request.time_s, request.strict) == (minutes and minutes * 60, bool(minutes))


def test_begin_takes_slurms_spellings():
    now = datetime(2027, 3, 1, 13).timestamp()
    hours = {"now+2hours": 2, "now+3600": 1, "teatime": 3, "tomorrow": 11, "2027-03-02T01:00:00": 12, "12:00": 23}
    assert {text: (values.begin_at(text, now) - now) / 3600 for text in hours} == hours


def test_dependencies_name_leases():
    in_a_task = {"SLURM_JOB_ID": "31", "SLURM_ARRAY_JOB_ID": "30", "SLURM_ARRAY_TASK_ID": "2"}
    request = translated("-d afterok:1:2_3,afterany:1:31,afternotok:4,singleton", in_a_task).request
    assert request.after == ("1", "2.3", "30.2", "5", "4")
    assert (request.after_any, request.after_failure) == (("30.2", "5"), ("4",))


def test_a_signal_is_for_the_tasks_unless_it_names_the_script():
    assert translated("--signal=SIGUSR1").job.batch["signal"] == {"number": 10, "before_s": 60, "to_script": False}
    assert translated("--signal=B:12@90").job.batch["signal"] == {"number": 12, "before_s": 90, "to_script": True}


def test_lines_that_are_not_read_are_pointed_out(tmp_path):
    path = tmp_path / "job.sh"
    path.write_text("#!/bin/sh\n#SBATCH -J a\nmodule load cuda\n#SBATCH -G1\n")
    late, modules = translate(script.read([str(path)], {}), STATUS, {}).remarks
    assert "line 4" in late and "`module load`" in modules
    assert translate(script.read([str(path)], {}), STATUS, {"MODULESHOME": "/usr/share/lmod"}).remarks == [late]
    for command in ([str(path), "x y"], ["bash", "-l", str(path), "x y"]):
        assert advice_for_run(command).endswith(f"gpu sbatch {path} 'x y'")
    assert advice_for_run(["cat", str(path)]) is None
    path.write_text("#!/bin/sh\n#PBS -l ngpus=2\ntrue\n")
    with pytest.raises(BadRequest, match="#PBS cannot"):
        script.read([str(path)], {})
    assert script.read(["--ignore-pbs", str(path)], {}).default_name == "job.sh"


@pytest.mark.parametrize("text", ["gpu[08-10,12],other,n1", "n[2,1]", "n[9-11]", "a,a1", "n[1,01]"])
def test_a_list_of_nodes_is_read_back_in_its_order(text):
    assert node_list(values.host_names("nodelist", text)) == text


@pytest.mark.parametrize("text", ["n[3-1]", "n[1", "n1]", "n[]", "n[1-999999999][5-1]", "a[1-200]b[1-200]"])
def test_a_wrong_list_of_nodes_is_never_taken_for_an_empty_one(text):
    with pytest.raises(BadRequest, match="--exclude"):
        values.host_names("exclude", text)


def test_a_signal_has_the_number_of_the_nodes_also_on_a_mac(monkeypatch):
    assert {number: signal.Signals(number).name for number in SIGNALS} == SIGNALS
    monkeypatch.setattr(signal, "Signals", enum.IntEnum("Signals", {"SIGUSR1": 30}))
    assert values.warning_signal("B:USR1@120") == {"number": 10, "before_s": 120, "to_script": True}
    assert list(map(values.signal_number, ["sigusr2", "23", "0", "65", "INFO"])) == [12, 23, None, None, None]


def test_a_backslash_turns_a_pattern_off():
    assert file_name("a\\%j", {}) == "a%j"
