"""Show one lease. If it waits: why, behind whom, until when, and what would start now.

Examples:
  gpu show 12
  gpu show 12 --json
"""

import argparse
from collections.abc import Iterator
from typing import Any

from gpucoord.cli.choosing import lease_id, lease_to_look_at
from gpucoord.cli.inbox import connect_and_tell
from gpucoord.cli.terminal import paint, print_json, say, wrap
from gpucoord.client import describe
from gpucoord.client.prospects import alternatives, expected_start
from gpucoord.client.tracker import Tracker
from gpucoord.model.text import commas
from gpucoord.model.units import format_duration

LABEL = 11
MOST_EVENTS = 5
TIERS = {
    "cleared": "GPUs have been taken back for it",
    "booked": "it is booked",
    "boosted": "its owner is boosted",
    "guaranteed": "it is within a guarantee",
    "over_share": "its owner has had more than their share",
    "over_cap": "it is over a cap",
    "preemptible": "preemptible work goes last",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "id", metavar="ID", nargs="?", type=lease_id, help="default: the one I am in, my only one, or my last"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    with connect_and_tell(only_on_terminal=args.json) as connection:
        tracker = Tracker.find(connection, args.id or lease_to_look_at(connection, "gpu show {}"), say)
        advice = tracker.advice()
    if args.json:
        print_json(tracker.lease | advice)
        return
    for label, text in _facts(tracker, advice):
        if text:
            print(paint(label.ljust(LABEL), "dim") + "\n".join(wrap(text, " " * LABEL))[LABEL:])


def _facts(tracker: Tracker, advice: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    lease = tracker.lease
    yield (
        "Lease",
        f"{lease['id']} ({'preemptible ' * lease.get('preemptible', False)}{lease['kind']}), {describe.owner(lease)}'s",
    )
    yield "Name", lease["name"]
    yield "Note", lease["note"]
    if tracker.state == "queued":
        yield from _prospects(lease, advice)
    else:
        yield "State", describe.ending(lease) + ", in overtime" * lease["overtime"]
    yield "Node", tracker.node_trouble
    yield "GPUs", describe.place(lease["gpus"]) or f"{lease['gpu_count']} wanted"
    yield "Asked for", lease["time_s"] and format_duration(lease["time_s"]) + ", strict" * lease["strict"]
    yield "Max time", describe.max_time(lease)
    yield "Submitted", describe.local_time(lease["submitted_at"])
    yield "Started", lease["started_at"] and describe.local_time(lease["started_at"])
    if tracker.ended:
        yield "Ended", describe.local_time(lease["ended_at"])
    elif lease["expires_at"]:
        yield "Ends", f"{describe.local_time(lease['expires_at'])} ({describe.time_left(lease)})"
    yield "Held", lease["started_at"] and format_duration(describe.held_s(lease) or 0)
    current = [each["detail"] for each in lease.get("incidents", ())]
    yield "Warning", describe.warning(lease)
    yield from (("Warning", detail) for detail in current)
    for event in [event for event in tracker.events if event["detail"] not in current][-MOST_EVENTS:]:
        yield "Earlier", f"{describe.local_time(event['at'])}: {event['detail']}"


def _prospects(lease: dict[str, Any], advice: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    if lease.get("booked_at") and not lease["position"]:
        yield "State", lease["reason"]
        yield "Begins", describe.local_time(lease["booked_at"], "%a %b %d %H:%M %Z")
        return
    position, why = lease["position"] or 1, TIERS.get(lease.get("tier") or "")
    yield "State", f"queued, number {position} in line" + (f" ({why})" if why else "")
    yield "Waits for", lease["reason"]
    ahead, more = (
        commas(f"#{each['id']} {each['user']}" for each in advice["behind"]),
        position - 1 - len(advice["behind"]),
    )
    yield "Behind", ahead and ahead + f" and {more} more" * (more > 0)
    yield "Starts", expected_start(lease["eta"]) + ": what is in the way has no known end" * (not lease["eta"])
    yield "Or now", (ways := alternatives(advice["offers"])) and f"with {ways}"
