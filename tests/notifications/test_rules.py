"""What is said, and above all what is not."""

from dataclasses import replace

import pytest

from gpucoord.client.submit.job_name import default_name, fingerprint
from gpucoord.common.units import DAY, HOUR, MINUTE
from gpucoord.ledger.outbox import MOST_WAITING
from gpucoord.lifecycle import steps
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import CpuSlot, State
from gpucoord.model.messages import Event, Message, OutboxRow
from gpucoord.model.needs import Needs
from gpucoord.model.reading import GpuReading, Process
from gpucoord.model.request import Kind
from gpucoord.model.settings import Policy
from gpucoord.model.snapshot import Access, NodeState
from gpucoord.model.team import Boost
from gpucoord.notifications.destinations import personal_hook
from gpucoord.notifications.notifier import wants
from gpucoord.notifications.rules import lease_messages, team_news
from gpucoord.resources.occupancy import judge
from gpucoord.sbatch import script
from gpucoord.sbatch.translation import _fingerprint
from tests.support.builders import node, running

UP = node("a", "....")
DOWN = node("a", "????", state=NodeState.UNREACHABLE, detail="Connection refused")


def with_process(user, pid=7, busy=None):
    reading = GpuReading(0, "GPU-a-0", processes=(Process(pid, "C", "python", user, 900),), utilization_pct=busy)
    return replace(UP, gpus=(judge(reading, Policy()), *UP.gpus[1:]), team={"bob": Access("robert")})


def test_a_calm_day_posts_only_the_ends_of_long_jobs(desk):
    for _ in range(6):
        desk.submit(30)
        desk.run(5 * MINUTE, 10).submit(2, exit_code=1, attended=True)
        desk.run(5 * MINUTE, 10).submit(kind=Kind.SHELL, time_s=HOUR, account="bob")
        desk.run(5 * MINUTE, 10).submit(2 * HOUR, time_s=HOUR, name="train.py", note="ablation")
        released = desk.submit(account="kim")
        desk.run(HOUR, MINUTE).commit([steps.release(desk.ledger.live[released], "kim", desk.now)])
        desk.run(3 * HOUR, MINUTE)
    assert desk.events == ["finished"] * 6
    text = 'ann\'s lease 4 (train.py, "ablation") finished after 2h. Its log is on a.'
    assert (desk.posted[0].sentence(0), desk.posted[0].command) == (text, "gpu logs 4")
    assert (desk.inbox(), desk.inbox("bob"), desk.inbox("kim")) == (["finished"] * 6, ["stopped"] * 6, [])


@pytest.mark.thorough
@pytest.mark.parametrize(("runs_for", "every"), [(0, 1), (20 * MINUTE, 1), (3, 30)])
def test_a_sweep_is_one_summary_even_across_a_restart(desk, runs_for, every):
    desk.submit(3 * HOUR if every > 1 else runs_for, name="lr-0")
    for number in range(1, 200):
        desk.submit(runs_for if every == 1 else 100, name=f"lr-{number}")
        desk.run(every, every)
        if number == 100:
            desk.restart()
    while desk.ledger.live:
        desk.run(5 * MINUTE, 5 * MINUTE)
    desk.run(MINUTE)
    assert desk.events == desk.inbox() == ["sweep_ended"]
    assert desk.posted[0].sweep["states"] == {"completed": 200}


@pytest.mark.thorough
def test_a_sweep_that_fails_at_once_is_one_summary_that_names_a_log(desk):
    for _ in range(200):
        desk.submit(0, exit_code=1)
        desk.run(0.5, 0.25)
    assert desk.run(20 * MINUTE, 5).events == ["sweep_ended"]
    assert (desk.posted[0].command, desk.posted[0].sweep["states"]) == ("gpu logs 1", {"failed": 200})


def test_a_long_sweeps_first_failure_does_not_wait_for_its_end(desk):
    for number in range(8):
        desk.submit(DAY if number == 0 else HOUR, exit_code=number % 2)
    assert desk.run(5 * HOUR, MINUTE).events == ["failed"]
    assert desk.run(DAY, 10 * MINUTE).events == ["failed", "sweep_ended"]


