"""Who is told when a node is short of CPUs or RAM. The node has 4 GPUs, 16 CPUs and 64G."""

from dataclasses import replace

import pytest

from gpucoord.common.units import DAY, HOUR, MINUTE
from gpucoord.model.reading import HostReading, Process, Use
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import Access, Snapshot
from gpucoord.resources.shortage import find_shortages
from tests.scheduler.test_placement import machine
from tests.support.builders import node, running
from tests.support.waiting import eventually

G = 1024
OVERLOADED = {"load": 40, "busy_cpus": 16}
ANN, BOB = running(1, "a", 0), running(2, "a", 1, account="bob")


def host(uses, by_hand=None, load=3, busy_cpus=3, available=30 * G):
    leases = {f"{number:032x}": use for number, use in uses.items()}
    return HostReading(tuple((cpu,) for cpu in range(16)), load, busy_cpus, 64 * G, available, leases, by_hand or {})


def found(leases, uses, by_hand=None, on=None, **figures):
    here = replace(on or node("a", "...."), host=host(uses, by_hand, **figures))
    return [(it.resource, it.taker, *it.slowed) for it in find_shortages(Snapshot((here,), tuple(leases)))]


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        (OVERLOADED, [("cpus", "bob", "ann")]),
        ({"load": None, "busy_cpus": 16}, [("cpus", "bob", "ann")]),
        ({"load": 16, "busy_cpus": 16}, []),  # Every CPU is busy, and nobody waits for one.
        ({"load": 90, "busy_cpus": 9}, []),  # The processes wait for a disk.
        ({"available": 2 * G}, [("memory", "bob", "ann")]),
        ({"available": 8 * G}, []),
        ({"load": None, "busy_cpus": None, "available": None}, []),
    ],
)
def test_taking_much_is_no_fault_until_the_node_is_short(figures, expected):
    assert found([ANN, BOB], {1: Use(2, 4 * G), 2: Use(13, 50 * G)}, **figures) == expected


def test_nobody_is_told_if_nobody_else_is_at_work():
    assert (
        found([ANN, BOB], {1: Use(0, 30), 2: Use(16, 62 * G)}, {"gdm": Use(1, 2 * G)}, available=0, **OVERLOADED) == []
    )


@pytest.mark.parametrize(
    "bob", [running(2, "a", 1, account="bob", cpus=13, memory_mib=50 * G), running(2, "a", 1, 2, 3, account="bob")]
)
def test_within_what_was_leased_or_what_goes_with_the_gpus_nobody_is_at_fault(bob):
    assert found([ANN, bob], {1: Use(2, 4 * G), 2: Use(13, 50 * G)}, available=G, **OVERLOADED) == []


def test_leasing_a_little_excuses_no_more_than_that():
    bob = running(2, "a", 1, account="bob", memory_mib=20 * G)
    assert found([ANN, bob], {1: Use(2, 4 * G), 2: Use(1, 58 * G)}, available=G) == [("memory", "bob", "ann")]


def test_work_by_hand_counts_with_the_gpus_that_it_uses_and_under_the_teams_name():
    team = {"bob": Access(login="robert")}
    assert found([ANN], {1: Use(2)}, {"robert": Use(13)}, node("a", "....", team=team), **OVERLOADED) == [
        ("cpus", "bob", "ann")
    ]
    assert found([ANN], {1: Use(2)}, {"bob": Use(13)}, node("a", ".www"), **OVERLOADED) == []
    assert found([ANN], {1: Use(15)}, {"bob": Use(1)}, node("a", ".www"), **OVERLOADED) == [("cpus", "ann", "bob")]


def test_a_persons_leases_and_other_work_add_up():
    assert found([ANN, BOB], {1: Use(4), 2: Use(6)}, {"bob": Use(6)}, **OVERLOADED) == [("cpus", "bob", "ann")]


def test_adopted_work_on_a_shared_account_has_the_part_of_its_gpus():
    kim = running(2, "a", 1, 2, 3, kind=Kind.ADOPTED, account="lab", user="kim")
    assert found([ANN, kim], {1: Use(2)}, {"lab": Use(13)}, **OVERLOADED) == []


def test_nobody_is_slowed_by_their_own_container():
    here = machine("a", "aaaa", work={0: [Process(9, "C", "python", "root", 900)]})
    assert found([ANN], {1: Use(0)}, {"root": Use(16)}, here, **OVERLOADED) == []


@pytest.fixture
def crowded(desk):
    """ann and bob have a GPU each. Calling the result sets how many CPUs the leases use."""
    desk.submit()
    desk.submit(account="bob")

    def use(*cpus):
        uses = {number: Use(each, G) for number, each in enumerate(cpus, 1)}
        desk.nodes["a"] = replace(desk.nodes["a"], host=host(uses, **(OVERLOADED if sum(cpus) > 15 else {})))
        return desk

    return use


def test_a_shortage_is_told_once_even_across_a_restart_and_a_newcomer_hears_it_alone(desk, crowded):
    crowded(2, 14).run(3 * MINUTE, 5)
    [message] = desk.posted
    assert message.to == ("bob", "ann")
    assert message.sentence(desk.now) == (
        "a ran short of CPUs: bob's lease 2 took 14 of its 16, and bob's part is 4. That slowed the work of ann. "
        "To help, bob can use fewer workers or threads, or lease them with --cpus."
    )
    assert message.for_reader("bob").sentence(desk.now) == (
        "a ran short of CPUs: your lease 2 took 14 of its 16, and your part is 4. That slowed the work of ann. "
        "To help, you can use fewer workers or threads, or lease them with --cpus."
    )
    assert message.for_reader("ann").sentence(desk.now).endswith("and bob's part is 4. That slowed your work.")
    desk.restart()
    crowded(2, 2).run(HOUR, MINUTE)
    desk.submit(account="kim")
    crowded(1, 14, 1).run(3 * MINUTE, 5).run(DAY, 10 * MINUTE).run(3 * MINUTE, 5)
    assert [message.to for message in desk.posted] == [("bob", "ann"), ("kim",)]
    assert [desk.inbox(name) for name in ("ann", "bob", "kim")] == [["short_of_cpus"]] * 3


def test_bursts_are_not_told_and_a_shortage_after_a_calm_day_is_news_again(desk, crowded):
    for _ in range(5):
        crowded(2, 14).run(MINUTE, 5)
        crowded(2, 2).run(MINUTE, 5)
    assert desk.events == []
    for _ in range(2):
        crowded(2, 14).run(3 * MINUTE, 5)
        crowded(2, 2).run(DAY, HOUR)
    assert desk.events == ["short_of_cpus"] * 2 and not desk.ledger.messages.raised


def test_the_next_command_of_each_person_tells_of_a_real_job_that_fills_the_ram(lab):
    simulated = lab.boot(n1=4).nodes["n1"].machine
    simulated.set_size(ram_mib=256)
    lab.serve(more='[notices]\nsettle = "1s"\n')
    ann, bob = (lab.env | {"GPU_USER": name} for name in ("ann", "bob"))
    lab.detach("run", "python", "train.py", "600", env=ann)
    lease = lab.detach("run", "python", "-c", "import time; data = b'x' * 150 * 2**20; time.sleep(600)", env=bob)
    simulated.set_ram_in_use(250)
    for env in (ann, bob):
        eventually(lambda env=env: f"/bob's lease {lease} took" in lab.gpu("status", env=env).stderr)
    assert "short of RAM; most used by" in lab.gpu("status").stdout
