"""Operations on leases: following, releasing and extending one, and taking the notices about them."""

import time
from collections.abc import Sequence
from dataclasses import replace

from gpucoord.api import operations as ops
from gpucoord.api.cluster import Notice
from gpucoord.api.leases import Extension, LeaseView, MyLeases, Progress, Tracking
from gpucoord.api.nodes import Route
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.strings import printable
from gpucoord.common.units import LONGEST_S, iso
from gpucoord.coordinator import booking_requests
from gpucoord.coordinator.lease_lookup import UNMADE
from gpucoord.coordinator.server.operations.destinations import tell_of_lost_url
from gpucoord.coordinator.server.session import Session, check_note
from gpucoord.coordinator.views import lease_view
from gpucoord.lifecycle import booked_jobs, steps, sweeps
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Lease, Outcome, Reclaim, State
from gpucoord.model.snapshot import NodeState
from gpucoord.model.team import Caller
from gpucoord.notifications.outbox_filter import take_inbox
from gpucoord.notifications.rules import lease_warnings
from gpucoord.resources.trespass import Incident, Trouble, find_incidents
from gpucoord.scheduler import removed_nodes
from gpucoord.scheduler.admission import check_extension

DELIVERY_S = 3  # how long an extension waits for its nodes to hear of it
# The events that a lease's owner is shown.
TOLD_OF = (
    *Trouble,
    lease_warnings.QUIET,
    lease_warnings.NO_SHOW,
    lease_warnings.TIME_LOW,
    lease_warnings.UNHEALTHY,
    "idle_warning",
    "overtime_warning",
    "called_off",
    "preempted",
    "restarted",
    lease_warnings.OVER_MEMORY,
    lease_warnings.AWAITS_INPUT,
    removed_nodes.EVENT,
    lease_warnings.MAINTENANCE,
    booked_jobs.LEFT_BOOKING,
    steps.GAVE_BACK,
)


async def track(session: Session, op: ops.Track) -> Tracking:
    session.caller()
    lease = session.managed_lease(op.lease) if op.attend or op.to_manage else session.lease(op.lease)
    if op.attend:
        session.attend(lease)
    await session.coordinator.until(lambda: progress(session, session.lease(op.lease)) != op.unless, None)
    return tracking(session, op.lease)


async def mine(session: Session, op: ops.GetMyLeases) -> MyLeases:
    caller = session.caller()
    last = session.ledger.last_lease_of(caller.account, caller.user)
    live = [lease for lease in session.ledger.live.values() if caller.owns(lease) and not lease.sweep]
    views = [live_view(session, caller, lease) for lease in live]
    return {"live": views, "last": live_view(session, caller, last) if last else None}


async def members(session: Session, op: ops.GetSweepMembers) -> dict[str, list[int]]:
    session.caller()
    sweep, by_state = session.lease(op.lease), dict[str, list[int]]()
    if sweep.is_sweep:
        tally = session.ledger.tally(sweep)
        for number in tally.numbers:
            by_state.setdefault(tally.states.get(number, sweep.state), []).append(number)
    return by_state


async def release(session: Session, op: ops.Release) -> Tracking:
    lease, user, now = session.managed_lease(op.lease), session.caller().name, time.time()
    check_note(op.note)
    note = printable(op.note or "").strip() or None
    if lease.id == UNMADE:
        lease = replace(lease, id=session.ledger.newest_id + 1)
    if lease.is_sweep:
        session.coordinator.commit(sweeps.release(lease, session.live_members(lease), user, now, op.force, note), now)
    elif change := steps.release(lease, user, now, op.force, note):
        session.coordinator.commit([change], now)
    return tracking(session, op.lease)


async def extend(session: Session, op: ops.Extend) -> Extension:
    lease, coordinator, now = session.managed_lease(op.lease), session.coordinator, time.time()
    if not 0 < op.seconds <= LONGEST_S:
        raise BadRequest("a lease is extended by more than zero and at most 3650d")
    if lease.is_ending:
        raise GpuError(f"it is too late to extend lease {lease.label} ({lease.state}): ask for a new one")
    if lease.id == UNMADE:
        raise GpuError(f"lease {lease.label} is not in line yet: extend it once it is, or all of sweep {lease.sweep}")
    snapshot, changes, refusal = coordinator.snapshot(now), [], None
    for member in (each for each in session.live_members(lease) if not each.is_ending):
        changes.append(steps.extend(member, op.seconds, snapshot.policy, now))
        check_extension(member, changes[-1].lease, snapshot, now)
    if lease.lent and not lease.is_open_booking(now):  # At its end, it lost the GPUs that it had lent.
        if not lease.held_gpus:
            raise GpuError(f"it is too late to extend booking {lease.label}: extend its jobs, or book again")
        lease = lease.without(lease.lent, now)
    change = steps.extend(lease, op.seconds, snapshot.policy, now)
    if (change.lease.expires_at or change.lease.kept_until or 0) > now + 2 * LONGEST_S:
        raise BadRequest(f"lease {lease.label} already ends more than 3650d from now")
    try:
        check_extension(lease, change.lease, snapshot, now)
        if lease.request.start_at:
            caller = session.caller()
            # An admin's own bookings have the usual limits, unless they were made with --for.
            may_pass = caller.is_admin and bool(lease.admission.booked_by or not caller.owns(lease))
            booking_requests.check_limits(change.lease, caller, may_pass, session.ledger, snapshot, now)
            changes += booked_jobs.extend_jobs(change.lease, snapshot.leases, snapshot.policy, now)
    except GpuError as error:
        is_unused_booking = lease.holding and lease.request.start_at and not lease.shown_up
        if not (lease.reclaim is Reclaim.IDLE or is_unused_booking):
            raise
        # Its end cannot move, but its owner has answered the question "are you still using it?".
        change, refusal = Change(lease.keep(op.seconds, now), "extended"), str(error)
    coordinator.commit([change, *changes], now)
    tokens = {each.lease.token for each in (change, *changes)}

    def is_delivered() -> bool:
        return all(order.token not in tokens for order in session.ledger.outbox.values())

    await coordinator.until(is_delivered, DELIVERY_S)
    return {**tracking(session, op.lease), "delivered": is_delivered(), "refusal": refusal}


