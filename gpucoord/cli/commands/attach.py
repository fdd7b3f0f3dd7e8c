"""Enter a lease's tmux session, on whichever node it runs.

To leave the session and keep the lease, press Ctrl-B and then d. If you have
your own tmux prefix, use that in place of Ctrl-B.

Examples:
  gpu attach
  gpu attach 12
"""

import argparse
import os

from gpucoord.cli.lookup.lease_ids import lease_id
from gpucoord.cli.lookup.session_lookup import lease_with_session
from gpucoord.cli.output.terminal import say
from gpucoord.client.follow import attach
from gpucoord.client.follow.tracker import Tracker
from gpucoord.common.errors import BadRequest


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", nargs="?", type=lease_id, help="Name the lease, if you have more than one.")
    parser.add_argument("--on", metavar="NODE", help="Enter the session on this node, and not on the lease's first.")


def run(args: argparse.Namespace) -> int:
    with lease_with_session(args.id, "attach", "session") as lease:
        if not (os.isatty(0) and os.isatty(1)):
            raise BadRequest(f"attaching needs a terminal; `gpu logs {lease.id} -f` does not")
        if "TMUX" in os.environ and os.environ.get("GPU_LEASE_ID") == lease.id:
            raise BadRequest(f"this shell is in lease {lease.id} already: name another")
        if isinstance(lease, Tracker):
            lease.on = args.on
            if lease.is_sweep:
                raise BadRequest(
                    f"each member has its own session: name one, as in `gpu attach {lease.example_member()}`"
                )
            lease.wait_for_start()
        return attach.enter(lease, say)
