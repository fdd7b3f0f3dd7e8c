"""gpucoord beside a real Slurm, tuned and with no accounting, on one node of 8 GPUs. Each side takes its turn."""

import contextlib
import os
import random
import select
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpucoord.node_programs.common import procs
from gpucoord.node_programs.supervisor import fork_server
from scripts.measuring import GPUS, ROUNDS, memory_mib, report, running_team
from tests.support.slurm import Slurm
from tests.support.waiting import eventually

STARTS, COLD_STARTS, CHAIN, JOBS, BATCHES = 31, 4, 22, 200, 3
PATIENCE_S = 300
MOST_DAEMONS_RATIO = 2.3


class Side:
    """Commands are typed into a shell that stays open. Jobs write a line to a pipe, which is timed as it arrives."""

    def __init__(self, team, shell):
        self._team, self._shell = team, shell
        self._path = team.root / type(self).__name__
        os.mkfifo(pipe := self._path.with_suffix(".pipe"))
        pipe.chmod(0o666)
        self._pipe, self.mark = os.open(pipe, os.O_RDWR), f"echo > {pipe}"

    @contextlib.contextmanager
    def typing(self, words, times=1):
        """Start the command, and wait for its end when the block is over."""
        line = f"{shlex.join(words)} </dev/null >/dev/null 2>&1 || failed=1"
        os.write(self._shell.stdin.fileno(), f'for _ in {{1..{times}}}; do {line}; done; echo "$failed"\n'.encode())
        yield
        if self._shell.stdout.readline().strip():
            sys.exit(f"this command failed: {shlex.join(words)}")

    def run(self, words):
        with self.typing(words):
            pass

    def marks(self, number):
        moments = []
        while len(moments) < number:
            if not select.select([self._pipe], [], [], PATIENCE_S)[0]:
                sys.exit(f"only {len(moments)} of {number} jobs were heard from")
            moments += [time.perf_counter()] * len(os.read(self._pipe, number - len(moments)))
        return moments

    def until_marks(self, words, jobs=1, times=1):
        """Return the seconds until the last job's first instruction, and the machine's CPU time for each job, in ms."""
        eventually(self.is_idle)
        time.sleep(random.random())  # Slurm acts on the second, so every phase of it is tried
        began, used = time.perf_counter(), busy_seconds()
        with self.typing(words, times):
            last = self.marks(jobs)[-1]
            return last - began, (busy_seconds() - used) / jobs * 1000

    def start(self):
        return self.until_marks(self.submit(self.mark))

    def start_in_foreground(self):
        return self.until_marks(self.foreground(self.mark))

    def array(self):
        return self.until_marks(self.submit(self.mark, "--array", f"1-{JOBS}"), JOBS)

    def loop(self):
        return self.until_marks(self.submit(self.mark), JOBS, times=JOBS)

    def list_jobs(self):
        began = time.perf_counter()
        self.run(self.listing)
        return [time.perf_counter() - began]

    def hand_over(self):
        """Each job needs the whole node. All are in line before the first ends."""
        go = self._path.with_suffix(".go")
        self.run(self.submit(f"until [ -e {go} ]; do sleep 0.1; done", gpus=GPUS))
        for number in range(CHAIN):
            self.run(self.submit(f"{self.mark}; sleep {0.2 + number / CHAIN}; {self.mark}", gpus=GPUS))
        go.touch()
        moments = self.marks(2 * CHAIN)
        return [statistics.mean(start - end for end, start in zip(moments[1:-1:2], moments[2::2], strict=True))]


class Ours(Side):
    listing = ("gpu", "status")

    def __init__(self, team, *where):
        super().__init__(team, team.bob.spawn("bash", stdin=subprocess.PIPE))
        self._where = where

    def submit(self, script, *flags, gpus=1):
        return ["gpu", "run", "-d", "-g", str(gpus), *self._where, *flags, "--", "sh", "-c", script]

    def foreground(self, script):
        return ["gpu", "run", "--", "sh", "-c", script]

    def start_after_a_rest(self):
        self.rest()
        return self.start()

    def rest(self):
        """Wait until the fork server has ended. The teammate's gate has been closed before that."""
        time.sleep(fork_server.IDLE_S + 2 * fork_server.LOOK_EVERY_S)

    def is_idle(self):
        return not self._team.status()["leases"]


