"""Put somebody first in the queue until a deadline. Only an admin may do this.

That person's requests go before all others except bookings, and only hard caps
limit them. A boost stops no running work. Everybody sees it in `gpu status`.

Examples:
  gpu boost ann --until "fri 18:00" --note "paper deadline"
  gpu boost ann --off
"""

import argparse
import time

from gpucoord.api import operations as ops
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output.json_result import add_json_flag, set_result
from gpucoord.common.moments import parse_end
from gpucoord.common.strings import printable
from gpucoord.common.units import iso
from gpucoord.text import describe


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("user", metavar="NAME", help="Name the person or the account.")
    how = parser.add_mutually_exclusive_group(required=True)
    how.add_argument("--until", metavar="WHEN", help='End the boost at a time such as "fri 18:00", or after 2d.')
    how.add_argument("--off", action="store_true", help="End the boost now.")
    parser.add_argument("--note", metavar="TEXT", help="Show this reason in `gpu status`.")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    until = None if args.off else parse_end(args.until, time.time())
    with connect_and_tell() as backend:
        backend.call(ops.SetBoost(user=args.user, until=until, note=args.note))
    set_result({"user": args.user, "until": iso(until) if until else None, "note": args.note})
    news = f"goes first until {describe.full_time(until)}" if until else "is no longer boosted"
    print(printable(f"{args.user} {news}"))
