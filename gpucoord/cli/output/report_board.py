"""The tables and charts that `gpu report` prints."""

from datetime import datetime
from typing import cast

from gpucoord.api.reports import FullReport, OneMoreNode, Report, ReportRow, TimelineStep, Totals
from gpucoord.cli.output.terminal import Cell, clip, paint, screen_size, table, wrap
from gpucoord.common.strings import commas, count
from gpucoord.common.units import DAY, HOUR, format_duration, rough
from gpucoord.model.use.usage import NO_PROJECT
from gpucoord.reports import figures
from gpucoord.text import describe

PARTS = {"active_h": ("█", "green"), "idle_h": ("▒", "yellow"), "unknown_h": ("?", "dim"), "unleased_h": ("░", "cyan")}
HOURS = {"held_h": "HELD", "active_h": "ACTIVE", "idle_h": "IDLE", "unknown_h": "UNKNOWN", "unleased_h": "UNLEASED"}
LEVELS = " ▁▂▃▄▅▆▇█"
CHART_ROWS, LONGEST_BAR, PROJECTS_NAMED = 4, 50, 5


def draw(report: FullReport) -> list[str]:
    period = " to ".join(describe.local_time(edge, "%a %b %d %H:%M") for edge in (report["since"], report["until"]))
    lines = [paint(f"GPU-hours, {period}", "bold"), ""]
    if not (report["total"]["held_h"] or report["total"]["unleased_h"]):
        return [*lines, *wrap(" ".join(["No GPU was held or used in this period.", *_without_a_start(report)]), "")]
    lines += [*_table(report), "", *_bars(report["rows"]), *_chart(report["timeline"]), "", *_facts(report)]
    lines += _projects(report)
    if report["right_sizing"]:
        lines += ["", paint("Right-sizing", "bold")]
        for tip in report["right_sizing"]:
            lines += wrap(f"{tip['user']}'s {tip['name']} {tip['advice']}", "  ")
    advice = [*report["outgrowing"]["text"], *_what_if(report["one_more_node"])]
    return [*lines, "", paint("Is this still enough?", "bold"), *(line for text in advice for line in wrap(text, "  "))]


def _name(row: ReportRow) -> str:
    return clip(row["name"].removeprefix("NVIDIA "), 16)


def _figure(row: Totals, key: str) -> float:
    return cast(float | None, row.get(key)) or 0


def _number(value: float | None) -> str:
    return figures.number(value) if value else "-"


def _wait(hours: float | None) -> str:
    return "-" if hours is None else rough(hours * HOUR)


def _table(report: Report) -> list[str]:
    total = report["total"]
    has_unknown = total["unknown_h"] > total["held_h"] / 200
    shown = {key: title for key, title in HOURS.items() if key != "unknown_h" or has_unknown}
    more = {"energy_kwh": "KWH"} | ({"cost": f"COST {report['currency']}".strip()} if total["cost"] is not None else {})
    titles = (report["by"].upper(), *shown.values(), "WAIT", *more.values())
    rows: list[list[Cell]] = [[(title, "dim") for title in titles]]
    for name, row in (*((_name(each), each) for each in report["rows"]), ("total", total)):
        hours, rest = ([_number(_figure(row, key)) for key in keys] for keys in (shown, more))
        rows.append([name, *hours, _wait(row["mean_wait_h"]), *rest])
    return table(rows, "." + ">" * 8)


def _bars(rows: list[ReportRow]) -> list[str]:
    most = max(row["held_h"] + row["unleased_h"] for row in rows) or 1
    scale = min(LONGEST_BAR, screen_size(80).columns - 20) / most
    names = table([[_name(row), "│"] for row in rows])
    lines = [
        name + "".join(paint(mark * round(_figure(row, key) * scale), style) for key, (mark, style) in PARTS.items())
        for name, row in zip(names, rows, strict=True)
    ]
    return [*lines, "  ".join(f"{paint(mark, style)} {key.removesuffix('_h')}" for key, (mark, style) in PARTS.items())]


