"""The line to the coordinator."""

from __future__ import annotations

import json
import os
import socket

from gpucoord.model.errors import GpuError, NotYours, Unreachable, error_for
from gpucoord.nodes.payload import host

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Self

GREETING_S = 10
ANSWER_S = 60


class NobodyListens(Unreachable):
    """No coordinator manages this machine."""


class Connection:
    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._lines = self._socket.makefile("rb")
        try:
            self.greeting: dict[str, Any] = self._greet()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self._lines.closed

    def close(self) -> None:
        self._lines.close()
        self._socket.close()

    def require_same_machine(self) -> None:
        """For what touches the coordinator's own files or process."""
        if self.greeting.get("relayed"):
            raise GpuError(f"this machine is a node of {self.greeting['address']}: run this command there")

    def call(self, op: str, timeout: float | None = ANSWER_S, **args: object) -> Any:
        self._socket.settimeout(timeout)
        try:
            self._socket.sendall(json.dumps({"op": op, **args}).encode() + b"\n")
        except OSError:
            raise Unreachable("the coordinator went away: start it with `gpu serve -d`") from None
        reply = self._receive()
        if "error" in reply:
            raise error_for(reply["code"], reply["error"])
        return reply["result"]

    def _greet(self) -> dict[str, Any]:
        self._socket.settimeout(GREETING_S)
        try:
            self._socket.connect(host.socket_name(host.cluster_name()))
        except OSError:
            raise NobodyListens("no coordinator is running here: start it with `gpu serve -d`") from None
        # Anybody can take an abstract name, so ask the kernel who did.
        if (uid := host.peer_uid(self._socket)) != os.getuid():
            owner = host.user_name(uid)
            raise NotYours(f"this machine's GPUs are managed by {owner}'s coordinator, which only that account can use")
        return self._receive()

    def _receive(self) -> dict[str, Any]:
        try:
            message: dict[str, Any] = json.loads(self._lines.readline())
        except TimeoutError:
            raise Unreachable("the coordinator does not answer: it may be suspended, or its disk may hang") from None
        except (OSError, ValueError):
            raise Unreachable("the coordinator went away: start it with `gpu serve -d`") from None
        return message


def connect() -> Connection:
    """With no nodes in the config, this starts a coordinator for this machine's GPUs if there is none."""
    try:
        return Connection()
    except NobodyListens:
        from gpucoord.client import startup

        if not startup.is_team_of_one():
            raise
        return startup.start_coordinator()
