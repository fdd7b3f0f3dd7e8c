"""Combining the reports from a lease's nodes into one. If one node fails, all are stopped."""

from collections.abc import Mapping
from dataclasses import replace

from gpucoord.lifecycle import steps
from gpucoord.model.failure import RankEnd, rank_to_blame
from gpucoord.model.gate_orders import Change, Report
from gpucoord.model.lease import Lease, Outcome, Reclaim, State
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import Snapshot
from gpucoord.text.reasons import End

START_S = 90
ON_REQUEST = (Outcome.STOPPED, Outcome.PREEMPTED, Outcome.REQUEUED)


def verdict(lease: Lease, reports: Mapping[str, Report]) -> Report | None:
    """Return one report if all the nodes run or all have ended, and None otherwise."""
    ends = _ends(reports)
    if not ends:
        return reports[lease.nodes[0]] if len(reports) == len(lease.nodes) else None
    if not set(lease.nodes) <= {*ends, *lease.vacated}:
        return None
    report = _decisive(lease, ends)
    if lease.failure is Outcome.REQUEUED:  # if the script had ended before the order came, its own end counts
        report = ends.get(lease.nodes[0], report)
    elif lease.failure and report.outcome is not Outcome.TIMED_OUT:
        report = replace(report, outcome=lease.failure, exit_code=lease.exit_code, signal=lease.signal)
        report = replace(report, detail=lease.reason)
    elif len(ends) < len(lease.nodes) and _is_success(lease, report):
        # The nodes that were given back early were being stopped, so the job cannot be said to have finished.
        report = replace(report, outcome=Outcome.PREEMPTED if lease.reclaim is Reclaim.PREEMPTIBLE else Outcome.STOPPED)
    last_at = max(each.at for each in ends.values())
    return replace(report, at=last_at, is_gone=all(each.is_gone for each in ends.values()))


def with_cause(lease: Lease, reports: Mapping[str, Report]) -> Lease:
    """Return the failed job with the cause of its failure, if the rank that is to blame has found one."""
    ends = [
        RankEnd(report.at, node, report.outcome is Outcome.EXITED and bool(report.exit_code), report.cause)
        for node, report in _ends(reports).items()
    ]
    rank = rank_to_blame(ends)
    return replace(lease, cause=rank.cause, cause_node=rank.node) if rank and rank.cause else lease


def follow_some_ends(lease: Lease, reports: Mapping[str, Report], snapshot: Snapshot) -> Change | None:
    """Return the next step while some nodes have ended and others have not."""
    ends = _ends(reports)
    if lease.state is State.STOPPING:
        silent = {node.name for node in snapshot.nodes if not node.is_read}
        done = tuple(node for node in lease.nodes if node in ends or node in lease.vacated)
        is_stuck = set(lease.nodes) - set(done) <= silent
        if not is_stuck or done == lease.vacated:
            return None
        if lease.failure is Outcome.REQUEUED and (script := ends.get(lease.nodes[0])):  # Its report will be gone.
            lease = replace(lease, failure=script.outcome, exit_code=script.exit_code, signal=script.signal)
        return Change(replace(lease, vacated=done), "vacated")
    has_script_ended = lease.request.is_batch and lease.nodes[0] in ends
    if not has_script_ended and all(_is_success(lease, each) for each in ends.values()):
        return None
    report = _decisive(lease, ends)
    outcome = Outcome.LOST if report.outcome is Outcome.UNSTARTED and lease.state is State.RUNNING else report.outcome
    reason = End.INTERRUPTED() if outcome in ON_REQUEST else report.detail or ""
    return steps.stop_after_failure(replace(lease, exit_code=report.exit_code, signal=report.signal), outcome, reason)


def give_up_start(lease: Lease, now: float) -> Change | None:
    """Cancel a slow start. Nothing runs before all nodes are ready, so a silent one need not block the others."""
    if lease.state is State.STARTING and len(lease.nodes) > 1 and now >= (lease.started_at or 0) + START_S:
        return steps.stop_after_failure(lease, Outcome.UNSTARTED, End.NOT_READY())
    return None


def _ends(reports: Mapping[str, Report]) -> dict[str, Report]:
    return {node: report for node, report in reports.items() if report.outcome is not Outcome.RUNNING}


def _is_success(lease: Lease, report: Report) -> bool:
    return report.outcome is Outcome.EXITED and (report.exit_code == 0 or lease.request.kind is not Kind.JOB)


def _decisive(lease: Lease, ends: Mapping[str, Report]) -> Report:
    """Return the first failure, which usually causes the others. A stop that was asked for comes before it."""

    def order(node: str) -> tuple[bool, bool, bool, float]:
        report = ends[node]
        is_as_asked = lease.state is State.STOPPING and not lease.failure and report.outcome in ON_REQUEST
        is_grave = report.outcome in (Outcome.LOST, Outcome.TIMED_OUT)
        return not is_as_asked, _is_success(lease, report), not is_grave, report.at

    node = min(ends, key=order)
    report = ends[node]
    if len(lease.nodes) == 1 or _is_success(lease, report):
        return report
    has_exited = report.outcome is Outcome.EXITED
    why = report.detail or (End.FIRST_TO_EXIT() if has_exited else End.OUTCOME(outcome=report.outcome))
    return replace(report, detail=str(End.ON_RANK(rank=lease.nodes.index(node), node=node, why=why)))
