"""Running a process that is killed at its deadline, with all that it has started."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from subprocess import DEVNULL, PIPE


async def run(
    command: Sequence[str], text: str, stdout: int, timeout: float, env: Mapping[str, str] | None = None
) -> tuple[int, bytes]:
    """Give it the text on standard input, and return its exit code and its output."""
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=stdout, stderr=DEVNULL, cwd="/", env=env, start_new_session=True
    )
    try:
        async with asyncio.timeout(timeout):
            output, _ = await process.communicate(text.encode())
            return await process.wait(), output
    finally:
        if process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
