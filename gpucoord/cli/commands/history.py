"""List the leases that have ended, newest first.

Examples:
  gpu history
  gpu history --user ann --state failed --since 7d
  gpu history --sweep 12 --csv
  gpu history --commands
"""

import argparse
import os
import sys
from itertools import chain
from typing import TYPE_CHECKING

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.api.leases import LeaseView
from gpucoord.cli import periods
from gpucoord.cli.lookup.lease_ids import lease_id
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output import member_table
from gpucoord.cli.output.json_result import print_json_list
from gpucoord.cli.output.spreadsheet import write_csv
from gpucoord.cli.output.terminal import Cell, clip, say, table
from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import commas
from gpucoord.common.units import format_duration
from gpucoord.model.lease import ENDED
from gpucoord.model.request import Kind
from gpucoord.text import describe, failures
from gpucoord.text import provenance as about_job

if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import Provenance

SHOWN = 20
TITLES = ("ID", "USER", "ENDED", "STATE", "HELD", "GPUS", "NAME")
COLUMNS = (
    *("id", "account", "user", "kind", "name", "note", "state", "exit_code", "reason"),
    *("submitted_at", "started_at", "ended_at", "gpu_count"),
)
FIGURES = (
    *("peak_gpu_memory_mib", "mean_gpu_memory_mib", "peak_gpu_utilization_pct", "mean_gpu_utilization_pct"),
    *("peak_cpus", "mean_cpus", "peak_memory_mib", "mean_memory_mib", "gpus_used"),
)
CSV_TITLES = (*COLUMNS, "gpus", "nodes", "cpus", "memory_mib", "failure_cause", *FIGURES, "project")


def configure(parser: argparse.ArgumentParser) -> None:
    about = f"List this many leases. The default is {SHOWN}, or all with --json or --csv."
    parser.add_argument("-n", "--limit", metavar="N", type=int, help=about)
    periods.add_flags(parser, "the first lease")
    parser.add_argument("--user", metavar="NAME", help="List only the leases of this person or account.")
    parser.add_argument("--on", metavar="NODE", help="List only the leases that ran on this node.")
    parser.add_argument("--state", choices=sorted(map(str, ENDED)), help="List only the leases that ended this way.")
    parser.add_argument("--name", metavar="TEXT", help="List only the leases whose name contains this text.")
    parser.add_argument("--sweep", metavar="ID", type=lease_id, help="List this sweep's members and their parameters.")
    about = "Add the command, the directory and the commit of your own jobs. The nodes are asked for them."
    parser.add_argument("--commands", action="store_true", help=about)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print a JSON list.")
    form.add_argument("--csv", action="store_true", help="Print CSV.")


def run(args: argparse.Namespace) -> None:
    if args.limit is not None and args.limit < 1:
        raise BadRequest("-n is how many leases to list: give a number from 1 up")
    since, until = periods.read(args)
    filters = {"user": args.user, "state": args.state, "name": args.name, "sweep": args.sweep, "node": args.on}
    is_for_a_program = args.json or args.csv
    # A table asks for one more than it shows, to learn whether there are more.
    limit = args.limit or (sys.maxsize if is_for_a_program else SHOWN + 1)
    search = ops.SearchHistory(limit=limit, since=since, until=until, **filters)
    with connect_and_tell(only_on_terminal=is_for_a_program) as backend:
        leases = backend.past_leases(search)
        if first := next(leases, None):
            leases = chain([first], leases)
        else:
            _point_out_mistakes(args, backend)
        if args.commands and (first or args.csv):
            _print_with_commands(backend, list(leases), args)
        elif args.sweep and first:
            _print_members(backend, list(leases), args)
        elif args.json:
            print_json_list(leases)
        elif args.csv:
            write_csv(sys.stdout, chain([list(CSV_TITLES)], map(_csv_row, leases)))
        elif first:
            _print_table(TITLES, list(map(_row, leases)), args.limit or SHOWN)
        else:
            is_narrowed = any(value is not None for value in (since, until, *filters.values()))
            say("no past lease matches" if is_narrowed else "no lease has ended yet")