def test_a_long_run_is_no_part_of_the_sweep_that_is_started_after_it(desk):
    desk.submit(DAY, name="train.py")
    desk.run(10)
    for seed in range(5):
        desk.submit(HOUR, name=f"eval-{seed}")
    assert desk.run(3 * HOUR, MINUTE).events == ["sweep_ended"]
    assert desk.run(DAY, HOUR).events == ["sweep_ended", "finished"]


def test_unrelated_commands_are_no_sweep(desk):
    desk.nodes["a"] = node("a", "." * 8)
    for name in ("prepare.py", "train.py", "eval.py", "plot.py", "upload.sh"):
        desk.submit(HOUR, name=name)
    assert desk.run(2 * HOUR, MINUTE).events == ["finished"] * 5
    assert not [each for each in desk.posted if "sweep" in f"{each.text} {each.aside}"]


@pytest.mark.parametrize(
    ("program", "texts", "batches"),
    [
        ("bash -c", ["cd a; ./fit --lr 1e-3 vit", "cd b; ./fit --lr 0.5 resnet"], 1),
        ("sh -c", ["sleep 2; echo a", "sleep 2; ls", "python a.py", "python b.py"], 4),
        ("python -m", ["train", "train", "evaluate"], 2),
    ],
)
def test_jobs_that_have_only_their_interpreter_in_common_are_no_batch(desk, program, texts, batches):
    commands = [[*program.split(), text] for text in texts]
    leases = [desk.submit(name=default_name(each), fingerprint=fingerprint(each)) for each in commands]
    assert len({desk.ledger.live[each].batch for each in leases}) == batches


def test_news_of_a_node_never_speaks_of_a_sweep(desk):
    for state in (DOWN, UP) * 3:
        desk.nodes["a"] = state
        desk.run(3 * MINUTE, 10)
        for _ in range(6):
            desk.submit(kind=Kind.SHELL, time_s=MINUTE)
    assert "node_down" in desk.events
    assert not [each for each in desk.posted if "sweep" in f"{each.text} {each.aside}"]


def test_a_job_that_hangs_with_empty_gpus_is_told_of_once_somebody_waits_and_is_not_stopped(desk):
    job = desk.submit(gpus=4)
    assert desk.run(3 * HOUR, MINUTE).events == []
    desk.submit(account="bob")
    assert [each.event for each in desk.run(3 * HOUR, MINUTE).posted if each.lease_id == job] == ["idle"]
    assert desk.ledger.live[job].state is State.RUNNING


def test_releasing_a_sweeps_straggler_still_gives_its_summary_and_calling_it_off_does_not(desk):
    for ids in (range(6, 7), range(7, 13)):
        for number in range(6):
            desk.submit(DAY if number == 5 or len(ids) > 1 else HOUR, exit_code=number % 2)
        desk.run(2 * HOUR + 5 * MINUTE, MINUTE)
        desk.commit(
            [
                steps.end(replace(desk.ledger.live[each], released_by="ann"), State.RELEASED, desk.now, None)
                for each in ids
            ]
        )
        assert desk.run(HOUR, MINUTE).events == ["failed", "sweep_ended"]


def test_a_crashing_sweep_with_pauses_stops_pinging_once_it_is_seen_to_be_one(desk):
    told = []
    for number in range(40):
        desk.submit(2, exit_code=1, name=f"lr-{number}")
        told += desk.run(10).inbox()
    assert desk.run(20 * MINUTE, 5).events == ["failed"] * 4 + ["sweep_ended"]
    assert told + desk.inbox() == desk.events


def test_a_loop_at_a_terminal_is_not_told_of_each_failure(desk):
    desk.submit()
    told = []
    for _ in range(30):
        desk.submit(0, exit_code=1)
        told += desk.run(2).inbox()
    assert told == ["failed"] * 4


def test_giving_up_again_and_again_is_no_sweep(desk):
    desk.submit(5 * MINUTE, gpus=4, account="bob")
    for _ in range(20):
        desk.submit(wait_s=1, attended=True)
        desk.run(2)
    assert "sweep_ended" not in desk.run(20 * MINUTE, 5).events


