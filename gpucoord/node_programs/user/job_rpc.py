"""The verbs that a client runs on a node as the user, such as writing a job file or reading a log."""

import _thread
import contextlib
import json
import os
import select
import socket
import time

from gpucoord.node_programs.common import commands, files, json_types, procs, wire
from gpucoord.node_programs.common.files import MAIN, Run
from gpucoord.node_programs.common.json_types import Any
from gpucoord.node_programs.jobs import joblog, ports
from gpucoord.node_programs.jobs.joblog import LogReader
from gpucoord.node_programs.jobs.starting import tmux_server
from gpucoord.node_programs.project import provenance
from gpucoord.node_programs.user.staging import stage

TMUX_ANSWER_S = 20


def discard(token: str, node: str) -> json_types.Done:
    files.remove_job_file(token, node)
    return {}


def interrupt(token: str, node: str, attempt: int, signal: int) -> json_types.Done:
    _run(token, node, attempt).ask_to_stop("stopped", signal)
    return {}


def find(node: str, lease: str | None) -> json_types.LoggedRuns:
    """Return the runs of a lease that have a log, or those of all leases. This works without a coordinator."""
    runs = [(run, run.lease()) for run in files.all_runs() if run.has(f"{MAIN}.log")]
    return {"runs": [_describe(run, record) for run, record in runs if record and lease in (None, str(record["id"]))]}


def _describe(run: Run, record: json_types.LeaseFile) -> json_types.LoggedRun:
    token, node, attempt = run.key
    is_here = record["host"] == socket.gethostname()
    return {
        "id": record["id"],
        "token": token,
        "node": node,
        "attempt": attempt,
        "rank": record["rank"],
        "shell": record["shell"],
        "user": record.get("user"),
        "at": os.path.getmtime(run.path("lease.json")),
        "is_here": is_here,
        "is_live": is_here and not run.is_over and bool(run.live_windows()),
    }


def locate(token: str, node: str, attempt: int) -> json_types.TmuxSession:
    """Return the lease's tmux session, or {}. The session is given by its id, because people rename sessions."""
    run = _run(token, node, attempt)
    for window in run.live_windows():
        first_path, server, number = (run.window(window)["tmux"] or ",,").rsplit(",", 2)
        if server and (path := tmux_server.socket_of(int(server), first_path)):
            tmux = tmux_server.program_of(int(server))
            question = [tmux, "-S", path, "list-sessions", "-F", "#{session_id}"]
            if f"${number}" in commands.output_of(question, TMUX_ANSWER_S).decode().splitlines():
                return {"tmux": tmux, "socket": path, "server": server, "session": f"${number}"}
    return {}


def programs(token: str, node: str, attempt: int, asker: int) -> json_types.Names:
    """Return the programs that a stop would end, except interactive shells and the `gpu` command that asks."""
    names = []
    for supervisor in _run(token, node, attempt).supervisor_pids():
        found = procs.descendants(supervisor, skip=lambda stat: stat.pid == asker or stat.name == procs.COORDINATOR)
        names += [stat.name for stat in found if stat.name != procs.SUPERVISOR and not stat.is_interactive_shell]
    return {"names": [name for name in names if not name.startswith("sshd")]}  # `ssh gpu-12` starts an sshd


def details(token: str, node: str, attempt: int) -> json_types.RunDetails:
    """Return the facts that only the lease's owner may know. The coordinator does not have them."""
    run = Run.of(token, node, attempt)
    run.refresh_nfs()
    return {
        "params": run.read("params.json") or {},
        "changed_files": run.window(MAIN).get("changed_files"),
        "failure_line": run.exit_record(MAIN).get("failure_line"),
        "ports": run.read(ports.FILE) or [],
    }


def provenances(node: str, tokens: list[str], with_diff: bool) -> json_types.Provenances:
    return {"by_token": provenance.find(tokens, with_diff)}


def trim(token: str, node: str, attempt: int, delivered: int | None) -> json_types.Done:
    joblog.trim(Run.of(token, node, attempt), MAIN, delivered)
    return {}


def other_windows(token: str, node: str, attempt: int) -> json_types.Names:
    """Return the windows other than the first, in the order in which they were opened."""
    run = Run.of(token, node, attempt)
    names = set(run.windows()) - {MAIN}
    return {"names": sorted(names, key=lambda name: os.path.getmtime(run.path(f"{name}.window")))}


def tail(token: str, node: str, attempt: int, window: str, lines: int) -> json_types.LogTail:
    try:
        return joblog.find_tail(_run(token, node, attempt), window, lines)
    except FileNotFoundError:  # `output` reports a log that has been deleted.
        return {"offset": 0, "lines": 0}


