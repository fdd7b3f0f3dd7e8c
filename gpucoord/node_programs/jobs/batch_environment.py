"""The SLURM_* variables of a job from `gpu sbatch`, and the names of its files."""

import os
import re
import socket
from collections.abc import Mapping

from gpucoord.node_programs.common import host
from gpucoord.node_programs.common.json_types import Batch, LeaseFile
from gpucoord.node_programs.jobs.slurm_notation import node_list, repeated

NO_ARRAY_TASK = "4294967294"  # what Slurm puts for %a in a job that is no array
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
