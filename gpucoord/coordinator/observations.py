"""What the coordinator has seen over time, and no single reading shows. A restart begins these clocks anew."""

from collections.abc import Iterable, Sequence

from gpucoord.model.lease import Lease, State
from gpucoord.model.snapshot import Node


class Observations:
    def __init__(self) -> None:
        self.empty_since: dict[int, float] = {}
        self.quiet_since: dict[int, float] = {}
        self.freed_at: dict[str, float] = {}

    def follow(self, leases: Iterable[Lease], nodes: Sequence[Node], now: float) -> None:
        gpus = [gpu for node in nodes for gpu in node.gpus]
        empty = {gpu.uuid for gpu in gpus if gpu.empty}
        quiet = empty | {gpu.uuid for gpu in gpus if gpu.reading.utilization_pct == 0}
        running = {lease.id: {slot.uuid for slot in lease.gpus} for lease in leases if lease.state is State.RUNNING}
        self.empty_since = {each: self.empty_since.get(each, now) for each, uuids in running.items() if uuids <= empty}
        self.quiet_since = {
            each: self.quiet_since.get(each, now)
            for each, uuids in running.items()
            if uuids <= quiet and not uuids <= empty
        }
