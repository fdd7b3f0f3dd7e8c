"""Operations that ask for GPUs: trying a request out, submitting it, and preparing a retry."""

import re
import time
from dataclasses import replace
from functools import partial

from gpucoord.api import operations as ops
from gpucoord.api.leases import Advice, Preview, Retry, Tracking
from gpucoord.common.errors import BadRequest, NotYours
from gpucoord.common.strings import commas, printable
from gpucoord.coordinator import booking_requests, job_retries, lease_lookup, rate_limits
from gpucoord.coordinator.server.operations.leases import tracking
from gpucoord.coordinator.server.session import Session
from gpucoord.coordinator.views import lease_view, slot_view
from gpucoord.lifecycle import dependencies
from gpucoord.model import request_json
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import TOKEN, Lease
from gpucoord.model.request import Kind, Request, Staging
from gpucoord.model.snapshot import Node, NodeState, Snapshot
from gpucoord.node_programs.jobs.recipes import KEPT_S
from gpucoord.resources.feasibility import allowed, candidates, closed_because, is_adoptable
from gpucoord.scheduler import missed_nodes
from gpucoord.scheduler.admission import admit
from gpucoord.scheduler.explain.offers import offers, try_out
from gpucoord.scheduler.explain.outlook import Outlook
from gpucoord.scheduler.order.fair_share import starting_use

MOST_AHEAD = 5


async def preview(session: Session, op: ops.PreviewRequest) -> Preview:
    asked = _as_lease(session, "", op.request, op.staging)
    snapshot = await session.snapshot_for(asked)
    trial = _admit(session, asked, snapshot)
    outlook = Outlook(try_out(trial, snapshot, trial.submitted_at))
    ready = outlook.plan.ready.get(trial.id)
    if ready and op.request.kind.has_session:  # The gate connects while the client writes the job file.
        session.coordinator.gates.want([(asked.account, ready.allocations[0].node.name)])
        session.coordinator.wake()
    nodes = candidates(asked, snapshot.nodes)
    if op.token is not None:
        session.begin_staging(_checked(op.token), [node.name for node in nodes])
    # A node that is only set aside gets the job file too, since it may be mended while the job waits.
    closed = {node.name: closed_because(trial, replace(node.access(asked.account), set_aside=None)) for node in nodes}
    spots = [list(map(slot_view, spot.slots)) for spot in (ready.allocations if ready else ())]
    answer: Preview = {
        "spots": [[slot for spot in spots for slot in spot]] if spots and asked.needs.node_count > 1 else spots,
        "nodes_with_room": [spot.node.name for spot in ready.allocations] if ready else [],
        "reason": None if ready else outlook.reason(trial.id),
        "candidates": {node.name: None if node.is_read else _trouble(node) for node in nodes},
        "unread": [node.name for node in allowed(asked, snapshot.nodes) if not (node.gpus or node.is_read)],
        "closed": {name: why for name, why in closed.items() if why},
        "other_nodes": _other_nodes(asked, snapshot),
        "account": asked.account,
        "empty_limit_s": snapshot.policy.empty_limit,
        "restart_limit": snapshot.policy.restart_limit,
        "no_show_s": snapshot.policy.idle_after + snapshot.policy.grace,
    }
    if trial.admission.booked_by:
        answer["passed_limit"] = _check_booking_limits(session, trial, snapshot)
    if op.with_advice:
        answer["lease"], answer["offers"] = lease_view(trial, outlook), _advice(trial, outlook, trial.id)["offers"]
    return answer


async def submit(session: Session, op: ops.Submit) -> Tracking | None:
    asked = _as_lease(session, _checked(op.token), op.request, op.staging)
    snapshot = await session.snapshot_for(asked)
    caller, lease = session.member(), session.ledger.lease_by_token(op.token)
    if lease is None and (rival := _rival_retry(session)):
        return tracking(session, rival)
    if lease is None:
        lease = _admit(session, asked, snapshot)
        if op.only_with_room and lease.id not in try_out(lease, snapshot, lease.submitted_at).ready:
            return None
        change, now = Change(session.coordinator.notifier.in_batch(lease), "submitted"), time.time()
        session.coordinator.commit([change], now, starting_use(lease, snapshot, now))
        session.retry = None
    if not caller.owns(lease) and lease.admission.booked_by != caller.name:
        raise NotYours("that token is somebody else's")
    session.attend(lease)
    session.coordinator.cycle()
    return tracking(session, lease.label)


