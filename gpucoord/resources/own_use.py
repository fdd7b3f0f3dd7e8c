"""Which part of a node's reading is a lease's own use. What cannot be told from other people's use is unknown."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpucoord.model.lease import Lease
from gpucoord.model.reading import Process, Use
from gpucoord.model.snapshot import Gpu, Node
from gpucoord.model.use.lease_usage import Measure, UsageSample
from gpucoord.resources.trespass import has_started, is_someone_elses

MOSTLY_IDLE_PCT, FULL = 50, 0.9
LATE_S = 5.0  # A node that is late with its next reading is silent once its last one is this old.


class GpuUse(NamedTuple):
    has_work: bool | None = None
    memory_mib: int | None = None
    utilization_pct: int | None = None


def sample_of(lease: Lease, nodes: Mapping[str, Node], leases: Sequence[Lease], now: float) -> UsageSample | None:
    """Return None unless all of the lease's nodes have a reading that was taken while it ran."""
    mine = [nodes[name] for name in lease.nodes if name in nodes and _has_reading(nodes[name], lease, now)]
    if not mine or len(mine) < len(lease.nodes):
        return None
    gpus = {slot.uuid: _on_gpu(lease, slot.uuid, nodes[slot.node], leases, now) for slot in lease.unlent_gpus}
    hosts = [node.host.leases.get(lease.token, Use()) for node in mine]
    values: dict[Measure, float] = {}
    if percents := _if_all_known([each.utilization_pct for each in gpus.values()]):
        values[Measure.GPU_UTILIZATION] = sum(percents) / len(percents)
    if sizes := _if_all_known([each.memory_mib for each in gpus.values()]):
        values[Measure.GPU_MEMORY] = max(sizes)
    if cpus := _if_all_known([each.cpus for each in hosts]):
        values[Measure.CPUS] = sum(cpus)
    if sizes := _if_all_known([each.memory_mib for each in hosts]):
        values[Measure.MEMORY] = sum(sizes)
    # A booking uses the GPUs that it has lent to its jobs.
    used = frozenset([*lease.lent, *(uuid for uuid, each in gpus.items() if each.has_work)])
    is_told = bool(lease.gpus) and all(each.has_work is not None for each in gpus.values())
    is_starved = None
    if percents and cpus:
        is_waiting = bool(used) and values[Measure.GPU_UTILIZATION] < MOSTLY_IDLE_PCT
        is_starved = is_waiting and any(_is_full(lease, node, own) for node, own in zip(mine, cpus, strict=True))
    return UsageSample(values, used if is_told else None, is_starved) if values or is_told else None


def _has_reading(node: Node, lease: Lease, now: float) -> bool:
    age_s = node.age_s or 0
    is_silent = not node.is_read or (node.lagging and age_s > LATE_S)
    return not is_silent and now - age_s >= (lease.started_at or 0)


def _on_gpu(lease: Lease, uuid: str, node: Node, leases: Sequence[Lease], now: float) -> GpuUse:
    gpu = next((gpu for gpu in node.gpus if gpu.uuid == uuid), None)
    if gpu is None or gpu.reading.fault or gpu.reading.blind:
        return GpuUse()
    own = [process for process in gpu.work if has_started(lease, process, node, now)]
    # These are in a container, or the owner has started them by hand.
    unclaimed = [each for each in gpu.work if each not in own and not _is_foreign(each, lease, node, leases, now)]
    if lease.needs.share_mib:
        # The driver gives one utilization for the whole GPU.
        is_unclear = not own and (bool(unclaimed) or not (gpu.work or gpu.empty))
        return GpuUse() if is_unclear else GpuUse(bool(own), _memory_of(own))
    if len(own) + len(unclaimed) < len(gpu.work):
        return GpuUse(bool(own or unclaimed), _memory_of(own + unclaimed))
    percent = gpu.reading.utilization_pct
    if gpu.empty:  # A desktop can keep an empty GPU busy.
        return GpuUse(False, 0, None if percent is None else 0)
    return GpuUse(True, _memory_without_desktop(gpu), percent)


def _is_foreign(process: Process, lease: Lease, node: Node, leases: Sequence[Lease], now: float) -> bool:
    others = (each for each in leases if each.holding and node.name in each.nodes)
    return is_someone_elses(process, lease, node) or any(has_started(each, process, node, now) for each in others)


def _memory_of(processes: Sequence[Process]) -> int | None:
    sizes = [process.memory_mib for process in processes]
    return None if None in sizes else sum(filter(None, sizes))


def _memory_without_desktop(gpu: Gpu) -> int | None:
    """The GPU's own figure is used, because some drivers list no process, or give no size for one."""
    if gpu.reading.memory_used_mib is None:
        return _memory_of(gpu.work) or None
    ignored = sum(each.memory_mib or 0 for each in gpu.reading.processes if each not in gpu.work)
    return max(0, gpu.reading.held_mib - ignored)


def _is_full(lease: Lease, node: Node, own_cpus: float) -> bool:
    """Whether the lease has no CPU to spare on this node. Without --cpus it may use all that the node has."""
    if lease.needs.cpus:
        return own_cpus >= FULL * lease.needs.cpus
    # A lease that sleeps does not wait for a CPU, however busy the node is.
    return own_cpus >= 0.5 and (node.host.busy_cpus or 0) >= FULL * (node.host.cpu_count or float("inf"))


def _if_all_known(values: Sequence[float | None]) -> list[float]:
    known = [each for each in values if each is not None]
    return known if len(known) == len(values) else []
