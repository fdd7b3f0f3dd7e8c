"""Each step of a lease, together with the orders it implies for nodes."""

import zlib
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from gpucoord.model.gate_orders import Change, Order
from gpucoord.model.lease import CpuSlot, Lease, Outcome, Reclaim, State
from gpucoord.model.request import Kind
from gpucoord.model.settings import Policy
from gpucoord.model.snapshot import Node, Snapshot
from gpucoord.resources.feasibility import Allocation
from gpucoord.resources.gpu_shares import fraction_of
from gpucoord.text.reasons import End, Notice, Reason

GAVE_BACK = "gave_back"
RENDEZVOUS_PORTS = range(20000, 29000)  # below torchrun's own default, and below those that Linux hands out


def grant(
    lease: Lease,
    allocations: Sequence[Allocation],
    others: Iterable[Lease],
    snapshot: Snapshot,
    now: float,
    ends_by: float | None = None,
) -> Change:
    """Give a lease these GPUs and CPUs. `others` are the leases whose rendezvous ports it must not get.

    `ends_by` is the end of the booking that it runs in.
    """
    # At every start, each rank must find the files that it wrote. Batch scripts expect Slurm's order.
    if lease.staging.own_disks or lease.request.is_batch:
        allocations = sorted(allocations, key=lambda allocation: allocation.node.name)
    request, first = lease.request, allocations[0]
    if lease.lent:  # a booking that begins around its owner's running work
        lease = replace(lease, lent=tuple(gpu.uuid for gpu in first.gpus if gpu.uuid in lease.lent))
    cpus = tuple(CpuSlot(each.node.name, each.cpus) for each in allocations if each.cpus or not each.gpus)
    granted = lease.grant(tuple(slot for allocation in allocations for slot in allocation.slots), now, cpus)
    if first.gpus and (fraction := fraction_of(lease.needs, first.gpus[0], first.node)) != lease.gpu_fraction:
        granted = replace(granted, gpu_fraction=fraction)
    if ends_by:
        granted = replace(granted, expires_at=min(granted.expires_at or ends_by, ends_by))
    if request.rendezvous:
        port = port_for(granted.token, granted.attempt, {each.rendezvous_port for each in others})
        granted = replace(granted, rendezvous_port=port)
    if not request.kind.has_session:
        return Change(granted, "granted", watch_orders(granted))
    starts = tuple(_start(granted, allocation, snapshot) for allocation in allocations)
    return Change(granted, "granted", (*starts, *(_lend_orders(granted) if granted.lent else ())))


def lend(booking: Lease, uuids: Collection[str], now: float) -> Change:
    """Let other leases hold exactly these of a booking's GPUs. Its shells see only the rest."""
    changed = replace(booking.lend(uuids, now), shown_up=True)
    return Change(changed, "lent", _lend_orders(changed))


def _lend_orders(booking: Lease) -> tuple[Order, ...]:
    kept = [slot.uuid for slot in booking.unlent_gpus]
    return _orders(booking, "lend", uuids=kept) if booking.request.kind.has_session else ()


def hide_gpus(lease: Lease, uuids: Collection[str]) -> Change:
    """Take GPUs from a reservation's shells. Only when its node has done that, the lease may give them back."""
    return Change(lease, "giving_back", _orders(lease, "give_back", uuids=list(uuids)))


def _start(lease: Lease, allocation: Allocation, snapshot: Snapshot) -> Order:
    args: dict[str, Any] = {
        "lease": lease.sweep or lease.id,
        "shell": lease.request.kind is Kind.SHELL,
        "indexes": None if needs_uuids(allocation.node) else [gpu.index for gpu in allocation.gpus],
        "uuids": [gpu.uuid for gpu in allocation.gpus],
    }
    if lease.needs.share_mib:
        args["share"] = [lease.needs.share_mib, allocation.gpus[0].reading.memory_total_mib]
    if allocation.cpus:
        args["cpus"] = list(allocation.cpus)
    if lease.needs.memory_mib:
        args["memory_mib"] = lease.needs.memory_mib
    if lease.request.rendezvous:
        args["ranks"] = {"nodes": list(lease.nodes), "port": lease.rendezvous_port}
    if lease.request.requeue and lease.restarts:
        args["restarts"] = lease.restarts
    if lease.sweep:
        args["member"] = [next(each.token for each in snapshot.leases if each.id == lease.sweep), lease.member]
    if lease.sweep and lease.request.is_batch:
        args["job_id"] = lease.id
    args |= _limits(lease, snapshot.policy)
    return Order(allocation.node.name, "start", lease.token, lease.attempt, args, lease.runs_as)


