"""The whole page. It leads with the answers, and each section after them gives the evidence for one."""

from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from gpucoord import __version__
from gpucoord.api.reports import FullReport, Report, ReportRow
from gpucoord.model.use.usage import NO_GROUP, NO_PROJECT
from gpucoord.reports import figures
from gpucoord.reports.figures import number, percent, used_h
from gpucoord.reports.page import answers, change, charts, tables, words
from gpucoord.reports.page.elements import Content, element
from gpucoord.reports.page.words import duration, many
from gpucoord.reports.summary import NEARLY_ALL, OF_PEOPLE

LOADS_NOTHING = "default-src 'none'; style-src 'unsafe-inline'"
ROW_TITLES = {"user": "Person", "group": "Group", "project": "Project", "node": "Node", "model": "Model"}
CHANGE = "Change since the period before"
MOST_PEOPLE, MOST_OTHER_ROWS = 25, 12
TERMS = {
    "GPU-hour": "One GPU for one hour.",
    "Available": "The GPU worked, and gpucoord could see it.",
    "Held": "Somebody had a lease on the GPU, so nobody else could use it.",
    "Busy": "A held GPU was computing when it was measured.",
    "Without a lease": "Work that was started outside the queue. It counts as use.",
    "Short": "At least one request was waiting for GPUs.",
}


def render(report: FullReport, earlier: Report | None, now: float) -> str:
    """`earlier` is the report for the period before."""
    earlier = earlier if earlier and change.is_comparable(earlier) else None
    style = Element("style")
    style.text = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=LOADS_NOTHING),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", f"GPU report, {words.period(report)}"),
        style,
    )
    sections = _sections(report, earlier) if used_h(report["total"]) else _without_use(report, earlier)
    body = element("body", element("main", _header(report), *sections, _footer(report, now)))
    return f"<!DOCTYPE html>\n{tostring(element('html', head, body, lang='en'), 'unicode', method='html')}\n"


def _header(report: Report) -> Element:
    about = f"The cluster now has {many(gpus, 'GPU')}." if (gpus := report["outgrowing"]["gpus"]) else ""
    if 0 < report["recorded_h"] < words.length_h(report) * NEARLY_ALL:
        about += f" Only {duration(report['recorded_h'])} of this period is on record, and the rest is unknown."
    return element("header", element("p.kind", "GPU report"), element("h1", words.period(report)), _note(about.strip()))


def _section(title: str, *contents: Content) -> Element:
    return element("section", element("h2", title), *contents)


def _note(text: str) -> Element | None:
    return element("p.note", text) if text else None


def _without_use(report: Report, earlier: Report | None) -> Iterator[Element]:
    if report["available_h"]:
        verdict = "No GPU was held or used in this period."
        details = f" {number(report['available_h'])} GPU-hours were available."
    else:
        verdict = "There is no record of this period."
        details = " gpucoord did not see the GPUs then, so their use is unknown."
    yield element("p.empty", element("strong", verdict), details, answers.without_a_start(report))
    if report["available_h"] and earlier:
        yield _change(report, earlier)


def _sections(report: FullReport, earlier: Report | None) -> Iterator[Element]:
    lines = (
        element("div", element("dt", each.question), element("dd", element("strong", each.verdict), " ", *each.details))
        for each in answers.answers(report)
    )
    yield element("dl.answers", *lines)
    yield _key_figures(report, earlier)
    yield _section("Use over time", *charts.use_over_time(report))
    yield element("div.pair", _busy(report), _change(report, earlier))
    yield _cost(report)
    yield from _hours(report)
    yield _waits(report)
    yield _one_more_node(report)


def _key_figures(report: Report, earlier: Report | None) -> Element:
    def tile(label: str, write: Callable[[Report], str], is_a_sum: bool = False) -> Element:
        before = None
        if earlier and (not is_a_sum or change.are_equally_long(report, earlier)):
            before = element("span.before", f"{words.short_period(earlier, 'Before')}: {write(earlier)}")
        return element("li", element("strong", write(report)), element("span", label), before)

    def wait(it: Report) -> str:
        return tables.NOTHING if (hours := it["total"]["mean_wait_h"]) is None else duration(hours)

    def cost(it: Report) -> str:
        return words.UNKNOWN if (amount := it["total"]["cost"]) is None else words.money(amount, it["currency"])

    has_cost = report["total"]["cost"] is not None
    return element(
        "ul.figures",
        tile("of available time used", lambda it: words.share(figures.used_of_available(it))),
        tile("of held time busy", lambda it: tables.busy_share(it["total"])),
        tile("mean wait", wait),
        tile("cost", cost, True) if has_cost else tile("GPU-hours", lambda it: number(used_h(it["total"])), True),
    )


