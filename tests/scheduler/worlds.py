"""Snapshots written in one line, and short ways to plan with them."""

from dataclasses import replace

from gpucoord.common.units import HOUR
from gpucoord.config.read import parse
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import Snapshot
from gpucoord.model.use.past_use import History, Span
from gpucoord.scheduler.explain.outlook import Outlook
from gpucoord.scheduler.plan import plan
from tests.support.builders import node, queued, running

SHELL = {"kind": Kind.SHELL}


def world(layout, *leases, config="", used=(), **more):
    """`layout` is like "a:.. b:w."; `used` has (owner, GPU-hours, how long ago)."""
    settings, history = parse(config), History()
    for owner, hours, ago in used:
        history.charge(Span(owner, hours / 10, -ago - 10 * HOUR, -ago, lease_id=0))
    nodes = tuple(node(*each.split(":"), newest_lease_seen=90) for each in layout.split())
    return Snapshot(nodes, leases, settings.policy, quotas=settings.quotas, **{"history": history} | more)


def events(snapshot, now=0):
    return {change.lease.id: change.event for change in plan(snapshot, now).changes}


def granted(snapshot, now=0):
    return [number for number, event in events(snapshot, now).items() if event == "granted"]


def after(snapshot, now):
    result = plan(snapshot, now)
    leases = tuple(lease for lease in Outlook(result).leases.values() if not lease.ended)
    return replace(snapshot, leases=leases, holds=result.hold_starts, cleared_for=result.cleared_for)


def bob(number, gpus=1, **request):
    return queued(number, gpus, account="bob", **request)


def overtime(number, on, *indexes, **request):
    return replace(running(number, on, *indexes, time_s=1, **request), overtime=True)


def booking(number, gpus, start, on="a", hours=8):
    return bob(number, gpus, start_at=start, time_s=hours * HOUR, booked_on=on, **SHELL)


GROUP = '[groups.lab]\nmembers = ["ann", "cy"]\n'
PREEMPTIBLE = {"preemptible": True}
