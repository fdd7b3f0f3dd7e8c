"""What `gpu status --mine` shows."""

from __future__ import annotations

from gpucoord.cli.output import status_board
from gpucoord.cli.output.terminal import GAP, table, wrap
from gpucoord.common.strings import commas
from gpucoord.common.units import rough
from gpucoord.text import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpucoord.api.cluster import Status
    from gpucoord.api.leases import LeaseView


def narrowed(status: Status) -> Status:
    """Return the status with only the caller's leases, and the nodes that those are on."""
    leases = [each for each in status["leases"] if describe.is_owned_by(each, status["you"])]
    used = {name for lease in leases for name in describe.nodes(lease)}
    return {**status, "leases": leases, "nodes": [node for node in status["nodes"] if node["name"] in used]}


def draw(status: Status) -> list[str]:
    leases = narrowed(status)["leases"]
    if not leases:
        return [f"You have no lease. {status_board.free_count(status)}"]
    lines = []
    for lease, row in zip(leases, table(list(map(_row, leases))), strict=True):
        lines.append(row)
        for remark in filter(None, (lease["reason"], describe.warning(lease), lease["gate_trouble"])):
            lines += wrap(remark, GAP, "dim")
    return [*lines, "", status_board.free_count(status)]


def _row(lease: LeaseView) -> list[str]:
    if lease["sweep"]:
        what, times = "sweep", [describe.progress(lease)]
    elif lease["state"] != "queued":
        what = describe.holdings(lease)
        times = [rough(describe.held_s(lease) or 0), describe.time_left(lease) or "", describe.idle_time(lease) or ""]
    elif lease["position"]:
        what, times = describe.wants(lease), [f"number {lease['position']} in line"]
    else:
        what = describe.wants(lease)
        times = [f"from {describe.short_time(lease['booked_at'])}"] if lease["booked_at"] else []
    return [f"#{lease['id']}", lease["state"], what, commas(filter(None, times)), describe.title(lease)]
