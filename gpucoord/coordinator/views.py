"""Turning leases, nodes and GPUs into the JSON that clients get. `gpucoord.api` has its types."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gpucoord.api.cluster import BoostView, ShareView
from gpucoord.api.leases import GpuSlot, IncidentView, LeaseView, UsageView
from gpucoord.api.nodes import GpuView, MaintenanceView, NodeView, ProcessView
from gpucoord.common.units import HOUR, iso
from gpucoord.coordinator.host_view import host_view
from gpucoord.coordinator.lease_lookup import UNMADE
from gpucoord.model.lease import Lease, Slot, State
from gpucoord.model.maintenance import Maintenance
from gpucoord.model.reading import Process
from gpucoord.model.snapshot import Gpu, GpuState, Node
from gpucoord.model.sweep import Tally
from gpucoord.model.team import Boost
from gpucoord.resources.trespass import Incident
from gpucoord.scheduler.explain.outlook import Outlook
from gpucoord.scheduler.order.fair_share import FairShares

NO_TMUX = "tmux is not installed, so nothing can be started there"


def lease_view(
    lease: Lease,
    outlook: Outlook,
    incidents: Iterable[Incident] = (),
    gate_trouble: str | None = None,
    tally: Tally | None = None,
    usage: UsageView | None = None,
) -> LeaseView:
    """Return a lease as anybody may see it. For a sweep that has ended, the caller must give its `tally`."""
    request, is_queued = lease.request, lease.state is State.QUEUED
    snapshot, max_time = outlook.plan.capacity.snapshot, lease.admission.max_time
    tally = tally or snapshot.tallies.get(lease.id)
    place = outlook.place(lease.id) if is_queued else None
    is_booked = request.start_at and not place and outlook.is_waiting(lease.id)
    will_start_as_booked = is_booked and not outlook.in_the_way(lease.id)
    idle_since = snapshot.quiet_since.get(lease.id) or snapshot.empty_since.get(lease.id)
    view: LeaseView = {
        "id": lease.label,
        "user": lease.user,
        "account": lease.account,
        "state": lease.state,
        "kind": request.kind,
        "name": request.name,
        "note": request.note,
        "project": request.project,
        "gpus": list(map(slot_view, lease.gpus)),
        "gpu_count": request.needs.size,
        "node_count": request.needs.node_count,
        "type": request.needs.model,
        "min_memory_mib": request.needs.min_mib,
        "share_mib": request.needs.share_mib,
        "cpus": request.needs.cpus,
        "memory_mib": request.needs.memory_mib,
        "nodes": list(lease.nodes),
        "cpu_ids": {slot.node: list(slot.ids) for slot in lease.cpus if slot.ids},
        "usage": usage,
        "after": list(request.after),
        "restart": request.restart,
        "restarts": lease.restarts,
        "port": next(iter(request.needs.all_ports), None) or None,
        "ports": [port or None for port in request.needs.all_ports],
        "snapshot": None,
        "code_changed": None,
        "release_note": lease.release_note,
        "retry_of": str(lease.retry_of) if lease.retry_of else None,
        "member_of": str(lease.sweep) if lease.sweep else None,
        "in_booking": str(request.booking) if request.booking else None,
        "booked_by": lease.admission.booked_by,
        "lent": [slot_view(slot) for slot in lease.gpus if slot.uuid in lease.lent and lease.holding],
        "sweep": None,
        "time_s": request.time_s,
        "strict": request.strict,
        "overtime": lease.overtime,
        "preemptible": request.preemptible,
        "max_time_s": {node: limit for node, limit in max_time.items() if node in lease.nodes or not lease.nodes},
        "submitted_at": iso(lease.submitted_at),
        "booked_at": iso(request.start_at),
        "started_at": iso(lease.started_at),
        "expires_at": iso(lease.expires_at),
        "stop_at": iso(lease.stop_at if lease.started_at else None),
        "ended_at": iso(lease.ended_at),
        "idle_since": iso(idle_since if lease.holding else None),
        "exit_code": lease.exit_code,
        "signal": lease.signal,
        "failure": {"cause": lease.cause, "node": lease.cause_node} if lease.cause else None,
        "reason": outlook.reason(lease.id) if is_queued else lease.reason,
        "position": place.position if place else None,
        "tier": place.tier.name.lower() if place else None,
        "eta": iso(place.eta if place else request.start_at if will_start_as_booked else None),
        "reclaim": lease.reclaim,
        "reclaim_at": iso(lease.reclaim_at),
        "gate_trouble": gate_trouble,
        "incidents": [_incident_view(each) for each in incidents if each.lease.id == lease.id],
    }
    if lease.sweep and request.is_batch and lease.id != UNMADE:
        view["job_id"] = str(lease.id)
    if is_queued and lease.id == UNMADE:
        view["reason"] = f"it awaits its turn in sweep {lease.sweep}"
    if tally and lease.is_sweep:
        view["state"], view["started_at"] = _sweep_state(lease, tally), iso(tally.started_at)
        counts: dict[str, int] = {state: tally.counts[state] for state in State}
        counts[lease.state if lease.ended else State.QUEUED] += tally.unmade
        causes = dict(Counter(tally.causes.values()))
        view["sweep"] = {"members": len(tally.numbers), "at_once": request.at_once, "states": counts, "causes": causes}
    return view


def _sweep_state(sweep: Lease, tally: Tally) -> State:
    """The ledger has a sweep as `queued` until it ends. People see it `running` from its first member's start."""
    if sweep.ended:
        return sweep.state
    return State.STOPPING if sweep.is_called_off else State.RUNNING if tally.started_at else State.QUEUED


