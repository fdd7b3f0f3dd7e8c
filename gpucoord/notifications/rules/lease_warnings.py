"""The warnings that an owner gets once, while nothing is done to their lease."""

from collections.abc import Iterator
from typing import NamedTuple

from gpucoord.common.strings import printable
from gpucoord.common.units import DAY, HOUR, format_duration, format_size
from gpucoord.model.lease import Lease, State
from gpucoord.model.snapshot import Gpu, GpuState, Node, Snapshot
from gpucoord.resources.gpu_shares import used_by
from gpucoord.resources.trespass import Incident, account_of, find_incidents
from gpucoord.scheduler.explain.maintenance import in_the_way
from gpucoord.scheduler.plan import Plan
from gpucoord.text import maintenance

QUIET, NO_SHOW, TIME_LOW, UNHEALTHY = "quiet", "no_show_warning", "time_low", "unhealthy"
MAINTENANCE = "maintenance"
OVER_MEMORY, AWAITS_INPUT = "over_memory", "awaits_input"
LAST_PART = 1 / 5  # Time is low only in this last part of a lease, so a short lease is not warned as it begins.


class LeaseWarning(NamedTuple):
    lease: Lease
    kind: str
    text: str
    other: str | None = None
    text_for_other: str | None = None
    is_in_session: bool = False  # the lease's supervisor has shown it there already


def find_warnings(plan: Plan) -> Iterator[LeaseWarning]:
    snapshot, now = plan.capacity.snapshot, plan.capacity.now
    idle_after, grace = snapshot.policy.idle_after, snapshot.policy.grace
    for incident in find_incidents(snapshot, now):
        culprit = printable(_culprit(incident, snapshot))
        yield LeaseWarning(incident.lease, incident.kind, incident.text, culprit, incident.text_for_culprit)
    yield from _of_maintenance(plan)
    holders = snapshot.holders()
    for node in snapshot.nodes:
        for gpu in node.gpus:
            for lease in holders.get(gpu.uuid, ()):
                yield from _of_gpu(lease, gpu, node, now)
    for lease in (lease for lease in snapshot.leases if lease.holding):
        is_wanted = any(plan.wanted.get(node, set()) - {lease.owner} for node in lease.nodes)
        if is_wanted and now >= snapshot.quiet_since.get(lease.id, now) + idle_after:
            text = f"its GPUs have done nothing for {format_duration(idle_after)}, and somebody is waiting"
            yield LeaseWarning(lease, QUIET, f"{text}. If you are done: gpu release {lease.label}")
        latest = (snapshot.reports.get(lease.report_key(node)) for node in lease.nodes)
        reports = [report for report in latest if report and report.attempt == lease.attempt]
        if lease.needs.memory_mib and any(report.was_over_ram for report in reports):
            text = f"it has used more RAM than its --mem {format_size(lease.needs.memory_mib)}"
            risk = "While it does, Linux kills it first if the node runs out"
            advice = "Next time, ask for more than its peak"
            yield LeaseWarning(lease, OVER_MEMORY, f"{text}. {risk}. {advice}", is_in_session=True)
        if any(report.awaits_input for report in reports):
            text = "it waits for somebody to type something, and holds its GPUs meanwhile"
            yield LeaseWarning(lease, AWAITS_INPUT, f"{text}. To answer it: gpu attach {lease.label}")
        is_unused = lease.request.start_at and not lease.shown_up
        if is_unused and now >= snapshot.empty_since.get(lease.id, now) + idle_after:
            text = f"this booking has not been used. It lapses in {format_duration(grace)} unless you use its GPUs"
            yield LeaseWarning(lease, NO_SHOW, f"{text}, or: gpu extend {lease.label} 1m")
        if warning := _time_low(lease, is_wanted, grace, now):
            yield LeaseWarning(lease, TIME_LOW, warning)


def _of_maintenance(plan: Plan) -> Iterator[LeaseWarning]:
    """Tell each lease that is in the way of maintenance when that is planned, and again in the last hour."""
    now, told = plan.capacity.now, set()
    for lease, planned in in_the_way(plan):
        # Work with no --time is let in until the last day, and most of it ends long before that.
        is_newer = (lease.started_at or 0) > planned.planned_at and not lease.request.start_at
        if lease.id in told or (is_newer and now < planned.start - DAY + HOUR):
            continue
        told.add(lease.id)
        if not lease.holding:
            advice = (
                "This booking loses that time, and keeps the rest. If that is too little, release it and book again"
            )
        else:
            advice = "gpucoord stops nothing for it, but the node may be switched off: save your work before then"
        lead = "reminder: " if planned.planned_at < planned.start - HOUR <= now else ""
        yield LeaseWarning(lease, MAINTENANCE, f"{lead}{maintenance.announcement(planned)}. {advice}")


def _of_gpu(lease: Lease, gpu: Gpu, node: Node, now: float) -> Iterator[LeaseWarning]:
    if gpu.state is GpuState.UNHEALTHY:
        yield LeaseWarning(lease, UNHEALTHY, printable(f"{node.name}:{gpu.index} is unhealthy: {gpu.detail}"))
    if (share := lease.needs.share_mib) and used_by(lease, gpu, node, now) > share:
        text = f"it uses more than its share of {format_size(share)} on {node.name}:{gpu.index}"
        advice = "Use less, or ask for a larger --share"
        yield LeaseWarning(lease, OVER_MEMORY, f"{text}, and others there may run out. {advice}")


def _time_low(lease: Lease, is_wanted: bool, grace: float, now: float) -> str | None:
    """Return a warning if time is nearly up, and the lease would then be stopped or somebody is waiting."""
    if lease.state is not State.RUNNING or lease.time_up_at is None:
        return None
    length, is_final = lease.time_up_at - (lease.started_at or 0), lease.time_up_at == lease.stop_at
    if not (is_final or is_wanted) or not 0 < lease.time_up_at - now <= min(grace, length * LAST_PART):
        return None
    then = "and then it is stopped" if is_final else "and somebody is waiting: save your work"
    can_extend = lease.time_up_at == lease.expires_at and not is_wanted
    more = f". To add an hour: gpu extend {lease.label} 1h" if can_extend else ""
    return f"its time of {format_duration(length)} is nearly up, {then}{more}"


def _culprit(incident: Incident, snapshot: Snapshot) -> str:
    """Return the culprit's name in the team. Work with no lease shows only their login on the node."""
    node = snapshot.node(incident.node)
    if node is None or incident.culprit != incident.process.user:
        return incident.culprit
    return account_of(incident.culprit, node)
