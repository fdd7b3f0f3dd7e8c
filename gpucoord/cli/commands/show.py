"""Show one lease. If it waits: why, and behind whom.

Examples:
  gpu show 12
  gpu show 12 --json
"""

import argparse
from collections.abc import Iterator

from gpucoord.cli import describe
from gpucoord.cli.choosing import lease_id, lease_to_look_at
from gpucoord.cli.terminal import paint, print_json, say, wrap
from gpucoord.client.connection import connect
from gpucoord.client.tracker import Tracker
from gpucoord.model.units import format_duration

LABEL = 11
MOST_EVENTS = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "id", metavar="ID", nargs="?", type=lease_id, help="default: the one I am in, my only one, or my last"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    with connect() as connection:
        tracker = Tracker.find(connection, args.id or lease_to_look_at(connection, "gpu show {}"), say)
    if args.json:
        print_json(tracker.lease)
        return
    for label, text in _facts(tracker):
        if text:
            print(paint(label.ljust(LABEL), "dim") + "\n".join(wrap(text, " " * LABEL))[LABEL:])


def _facts(tracker: Tracker) -> Iterator[tuple[str, str | None]]:
    lease = tracker.lease
    yield "Lease", f"{lease['id']} ({lease['kind']}), {describe.owner(lease)}'s"
    yield "Name", lease["name"]
    yield "Note", lease["note"]
    if tracker.state == "queued":
        yield "State", f"queued, number {lease['position'] or 1} in line"
        yield "Waits for", lease["reason"]
    else:
        yield "State", describe.ending(lease) + ", in overtime" * lease["overtime"]
    yield "Node", tracker.node_trouble
    yield "GPUs", describe.place(lease["gpus"]) or f"{lease['gpu_count']} wanted"
    yield "Asked for", lease["time_s"] and format_duration(lease["time_s"]) + ", strict" * lease["strict"]
    yield "Submitted", describe.local_time(lease["submitted_at"])
    yield "Started", lease["started_at"] and describe.local_time(lease["started_at"])
    if tracker.ended:
        yield "Ended", describe.local_time(lease["ended_at"])
    elif lease["expires_at"]:
        yield "Ends", f"{describe.local_time(lease['expires_at'])} ({describe.time_left(lease)})"
    yield "Held", lease["started_at"] and format_duration(describe.held_s(lease) or 0)
    current = [each["detail"] for each in lease.get("incidents", ())]
    yield from (("Warning", detail) for detail in current)
    for event in [event for event in tracker.events if event["detail"] not in current][-MOST_EVENTS:]:
        yield "Earlier", f"{describe.local_time(event['at'])}: {event['detail']}"
