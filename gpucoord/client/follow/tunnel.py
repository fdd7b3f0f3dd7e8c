"""`--port`: a port of this machine that leads to a lease's server, on whichever node that is now."""

import contextlib
import os
import shlex
import socket
import subprocess
import threading
from collections.abc import Iterator, Sequence

from gpucoord.client.follow.tracker import Tell, Tracker
from gpucoord.common.errors import GpuError
from gpucoord.node_programs.common import host
from gpucoord.ssh.node_access import NodeAccess
from gpucoord.text import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import RunDetails

_chosen: dict[tuple[str, str, int], list[int]] = {}  # by node, token and attempt, so that each start is asked once


def ssh_line(node: NodeAccess, ports: Sequence[int]) -> str:
    """Return the ssh command that forwards the ports to another machine, such as a laptop."""
    target = f"{host.user_name(os.getuid())}@{socket.gethostname()}" if node.is_direct else node.login.ssh.target
    jump = f"-J {shlex.quote(shlex.split(node.login.via)[-1])} " if not node.is_direct and node.login.via else ""
    return f"ssh -N {''.join(f'-L {port}:localhost:{port} ' for port in ports)}{jump}{target}"


def learn_ports(tracker: Tracker) -> list[int]:
    """Return the ports that the lease has on its node, and put them into its view. Return none if they are unknown."""
    with contextlib.suppress(GpuError):
        if ports := _ports_of(tracker):
            tracker.lease["port"], tracker.lease["ports"] = ports[0], [*ports]
            return ports
    return []


def _ports_of(tracker: Tracker) -> list[int]:
    """Only the node knows an automatic port, and each start of the job may have another."""
    if all(asked := describe.ports(tracker.lease)):
        return list(filter(None, asked))
    if not tracker.nodes:
        return []
    node, start = tracker.node(), tracker.files
    key = node.name, start["token"], start["attempt"]
    if not _chosen.get(key):
        details: RunDetails = node.ask("details", **start)
        _chosen[key] = details["ports"]
    return _chosen[key]


@contextlib.contextmanager
def tunnel_to(tracker: Tracker, tell: Tell) -> Iterator[None]:
    """Forward the lease's ports, if it has any, until the block ends. The tunnels follow a job that restarts."""
    ports = []
    if describe.ports(tracker.lease) and not (tracker.ended or tracker.is_sweep):
        with contextlib.suppress(GpuError):
            tracker.node().log_in()
            ports = _ports_of(tracker)
        if not ports:
            tell(f"there is no tunnel, because its node did not say which port it chose: see `gpu show {tracker.id}`")
    with contextlib.ExitStack() as stack:
        for position, port in enumerate(ports):
            stack.enter_context(_tunnel(tracker, position, port, tell))
        yield


@contextlib.contextmanager
def _tunnel(tracker: Tracker, position: int, port: int, tell: Tell) -> Iterator[None]:
    node = tracker.node()
    if node.is_direct and not (tracker.lease["restart"] or tracker.lease["preemptible"]):
        tell(f"its server is at http://localhost:{port}. From a laptop: {ssh_line(node, [port])}")
        yield
        return
    # On a node, a job may need that same port number.
    with _listen(0 if tracker.is_from_a_node() else port) as listener:
        ours = listener.getsockname()[1]
        aside = f" From another machine: {ssh_line(node, [port])}" if ours != port else ""
        tell(f"http://localhost:{ours} leads to port {port} on {node.name} while this command runs.{aside}")
        threading.Thread(target=_serve, args=(listener, tracker, position), daemon=True).start()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # Closing alone would leave the thread waiting.


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        return socket.create_server(("127.0.0.1", 0))


def _serve(listener: socket.socket, tracker: Tracker, position: int) -> None:
    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=_forward, args=(listener.accept()[0], tracker, position), daemon=True).start()


def _forward(client: socket.socket, tracker: Tracker, position: int) -> None:
    """Forward one connection. It gets its own channel of the open login, so no forwarding stays behind there."""
    with client, contextlib.suppress(GpuError, OSError):
        if tracker.state != "running" or not (ports := _ports_of(tracker)):
            return
        node, port = tracker.node(), ports[position]
        if node.is_direct:
            with socket.create_connection(("localhost", port)) as server:
                threading.Thread(target=_copy, args=(client, server), daemon=True).start()
                _copy(server, client)
        else:
            node.login.open()
            command, ours = node.login.to_port(port), client.fileno()
            subprocess.run(command, stdin=ours, stdout=ours, stderr=subprocess.DEVNULL, start_new_session=True)


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(65536):
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)