def _print_members(backend: Backend, leases: list[LeaseView], args: argparse.Namespace) -> None:
    from gpucoord.client.follow import sweep_facts  # loads what it takes to reach a node
    from gpucoord.client.follow.tracker import Tracker

    sweep = Tracker.find(backend, args.sweep, say)
    private = sweep_facts.of_sweep(backend, sweep, [member_table.number_of(lease["id"]) for lease in leases])
    members = [member_table.member(lease["id"], lease["state"], lease, private) for lease in leases]
    if args.json:  # Where both have a key, scripts expect the lease's value.
        print_json_list({**member, **lease} for member, lease in zip(members, leases, strict=True))
    elif args.csv:
        usual: list[list[object]] = [[*CSV_TITLES], *map(_csv_row, leases)]
        added = member_table.csv_rows(members, ("index", "held_s", "cause"))
        write_csv(sys.stdout, ([*cells, *more] for cells, more in zip(usual, added, strict=True)))
    else:
        shown = sorted(members[: args.limit or SHOWN], key=lambda each: member_table.number_of(each["id"]))
        print("\n".join(member_table.lines(shown)))
        _tell_of_more(len(members), len(shown))
    if warning := private.warning(sweep.id):
        say(warning)


def _print_with_commands(backend: Backend, leases: list[LeaseView], args: argparse.Namespace) -> None:
    from gpucoord.client.follow import provenance  # loads what it takes to reach a node
    from gpucoord.client.follow.tracker import Tracker

    jobs = (Tracker.find(backend, lease["id"], say) for lease in leases if lease["kind"] == Kind.JOB)
    found = provenance.of_leases(backend, [job for job in jobs if job.is_mine])
    pairs = [(lease, found.get(lease["id"])) for lease in leases]
    if args.json:
        print_json_list({**lease, **provenance.as_json(ran)} for lease, ran in pairs)
    elif args.csv:
        rows = ([*_csv_row(lease), *_code_cells(ran)] for lease, ran in pairs)
        write_csv(sys.stdout, chain([[*CSV_TITLES, "commit", "dirty", "directory", "command"]], rows))
    else:
        cells = [[*_row(lease)[:-1], *_code_words(lease, ran)] for lease, ran in pairs]
        _print_table((*TITLES[:-1], "COMMIT", "DIRECTORY", "COMMAND"), cells, args.limit or SHOWN)


def _csv_row(lease: LeaseView) -> list[object]:
    where = {"gpus": describe.place(lease["gpus"]), "nodes": " ".join(describe.nodes(lease))}
    # `usage` has the keys `cpus` and `memory_mib` too, but the columns are what the lease asked for.
    cells: dict[str, object] = {**(lease.get("usage") or {}), **lease, **where}
    cells["failure_cause"] = failure["cause"] if (failure := lease.get("failure")) else None
    return [cells.get(title) for title in CSV_TITLES]


def _code_cells(ran: "Provenance | None") -> list[object]:
    return (
        [ran["code"]["commit"], ran["code"]["dirty"], ran["directory"], about_job.command(ran)] if ran else [None] * 4
    )


def _code_words(lease: LeaseView, ran: "Provenance | None") -> list[Cell]:
    if ran is None:
        return ["-", "-", (describe.title(lease), "dim")]
    return [about_job.commit(ran) or "-", os.path.basename(ran["directory"] or "-"), about_job.command(ran)]


def _print_table(titles: tuple[str, ...], rows: list[list[Cell]], most: int) -> None:
    print("\n".join(table([[(title, "dim") for title in titles], *rows[:most]], ">...>")))
    _tell_of_more(len(rows), most)


def _tell_of_more(found: int, most: int) -> None:
    if found > most:
        say(f"these are the last {most}. -n lists more, and --csv or --json all")


def _point_out_mistakes(args: argparse.Namespace, backend: Backend) -> None:
    """Say why nothing may have matched. An unknown node is no error, because a removed node still has a history."""
    if args.on is not None:
        names = [node["name"] for node in backend.call(ops.GetStatus())["nodes"]]
        if args.on not in names:
            say(f"there is no node {args.on!r} now; the nodes are {commas(names)}")
    if args.sweep and not args.sweep.isdigit():
        say(f"{args.sweep} is a member, and not a sweep: see `gpu show {args.sweep}`")


def _row(lease: LeaseView) -> list[Cell]:
    state, held = lease["state"], describe.held_s(lease)
    cause = failures.for_table(failure["cause"] if (failure := lease.get("failure")) else None, lease["signal"])
    code = f" ({commas(filter(None, (lease['exit_code'], cause)))})" if state == "failed" and lease["exit_code"] else ""
    gpus = f"sweep of {lease['sweep']['members']}" if lease["sweep"] else describe.place(lease["gpus"])
    if not gpus and (nodes := describe.nodes(lease)):
        gpus = f"none, on {commas(nodes)}"
    return [
        lease["id"],
        describe.owner(lease),
        describe.local_time(lease["ended_at"], "%b %d %H:%M") if lease["ended_at"] else "-",
        (state + code, member_table.STATE_STYLES.get(state, "")),
        "-" if held is None else format_duration(held),
        clip(gpus or "-", 24),
        describe.title(lease) + (f' (released: "{note}")' if (note := lease.get("release_note")) else ""),
    ]
