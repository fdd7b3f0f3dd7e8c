"""What an owner is told, once, though nothing is done to their lease."""

from collections.abc import Iterator

from gpucoord.model.lease import Lease
from gpucoord.model.units import format_duration
from gpucoord.policy.incidents import find_incidents
from gpucoord.policy.plan import Plan

QUIET, NO_SHOW = "quiet", "no_show_warning"


def find_notices(plan: Plan) -> Iterator[tuple[Lease, str, str]]:
    """The lease, the kind of event, and the text."""
    snapshot, now = plan.room.snapshot, plan.room.now
    idle_after, grace = snapshot.policy.idle_after, snapshot.policy.grace
    for incident in find_incidents(snapshot, now):
        yield incident.lease, incident.kind, incident.text
    for lease in (lease for lease in snapshot.leases if lease.holding):
        is_wanted = bool(plan.wanted.get(lease.node or "", set()) - {lease.owner})
        if is_wanted and now >= snapshot.quiet_since.get(lease.id, now) + idle_after:
            text = f"its GPUs have done nothing for {format_duration(idle_after)}, and somebody is waiting"
            yield lease, QUIET, f"{text}. If you are done: gpu release {lease.id}"
        if (
            lease.request.start_at
            and not lease.shown_up
            and now >= snapshot.empty_since.get(lease.id, now) + idle_after
        ):
            text = f"this booking has not been used. It lapses in {format_duration(grace)} unless you use its GPUs"
            yield lease, NO_SHOW, f"{text}, or: gpu extend {lease.id} 1m"
