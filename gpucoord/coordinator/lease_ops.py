"""What clients may ask about GPUs and leases. Each function in OPERATIONS is one `op` of the protocol."""

import asyncio
import os
import re
import time
from dataclasses import replace

from gpucoord.coordinator import readiness
from gpucoord.coordinator.session import Json, Names, Session
from gpucoord.coordinator.views import event_view, lease_view, node_view
from gpucoord.model.errors import BadRequest, GpuError, NotYours
from gpucoord.model.lease import Lease, State
from gpucoord.model.orders import Change
from gpucoord.model.request import Kind, Request
from gpucoord.model.snapshot import NodeState, Snapshot
from gpucoord.model.team import Caller
from gpucoord.model.units import LONGEST_S
from gpucoord.policy import steps
from gpucoord.policy.incidents import Incident, Trouble, find_incidents
from gpucoord.policy.placement import candidates, closed_because, is_adoptable
from gpucoord.policy.plan import Wait, plan

DELIVERY_S = 3
LONGEST_HISTORY = 100_000


async def status(session: Session) -> Json:
    coordinator, caller = session.coordinator, session.caller()
    snapshot = await readiness.settled(coordinator)
    holders, incidents = snapshot.holders(), list(find_incidents(snapshot, time.time()))
    samples = {name: poller.sample for name, poller in session.fleet.pollers.items()}
    return {
        "coordinator": {
            "address": coordinator.greeting["address"],
            "pid": os.getpid(),
            "ledger": str(coordinator.ledger_path),
            "version": coordinator.greeting["version"],
            "config": str(coordinator.config.path),
            "problems": list(filter(None, (coordinator.config.problem, coordinator.ledger_problem))),
        },
        "you": {"account": caller.account, "user": caller.user, "admin": caller.is_admin},
        "contended": any(not wait.spots for wait in coordinator.waits.values()),
        "nodes": [
            node_view(node, sample.reading.source if (sample := samples[node.name]) else None, holders)
            for node in snapshot.nodes
        ],
        "leases": [_live_view(session, lease, incidents) for lease in snapshot.leases],
    }


async def routes(session: Session) -> Json:
    caller = session.caller()
    await readiness.settled(session.coordinator)
    return {name: _route(session, caller, name) for name in session.fleet.pollers}


async def preview(session: Session, request: Json) -> Json:
    """What would become of a request, with nothing held. One that can never be met is refused."""
    caller, wanted = session.member(), _read_request(session, request)
    snapshot = await readiness.fitting(session.coordinator, wanted)
    wait = _try_out(session, caller, wanted, snapshot)
    if wait.spots and wanted.kind.has_session:  # so that its gate is ready by the time its job file is
        session.coordinator.gates.summon([(caller.account, wait.spots[0].node.name)])
        session.coordinator.wake()
    nodes = candidates(wanted, snapshot.nodes_for(caller.account))
    return {
        "spots": [[vars(slot) for slot in spot.slots] for spot in wait.spots],
        "reason": None if wait.spots else wait.reason,
        "candidates": {
            node.name: None if node.state in (NodeState.UP, NodeState.DRAINED) else f"{node.state}: {node.detail}"
            for node in nodes
        },
        "closed": {node.name: why for node in nodes if (why := closed_because(wanted, node))},
        "account": caller.account,
        "empty_limit_s": snapshot.policy.empty_limit,
    }


async def submit(session: Session, token: str, request: Json, only_with_room: bool = False) -> Json | None:
    """Repeating it with the same token gives the same lease."""
    if not re.fullmatch(r"[0-9a-f]{32}", token):
        raise BadRequest("a token is 32 hexadecimal digits")
    wanted = _read_request(session, request)
    snapshot = await readiness.fitting(session.coordinator, wanted)
    caller = session.member()
    if only_with_room and not _try_out(session, caller, wanted, snapshot).spots:
        return None
    lease = session.ledger.lease_by_token(token) or _enter(session, caller, token, wanted)
    if not caller.owns(lease):
        raise NotYours("that token is somebody else's")
    session.attend(lease)
    session.coordinator.cycle()
    return _tracking(session, lease.id)


async def adoptable(session: Session, nodes: Names) -> Json:
    """The indexes, by node, of GPUs that have no lease and only the caller's work."""
    caller = session.member()
    await readiness.fitting(session.coordinator, Request(Kind.ADOPTED, nodes=tuple(nodes)))
    for poller in session.fleet.pollers.values():
        poller.outdate()  # the work may have begun a moment ago
    snapshot = await readiness.settled(session.coordinator)
    holders = snapshot.holders()
    found = {
        node.name: [gpu.index for gpu in node.gpus if gpu.uuid not in holders and is_adoptable(node, gpu)]
        for node in snapshot.nodes_for(caller.account)
        if not nodes or node.name in nodes
    }
    return {name: indexes for name, indexes in found.items() if indexes}


async def track(
    session: Session, lease: str, unless: Json | None = None, attend: bool = False, to_manage: bool = False
) -> Json:
    """A lease, with what a client needs to find its files. With `unless`, waits until it differs from that."""
    session.caller()
    found = session.managed_lease(lease) if attend or to_manage else session.lease(lease)
    if attend:
        session.attend(found)
    await session.coordinator.until(lambda: _progress(session, session.lease(found.id)) != unless, None)
    return _tracking(session, found.id)


