"""Show every GPU, who holds it and for how long, and who waits.

A GPU is `free` only if a fresh reading shows nothing on it. It is `unleased` if
somebody uses it without a lease, and then nobody else is given it. `idle 25m`
means that somebody holds the GPU, and has done nothing on it for 25 minutes.

`CPU 3/16 (8 leased)` means that 3 of a node's 16 CPUs are busy, and that --cpus
has taken 8. RAM reads alike. A lease's own use follows it, if there is room.

On a node, this works without joining. It then shows no job names or notes.

If the coordinator is down, this command shows the GPUs of this machine, and
exits with 69.

Examples:
  gpu
  gpu status --mine
  gpu status --json
  gpu status --prometheus
"""

import argparse
import sys

from gpucoord.api import operations as ops
from gpucoord.cli.notices import take_notices
from gpucoord.cli.output import status_board
from gpucoord.cli.output.json_result import print_json
from gpucoord.cli.output.terminal import say
from gpucoord.cli.team.new_nodes import join_new_nodes
from gpucoord.client.connect import connect
from gpucoord.client.visiting import as_member_or_visitor, how_to_join
from gpucoord.common.errors import BadRequest, Unreachable


def configure(parser: argparse.ArgumentParser) -> None:
    about = "Show only your own leases. On a shared account, $GPU_USER is you."
    parser.add_argument("--mine", action="store_true", help=about)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print JSON.")
    form.add_argument("--prometheus", action="store_true", help="Print metrics for node_exporter's textfile collector.")


def run(args: argparse.Namespace) -> None:
    if args.prometheus and args.mine:
        raise BadRequest("--prometheus gives the metrics of the whole cluster: leave out --mine")
    if args.prometheus:
        _print_metrics()
        return
    try:
        with as_member_or_visitor(connect) as backend:
            status = backend.call(ops.GetStatus())
            if status["you"].get("is_visitor"):
                notices = [] if args.json else [how_to_join(backend.address)]
            else:
                notices = take_notices(backend, only_on_terminal=args.json)
            if backend.team and any(node["name"] not in backend.team["nodes"] for node in status["nodes"]):
                join_new_nodes(backend)
    except Unreachable:
        if args.mine:  # This machine's readings do not say who has a lease.
            raise
        from gpucoord.cli.output import local_status  # loads the probe

        local_status.show_this_machine(args.json)
        raise
    if args.mine:
        from gpucoord.cli.output import own_leases

        if args.json:
            print_json(own_leases.narrowed(status))
        else:
            print("\n".join(own_leases.draw(status)), flush=True)
    elif args.json:
        print_json(status)
    else:
        print("\n".join(status_board.draw(status)), flush=True)
    for message in (*status["coordinator"]["problems"], *notices):  # last, so that the table does not scroll them away
        say(message)


def _print_metrics() -> None:
    from gpucoord.cli.output.prometheus import exposition

    status = None
    try:
        with as_member_or_visitor(connect) as backend:
            status = backend.call(ops.GetStatus())
    finally:
        sys.stdout.buffer.write(exposition(status).encode())  # UTF-8, whatever cron's locale
