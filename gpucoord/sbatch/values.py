"""The values of sbatch's options, in Slurm's notation."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

from gpucoord.common.errors import BadRequest
from gpucoord.common.moments import parse_moment
from gpucoord.common.strings import excerpt
from gpucoord.common.units import MINUTE
from gpucoord.node_programs.common.files import MOST_SIGNAL
from gpucoord.node_programs.jobs import slurm_notation
from gpucoord.text.failures import SIGNALS

if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import BatchSignal

MIB_IN = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}
SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
NAMED_TIMES = {"midnight": "00:00", "elevenses": "11:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
SIGNAL_BEFORE_S = 60
PARTITION = "gpucoord"  # There is one queue.


def bad_value(name: str, text: str, examples: str) -> BadRequest:
    return BadRequest(f"--{name}={excerpt(text)} cannot be read: write it like {examples}")


def whole_number(name: str, text: str) -> int:
    if not re.fullmatch(r"\s*\+?[0-9]{1,6}", text) or not int(text):
        raise bad_value(name, text, f"--{name}=4")
    return int(text)


def time_limit_s(text: str) -> int | None:
    """Return None for no limit. A bare number is minutes, and Slurm rounds up to whole minutes."""
    try:
        return math.ceil(slurm_notation.read_time_limit(text) / MINUTE) * MINUTE or None
    except ValueError:
        raise bad_value("time", text, "30 (minutes), 12:00:00 or 2-12:00:00") from None


def begin_at(text: str, now: float) -> float:
    """Read a time such as `now+2hours`, `16:00`, `tomorrow` or `2027-03-01T09:00`."""
    text = NAMED_TIMES.get(text.lower(), text)
    if match := re.fullmatch(r"(?i)now(?:\+([0-9]{1,9}) *(?:(second|minute|hour|day|week)s?)?)?", text):
        return now + int(match[1] or 0) * SECONDS_IN[(match[2] or "second").lower()]
    try:
        return parse_moment(f"{text} 00:00" if re.fullmatch(r"(?i)[0-9-]{10}|today|tomorrow", text) else text, now)
    except BadRequest:
        raise bad_value("begin", text, "now+2hours, 16:00, tomorrow or 2027-03-01T09:00") from None


def memory_mib(name: str, text: str) -> int:
    match = re.fullmatch(r"(?i)([0-9]{1,12})(?:([KMGT])B?)?", text, re.ASCII)
    if not match:
        raise bad_value(name, text, "16G, or 500 for megabytes")
    return math.ceil(int(match[1]) * MIB_IN[(match[2] or "M").upper()])


def gpu_count(name: str, text: str) -> tuple[str | None, int]:
    """Read `2`, `a100:2` or `a100`, and return the type and the number."""
    match = re.fullmatch(r"(?:([\w.+-]+):)?([0-9]{1,6})|([\w.+-]*[A-Za-z][\w.+-]*)", text, re.ASCII)
    if not match:
        kind = "gpu:" if name == "gres" else ""
        raise bad_value(name, kind + text, f"{kind}2 or {kind}a100:2, with one type of GPU")
    return match[1] or match[3], int(match[2] or 1)


def node_range(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", text)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise bad_value("nodes", text, "2 or 2-4. To name nodes, use --nodelist")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def host_names(name: str, text: str) -> list[str]:
    """Expand a list such as `gpu[01-03,07],cpu1`."""
    try:
        return slurm_notation.host_names(text)
    except ValueError:
        raise bad_value(name, text, f"n1,n2 or n[1-4], with fewer nodes than {slurm_notation.MOST_HOSTS:,}") from None


def signal_number(text: str) -> int | None:
    """Return the number that `USR1`, `SIGUSR1` or `10` has on the nodes. It may differ from this machine's."""
    if text.isdecimal():
        return int(text) if len(text) < 3 and 0 < int(text) <= MOST_SIGNAL else None
    name = "SIG" + text.upper().removeprefix("SIG")
    return next((number for number, known in SIGNALS.items() if known == name), None)


def warning_signal(text: str) -> BatchSignal:
    match = re.fullmatch(r"(?i)(?:([RB]{1,2}):)?(?:SIG)?([A-Z0-9]{1,9})(?:@([0-9]{1,5}))?", text, re.ASCII)
    if not (match and (number := signal_number(match[2]))):
        raise bad_value("signal", text, "USR1@120, or B:USR1@120 for the script itself")
    return {
        "number": number,
        "before_s": int(match[3] or SIGNAL_BEFORE_S),
        "to_script": "B" in (match[1] or "").upper(),
    }
