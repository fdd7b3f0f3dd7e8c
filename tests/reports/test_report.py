"""Reports against sums that were worked out by hand."""

import asyncio
import contextlib
import sqlite3
from argparse import Namespace
from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
import time_machine

from gpucoord.cli import periods
from gpucoord.cli.output import report_board
from gpucoord.common.units import DAY, HOUR
from gpucoord.config.read import parse
from gpucoord.ledger.file import open_database
from gpucoord.ledger.ledger import KnownNode, Ledger
from gpucoord.ledger.readonly import ReadOnlyLedger
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Slot, State
from gpucoord.model.reading import GpuReading, Process
from gpucoord.model.request import Kind
from gpucoord.model.settings import NodeSpec, Policy, Settings
from gpucoord.model.snapshot import Access, NodeState, Snapshot
from gpucoord.model.use.usage import Figures, PeriodUsage, UsageKey
from gpucoord.reports.meter import Meter, sample_figures
from gpucoord.reports.reporter import Reporter
from gpucoord.reports.summary import summarize
from gpucoord.resources.occupancy import judge
from gpucoord.scheduler.order.fair_share import used_by_hand
from tests.ledger.test_migrations import restore
from tests.support.builders import node, queued

BERLIN = ZoneInfo("Europe/Berlin")
SUNDAY = datetime(2027, 3, 28, tzinfo=BERLIN).timestamp()  # it has 23 hours
MODELS = {"a": "NVIDIA A100", "b": "NVIDIA H100"}
CONFIG = """
[prices]
gpu_hour = { h100 = 2, other = 1 }
kwh = 0.5
[groups.vision]
members = ["ann", "bob"]
[notices]
digest = true
[[hooks]]
kind = "command"
command = "true"
"""
# In hours from that Sunday's start: asked, began, ended. Then its GPUs, when the first of them computes, and flags.
LEASES = [
    ("ann", -3, -2, 4, "a0 a1", (-2, 3), {"name": "=train", "project": "caf\udce9"}),
    ("bob", 1, 5, 30, "b0", (5, 9), {"name": "serve", "project": "chat"}),
    ("kim", 6, 8, 12, "a0", (8, 12), {"share_mib": 20 * 1024}),
]
B_IS_UNREACHABLE, JOE_WORKS_ON_A1, CONTENDED = (10, 13), (20, 22), (-1, 5)


def at(hours):
    return SUNDAY + hours * HOUR


def machine(name, hour, live):
    def gpu(index):
        reading = GpuReading(index, f"{name}{index}", MODELS[name], None, None, 80 * 1024, 0, 0, power_w=100)
        for lease, (first, last) in live:
            if lease.gpus[0].uuid == reading.uuid:
                process = Process(1, "C", "python", lease.account, 9 * 1024, token=lease.token)
                reading = replace(reading, processes=(process,), memory_used_mib=9 * 1024)
                reading = replace(reading, utilization_pct=90 * (first < hour <= last))
        if reading.uuid == "a1" and JOE_WORKS_ON_A1[0] < hour <= JOE_WORKS_ON_A1[1]:
            reading = replace(reading, processes=(Process(2, "C", "python", "joe", 1),))
        return judge(reading, Policy())

    is_down = name == "b" and B_IS_UNREACHABLE[0] < hour <= B_IS_UNREACHABLE[1]
    return replace(
        node(name, ""),
        gpus=tuple(map(gpu, range(2 if name == "a" else 1))),
        state=NodeState.UNREACHABLE if is_down else NodeState.UP,
    )


@pytest.fixture
def reports(desk, tmp_path):
    """From three hours before that Sunday to three after it, a minute at a time. bob's lease is still running."""
    (tmp_path / "config.toml").write_text(CONFIG)
    desk.config.refresh()
    ledger, live = desk.ledger, {}
    meter = Meter(ledger, at(-3))
    for name in MODELS:
        ledger.remember_node(
            KnownNode(NodeSpec(name, name), None, tuple(gpu.reading for gpu in machine(name, 0, []).gpus))
        )
    for event, hour in zip(("contention_began", "contention_ended"), CONTENDED, strict=True):
        ledger.log_event(None, event, None, at(hour))
    for minute in range(-3 * 60 + 1, 26 * 60 + 1):
        hour, leases = minute / 60, tuple(lease for lease, _ in live.values())
        meter.follow(
            Snapshot(tuple(machine(name, hour, live.values()) for name in MODELS), leases), SUNDAY + minute * 60
        )
        for number, (user, asked, began, ended, gpus, busy, flags) in enumerate(LEASES, 1):
            if hour == began:
                slots = tuple(Slot(each[0], int(each[1]), each) for each in gpus.split())
                lease = replace(queued(number, len(slots), account=user, **flags), submitted_at=at(asked))
                lease = (
                    replace(lease, gpu_fraction=0.25 if "share_mib" in flags else 1)
                    .grant(slots, at(hour))
                    .confirm_start()
                )
                live[number] = lease, busy
                ledger.commit([Change(lease, "granted")], at(hour))
            elif hour == ended:
                lease = live.pop(number)[0]
                end = Change(lease.end(State.COMPLETED, at(hour), None), "completed")
                ledger.commit([end], at(hour), ledger.spans(lease, at(hour)))
    with time_machine.travel(datetime.fromtimestamp(at(26), BERLIN), tick=False):
        yield Reporter(ledger, ReadOnlyLedger(tmp_path / "ledger.db"), meter, desk.config, desk.notifier)


