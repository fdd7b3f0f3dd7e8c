"""The coordinator's socket: a greeting, then one JSON line in and one out, for as long as the client stays."""

import asyncio
import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from gpucoord.coordinator.cycle import Coordinator
from gpucoord.coordinator.session import OPERATIONS, Session
from gpucoord.model.errors import BadRequest, GpuError, NotYours
from gpucoord.nodes.payload import host
from gpucoord.nodes.relay import LINK_LOST

LONGEST_REQUEST = 65536
log = logging.getLogger(__name__)


async def serve_client(
    coordinator: Coordinator, ledger_path: Path, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    async def send(message: dict[str, Any]) -> None:
        writer.write(json.dumps(message).encode() + b"\n")
        await writer.drain()

    with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
        uid = host.peer_uid(writer.get_extra_info("socket"))
        await send(coordinator.greeting)
        if uid != os.getuid():
            await send(_refusal(NotYours(f"only {coordinator.greeting['address']} may use this coordinator")))
            return
        with contextlib.closing(Session(coordinator, ledger_path, host.user_name(uid))) as session:
            line = await _read_line(reader, session)
            while line:
                # Keep listening while we answer: some answers take days, and the client may hang up first.
                answer = asyncio.create_task(_answer(session, line))
                following = asyncio.create_task(_read_line(reader, session))
                try:
                    await asyncio.wait([answer, following], return_when=asyncio.FIRST_COMPLETED)
                    if not answer.done() and not following.result():
                        return
                    await send(await answer)
                    line = await following
                finally:
                    answer.cancel()
                    following.cancel()


async def _read_line(reader: asyncio.StreamReader, session: Session) -> bytes:
    """Empty when the client has gone, or has sent more than any request needs."""
    try:
        line = await reader.readuntil(b"\n")
    except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        return b""
    session.will_return = line == LINK_LOST
    return b"" if session.will_return else line


async def _answer(session: Session, line: bytes) -> dict[str, Any]:
    try:
        message = json.loads(line)
        call = OPERATIONS[message.pop("op")](session, **message)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return _refusal(BadRequest("the coordinator does not know this request. After an upgrade, restart it"))
    try:
        return {"result": await call}
    except GpuError as error:
        return _refusal(error)
    except Exception as error:  # one bad request must not end the coordinator
        log.exception("a request failed")
        return _refusal(GpuError(f"the coordinator could not do that ({error!r}); its log has the details"))


def _refusal(error: GpuError) -> dict[str, Any]:
    return {"error": str(error), "code": error.exit_code}
