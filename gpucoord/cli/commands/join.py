"""Set up your access to a team's nodes, so that your jobs run there as you.

This command says what it will change, and asks before it does. When the team
adds a node, your next `gpu` command sets that node up in the same way.
`gpu leave` undoes all these changes.

ADDRESS is the OWNER@HOST that `gpu init` printed. OWNER runs the coordinator on
HOST. You log in to HOST as yourself, as `ssh HOST` does. You reach a node
through your ssh config if that names the node, and otherwise through HOST.

You may repeat --ssh and --python. Without NODE=, they apply to HOST. Each value
is remembered once it has worked.

Examples:
  gpu join ann@head
  gpu join ann@head --ssh bob@head.example.org --ssh node02=robert@node02
  gpu join -y
"""

import argparse
import re
import shutil
import time

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.api.team import Team
from gpucoord.cli.output.json_result import add_json_flag, set_result
from gpucoord.cli.output.terminal import insist_on_yes, labelled, say
from gpucoord.cli.team.join_report import advice, explain, verdict
from gpucoord.client import team_file
from gpucoord.client.connect import refuse_on_slurm
from gpucoord.client.connection import NobodyListens, own_coordinator
from gpucoord.client.team import join_attempts, moved
from gpucoord.client.team.joining import TRIAL_S, Joining, get_invitation
from gpucoord.common.errors import BadRequest, GpuError, Unreachable
from gpucoord.common.strings import ACCOUNT, commas
from gpucoord.config.read import NODE_NAME, is_shell_words
from gpucoord.model.node_facts import NodeAddress
from gpucoord.ssh.login import LoginNeeded, can_prompt


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("address", metavar="ADDRESS", nargs="?", help="Name the team. The default is the one that you have joined.")
    add("-y", "--yes", action="store_true", help="Go ahead without asking.")
    add("--ssh", metavar="[NODE=]TARGET", action="append", default=[], help="Log in with `ssh TARGET`.")
    add("--python", metavar="[NODE=]PATH", action="append", default=[], help="Use this Python (3.8 or later) there.")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    refuse_on_slurm("join")
    earlier = _joined_team(may_be_damaged=args.address is not None)
    address = args.address or _default_address(earlier)
    if not re.fullmatch(f"({ACCOUNT}@)?{team_file.HOSTNAME}", address) or ":" in address:
        raise BadRequest(f"{address!r} is not an address: write OWNER@HOST, and any port as --ssh '-p 2222 HOST'")
    (home_ssh, ssh), (home_python, python) = _by_node(args.ssh), _by_node(args.python)
    earlier = earlier and moved.to_address(earlier, address, home_ssh)
    try:
        invitation = get_invitation(address, earlier, home_ssh, home_python)
    except LoginNeeded as error:
        raise LoginNeeded(f"{explain(error)}. For another login name, add --ssh LOGIN@HOST") from None
    except Unreachable as error:
        raise Unreachable(f"{error}{'' if '@' in address else '. The address is OWNER@HOST'}") from None
    with invitation.connection as backend:
        joining = Joining(invitation, earlier, ssh, python)
        if backend.is_own and joining.is_owner and not backend.is_relayed:
            say("this account runs the coordinator, so it has nothing to join here")
            set_result({"team": joining.team["address"], "account": joining.team["account"], "nodes": []})
            return
        _ask(joining, args.yes)
        _set_up(joining, backend)
    if not shutil.which("gpu"):
        say('`gpu` is not on your PATH: add `export PATH="$HOME/.local/bin:$PATH"` to your shell\'s start-up file')


def _joined_team(may_be_damaged: bool) -> Team | None:
    try:
        return team_file.load()
    except team_file.DamagedMembership:
        if not may_be_damaged:
            raise
        return None


def _default_address(earlier: Team | None) -> str:
    if earlier:
        return earlier["address"]
    try:
        with own_coordinator() as backend:  # if another account runs it, the error says which line to run
            return backend.address
    except NobodyListens:
        raise BadRequest("say which team: `gpu join OWNER@HOST`. `gpu init` on its machine prints that line") from None


def _by_node(options: list[str]) -> tuple[str | None, dict[str, str]]:
    """Return the value that names no node, and the other values by node."""
    values = {}
    for option in options:
        name, equals, value = option.partition("=")
        name, value = (name, value) if equals and NODE_NAME.fullmatch(name) else ("", option)
        if not is_shell_words(value):
            raise BadRequest(f"{option!r} is empty or badly quoted: write it like node02=robert@node02")
        values[name] = value
    return values.pop("", None), values


def _ask(joining: Joining, yes: bool) -> None:
    team = joining.team
    nodes = commas(_with_other_names(name, node["address"]) for name, node in joining.nodes.items())
    changes = ["note the team in ~/.local/state/gpucoord/team.json on this machine"]
    if not joining.is_owner:
        changes = [
            "copy the gate, a Python script, to ~/.local/state/gpucoord/gate",
            f"add one line to ~/.ssh/authorized_keys, which lets {team_file.owner(team)}'s coordinator run that gate "
            "and nothing else. The gate starts and stops only what you submit",
            f"{changes[0]}, on the coordinator's and on each node",
            "do the same on each node that the team adds later, at your next `gpu` command",
        ]
    say(f"joining {team['address']} as {team['account']}. This logs in to {nodes}, and will:")
    for change in changes:
        say(f"  - {change}")
    if not yes:
        insist_on_yes("`gpu leave` undoes it all. Go ahead?", "joining needs your consent")


def _with_other_names(name: str, address: NodeAddress) -> str:
    others = commas(each for each in dict.fromkeys([address["alias"], address["hostname"]]) if each != name)
    return f"{name} ({others})" if others else name


def _set_up(joining: Joining, backend: Backend) -> None:
    obstacles, failures = {}, {}
    for name in joining.nodes:
        try:
            obstacles[name] = joining.enrol(name)
        except GpuError as error:
            failures[name] = error
            if not joining.nodes[name]["trouble"]:  # Otherwise the next command that finds the node up joins it.
                join_attempts.note_failure(joining.team, name, can_prompt(), time.time())
    trials = backend.call(ops.TryGates(), TRIAL_S) if obstacles else {}
    unwritten = joining.spread() if obstacles else {}
    width = max(map(len, joining.nodes)) + 2
    nodes: list[dict[str, object]] = []
    for name, facts in joining.nodes.items():
        if name in failures:
            style, text = "red", f"not joined: {advice(name, facts, failures[name])}"
            nodes.append({"node": name, "error": failures[name].reworded(text).as_json()})
        else:
            login = joining.team["nodes"][name]["login"]
            style, text = verdict(login, trials[name], obstacles[name])
            runs_jobs = not (trials[name]["is_refused"] or trials[name]["problem"])
            nodes.append({"node": name, "login": login, "runs_jobs": runs_jobs, "message": text})
        print(labelled(name, text, width, style))
    set_result({"team": joining.team["address"], "account": joining.team["account"], "nodes": nodes})
    for name, failure in unwritten.items():
        say(f"to use `gpu` on {name}, join there too: {failure}")
    if not obstacles:
        kind = LoginNeeded if all(isinstance(each, LoginNeeded) for each in failures.values()) else GpuError
        raise kind("no node could be joined")
    again = f"; for {commas(failures)}, run `gpu join` again later" if failures else ""
    say(f"you have joined {joining.team['address']}{again}. Next: `gpu status`, `gpu run -- python train.py`")