async def add_nodes(session: Session, op: ops.AddNodes) -> Tracking:
    lease, now = session.lease(op.lease), time.time()
    if not session.member().owns(lease):
        raise NotYours(f"lease {lease.label} is {lease.owner}'s, and only they have its command")
    if not lease.ended and lease.sweep is None and {*op.ready, *op.ruled_out} & set(lease.staging.missed):
        snapshot = session.coordinator.snapshot(now)
        ready = {name: disk for name, disk in op.ready.items() if name in session.fleet.pollers}
        wider = missed_nodes.add(lease, ready, op.ruled_out, snapshot)
        if lease.request.after and not lease.awaits_others:  # It must still see the files of the jobs that it awaited.
            awaited, ran_on = (
                list(map(session.lease, lease.request.after)),
                partial(lease_lookup.ran_on, session.ledger),
            )
            wider = replace(wider, staging=dependencies.let_in(wider, awaited, ran_on, now).staging)
        staging = replace(wider.staging, files_on=())
        members = [
            replace(each, staging=staging, admission=wider.admission)
            for each in session.ledger.live.values()
            if each.sweep == lease.id and not (each.attempt or lease.admission.pins)
        ]
        detail = commas([*op.ready, *op.ruled_out])
        session.coordinator.commit(
            [Change(each, "handed_on", detail=printable(detail)) for each in (wider, *members)], now
        )
        session.coordinator.cycle()
    return tracking(session, lease.label)


async def advise(session: Session, op: ops.GetAdvice) -> Advice:
    session.caller()
    return _advice(session.lease(op.lease), session.coordinator.outlook, session.ledger.newest_id + 1)


async def adoptable(session: Session, op: ops.FindAdoptable) -> dict[str, list[int]]:
    asked = _as_lease(session, "", Request(Kind.ADOPTED, on=op.nodes), Staging())
    await session.snapshot_for(asked)
    for poller in session.fleet.pollers.values():
        poller.mark_outdated()  # The work may have begun a moment ago.
    snapshot = await session.settled_snapshot()
    holders, found = snapshot.holders(), dict[str, list[int]]()
    for node in allowed(asked, snapshot.nodes):
        for gpu in node.gpus:
            if gpu.uuid not in holders and is_adoptable(gpu, node.access(asked.account)):
                found.setdefault(node.name, []).append(gpu.index)
    return found


async def prepare_retry(session: Session, op: ops.PrepareRetry) -> Retry:
    lease = session.lease(op.lease)
    if not session.member().owns(lease):
        raise NotYours(f"lease {lease.label} is {lease.owner}'s, and only they have its command: ask them")
    if lease.is_called_off if lease.is_sweep else lease.is_ending:  # What is left to do is known once it has stopped.
        await session.coordinator.until(lambda: session.lease(op.lease).ended, None)
    retry = session.retry = job_retries.prepare(session.ledger, session.lease(op.lease), session.fleet.pollers, op.on)
    # `_as_lease` puts back what is left out here, so no client needs to understand it.
    request = replace(retry.request or retry.source.request, on=(), fingerprint=0)
    return {
        "token": retry.source.token,
        "request": request_json.to_json(request, replace(retry.staging, own_disks={})),
        "retried_as": list(retry.earlier),
        "nothing_left": retry.request is None,
        "on": list(retry.request.on if retry.request else ()),
        "is_moved": retry.is_moved,
        "kept_on": sorted(retry.source.recipe_nodes, key=lambda name: name not in retry.staging.nodes),
        "checked_on": list(retry.source.staging.nodes),
        "own_disks": retry.source.staging.own_disks,
    }


def _checked(token: str) -> str:
    if not re.fullmatch(TOKEN, token):
        raise BadRequest("a token is 32 hexadecimal digits")
    return token


def _as_lease(session: Session, token: str, request: Request, staging: Staging) -> Lease:
    """Return the request as a lease that has no id yet, and has not been admitted."""
    lease = _as_callers_lease(session, token, request, staging)
    if request.booked_for is not None:
        admin, snapshot = session.admin("book for somebody with --for"), session.coordinator.snapshot(time.time())
        return booking_requests.for_somebody(lease, admin, session.team.accounts, snapshot)
    # A submission that is repeated must get its lease, even if its booking has ended since.
    if request.booking is not None and not (token and session.ledger.lease_by_token(token)):
        now = time.time()
        return booking_requests.inside_booking(lease, session.ledger, session.coordinator.snapshot(now), now)
    return lease


def _as_callers_lease(session: Session, token: str, request: Request, staging: Staging) -> Lease:
    caller = session.member()
    lease = Lease(lease_lookup.UNMADE, token, caller.account, caller.user, request, time.time(), staging)
    if not (retry := session.retry) or not (first := retry.request):
        return lease
    # A retry gets these from the ledger. Its list of members can be longer than a client's line may be.
    request = replace(request, members=first.members, at_once=first.at_once, on=first.on, fingerprint=first.fingerprint)
    staging = replace(staging, own_disks=retry.staging.own_disks | staging.own_disks)
    return replace(lease, request=request, staging=staging, admission=retry.admission, retry_of=retry.retry_of)


