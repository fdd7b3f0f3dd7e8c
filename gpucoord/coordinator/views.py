"""The JSON that clients are given. Scripts depend on these shapes: add to them, and change nothing."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from gpucoord.model.lease import Lease, State
from gpucoord.model.reading import Process
from gpucoord.model.snapshot import Gpu, GpuState, Node
from gpucoord.policy.incidents import Incident
from gpucoord.policy.plan import Wait

NO_TMUX = "tmux is not installed, so nothing can be started there"


def lease_view(
    lease: Lease, waits: Mapping[int, Wait], incidents: Iterable[Incident] = (), gate_trouble: str | None = None
) -> dict[str, Any]:
    request = lease.request
    wait = waits.get(lease.id) if lease.state is State.QUEUED else None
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
        "submitted_at": _iso(lease.submitted_at),
        "started_at": _iso(lease.started_at),
        "expires_at": _iso(lease.expires_at),
        "ended_at": _iso(lease.ended_at),
        "exit_code": lease.exit_code,
        "signal": lease.signal,
        "reason": wait.reason if wait else lease.reason,
        "position": wait.position if wait else None,
        "eta": None,
        "gate_trouble": gate_trouble,
        "incidents": [_incident_view(each) for each in incidents if each.lease.id == lease.id],
    }


def event_view(row: Mapping[str, Any]) -> dict[str, Any]:
    return {**row, "at": _iso(row["at"])}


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


def _iso(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment).astimezone().isoformat(timespec="milliseconds")
