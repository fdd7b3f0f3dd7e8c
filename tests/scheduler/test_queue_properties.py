"""Seeded teams at work, played through `plan` until the last request has had its turn."""

import random
from dataclasses import dataclass, field, replace

import pytest

from gpucoord.common.units import DAY, HOUR, MINUTE
from gpucoord.model.gate_orders import Report
from gpucoord.model.lease import Lease, Outcome, Reclaim, State
from gpucoord.model.request import Kind
from gpucoord.model.settings import Policy, Quota, Quotas
from gpucoord.model.snapshot import Snapshot
from gpucoord.model.use.past_use import History, Span
from gpucoord.scheduler.plan import plan
from tests.support.builders import node, queued

SEEDS = range(30)
STEP_S = 5 * MINUTE
POLICY = Policy()


@dataclass
class Team:
    """Jobs end when their work is done, and stop at once when told to. Reservations are never used."""

    nodes: tuple
    arrivals: list[tuple[Lease, float]]
    quotas: Quotas = field(default_factory=Quotas)

    def play(self):
        live, work, history, carried, now = {}, {}, History(), {}, STEP_S
        known = {"quotas": self.quotas, "history": history}
        arrivals = sorted(self.arrivals, key=lambda each: -each[0].submitted_at)
        while live or arrivals:
            assert now < 60 * DAY, f"these never had their turn: {list(live)}"
            while arrivals and arrivals[-1][0].submitted_at <= now:
                lease, seconds = arrivals.pop()
                live[lease.id], work[lease.id] = lease, seconds
            reports = {lease.token: _report(lease, work[lease.id], now) for lease in live.values() if lease.holding}
            empty = {n: it.started_at for n, it in live.items() if it.holding and it.request.kind is Kind.SHELL}
            leases = tuple(live.values())
            result = plan(Snapshot(self.nodes, leases, POLICY, reports, empty, **known, **carried), now)
            yield result
            carried = {"holds": result.hold_starts, "cleared_for": result.cleared_for}
            for lease in (change.lease for change in result.changes):
                if live[lease.id].holding and not lease.holding:
                    history.charge(Span.of(live[lease.id], now))
                live[lease.id] = lease
                if lease.ended:
                    history.add_run(lease, now - lease.started_at)
                    del live[lease.id]
            now += 0 if result.changes else STEP_S


def _report(lease, work, now):
    outcome = Outcome.EXITED if now >= lease.started_at + work else Outcome.RUNNING
    if lease.state is State.STOPPING:
        outcome = Outcome.PREEMPTED if lease.reclaim is Reclaim.PREEMPTIBLE else Outcome.STOPPED
    return Report(lease.token, lease.attempt, outcome, now, exit_code=0)


def team(seed, honest=False):
    """With `honest`, every request is an ordinary job that keeps to the time it declares."""
    dice = random.Random(seed)
    nodes = tuple(node(name, "." * dice.choice([2, 4, 8])) for name in "abc"[: dice.randint(1, 3)])
    arrivals = []
    for number in range(1, 31):
        on, work = dice.choice(nodes), dice.choice([1, 2, 6, 30, 100]) * STEP_S
        request = {"nodes": dice.choice([(), (), (on.name,)]), "name": dice.choice(["x", "y", None])}
        request["time_s"] = work * dice.choice([1, 2]) if honest else dice.choice([None, None, work * 2, work / 2])
        if not honest:
            request |= dice.choice([{}, {}, {}, {"preemptible": True}, {"kind": Kind.SHELL}])
        lease = queued(number, dice.randint(1, len(on.gpus)), account=dice.choice(["ann", "bob", "cy"]), **request)
        arrivals.append((replace(lease, submitted_at=number * 2 * STEP_S), work))
    users = {"ann": Quota(cap=2), "bob": Quota(weight=2, guarantee=2)}
    quotas = dice.choice([Quotas(), Quotas(users), Quotas(nodes={"a": Quota(cap=1)})])
    return Team(nodes, arrivals, quotas)


def grants(result):
    return [change.lease for change in result.changes if change.event == "granted"]