def output(
    token: str, node: str, attempt: int, window: str, offset: int, follow: bool, drive: bool, is_tail: bool = False
) -> json_types.OutputStart | None:
    """Send the log as frames, and then an EXIT frame. With `drive`, pass the client's frames on to the job.

    With `is_tail`, the output that is there already has only the last state of each progress bar.
    """
    run = _run(token, node, attempt)
    try:
        log = LogReader(run, window, offset)
    except FileNotFoundError:
        return {"is_deleted": True}
    connection = run.connect(window) if follow else None
    if connection:
        with contextlib.suppress(OSError):
            connection.sendall(wire.frame(wire.FOLLOW, b"drive" if drive else b""))
    wire.send(params=run.read("params.json"), confirms_input=run.window(window).get("confirms_input"))
    _thread.start_new_thread(_forward_input, (connection,))
    has_told_of_leftovers = not drive
    while True:
        goes_on = follow and (run.is_live(window) or (run.restore_files() and run.is_live(window)))
        is_last_of_its_log = log.was_replaced
        for stream, data in joblog.without_redraws(log.new_output()) if is_tail else log.new_output():
            wire.write_all(1, wire.frame(stream, data))
        is_tail = False
        if is_last_of_its_log:
            log = LogReader(run, window, 0)
            continue
        if not goes_on:
            wire.write_all(1, wire.frame(wire.EXIT, json.dumps(run.exit_record(window)).encode()))
            return None
        heard = _listen(connection)
        connection = connection if heard != b"" else None
        if heard and wire.INPUT_READ in heard:
            wire.write_all(1, wire.frame(wire.INPUT_READ))
        if not has_told_of_leftovers and (left := run.status(window).get("left")):
            wire.write_all(1, wire.frame(wire.LEFT_RUNNING, left.encode()))
            has_told_of_leftovers = True


def only_logs(node: str, tokens: list[str], last_lines: int | None) -> None:
    """Send the log of each lease between a NEXT_LOG and an EXIT frame, if its first attempt here is its only one.

    For any other lease, send only a NEXT_LOG frame that holds null.
    """
    restarted = {
        token for token, its_node, attempt in (run.key for run in files.all_runs()) if its_node == node and attempt != 1
    }
    wire.send()
    for token in tokens:
        run, log = Run.of(token, node, 1), None
        with contextlib.suppress(FileNotFoundError):
            offset = 0 if last_lines is None else joblog.find_tail(run, MAIN, last_lines)["offset"]
            log = None if token in restarted else LogReader(run, MAIN, offset)
        start = {"params": run.read("params.json")} if log else None
        wire.write_all(1, wire.frame(wire.NEXT_LOG, json.dumps(start).encode()))
        if log:
            for stream, data in log.new_output() if last_lines is None else joblog.without_redraws(log.new_output()):
                wire.write_all(1, wire.frame(stream, data))
            wire.write_all(1, wire.frame(wire.EXIT, json.dumps(run.exit_record(MAIN)).encode()))
            log.close()


def _listen(connection: socket.socket | None) -> bytes | None:
    """Return what the supervisor sends within a second, None if it sends nothing, or b"" if it has exited."""
    if not (select.select([connection] if connection else [], [], [], 1)[0] and connection):
        return None
    try:
        return connection.recv(65536)
    except OSError:
        return b""


def _run(token: str, node: str, attempt: int) -> Run:
    run = Run.of(token, node, attempt)
    run.refresh_nfs()
    run.restore_files()
    return run


def _forward_input(connection: socket.socket | None) -> None:
    for chunk in iter(lambda: os.read(0, 65536), b""):
        if connection:
            with contextlib.suppress(OSError):
                connection.sendall(chunk)
    os._exit(0)  # the client is gone


def _has_begun(token: str, node: str, attempt: int) -> bool:
    run = Run.of(token, node, attempt)
    run.refresh_nfs()
    return run.has(f"{MAIN}.window")


def main(verb: str, args: dict[str, Any], state_home: str | None) -> None:
    # Slurm reports a job as running a moment before its supervisor has started.
    deadline = time.monotonic() + args.pop("patience", 0)
    while time.monotonic() < deadline and not _has_begun(args["token"], args["node"], args["attempt"]):
        time.sleep(0.05)
    verbs = (stage, discard, interrupt, find, locate, programs, details, provenances, trim, other_windows, output)
    wire.answer_call((*verbs, tail, only_logs), verb, args, state_home)
