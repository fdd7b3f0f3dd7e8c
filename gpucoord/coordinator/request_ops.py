"""Asking for GPUs: trying a request out, submitting it, and what would start sooner."""

import re
import time
from dataclasses import replace

from gpucoord.coordinator import limits, readiness
from gpucoord.coordinator.session import Json, Names, Session
from gpucoord.coordinator.tracking import tracking
from gpucoord.coordinator.views import lease_view
from gpucoord.model.checks import TOKEN
from gpucoord.model.errors import BadRequest, GpuError, NotYours
from gpucoord.model.lease import Lease, State
from gpucoord.model.members import FAILURES, spell
from gpucoord.model.orders import Change
from gpucoord.model.request import NOT_FROM_CLIENTS, Kind, Request
from gpucoord.model.snapshot import NodeState, Snapshot
from gpucoord.policy.admission import admit
from gpucoord.policy.dependencies import why_hopeless
from gpucoord.policy.offers import offers, try_out
from gpucoord.policy.outlook import Outlook
from gpucoord.policy.placement import candidates, closed_because, is_adoptable

MOST_AHEAD = 5


async def preview(session: Session, request: Json, with_advice: bool = False) -> Json:
    """What would become of a request, with nothing held. One that can never be met is refused."""
    caller, wanted = session.member(), _read_request(session, request)
    snapshot = await readiness.fitting(session.coordinator, wanted)
    trial = _admit(session, "", wanted, snapshot)
    outlook = Outlook(try_out(trial, snapshot, trial.submitted_at))
    ready = outlook.plan.ready.get(trial.id)
    if ready and wanted.kind.has_session:  # so that its gate is ready by the time its job file is
        session.coordinator.gates.summon([(caller.account, ready.spots[0].node.name)])
        session.coordinator.wake()
    nodes = candidates(wanted, snapshot.nodes)
    spots = [[vars(slot) for slot in spot.slots] for spot in (ready.spots if ready else ())]
    answer = {
        "spots": [[slot for spot in spots for slot in spot]] if spots and wanted.node_count > 1 else spots,
        "reason": None if ready else outlook.reason(trial.id),
        "candidates": {
            node.name: None if node.state in (NodeState.UP, NodeState.DRAINED) else f"{node.state}: {node.detail}"
            for node in nodes
        },
        "closed": {node.name: why for node in nodes if (why := closed_because(trial, node.access(caller.account)))},
        "account": caller.account,
        "empty_limit_s": snapshot.policy.empty_limit,
        "restart_limit": snapshot.policy.restart_limit,
        "no_show_s": snapshot.policy.idle_after + snapshot.policy.grace,
    }
    return answer | ({"lease": lease_view(trial, outlook)} | _advice(trial, outlook, trial.id) if with_advice else {})


async def submit(session: Session, token: str, request: Json, only_with_room: bool = False) -> Json | None:
    """Repeating it with the same token gives the same lease."""
    if not re.fullmatch(TOKEN, token):
        raise BadRequest("a token is 32 hexadecimal digits")
    wanted = _read_request(session, request)
    snapshot = await readiness.fitting(session.coordinator, wanted)
    caller, lease = session.member(), session.ledger.lease_by_token(token)
    if lease is None:
        lease = _admit(session, token, wanted, snapshot)
        if only_with_room and lease.id not in try_out(lease, snapshot, lease.submitted_at).ready:
            return None
        session.coordinator.commit([Change(session.coordinator.newsroom.in_batch(lease), "submitted")], time.time())
    if not caller.owns(lease):
        raise NotYours("that token is somebody else's")
    session.attend(lease)
    session.coordinator.cycle()
    return tracking(session, lease.id)


async def advise(session: Session, lease: str) -> Json:
    session.caller()
    return _advice(session.lease(lease), session.coordinator.outlook, session.ledger.newest_id + 1)


