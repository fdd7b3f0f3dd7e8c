"""The order of the queue: fair share, quotas and expected run times."""

import math
from dataclasses import replace

import pytest

from gpucoord.common.errors import BadRequest
from gpucoord.common.units import DAY, HOUR, MINUTE
from gpucoord.config.read import parse
from gpucoord.coordinator.fair_share_usage import FairShareUsage
from gpucoord.model.lease import State
from gpucoord.model.team import Boost
from gpucoord.model.use.past_use import History, Span
from gpucoord.scheduler.order.fair_share import starting_use
from gpucoord.scheduler.order.quotas import check_guarantees_fit
from gpucoord.scheduler.order.run_time_estimates import likely_length
from tests.scheduler.worlds import GROUP, bob, events, granted, world
from tests.support.builders import queued, running

ORDER = {
    "oldest first, all else being equal": (world("a:.", queued(1), bob(2)), [1]),
    "less past use goes first": (world("a:.", queued(1), bob(2), used=[("ann", 1, 0)]), [2]),
    "old use fades": (world("a:.", queued(1), bob(2), used=[("ann", 10, 0), ("bob", 30, 14 * DAY)]), [2]),
    "use is over weight": (
        world("a:.", queued(1), bob(2), used=[("ann", 10, 0), ("bob", 20, 0)], config="[users.bob]\nweight = 3"),
        [2],
    ),
    "what is held now counts": (world("a:..", running(9, "a", 0), queued(1), bob(2)), [2]),
    "work with no lease counts": (world("a:w.", bob(1), queued(2)), [2]),
    "the order is redone after each grant": (world("a:....", *map(queued, (1, 2, 3)), bob(4), bob(5)), [1, 4, 2, 5]),
    "preemptible work is charged less": (
        world("a:...", running(8, "a", 0), running(9, "a", 1, account="bob", preemptible=True), queued(1), bob(2)),
        [2],
    ),
    "a declared time goes first": (world("a:.", queued(1), queued(2, time_s=8 * HOUR)), [2]),
    "but not for ever": (world("a:.", queued(1), replace(queued(2, time_s=HOUR), submitted_at=3 * DAY)), [1]),
    "nor before fair share": (world("a:.", queued(1, time_s=9 * HOUR), bob(2), used=[("ann", 9, 0)]), [2]),
    "a long run does not cost its owner their quick ones": (
        world("a:.", bob(1), queued(2, time_s=600), used=[("ann", 9, 0)]),
        [2],
    ),
    "single requests go before their owner's sweep": (
        world("a:..", *(queued(n, name="sweep.py", time_s=60) for n in (1, 2, 3)), queued(4, name="one.py")),
        [4, 1],
    ),
    "a guarantee goes first, as far as it goes": (
        world("a:..", bob(1), queued(2), queued(3), used=[("ann", 99, 0)], config="[users.ann]\nguarantee = 1"),
        [2, 1],
    ),
    "a group's guarantee is shared": (
        world("a:..", running(9, "a", 0, account="cy"), bob(1), queued(2), config=GROUP + "guarantee = 1"),
        [1],
    ),
    "an idle guarantee is borrowed": (world("a:..", bob(1), bob(2), config="[users.ann]\nguarantee = 2"), [1, 2]),
    "a cap does not bind with nobody else waiting": (
        world("a:...", *map(queued, (1, 2, 3)), config="[policy]\ncap = 1"),
        [1, 2, 3],
    ),
    "it binds while somebody waits": (
        world("a:...", running(9, "a", 0), queued(1, time_s=60), bob(2, 3), config="[users.ann]\ncap = 1"),
        [],
    ),
    "but not on a node that they cannot use": (
        world("a:.. b:.", running(9, "a", 0), queued(1), bob(2, 2), config="[users.ann]\ncap = 1"),
        [1],
    ),
    "a hard cap always binds": (world("a:...", queued(1), queued(2), config="[policy]\nhard_cap = 1"), [1]),
    "$GPU_USER is no way round an account's": (
        world("a:..", queued(1), queued(2, user="kim"), config="[users.ann]\nhard_cap = 1"),
        [1],
    ),
    "a group's cap is shared": (world("a:..", queued(1), queued(2, account="cy"), config=GROUP + "hard_cap = 1"), [1]),
    "a node's cap is for each person there": (
        world("a:....", queued(1), queued(2), bob(3), config="[nodes.a]\nhard_cap = 1"),
        [1, 3],
    ),
    "preemptible work passes caps": (
        world("a:..", queued(1), queued(2, preemptible=True), config="[policy]\nhard_cap = 1"),
        [1, 2],
    ),
    "a boost goes first": (
        world("a:.", bob(1), queued(2), used=[("ann", 99, 0)], boosts=(Boost("ann", 1, "root"),)),
        [2],
    ),
    "until its deadline": (world("a:.", bob(1), queued(2), boosts=(Boost("ann", 0, "root"),)), [1]),
}


