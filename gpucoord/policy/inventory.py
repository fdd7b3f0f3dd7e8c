"""Which GPUs a node has, given what it had: one that drops out of a reading is broken, not gone."""

from collections.abc import Sequence
from dataclasses import replace

from gpucoord.model.reading import GpuReading

VANISHED = "no longer listed by the driver; reboot the node"


def identity(gpu: GpuReading) -> GpuReading:
    """The part of a reading that stays true."""
    return GpuReading(
        gpu.index, gpu.uuid, gpu.name, memory_total_mib=gpu.memory_total_mib, mig_instances=gpu.mig_instances
    )


def reconcile(seen: Sequence[GpuReading], known: Sequence[GpuReading]) -> tuple[GpuReading, ...]:
    """`known` must be from the same boot, since cards can be moved between boots."""
    seen_uuids = {gpu.uuid for gpu in seen if gpu.uuid}
    by_uuid = {gpu.uuid: gpu for gpu in known if gpu.uuid}
    same_machine = seen_uuids <= by_uuid.keys()
    missing = [gpu for uuid, gpu in by_uuid.items() if uuid not in seen_uuids] if same_machine else []
    gpus = []
    for gpu in seen:
        earlier = by_uuid.get(gpu.uuid or "") or next((old for old in missing if old.index == gpu.index), None)
        if earlier in missing:
            missing.remove(earlier)
        if gpu.fault and earlier and not (gpu.uuid and gpu.name):
            gpu = replace(earlier, index=gpu.index, fault=gpu.fault)
        elif not gpu.uuid:
            gpu = replace(gpu, blind="the driver gives no UUID for it")
        gpus.append(gpu)
    gpus += [replace(gpu, fault=VANISHED) for gpu in missing]
    return tuple(sorted(gpus, key=lambda gpu: gpu.index))
