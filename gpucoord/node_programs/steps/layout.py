"""Which nodes, tasks and GPUs a step gets, out of those that the job has."""

from collections.abc import Iterable, Sequence

from gpucoord.node_programs.common.json_types import Allocation, StepPart, StepWish
from gpucoord.node_programs.steps.srun_options import Refused


def place(wish: StepWish, job: Allocation, taken: Iterable[StepPart]) -> list[StepPart] | None:
    """Return the step's part on each of its nodes, or None if it must wait for other steps. It may be Refused."""
    allowed = _allowed_nodes(wish, job)
    counts = task_counts(wish, job)
    gpus = _gpu_counts(wish, job, counts)
    if wish["needs_its_cpus"] and job["has_own_cpus"] and counts[0] * wish["cpus_per_task"] > job["cpus"]:
        raise Refused(
            f"the step needs {counts[0] * wish['cpus_per_task']} CPUs on a node, and the job has {job['cpus']}"
        )
    cpus = [min(count * wish["cpus_per_task"], job["cpus"]) for count in counts]
    free_cpus = dict.fromkeys(allowed, job["cpus"])
    free_gpus = {node: list(range(job["gpus"])) for node in allowed}
    for part in () if wish["overlaps"] else taken:
        if (node := part["node"]) in allowed:
            free_cpus[node] -= part["cpus"]
            free_gpus[node] = [gpu for gpu in free_gpus[node] if gpu not in part["gpus"]]
    fitting = [node for node in allowed if free_cpus[node] >= cpus[0] and len(free_gpus[node]) >= gpus[0]]
    chosen = sorted(fitting, key=lambda node: node not in wish["required"])[: len(counts)]
    if len(chosen) < len(counts) or not set(wish["required"]) <= set(chosen):
        return None
    ranks = _ranks(counts, wish["is_cyclic"])
    return [
        {"node": node, "ranks": ranks[at], "cpus": cpus[at], "gpus": free_gpus[node][: gpus[at]]}
        for at, node in enumerate(sorted(chosen, key=allowed.index))
    ]


def task_counts(wish: StepWish, job: Allocation) -> list[int]:
    """Return the number of tasks on each node of the step. As in Slurm, it spreads over all nodes that it may use."""
    available = len(_allowed_nodes(wish, job))
    least, most = wish["nodes"] or (1, available)
    if least > available:
        raise Refused(f"the step needs {least} nodes, and can have only {available} of the job's")
    tasks = wish["tasks"]
    nodes = min(most, available, tasks or available, wish["gpus"] or available)
    if len(wish["required"]) > nodes or least > most:
        raise Refused("--nodelist, --nodes and --ntasks contradict each other: each node needs at least one task")
    return _spread(tasks or nodes * (wish["tasks_per_node"] or 1), nodes)


def gpus_of_task(gpus: Sequence[int], binding: Sequence[int] | None, local_id: int) -> list[int]:
    """`binding` is how many tasks in a row share their GPUs, and how many GPUs those have."""
    if not (binding and gpus):
        return list(gpus)
    sharing, each = binding[0], min(binding[1], len(gpus))
    return [gpus[(local_id // sharing * each + offset) % len(gpus)] for offset in range(each)]


def _allowed_nodes(wish: StepWish, job: Allocation) -> list[str]:
    if unavailable := [node for node in wish["required"] if node not in job["nodes"] or node in wish["excluded"]]:
        raise Refused(f"the step cannot have {unavailable[0]}: the job's nodes are {', '.join(job['nodes'])}")
    allowed = [node for node in job["nodes"][wish["relative"] or 0 :] if node not in wish["excluded"]]
    if wish["relative"] is not None:
        if wish["required"]:
            raise Refused("--relative cannot go with --nodelist")
        return allowed[: min(wish["nodes"][1] if wish["nodes"] else len(allowed), wish["tasks"] or len(allowed))]
    return allowed


def _gpu_counts(wish: StepWish, job: Allocation, counts: list[int]) -> list[int]:
    if (per_task := wish["gpus_per_task"]) is not None:
        found = [count * per_task for count in counts]
    elif wish["gpus"] is not None:
        found = _spread(wish["gpus"], len(counts))
    else:
        found = [job["gpus"] if wish["gpus_per_node"] is None else wish["gpus_per_node"]] * len(counts)
    if found[0] > job["gpus"]:
        raise Refused(f"the step needs {found[0]} GPUs on a node, and the job has {job['gpus']} on each")
    return found


def _spread(total: int, nodes: int) -> list[int]:
    return [total // nodes + (at < total % nodes) for at in range(nodes)]


def _ranks(counts: list[int], is_cyclic: bool) -> list[list[int]]:
    if is_cyclic:
        return [list(range(at, sum(counts), len(counts))) for at in range(len(counts))]
    return [list(range(sum(counts[:at]), sum(counts[: at + 1]))) for at in range(len(counts))]
