"""Telling people outside the team what is leased. This runs after a cycle's grants, and waits for nothing."""

import math
import time
from dataclasses import replace

from gpucoord.config.live import LiveConfig
from gpucoord.coordinator.fleet.node_events import NodeEvents
from gpucoord.coordinator.outsiders.status_files import public_statuses
from gpucoord.coordinator.outsiders.trespassers import Trespassers
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.gate_orders import Commit
from gpucoord.scheduler.placement.capacity import Capacity

LOOK_EVERY_S = 0.5  # A busy coordinator has many cycles a second.


class Publicity:
    def __init__(self, ledger: Ledger, config: LiveConfig, nodes: NodeEvents, commit: Commit) -> None:
        self._ledger, self._config, self._nodes = ledger, config, nodes
        self._trespassers, self._looked_at = Trespassers(ledger, nodes, commit), -math.inf
        self.close = self._trespassers.close

    def follow(self, capacity: Capacity) -> None:
        """`capacity` is that of the plan which has just been committed."""
        if time.monotonic() - self._looked_at < LOOK_EVERY_S:
            return
        self._looked_at, is_public = time.monotonic(), self._config.settings.coordinator.public_status
        snapshot = replace(capacity.snapshot, leases=tuple(self._ledger.live.values()))  # with that plan's grants
        statuses = public_statuses(snapshot, capacity, self._nodes.greeting["address"]) if is_public else {}
        for name, poller in self._nodes.fleet.pollers.items():
            poller.status_sender.send(statuses.get(name))
        self._trespassers.follow(snapshot, capacity, is_public)
