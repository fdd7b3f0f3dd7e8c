"""Joining a team: setting up each node with the user's own access."""

import copy
import json
import os
import socket
from collections.abc import Mapping
from typing import Any

from gpucoord import __version__
from gpucoord.client import membership
from gpucoord.client.access import NodeAccess
from gpucoord.client.invitation import call_on
from gpucoord.client.login import Login, NodeLost
from gpucoord.client.ways import ways_to
from gpucoord.model.errors import BadRequest, GpuError
from gpucoord.model.text import commas
from gpucoord.nodes import bundle
from gpucoord.nodes.payload import files, host

HOME = ""  # the coordinator's machine, where options go by node
Json = dict[str, Any]


class Joining:
    """`ssh` and `python` are the user's own choices, by node. Nothing is changed before `enrol`."""

    def __init__(self, address: str, earlier: Json | None, ssh: Mapping[str, str], python: Mapping[str, str]) -> None:
        owner, _, hostname = address.rpartition("@")
        known = earlier if earlier and earlier["address"] == address else None
        way = ssh.get(HOME) or (membership.way_home(known) if known else hostname)
        home_python = python.get(HOME) or (known["python"] if known else "python3")
        self.connection, self.offer = call_on(owner, hostname, way, home_python, HOME in ssh, known)
        greeting = self.connection.greeting
        if earlier and earlier["id"] != greeting["id"] and earlier["address"] != greeting["address"]:
            raise BadRequest(f"you have joined {earlier['address']}, and can be in one team: run `gpu leave` first")
        if unknown := {*ssh, *python} - {HOME, *self.offer["nodes"]}:
            raise BadRequest(f"there is no node {commas(sorted(unknown))}; the nodes are {commas(self.offer['nodes'])}")
        self._is_on_site = self.connection.greeting.get("relayed") or self._is_here(self.offer["home"])
        self._earlier_nodes = {
            name: node for name, node in (earlier or {}).get("nodes", {}).items() if name in self.nodes
        }
        self._ssh, self._python = ssh, python
        self.team: Json = {
            "format": membership.FORMAT,
            "id": greeting["id"],
            "address": greeting["address"],
            "account": self.offer["account"],
            "ssh": ssh.get(HOME) or (known["ssh"] if known else None if self._is_on_site else way),
            "python": home_python,
            "listeners": {membership.home(greeting): membership.owner(greeting)},
            "nodes": dict(self._earlier_nodes),
        }
        self.team["listeners"] |= {node["hostname"]: node["account"] for node in self.nodes.values() if "seat" in node}
        self.reached: dict[str, NodeAccess] = {}

    @property
    def nodes(self) -> dict[str, Json]:
        """What the coordinator says of them."""
        return dict(self.offer["nodes"])

    @property
    def is_owner(self) -> bool:
        return bool(self.team["account"] == membership.owner(self.team))

    def enrol(self, name: str) -> str | None:
        """Returns what may keep sshd from taking the key."""
        facts = self.nodes[name]
        if facts["trouble"]:
            raise GpuError(f"the coordinator cannot reach it ({facts['trouble']})")
        entry: Json = {"login": None, "ssh": None, "via": None, "python": "python3"} | self._earlier_nodes.get(name, {})
        is_home = _machine(facts) == _machine(self.offer["home"])
        python = self._python.get(name) or (is_home and self._python.get(HOME)) or entry["python"]
        entry |= {"address": facts["address"], "is_home": is_home, "python": python}
        if name in self._ssh:
            entry |= {"ssh": self._ssh[name], "via": None}
        node = self._find_way(name, entry)
        invitation = {"listener": facts["account"], "invitation": self.offer["invitation"], "team": self.identity}
        entry |= node.ask("vouch", "enrolment", cluster=facts["cluster"], **invitation)
        entry["has_gate"] = entry["login"] != facts["account"]  # the coordinator's own login has its own
        if self.is_owner and entry["has_gate"]:
            raise GpuError(f"jobs there run as {facts['account']}, not {entry['login']}: add --ssh {name}=LOGIN@HOST")
        self.team["nodes"][name], self.reached[name] = entry, node
        save(self.team)  # first, so that `gpu leave` can undo a join that is cut short
        if not entry["has_gate"]:
            return None
        supervisor = bundle.script("supervisor", on_channel=False)
        gate = bundle.script("member_gate", supervisor=supervisor, version=__version__)
        obstacle: str | None = node.ask("install_gate", "enrolment", gate=gate, key=self.offer["key"])["obstacle"]
        return obstacle

    def spread(self) -> dict[str, GpuError]:
        """Note the team on each machine, so that `gpu` works there too. Returns where that failed."""
        for_others: Json = copy.deepcopy(self.team) | {"ssh": None}
        for node in for_others["nodes"].values():
            node.update(ssh=None, via=None)
        places = [node for name, node in self.reached.items() if self.team["nodes"][name]["has_gate"]]
        failures = {}
        for place in [*places, *filter(None, [home_apart(self.team)])]:
            try:
                if not place.is_direct:
                    place.log_in().ask("remember_team", "enrolment", team=for_others)
            except GpuError as error:
                failures[place.name] = error
        save(self.team)
        return failures

    @property
    def identity(self) -> Json:
        return {"id": self.team["id"], "address": self.team["address"]}

    def _find_way(self, name: str, entry: Json) -> NodeAccess:
        if self._is_here(self.nodes[name]) and name not in self._ssh:
            return NodeAccess(name)
        failures = []
        for target, via in ways_to(self.team | {"nodes": {name: entry}}, name):
            login = Login(target, via)
            try:
                login.open(may_prompt=True)
            except NodeLost as error:
                failures.append(error)
            else:
                entry.update(ssh=target, via=via)
                return NodeAccess(name, lambda: login, entry["python"])  # noqa: B023
        raise failures[0]

    @staticmethod
    def _is_here(facts: Json) -> bool:
        return bool((facts["seat"]["files"], facts["cluster"]) == (host.seat()["files"], host.cluster_name()))


def _machine(facts: Json) -> tuple[str, str]:
    return facts["seat"]["machine"], facts["cluster"]


def home_apart(team: Json) -> NodeAccess | None:
    """The coordinator's machine, if it is not this one or a node, and the account there is not the coordinator's."""
    name = membership.home(team)
    if name == socket.gethostname() or team["account"] == membership.owner(team):
        return None
    if any(node["is_home"] for node in team["nodes"].values()):
        return None
    return NodeAccess(name, lambda: Login(membership.way_home(team)), team["python"])


def save(team: Json) -> None:
    os.makedirs(host.team_dir(), mode=0o700, exist_ok=True)
    files.write(host.team_path(), json.dumps(team, indent=2))
