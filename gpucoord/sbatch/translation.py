"""From a script and its options to a request for the coordinator, and a job for the nodes."""

from __future__ import annotations

import os
import re
import socket
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from gpucoord.client.submit import job_name
from gpucoord.client.submit.job import Job
from gpucoord.client.submit.sweep_flags import Sweep, read_sweep
from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import commas, excerpt
from gpucoord.model.request import Kind, Request
from gpucoord.model.sweep import numbers, ranges
from gpucoord.node_programs.common.job_environment import OF_EVERY_LEASE
from gpucoord.node_programs.jobs.batch_environment import MODULE_FIX
from gpucoord.node_programs.jobs.slurm_notation import repeated
from gpucoord.sbatch import dependencies, options, values
from gpucoord.sbatch.layout import Layout, NodeSize, Wishes, lay_out
from gpucoord.sbatch.numbered_gpus import with_gpus_as_numbered
from gpucoord.sbatch.options import Settings, refusal
from gpucoord.sbatch.script import Script
from gpucoord.text import describe

if TYPE_CHECKING:
    from gpucoord.api.cluster import Status
    from gpucoord.node_programs.common.json_types import Batch

# Slurm repeats these options in variables, as they were written.
ECHOED = {
    "SLURM_GPUS": "gpus",
    "SLURM_GPUS_PER_NODE": "gpus-per-node",
    "SLURM_GPUS_PER_TASK": "gpus-per-task",
    "SLURM_CPUS_PER_TASK": "cpus-per-task",
    "SLURM_CPUS_PER_GPU": "cpus-per-gpu",
    "SLURM_NTASKS_PER_NODE": "ntasks-per-node",
    "SLURM_NTASKS_PER_GPU": "ntasks-per-gpu",
    "SLURM_NTASKS_PER_CORE": "ntasks-per-core",
    "SLURM_NTASKS_PER_SOCKET": "ntasks-per-socket",
    "SLURM_THREADS_PER_CORE": "threads-per-core",
    "SLURM_GPU_BIND": "gpu-bind",
    "SLURM_DISTRIBUTION": "distribution",
    "SLURM_EXPORT_ENV": "export",
    "SLURM_JOB_DEPENDENCY": "dependency",
    "SLURM_JOB_PARTITION": "partition",
    "SLURM_JOB_ACCOUNT": "account",
    "SLURM_JOB_QOS": "qos",
}
MEMORY = {"mem": "SLURM_MEM_PER_NODE", "mem-per-cpu": "SLURM_MEM_PER_CPU", "mem-per-gpu": "SLURM_MEM_PER_GPU"}
LOADS_A_MODULE = r"(?m)^[^#\n]*\bmodule +(load|add) |^\s*ml +\w"
OF_MODULES = ("MODULESHOME", "MODULEPATH", "LMOD_CMD", "BASH_FUNC_module%%")
CLUSTER = "gpucoord"


class Translation(NamedTuple):
    request: Request
    job: Job
    remarks: list[str]  # for the user, one line each
    misfit: str | None  # as in `Layout`


def translate(script: Script, status: Status, env: Mapping[str, str]) -> Translation:
    settings = script.settings
    remarks = _remarks(script, env)
    nodes = [NodeSize.of(node) for node in status["nodes"]]
    layout, of_numbers = with_gpus_as_numbered(
        script.text, settings.get("chdir") or ".", env, lay_out(settings, nodes), nodes
    )
    remarks += filter(None, (of_numbers, _of_missing_gpus(script, layout)))
    _refuse_values(settings, layout)
    name = settings.get("job-name") or script.default_name
    sweep = read_sweep(settings["array"], (), {}) if settings.get("array") else None
    time_s = values.time_limit_s(settings.get("time", "0"))
    awaited = dependencies.read(settings.get("dependency", ""), _namesakes(name, status), env)
    request = Request(
        Kind.JOB,
        layout.needs,
        on=layout.on,
        time_s=time_s,
        strict=time_s is not None,
        name=name,
        fingerprint=0 if settings.get("job-name") else _fingerprint(script),
        note=settings.get("comment") or None,
        project=settings.get("project"),
        rendezvous=layout.needs.node_count > 1,
        members=sweep.members if sweep else None,
        at_once=(sweep.at_once or None) if sweep else None,
        after=awaited.after,
        after_any=awaited.after_any,
        after_failure=awaited.after_failure,
        not_before=values.begin_at(settings["begin"], time.time()) if "begin" in settings else None,
        is_batch=True,
        requeue="no-requeue" not in settings,
    )
    export, exported = _read_export(settings.get("export", "ALL"), env)
    output = settings.get("output") or ("slurm-%A_%a.out" if sweep else "slurm-%j.out")
    batch: Batch = {
        "script": script.text,
        "name": name,
        "submit_dir": Job().directory or "/",
        "tasks_per_node": layout.tasks_per_node,
        "cpus_per_node": layout.cpus_per_node,
        "input": _path(settings.get("input") or os.devnull),
        "output": _path(output),
        "error": _path(settings.get("error") or output),
        "append": settings.get("open-mode", "t").lower().startswith("a"),
        "export": export,
        "signal": values.warning_signal(settings["signal"]) if "signal" in settings else None,
        "requeue": request.requeue,
        "variables": _variables(settings, layout) | (_array_variables(sweep) if sweep else {}),
    }
    # As under Slurm, only the script is kept as it was submitted. Scripts name their folders by absolute paths, and
    # launchers exchange files with their jobs, so a copy of the code would not be what either expects.
    job = Job(
        script.command,
        settings.get("chdir") or None,
        exported,
        code_mode="live",
        batch=batch,
        anywhere="anywhere" in settings,
        has_named_nodes="nodelist" in settings,
        sweep=sweep.for_nodes if sweep else None,
    )
    return Translation(request, job, remarks, layout.misfit)