@pytest.mark.parametrize("case", ORDER)
def test_order(case):
    snapshot, expected = ORDER[case]
    assert granted(snapshot) == expected


def test_work_that_has_been_short_goes_first():
    snapshot = world("a:.", queued(1, name="train.py"), queued(2, name="eval.py"))
    assert granted(snapshot) == [1]
    snapshot.history.add_run(snapshot.leases[1], 60)
    assert granted(snapshot) == [2]


def test_guarantees_must_fit_and_a_members_is_part_of_their_groups():
    quotas = parse(GROUP + "guarantee = 4\n[users.ann]\nguarantee = 2\n[users.bob]\nguarantee = 3").quotas
    check_guarantees_fit(quotas, 7)
    with pytest.raises(BadRequest, match="add up to 7 GPUs, and there are 6"):
        check_guarantees_fit(quotas, 6)


def test_decay_is_the_same_in_one_piece_or_many():
    whole, pieces = History(), History()
    whole.charge(Span("ann", 2, 0, 7 * DAY))
    for day in (3, 0, 6, 1, 2, 5, 4):
        pieces.charge(Span("ann", 2, day * DAY, (day + 1) * DAY))
    expected = pytest.approx(2 * 7 * DAY / math.log(2) / 2 / 2)
    assert whole.used("ann", 14 * DAY)[0] == expected
    assert pieces.used("ann", 14 * DAY)[0] == expected


@pytest.mark.parametrize("config", ["[policy]\ncap = 1", "[users.ann]\ncap = 1", "[nodes.a]\ncap = 1"])
def test_a_request_with_one_chance_passes_a_cap_that_a_waiting_one_would(config):
    assert granted(world("a:..", queued(1, 2, wait_s=0), config=config)) == [1]
    assert events(world("a:..", queued(1, 2, wait_s=0), bob(2), config=config)) == {1: "expired", 2: "granted"}


@pytest.mark.parametrize(
    ("runs", "so_far", "expected"),
    [
        ([(1, State.COMPLETED)] * 3, 0, math.inf),
        ([(1, State.COMPLETED)] * 3 + [(HOUR, State.COMPLETED)], 0, HOUR),
        ([(5 * MINUTE, State.FAILED), (5 * MINUTE, State.RELEASED)], 0, math.inf),
        ([(HOUR, State.COMPLETED)], 2 * HOUR, math.inf),
        ([(20, State.COMPLETED)] * 10, 0, 20),
    ],
    ids=["trials", "trials and a real run", "crashes", "outlasted", "work that really is short"],
)
def test_trials_and_crashes_set_no_estimate(desk, runs, so_far, expected):
    accounts = FairShareUsage(desk.ledger, 0)
    history, job = accounts.history, replace(running(1, "a", 0, name="train.py"), started_at=1)
    accounts.learn((), [job.end(state, 1 + seconds, None) for seconds, state in runs])
    assert likely_length(job, history, so_far) == expected


def test_a_new_name_on_an_account_starts_from_that_accounts_average():
    snapshot = world("a:.", used=[("lab/kim", 300, 0), ("lab/lee", 100, 0), ("bob", 50, 0)])
    known, new = (queued(1, account="lab", user=name) for name in ("kim", "new"))
    assert starting_use(known, snapshot, 0) == starting_use(queued(1), snapshot, 0) == []
    for span in starting_use(new, snapshot, 0):
        snapshot.history.charge(span)
    kim, lee, used = (snapshot.history.used(f"lab/{name}", 0)[0] for name in ("kim", "lee", "new"))
    assert used == pytest.approx((kim + lee) / 2, rel=1e-3)
    assert granted(replace(snapshot, leases=(new, bob(2)))) == [2]
