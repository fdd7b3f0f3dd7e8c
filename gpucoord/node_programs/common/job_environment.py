"""The environment variables that a lease sets. The coordinator gives only values, and each value is checked."""

import re
from collections.abc import Mapping

from gpucoord.node_programs.common.json_types import LeaseFile

OF_EVERY_LEASE = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "GPU_LEASE_ID")
ADDED = "GPU_LEASE_VARIABLES"  # lists the variables that only some leases set, so that a nested lease drops them
DEFAULTS = "GPU_LEASE_DEFAULTS"  # lists NAME=VALUE for the variables that the user may set in another way
CPUS, RAM = "GPU_LEASE_CPUS", "GPU_LEASE_RAM_MIB"
OPENMP, NUMEXPR, MOST_NUMEXPR_THREADS = "OMP_NUM_THREADS", "NUMEXPR_NUM_THREADS", 64
THREAD_COUNTS = (OPENMP, "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", NUMEXPR)
TORCH, JAX, NEWER_JAX = "PYTORCH_ALLOC_CONF", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
OLDER_TORCH = "PYTORCH_CUDA_ALLOC_CONF"
# With these, Lightning and JAX expect Slurm to start a process for each GPU, and a lease has one on each node.
SLURM_TASK_COUNTS = ("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_NPROCS")
CONTEXT_MIB = 768  # the memory that CUDA itself takes in each process, on top of a framework's limit
WITHOUT_GPUS = {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "none"}
NO_PAGER = {f"{name}PAGER": "cat" for name in ("", "GIT_", "MAN", "SYSTEMD_", "GH_", "AWS_", "BAT_", "PSQL_")}

# These describe the terminal or the login that the command was typed in, not the job.
OF_THE_TERMINAL = ("TMUX", "TMUX_PANE", "OLDPWD", "SHLVL", "_", "SSH_TTY")
# These are wrong on any other machine, so the node's own values are used.
OF_THE_MACHINE = (
    *("HOME", "USER", "LOGNAME", "HOSTNAME", "DISPLAY", "XAUTHORITY", "TMUX_TMPDIR", "KRB5CCNAME"),
    *("XDG_RUNTIME_DIR", "XDG_STATE_HOME", "XDG_SESSION_ID", "DBUS_SESSION_BUS_ADDRESS", "GPUCOORD_CLUSTER"),
    *("SSH_AUTH_SOCK", "SSH_AGENT_PID", "SSH_CLIENT", "SSH_CONNECTION", "GPUCOORD_NOTICES"),
)


def of_lease(label: str, indexes: list[int] | None, uuids: list[str]) -> dict[str, str]:
    """Return the variables that every lease has. Without indexes, CUDA gets UUIDs, which some frameworks reject."""
    if not all(re.fullmatch(r"GPU-[\w-]+|MIG-[\w-]+(/\d+/\d+)?", uuid, re.ASCII) for uuid in uuids):
        raise ValueError("malformed GPU UUID")
    if indexes and not uuids:
        raise ValueError("malformed GPU index")
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(uuids if indexes is None else (f"{index:d}" for index in indexes)),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "NVIDIA_VISIBLE_DEVICES": ",".join(uuids) or "none",
        "GPU_LEASE_ID": label,
    }


def of_share(mib: int, total_mib: int) -> dict[str, str]:
    if not 0 < mib <= total_mib:
        raise ValueError("malformed share")
    usable = max(mib - CONTEXT_MIB, (mib + 1) // 2)
    fraction = f"{max(1, usable * 10**4 // total_mib) / 10**4:.4f}"
    return {
        "GPU_MEMORY_MIB": f"{mib:d}",
        "GPU_MEMORY_FRACTION": fraction,
        # PYTORCH_CUDA_ALLOC_CONF is not used, because PyTorch before 2.10 fails on an unknown option there.
        TORCH: f"per_process_memory_fraction:{fraction}",
        JAX: fraction,
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "TF_PER_DEVICE_MEMORY_LIMIT_MB": f"{usable:d}",
        "CUPY_GPU_MEMORY_LIMIT": f"{usable * 2**20:d}",
    }


def of_cpus_and_memory(lease: LeaseFile) -> dict[str, str]:
    numbers = {CPUS: lease.get("cpu_count") or len(lease.get("cpus", ())), RAM: lease.get("memory_mib")}
    return {name: f"{number:d}" for name, number in numbers.items() if number}


def thread_counts(cpus: int, processes: int, env: Mapping[str, str]) -> dict[str, str]:
    """Return the thread counts that the user has not set in `env`, for each of the processes that share the CPUs."""
    if env.get(OPENMP):  # The other libraries follow this variable, but their own would override it.
        return {}
    each = max(1, cpus // processes)
    counts = {**dict.fromkeys(THREAD_COUNTS, each), NUMEXPR: min(each, MOST_NUMEXPR_THREADS)}
    return {name: str(number) for name, number in counts.items() if not env.get(name)}


def share_problem(env: Mapping[str, str]) -> str | None:
    """Return why PyTorch would ignore a share's memory limit, or None.

    If the old variable is set, even to nothing, PyTorch reads only that one. We can neither add our option to the old
    variable nor move the user's options to the new one, because either would break PyTorch before 2.10.
    """
    if OLDER_TORCH not in env or "per_process_memory_fraction" in env[OLDER_TORCH]:
        return None
    return (
        f"{OLDER_TORCH} is set, so PyTorch would ignore the limit of a --share. For PyTorch 2.10 or later, rename it: "
        f'export {TORCH}="${OLDER_TORCH}"; unset {OLDER_TORCH}. For an older one, unset it, and set it in the script'
    )


def of_rank(rank: int, nodes: int, gpus: int, address: str, port: int) -> dict[str, str]:
    if not 1024 <= port <= 65535:
        raise ValueError("malformed port")
    plain = {"MASTER_ADDR": address, "MASTER_PORT": f"{port:d}", "NNODES": str(nodes), "NODE_RANK": str(rank)}
    return dict(plain, **for_torchrun(gpus), **{f"PET_{name}": value for name, value in plain.items()})


def for_torchrun(gpus: int) -> dict[str, str]:
    """Only torchrun reads PET_ variables, so Lightning and accelerate still launch their own processes."""
    return {"PET_NPROC_PER_NODE": str(max(gpus, 1))}


def together(usual: dict[str, str], added: dict[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """Combine a lease's variables for use in `env`. Keep the user's PyTorch options, and set only one JAX name.

    JAX refuses to start if both of its names are set.
    """
    added = dict(added)
    if TORCH in added:
        theirs = [each for each in env.get(TORCH, "").split(",") if each and "per_process_memory" not in each]
        added[TORCH] = ",".join([*theirs, added[TORCH]])
    if JAX in added and env.get(NEWER_JAX):
        added[NEWER_JAX] = added.pop(JAX)
    return {**usual, **added, ADDED: " ".join(added)} if added else dict(usual)


def without_a_lease(env: Mapping[str, str]) -> dict[str, str]:
    added = {ADDED, *env.get(ADDED, "").split()}
    return {name: value for name, value in without_defaults(env).items() if name not in added}


def without_defaults(env: Mapping[str, str]) -> dict[str, str]:
    """Leave out the variables that a lease has only suggested, unless the user has changed them."""
    defaults = env.get(DEFAULTS, "").split()
    return {name: value for name, value in env.items() if f"{name}={value}" not in defaults}
