"""`scancel`: releasing the caller's own leases, or sending them a signal."""

import argparse
import os
import signal
import sys
from collections.abc import Callable

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.common.errors import BadRequest, GpuError, Unreachable
from gpucoord.common.strings import excerpt, printable
from gpucoord.sbatch import values
from gpucoord.sbatch.shims.jobs import Job, JobId, Queue, read_states
from gpucoord.sbatch.shims.options import Options, split_list

DENIED = "Access/permission denied"


def options() -> Options:
    parser = Options("scancel", "Cancel your jobs, or send them a signal. A job must match all the options.")
    parser.add_argument("ids", metavar="ID", nargs="*", help="Name jobs, as in 12, 12_3 or 12_[3-5].")
    parser.listing("-u", "--user", about="Take the jobs of this person, who must be you.")
    parser.switch("--me", about="Take your own jobs.")
    parser.listing("-n", "--name", "--jobname", about="Take the jobs with this name.")
    parser.listing("-t", "--state", about="Take the jobs in this state.")
    parser.listing("-w", "--nodelist", about="Take the jobs on these nodes.")
    parser.add_argument("-s", "--signal", type=_signal, help="Send this signal to the job's steps, and cancel nothing.")
    parser.switch("-b", "--batch", about="Send the signal only to the batch script's shell.")
    parser.switch("-f", "--full", about="Send the signal to the script, its commands and its steps.")
    parser.switch("-v", "--verbose", about="Say what is done, and which jobs had already ended.")
    parser.switch("-Q", "--quiet", about="Do not complain about jobs that have ended.")
    return parser


def _signal(text: str) -> int:
    if not (number := values.signal_number(text)):
        raise BadRequest(f"Unknown job signal: {excerpt(text)}")
    return number


def run(args: argparse.Namespace, backend: Backend) -> int:
    queue, is_signal = Queue(backend, with_ended=False), args.signal not in (None, signal.SIGKILL)
    ids = [queue.resolve(JobId.read(word)) for text in args.ids for word in split_list(text)]
    if not (ids or args.user or args.me or args.name or args.state or args.nodelist):
        raise BadRequest("No job identification provided")
    if others := [name for name in args.user if not queue.is_me(name)]:
        raise BadRequest(f"{DENIED}: {excerpt(others[0])} is not you. An admin can use `gpu release ID`")
    live = [job for job in (queue.named(ids) if ids else queue.live()) if job.is_live]
    matches, code = _filter(args, queue, is_signal), 0
    for gone in dict.fromkeys(each.lease for each in ids if all(job.parent_id != each.lease for job in live)):
        # Slurm says nothing about a wrong id, and exits with 0. Scripts count only on the exit code.
        if not args.quiet and (is_signal or args.verbose or not queue.lease(gone)):
            _complain(gone, "Invalid job id specified")
            code |= is_signal
    for job in (each for each in live if matches(each) and not queue.is_mine(each)):
        _complain(job.id, f"{DENIED}: it is {job.owner}'s. An admin can use `gpu release {job.parent_id}`")
        code = 1
    in_part = {job.parent_id for job in live if not matches(job)} | {each.lease for each in ids if each.members}
    for label in _labels([job for job in live if matches(job) and queue.is_mine(job)], in_part):
        code |= not _act(label, args, backend, is_signal)
    return code


def _filter(args: argparse.Namespace, queue: Queue, is_signal: bool) -> Callable[[Job], bool]:
    states, nodes = read_states(args.state), set(values.host_names("nodelist", ",".join(args.nodelist)))

    def matches(job: Job) -> bool:
        return (
            (not states or job.state in states)
            and (not args.name or job.name in args.name)
            and (not nodes or not nodes.isdisjoint(job.nodes))
            and (queue.is_mine(job) or (bool(args.ids) and not (args.me or args.user)))
            # A booking is no job, and may have been hard to get, so only its id cancels it.
            and (bool(args.ids) or not job.lease["booked_at"])
            and (not is_signal or job.state == "RUNNING" or bool(args.ids and not job.members))
        )

    return matches


def _act(label: str, args: argparse.Namespace, backend: Backend, is_signal: bool) -> bool:
    job_id = label.replace(".", "_")
    if args.verbose:
        print(f"scancel: {f'Signal {args.signal} to' if is_signal else 'Terminating'} job {job_id}", file=sys.stderr)
    try:
        if is_signal:
            to_steps, to_script = args.full or not args.batch, args.full or args.batch
            backend.call(ops.SendSignal(lease=label, signal=args.signal, to_steps=to_steps, to_script=to_script))
        else:
            backend.call(ops.Release(lease=label))
    except Unreachable:
        raise
    except GpuError as error:
        _complain(job_id, str(error))
        return False
    return True


def _labels(jobs: list[Job], in_part: set[str]) -> list[str]:
    """Return the leases to act on. An array counts as one, unless only a part of it is meant.

    Waiting jobs come first, so that none starts on the GPUs that the others give back. The caller's own job is last.
    """
    own = os.environ.get("GPU_LEASE_ID", "")
    jobs = sorted(jobs, key=lambda job: job.state != "PENDING")
    labels = (label for job in jobs for label in (job.labels if job.parent_id in in_part else [job.parent_id]))
    return sorted(dict.fromkeys(labels), key=lambda label: label in (own, own.partition(".")[0]))


def _complain(job: str, problem: str) -> None:
    print(printable(f"scancel: error: Kill job error on job id {job}: {problem}"), file=sys.stderr)
