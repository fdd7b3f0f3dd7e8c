"""End a lease, or withdraw a request that waits. `gpu cancel` does the same.

Whatever the lease started gets the signal TERM, and then KILL after the
config's `kill_after` (60s by default). A lease from --export, --adopt or Python
started nothing, so no process gets a signal.

With --gpu-ids, a reservation gives back only those GPUs, which must be empty.
Releasing a booking does not stop the jobs in it.

Only a lease's owner or an admin may release it. An admin is asked to confirm,
and needs -y where there is no terminal. With --note, the owner is told why.

Examples:
  gpu release
  gpu release 12 13
  gpu release --all -y
  gpu release 12 --note "node02 must be rebooted"
  gpu release 12 --gpu-ids 2,3
"""

import argparse
import contextlib
import os
import signal
from typing import TYPE_CHECKING

from gpucoord.api import operations as ops
from gpucoord.cli.lookup.lease_ids import implied_lease, lease_id, no_lease
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.outcomes import Outcomes
from gpucoord.cli.output.json_result import add_json_flag
from gpucoord.cli.output.terminal import confirm, is_interactive, say
from gpucoord.cli.submit.shell_export import take_from_shell
from gpucoord.client.follow.tracker import Tracker
from gpucoord.common.errors import BadRequest, GpuError, NeedsYes
from gpucoord.common.strings import commas
from gpucoord.common.units import rough
from gpucoord.text import describe

if TYPE_CHECKING:
    from gpucoord.api.backend import Backend
    from gpucoord.api.leases import LeaseView, Tracking

PATIENCE_S = 10


def configure(parser: argparse.ArgumentParser) -> None:
    about = "Name the leases. The default is the one that this shell is in, or your only one."
    parser.add_argument("ids", metavar="ID", nargs="*", type=lease_id, help=about)
    about = "End all your leases. On a shared account, $GPU_USER is you."
    parser.add_argument("--all", action="store_true", help=about)
    parser.add_argument("-y", "--yes", action="store_true", help="Do not ask before stopping running work.")
    parser.add_argument("--note", metavar="TEXT", help="Say why. The owner is told, and everybody can see the note.")
    about = "End a lease whose node is gone. It counts as `lost`, and its work is stopped if the node comes back."
    parser.add_argument("--force", action="store_true", help=about)
    parser.add_argument(
        "--gpu-ids", metavar="2,3", help="Give back only these GPUs of a reservation, and keep the rest."
    )
    add_json_flag(parser, "a list of the leases")


def run(args: argparse.Namespace) -> None:
    if args.gpu_ids is not None:
        from gpucoord.cli.partial_release import give_back

        give_back(args)
        return
    if args.all and args.ids:
        raise BadRequest("--all takes no ids: give one or the other")
    with connect_and_tell() as backend:
        if args.all:
            ids = [lease["id"] for lease in backend.call(ops.GetMyLeases())["live"]]
        else:
            ids = list(dict.fromkeys(args.ids)) or [implied_lease(backend, "gpu release {}")]
        trackers = [Tracker.find(backend, each, say, to_manage=True) for each in ids]  # a wrong id releases none
        leases = [tracker.lease for tracker in trackers]
        if not leases:
            say(no_lease())
        if is_interactive() and not args.yes:
            _ask_before_stopping(trackers)
        elif not args.yes:
            _refuse_for_others(trackers)
        inside = os.environ.get("GPU_LEASE_ID")
        if inside in ids:  # we are about to be stopped with it
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # Waiting requests go first, so that none of them starts on GPUs that the others give back.
        leases.sort(key=lambda lease: (lease["id"] == inside, lease["state"] != "queued"))
        remarks = _what_outlives_bookings(backend, leases)
        with_note = {"note": args.note} if args.note else {}  # An older coordinator refuses even an empty note.
        before, released = {lease["id"]: lease for lease in leases}, dict[str, "Tracking"]()
        outcomes = Outcomes("id", list(dict.fromkeys(tracker.id for tracker in trackers)))

        def release(label: str) -> dict[str, object]:
            released[label] = backend.call(ops.Release(lease=label, force=args.force, **with_note))
            return {**released[label]["lease"], "was": before[label]["state"]}

        for label in before:
            outcomes.attempt(label, release)
    for label, tracking in released.items():
        with contextlib.closing(Tracker(backend, tracking, say)) as tracker:
            _report(tracker, before[label], is_ours=inside in ids)
        outcomes.note(label, {**tracker.lease, "was": before[label]["state"]})
    outcomes.raise_errors()
    for remark in remarks:
        say(remark)


def _what_outlives_bookings(backend: "Backend", released: "list[LeaseView]") -> list[str]:
    """Say what will become of the jobs in these bookings. They are leases of their own, so a release leaves them."""
    bookings, ids = {each["id"] for each in released if each["booked_at"]}, {each["id"] for each in released}
    live = backend.call(ops.GetStatus())["leases"] if bookings else []
    jobs = [each["id"] for each in live if each.get("in_booking") in bookings and not each["member_of"]]
    if not (jobs := [each for each in jobs if each not in ids]):
        return []
    return [
        "the booking's jobs go on: those that run keep their time, and the others wait in the ordinary queue. "
        f"To end them too: gpu release {' '.join(jobs)}"
    ]


def _ask_before_stopping(trackers: list[Tracker]) -> None:
    at_stake = [
        f"{what} (lease {tracker.id}, {rough(describe.held_s(tracker.lease) or 0)})"
        for tracker in trackers
        if not tracker.ended and (what := _at_stake(tracker))
    ]
    if at_stake and not confirm(f"Stop {commas(at_stake)}?"):
        raise GpuError("nothing was released")


def _refuse_for_others(trackers: list[Tracker]) -> None:
    """Refuse to release other people's leases. A wrong id in an admin's script must not cost somebody their work."""
    if theirs := [f"lease {each.id} is {_at_stake(each)}" for each in trackers if not (each.ended or each.is_mine)]:
        raise NeedsYes(
            f"nothing was released: {commas(theirs)}, and there is no terminal to ask on. To go ahead, add -y"
        )


def _at_stake(tracker: Tracker) -> str | None:
    lease = tracker.lease
    if not tracker.is_mine:
        return f"{describe.owner(lease)}'s {describe.title(lease)}"
    if tracker.state != "running":
        return None
    if tracker.is_sweep:
        return f"the sweep {lease['name']}, with {describe.progress(lease)}"
    if not tracker.is_shell:
        return (lease["name"] or "the job") if lease["kind"] == "job" else None
    if not tracker.node_trouble:
        with contextlib.suppress(GpuError):
            return commas(tracker.programs())
    return "whatever runs in the shell"


def _report(tracker: Tracker, before: "LeaseView", is_ours: bool) -> None:
    if before["ended_at"]:
        advice = ". For another, give its id" if is_ours else ""
        say(f"lease {tracker.id} had already ended: {describe.ending(before)}{advice}")
        return
    if not tracker.ended and not is_ours:  # our own lease ends only after we do
        tracker.catch_up(lambda: tracker.node_trouble, PATIENCE_S)
    if tracker.ended:
        say(f"lease {tracker.id} {'withdrawn' if before['state'] == 'queued' else tracker.state}")
    elif tracker.node_trouble:
        say(f"{tracker.node_trouble}; lease {tracker.id} stops when it is back. If it never will be, add --force")
    else:
        say(f"lease {tracker.id} is stopping; `gpu wait {tracker.id}` waits for that")
    if is_ours and tracker.holder:  # do this now, so that this shell's very next command sees no GPU
        take_from_shell(tracker, tracker.holder)
