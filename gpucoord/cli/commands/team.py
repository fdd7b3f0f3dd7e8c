"""List the team's members, with their nodes, versions and last use.

VERSION is that of the `gpu` which the member last used. GATES has the versions
of the programs that start their jobs on the nodes.

An admin takes somebody out with `gpu leave --account NAME`, and lets them back
with --allow.

Examples:
  gpu team
  gpu team --json
  gpu team --allow bob
"""

import argparse
import shlex
from collections.abc import Iterator

from gpucoord.api import operations as ops
from gpucoord.api.team import MemberView, Roster
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output.json_result import add_json_flag, print_json, set_result
from gpucoord.cli.output.terminal import Cell, say, table
from gpucoord.client.team_file import join_line
from gpucoord.common.strings import commas, excerpt, printable
from gpucoord.common.units import MINUTE, rough
from gpucoord.text import describe

TITLES = ("ACCOUNT", "LAST USE", "VERSION", "GATES", "LEASES", "NODES")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow", metavar="NAME", help="Let back an account that is kept out. Only an admin may.")
    add_json_flag(parser, "the team, or what --allow did,")


def run(args: argparse.Namespace) -> None:
    with connect_and_tell(only_on_terminal=args.json) as backend:
        is_member = args.allow is not None and backend.call(ops.LetBack(account=args.allow))
        if args.allow is not None:
            set_result({"account": args.allow, "is_kept_out": False, "is_member": is_member})
        roster = backend.call(ops.GetRoster())
    if args.allow is None and args.json:
        print_json(roster)
    elif args.allow is None:
        print("\n".join(draw(roster)))
    elif is_member:
        say(f"{args.allow} is a member again, and need not join again")
    else:
        is_listed = roster["may_join"] is None or args.allow in roster["may_join"]
        first = "" if is_listed else ", once the account is in `may_join` in the config"
        say(f"{args.allow} is no longer kept out, and can join with `{join_line(roster['coordinator'])}`{first}")


def draw(roster: Roster) -> list[str]:
    rows = [_row(member, roster["nodes"]) for member in roster["members"]]
    lines = table([[(title, "dim") for title in TITLES], *rows])
    remarks = list(map(printable, _remarks(roster)))  # They are not wrapped, so that a command in them can be copied.
    return [*lines, "", *remarks] if remarks else lines


def _row(member: MemberView, all_nodes: list[str]) -> list[Cell]:
    nodes, account = member["nodes"], member["account"]
    named = [name if node["login"] == account else f"{name} (as {node['login']})" for name, node in nodes.items()]
    missing = [name for name in all_nodes if name not in nodes]
    if nodes and len(missing) < len(nodes) and named == list(nodes) and len(all_nodes) > 3:
        places = f"all but {commas(missing)}" if missing else f"all {len(nodes)}"
    else:
        places = commas(named) or "none"
    return [
        account + (" (admin)" if member["admin"] else ""),
        _ago(member["last_used_at"]),
        member["version"] or "-",
        commas(sorted({node["gate_version"] for node in nodes.values() if node["gate_version"]})) or "-",
        str(len(member["leases"]) or "-"),
        places,
    ]


def _ago(moment: str | None) -> str:
    if moment is None:
        return "-"
    seconds = describe.seconds_since(moment)
    return "just now" if seconds < MINUTE else f"{rough(seconds)} ago"


def _remarks(roster: Roster) -> Iterator[str]:
    for member in roster["members"]:
        for name, node in member["nodes"].items():
            if node["problem"]:
                yield f"{member['account']} on {name}: {node['problem']}."
    for ban in roster["kept_out"]:
        since = describe.local_time(ban["since"], "%b %d %H:%M")
        stopping = f", and lease {excerpt(commas(ban['leases']))} has yet to stop" if ban["leases"] else ""
        undo = f"gpu team --allow {shlex.quote(ban['account'])}"
        yield f"{ban['account']} is kept out by {ban['by']} since {since}{stopping}. To undo that: {undo}"
    if roster["may_join"] is not None:
        known = {each["account"] for each in roster["members"]} | {each["account"] for each in roster["kept_out"]}
        others = [account for account in roster["may_join"] if account not in known]
        yield f"Only admins{' and ' + commas(others) if others else ''} may still join (`may_join` in the config)."