async def history(session: Session, limit: int) -> list[Json]:
    session.caller()
    views = []
    for lease in session.ledger.history(max(0, min(limit, LONGEST_HISTORY))):
        views.append(lease_view(lease, {}))
        if len(views) % 500 == 0:
            await asyncio.sleep(0)  # a long list must not hold up a grant
    return views


async def mine(session: Session) -> Json:
    caller = session.caller()
    last = session.ledger.last_lease_of(caller.account, caller.user)
    live = [
        lease_view(lease, session.coordinator.waits) for lease in session.ledger.live.values() if caller.owns(lease)
    ]
    return {"live": live, "last": last and lease_view(last, {})}


async def release(session: Session, lease: str, force: bool = False) -> Json:
    if change := steps.release(session.managed_lease(lease), session.caller().name, time.time(), force):
        session.coordinator.commit([change], time.time())
    return _tracking(session, lease)


async def extend(session: Session, lease: str, seconds: int | float) -> Json:
    found, coordinator = session.managed_lease(lease), session.coordinator
    if not 0 < seconds <= LONGEST_S:
        raise BadRequest("a lease is extended by more than zero and at most 3650d")
    if found.ended or found.state is State.STOPPING:
        raise GpuError(f"it is too late to extend lease {found.id} ({found.state}): ask for a new one")
    change = steps.extend(found, seconds, coordinator.config.settings.policy, time.time())
    if (change.lease.expires_at or change.lease.kept_until or 0) > time.time() + 2 * LONGEST_S:
        raise BadRequest(f"lease {found.id} already ends more than 3650d from now")
    coordinator.commit([change], time.time())

    def is_delivered() -> bool:
        return all(order.token != found.token for order in session.ledger.outbox.values())

    await coordinator.until(is_delivered, DELIVERY_S)
    return _tracking(session, lease) | {"delivered": is_delivered()}


OPERATIONS = (status, routes, preview, submit, adoptable, track, history, mine, release, extend)


def _read_request(session: Session, request: Json) -> Request:
    try:
        return Request.from_json(request)
    except (ValueError, KeyError, TypeError):
        raise session.unknown_request() from None


def _try_out(session: Session, caller: Caller, request: Request, snapshot: Snapshot) -> Wait:
    now = time.time()
    trial = Lease(session.ledger.newest_id + 1, "", caller.account, caller.user, replace(request, wait_s=None), now)
    return plan(replace(snapshot, leases=(*snapshot.leases, trial)), now).waits[trial.id]


def _enter(session: Session, caller: Caller, token: str, request: Request) -> Lease:
    staged = tuple(name for name in session.fleet.pollers if name in request.staged)
    request = replace(request, staged=staged)
    lease = Lease(session.ledger.newest_id + 1, token, caller.account, caller.user, request, time.time())
    session.coordinator.commit([Change(lease, "submitted")], time.time())
    return lease


def _live_view(session: Session, lease: Lease, incidents: list[Incident]) -> Json:
    trouble = session.coordinator.gates.trouble(lease.runs_as, lease.node or "") if lease.holding else None
    return lease_view(lease, session.coordinator.waits, incidents, trouble)


def _route(session: Session, caller: Caller, node: str) -> Json:
    """How the coordinator logs in is for its own account alone. Teammates have ways of their own."""
    login = session.team.login(caller.account, node)
    route = session.fleet.route(node) | {"login": login and login.name}
    if caller.account == session.team.owner:
        return route
    return {key: value for key, value in route.items() if key not in ("ssh", "python")}


def _progress(session: Session, lease: Lease) -> Json:
    """The part of a lease's situation that a waiting client wants to hear of."""
    wait = session.coordinator.waits.get(lease.id) if lease.state is State.QUEUED else None
    poller = session.fleet.pollers.get(lease.node or "")
    state, detail = poller.condition() if poller else (NodeState.ERROR, "it is not in the config")
    trouble = session.coordinator.gates.trouble(lease.runs_as, lease.node or "") if state is NodeState.UP else detail
    return {
        "state": lease.state,
        "attempt": lease.attempt,
        "blocked": wait.reason if wait and not wait.spots and lease.request.wait_s != 0 else None,
        "node_trouble": trouble if lease.holding else None,
    }


def _tracking(session: Session, lease_id: str | int) -> Json:
    lease, caller = session.lease(lease_id), session.caller()
    snapshot = session.coordinator.snapshot(time.time())
    node = snapshot.node(lease.node)
    login = session.team.login(lease.account, lease.node or "")
    return {
        "lease": _live_view(session, lease, list(find_incidents(snapshot, time.time()))),
        "progress": _progress(session, lease),
        "token": lease.token,
        "route": node and _route(session, caller, node.name),
        "needs_uuids": node is not None and steps.needs_uuids(node),
        "is_mine": caller.owns(lease),
        "other_login": None if caller.account == lease.account else login.name if login else lease.account,
        "events": list(map(event_view, session.ledger.events(lease.id, list(Trouble)))),
    }
