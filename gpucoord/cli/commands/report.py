"""Show who held the GPUs, how much of that time they were idle, and the cost.

The report also says which jobs ask for more than they use, how one more node
would have changed the waits, and whether the team has outgrown gpucoord.

With --html, it writes one page with charts, which you can send or print.

Examples:
  gpu report
  gpu report --month last --html report.html
  gpu report --month 2027-03 --by group --csv
  gpu report --since 7d --by project --json
"""

import argparse
import os
import sys
import time
from datetime import datetime

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.api.reports import FullReport, OneMoreNode, Report
from gpucoord.cli import periods
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output import report_board
from gpucoord.cli.output.json_result import print_json
from gpucoord.cli.output.spreadsheet import write_csv
from gpucoord.cli.output.terminal import say
from gpucoord.cli.output.whole_file import write_file
from gpucoord.cli.simulation_input import Scenario
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.units import DAY
from gpucoord.reports.page import document as page
from gpucoord.reports.summary import GROUPINGS
from gpucoord.scheduler.simulator.live import Live
from gpucoord.scheduler.simulator.replay import replay, summarize

USUAL_DAYS = 30
MOST_REPLAYED = 300  # leases; replaying more would make the report slow


def configure(parser: argparse.ArgumentParser) -> None:
    periods.add_flags(parser, f"{USUAL_DAYS} days before the end")
    parser.add_argument("--by", choices=GROUPINGS, default="user", help="Group the rows by this. The default is user.")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print JSON.")
    form.add_argument("--csv", action="store_true", help="Print the rows as CSV.")
    form.add_argument("--html", metavar="FILE", help="Write a page that needs no other file. With -, print it.")


def run(args: argparse.Namespace) -> None:
    if args.html == "":
        raise BadRequest("--html names no file: write it like --html report.html")
    since, until = periods.read(args)
    until = min(until or time.time(), time.time())
    since = max(0, until - USUAL_DAYS * DAY) if since is None else since
    with connect_and_tell(only_on_terminal=bool(args.json or args.csv or args.html)) as backend:
        made = backend.call(ops.MakeReport(since=since, until=until, by=args.by, edges=periods.edges(since, until)))
        is_wanted = made["contended_h"] and not args.csv
        report = FullReport(**made, one_more_node=_one_more_node(backend, since, until) if is_wanted else None)
        earlier = _period_before(backend, report, args.month is not None) if args.html else None
    if args.html:
        _write_page(args.html, page.render(report, earlier, time.time()).encode())
    elif args.json:
        print_json(report)
    elif args.csv:
        write_csv(sys.stdout, [[args.by, *report["total"]], *(row.values() for row in report["rows"])])
    else:
        print("\n".join(report_board.draw(report)))


def _period_before(backend: Backend, report: Report, is_month: bool) -> Report | None:
    # The report's own edges are whole quarters of an hour, so no use counts in both periods.
    since, until = (datetime.fromisoformat(edge).timestamp() for edge in (report["since"], report["until"]))
    if not (period := periods.before(since, until, is_month)):
        return None
    return backend.call(ops.MakeReport(since=period[0], until=period[1], by="user", edges=[]))


def _write_page(path: str, content: bytes) -> None:
    if path == "-":
        sys.stdout.buffer.write(content)
        return
    write_file(path, content)
    say(f"wrote {os.path.abspath(path)}. Open it in a browser, or send it as it is")


def _one_more_node(backend: Backend, since: float, until: float) -> OneMoreNode | None:
    try:
        today = Scenario.of_history(backend, limit=MOST_REPLAYED, since=since, until=until).without_misfits()
    except GpuError:  # nothing has ended, or nothing fits the nodes of today
        return None
    larger = today.resized(len(today.sizes) + 1, None)
    waits = [
        summarize(runs, sum(each.sizes.values()))
        for each in (today, larger)
        if (runs := replay(each.jobs, Live(each.sizes, each.policy, each.quotas)))
    ]
    if len(waits) < 2:
        return None
    return OneMoreNode(
        jobs=len(today.jobs),
        gpus=max(today.sizes.values()),
        mean_wait_h=round(waits[0]["mean_wait_h"], 6),
        mean_wait_with_h=round(waits[1]["mean_wait_h"], 6),
        max_wait_h=round(waits[0]["max_wait_h"], 6),
        max_wait_with_h=round(waits[1]["max_wait_h"], 6),
    )
