"""Show one lease in full.

If the lease waits, this command says why, who is ahead of it, when it should
start, and which other flags would let it start now.

Once it has started, this command draws its GPU use, GPU memory, CPUs and RAM
over time. For your own job, it also shows the command, the directory and the
commit.

For a sweep, it lists the members with their state, time and cause of failure.
Only the sweep's owner sees their parameters.

Examples:
  gpu show 12
  gpu show 12 --json
  gpu show 12 --csv
  gpu show 12 --diff | git apply
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpucoord.api import operations as ops
from gpucoord.cli import sweep_members
from gpucoord.cli.failure_advice import Findings, look_into
from gpucoord.cli.lookup.lease_ids import add_id_argument, lease_to_look_at
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output import member_table, usage_board
from gpucoord.cli.output.json_result import print_json
from gpucoord.cli.output.spreadsheet import write_csv
from gpucoord.cli.output.terminal import labelled, say
from gpucoord.client.follow import provenance
from gpucoord.client.follow.tracker import Tracker
from gpucoord.client.follow.tunnel import learn_ports, ssh_line
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.strings import commas, excerpt, printable
from gpucoord.common.units import format_duration, format_size
from gpucoord.model.request import Kind
from gpucoord.model.sweep import FAILURES, spell
from gpucoord.node_programs.common.files import log_path
from gpucoord.text import describe, failures
from gpucoord.text import provenance as about_job
from gpucoord.text.lists import first_few
from gpucoord.text.usage_graphs import held_resources

if TYPE_CHECKING:
    from gpucoord.api.backend import Backend
    from gpucoord.api.leases import Advice, LeaseView, UsageSeries
    from gpucoord.node_programs.common.json_types import CodeFacts, Provenance

    class Details(Advice, total=False):
        """What `gpu show --json` adds to the lease."""

        members: dict[str, list[int]]
        member_table: list[member_table.Member]
        shared_folders: dict[str, list[int]] | None
        log: str | None
        params: dict[str, str]
        code_changed: str
        command: list[str] | None
        image: str | None
        directory: str | None
        code: CodeFacts | None
        sent_to: str | None
        snapshot: str | None
        usage_series: UsageSeries | None
        advice: str | None


LABEL = 11
MOST_EVENTS, MOST_FILES, MOST_MEMBERS = 5, 3, 30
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
    add_id_argument(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print JSON.")
    form.add_argument("--csv", action="store_true", help="Print all the members of a sweep as CSV.")
    about = "Print the changes that were not committed when the job was submitted."
    form.add_argument("--diff", action="store_true", help=about)


def run(args: argparse.Namespace) -> None:
    with connect_and_tell(only_on_terminal=args.json or args.csv) as backend:
        tracker = Tracker.find(backend, args.id or lease_to_look_at(backend, "gpu show {}"), say)
        if args.diff:
            _print_diff(backend, tracker)
            return
        if args.csv:
            _print_csv(backend, tracker)
            return
        advice, shared_output = tracker.advice(), None
        details: Details = {"behind": advice["behind"], "offers": advice["offers"], "log": None}
        if tracker.is_sweep:
            details["members"] = backend.call(ops.GetSweepMembers(lease=tracker.id))
            private = sweep_members.facts_of(backend, tracker, details["members"])
            most, shared_output = None if args.json else MOST_MEMBERS, private.warning(tracker.id)
            details["member_table"] = sweep_members.rows(backend, tracker, details["members"], private, most)
            details["shared_folders"] = private.shared_folders if tracker.is_mine else None
        if tracker.is_mine and tracker.nodes and Kind(tracker.lease["kind"]).has_session:
            with contextlib.suppress(GpuError):
                _add_private_details(details, tracker)
        is_own_job = tracker.is_mine and tracker.lease["kind"] == Kind.JOB
        ran = provenance.of_leases(backend, [tracker]).get(tracker.id) if is_own_job else None
        details |= provenance.as_json(ran)  # type: ignore[typeddict-item]
        if ran and ran["copy"] and tracker.lease["snapshot"]:
            details["snapshot"] = ran["copy"]
        use = backend.call(ops.GetUsage(lease=tracker.id)) if tracker.lease.get("usage") else None
        details["usage_series"] = use["series"] if use else None
    findings = look_into(tracker, is_asked_for=True)
    details["advice"] = findings.advice
    if args.json:
        print_json({**tracker.lease, **details})
        return
    for label, text in (*_facts(tracker, details, ran, findings), ("Warning", shared_output)):
        if text:
            print(labelled(label, text, LABEL, "dim"))
    if use:
        print("", *usage_board.draw(tracker.lease, use, LABEL), sep="\n")
    if members := details.get("member_table"):
        print("", *member_table.lines(members), sep="\n")
        if (size := sum(map(len, details["members"].values()))) > len(members):
            say(f"these are {len(members)} of {size:,} members, failed ones first. --csv or --json lists all")


def _print_csv(backend: "Backend", tracker: Tracker) -> None:
    if not tracker.is_sweep:
        raise BadRequest(f"--csv lists the members of a sweep, and lease {tracker.id} is not one: use --json")
    by_state = backend.call(ops.GetSweepMembers(lease=tracker.id))
    private = sweep_members.facts_of(backend, tracker, by_state)
    write_csv(sys.stdout, member_table.csv_rows(sweep_members.rows(backend, tracker, by_state, private)))
    if warning := private.warning(tracker.id):
        say(warning)


def _print_diff(backend: "Backend", tracker: Tracker) -> None:
    if not tracker.is_mine or tracker.lease["kind"] != Kind.JOB:
        raise BadRequest(f"lease {tracker.id} is not a job of yours, and only a job's owner can see its code")
    for node in provenance.own_nodes(backend, tracker.nodes):
        node.log_in()
    ran = provenance.of_leases(backend, [tracker], with_diff=True).get(tracker.id)
    if ran is None or (ran["code"]["dirty"] and not ran.get("diff")):
        raise GpuError(
            f"no node has the code of lease {tracker.id}: its node does not answer, or `gpu clean` removed it"
        )
    if ran["code"]["dirty"] is None:
        raise BadRequest(f"lease {tracker.id} was not submitted in a git repository, so it has no diff")
    diff = ran.get("diff") or ""
    if not diff:
        say(f"lease {tracker.id} has no changes: it is {about_job.code(ran, tracker.id)}")
    elif sys.stdout.isatty():
        print("\n".join(printable(line.expandtabs()) for line in diff.removesuffix("\n").split("\n")))
    else:
        sys.stdout.buffer.write(diff.encode("utf-8", "surrogateescape"))


def _add_private_details(details: "Details", tracker: Tracker) -> None:
    """Add what only the lease's owner may see. Log in to the node only for what cannot be known otherwise."""
    node, lease = tracker.node(), tracker.lease
    if not tracker.node_trouble:
        learn_ports(tracker)
    details["log"] = log_path(node.state_dir or "~/.local/state/gpucoord", node=node.name, **tracker.files)
    if (lease["member_of"] or lease["code_changed"]) and not tracker.node_trouble:
        answer = node.ask("details", **tracker.files)
        if lease["member_of"]:
            details["params"] = answer["params"]
        if names := answer["changed_files"]:
            details["code_changed"] = first_few(names, MOST_FILES)


