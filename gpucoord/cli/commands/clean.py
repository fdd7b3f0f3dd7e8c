"""Remove the logs of your ended leases, and what was kept for `gpu retry`.

It also removes old copies of the code that you submitted.

This command touches no running lease, no file that a job wrote, and nothing of
anybody else's. `gpu history` still lists the leases afterwards.

Examples:
  gpu clean --dry-run
  gpu clean
  gpu clean --older 1d
"""

import argparse
import time

from gpucoord.api import operations as ops
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output.json_result import set_result
from gpucoord.cli.output.terminal import say
from gpucoord.client.node_routes import NotJoined
from gpucoord.common.errors import GpuError
from gpucoord.common.strings import commas, count, printable
from gpucoord.common.units import format_bytes, parse_duration_or_zero
from gpucoord.node_programs.common.json_types import Cleaned


def configure(parser: argparse.ArgumentParser) -> None:
    about = "Clean only the leases that ended longer ago than this. The default is 30d, and 0 means all."
    parser.add_argument("--older", metavar="TIME", default="30d", help=about)
    parser.add_argument("--dry-run", action="store_true", help="Say what would be removed, and remove nothing.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(args: argparse.Namespace) -> None:
    older_s = parse_duration_or_zero(args.older)
    began, results, failed = time.monotonic(), {}, {}
    with connect_and_tell(only_on_terminal=args.json) as backend:
        live = [lease["id"] for lease in backend.call(ops.GetStatus())["leases"]]
        routes, user = backend.routes_to_logs(), backend.gpu_user
        for name, route in routes.items():
            which = {"others": [other for other in routes if other != name], "live": live, "user": user}
            try:
                node = backend.node_access(route).log_in()
                age_s = older_s + time.monotonic() - began  # a lease that began since then is not in `live`
                results[name] = node.ask("clean", "cleaning", older_s=age_s, dry_run=args.dry_run, **which)
            except NotJoined:
                continue
            except GpuError as error:
                say(str(error))
                failed[name] = {"error": error.as_json()}
    set_result([{"node": name, **each} for name, each in {**results, **failed}.items()])
    if not args.json:
        _report(results, args)
    if failed:
        raise GpuError(f"{commas(failed)} could not be cleaned: run `gpu clean` again later")


def _report(results: dict[str, Cleaned], args: argparse.Namespace) -> None:
    verb = "would remove" if args.dry_run else "removed"
    cleaned = {name: each for name, each in results.items() if each["bytes"] or each["leases"]}
    for name, each in cleaned.items():
        logs = (
            f"the logs of {count(len(each['leases']), 'lease')}" if each["leases"] else "what was kept of earlier jobs"
        )
        print(printable(f"{name}: {verb} {logs} ({format_bytes(each['bytes'])})"))
    if not cleaned:
        say(f"nothing is older than {args.older}. --older takes another age")
