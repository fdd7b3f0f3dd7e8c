"""List the leases that ended last, newest first.

Examples:
  gpu history
  gpu history -n 200 --json
"""

import argparse

from gpucoord.cli.inbox import connect_and_tell
from gpucoord.cli.terminal import Cell, clip, print_json, say, table
from gpucoord.client import describe
from gpucoord.model.errors import BadRequest
from gpucoord.model.units import format_duration

SHOWN, SHOWN_AS_JSON = 20, 1000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n", "--limit", metavar="N", type=int, help=f"how many (default: {SHOWN}, or {SHOWN_AS_JSON} with --json)"
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(args: argparse.Namespace) -> None:
    if args.limit is not None and not 0 < args.limit <= 100_000:
        raise BadRequest("-n is how many leases to list: give a number from 1 to 100000")
    with connect_and_tell(only_on_terminal=args.json) as connection:
        leases = connection.call("history", limit=args.limit or (SHOWN_AS_JSON if args.json else SHOWN))
    if args.json:
        print_json(leases)
    elif not leases:
        say("no lease has ended yet")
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
