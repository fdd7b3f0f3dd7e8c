"""Each lease's use over time: the meter with a real ledger, under a clock that the test moves."""

import contextlib
import gzip
import sqlite3
from dataclasses import replace

import pytest

from gpucoord.common.units import DAY, HOUR, MINUTE
from gpucoord.ledger import lease_usage
from gpucoord.ledger.file import open_database
from gpucoord.ledger.ledger import Ledger
from gpucoord.ledger.row_feed import rebuild
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Slot, State
from gpucoord.model.reading import Use
from gpucoord.model.snapshot import NodeState, Snapshot
from gpucoord.model.use.lease_usage import MOST_STEPS, Measure, UsageRecord, UsageSample
from gpucoord.reports.lease_meter import LeaseMeter
from tests.resources.test_own_use import JOB, STRANGER, machine, work
from tests.support.builders import queued, running


class Rig:
    def __init__(self, db):
        self.db, self.now = db, 0
        self.restart()

    def restart(self):
        self.ledger = Ledger(self.db)
        self.meter = LeaseMeter(self.ledger, self.now)

    def commit(self, *leases):
        self.ledger.commit([Change(lease, str(lease.state)) for lease in leases], self.now)

    def run(self, seconds, *nodes, every=1):
        for _ in range(int(seconds / every)):
            self.now += every
            self.meter.follow(Snapshot(nodes, tuple(self.ledger.live.values())), (), self.now)

    def end(self, lease):
        self.commit(lease.end(State.COMPLETED, self.now, None))

    def usage(self, lease):
        return self.ledger.lease_usage.view(self.ledger.lease(lease.id))

    def series(self, lease, measure=Measure.GPU_MEMORY):
        return self.ledger.lease_usage.series(self.ledger.lease(lease.id), self.now)[measure]


@pytest.fixture
def rig(tmp_path):
    with open_database(tmp_path / "ledger.db", "here") as db:
        yield Rig(db)


def busy(mib, lease=JOB, **changes):
    return machine([work(lease, mib)], **changes)


def test_peaks_and_means_are_the_same_before_the_end_and_after_a_restart(rig):
    rig.commit(lease := running(1, "n1", 0, cpus=4))
    rig.run(30, busy(1000, percent=10, use=Use(4, 8000)))
    rig.run(10, busy(5000, percent=90, use=Use(1, 4000)))
    expected = {
        "peak_gpu_memory_mib": 5000,
        "mean_gpu_memory_mib": 2000,
        "peak_gpu_utilization_pct": 90,
        "mean_gpu_utilization_pct": 30,
        "peak_cpus": 4,
        "mean_cpus": 3.25,
        "peak_memory_mib": 8000,
        "mean_memory_mib": 7000,
        "gpus_used": 1,
        "starved_pct": 75,
        "measured_s": 40,
    }
    assert rig.usage(lease) == expected | {"cpus": 1, "memory_mib": 4000}
    expected |= {"cpus": None, "memory_mib": None}
    assert rig.ledger.lease_usage.view(lease.end(State.FAILED, rig.now, None)) == expected  # as its notice has it
    rig.end(lease)
    rig.restart()
    assert rig.usage(lease) == expected
    assert rig.series(lease) == [1000] * 15 + [5000] * 5


def test_a_job_shorter_than_a_reading_has_no_usage_and_takes_no_room(rig):
    rig.commit(JOB)
    rig.run(1, machine([]))
    assert rig.usage(JOB) is None
    rig.end(JOB)
    assert rig.usage(JOB) is None and rig.ledger.lease_usage.series(JOB, rig.now) is None
    assert rig.db.table("lease_usage").count == rig.db.table("usage_series").count == 0


def test_the_reading_just_before_the_end_counts(rig):
    rig.commit(JOB)
    rig.run(5, busy(1000))
    ended = Change(JOB.end(State.FAILED, 5.1, None), "failed")
    rig.meter.follow(Snapshot((busy(79_000),), (JOB,)), [ended], 5.1)
    rig.commit(ended.lease)
    assert rig.usage(JOB)["peak_gpu_memory_mib"] == 79_000


