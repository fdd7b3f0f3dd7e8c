"""`scontrol` and `scancel` inside a batch job. What is about another job goes to the commands from `gpu shims`."""

import getopt
import math
import os
import signal
import socket
import time
from collections.abc import Mapping

from gpucoord.node_programs.common import files, wire
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.json_types import Any, JobFacts, NoReturn, SignalOrder
from gpucoord.node_programs.common.real_slurm import SHIM_MARK
from gpucoord.node_programs.jobs.batch_environment import file_name
from gpucoord.node_programs.jobs.slurm_notation import host_names, long_span, node_list
from gpucoord.node_programs.steps import channel
from gpucoord.node_programs.steps.channel import Channel
from gpucoord.node_programs.steps.srun_options import Refused


def ask(run: Run, request: dict[str, Any]) -> tuple[Channel, Any]:
    """Return the connection to the job's first node, and its answer."""
    try:
        job = channel.call_here(run)
        job.tell(request)
        answer = job.hear()
    except OSError:
        raise Refused("this command belongs to a job from `gpu sbatch`, and works only inside that job") from None
    if "problem" in answer:
        raise Refused(answer["problem"])
    return job, answer


def is_known_host(name: str) -> bool:
    try:
        return bool(socket.getaddrinfo(name, None))
    except (OSError, UnicodeError):
        return False


def scontrol(run: Run, words: list[str], env: dict[str, str]) -> int:
    flags = [word for word in words if word.startswith("-")]
    verb, what, *rest = [*(word for word in words if word not in flags), "", ""]
    verb, subject = verb.lower(), what.lower().partition("=")[0]
    target = what.partition("=")[2] or "".join(rest[:1])
    if verb == "requeue" and _is_own(what.rpartition("=")[2], env) and not any(rest):
        return _end(run, "requeued")
    if verb == "show" and subject in ("hostname", "hostnames"):
        addresses = ask(run, {})[1]["addresses"]
        lines = [_reachable(name, addresses) for name in _names(target or env.get("SLURM_JOB_NODELIST", ""))]
    elif verb == "show" and subject == "hostlist":
        lines = [node_list(_names(target))]
    elif verb == "show" and subject in ("job", "jobid", "jobs") and _is_own(target, env):
        lines = describe(ask(run, {})[1], time.time())
        lines = [" ".join(lines)] if {"-o", "--oneliner"} & set(flags) else ["\n   ".join(lines), ""]
    else:
        _hand_over("scontrol", words, env, "`show hostnames`, and `show job` and `requeue` for $SLURM_JOB_ID")
    wire.write_all(1, os.fsencode("".join(f"{line}\n" for line in lines)))
    return 0


def scancel(run: Run, words: list[str], env: dict[str, str]) -> int:
    try:
        pairs, ids = getopt.gnu_getopt(words, "s:bfQ", ["signal=", "batch", "full", "quiet"])
    except getopt.GetoptError:
        pairs, ids = [], []
    if len(ids) != 1 or not _is_own(ids[0], env):
        _hand_over("scancel", words, env, "$SLURM_JOB_ID, with --signal, --batch and --full")
    flags = {name.lstrip("-")[0]: value for name, value in pairs}
    if (number := _signal_number(flags.get("s", "KILL"))) == signal.SIGKILL:
        return _end(run, "stopped")
    order = SignalOrder(serial=0, number=number, to_steps="b" not in flags, to_script="b" in flags or "f" in flags)
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])  # With --full, this process gets it too.
    ask(run, {"order": order})
    return 0