class Theirs(Side):
    listing = ("squeue",)

    def __init__(self, team):
        shell = team.spawn(*team.slurm.entry, "bash", env=team.slurm.env, stdin=subprocess.PIPE)
        super().__init__(team, shell)

    def submit(self, script, *flags, gpus=1):
        return ["sbatch", f"--gres=gpu:{gpus}", "--mem=1M", "--output=/dev/null", *flags, "--wrap", script]

    def foreground(self, script):
        return ["srun", "--gres=gpu:1", "--mem=1M", "sh", "-c", script]

    def is_idle(self):
        return not self._team.slurm.run("squeue", "-h").stdout


def busy_seconds():
    """Return the CPU time that the whole machine has used. Nothing else should run on it meanwhile."""
    user, nice, system = Path("/proc/stat").read_text().split()[1:4]
    return (int(user) + int(nice) + int(system)) / os.sysconf("SC_CLK_TCK")


def in_turns(sides, measure, rounds):
    """Return each side's mean, for each of the values that `measure` returns."""
    results = [[measure(side) for side in sides] for _ in range(rounds)]
    means = [list(map(statistics.mean, zip(*of_side, strict=True))) for of_side in zip(*results, strict=True)]
    return list(zip(*means, strict=True))


def daemons_mib(team):
    """Measure them at rest. A supervisor, or a slurmstepd, comes on top for each running job."""
    by_name = {}
    for pid in set(team.processes()):
        by_name.setdefault(procs.Stat(pid).name, set()).add(pid)
    ours = {
        *by_name[procs.COORDINATOR],
        *by_name.get("tmux: server", ()),
        *team.node_programs("probe"),
        *team.node_programs("gate"),
    }
    theirs = {pid for name in ("slurmctld", "slurmscriptd", "slurmd", "munged") for pid in by_name.get(name, ())}
    return tuple(sum(memory_mib(pid, "VmRSS") for pid in pids) for pids in (ours, theirs))


def measure(team):
    """Return rows of a label, the most that the ratio may be, our value and Slurm's."""
    team.ann.gpu("slurm-config", str(exported := team.project / "exported"))
    team.slurm = Slurm(team, exported.rename(team.root / "exported"), with_accounting=False)
    sides = ours, theirs = Ours(team), Theirs(team)
    ours.start()  # The first job stores the code, and opens the login.
    (start, _) = in_turns(sides, Side.start, STARTS)
    (foreground, _) = in_turns(sides, Side.start_in_foreground, STARTS)
    with running_team(node1=GPUS, node2=GPUS) as apart:
        (away := Ours(apart, "--on", "node2")).start()
        (start_away, _) = in_turns((away, theirs), Side.start, STARTS)
    array, array_cpu = in_turns(sides, Side.array, BATCHES)
    loop, loop_cpu = in_turns(sides, Side.loop, 1)
    [hand_over] = in_turns(sides, Side.hand_over, 1)
    [listing] = in_turns(sides, Side.list_jobs, ROUNDS)
    ([start_cold], _) = in_turns([ours], Ours.start_after_a_rest, COLD_STARTS)
    ours.rest()
    return [
        ("gpu run -d, or sbatch, to the first instruction, s", 0.2, *start),
        ("the same after half a minute of rest, s", None, start_cold, start[1]),
        ("the same on another node, s", 0.25, *start_away),
        ("one job's exit to the next one's start, s", 0.35, *hand_over),
        (f"{JOBS} trivial jobs, as an array, s", 0.2, *array),
        ("  CPU for each job, ms", None, *array_cpu),
        (f"{JOBS} trivial jobs, from a shell loop, s", 0.9, *loop),
        ("  CPU for each job, ms", None, *loop_cpu),
        ("gpu run, or srun, to the first instruction, s", 2.5, *foreground),
        ("gpu status, or squeue, s", None, *listing),
        ("daemons' memory, MiB", MOST_DAEMONS_RATIO, *daemons_mib(team)),
    ], array_cpu[0]


def main():
    try:
        with running_team(node1=GPUS) as team:
            rows, array_cpu_ms = measure(team)
            version = team.slurm.version
    except pytest.skip.Exception as reason:
        sys.exit(str(reason))
    print(f"{f'Slurm {version}; {os.cpu_count()} cores':52}{'gpucoord':>9}{'Slurm':>9}{'ratio':>7}")
    for label, _, mine, its in rows:
        print(f"{label:52}{mine:9.3f}{its:9.3f}{mine / its:7.2f}")
    print()
    ratios = [(f"{label.removesuffix(', s')} / Slurm", mine / its, most) for label, most, mine, its in rows if most]
    return report([*ratios, ("CPU for each job of the array, ms", array_cpu_ms, 25)])


if __name__ == "__main__":
    sys.exit(main())
