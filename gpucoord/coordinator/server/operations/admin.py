"""Operations for those who look after the cluster: draining, boosting, checking hooks, backing up and stopping."""

import asyncio
import os
import signal
import time
from pathlib import Path

from gpucoord.api import operations as ops
from gpucoord.api.cluster import HookView, Standby
from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import commas, names_of, printable
from gpucoord.common.units import LONGEST_S, iso
from gpucoord.config.hooks import check_usable
from gpucoord.coordinator.server.session import Session, check_note
from gpucoord.ledger.backups import back_up
from gpucoord.ledger.ledger import WHOLE_NODE
from gpucoord.model.team import Boost
from gpucoord.node_programs.common import procs
from gpucoord.notifications.delivery import Sender
from gpucoord.notifications.hooks.attempt import trial_message
from gpucoord.notifications.rules import team_news


async def drain(session: Session, op: ops.Drain) -> None:
    by = session.admin("drain a node").name
    check_note(op.note)
    why = f"drained by {by}" + (f": {printable(op.note)}" if op.note else "")
    key, label = await drain_target(session, op.node, op.index)
    drains = session.ledger.drains.get(op.node, {}) | {key: why}
    now, is_news = time.time(), drains != session.ledger.drains.get(op.node)
    rows = session.rows_for(team_news.of_drain(label, by, op.note, now)) if is_news else []
    session.ledger.set_drains(op.node, drains, "drained", f"{label} {why}", now, rows)
    session.fleet.pollers[op.node].mark_outdated()


async def boost(session: Session, op: ops.SetBoost) -> None:
    caller, now = session.admin("boost somebody"), time.time()
    snapshot = session.coordinator.snapshot(now)
    if op.until is None:
        if op.user not in [each.name for each in snapshot.boosts]:
            raise BadRequest(f"{op.user!r} has no boost: `gpu status` lists the boosts")
    elif not now < op.until <= now + LONGEST_S:
        raise BadRequest("that deadline has passed, or is more than 3650d away: give another")
    else:
        check_note(op.note)
        owners = (*session.team.accounts, *snapshot.history.people, *(lease.owner for lease in snapshot.leases))
        known = sorted({name for owner in (*owners, *snapshot.quotas.users) for name in names_of(owner)})
        if op.user not in known:
            raise BadRequest(f"nobody here is called {op.user!r}; the names are {commas(known)}")
    new = Boost(op.user, op.until or now, caller.name, op.note and printable(op.note))
    session.ledger.set_boost(new, now, session.rows_for(team_news.of_boost(new, now)))
    session.coordinator.cycle()


async def hooks(session: Session, op: ops.CheckHooks) -> list[HookView]:
    caller = session.admin("send a trial message") if op.trial else session.caller()
    shared = [sender for sender in session.coordinator.delivery.senders if not sender.hook.person]
    return await asyncio.gather(*(hook_view(session, each, caller.name if op.trial else None) for each in shared))


async def hook_view(session: Session, sender: Sender, trial_from: str | None) -> HookView:
    problem, fix = sender.health.problem, sender.health.fix
    try:
        check_usable(sender.hook)
        if trial_from:
            _, problem, fix, *_ = await sender.trial(trial_message(trial_from))
        elif not problem and not sender.hook.person:
            _, problem, fix, *_ = await sender.check_url()
    except BadRequest as error:
        problem, fix = str(error), None
    waiting = session.ledger.messages.count_waiting(sender.hook.destination)
    return HookView(hook=sender.hook.label, problem=problem, fix=fix, waiting=waiting, lost=sender.health.lost)


async def backup(session: Session, op: ops.BackUp) -> None:
    session.require_owner("copy the ledger")
    belongings = None if op.ledger_only else session.coordinator.node_events.belongings()
    await asyncio.to_thread(back_up, session.coordinator.ledger_path, Path(op.path), op.overwrite, belongings)


async def standby(session: Session, op: ops.GetStandby) -> Standby:
    session.member()
    coordinator, recovery = session.coordinator, session.coordinator.recovery
    await coordinator.until(lambda: coordinator.succession.is_confirmed and not recovery.is_pausing, op.patience_s)
    return {
        "wanted": coordinator.copies.wanted,
        "copies": coordinator.copies.views(),
        "losses": {
            "since": recovery.lost_since,
            "jobs": [{"owner": job.owner, "submitted_at": iso(job.submitted_at)} for job in recovery.lost_jobs],
            "unasked": list(filter(recovery.is_unsure_of, session.fleet.pollers)),
        },
    }


async def shutdown(session: Session, op: ops.ShutDown) -> str:
    session.require_owner("stop the coordinator")
    asyncio.get_running_loop().call_later(0.05, signal.raise_signal, signal.SIGTERM)  # after the reply
    return procs.identify(os.getpid())


async def drain_target(session: Session, name: str, index: int | None) -> tuple[str, str]:
    """Return the key of the node or GPU among the node's drains, and its name for people."""
    node = (await session.settled_snapshot()).node(name)
    if node is None:
        raise BadRequest(f"there is no node {name!r}; the nodes are {commas(session.fleet.pollers)}")
    if index is None:
        return WHOLE_NODE, name
    uuids = {gpu.index: gpu.uuid for gpu in node.gpus if gpu.uuid}
    if index not in uuids:
        raise BadRequest(f"{name} has no GPU {index}; it has {commas(uuids) or 'none that has been seen'}")
    return uuids[index], f"{name}:{index}"
