"""Each rule of the simulation catches a bug that is planted for it."""

import re
from dataclasses import replace

import pytest

from gpucoord.ledger.ledger import Ledger
from gpucoord.lifecycle import booked_jobs, requeueing, restore, steps
from gpucoord.model.gate_orders import Change, Report
from gpucoord.model.lease import Outcome, State
from gpucoord.nodes.gate_client import GateClient
from gpucoord.resources.cpus_and_ram import Amounts
from gpucoord.scheduler import plan
from gpucoord.scheduler.placement import best_fit, capacity, host_capacity
from gpucoord.scheduler.placement.capacity import Capacity
from gpucoord.scheduler.placement.host_capacity import HostCapacity
from tests.simulation import node
from tests.simulation.take_overs import WorldOfTakeOvers
from tests.simulation.world import THEMES, BrokenPromise, World, simulate

MOST_TRIES = 200


def take_silence_for_loss(real, lease, snapshot, now):
    if snapshot.node(lease.node).state == "unreachable":
        return steps.end(lease, State.LOST, now, "no answer")
    return real(lease, snapshot, now)


async def resubmit_what_seems_not_to_have_started(real, client, order):
    lease = client._coordinator._ledger.lease_by_token(order.token)
    if order.verb != "watch" or lease.state != "starting":
        return await real(client, order)
    client._coordinator.report(*client._whose, Report(order.token, order.attempt, Outcome.UNSTARTED, 0))
    return {}


def overlook_ram_used_by_hand(real, node, holding):
    return real(replace(node, host=replace(node.host, memory_available_mib=node.host.memory_total_mib)), holding)


def forget_to_order_cpus(real, lease, allocation, snapshot):
    return real(lease, replace(allocation, cpus=()), snapshot)


def requeue_despite_a_release(real, lease, reports):
    return real(replace(lease, failure=Outcome.REQUEUED), reports)


def requeue_after_a_failure(real, lease, reports):
    return real(lease, reports) or (lease.request.requeue and any(each.exit_code == 3 for each in reports.values()))


def stop_what_is_found(real, *arguments):
    change = real(*arguments)
    return steps.release(change.lease, "nobody", arguments[-1]) if change and change.event == "found" else change


def keep_nothing_for_gpus(real, host, lease, free_gpus):
    return Amounts(lease.needs.cpus or 0, lease.needs.memory_mib or 0)


def put_any_job_in_a_booking(real, lease, bookings, *rest):
    if bookings and not (lease.request.booking or lease.request.start_at):
        return Change(replace(lease, request=replace(lease.request, booking=min(bookings))), "moved")
    return real(lease, bookings, *rest)


def unbooked(waiting):
    return [replace(each, request=replace(each.request, booking=None)) for each in waiting]


# By symptom: the first seed to try, the function that is replaced, and the bug. The bug is given the real function.
BUGS = {
    "over work that began": (0, plan, "_is_fresh_for", lambda *_: True),
    "is lost": (48, plan, "advance", take_silence_for_loss),
    "runs twice|two jobs have|runs on|started before": (
        24,
        GateClient,
        "_ask",
        resubmit_what_seems_not_to_have_started,
    ),
    "job files are left|never finished": (24, Ledger, "_enqueue", lambda _, ledger, order: id(order)),
    "two jobs have the CPUs": (1, best_fit, "choose_cpus", lambda real, *wanted: real(*wanted[:3], set())),
    "asked for .* and got": (1, steps, "_start", forget_to_order_cpus),
    "more RAM is leased": (1, host_capacity, "claim_of", lambda real, *each: real(*each)._replace(memory_mib=0)),
    "RAM that is in use": (1, capacity, "HostCapacity", overlook_ram_used_by_hand),
    "half of the CPUs": (1, HostCapacity, "wanted_by", keep_nothing_for_gpus),
    "half of the RAM": (1, HostCapacity, "wanted_by", keep_nothing_for_gpus),
    "without running again": (18, requeueing, "is_due", lambda *_: False),
    "granted after its release": (150, requeueing, "is_due", requeue_despite_a_release),
    "runs twice": (42, requeueing, "is_due", requeue_after_a_failure),
    "SLURM_RESTART_COUNT": (18, requeueing, "finish", lambda real, lease, now: real(replace(lease, restarts=-1), now)),
    "begins early": (32, plan, "Queue", lambda real, *each: real(*each[:3], each[3] + 60)),
    "starts outside its booking": (20, plan, "Queue", lambda real, waiting, *rest: real(unbooked(waiting), *rest)),
    "another's booking": (8, booked_jobs, "leave_if_ended", put_any_job_in_a_booking),
    "loses its booking": (8, booked_jobs, "leave_if_ended", lambda real, lease, _, *rest: real(lease, {}, *rest)),
    "into maintenance on a GPU": (80, Capacity, "maintenance_against", lambda *_: None),
    "into maintenance without a GPU": (29, Capacity, "obstacle", lambda *_: None),
}
BUGS_IN_TAKING_OVER = {
    "two jobs have|still coordinates": (0, node.Gate, "is_superseded", lambda *_: False),
    "is given twice": (36, restore, "round_up_to_lane", lambda *_: 0),
    "stopped by surprise": (0, restore, "catch_up", stop_what_is_found),
}
# These symptoms are rare unless everybody asks for the same.
ASKS = {
    "more RAM is leased": {"memory_mib": 8000, "members": "0-2"},
    "RAM that is in use": {"memory_mib": 8000, "members": "0-2"},
    "half of the CPUs": {"gpus": 0, "cpus": 3, "members": "0-2"},
    "half of the RAM": {"gpus": 0, "memory_mib": 3000, "members": "0-2"},
    "another's booking": {},
    "into maintenance without a GPU": {"gpus": 0, "members": "0-5"},
}


@pytest.mark.parametrize(
    ("kind", "bugs", "symptom"),
    [
        pytest.param(kind, bugs, symptom, id=f"{kind.__name__}: {symptom}")
        for kind, bugs in ((World, BUGS), (WorldOfTakeOvers, BUGS_IN_TAKING_OVER))
        for symptom in bugs
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, kind, bugs, symptom):
    """Any change in the coordinator changes what happens in a seed, so others of the same theme follow the first."""
    first, owner, name, bug = bugs[symptom]
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: bug(real, *arguments))
    assert any(shows(symptom, first + THEMES * number, kind) for number in range(MOST_TRIES))


def shows(symptom, seed, kind):
    if symptom in ASKS:
        kind = type(kind.__name__, (kind,), {"ASKS_IN_TURN": ([ASKS[symptom]],)})
    try:
        simulate(seed, kind)
    except BrokenPromise as error:
        print(last_line := str(error).rpartition("\n")[2])
        return re.search(symptom, last_line)
    return None
