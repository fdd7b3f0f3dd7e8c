"""Starting the coordinator in the background, and stopping it."""

import contextlib
import ctypes
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

from gpucoord.api import operations as ops
from gpucoord.client import team_file
from gpucoord.client.connection import Connection, NobodyListens, own_coordinator
from gpucoord.client.service import at_boot
from gpucoord.common.errors import GpuError, NotYours, Unreachable, error_for
from gpucoord.config.paths import config_path, ledger_path, log_path
from gpucoord.config.read import load
from gpucoord.node_programs.common import coordinator_marker, files, host, procs, terms
from gpucoord.node_programs.jobs.starting import tmux

START_S, STOP_S = 60, 15
RIVAL_START_S = 3
LONGEST_LOG = 10 * 2**20
OF_A_LEASE = ("GPU_LEASE_ID", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "TMUX", "TMUX_PANE", "GPU_USER")


def is_single_machine() -> bool:
    """Return whether this machine's own GPUs are all there is to coordinate."""
    if team_file.load() or load(config_path()).nodes:
        return False
    refuse_second_ledger()
    if marker := coordinator_marker.newest(host.cluster_name()):
        raise Unreachable(
            f"this machine is a node of {marker[1]}, whose coordinator is down or cut off: run `gpu serve -d` "
            "there. If it is a node no longer, run that here"
        )
    if not has_driver():
        raise Unreachable(
            "this machine has no NVIDIA driver, and no nodes are set up. "
            "Paste your team's `gpu join` line, name your GPU machines with `gpu init HOST...`, or try `gpu demo`"
        )
    return True


def refuse_second_ledger() -> None:
    """Raise if a new coordinator would take the place of a team's coordinator that is only down."""
    if ledger_path(settings := load(config_path())).exists() and settings.nodes:
        return  # This account has been running a coordinator for these nodes all along.
    override = "If it is gone for good, `gpu serve -d --take-over` starts your own"
    if (notes := next(iter(terms.notes_of_other_machines().values()), None)) and not team_file.load():
        raise Unreachable(
            f"this machine is a node of {notes['coordinator']}, whose coordinator is down or cut off: run "
            "`gpu serve -d` there. If that machine is gone, or this one is a node no longer, run "
            "`gpu serve -d --take-over` here"
        )
    if team := team_file.load():
        raise NotYours(
            f"you have joined {team['address']}: ask {team_file.owner(team)} to do that on {team_file.home(team)}. "
            "To run a coordinator of your own, `gpu leave` first"
        )
    uid, address = coordinator_marker.newest(host.cluster_name()) or (os.getuid(), "")
    if uid != os.getuid():
        raise Unreachable(
            f"this machine is managed by {host.user_name(uid)}'s coordinator, which is down or cut off. "
            f"Ask them to start it, and then run `{team_file.join_line(address)}`. {override}"
        )


def start_coordinator(take_over: bool = False) -> Connection:
    """Start it under systemd where possible, because a login's processes may be ended at logout."""
    log = log_path()
    flags = ["--has-taken-over"] if take_over else []
    plain = [*tmux.own_scope(), sys.executable, "-P", "-m", "gpucoord", "serve", *flags]
    by_unit = None if take_over else at_boot.start_command()
    try:
        log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if log.exists() and log.stat().st_size > LONGEST_LOG:
            log.replace(f"{log}.old")
        with log.open("ab") as output:
            begins_at = output.tell()
            process = subprocess.Popen(
                by_unit or plain,
                env=_environment(),
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
    except OSError as error:
        fix = ". Free some space there" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        raise GpuError(f"cannot start the coordinator: {error.strerror}: {error.filename}{fix}") from None
    deadline, exit_code = time.monotonic() + START_S, None
    while time.monotonic() < deadline:
        try:
            return own_coordinator()
        except NobodyListens:
            exit_code = at_boot.unit_exit_code() if by_unit and process.poll() == 0 else process.poll()
            if exit_code:  # It may have lost a race with the coordinator of another `gpu` command.
                deadline = min(deadline, time.monotonic() + RIVAL_START_S)
            time.sleep(0.02)
    last_line = log.read_bytes()[begins_at:].decode(errors="replace").strip().rpartition("\n")[2]
    if last_line and exit_code and exit_code > 0:
        raise error_for(exit_code, f"{last_line.removeprefix('gpu: ')} (from {log})")
    try:
        files.check_writable()
    except OSError as error:  # That is why the log says nothing.
        raise GpuError(f"the coordinator cannot write in {log.parent} ({error.strerror}): free some space") from None
    raise Unreachable(f"the coordinator did not start: see {log}")


def error_in_log() -> GpuError:
    """Return the error with which a coordinator has ended just after its start."""
    deadline = time.monotonic() + RIVAL_START_S
    while time.monotonic() < deadline:
        last_line = log_path().read_bytes()[-4096:].decode(errors="replace").strip().rpartition("\n")[2]
        if last_line.startswith("gpu: "):
            return NotYours(last_line.removeprefix("gpu: "))
        time.sleep(0.05)
    return Unreachable(f"the coordinator has ended: see {log_path()}")


def end_abandoned_probe() -> None:
    """Free this machine's socket, which the probe of a lost coordinator keeps until it has waited long enough."""
    with socket.socket(socket.AF_UNIX) as end, contextlib.suppress(OSError):
        end.connect(host.socket_name(host.cluster_name()))
        if host.peer_uid(end) == os.getuid():
            probe, deadline = procs.identify(pid := host.peer_pid(end)), time.monotonic() + STOP_S
            os.kill(pid, signal.SIGUSR1)
            while procs.is_alive(probe) and time.monotonic() < deadline:
                time.sleep(0.02)


def _environment() -> dict[str, str]:
    """Return our environment without a job's variables, and with only the part of $PYTHONPATH that we needed."""
    env = {name: value for name, value in os.environ.items() if name not in OF_A_LEASE}
    search = map(os.path.abspath, filter(None, env.pop("PYTHONPATH", "").split(":")))
    if needed := ":".join(entry for entry in search if entry in sys.path):
        env["PYTHONPATH"] = needed
    return env | {"GPUCOORD_CONFIG": str(config_path())}


def stop_coordinator(connection: Connection) -> None:
    with connection:
        connection.require_same_machine()
        process = connection.call(ops.ShutDown())
    deadline = time.monotonic() + STOP_S
    while procs.is_alive(process):
        if time.monotonic() > deadline:
            raise GpuError(f"the coordinator has not stopped. It is safe to `kill -9 {process.split(':')[1]}`")
        time.sleep(0.02)


def start_at_boot() -> str:
    """Return what will start the coordinator at boot. systemd takes over at once, to restart it after a crash."""
    starter = at_boot.install()
    if at_boot.start_command():
        stop_coordinator(own_coordinator())
        start_coordinator().close()
    return starter


def has_driver() -> bool:
    if shutil.which("nvidia-smi"):
        return True
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True
