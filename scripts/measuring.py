"""What the measurements share: a lab, clocks and gauges, and a table of targets."""

import compileall
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gpucoord
from tests.support.cluster import Cluster
from tests.support.installation import shared_installation
from tests.support.nvml import build_nvml
from tests.support.projects import commit, write
from tests.support.site import Site

BIN = Path(sys.executable).parent
GPUS = 8
ROUNDS = 40
REST_S = 60
PROJECT_FILES = 500


@contextlib.contextmanager
def running_lab(nodes, own_disks=False):
    """With the default settings, and the installed `gpu` command. With `own_disks`, no node sees the project."""
    compileall.compile_dir(Path(gpucoord.__file__).parent, quiet=1)  # as pip does
    with tempfile.TemporaryDirectory() as folder, Cluster(sys.executable, build_nvml(folder)) as lab:
        names = [f"node{number}" for number in range(1, nodes + 1)]
        for name in names:
            lab.add_node(name, GPUS).sshd.launcher = lab.own_disk_at(lab.project) if own_disks else []
        lab.boot(**({"head": 0} if own_disks else {}))
        lab.gpu("init", *names)
        yield lab


@contextlib.contextmanager
def running_team(**gpus):
    """ann coordinates with the default settings. bob has joined, is on her machine, and works in a git project."""
    with (
        shared_installation() as python,
        tempfile.TemporaryDirectory() as folder,
        Site(python, build_nvml(folder), None) as team,
    ):
        (team.bin / "gpu").write_text(f"#!{python}\n" + (BIN / "gpu").read_text().partition("\n")[2])
        team.build(people=("ann", "bob"), **gpus)
        team.ann.gpu("init", *gpus)
        team.bob.join()
        make_repository(team.project, PROJECT_FILES)
        subprocess.run(["chown", "-R", f"{team.bob.name}:", team.project], check=True)
        time.sleep(1)  # Until its index is newer than the files, git reads them all at every `git status`.
        team.bob.run("git", "status")
        yield team


def make_repository(root, files):
    """Every file is code, which is the most work for gpucoord. Each has about 4 KiB."""
    write(root, {f"pkg{n // 50}/module{n}.py": f"VALUE_{n} = {n}  # a line of code\n" * 120 for n in range(files)})
    for path in root.rglob("*"):  # git reads a file again and again if it is as new as the index.
        os.utime(path, (time.time() - 3600,) * 2)
    commit(root)


def median_seconds(commands):
    """Taken in turns, so that a change in the machine's load falls on all alike."""
    times = {name: [] for name in commands}
    for _ in range(ROUNDS):
        for name, (command, env) in commands.items():
            began = time.perf_counter()
            subprocess.run(command, env=env, cwd="/", stdout=subprocess.DEVNULL, check=True)
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(each) for name, each in times.items()}


def cpu_percent(*pids, every_2s=lambda: None):
    """Of a core, for each, over the next minute."""

    def used_s(pid):
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    before, began = list(map(used_s, pids)), time.monotonic()
    while (seconds := time.monotonic() - began) < REST_S:
        every_2s()
        time.sleep(2)
    return [(used_s(pid) - earlier) / seconds * 100 for pid, earlier in zip(pids, before, strict=True)]


def memory_mib(pid, kind="VmHWM"):
    """Resident: at its peak, or with VmRSS now."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{kind}:")[2].split()[0]) / 1024


def report(rows):
    """Each row is a label, what was measured and the most that it may be. Returns whether any was missed."""
    width = max(len(label) for label, _, _ in rows) + 2
    print(f"{'':{width}}{'measured':>9}{'target':>8}{'ratio':>7}")
    for label, measured, target in rows:
        verdict = "met" if measured <= target else "MISSED"
        print(f"{label:{width}}{measured:9.3f}{target:8.4g}{measured / target:7.2f}  {verdict}")
    print(flush=True)
    return any(measured > target for _, measured, target in rows)
