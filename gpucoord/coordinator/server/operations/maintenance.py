"""Operations on planned maintenance: planning it, cancelling it, and bringing a node back."""

import time
from collections.abc import Sequence
from dataclasses import replace

from gpucoord.api import operations as ops
from gpucoord.api.leases import MaintenancePlan
from gpucoord.api.nodes import Resumed
from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import commas, printable
from gpucoord.common.units import LONGEST_S, MINUTE, format_duration
from gpucoord.coordinator.server.operations.admin import drain_target
from gpucoord.coordinator.server.operations.leases import live_view
from gpucoord.coordinator.server.session import Session, check_note
from gpucoord.coordinator.views import maintenance_view
from gpucoord.ledger.ledger import WHOLE_NODE
from gpucoord.lifecycle import steps
from gpucoord.model.maintenance import Maintenance
from gpucoord.notifications.rules import team_news
from gpucoord.notifications.rules.lease_warnings import MAINTENANCE
from gpucoord.resources.occupancy import describe_work
from gpucoord.scheduler.admission import CLOCK_SLACK_S
from gpucoord.scheduler.explain.maintenance import in_the_way
from gpucoord.text.maintenance import announcement, period

MOST_PLANNED = 1000


async def plan(session: Session, op: ops.PlanMaintenance) -> MaintenancePlan:
    caller, ledger = session.admin("plan maintenance"), session.ledger
    uuid, _ = await drain_target(session, op.node, op.index)
    now = time.time()
    _check(op, now)
    start, note = max(now, op.at or now), printable(op.note or "") or None
    new = Maintenance(op.node, uuid, op.index, start, op.until, caller.name, note, now)
    same_target = (each for each in ledger.maintenance if (each.node, each.uuid) == (op.node, uuid))
    replaced = [each for each in same_target if each.overlaps(new.start, new.end)]
    kept = [each for each in ledger.maintenance if each not in replaced]
    if len(kept) >= MOST_PLANNED:
        raise BadRequest(f"maintenance is planned {MOST_PLANNED} times already: cancel some with `gpu node resume`")
    news = team_news.of_plan(new, now)
    if replaced:
        news = replace(news, aside=f"It replaces the plan {commas(map(period, replaced))}.")
    is_repeat = list(map(announcement, replaced)) == [announcement(new)]
    rows = [] if is_repeat else session.rows_for(news)
    ledger.set_maintenance([*kept, new], op.node, "maintenance_planned", announcement(new), now, rows)
    changed = [each for each in replaced if announcement(each) != announcement(new)]
    _tell_those_in_its_way(session, changed, "has been changed")
    session.coordinator.cycle()
    current = session.coordinator.outlook.plan
    node = current.capacity.snapshot.node(op.node)
    unleased = [
        f"{op.node}:{gpu.index} has {describe_work(gpu.work)}"
        for gpu in (node.working_gpus if node else ())
        if new in current.capacity.maintenance.get(gpu.uuid, ()) and gpu.uuid not in current.capacity.taken
    ]
    return {
        "replaced": list(map(maintenance_view, replaced)),
        "in_the_way": [live_view(session, caller, lease) for lease, each in in_the_way(current) if each == new],
        "unleased": list(map(printable, unleased)),
    }


async def resume(session: Session, op: ops.Resume) -> Resumed:
    caller, ledger = session.admin("resume a node"), session.ledger
    key, label = await drain_target(session, op.node, op.index)
    now = time.time()
    planned = [each for each in ledger.maintenance if each.node == op.node and key in (WHOLE_NODE, each.uuid)]
    in_force = ledger.drains_at(op.node, now)
    if op.at is None and key != WHOLE_NODE and WHOLE_NODE in in_force:
        raise BadRequest(f"all of {op.node} is drained: resume it with `gpu node resume {op.node}`")
    is_drained = op.at is None and any(key in (WHOLE_NODE, target) for target in in_force)
    if op.at is not None:
        # A time that was copied from `gpu status` has no seconds.
        over = [each for each in planned if each.start - MINUTE < op.at < each.end][-1:]
        if not over:
            others = f"it has some {commas(map(period, planned))}" if planned else "`gpu status` shows what is planned"
            raise BadRequest(f"{label} has no maintenance at that time: {others}")
    else:
        over = [each for each in planned if each.is_in_force(now)] if is_drained else planned[:1]
    if is_drained:
        left = {uuid: note for uuid, note in ledger.drains.get(op.node, {}).items() if key not in (WHOLE_NODE, uuid)}
        rows = session.rows_for(team_news.of_resume(label, caller.name, now))
        ledger.set_drains(op.node, left, "resumed", f"{label} by {caller.name}", now, rows)
    if over:
        kept, detail = (each for each in ledger.maintenance if each not in over), f"{label} by {caller.name}"
        news = [] if is_drained else [team_news.of_cancelled_plan(each, caller.name, now) for each in over]
        ledger.set_maintenance(kept, op.node, "maintenance_cancelled", detail, now, session.rows_for(*news))
        _tell_those_in_its_way(session, over, "is called off")
    session.fleet.pollers[op.node].mark_outdated()
    session.coordinator.cycle()
    return {
        "is_back": bool(in_force.keys() - ledger.drains_at(op.node, now).keys()),
        "cancelled": [maintenance_view(each) for each in over if now < each.start],
        "planned": [maintenance_view(each) for each in planned if each not in over and now < each.start],
    }


def _check(op: ops.PlanMaintenance, now: float) -> None:
    if not all(abs(moment - now) <= LONGEST_S for moment in (op.at, op.until) if moment is not None):
        raise BadRequest("maintenance can be at most 3650d ahead")
    if op.at is not None and op.at < now - CLOCK_SLACK_S:
        raise BadRequest(f"that time was {format_duration(now - op.at)} ago: give a later one, or leave out --at")
    if op.until is not None and op.until <= max(now, op.at or now):
        raise BadRequest("the maintenance would end before it begins: give a later --until")
    check_note(op.note)


def _tell_those_in_its_way(session: Session, over: Sequence[Maintenance], news: str) -> None:
    """Tell the owners who were warned of this maintenance that it no longer applies. The last plan still has it."""
    ledger, changes = session.ledger, {}
    for lease, each in in_the_way(session.coordinator.outlook.plan):
        if each in over and lease.id in ledger.live and ledger.events(lease.id, [MAINTENANCE]):
            text = f"the maintenance of {each.target} {period(each)} {news}"
            changes[lease.id] = steps.give_notice(ledger.live[lease.id], MAINTENANCE, text)
    session.coordinator.commit(list(changes.values()), time.time())
