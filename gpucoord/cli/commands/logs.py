"""Print a lease's output: all of it, while it runs and after it has ended.

A reservation's windows come one after another; -f follows the first.

Examples:
  gpu logs 12
  gpu logs 12 -f
"""

import argparse
import contextlib

from gpucoord.cli.choosing import lease_id
from gpucoord.cli.finding import lease_with_session
from gpucoord.cli.terminal import say
from gpucoord.client.login import NodeLost
from gpucoord.client.output import copy_output
from gpucoord.client.tracker import Tracker
from gpucoord.nodes.payload import wire


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "id", metavar="ID", nargs="?", type=lease_id, help="default: the one I am in, my only one, or my last"
    )
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until it ends")


def run(args: argparse.Namespace) -> None:
    with lease_with_session(args.id, "logs", "log") as lease:
        if isinstance(lease, Tracker):
            if lease.state == "queued" and not args.follow:
                say(f"lease {lease.id} has not started; `gpu logs {lease.id} -f` waits for it")
                return
            lease.wait_for_start()
        node = lease.node()
        with contextlib.suppress(NodeLost):  # -f waits for it, and says so
            node.log_in()
        to_stdout = dict.fromkeys((wire.TERMINAL, wire.STDOUT, wire.STDERR), 1)
        record = copy_output(lease, to_stdout, args.follow, say)
        if record.get("lost_bytes"):
            say(f"{record['lost_bytes']} bytes are missing from this log, because the node could not write them")
        if lease.is_shell:
            for number, window in enumerate(node.ask("other_windows", **lease.files)["names"], 2):
                say(f"lease {lease.id}, window {number}:")
                copy_output(lease, to_stdout, False, say, window=window)
