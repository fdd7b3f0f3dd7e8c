"""Copying a lease's output from its node, and picking up where it left off if the link breaks."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from gpucoord.client.access import Errand
from gpucoord.client.login import LoginNeeded, NodeLost
from gpucoord.client.tracker import Followed, Tell
from gpucoord.nodes.payload import wire
from gpucoord.nodes.payload.files import MAIN

RETRY_S = 2


def copy_output(
    tracker: Followed,
    destinations: Mapping[bytes, int],
    follow: bool,
    tell: Tell,
    drive: Callable[[Errand], None] | None = None,
    window: str = MAIN,
) -> dict[str, Any]:
    """Write each stream to its descriptor. Returns the supervisor's exit record, or {} if there is none.

    `drive` is handed each link as it opens, and what it sends there reaches the job.
    """
    offset, is_down = 0, False
    node, files = tracker.node(), tracker.files  # a preempted job may have moved on by the time a link is back
    plain = None if os.isatty(destinations[wire.TERMINAL]) else _PlainNewlines()
    while True:
        args = files | {"window": window, "offset": offset, "follow": follow, "drive": drive is not None}
        try:
            with contextlib.closing(node.start("output", **args)) as errand:
                if (params := errand.answer().get("params")) and not (offset or is_down):
                    tell(f"lease {tracker.id} has {' '.join(f'{name}={value}' for name, value in params.items())}")
                is_down = False
                if drive:
                    drive(errand)
                for stream, data in errand.frames():
                    if stream == wire.EXIT:
                        wire.write_all(destinations[wire.TERMINAL], plain.rest if plain else b"")
                        return dict(json.loads(data))
                    offset += len(data)
                    wire.write_all(destinations[stream], plain(data) if plain and stream == wire.TERMINAL else data)
        except LoginNeeded as error:
            advice = f"Lease {tracker.id} carries on: `gpu logs {tracker.id} -f` in a terminal logs in again"
            raise LoginNeeded(f"the login to {node.name} has expired. {advice}" if offset else str(error)) from None
        except NodeLost as error:
            if not follow:
                raise
            tracker.catch_up()
            if tracker.files != files and is_down:
                return {}  # it has been restarted elsewhere
            if tracker.ended and is_down:
                raise
            if not is_down:
                tell(f"{error}. Lease {tracker.id} carries on; trying again")
            is_down = True
            time.sleep(RETRY_S)


class _PlainNewlines:
    """Undoes a terminal's turning of LF into CR LF, also where a chunk ends between the two."""

    rest = b""

    def __call__(self, data: bytes) -> bytes:
        data = (self.rest + data).replace(b"\r\n", b"\n")
        self.rest = b"\r" if data.endswith(b"\r") else b""
        return data.removesuffix(self.rest)
