"""Copying a lease's output from its node, and picking up where it left off if the link breaks."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from gpucoord.common.errors import GpuError
from gpucoord.node_programs.common import wire
from gpucoord.node_programs.common.files import MAIN
from gpucoord.node_programs.jobs.joblog import KEPT_AT_EACH_END
from gpucoord.ssh.login import LoginNeeded, NodeLost

if TYPE_CHECKING:
    from gpucoord.client.follow.offline_lookup import OfflineLease
    from gpucoord.client.follow.tracker import Tell, Tracker
    from gpucoord.node_programs.common.json_types import ExitRecord, LogTail, OutputStart
    from gpucoord.ssh.node_access import JobRpc, NodeAccess, RunKey

RETRY_S = 2
TRIM_EVERY = 2**28  # bytes


class Driver(Protocol):
    """A driver sends a foreground job its input."""

    def connect(self, link: JobRpc, is_new_start: bool, job_confirms: bool) -> None: ...
    def confirm(self) -> None: ...


def copy_output(
    tracker: Tracker | OfflineLease,
    destinations: Mapping[bytes, int],
    follow: bool,
    tell: Tell,
    driver: Driver | None = None,
    window: str = MAIN,
    last_lines: int | None = None,
) -> ExitRecord:
    """Write each stream to its descriptor. Return the supervisor's exit record, or {} if there is none.

    `driver` is handed each link as it opens, and what it sends there reaches the job.
    """
    offset, is_down, is_first_link = 0, False, True
    node, files = tracker.node(), tracker.files  # A preempted job may be elsewhere by the time a link is back.
    copier = Copier(tracker.id, destinations, tell)
    while True:
        args = {**files, "window": window, "follow": follow, "drive": driver is not None}
        try:
            if last_lines is not None and is_first_link:
                offset, args["is_tail"] = find_tail(node, files, last_lines, window)["offset"], True
            with contextlib.closing(node.start("output", offset=offset, **args)) as rpc:
                answer: OutputStart = rpc.answer()
                if answer.get("is_deleted"):
                    raise GpuError(f"lease {tracker.id}'s log has been deleted from {node.name}, so it cannot be shown")
                if is_first_link:
                    copier.tell_params(answer["params"])
                if driver:
                    driver.connect(rpc, is_first_link, bool(answer["confirms_input"]))
                is_down = is_first_link = False
                for kind, data in rpc.frames():
                    copier.take(kind, data)
                    offset += wire.length_in_log(kind, data)
                    if driver and kind == wire.INPUT_READ:
                        driver.confirm()
                    if driver and copier.is_trim_due(at_end=kind == wire.EXIT):
                        trim_log(node, files, offset)
                    if kind == wire.EXIT:
                        record: ExitRecord = json.loads(data)
                        return record
        except LoginNeeded as error:
            advice = f"Lease {tracker.id} carries on: `gpu logs {tracker.id} -f` in a terminal logs in again"
            raise LoginNeeded(f"the login to {node.name} has expired. {advice}" if offset else str(error)) from None
        except NodeLost as error:
            if not follow:
                raise
            tracker.catch_up()
            if tracker.files != files and is_down:
                return {}  # The job has been restarted elsewhere.
            if tracker.ended and is_down:
                raise
            if not is_down:
                tell(f"{error}. Lease {tracker.id} carries on; trying again")
            is_down = True
            time.sleep(RETRY_S)


def find_tail(node: NodeAccess, files: RunKey, lines: int, window: str = MAIN) -> LogTail:
    """Ask the node where the log's last lines begin."""
    found: LogTail = node.ask("tail", **files, window=window, lines=lines)
    return found


def trim_log(node: NodeAccess, files: RunKey, delivered: int | None) -> None:
    """Drop from the log the output that has gone into a pipe or a file. None means that all of it was delivered."""
    with contextlib.suppress(GpuError):
        node.ask("trim", delivered=delivered, **files)


class Copier:
    def __init__(self, lease_id: str, destinations: Mapping[bytes, int], tell: Tell) -> None:
        self._lease_id, self._destinations, self._tell = lease_id, destinations, tell
        self._is_on_terminal = os.isatty(destinations[wire.TERMINAL])
        self._held_back = b""  # a CR at the end of a chunk, until it is known whether an LF follows
        self._piped = self._piped_at_trim = 0
        self._has_skipped = False

    def tell_params(self, params: Mapping[str, str] | None) -> None:
        if params:
            self._tell(f"lease {self._lease_id} has {' '.join(f'{name}={value}' for name, value in params.items())}")

    def take(self, kind: bytes, data: bytes) -> None:
        if kind in self._destinations:
            if kind == wire.STDOUT:
                self._piped += len(data)
            elif kind == wire.TERMINAL and not self._is_on_terminal:  # A file or a pipe gets LF for each CR LF.
                data = (self._held_back + data).replace(b"\r\n", b"\n")
                data, self._held_back = data.removesuffix(b"\r"), b"\r" if data.endswith(b"\r") else b""
            wire.write_all(self._destinations[kind], data)
        elif kind == wire.EXIT and self._held_back:
            wire.write_all(self._destinations[wire.TERMINAL], self._held_back)
        elif kind == wire.LEFT_RUNNING:
            left = data.decode(errors="replace")
            self._tell(f"the command has exited. Lease {self._lease_id} waits for what it left running: {left}")
        elif kind == wire.SKIPPED and not self._has_skipped:
            self._tell("the output that followed was piped elsewhere, and is not kept in the log")
            self._has_skipped = True

    def is_trim_due(self, at_end: bool) -> bool:
        is_due = self._piped > 2 * KEPT_AT_EACH_END if at_end else self._piped >= self._piped_at_trim + TRIM_EVERY
        self._piped_at_trim = self._piped if is_due else self._piped_at_trim
        return is_due
