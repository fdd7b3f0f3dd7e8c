"""Watch the whole cluster live, and act on it. Press ? to list the keys.

The screen shows every GPU, the queue, a timeline, fair shares and events. From
there you can reserve GPUs, drain them, and attach to, extend or release leases.

Examples:
  gpu top
  gpu top --filter user:ann
"""

import argparse
import gc
import os

from gpucoord.cli.team.new_nodes import join_new_nodes
from gpucoord.client.connect import connect
from gpucoord.client.connection import NobodyListens
from gpucoord.client.follow.cluster_state import Watch
from gpucoord.client.visiting import as_member_or_visitor
from gpucoord.common.errors import BadRequest


def configure(parser: argparse.ArgumentParser) -> None:
    about = "Show only what matches user:NAME, node:NAME or any other text."
    parser.add_argument("--filter", metavar="TEXT", default="", help=about)


def run(args: argparse.Namespace) -> int:
    if not (os.isatty(0) and os.isatty(1) and os.isatty(2)) or os.environ.get("TERM") == "dumb":
        raise BadRequest("this needs a terminal (over ssh, add -t); `gpu status` does not")
    try:
        backend = as_member_or_visitor(connect)
        join_new_nodes(backend)
        watch = Watch(backend)
    except NobodyListens:
        watch = None  # the screen says so, and waits for it
    gc.disable()  # imports make no garbage, and looking for it would take a tenth of the time to the first paint
    from gpucoord.tui.app import Top  # meanwhile, the coordinator works on its answer

    app = Top(watch, args.filter)
    gc.freeze()
    gc.enable()
    app.run()
    return app.return_code or 0
