"""The line that installs gpucoord on a laptop, which has none of the files of the coordinator's machine."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import gpucoord
from gpucoord.api import versions
from gpucoord.cli.setup import invitation

PROGRAMS = {
    "ssh": '[ "$1 $2" = "-n head" ] && shift 2 && exec sh -c "$*"',
    "python3": 'mkdir -p "$3/bin" && ln -s "$HOME/pip" "$3/bin"',
    "pip": 'printf %s "$3"',
}


def given_to_pip(home, source):
    for name, script in PROGRAMS.items():
        (home / name).write_text(f"#!/bin/sh\n{script}\n")
        (home / name).chmod(0o755)
    env = {"HOME": str(home), "PATH": f"{home}:{os.defpath}"}
    line = invitation.install_elsewhere("ann@head", str(source))
    return subprocess.run(["sh", "-c", line], env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_enough_of_a_clone_is_copied_to_build_it(tmp_path):
    (clone := tmp_path / "ann's $clone").symlink_to(Path(gpucoord.__file__).parents[1])
    with tarfile.open(given_to_pip(tmp_path, clone)) as archive:
        assert not any(name.startswith((".git", ".venv")) for name in archive.getnames())
        subprocess.run(["tar", "-xf", archive.name, "-C", tmp_path], check=True)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True)


def test_a_wheel_is_copied_under_its_own_name(tmp_path):
    (wheel := tmp_path / "gpucoord-1.0-py3-none-any.whl").write_text("wheel")
    copy = Path(given_to_pip(tmp_path, wheel))
    assert copy != wheel and (copy.name, copy.read_text()) == (wheel.name, "wheel")


def test_a_git_url_needs_no_copy(tmp_path):
    assert given_to_pip(tmp_path, "git+https://example.org/gpucoord@abc") == "git+https://example.org/gpucoord@abc"


def test_nobody_is_told_to_upgrade_from_the_old_copy(monkeypatch):
    monkeypatch.setattr(versions, "installed_from", lambda pinned: f"{sys.prefix}/source.tar")
    advice = versions.upgrade_client_advice()
    assert "gpu init" in advice and "source.tar" not in advice
