"""Replay jobs through the scheduler, and print how long they would wait.

Without a TRACE, this command replays your team's history, with your nodes and
quotas. A TRACE is a CSV file in UTF-8. Its columns are job, user, submit_s,
duration_s, gpus and optionally limit_s. Weights and quotas then come from your
config. A job that is larger than a node takes whole nodes. The replay never
stops a job.

Examples:
  gpu simulate --add-nodes 1
  gpu simulate jobs.csv --nodes 4 --policy slurm --json
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence

from gpucoord.cli.output.json_result import print_json
from gpucoord.cli.output.spreadsheet import write_csv
from gpucoord.cli.output.terminal import Cell, say, table
from gpucoord.cli.simulation_input import Scenario, describe_nodes
from gpucoord.client.connect import connect
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.units import HOUR, format_duration
from gpucoord.scheduler.order.quotas import check_guarantees_fit
from gpucoord.scheduler.simulator.baselines import Fifo, Slurm
from gpucoord.scheduler.simulator.live import Live
from gpucoord.scheduler.simulator.replay import Run, Scheduler, Summary, Waits, replay, summarize

MOST_NODES, MOST_GPUS = 1024, 64
WAIT_TITLES = ("MEAN WAIT", "95% WITHIN", "LONGEST")


class Outcome(Summary):
    gpus_by_node: list[int]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", metavar="TRACE", nargs="?", help="Read the jobs from this file, or from standard input if it is -.")
    how_many = parser.add_mutually_exclusive_group()
    how_many.add_argument("--nodes", metavar="N", type=int, help="Simulate this many nodes. A TRACE needs this flag.")
    how_many.add_argument("--add-nodes", metavar="N", type=int, help="Add this many nodes like your largest one.")
    add("--gpus-per-node", metavar="N", type=int, help="Give each node N GPUs. With a TRACE, the default is 8.")
    about = "Use gpucoord's rules, or a baseline."
    add("--policy", choices=("default", "slurm", "fifo"), default="default", help=about)
    add("--schedule", metavar="FILE", help="Also write a CSV file with the columns job, start_s, end_s and nodes.")
    add("--json", action="store_true", help="Print JSON.")


def run(args: argparse.Namespace) -> None:
    _check(args)
    if args.trace:
        given = Scenario.of_file(args.trace)
    else:
        with connect() as backend:
            given = Scenario.of_history(backend)
    nodes = len(given.sizes) + args.add_nodes if args.add_nodes else args.nodes
    scenario = given.resized(nodes, args.gpus_per_node).without_misfits()
    runs, outcome = _replay(scenario, args.policy)
    is_resized = given.sizes and given.sizes != scenario.sizes
    today = _replay(given.without_misfits(), args.policy)[1] if is_resized else None
    if args.schedule:
        _write_schedule(args.schedule, runs)
    if args.json:
        print_json({"policy": args.policy, **outcome, **({"today": today} if today else {})})
    else:
        _print(args.policy, outcome, today)


def _check(args: argparse.Namespace) -> None:
    for flag, most in (("nodes", MOST_NODES), ("add-nodes", MOST_NODES), ("gpus-per-node", MOST_GPUS)):
        if (number := getattr(args, flag.replace("-", "_"))) is not None and not 1 <= number <= most:
            raise BadRequest(f"--{flag} cannot be {number}: give a number from 1 to {most}")
    if args.trace is not None and args.nodes is None:
        raise BadRequest("a trace does not say how many nodes there were: add --nodes N")
    paths = [args.trace or "", args.schedule or ""]
    if all(map(os.path.exists, paths)) and os.path.samefile(*paths):
        raise BadRequest("--schedule would overwrite the trace: name another file")


def _replay(scenario: Scenario, policy: str) -> tuple[list[Run], Outcome]:
    """Return when and where each job ran, and a summary of that."""
    jobs, sizes = scenario.jobs, list(scenario.sizes.values())
    scheduler: Scheduler
    if policy == "default":
        check_guarantees_fit(scenario.quotas, sum(sizes))
        scheduler = Live(scenario.sizes, scenario.policy, scenario.quotas)
    else:
        scheduler = Fifo(sizes) if policy == "fifo" else Slurm(sizes, len({job.user for job in jobs}))
    try:
        runs = replay(jobs, scheduler, _progress(len(jobs)))
    finally:
        if os.isatty(2):
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    started = {run.job for run in runs}
    if stuck := next((job for job in jobs if job not in started), None):
        raise BadRequest(f"job {stuck.id} needs {stuck.gpus} GPUs, more than a hard cap allows {stuck.user}: raise it")
    return runs, {"gpus_by_node": sizes, **summarize(runs, sum(sizes))}


def _progress(total: int) -> Callable[[int], None]:
    """Return a function that shows progress. It redraws one line on a terminal, and else prints a line now and then."""
    is_terminal, due = os.isatty(2), time.monotonic() + (0.5 if os.isatty(2) else 2)

    def report(started: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due, text = time.monotonic() + (0.2 if is_terminal else 5), f"replayed {started} of {total} jobs"
            if is_terminal:
                print(f"\rgpu: {text}", end="", file=sys.stderr, flush=True)
            else:
                say(text)

    return report


def _print(policy: str, outcome: Outcome, today: Outcome | None) -> None:
    def row(label: str, figures: Waits, last: str) -> list[Cell]:
        waits_h = figures["mean_wait_h"], figures["p95_wait_h"], figures["max_wait_h"]
        return [label, str(figures["jobs"]), *(format_duration(hours * HOUR) for hours in waits_h), last]

    def titles(first: str, last: str) -> list[Cell]:
        return [(title, "dim") for title in (first, "JOBS", *WAIT_TITLES, last)]

    clusters = [("today: ", today), ("with ", outcome)] if today else [("", outcome)]
    rows = [titles("", "BUSY")]
    rows += [row(when + describe_nodes(it["gpus_by_node"]), it, f"{it['utilization']:.0%}") for when, it in clusters]
    rows += [[""] * len(rows[0]), titles("USER, WITH THAT" if today else "USER", "GPU-HOURS")]
    rows += [row(user, figures, f"{figures['gpu_hours']:.1f}") for user, figures in outcome["users"].items()]
    print(f"Under the {policy} policy\n")
    print("\n".join(table(rows, ".>>>>>")))


def _write_schedule(path: str, runs: Sequence[Run]) -> None:
    try:
        with open(path, "w", newline="", encoding="utf-8") as file:
            write_csv(file, [("job", "start_s", "end_s", "nodes"), *map(_schedule_row, runs)])
    except OSError as error:
        raise GpuError(f"cannot write {path}: {error.strerror}. Choose another place") from None


def _schedule_row(run: Run) -> tuple[str, ...]:
    times = (f"{seconds:.6f}".rstrip("0").rstrip(".") for seconds in (run.start_s, run.end_s))
    return run.job.id, *times, "+".join(map(str, sorted(run.nodes)))
