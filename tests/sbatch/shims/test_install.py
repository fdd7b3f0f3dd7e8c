"""`gpu shims`, and which program a shim leads to. Nothing here needs a coordinator."""

import os
import shutil
import subprocess
import sys

import pytest

from gpucoord.node_programs.common.real_slurm import PAST_SHIMS
from gpucoord.sbatch.shims.install import COMMANDS

GPU = (sys.executable, "-m", "gpucoord")


@pytest.fixture
def run(tmp_path):
    """Runs a command with a PATH of `shims` and `other`, so that this machine's Slurm is not found."""
    (tmp_path / "other").mkdir()
    for name in ("sh", "grep"):
        (tmp_path / "other" / name).symlink_to(shutil.which(name))
    env = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/shims:{tmp_path}/other", "GPUCOORD_CLUSTER": tmp_path.name}
    return lambda *words: subprocess.run(words, env=env, cwd=tmp_path, capture_output=True, text=True)


def add_program(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def test_nobodys_file_is_overwritten_or_removed(run, tmp_path):
    (tmp_path / "shims").mkdir()
    (tmp_path / "shims/sacct").write_text("my notes")
    (tmp_path / "shims/sinfo").symlink_to("missing")
    refused = run(*GPU, "shims", "--shadow", "shims")
    assert refused.returncode == 2 and "its own sacct, sinfo" in refused.stderr
    assert sorted(os.listdir(tmp_path / "shims")) == ["sacct", "sinfo"]

    assert "export PATH=" in run(*GPU, "shims", "it's new/bin").stderr
    assert run(*GPU, "shims", "it's new/bin").returncode == 0
    assert sorted(os.listdir(tmp_path / "it's new/bin")) == sorted(COMMANDS)
    (tmp_path / "it's new/bin/srun").write_text("mine now")
    run(*GPU, "shims", "--remove", "it's new/bin")
    assert os.listdir(tmp_path / "it's new/bin") == ["srun"]


def test_a_real_slurm_is_hidden_only_when_asked_and_never_from_our_back_end(run, tmp_path):
    assert "export PATH=" not in run(*GPU, "shims", "shims").stderr
    assert "gpucoord" in run("sinfo", "--version").stdout
    assert run(*PAST_SHIMS, "sinfo").returncode == 127

    add_program(tmp_path / "other/sinfo", 'echo real "$@"')
    assert run("sinfo", "--", "a b").stdout == "real -- a b\n"
    assert "add --shadow" in run(*GPU, "shims", "shims").stderr
    run(*GPU, "shims", "--shadow", "shims")
    assert "gpucoord" in run("sinfo", "--version").stdout
    assert run(*PAST_SHIMS, "sinfo", "*").stdout == "real *\n"

    (tmp_path / ".config/gpucoord").mkdir(parents=True)
    (tmp_path / ".config/gpucoord/config.toml").write_text('backend = "slurm"\n')
    assert run("sinfo", "-N").stdout == "real -N\n"
    assert "login node" in run("squeue").stderr


def test_a_shim_whose_installation_is_gone_calls_the_gpu_on_the_path(run, tmp_path):
    run(*GPU, "shims", "shims")
    shim = tmp_path / "shims/scontrol"
    shim.write_text(shim.read_text().replace(sys.executable, "/gone/python"))
    add_program(tmp_path / "other/gpu", f'echo new >&2; exec {" ".join(GPU)} "$@"')
    answer = run("scontrol", "show", "hostnames", "n[08-10],big")
    assert (answer.stdout.split(), answer.stderr) == (["n08", "n09", "n10", "big"], "new\n")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("squeue --steps", "--steps"),
        ("sacct --json", "--json"),
        ("scancel -p gpu", "-p"),
        ("scancel -s FOO 1", "FOO"),
        ("scontrol update JobId=1 TimeLimit=5", "update"),
        ("srun --multi-prog tasks.conf", "--multi-prog"),
        ("srun --array=1-2 true", "--array"),
    ],
)
def test_what_is_not_built_is_refused_by_name(run, line, named):
    run(*GPU, "shims", "shims")
    refused = run(*line.split())
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr.startswith(f"{line.split()[0]}: error: ") and named in refused.stderr
