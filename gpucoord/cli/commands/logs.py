"""Print a lease's output: all of it, while it runs and after it has ended.

Examples:
  gpu logs 12
  gpu logs 12 -f
"""

import argparse

from gpucoord.cli.choosing import implied_lease, lease_id
from gpucoord.cli.terminal import say
from gpucoord.client.connection import connect
from gpucoord.client.output import copy_output
from gpucoord.client.tracker import Tracker
from gpucoord.model.errors import BadRequest
from gpucoord.model.request import Kind
from gpucoord.nodes.payload import wire


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", nargs="?", type=lease_id, help="default: my only lease")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until it ends")


def run(args: argparse.Namespace) -> None:
    with connect() as connection:
        tracker = Tracker.find(connection, args.id or implied_lease(connection, "gpu logs {}"), say)
        if not Kind(tracker.lease["kind"]).has_session:
            raise BadRequest(f"lease {tracker.id} started nothing, so it has no log: see `gpu show {tracker.id}`")
        if tracker.state == "queued" and not args.follow:
            say(f"lease {tracker.id} has not started; `gpu logs {tracker.id} -f` waits for it")
            return
        tracker.wait_for_start()
        record = copy_output(tracker, dict.fromkeys((wire.TERMINAL, wire.STDOUT, wire.STDERR), 1), args.follow, say)
    if record.get("lost_bytes"):
        say(f"{record['lost_bytes']} bytes are missing from this log, because the node could not write them")
