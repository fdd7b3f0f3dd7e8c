"""The charts, as inline SVG. Widths are percentages and heights are pixels, so text has its full size on a phone."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element

from gpucoord.api.reports import Report, TimelineStep, Totals
from gpucoord.common.units import HOUR
from gpucoord.reports.figures import number, used_h
from gpucoord.reports.page import words
from gpucoord.reports.page.elements import across, element

# The keys are classes in the style sheet.
PARTS = {"busy": "Busy", "idle": "Held, but idle", "unknown": "Held, not measured", "unleased": "Without a lease"}
OTHER_MARKS = {"available": "Available", "gap": "No record"}
MOST_TIME_LABELS, MOST_TICKS = 6, 5
TOP, BELOW = 28, 42  # pixels for the title of each axis
BAR_HEIGHT = 12


class Column(NamedTuple):
    since: datetime
    parts: Mapping[str, float] | None  # None if nothing is known of that time
    tooltip: str
    limit: float = 0


def parts_of(figures: Totals | TimelineStep) -> dict[str, float]:
    busy, idle = figures["active_h"], figures["idle_h"]
    unknown = max(0, figures["held_h"] - busy - idle)
    return {"busy": busy, "idle": idle, "unknown": unknown, "unleased": figures["unleased_h"]}


def visible_parts(total: Totals) -> set[str]:
    """Return the parts that are large enough to be seen in a chart, and so need a place in its legend."""
    return {name for name, hours in parts_of(total).items() if hours > used_h(total) / 2000}


def use_over_time(report: Report) -> list[Element]:
    """A column is the mean number of GPUs, so that a day which is only partly on record does not look quiet."""
    columns = []
    for step in report["timeline"]:
        since, hours = words.local(step["since"]), step["recorded_h"]
        if not hours:
            columns.append(Column(since, None, "no record"))
            continue
        available = f" of {number(step['available_h'])} available" if step["available_h"] else ""
        parts = {name: value / hours for name, value in parts_of(step).items()}
        tooltip = f"{number(used_h(step))}{available} GPU-hours"
        columns.append(Column(since, parts, tooltip, step["available_h"] / hours))
    marks = visible_parts(report["total"]) | ({"gap"} if any(column.parts is None for column in columns) else set())
    marks |= {"available"} if any(column.limit for column in columns) else set()
    return [_columns(columns, f"GPUs in use, mean of each {_unit(columns)}", 170), legend(marks)]


def waits_over_time(report: Report) -> list[Element]:
    longest = max((step["mean_wait_h"] or 0 for step in report["timeline"]), default=0)
    unit, scale = ("hours", 1) if longest >= 2 else ("minutes", 60)
    columns = []
    for step in report["timeline"]:
        since = words.local(step["since"])
        if step["mean_wait_h"] is not None:
            tooltip = f"{words.many(step['starts'], 'request')}, {words.duration(step['mean_wait_h'])} on average"
            columns.append(Column(since, {"wait": step["mean_wait_h"] * scale}, tooltip))
        elif step["recorded_h"]:
            columns.append(Column(since, {}, "no request started"))
        else:
            columns.append(Column(since, None, "no record"))
    chart = _columns(columns, f"Mean wait in {unit}, for each {_unit(columns)}", 100)
    return [chart, legend({"gap"})] if any(column.parts is None for column in columns) else [chart]


def bar(parts: Mapping[str, float], full: float, height: int = BAR_HEIGHT) -> Element:
    """Return a stacked bar, in which `full` fills the width. Its figures stand beside it as text."""
    rectangles, left = [], 0.0
    for name, value in parts.items():
        if value > full / 10_000:
            rectangles.append(element(f"rect.{name}", x=across(left / full), width=across(value / full), height=height))
            left += value
    return element("svg.bar", *rectangles, width="100%", height=height, aria_hidden="true")


def swatch(name: str) -> Element:
    if name == "available":
        mark = element("line.available", x1=0, x2=12, y1=6, y2=6)
    else:
        mark = element(f"rect.{name}", width=12, height=12, rx=2)
    return element("svg.swatch", mark, width=12, height=12, aria_hidden="true")


def legend(marks: Iterable[str]) -> Element:
    shown = set(marks)
    items = (element("li", swatch(name), label) for name, label in (PARTS | OTHER_MARKS).items() if name in shown)
    return element("ul.legend", *items)


def _unit(columns: Sequence[Column]) -> str:
    pairs = pairwise(columns)
    days = max(((later.since - earlier.since).total_seconds() / HOUR / 24 for earlier, later in pairs), default=0)
    return "hour" if days < 0.1 else "day" if days < 2 else "week" if days < 8 else "four weeks"


def _ticks(highest: float) -> list[float]:
    """Return round values from 0 to at least `highest`."""
    highest = max(1, highest * 0.999)  # Sampling can put a full cluster a little above its number of GPUs.
    power = 10 ** math.floor(math.log10(highest / MOST_TICKS))
    step = next(power * factor for factor in (1, 2, 5, 10) if highest / (power * factor) <= MOST_TICKS)
    return [step * each for each in range(math.ceil(highest / step) + 1)]


def _columns(columns: Sequence[Column], title: str, height: int) -> Element:
    ticks = _ticks(max(max(column.limit, sum((column.parts or {}).values())) for column in columns))
    base, unit = TOP + height, _unit(columns)

    def y_of(value: float) -> float:
        return base - height * value / ticks[-1]

    marks = [element("text.axis-title.of-values", title, x=0, y=12)]
    for tick in ticks:
        marks.append(element("line.grid", x1=0, x2="100%", y1=y_of(tick), y2=y_of(tick)))
        marks.append(element("text.value", f"{round(tick, 6):,g}", x=-8, y=y_of(tick) + 4))
    for place, column in enumerate(columns):
        when = f"{words.day(column.since)}, {column.since:%H:%M}" if unit == "hour" else words.day(column.since)
        shapes = _shapes(column, place / len(columns), 1 / len(columns), y_of)
        marks.append(element("g", element("title", f"{when}: {column.tooltip}"), *shapes))
    marks.append(element("line.axis", x1=0, x2="100%", y1=base, y2=base))
    marks += _time_labels(columns, unit, base)
    axis = {"hour": "Time of day", "day": "Day"}.get(unit, f"First day of the {unit}")
    marks.append(element("text.axis-title.time", axis, x="50%", y=base + BELOW - 4))
    return element("div.chart", element("svg", *marks, width="100%", height=base + BELOW, role="img", aria_label=title))


def _shapes(column: Column, left: float, width: float, y_of: Callable[[float], float]) -> list[Element]:
    if column.parts is None:
        return [element("rect.gap", x=across(left), width=across(width), y=TOP, height=y_of(0) - TOP)]
    shapes, total, margin = [], 0.0, max(0.1 * width, (width - 0.12) / 2)
    x, inner = across(left + margin), across(width - 2 * margin)
    for name, value in column.parts.items():
        if y_of(0) - y_of(value) >= 0.01:
            total += value
            shapes.append(element(f"rect.{name}", x=x, width=inner, y=y_of(total), height=y_of(0) - y_of(value)))
    if column.limit:
        y = y_of(column.limit)
        shapes.append(element("line.available", x1=across(left), x2=across(left + width), y1=y, y2=y))
    return shapes


def _time_labels(columns: Sequence[Column], unit: str, base: int) -> list[Element]:
    """Only a few columns get a label, so that the labels do not touch on a phone."""
    every, labels = math.ceil(len(columns) / MOST_TIME_LABELS), []
    if unit == "day" and every > 4:
        every = 7 if len(columns) <= 7 * MOST_TIME_LABELS else 14
    is_long = (columns[-1].since - columns[0].since).days > 366
    for place in range(0, len(columns), every):
        since, x = columns[place].since, across((place + 0.5) / len(columns))
        text = f"{since:%H:%M}" if unit == "hour" else f"{since:%b ’%y}" if is_long else words.day(since)
        labels.append(element("line.axis", x1=x, x2=x, y1=base, y2=base + 4))
        labels.append(element("text.time", text, x=x, y=base + 19))
    return labels