def test_a_warning_to_a_sweep_names_every_lease_that_it_is_for(desk):
    for _ in range(6):
        desk.submit(time_s=MINUTE, nodes=("a",))
    desk.run(20 * MINUTE, MINUTE).submit(gpus=3, account="bob")
    sentences = " ".join(each.sentence(0) for each in desk.run(HOUR, 10).posted if each.event == "overtime")
    assert "one of 6 similar jobs, and this goes for leases" in sentences


def test_a_few_jobs_started_together_are_each_told_of(desk):
    for hours in (1, 2, 3):
        desk.submit(hours * HOUR)
    assert [message.lease_id for message in desk.run(4 * HOUR, MINUTE).posted] == [1, 2, 3]


def test_the_end_of_a_wait_goes_once_to_who_waited_and_contention_pings_nobody(desk):
    desk.submit(5 * MINUTE, gpus=4)
    desk.submit(gpus=4, account="bob", kind=Kind.SHELL)
    desk.run(2 * MINUTE).restart()
    assert desk.run(10 * MINUTE).events == ["contention_began", "started", "contention_ended"]
    assert (desk.posted[1].to, desk.posted[1].command) == (("bob",), "gpu attach 2")
    assert (desk.inbox(), desk.inbox("bob")) == ([], ["started"])


@pytest.mark.parametrize(("down", "up"), [(2, 2), (10, 40), (60, 10)])
def test_a_flapping_node_is_one_message_until_it_is_steady(desk, down, up):
    desk.submit(account="bob")
    for _ in range(30):
        desk.nodes["a"] = DOWN
        desk.run(down, 2).nodes["a"] = UP
        desk.run(up, 2)
    assert [(each.event, each.to) for each in desk.posted] == [("node_down", ("bob", "root"))]
    assert desk.run(2 * HOUR, MINUTE).events == ["node_down", "node_up"]


def test_a_blip_is_no_message_and_an_outage_is_two_across_a_restart(desk):
    for _ in range(4):
        desk.nodes["a"] = DOWN
        desk.run(10).nodes["a"] = UP
        desk.run(50 * MINUTE, MINUTE)
    assert desk.run(2 * HOUR, MINUTE).events == []
    desk.nodes["a"] = DOWN
    desk.run(MINUTE).restart()
    desk.run(4 * MINUTE).nodes["a"] = UP
    assert desk.run(40).events == ["node_down", "node_up"]
    assert desk.posted[1].text == "a is back, after about 5m"


def test_a_flapping_node_that_stays_down_is_told_to_whoever_is_on_it_by_then(desk):
    for _ in range(4):
        desk.nodes["a"] = DOWN
        desk.run(10).nodes["a"] = UP
        desk.run(10)
    desk.run(20 * MINUTE, MINUTE).submit(account="bob")
    desk.nodes["a"] = DOWN
    desk.run(HOUR, MINUTE).restart()
    assert [(each.text[:14], each.to) for each in desk.run(HOUR, MINUTE).posted] == [
        ("a keeps droppi", ("root",)),
        ("a is down agai", ("bob", "root")),
    ]


def test_a_drained_node_may_go_down(desk):
    desk.ledger.set_drains("a", {"": "new disks"}, "drained", "", desk.now)
    desk.nodes["a"] = DOWN
    assert desk.run(HOUR, MINUTE).events == []


def test_gpus_that_fail_together_share_a_message_and_their_holder_is_told(desk):
    desk.submit(account="bob")
    desk.nodes["a"] = node("a", "xx.x")
    desk.run(MINUTE).nodes["a"] = UP
    assert [(each.event, each.gpus, each.to) for each in desk.run(MINUTE).posted] == [
        ("gpu_down", (0, 1, 3), ("bob", "root")),
        ("gpu_up", (0, 1, 3), ("bob", "root")),
    ]
    assert "lease 1: a:0 is unhealthy: broken" in [order.args.get("text") for order in desk.ledger.outbox.values()]