def sunday(reports, by):
    since, until = periods.read(Namespace(since="2027-03-28", until="today", month=None))
    return asyncio.run(reports.make(since, until, by, periods.edges(since, until), at(26)))


def columns(summary, *keys):
    return {row["name"]: tuple(row[key] for key in keys) for row in summary["rows"]}


def test_totals_are_the_sums_worked_out_by_hand(reports):
    summary = sunday(reports, "user")
    assert (summary["since"], summary["until"]) == ("2027-03-28T00:00:00.000+01:00", "2027-03-29T00:00:00.000+02:00")
    assert columns(summary, "held_h", "active_h", "idle_h", "unknown_h", "unleased_h", "mean_wait_h", "energy_kwh") == {
        "bob": (18, 4, 11, 3, 0, 4, 1.5),  # from 5 to 23, of which 3 hours were not seen
        "ann": (8, 3, 5, 0, 0, None, 0.8),  # 2 GPUs until 4; one computed until 3. She started the day before
        "joe": (0, 0, 0, 0, 2, None, 0.2),
        "kim": (1, 1, 0, 0, 0, 2, 0.4),  # a quarter of a GPU for 4 hours, alone on it
    }
    total = summary["total"]
    assert (total["held_h"], total["starts"], total["mean_wait_h"], total["max_wait_h"]) == (27, 2, 3, 4)
    assert (summary["available_h"], total["energy_kwh"], summary["contended_h"]) == (66, 6.6, 5)  # 3 × 23 - 3
    assert total["cost"] == pytest.approx(18 * 2 + (8 + 2 + 1) * 1 + 6.6 * 0.5)
    assert (len(summary["timeline"]), sum(step["held_h"] for step in summary["timeline"])) == (23, 27)


def test_waits_that_led_to_no_start_are_shown_too(reports, desk):
    gave_up = replace(queued(8, account="lee", project="caf\udce9"), submitted_at=at(2)).end(
        State.EXPIRED, at(11), "gave up"
    )
    booking = replace(queued(9, kind=Kind.SHELL, start_at=at(40), time_s=HOUR), submitted_at=at(2))
    leases = gave_up, booking.end(State.RELEASED, at(20), None), replace(queued(10), submitted_at=at(16))
    desk.ledger.commit([Change(lease, "submitted") for lease in leases], at(20))
    summary = sunday(reports, "user") | {"one_more_node": None}
    waits = columns(summary, "gave_up", "max_gave_up_wait_h")
    assert (waits["lee"], waits["ann"]) == ((1, 9), (0, None))
    assert [row["name"] for row in summary["rows_by"]["project"] if row["gave_up"]] == ["caf?"]
    assert summary["still_waiting"] == {"requests": 1, "max_wait_h": 10}
    assert "1 request gave up without starting, after 9h at most" in " ".join(report_board.draw(summary))


def test_every_grouping_adds_up(reports):
    assert columns(sunday(reports, "group"), "held_h") == {"vision": (26,), "(no group)": (1,)}
    by_project = sunday(reports, "project")
    assert columns(by_project, "held_h", "active_h", "unleased_h", "starts") == {
        "chat": (18, 4, 0, 1),  # It is still running.
        "caf?": (8, 3, 0, 0),
        "(no project)": (1, 1, 2, 1),
    }
    assert by_project["rows_by"] == {by: sunday(reports, by)["rows"] for by in ("user", "group", "project")}
    assert columns(sunday(reports, "node"), "held_h", "energy_kwh") == {"b": (18, 2.0), "a": (9, 4.6)}
    assert columns(sunday(reports, "model"), "cost") == {"NVIDIA H100": (37,), "NVIDIA A100": (13.3,)}


