"""--cpus, --mem and -g 0: what is promised, who waits, and what they are told."""

import random
from dataclasses import replace

import pytest

from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.units import HOUR
from gpucoord.lifecycle import restore, steps, sweeps
from gpucoord.model.gate_orders import FoundRun
from gpucoord.model.lease import CpuSlot, State
from gpucoord.model.maintenance import Maintenance
from gpucoord.model.reading import HostReading, Use
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import NodeState
from gpucoord.model.sweep import Tally
from gpucoord.scheduler.admission import check_extension, check_possible
from gpucoord.scheduler.explain.offers import offers
from gpucoord.scheduler.explain.outlook import Outlook
from gpucoord.scheduler.plan import plan
from tests.scheduler.test_queue_properties import STEP_S, Team
from tests.scheduler.worlds import SHELL, after, bob, events, granted, overtime, world
from tests.support.builders import node, queued, running

G = 1024
CORES = tuple((core, core + 8) for core in range(8))
SOCKETS = (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)


def sized(plain, by_hand=0, uses=()):
    """16 CPUs on two sockets, each with half of the GPUs, and 100G of which 95G can be leased."""
    used = {f"{number:032x}": Use(cpus, gib * G) for number, (cpus, gib) in dict(uses).items()}
    available = (100 - by_hand) * G - sum(use.memory_mib for use in used.values())
    near = (SOCKETS[2 * gpu.index // len(plain.gpus)] for gpu in plain.gpus)
    gpus = tuple(replace(gpu, reading=replace(gpu.reading, near_cpus=next(near))) for gpu in plain.gpus)
    host = HostReading(CORES, memory_total_mib=100 * G, memory_available_mib=available, leases=used)
    return replace(plain, gpus=gpus, host=host)


def lab(layout, *leases, by_hand=0, uses=(), **more):
    snapshot = world(layout, *leases, **more)
    return replace(snapshot, nodes=tuple(sized(each, by_hand, uses) for each in snapshot.nodes))


def holder(number, *indexes, cpus=(), account="cy", **request):
    lease = running(number, "a", *indexes, account=account, cpus=len(cpus) or None, **request)
    return replace(lease, cpus=(CpuSlot("a", tuple(cpus)),) if cpus or not indexes else ())


def cpus_given(snapshot):
    return {each.lease.id: each.lease.cpus[0].ids for each in plan(snapshot, 0).changes if each.event == "granted"}


def reason(snapshot, number=1):
    return Outlook(plan(snapshot, 0)).reason(number)


def test_a_lease_gets_whole_cores_near_its_gpus():
    asked = queued(1, gpu_ids=(2,), cpus=4), queued(2, 2, gpu_ids=(0, 3), cpus=4)
    assert cpus_given(lab("a:....", asked[0])) == {1: (4, 5, 12, 13)}
    assert cpus_given(lab("a:....", asked[1])) == {2: (0, 4, 8, 12)}


def test_single_cpus_share_a_core_so_that_other_cores_stay_whole():
    assert cpus_given(lab("a:....", holder(9, 0, cpus=[2]), queued(1, cpus=1))) == {1: (10,)}
    assert cpus_given(lab("a:....", holder(9, 0, cpus=[0]), queued(1, cpus=2))) == {1: (1, 9)}


def test_far_cores_are_better_than_a_wait():
    assert cpus_given(lab("a:....", holder(9, 0, cpus=SOCKETS[0]), queued(1, gpu_ids=(1,), cpus=2))) == {1: (4, 12)}


def test_the_order_to_start_has_the_cpus_and_the_ram():
    (change,) = plan(lab("a:..", queued(1, 0, cpus=2, memory_mib=G)), 0).changes
    assert {key: change.orders[0].args[key] for key in ("uuids", "cpus", "memory_mib")} == {
        "uuids": [],
        "cpus": [0, 8],
        "memory_mib": G,
    }


WAITS = {
    "CPUs": (
        lab("a:..", holder(9, 0, cpus=range(12)), queued(1, cpus=8)),
        "a: 4 CPUs left to lease, and it needs 8",
    ),
    "RAM that is leased and not used yet": (
        lab("a:..", holder(9, 0, memory_mib=60 * G), queued(1, memory_mib=40 * G)),
        "a: 35G of RAM left to lease, and it needs 40G",
    ),
    "RAM that work with no lease uses": (
        lab("a:..", queued(1, memory_mib=40 * G), by_hand=70),
        "a: 30G of RAM left to lease, and it needs 40G",
    ),
    "RAM that a lease uses beyond its --mem": (
        lab("a:..", holder(9, 0, memory_mib=G), queued(1, memory_mib=40 * G), uses={9: (1, 70)}),
        "a: 25G of RAM left to lease, and it needs 40G",
    ),
    "GPUs too": (
        lab("a:.", holder(9, 0, cpus=range(12)), queued(1, cpus=8)),
        "a: all GPUs are in use, and 4 CPUs left to lease, and it needs 8",
    ),
    "CPUs that are kept for the GPUs": (
        lab("a:..", holder(9, cpus=range(6)), queued(1, 0, cpus=4)),
        "a: 2 CPUs left for jobs with no GPU (the rest is leased or kept for the GPUs)",
    ),
    "CPUs that a job with no --cpus really uses": (
        lab("a:..", holder(9), queued(1, 0), uses={9: (14.2, 0)}),
        "a: 0 CPUs left for jobs with no GPU (the rest is leased or kept for the GPUs)",
    ),
    "RAM that is kept for the free GPUs": (
        lab("a:..", queued(1, 0, memory_mib=20 * G), by_hand=40),
        "a: 12G of RAM left for jobs with no GPU (the rest is in use or kept for the GPUs)",
    ),
    "a node that has not been read": (
        world("a:..", queued(1, cpus=2)),
        "a: its CPUs and RAM have not been read",
    ),
}


@pytest.mark.parametrize("case", WAITS)
def test_a_wait_is_explained(case):
    snapshot, why = WAITS[case]
    assert (granted(snapshot), reason(snapshot)) == ([], why)


def test_ram_that_a_lease_uses_within_its_mem_counts_once():
    snapshot = lab("a:..", holder(9, 0, memory_mib=60 * G), queued(1, memory_mib=35 * G), uses={9: (1, 50)})
    assert granted(snapshot) == [1]


def test_a_request_that_names_neither_is_never_limited():
    full = holder(9, 0, cpus=range(16), memory_mib=90 * G)
    (change,) = plan(lab("a:..", full, queued(1), by_hand=10), 0).changes
    assert (change.event, change.lease.cpus, "cpus" in change.orders[0].args) == ("granted", (), False)


def test_one_job_with_no_gpu_starts_even_if_ram_is_short():
    assert granted(lab("a:..", queued(1, 0), queued(2, 0), by_hand=70)) == [1]


def test_jobs_with_no_gpu_start_beside_busy_gpus_and_leave_half_of_each_node():
    busy = running(2000, "a", 0, 1), running(2001, "b", 0, 1)
    snapshot = lab("a:.. b:..", *(queued(number, 0) for number in range(1, 1001)), *busy)
    snapshot = replace(snapshot, nodes=tuple(replace(each, newest_lease_seen=10**6) for each in snapshot.nodes))
    result = plan(snapshot, 0)
    assert sorted(change.lease.node for change in result.changes) == ["a"] * 8 + ["b"] * 8
    assert not result.is_contended


def test_a_job_with_no_gpu_can_be_on_several_nodes():
    (change,) = plan(lab("a:. b:.", queued(1, 0, node_count=2, rendezvous=True)), 0).changes
    assert [order.node for order in change.orders] == ["a", "b"]


def test_a_port_is_not_given_twice_without_gpus():
    assert granted(lab("a:.", holder(9, port=8888), queued(1, 0, port=8888))) == []
    assert granted(lab("a:.", queued(1, 0, port=8888), queued(2, 0, port=8888))) == [1]


def test_whoever_has_the_fewest_cpus_goes_first_without_gpus():
    anns = (holder(number, account="ann") for number in range(10, 17))
    late = replace(bob(3, 0), submitted_at=HOUR)
    snapshot = lab("a:.", queued(1, 0), queued(2, 0), late, *anns, used=[("bob", 1000, 0)])
    outlook = Outlook(plan(snapshot, HOUR))
    assert granted(snapshot, HOUR) == [3]
    assert [outlook.place(number).position for number in (1, 2)] == [1, 2]


def test_a_request_with_no_gpu_that_fits_does_not_give_up():
    assert events(lab("a:.", replace(queued(100, 0, wait_s=0), token=""))) == {}
    assert events(lab("a:.", holder(9, cpus=range(8)), queued(1, 0, wait_s=0))) == {1: "expired"}


def test_a_sweep_with_no_gpu_makes_only_the_members_that_could_start():
    sweep = queued(1, 0, members="0-999", cpus=2)
    snapshot = lab("a:.", sweep, tallies={1: Tally("0-999")})
    assert len(list(sweeps.feed(snapshot, 2, 0))) == 4 + 3


BACKFILL = {
    "it ends before the held one is due": ({"cpus": 4, "time_s": 9 * HOUR}, True),
    "it would delay the held one": ({"cpus": 4}, False),
    "it takes what the held one will not need": ({"cpus": 2}, True),
    "it takes only RAM": ({"memory_mib": G}, True),
    "it names neither": ({}, True),
    "it has no GPU, and would delay the held one": ({"gpus": 0, "cpus": 3}, False),
}


@pytest.mark.parametrize("case", BACKFILL)
def test_backfill(case):
    small, starts = BACKFILL[case]
    held = after(lab("a:...", holder(9, 0, cpus=range(6), time_s=10 * HOUR), bob(1, cpus=14)), 0)
    snapshot = replace(held, leases=(*held.leases, queued(2, **small)))
    assert granted(snapshot) == [2] * starts
    assert starts or reason(snapshot, 2) == "a: its spare CPUs are kept for lease 1 (bob)"


def test_a_hold_behind_endless_work_lapses():
    held = after(lab("a:...", holder(9, 0, memory_mib=50 * G), bob(1, memory_mib=90 * G)), 0)
    snapshot = replace(held, leases=(*held.leases, queued(2, memory_mib=10 * G)))
    assert [granted(snapshot, hour * HOUR) for hour in (3.9, 4)] == [[], [2]]


def test_no_gpu_stands_idle_for_ram_that_no_lease_will_give_back():
    assert granted(lab("a:.", bob(1, memory_mib=50 * G), queued(2), by_hand=60)) == [2]


def test_nothing_is_kept_from_gpu_jobs_for_a_job_with_no_gpu():
    blocked = holder(9, cpus=range(4), time_s=HOUR), bob(1, 0, cpus=8)
    assert granted(lab("a:.", *blocked, queued(2, cpus=12))) == [2]
    assert granted(lab("a:.", *blocked, replace(queued(2, 0, cpus=2), submitted_at=1)), 1) == []


def test_the_expected_start_counts_ram_and_those_who_are_ahead():
    big = {"memory_mib": 60 * G, "time_s": 2 * HOUR}
    outlook = Outlook(plan(lab("a:....", holder(9, 0, **big), queued(1, **big), queued(2, **big)), 0))
    assert [outlook.place(number).eta for number in (1, 2)] == [2 * HOUR, 4 * HOUR]


def test_what_is_spare_is_offered():
    snapshot = lab("a:..", holder(9, 0, cpus=range(10)), queued(1, cpus=8))
    assert [offer.flags for offer in offers(snapshot.leases[1], plan(snapshot, 0), 100)] == ["--cpus 6"]


def test_an_extension_may_not_delay_who_waits_for_its_ram():
    lease = holder(9, memory_mib=40 * G, time_s=HOUR)
    snapshot = lab("a:..", bob(1, memory_mib=60 * G), lease)
    with pytest.raises(GpuError, match=r"lease 1 \(bob\) is next for its CPUs or RAM"):
        check_extension(lease, steps.extend(lease, HOUR, snapshot.policy, 0).lease, snapshot, 0)


PREEMPTIBLE = {"preemptible": True}
TAKEN_BACK = {
    "for its RAM, although a GPU is free": ([holder(9, 0, memory_mib=60 * G, **PREEMPTIBLE)], {}, [9]),
    "only the one that is needed": (
        [holder(9, 0, memory_mib=60 * G, **PREEMPTIBLE), holder(8, memory_mib=G, **PREEMPTIBLE)],
        {},
        [9],
    ),
    "not if that would be too little": (
        [holder(9, 0, memory_mib=10 * G, **PREEMPTIBLE), holder(8, 1, memory_mib=60 * G)],
        {},
        [],
    ),
    "not a GPU job for a job with no GPU": ([holder(9, 0, memory_mib=60 * G, **PREEMPTIBLE)], {"gpus": 0}, []),
    "a job with no GPU for another": ([holder(9, memory_mib=40 * G, **PREEMPTIBLE)], {"gpus": 0}, [9]),
}


@pytest.mark.parametrize("case", TAKEN_BACK)
def test_preemption(case):
    holders, request, victims = TAKEN_BACK[case]
    assert events(lab("a:...", bob(1, memory_mib=40 * G, **request), *holders)) == dict.fromkeys(victims, "preempted")


def test_jobs_in_two_bookings_get_different_cpus():
    times = {"start_at": -1, "time_s": HOUR, **SHELL}
    bookings = running(8, "a", 0, **times), running(9, "a", 1, **times)
    given = cpus_given(lab("a:....", queued(1, booking=8, cpus=4), queued(2, booking=9, cpus=4), *bookings))
    assert given == {1: (0, 1, 8, 9), 2: (2, 3, 10, 11)}


def test_a_job_with_no_gpu_keeps_clear_of_its_nodes_maintenance():
    snapshot = lab("a:.", queued(1, 0), queued(2, 0, time_s=HOUR))
    planned = (Maintenance("a", "", None, 2 * HOUR, 3 * HOUR, "ann", None, 0),)
    assert granted(replace(snapshot, nodes=(replace(snapshot.nodes[0], maintenance=planned),))) == [2]


REFUSALS = {
    "--cpus 17 can never fit: the most is --cpus 16, on a": {"cpus": 17},
    "--mem 100G can never fit: the most is --mem 95G, on a": {"cpus": 2, "memory_mib": 100 * G},
    "the most is --cpus 8, on a. A job with no GPU may have half of a node": {"gpus": 0, "cpus": 9},
    "the most is --mem 47.5G, on a, b": {"gpus": 0, "memory_mib": 48 * G, "node_count": 2},
    "3 GPUs can never fit": {"gpus": 3, "cpus": 99},
    "there are no 3 nodes: the most is --nodes 2": {"gpus": 0, "node_count": 3},
    "only GPUs can be booked": {"cpus": 2, "start_at": HOUR, "time_s": HOUR, **SHELL},
    "leave out --export and --adopt": {"cpus": 2, "kind": Kind.ADOPTED},
    "For GPU number 0, use --gpu-ids 0": {"gpus": 0, "kind": Kind.ADOPTED},
    "-g 0 takes none": {"gpus": 0, "booking": 3},
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_what_can_never_fit_is_refused(refusal):
    with pytest.raises(BadRequest, match=refusal):
        check_possible(queued(1, **REFUSALS[refusal]), lab("a:.. b:..").nodes)


def test_a_node_of_unknown_size_is_waited_for_only_by_name():
    nodes = sized(node("a", "..")), node("b", "..", state=NodeState.UNREACHABLE)
    check_possible(queued(1, cpus=64, on=("b",)), nodes)
    with pytest.raises(BadRequest, match=r"--cpus 64 can never fit \(not counting b: unreachable\)"):
        check_possible(queued(1, cpus=64), nodes)


def test_a_job_that_is_found_after_a_restore_keeps_its_cpus_and_ram():
    listed = {"id": 7, "token": "a" * 32, "attempt": 1, "rank": 0, "share_mib": 0, "uuids": [], "shell": False}
    listed |= {"user": None, "seconds_ago": 0, "ending": None, "cpus": [0, 8], "memory_mib": G}
    runs = [FoundRun.from_gate("a", listed, 0)]
    found = restore.catch_up(restore.lease_for(runs, 7, "ann"), runs, lab("a:."), 0).lease
    assert (found.needs.memory_mib, found.cpus) == (G, (CpuSlot("a", (0, 8)),))
    assert cpus_given(lab("a:.", found, queued(1, cpus=2))) == {1: (1, 9)}


def found_run(**fields):
    return replace(FoundRun("a", f"{7:032x}", 1, 7, None, 0, (), None, False, None, 0, None), **fields)


def test_work_that_a_take_over_cannot_record_keeps_its_cpus_and_ram():
    run = found_run(cpus=(0, 8), memory_mib=40 * G)
    snapshot = lab("a:..", queued(1, cpus=2), queued(2, memory_mib=60 * G))
    assert granted(snapshot) == [1, 2]
    snapshot = replace(snapshot, nodes=(restore.with_unrecorded([run], snapshot.nodes[0]),))
    assert cpus_given(snapshot) == {1: (1, 9)}


def test_a_lease_does_not_account_for_a_run_on_other_cpus():
    lease = queued(7, gpus=0, cpus=2).grant((), 0, (CpuSlot("a", (0, 8)),))
    assert [restore.accounts_for(lease, found_run(cpus=cpus)) for cpus in ((0, 8), (1, 9))] == [True, False]


def test_a_rank_that_waits_for_a_start_which_is_over_is_stopped_after_a_take_over():
    lease, waiting = running(7, "a", 0), found_run(awaits_go=True)
    ended = lease.end(State.LOST, 1, None)
    assert [(it.node, it.verb, it.attempt) for it in restore.stops_for_stranded(ended, [waiting])] == [("a", "stop", 1)]
    assert not restore.stops_for_stranded(lease, [waiting]) and not restore.stops_for_stranded(ended, [found_run()])


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(20))
def test_nothing_is_promised_twice_and_everybody_has_a_turn(seed):
    dice, arrivals = random.Random(seed), []
    for number in range(1, 41):
        gpus, work = dice.choice([0, 0, 1, 1, 2, 4]), dice.choice([1, 2, 6, 30]) * STEP_S
        most = 2 if gpus else 1
        request = {
            "cpus": dice.choice([None, 1, 3, 8 * most]),
            "memory_mib": dice.choice([None, 5 * G, 20 * G, 45 * G * most]),
            "time_s": dice.choice([None, work, work / 2]),
            "preemptible": dice.random() < 0.2,
        }
        lease = queued(number, gpus, account=dice.choice(["ann", "bob", "cy"]), **request)
        arrivals.append((replace(lease, submitted_at=dice.randrange(20) * STEP_S), work))
    started = set()
    for result in Team(tuple(sized(node(name, "....")) for name in "ab"), arrivals).play():
        outlook = Outlook(result)
        holding = [lease for lease in outlook.leases.values() if lease.holding]
        assert all(lease.attempt < 40 for lease in holding), "a job is preempted for a request that does not start"
        started.update(lease.id for lease in holding)
        for here in ([lease for lease in holding if lease.node == name] for name in "ab"):
            cpus = [cpu for lease in here for slot in lease.cpus for cpu in slot.ids]
            assert len(set(cpus)) == len(cpus) == sum(lease.needs.cpus or 0 for lease in here)
            assert sum(lease.needs.memory_mib or 0 for lease in here) <= 95 * G
            assert sum(lease.needs.cpus or 1 for lease in here if not lease.gpus) <= 8
        assert all(outlook.place(each) and outlook.reason(each) for each in outlook.leases if outlook.is_blocked(each))
    assert started == set(range(1, 41))


def test_a_warning_stays_with_its_lease_when_an_earlier_request_waits_for_ram():
    takes_ram = running(3, "a", 2, memory_mib=90 * G)
    waiters = bob(4, memory_mib=50 * G), queued(5, account="cy")
    snapshot = lab("a:...", overtime(1, "a", 0), overtime(2, "a", 1), takes_ram, *waiters, used=[("cy", 100, 0)])
    assert list(events(snapshot, 10).values()) == ["overtime_warning"]
    assert events(after(snapshot, 10), 11) == {}
