"""What `gpu top` is sent: the cluster as named parts. They are built once for all open screens."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from gpucoord.api.cluster import EventLease, Part, ShareView, WatchedCluster, WatchedEvent, WatchedLease, WatchedNode
from gpucoord.common.units import HOUR, iso
from gpucoord.coordinator.views import boost_view, lease_view, node_view, shares_view
from gpucoord.ledger.ledger import WHOLE_NODE, Ledger
from gpucoord.model.lease import Lease, State
from gpucoord.model.snapshot import Snapshot
from gpucoord.resources.trespass import find_incidents
from gpucoord.scheduler.explain.outlook import Outlook

Parts = dict[str, Part]
TRAIL_EVERY_S, TRAIL_LENGTH = 5.0, 60  # A trail is a GPU's recent utilization.
REREAD_S = 3.0
NEWS_EVERY_S, READINGS_EVERY_S = 0.2, 1.0
MOST_EVENTS = 200
# The event before or after each of these says the same.
UNREMARKABLE = ("started", "shown_up", "stopping", "lent", "giving_back")
ROUTINE_IN_A_SWEEP = ("submitted", "granted", "completed")
QUEUE_EVERY_S = 10.0  # expected starts drift, even when nothing happens
REST_PER_WORK = 10  # After forecasting a long queue, the feed rests this many times as long, to leave time for grants.


class WatchFeed:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.parts: Parts = {}
        self._built_at, self._events_logged = -math.inf, 0
        self._trails: dict[str, dict[int, deque[int | None]]] = {}
        self._read_at: dict[str, float] = {}
        self._viewed: dict[str, tuple[float, WatchedNode]] = {}
        self._sampled_at = 0.0
        self._events: deque[WatchedEvent] = deque(maxlen=MOST_EVENTS)
        self._last_event = 0
        self._queue: dict[int, WatchedLease] = {}
        self._queue_basis: object = None
        self._queue_rest_until = self._queue_good_until = 0.0

    def observe(self, snapshot: Snapshot, now: float) -> None:
        """Record the GPUs' utilization. This runs in every cycle, so that a new screen has a history at once."""
        self._read_at.update((node.name, now - (node.age_s or 0)) for node in snapshot.nodes if node.is_read)
        if abs(now - self._sampled_at) < TRAIL_EVERY_S:
            return
        self._sampled_at = now
        self._trails = {node.name: self._trails.get(node.name, {}) for node in snapshot.nodes}
        for node in snapshot.nodes:
            for gpu in node.gpus:
                trail = self._trails[node.name].setdefault(gpu.index, deque(maxlen=TRAIL_LENGTH))
                trail.append(gpu.reading.utilization_pct)

    def is_outdated(self) -> bool:
        is_news = self._events_logged != self._ledger.events_logged
        return time.monotonic() - self._built_at >= (NEWS_EVERY_S if is_news else READINGS_EVERY_S)

    def build(
        self, about: WatchedCluster, snapshot: Snapshot, outlook: Outlook, gate_trouble: Callable[[Lease], str | None]
    ) -> None:
        parts: Parts = {"about": about, "events": self._latest_events()}
        parts |= self._nodes_parts(snapshot) | self._queue_parts(outlook) | self._people_parts(outlook)
        incidents = list(find_incidents(snapshot, outlook.plan.capacity.now))
        for lease in (lease for lease in snapshot.leases if lease.holding):
            view, end = lease_view(lease, outlook, incidents, gate_trouble(lease)), iso(outlook.expected_end(lease))
            parts[f"lease {lease.label}"] = WatchedLease(**view, expected_gpus=[], expected_end=end)
        self.parts, self._built_at, self._events_logged = parts, time.monotonic(), self._ledger.events_logged

    def _nodes_parts(self, snapshot: Snapshot) -> Parts:
        parts: Parts = {}
        holders, held = snapshot.holders(), [lease for lease in snapshot.leases if lease.holding]
        for node in snapshot.nodes:
            drains = self._ledger.drains_at(node.name, time.time())
            view = WatchedNode(
                # Its age would count as news at every look.
                **node_view(replace(node, age_s=None), None, holders, held),
                stale_since=None if node.is_read else iso(self._read_at.get(node.name)),
                drains=[gpu.index for gpu in node.gpus if gpu.uuid and gpu.uuid in drains],
                is_drained=WHOLE_NODE in drains,
            )
            # A reading from before a lease ended would show its work as unleased, so the next is awaited.
            if node.outdated and time.monotonic() - self._viewed.get(node.name, (-math.inf,))[0] < REREAD_S:
                view = self._viewed[node.name][1]
            else:
                self._viewed[node.name] = time.monotonic(), view
            parts[f"node {node.name}"] = view
            parts[f"trails {node.name}"] = {str(i): list(each) for i, each in self._trails.get(node.name, {}).items()}
        return parts

    def _queue_parts(self, outlook: Outlook) -> Parts:
        began, nodes = time.monotonic(), outlook.plan.capacity.snapshot.nodes
        basis = self._ledger.events_logged, [gpu.state for node in nodes for gpu in node.gpus], list(outlook.plan.ready)
        queued = {
            lease.id: lease for lease in self._ledger.live.values() if lease.state is State.QUEUED and not lease.sweep
        }
        if began >= (self._queue_good_until if basis == self._queue_basis else self._queue_rest_until):
            self._queue = {number: _waiting_view(lease, outlook) for number, lease in queued.items()}
            self._queue_basis, self._queue_good_until = basis, began + QUEUE_EVERY_S
            self._queue_rest_until = began + REST_PER_WORK * (time.monotonic() - began)
        return {f"lease {number}": view for number, view in self._queue.items() if number in queued}

    def _people_parts(self, outlook: Outlook) -> Parts:
        snapshot, now = outlook.plan.capacity.snapshot, outlook.plan.capacity.now
        present = shares_view(outlook.shares)
        hours = {name: snapshot.history.used(name, now)[0] / HOUR for name in snapshot.history.people}
        others = sorted(hours.keys() - outlook.shares.of.keys())
        absent = [ShareView(user=name, gpu_hours=round(hours[name], 4)) for name in others]
        return {"shares": present + absent, "boosts": list(map(boost_view, snapshot.boosts))}

    def _latest_events(self) -> list[WatchedEvent]:
        for row in self._ledger.latest_events(self._last_event, UNREMARKABLE, MOST_EVENTS):
            self._last_event = row["id"]
            lease = self._ledger.lease(row["lease_id"]) if row["lease_id"] else None
            if not (lease and lease.sweep and row["kind"] in ROUTINE_IN_A_SWEEP):
                at, about = iso(row["at"]), _event_lease(lease) if lease else None
                event = WatchedEvent(
                    id=row["id"], kind=row["kind"], node=row["node"], detail=row["detail"], at=at, lease=about
                )
                self._events.append(event)
        return list(self._events)


def _event_lease(lease: Lease) -> EventLease:
    name = lease.request.name or lease.request.kind
    return EventLease(
        id=lease.label, owner=lease.owner, name=name, gpu_count=lease.needs.size, exit_code=lease.exit_code
    )


def _waiting_view(lease: Lease, outlook: Outlook) -> WatchedLease:
    uuids, until = outlook.expected_gpus(lease.id)
    return WatchedLease(**lease_view(lease, outlook), expected_gpus=uuids, expected_end=iso(until))
