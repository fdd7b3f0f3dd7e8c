"""Joins `gpu` commands that were typed on a node, and came up its probe's channel, to the coordinator's socket."""

import asyncio
import contextlib

from gpucoord.nodes.link import Program
from gpucoord.nodes.payload import host

LINK_LOST = b"link lost\n"  # the last line for a client that did not hang up, and will be back


class Relay:
    def __init__(self, probe: Program, tasks: asyncio.TaskGroup) -> None:
        self._probe, self._tasks = probe, tasks
        self._clients: dict[int, asyncio.StreamWriter] = {}

    async def forward(self, client: int, data: str | None) -> None:
        """`data` is None when the client has hung up."""
        if data is None:
            if writer := self._clients.pop(client, None):
                writer.close()
            return
        if client not in self._clients:
            reader, self._clients[client] = await asyncio.open_unix_connection(host.socket_name(host.cluster_name()))
            self._tasks.create_task(self._answer(client, reader, self._clients[client]))
        self._clients[client].write(data.encode("latin-1"))

    async def _answer(self, client: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            try:
                await reader.readline()  # the probe has already greeted it
                while chunk := await reader.read(65536):
                    self._probe.send(client=client, data=chunk.decode("latin-1"))
            except asyncio.CancelledError:
                writer.write(LINK_LOST)
                raise
        self._probe.send(client=client, data=None)
