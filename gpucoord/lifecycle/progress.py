"""The next step of a lease that holds GPUs. Reports from its nodes come first, and then its time limits."""

from collections.abc import Mapping
from dataclasses import replace

from gpucoord.lifecycle import multi_node, requeueing, restarts, steps
from gpucoord.model.gate_orders import Change, Fault, Report
from gpucoord.model.lease import Lease, Outcome, Reclaim, State
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import Snapshot
from gpucoord.resources.feasibility import candidates, has_enough_nodes
from gpucoord.text.reasons import End, Reason


def advance(lease: Lease, snapshot: Snapshot, now: float) -> Change | None:
    found = ((node, snapshot.reports.get(lease.report_key(node))) for node in lease.nodes)
    reports = {node: report for node, report in found if report and report.attempt == lease.attempt}
    if reports and (report := multi_node.verdict(lease, reports)):
        if report.code_changed and report.code_changed != lease.code_changed:
            lease = replace(lease, code_changed=report.code_changed)
        if report.outcome is Outcome.EXITED and report.exit_code and lease.request.kind is Kind.JOB:
            lease = multi_node.with_cause(lease, reports)
        if change := _follow_failed_start(lease, reports, snapshot, now):
            return change
        if requeueing.is_due(lease, reports):
            return requeueing.finish(lease, now)
        if restarts.is_due(lease, report):
            return restarts.restart(lease, report, snapshot, now)
        if change := _follow_report(lease, report):
            return change
    elif reports and (change := multi_node.follow_some_ends(lease, reports, snapshot)):
        return change
    if lease.state is not State.RUNNING:
        return multi_node.give_up_start(lease, now)
    if lease.request.restart and (change := restarts.leave_failed_gpu(lease, snapshot, now)):
        return change
    return _follow_clock(lease, snapshot, now)


def _follow_failed_start(lease: Lease, reports: Mapping[str, Report], snapshot: Snapshot, now: float) -> Change | None:
    """Put a job that a node could not start back in the queue. It fails only if no node is left that could start it."""
    faults = {node: report for node, report in reports.items() if report.fault}
    if not faults or (lease.state is State.STOPPING and lease.failure is not Outcome.UNSTARTED):
        return None
    why = End.SEVERAL(reasons=tuple(End.COULD_NOT_START(node=node, detail=faults[node].detail) for node in faults))
    staging = lease.staging
    if unfit := {node: str(report.detail) for node, report in faults.items() if report.fault is Fault.JOB}:
        left = [node for node in candidates(lease, snapshot.nodes) if node.name not in unfit]
        if not has_enough_nodes(lease.needs, left):
            return steps.end(lease, State.FAILED, now, why)
        staging = replace(staging, nodes=tuple(node.name for node in left), ruled_out=staging.ruled_out | unfit)
    unstarted = replace(lease, staging=staging, state=State.STOPPING, failure=Outcome.UNSTARTED)
    return Change(unstarted.requeue(), "requeued", detail=str(why))


def _follow_report(lease: Lease, report: Report) -> Change | None:
    is_job, released_by = lease.request.kind is Kind.JOB, None
    reason: Reason | str | None
    match report.outcome:
        case Outcome.RUNNING:
            return steps.confirm_start(lease) if lease.state is State.STARTING else None
        case Outcome.UNSTARTED if lease.state is State.STARTING or lease.failure:
            return Change(lease.requeue(), "requeued")
        case Outcome.UNSTARTED if lease.state is State.RUNNING:
            state, reason = State.LOST, End.FILES_GONE()
        case Outcome.PREEMPTED if lease.state is State.STOPPING and lease.reclaim is Reclaim.PREEMPTIBLE:
            return Change(lease.requeue(), "requeued")
        case Outcome.STOPPED | Outcome.REQUEUED if lease.state is State.STOPPING and lease.reclaim is Reclaim.OVERTIME:
            state, reason = State.EXPIRED, lease.reason
        case Outcome.UNSTARTED | Outcome.STOPPED | Outcome.PREEMPTED | Outcome.REQUEUED:
            # If nobody released it, then its owner stopped it on the node, as Ctrl-C does.
            released_by = lease.released_by or lease.owner
            state, reason = State.RELEASED, lease.reason if lease.released_by else End.INTERRUPTED()
        case Outcome.TIMED_OUT:
            state, reason = State.EXPIRED, End.STRICT_LIMIT() if lease.request.strict else End.MAX_TIME()
        case Outcome.BROKEN:
            state, reason = State.FAILED, report.detail
        case Outcome.LOST:
            state, reason = State.LOST, report.detail
        case Outcome.EXITED if is_job:
            state, reason = State.COMPLETED if report.exit_code == 0 else State.FAILED, report.detail
        case Outcome.EXITED:
            state, reason = State.COMPLETED, End.EXITED(kind=lease.request.kind)
    exit_code, signal = (report.exit_code, report.signal) if is_job else (None, None)
    return steps.end(replace(lease, released_by=released_by), state, report.at, reason, exit_code, signal)


def _follow_booking(lease: Lease, snapshot: Snapshot, now: float) -> Change | None:
    node, uuids = snapshot.node(lease.node), {slot.uuid for slot in lease.gpus}
    if node and any(gpu.uuid in uuids for gpu in node.working_gpus):
        return Change(replace(lease, shown_up=True), "shown_up")
    limit = snapshot.policy.idle_after + snapshot.policy.grace
    if now >= snapshot.empty_since.get(lease.id, now) + limit:
        return steps.lapse(lease, now, End.BOOKING_UNUSED(limit=limit))
    return None


def _follow_clock(lease: Lease, snapshot: Snapshot, now: float) -> Change | None:
    request = lease.request
    empty_since = None if request.kind is Kind.JOB else snapshot.empty_since.get(lease.id)
    if lease.stop_at is not None and now >= lease.stop_at:
        # A session's own supervisor enforces this, so that it holds with the coordinator down.
        return None if request.kind.has_session else steps.lapse(lease, now, End.TIME_UP())
    if request.start_at and not lease.shown_up and (change := _follow_booking(lease, snapshot, now)):
        return change
    if lease.expires_at is None:
        limit = snapshot.policy.empty_limit
        if empty_since is not None and now >= max(empty_since + limit, lease.kept_until or 0):
            return steps.lapse(lease, now, (End.EMPTY if lease.gpus else End.UNUSED)(limit=limit))
        return None
    if now < lease.expires_at:
        return None
    if empty_since is not None:
        node = snapshot.node(lease.node)
        seen_since_expiry = node is not None and node.age_s is not None and now - node.age_s >= lease.expires_at
        return steps.lapse(lease, now, End.TIME_UP()) if seen_since_expiry else None
    return None if lease.overtime else steps.enter_overtime(lease)
