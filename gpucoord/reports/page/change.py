"""Comparing a report with the period before. Months differ in length, so only rates and shares are compared."""

from collections.abc import Callable
from typing import NamedTuple
from xml.etree.ElementTree import Element

from gpucoord.api.reports import Report
from gpucoord.reports import figures
from gpucoord.reports.figures import number, used_h
from gpucoord.reports.page import tables, words

LEAST_RECORDED = 0.5  # of the earlier period
SAME_LENGTH = 0.11  # February and March count as equally long.


class Measure(NamedTuple):
    label: str
    value_of: Callable[[Report], float | None]
    write: Callable[[float], str]
    write_change: Callable[[float, float], str]
    without_value: str = words.UNKNOWN


def is_comparable(earlier: Report) -> bool:
    return earlier["recorded_h"] >= LEAST_RECORDED * words.length_h(earlier)


def are_equally_long(report: Report, earlier: Report) -> bool:
    return abs(report["recorded_h"] - earlier["recorded_h"]) <= SAME_LENGTH * earlier["recorded_h"]


def _signed(difference: float, text: str) -> str:
    return ("+" if difference > 0 else "\N{MINUS SIGN}") + text if difference else "no change"


def _in_percent(before: float, now: float) -> str:
    if not before:
        return _signed(now, number(now))
    difference = round(100 * (now / before - 1))
    return _signed(difference, f"{abs(difference):,}%")


def _in_points(before: float, now: float) -> str:
    difference = round(100 * now) - round(100 * before)  # This is the difference of the figures as they are shown.
    return _signed(difference, words.many(abs(difference), "point").replace(" ", words.SPACE))


def _in_time(before: float, now: float) -> str:
    seconds = [round(hours * 3600) if hours < 1 / 60 else 60 * round(hours * 60) for hours in (before, now)]
    return _signed(seconds[1] - seconds[0], words.short_duration(abs(seconds[1] - seconds[0]) / 3600))


def _in_number(before: float, now: float) -> str:
    return _signed(now - before, f"{abs(now - before):.0f}")


def _a_day(report: Report, amount: float | None) -> float | None:
    return None if amount is None or not report["recorded_h"] else 24 * amount / report["recorded_h"]


MEASURES = (
    Measure("GPU-hours a day", lambda it: _a_day(it, used_h(it["total"])), number, _in_percent),
    Measure("Available time used", figures.used_of_available, figures.percent, _in_points),
    Measure("Held time busy", lambda it: figures.busy_of_held(it["total"]), figures.percent, _in_points),
    Measure("Mean wait", lambda it: it["total"]["mean_wait_h"], words.short_duration, _in_time, tables.NOTHING),
    Measure("Time short of GPUs", lambda it: it["outgrowing"]["contended"], figures.percent, _in_points),
    Measure("People", lambda it: it["outgrowing"]["users"], "{:.0f}".format, _in_number),
    Measure("Cost a day", lambda it: _a_day(it, it["total"]["cost"]), words.amount, _in_percent),
)


def comparison(report: Report, earlier: Report) -> Element:
    lines = []
    for measure in MEASURES:
        before, now = measure.value_of(earlier), measure.value_of(report)
        if before is not None or now is not None:
            shown = (measure.without_value if value is None else measure.write(value) for value in (before, now))
            change = tables.NOTHING if before is None or now is None else measure.write_change(before, now)
            lines.append(tables.row([measure.label], *shown, change))
    titles = ["", words.short_period(earlier, "Before"), words.short_period(report, "Now"), "Change"]
    return tables.table("plain", titles, lines)