def _chart(steps: list[TimelineStep]) -> list[str]:
    used = [step["held_h"] + step["unleased_h"] for step in steps]
    if len(steps) < 3:
        return []
    first, second = (datetime.fromisoformat(step["since"]).timestamp() for step in steps[1:3])
    days = round((second - first) / DAY)
    unit = {0: "an hour", 1: "a day", 7: "a week"}.get(days, f"in {days} days")
    wide = max(1, min(4, (screen_size(80).columns - 10) // len(steps)))
    lines = ["", paint(f"GPU-hours held or used {unit}", "bold")]
    for row in reversed(range(CHART_ROWS)):
        levels = (max(0, min(8, round(each / max(used) * CHART_ROWS * 8) - row * 8)) for each in used)
        scale = _number(max(used)) if row == CHART_ROWS - 1 else ""
        lines.append(f"{scale:>7} │" + paint("".join(LEVELS[level] * wide for level in levels), "green"))
    left, right = (describe.local_time(step["since"], "%b %d" if days else "%H:%M") for step in (steps[0], steps[-1]))
    return [*lines, paint(f"{'':9}{left} {right:>{max(0, len(steps) * wide - len(left) - 1)}}", "dim")]


def _facts(report: Report) -> list[str]:
    total, facts = report["total"], []
    if (active := figures.busy_of_available(report)) is not None:
        seen = _number(report["available_h"])
        facts.append(f"Of {seen} GPU-hours seen, {figures.percent(active)} were leased and active.")
    if total["starts"]:
        waits = f"{_wait(total['mean_wait_h'])} on average, and {_wait(total['max_wait_h'])} at most"
        facts.append(f"{count(total['starts'], 'lease')} started, after waiting {waits}.")
    facts += _without_a_start(report)
    short = _wait(report["contended_h"])
    facts.append(f"GPUs were short for {short}." if report["contended_h"] else "GPUs were never short.")
    if report["trespasses"]:
        facts.append(f"Trespasses: {report['trespasses']}.")
    if _figure(total, "energy_kwh") > 1.01 * sum(_figure(row, "energy_kwh") for row in report["rows"]):
        facts.append("The total kWh includes GPUs that nobody used.")
    if report["unpriced_h"]:
        facts.append(f"The cost leaves out {_number(report['unpriced_h'])} GPU-hours, whose model has no price.")
    return wrap(" ".join(facts), "")


def _projects(report: Report) -> list[str]:
    rows = [row for row in report["rows_by"]["project"] if figures.used_h(row)]
    if report["by"] == "project" or all(row["name"] == NO_PROJECT for row in rows):
        return []
    most = commas(f"{clip(row['name'], 24)} {_number(figures.used_h(row))}" for row in rows[:PROJECTS_NAMED])
    rest = f", and {len(rows) - PROJECTS_NAMED} more (see --by project)" if len(rows) > PROJECTS_NAMED else ""
    return wrap(f"GPU-hours by project: {most}{rest}.", "")


def _without_a_start(report: Report) -> list[str]:
    total, facts = report["total"], []
    if total["gave_up"]:
        longest = format_duration((total["max_gave_up_wait_h"] or 0) * HOUR)
        facts.append(f"{count(total['gave_up'], 'request')} gave up without starting, after {longest} at most.")
    if waiting := report["still_waiting"]:
        longest = format_duration(waiting["max_wait_h"] * HOUR)
        facts.append(f"Still waiting: {count(waiting['requests'], 'request')}, for {longest} at most.")
    return facts


def _what_if(found: OneMoreNode | None) -> list[str]:
    if not found:
        return []
    before, after = _wait(found["mean_wait_h"]), _wait(found["mean_wait_with_h"])
    leases = count(found["jobs"], "lease")
    replay = f"In a replay of the period's last {leases}, one more node of {found['gpus']} GPUs"
    return [f"{replay} takes the mean wait from {before} to {after}. `gpu simulate --add-nodes 1` replays them all."]
