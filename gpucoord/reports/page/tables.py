"""The tables: hours by person, group or project, busy against held, and the replay with one more node."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from gpucoord.api.reports import OneMoreNode, Report, ReportRow, Totals
from gpucoord.model.use.usage import NO_GROUP, NO_PROJECT, UNKNOWN
from gpucoord.reports import figures
from gpucoord.reports.figures import number, percent, used_h
from gpucoord.reports.page import charts, words
from gpucoord.reports.page.elements import Content, element, user_text

UNNAMED = (NO_GROUP, NO_PROJECT, UNKNOWN)
SHORT_NAME = 15  # On a phone, a longer name gets a line of its own.
NOTHING = "\N{EN DASH}"  # There is nothing to measure, which is not the same as unknown.


def table(kind: str, titles: Sequence[Element | str], rows: Iterable[Element]) -> Element:
    cells = (title if isinstance(title, Element) else element("th", title, scope="col") for title in titles)
    return element(f"table.{kind}", element("thead", element("tr", *cells)), element("tbody", *rows))


def row(name: Sequence[Content], *cells: Element | str, kind: str = "tr") -> Element:
    made = (cell if isinstance(cell, Element) else element("td", cell) for cell in cells)
    return element(kind, element("th", *name, scope="row"), *made)


def busy_share(totals: Totals) -> str:
    return words.share(figures.busy_of_held(totals)) if totals["held_h"] else NOTHING


def hours_table(report: Report, rows: Sequence[ReportRow], title: str, most: int) -> Element:
    """The smallest rows are joined if there are more than `most`. What belongs to no group or project comes last."""
    named, rest = ([each for each in rows if (each["name"] in UNNAMED) is wanted] for wanted in (False, True))
    if len(named) > most:
        named = [*named[: most - 1], _together(named[most - 1 :])]
    rows = [*named, *rest]
    total, longest = report["total"], max(map(used_h, rows))
    has_cost = total["cost"] is not None

    def line(each: ReportRow, bar: Element | None, kind: str = "tr") -> Element:
        cells: list[Element | str] = [
            element("td.plot", bar),
            number(used_h(each)),
            element("td.wide", percent(used_h(each) / used_h(total))),
            busy_share(each),
            NOTHING if each["mean_wait_h"] is None else words.short_duration(each["mean_wait_h"]),
        ]
        if has_cost:
            cells.append(words.UNKNOWN if each["cost"] is None else words.amount(each["cost"]))
        return row([user_text(each["name"])], *cells, kind=kind + ".long" * (len(each["name"]) > SHORT_NAME))

    lines = [line(each, charts.bar(charts.parts_of(each), longest)) for each in rows]
    lines.append(line(ReportRow(name="Total", **total), None, "tr.total"))
    titles: list[Element | str] = [title, element("th.plot"), "GPU-hours", element("th.wide", "Share", scope="col")]
    titles += ["Busy", "Mean wait", *([f"Cost {report['currency']}".strip()] if has_cost else [])]
    return table("hours.with-cost" if has_cost else "hours", titles, lines)


def _together(rows: Sequence[ReportRow]) -> ReportRow:
    """Return one row in place of many. It has only the figures that the table shows."""
    joined = rows[0].copy()
    joined["name"], joined["starts"] = f"{len(rows):,} others", sum(each["starts"] for each in rows)
    for key in ("held_h", "active_h", "idle_h", "unknown_h", "unleased_h"):
        joined[key] = sum(each[key] for each in rows)
    waited = sum((each["mean_wait_h"] or 0) * each["starts"] for each in rows)
    joined["mean_wait_h"] = waited / joined["starts"] if joined["starts"] else None
    costs = [each["cost"] for each in rows if each["cost"] is not None]
    joined["cost"] = sum(costs) if costs else None
    return joined


def busy_table(report: Report) -> list[Element]:
    total, parts = report["total"], charts.parts_of(report["total"])
    is_unmeasured = total["held_h"] and not (parts["busy"] or parts["idle"])
    lines = []
    for name, hours in parts.items():
        label: list[Content] = [charts.swatch(name), charts.PARTS[name]]
        if name in ("busy", "idle") and is_unmeasured:
            lines.append(row(label, words.UNKNOWN))
        elif hours >= min(0.005, used_h(total) / 2000) or name in ("busy", "idle"):
            lines.append(row(label, number(hours)))
    lines.append(row(["Total"], number(used_h(total)), kind="tr.total"))
    return [charts.bar(parts, used_h(total), 22), table("plain", ["", "GPU-hours"], lines)]


def replay_table(replay: OneMoreNode) -> Element:
    cases = [
        ("Current nodes", "wait", replay["mean_wait_h"], replay["max_wait_h"]),
        (
            words.many(replay["gpus"], "more GPU"),
            "busy",
            replay["mean_wait_with_h"],
            replay["max_wait_with_h"],
        ),
    ]
    full = max(mean for _, _, mean, _ in cases)
    lines = (
        row(
            [name],
            element("td.plot", charts.bar({mark: mean}, full)),
            words.short_duration(mean),
            words.short_duration(longest),
        )
        for name, mark, mean, longest in cases
    )
    return table("replay", ["In the replay", element("th.plot"), "Mean wait", "Longest wait"], lines)
