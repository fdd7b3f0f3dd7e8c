"""Whatever people type as a time, a size or a list is read as something sane, or refused in words."""

import argparse
import contextlib
from datetime import datetime

from hypothesis import given

from gpucoord.cli import periods
from gpucoord.client.when import parse_moment
from gpucoord.model import members
from gpucoord.model.errors import BadRequest
from gpucoord.model.units import LONGEST_S, parse_duration, parse_size
from tests.fuzz.mutations import damaged_text

NOW = 1.8e9


@given(damaged_text(["1h30m", "1.5 hours", "1-12:30:00", "12:00:00", "2w 3d 250ms"]))
def test_lengths_of_time(text):
    with contextlib.suppress(BadRequest):
        assert 0 < parse_duration(text) <= LONGEST_S


@given(damaged_text(["20G", "1.5 GiB", "512mb"]))
def test_sizes(text):
    with contextlib.suppress(BadRequest):
        assert parse_size(text) >= 0


@given(
    damaged_text(
        ["fri 09:00", "tomorrow at 9am", "2027-03-28 02:30 Europe/Berlin", "9999-12-31T23:00:01.5-02:00", "+2h"]
    )
)
def test_moments_to_come(text):
    with contextlib.suppress(BadRequest):
        assert abs(parse_moment(text, NOW)) < 1e12


@given(
    damaged_text(["7d ago", "2024-03-01", "2024-03-01 14:00+02:00", "yesterday"]), damaged_text(["9999-12-31", "now"])
)
def test_periods(since, until):
    with contextlib.suppress(BadRequest):
        period = periods.read(argparse.Namespace(since=since, until=until, month=None))
        assert datetime.fromtimestamp(period[0]) and period[0] < period[1]


@given(damaged_text(["0-99", "1,3,8-20:2"]))
def test_members_of_a_sweep(text):
    with contextlib.suppress(BadRequest):
        numbers = members.numbers(text)
        assert 0 < len(numbers) <= members.MOST_MEMBERS
        assert members.numbers(members.spell(numbers)) == tuple(sorted(numbers))
