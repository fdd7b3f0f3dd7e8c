"""Run a command on GPUs of its own, and exit with the command's exit code.

The command runs in tmux with your directory and environment, on any node that
shares the directory. Your keys and pipes reach it as if it ran here. Ctrl-C
interrupts it, but closing the terminal does not.

A job that waits runs your code as you submitted it. From a laptop, the project
travels to the node, and the results come back.

If the command exits with 0 and leaves processes running, the lease lasts until
they have ended, or have been idle for 30s.

Examples:
  gpu run -- python train.py
  gpu run -g 4 --type a100 -t 12h -d --note "ablation" -- python train.py
  gpu run --nodes 2 -g 8 -- torchrun train.py
  gpu run -d --param lr=1e-3,1e-4 -- python train.py --lr {lr} --out runs/{id}
  gpu run --share 10G --port auto -- jupyter lab --no-browser --port {port}
  gpu run --image pytorch/pytorch --mount /data -- python train.py
  gpu run -d --preemptible -- python train.py --resume
  gpu run -d --in 12 --array 0-9 -- python train.py
  gpu run --on node02 --gpu-ids 0,1 -e SEED=3 -- ./evaluate.sh
"""

import argparse
import os
import re

from gpucoord.api.backend import Backend
from gpucoord.cli.foreground.keyboard import Keyboard
from gpucoord.cli.interrupts import raise_on_interrupt
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output.terminal import say
from gpucoord.cli.output.transfer_progress import TransferProgress
from gpucoord.cli.submit import flags, image_flags, requesting
from gpucoord.client.submit.job import Job
from gpucoord.client.submit.placeholders import read_placeholders
from gpucoord.client.submit.submission import Submission
from gpucoord.client.submit.sweep_flags import read_sweep
from gpucoord.common.errors import BadRequest
from gpucoord.common.records import replace
from gpucoord.model.request import Request
from gpucoord.sbatch.header import advice_for_run


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpu run [OPTIONS] -- COMMAND [ARGUMENT ...]"
    flags.add_request_flags(parser)
    flags.add_job_flags(parser)
    image_flags.add_flags(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise BadRequest("there is no command to run: write it after --, as in `gpu run -- python train.py`")
    if args.json and not (args.detach or args.dry_run):
        raise BadRequest("--json goes with -d or --dry-run: in the foreground, the output is the job's")
    if "--" in command[1:] and args.command[0] != "--" and re.fullmatch(r"[0-9.]+|\w+=.*", command[0]):
        raise BadRequest(
            f"{command[0]!r} stands before --, and belongs to no flag: join values with commas, or repeat the flag"
        )
    if advice := advice_for_run(command):
        say(advice)
    env = flags.read_environment(args)
    flags.refuse_borrowed_files([*command, *args.param])
    sweep = read_sweep(args.array, args.param, env)
    braces = read_placeholders(command, env, sweep.params if sweep else {}, bool(sweep), args.port, args.image or "")
    keyboard = None if args.detach or sweep else Keyboard()
    if keyboard is None:
        flags.refuse_program_from_input(command)
    job = Job(command, args.chdir, env, keyboard.describe() if keyboard else None, sweep.for_nodes if sweep else None)
    job = replace(job, code_mode=args.code_mode, include=args.include, anywhere=args.anywhere)
    job = replace(job, container=image_flags.read_container(args), placeholders=braces.places)
    flags.check_code_flags(job)
    request = flags.read_job_request(args, job, sweep, attended=keyboard is not None)
    for remark in braces.remarks:
        say(remark)
    raise_on_interrupt()
    with connect_and_tell(only_on_terminal=args.json or not args.detach, needs_nodes=request.on) as backend:
        if not backend.hides_other_gpus:
            request, job = _with_gpus_as_numbered(request, job, backend)
        submission = Submission(backend, request, job, args.dry_run, progress=TransferProgress())
        if args.dry_run:
            if sweep:
                say(sweep.describe(command, braces.places))
            return requesting.report_dry_run(submission, args.json)
        if args.detach:
            return requesting.submit_and_leave(submission, args.json)
        tracker = requesting.submit(submission)
        from gpucoord.cli.foreground.follow import stay  # loads while the job is starting

        return stay(tracker, submission, keyboard)


def _with_gpus_as_numbered(request: Request, job: Job, backend: Backend) -> tuple[Request, Job]:
    script = " ".join(job.command or ())
    if not any(sign in script for sign in (".py", ".sh", ".bash", ".env", "./", "-m ", "CUDA_")):
        return request, job
    from gpucoord.client.named_gpus.search import settings_in  # Only a command that names code needs these.

    if not (found := settings_in(script, job.directory, os.environ | job.env, "the command")):
        return request, job
    from gpucoord.client.named_gpus.requesting import with_gpus_as_numbered

    job = replace(job, has_named_nodes=bool(request.on or request.needs.gpu_ids))
    return with_gpus_as_numbered(request, found, backend, say), job
