"""From `--array` and `--param` to a sweep, with every mistake found before anything is queued."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Mapping, Sequence

from gpucoord.client.submit.param_values import read_params
from gpucoord.common.errors import BadRequest
from gpucoord.common.records import record
from gpucoord.common.strings import count, excerpt
from gpucoord.model import sweep
from gpucoord.node_programs.jobs.sweep_grid import built_in_at, fill, point

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import SweepGrid


@record
class Sweep:
    members: str
    at_once: int | None
    for_nodes: SweepGrid

    @property
    def params(self) -> dict[str, list[str]]:
        return dict(self.for_nodes["params"])

    def describe(self, command: list[str], places: Mapping[str, list[int | str]]) -> str:
        numbers = sweep.numbers(self.members)
        index, values = point(self.for_nodes, numbers[0])
        known = {"id": f"ID.{numbers[0]}", "index": str(index)}
        words = (fill(word, values, built_in_at(position, places, known)) for position, word in enumerate(command))
        first = shlex.join([f"GPU_ARRAY_INDEX={index}", *words])
        return f"it would have {count(len(numbers), 'member')}. The first: {first}"


def read_sweep(array: str | None, settings: Sequence[str], env: Mapping[str, str]) -> Sweep | None:
    params = read_params(settings)
    if array is None and not params:
        return None
    indexes, percent, limit = (array or "").partition("%")
    if percent and not re.fullmatch(r" *[0-9]{1,9} *", limit):
        raise BadRequest(f"--array {excerpt(array or '')!r}: after % comes how many may run at once, as in 0-99%8")
    if percent and not (indexes or params):
        raise BadRequest("--array has only a limit: put indexes before it, as in 0-99%8, or add --param")
    has_axis = bool(indexes or not params)
    size = math.prod(map(len, params.values())) * (len(sweep.numbers(indexes)) if has_axis else 1)
    sweep.check_size(size)
    numbers = f"0-{size - 1}" if params else indexes.replace(" ", "")
    grid: SweepGrid = {
        "members": sweep.for_nodes(numbers),
        "array": has_axis and sweep.for_nodes(indexes),
        "params": list(params.items()),
        "env": list(env),
    }
    return Sweep(numbers, int(limit) if percent else None, grid)
