"""Play seeds of the fault simulation: `1000` is the first thousand, and `17-17` replays one and prints its story."""

import argparse
import gc
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.take_overs import WorldOfTakeOvers
from tests.simulation.world import BrokenPromise, World, simulate

TAKE_OVERS_EVERY = 5  # Seeds that are a multiple of this have several coordinators.
PROGRESS_EVERY = 250


def world_of(seed):
    return simulate(seed, World if seed % TAKE_OVERS_EVERY else WorldOfTakeOvers)


def play(seed):
    began = time.process_time()
    try:
        world = world_of(seed)
    except BrokenPromise as error:
        print(str(error).rpartition("\n")[2], flush=True)
        return Counter(failures=1)
    runs = [run for _, run in world.promises.runs()]
    return Counter(
        take_overs=len(world.machines) - 1,
        jobs=len(world.jobs),
        starts=len(runs),
        with_cpus_or_ram=sum(run.job.request.needs.takes_cpus_or_ram for run in runs),
        for_bookings=sum(bool(run.job.request.booking) for run in runs),
        after_requeue=sum(bool(run.restarts) for run in runs),
        kills=sum(line.endswith("is killed") for line in world.story) - len(world.machines),
        faults=world.faults.total(),
        cpu_seconds=time.process_time() - began,
    )


def main():
    parser = argparse.ArgumentParser(prog="scripts/simulate-faults", description=__doc__)
    parser.add_argument("seeds", nargs="?", default="10000", help="a count, or FIRST-LAST (default: 10000)")
    parser.add_argument(
        "-j", "--processes", type=int, help="how many seeds to play at once (default: one for each CPU)"
    )
    arguments = parser.parse_args()
    first, dash, last = arguments.seeds.partition("-")
    chosen = range(int(first), int(last) + 1) if dash else range(int(first))
    if len(chosen) == 1:
        print("\n".join(world_of(chosen[0]).story))
        return False
    totals = Counter()
    with ProcessPoolExecutor(arguments.processes, initializer=gc.freeze) as pool:
        for played, counts in enumerate(pool.map(play, chosen, chunksize=10), start=1):
            totals.update(counts)
            if played % PROGRESS_EVERY == 0 or played == len(chosen):
                print(f"{played} seeds:", ", ".join(f"{n:.0f} {name}" for name, n in totals.items()), flush=True)
    print(f"{totals['failures']} seeds broke a promise." if totals["failures"] else "All promises were kept.")
    return bool(totals["failures"])


if __name__ == "__main__":
    sys.exit(main())
