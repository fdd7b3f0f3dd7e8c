"""What a client does on a node with the user's own access: leave a job file, read a log, find a session."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import select
import shutil
import socket
import subprocess
import threading
import time
from typing import Any

from . import files, grid, host, preflight, procs, recipes, wire
from .files import MAIN, Run
from .joblog import LogReader

# These describe the terminal or the login that the command was typed in, not the job.
OF_THE_TERMINAL = ("TMUX", "TMUX_PANE", "OLDPWD", "SHLVL", "_", "SSH_TTY")
# These are wrong on any other machine, so the node's own values are used.
OF_THE_MACHINE = (
    *("HOME", "USER", "LOGNAME", "HOSTNAME", "DISPLAY", "XAUTHORITY", "TMUX_TMPDIR", "KRB5CCNAME"),
    *("XDG_RUNTIME_DIR", "XDG_STATE_HOME", "XDG_SESSION_ID", "DBUS_SESSION_BUS_ADDRESS", "GPUCOORD_CLUSTER"),
    *("SSH_AUTH_SOCK", "SSH_AGENT_PID", "SSH_CLIENT", "SSH_CONNECTION", "GPUCOORD_NOTICES"),
)
KEPT = ("command", "umask", "foreground", "starts", "restart", "sweep", "nodes", "peers", "port", "frozen")


def stage(token: str, node: str, job: dict[str, Any], proof: Any, otherwise: str, dry_run: bool) -> dict[str, Any]:
    """Check that the job can run here, and write its file.

    `proof` shows that its directory is the client's own; None if the client is on this node. Without that,
    `otherwise` says what to do: "refuse", take the "path" as it is, or use the "login" environment in
    `job["chdir"]` or the home.
    """
    if "again" in job:
        return _stage_again(token, node, job, dry_run)
    directory, env = job["directory"], job["env"]
    shared = bool(directory) and _is_same_directory(directory, proof)
    if not shared and otherwise == "refuse":
        return {"problem": "it does not share this directory", "unshared": True}
    if not shared and otherwise == "login":
        directory = os.path.join(os.path.expanduser("~"), os.path.expanduser(job["chdir"] or ""))
        directory, env = os.path.normpath(directory), _login_environment()
        env.update((name, value) for name, value in job["env"].items() if name in ("TERM", "GPU_USER"))
    elif proof is not None:
        env = {name: value for name, value in env.items() if name not in OF_THE_MACHINE}
        env.update((name, os.environ[name]) for name in OF_THE_MACHINE if name in os.environ)
    env = dict({name: value for name, value in env.items() if name not in OF_THE_TERMINAL}, **job["extra_env"])
    if job["account"] not in (None, host.user_name(os.getuid())):  # others may share this login
        env["GPU_USER"] = env.get("GPU_USER") or job["account"]

    kept = {key: job[key] for key in KEPT if key in job}
    kept.update(directory=directory, env=env, user=job["env"].get("GPU_USER"))
    return _leave(token, node, kept, job.get("awaits", False), dry_run) or {"directory": directory, "shared": shared}


def _stage_again(token: str, node: str, job: dict[str, Any], dry_run: bool) -> dict[str, Any]:
    """As it was left here for an earlier lease, whatever the client's own directory and environment are now."""
    again = job["again"]
    kept, missing = recipes.revive(files.job_path(again["token"], node), dict(os.environ, **job["env"]))
    if kept is None:
        return {"problem": "its command is no longer kept: submit it afresh with `gpu run`"}
    kept.update((key, job[key]) for key in ("foreground", "peers") if key in job)
    kept["env"].update(job["extra_env"])
    if "sweep" in kept:
        kept["sweep"]["members"] = again["members"]
    missing = [name for name in missing if name not in job["extra_env"] and name not in OF_THE_MACHINE]
    return _leave(token, node, kept, job["awaits"], dry_run) or {
        "directory": kept["directory"],
        "shared": True,
        "missing": missing,
    }


def _leave(token: str, node: str, job: dict[str, Any], awaits: bool, dry_run: bool) -> dict[str, Any] | None:
    """Returns a problem, if there is one. A job that `awaits` another may get its program from that."""
    directory, program = job["directory"], job["command"] and job["command"][0]
    if not os.path.isdir(directory) or not os.access(directory, os.X_OK):
        return {"problem": f"there is no directory {directory} to enter"}
    is_to_come = program and ((awaits and "/" in program) or ("sweep" in job and grid.PLACEHOLDER.search(program)))
    problem = program and not is_to_come and preflight.command_problem(program, directory, job["env"])
    if problem:
        return {"problem": problem}
    if not dry_run:
        path = files.job_path(token, node)
        files.make_private_dir(os.path.dirname(path))
        files.write(path, json.dumps(job))
    return None


def _is_same_directory(directory: str, proof: Any) -> bool:
    try:
        # Opening it makes an NFS client ask the server again.
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return False
    try:
        if proof is None:
            return True
        if "marker" in proof:
            return os.path.lexists(os.path.join(directory, proof["marker"]))
        stat = os.fstat(fd)
        return bool([stat.st_ino, stat.st_ctime_ns] == proof["stat"])
    finally:
        os.close(fd)


