"""Making a node that the team has added usable, at a member's next command."""

from __future__ import annotations

import contextlib
import time

from gpucoord.api import operations as ops
from gpucoord.cli.output.terminal import say
from gpucoord.client import team_file
from gpucoord.client.connection import Connection
from gpucoord.client.team import join_attempts
from gpucoord.common.errors import GpuError, Unreachable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Mapping

    from gpucoord.api.backend import Backend
    from gpucoord.api.team import Team, TeamNode
    from gpucoord.client.team.late_joining import LateJoining


def join_new_nodes(backend: Backend, needed: Collection[str] | None = None) -> None:
    """Set up the nodes that this machine has not joined. A failure does not stop the command.

    A command that logs in to nodes gives `needed`, the nodes that its user has named, even if there are none. Those are
    always tried. Only such a command lets ssh ask a question.
    """
    if not (backend.team and isinstance(backend, Connection)):
        return
    if join_attempts.missing(backend.team, logins := _logins(backend, backend.team)):
        _join(backend, logins, needed)


def find_joined_nodes(backend: Backend) -> dict[str, TeamNode]:
    """Return the ways to the member's nodes, also to those joined from another machine. No new node is joined."""
    if not (backend.team and isinstance(backend, Connection)):
        return {}
    joined = {name: login for name, login in _logins(backend, backend.team).items() if login}
    _join(backend, joined, needed=joined)
    return backend.team["nodes"]


def _logins(backend: Connection, team: Team) -> dict[str, str | None]:
    is_owner = backend.is_own and team["account"] == team_file.owner(team)  # The config has the owner's routes.
    try:
        return backend.call(ops.GetLogins()) if backend.supports(ops.GetLogins) and not is_owner else {}
    except Unreachable:
        raise
    except GpuError:  # The command itself may still work, or has its own refusal.
        return {}


def _due(team: Team, logins: Mapping[str, str | None], needed: Collection[str] | None) -> dict[str, bool]:
    """Return the nodes to try now, and for each whether ssh may ask a question."""
    can_ask, due = needed is not None and _can_prompt(), {}
    for name in join_attempts.missing(team, logins):
        is_named = name in (needed or ())
        may_ask = can_ask and (is_named or join_attempts.may_ask(team, name))
        if is_named or may_ask or join_attempts.is_due(team, name, time.time()):
            due[name] = may_ask
    return due


def _can_prompt() -> bool:
    from gpucoord.ssh.login import can_prompt  # This loads subprocess, which `gpu status` does not need.

    return can_prompt()


def _join(backend: Connection, logins: Mapping[str, str | None], needed: Collection[str] | None) -> None:
    if not (backend.team and _due(backend.team, logins, needed)):
        return
    from gpucoord.client.team.late_joining import LateJoining, Moved, turn  # This loads all that `gpu join` needs.

    with contextlib.suppress(GpuError, OSError), turn(may_wait=needed is not None) as is_our_turn:
        # Another command may have done the work while this one waited.
        if not (is_our_turn and (team := team_file.load())):
            return
        backend.team = team
        logins = {name: login for name, login in _logins(backend, team).items() if name in logins}
        if due := _due(team, logins, needed):
            try:
                joining = LateJoining(backend, team)
            except Moved as error:
                say(str(error))
                return
            for name in (name for name in due if name in joining.nodes):
                _join_one(joining, name, bool(logins[name]), due[name], is_named=name in (needed or ()))


def _join_one(joining: LateJoining, name: str, has_joined: bool, may_ask: bool, is_named: bool) -> None:
    from gpucoord.cli.team import join_report
    from gpucoord.ssh.login import NoTerminal

    # After the first failure, a try that needs nothing from the user is made in silence.
    is_expected = may_ask or is_named or not join_attempts.earlier_failure(joining.team, name)
    if is_expected and (may_ask or not has_joined):
        say(f"{name} is new to you here: logging in to set it up, as `gpu join` does")
    try:
        outcome = joining.add(name, has_joined, may_ask)
    except GpuError as error:
        if isinstance(error, NoTerminal):
            why = f"{error.cause}. If you have an account there, run `gpu join` in a terminal"
        else:
            why = f"{join_report.advice(name, joining.nodes[name], error)}. `gpu join` tries again"
        if is_expected:
            say(f"{name} is not set up for you: {why}")
    else:
        if outcome:
            say(f"{name}: {join_report.verdict(joining.team['nodes'][name]['login'], *outcome)[1]}")
