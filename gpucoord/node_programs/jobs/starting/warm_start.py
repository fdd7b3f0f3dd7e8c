"""Asks a fork server for a job's supervisor, which is much quicker than starting a new Python.

A fork server belongs to one tmux server and one version of the supervisor. So it is never asked again after an upgrade,
or after its tmux server has been replaced for having old groups or limits.
"""

import binascii
import contextlib
import os
import signal
import socket
import sys

from gpucoord.node_programs.common import host, procs

ANSWER_S = 5
# The command of a forked supervisor's pane, in which $0 is the supervisor's pid. It lasts as long as the supervisor's
# standard output is open. Its first WINCH tells the supervisor which pane to take, and each later one is a resize.
# It has a name for those who read `ps`. It starts no program, so that a job's `killall cat` cannot close the pane.
PANE_SCRIPT = (
    ": gpu-pane; trap : WINCH; exec 3</proc/$0/fd/1; "
    'while IFS= read -r line; do printf "%s\\n" "$line"; done <&3 & until kill -WINCH -$0; wait; do :; done'
)


def address(tmux_server: int, supervisor_path: str) -> str:
    program = binascii.crc32(os.fsencode(f"{sys.executable} {supervisor_path}"))
    return f"\0gpucoord-fork-server/{os.getuid()}/{tmux_server}.{procs.Stat(tmux_server).started}/{program:08x}"


def pane_command(supervisor: int) -> list[str]:
    return ["/bin/sh", "-c", PANE_SCRIPT, str(supervisor)]


def connect(tmux_server: int, supervisor_path: str) -> socket.socket | None:
    """Connect to the fork server, if there is one. Anybody can take its address, so its owner is checked."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with contextlib.suppress(OSError):
        connection.settimeout(ANSWER_S)
        connection.connect(address(tmux_server, supervisor_path))
        if host.peer_uid(connection) == os.getuid():
            return connection
    connection.close()
    return None


def request(connection: socket.socket, run_directory: str) -> int | None:
    """Return the pid of a new supervisor, or None. It does nothing until a pane runs `pane_command`."""
    try:
        connection.send(os.fsencode(run_directory))
        return int(connection.recv(32))
    except socket.timeout:
        end_server(connection)  # otherwise every later start would wait for it too
    except (OSError, ValueError):
        pass  # it has just ended, or it cannot fork
    return None


def end_server(connection: socket.socket) -> None:
    """End the fork server, which does not affect the supervisors that it has made."""
    with contextlib.suppress(OSError):
        if (server := procs.Stat(host.peer_pid(connection))).name == procs.FORK_SERVER:
            procs.send_signal([server], signal.SIGKILL)
