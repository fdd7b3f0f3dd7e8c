"""Enter a lease's tmux session, on whichever node it is.

Detach with Ctrl-B, D (or your own prefix): the lease goes on.

Examples:
  gpu attach
  gpu attach 12
"""

import argparse
import os

from gpucoord.cli import session
from gpucoord.cli.choosing import lease_id, lease_to_look_at
from gpucoord.cli.terminal import say
from gpucoord.client.connection import connect
from gpucoord.client.tracker import Tracker
from gpucoord.model.errors import BadRequest
from gpucoord.model.request import Kind


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", nargs="?", type=lease_id, help="default: my only lease")


def run(args: argparse.Namespace) -> int:
    with connect() as connection:
        tracker = Tracker.find(connection, args.id or lease_to_look_at(connection, "gpu attach {}"), say)
        if not Kind(tracker.lease["kind"]).has_session:
            raise BadRequest(f"lease {tracker.id} started nothing, so it has no session: see `gpu show {tracker.id}`")
        if not (os.isatty(0) and os.isatty(1)):
            raise BadRequest(f"attaching needs a terminal; `gpu logs {tracker.id} -f` does not")
        if "TMUX" in os.environ and os.environ.get("GPU_LEASE_ID") == tracker.id:
            raise BadRequest(f"this shell is in lease {tracker.id} already: name another")
        tracker.wait_for_start()
        return session.enter(tracker)