async def notices(session: Session, op: ops.TakeNotices) -> list[Notice]:
    tell_of_lost_url(session, session.caller().name)
    situation = session.coordinator.notifier.situation(time.time())
    about = op.about and [str(session.lease(label).id) for label in op.about]
    return [
        {"event": each.event, "at": iso(each.at), "text": each.sentence(situation.now), "command": each.command}
        for each in take_inbox(session.ledger.messages, session.caller().name, op.on_terminal, about, situation)
    ]


def live_view(session: Session, caller: Caller, lease: Lease, incidents: Sequence[Incident] = ()) -> LeaseView:
    trouble = session.coordinator.gates.trouble_of(lease) if lease.holding else None
    tally = session.ledger.tally(lease) if lease.is_sweep else None
    view = lease_view(
        lease, session.coordinator.outlook, incidents, trouble, tally, session.ledger.lease_usage.view(lease)
    )
    if caller.owns(lease):  # These name the owner's files, so nobody else sees them.
        view["snapshot"], view["code_changed"] = lease.request.snapshot, lease.code_changed
    return view


def route_to(session: Session, caller: Caller, node: str) -> Route:
    route, login = session.fleet.route(node), session.team.login(caller.account, node)
    route["login"], route["gate_version"] = (login.name, login.gate_version) if login else (None, None)
    if caller.account != session.team.owner:  # A teammate logs in in their own way.
        del route["ssh"], route["python"]
    return route


def progress(session: Session, lease: Lease) -> Progress:
    outlook = session.coordinator.outlook
    is_blocked = lease.state is State.QUEUED and lease.request.wait_s != 0 and outlook.is_blocked(lease.id)
    troubles = {node: why for node in lease.nodes if lease.holding and (why := _trouble(session, lease, node))}
    tally = session.ledger.tallies.get(lease.id)
    return {
        "state": lease.state,
        "attempt": lease.attempt,
        "is_false_start": lease.failure in (Outcome.UNSTARTED, Outcome.BROKEN),
        "reclaim_at": lease.reclaim_at,
        "blocked": outlook.reason(lease.id) if is_blocked else None,
        "node_trouble": next(iter(troubles.values()), None),
        "troubled_node": next(iter(troubles), None),
        "members": [tally.counts[state] for state in State if state is not State.QUEUED] if tally else None,
        "news": session.coordinator.node_removals.news(lease),
        "missed": _missed(session, lease),
    }


def _missed(session: Session, lease: Lease) -> dict[str, str] | None:
    pollers = session.fleet.pollers
    states = {name: pollers[name].condition()[0] for name in lease.staging.missed if name in pollers}
    return {name: state for name, state in states.items() if state is not NodeState.UNREACHABLE} or None


def _trouble(session: Session, lease: Lease, node: str) -> str | None:
    poller = session.fleet.pollers.get(node)
    state, detail = poller.condition() if poller else (NodeState.ERROR, "it is not in the config")
    return session.coordinator.gates.trouble(lease.runs_as, node) if state is NodeState.UP else detail


def tracking(session: Session, label: str) -> Tracking:
    lease, caller = session.lease(label), session.caller()
    snapshot = session.coordinator.snapshot(time.time())
    node = snapshot.node(lease.node)
    first_uuid = lease.gpus[0].uuid if lease.gpus else None
    first_gpu = next((gpu for gpu in node.gpus if gpu.uuid == first_uuid), None) if node else None
    login = session.team.login(lease.account, lease.node or "")
    events = session.ledger.events(lease.id, TOLD_OF)
    starts = session.ledger.starts_of(lease.id) if lease.request.may_start_again else []
    return {
        "earlier": [
            {"attempt": start.attempt or 0, "route": route_to(session, caller, start.node)}
            for start in starts
            if start.node and start.node in session.fleet.pollers and (start.attempt != lease.attempt or not lease.node)
        ],
        "lease": live_view(session, caller, lease, list(find_incidents(snapshot, time.time()))),
        "progress": progress(session, lease),
        "token": lease.token,
        "route": route_to(session, caller, node.name) if node else None,
        "routes": {name: route_to(session, caller, name) for name in lease.nodes[1:] if name in session.fleet.pollers},
        "memory_total_mib": first_gpu.reading.memory_total_mib if first_gpu else None,
        "needs_uuids": node is not None and steps.needs_uuids(node),
        "is_mine": caller.owns(lease),
        "holder": lease.request.holder if caller.account == lease.account else None,
        "other_login": None if caller.account == lease.account else login.name if login else lease.account,
        "events": [{"at": iso(each["at"]), "kind": each["kind"], "detail": each["detail"]} for each in events],
    }