def _admit(session: Session, asked: Lease, snapshot: Snapshot) -> Lease:
    now = time.time()
    rate_limits.check_queue(session.ledger, session.member().account)
    awaited = [_awaitable(session, asked.request, label) for label in asked.request.after]
    request = replace(asked.request, after=tuple(dict.fromkeys(each.label for each in awaited)))
    files_on = tuple(name for name in session.fleet.pollers if name in asked.staging.files_on)
    staging = replace(asked.staging, files_on=files_on)
    lease = replace(asked, id=session.ledger.newest_id + 1, submitted_at=now, request=request, staging=staging)
    for each in awaited:
        dependencies.check_can_follow(lease, each)
    is_unmet = any(dependencies.why_unmet(request, each, session.ledger.tallies) for each in awaited)
    if (awaited or request.not_before) and not is_unmet and all(each.ended for each in awaited):
        lease = dependencies.let_in(lease, awaited, partial(lease_lookup.ran_on, session.ledger), now)
    lease = admit(lease, snapshot, now)
    if lease.request.start_at is not None:
        _check_booking_limits(session, lease, snapshot)
    return lease


def _check_booking_limits(session: Session, booking: Lease, snapshot: Snapshot) -> str | None:
    may_pass = booking.admission.booked_by is not None
    return booking_requests.check_limits(booking, session.caller(), may_pass, session.ledger, snapshot, time.time())


def _other_nodes(asked: Lease, snapshot: Snapshot) -> list[str]:
    """Return the nodes that could run it now or later, if --on did not leave them out."""
    anywhere = replace(asked, request=replace(asked.request, on=()), staging=Staging())
    others = candidates(anywhere, snapshot.nodes) if asked.listed_nodes and not asked.request.booking else []
    return [node.name for node in others if not asked.may_use(node.name) and node.state is NodeState.UP]


def _rival_retry(session: Session) -> str | None:
    """Return the retry that has taken over what this session is about to run again, even if it came a moment ago."""
    if not (ours := session.retry):
        return None
    on = ours.request.on if ours.request and ours.is_moved else None
    current = job_retries.prepare(session.ledger, session.lease(ours.label), session.fleet.pollers, on)
    is_taken = current.request is None or not set(current.earlier) <= set(ours.earlier)
    return current.earlier[-1] if is_taken else None


def _awaitable(session: Session, request: Request, label: str) -> Lease:
    lease = session.lease(label)
    if lease.request.kind is not Kind.JOB:
        raise BadRequest(f"lease {lease.label} is a reservation, and --after waits for a job's success: name a job")
    # Like Slurm, take a batch job whose dependency has just failed, so that a script that submits a chain goes on.
    if not request.is_batch and (why := dependencies.why_hopeless(lease, session.ledger.tallies)):
        raise BadRequest(f"it would never start: {why}. {_how_to_go_on(session, lease)}")
    return lease


def _how_to_go_on(session: Session, hopeless: Lease) -> str:
    """Return advice for an --after that can never be met. It names `gpu retry` only if that would be accepted."""
    if not session.caller().owns(hopeless):
        return f"Ask {hopeless.owner} to run it again, and give --after its new id"
    afresh = "Submit that work again with `gpu run`, and give --after its new id"
    try:
        retry = job_retries.prepare(session.ledger, hopeless, session.fleet.pollers)
    except BadRequest:
        return afresh
    if retry.request is None:
        return f"It has been retried: give --after {','.join(retry.earlier)}"
    if hopeless.ended_at and time.time() - hopeless.ended_at > KEPT_S:
        return afresh
    for earlier in map(session.lease, retry.request.after):
        if dependencies.why_hopeless(earlier, session.ledger.tallies):
            return f"It was to run after lease {earlier.label}, so that must be run again first"
    return f"Give --after the id that `gpu retry {hopeless.label}` prints"


def _trouble(node: Node) -> str:
    """Return the words that follow "the node is"."""
    return f"{'not usable' if node.state is NodeState.ERROR else node.state}: {node.detail}"


def _advice(lease: Lease, outlook: Outlook, next_id: int) -> Advice:
    if not outlook.is_blocked(lease.id) or not outlook.place(lease.id):
        return {"behind": [], "offers": []}
    return {
        "behind": [{"id": each.label, "user": each.owner} for each in outlook.ahead_of(lease.id)[:MOST_AHEAD]],
        "offers": [{"flags": offer.flags, "node": offer.node} for offer in offers(lease, outlook.plan, next_id)],
    }
