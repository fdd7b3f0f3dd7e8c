"""Run a job that has ended again, with the same flags or with new ones.

For a sweep, the members that failed run again. If the sweep was released, all
that did not complete do. If all its members completed, they all run again.

The retry gets a new id, which is printed, and members keep their numbers. It
has the same command, directory and environment as before. Secrets are not
stored, so they come from this shell. If one is missing, nothing starts.
It runs the code as it is now, unless the job had --snapshot.

Work that did not complete is retried only once at a time. If its retry is still
live or has succeeded, this command starts nothing and prints that retry's id.
If several retries share a sweep's members, it prints all their ids with commas.
`gpu wait` and --after accept such a list. Completed work starts at every call.

Examples:
  gpu retry 12
  gpu retry 12 --min-mem 80G -t 12h
  gpu retry 12.7 -e BATCH=16
  gpu retry 13 --after 14
  gpu retry 13 --on node02 --without type
"""

import argparse
import os
from dataclasses import replace
from typing import TYPE_CHECKING

from gpucoord.api import operations as ops
from gpucoord.cli.interrupts import raise_on_interrupt
from gpucoord.cli.lookup.lease_ids import lease_id
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output.terminal import say
from gpucoord.cli.output.transfer_progress import TransferProgress
from gpucoord.cli.submit import flags, image_flags, requesting, retry_flags
from gpucoord.client.follow import provenance
from gpucoord.client.follow.tracker import Tracker
from gpucoord.client.named_gpus.requesting import with_gpus_as_numbered
from gpucoord.client.named_gpus.search import settings_in
from gpucoord.client.submit import earlier_job
from gpucoord.client.submit.job import Job
from gpucoord.client.submit.submission import Submission
from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import commas
from gpucoord.common.units import format_size
from gpucoord.model import request_json
from gpucoord.model.request import Request, Staging

if TYPE_CHECKING:
    from gpucoord.api.backend import Backend
    from gpucoord.api.leases import Retry


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpu retry ID [OPTIONS]"
    parser.add_argument("id", metavar="ID", type=lease_id, help="Name the job, the sweep or the member.")
    # A retry never stays in the foreground, but people who are used to `gpu run -d` type this flag.
    parser.add_argument("-d", "--detach", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="Print the new lease as JSON.")
    about = "Run the code that the job had, and not the code as it is now."
    parser.add_argument("--snapshot", action="store_true", help=about)
    retry_flags.add_flags(parser)
    image_flags.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    env = flags.read_environment(args)
    raise_on_interrupt()
    with connect_and_tell(only_on_terminal=args.json, needs_nodes=retry_flags.read_nodes(args) or ()) as backend:
        retry = backend.call(ops.PrepareRetry(lease=args.id, on=retry_flags.read_nodes(args)), None)
        if retry["nothing_left"]:
            return _report_earlier_retries(backend, retry["retried_as"], args)
        if retry["retried_as"]:
            say(f"some members are left out, because they have been retried in {commas(retry['retried_as'])}")
        submission = _prepare(backend, retry, env, args)
        if args.dry_run:
            return requesting.report_dry_run(submission, args.json)
        return requesting.submit_and_leave(submission, args.json, retry["retried_as"])


def _prepare(backend: "Backend", retry: "Retry", env: dict[str, str], args: argparse.Namespace) -> Submission:
    old, staging = request_json.from_json(retry["request"])
    request = retry_flags.changed(old, args)
    if old.is_batch:
        _check_fits_its_script(old, request, args)
    has_named_nodes = bool(request.on or request.needs.gpu_ids)
    if not (old.is_batch or backend.hides_other_gpus):
        request = _with_gpus_of_its_code(backend, request, env, args)
    if (share := request.needs.share_mib) and args.min_mem is not None and args.share is None:
        say(f"it keeps its --share {format_size(share)}. For more memory, give a larger --share, or add -g 1")
    staging = earlier_job.nodes_to_try(retry, staging, old.needs, request.needs, "on" in args.without)
    if request.needs != old.needs and staging.nodes:
        _check_fits_its_nodes(backend, retry, request, staging)
    again = earlier_job.describe(backend, retry, request, staging)
    job = Job(env=env, again=again, container=image_flags.read_container(args), has_named_nodes=has_named_nodes)
    if args.snapshot:
        job = replace(job, code_mode="snapshot")
        request = replace(request, snapshot=request.snapshot or job.snapshot)
    return Submission(backend, request, job, args.dry_run, staging, TransferProgress())


def _with_gpus_of_its_code(
    backend: "Backend", request: Request, env: dict[str, str], args: argparse.Namespace
) -> Request:
    """The retry runs the code as it is now, which may set CUDA_VISIBLE_DEVICES to other numbers than before."""
    if args.snapshot or request.snapshot:
        return request
    tracker = Tracker.find(backend, args.id, lambda _: None)
    facts = provenance.of_leases(backend, [tracker]).get(tracker.id)
    if not (facts and facts["command"]):
        return request
    if found := settings_in(" ".join(facts["command"]), facts["directory"], os.environ | env, "the command"):
        return with_gpus_as_numbered(request, found, backend, say)
    if request.needs.gpu_ids and not args.gpu_ids:
        say(f"it keeps its --gpu-ids {','.join(map(str, request.needs.gpu_ids))}. For any GPU, add --without gpu-ids")
    return request


def _check_fits_its_script(old: Request, new: Request, args: argparse.Namespace) -> None:
    """The tasks and the SLURM_* variables of a batch job were worked out for its GPUs, CPUs and nodes."""
    layouts = {(it.needs.gpus, it.needs.cpus, it.needs.node_count, it.rendezvous) for it in (old, new)}
    if len(layouts) > 1 or args.image or args.snapshot:
        raise BadRequest(
            "-g, --cpus, --nodes, --image and --snapshot cannot change a job from `gpu sbatch`. Submit its script "
            "again with options that override its own, as in `gpu sbatch --gres=gpu:2 -c 8 SCRIPT`"
        )


def _check_fits_its_nodes(backend: "Backend", retry: "Retry", request: Request, staging: Staging) -> None:
    """If no node of the earlier job fits the new request, add to the refusal what keeps the retry on those nodes."""
    try:
        backend.call(ops.PreviewRequest(request=replace(request, members=None, at_once=None), staging=staging))
    except BadRequest as error:
        if retry["is_moved"] or backend.call(ops.GetRoutes()).keys() <= set(staging.nodes):
            raise
        why = "where its files are" if retry["own_disks"] else "as the earlier job did"
        fix = "--without on" if retry["on"] and not retry["own_disks"] else "--on NODE"
        raise BadRequest(f"{error}. It stays on {commas(staging.nodes)}, {why}, unless you add {fix}") from None


def _report_earlier_retries(backend: "Backend", ids: list[str], args: argparse.Namespace) -> int:
    *others, last = ids
    tracker = Tracker.find(backend, last, say)
    code = requesting.report_earlier_retry(tracker, args.json, others)
    if tracker.state == "completed":
        say(f"`gpu retry {last}` runs that once more")
    elif not tracker.ended and (retry_flags.has_changes(args) or args.image):
        say(f"lease {last} keeps the flags that it has. To change them, `gpu release {last}` and repeat this command")
    return code