def port_for(token: str, attempt: int, used: Container[int | None] = ()) -> int:
    """Return a different port at each attempt, in case a program without a lease had the last one.

    It comes from the token, because two clusters on one machine have leases with the same ids.
    """
    first = zlib.crc32(token.encode()) + attempt
    ports = (RENDEZVOUS_PORTS[number % len(RENDEZVOUS_PORTS)] for number in count(first))
    return next(port for port in ports if port not in used)


def confirm_start(lease: Lease) -> Change:
    """Mark a lease as running. If it has several nodes, they are all ready and wait for the order `go`."""
    return Change(lease.confirm_start(), "started", _orders(lease, "go") if len(lease.nodes) > 1 else ())


def stop_after_failure(lease: Lease, outcome: Outcome, reason: Reason | str) -> Change:
    stopping = replace(lease.stop(str(reason)), failure=outcome)
    verb = "requeue" if outcome is Outcome.REQUEUED else "preempt" if lease.request.restart else "stop"
    return Change(stopping, "stopping", _orders(lease, verb))


def needs_uuids(node: Node) -> bool:
    """CUDA may skip a GPU that is lost, needs a reset or has MIG on, so indexes cannot be trusted beside one."""
    readings = (gpu.reading for gpu in node.gpus)
    return any((each.fault and not each.keeps_cuda_index) or each.mig_instances is not None for each in readings)


def watch_orders(lease: Lease) -> tuple[Order, ...]:
    """Return the orders that make gates report on a lease that holds GPUs."""
    if lease.request.kind in (Kind.ADOPTED, Kind.BOOKING):
        return ()
    return _orders(lease, "watch", holder=lease.request.holder)


def end(
    lease: Lease,
    state: State,
    at: float,
    reason: Reason | str | None,
    exit_code: int | None = None,
    signal: int | None = None,
) -> Change:
    """End a lease. A `reason` that is text comes from its node."""
    ended = lease.end(state, at, None if reason is None else str(reason), exit_code, signal)
    args = {node: {"keep_recipe": True} for node in ended.recipe_nodes}
    # A gate would otherwise watch a holder for as long as it lives, which for a notebook may be months.
    nodes = lease.nodes if lease.request.holder else lease.staging.files_on
    forget = (Order(node, "forget", lease.token, 0, args.get(node, {}), lease.runs_as) for node in nodes)
    return Change(ended, state, tuple(forget))


def lapse(lease: Lease, now: float, reason: Reason) -> Change:
    """End a reservation and signal nothing: its shell stays open, without GPUs."""
    change = end(lease, State.EXPIRED, now, reason)
    return _preceded_by(change, "lapse") if lease.request.kind.has_session else change


def release(lease: Lease, user: str, now: float, force: bool = False, note: str | None = None) -> Change | None:
    """With `force`, end the lease without waiting for its node, which gets the order to stop when it returns."""
    if lease.ended:
        return None
    has_new_note = note not in (None, lease.release_note)
    lease = released_by(lease, user, note)
    reason = release_reason(lease, End.RELEASED)
    if lease.state is State.QUEUED:
        return end(lease, State.RELEASED, now, release_reason(lease, End.WITHDRAWN))
    if not lease.request.kind.has_session:
        return end(lease, State.RELEASED, now, reason)
    if force:
        return _preceded_by(end(lease, State.LOST, now, release_reason(lease, End.GIVEN_UP)), "stop")
    if lease.state is State.STOPPING:  # if it was stopping for another reason, it must not start again now
        called_off = replace(lease, reclaim=None, failure=None, reason=str(reason))
        return Change(called_off, "stopping") if lease.reclaim or lease.failure or has_new_note else None
    return Change(lease.stop(str(reason)), "stopping", _orders(lease, "stop"))


