"""The flags with which `gpu retry` changes the earlier request. A flag that is not given keeps its old value."""

import argparse
import re
from dataclasses import replace

from gpucoord.cli.submit import flags
from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import commas
from gpucoord.common.units import parse_duration, parse_size
from gpucoord.model.needs import Needs
from gpucoord.model.request import Request

VALUED = ("gpu-ids", "on", "type", "min-mem", "share", "cpus", "mem", "nodes", "port", "time", "note", "project")
SWITCHES = ("strict", "restart", "preemptible")
REMOVABLE = (*VALUED, *SWITCHES, "after")


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to change (a flag that you leave out keeps its old value)")
    flags.add_lease_flags(group, gpus_help="Take this many whole GPUs on each node.")
    group.add_argument("--restart", action="store_true", help="Start again after a crash, a lost node or a failed GPU.")
    group.add_argument("--preemptible", action="store_true", help="Run on spare GPUs, and give way to others.")
    flags.add_after_flag(group)
    flags.add_env_flag(group)
    about = "Drop these flags of the earlier job, written without their dashes, such as type or time,on."
    group.add_argument("--without", metavar="FLAG", action="extend", type=_removable, default=[], help=about)
    flags.add_waiting_flags(parser)


def _removable(text: str) -> list[str]:
    names = [re.sub("^-+", "", name.strip()) for name in text.split(",")]
    if unknown := [name for name in names if name not in REMOVABLE]:
        raise BadRequest(f"--without {unknown[0]!r} names no flag that can be dropped: use {commas(REMOVABLE)}")
    return names


def _is_given(args: argparse.Namespace, flag: str) -> bool:
    value = getattr(args, flag.replace("-", "_"))
    return value is not None and value is not False and value != []


def has_changes(args: argparse.Namespace) -> bool:
    return any(_is_given(args, flag) for flag in (*REMOVABLE, "gpus", "name", "env", "without"))


def read_nodes(args: argparse.Namespace) -> tuple[str, ...] | None:
    """Return the retry's --on, or None if it stays as it was."""
    return () if "on" in args.without else flags.read_on(args) or None


def changed(old: Request, args: argparse.Namespace) -> Request:
    """Return the request with the changes. --on is left to the coordinator, which knows where the job's files are."""
    if both := [flag for flag in args.without if _is_given(args, flag)]:
        raise BadRequest(f"--{both[0]} and --without {both[0]} contradict each other: leave out one of them")
    old = _without(old, args.without)
    needs, rendezvous = _changed_needs(old.needs, args), old.rendezvous or args.nodes is not None
    if args.share is not None and old.rendezvous and args.nodes is None:
        raise BadRequest("it had --nodes, and --share is part of one GPU: add --without nodes")
    if old.members and (args.no_wait or args.wait is not None):
        raise BadRequest("a sweep and its members always wait until they can start: leave out --wait and --no-wait")
    return replace(
        old,
        needs=needs,
        rendezvous=rendezvous,
        time_s=old.time_s if args.time is None else parse_duration(args.time),
        strict=old.strict or args.strict,
        wait_s=0 if args.no_wait else None if args.wait is None else parse_duration(args.wait),
        name=args.name or old.name,
        note=old.note if args.note is None else args.note,
        project=old.project if args.project is None else args.project,
        restart=old.restart or args.restart,
        preemptible=old.preemptible or args.preemptible,
        after=flags.read_after(args) or old.after,
    )


def _without(old: Request, dropped: list[str]) -> Request:
    needs = replace(
        old.needs.with_ports(()) if "port" in dropped else old.needs,
        node_count=1 if "nodes" in dropped else old.needs.node_count,
        gpu_ids=() if "gpu-ids" in dropped else old.needs.gpu_ids,
        model=None if "type" in dropped else old.needs.model,
        min_mib=None if "min-mem" in dropped else old.needs.min_mib,
        share_mib=None if "share" in dropped else old.needs.share_mib,
        cpus=None if "cpus" in dropped else old.needs.cpus,
        memory_mib=None if "mem" in dropped else old.needs.memory_mib,
    )
    return replace(
        old,
        needs=needs,
        rendezvous=old.rendezvous and "nodes" not in dropped,
        time_s=None if "time" in dropped else old.time_s,
        strict=old.strict and "strict" not in dropped and "time" not in dropped,
        note=None if "note" in dropped else old.note,
        project=None if "project" in dropped else old.project,
        restart=old.restart and "restart" not in dropped,
        preemptible=old.preemptible and "preemptible" not in dropped,
        after=() if "after" in dropped else old.after,
    )


def _changed_needs(old: Needs, args: argparse.Namespace) -> Needs:
    """-g, --gpu-ids and --share each say how much to take, so a new one replaces the old ones."""
    if (gpu_ids := flags.read_gpu_ids(args)) or args.gpus is not None:
        old = replace(old, gpus=len(gpu_ids) if args.gpus is None else args.gpus, gpu_ids=gpu_ids, share_mib=None)
    elif args.share is not None and old.gpus > 1:
        old = replace(old, gpus=1, gpu_ids=())
    if args.gpus == 0:
        old = replace(old, model=None, min_mib=None)
    if args.nodes is not None:
        old = replace(old, node_count=args.nodes, share_mib=None)
    return replace(
        old.with_ports(args.port or old.all_ports),
        model=old.model if args.type is None else args.type,
        min_mib=old.min_mib if args.min_mem is None else parse_size(args.min_mem),
        share_mib=old.share_mib if args.share is None else parse_size(args.share),
        cpus=old.cpus if args.cpus is None else args.cpus,
        memory_mib=old.memory_mib if args.mem is None else parse_size(args.mem),
    )