def test_a_silent_node_leaves_a_gap_and_lowers_no_mean(rig):
    rig.commit(JOB)
    rig.run(4, busy(1000, use=Use(2, 50)))
    rig.run(4, busy(0, state=NodeState.UNREACHABLE))
    assert (rig.usage(JOB)["cpus"], rig.series(JOB)) == (None, [1000, 1000, None, None])
    rig.run(2, busy(1000))
    assert rig.series(JOB) == [1000, 1000, None, None, 1000]
    assert (rig.usage(JOB)["mean_gpu_memory_mib"], rig.usage(JOB)["measured_s"]) == (1000, 6)


def test_gpu_use_is_unknown_if_a_stranger_was_there_for_most_of_the_run(rig):
    rig.commit(JOB)
    rig.run(5, machine([]))
    rig.run(60, machine([work(JOB, 1000), STRANGER]))
    usage = rig.usage(JOB)
    assert (usage["mean_gpu_utilization_pct"], usage["peak_gpu_memory_mib"]) == (None, 1000)


def test_a_year_takes_no_more_room_than_an_hour_and_keeps_a_peak_of_one_second(rig):
    record = UsageRecord(1.8e9)

    def add(mib, start, end):
        record.add(UsageSample(dict.fromkeys(Measure, mib)), 1.8e9 + start, 1.8e9 + end)

    add(123_456, 0, 1)
    for hour in range(365 * 24):
        add(100_000.12, 1 + hour * HOUR, 1 + (hour + 1) * HOUR)
    series = record.series(Measure.MEMORY, 1.8e9 + 365 * DAY)
    assert MOST_STEPS / 2 <= len(series) <= MOST_STEPS
    assert (series[0], record.whole(Measure.CPUS).peak) == (123_456, 123_456)
    assert record.whole(Measure.CPUS).mean == pytest.approx(100_000.12)
    rig.commit(JOB)
    rig.ledger.lease_usage.live[1] = record
    rig.meter.save()
    assert rig.db.execute("SELECT length(record) FROM usage_series").fetchone()[0] < 8000


def test_a_clock_that_jumps_adds_no_time(rig):
    rig.commit(JOB)
    rig.run(10, busy(1000))
    for jump in (400 * DAY, -400 * DAY - 5):
        rig.now += jump
        rig.run(11, busy(1000))
    assert rig.usage(JOB)["measured_s"] == 30
    assert len(rig.series(JOB)) <= MOST_STEPS


def test_a_stopped_coordinator_loses_nothing_and_a_killed_one_keeps_the_peak(rig):
    rig.commit(JOB)
    rig.run(10, busy(1000))
    rig.meter.save()
    rig.now += 10
    rig.restart()
    rig.run(2, busy(1000))
    assert rig.series(JOB) == [1000] * 5 + [None] * 5 + [1000]
    rig.run(2 * MINUTE, busy(1000))
    rig.run(1, busy(70_000))
    rig.run(MINUTE, busy(1000))
    rig.restart()
    assert rig.usage(JOB)["peak_gpu_memory_mib"] == 70_000


def test_a_steady_lease_is_written_every_ten_minutes_and_an_idle_coordinator_writes_nothing(rig):
    def writes(*nodes):
        before = rig.db.conn.total_changes
        rig.run(HOUR, *nodes, every=10)
        return rig.db.conn.total_changes - before

    assert writes(machine([])) == 0
    rig.commit(JOB)
    assert writes(busy(1000)) == 6
    assert writes(busy(0, state=NodeState.UNREACHABLE)) == 1


def test_a_ledger_that_cannot_be_written_loses_no_sample(rig):
    rig.commit(JOB)
    rig.db.execute("PRAGMA query_only = ON")
    rig.run(90, busy(1000))
    rig.db.execute("PRAGMA query_only = OFF")
    rig.run(30, busy(1000))
    rig.restart()
    assert rig.usage(JOB)["measured_s"] == 120


