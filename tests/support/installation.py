"""Installs gpucoord where any account can run it, because only root may be able to read the checkout."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import gpucoord

SYSTEM_PYTHON = "/usr/bin/python3"


def skip_without_accounts():
    if os.getuid() != 0 or subprocess.run(["unshare", "--mount", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("making accounts, and machines with homes of their own, needs root")
    same_version = f"import sys; sys.exit(sys.version_info[:2] != {sys.version_info[:2]})"
    if not os.path.exists(SYSTEM_PYTHON) or subprocess.run([SYSTEM_PYTHON, "-c", same_version]).returncode:
        pytest.skip(f"other accounts run {SYSTEM_PYTHON}, which is not the version that .venv was made with")


@contextlib.contextmanager
def shared_installation(base=SYSTEM_PYTHON):
    """Install the checkout in a temporary folder, and yield the path of that installation's Python."""
    skip_without_accounts()
    with tempfile.TemporaryDirectory(prefix="gpuinstall-", dir="/tmp") as folder:
        subprocess.run([base, "-m", "venv", "--without-pip", folder], check=True)
        [packages] = Path(folder).glob("lib/*/site-packages")
        shutil.copytree(Path(gpucoord.__file__).parent, packages / "gpucoord")
        for distribution in _dependencies("gpucoord", {"tomli-w": metadata.distribution("tomli-w")}).values():
            for file in (file for file in distribution.files if file.parts[0] != ".." and file.locate().exists()):
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file.locate(), packages / file)
        subprocess.run([SYSTEM_PYTHON, "-m", "compileall", "-q", packages], check=True)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        yield f"{folder}/bin/python"


def install_from_git(commit, folder, python):
    """Install that commit of gpucoord in a new environment, which uses the libraries of `python`."""
    checkout = Path(gpucoord.__file__).parents[1]
    archive = subprocess.run(["git", "-C", checkout, "archive", commit, "gpucoord"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's git history lacks {commit}")
    subprocess.run([SYSTEM_PYTHON, "-m", "venv", "--without-pip", folder], check=True)
    [packages], [libraries] = (each.glob("lib/*/site-packages") for each in (folder, Path(python).parents[1]))
    subprocess.run(["tar", "-x", "-C", packages], input=archive.stdout, check=True)
    (packages / "libraries.pth").write_text(f"{libraries}\n")
    subprocess.run([SYSTEM_PYTHON, "-m", "compileall", "-q", packages], check=True)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


def _dependencies(name, found, extras=()):
    for requirement in map(Requirement, metadata.requires(name) or ()):
        is_needed = not requirement.marker or any(
            requirement.marker.evaluate({"extra": each}) for each in ("", *extras)
        )
        if is_needed and requirement.name not in (*found, "pip", "setuptools"):
            found[requirement.name] = metadata.distribution(requirement.name)
            _dependencies(requirement.name, found, requirement.extras)
    return found
