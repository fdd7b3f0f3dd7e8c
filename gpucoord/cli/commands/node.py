"""Add, remove, drain or resume a node.

`add` and `remove` edit the config, and keep its comments. `drain` keeps new
work off a node or one GPU, and lets running work finish. `resume` undoes that.

With --at and --until, `drain` plans maintenance. Work that would run into it is
kept off, and those who are in the way are told. Nothing is stopped. On a node
that is not drained now, `resume` cancels its next maintenance.

Examples:
  gpu node add node03
  gpu node drain node02:3 --note "fan rattles"
  gpu node drain node02 --at "fri 09:00" --until "fri 12:00"
  gpu node resume node02
  gpu node remove node03
"""

import argparse
import contextlib
import time

from gpucoord.api import operations as ops
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.outcomes import Outcomes
from gpucoord.cli.output.json_result import add_json_flag
from gpucoord.cli.output.terminal import say
from gpucoord.cli.team import maintenance
from gpucoord.cli.verbs import near_match
from gpucoord.client.connect import connect, refuse_on_slurm
from gpucoord.common.errors import BadRequest, GpuError, Unreachable
from gpucoord.common.moments import parse_end, parse_moment
from gpucoord.common.strings import commas, excerpt, printable
from gpucoord.common.units import iso
from gpucoord.config.edit import remove_node
from gpucoord.config.paths import config_path
from gpucoord.config.read import load, this_machine
from gpucoord.text import describe

ACTIONS = ["add", "remove", "drain", "resume"]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", type=_action, choices=ACTIONS, help="Say what to do.")
    about = "Name a host to add, a node, or one GPU as NODE:INDEX."
    parser.add_argument("nodes", metavar="NODE", nargs="+", help=about)
    parser.add_argument("--note", metavar="TEXT", help="Say why you drain it. `gpu status` shows the note.")
    about = 'Drain from this time, such as "fri 09:00" or +2h. With `resume`, cancel the maintenance at this time.'
    parser.add_argument("--at", metavar="WHEN", help=about)
    about = "End the drain by itself at this time. A time of day, or a length such as 2h, counts from --at."
    parser.add_argument("--until", metavar="WHEN", help=about)
    add_json_flag(parser, "a list of what was done to each node")


def _action(word: str) -> str:
    if word not in ACTIONS and (guess := near_match(word, ACTIONS)):
        raise BadRequest(f"there is no action {word!r}: try `gpu node {guess}`")
    return word


def run(args: argparse.Namespace) -> None:
    refuse_on_slurm("node")
    if args.note and args.action != "drain":
        raise BadRequest("--note goes with `gpu node drain`: leave it out")
    if args.until is not None and args.action != "drain":
        raise BadRequest("--until goes with `gpu node drain`: leave it out")
    if args.at is not None and args.action not in ("drain", "resume"):
        raise BadRequest("--at goes with `gpu node drain` and `gpu node resume`: leave it out")
    at = None if args.at is None else parse_moment(args.at, time.time())
    until = None if args.until is None else parse_end(args.until, at or time.time())
    if args.action == "add":
        _add(args.nodes)
        return
    act = _remove if args.action == "remove" else lambda node: _drain_or_resume(args.action, node, args.note, at, until)
    outcomes = Outcomes("node", targets := list(dict.fromkeys(args.nodes)))
    for target in targets:
        outcomes.attempt(target, act)
    outcomes.raise_errors()


def _add(hosts: list[str]) -> None:
    from gpucoord.cli.setup import add_nodes  # loads asyncssh

    specs = list(map(add_nodes.read_host, hosts))
    backend = add_nodes.running_coordinator()
    if not backend and not load(config_path()).nodes:
        with contextlib.suppress(Unreachable), connect():  # this starts a coordinator, if this machine has GPUs
            backend = add_nodes.running_coordinator()
    if backend and not load(add_nodes.config_in_force(backend)).nodes and this_machine() not in specs:
        # This machine was a node only because the config listed none. Adding another node must not drop it.
        has_gpus = any(node["gpus"] for node in backend.call(ops.GetStatus())["nodes"])
        specs = [this_machine(), *specs] if has_gpus else specs
    add_nodes.enrol(specs, backend)
    if not backend:
        say("the coordinator is not running: start it with `gpu serve -d`")


def _remove(name: str) -> dict[str, object]:
    from gpucoord.cli.setup import add_nodes

    backend = add_nodes.running_coordinator()
    path = add_nodes.config_in_force(backend)
    names = [spec.name for spec in load(path).nodes]
    if name not in names:
        raise BadRequest(f"there is no node {name!r} in {path}, which lists {commas(names) or 'none'}")
    leases = backend.call(ops.GetStatus())["leases"] if backend else []
    if held := [lease["id"] for lease in leases if name in describe.nodes(lease)]:
        raise GpuError(f"{name} still has lease {commas(held)}: `gpu node drain {name}` and wait, or release first")
    waiting = backend.call(ops.FindWaitingFor(node=name)) if backend and backend.supports(ops.FindWaitingFor) else []
    remove_node(path, name)
    say(f"removed {name} from {path}")
    for user in dict.fromkeys(each["user"] for each in waiting):
        ids = excerpt(commas(each["id"] for each in waiting if each["user"] == user))
        say(f"{user} is told, because lease {ids} waits for it or has booked it")
    return {"config": str(path), "waiting": waiting}


def _drain_or_resume(
    action: str, target: str, note: str | None, at: float | None, until: float | None
) -> dict[str, object]:
    node, colon, index = target.partition(":")
    if colon and not (index.isascii() and index.isdigit()):
        raise BadRequest(f"{target!r} is not a GPU: write it like {node}:0")
    gpu = int(index) if colon else None
    with connect_and_tell() as backend:
        if action == "drain" and (at or until):
            plan = ops.PlanMaintenance(node=node, index=gpu, at=at, until=until, note=note)
            times = {"at": iso(at or time.time()), "until": iso(until) if until else None}
            return {"note": note, **times, **maintenance.plan(backend, plan, target)}
        if action == "drain":
            backend.call(ops.Drain(node=node, index=gpu, note=note and printable(note)))
            say(f"{target} takes no new work; what runs there goes on")
            return {"note": note, "at": iso(time.time()), "until": None}
        resume = ops.Resume(node=node, index=gpu, at=at) if at else ops.Resume(node=node, index=gpu)
        return {**maintenance.resume(backend, resume, target)}
