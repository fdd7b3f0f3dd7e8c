"""The coordinator's measurements: 8 nodes of 8 GPUs, over real sshd and tmux and the NVML stand-in."""

import os
import sys

from scripts.measuring import BIN, GPUS, cpu_percent, median_seconds, memory_mib, report, running_lab

NODES = 8


def fill_half(lab):
    for name in lab.nodes:
        lab.detach("run", "--on", name, "-g", "3", "-t", "8h", "--", "sleep", "3600")
        for index in range(GPUS // 2):
            lab.work_by_hand(name, index)


def main():
    with running_lab(NODES) as lab:
        fill_half(lab)
        status, gpustat = [BIN / "gpu", "status"], [BIN / "gpustat", "--version"]
        commands = {"gpu": (status, lab.env), "remote": (status, lab.laptop()), "gpustat": (gpustat, lab.env)}
        seconds = median_seconds(commands)

        pid = lab.status()["coordinator"]["pid"]
        [cpu_pct], peak_mib = cpu_percent(pid), memory_mib(pid)
        if {(node["state"], node["source"]) for node in lab.status()["nodes"]} != {("up", "nvml")}:
            sys.exit("the lab's nodes were not all up, so these figures would mean nothing")

    print(f"{NODES} nodes of {GPUS} GPUs, half of them busy; {os.cpu_count()} cores; Python {sys.version.split()[0]}")
    ms = {name: f"{each * 1000:.0f} ms" for name, each in seconds.items()}
    print(f"gpu status {ms['gpu']}, over a warm ssh link {ms['remote']}; gpustat --version {ms['gpustat']}\n")
    rows = [
        ("gpu status / gpustat --version", seconds["gpu"] / seconds["gpustat"], 0.4),
        ("gpu status, remote / local", seconds["remote"] / seconds["gpu"], 2),
        ("idle coordinator, peak MiB", peak_mib, 80),
        ("idle coordinator, % of a core", cpu_pct, 2),
    ]
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
