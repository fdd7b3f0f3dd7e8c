"""`gpu release --gpu-ids`: a reservation gives back some of its GPUs.

The node first takes the GPUs from the lease's shells. Only then does the ledger free them, so that nobody is granted a
GPU which the next command in those shells would still use.
"""

import time

from gpucoord.api import operations as ops
from gpucoord.api.leases import Tracking
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.strings import commas, count, printable
from gpucoord.coordinator.server.operations.leases import tracking
from gpucoord.coordinator.server.session import Session, check_note
from gpucoord.lifecycle import steps
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Lease, Slot, State
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import NodeState


async def give_back(session: Session, op: ops.GiveBack) -> Tracking:
    lease = session.managed_lease(op.lease)
    slots = _check_request(session, lease, op)
    await _check_are_empty(session, lease, slots)
    if _same_start(session, lease, op).request.kind.has_session:
        await _take_from_shells(session, _same_start(session, lease, op), slots)
    lease, now, caller = _same_start(session, lease, op), time.time(), session.caller()
    detail = f"{caller.name} gave back {lease.node}:{','.join(str(slot.index) for slot in slots)}"
    detail += f": {printable(op.note)}" if op.note else ""
    smaller = lease.without({slot.uuid for slot in slots}, now)
    session.coordinator.commit([Change(smaller, steps.GAVE_BACK, detail=detail, other=caller.name)], now)
    session.coordinator.cycle()
    return tracking(session, op.lease)


def _same_start(session: Session, earlier: Lease, op: ops.GiveBack) -> Lease:
    """Return the lease as it is now, because it may have changed while a node was asked."""
    lease = session.lease(op.lease)
    _check_request(session, lease, op)
    if (lease.attempt, lease.request.kind) != (earlier.attempt, earlier.request.kind):
        raise GpuError(f"lease {lease.label} has changed meanwhile: see `gpu show {lease.label}`, and try again")
    return lease


def _check_request(session: Session, lease: Lease, op: ops.GiveBack) -> list[Slot]:
    """Return the slots to give back, or raise why the lease cannot do that."""
    label, whole = f"lease {lease.label}", f"`gpu release {lease.label}`"
    check_note(op.note)
    if lease.request.kind is Kind.JOB:
        raise BadRequest(f"{label} is a job, whose command could still use any of its GPUs. {whole} stops it")
    if not lease.needs.gpus:
        raise BadRequest(f"{label} has no GPU to give back. {whole} ends it")
    if lease.state is State.QUEUED:
        raise BadRequest(f"{label} has no GPUs yet: withdraw it with {whole}, and ask for fewer")
    if lease.state is not State.RUNNING:
        raise GpuError(f"{label} is {lease.state}, and only a running lease can give back part of its GPUs")
    if len(lease.nodes) > 1:
        raise BadRequest(f"{label} has the same number of GPUs on each of its nodes, and keeps them. {whole} ends it")
    if lease.request.kind is Kind.PROCESS and not op.tells_holder:
        raise BadRequest(
            f"{label} belongs to a program or shell whose variables cannot be changed from here. If it is from "
            f"--export, run this in that shell. Otherwise end it with {whole}, and reserve the GPUs that you need"
        )
    has, named = {slot.index: slot for slot in lease.gpus}, dict.fromkeys(op.indexes)
    if (missing := [index for index in named if index not in has]) or not named:
        raise BadRequest(f"{label} has no GPU {commas(missing[:8])}: it has {lease.node}:{','.join(map(str, has))}")
    if len(named) == len(has):
        raise BadRequest(f"those are all the GPUs of {label}: to end it, leave out --gpu-ids")
    for job in session.ledger.live.values():
        if job.request.booking == lease.id and not job.holding and job.needs.gpus > len(has) - len(named):
            needs = count(job.needs.gpus, "GPU")
            raise GpuError(f"lease {job.label} waits for {needs} of this booking: keep that many, or release it first")
    return [has[index] for index in sorted(named)]


async def _check_are_empty(session: Session, lease: Lease, slots: list[Slot]) -> None:
    if poller := session.fleet.pollers.get(lease.node or ""):
        poller.mark_outdated()  # Work may have begun a moment ago.
        patience = session.coordinator.config.settings.coordinator.timeout
        await session.coordinator.until(
            lambda: not poller.outdated or poller.condition()[0] is not NodeState.UP, patience
        )
    snapshot = session.coordinator.snapshot(time.time())
    node = snapshot.node(lease.node)
    if node is None or not node.is_read or node.outdated:
        raise GpuError(f"nothing was given back, because {lease.node} cannot be read now: try again when it answers")
    gpus, holders = {gpu.uuid: gpu for gpu in node.gpus}, snapshot.holders()
    for slot in slots:
        place, gpu = f"nothing was given back, because {slot.node}:{slot.index}", gpus.get(slot.uuid)
        if guests := [each.label for each in holders.get(slot.uuid, ()) if each.id != lease.id]:
            raise GpuError(f"{place} is in use by lease {commas(guests)}: wait for that, or name other GPUs")
        # A failed GPU may go, because no work runs on it and nobody is granted it.
        if gpu and not gpu.empty and not gpu.reading.fault:
            raise GpuError(f"{place} is not empty ({gpu.detail}): end that work first, or name other GPUs")


async def _take_from_shells(session: Session, lease: Lease, slots: list[Slot]) -> None:
    undelivered = await session.deliver_now([steps.hide_gpus(lease, [slot.uuid for slot in slots])])
    if not undelivered:
        return
    if why := undelivered[0].refusal:
        raise GpuError(
            f"nothing was given back, because the lease's shells would still use those GPUs. {lease.node} says: {why}. "
            f"You can also end it with `gpu release {lease.label}`, and reserve fewer GPUs"
        )
    trouble = session.coordinator.gates.trouble_of(lease) or "it did not answer in time"
    raise GpuError(f"nothing was given back, because {lease.node} has not confirmed it ({trouble}): try again")
