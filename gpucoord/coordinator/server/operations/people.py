"""Operations about the team's people: listing them, keeping one out, and letting one back."""

import asyncio
import pwd
import shlex
import time

from gpucoord.api import operations as ops
from gpucoord.api.leases import Ahead, LeaseView
from gpucoord.api.team import KeptOutView, MemberNode, MemberView, Roster
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.strings import commas, excerpt
from gpucoord.common.units import iso
from gpucoord.coordinator.server.operations.leases import live_view
from gpucoord.coordinator.server.session import Session
from gpucoord.lifecycle import sweeps
from gpucoord.model.lease import Lease
from gpucoord.model.team import Ban
from gpucoord.notifications.rules import team_news
from gpucoord.text.lists import first_few

MOST_NAMED = 10


async def roster(session: Session, op: ops.GetRoster) -> Roster:
    session.caller()
    await session.settled_snapshot()  # The login of the coordinator's own account is known once a node has answered.
    listed = session.coordinator.config.settings.coordinator.may_join
    bans = filter(None, map(session.team.ban, sorted(session.ledger.people.kept_out)))
    return {
        "coordinator": session.coordinator.greeting["address"],
        "nodes": list(session.fleet.pollers),
        "members": [_member_view(session, account) for account in sorted(session.team.accounts)],
        "kept_out": [_kept_out_view(session, ban) for ban in bans],
        "may_join": None if listed is None else list(listed),
    }


async def keep_out(session: Session, op: ops.KeepOut) -> list[LeaseView]:
    caller, account, team = session.admin("take somebody out of the team"), op.account, session.team
    if account == team.owner:
        raise BadRequest(f"{account} runs the coordinator, and so cannot be kept out")
    if account == caller.account:
        raise BadRequest(f"{account} is your own account: to leave the team, run `gpu leave` with no --account")
    # A directory service may be slow to answer, and must not hold up grants.
    if account not in team.with_kept_out and not team.ban(account) and not await asyncio.to_thread(_exists, account):
        members = commas(each for each in team.accounts if each != team.owner) or "none"
        raise BadRequest(
            f"{excerpt(account)!r} is neither a member nor an account on the coordinator's machine; "
            f"the members are {members}"
        )
    leases, now = [lease for lease in session.ledger.live.values() if lease.account == account], time.time()
    if leases and not op.force and not team.ban(account):
        raise GpuError(
            f"nothing was changed, because {account} still has {_in_the_way(leases)}. "
            f"To end them all, run `gpu leave --account {shlex.quote(account)} --force`"
        )
    views = [live_view(session, caller, lease) for lease in leases]
    # The leases go first, so that no crash leaves work running for somebody who can no longer release it.
    note = f"{account} is taken out of the team"
    session.coordinator.commit(sweeps.release_all(leases, caller.name, now, note), now)
    if not team.ban(account):
        ban = Ban(account, caller.name, now)
        was_member = account in team.accounts  # Keeping out a stranger is not the team's business.
        session.ledger.people.keep_out(ban, session.rows_for(team_news.of_ban(ban)) if was_member else ())
    session.coordinator.member_urls.remove_account(account)
    session.coordinator.wake()
    return views


async def let_back(session: Session, op: ops.LetBack) -> bool:
    caller, account, people = session.admin("let somebody back into the team"), op.account, session.ledger.people
    config = session.coordinator.config
    if account not in people.kept_out:
        is_unlisted = config.settings.coordinator.may_join is not None and account not in session.team.accounts
        fix = f". To let a newcomer join, add the account to `may_join` in {config.path}" if is_unlisted else ""
        others = commas(people.kept_out) or "nobody"
        raise BadRequest(f"{excerpt(account)!r} is not kept out (kept out: {others}){fix}")
    now, is_member = time.time(), account in session.team.with_kept_out
    rows = session.rows_for(team_news.of_return(account, caller.name, now)) if is_member else []
    people.let_back(account, caller.name, now, rows)
    return account in session.team.accounts


async def waiting_for(session: Session, op: ops.FindWaitingFor) -> list[Ahead]:
    session.admin("remove a node")
    coordinator, now = session.coordinator, time.time()
    leases = coordinator.node_removals.if_removed(op.node, coordinator.snapshot(now), now)
    return [{"id": lease.label, "user": lease.owner} for lease in leases]


def _exists(account: str) -> bool:
    try:
        return pwd.getpwnam(account).pw_name == account  # Some directories also answer to another spelling.
    except (KeyError, ValueError):
        return False


def _in_the_way(leases: list[Lease]) -> str:
    def described(lease: Lease) -> str:
        if lease.is_sweep:
            return f"sweep {lease.label}"
        if lease.holding:
            return f"lease {lease.label} ({lease.state} on {commas(lease.nodes)})"
        return f"lease {lease.label} ({'booked' if lease.request.start_at else 'waiting'})"

    named = sorted((lease for lease in leases if not lease.sweep), key=lambda lease: not lease.holding)
    return first_few(list(map(described, named)), MOST_NAMED)


def _member_view(session: Session, account: str) -> MemberView:
    use, nodes = session.ledger.people.last_use.get(account), dict[str, MemberNode]()
    for name in session.fleet.pollers:
        if login := session.team.login(account, name):
            problem = session.coordinator.node_events.access(account, name).closed
            version = login.gate_version if session.team.gate_of(account, name) else None
            nodes[name] = {"login": login.name, "gate_version": version, "problem": problem}
    return {
        "account": account,
        "admin": account in session.team.admins,
        "nodes": nodes,
        "version": use.version if use else None,
        "last_used_at": iso(use.at) if use else None,
        "leases": _labels(session, account),
    }


def _kept_out_view(session: Session, ban: Ban) -> KeptOutView:
    use = session.ledger.people.last_use.get(ban.account)
    return {
        "account": ban.account,
        "by": ban.by,
        "since": iso(ban.since),
        "last_used_at": iso(use.at) if use else None,
        "leases": _labels(session, ban.account),
    }


def _labels(session: Session, account: str) -> list[str]:
    return [lease.label for lease in session.ledger.live.values() if lease.account == account and not lease.sweep]
