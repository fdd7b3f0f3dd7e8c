"""Slurm's jobs and nodes in the types that a coordinator gives. What Slurm does not know is None."""

import signal
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from gpucoord.api.leases import LeaseView, UsageView
from gpucoord.api.nodes import GpuView, HostView, NodeView
from gpucoord.common.units import iso
from gpucoord.model.lease import ENDED, HOLDING, State
from gpucoord.model.sweep import FAILURES
from gpucoord.slurm.notation import NO_LIMIT_S, STATES
from gpucoord.slurm.records import NodeRecord, Record, Step

Granted = Mapping[str, Sequence[tuple[str, int | None]]]  # by a job's raw id, the node and index of each of its GPUs

ENDINGS = {"TIMEOUT": "stopped at its strict time limit", "COMPLETED": None, "FAILED": None, "CANCELLED": "cancelled"}
FEWEST_SAMPLES = 3  # With fewer, Slurm has seen little but the job's start.
OUT_OF_MEMORY_SIGNAL = 125  # Slurm writes this in place of a signal.
NOT_IN_LINE = ("Dependency", "JobArrayTaskLimit", "JobHeld", "BeginTime")


def state_of(record: Record) -> State:
    if record.state == "CANCELLED" and record.reason == "DependencyNeverSatisfied":
        return State.FAILED
    return STATES.get(record.state, State.RUNNING)


def lease_view(record: Record, granted: Granted, member: int | None = None) -> LeaseView:
    state, about = state_of(record), record.about
    began = record.started_at if record.nodes and state is not State.QUEUED else None
    kind = "shell" if about.get("kind") == "shell" else "job"
    has_code = began and state in ENDED and state is not State.LOST and kind == "job"
    exit_code, killed_by = _exit_status(record, state) if has_code else (None, None)
    end = iso(began + record.limit_s) if began and record.limit_s else None
    on_each = 0 if record.gpus == 0 else (record.gpus or 0) // (len(record.nodes) or 1) or 1
    unnumbered = [(node, None) for node in record.nodes for _ in range(on_each)]
    places = granted.get(record.raw_id) or unnumbered
    # Behind a job with no limit, Slurm expects a start one year after that job's own.
    is_placeholder = (record.started_at or 0) > time.time() + NO_LIMIT_S / 2
    return {
        "id": record.job if member is None else f"{record.job}.{member}",
        "user": record.user,
        "account": record.user,
        "state": state,
        "kind": kind,
        "name": record.name,
        "note": about.get("note"),
        "project": about.get("project"),
        "gpus": [{"node": node, "index": index, "uuid": None} for node, index in places] if began else [],
        "gpu_count": record.gpus,
        "node_count": record.node_count,
        "type": about.get("model"),
        "cpus": about.get("cpus"),
        "memory_mib": about.get("memory_mib"),
        "nodes": list(record.nodes) if began else [],
        "cpu_ids": {},  # Slurm has its own numbers for CPUs, which need not be those of Linux.
        "usage": None,
        "failure": {"cause": "host_out_of_memory", "node": None} if record.state == "OUT_OF_MEMORY" else None,
        "after": about.get("after", []),
        "snapshot": about.get("snapshot"),
        "member_of": None if member is None else record.job,
        "time_s": record.limit_s,
        "strict": record.limit_s is not None,
        "submitted_at": iso(record.submitted_at),
        "started_at": iso(began),
        "expires_at": end,
        "stop_at": end,
        "ended_at": iso(record.ended_at or began or record.submitted_at or time.time()) if state in ENDED else None,
        "exit_code": exit_code,
        "signal": killed_by,
        "reason": _reason(record, state),
        "eta": iso(record.started_at) if state is State.QUEUED and not is_placeholder else None,
        "position": None,
        "sweep": None,
        # Slurm has none of the rest.
        "min_memory_mib": None,
        "share_mib": None,
        "port": None,
        "ports": [],
        "code_changed": None,
        "release_note": None,
        "retry_of": None,
        "restart": False,
        "restarts": 0,
        "overtime": False,
        "preemptible": False,
        "max_time_s": {},
        "booked_at": None,
        "in_booking": None,
        "booked_by": None,
        "lent": [],
        "idle_since": None,
        "tier": None,
        "reclaim": None,
        "reclaim_at": None,
        "gate_trouble": None,
        "incidents": [],
    }


def usage_view(steps: Sequence[Step], node_count: int, sampled_every_s: int) -> UsageView | None:
    """Return what an ended job used. The other steps are commands that have entered it, such as `gpu logs -f`."""
    its = next((step for step in steps if step.name == "batch"), None)
    if node_count > 1:  # The batch step only starts the ranks, and a step that follows the output may come before them.
        its = max((step for step in steps if step.name.isdigit()), key=lambda step: step.memory_mib or 0, default=None)
    if not (its and 0 < FEWEST_SAMPLES * sampled_every_s <= its.seconds):
        return None
    return {
        "cpus": None,
        "memory_mib": None,
        "peak_gpu_memory_mib": None,
        "mean_gpu_memory_mib": None,
        "peak_gpu_utilization_pct": None,
        "mean_gpu_utilization_pct": None,
        "peak_cpus": None,
        "mean_cpus": None if its.cpu_s is None else round(its.cpu_s / its.seconds, 2),
        "peak_memory_mib": its.memory_mib,
        "mean_memory_mib": None,
        "gpus_used": None,
        "starved_pct": None,
        "measured_s": its.seconds,
    }


