"""Builds the command and the environment of a window from the job file and the lease."""

import contextlib
import os
import re
from collections.abc import Callable

from gpucoord.node_programs.common import host, job_environment, procs
from gpucoord.node_programs.common.files import MAIN, Run
from gpucoord.node_programs.common.json_types import JobFile, LeaseFile
from gpucoord.node_programs.containers.command import ContainerCommand
from gpucoord.node_programs.jobs import batch_environment, command_check, inheritance, ports, preflight, sweep_grid
from gpucoord.node_programs.supervisor import shells
from gpucoord.node_programs.supervisor.batch import batch_programs
from gpucoord.node_programs.supervisor.batch.batch_script import BatchScript
from gpucoord.node_programs.supervisor.child import Child


class CannotStart(Exception):
    """This job cannot start on this node, although other jobs could."""


def surroundings(
    run: Run, lease: LeaseFile, job: JobFile, kill_after: float
) -> tuple[list[str], str, dict[str, str], dict[str, str]]:
    """Return the job's command, and the directory, environment and granted variables of all that runs in the lease."""
    env, command, added = inheritance.environment(job, lease), job.get("command") or [], dict(lease["added"])
    params: dict[str, str] = {}
    built_in = ports.by_name(run) if ports.wanted_by(job) else {}
    added.update((f"GPU_{name.upper()}", port) for name, port in built_in.items())
    if "sweep" in job:
        index, params = sweep_grid.point(job["sweep"], lease["member"])
        added.update((sweep_grid.variable_of(name), value) for name, value in params.items())
        added["GPU_ARRAY_INDEX"] = str(index)
        built_in.update(id=str(lease["id"]), index=str(index))
    command = _fill_in(job, command, env, params, built_in)
    if job.get("restart"):
        added[procs.MARKER] = os.path.basename(run.directory)
    defaults = _for_torchrun(command, dict(lease["variables"], **added), kill_after)
    added = dict({name: value for name, value in defaults.items() if name not in env}, **added)
    added.update(job_environment.of_cpus_and_memory(lease))
    threads = {}
    if "batch" in job:  # The script sets up its own launcher and threads, as it must under Slurm.
        added = {name: value for name, value in added.items() if not name.startswith(("PET_", "NNODES", "NODE_RANK"))}
        env.setdefault("TMPDIR", "/tmp")
        added.update(batch_environment.variables(job["batch"], lease, run.key[1]))
    elif cpus := int(added.get(job_environment.CPUS, 0)):
        threads = job_environment.thread_counts(
            cpus, _processes_on_node(command, {**env, **lease["variables"], **added}), env
        )
        added[job_environment.DEFAULTS] = " ".join(f"{name}={value}" for name, value in threads.items())
    granted = dict(job_environment.together(lease["variables"], added, env), **threads)
    env.update(granted, **(job_environment.WITHOUT_GPUS if run.is_over else {}))
    # With $SSH_CLIENT and no $SHLVL, `bash -c` assumes that sshd started it, and reads ~/.bashrc.
    env["SHLVL"] = "1"
    directory = env["PWD"] = job.get("directory") or os.path.expanduser("~")
    return command, directory, env, granted


def _fill_in(
    job: JobFile, command: list[str], env: dict[str, str], params: dict[str, str], built_in: dict[str, str]
) -> list[str]:
    """Fill in the placeholders of the variables in `env`, and return the command with its own filled in."""
    places, with_params = job.get("placeholders", {}), job["sweep"]["env"] if "sweep" in job else []
    for name in env.keys() & {*with_params, *job.get("given", ())}:
        its_params = params if name in with_params else {}
        env[name] = sweep_grid.fill(env[name], its_params, sweep_grid.built_in_at(name, places, built_in))
    return [
        sweep_grid.fill(word, params, sweep_grid.built_in_at(position, places, built_in))
        for position, word in enumerate(command)
    ]


def _take_ports(run: Run, wanted: list[int]) -> None:
    for port in filter(None, wanted):
        if preflight.is_listening(port):
            raise CannotStart(f"something else already listens on its port {port}. Use --port auto, with {{port}}")
    try:
        ports.take(run, wanted)
    except ports.NoPort as error:
        raise CannotStart(str(error)) from None


