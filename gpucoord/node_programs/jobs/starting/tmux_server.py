"""Finds a running tmux server, even if its socket has been deleted or its program has been replaced."""

import contextlib
import os
import signal
import socket
import time

from gpucoord.node_programs.common import host, procs

PROCESS_NAME = "tmux: server"
NEW_SOCKET_S = 2


def socket_path(name: str) -> str:
    """Return the path of the socket that `tmux -L NAME` uses."""
    folder = os.environ.get("TMUX_TMPDIR", "")
    return os.path.join(os.path.realpath(folder if os.path.isdir(folder) else "/tmp"), f"tmux-{os.getuid()}", name)


def listening_at(path: str) -> int | None:
    """Return the pid of the server that listens at this path, or None."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        return None if connection.connect_ex(path) else host.peer_pid(connection)


def program_of(server: int) -> str:
    """Return the server's own program, since another version cannot attach. After an upgrade, only /proc has it."""
    link = f"/proc/{server}/exe"
    try:
        path = os.readlink(link)
    except OSError:
        return "tmux"
    return path if os.path.exists(path) else link


def move_socket_aside(server: int, path: str) -> None:
    """Rename the server's socket, so that the server keeps its sessions and a new server can use `path`."""
    os.rename(path, f"{path}-{server}")


def socket_of(server: int, path: str) -> str | None:
    """Return the socket of a server that started at `path`. If it was deleted, ask the server to make a new one."""
    aside = f"{path}-{server}"
    for place in (path, aside):
        if listening_at(place) == server:
            return place
    if not _is_ours(server):
        return None
    other = listening_at(path)
    if other is None:
        return path if _remake_socket(server, path) else None
    # A server can remake its socket only at its first path, so the other server's socket moves away for a moment.
    move_socket_aside(other, path)
    try:
        is_remade = _remake_socket(server, path)
        if is_remade:
            move_socket_aside(server, path)
    finally:
        os.rename(f"{path}-{other}", path)
    return aside if is_remade else None


def recover(name: str) -> int | None:
    """Find the newest server of this name whose socket was deleted, as a cleaner of /tmp does. Return its pid."""
    servers = [stat for stat in procs.everything() if stat.name == PROCESS_NAME and _was_started_as(stat.pid, name)]
    path = socket_path(name)
    for stat in sorted(servers, key=lambda stat: -stat.started):
        if listening_at(f"{path}-{stat.pid}") is None and socket_of(stat.pid, path):
            return stat.pid
    return None


def _is_ours(server: int) -> bool:
    with contextlib.suppress(OSError):
        return procs.Stat(server).name == PROCESS_NAME and os.stat(f"/proc/{server}").st_uid == os.getuid()
    return False


def _was_started_as(server: int, name: str) -> bool:
    with contextlib.suppress(OSError):
        words, env = procs.command_line(server), procs.environment(server)
        has_our_files = os.readlink(f"/proc/{server}/ns/mnt") == os.readlink("/proc/self/ns/mnt")
        return words[1:3] == ["-L", name] and env.get("TMUX_TMPDIR") == os.environ.get("TMUX_TMPDIR") and has_our_files
    return False


def _remake_socket(server: int, path: str) -> bool:
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    os.kill(server, signal.SIGUSR1)
    deadline = time.monotonic() + NEW_SOCKET_S
    while listening_at(path) != server and time.monotonic() < deadline:
        time.sleep(0.01)
    return listening_at(path) == server
