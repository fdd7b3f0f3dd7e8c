"""When a batch job goes back to the queue, and when it does not."""

from dataclasses import replace

import pytest

from gpucoord.lifecycle import requeueing, steps
from gpucoord.model.lease import State
from gpucoord.model.request import MOST_STARTS
from gpucoord.model.snapshot import NodeState
from tests.lifecycle.test_progress import after, pair, verbs
from tests.support.builders import node, queued, running


def test_a_job_that_requeues_itself_keeps_its_id_and_goes_to_the_end_of_the_line():
    again = after(running(1, "a", 0, requeue=True), now=500, a="requeued").lease
    assert (again.id, again.state, again.restarts, again.waiting_since, again.gpus) == (1, State.QUEUED, 1, 500, ())


@pytest.mark.parametrize("first", [{"a": "requeued"}, {"b": "requeued"}, {"b": "timed_out"}, {"b": 1}])
def test_it_does_not_matter_which_node_is_heard_first(first):
    stopping = after(pair(requeue=True).confirm_start(), **{"a": "running", "b": "running"} | first).lease
    assert stopping.state is State.STOPPING
    assert after(stopping, **{"a": "requeued", "b": "stopped"} | first).lease.state is State.QUEUED


def test_a_script_that_ended_before_the_order_came_has_its_own_end():
    asked = requeueing.begin(pair(requeue=True).confirm_start(), "ann")
    assert verbs(asked) == [("a", "requeue"), ("b", "requeue")]
    assert after(asked.lease, a="requeued", b=0).lease.state is State.QUEUED
    assert after(asked.lease, a=0, b="requeued").lease.state is State.COMPLETED
    assert after(asked.lease, a=3, b="requeued").lease.exit_code == 3


def test_a_release_wins_over_a_requeue():
    lease = running(1, "a", 0, requeue=True)
    for released in (lease, requeueing.begin(lease, "ann").lease):
        assert after(steps.release(released, "ann", 5).lease, a="requeued").lease.state is State.RELEASED


def test_a_node_cannot_requeue_what_may_not_be_requeued():
    used_up = replace(running(1, "a", 0, requeue=True), attempt=MOST_STARTS)
    for lease, why in ((running(1, "a", 0), "--no-requeue"), (used_up, "the most")):
        assert after(lease, a="requeued").lease.ended
        assert why in requeueing.obstacle(lease)
    assert "is queued" in requeueing.obstacle(queued(1, requeue=True))


@pytest.mark.parametrize(("script", "state"), [("requeued", State.QUEUED), (0, State.COMPLETED), (3, State.FAILED)])
def test_the_end_of_the_script_counts_although_its_node_was_given_back_early(script, state):
    asked = requeueing.begin(pair(requeue=True).confirm_start(), "ann").lease
    vacated = after(asked, nodes=(node("a", "."), node("b", "?", state=NodeState.UNREACHABLE)), a=script).lease
    assert vacated.vacated == ("a",)
    assert after(vacated, b="lost").lease.state is state
