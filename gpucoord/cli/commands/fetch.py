"""Bring back the files that a job made or changed on a node.

This is for a job whose project has travelled, as from a laptop. It also works
while the job runs. After a broken link, it goes on where it stopped.

A file that you changed, or that the job never had, is not replaced. The job's
file gets a second name, such as notes.gpu-12.txt.

Examples:
  gpu fetch 12
  gpu fetch 12 checkpoints/best.pt logs
  gpu fetch 12 --to ~/results
"""

import argparse
import os
from typing import TYPE_CHECKING

from gpucoord.cli.interrupts import raise_on_interrupt
from gpucoord.cli.lookup.lease_ids import add_id_argument, lease_to_look_at
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output import fetch_report
from gpucoord.cli.output.json_result import set_result
from gpucoord.cli.output.terminal import say
from gpucoord.cli.output.transfer_progress import TransferProgress
from gpucoord.client.follow import provenance
from gpucoord.client.follow.tracker import Tracker
from gpucoord.client.travel.destination import Fetched
from gpucoord.client.travel.fetching import Fetch
from gpucoord.client.travel.sent_record import SentRecord
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.strings import commas, count
from gpucoord.model.request import Kind

if TYPE_CHECKING:
    from gpucoord.api.backend import Backend


def configure(parser: argparse.ArgumentParser) -> None:
    add_id_argument(parser)
    about = "Bring back only these files or folders, whichever job made them."
    parser.add_argument("paths", metavar="PATH", nargs="*", help=about)
    parser.add_argument("--to", metavar="DIR", help="Put the files in this folder, and not in the project.")
    parser.add_argument("--json", action="store_true", help="Print what was brought back as JSON.")


def run(args: argparse.Namespace) -> int:
    raise_on_interrupt()
    with connect_and_tell(only_on_terminal=args.json) as backend:
        tracker = Tracker.find(backend, args.id or lease_to_look_at(backend, "gpu fetch {}"), say)
        _check_has_results(tracker)
        record = SentRecord.read(provenance.submission_of(backend, tracker))
        folder = args.to or record.root
        if folder is None:
            return _explain_where_results_are(backend, tracker)
        if not (args.to or os.path.isdir(folder)):
            raise BadRequest(f"the project is no longer in {folder}: name its folder with --to DIR")
        wanted = [_in_project(path, record) for path in args.paths]
        os.makedirs(folder, exist_ok=True)
        fetch = Fetch(tracker.files["token"], tracker.id, record, folder, TransferProgress(), wanted)
        try:
            has_run, errors = _from_all_nodes(backend, tracker, fetch)
        finally:
            fetch_report.tell(fetch)
            _set_result(os.path.realpath(folder), fetch.fetched)
        if errors:
            raise GpuError(f"{'; '.join(errors)}. `gpu fetch {tracker.id}` goes on where this has stopped")
        if not has_run:
            return _explain_where_results_are(backend, tracker, was_sent=record.root is not None)
    _tell_of_the_rest(fetch)
    if refused := fetch.fetched.refused:
        raise GpuError(f"{count(len(refused), 'file')} did not come back. `gpu fetch {tracker.id}` tries again")
    return 0


def _check_has_results(tracker: Tracker) -> None:
    if not tracker.is_mine:
        raise BadRequest(f"lease {tracker.id} is {tracker.lease['user']}'s, and only they can fetch its results")
    if tracker.lease["kind"] != Kind.JOB:
        raise BadRequest(f"lease {tracker.id} is not from `gpu run`, so no project was sent: copy its files with scp")
    if not (tracker.lease["started_at"] or tracker.tracking["earlier"]):
        when = "never started" if tracker.ended else f"has not started yet. `gpu wait {tracker.id}` waits for its end"
        raise BadRequest(f"lease {tracker.id} has no results, because it {when}")


def _in_project(path: str, record: SentRecord) -> str:
    """A path starts from the current directory if that is in the project, and otherwise from the project's top."""
    root, here = record.root or "/project", os.getcwd()
    start = here if os.path.commonpath([root, here]) == root else root
    inside = os.path.relpath(os.path.join(start, path), root)
    if inside.partition("/")[0] == "..":
        raise BadRequest(f"{path} is not in the job's project: give a path such as outputs/model.pt")
    return inside


def _from_all_nodes(backend: "Backend", tracker: Tracker, fetch: Fetch) -> tuple[bool, list[str]]:
    """Return whether the job has run in a place on any node, and the error of each node that failed."""
    has_run, errors = False, []
    for node in provenance.own_nodes(backend, tracker.nodes or None):
        try:
            has_run |= fetch.from_node(node.log_in())
        except GpuError as error:
            errors.append(str(error))
    return has_run, errors


def _explain_where_results_are(backend: "Backend", tracker: Tracker, was_sent: bool = False) -> int:
    facts = provenance.of_leases(backend, [tracker]).get(tracker.id)
    where = commas(tracker.nodes) or "its nodes"
    if facts is None or (facts["sent_to"] and was_sent):
        raise GpuError(f"the files of lease {tracker.id} were not found on {where}: see `gpu show {tracker.id}`")
    if facts["sent_to"]:
        raise BadRequest(
            f"lease {tracker.id} was sent from another machine: name a folder for its results with --to DIR"
        )
    say(f"lease {tracker.id} did not travel, so its results are where it ran: {facts['directory']} on {where}")
    _set_result(None, Fetched())
    return 0


def _tell_of_the_rest(fetch: Fetch) -> None:
    fetched = fetch.fetched
    if missing := [path for path in fetch.wanted if not fetch.has_found(path)]:
        if all(os.path.basename(path).isdecimal() for path in missing):
            other = os.path.basename(missing[0])
            raise BadRequest(f"no job has made a file at {commas(missing)}. For lease {other}, run `gpu fetch {other}`")
        raise BadRequest(f"no job has made a file at {commas(missing)}. `gpu fetch {fetch.label}` brings all results")
    if not (fetched.files or fetched.refused):
        say(
            f"you have all its results: {count(fetched.unchanged, 'file')}"
            if fetched.unchanged
            else "no file on the node is its result"
        )


def _set_result(folder: str | None, fetched: Fetched) -> None:
    set_result(
        {"directory": folder, "files": fetched.files, "kept_both": fetched.kept_both, "refused": fetched.refused}
    )
