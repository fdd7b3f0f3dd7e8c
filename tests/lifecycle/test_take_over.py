"""The rules of a take-over that need no lab."""

from types import SimpleNamespace

import pytest

from gpucoord.coordinator.standby.search import HERE, Found
from gpucoord.coordinator.standby.take_over import newer_copies
from gpucoord.ledger.custody import Summary
from gpucoord.lifecycle.restore import id_lane, last_id_before, round_up_to_lane
from gpucoord.model.custody import Belongings, CopyLabel, Custody
from gpucoord.node_programs.common import terms
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.gate.main import Gate
from gpucoord.resources.inventory import twins

TOKEN = "0" * 32


@pytest.mark.parametrize(("newest", "last"), [(0, 1000), (499, 1000), (500, 2000), (1000, 2000), (12_345, 13_000)])
def test_at_least_500_ids_are_skipped(newest, last):
    assert last_id_before(newest) == last


@pytest.mark.parametrize(("skipped_to", "own", "successors"), [(1000, 1, 2), (9000, 9, 0), (22_000, 2, 3)])
def test_a_coordinator_and_one_that_took_its_copy_never_skip_to_the_same_id(skipped_to, own, successors):
    assert [id_lane(Custody(last_id=skipped_to, has_skipped_ids=it)) for it in (True, False)] == [own, successors]
    for last_id in range(1000, 30_000, 1000):
        skipped = round_up_to_lane(last_id, own)
        assert last_id <= skipped < last_id + 10_000 and skipped % 10_000 == own * 1000


@pytest.mark.parametrize(
    ("read", "known", "refused"),
    [
        ({"a": "12", "b": "12"}, {}, {"b": "a"}),
        ({"a": "12", "b": "12"}, {"a": "34", "b": "12"}, {"a": "b"}),  # a copied config with ssh = "local"
        ({"a": "12", "b": None}, {"a": "34", "b": "12"}, {"a": "b"}),
        ({"a": "12", "b": "12"}, {"a": "12", "b": "12"}, {"b": "a"}),
        ({"a": "13", "b": "24"}, {"a": "12", "b": "34"}, {}),  # two cards were swapped
        ({"a": "12"}, {"removed": "12"}, {}),
    ],
)
def test_a_gpu_belongs_to_one_node(read, known, refused):
    def gpus(nodes):
        return {name: uuids and [SimpleNamespace(uuid=each) for each in uuids] for name, uuids in nodes.items()}

    assert twins(gpus(read), gpus(known)) == refused


def test_the_copy_of_the_latest_coordinator_is_best_and_then_the_one_with_most_in_it():
    def best(own, *states):
        labels = [CopyLabel(name, 1, ledger, "n", *state, Belongings("")) for name, ledger, *state in states]
        return [label.name for label, _ in newer_copies(own, [Found(HERE, labels)])]

    copies = [
        ("old", "x", 0, 90, 500),
        ("behind", "x", 7, 20, 300),
        ("ahead", "x", 7, 30, 400),
        ("other", "y", 9, 9, 5),
    ]
    assert best(None, *copies) == ["ahead", "behind", "old"]
    assert best(Summary("x", "n", Custody(term=7), 20, 0, {}), *copies) == ["ahead"]
    assert best(Summary("z", "n", Custody(), 1, 600, {}), *copies) == []


def test_a_gate_refuses_an_earlier_coordinator_and_ends_the_start_that_it_had_begun(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr("gpucoord.node_programs.jobs.starting.tmux.ensure_server", lambda: 0)
    monkeypatch.setattr("gpucoord.node_programs.jobs.starting.tmux.open_session", lambda *_: None)
    earlier, later = Gate("n1", "", is_own=True), Gate("n1", "", is_own=True)
    first, second = ({"ledger": "x", "number": number, "address": "ann@n1"} for number in (0, 5))
    start = {"lease": 1, "shell": True, "indexes": [0], "uuids": ["GPU-0"], "seconds_left": None, "kill_after": 1}
    earlier.carry_out("accept", "", 0, first)
    earlier.carry_out("start", TOKEN, 1, start)

    later.carry_out("accept", "", 0, second)
    assert later.carry_out("list", "", 0, {"seconds": 0, "page": 0, "is_first": True}) == [None]
    assert Run.of(TOKEN, "n1", 1).window("main") == {"outcome": "unstarted"}
    for gate, verb, args in ((earlier, "start", start), (Gate("n1", ""), "accept", first)):
        with pytest.raises(terms.Superseded):
            gate.carry_out(verb, "1" * 32, 1, args)
    assert Gate("n1", "").carry_out("accept", "", 0, first | {"ledger": "another"}) is None
