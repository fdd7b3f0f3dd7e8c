"""Periods, waits and money, written for somebody who has never used gpucoord."""

import re
from datetime import datetime, timedelta

from gpucoord.api.reports import Report
from gpucoord.common.units import HOUR, rough
from gpucoord.reports.figures import number, percent

UNKNOWN = "unknown"
SPACE = "\N{NO-BREAK SPACE}"
UNITS = {"d": "d", "h": "h", "m": "min", "s": "s"}


def local(moment: str) -> datetime:
    return datetime.fromisoformat(moment).astimezone()


def length_h(report: Report) -> float:
    return (local(report["until"]) - local(report["since"])).total_seconds() / HOUR


def day(moment: datetime) -> str:
    return f"{moment.day}{SPACE}{moment:%b}"


def month_of(report: Report) -> datetime | None:
    """Return the first day of the month that the report covers exactly, or None for any other period."""
    since, until = local(report["since"]), local(report["until"])
    are_firsts = all(f"{edge:%d %H:%M}" == "01 00:00" for edge in (since, until))
    return since if are_firsts and 27 <= (until - since).days <= 31 else None


def period(report: Report) -> str:
    since, until = local(report["since"]), local(report["until"])
    if month := month_of(report):
        return f"{month:%B %Y}"
    if until - since < timedelta(days=2):
        last = f"{until:%H:%M}" if until.date() == since.date() else f"{day(until)}, {until:%H:%M}"
        return f"{day(since)} {since.year}, {since:%H:%M} to {last}"
    until -= timedelta(seconds=1)  # A period that ends at midnight has nothing of the next day.
    return f"{day(since)}{'' if since.year == until.year else f' {since.year}'} to {day(until)} {until.year}"


def short_period(report: Report, otherwise: str) -> str:
    return f"{month:%B}" if (month := month_of(report)) else otherwise


def duration(hours: float) -> str:
    """Return what the text report has, with spaces: "1 h 30 min" for 1h30m."""
    return SPACE.join(f"{size}{SPACE}{UNITS[unit]}" for size, unit in re.findall(r"(\d+)(\w)", rough(hours * HOUR)))


def short_duration(hours: float) -> str:
    """Return "1h 30m", for a table's narrow column."""
    return SPACE.join(re.findall(r"\d+\w", rough(hours * HOUR)))


def amount(cost: float) -> str:
    return f"{cost:.2f}" if 0.005 <= cost < 99.95 else number(cost)


def share(part: float | None) -> str:
    return UNKNOWN if part is None else percent(part)


def money(cost: float, currency: str) -> str:
    is_sign = len(currency) == 1 and not currency.isalnum()
    return f"{currency}{amount(cost)}" if is_sign else f"{amount(cost)}{SPACE}{currency}".strip()


def many(size: int, one: str, several: str | None = None) -> str:
    return f"{size:,} {one if size == 1 else several or one + 's'}"
