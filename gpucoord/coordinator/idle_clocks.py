"""Since when each lease's GPUs have been empty or idle. A restart of the coordinator resets these clocks."""

from collections.abc import Sequence

from gpucoord.lifecycle.booked_jobs import bookings_with_jobs
from gpucoord.model.lease import Lease, State
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import Node
from gpucoord.resources.gpu_shares import is_in_use

SHELL_CPUS, SHELL_MIB = 0.05, 256  # more than a supervisor and a few shells use


class IdleClocks:
    def __init__(self) -> None:
        self.empty_since: dict[int, float] = {}
        self.quiet_since: dict[int, float] = {}
        self.freed_at: dict[str, float] = {}

    def follow(self, leases: Sequence[Lease], nodes: Sequence[Node], now: float) -> None:
        gpus = [gpu for node in nodes for gpu in node.gpus]
        empty = {gpu.uuid for gpu in gpus if gpu.empty}
        quiet = empty | {gpu.uuid for gpu in gpus if gpu.reading.utilization_pct == 0}
        in_use = bookings_with_jobs(leases, now)
        only_shells = {lease.id for lease in leases if not lease.needs.gpus and _has_only_a_shell(lease, nodes)}
        leases = [lease for lease in leases if lease.state is State.RUNNING and lease.gpus and lease.id not in in_use]
        # After its end, a booking does not wait for the work that has borrowed its GPUs.
        running = {
            lease.id: {slot.uuid for slot in (lease.gpus if lease.is_open_booking(now) else lease.unlent_gpus)}
            for lease in leases
        }
        unused = {each for each, uuids in running.items() if uuids <= empty} | _unused_shares(leases, nodes, now)
        self.empty_since = {each: self.empty_since.get(each, now) for each in unused | only_shells}
        # An empty reservation can be taken back. An empty job never is, so it counts as idle and its owner is told.
        jobs = {lease.id for lease in leases if lease.request.kind is Kind.JOB}
        resting = {each for each, uuids in running.items() if uuids <= quiet} | unused
        self.quiet_since = {each: self.quiet_since.get(each, now) for each in resting - (unused - jobs)}


def _has_only_a_shell(lease: Lease, nodes: Sequence[Node]) -> bool:
    """This is what empty means for a reservation with no GPU. A use that cannot be read does not count as none."""
    if lease.state is not State.RUNNING or lease.request.kind is Kind.JOB:
        return False
    uses = [node.host.leases.get(lease.token) for node in nodes if node.name in lease.nodes and node.is_read]
    known = [(use.cpus, use.memory_mib) for use in uses if use and use.cpus is not None and use.memory_mib is not None]
    return len(known) == len(lease.nodes) and all(cpus < SHELL_CPUS and mib < SHELL_MIB for cpus, mib in known)


def _unused_shares(leases: Sequence[Lease], nodes: Sequence[Node], now: float) -> set[int]:
    """Return the shares that have no work of their own, whatever else runs on their GPU."""
    sharers: dict[str, list[Lease]] = {}
    for lease in (lease for lease in leases if lease.needs.share_mib):
        sharers.setdefault(lease.gpus[0].uuid, []).append(lease)
    return {
        lease.id
        for node in (nodes if sharers else ())
        for gpu in node.gpus
        for lease in sharers.get(gpu.uuid, ())
        if not is_in_use(lease, gpu, sharers[gpu.uuid], node, now)
    }
