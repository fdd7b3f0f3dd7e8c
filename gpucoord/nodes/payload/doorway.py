"""Holds a node's well-known socket for the coordinator, so that no second one manages the node.

The coordinator's own account is passed through to it, which makes `gpu` work in a lease on any node.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import socket
import struct
import threading
from typing import Any

from . import host, wire

PATIENCE_S = 2


class Doorway:
    def __init__(self, name: str, greeting: dict[str, Any]) -> None:
        self._name = name
        self._greeting = greeting
        self._settled = False
        self._clients: dict[int, socket.socket] = {}

    def claim(self) -> str | None:
        """Take the name if it is free. Returns the address of another coordinator that has it."""
        if self._settled:
            return None
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(self._name)
        except OSError:
            listener.close()
            holder = self._ask_holder()
            if holder.get("id") != self._greeting["id"]:
                return str(holder.get("address", "which does not say whose it is"))
            # Our coordinator runs here, or our earlier probe has yet to notice that its link is gone.
            self._settled = not holder.get("relayed")
            return None
        if self._greeting.get("visiting"):  # `gpu init` only wants to know that it could be had
            listener.close()
            return None
        listener.listen(64)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        self._settled = True
        return None

    def deliver(self, number: int, data: str | None) -> None:
        """Pass on the coordinator's bytes, or with None its hanging up."""
        client = self._clients.get(number)
        if client is None:
            return
        with contextlib.suppress(OSError):
            if data is not None:
                client.sendall(data.encode("latin-1"))
                return
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    def _ask_holder(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, TypeError), socket.socket(socket.AF_UNIX) as holder:
            holder.settimeout(5 * PATIENCE_S)
            holder.connect(self._name)
            with holder.makefile("rb") as lines:
                return dict(json.loads(lines.readline(4096)))
        return {}

    def _accept(self, listener: socket.socket) -> None:
        for number in itertools.count():
            threading.Thread(target=self._serve, args=(number, listener.accept()[0]), daemon=True).start()

    def _serve(self, number: int, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client:
            # A client that stops reading must not hold up the probe.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", PATIENCE_S, 0))
            client.sendall(json.dumps(dict(self._greeting, relayed=True)).encode() + b"\n")
            if host.peer_uid(client) != os.getuid():
                return
            self._clients[number] = client
            try:
                for chunk in iter(lambda: client.recv(65536), b""):
                    wire.send(client=number, data=chunk.decode("latin-1"))
            finally:
                del self._clients[number]
                wire.send(client=number, data=None)
