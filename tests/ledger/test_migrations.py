"""A ledger of each earlier format opens with nothing lost."""

import sqlite3
from dataclasses import replace
from pathlib import Path

import pytest

from gpucoord.common.units import HOUR
from gpucoord.config.read import parse
from gpucoord.ledger.file import open_database
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Reclaim, Slot
from gpucoord.model.request import Admission, Staging
from gpucoord.model.team import Boost, Login
from gpucoord.model.use.past_use import Span
from gpucoord.notifications.outbox_filter import inbox


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.db"


def restore(path, dump):
    db = sqlite3.connect(path)
    db.executescript((Path(__file__).parents[1] / "formats" / dump).read_text())
    db.close()


def test_a_ledger_of_the_first_format_opens_whole(path):
    restore(path, "ledger-1.sql")
    with open_database(path, "here") as db:
        ledger = Ledger(db)
        assert [(lease.id, lease.state, lease.node) for lease in ledger.live.values()] == [
            (2, "running", "n1"),
            (3, "queued", None),
        ]
        assert [(lease.request.name, lease.exit_code) for lease in ledger.history(9)] == [("train.py", 3)]
        assert [order.verb for order in ledger.outbox.values()] == ["forget"]
        assert (ledger.nodes["n1"].gpus[0].uuid, ledger.drains) == ("GPU-n1-0", {"n1": {"": "by ann"}})
        assert ({lease.account for lease in ledger.live.values()}, ledger.members) == ({"ann"}, {})


def test_a_ledger_with_a_team_opens_whole(path):
    restore(path, "ledger-2.sql")
    with open_database(path, "here") as db:
        ledger = Ledger(db)
        assert [(lease.owner, lease.state) for lease in ledger.live.values()] == [("bob/kim", "running")]
        assert [(order.verb, order.account) for order in ledger.outbox.values()] == [("warn", "bob")]
        assert ledger.members == {"bob": {"n1": Login("robert", None, "0.2.0"), "n2": Login("bob", "no way in")}}
        assert [event["detail"] for event in ledger.events(1, ["trespass"])] == ["eve's python"]
        ledger.remove_member("bob", 0)
        assert (Ledger(db).members, Ledger(db).outbox) == (ledger.members, ledger.outbox) == ({}, {})


def test_an_upgrade_counts_past_use(path):
    restore(path, "ledger-1.sql")
    with open_database(path, "here") as db:
        ledger = Ledger(db)
        [past] = ledger.history(9)
        assert list(ledger.usage(0)) == [replace(Span.of(past, past.ended_at), model="A100")]


def test_a_ledger_with_a_queue_opens_whole(path):
    restore(path, "ledger-3.sql")
    with open_database(path, "here") as db:
        ledger = Ledger(db)
        warned, preempted, booking = ledger.live.values()
        assert (warned.reclaim, warned.reclaim_at, warned.stop_at) == (Reclaim.OVERTIME, 1000, 7200)
        assert (preempted.request.preemptible, preempted.attempt, booking.booked_until) == (True, 1, 93600)
        assert ledger.starts_of(2) == [Span("ann", 1, 0, 50, 0.5, 2, 1, "n1")]
        assert ledger.boosts == {"bob": Boost("bob", 5000, "ann", "deadline")}


def test_a_ledger_with_messages_opens_whole(path):
    restore(path, "ledger-4.sql")
    [hook] = parse('[[hooks]]\nname = "lab"\nkind = "command"\ncommand = "true"').hooks
    with open_database(path, "here") as db:
        ledger = Ledger(db)
        failed, down = (row.message for row in ledger.messages.waiting(hook.destination))
        assert (failed.lease["exit_code"], down.event, list(ledger.messages.raised)) == (
            3,
            "node_down",
            list(down.alarms),
        )
        assert [row.message.id for row in ledger.messages.waiting(inbox("ann", True))] == [failed.id, down.id]
        assert (ledger.messages.hook_health[hook.destination].problem, len(ledger.batch(1))) == ("HTTP 500", 2)


def test_a_ledger_with_usage_totals_opens_whole(path):
    restore(path, "ledger-6.sql")
    with open_database(path, "here") as db:
        kims = db.execute("SELECT sum(held_h), sum(active_h), sum(energy_kwh) FROM use_by_day WHERE user = 'kim'")
        assert kims.fetchone() == pytest.approx((0.125, 0.125, 0.05))
        assert db.execute("SELECT name, held_h FROM past_leases").fetchall() == [("=train", 12), (None, 1)]
        assert [lease.request.name for lease in Ledger(db).live.values()] == ["serve"]


def test_the_live_leases_of_the_last_release_keep_their_terms_when_read_and_written_again(path):
    restore(path, "ledger-6.sql")
    restore(path, "ledger-6-live.sql")
    with open_database(path, "here") as db:
        ledger = Ledger(db)
        _, booking, limited, sweep, member, preempted, released = ledger.live.values()
        assert booking.admission == Admission(max_time={"n1": 12 * HOUR, "n2": 8 * HOUR}, booked_on="n2")
        assert (booking.state, booking.needs.gpus, booking.request.note) == ("queued", 2, "demo day")
        assert (booking.joins_queue_at - booking.submitted_at, booking.request.time_s) == (24 * HOUR, 2 * HOUR)

        assert (limited.stop_at - limited.started_at, limited.admission.booked_on) == (8 * HOUR, None)
        assert limited.staging == Staging("n1", ("n2",), {"n1": "max_time is 1h on n1"}, files_on=("n1", "n2"))

        assert (sweep.request.members, sweep.request.at_once, sweep.is_called_off) == ("0-9", 2, True)
        assert (ledger.tally(sweep).states, ledger.tally(sweep).unmade) == ({0: "stopping"}, 9)
        assert (member.label, member.admission.max_time) == ("6.0", {"n2": 8 * HOUR})

        stopping = [(it.state, it.released_by, it.comes_back, it.held_gpus) for it in (member, preempted, released)]
        assert stopping == [
            ("stopping", "ann", False, (Slot("n2", 1, "GPU-n2-1"),)),
            ("stopping", None, True, (Slot("n2", 2, "GPU-n2-2"),)),
            ("stopping", "bob", False, (Slot("n2", 3, "GPU-n2-3"),)),
        ]

        ledger.commit([Change(lease, "extended") for lease in ledger.live.values()], 0)
        assert Ledger(db).live == ledger.live


def test_a_ledger_with_retries_opens_whole(path):
    restore(path, "ledger-7.sql")
    with open_database(path, "here") as db:
        ledger = Ledger(db)
        failed, retry = ledger.with_retries(1)
        assert (failed.exit_code, ledger.places(failed), retry.retry_of) == (1, {0: ("n2",)}, 1)
        assert (retry.staging.nodes, retry.staging.own_disks) == (("n2",), {"n1": "disk-1", "n2": "disk-2"})


def test_a_ledger_with_workloads_opens_whole(path):
    restore(path, "ledger-5.sql")
    with open_database(path, "here") as db:
        ledger = Ledger(db)
        sweep, member, ranks = ledger.live.values()
        assert (dict(+ledger.tally(sweep).counts), ledger.tally(sweep).unmade) == ({"failed": 1, "running": 1}, 8)
        assert (member.label, member.request.needs.share_mib, member.gpu_fraction) == ("1.1", 10240, 0.125)
        assert (ranks.nodes, ranks.vacated, ranks.failure, ranks.exit_code) == (("n1", "n2"), ("n1",), "exited", 3)
