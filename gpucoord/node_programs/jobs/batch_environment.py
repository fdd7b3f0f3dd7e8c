"""The SLURM_* variables of a job from `gpu sbatch`, and the names of its files."""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from itertools import groupby

from gpucoord.node_programs.common import host
from gpucoord.node_programs.common.json_types import Batch, LeaseFile

NO_ARRAY_TASK = "4294967294"  # what Slurm puts for %a in a job that is no array
MOST_HOSTS = 10_000
WIDEST_NUMBER = 10
PROGRAMS = "GPU_BATCH_PROGRAMS"  # names the folder with the job's own `srun`
OTHER_NODE = "steps"  # the program that the job runs on each node without its script
MODULE_FIX = "Replace those lines, as with `source .venv/bin/activate` or `conda activate NAME`"


def variables(batch: Batch, lease: LeaseFile, node: str) -> dict[str, str]:
    """Return what Slurm gives a batch script."""
    nodes, lease_id = lease.get("nodes") or [node], str(lease["id"]).partition(".")[0]
    found = {
        **batch["variables"],
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), str(lease.get("job_id", lease_id))),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), node_list(nodes)),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), str(len(nodes))),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"), "0"),
        "SLURM_NODEID": str(lease["rank"]),
        "SLURMD_NODENAME": node,
        "SLURM_JOB_NAME": batch["name"],
        "SLURM_SUBMIT_DIR": batch["submit_dir"],
        "SLURM_JOB_USER": host.user_name(os.getuid()),
        "SLURM_JOB_UID": str(os.getuid()),
        "SLURM_JOB_GID": str(os.getgid()),
        "SLURM_CPUS_ON_NODE": str(batch["cpus_per_node"]),
        "SLURM_JOB_CPUS_PER_NODE": repeated([batch["cpus_per_node"]] * len(nodes)),
        "ENVIRONMENT": "BATCH",
    }
    if gpus := lease["variables"]["CUDA_VISIBLE_DEVICES"]:
        found.update(SLURM_JOB_GPUS=gpus, SLURM_GPUS_ON_NODE=str(len(gpus.split(","))))
    if "SLURM_MEM_PER_NODE" in found and "memory_mib" in lease:  # `gpu retry --mem` may have changed it
        found["SLURM_MEM_PER_NODE"] = str(lease["memory_mib"])
    if lease["member"] is not None:
        found.update(SLURM_ARRAY_JOB_ID=lease_id, SLURM_ARRAY_TASK_ID=str(lease["member"]))
    if "restarts" in lease:
        found["SLURM_RESTART_COUNT"] = str(lease["restarts"])
    return found


def repeated(numbers: Sequence[int]) -> str:
    """Write a number for each node as Slurm does: `2(x3),1`."""
    runs = ((number, len(list(same))) for number, same in groupby(numbers))
    return ",".join(f"{number}(x{times})" if times > 1 else str(number) for number, times in runs)


def node_list(nodes: Sequence[str]) -> str:
    """Write the nodes as Slurm does, and in their order: `gpu[01-03,07],other`."""
    lists = []
    for prefix, alike in groupby(nodes, key=lambda name: name.rstrip("0123456789")):
        numbers = [name[len(prefix) :] for name in alike]
        if len(numbers) == 1 or not all(numbers):
            lists += [prefix + number for number in numbers]
            continue
        runs: list[list[str]] = []
        for number in numbers:
            if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
                runs[-1][1:] = [number]
            else:
                runs.append([number])
        lists.append(f"{prefix}[{','.join(map('-'.join, runs))}]")
    return ",".join(lists)


def host_names(text: str) -> list[str]:
    """Return the names in `n[01-03,7],big`. Raise ValueError if it is no such list, or if it is absurdly long."""
    names = []
    for word in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        if not (match := re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", word)):
            names.append(word)
            continue
        before, ranges, after = match.groups()
        for first, _, last in (part.partition("-") for part in ranges.split(",")):
            for number in range(int(first), int(last or first) + 1):
                names += host_names(f"{before}{number:0{len(first)}}{after}")
                if len(names) > MOST_HOSTS:
                    raise ValueError("too many names")
    return names


def file_name(pattern: str, env: Mapping[str, str], step: str = "batch") -> str:
    """Fill in a pattern such as `%x-%j.out`, from the variables of the script or of one task."""
    if "\\" in pattern:  # A backslash turns all replacements off.
        return re.sub(r"\\(.?)", r"\1", pattern)
    job_id, short_name = env["SLURM_JOB_ID"], socket.gethostname().partition(".")[0]
    numbers = {
        "A": env.get("SLURM_ARRAY_JOB_ID", job_id),
        "a": env.get("SLURM_ARRAY_TASK_ID", NO_ARRAY_TASK),
        "b": env.get("SLURM_ARRAY_TASK_ID", NO_ARRAY_TASK)[-1],
        "j": job_id,
        "J": job_id,
        "n": env["SLURM_NODEID"],
        "t": env["SLURM_PROCID"],
    }
    words = {"%": "%", "N": short_name, "s": step, "u": env["SLURM_JOB_USER"], "x": env["SLURM_JOB_NAME"]}

    def fill(match: "re.Match[str]") -> str:
        if match[2] not in numbers:
            return words.get(match[2], match[0])
        number = numbers[match[2]].zfill(min(int(match[1] or 0), WIDEST_NUMBER))
        return f"{number}.{step}" if match[2] == "J" and step != "batch" else number

    return re.sub(r"%([0-9]{0,9})(.)", fill, pattern)
