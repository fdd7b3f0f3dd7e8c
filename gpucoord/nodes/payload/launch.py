"""From a job file and a grant to the command that a window runs."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from . import grid, host, preflight, procs, shellrc, variables
from .child import Child
from .files import MAIN, Run


def prepare(run: Run, window: str, lease: dict[str, Any], job: dict[str, Any]) -> tuple[Child, bool]:
    """The child, yet to be started, and whether a `gpu run` stays with it."""
    is_job = window == MAIN and not lease["shell"]
    foreground = job.get("foreground") if is_job and not lease.get("rank") else None
    env, command, added = dict(job.get("env", os.environ)), job.get("command") or [], dict(lease.get("added", {}))
    if "sweep" in job:
        index, values = grid.point(job["sweep"], lease["member"])
        added.update({grid.variable_of(name): value for name, value in values.items()}, GPU_ARRAY_INDEX=str(index))
        command = grid.fill(command, values)
        env.update((name, grid.fill([env[name]], values)[0]) for name in job["sweep"]["env"] if name in env)
    if job.get("restart"):
        added[procs.MARKER] = os.path.basename(run.directory)
    granted = variables.together(lease["variables"], added, env)
    env.update(granted, **(shellrc.WITHOUT_GPUS if run.is_over else {}))
    if not foreground:
        env["TERM"] = os.environ.get("TERM", "screen")
    directory = env["PWD"] = job.get("directory") or os.path.expanduser("~")
    if window == MAIN:
        _check(job, command, directory, env)
    if not is_job:
        env.update((name, os.environ[name]) for name in ("TMUX", "TMUX_PANE") if name in os.environ)
        shell = env["SHELL"] if os.access(env.get("SHELL", ""), os.X_OK) else host.login_shell()
        command = shellrc.shell_command(run, shell, env, granted, login="env" not in job)
    if "umask" in job:
        os.umask(job["umask"])
    with contextlib.suppress(OSError):
        os.chdir(directory)  # where tmux thinks the pane is
    child = Child(command, directory, env, foreground["streams"] if foreground else ["terminal"] * 3)
    if is_job:
        child.adjust_for_job(echo=not foreground or foreground["raw"])
    if foreground:
        child.resize(*foreground["size"])
    if "sweep" in job and is_job:
        run.write("params.json", values)
    return child, bool(foreground)


def changed_code(lease: dict[str, Any], job: dict[str, Any]) -> str | None:
    if job.get("frozen"):
        return None
    return preflight.changed_code(job["directory"], job["command"], os.path.getmtime(lease["job"]))


def _check(job: dict[str, Any], command: list[str], directory: str, env: dict[str, str]) -> None:
    """A rank must know now that it can start. Any other job finds out by trying."""
    if "port" in job and preflight.is_listening(job["port"]):
        raise OSError(f"something else already listens on its node's port {job['port']}. Choose another --port")
    if "peers" in job and not os.path.isdir(directory):
        raise OSError(f"there is no directory {directory} to enter")
    problem = "peers" in job and command and preflight.command_problem(command[0], directory, env)
    if problem:
        raise OSError(problem)
