"""Submit a Slurm batch script, and print its id.

The options and the #SBATCH lines are read as Slurm reads them. The job is an
ordinary lease. It gets the SLURM_* variables, and its output goes to
slurm-ID.out. It gets no GPU unless it asks for one.

These options are honoured:
  GPUs     --gres=gpu[:TYPE][:N], -G, --gpus-per-node, --gpus-per-task, -C
  Tasks    -N, -n, --ntasks-per-node, --ntasks-per-gpu, -w, -x, --exclusive
  Size     -c, --cpus-per-gpu, --mem, --mem-per-cpu, --mem-per-gpu, -t
  Order    -a, -b, -d (afterok, afterany, afternotok, singleton)
  Files    -o, -e, -i, --open-mode, -D
  Job      -J, --comment, --export, --signal, --requeue, --no-requeue, --wrap
  Our own  --project and --anywhere, as in `gpu run`. Slurm has neither
  Command  --parsable, -W, -Q, --test-only, and --json for the lease as JSON

Partitions, accounts, QOS and mail are ignored, and one line says so. An option
that would change the result, and cannot be honoured, is refused.

Examples:
  gpu sbatch train.sbatch
  gpu sbatch --gres=gpu:2 --time=30 --wrap 'python train.py'
  id=$(gpu sbatch --parsable prepare.sh)
  gpu sbatch --dependency=afterok:$id --array=0-9%2 train.sh
"""

import argparse
import contextlib
import os
from collections.abc import Sequence

from gpucoord import __version__
from gpucoord.api import operations as ops
from gpucoord.cli import verbs
from gpucoord.cli.interrupts import raise_on_interrupt
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output import json_result
from gpucoord.cli.output.terminal import say
from gpucoord.cli.submit import requesting
from gpucoord.client.connect import connect
from gpucoord.client.follow.tracker import Tracker
from gpucoord.client.submit.submission import Submission
from gpucoord.common.units import format_duration
from gpucoord.model.sweep import MOST_MEMBERS
from gpucoord.sbatch import options, script, submit
from gpucoord.text import describe


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpu sbatch [OPTIONS] SCRIPT [ARGUMENT ...]"
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.prefix_chars = "\0"  # No word can begin with this, so argparse leaves every option to Slurm's rules.


def run(args: argparse.Namespace) -> int:
    return sbatch(args.words)


def sbatch(words: Sequence[str]) -> int:
    """Do what Slurm's `sbatch` does with these arguments, and return the exit code."""
    typed = options.read_words(words)[0]
    if "help" in typed or "version" in typed:
        print(verbs.load("sbatch")[1].format_help().rstrip() if "help" in typed else f"gpu {__version__}")
        return 0
    if "json" in typed:
        json_result.begin()
    batch = script.read(words, os.environ)
    settings = batch.settings
    raise_on_interrupt()
    with connect_and_tell(only_on_terminal=True) as backend:
        submission = submit.prepare(backend, batch, (lambda _: None) if "quiet" in settings else say)
        if "test-only" in settings:
            return requesting.report_dry_run(submission, as_json="json" in typed)
        tracker = requesting.submit(submission)
        json_result.set_result(tracker.lease)
        if "parsable" in settings or "quiet" not in settings:
            print(tracker.id if "parsable" in settings else f"Submitted batch job {tracker.id}", flush=True)
        submission.before_leaving(tracker)
        _tell_of_terms(tracker, submission)
        return _wait(tracker) if "wait" in settings else 0


def _tell_of_terms(tracker: Tracker, submission: Submission) -> None:
    if (limit := submission.request.time_s) and not tracker.is_sweep:
        say(f"job {tracker.id} can run for {format_duration(limit)}. After that, it is stopped")
    if submission.sent_for(tracker):
        say(f"the project travels to the job's node. `gpu fetch {tracker.id}` brings back its output and results")


def _wait(tracker: Tracker) -> int:
    """Like Slurm, return the highest code of an array's tasks, and 1 for a job that did not end by itself."""
    with contextlib.closing(tracker):
        tracker.wait_for_end()
    json_result.set_result(tracker.lease)
    if tracker.state == "completed":
        return 0
    say(f"lease {tracker.id} {describe.ending(tracker.lease)}")
    leases = [tracker.lease]
    if tracker.is_sweep:
        with connect() as again:  # The coordinator may have restarted since the job was submitted.
            leases = list(again.past_leases(ops.SearchHistory(limit=MOST_MEMBERS, sweep=tracker.id)))
    return max([1, *(it["exit_code"] or 1 for it in leases if it["state"] == "failed" and not it["signal"])])