def test_a_restarted_job_keeps_its_peak_and_its_gpus_are_not_counted_twice(rig):
    rig.commit(JOB)
    rig.run(4, machine([work(JOB, 9000)], []))
    rig.commit(waiting := replace(queued(1), attempt=1))
    rig.run(4, machine([], []))
    assert rig.usage(JOB)["peak_gpu_memory_mib"] == 9000
    rig.commit(waiting.grant((Slot("n1", 1, "GPU-n1-1"),), rig.now).confirm_start())
    rig.run(4, machine([], [work(JOB, 1000)]))
    assert (rig.series(JOB), rig.usage(JOB)["gpus_used"]) == ([9000, 9000, None, None, 1000, 1000], 1)


def test_gpus_used_in_turn_all_count_even_over_a_restart_of_the_coordinator(rig):
    rig.commit(lease := running(1, "n1", 0, 1, 2))
    rig.run(4, machine([work(JOB, 100)], [], []))
    rig.meter.save()
    rig.restart()
    rig.run(4, machine([], [work(JOB, 100)], []))
    assert rig.usage(lease)["gpus_used"] == 2


def test_a_gpu_that_was_given_back_no_longer_counts(rig):
    rig.commit(lease := running(1, "n1", 0, 1))
    rig.run(2, machine([work(JOB, 100)], []))
    rig.commit(lease.without(["GPU-n1-1"], rig.now))
    rig.run(2, machine([work(JOB, 100)], [STRANGER]))
    assert (rig.series(lease, Measure.GPU_UTILIZATION), rig.series(lease)) == ([40, 80], [100, 100])


def test_a_sweep_has_the_highest_peak_of_its_members_and_the_mean_of_one(rig):
    sweep = queued(1, members="0-1")
    members = [replace(running(2 + number, "n1", number), sweep=1, member=number) for number in range(2)]
    rig.commit(sweep, *members)
    rig.run(10, machine([work(members[0], 1000)], [work(members[1], 3000)]))
    for each in (*members, sweep):
        rig.end(each)
    usage = rig.usage(sweep)
    assert (usage["peak_gpu_memory_mib"], usage["mean_gpu_memory_mib"], usage["gpus_used"]) == (3000, 2000, 1)
    assert rig.usage(members[0])["peak_gpu_memory_mib"] == 1000


def test_only_the_leases_that_ended_last_keep_their_series_and_all_keep_their_figures(rig, monkeypatch):
    monkeypatch.setattr(lease_usage, "SERIES_KEPT", 2)
    leases = [running(number + 1, "n1", number) for number in range(5)]
    n1 = machine(*([work(lease, 1000)] for lease in leases))
    rig.commit(*leases)
    for lease in (leases[1], leases[2], leases[3], leases[0]):
        rig.run(MINUTE, n1, every=10)
        rig.end(lease)
    rig.run(MINUTE, n1, every=10)
    rig.restart()
    assert [lease.id for lease in leases if rig.ledger.lease_usage.series(lease, rig.now)] == [1, 4, 5]
    assert [rig.usage(lease)["peak_gpu_memory_mib"] for lease in leases] == [1000] * 5


def test_the_copies_of_the_ledger_get_the_usage(rig):
    feed, pieces = rig.ledger.feeds.open(), []
    rig.commit(JOB, other := running(2, "n1", 1))
    for _ in range(2):
        rig.run(11 * MINUTE, machine([work(JOB, 1000)], [work(other, 10)]), every=10)
        pieces += iter(feed.next_piece, None)
    rig.end(other)
    pieces += iter(feed.next_piece, None)
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:
        rebuild(gzip.decompress(b"".join(pieces)).splitlines(), copy)
        for query, rows in (("SELECT * FROM lease_usage", 1), ("SELECT * FROM usage_series", 2)):
            assert len(found := copy.execute(query).fetchall()) == rows and found == rig.db.execute(query).fetchall()