def _remarks(script: Script, env: Mapping[str, str]) -> list[str]:
    ignored, remarks = options.ignored_among(script.settings), []
    if script.settings.get("exclusive") in ("user", "mcs", "topo"):
        ignored.append(f"--exclusive={script.settings['exclusive']}")
    if ignored:
        remarks.append(f"{commas(ignored)} {'has' if len(ignored) == 1 else 'have'} no meaning here: ignored")
    if script.unread_line:
        remarks.append(
            f"as in Slurm, #SBATCH lines after the first command are not read: move line {script.unread_line} up"
        )
    if re.search(LOADS_A_MODULE, script.text) and env.keys().isdisjoint(OF_MODULES):
        remarks.append(f"the script has `module load`, and this machine seems to have no modules. {MODULE_FIX}")
    return remarks


def _of_missing_gpus(script: Script, layout: Layout) -> str | None:
    """At some sites, a partition or a constraint brings a GPU with it."""
    settings = script.settings
    hints = "gpu" in settings.get("partition", "").lower() or "constraint" in settings
    if layout.needs.gpus or not (hints or re.search(r"(?m)^[ \t]+#SBATCH.*(--gres|--gpus|-G)", script.text)):
        return None
    return "this job gets no GPU. For one, put `#SBATCH --gres=gpu:1` at the very start of a line"


def _refuse_values(settings: Settings, layout: Layout) -> None:
    across_nodes = re.split("[:,]", settings.get("distribution", "block"))[0]
    if across_nodes not in ("block", "*") and 1 < layout.needs.node_count < sum(layout.tasks_per_node):
        raise refusal(f"--distribution={excerpt(settings['distribution'])}", "tasks are laid out in blocks. Use block")
    if settings.get("open-mode", "t")[:1].lower() not in ("a", "t"):
        raise values.bad_value("open-mode", settings["open-mode"], "append or truncate")
    if settings.get("exclusive", "") not in ("", "exclusive", "oversubscribe", "user", "mcs", "topo"):
        raise values.bad_value("exclusive", settings["exclusive"], "--exclusive alone")


def _fingerprint(script: Script) -> int:
    """Jobs from --wrap or from standard input all have one name, whatever they run."""
    if script.default_name not in ("wrap", "sbatch"):
        return 0
    return job_name.fingerprint(["sh", "-c", re.sub(r"(?m)^#.*", "", script.text).strip()])


def _namesakes(name: str, status: Status) -> list[str]:
    mine = (lease for lease in status["leases"] if describe.is_owned_by(lease, status["you"]))
    return [it["id"] for it in mine if it["name"] == name and it["kind"] == Kind.JOB and not it["member_of"]]


def _path(pattern: str) -> str:
    return os.devnull if pattern.lower() == "none" else pattern


def _read_export(text: str, env: Mapping[str, str]) -> tuple[Literal["all", "login", "nothing"], dict[str, str]]:
    """Return which variables the job starts from, and those that it gets on top."""
    items = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text)
    modes = {item.upper() for item in items} & {"ALL", "NONE", "NIL"}
    exported = {}
    for item in (item for item in items if item.upper() not in modes):
        name, equals, value = item.partition("=")
        if not name:
            raise values.bad_value("export", text, "ALL,NAME=VALUE")
        if equals and name in OF_EVERY_LEASE:
            raise BadRequest(f"the lease sets {name}: leave it out of --export")
        if equals or name in env:
            exported[name] = value if equals else env[name]
    return "all" if "ALL" in modes else "nothing" if "NIL" in modes else "login", exported


def _variables(settings: Settings, layout: Layout) -> dict[str, str]:
    """Return the variables that follow from the options. The node adds those that depend on where the job runs."""
    found = {
        "SLURM_SUBMIT_HOST": socket.gethostname(),
        "SLURM_JOB_PARTITION": values.PARTITION,
        "SLURM_CLUSTER_NAME": CLUSTER,
    }
    found |= {variable: settings[name] for variable, name in ECHOED.items() if settings.get(name)}
    wishes = Wishes(settings)
    found |= {MEMORY[name]: str(mib) for name, mib in wishes.memory.items() if mib}
    given = settings.keys()
    if given & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"} or given >= {"gpus", "gpus-per-task"}:
        found["SLURM_NTASKS"] = found["SLURM_NPROCS"] = str(sum(layout.tasks_per_node))
        found["SLURM_TASKS_PER_NODE"] = repeated(layout.tasks_per_node)
    else:  # Slurm then gives the number of tasks that the CPUs would hold.
        most = layout.cpus_per_node // wishes.counts.get("cpus-per-task", 1)
        found["SLURM_TASKS_PER_NODE"] = repeated([most] * layout.needs.node_count)
    return found


def _array_variables(sweep: Sweep) -> dict[str, str]:
    indexes, parts = numbers(sweep.members), ranges(sweep.members)
    facts = {
        "COUNT": len(indexes),
        "MIN": min(indexes),
        "MAX": max(indexes),
        "STEP": parts[0].step if len(parts) == 1 else 1,
    }
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in facts.items()}
