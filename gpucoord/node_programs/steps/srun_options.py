"""Reads the command line of `srun`, and the variables from which Slurm takes its defaults."""

import re
from collections.abc import Mapping

from gpucoord.node_programs.common.json_types import StepWish
from gpucoord.node_programs.jobs.slurm_notation import host_names, read_time_limit
from gpucoord.node_programs.steps import command_line

# `command_line.Option` explains how these are written.
HONOURED = """
n/ntasks= N/nodes= ntasks-per-node= tasks-per-node= ntasks-per-gpu= c/cpus-per-task= w/nodelist= x/exclude= r/relative=
m/distribution= gres= G/gpus= gpus-per-node= gpus-per-task= gpu-bind= exclusive? exact overlap O/overcommit
o/output= e/error= i/input= open-mode= l/label u/unbuffered export= D/chdir= K/kill-on-bad-exit? W/wait= t/time=
E/preserve-env J/job-name= Q/quiet mpi= jobid= h/help
"""
# These only choose among a node's cores or memory, or mean something only for a job of their own.
IGNORED = """
cpu-bind= cpu_bind= mem-bind= mem_bind= accel-bind= hint= threads-per-core= cores-per-socket= sockets-per-node=
ntasks-per-core= ntasks-per-socket= cpus-per-gpu= mem= mem-per-cpu= mem-per-gpu= gres-flags= whole s/oversubscribe
p/partition= A/account= q/qos= C/constraint= comment= propagate? v/verbose k/no-kill? X/disable-status
"""
GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")
FROM_VARIABLES = {
    "ntasks": "SLURM_NTASKS",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
    "cpus-per-task": "SRUN_CPUS_PER_TASK",
    "distribution": "SLURM_DISTRIBUTION",
    "gpu-bind": "SLURM_GPU_BIND",
    "export": "SLURM_EXPORT_ENV",
    "open-mode": "SLURM_OPEN_MODE",
    "kill-on-bad-exit": "SLURM_KILL_BAD_EXIT",
    "label": "SLURM_LABELIO",
    "unbuffered": "SLURM_UNBUFFEREDIO",
    "overlap": "SLURM_OVERLAP",
    "mpi": "SLURM_MPI_TYPE",
}


class Refused(Exception):
    """The text says what cannot be done, for the job's owner."""