def describe(facts: JobFacts, now: float) -> list[str]:
    """Return the lines of `scontrol show job` that scripts read."""
    env, batch, started_at, ends_at = facts["env"], facts["batch"], facts["started_at"], facts["ends_at"]
    nodes, tasks, gpus = list(facts["addresses"]), sum(batch["tasks_per_node"]), env.get("SLURM_GPUS_ON_NODE")
    index = env.get("SLURM_ARRAY_TASK_ID")
    array = f" ArrayJobId={env['SLURM_ARRAY_JOB_ID']} ArrayTaskId={index}" if index else ""
    limit = long_span(None if ends_at is None else math.ceil((ends_at - started_at) / 60) * 60)
    streams = (("StdErr", batch["error"]), ("StdIn", batch["input"]), ("StdOut", batch["output"]))
    return [
        f"JobId={env['SLURM_JOB_ID']}{array} JobName={batch['name']}",
        f"UserId={env['SLURM_JOB_USER']}({env['SLURM_JOB_UID']})",
        "JobState=RUNNING Reason=None",
        f"Requeue={batch['requeue']:d} Restarts={env.get('SLURM_RESTART_COUNT', 0)} BatchFlag=1",
        f"RunTime={long_span(round(now - started_at))} TimeLimit={limit} TimeMin=N/A",
        f"StartTime={_moment(started_at)} EndTime={'Unknown' if ends_at is None else _moment(ends_at)} Deadline=N/A",
        f"Partition={env.get('SLURM_JOB_PARTITION')}",
        f"NodeList={node_list(nodes)}",
        f"BatchHost={nodes[0]}",
        f"NumNodes={len(nodes)} NumCPUs={batch['cpus_per_node'] * len(nodes)} NumTasks={tasks} "
        f"CPUs/Task={env.get('SLURM_CPUS_PER_TASK', 1)}",
        f"Command={os.path.normpath(facts['command'])}",
        f"WorkDir={env['PWD']}",
        *(f"{name}={os.path.join(env['PWD'], file_name(pattern, env))}" for name, pattern in streams),
        *([f"TresPerNode=gres:gpu:{gpus}"] if gpus else []),
    ]


def _moment(at: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(at))


def _names(text: str) -> list[str]:
    try:
        return host_names(text)
    except ValueError:
        raise Refused(f"{text} is no list of nodes: write one like gpu[1-3],other") from None


def _reachable(name: str, addresses: Mapping[str, str]) -> str:
    """Scripts connect to these names, and a node's name in the config may mean something only to ssh."""
    address = addresses.get(name, channel.LOOPBACK)
    return name if address == channel.LOOPBACK or is_known_host(name) else address


def _is_own(job_id: str, env: Mapping[str, str]) -> bool:
    return job_id in (env.get("SLURM_JOB_ID"), f"{env.get('SLURM_ARRAY_JOB_ID')}_{env.get('SLURM_ARRAY_TASK_ID')}")


def _signal_number(text: str) -> int:
    name = text.upper() if text.upper().startswith("SIG") else f"SIG{text.upper()}"
    if text.isdecimal() and 0 < int(text) <= files.MOST_SIGNAL:
        return int(text)
    if name not in signal.Signals.__members__:
        raise Refused(f"{text} is no signal: give a name such as USR1, or a number")
    return signal.Signals[name]


def _end(run: Run, outcome: str) -> int:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The stop reaches this process too, and its caller must see success.
    ask(run, {"end": outcome})
    return 0


def _hand_over(program: str, words: list[str], env: dict[str, str], known: str) -> NoReturn:
    """A real Slurm's command is never run, because it would take our ids for those of its own jobs."""
    for folder in env.get("PATH", "").split(":"):
        path = os.path.join(folder, program)
        if os.path.isfile(path) and os.access(path, os.R_OK | os.X_OK):
            with open(path, "rb") as file:
                head = file.read(1024)
            is_of_a_job = os.path.exists(os.path.join(folder, os.pardir, "lease.json"))
            if SHIM_MARK.encode() in head.splitlines() and not is_of_a_job:
                os.execve(path, [program, *words], env)
    raise Refused(
        f"inside a job, {program} knows only {known}. For more, run `gpu shims DIR` on this node, and put DIR on PATH"
    )
