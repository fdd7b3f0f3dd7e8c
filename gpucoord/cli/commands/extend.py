"""Give a lease more time.

A lease that is already past its time gets TIME from now. A reservation with no
end is kept for at least TIME, even if its GPUs stay empty.

An extension is refused only if it would exceed max_time, reach into planned
maintenance, delay a booking, or delay the request that is next for these GPUs.
A booking must also stay within the limits on bookings. Its jobs gain the time
too.

Examples:
  gpu extend 2h
  gpu extend 12 1d
"""

import argparse

from gpucoord.api import operations as ops
from gpucoord.cli.lookup.lease_ids import implied_lease, lease_id
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output.json_result import add_json_flag, set_result
from gpucoord.cli.output.terminal import say
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.units import format_duration, parse_duration
from gpucoord.text import describe


def configure(parser: argparse.ArgumentParser) -> None:
    about = "Name the lease. The default is the one that this shell is in, or your only one."
    parser.add_argument("id", metavar="ID", nargs="?", type=lease_id, help=about)
    parser.add_argument("time", metavar="TIME", help="Add this much time, such as 30m or 2h.")
    add_json_flag(parser, "the lease")


def run(args: argparse.Namespace) -> None:
    if args.time.isdigit() and args.id:
        raise BadRequest(f"{args.time!r} has no unit: for minutes, write `gpu extend {args.id} {args.time}m`")
    if args.time.isdigit():  # an id, or a time with no unit
        raise BadRequest(
            f"the time comes last, with a unit: write `gpu extend {args.time} 1h` or `gpu extend {args.time}m`"
        )
    seconds = parse_duration(args.time.removeprefix("+"))
    with connect_and_tell() as backend:
        chosen = args.id or implied_lease(backend, f"gpu extend {{}} {format_duration(seconds)}")
        answer = backend.call(ops.Extend(lease=chosen, seconds=seconds))
    lease = answer["lease"]
    is_extended = not answer["refusal"] and bool(lease["expires_at"] or describe.extension(lease, seconds))
    set_result({**lease, "is_extended": is_extended, "refusal": answer["refusal"]})
    if answer["refusal"]:
        end = f", and still ends {describe.local_time(lease['expires_at'])}" if lease["expires_at"] else ""
        print(f"lease {chosen} is kept{end}")
        say(answer["refusal"])
        return
    if lease["expires_at"]:
        print(f"lease {chosen} now ends {describe.local_time(lease['expires_at'])} ({describe.time_left(lease)})")
    elif news := describe.extension(lease, seconds):
        print(news)
    elif lease["max_time_s"]:
        raise BadRequest(describe.nothing_to_extend(lease))
    else:
        say(describe.nothing_to_extend(lease))
    if lease["strict"] and not answer["delivered"]:
        raise GpuError("its node has not heard yet, and enforces the old limit until it does: see `gpu status`")
