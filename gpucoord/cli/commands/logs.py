"""Print a lease's output: all of it, while it runs and after it has ended.

A reservation's windows come one after another; -f follows the first.

Examples:
  gpu logs 12
  gpu logs 12 -f
"""

import argparse

from gpucoord.cli.choosing import lease_id, lease_to_look_at
from gpucoord.cli.terminal import say
from gpucoord.client.connection import connect
from gpucoord.client.output import copy_output
from gpucoord.client.tracker import Tracker
from gpucoord.model.errors import BadRequest
from gpucoord.model.request import Kind
from gpucoord.nodes.payload import wire


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "id", metavar="ID", nargs="?", type=lease_id, help="default: the one I am in, my only one, or my last"
    )
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until it ends")


def run(args: argparse.Namespace) -> None:
    with connect() as connection:
        tracker = Tracker.find(connection, args.id or lease_to_look_at(connection, "gpu logs {}"), say)
        if not Kind(tracker.lease["kind"]).has_session:
            raise BadRequest(f"lease {tracker.id} started nothing, so it has no log: see `gpu show {tracker.id}`")
        if tracker.state == "queued" and not args.follow:
            say(f"lease {tracker.id} has not started; `gpu logs {tracker.id} -f` waits for it")
            return
        tracker.wait_for_start()
        to_stdout = dict.fromkeys((wire.TERMINAL, wire.STDOUT, wire.STDERR), 1)
        record = copy_output(tracker, to_stdout, args.follow, say)
        if record.get("lost_bytes"):
            say(f"{record['lost_bytes']} bytes are missing from this log, because the node could not write them")
        if tracker.lease["kind"] == Kind.SHELL:
            for number, window in enumerate(tracker.node().ask("other_windows", **tracker.files)["names"], 2):
                say(f"lease {tracker.id}, window {number}:")
                copy_output(tracker, to_stdout, False, say, window=window)
