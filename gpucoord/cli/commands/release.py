"""End a lease, or withdraw a request. `gpu cancel` is the same.

With no id: the lease that this shell is in, or your only one. Whatever the
lease started gets TERM, and KILL after `kill_after` (60s). A lease from
--export, --adopt or Python started nothing, so nothing is signalled.

Examples:
  gpu release
  gpu release 12 13
  gpu release --all -y
"""

import argparse
import contextlib
import os
import signal
from typing import Any

from gpucoord.cli import describe
from gpucoord.cli.choosing import implied_lease, lease_id, my_leases
from gpucoord.cli.terminal import confirm, is_interactive, say
from gpucoord.client.connection import Connection, connect
from gpucoord.client.tracker import Tracker
from gpucoord.model.errors import BadRequest, GpuError
from gpucoord.model.text import commas

PATIENCE_S = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", metavar="ID", nargs="*", type=lease_id, help="the leases to end")
    parser.add_argument("--all", action="store_true", help="all of mine")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask before stopping live work")
    parser.add_argument(
        "--force",
        action="store_true",
        help="for a node that is gone: call it `lost` now, and stop it if the node returns",
    )


def run(args: argparse.Namespace) -> None:
    if args.all and args.ids:
        raise BadRequest("--all takes no ids: give one or the other")
    with connect() as connection:
        if args.all:
            ids = [lease["id"] for lease in my_leases(connection)]
        else:
            ids = list(dict.fromkeys(args.ids)) or [implied_lease(connection, "gpu release {}")]
        leases = [connection.call("track", lease=each)["lease"] for each in ids]  # a wrong id releases none
        if not leases:
            say("you have no lease")
        if is_interactive() and not args.yes:
            _ask_before_stopping(connection, leases)
        inside = os.environ.get("GPU_LEASE_ID")
        if inside in ids:  # we are about to be stopped with it
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # Waiting requests first, so that none of them starts on GPUs that the others give back.
        leases.sort(key=lambda lease: (lease["id"] == inside, lease["state"] != "queued"))
        released = [connection.call("release", lease=lease["id"], force=args.force) for lease in leases]
    for before, tracking in zip(leases, released, strict=True):
        with contextlib.closing(Tracker(connection, tracking, say)) as tracker:
            _report(tracker, before, is_ours=inside in ids)


def _ask_before_stopping(connection: Connection, leases: list[dict[str, Any]]) -> None:
    at_stake = [
        f"{what} (lease {lease['id']}, {describe.rough(describe.held_s(lease) or 0)})"
        for lease in leases
        if lease["state"] == "running" and (what := _live_work(connection, lease))
    ]
    if at_stake and not confirm(f"Stop {commas(at_stake)}?"):
        raise GpuError("nothing was released")


def _live_work(connection: Connection, lease: dict[str, Any]) -> str | None:
    if lease["kind"] != "shell":
        return str(lease["name"]) if lease["kind"] == "job" else None
    tracker = Tracker.find(connection, lease["id"], say)
    if not tracker.node_trouble:
        with contextlib.suppress(GpuError):
            return commas(dict.fromkeys(tracker.node().ask("programs", asker=os.getpid(), **tracker.files)["names"]))
    return "whatever runs in the shell"


def _report(tracker: Tracker, before: dict[str, Any], is_ours: bool) -> None:
    if before["ended_at"]:
        say(f"lease {tracker.id} had already ended: {describe.ending(before)}" + ". For another, give its id" * is_ours)
        return
    if not tracker.ended and not is_ours:  # our own lease ends only after we do
        tracker.catch_up(lambda: tracker.node_trouble, PATIENCE_S)
    if tracker.ended:
        say(f"lease {tracker.id} {'withdrawn' if before['state'] == 'queued' else tracker.state}")
    elif tracker.node_trouble:
        say(f"{tracker.node_trouble}; lease {tracker.id} stops when it is back. If it never will be, add --force")
    else:
        say(f"lease {tracker.id} is stopping; `gpu wait {tracker.id}` waits for that")
    if is_ours and before["kind"] == "process":
        say("this shell still names its GPUs: export CUDA_VISIBLE_DEVICES= ; unset GPU_LEASE_ID")
