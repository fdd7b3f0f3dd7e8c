"""Undo `gpu join`: take the coordinator's key and the gate off every node.

Your leases must have ended. Their logs are yours, and stay. If a node cannot be
reached, run it again later.

Examples:
  gpu leave
  gpu leave --force -y
"""

import argparse
import contextlib
from typing import Any

from gpucoord.cli.terminal import confirm, is_interactive, say
from gpucoord.client import joining, membership
from gpucoord.client.access import NodeAccess
from gpucoord.client.connection import Connection, reach
from gpucoord.model.errors import GpuError, NotYours
from gpucoord.model.text import commas
from gpucoord.nodes.payload import files, host


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    parser.add_argument(
        "--force", action="store_true", help="even with leases, or with the coordinator or a node out of reach"
    )


def run(args: argparse.Namespace) -> None:
    team = membership.load()
    if team is None:
        say("you have not joined a team from this machine")
        return
    question = f"Leave {team['address']}, for everybody who uses the account {team['account']}?"
    is_owner = team["account"] == membership.owner(team)
    if is_interactive() and not args.yes and not is_owner and not confirm(question):
        raise GpuError("nothing was changed")
    shared = [] if is_owner else _tell_coordinator(args.force)
    places = [NodeAccess.joined(team, name) for name, node in team["nodes"].items() if node["has_gate"]]
    left = []
    for place in [*places, *filter(None, [joining.home_apart(team)])]:
        if place.name in shared:
            say(f"{place.name}: left as it is, because a teammate uses the same login there")
            continue
        try:
            place.log_in().ask("uninstall", "enrolment", team={key: team[key] for key in ("id", "address")})
        except GpuError as error:
            say(str(error))
            left.append(place.name)
    if left and not args.force:
        joining.save(team)  # which may have gone with a home that we share
        raise GpuError(f"{commas(left)} could not be cleaned: run `gpu leave` again later, or give up with --force")
    if not any(place.is_direct and place.name in shared for place in places):
        files.remove(host.team_path())
    by_hand = f". On {commas(left)}, delete the line of ~/.ssh/authorized_keys that ends in gpucoord-gate" * bool(left)
    say(f"you have left {team['address']}{by_hand}")


def _tell_coordinator(force: bool) -> list[str]:
    """Returns the nodes whose gate a teammate still needs."""
    shared: list[str] = []
    try:
        with reach(may_prompt=True) as connection, contextlib.suppress(NotYours):  # if it has forgotten us already
            shared = _shared_nodes(connection)
            connection.call("leave")
    except GpuError as error:
        if not force:
            raise type(error)(f"{error}. To take its key off your nodes all the same, add --force") from None
        say(f"the coordinator still lists you, and can no longer start or stop your work: {error}")
    return shared


def _shared_nodes(connection: Connection) -> list[str]:
    nodes: dict[str, Any] = connection.call("standing")["nodes"]
    return [name for name, node in nodes.items() if node["shared_with"]]
