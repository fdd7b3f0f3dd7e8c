"""Reads the logs of a sweep's members with one call for each node, because a call costs far more than a short log."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from gpucoord.client.follow.output import Copier
from gpucoord.common.errors import GpuError
from gpucoord.node_programs.common import wire
from gpucoord.node_programs.jobs.sweep_grid import token_of
from gpucoord.text import describe

if TYPE_CHECKING:
    from gpucoord.api.leases import LeaseView
    from gpucoord.client.follow.tracker import Tell, Tracker
    from gpucoord.node_programs.common.json_types import ExitRecord


class MemberLogs:
    """The logs of the members that have run once, on one node. Call `copy` for every member, in ascending order."""

    def __init__(self, sweep: Tracker, members: Mapping[int, LeaseView], last_lines: int | None) -> None:
        self._sweep, self._last_lines, self._calls = sweep, last_lines, contextlib.ExitStack()
        self._members = {number: members[number] for number in sorted(members) if _has_run_on_one_node(members[number])}
        self._frames: dict[str, Iterator[tuple[bytes, bytes]]] = {}  # by node

    def copy(self, number: int, destinations: Mapping[bytes, int], tell: Tell) -> ExitRecord | None:
        """Write the member's log, and return its exit record. None means that it must be fetched by itself."""
        if not (lease := self._members.get(number)):
            return None
        [node], start = describe.nodes(lease), None
        if node not in self._frames:
            self._frames[node] = self._frames_from(node)
        with contextlib.suppress(GpuError, StopIteration):  # Fetching the log by itself will say what is wrong.
            start = json.loads(next(self._frames[node])[1])
        if start is None:
            return None
        tell(f"lease {lease['id']}: {describe.ending(lease)}")
        copier = Copier(lease["id"], destinations, tell)
        copier.tell_params(start["params"])
        for kind, data in self._frames[node]:
            copier.take(kind, data)
            if kind == wire.EXIT:
                break
        record: ExitRecord = json.loads(data)
        return record

    def close(self) -> None:
        self._calls.close()

    def _frames_from(self, node: str) -> Iterator[tuple[bytes, bytes]]:
        numbers = [number for number, lease in self._members.items() if describe.nodes(lease) == [node]]
        first = self._calls.enter_context(contextlib.closing(self._sweep.member(numbers[0])))
        tokens = [token_of(self._sweep.files["token"], number) for number in numbers]
        rpc = first.node(node).log_in().start("only_logs", tokens=tokens, last_lines=self._last_lines)
        self._calls.callback(rpc.close)
        rpc.answer()
        yield from rpc.frames()


def _has_run_on_one_node(lease: LeaseView) -> bool:
    could_not_start = lease["state"] == "failed" and not lease["exit_code"]
    is_begun = lease["state"] == "running" or (lease["started_at"] and lease["ended_at"] and not could_not_start)
    return bool(is_begun) and len(describe.nodes(lease)) == 1
