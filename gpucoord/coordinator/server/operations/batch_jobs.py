"""Operations on a running batch job: sending it a signal, and putting it back in the queue."""

import secrets
import time

from gpucoord.api import operations as ops
from gpucoord.api.leases import Tracking
from gpucoord.common.errors import BadRequest, GpuError, NotYours
from gpucoord.coordinator.server.operations.leases import tracking
from gpucoord.coordinator.server.session import Session
from gpucoord.lifecycle import requeueing
from gpucoord.model.gate_orders import Change, Order
from gpucoord.model.lease import Lease, State
from gpucoord.node_programs.common.files import MOST_SIGNAL


async def send_signal(session: Session, op: ops.SendSignal) -> None:
    if not 0 < op.signal <= MOST_SIGNAL:
        raise BadRequest(f"a signal's number is from 1 to {MOST_SIGNAL}")
    if not (op.to_steps or op.to_script):
        raise BadRequest("a signal must go to the job's steps, to its script, or to both")
    lease = session.lease(op.lease)
    if not session.caller().owns(lease):
        raise NotYours(f"lease {lease.label} is {lease.owner}'s, and only they may send it a signal")
    jobs = [each for each in await _jobs(session, op.lease) if each.state is State.RUNNING]
    if not jobs:
        raise GpuError(f"lease {lease.label} is {session.lease(op.lease).state}, and only a running job gets signals")
    # The serial number lets the gate know an order that it gets twice.
    args = {"serial": secrets.randbits(48), "number": op.signal, "to_steps": op.to_steps, "to_script": op.to_script}
    changes = []
    for job in jobs:
        order = Order(job.nodes[0], "signal", job.token, job.attempt, args, job.runs_as)
        changes.append(Change(job, "signalled", (order,), f"signal {op.signal}"))
    if undelivered := await session.deliver_now(changes):
        why = undelivered[0].refusal or f"{undelivered[0].node} did not answer in time. Try again"
        raise GpuError(f"lease {lease.label} did not get the signal: {why}")


async def requeue(session: Session, op: ops.Requeue) -> Tracking:
    lease = session.managed_lease(op.lease)
    jobs = await _jobs(session, op.lease)
    if not (able := [job for job in jobs if not requeueing.obstacle(job)]):
        raise GpuError(f"lease {lease.label} {requeueing.obstacle(jobs[0] if jobs else session.lease(op.lease))}")
    user = session.caller().name
    session.coordinator.commit([requeueing.begin(job, user) for job in able if job.state is State.RUNNING], time.time())
    return tracking(session, op.lease)


async def _jobs(session: Session, label: str) -> list[Lease]:
    """Return the job, or a sweep's live members. To people, a job that is starting already runs, so wait for those."""

    def find() -> list[Lease]:
        lease = session.lease(label)
        return session.live_members(lease) if lease.is_sweep else [lease]

    patience = session.coordinator.config.settings.coordinator.timeout
    await session.coordinator.until(lambda: all(job.state is not State.STARTING for job in find()), patience)
    return find()