def test_time_is_nearly_up_only_where_that_costs_something_and_again_after_an_extension(desk):
    desk.submit(time_s=2 * HOUR)
    strict = desk.submit(time_s=2 * HOUR, strict=True, account="bob")
    [warning] = desk.run(110 * MINUTE, MINUTE).posted
    assert warning.sentence(desk.now) == "bob's lease 2 is near its limit, and is stopped in 10m."
    desk.commit([steps.extend(desk.ledger.live[strict], HOUR, Policy(), desk.now)])
    assert desk.inbox("bob") == []
    assert desk.run(2 * HOUR, MINUTE).events == ["time_low", "time_low", "stopped"]


@pytest.mark.parametrize(
    ("holder", "events"),
    [
        ({"kind": Kind.SHELL}, ["idle", "stopped"]),
        ({"time_s": 70 * MINUTE}, ["idle", "time_low", "overtime", "stopped"]),
        ({"preemptible": True}, ["preempted"]),
    ],
)
def test_an_owner_hears_of_each_step_of_taking_gpus_back(desk, holder, events):
    desk.submit(gpus=4, **holder)
    desk.run(HOUR, MINUTE).submit(account="bob")
    told = [each for each in desk.run(HOUR, 10).posted if each.lease_id == 1]
    assert [each.event for each in told] == events
    assert "bob" in told[-1].text


def test_processes_that_do_nothing_and_an_unused_booking_are_asked_about(desk):
    desk.submit(gpus=1, kind=Kind.SHELL, gpu_ids=(0,))
    desk.nodes["a"] = with_process("ann", busy=0)
    desk.submit(account="kim", kind=Kind.SHELL, start_at=desk.now + MINUTE, time_s=DAY, booked_on="a")
    desk.submit(gpu_ids=(0,), account="bob")
    asked = [(each.to, each.command) for each in desk.run(40 * MINUTE, 10).posted if each.event == "idle"]
    assert asked == [(("ann",), "gpu release 1"), (("kim",), "gpu extend 2 1m")]


def test_a_trespasser_who_keeps_coming_back_is_one_message_to_both(desk):
    desk.submit()
    for pid in range(10, 30):
        desk.nodes["a"] = with_process("robert", pid)
        desk.run(MINUTE, 10)
    assert [(each.event, each.to) for each in desk.posted] == [("trespass", ("ann", "bob"))]
    assert desk.inbox() == desk.inbox("bob") == ["trespass"]
    for_ann, for_bob = (desk.posted[0].for_reader(name).text for name in ("ann", "bob"))
    assert for_ann.startswith("Your lease 1: robert's ") and for_bob.startswith("ann's lease 1: your ")


def test_messages_about_a_lease_with_no_gpu_name_none():
    lease = replace(running(1, "a", 0), gpus=(), cpus=(CpuSlot("a"),))
    lease = replace(lease, request=replace(lease.request, needs=Needs(gpus=0)))
    assert lease_messages.of_start(lease, False, HOUR).text.endswith("has started on a")
    warning = lease_messages.of_warning(Change(lease, "overtime_warning", other="bob"), Policy(), MINUTE, HOUR)
    assert "bob needs its CPUs or RAM." in warning.text


def test_what_is_out_of_date_when_it_can_be_sent_is_dropped(desk):
    desk.is_delivering = False
    desk.submit(1, exit_code=1, account="kim")
    desk.run(DAY, HOUR).submit(gpus=4, kind=Kind.SHELL)
    desk.run(HOUR, MINUTE).submit(20 * MINUTE, account="bob")
    desk.run(HOUR, MINUTE).is_delivering = True
    assert desk.run(1).events == ["stopped", "finished"]


def test_a_script_is_told_once_and_its_owners_terminal_once_more(desk):
    desk.submit(1, exit_code=3)
    desk.run(3)
    assert [desk.inbox(on_terminal=each) for each in (False, False, True, True)] == [["failed"], [], ["failed"], []]


def test_a_message_that_replaces_another_keeps_its_id(desk):
    for text in ("first", "second \udcff"):
        desk.ledger.messages.announce(
            [OutboxRow("x", "topic", Message(Event.IDLE, 0, (), text, "gpu", id=text[:5]), 0)], {}
        )
    assert [(each.message.id, each.message.text) for each in desk.ledger.messages.waiting("x")] == [
        ("first", "second \udcff")
    ]


