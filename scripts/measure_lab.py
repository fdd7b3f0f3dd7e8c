"""The coordinator's measurements: 8 nodes of 8 GPUs, over real sshd and tmux and the NVML stand-in."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gpucoord
from scripts.targets import report
from tests.support.cluster import Cluster
from tests.support.nvml import build_nvml

NODES = GPUS = 8
ROUNDS = 40
IDLE_S = 60
BIN = Path(sys.executable).parent


def median_seconds(commands):
    """Taken in turns, so that a change in the machine's load falls on all alike."""
    times = {name: [] for name in commands}
    for _ in range(ROUNDS):
        for name, (command, env) in commands.items():
            began = time.perf_counter()
            subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(each) for name, each in times.items()}


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def peak_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def fill_half(lab):
    for name in lab.nodes:
        lab.detach("run", "--on", name, "-g", "3", "-t", "8h", "--", "sleep", "3600")
        for index in range(GPUS // 2):
            lab.work_by_hand(name, index)


def main():
    compileall.compile_dir(Path(gpucoord.__file__).parent, quiet=1)  # as pip does for gpustat
    with tempfile.TemporaryDirectory() as folder, Cluster(sys.executable, build_nvml(folder)) as lab:
        lab.boot(**{f"node{number}": GPUS for number in range(1, NODES + 1)})
        lab.gpu("init", *lab.nodes)
        fill_half(lab)
        status, gpustat = [BIN / "gpu", "status"], [BIN / "gpustat", "--version"]
        commands = {"gpu": (status, lab.env), "remote": (status, lab.laptop()), "gpustat": (gpustat, lab.env)}
        seconds = median_seconds(commands)
        pid = lab.status()["coordinator"]["pid"]
        before = cpu_seconds(pid)
        time.sleep(IDLE_S)
        cpu_pct, memory_mib = (cpu_seconds(pid) - before) / IDLE_S * 100, peak_mib(pid)
        if {(node["state"], node["source"]) for node in lab.status()["nodes"]} != {("up", "nvml")}:
            sys.exit("the lab's nodes were not all up, so these figures would mean nothing")

    print(f"{NODES} nodes of {GPUS} GPUs, half of them busy; {os.cpu_count()} cores; Python {sys.version.split()[0]}")
    ms = {name: f"{each * 1000:.0f} ms" for name, each in seconds.items()}
    print(f"gpu status {ms['gpu']}, over a warm ssh link {ms['remote']}; gpustat --version {ms['gpustat']}\n")
    rows = [
        ("gpu status / gpustat --version", seconds["gpu"] / seconds["gpustat"], 0.4),
        ("gpu status, remote / local", seconds["remote"] / seconds["gpu"], 2),
        ("idle coordinator, peak MiB", memory_mib, 80),
        ("idle coordinator, % of a core", cpu_pct, 2),
    ]
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
