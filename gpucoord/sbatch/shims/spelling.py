"""How Slurm's commands write times and sizes."""

import os
import re
from collections.abc import Mapping
from datetime import datetime, timedelta

from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import excerpt
from gpucoord.node_programs.jobs.slurm_notation import long_span
from gpucoord.sbatch import values


def moment(at: float | None, unknown: str) -> str:
    if at is None:
        return unknown
    chosen = os.environ.get("SLURM_TIME_FORMAT", "")
    return datetime.fromtimestamp(at).strftime(chosen if "%" in chosen else "%Y-%m-%dT%H:%M:%S")


def read_moment(text: str, now: float) -> float:
    """Read `2026-03-01T12:00`, `03/01`, `12:00`, `today` or `now-2days`."""
    word, today = text.lower(), datetime.fromtimestamp(now).replace(hour=0, minute=0, second=0, microsecond=0)
    if match := re.fullmatch(r"now(?:([+-][0-9]{1,9})(second|minute|hour|day|week)?s?)?", word):
        return now + int(match[1] or 0) * values.SECONDS_IN[match[2] or "second"]
    if (hours := {"today": 0, "midnight": 0, "noon": 12, "tomorrow": 24}.get(word)) is not None:
        return (today + timedelta(hours=hours)).timestamp()
    if re.fullmatch(r"[0-9]{1,2}(:[0-9]{2}){1,2}", word):
        word = f"{today:%Y-%m-%d}t{word.zfill(5 if word.count(':') == 1 else 8)}"
    elif match := re.fullmatch(r"([0-9]{2})[/.]?([0-9]{2})(?:[/.]?([0-9]{2}))?(?:-([0-9]{2}:[0-9:]+))?", word):
        word = f"{f'20{match[3]}' if match[3] else today.year}-{match[1]}-{match[2]}t{match[4] or '00:00'}"
    try:
        return datetime.fromisoformat(word.upper()).timestamp()
    except (ValueError, OverflowError):
        raise BadRequest(f"Invalid time specification {excerpt(text)!r}: write 2026-03-01T12:00 or now-2days") from None


def short_span(seconds: float | None) -> str:
    """Return a length of time as `squeue` writes it: `1:30`, `1:00:00` or `2-00:00:00`."""
    return re.sub(r"^(00:0?|0)(?=[0-9]+:)", "", long_span(seconds))


def size(mib: int) -> str:
    return f"{mib // 1024}G" if mib and not mib % 1024 else f"{mib}M"


def tres(amounts: Mapping[str, object]) -> str:
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)