def member_states(records: Iterable[Record]) -> dict[int, State]:
    return {number: state_of(record) for record in records for number in record.members}


def sweep_view(records: Sequence[Record], forgotten_as: State) -> LeaseView:
    """Return one lease for a whole array. Members that Slurm does not list count as `forgotten_as`."""
    views, states = [lease_view(record, {}) for record in records], Counter(member_states(records).values())
    size = max(records[0].about.get("size", 0), states.total())
    states[forgotten_as] += size - states.total()
    began = min(filter(None, (view["started_at"] for view in views)), key=datetime.fromisoformat, default=None)
    waiting = next((view for view in views if view["state"] is State.QUEUED), None)
    view: LeaseView = {**(waiting or views[0]), "gpus": [], "nodes": [], "failure": None, "started_at": began}
    view["expires_at"] = view["stop_at"] = view["ended_at"] = view["exit_code"] = view["signal"] = None
    counts: dict[str, int] = {state: states[state] for state in State}
    view["sweep"] = {"members": size, "at_once": records[0].about.get("at_once"), "states": counts}
    if waiting or any(states[state] for state in HOLDING):
        reason = waiting["reason"] if waiting else None
        return {**view, "state": State.RUNNING if began else State.QUEUED, "reason": reason}
    view["ended_at"] = max(filter(None, (each["ended_at"] for each in views)), key=datetime.fromisoformat)
    if states[State.COMPLETED] == size:
        return {**view, "state": State.COMPLETED, "exit_code": 0, "reason": None}
    failed = [each for each in views if each["state"] in FAILURES]
    if failures := sum(states[State(state)] for state in FAILURES):
        code = next(filter(None, (each["exit_code"] for each in failed)), 1)
        forgotten = "Slurm keeps no accounts here, and has forgotten some members"
        why = f"{failures} of {size} members failed" if failed else forgotten
        return {**view, "state": State.FAILED, "exit_code": code, "reason": why}
    return {**view, "state": State.RELEASED, "reason": "cancelled"}


def positions(records: Iterable[Record]) -> dict[str, int]:
    """Return the place in line of each job that waits for GPUs, by Slurm's priority."""
    waiting = [each for each in records if state_of(each) is State.QUEUED and not each.reason.startswith(NOT_IN_LINE)]
    waiting.sort(key=lambda each: (-each.priority, len(each.job), each.job))
    jobs = dict.fromkeys(each.job for each in waiting)
    return {job: position for position, job in enumerate(jobs, 1)}


def node_view(node: NodeRecord, holders: Mapping[tuple[str, int | None], list[str]]) -> NodeView:
    name, word, used = node.name, node.state, node.used or ()
    is_down = word.endswith("*") or word.startswith(("down", "fail", "inval", "unk"))
    state = "unreachable" if is_down else "drained" if word.startswith(("drain", "maint", "reboot")) else "up"
    unused = "unknown" if is_down or node.used is None else "drained" if state == "drained" else "free"
    gpus: list[GpuView] = [
        {
            "index": index,
            "uuid": None,
            "name": model,
            "state": "leased" if index in used else unused,
            "detail": None,
            "leases": holders.get((name, index), []),
            "mig_of": None,
            "memory_total_mib": None,
            "memory_used_mib": None,
            "utilization_pct": None,
            "temperature_c": None,
            "power_w": None,
            "power_limit_w": None,
            "processes": [],
        }
        for index, model in enumerate(node.models)
    ]
    why = "" if node.reason in ("", "none") else f": {node.reason}"
    detail = None if state == "up" else f"Slurm says {word}{why}"
    host: HostView = {
        "cpus": node.cpus,
        "cpus_busy": None,
        "cpus_leased": node.granted_cpus,
        "load": None if is_down else node.load,
        "memory_total_mib": node.memory_mib,
        "memory_used_mib": None,  # Slurm's figure counts the file cache as used.
        "memory_leased_mib": node.granted_mib,
        "short_of": [],
        "leases": {},
        "outside_leases": {},
    }
    return NodeView(
        name=name,
        state=state,
        detail=detail,
        set_aside={},
        maintenance=[],
        source=None,
        age_s=None,
        gpus=gpus,
        host=host,
    )


def _exit_status(record: Record, state: State) -> tuple[int | None, int | None]:
    """Return the exit code as a shell would give it, and the signal."""
    was_stopped = state in (State.RELEASED, State.EXPIRED) and not record.exit_code
    if record.state == "OUT_OF_MEMORY" and record.signal == OUT_OF_MEMORY_SIGNAL:
        return None, None
    if killed_by := record.signal or (int(signal.SIGTERM) if was_stopped else 0):
        return 128 + killed_by, killed_by
    # Slurm gives 0 for a job that it ended for lack of memory.
    return None if state is State.FAILED and not record.exit_code else record.exit_code, None


def _reason(record: Record, state: State) -> str | None:
    if state is State.QUEUED:
        return f"Slurm's reason is {record.reason}" if record.reason else None
    if state is State.FAILED and not record.nodes:
        if "Dependency" in record.reason:
            return "--after can no longer be met"
        return f"Slurm's reason is {record.reason or 'not given'}"
    return ENDINGS.get(record.state, f"Slurm says {record.state}") if state in ENDED else None
