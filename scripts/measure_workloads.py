"""A large sweep's cost to a real coordinator, and the cost of choosing GPUs by their links."""

import random
import socket
import statistics
import sys
import time
from itertools import combinations

from gpucoord.ledger.file import open_database
from gpucoord.ledger.ledger import Ledger
from gpucoord.lifecycle.sweeps import member_of
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Slot, State
from gpucoord.model.reading import GpuReading
from gpucoord.model.snapshot import Gpu, GpuState
from gpucoord.scheduler.placement.topology import best_connected
from scripts.measuring import BIN, GPUS, median_seconds, report, running_lab
from tests.support.waiting import eventually

NODES, MEMBERS, LOGGED = 2, 10_000, 500
LINKS = ["NV1", "NV2", "PIX", "PHB", "NODE", "SYS"]


def status_s(lab):
    return median_seconds({"gpu": ([BIN / "gpu", "status"], lab.env)})["gpu"]


def choice_ms(seed):
    """The worst case: 8 of 16 GPUs, with links at random, and nothing cached."""
    dice, links = random.Random(seed), [["X"] * 16 for _ in range(16)]
    for one, other in combinations(range(16), 2):
        links[one][other] = links[other][one] = dice.choice(LINKS)
    pool = [Gpu(GpuReading(index, links=tuple(row)), GpuState.FREE) for index, row in enumerate(links)]
    began = time.perf_counter()
    best_connected(pool, 8)
    return (time.perf_counter() - began) * 1000


def table_seconds(lab, sweep):
    """Time the table of a sweep whose members have all ended. They are written into the ledger, and not run."""
    lab.kill_coordinator()
    with open_database(lab.ledger_path, socket.gethostname()) as db:
        ledger = Ledger(db)
        whole = next(lease for lease in ledger.live.values() if lease.id == int(sweep))
        tally, now = ledger.tally(whole), time.time()
        slots = (Slot(next(iter(lab.nodes)), 0, "GPU-0"),)
        members = (member_of(whole, n, 10**6 + n) for n in tally.numbers if n not in tally.states)
        ended = (each.grant(slots, now).confirm_start().end(State.COMPLETED, now, None) for each in members)
        ledger.commit([Change(each, "completed") for each in ended], now)
    lab.restart_coordinator()
    lab.wait_for_nodes()
    found = []
    for flags in ([], ["--csv"]):
        began = time.perf_counter()
        lab.gpu("show", sweep, *flags)
        found.append(time.perf_counter() - began)
    return found


def logs_seconds(lab):
    """Time `gpu logs` of one job, and of a sweep whose members have each printed a line."""
    ids = [lab.detach("run", *flags, "--", "echo", "done") for flags in ([], ["--array", f"1-{LOGGED}"])]
    lab.gpu("wait", *ids)
    return median_seconds({each: ([BIN / "gpu", "logs", each], lab.env) for each in ids}).values()


def main():
    with running_lab(NODES) as lab:
        one_log_s, all_logs_s = logs_seconds(lab)
        before, began = status_s(lab), time.perf_counter()
        sweep = lab.detach("run", "--array", f"1-{MEMBERS}", "--", "sleep", "3600")
        accepted = time.perf_counter() - began
        eventually(lambda: lab.lease(sweep)["sweep"]["states"]["running"] == NODES * GPUS)
        during = status_s(lab)
        table_s, csv_s = table_seconds(lab, sweep)

    print(
        f"{NODES} nodes of {GPUS} GPUs: gpu status {before * 1000:.0f} ms, and {during * 1000:.0f} ms under the sweep"
    )
    print(f"gpu logs of one job {one_log_s * 1000:.0f} ms, and of {LOGGED} members {all_logs_s * 1000:.0f} ms\n")
    return report(
        [
            (f"gpu run -d of {MEMBERS} members, s", accepted, 2),
            ("gpu status, under it / with no lease", during / before, 1.5),
            ("gpu show of the sweep, s", table_s, 2),
            ("gpu show --csv of the sweep, s", csv_s, 10),
            (f"gpu logs of {LOGGED} members / of one job", all_logs_s / one_log_s, 3),
            ("best 8 of 16 GPUs, ms", statistics.median(map(choice_ms, range(21))), 50),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
