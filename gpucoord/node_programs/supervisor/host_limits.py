"""Keeps one window of a lease on the lease's CPUs, and within its RAM as far as the node allows.

Only the command is limited. Its supervisor is not, so that it can always record how the command ended.
"""

import contextlib
import os
import re
import time

from gpucoord.node_programs.common import procs
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.json_types import LeaseFile
from gpucoord.node_programs.jobs import inheritance
from gpucoord.node_programs.supervisor import memory_scope
from gpucoord.node_programs.supervisor.child import Child

LOOK_EVERY_S = 2
PAUSE_FOR_EACH_SECOND = 100  # so that looking takes at most 1 % of a core
LONGEST_PAUSE_S = 30
WARN_EVERY_S = 600
FIRST_TO_GO = "if the node runs out of RAM, Linux kills this lease's work first"


class HostLimits:
    def __init__(self, run: Run, lease: LeaseFile, child: Child) -> None:
        self._run, self._child, self._is_on_slurm = run, child, "slurm_id" in lease
        self._cpus = None if self._is_on_slurm else lease.get("cpus")
        self._mib = lease.get("memory_mib")
        self._look_at = time.monotonic() + LOOK_EVERY_S
        self._warn_at = 0.0
        self._usual_score: int | None = None  # known only while the lease is over its --mem
        self.remarks: list[str] = []  # what the owner should know about the limits on this node

    def apply(self, pid: int) -> None:
        """Limit the process that is about to start the command. A limit that cannot be set never fails the job."""
        if self._cpus:
            self._pin(pid, self._cpus)
        if not self._mib:
            return
        flag = f"--mem {_size(self._mib)}"
        if self._is_on_slurm:
            self.remarks.append(f"{flag} is enforced only if this Slurm is set up to limit RAM")
        elif why_not := memory_scope.enter(pid, os.path.basename(self._run.directory), self._mib):
            self.remarks.append(f"{flag} is not enforced here ({why_not}). Above it you are warned, and {FIRST_TO_GO}")
        else:
            self.remarks.append(f"{flag} is enforced here: Linux kills work that needs more")

    def _pin(self, pid: int, cpus: list[int]) -> None:
        usable = 0
        with contextlib.suppress(OSError):
            os.sched_setaffinity(pid, cpus)  # Linux leaves out the CPUs that the account may not use
            usable = len(os.sched_getaffinity(pid))
        if usable < len(cpus) and "GPUCOORD_SYSROOT" not in os.environ:  # the demo's nodes only pretend to have theirs
            instead = "" if usable else ", so the lease runs on others"
            self.remarks.append(f"your account may use {usable} of this lease's {len(cpus)} CPUs{instead}")

    def follow(self) -> str | None:
        """While the lease is over its --mem, make Linux kill its work first. Return a warning if one is due."""
        if not self._mib or time.monotonic() < self._look_at:
            return None
        began = time.process_time()
        used = _mib_above(self._processes_of_lease(), self._mib)
        self._set_kill_order(is_first=used is not None)
        pause = (time.process_time() - began) * PAUSE_FOR_EACH_SECOND
        self._look_at = time.monotonic() + min(max(LOOK_EVERY_S, pause), LONGEST_PAUSE_S)
        if used is None or time.monotonic() < self._warn_at:
            return None
        self._warn_at = time.monotonic() + WARN_EVERY_S
        return f"this lease uses {_size(used)} of RAM, and has --mem {_size(self._mib)}. So {FIRST_TO_GO}"

    def lift(self) -> None:
        """Free what outlives a reservation. Its CPUs will soon be another lease's."""
        if self._cpus:
            for process in self._child.work():
                inheritance.unpin(process.pid)
        self._set_kill_order(is_first=False)
        self._cpus = self._mib = None

    def _processes_of_lease(self) -> list[procs.Stat]:
        """Return the work of all the lease's windows, because they share one limit."""
        found = {process.pid: process for process in self._child.work()}
        with contextlib.suppress(OSError, KeyError):  # an NFS home can be unreachable for a while
            for pid in set(self._run.supervisor_pids()) - {os.getpid()}:
                found.update(
                    (each.pid, each) for each in procs.descendants(pid, lambda it: it.name == procs.COORDINATOR)
                )
        return [process for process in found.values() if process.name != procs.SUPERVISOR]

    def _set_kill_order(self, is_first: bool) -> None:
        """A process may always raise its score, and may lower it again to where it was."""
        if is_first:
            if self._usual_score is None:
                self._usual_score = inheritance.oom_score(self._child.pid) or 0
            for process in self._child.work():
                inheritance.set_oom_score(process.pid, inheritance.KILLED_FIRST)
        elif self._usual_score is not None:
            for process in self._child.work():
                if inheritance.oom_score(process.pid) == inheritance.KILLED_FIRST:
                    inheritance.set_oom_score(process.pid, self._usual_score)
            self._usual_score = None


def _mib_above(processes: list[procs.Stat], limit_mib: int) -> int | None:
    """Return the RAM of the processes if it is above the limit. Files that Linux can read again do not count."""
    # This sum counts a shared page for each process that has it. The exact one is slow, as it walks every page.
    if sum(_kib(process.pid, "status", "RssAnon|RssShmem") for process in processes) // 1024 <= limit_mib:
        return None
    # Linux before 5.3 has only the total, which includes files.
    exact = (
        _kib(it.pid, "smaps_rollup", "Pss_Anon|Pss_Shmem") or _kib(it.pid, "smaps_rollup", "Pss") for it in processes
    )
    used = sum(exact) // 1024
    return used if used > limit_mib else None


def _kib(pid: int, name: str, fields: str) -> int:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", errors="replace") as file:
        return sum(map(int, re.findall(rf"(?m)^(?:{fields}):\s+(\d+) kB", file.read())))
    return 0


def _size(mib: int) -> str:
    return f"{mib}M" if mib < 1024 else f"{round(mib / 1024, 1):g}G"
