"""The page of `gpu report --html`, read as a browser reads it."""

import asyncio
import re
import socket
from datetime import datetime
from html.parser import HTMLParser
from types import SimpleNamespace
from xml.etree.ElementTree import TreeBuilder

import pytest

from gpucoord.cli import periods
from gpucoord.cli.output import report_board
from gpucoord.common.units import DAY
from gpucoord.config.read import parse
from gpucoord.demo import history
from gpucoord.ledger.file import open_database
from gpucoord.ledger.ledger import Ledger
from gpucoord.ledger.readonly import ReadOnlyLedger
from gpucoord.model.reading import GpuReading
from gpucoord.reports.meter import Meter
from gpucoord.reports.page.document import render
from gpucoord.reports.reporter import Reporter

NOW = datetime(2027, 6, 21).timestamp()
HOSTILE = "</bdi><script>alert(1)</script><img src=\"//x\" onerror='y'>&amp;"
REPLAY = {"jobs": 50, "gpus": 4, "mean_wait_h": 2, "mean_wait_with_h": 0.5, "max_wait_h": 9, "max_wait_with_h": 3}


class Page(HTMLParser):
    def __init__(self, report, earlier=None):
        super().__init__()
        self._tree = TreeBuilder()
        self.feed(render(report, earlier, NOW).encode().decode())
        self.root = self._tree.close()
        self.text = text_of(self.root.find("body"))

    def handle_starttag(self, tag, attributes):
        self._tree.start(tag, dict(attributes))
        if tag == "meta":
            self._tree.end(tag)

    def handle_endtag(self, tag):
        self._tree.end(tag)

    def handle_data(self, data):
        self._tree.data(data)

    def section(self, title):
        return next((it for it in self.root.iter("section") if it.find("h2").text.startswith(title)), None)

    def table(self, title):
        rows = (
            [text_of(cell) for cell in row if cell.get("class") != "plot"] for row in self.section(title).iter("tr")
        )
        return {name: cells for name, *cells in list(rows)[1:]}

    def verdicts(self):
        return [each.text for each in self.root.findall(".//dd/strong")]


def text_of(element):
    return "".join(element.itertext()).replace("\N{NO-BREAK SPACE}", " ")


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Make reports from 20 days of the demo's team, with more projects than the page lists."""
    path = tmp_path_factory.mktemp("page") / "ledger.db"
    team = [*history.TEAM, *(history.Work("lena", f"side-{number}", "x", 1, 3, 0.5, 1) for number in range(15))]
    nodes = {name: [GpuReading(index, f"{name}{index}", "NVIDIA A100") for index in range(4)] for name in "ab"}
    history.write_history(path, nodes, NOW, team, days=20)
    with open_database(path, socket.gethostname()) as db:
        ledger, config = Ledger(db), SimpleNamespace(settings=parse(history.CONFIG))
        reporter = Reporter(ledger, ReadOnlyLedger(path), Meter(ledger, NOW), config, None)

        def make(days_ago, days, by="user"):
            since, until = NOW - days_ago * DAY, NOW - (days_ago - days) * DAY
            made = asyncio.run(reporter.make(since, until, by, periods.edges(since, until), NOW))
            return made | {"one_more_node": dict(REPLAY)}

        yield make


def figure(text):
    return float(text.replace(",", ""))


def test_the_figures_agree_with_the_text_report_and_with_each_other(make):
    report, earlier = make(10, 10), make(20, 10)
    page, lines = Page(report, earlier), report_board.draw(report)
    in_text = {name: cells for name, *cells in map(str.split, lines[3 : 4 + len(report["rows"])])}
    people = page.table("Hours by person")
    for name, (used, _, _, wait, cost) in people.items():
        held, *_, text_wait, _, text_cost = in_text[name.lower()]
        assert (used, wait.replace(" ", "")) == (held, text_wait)
        assert figure(cost) == pytest.approx(figure(text_cost), abs=0.051)
    *energies, all_energy = (figure(cells[-2]) for cells in in_text.values())
    assert sum(energies) < all_energy and "total kWh includes GPUs that nobody used" in " ".join(lines)
    held, active, idle = in_text["total"][:3]
    assert page.table("Busy") == {"Busy": [active], "Held, but idle": [idle], "Total": [held]}
    seen, busy = re.search(r"Of (\S+) GPU-hours seen, (\d+%)", " ".join(lines)).groups()
    assert f"used {held} of {seen} available" in page.text and f"That is {busy} of the available" in page.text

    for title in ("Hours by person", "Hours by group", "Hours by project"):
        *rows, total = page.table(title).values()
        assert total == people["Total"]
        assert sum(figure(row[0]) for row in rows) == pytest.approx(figure(held), abs=len(rows) / 2)
    assert len(page.table("Hours by project")) == 13 and " others" in text_of(page.section("Hours by project"))

    before, now, change = page.table("Change")["GPU-hours a day"]
    totals = [each["total"]["held_h"] for each in (earlier, report)]
    assert [figure(before), figure(now)] == pytest.approx([total / 10 for total in totals], abs=0.5)
    assert change == f"+{totals[1] / totals[0] - 1:.0%}"
    assert page.table("What one more")["4 more GPUs"] == ["30m", "3h"] and "cut the mean wait by 75%" in page.text