class Options:
    def __init__(self, words: list[str], env: Mapping[str, str]) -> None:
        self.typed, self.command = _parse(words)
        inherited = {name: env[variable] for name, variable in FROM_VARIABLES.items() if env.get(variable)}
        if "SLURM_GPUS_PER_TASK" in env and not self.typed.keys() & set(GPU_OPTIONS):
            inherited["gpus-per-task"] = env["SLURM_GPUS_PER_TASK"]
        self._env, self.values = env, {**inherited, **self.typed}
        if self.values.get("mpi", "none") != "none":
            raise Refused("--mpi cannot be honoured, so each task would be an MPI world of its own. Use --mpi=none")
        if self.values.get("jobid", env.get("SLURM_JOB_ID")) != env.get("SLURM_JOB_ID"):
            raise Refused("--jobid must be this job's own. To run a command in another job, use `gpu exec`")
        if self.values.get("open-mode", "t")[:1].lower() not in ("a", "t"):
            raise Refused("--open-mode is append or truncate")
        self.appends = self.values.get("open-mode", "t")[0].lower() == "a"
        self.kills_on_failure = self.values.get("kill-on-bad-exit", "0") != "0"
        self.wait_s, self.time_s = self.number("wait", least=0), _seconds(self.values.get("time", "0"))

    def number(self, name: str, least: int = 1) -> int | None:
        return _number(name, self.values[name], least) if name in self.values else None

    def wish(self) -> StepWish:
        values = self.values
        first, _, last = values.get("nodes", "").partition("-")
        order = re.split("[:,]", values.get("distribution", "block"))[0].lower()
        if order not in ("block", "cyclic", "*"):
            raise Refused(f"--distribution={order} cannot be honoured: use block or cyclic")
        per_task, cpus = self._gpus("gpus-per-task"), self.number("cpus-per-task")
        per_node = self._gres() if "gres" in values else self._gpus("gpus-per-node")
        return {
            "tasks": self.number("ntasks"),
            "nodes": [_number("nodes", first), _number("nodes", last or first)] if "nodes" in values else None,
            "tasks_per_node": self.number("ntasks-per-node"),
            "required": self._hosts("nodelist"),
            "excluded": self._hosts("exclude"),
            "relative": self.number("relative", least=0),
            "is_cyclic": order == "cyclic",
            "cpus_per_task": cpus or _number("cpus-per-task", self._env.get("SLURM_CPUS_PER_TASK") or "1"),
            "needs_its_cpus": cpus is not None and "overcommit" not in values,
            "gpus": self._gpus("gpus"),
            "gpus_per_node": per_node,
            "gpus_per_task": per_task,
            "binding": self._binding(per_task),
            "overlaps": "overlap" in values,
        }

    def exported(self) -> dict[str, str]:
        """Return the variables that --export passes on."""
        items = re.findall(r"""(?:[^,"']|"[^"]*"|'[^']*')+""", self.values.get("export", "ALL"))
        has_all = any(item.upper() == "ALL" for item in items)
        env = {name: value for name, value in self._env.items() if has_all or name.startswith("SLURM") or name in items}
        for name, _, value in (item.partition("=") for item in items if "=" in item):
            env[name] = value[1:-1] if value[:1] in "\"'" and value[:1] == value[-1:] else value
        return env

    def _hosts(self, name: str) -> list[str]:
        text = self.values.get(name, "")
        try:
            if "/" in text:
                with open(text, encoding="utf-8-sig") as file:
                    text = ",".join(file.read().split())
                if not text and name == "nodelist":  # The step would otherwise run on any node.
                    raise Refused(f"--nodelist={self.values[name]} is an empty file: put the nodes' names in it")
            return host_names(text)
        except (OSError, ValueError):
            raise Refused(f"--{name}={text} is neither a list of nodes nor a file with one") from None

    def _gpus(self, name: str) -> int | None:
        """All of a job's GPUs are of one type, so a type before the number says nothing."""
        return _number(name, self.values[name].rpartition(":")[2], 0) if name in self.values else None

    def _gres(self) -> int:
        if (text := self.values["gres"]).lower() == "none":
            return 0
        if not (match := re.fullmatch(r"(?:gres[:/])?gpu(?::[^:,]+?)??(?::([0-9]{1,9}))?", text)):
            raise Refused(f"--gres={text} cannot be honoured: only GPUs can be asked for, as in --gres=gpu:2")
        return int(match[1] or 1)

    def _binding(self, per_task: int | None) -> list[int] | None:
        text = re.sub("^verbose,?", "", self.values.get("gpu-bind", ""))
        kind, _, number = text.partition(":")
        if kind in ("single", "per_task"):
            return [_number("gpu-bind", number), 1] if kind == "single" else [1, _number("gpu-bind", number)]
        if kind not in ("", "none", "closest"):
            raise Refused(f"--gpu-bind={text} cannot be honoured: use none, closest, single:N or per_task:N")
        sharing = self.number("ntasks-per-gpu")
        return None if kind == "none" else [1, per_task] if per_task else [sharing, 1] if sharing else None


def _number(name: str, text: str, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) < least:
        raise Refused(f"--{name} needs a whole number of {least} or more, and not {text!r}")
    return int(text)


def _seconds(text: str) -> int:
    try:
        return read_time_limit(text)
    except ValueError:
        raise Refused(f"--time={text} is no time: write minutes, HH:MM:SS or D-HH:MM:SS") from None


def _parse(words: list[str]) -> tuple[dict[str, str], list[str]]:
    try:
        return command_line.read(words, command_line.by_name((HONOURED + IGNORED).split()))
    except command_line.UnknownOption as option:
        raise Refused(f"{option} cannot be honoured here. `srun --help` lists the options that can") from None
    except command_line.BadOption as error:
        raise Refused(str(error)) from None


def help_text() -> str:
    def listed(specs: str) -> str:
        return re.sub(r"(?:(\w)/)?([\w-]+)[=?]?", lambda m: f"-{m[1]}/--{m[2]}" if m[1] else f"--{m[2]}", specs)

    return (
        "Usage: srun [OPTIONS] COMMAND...\nStarts tasks on the nodes of this gpucoord job.\n\n"
        f"These options work as in Slurm:{listed(HONOURED)}\nThese are accepted, and change nothing:{listed(IGNORED)}"
    )
