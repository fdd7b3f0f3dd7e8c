"""Expected starts: each request, in queue order, takes the GPUs, CPUs and RAM that are likely to come free first."""

import math
from bisect import insort
from dataclasses import dataclass

from gpucoord.model.lease import Lease, State
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import Gpu, Node
from gpucoord.resources.cpus_and_ram import Amounts, claim_of
from gpucoord.resources.feasibility import candidates, first_of_one_model, pools
from gpucoord.scheduler.order.run_time_estimates import likely_length
from gpucoord.scheduler.placement.host_capacity import HostCapacity
from gpucoord.scheduler.plan import Plan


@dataclass
class HostForecast:
    """A node's CPUs and RAM, with those of the requests that are expected there counted as taken already."""

    host: HostCapacity
    spare: Amounts
    ends: list[tuple[float, Amounts]]  # when each lease should end, and what it then gives back; the soonest is first

    def add(self, lease: Lease, end: float) -> None:
        claim = claim_of(lease, self.host.node, self.host.size)
        self.spare = self.spare.minus(claim)
        insort(self.ends, (end, claim))

    def room_at(self, wanted: Amounts, now: float) -> float:
        spare, start = self.spare, now
        for end, freed in self.ends:
            if spare.covers(wanted):
                break
            spare, start = spare.plus(freed), end
        return start if self.host.is_known and spare.covers(wanted) else math.inf


class Forecast:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._capacity, self._history = plan, plan.capacity, plan.capacity.snapshot.history
        nodes = plan.capacity.snapshot.nodes
        self._in_maintenance = {  # the node of each GPU that should be back when its maintenance ends
            gpu.uuid: node.name
            for node in nodes
            for gpu in (node.gpus if node.maintenance else ())
            if node.is_only_in_maintenance(gpu, plan.capacity.now)
        }
        self._free_at = {gpu.uuid: self._likely_free(gpu) for node in nodes for gpu in node.gpus}
        self.first_free_at = dict(self._free_at)  # before any request has been added
        self._hosts: dict[str, HostForecast] = {}  # by node
        self.expected: dict[int, tuple[list[str], float]] = {}  # each added request's GPUs, and its end

    def add(self, lease: Lease) -> float:
        """Return when the request should start, or infinity if unknown. Later requests are forecast around it."""
        now, hold = self._capacity.now, self._plan.holds.get(lease.id)
        if lease.id in self._plan.ready:
            return now
        if hold and hold.victims is not None:
            start, uuids = hold.until, list(hold.uuids)
            nodes = [node for node in self._capacity.snapshot.nodes if node.name in hold.hosts]
        else:
            start, uuids, nodes = self._earliest(lease)
        if start == math.inf:
            if hold:
                self._free_at.update({uuid: max(self._free_at[uuid], hold.lapses_at) for uuid in hold.uuids})
            return math.inf
        length = min(likely_length(lease, self._history), lease.request.time_s or math.inf)
        end = lease.booked_until or start + length
        self._free_at.update(dict.fromkeys(uuids, end))
        self.expected[lease.id] = uuids, end
        for node in nodes if lease.needs.takes_cpus_or_ram else ():
            self._host(node).add(lease, end)
        return start if start > now else math.inf  # if its GPUs are free now, something with no known end blocks it

    def likely_end(self, holder: Lease) -> float:
        return self._likely_end(holder, self._capacity.gone_by(holder, holder))

    def _earliest(self, lease: Lease) -> tuple[float, list[str], list[Node]]:
        needs, must_look_ahead, options = lease.needs, self._capacity.has_appointments, []
        groups = [(node, pool) for node in self._nodes_for(lease) for pool in pools(needs, node)]
        for node, pool in groups:
            first = sorted(
                (self._after_appointments(lease, gpu) if must_look_ahead else self._free_at[gpu.uuid], gpu.uuid)
                for gpu in pool
                if gpu.in_service or gpu.uuid in self._in_maintenance
            )[: needs.gpus]
            if len(first) == needs.gpus:
                start = first[-1][0] if first else self._capacity.now
                if needs.takes_cpus_or_ram:
                    start = max(start, self._room_on_host_at(lease, node))
                options.append((start, first, pool, node))
        best = first_of_one_model(sorted(options, key=lambda each: each[:2]), needs.node_count, lambda each: each[2])
        uuids = [uuid for _, first, _, _ in best for _, uuid in first]
        return (best[-1][0] if best else math.inf), uuids, [node for *_, node in best]

    def _room_on_host_at(self, lease: Lease, node: Node) -> float:
        capacity = self._capacity
        if capacity.obstacle(lease, node):
            return math.inf
        return self._host(node).room_at(capacity.wanted_by(lease, node), capacity.now)

    def _host(self, node: Node) -> HostForecast:
        if node.name not in self._hosts:
            host = self._capacity.host(node)
            ends = sorted((self.likely_end(claim.lease), claim.amounts) for claim in host.claims.values())
            self._hosts[node.name] = HostForecast(host, host.spare, ends)
        return self._hosts[node.name]

    def _nodes_for(self, lease: Lease) -> list[Node]:
        """Return the nodes that are open to the lease, and those that will be after their maintenance."""
        nodes = self._capacity.open_to(lease)
        if not self._in_maintenance:
            return nodes
        names, known = {node.name for node in nodes} | set(self._in_maintenance.values()), self._capacity.snapshot.nodes
        return [node for node in candidates(lease, known) if node.name in names]

    def _after_appointments(self, lease: Lease, gpu: Gpu) -> float:
        start = self._free_at[gpu.uuid]
        while True:
            if booking := self._capacity.booking_against(lease, gpu, start):
                start = booking.booked_until or math.inf
            elif maintenance := self._capacity.maintenance_against(lease, gpu, start):
                start = maintenance.end
            else:
                return start

    def _likely_free(self, gpu: Gpu) -> float:
        if holders := self._capacity.holders(gpu.uuid):
            return max(self._likely_end(holder, self._capacity.free_by(gpu, holder)) for holder in holders)
        is_clear = self._capacity.is_clearing(gpu) or (gpu.uuid in self._in_maintenance and not gpu.work)
        return self._capacity.now if is_clear else math.inf

    def _likely_end(self, holder: Lease, at_latest: float) -> float:
        capacity = self._capacity
        began = capacity.now if holder.state is State.QUEUED else holder.started_at or 0
        likely = began + likely_length(holder, self._history, capacity.now - began)
        if holder.overtime and holder.reclaim_at is not None:
            at_latest = min(at_latest, max(capacity.now, holder.reclaim_at + capacity.snapshot.policy.kill_after))
        return min(likely, at_latest, self._given_up_as_idle(holder))

    def _given_up_as_idle(self, holder: Lease) -> float:
        """Return when a reservation is taken back if it stays empty. One with a --time is expected to be used."""
        snapshot, now = self._capacity.snapshot, self._capacity.now
        if holder.request.kind is Kind.JOB or holder.expires_at or holder.id not in snapshot.empty_since:
            return math.inf
        asked = max(now, snapshot.empty_since[holder.id] + snapshot.policy.idle_after, holder.kept_until or 0)
        return holder.reclaim_at or asked + snapshot.policy.grace
