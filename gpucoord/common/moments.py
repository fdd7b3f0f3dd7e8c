"""Moments as people write them: `fri 09:00`, `tomorrow 9am`, `2027-03-01 14:00 Europe/Berlin`, `+2h`."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from gpucoord.common.errors import BadRequest
from gpucoord.common.units import parse_duration

WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
SPELLING = re.compile(
    r"(?:(?P<day>[0-9]{4}-[0-9]{2}-[0-9]{2})(?:t|,? +)|(?P<word>[a-z]+),? +)?(?:at +)?"
    r"(?P<hour>[0-9]{1,2})(?::(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2})(?:\.[0-9]+)?)?)? *(?P<half>[ap]m\b)?"
    r" *(?P<zone>[a-z][\w/+-]*|[+-][0-9]{2}(?::?[0-9]{2})?)?",
    re.IGNORECASE | re.ASCII,
)


def parse_moment(text: str, now: float) -> float:
    """Return a Unix time. With no date it is the next such time, and with no zone it is in this machine's zone."""
    if relative := re.fullmatch(r"(?:\+|in +)(.*)", text.strip(), re.IGNORECASE):
        return now + parse_duration(relative[1])
    found = SPELLING.fullmatch(text.strip())
    try:
        if not found or not (found["minute"] or found["half"]):
            raise ValueError
        zone, clock = _zone(found["zone"]), _clock(found)
        days = _days(found["day"], (found["word"] or "").lower(), datetime.fromtimestamp(now, zone).date())
        walls = [datetime.combine(day, clock, zone) for day in days]
        wall = next((wall for wall in walls if wall.replace(fold=1).timestamp() > now), walls[-1])
        return _instant(wall, text)
    except (ValueError, OverflowError):
        raise BadRequest(
            f'{text!r} is not a day and time: write it like "fri 09:00", "tomorrow 9am", "2027-03-01 14:00" or +2h'
        ) from None


def parse_end(text: str, start: float) -> float:
    """Return the end of something that begins at `start`. It is a moment, or a length such as `2d` with no plus."""
    is_length = re.fullmatch(r"([0-9.]+ *(?![ap]m)[a-z]+ *)+", text.strip(), re.IGNORECASE)
    return parse_moment(f"+{text}" if is_length else text, start)


def _zone(name: str | None) -> tzinfo | None:
    if name is None:
        return None
    if name.upper() in ("Z", "UTC", "GMT"):
        return UTC
    if name[0] in "+-":
        digits = name[1:].replace(":", "")
        return timezone(int(name[0] + "1") * timedelta(hours=int(digits[:2]), minutes=int(digits[2:] or 0)))
    try:
        if "/" in name:  # a zone such as EST has no summer time, which is not what people mean by it
            return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        pass
    raise BadRequest(f"{name!r} is not a time zone: put the day first, and a zone like Europe/Berlin or +02:00 last")


def _clock(found: re.Match[str]) -> time:
    hour = int(found["hour"])
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + 12 * (found["half"].lower() == "pm")
    return time(hour, int(found["minute"] or 0), int(found["second"] or 0))


def _days(day: str | None, word: str, today: date) -> list[date]:
    """Return the days that may be meant, soonest first."""
    if day:
        return [date.fromisoformat(day)]
    offsets = {"": [0, 1], "today": [0], "tomorrow": [1]}.get(word)
    if offsets is None:
        [weekday] = [number for number, name in enumerate(WEEKDAYS) if len(word) >= 3 and name.startswith(word)]
        offsets = [(weekday - today.weekday()) % 7 + weeks * 7 for weeks in (0, 1)]
    return [today + timedelta(days=offset) for offset in offsets]


def _instant(wall: datetime, text: str) -> float:
    first, second = wall.timestamp(), wall.replace(fold=1).timestamp()
    if first > second:
        raise BadRequest(f"there is no {text!r}, because the clocks go forward then: choose another time")
    if first < second:
        both = (datetime.fromtimestamp(each, UTC).astimezone(wall.tzinfo) for each in (first, second))
        spellings = " or ".join(f'"{each.isoformat(" ", "minutes")}"' for each in both)
        raise BadRequest(f"{text!r} comes twice, because the clocks go back then: write {spellings}")
    return first
