"""Run a command in tmux on GPUs of its own, and exit with its code.

It gets this directory and environment, on any node that shares the directory.
Keys and pipes reach it as if it ran here. Ctrl-C interrupts it; a closed
terminal does not. What it leaves running when it exits is stopped.

Examples:
  gpu run -- python train.py
  gpu run -g 4 -t 12h -d --note "ablation" -- torchrun train.py
  gpu run -d --preemptible -- python train.py --resume
  gpu run --on node02 --gpu-ids 0,1 -e SEED=3 -- ./evaluate.sh
"""

import argparse

from gpucoord.cli import flags, requesting
from gpucoord.cli.foreground import stay_with
from gpucoord.cli.inbox import connect_and_tell
from gpucoord.cli.interrupts import raise_on_interrupt
from gpucoord.cli.keyboard import Keyboard
from gpucoord.client.job import Job
from gpucoord.client.submission import Submission
from gpucoord.model.errors import BadRequest
from gpucoord.model.request import Kind


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpu run [OPTIONS] -- COMMAND [ARGUMENT ...]"
    parser.add_argument("-d", "--detach", action="store_true", help="print the lease's id and return")
    flags.add_request_flags(parser)
    parser.add_argument(
        "--preemptible",
        action="store_true",
        help="run on spare GPUs; be stopped, and started again, when others need them",
    )
    flags.add_environment_flags(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise BadRequest("there is no command to run: write it after --, as in `gpu run -- python train.py`")
    if args.json and not (args.detach or args.dry_run):
        raise BadRequest("--json goes with -d or --dry-run: in the foreground, the output is the job's")
    keyboard = Keyboard()
    job = Job(
        command,
        args.chdir,
        flags.read_environment(args),
        None if args.detach else keyboard.describe(),
        args.preemptible,
    )
    request = flags.read_request(args, Kind.JOB, name=job.label, attended=not args.detach, preemptible=args.preemptible)
    raise_on_interrupt()
    with connect_and_tell(only_on_terminal=args.json or not args.detach) as connection:
        submission = Submission(connection, request, job, args.dry_run)
        if args.dry_run:
            return requesting.report_dry_run(submission, args.json)
        if args.detach:
            return requesting.submit_and_leave(submission, args.json)
        return stay_with(requesting.submit_and_wait(submission), keyboard)
