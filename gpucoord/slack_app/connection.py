"""The coordinator's end of `sdk_process`: starting it, calling Slack through it, and hearing from it."""

import asyncio
import contextlib
import importlib
import importlib.util
import itertools
import json
import os
import shlex
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping
from subprocess import DEVNULL, PIPE
from typing import Any, TypedDict
from urllib.parse import urlsplit

from gpucoord.common.errors import BadRequest
from gpucoord.config.slack import LOOPBACK, Tokens

# The process gets the coordinator's own search path, so that both find the same slack_sdk.
COMMAND = [sys.executable, "-I", os.path.join(os.path.dirname(__file__), "sdk_process.py")]
ANSWER_S = 30.0  # The process gives up on a silent server sooner than this.
LAST_WORDS_S = 2.0
LONGEST_LINE = 2**22
UNSTATED_PAUSE_S = 30  # after "ratelimited" with no Retry-After
NOT_CONNECTED = "not connected yet"


class Answer(TypedDict, total=False):
    error: str  # one of Slack's codes, "HTTP 503", or "no connection: ..."
    retry_after: float
    scopes: list[str]
    ts: str
    team: str
    team_id: str
    user: str


class Envelope(TypedDict):
    id: str
    type: str
    payload: dict[str, Any]
    at: float


def check_installed() -> None:
    importlib.invalidate_caches()  # It may have been installed since the last look.
    if importlib.util.find_spec("slack_sdk") is None:
        is_pipx = os.path.exists(os.path.join(sys.prefix, "pipx_metadata.json"))
        command = "pipx inject gpucoord" if is_pipx else f"{shlex.quote(sys.executable)} -m pip install"
        raise BadRequest(f"gpucoord's extra `slack` is not installed: run `{command} slack_sdk`")


class Connection:
    def __init__(self, process: asyncio.subprocess.Process, hear: Callable[[Envelope], None]) -> None:
        self._process, self._hear = process, hear
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Answer]] = {}
        self._paused_until: dict[str, float] = {}  # Slack limits each method by itself.
        self.socket_problem: str | None = NOT_CONNECTED
        self.has_ended = False

    async def call(self, method: str, **arguments: object) -> Answer:
        if (left := self._paused_until.get(method, 0) - time.monotonic()) > 0:
            return {"error": "ratelimited", "retry_after": left}
        if self.has_ended:
            return {"error": "no connection: its process has ended"}
        number = next(self._numbers)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        self.send({"number": number, "method": method, "arguments": arguments})
        try:
            answer = await asyncio.wait_for(self._waiting[number], ANSWER_S)
        except TimeoutError:
            self.has_ended = True  # The process hangs, so it is replaced.
            return {"error": "no connection: no answer"}
        finally:
            del self._waiting[number]
        if answer.get("error") in ("ratelimited", "rate_limited"):
            answer = {"error": "ratelimited", "retry_after": answer.get("retry_after", UNSTATED_PAUSE_S)}
            if method != "respond":  # Each response has a URL, and a limit, of its own.
                self._paused_until[method] = time.monotonic() + answer["retry_after"]
        return answer

    def send(self, line: Mapping[str, object]) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(json.dumps(line).encode() + b"\n")

    async def read(self) -> None:
        assert self._process.stdout
        with contextlib.suppress(ValueError):  # A line was cut short, or was too long. The process is then replaced.
            async for text in self._process.stdout:
                line = json.loads(text)
                if "socket" in line:
                    self.socket_problem = line["socket"]
                elif "envelope" in line:
                    self._hear(line["envelope"])
                elif (future := self._waiting.get(line["number"])) and not future.done():
                    future.set_result(line["answer"])
        self.has_ended = True
        for future in (each for each in self._waiting.values() if not each.done()):
            future.set_result({"error": "no connection: its process has ended"})


@contextlib.asynccontextmanager
async def connect(api_url: str, tokens: Tokens, hear: Callable[[Envelope], None]) -> AsyncIterator[Connection]:
    """The process gets the tokens on its standard input. It ends when that is closed, even by a `kill -9`."""
    process = await asyncio.create_subprocess_exec(
        *COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, cwd="/", start_new_session=True, limit=LONGEST_LINE
    )
    connection, is_loopback = Connection(process, hear), urlsplit(api_url).hostname in LOOPBACK
    settings = {"path": sys.path, "api_url": api_url, "is_loopback": is_loopback}
    connection.send(settings | {"bot_token": tokens.bot, "app_token": tokens.app})
    reading = asyncio.create_task(connection.read())
    try:
        yield connection
    finally:
        assert process.stdin
        process.stdin.close()
        try:
            await asyncio.wait([reading], timeout=LAST_WORDS_S)
        finally:
            if not reading.done() or not process.stdout or not process.stdout.at_eof():
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
            reading.cancel()
            await process.wait()
