"""Tells a sweep's owner what only the nodes know: the members' parameters, and the files that they wrote."""

import contextlib
import os

from gpucoord.node_programs.common import files, host, wire
from gpucoord.node_programs.common.json_types import Any, SweepFacts
from gpucoord.node_programs.jobs import sweep_grid


def facts(node: str, token: str, members: list[list[int]], only_own_runs: bool) -> SweepFacts:
    """With `only_own_runs`, other nodes are asked too. Where homes are shared, each then reads only its part."""
    found: SweepFacts = {"grid": None, "params": {}, "written": {}}
    for path in (path for name in ("jobs", "recipes") for path in files.paths_in(os.path.join(host.state_dir(), name))):
        if not found["grid"] and os.path.basename(path).startswith(token):
            with contextlib.suppress(OSError, ValueError):
                found["grid"] = (files.read_job(path) or {}).get("sweep")
    numbers = {sweep_grid.token_of(token, number): str(number) for each in members for number in range(*each)}
    for run in files.all_runs():
        with contextlib.suppress(OSError, ValueError):
            member_token, ran_on, _ = run.key
            if member_token not in numbers or (only_own_runs and ran_on != node):
                continue
            if written := run.read(files.WRITTEN):
                found["written"].setdefault(numbers[member_token], {}).update(written)
            if not found["grid"] and (params := run.read("params.json")):  # A run's folder outlasts the recipe.
                found["params"][numbers[member_token]] = params
    return found


def main(verb: str, args: dict[str, Any], state_home: str | None) -> None:
    wire.answer_call((facts,), verb, args, state_home)