def slot_view(slot: Slot) -> GpuSlot:
    return {"node": slot.node, "index": slot.index, "uuid": slot.uuid}


def boost_view(boost: Boost) -> BoostView:
    return {"user": boost.name, "until": iso(boost.until), "by": boost.by, "note": boost.note}


def maintenance_view(planned: Maintenance) -> MaintenanceView:
    start, until = iso(planned.start), iso(planned.until)
    return {"index": planned.gpu_index, "at": start, "until": until, "by": planned.by, "note": planned.note}


def shares_view(shares: FairShares) -> list[ShareView]:
    return [
        {
            "user": owner,
            "weight": share.weight,
            "gpu_hours": round(share.used / HOUR, 4),
            "used": round(shares.use_ratio(owner) * shares.entitled(owner), 4),
            "entitled": round(shares.entitled(owner), 4),
        }
        for owner, share in sorted(shares.of.items())
    ]


def _incident_view(incident: Incident) -> IncidentView:
    process = _process_view(replace(incident.process, user=incident.culprit))
    return {"kind": incident.kind, "node": incident.node, "index": incident.index, **process, "detail": incident.text}


def _process_view(process: Process) -> ProcessView:
    return ProcessView(
        pid=process.pid,
        type=process.type,
        name=process.name,
        user=process.user,
        memory_mib=process.memory_mib,
        container=process.container,
    )


def node_view(
    node: Node, source: str | None, holders: Mapping[str, list[Lease]], leases: Sequence[Lease] | None = None
) -> NodeView:
    return {
        "name": node.name,
        "state": node.state,
        "detail": node.detail or (None if node.has_tmux else NO_TMUX),
        "set_aside": {account: each.set_aside for account, each in node.team.items() if each.set_aside},
        "maintenance": list(map(maintenance_view, node.maintenance)),
        "source": source,
        "age_s": None if node.age_s is None else round(node.age_s, 1),
        "gpus": [_gpu_view(gpu, holders.get(gpu.uuid, [])) for gpu in node.gpus],
        "host": host_view(node, leases),
    }


def _gpu_view(gpu: Gpu, holders: list[Lease]) -> GpuView:
    reading = gpu.reading
    leased = bool(holders) and gpu.state is not GpuState.UNHEALTHY
    return {
        "index": gpu.index,
        "uuid": reading.uuid,
        "name": reading.name,
        "state": GpuState.LEASED if leased else gpu.state,
        "detail": gpu.drained or reading.warning if leased else gpu.detail,
        "leases": [holder.label for holder in holders],
        "mig_of": reading.parent,
        "memory_total_mib": reading.memory_total_mib,
        "memory_used_mib": reading.memory_used_mib,
        "utilization_pct": reading.utilization_pct,
        "temperature_c": reading.temperature_c,
        "power_w": reading.power_w,
        "power_limit_w": reading.power_limit_w,
        "processes": list(map(_process_view, reading.processes)),
    }
