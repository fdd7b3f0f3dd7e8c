"""`--restart`: after which failures a job starts again, and when."""

import signal
from dataclasses import replace

from gpucoord.common.backoff import Backoff
from gpucoord.common.units import HOUR, MINUTE
from gpucoord.lifecycle import steps
from gpucoord.model.gate_orders import Change, Report
from gpucoord.model.lease import Lease, Outcome, State
from gpucoord.model.request import MOST_STARTS
from gpucoord.model.settings import Policy
from gpucoord.model.snapshot import GpuState, Snapshot
from gpucoord.resources.trespass import is_someone_elses
from gpucoord.text import failures
from gpucoord.text.reasons import End

STEADY_S = 1.0 * HOUR  # a run this long resets the count of restarts
LONGEST_PAUSE_S = 10.0 * MINUTE


def is_due(lease: Lease, report: Report) -> bool:
    """Whether --restart applies to this end of the job."""
    is_crash = report.outcome is Outcome.EXITED and report.exit_code not in (0, 128 + signal.SIGINT)
    is_wanted = lease.state is not State.STOPPING or lease.failure is not None
    return lease.request.restart and is_wanted and (is_crash or report.outcome is Outcome.LOST)


def restart(lease: Lease, report: Report, snapshot: Snapshot, now: float) -> Change | None:
    """Put the job back in the queue, or end it and say why. Return None while it is too early to tell."""
    is_lost, so_far = report.outcome is Outcome.LOST, _in_a_row(lease, now)
    may_run = not report.is_gone or (is_lost and _may_still_run(lease, snapshot, abs(now - report.at)))
    if may_run is None:
        return None
    if may_run or not _has_starts_left(lease, snapshot, now):
        why = End.MAY_STILL_RUN() if may_run else End.TOO_MANY_RESTARTS(number=so_far)
        state, reason = State.LOST if is_lost else State.FAILED, End.SEVERAL(reasons=(report.detail, why))
        return steps.end(lease, state, report.at, reason, report.exit_code, report.signal)
    pause = pause_s(so_far + 1, snapshot.policy)
    causes = (
        report.detail,
        failures.in_words(lease.cause, report.signal),
        None if is_lost else End.EXIT_CODE(code=report.exit_code),
    )
    detail = End.RESTARTING(causes=causes, number=so_far + 1, limit=snapshot.policy.restart_limit, pause=pause)
    again = replace(lease, state=State.STOPPING, failure=report.outcome).requeue()
    return Change(replace(again, restarts=so_far + 1, eligible_at=now + pause), "restarted", detail=str(detail))


def pause_s(number: int, policy: Policy) -> float:
    """Return the pause before the restart with this number. The first start, number 0, has none."""
    return Backoff(policy.restart_after, max(LONGEST_PAUSE_S, policy.restart_after)).after(number) if number else 0


def leave_failed_gpu(lease: Lease, snapshot: Snapshot, now: float) -> Change | None:
    uuids = {slot.uuid for slot in lease.gpus}
    for node in filter(None, map(snapshot.node, lease.nodes)):
        for gpu in node.gpus:
            if gpu.uuid in uuids and gpu.state is GpuState.UNHEALTHY and _has_starts_left(lease, snapshot, now):
                reason = End.GPU_FAILED(node=node.name, index=gpu.index, detail=gpu.detail)
                return steps.stop_after_failure(lease, Outcome.LOST, reason)
    return None


def _in_a_row(lease: Lease, now: float) -> int:
    return 0 if now - (lease.started_at or 0) >= STEADY_S else lease.restarts


def _has_starts_left(lease: Lease, snapshot: Snapshot, now: float) -> bool:
    return _in_a_row(lease, now) < snapshot.policy.restart_limit and lease.attempt < MOST_STARTS


def _may_still_run(lease: Lease, snapshot: Snapshot, ended_s_ago: float) -> bool | None:
    """Check the gate's report against the GPUs, because the supervisor is dead. Return None until they are read."""
    uuids = {slot.uuid for slot in lease.held_gpus}
    for node in filter(None, map(snapshot.node, lease.nodes)):
        if node.is_read and (node.age_s or 0) >= ended_s_ago:
            return None
        work = (process for gpu in node.gpus if gpu.uuid in uuids and not gpu.reading.fault for process in gpu.work)
        if any(not process.token and not is_someone_elses(process, lease, node) for process in work):
            return True
    return False
