"""How reports from nodes move a lease on: ranks, failures and restarts."""

from gpucoord.common.units import HOUR
from gpucoord.ledger.file import open_database
from gpucoord.ledger.ledger import Ledger
from gpucoord.lifecycle import steps
from gpucoord.lifecycle.progress import advance
from gpucoord.model.gate_orders import Change, Report
from gpucoord.model.lease import Outcome, Slot, State
from gpucoord.model.snapshot import NodeState, Snapshot
from tests.support.builders import node, queued, running


def pair(**request):
    return queued(1, node_count=2, rendezvous=True, **request).grant(
        (Slot("a", 0, "GPU-a-0"), Slot("b", 0, "GPU-b-0")), 0
    )


def after(lease, now=10, nodes=None, **news):
    """`news` is by node: an outcome, or an exit code."""
    reports = {
        lease.report_key(name): Report(lease.token, lease.attempt, Outcome.EXITED, now - 1, each, is_gone=True)
        if isinstance(each, int)
        else Report(lease.token, lease.attempt, Outcome(each), now - 1, is_gone=True)
        for name, each in news.items()
    }
    return advance(lease, Snapshot(nodes or (node("a", "."), node("b", ".")), (lease,), reports=reports), now)


def verbs(change):
    return [(order.node, order.verb) for order in change.orders]


def test_ranks_begin_only_once_all_are_ready_and_a_lost_order_puts_all_back():
    assert after(pair(), a="running") is None
    assert verbs(after(pair(), a="running", b="running")) == [("a", "go"), ("b", "go")]
    stopping = after(pair(attended=True), a="running", b="unstarted")
    assert verbs(stopping) == [("a", "stop"), ("b", "stop")]
    again = after(stopping.lease, a="stopped", b="unstarted").lease
    assert (again.state, again.gpus, again.request.attended) == (State.QUEUED, (), True)


def test_a_stopped_job_does_not_complete_because_its_last_node_exits_with_0():
    stopping = steps.release(pair().confirm_start(), "ann", 5).lease
    vacated = after(stopping, nodes=(node("a", "."), node("b", "?", state=NodeState.UNREACHABLE)), a="stopped").lease
    assert after(vacated, b=0).lease.state is State.RELEASED


def test_a_node_that_never_gets_ready_does_not_keep_the_others():
    nodes = (node("a", "."), node("b", "?", state=NodeState.UNREACHABLE))
    stopping = after(pair(), 100, nodes, a="running").lease
    waiting = after(stopping, 101, nodes, a="stopped").lease
    assert [slot.node for slot in waiting.held_gpus] == ["b"]
    assert after(waiting, b="unstarted").lease.state is State.QUEUED


def test_a_time_limit_on_one_rank_is_final_though_another_crashed_first():
    stopping = after(pair(restart=True).confirm_start(), a=1, b="running").lease
    assert after(stopping, a=1, b="timed_out").lease.state is State.EXPIRED


def test_the_first_failure_is_the_verdict_and_a_rank_that_finishes_early_is_none():
    lease = pair().confirm_start()
    assert after(lease, a=0, b="running") is None
    assert after(lease, a=0, b=0).lease.state is State.COMPLETED
    ended = after(after(lease, a="running", b=3).lease, a=1, b=3).lease
    assert (ended.state, ended.exit_code, ended.reason) == (State.FAILED, 3, "rank 1, on b: the first to exit")


def test_a_silent_node_keeps_only_its_own_gpus(tmp_path):
    nodes = (node("a", "."), node("b", "?", state=NodeState.UNREACHABLE))
    assert after(pair().confirm_start(), nodes=nodes, a="running", b="running") is None
    change = after(after(pair().confirm_start(), nodes=nodes, a=1, b="running").lease, nodes=nodes, a=1, b="running")
    assert [slot.node for slot in change.lease.held_gpus] == ["b"]
    with open_database(tmp_path / "ledger.db", "here") as db:
        Ledger(db).commit([change, Change(running(2, "a", 0), "granted")], 0)
        assert Ledger(db).live[1] == change.lease
    assert after(change.lease, b="lost").lease.state is State.FAILED


def test_restarts_back_off_are_bounded_and_are_forgiven_after_an_hour():
    lease, pauses = running(1, "a", 0, restart=True), []
    while not (change := after(lease, a=1)).lease.ended:
        pauses.append(change.lease.eligible_at - 10)
        lease = change.lease.grant(lease.gpus, 0).confirm_start()
    assert pauses == [10, 20, 40, 80, 160]
    assert "restarted 5 times in a row" in change.lease.reason
    assert after(lease, now=2 * HOUR, a=1).lease.restarts == 1


def test_a_restarted_job_keeps_its_extension():
    extended = running(1, "a", 0, restart=True, time_s=HOUR).extend(HOUR, 5)
    assert after(extended, a=1).lease.request.time_s == 2 * HOUR


def test_what_is_no_crash_and_what_may_still_run_is_not_restarted():
    lease = running(1, "a", 0, restart=True)
    assert [after(lease, a=news).lease.state for news in (0, 130, "timed_out")] == ["completed", "failed", "expired"]
    assert after(steps.release(lease, "ann", 0).lease, a=1).lease.ended
    assert after(lease, a="lost").lease.state is State.QUEUED
    assert after(lease, nodes=(node("a", ".", age_s=5),), a="lost") is None
    bobs = running(1, "a", 0, restart=True, account="bob")
    assert "may still be running" in after(bobs, nodes=(node("a", "w"),), a="lost").lease.reason
