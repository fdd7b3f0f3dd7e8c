"""The back end that is a coordinator: one connection to its socket."""

from __future__ import annotations

import contextlib
import json
import os
import socket

from gpucoord import __version__
from gpucoord.api import operations as ops
from gpucoord.api import versions
from gpucoord.api.backend import Backend
from gpucoord.client import team_file
from gpucoord.common.errors import GpuError, KeptOut, NotYours, Unreachable, error_for
from gpucoord.node_programs.common import host

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from gpucoord.api.cluster import Greeting
    from gpucoord.api.nodes import Route
    from gpucoord.api.team import Team
    from gpucoord.ssh.node_access import NodeAccess

GREETING_S = 10
SIGKILL = 9  # `signal` is slow to import.


class Transport:
    """Lines of bytes to and from the coordinator: on its socket, or through a program that reaches it."""

    def __init__(self, end: socket.socket, pid: int | None = None) -> None:
        self._end, self._pid = end, pid
        self._reader = end.makefile("rb")

    @classmethod
    def through(cls, command: list[str], stderr: int) -> Transport:
        """Start a command in its own process group, so Ctrl-C reaches only us. `subprocess` is slow to import."""
        ours, theirs = socket.socketpair()
        sources = (theirs.fileno(), theirs.fileno(), stderr)
        streams = [(os.POSIX_SPAWN_DUP2, source, fd) for fd, source in enumerate(sources)]
        with theirs:
            try:
                return cls(ours, os.posix_spawnp(command[0], command, os.environ, file_actions=streams, setpgroup=0))
            except FileNotFoundError:
                ours.close()
                raise GpuError("there is no ssh command here: install openssh-client") from None

    def send(self, data: bytes) -> None:
        self._end.sendall(data)

    def receive(self, timeout: float | None) -> bytes:
        """Return the next line, or nothing once the other end has closed."""
        self._end.settimeout(timeout)
        return self._reader.readline()

    def interrupt(self) -> None:
        """Make a `receive` that waits in another thread return nothing."""
        with contextlib.suppress(OSError):
            self._end.shutdown(socket.SHUT_RDWR)

    def exit_code(self) -> int:
        """Wait for the command that `through` started, and return its exit code."""
        assert self._pid
        pid, self._pid = self._pid, None
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def close(self) -> None:
        self._reader.close()
        self._end.close()
        pid, self._pid = self._pid, None
        if pid:
            with contextlib.suppress(OSError):
                os.kill(pid, SIGKILL)
                os.waitpid(pid, 0)


class NobodyListens(Unreachable):
    """The coordinator is not running."""


class Connection(Backend):
    def __init__(self, transport: Transport, is_own: bool = False, team: Team | None = None) -> None:
        self._transport, self.is_own, self.team, self.gpu_user = transport, is_own, team, gpu_user()
        try:
            self.greeting: Greeting = self._receive(GREETING_S)
        except BaseException:
            self.close()
            raise
        self.address, self.is_relayed = self.greeting.get("address", ""), self.greeting.get("relayed", False)

    def supports(self, operation: type[ops.Operation[ops.Answer]]) -> bool:
        return self.greeting.get("protocol", 0) >= operation.protocol

    def start(self, operation: ops.Operation[ops.Answer]) -> Callable[[float | None], ops.Answer]:
        if not isinstance(operation, ops.ShutDown):  # That is how an upgrade is finished.
            self._check_versions(type(operation))
        message = {"op": operation.wire_name, **vars(operation), "gpu_user": self.gpu_user}
        if self.supports(ops.GetRoster):  # An older coordinator refuses a key that it does not know.
            message["gpu_version"] = __version__
        if isinstance(operation, ops.PreviewRequest | ops.Submit):
            from gpucoord.model.request_json import to_json  # `gpu status` needs none of the model.

            message["request"] = to_json(operation.request, message.pop("staging"))
        with contextlib.suppress(OSError):  # If the coordinator has hung up, its last line may say why.
            self._transport.send(json.dumps(message).encode() + b"\n")
        return lambda timeout: self._receive(timeout)["result"]

    def node_access(self, route: Route) -> NodeAccess:
        from gpucoord.client.node_routes import access_to  # This loads subprocess.

        return access_to(route, self)

    def interrupt(self) -> None:
        self._transport.interrupt()

    def close(self) -> None:
        self.closed = True
        self._transport.close()

    def _check_versions(self, operation: type[ops.Operation[ops.Answer]]) -> None:
        both = f"this gpu is version {__version__}, and the coordinator is {self.greeting['version']}"
        if self.greeting.get("oldest_client", 0) > versions.PROTOCOL:
            raise GpuError(f"{both}: {versions.upgrade_client_advice()}")
        if not self.supports(operation):
            raise GpuError(f"{both}: {versions.upgrade_coordinator_advice(self.address)}")

    def _receive(self, timeout: float | None) -> Any:
        try:
            message = dict(json.loads(self._transport.receive(timeout)))
        except TimeoutError:
            raise Unreachable("the coordinator does not answer: it may be suspended, or its disk may hang") from None
        except (OSError, ValueError, TypeError):
            raise Unreachable(f"the coordinator went away: {how_to_start(self.team)}") from None
        if message.get("kept_out"):
            raise KeptOut(message["error"])
        if "error" in message:
            raise error_for(message["code"], message["error"])
        return message


def gpu_user() -> str | None:
    return os.environ.get("GPU_USER", "").strip() or None


def how_to_start(team: Team | None) -> str:
    if team is None:
        return "start it with `gpu serve -d`"
    otherwise = ", or to take over on another node" * any(not node["is_home"] for node in team["nodes"].values())
    return f"ask {team_file.owner(team)} to run `gpu serve -d` on {team_file.home(team)}{otherwise}"


def open_local_socket() -> tuple[Transport, str] | None:
    """Return this machine's socket, and the account that listens there. Anybody could, so the kernel is asked."""
    end = socket.socket(socket.AF_UNIX)
    end.settimeout(GREETING_S)
    if not hasattr(socket, "SO_PEERCRED") or end.connect_ex(host.socket_name(host.cluster_name())):
        end.close()
        return None
    return Transport(end), host.user_name(host.peer_uid(end))


def own_coordinator() -> Connection:
    """Connect to the coordinator that this account runs, here or with this machine as a node."""
    if not (found := open_local_socket()):
        raise NobodyListens("no coordinator is running here: start it with `gpu serve -d`")
    transport, listener = found
    if listener == host.user_name(os.getuid()):
        return Connection(transport, is_own=True)
    with Connection(transport) as theirs:
        managed = f"this machine is managed by {listener}'s coordinator"
        if (team := team_file.load()) and team["id"] == theirs.greeting.get("id"):
            raise NotYours(f"{managed}, and only {team['address']} may do that")
        raise NotYours(f"{managed}. To use it, run: {team_file.join_line(theirs.greeting.get('address'))}")
