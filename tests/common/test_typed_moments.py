"""Reading a moment that somebody typed, as in --at."""

import os
import subprocess
import sys
from datetime import datetime

import pytest

from gpucoord.common.errors import BadRequest
from gpucoord.common.moments import parse_end, parse_moment

SATURDAY = datetime.fromisoformat("2027-03-27T12:00+01:00").timestamp()  # Berlin's clocks go forward that night


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fri 09:00 Europe/Berlin", "2027-04-02T09:00+02:00"),
        ("Tomorrow 9am Europe/Berlin", "2027-03-28T09:00+02:00"),
        ("sat 11:00 Europe/Berlin", "2027-04-03T11:00+02:00"),
        ("saturday 12:30 pm Europe/Berlin", "2027-03-27T12:30+01:00"),
        ("10:00 UTC", "2027-03-28T10:00Z"),
        ("sun 08:00 Pacific/Kiritimati", "2027-03-28T08:00+14:00"),
        ("2027-10-31T02:30:00+01:00", "2027-10-31T01:30Z"),
        ("2027-04-01 12am -0330", "2027-04-01T03:30Z"),
        ("+1d", "2027-03-28T13:00+02:00"),
    ],
)
def test_moments(text, expected):
    assert parse_moment(text, SATURDAY) == datetime.fromisoformat(expected).timestamp()


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("2027-03-28 02:30 Europe/Berlin", "clocks go forward"),
        ("2027-10-31 02:30 Europe/Berlin", r'"2027-10-31 02:30\+02:00" or "2027-10-31 02:30\+01:00"'),
        ("fri 09:00 EST", "Europe/Berlin"),
        *((text, "write it like") for text in ("fri", "9", "25:00", "2027-02-30 09:00", "13pm", "soon 09:00", "")),
    ],
)
def test_a_moment_that_is_unclear_is_refused(text, advice):
    with pytest.raises(BadRequest, match=advice):
        parse_moment(text, SATURDAY)


def test_an_end_may_be_a_length_with_no_plus():
    assert {parse_end(text, SATURDAY) for text in ("2d", "+2d", "in 2 days", "48 hours")} == {SATURDAY + 2 * 86400}
    assert parse_end("12:30:00 UTC", SATURDAY) == parse_end("12:30:00Z", SATURDAY) == SATURDAY + 5400
    assert parse_end("18:00:00", SATURDAY) == parse_end("6 pm", SATURDAY) == parse_moment("18:00", SATURDAY)
    with pytest.raises(BadRequest, match="write it like"):
        parse_end("2", SATURDAY)


def test_a_moment_with_no_zone_is_in_this_machines():
    code = f"from gpucoord.common.moments import parse_moment; print(parse_moment('sun 09:00', {SATURDAY}))"
    env = os.environ | {"TZ": "CET-1CEST,M3.5.0,M10.5.0/3"}
    assert float(subprocess.check_output([sys.executable, "-c", code], env=env)) == SATURDAY + 20 * 3600