def test_the_outbox_is_bounded_and_emptied_by_age(desk):
    message = Message(Event.FAILED, desk.now, ("ann",), "text", "gpu")
    desk.ledger.messages.announce(
        [OutboxRow("x", str(number), message, desk.now) for number in range(MOST_WAITING + 9)], {}
    )
    assert [int(row.topic) for row in desk.ledger.messages.waiting("x")] == list(range(9, MOST_WAITING + 9))
    assert desk.run(8 * DAY, DAY).db.table("mail").count == 0


def test_a_persons_instant_failures_are_one_post_in_a_chat_and_separate_events_for_a_program(desk):
    def fail_five_times():
        for name in ("a.py", "b.py", "c.py", "d.py", "e.py"):
            desk.submit(1, exit_code=2, name=name)
            desk.run(4)

    desk.is_chat = True
    desk.submit(1, exit_code=1, account="bob", name="x.py")
    fail_five_times()
    desk.restart()
    bobs, anns = desk.run(20 * MINUTE, 5).posted
    assert bobs.text.startswith("bob's lease 1 (x.py) failed after")
    assert anns.text.startswith(
        "5 of ann's jobs failed within a minute of their start: leases 2 (a.py, exit code 2), 3"
    )
    assert anns.for_reader("ann").text.startswith("5 of your jobs failed within") and anns.for_reader("bob") == anns
    assert bobs.for_reader("bob").text.startswith("Your lease 1 (x.py) failed after")
    assert (anns.to, anns.command, desk.inbox()) == (("ann",), "gpu logs 2", ["failed"] * 5)
    desk.is_chat = False
    fail_five_times()
    assert [each.lease_id for each in desk.run(MINUTE).posted[2:]] == [7, 8, 9, 10, 11]


def test_failures_that_follow_a_post_wait_for_a_pause_and_a_late_failure_does_not(desk):
    desk.is_chat = True
    long_run = desk.submit(2 * MINUTE, exit_code=1, name="train.py")
    for name in "abcdefghijkl":
        desk.submit(1, exit_code=1, name=name)
        desk.run(30)
    assert [each.lease_id for each in desk.posted] == [2, long_run]
    [rest] = desk.run(MINUTE).posted[2:]
    assert (rest.text.startswith("11 of ann's jobs"), rest.text.endswith("and 3 more")) == (True, True)


def test_only_the_latest_news_of_a_subject_waits_and_a_persons_own_hook_gets_none_that_is_not_about_them(desk):
    news = [team_news.of_drain("a", "root", None, desk.now), team_news.of_resume("a", "root", desk.now)]
    news += [team_news.of_join("ann", desk.now), team_news.of_boost(Boost("ann", desk.now + HOUR, "root"), desk.now)]
    for message in news:
        desk.ledger.messages.announce(desk.notifier.address(message, desk.now), {})
    assert (desk.run(MINUTE).events, desk.inbox()) == (["resumed", "joined", "boosted"], [])
    for person, wanted in (("ann", ["boosted"]), ("lab/ann", ["boosted"]), ("lab/kim", [])):
        assert [each.event for each in news if wants(personal_hook("apprise", person, ""), each)] == wanted
    assert not wants(personal_hook("apprise", "lab/ann", ""), Message(Event.FAILED, desk.now, ("ann",), "x", "gpu"))


def test_wrapped_commands_are_similar_only_if_they_run_the_same_programs():
    def likeness(command):
        return _fingerprint(script.read(["--wrap", command], {}))

    assert len({likeness(each) for each in ("python a.py", "python b.py", "hostname", "sleep 1", "./fit")}) == 5
    assert likeness("python a.py --lr 0.1") == likeness("python a.py --lr 3e-4")


def test_nodes_that_are_drained_together_share_a_post(desk):
    desk.is_chat = True
    for target, note in (("a:1", "fans"), ("b", "fans"), ("c", None)):
        desk.ledger.messages.announce(desk.notifier.address(team_news.of_drain(target, "kim", note, 1e9), desk.now), {})
    assert [each.text for each in desk.run(MINUTE).posted] == ['kim has drained a:1, b: "fans"', "kim has drained c"]
