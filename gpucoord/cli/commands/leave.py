"""Undo `gpu join`: remove the coordinator's key and the gate from every node.

Your leases must have ended. Their logs stay, but what was kept for `gpu retry`
is removed. If a node cannot be reached, run this command again later.

With --account, an admin takes somebody else out of the team. That account's
commands then exit with 77, and it cannot join, until an admin runs
`gpu team --allow NAME`. If it has leases, add --force to end them.

Examples:
  gpu leave
  gpu leave --force -y
  gpu leave --account bob
  gpu leave --account bob --force
"""

import argparse
import contextlib

from gpucoord.api import operations as ops
from gpucoord.api.team import Membership, Team
from gpucoord.cli.output.json_result import add_json_flag, set_result
from gpucoord.cli.output.terminal import confirm, is_interactive, say
from gpucoord.cli.team.keep_out import keep_out
from gpucoord.cli.team.new_nodes import find_joined_nodes
from gpucoord.client import team_file
from gpucoord.client.connect import reach
from gpucoord.client.node_routes import joined_access
from gpucoord.client.team import joining
from gpucoord.common.errors import GpuError, NotYours
from gpucoord.common.strings import commas
from gpucoord.node_programs.common import files, host

LATER = "On {}, run `gpu leave`, or delete the line of ~/.ssh/authorized_keys that ends in gpucoord-gate"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="Go ahead without asking.")
    about = "Leave even if you have leases, or if the coordinator or a node cannot be reached."
    about += " With --account, end their leases."
    parser.add_argument("--force", action="store_true", help=about)
    parser.add_argument("--account", metavar="NAME", help="Keep somebody else out of the team. Only an admin may.")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    if args.account is not None:
        keep_out(args.account, args.force, args.yes)
        return
    team = team_file.load()
    if team is None:
        say("you have not joined a team from this machine")
        set_result({"team": None, "has_left": False, "not_cleaned": []})
        return
    if team["account"] != team_file.owner(team):
        _tell_coordinator(team, args)
    places = [joined_access(team, name) for name, node in team["nodes"].items() if node["has_gate"]]
    left, is_shared_here = [], False
    for place in [*places, *filter(None, [joining.coordinator_machine(team)])]:
        try:
            if place.log_in().ask("uninstall", "join", team=joining.identity(team)).get("is_shared"):
                say(f"{place.name} keeps its gate, for a teammate who uses the same login there")
                is_shared_here |= place.is_direct
        except GpuError as error:
            say(str(error))
            left.append(place.name)
    set_result({"team": team["address"], "has_left": args.force or not left, "not_cleaned": left})
    if left and not args.force:
        team_file.save(team)  # a node that shares our home may have just removed this file
        raise GpuError(f"{commas(left)} could not be cleaned: run `gpu leave` again later, or give up with --force")
    if not is_shared_here:
        files.remove(host.team_path())
    say(f"you have left {team['address']}" + (f". {LATER.format(commas(left))}" if left else ""))


def _tell_coordinator(team: Team, args: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        try:
            backend = stack.enter_context(reach(may_prompt=True))
            team["nodes"] |= find_joined_nodes(backend)
            _check_membership(team, backend.call(ops.GetMembership()))
        except NotYours:  # the coordinator has already forgotten this member
            return
        except GpuError as error:
            if not args.force:
                raise type(error)(f"{error}. To take the coordinator's key back all the same, add --force") from None
            _ask(team, args)
            say(f"{error}. So the coordinator still lists you, though it can no longer start or stop your work")
        else:
            _ask(team, args)
            backend.call(ops.Leave())


def _check_membership(team: Team, member: Membership) -> None:
    team["account"] = member["account"]  # on a shared login, the file may name a teammate's account
    if member["leases"]:
        raise GpuError(f"{team['account']} still has lease {commas(member['leases'])}: release or wait first")
    if unknown := [name for name, node in member["nodes"].items() if node["has_gate"] and name not in team["nodes"]]:
        raise GpuError(f"this machine knows no way to {commas(unknown)}, which you joined later: `gpu join` finds one")


def _ask(team: Team, args: argparse.Namespace) -> None:
    question = f"Leave {team['address']}, for everybody who uses the account {team['account']}?"
    if is_interactive() and not args.yes and not confirm(question):
        raise GpuError("nothing was changed")
