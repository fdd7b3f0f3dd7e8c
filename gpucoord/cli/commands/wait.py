"""Wait until leases have ended, and exit with the first code that is not 0.

A job gives its own exit code, or 128 plus the signal that killed it. The code
is 0 only if the lease completed. A job that was stopped and then exited with 0
gives 124 if its time ran out, and otherwise 143. If you interrupt this command,
the leases go on.

With --timeout, the code 110 means only that a lease has not ended yet. That
lease goes on. A job whose own code is 110 then gives 1.

For a job that failed, it also says why, if the job's node can tell.

Examples:
  gpu wait 12
  gpu wait 12 13 --timeout 90s --json
  id=$(gpu run -d -- python train.py) && gpu wait "$id"
"""

import argparse
import contextlib
import math
import time

from gpucoord.api import operations as ops
from gpucoord.cli.interrupts import OutOfTime, raise_on_interrupt, time_limit
from gpucoord.cli.lookup.lease_ids import lease_id
from gpucoord.cli.notices import connect_and_tell, dismiss_notices
from gpucoord.cli.output.json_result import add_json_flag, set_result
from gpucoord.cli.output.terminal import say
from gpucoord.cli.submit.requesting import exit_code_of
from gpucoord.client.connect import reach
from gpucoord.client.follow.tracker import Tracker
from gpucoord.common.errors import GpuError, TimedOut
from gpucoord.common.strings import commas
from gpucoord.common.units import parse_duration_or_zero
from gpucoord.text import describe

MOST_EXPLAINED = 10  # Each takes a call to a node, and nobody reads more.
LAST_LOOK_S = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", metavar="ID", nargs="+", help="Name the leases, with spaces or commas between them.")
    about = "Stop waiting after this time, such as 90s, and exit with 110. With 0, look only once."
    parser.add_argument("--timeout", metavar="TIME", type=parse_duration_or_zero, default=math.inf, help=about)
    add_json_flag(parser, "a list of the leases")


def run(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + args.timeout
    if args.json:
        raise_on_interrupt()
    with connect_and_tell(only_on_terminal=True) as backend:
        trackers = [Tracker.find(backend, lease_id(each), say) for each in ",".join(args.ids).split(",")]
    try:
        is_current = _wait(trackers, deadline)
    finally:
        set_result([tracker.lease for tracker in trackers])
    if ended := [tracker.id for tracker in trackers if tracker.ended]:
        with contextlib.suppress(OutOfTime), time_limit(LAST_LOOK_S):
            dismiss_notices(ended)
    if live := [f"lease {each.id} is {each.state}" for each in trackers if not each.ended]:
        doubt = "" if is_current else " (as last heard, because there is no answer now)"
        again = f"`gpu wait {' '.join(each.id for each in trackers)}` waits again"
        raise TimedOut(f"--timeout has passed, and {commas(live)}{doubt}. Nothing was stopped: {again}")
    code = next(filter(None, (exit_code_of(tracker.lease) for tracker in trackers)), 0)
    return GpuError.exit_code if code == TimedOut.exit_code and args.timeout < math.inf else code


def _wait(trackers: list[Tracker], deadline: float) -> bool:
    """Tell of each lease's end, until the deadline. Return False if the others' states may be out of date."""
    explained, is_current = 0, None
    for tracker in trackers:
        if is_current is None and not tracker.ended:
            try:
                with contextlib.closing(tracker), time_limit(deadline - time.monotonic()):
                    tracker.wait_for_end()
            except OutOfTime:
                is_current = _look_again(trackers)
        if not tracker.ended:
            continue
        say(f"lease {tracker.id} {describe.ending(tracker.lease)}")
        if tracker.is_sweep:
            from gpucoord.cli.sweep_members import warn_of_shared_output

            warn_of_shared_output(tracker)
        if explained < MOST_EXPLAINED and (tracker.state != "completed" or tracker.lease.get("usage")):
            from gpucoord.cli.failure_advice import tell_owner  # A short job that succeeds need not load it.

            explained += tell_owner(tracker)
    return is_current is not False


def _look_again(trackers: list[Tracker]) -> bool:
    """Refresh the leases, because any of them may have ended while we waited for the first."""
    with contextlib.suppress(OutOfTime, GpuError), time_limit(LAST_LOOK_S), reach() as backend:
        for tracker in (each for each in trackers if not each.ended):
            tracking = backend.call(ops.Track(lease=tracker.id))
            if tracking["token"] != tracker.tracking["token"]:  # Ids repeat after a restore.
                return False
            tracker.tracking = tracking
        return True
    return False