async def adoptable(session: Session, nodes: Names) -> Json:
    """The indexes, by node, of GPUs that have no lease and only the caller's work."""
    caller = session.member()
    await readiness.fitting(session.coordinator, Request(Kind.ADOPTED, nodes=tuple(nodes)))
    for poller in session.fleet.pollers.values():
        poller.outdate()  # the work may have begun a moment ago
    snapshot = await readiness.settled(session.coordinator)
    holders = snapshot.holders()
    found = {
        node.name: [
            gpu.index for gpu in node.gpus if gpu.uuid not in holders and is_adoptable(gpu, node.access(caller.account))
        ]
        for node in snapshot.nodes
        if not nodes or node.name in nodes
    }
    return {name: indexes for name, indexes in found.items() if indexes}


async def again(session: Session, lease: str) -> Json:
    """The request that would run once more what failed, and the token of its job file."""
    found = session.lease(lease)
    if not session.member().owns(found):
        raise NotYours(f"lease {found.label} is {found.owner}'s, and only they have its command: ask them")
    source = session.lease(found.sweep) if found.sweep else found
    if found.is_sweep:
        tally = session.ledger.tally(found)
        undone = (*FAILURES, State.RELEASED) if found.state is State.RELEASED else FAILURES
        failed = [number for number in tally.numbers if tally.states.get(number, found.state) in undone]
        what = "has no failed member"
    elif found.request.kind is Kind.JOB:
        failed, what = [found.member or 0] if found.state in FAILURES else [], f"is {found.state}"
    else:
        failed, what = [], "is a reservation"
    if not failed:
        raise BadRequest(f"lease {found.label} {what}: only jobs that failed, expired or were lost are retried")
    unmet = tuple(label for label in source.request.after if session.lease(label).state is not State.COMPLETED)
    request = replace(source.request, members=spell(failed) if source.is_sweep else None, after=unmet)
    request = replace(request, attended=False, wait_s=None, ruled_out={}, staged=(), prefer=None)
    return {"token": source.token, "request": request.for_coordinator(True)}


OPERATIONS = (preview, submit, advise, adoptable, again)


def _read_request(session: Session, request: Json) -> Request:
    try:
        if request.keys().isdisjoint(NOT_FROM_CLIENTS):
            # Only a client from before the queue leaves this out, and it tells its user of no new limit.
            return replace(Request.from_json(request), spared="preemptible" not in request)
    except (ValueError, KeyError, TypeError):
        pass
    raise session.unknown_request()


def _admit(session: Session, token: str, request: Request, snapshot: Snapshot) -> Lease:
    caller, now = session.member(), time.time()
    limits.check_queue(session.ledger, caller.account)
    request = replace(request, staged=tuple(name for name in session.fleet.pollers if name in request.staged))
    awaited = [_awaitable(session, label) for label in request.after]
    request = replace(request, after=tuple(dict.fromkeys(each.label for each in awaited)))
    lease = Lease(session.ledger.newest_id + 1, token, caller.account, caller.user, request, now)
    lease = admit(
        replace(lease, eligible_at=now) if awaited and all(each.ended for each in awaited) else lease, snapshot, now
    )
    if request.spared and lease.request.max_time:
        raise GpuError("this team sets max_time, which your gpu is too old to tell you of: upgrade your gpucoord")
    return lease


def _awaitable(session: Session, label: str) -> Lease:
    lease = session.lease(label)
    if lease.request.kind is not Kind.JOB:
        raise BadRequest(f"lease {lease.label} is a reservation, and --after waits for a job's success: name a job")
    if why := why_hopeless(lease, session.ledger.tallies):
        raise BadRequest(f"it would never start: {why}. Give --after the id that `gpu retry {lease.label}` prints")
    return lease


def _advice(lease: Lease, outlook: Outlook, next_id: int) -> Json:
    if not outlook.is_blocked(lease.id) or not outlook.place(lease.id):
        return {"behind": [], "offers": []}
    return {
        "behind": [{"id": each.label, "user": each.owner} for each in outlook.ahead_of(lease.id)[:MOST_AHEAD]],
        "offers": [vars(offer) for offer in offers(lease, outlook.plan, next_id)],
    }
