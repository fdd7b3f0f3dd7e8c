"""A lease's ports on its node. The node chooses those of `--port auto`, because only the node sees every program."""

import errno
import os
import socket

from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.json_types import JobSettings

AUTO = 0
AUTOMATIC = range(61000, 65536)  # above those that Linux gives to outgoing connections
FILE = "ports.json"


class NoPort(Exception):
    pass


def name_of(position: int) -> str:
    """Return the name of the placeholder: port, port2, port3 and so on."""
    return f"port{position + 1}" if position else "port"


def wanted_by(job: JobSettings) -> list[int]:
    return job.get("ports") or ([job["port"]] if "port" in job else [])


def take(run: Run, wanted: list[int]) -> None:
    """Choose the automatic ports, and record all the ports in the run's folder."""
    for port in wanted:
        # Two leases with the same fixed port are kept apart by the scheduler.
        if port in AUTOMATIC and not _claim(f"{port}") and not _claim(f"{port}/auto", keep=False):
            raise NoPort(f"another lease there has its port {port}. Use --port auto")
    # Each start of one lease begins its search at the same number, so a restart usually keeps its ports.
    first = int(run.key[0], 16) % len(AUTOMATIC)
    free = (port for port in (*AUTOMATIC[first:], *AUTOMATIC[:first]) if _is_free(port) and _claim(f"{port}"))
    taken = [port or next(free, AUTO) for port in wanted]
    if AUTO in taken:
        raise NoPort(f"no port from {AUTOMATIC[0]} to {AUTOMATIC[-1]} is free there. Give --port a number")
    for port in set(taken) - set(wanted):
        _claim(f"{port}/auto")
    run.write(FILE, taken)


def by_name(run: Run) -> dict[str, str]:
    return {name_of(position): str(port) for position, port in enumerate(run.read(FILE) or ())}


def _is_free(port: int) -> bool:
    """A program on any one address of the node makes binding to all addresses fail. The trial never listens."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family) as trial:
                trial.bind(("", port))
        except OSError as error:
            if family == socket.AF_INET or error.errno == errno.EADDRINUSE:  # A node may have no IPv6.
                return False
    return True


def _claim(name: str, keep: bool = True) -> bool:
    """Keep every account's leases off the port until this process ends, because a server may begin to listen late."""
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0gpucoord-port/{name}")
        except OSError:
            return False
        if keep:
            os.dup(claim.fileno())
    return True
