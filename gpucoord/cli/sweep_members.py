"""Gathers what `gpu show` says about the members of a sweep, and warns when they share an output folder."""

import contextlib
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from gpucoord.api import operations as ops
from gpucoord.cli.output import member_table
from gpucoord.cli.output.terminal import say
from gpucoord.client.connect import reach
from gpucoord.client.follow import sweep_facts
from gpucoord.client.follow.tracker import Tracker
from gpucoord.common.errors import GpuError
from gpucoord.model.sweep import FAILURES

if TYPE_CHECKING:
    from gpucoord.api.backend import Backend

ONE_BY_ONE_FROM = 500  # In a sweep with this many ended members, a few rows are quicker to ask for singly.


def rows(
    backend: "Backend",
    sweep: Tracker,
    by_state: Mapping[str, Sequence[int]],
    facts: sweep_facts.PrivateFacts,
    most: int | None = None,
) -> list[member_table.Member]:
    """Return the members in the order of their numbers. If not all fit, failed and running ones are chosen first."""
    states = {number: state for state, numbers in by_state.items() for number in numbers}
    rank = {"running": 1, "queued": 3} | dict.fromkeys(FAILURES, 0)
    chosen = sorted(sorted(states, key=lambda number: (rank.get(states[number], 2), number))[:most])
    wanted = {f"{sweep.id}.{number}": states[number] for number in chosen}
    if most and len(states) - len(by_state.get("queued", ())) >= ONE_BY_ONE_FROM:
        leases = {label: Tracker.find(backend, label, say).lease for label in wanted}
    else:
        leases = {f"{sweep.id}.{number}": lease for number, lease in sweep.member_leases().items()}
    return [member_table.member(label, state, leases.get(label), facts) for label, state in wanted.items()]


def facts_of(backend: "Backend", sweep: Tracker, by_state: Mapping[str, Sequence[int]]) -> sweep_facts.PrivateFacts:
    return sweep_facts.of_sweep(backend, sweep, list(chain.from_iterable(by_state.values())))


def warn_of_shared_output(sweep: Tracker) -> bool:
    """Return whether there was something to say. This is worth no error, and asks for no password."""
    if not (sweep.is_sweep and sweep.is_mine and sweep.lease["started_at"]):
        return False
    with contextlib.suppress(GpuError), reach() as backend:
        if warning := facts_of(backend, sweep, backend.call(ops.GetSweepMembers(lease=sweep.id))).warning(sweep.id):
            say(warning)
            return True
    return False