def prepare(
    run: Run,
    window: str,
    lease: LeaseFile,
    job: JobFile,
    kill_after: float,
    enter_folder: Callable[[list[str], dict[str, str]], list[str]],
) -> tuple[Child, bool, BatchScript | None]:
    """Return the child, which has not been started, whether a foreground `gpu run` will connect, and its script."""
    is_job = window == MAIN and not lease["shell"]
    foreground = job.get("foreground") if is_job and not lease["rank"] else None
    if window == MAIN and (wanted := ports.wanted_by(job)):
        _take_ports(run, wanted)
    command, directory, env, granted = surroundings(run, lease, job, kill_after)
    if not foreground:
        env["TERM"] = os.environ.get("TERM", "screen")
    if is_job and not foreground:
        env.update(
            (name, value) for name, value in job_environment.NO_PAGER.items() if name not in job.get("given", ())
        )
    if is_job:
        command = enter_folder(command, env)
        directory = env["PWD"]
    in_container = None
    if is_job and "container" in job:
        has_tty = not foreground or "pipe" not in foreground["streams"]
        in_container = ContainerCommand(run, job, command, env, granted, has_tty)
        command, env = in_container.words, in_container.env
    if "umask" in job:
        os.umask(job["umask"])
    script = None
    if is_job and "batch" in job:
        _check(job, [], directory, env)
        script = None if lease["rank"] else _open_script(run, job, env)
        serve_steps = batch_programs.install(run, env, granted)
        command = [script.path, *command[1:]] if script else serve_steps
    if window == MAIN:
        _check(job, command, directory, env)
    if is_job:
        command = shells.job_command(run, command, directory, env, granted)
    else:
        env.update((name, os.environ[name]) for name in ("TMUX", "TMUX_PANE") if name in os.environ)
        shell = env["SHELL"] if os.access(env.get("SHELL", ""), os.X_OK) else host.login_shell()
        command = shells.shell_command(run, shell, env, granted, login="env" not in job)
    with contextlib.suppress(OSError):
        os.chdir(directory)  # tmux takes the pane's directory from this process

    def inherit() -> None:
        if script and not foreground:  # `srun` outside a job keeps the streams of its caller.
            script.redirect()
            env["SLURM_TASK_PID"] = str(os.getpid())
        inheritance.apply(job.get("inherits", {}), lease)

    child = Child(command, directory, env, foreground["streams"] if foreground else ["terminal"] * 3, inherit)
    child.containers.own = in_container.container if in_container else None
    if is_job:
        child.adjust_for_job(echo=not foreground or foreground["raw"])
    if foreground:
        child.resize(*foreground["size"])
    if "sweep" in job and is_job:
        run.write("params.json", sweep_grid.point(job["sweep"], lease["member"])[1])
    child.has_dev_tty = bool(foreground or not script)
    return child, bool(foreground), script


def _open_script(run: Run, job: JobFile, env: dict[str, str]) -> BatchScript:
    try:
        return BatchScript(run, job["batch"], env)
    except OSError as error:
        raise CannotStart(f"its --output, --error or --input cannot be opened ({error.strerror})") from None


def changed_code(lease: LeaseFile, job: JobFile) -> list[str]:
    if job.get("frozen") or ("code" in job and job["code"]["version"]):
        return []
    command = job["command"] or []
    changed = preflight.changed_code(job["directory"], command, os.path.getmtime(lease["job"]))
    return [name for name in changed if "batch" not in job or name != os.path.basename(command[0])]  # a script is kept


def _for_torchrun(command: list[str], granted: dict[str, str], kill_after: float) -> dict[str, str]:
    """Return defaults that torchrun's own flags override. Two jobs on one node cannot both use its usual port."""
    found = job_environment.for_torchrun(len(granted.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    found["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(int(kill_after) + 1)
    if command and not any("nnodes" in word for word in command):  # ranks on other nodes expect the usual port
        found["PET_MASTER_PORT"] = str(preflight.free_port())
    return found


def _processes_on_node(command: list[str], env: dict[str, str]) -> int:
    """Return how many processes will share the CPUs. Launchers start one for each GPU, unless given a number."""
    told = re.findall(r"--nproc[-_]per[-_]node[= ]+([0-9]{1,9})\b", " ".join(command))
    number = told[-1] if told else env.get("PET_NPROC_PER_NODE", "")
    if re.fullmatch(r"[1-9][0-9]{0,8}", number):
        return int(number)
    return len(env.get("CUDA_VISIBLE_DEVICES", "").split(","))


def _check(job: JobFile, command: list[str], directory: str, env: dict[str, str]) -> None:
    """Raise CannotStart if the job would fail here. That uses up none of its starts, so another node can be tried."""
    if job.get("restart") and "peers" not in job:  # a disk may be mounted late after a reboot, so keep trying
        return
    if not (os.path.isdir(directory) and os.access(directory, os.X_OK)):
        raise CannotStart("its directory is no longer there")
    if command and not command_check.find(command[0], directory, env):
        raise CannotStart("its command is not there, or is not executable")