def test_columns_are_as_high_as_the_labelled_axis_says(make):
    report = make(25, 25)
    chart = Page(report).section("Use over time").find("div/svg")
    ticks = {figure(each.text): float(each.get("y")) for each in chart.iter("text") if each.get("class") == "value"}
    pixels_for_a_gpu = (ticks[0] - ticks[8]) / 8
    for column, step in zip(chart.iter("g"), report["timeline"], strict=True):
        heights = {each.get("class"): float(each.get("height")) for each in column.iter("rect")}
        if step["available_h"]:
            assert sum(heights.values()) / pixels_for_a_gpu == pytest.approx(step["held_h"] / 24, abs=0.01)
        else:
            assert list(heights) == ["gap"]
    assert sum(column[1].get("class") == "gap" for column in chart.iter("g")) == 5
    assert {"GPUs in use, mean of each day", "Day", "27 May"} <= set(map(text_of, chart.iter("text")))


def test_names_stay_text_and_the_page_loads_nothing(make):
    report = make(10, 10, "node")
    for rows in (report["rows"], *report["rows_by"].values()):
        rows[0]["name"], rows[1]["name"] = HOSTILE, "a\u202eb\udce9\0"
    page = Page(report | {"currency": HOSTILE})
    for title in ("person", "group", "project", "node"):
        assert list(page.table(f"Hours by {title}"))[:2] == [HOSTILE, "a?b??"]
    assert {each.tag for each in page.root.iter()}.isdisjoint({"script", "img", "link", "a"})
    assert not [key for each in page.root.iter() for key in each.attrib if re.match("on|src|href|style", key)]
    assert not re.search(r"url\(|@import", page.root.find("head/style").text)


def test_what_was_not_measured_is_unknown_and_never_zero(make):
    report = make(10, 10)
    for each in (report["total"], *(row for rows in report["rows_by"].values() for row in rows)):
        each.update(active_h=0, idle_h=0, unknown_h=each["held_h"], cost=None, energy_kwh=None)
    page = Page(report, make(28, 10))
    assert [each.text for each in page.root.findall(".//li/strong")][:2] == ["unknown", "unknown"]
    assert {cells[2] for cells in page.table("Hours by person").values()} == {"unknown"}
    assert page.table("Busy")["Busy"] == ["unknown"]
    for words in ("cost is unknown", "did not report their energy", "too few records for a comparison"):
        assert words in page.text
    assert " 0% were leased" not in " ".join(report_board.draw(report))

    before_the_records = Page(make(60, 10))
    assert "use is unknown" in before_the_records.text and not list(before_the_records.root.iter("svg"))


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "It would help."),
        ({"recorded_h": 100}, "It is too soon to say."),
        ({"contended_h": 0, "contended": 0, "one_more_node": None}, "No."),
        ({"contended": 0.2}, "Not yet."),
        ({"mean_wait_with_h": 1.9}, "Probably not."),
        ({"mean_wait_h": 0, "mean_wait_with_h": 0}, "Probably not."),
        ({"idle_h": 400}, "Cut idle time first."),
        ({"one_more_node": None}, "Perhaps."),
    ],
)
def test_a_node_is_advised_only_if_gpus_were_short_and_busy_and_it_would_help(make, changes, verdict):
    report = make(10, 10)
    changes = {"contended_h": 100, "contended": 0.4, "active_h": 900, "idle_h": 100} | changes
    for part in (report["outgrowing"], report["total"], report["one_more_node"], report):
        part.update({key: value for key, value in changes.items() if key in part})
    assert Page(report).verdicts()[3] == verdict


def test_requests_that_never_started_count_as_waiting(make):
    report = make(10, 10)
    report["total"].update(mean_wait_h=0, max_wait_h=0)
    assert Page(report).verdicts()[2] == "No."
    page = Page(report | {"still_waiting": {"requests": 2, "max_wait_h": 30}})
    assert page.verdicts()[2] == "Sometimes." and "2 requests are still waiting, for 1 d 6 h at most" in page.text


@pytest.mark.parametrize("days", [0.001, 0.5, 2, 50, 400, 4000])
def test_a_period_of_any_length_has_few_enough_labels_for_a_phone(make, days):
    for chart in Page(make(days + 1, days)).root.findall(".//div/svg"):
        assert 1 <= sum(each.get("class") == "time" for each in chart.iter("text")) <= 6
