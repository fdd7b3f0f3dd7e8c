"""Finding the user's own way to each of a team's nodes."""

from __future__ import annotations

import os
import shlex
import socket
from collections.abc import Mapping

from gpucoord.client import team_file
from gpucoord.common.errors import GpuError
from gpucoord.node_programs.common import host
from gpucoord.ssh.login import Login
from gpucoord.ssh.node_access import NodeAccess
from gpucoord.ssh.openssh import NOWHERE, SshTarget, is_configured

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpucoord.api.backend import Backend
    from gpucoord.api.nodes import Route
    from gpucoord.api.team import Team, TeamNode

SshRoute = tuple[str, str | None]  # what follows `ssh`, and the same for a host to jump through
LOOPBACK = "127.0.0.1"


def routes_to(team: Team, name: str, node: TeamNode) -> list[SshRoute]:
    """Return the ways to try: the one that worked before, or the user's ssh config, or the coordinator's address."""
    home = team_file.ssh_to_coordinator(team)
    if node["ssh"]:
        return [(node["ssh"], node["via"])]
    if node["is_home"]:
        return [(home, None)]
    address = node["address"]
    login = node["login"] or team["account"]
    for alias in dict.fromkeys((name, address["alias"], address["hostname"])):
        if is_configured(alias):
            as_login, as_configured = (shlex.join(["-l", login, alias]), None), (alias, None)
            if node["login"]:
                return [as_login]
            # A laptop's own user name, which is ssh's default, is seldom the one at the lab.
            is_default = SshTarget(alias).get("user") == host.user_name(os.getuid()) != login
            return [as_login, as_configured] if is_default else [as_configured]
    words = ["-l", login, "-p", str(address["port"]), address["hostname"]]
    # A key that is named for the coordinator's machine probably opens its nodes too.
    keys = set(SshTarget(home).identity_files()) - set(SshTarget(NOWHERE).identity_files())
    target = shlex.join([*(word for key in sorted(keys) for word in ("-i", key)), *words])
    is_inside = socket.gethostname() in team["listeners"]
    return [(target, None), (target, home)] if is_inside else [(target, home), (target, None)]


class NotJoined(GpuError):
    """The user has no way onto this node yet."""


def node_here(routes: Mapping[str, Route]) -> str | None:
    """Return the node that this process runs on, if it is on one."""
    seat = host.location()
    here = [name for name, route in routes.items() if "seat" in route and route["seat"]["machine"] == seat["machine"]]
    return min(here, key=lambda name: routes[name]["seat"] != seat, default=None)


def access_to(route: Route, coordinator: Backend) -> NodeAccess:
    """Return the way onto a node. Only the coordinator's own account trusts the ssh options in the route."""
    name, theirs, ours, team = route["name"], route.get("seat"), host.location(), coordinator.team
    has_our_files = theirs is not None and theirs["files"] == ours["files"]
    if not (coordinator.is_own and "ssh" in route):
        node = joined_access(team, name, is_here=has_our_files)
        if team and route.get("login") not in (None, team["nodes"][name]["login"]):
            raise NotJoined(f"your login on {name} has changed since you joined from here: run `gpu join`")
        return node
    is_coordinators, state_dir = route["ssh"] == "local", theirs["state_dir"] if theirs else None
    if theirs == ours or (is_coordinators and (not theirs or has_our_files)):
        return NodeAccess(name, state_dir=state_dir)
    target = coordinator.address if is_coordinators else route["ssh"]
    return NodeAccess(name, lambda: Login(target, name=name), route["python"], state_dir)


def joined_access(team: Team | None, name: str, is_here: bool = True) -> NodeAccess:
    """Return the way that `gpu join` found. `is_here` is False if the node is known to see other files than ours."""
    if team is None or name not in team["nodes"]:
        raise NotJoined(f"you have not joined {name} from this machine: `gpu join` does that")
    node = team["nodes"][name]
    here = (socket.gethostname(), host.cluster_name(), host.user_name(os.getuid()))
    is_here = is_here and (node["hostname"], node["cluster"], node["login"]) == here
    login = None if is_here else lambda: Login(*routes_to(team, name, node)[0], name)
    return NodeAccess(name, login, node["python"], node["state_dir"])


def peer_addresses(routes: Mapping[str, Route], backend: Backend) -> dict[str, str]:
    """Return the addresses by which the nodes of one lease find each other: those that ssh uses, or else hostnames.

    A member uses those that `gpu join` wrote down, so that no coordinator can redirect their job.
    """
    known = routes if backend.is_own or not backend.team else backend.team["nodes"]
    by_ssh = {name: known[name].get("address", {}).get("hostname") or LOOPBACK for name in routes}
    is_local = {name: each in ("localhost", "::1") or each.startswith("127.") for name, each in by_ssh.items()}
    if all(is_local.values()) and len({route.get("boot_id") for route in routes.values()}) == 1:
        return dict.fromkeys(routes, LOOPBACK)  # They are all one machine.
    return {name: known[name].get("hostname") or name if is_local[name] else by_ssh[name] for name in routes}