def released_by(lease: Lease, user: str, note: str | None) -> Lease:
    """Record who asks for the lease's end. Somebody who asks a second time need not repeat their note."""
    earlier = lease.release_note if lease.released_by == user else None
    return replace(lease, released_by=user, release_note=note or earlier)


def release_reason(lease: Lease, how: End) -> Reason:
    reason = how(user=lease.released_by)
    return End.WITH_NOTE(reason=reason, note=lease.release_note) if lease.release_note else reason


def extend(lease: Lease, seconds: float, policy: Policy, now: float) -> Change:
    extended = lease.extend(seconds, now)
    enforced = lease.holding and lease.request.strict and lease.request.kind.has_session and not lease.comes_back
    return Change(extended, "extended", _orders(lease, "limit", **_limits(extended, policy)) if enforced else ())


def enter_overtime(lease: Lease) -> Change:
    notice = Notice.PAST_ITS_TIME(label=lease.label, what=lease.needs.in_words)
    return Change(replace(lease, overtime=True), "overtime", _warning(lease, notice))


def warn_of_reclaim(lease: Lease, grounds: Reclaim, waiter: Lease, policy: Policy, now: float) -> Change:
    if grounds is Reclaim.IDLE:
        words = Notice.IDLE if lease.gpus else Notice.UNUSED
        notice = words(waiter=waiter.title, grace=policy.grace, label=lease.label)
    else:
        notice = Notice.OVERTIME(waiter=waiter.title, what=lease.needs.in_words, grace=policy.grace)
    warned = replace(lease, reclaim=grounds, reclaim_at=now + policy.grace)
    return give_notice(warned, f"{grounds}_warning", str(notice), waiter.owner)


def withdraw_warning(lease: Lease) -> Change:
    return give_notice(replace(lease, reclaim=None, reclaim_at=None), "called_off", str(Notice.CALLED_OFF()))


def take_back(lease: Lease, grounds: Reclaim, waiter: Lease, policy: Policy, now: float) -> Change:
    if grounds is Reclaim.IDLE:
        return lapse(lease, now, (End.IDLE if lease.gpus else End.UNUSED_AND_NEEDED)(waiter=waiter.title))
    if grounds is Reclaim.OVERTIME:
        reason = End.OVERTIME(waiter=waiter.title, what=lease.needs.in_words)
        return Change(lease.stop(str(reason), grounds), "stopping", _orders(lease, "stop"))
    stopped = lease.stop(str(End.PREEMPTED(waiter=waiter.title, what=lease.needs.in_words)), grounds)
    warning = _warning(lease, Notice.PREEMPTED(label=lease.label, grace=policy.kill_after))
    return Change(stopped, "preempted", (*warning, *_orders(lease, "preempt")), other=waiter.owner)


def give_notice(lease: Lease, kind: str, text: str, other: str | None = None) -> Change:
    """Log a notice, and show it in the lease's tmux session. Nothing is stopped."""
    return Change(lease, kind, _warning(lease, f"lease {lease.label}: {text}"), text, other)


def _warning(lease: Lease, text: Reason | str) -> tuple[Order, ...]:
    return _orders(lease, "warn", text=str(text)) if lease.request.kind.has_session else ()


def _limits(lease: Lease, policy: Policy) -> dict[str, float | None]:
    return {"stop_at": lease.stop_at, "kill_after": policy.kill_after}


def _orders(lease: Lease, verb: str, /, **args: Any) -> tuple[Order, ...]:
    return tuple(Order(node, verb, lease.token, lease.attempt, args, lease.runs_as) for node in lease.nodes)


def _preceded_by(change: Change, verb: str) -> Change:
    return replace(change, orders=(*_orders(change.lease, verb), *change.orders))
