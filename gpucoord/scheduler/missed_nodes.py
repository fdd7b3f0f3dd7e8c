"""Letting a request use nodes that got its job file only after it was submitted."""

import math
from collections.abc import Mapping
from dataclasses import replace

from gpucoord.model.lease import Lease, State
from gpucoord.model.snapshot import Snapshot
from gpucoord.scheduler.admission import admit


def add(lease: Lease, ready: Mapping[str, str | None], ruled_out: Mapping[str, str], snapshot: Snapshot) -> Lease:
    """`ready` has the disk of each node that now has the file, and `ruled_out` says why the others cannot run it."""
    old = lease.staging
    disks = {name: disk for name, disk in ready.items() if name in old.missed}
    ruled_out = {name: why for name, why in ruled_out.items() if name in old.missed}
    has_run = lease.state is State.QUEUED and lease.attempt and lease.request.may_start_again
    if has_run:
        seen = {old.own_disks.get(name) for name in old.nodes}
        ruled_out |= {name: "it does not see the earlier files" for name, disk in disks.items() if disk not in seen}
    usable = [name for name in disks if name not in ruled_out]
    staging = replace(
        old,
        nodes=(*old.nodes, *usable),
        ruled_out={name: why for name, why in old.ruled_out.items() if name not in usable} | ruled_out,
        files_on=tuple(dict.fromkeys((*old.files_on, *disks))),
        own_disks=old.own_disks | {name: disk for name, disk in disks.items() if disk},
        missed=tuple(name for name in old.missed if name not in disks and name not in ruled_out),
    )
    return _with_limits(replace(lease, staging=staging), usable, snapshot)


def _with_limits(lease: Lease, added: list[str], snapshot: Snapshot) -> Lease:
    """The new nodes bring their own limits, but none that would stop the job sooner than its owner was told."""
    old, new = lease.admission, admit(lease, snapshot, lease.submitted_at).admission
    told = min(old.max_time.values(), default=math.inf)
    limits = {name: new.max_time[name] for name in added if name in new.max_time}
    refusals = {name: new.ruled_out[name] for name in added if name in new.ruled_out}
    refusals |= {name: "its max_time is shorter" for name, seconds in limits.items() if seconds < told}
    limits = {name: seconds for name, seconds in limits.items() if name not in refusals}
    return replace(lease, admission=replace(old, ruled_out=old.ruled_out | refusals, max_time=old.max_time | limits))
