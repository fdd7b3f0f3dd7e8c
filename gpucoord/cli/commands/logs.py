"""Print a lease's output: all of it, while it runs and after it has ended.

A reservation's windows come one after another; -f follows the first. So do a
preempted job's starts, and -f follows it into the next.

Examples:
  gpu logs 12
  gpu logs 12 -f
"""

import argparse
import contextlib
from typing import Any

from gpucoord.cli.choosing import lease_id
from gpucoord.cli.finding import lease_with_session
from gpucoord.cli.terminal import say
from gpucoord.client.login import NodeLost
from gpucoord.client.output import copy_output
from gpucoord.client.tracker import Tracker
from gpucoord.client.trail import Trail
from gpucoord.nodes.payload import wire


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "id", metavar="ID", nargs="?", type=lease_id, help="default: the one I am in, my only one, or my last"
    )
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until it ends")


def run(args: argparse.Namespace) -> None:
    with lease_with_session(args.id, "logs", "log") as lease:
        if isinstance(lease, Trail):
            _copy(lease, args.follow)
            return
        earlier = lease.earlier_starts()
        for start in earlier:
            _copy(start, follow=False)
            say(f"lease {lease.id} was preempted here")
        if lease.state == "queued" and not args.follow:
            say(f"lease {lease.id} has not started{' again' * bool(earlier)}; `gpu logs {lease.id} -f` waits for it")
            return
        if earlier and lease.ended and not lease.lease["gpus"]:
            return
        lease.wait_for_start()
        while lease.lease["gpus"]:
            attempt = lease.files["attempt"]
            if _copy(lease, args.follow).get("outcome") != "preempted" or not args.follow:
                return
            say(f"lease {lease.id} was preempted here")
            lease.wait_for_restart(attempt)
            if lease.files["attempt"] == attempt:
                return


def _copy(lease: Tracker | Trail, follow: bool) -> dict[str, Any]:
    """One start's output. Returns its exit record."""
    node = lease.node()
    with contextlib.suppress(NodeLost):  # -f waits for it, and says so
        node.log_in()
    to_stdout = dict.fromkeys((wire.TERMINAL, wire.STDOUT, wire.STDERR), 1)
    record = copy_output(lease, to_stdout, follow, say)
    if record.get("lost_bytes"):
        say(f"{record['lost_bytes']} bytes are missing from this log, because the node could not write them")
    if lease.is_shell:
        for number, window in enumerate(node.ask("other_windows", **lease.files)["names"], 2):
            say(f"lease {lease.id}, window {number}:")
            copy_output(lease, to_stdout, False, say, window=window)
    return record
