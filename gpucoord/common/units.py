"""Times and sizes as people write them."""

import re
from datetime import datetime

from gpucoord.common.errors import BadRequest

TYPE_CHECKING = False
if not TYPE_CHECKING:
    overload = staticmethod  # Any decorator will do at run time, and `typing` is slow to import.
else:
    from typing import overload

MINUTE, HOUR, DAY = 60, 3600, 86400
LONGEST_S = 3650 * DAY

_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}"
_SECONDS_IN = {
    spelling: seconds
    for seconds, spellings in [
        (7 * DAY, "w week weeks"),
        (DAY, "d day days"),
        (HOUR, "h hr hrs hour hours"),
        (MINUTE, "m min mins minute minutes"),
        (1, "s sec secs second seconds"),
        (0.001, "ms"),
    ]
    for spelling in spellings.split()
}
_MIB_IN = {"k": 2**-10, "m": 1, "g": 2**10, "t": 2**20}


def parse_duration(text: str) -> float:
    """Return the seconds in `90m`, `1h30m`, `1.5h`, `2 hours`, or Slurm's `12:00:00` and `1-12:00:00`."""
    spelled = text.strip().lower()
    if re.fullmatch(_NUMBER, spelled):
        raise BadRequest(f"the time {text!r} has no unit: write {spelled}s, {spelled}m or {spelled}h")
    if pair := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,2})", spelled):
        left, right = map(int, pair.groups())
        raise BadRequest(f"the time {text!r} is ambiguous: write {left}h{right}m or {left}m{right}s")
    seconds = _clock_style(spelled)
    if seconds is None:
        seconds = _unit_style(spelled)
    if seconds is None:
        raise BadRequest(f"{text!r} is not a time: write it like 90m, 2h, 1h30m, 2d or 12:00:00")
    if not 0 < seconds <= LONGEST_S:
        raise BadRequest(f"the time {text!r} is out of range: it must be more than zero and at most 3650d")
    return float(seconds)


def parse_duration_or_zero(text: str) -> float:
    return 0 if re.fullmatch(r"0[smhd]?", text) else parse_duration(text)


def _clock_style(text: str) -> float | None:
    # After a day count Slurm reads from the left, so `1-12` and `1-12:30` are not ambiguous.
    match = re.fullmatch(r"([0-9]{1,9})-([01]?[0-9]|2[0-3])(?::([0-5]?[0-9]))?(?::([0-5]?[0-9]))?", text)
    match = match or re.fullmatch(r"()([0-9]{1,9}):([0-5]?[0-9]):([0-5]?[0-9])", text)
    if not match:
        return None
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (DAY, HOUR, MINUTE, 1), strict=True))


def _unit_style(text: str) -> float | None:
    term = rf"({_NUMBER})\s*([a-z]+)\s*"
    if not re.fullmatch(f"(?:{term})+", text):
        return None
    total, previous = 0.0, float("inf")
    for number, spelling in re.findall(term, text):
        unit = _SECONDS_IN.get(spelling)
        if unit is None or unit >= previous:  # `1m30m` is a typing mistake, not a sum
            return None
        total, previous = total + float(number) * unit, unit
    return total


def format_duration(seconds: float) -> str:
    """Return the two largest units, in a spelling that `parse_duration` reads: `45s`, `1h30m`, `2d4h`."""
    whole = max(0, round(seconds))
    for big, big_name, small, small_name in ((DAY, "d", HOUR, "h"), (HOUR, "h", MINUTE, "m"), (MINUTE, "m", 1, "s")):
        if whole >= big:
            rest = whole % big // small
            return f"{whole // big}{big_name}" + (f"{rest}{small_name}" if rest else "")
    return f"{whole}s"


def rough(seconds: float) -> str:
    """Format a duration, rounded to whole minutes if it is a minute or longer."""
    return format_duration(seconds if seconds < MINUTE else round(seconds / MINUTE) * MINUTE)


@overload
def iso(moment: float) -> str: ...
@overload
def iso(moment: None) -> None: ...
def iso(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment).astimezone().isoformat(timespec="milliseconds")


def format_moment(moment: float) -> str:
    return datetime.fromtimestamp(moment).astimezone().strftime("%a %b %d %H:%M %Z")


def parse_size(text: str) -> int:
    """Return the MiB in `512M`, `20G`, `20GB` or `20GiB`. All units are binary, as in nvidia-smi."""
    spelled = text.strip().lower()
    if re.fullmatch(_NUMBER, spelled):
        raise BadRequest(f"the size {text!r} has no unit: write {spelled}M or {spelled}G")
    match = re.fullmatch(rf"({_NUMBER})\s*([kmgt])(?:i?b|i)?", spelled)
    if not match:
        raise BadRequest(f"{text!r} is not a size: write it like 512M, 20G or 20GiB")
    return round(float(match[1]) * _MIB_IN[match[2]])


def format_size(mib: int) -> str:
    return f"{mib}M" if mib < 1024 else f"{mib / 1024:.1f}".removesuffix(".0") + "G"


def format_bytes(size: int) -> str:
    return f"{-(-size // 1024)}K" if size < 2**20 else format_size(round(size / 2**20))
