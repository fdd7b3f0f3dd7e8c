"""The periods, the CSV and the file of `gpu report`."""

import io
import os
import resource
import signal
from argparse import Namespace
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
import time_machine

from gpucoord.cli import periods
from gpucoord.cli.output.spreadsheet import write_csv
from gpucoord.cli.output.whole_file import write_file
from gpucoord.common.errors import GpuError


@pytest.mark.parametrize(
    ("today", "month", "edges"),
    [
        ("2027-01-31", "last", ["2026-11-01", "2026-12-01", "2027-01-01"]),
        ("2027-02-01", "last", ["2026-12-01", "2027-01-01", "2027-02-01"]),
        ("2027-04-01", "Last", ["2027-02-01", "2027-03-01", "2027-04-01"]),
        ("2027-12-15", "this", ["2027-11-01", "2027-12-01", "2028-01-01"]),
    ],
)
def test_a_month_and_the_one_before_follow_the_local_calendar(today, month, edges):
    zone = ZoneInfo("Europe/Berlin")
    earlier, since, until = (datetime.fromisoformat(edge).replace(tzinfo=zone).timestamp() for edge in edges)
    with time_machine.travel(datetime.fromisoformat(today).replace(tzinfo=zone), tick=False):
        assert periods.read(Namespace(month=month, since=None, until=None)) == (since, until)
        assert periods.before(since, until, is_month=True) == (earlier, since)


def test_a_month_that_has_not_begun_is_refused_by_the_flag_that_was_typed():
    with pytest.raises(GpuError, match="--month 2999-01 has not begun"):
        periods.read(Namespace(month="2999-01", since=None, until=None))


def test_any_other_period_is_compared_with_one_as_long():
    assert [periods.before(since, 900, is_month=False) for since in (600, 0)] == [(300, 600), None]


def test_csv_has_plain_decimals_and_leaves_typed_text_alone():
    write_csv(text := io.StringIO(), [[8e-06, -1.5e-07, 1e16, 0.1, 2.0, 3, None, "1e-5"]])
    assert text.getvalue() == "0.000008,-0.00000015,10000000000000000,0.1,2.0,3,,1e-5\n"


def test_a_write_that_fails_half_way_leaves_the_earlier_file(tmp_path):
    (page := tmp_path / "page.html").write_text("earlier")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(GpuError, match="File too large"):
            write_file(str(page), bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    for path in (tmp_path, f"{tmp_path}/new/", tmp_path / "missing/page.html"):
        with pytest.raises(GpuError, match="cannot write"):
            write_file(str(path), b"new")
    assert (page.read_text(), list(tmp_path.iterdir())) == ("earlier", [page])


def test_a_write_keeps_links_permissions_and_pipes(tmp_path):
    page, link, pipe = (tmp_path / name for name in ("page.html", "latest.html", "pipe"))
    page.touch()
    page.chmod(0o640)
    link.symlink_to(page)
    write_file(str(link), b"new")
    assert (link.is_symlink(), page.read_text(), page.stat().st_mode & 0o777) == (True, "new", 0o640)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file(str(pipe), b"new")
        assert (reader.read(), pipe.is_fifo()) == (b"new", True)