def _facts(
    tracker: Tracker, details: "Details", ran: "Provenance | None", findings: Findings
) -> Iterator[tuple[str, str | None]]:
    lease = tracker.lease
    kind = ("preemptible " if lease["preemptible"] else "") + ("sweep" if tracker.is_sweep else lease["kind"])
    yield "Lease", f"{lease['id']} ({kind})"
    yield "Owner", describe.owner(lease)
    yield "Name", lease["name"]
    yield "Note", lease["note"]
    yield "Project", lease.get("project")
    if tracker.state == "queued":
        yield from _wait_facts(lease, details)
    else:
        yield "State", describe.ending(lease) + (", in overtime" if lease["overtime"] else "")
        yield from _failure_facts(lease, findings)
    if (note := lease.get("release_note")) and note not in (lease["reason"] or ""):  # It ended in another way first.
        yield "Released", f'with the note "{note}"'
    yield "Node", tracker.node_trouble
    yield from _resource_facts(lease)
    if ran:
        yield from _code_facts(tracker, ran)
    yield from _job_facts(tracker, details)
    if lease["time_s"]:
        yield "Asked for", format_duration(lease["time_s"]) + (", strict" if lease["strict"] else "")
    yield "Max time", describe.max_time(lease)
    yield "Submitted", lease["submitted_at"] and describe.local_time(lease["submitted_at"])
    yield "Started", lease["started_at"] and describe.local_time(lease["started_at"])
    if lease["ended_at"]:
        yield "Ended", describe.local_time(lease["ended_at"])
    elif lease["expires_at"]:
        yield "Ends", f"{describe.local_time(lease['expires_at'])} ({describe.time_left(lease)})"
    yield "Took" if tracker.is_sweep else "Held", lease["started_at"] and format_duration(describe.held_s(lease) or 0)
    yield "Log", details["log"] and f"{tracker.nodes[0]}:{details['log']}"
    current = [each["detail"] for each in lease["incidents"]]
    yield "Warning", describe.warning(lease)
    yield from (("Warning", detail) for detail in current)
    for event in [event for event in tracker.events if event["detail"] not in current][-MOST_EVENTS:]:
        yield "Earlier", f"{describe.local_time(event['at'])}: {event['detail']}"


