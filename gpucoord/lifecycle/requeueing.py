"""A batch job that goes back to the queue with the same id, because its owner or the job itself asks for that."""

from collections.abc import Mapping
from dataclasses import replace

from gpucoord.model.gate_orders import Change, Order, Report
from gpucoord.model.lease import Lease, Outcome, State
from gpucoord.model.request import MOST_STARTS
from gpucoord.text.reasons import End


def obstacle(lease: Lease) -> str | None:
    """Return why the lease cannot be requeued now, as words that follow its name."""
    if not lease.request.requeue:
        return "cannot be requeued: only a job from `gpu sbatch` without --no-requeue can"
    if lease.ended:
        return f"has ended: to run it again, with a new id, use `gpu retry {lease.label}`"
    if lease.attempt >= MOST_STARTS:
        return f"has started {MOST_STARTS} times, which is the most: submit it again"
    if lease.state is not State.RUNNING and not lease.comes_back:
        return f"is {lease.state}, and only a running job can be requeued"
    return None


def begin(lease: Lease, user: str) -> Change:
    stopping = replace(lease.stop(str(End.REQUEUED(user=user))), failure=Outcome.REQUEUED)
    orders = tuple(Order(node, "requeue", lease.token, lease.attempt, {}, lease.runs_as) for node in lease.nodes)
    return Change(stopping, "stopping", orders)


def is_due(lease: Lease, reports: Mapping[str, Report]) -> bool:
    """Only the node with the script decides, because the script may have ended before the order came."""
    first = reports.get(lease.nodes[0])
    is_wanted = lease.state is not State.STOPPING or lease.failure is not None or lease.comes_back
    is_allowed = lease.request.requeue and lease.attempt < MOST_STARTS
    if first is None:  # The report of a node that was given back early is not kept, but `failure` says how it ended.
        return is_allowed and lease.nodes[0] in lease.vacated and lease.failure is Outcome.REQUEUED
    return is_allowed and is_wanted and first.outcome is Outcome.REQUEUED


def finish(lease: Lease, now: float) -> Change:
    """Put the job at the end of the line. With its old age, it could pass everybody after each of its time limits."""
    again = replace(lease, state=State.STOPPING, failure=Outcome.REQUEUED).requeue()
    return Change(replace(again, restarts=lease.restarts + 1, eligible_at=now), "requeued")
