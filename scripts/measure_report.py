"""`gpu report` over a million leases, and the size of a year's books."""

import json
import sqlite3
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

from gpucoord.common.units import DAY
from gpucoord.ledger.file import open_database
from gpucoord.model.request import Kind, Request, Staging
from gpucoord.model.request_json import to_json
from gpucoord.model.use.usage import SLOT_S, slot_of
from scripts.measuring import GPUS, report, running_lab
from tests.support.waiting import eventually

LEASES, PEOPLE, NODES = 1_000_000, 15, 8
ROUNDS = 7
COUNT = "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < {})"


def fill_books(db, days, now):
    """The worst case: in every quarter of an hour, every person uses every node."""
    owners = ["", *(f"u{number}" for number in range(PEOPLE))]
    parties = [(owner, f"node{node}", "NVIDIA A100-SXM4-80GB") for owner in owners for node in range(1, NODES + 1)]
    db.executemany("INSERT INTO parties VALUES (NULL, ?, ?, ?, '')", parties)
    db.execute(
        f"""{COUNT.format(days * DAY // SLOT_S)} INSERT INTO books
        SELECT ? + i, id, 480000 * some, 300000 * some, 180000 * some, 0, 7200000 * (1 - some), 150000, 3 * some,
            900000 * some, 600000 * some
        FROM n CROSS JOIN (SELECT id, owner != '' AS some FROM parties ORDER BY id)""",
        [slot_of(now - days * DAY)],
    )
    db.execute(
        f"""{COUNT.format(days * 300)} INSERT INTO footprints
        SELECT ? + i / 300, 'u' || (i % {PEOPLE}), 'job-' || (i % 300), 1, 0, 81920, 9000, 9000, 1 FROM n""",
        [int(now // DAY) - days],
    )


def fill_leases(db, now):
    """All within the month, each after a wait, and more than the GPUs could do."""
    request, step = json.dumps(to_json(Request(Kind.JOB, name="train.py"), Staging())), 29 * DAY / LEASES
    db.execute(
        f"""{COUNT.format(LEASES)} INSERT INTO leases
            (id, token, account, user, request, state, attempt, submitted_at, started_at, ended_at, overtime, exit_code)
        SELECT i + 1, printf('%032x', i), 'u' || (i % {PEOPLE}), 'u' || (i % {PEOPLE}), ?1, 'completed', 1,
            ?2 + i * ?3, ?2 + i * ?3 + 300, ?2 + i * ?3 + 500, 0, 0 FROM n""",
        [request, now - 29.5 * DAY, step],
    )
    db.execute(f"INSERT INTO lease_gpus SELECT id, 0, 'node' || (id % {NODES} + 1), 0, 'GPU-0', 0, 0 FROM leases")
    db.execute("INSERT INTO usage SELECT account, 1, started_at, ended_at, 1, id, 1, 'node1', NULL, NULL FROM leases")
    db.execute("INSERT INTO events SELECT NULL, started_at, 'granted', id, 'node1', NULL FROM leases")
    db.execute("INSERT INTO events VALUES (NULL, ?, 'contention_began', NULL, NULL, NULL)", [now - 20 * DAY])


def year_mb(folder):
    with open_database(Path(folder, "year.db"), "here") as db, db.conn:
        fill_books(db.conn, 365, time.time())
    return Path(folder, "year.db").stat().st_size / 1e6


def median_s(work):
    def once():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(ROUNDS))


def main():
    with tempfile.TemporaryDirectory() as folder, running_lab(NODES) as lab:
        size = year_mb(folder)
        ledger = lab.status()["coordinator"]["ledger"]
        lab.gpu("serve", "--stop")
        with sqlite3.connect(ledger) as db:
            db.execute("DELETE FROM books"), db.execute("DELETE FROM parties")
            fill_books(db, 30, time.time()), fill_leases(db, time.time())
        db.close()
        lab.gpu("serve", "-d", code=None)
        eventually(lambda: lab.gpu("status", code=None).stdout.endswith(f"{NODES * GPUS} GPUs free\n"))
        if not lab.json("report")["one_more_node"]:
            sys.exit("the report replayed nothing, so its time would flatter it")
        seconds = median_s(lambda: lab.gpu("report"))

        def grant():
            lab.gpu("run", "--on", "node1", "true")

        def keep_reporting():
            while not is_over.is_set():
                lab.gpu("report", "--csv")

        alone, is_over, reporter = median_s(grant), threading.Event(), threading.Thread(target=keep_reporting)
        reporter.start()
        beside = median_s(grant)
        is_over.set(), reporter.join()

    print(f"gpu run true: {alone * 1000:.0f} ms alone, and {beside * 1000:.0f} ms while reports run back to back\n")
    return report(
        [
            (f"a month's report over {LEASES} leases, s", seconds, 2),
            ("a job's round trip, beside reports / alone", beside / alone, 2),
            (f"a year's books for {NODES * GPUS} GPUs, MB", size, 200),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
