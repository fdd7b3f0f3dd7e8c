"""List the leases that ended last, newest first.

Examples:
  gpu history
  gpu history --user ann --state failed --since 7d
  gpu history --sweep 12 --csv
"""

import argparse
import sys

from gpucoord.cli import periods
from gpucoord.cli.choosing import lease_id
from gpucoord.cli.inbox import connect_and_tell
from gpucoord.cli.spreadsheet import write_csv
from gpucoord.cli.terminal import Cell, clip, print_json, say, table
from gpucoord.client import describe
from gpucoord.model.errors import BadRequest
from gpucoord.model.lease import ENDED
from gpucoord.model.protocol import WITH_REPORTS
from gpucoord.model.units import format_duration

SHOWN, SHOWN_AS_JSON = 20, 1000
FILTERS = ("user", "state", "name", "sweep")
COLUMNS = (
    *("id", "account", "user", "kind", "name", "note", "state", "exit_code", "reason"),
    *("submitted_at", "started_at", "ended_at", "gpu_count"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        "--limit",
        metavar="N",
        type=int,
        help=f"how many (default: {SHOWN}, or {SHOWN_AS_JSON} with --json or --csv)",
    )
    periods.add_flags(parser, "any time")
    parser.add_argument("--user", metavar="NAME", help="only this person's, or this account's")
    parser.add_argument("--on", metavar="NODE", help="only those that ran on this node")
    parser.add_argument("--state", choices=sorted(map(str, ENDED)), help="only those that ended so")
    parser.add_argument("--name", metavar="TEXT", help="only those with this in their name")
    parser.add_argument("--sweep", metavar="ID", type=lease_id, help="the members of this sweep")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print a JSON list")
    form.add_argument("--csv", action="store_true", help="print CSV")


def run(args: argparse.Namespace) -> None:
    if args.limit is not None and not 0 < args.limit <= 100_000:
        raise BadRequest("-n is how many leases to list: give a number from 1 to 100000")
    since, until = periods.read(args)
    given = {"since": since, "until": until, "node": args.on} | {key: getattr(args, key) for key in FILTERS}
    search, is_for_a_program = {key: value for key, value in given.items() if value is not None}, args.json or args.csv
    with connect_and_tell(only_on_terminal=is_for_a_program) as connection:
        if search:
            connection.check_versions(WITH_REPORTS)
        leases = connection.call(
            "history", limit=args.limit or (SHOWN_AS_JSON if is_for_a_program else SHOWN), **search
        )
    if args.json:
        print_json(leases)
    elif args.csv:
        rows_of_csv = ([*(lease.get(key) for key in COLUMNS), describe.place(lease["gpus"])] for lease in leases)
        write_csv(sys.stdout, [[*COLUMNS, "gpus"], *rows_of_csv])
    elif not leases:
        say("no past lease matches" if search else "no lease has ended yet")
    else:
        rows: list[list[Cell]] = [
            [(title, "dim") for title in ("ID", "USER", "ENDED", "STATE", "HELD", "GPUS", "NAME")]
        ]
        for lease in leases:
            state = lease["state"] + (
                f" ({lease['exit_code']})" if lease["state"] == "failed" and lease["exit_code"] else ""
            )
            held = describe.held_s(lease)
            rows.append(
                [
                    lease["id"],
                    describe.owner(lease),
                    describe.local_time(lease["ended_at"], "%b %d %H:%M"),
                    (state, describe.STATE_STYLES.get(lease["state"], "")),
                    "-" if held is None else format_duration(held),
                    clip(
                        f"sweep of {lease['sweep']['members']}"
                        if lease.get("sweep")
                        else describe.place(lease["gpus"]) or "-",
                        24,
                    ),
                    lease["name"] or lease["kind"],
                ]
            )
        print("\n".join(table(rows, ">...>")))