def earliest_start(waiter, holders, nodes, now):
    """By declared times alone, worked out apart from the policy's own code."""
    ends = {slot.uuid: lease.expires_at for lease in holders for slot in lease.gpus}
    allowed = [each for each in nodes if each.name in (waiter.listed_nodes or [each.name])]
    times = [sorted(ends.get(gpu.uuid, now) for gpu in each.gpus) for each in allowed]
    return min(each[waiter.needs.gpus - 1] for each in times if len(each) >= waiter.needs.gpus)


@pytest.mark.thorough
def test_backfill_never_delays_the_held_request():
    backfills = 0
    for seed in SEEDS:
        for result in team(seed, honest=True).play():
            snapshot, now = result.capacity.snapshot, result.capacity.now
            if not all(change.event in ("granted", "started") for change in result.changes):
                continue
            holders = [lease for lease in snapshot.leases if lease.holding] + grants(result)
            for hold in result.holds.values():
                assert earliest_start(hold.lease, holders, snapshot.nodes, now) <= hold.until < float("inf")
                backfills += any(slot.uuid in hold.uuids for lease in grants(result) for slot in lease.gpus)
    assert backfills > 20


def taken_back(result):
    """Yield the grounds and the waiter for each lease that the plan takes GPUs from. The waiter must gain by it."""
    snapshot = result.capacity.snapshot
    for change in (each for each in result.changes if "needed" in (each.lease.reason or "")):
        before = {lease.id: lease for lease in snapshot.leases}
        victim = before[change.lease.id]
        if victim.state is not State.RUNNING:
            continue
        going = {n for n, it in before.items() if it.state is State.STOPPING or it.reclaim}
        going |= {it.lease.id for it in result.changes if it.lease.state is State.STOPPING or not it.lease.holding}
        kind = "idle" if victim.request.kind is Kind.SHELL else "job" if victim.request.preemptible else "over"
        assert kind != "over" or victim.expires_at + Policy.grace <= result.capacity.now
        waiter = before[int(change.lease.reason.split("lease ")[1].split()[0])]
        staying = [it for it in before.values() if it.holding and it.id not in going] + grants(result)
        taken = {slot.uuid for lease in staying for slot in lease.gpus}
        capacity = sum(gpu.uuid not in taken for gpu in snapshot.node(victim.node).gpus)
        assert waiter.state is State.QUEUED and waiter.id not in [each.id for each in grants(result)]
        assert victim.node in (waiter.listed_nodes or [victim.node]) and capacity >= waiter.needs.gpus
        yield kind, waiter


@pytest.mark.thorough
def test_every_request_starts_on_gpus_of_its_own_and_nothing_is_stopped_unless_a_waiter_gains():
    seen = set()
    for seed in SEEDS:
        started, due = set(), {}  # `due` has the waiters for whom something was taken back, and when
        for result in team(seed).play():
            granted, now = grants(result), result.capacity.now
            holders = [lease for lease in result.capacity.snapshot.leases if lease.holding] + granted
            uuids = [slot.uuid for lease in holders for slot in lease.gpus]
            assert len(uuids) == len(set(uuids)), f"seed {seed}"
            for lease in granted:
                started.add(lease.id)
                assert due.pop(lease.id, now) == now, f"seed {seed}"
            for kind, waiter in taken_back(result):
                seen.add(kind)
                due |= {} if waiter.request.preemptible else {waiter.id: now}
        assert started == set(range(1, 31)), f"seed {seed}"
    assert seen == {"idle", "job", "over"}


@pytest.mark.parametrize("hours", [0.5, 3, 9])
@pytest.mark.parametrize("account", ["ann", "bob"])
def test_a_stream_of_small_jobs_does_not_starve_a_large_one(hours, account):
    """The stream alone would keep the node full for three weeks."""
    gap = hours * HOUR / 4
    stream = [(replace(queued(n), submitted_at=n * gap), hours * HOUR) for n in range(1, int(21 * DAY / gap))]
    large = replace(queued(10**6, 4, account=account), submitted_at=DAY)
    plans = Team((node("a", "...."),), [*stream, (large, HOUR)]).play()
    start = next(result.capacity.now for result in plans if large.id in [lease.id for lease in grants(result)])
    assert start < 5 * DAY