def test_advice_comes_from_what_jobs_really_used(reports):
    summary = sunday(reports, "user") | {"one_more_node": None}
    assert [tip["advice"] for tip in summary["right_sizing"]] == [
        "peaked at 9 of 80 GiB: try --share 12G",
        "held 2, used 1: try -g 1",
    ]
    assert max(map(len, report_board.draw(summary)[:14])) <= 80


def test_the_views_agree_with_the_report(reports, tmp_path):
    reports.meter.save(at(26))
    db = sqlite3.connect(tmp_path / "ledger.db")
    day = db.execute(
        "SELECT user, sum(held_h) FROM use_by_day WHERE day = '2027-03-28' AND held_h GROUP BY 1"
    ).fetchall()
    assert day == [("ann", 8), ("kim", 1)]
    by_project = "SELECT project, user, held_h FROM use_by_project WHERE day = '2027-03-28' AND held_h ORDER BY 2"
    assert db.execute(by_project).fetchall() == [("caf?", "ann", 8), (None, "kim", 1)]
    assert db.execute("SELECT id, gpus, held_h FROM past_leases ORDER BY 1").fetchall() == [
        ("1", "a:0 a:1", 12),
        ("3", "a:0", 1),
    ]
    db.close()


def test_the_digest_is_posted_once_on_monday_morning(reports, desk):
    def digests(hour):
        asyncio.run(replace(reports, _posted=set()).post_digest_if_due(at(hour)))
        return [row.message for row in desk.ledger.messages.waiting(desk.config.settings.hooks[0].destination)]

    assert digests(31) == []
    [message] = digests(32)
    assert message.text.startswith("Last week: 31 GPU-hours held (bob 18, ann 12, kim 1)")
    assert desk.notifier.situation(at(32)).is_current(message)
    desk.ledger.messages.forget_before(at(33))
    assert digests(40) == []


@pytest.mark.parametrize(
    ("days", "contended_days", "trespasses", "verdict"),
    [(2, 2, 9, "too_soon"), (28, 1, 2, "enough"), (28, 10, 2, "more_gpus"), (28, 1, 20, "scheduler")],
)
def test_size_alone_is_no_reason_to_move(days, contended_days, trespasses, verdict):
    signs = summarize(PeriodUsage({}, {}, {}, contended_days * DAY, trespasses, days * DAY), "user", Settings(), 64)[
        "outgrowing"
    ]
    assert (signs["verdict"], "is past the usual rule" in signs["text"][1]) == (verdict, True)


def test_an_older_ledgers_leases_are_in_reports_with_their_activity_unknown(tmp_path):
    restore(tmp_path / "old.db", "ledger-1.sql")
    with open_database(tmp_path / "old.db", "here") as db:
        [past] = Ledger(db).history(9)
        usage = ReadOnlyLedger(tmp_path / "old.db").period_usage(range(10**7), [], 2e9)
    total, hours = summarize(usage, "user", parse(""), 1)["total"], (past.ended_at - past.started_at) / HOUR
    assert (total["held_h"], total["unknown_h"], total["starts"]) == (pytest.approx(hours, abs=1e-6),) * 2 + (1,)
    assert hours > 0


def test_the_last_releases_ledger_keeps_its_totals_and_has_no_project(tmp_path):
    restore(tmp_path / "old.db", "ledger-6.sql")
    with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as db:
        before = sorted(db.execute("SELECT * FROM use_by_quarter_hour"), key=str)
    with open_database(tmp_path / "old.db", "here") as db:
        assert sorted(db.execute("SELECT * FROM use_by_quarter_hour"), key=str) == before != []
        assert db.execute("PRAGMA foreign_key_check").fetchall() == []
        usage = ReadOnlyLedger(tmp_path / "old.db").period_usage(range(10**7), [], 2e9)
    summary = summarize(usage, "project", parse(""), 1)
    assert columns(summary, "held_h") == {"(no project)": (summary["total"]["held_h"],)}


def test_hours_without_a_price_have_an_unknown_cost():
    by_key = {UsageKey(name, name, model): Figures(held=HOUR) for name, model in MODELS.items()}
    summary = summarize(PeriodUsage(by_key, {}, {}, 0, 0, DAY), "user", parse("[prices]\ngpu_hour = {h100 = 2}"), 2)
    assert (columns(summary, "cost"), summary["unpriced_h"]) == ({"a": (None,), "b": (2,)}, 1)


def test_work_by_hand_under_a_shared_login_is_one_persons_in_reports_and_in_fair_share():
    snapshot = Snapshot((node("n1", "w", team={"cy": Access("bob"), "ann": Access("bob")}),), ())
    in_reports = [party.owner for party, figures in sample_figures(snapshot, 1, 0) if figures.unleased]
    assert in_reports == list(used_by_hand(snapshot, ())) == ["ann"]
