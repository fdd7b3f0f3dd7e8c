"""The variables of one task of a step."""

from collections.abc import Mapping

from gpucoord.node_programs.common import job_environment
from gpucoord.node_programs.common.json_types import Launch, LeaseFile, StepPart
from gpucoord.node_programs.jobs.batch_environment import PROGRAMS
from gpucoord.node_programs.jobs.slurm_notation import node_list, repeated
from gpucoord.node_programs.project.writing import moved_paths
from gpucoord.node_programs.steps.layout import gpus_of_task


def for_this_node(launch: Launch, here: Mapping[str, str]) -> None:
    """Adapt a launch from the script's node to this one, whose job began with the variables `here`.

    What the script has left as it was, such as HOME, gets this node's value. The project may have another path here.
    """
    there = launch["first_env"]

    def moved(text: str) -> str:
        text = text.replace(there[PROGRAMS], here[PROGRAMS])
        return text if there["PWD"] == here["PWD"] else moved_paths(text, {there["PWD"]}, here["PWD"])

    launch["env"] = {
        name: here[name] if value == there.get(name) and name in here else moved(value)
        for name, value in launch["env"].items()
        if name in here or value != there.get(name)
    }
    launch["command"], launch["directory"] = list(map(moved, launch["command"])), moved(launch["directory"])
    launch["files"] = [pattern and moved(pattern) for pattern in launch["files"]]


def of_step(step: int, parts: list[StepPart]) -> dict[str, str]:
    counts = [len(part["ranks"]) for part in parts]
    return {
        **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), str(step)),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), str(sum(counts))),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_STEP_NUM_NODES"), str(len(parts))),
        **dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), repeated(counts)),
        "SLURM_STEP_NODELIST": node_list([part["node"] for part in parts]),
    }


def of_task(launch: Launch, lease: LeaseFile, local_id: int) -> dict[str, str]:
    """The lease's own variables are set whatever --export says, or a task could see GPUs that are not the job's."""
    part, granted = launch["part"], lease["variables"]
    own = gpus_of_task(part["gpus"], launch["binding"], local_id)

    def listed(variable: str, places: list[int]) -> str:
        return ",".join(granted[variable].split(",")[place] for place in places)

    env = {**launch["env"], **granted, **job_environment.of_cpus_and_memory(lease)}
    env.update(
        SLURM_PROCID=str(part["ranks"][local_id]),
        SLURM_LOCALID=str(local_id),
        SLURM_NODEID=str(launch["node_id"]),
        SLURM_GTIDS=",".join(map(str, part["ranks"])),
        SLURMD_NODENAME=part["node"],
        SLURM_UMASK=f"{launch['umask']:04o}",
        CUDA_VISIBLE_DEVICES=listed("CUDA_VISIBLE_DEVICES", own),
        NVIDIA_VISIBLE_DEVICES=listed("NVIDIA_VISIBLE_DEVICES", own) or "none",
    )
    env.pop("SLURM_STEP_GPUS", None)
    env.pop("SLURM_GPUS_ON_NODE", None)
    if part["gpus"]:
        env["SLURM_STEP_GPUS"] = listed("CUDA_VISIBLE_DEVICES", part["gpus"])
        env["SLURM_GPUS_ON_NODE"] = str(len(part["gpus"]))
    if launch["has_exact_cpus"]:
        env["SLURM_CPUS_ON_NODE"] = str(part["cpus"])
    return env
