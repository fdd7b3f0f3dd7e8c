"""Take GPUs, and open a tmux shell that can use them.

You keep the GPUs until you release them or exit the shell. To leave the shell
and keep the GPUs, press Ctrl-B and then d.

After --time has passed, the lease ends as soon as its GPUs are empty. Without
--time, it ends when they have been empty for 4 hours. The shell then stays
open, but it sees no GPU.

Examples:
  gpu reserve -g 2 -t 2h
  gpu reserve --at "fri 09:00" -t 8h -g 4
  gpu reserve --at "fri 09:00" -t 2d -g 8 --for bob
  eval "$(gpu reserve --export)"
  gpu reserve --adopt --note "started before gpucoord"
"""

import argparse
import os
import time

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.cli.interrupts import raise_on_interrupt
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output.json_result import last_result, set_result
from gpucoord.cli.output.terminal import say
from gpucoord.cli.submit import flags, requesting
from gpucoord.cli.submit.shell_export import calling_shell, hand_to_shell
from gpucoord.client.connect import reach
from gpucoord.client.follow import attach
from gpucoord.client.reservation import holder_of
from gpucoord.client.submit.job import Job
from gpucoord.client.submit.submission import Submission
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.moments import parse_moment
from gpucoord.common.records import replace
from gpucoord.common.strings import commas
from gpucoord.model.request import Kind, Request


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpu reserve [OPTIONS]"
    add = parser.add_mutually_exclusive_group().add_argument
    about = "Print lines for `eval`, which give the GPUs to this shell until it ends."
    add("--export", action="store_true", help=about)
    add("--adopt", action="store_true", help="Lease the GPUs that your processes already use, with one lease per node.")
    add("--at", metavar="WHEN", help='Book the GPUs from this time, such as "fri 09:00" or +2h. This needs --time.')
    about = "Book for this person, even past their soft cap and booked_hours. Only admins may. It opens no shell."
    parser.add_argument("--for", dest="person", metavar="NAME", help=about)
    flags.add_request_flags(parser)


def run(args: argparse.Namespace) -> int:
    _refuse_contradictions(args)
    job = None
    if args.adopt:
        request = flags.read_request(args, Kind.ADOPTED, attended=False)
    elif args.export:
        request = flags.read_request(args, Kind.PROCESS, attended=True, holder=holder_of(calling_shell))
    elif args.person is not None:
        request = flags.read_request(args, Kind.BOOKING, attended=False, start_at=parse_moment(args.at, time.time()))
        request = replace(request, booked_for=args.person)
    else:
        start_at = None if args.at is None else parse_moment(args.at, time.time())
        request = flags.read_request(args, Kind.SHELL, attended=not (args.detach or start_at), start_at=start_at)
        job = Job(None, args.chdir, flags.read_environment(args))
    raise_on_interrupt()
    with connect_and_tell(only_on_terminal=args.json or args.export, needs_nodes=request.on) as backend:
        if args.adopt:
            return _adopt_all(_adoptable(backend, request), args)
        submission = Submission(backend, request, job, args.dry_run)
        if args.dry_run:
            return requesting.report_dry_run(submission, args.json)
        if args.detach or args.at:
            return requesting.submit_and_leave(submission, args.json)
        tracker = requesting.wait_for_start(requesting.submit(submission), submission)
        if request.holder:
            tracker.close()
            hand_to_shell(tracker, request.holder)
            if os.isatty(1):
                say('these lines do nothing until this shell runs them: paste them, or use eval "$(gpu reserve ...)"')
        elif os.isatty(0) and os.isatty(1):
            return attach.enter(tracker, say)
        else:
            say(f"there is no terminal here; `gpu attach {tracker.id}` enters its shell")
            print(tracker.id)
        return 0


def _refuse_contradictions(args: argparse.Namespace) -> None:
    if args.person is not None and args.at is None:
        raise BadRequest("--for makes a booking: add --at and --time")
    if args.person is not None and (args.chdir or args.env or args.port):
        raise BadRequest("a booking with --for opens no shell: leave out --chdir, --env and --port")
    if (args.export or args.adopt) and (args.chdir or args.env):
        raise BadRequest("--export and --adopt start nothing: leave out --chdir and --env")
    if args.export and args.detach:
        raise BadRequest("--export must wait for its GPUs, to print them: leave out -d, or add --no-wait")
    if args.adopt and args.gpus is not None:
        raise BadRequest("--adopt takes the GPUs that are in use: leave out -g, or choose among them with --gpu-ids")
    if args.json and not (args.detach or args.dry_run or args.adopt or args.at):
        raise BadRequest("--json goes with -d, --at, --adopt or --dry-run")


def _adoptable(backend: Backend, request: Request) -> list[Request]:
    """Return one request for each node where the user has work without a lease."""
    found, named = backend.call(ops.FindAdoptable(nodes=request.on)), request.needs.gpu_ids
    if named:
        found = {node: list(named) for node, indexes in found.items() if set(named) <= set(indexes)}
    if not found:
        which = f"GPU {commas(named)}" if named else "any GPU"
        raise GpuError(f"nothing to adopt: `gpu status` does not show {which} as unleased with only your processes")
    return [
        replace(request, on=(node,), needs=replace(request.needs, gpus=len(ids), gpu_ids=tuple(ids)))
        for node, ids in found.items()
    ]


def _adopt_all(requests: list[Request], args: argparse.Namespace) -> int:
    """In JSON, the result is that for the first node, and its key `others` has those for the rest."""
    code, results = 0, []
    try:
        for request in requests:
            code = max(code, _adopt(request, args))
            results.append(last_result())
    finally:
        if results and isinstance(first := results[0], dict):
            set_result({**first, "others": results[1:]})
    return code


def _adopt(request: Request, args: argparse.Namespace) -> int:
    with reach() as backend:
        submission = Submission(backend, request)
        return (requesting.report_dry_run if args.dry_run else requesting.submit_and_leave)(submission, args.json)
