"""The JSON that clients are given. Scripts depend on these shapes: add to them, and change nothing."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from gpucoord.model.lease import Lease, State
from gpucoord.model.reading import Process
from gpucoord.model.snapshot import Gpu, GpuState, Node
from gpucoord.model.team import Boost
from gpucoord.model.units import HOUR
from gpucoord.policy.incidents import Incident
from gpucoord.policy.outlook import Outlook
from gpucoord.policy.shares import Shares

NO_TMUX = "tmux is not installed, so nothing can be started there"


def lease_view(
    lease: Lease, outlook: Outlook, incidents: Iterable[Incident] = (), gate_trouble: str | None = None
) -> dict[str, Any]:
    request, is_queued = lease.request, lease.state is State.QUEUED
    place = outlook.place(lease.id) if is_queued else None
    is_booked_clear = is_queued and not place and outlook.is_waiting(lease.id) and not outlook.in_the_way(lease.id)
    return {
        "id": str(lease.id),
        "user": lease.user,
        "account": lease.account,
        "state": lease.state,
        "kind": request.kind,
        "name": request.name,
        "note": request.note,
        "gpus": [vars(slot) for slot in lease.gpus],
        "gpu_count": request.gpus,
        "time_s": request.time_s,
        "strict": request.strict,
        "overtime": lease.overtime,
        "preemptible": request.preemptible,
        "max_time_s": {node: seconds for node, seconds in request.max_time.items() if lease.node in (None, node)},
        "submitted_at": iso(lease.submitted_at),
        "booked_at": iso(request.start_at),
        "started_at": iso(lease.started_at),
        "expires_at": iso(lease.expires_at),
        "stop_at": iso(lease.stop_at if lease.started_at else None),
        "ended_at": iso(lease.ended_at),
        "exit_code": lease.exit_code,
        "signal": lease.signal,
        "reason": outlook.reason(lease.id) if is_queued else lease.reason,
        "position": place and place.position,
        "tier": place and place.tier.name.lower(),
        "eta": iso(place.eta if place else request.start_at if is_booked_clear else None),
        "reclaim": lease.reclaim,
        "reclaim_at": iso(lease.reclaim_at),
        "gate_trouble": gate_trouble,
        "incidents": [_incident_view(each) for each in incidents if each.lease.id == lease.id],
    }


def boost_view(boost: Boost) -> dict[str, Any]:
    return {"user": boost.name, "until": iso(boost.until), "by": boost.by, "note": boost.note}


def shares_view(shares: Shares) -> list[dict[str, Any]]:
    return [
        {
            "user": owner,
            "weight": share.weight,
            "gpu_hours": round(share.used / HOUR, 4),
            "used": round(shares.standing(owner) * shares.entitled(owner), 4),
            "entitled": round(shares.entitled(owner), 4),
        }
        for owner, share in sorted(shares.of.items())
    ]


def event_view(row: Mapping[str, Any]) -> dict[str, Any]:
    return {**row, "at": iso(row["at"])}


def _incident_view(incident: Incident) -> dict[str, Any]:
    where = {"kind": incident.kind, "node": incident.node, "index": incident.index}
    return where | _process_view(incident.process) | {"user": incident.culprit, "detail": incident.text}


def _process_view(process: Process) -> dict[str, Any]:
    return {key: getattr(process, key) for key in ("pid", "type", "name", "user", "memory_mib")}


def node_view(node: Node, source: str | None, holders: Mapping[str, Lease]) -> dict[str, Any]:
    return {
        "name": node.name,
        "state": node.state,
        "detail": node.detail or (None if node.has_tmux else NO_TMUX),
        "source": source,
        "age_s": None if node.age_s is None else round(node.age_s, 1),
        "gpus": [_gpu_view(gpu, holders.get(gpu.uuid)) for gpu in node.gpus],
    }


def _gpu_view(gpu: Gpu, holder: Lease | None) -> dict[str, Any]:
    reading = gpu.reading
    leased = holder is not None and gpu.state is not GpuState.UNHEALTHY
    return {
        "index": gpu.index,
        "uuid": reading.uuid,
        "name": reading.name,
        "state": GpuState.LEASED if leased else gpu.state,
        "detail": gpu.drained if leased else gpu.detail,
        "leases": [str(holder.id)] if holder else [],
        "memory_total_mib": reading.memory_total_mib,
        "memory_used_mib": reading.memory_used_mib,
        "utilization_pct": reading.utilization_pct,
        "temperature_c": reading.temperature_c,
        "power_w": reading.power_w,
        "power_limit_w": reading.power_limit_w,
        "processes": list(map(_process_view, reading.processes)),
    }


def iso(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment).astimezone().isoformat(timespec="milliseconds")
