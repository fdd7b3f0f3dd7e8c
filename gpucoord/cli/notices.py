"""Telling people, on their next command, what has happened since their last."""

import contextlib
import os
from collections.abc import Collection

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.cli.output import json_result
from gpucoord.cli.output.terminal import say
from gpucoord.cli.team.new_nodes import join_new_nodes
from gpucoord.client.connect import connect, reach
from gpucoord.common.errors import GpuError, Unreachable
from gpucoord.common.strings import count
from gpucoord.common.units import rough
from gpucoord.text import describe

MOST_SHOWN = 8
RECENT_S = 60


def connect_and_tell(only_on_terminal: bool = False, needs_nodes: Collection[str] | None = None) -> Backend:
    """Connect, print the user's notices, and join the team's new nodes.

    Set `only_on_terminal` for --json, or if a job writes to our stderr. `join_new_nodes` explains `needs_nodes`.
    """
    backend = connect()
    try:
        for notice in take_notices(backend, only_on_terminal):
            say(notice)
        join_new_nodes(backend, needs_nodes)
    except BaseException:
        backend.close()
        raise
    return backend


def take_notices(backend: Backend, only_on_terminal: bool) -> list[str]:
    if (only_on_terminal or json_result.is_wanted()) and not os.isatty(2):
        return []
    try:
        notices = backend.call(ops.TakeNotices(on_terminal=os.isatty(2)))
    except Unreachable:
        raise
    except GpuError:  # the command itself may still work, or has its own refusal
        return []
    lines = []
    if len(notices) > MOST_SHOWN:
        lines.append(f"{count(len(notices) - MOST_SHOWN, 'older notice')} left out: see `gpu history`")
    for notice in notices[-MOST_SHOWN:]:
        age = describe.seconds_since(notice["at"])
        lines.append((f"{rough(age)} ago: " if age >= RECENT_S else "") + f"{notice['text']} Next: {notice['command']}")
    return lines


def dismiss_notices(lease_ids: list[str]) -> None:
    """Drop the notices about these leases, because this command has already said how they ended."""
    with contextlib.suppress(GpuError), reach() as backend:
        backend.call(ops.TakeNotices(on_terminal=os.isatty(2), about=lease_ids))
