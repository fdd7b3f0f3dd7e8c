"""Operations for joining and leaving the team.

Nobody is believed when they say what their login on a node is. They get an invitation here, and show it at that
node's socket, where the kernel says who they are.
"""

import asyncio
import secrets
import socket
import time
from dataclasses import replace

from gpucoord.api import operations as ops
from gpucoord.api.team import GateTrial, Membership, NodeMembership, Offer, OfferedNode
from gpucoord.common.errors import BadRequest, GpuError, NotYours
from gpucoord.common.strings import commas, printable
from gpucoord.coordinator.fleet.pollers import FIRST_READING_S
from gpucoord.coordinator.own_versions import own_versions
from gpucoord.coordinator.server.operations import people
from gpucoord.coordinator.server.session import Session
from gpucoord.model.snapshot import NodeState
from gpucoord.model.team import Login
from gpucoord.node_programs.common import host
from gpucoord.nodes.teammate_gate import GateCheck, check_gate
from gpucoord.notifications.rules import team_news
from gpucoord.ssh.coordinator_keys import ensure_key

UNPROVED = "`gpu join` was not finished there: run it again"
EXPORT_ONLY = "only `gpu reserve --export` works there"


async def invite(session: Session, op: ops.Invite) -> Offer:
    account = session.caller().account
    session.coordinator.member_access.check_may_join(account)
    await session.settled_snapshot()
    session.invitation = session.invitation or secrets.token_hex(16)
    session.team.invitations[session.invitation] = account
    nodes: dict[str, OfferedNode] = {}
    for name, poller in session.fleet.pollers.items():
        state, detail = poller.condition()
        route, login = session.fleet.route(name), session.team.login(account, name)
        del route["ssh"]  # A member finds their own way there.
        trouble = detail if state is NodeState.UNREACHABLE or not poller.facts else None
        nodes[name] = {**route, "trouble": trouble, "login": login.name if login else None}
    return {
        "account": account,
        "invitation": session.invitation,
        "key": ensure_key(str(session.coordinator.gates.key)),
        "home": {"hostname": socket.gethostname(), "seat": host.location(), "cluster": host.cluster_name()},
        "nodes": nodes,
    }


async def vouch(session: Session, op: ops.Vouch) -> None:
    account, origin, node = session.team.invitations.get(op.invitation), session.origin, op.node
    if account is None:
        raise NotYours("that invitation is not open: run `gpu join` again")
    session.coordinator.member_access.check_may_join(account)
    # On the coordinator's own machine no probe holds the socket, so a caller there has no node.
    if origin.node != node and not (origin.node is None and session.fleet.is_this_machine(node)):
        raise BadRequest(f"the name leads to {origin.node or socket.gethostname()}, which is another machine")
    known = session.team.login(account, node)
    if account == session.team.owner or (known and known.name == origin.login):
        return
    if known and not op.may_replace:
        raise BadRequest(
            f"you have joined it as {known.name}, and this login is {origin.login}. "
            f"To change that for all your machines, add --ssh {node}={origin.login}@HOST"
        )
    if held := [each.label for each in session.ledger.live.values() if each.runs_as == account and node in each.nodes]:
        raise GpuError(f"lease {commas(held)} runs there under your earlier login: let it end first")
    now = time.time()
    session.ledger.add_member(account, now, session.rows_for(team_news.of_join(account, now)))
    session.ledger.set_login(account, node, Login(origin.login, UNPROVED))


async def try_gates(session: Session, op: ops.TryGates) -> dict[str, GateTrial]:
    account = session.member().account
    wanted = (name for name in session.fleet.pollers if op.nodes is None or name in op.nodes)
    nodes = [name for name in wanted if session.team.login(account, name)]
    trials = await asyncio.gather(*(_try_gate(session, account, name) for name in nodes))
    session.coordinator.wake()
    return {
        name: {"problem": trial.problem, "is_refused": trial.is_refused, "ends_at_logout": trial.ends_at_logout}
        for name, trial in zip(nodes, trials, strict=True)
    }


async def gate_replaced(session: Session, op: ops.GateReplaced) -> None:
    account = session.member().account
    login = session.team.login(account, op.node)
    if login and session.team.gate_of(account, op.node) and login.gate_version != op.version:
        session.ledger.set_login(account, op.node, replace(login, gate_version=printable(op.version[:32])))
        session.coordinator.gates.drop((account, op.node))  # The next connection runs the new gate.
        session.coordinator.wake()


async def membership(session: Session, op: ops.GetMembership) -> Membership:
    account, nodes = session.caller().account, dict[str, NodeMembership]()
    for name in session.fleet.pollers:
        login, access = session.team.login(account, name), session.coordinator.node_events.access(account, name)
        nodes[name] = {
            "closed": access.closed,
            "set_aside": access.set_aside,
            "gate_version": login.gate_version if login else None,
            "has_gate": bool(login and session.team.gate_of(account, name)),
        }
    leases = [lease.label for lease in session.ledger.live.values() if lease.account == account]
    return {"nodes": nodes, "leases": leases, "account": account, "versions": own_versions()}


async def logins(session: Session, op: ops.GetLogins) -> dict[str, str | None]:
    """Most of a member's commands ask this, so it waits only for a node that has just been added."""
    account, fleet, found = session.member().account, session.fleet, dict[str, str | None]()

    def has_no_newcomer() -> bool:
        return all(name in session.ledger.nodes for name in fleet.about_to_report())

    await session.coordinator.until(has_no_newcomer, FIRST_READING_S)
    for name, poller in fleet.pollers.items():
        if poller.facts and poller.condition()[0] is NodeState.UP and name not in fleet.removed:
            login = session.team.login(account, name)
            is_unfinished = login and login.problem == UNPROVED and session.team.gate_of(account, name)
            found[name] = login.name if login and not is_unfinished else None
    return found


async def leave(session: Session, op: ops.Leave) -> None:
    account, members = session.caller().account, session.ledger.members
    if op.account is not None:
        await people.keep_out(session, ops.KeepOut(account=op.account))
        return
    if account not in members:
        return
    if held := [each.label for each in session.ledger.live.values() if each.account == account and not each.sweep]:
        raise GpuError(f"{account} still has lease {commas(held)}: release or wait for it first")
    session.coordinator.member_urls.remove_account(account)
    now = time.time()
    rows = [] if session.team.ban(account) else session.rows_for(team_news.of_leaving(account, now))
    session.ledger.remove_member(account, now, rows)
    session.coordinator.gates.follow()


async def _try_gate(session: Session, account: str, node: str) -> GateCheck:
    gates = session.coordinator.gates
    if session.team.gate_of(account, node) is None:
        return GateCheck(ends_at_logout=session.fleet.route(node)["ends_at_logout"])
    address = gates.address(account, node)
    if address is None:
        return GateCheck("the coordinator cannot reach it now")
    trial = await check_gate(address)
    problem = trial.problem and f"no way in as {address.login} ({trial.problem}), so {EXPORT_ONLY}"
    if session.team.login(account, node):  # They may have left meanwhile.
        session.ledger.set_login(account, node, Login(address.login, problem, trial.version))
    gates.drop((account, node))  # The next connection runs the gate that was just installed.
    return trial