def _hours(report: Report) -> Iterator[Element]:
    tables_by: dict[str, list[ReportRow]] = {by: report["rows_by"][by] for by in OF_PEOPLE}
    for by, all_rows in (tables_by | {report["by"]: report["rows"]}).items():
        rows = [row for row in all_rows if used_h(row)]
        if by != "user" and {row["name"] for row in rows} <= {NO_GROUP, NO_PROJECT}:
            continue
        is_counted_twice = sum(map(used_h, rows)) > used_h(report["total"]) * 1.0001 + 0.001
        yield _section(
            f"Hours by {ROW_TITLES[by].lower()}",
            tables.hours_table(report, rows, ROW_TITLES[by], MOST_PEOPLE if by == "user" else MOST_OTHER_ROWS),
            charts.legend(charts.visible_parts(report["total"])) if by == "user" else None,
            _note("A person in two groups counts in both, and once in the total." if is_counted_twice else ""),
        )


def _busy(report: Report) -> Element:
    total, text = report["total"], f"People held {number(report['total']['held_h'])} GPU-hours."
    if (busy := figures.busy_of_held(total)) is not None:
        which = "those that were measured" if "unknown" in charts.visible_parts(total) else "those"
        text += f" Of {which}, {percent(busy)} were busy."
        if (part := figures.busy_of_available(report)) is not None:
            text += f" That is {percent(part)} of the available hours."
    elif total["held_h"]:
        text += " Too few were measured to say which part was busy."
    return _section("Busy against held", element("p", text), *tables.busy_table(report))


def _change(report: Report, earlier: Report | None) -> Element:
    if not earlier:
        return _section(CHANGE, element("p", "That period has too few records for a comparison."))
    text = f"That period is {words.period(earlier)}."
    if earlier["recorded_h"] < NEARLY_ALL * words.length_h(earlier):
        text += f" Only {duration(earlier['recorded_h'])} of it is on record."
    return _section(CHANGE, element("p", text), change.comparison(report, earlier))


def _waits(report: Report) -> Element:
    total = report["total"]
    text = "No request started."
    if total["mean_wait_h"] is not None:
        waits = f"{duration(total['mean_wait_h'])} on average, and {duration(total['max_wait_h'] or 0)} at most"
        how = f"after waiting {waits}" if (total["max_wait_h"] or 0) >= answers.AT_ONCE_H else "with no wait"
        text = f"{many(total['starts'], 'request')} started, {how}."
    text += answers.without_a_start(report)
    short = report["contended_h"]
    text += f" GPUs were short for {duration(short)} in all." if short else " GPUs were never short."
    is_worth_a_chart = any((step["mean_wait_h"] or 0) >= answers.NO_WAIT_H for step in report["timeline"])
    return _section("Waits", element("p", text), *(charts.waits_over_time(report) if is_worth_a_chart else ()))


def _one_more_node(report: FullReport) -> Element:
    title = "What one more node would have done"
    if not (replay := report["one_more_node"]):
        why = "Nothing: GPUs were never short."
        if report["contended_h"]:
            why = "That is unknown, because no request that could be replayed has ended in this period."
        return _section(title, element("p", why))
    text = f"The last {many(replay['jobs'], 'request')} that ended in this period went through a simulated queue: "
    text += f"on today's nodes, and with one more node of {many(replay['gpus'], 'GPU')}."
    limits = "A replay leaves out bookings and work without a lease, so its waits differ from the real ones. "
    limits += "People also ask for more when waits are shorter."
    return _section(title, element("p", text), tables.replay_table(replay), _note(limits))


def _cost(report: Report) -> Element:
    total, currency = report["total"], report["currency"]
    if (cost := total["cost"]) is None:
        text = "The cost is unknown, because gpucoord's config has no price for this use."
    else:
        each = words.money(cost / used_h(total), currency)
        text = f"At the team's own prices, this use cost {words.money(cost, currency)}, or {each} for each GPU-hour."
        if report["unpriced_h"]:
            text = f"At the team's own prices, this use cost {words.money(cost, currency)}. That leaves out "
            text += f"{number(report['unpriced_h'])} GPU-hours on models that have no price."
        if (unheld := cost - sum(row["cost"] or 0 for row in report["rows_by"]["user"])) >= 0.01:
            text += f" Of the total, {words.money(unheld, currency)} is for the power that free GPUs drew."
    energy = total["energy_kwh"]
    text += f" The GPUs drew {number(energy)}{words.SPACE}kWh." if energy else " The GPUs did not report their energy."
    return _section("Cost", element("p", text))


def _footer(report: Report, now: float) -> Element:
    made = datetime.fromtimestamp(now).astimezone()
    terms = (element("div", element("dt", term), element("dd", meaning)) for term, meaning in TERMS.items())
    about = f"Made by gpucoord {__version__} on {words.day(made)} {made:%Y at %H:%M %Z}. Days are in that time zone."
    return element("footer", element("dl", *terms) if used_h(report["total"]) else None, element("p", about))
