"""What `gpu node` says when it plans or cancels maintenance."""

import time
from typing import TYPE_CHECKING

from gpucoord.api import operations as ops
from gpucoord.cli.output.terminal import say
from gpucoord.common.strings import printable
from gpucoord.common.units import format_duration
from gpucoord.text import describe

if TYPE_CHECKING:
    from gpucoord.api.backend import Backend
    from gpucoord.api.leases import LeaseView, MaintenancePlan
    from gpucoord.api.nodes import Resumed


def plan(backend: "Backend", operation: ops.PlanMaintenance, target: str) -> "MaintenancePlan":
    """Plan the maintenance, and print one line for each thing that is in its way."""
    answer = backend.call(operation)
    until = describe.full_time(operation.until) if operation.until else f"`gpu node resume {target}`"
    say(f"{target} has maintenance from {describe.full_time(operation.at or time.time())} until {until}")
    for each in answer["replaced"]:
        say(f"this replaces the maintenance of {describe.maintenance(operation.node, each)}")
    which = time.strftime(' --at "%Y-%m-%d %H:%M"', time.localtime(operation.at)) if operation.at else ""
    say(f"work that would run into it is kept off. To cancel it: gpu node resume {target}{which}")
    lines = [*map(_obstacle, answer["in_the_way"]), *(f"{each}, with no lease" for each in answer["unleased"])]
    if not lines:
        say("nothing is in the way")
        return answer
    say("these are in the way. Nothing is stopped for you, and the owners of the leases are told:")
    print("\n".join(map(printable, lines)))
    return answer


def _obstacle(lease: "LeaseView") -> str:
    who = f"lease {lease['id']} ({describe.owner(lease)}, {describe.title(lease)})"
    if not describe.nodes(lease):
        start, length = describe.short_time(lease["booked_at"] or ""), format_duration(lease["time_s"] or 0)
        return f"{who} has booked {describe.wants(lease)} from {start} for {length}"
    if not (end := lease["expires_at"] or lease["stop_at"]):
        return f"{who} has {describe.holdings(lease)} with no time limit"
    when = "and is past its time" if describe.seconds_since(end) > 0 else f"until {describe.short_time(end)}"
    return f"{who} has {describe.holdings(lease)} {when}"


def resume(backend: "Backend", operation: ops.Resume, target: str) -> "Resumed":
    answer = backend.call(operation) or {"is_back": True, "cancelled": [], "planned": []}
    if answer["is_back"]:
        say(f"{target} takes work again")
    elif not answer["cancelled"]:
        say(f"{target} has no drain or maintenance of its own that could be ended")
    for each in answer["cancelled"]:
        say(f"cancelled the maintenance of {describe.maintenance(operation.node, each)}")
    for each in answer["planned"]:
        say(f"still planned: the maintenance of {describe.maintenance(operation.node, each)}")
    return answer