def _resource_facts(lease: "LeaseView") -> Iterator[tuple[str, str | None]]:
    if lease["gpus"]:
        share = f"{format_size(lease['share_mib'])} of " if lease["share_mib"] else ""
        yield "GPUs", commas(filter(None, [share + describe.place(lease["gpus"]), describe.idle_time(lease)]))
    elif nodes := describe.nodes(lease):
        yield "GPUs", f"none, on {commas(nodes)}"
    else:
        yield "GPUs", f"wanted: {describe.wants(lease)}"
        return
    yield from held_resources(lease)


def _failure_facts(lease: "LeaseView", findings: Findings) -> Iterator[tuple[str, str | None]]:
    if lease["sweep"] and not lease["ended_at"]:  # Later they are part of its state.
        yield "Causes", failures.counted(lease["sweep"].get("causes", {}))
    member = "" if findings.source == lease["id"] else f"{findings.source}: "
    yield "Error", findings.line and member + findings.line
    yield "Advice", findings.advice and member + findings.advice


def _code_facts(tracker: Tracker, ran: "Provenance") -> Iterator[tuple[str, str | None]]:
    yield "Command", about_job.command(ran)
    if image := ran.get("image"):
        yield "Image", image
    yield "Directory", ran["directory"]
    yield "Sent to", ran["sent_to"] and ":".join([*tracker.nodes[:1], ran["sent_to"]])
    yield "Code", about_job.code(ran, tracker.id)
    if ran["copy"] and not tracker.lease["snapshot"]:
        names = first_few(ran["frozen_files"], MOST_FILES) or "the repository"
        yield "Copy", f"it started in a copy of the submitted code, because {names} had changed"


def _job_facts(tracker: Tracker, details: "Details") -> Iterator[tuple[str, str | None]]:
    lease = tracker.lease
    if lease["sweep"]:
        limit = lease["sweep"]["at_once"]
        yield "Progress", describe.progress(lease) + (f"; at most {limit} at a time" if limit else "")
        for state in ("running", *FAILURES):
            yield state.capitalize(), excerpt(spell(details["members"].get(state, ())), 400)
        has_waiting_member = lease["state"] == "running" and (lease["position"] or lease.get("in_booking"))
        yield "Waits for", lease["reason"] if has_waiting_member else None
    yield "Params", " ".join(f"{name}={value}" for name, value in details.get("params", {}).items())
    yield "After", commas(lease["after"])
    yield "Restarts", f"{lease['restarts']} in a row" if lease["restart"] else None
    yield "Snapshot", details.get("snapshot", lease["snapshot"])
    yield "Retry of", lease.get("retry_of")
    yield "Booking", lease.get("in_booking")
    yield "Booked by", lease.get("booked_by")
    yield "Its jobs", f"have {describe.place(lent)}" if (lent := lease.get("lent")) else None
    if changed := details.get("code_changed") or lease["code_changed"]:
        yield "Changed", f"between submission and start: {changed}"
    ports = list(filter(None, describe.ports(lease)))
    if ports and lease["state"] == "running" and tracker.is_mine and not tracker.is_sweep:
        with contextlib.suppress(GpuError):
            yield "Tunnel", ssh_line(tracker.node(), ports)


def _wait_facts(lease: "LeaseView", advice: "Advice") -> Iterator[tuple[str, str | None]]:
    if lease["booked_at"] and not lease["position"]:
        yield "State", lease["reason"]
        yield "Begins", describe.local_time(lease["booked_at"], "%a %b %d %H:%M %Z")
        return
    if not lease["position"] and lease["reason"]:
        yield "State", f"queued: {lease['reason']}"
        return
    position, why = lease["position"] or 1, TIERS.get(lease["tier"] or "")
    yield "State", f"queued, number {position} in line" + (f" ({why})" if why else "")
    yield "Waits for", lease["reason"]
    named = [f"#{each['id']} {each['user']}" for each in advice["behind"]]
    unnamed = position - 1 - len(named)
    yield "Behind", commas(named) + (f" and {unnamed} more" if named and unnamed > 0 else "")
    unknown = "unknown: what is in the way has no known end"
    yield "Starts", describe.expected_start(lease["eta"]) if lease["eta"] else unknown
    flags = describe.alternatives(lease, advice["offers"])
    yield "Advice", flags and f"a new request would start now with {flags}"