def _login_environment() -> dict[str, str]:
    shell, marker = host.login_shell(), "GPUCOORD-ENVIRONMENT"
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        output = subprocess.run(
            ["-" + os.path.basename(shell), "-c", f"echo {marker}; exec env -0"],
            executable=shell,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=15,
        ).stdout
        pairs = (entry.partition("=") for entry in os.fsdecode(output).partition(marker + "\n")[2].split("\0"))
        return {name: value for name, equals, value in pairs if equals} or dict(os.environ)
    return dict(os.environ)


def discard(token: str, node: str) -> dict[str, Any]:
    files.remove(files.job_path(token, node))
    return {}


def interrupt(token: str, node: str, attempt: int, signal: int) -> dict[str, Any]:
    Run.of(token, node, attempt).ask_to_stop("stopped", signal)
    return {}


def find(node: str, lease: str | None) -> dict[str, Any]:
    """With no coordinator to ask: the runs of this lease, or with None of any, that have left a log."""
    runs = []
    for path in glob.glob(os.path.join(glob.escape(host.state_dir()), "runs", "*", f"{MAIN}.log")):
        run = Run(os.path.dirname(path))
        record = run.read("lease.json")
        if record and lease in (None, str(record["id"])):
            token, its_node, attempt = run.key
            is_here = record.get("host") in (None, socket.gethostname())
            found = {"id": record["id"], "shell": record["shell"], "user": record.get("user"), "is_here": is_here}
            found["rank"] = record.get("rank", 0)
            found.update(token=token, node=its_node, attempt=attempt, at=os.path.getmtime(run.path("lease.json")))
            runs.append(dict(found, is_live=is_here and not run.is_over and bool(run.live_windows())))
    return {"runs": runs}


def locate(token: str, node: str, attempt: int) -> dict[str, Any]:
    """The session by its id, since people rename theirs."""
    run, tmux = Run.of(token, node, attempt), shutil.which("tmux") or "tmux"
    for window in run.live_windows():
        path, server, number = (run.read(f"{window}.window")["tmux"] or ",,").rsplit(",", 2)
        question = [tmux, "-S", path, "list-sessions", "-F", "#{pid} #{session_id}"]
        if f"{server} ${number}" in subprocess.run(question, capture_output=True, text=True).stdout.splitlines():
            return {"tmux": tmux, "socket": path, "session": f"${number}"}
    return {}


def programs(token: str, node: str, attempt: int, asker: int) -> dict[str, Any]:
    """What stopping the lease would stop, besides idle shells and the `gpu` command that asks."""
    run = Run.of(token, node, attempt)
    names = []
    for window in run.live_windows():
        supervisor = int(run.read(f"{window}.window")["process"].split(":")[1])
        found = procs.descendants(supervisor, spare=lambda stat: stat.pid == asker or stat.name == procs.COORDINATOR)
        names += [stat.name for stat in found if stat.name != procs.SUPERVISOR and not stat.is_interactive_shell]
    return {"names": names}


def params(token: str, node: str, attempt: int) -> dict[str, Any]:
    return {"params": Run.of(token, node, attempt).read("params.json") or {}}


def other_windows(token: str, node: str, attempt: int) -> dict[str, Any]:
    """In the order they were opened."""
    run = Run.of(token, node, attempt)
    names = set(run.windows()) - {MAIN}
    return {"names": sorted(names, key=lambda name: os.path.getmtime(run.path(f"{name}.window")))}


def output(
    token: str, node: str, attempt: int, window: str, offset: int, follow: bool, drive: bool
) -> dict[str, Any] | None:
    """Send the log as frames, then an EXIT frame. With `drive`, frames from the client go to the job."""
    run = Run.of(token, node, attempt)
    log = LogReader(run, window, offset)
    line = run.connect(window) if follow else None
    if line:
        with contextlib.suppress(OSError):
            line.sendall(wire.frame(wire.FOLLOW, b"drive" if drive else b""))
    wire.send(params=run.read("params.json"))
    threading.Thread(target=_forward_input, args=(line,), daemon=True).start()
    while True:
        goes_on = follow and run.is_live(window)
        for stream, data in log.new_output():
            wire.write_all(1, wire.frame(stream, data))
        if not goes_on:
            wire.write_all(1, wire.frame(wire.EXIT, json.dumps(run.read(f"{window}.exit") or {}).encode()))
            return None
        if select.select([line] if line else [], [], [], 1)[0] and line:
            with contextlib.suppress(OSError):
                if line.recv(65536):
                    continue
            line = None


def _forward_input(line: socket.socket | None) -> None:
    for chunk in iter(lambda: os.read(0, 65536), b""):
        if line:
            with contextlib.suppress(OSError):
                line.sendall(chunk)
    os._exit(0)  # the client is gone


def _has_begun(token: str, node: str, attempt: int) -> bool:
    return Run.of(token, node, attempt).has(f"{MAIN}.window")


def main(verb: str, args: dict[str, Any], state_home: str | None) -> None:
    # Slurm calls a job running a moment before its supervisor is.
    deadline = time.monotonic() + args.pop("patience", 0)
    while time.monotonic() < deadline and not _has_begun(args["token"], args["node"], args["attempt"]):
        time.sleep(0.05)
    verbs = (stage, discard, interrupt, find, locate, programs, params, other_windows, output)
    wire.run_errand(verbs, verb, args, state_home)
