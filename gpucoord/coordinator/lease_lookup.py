"""Finding a lease by the id that people use, and following the leases that `--after` waits for."""

import re
from collections.abc import Iterable
from functools import partial

from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import excerpt
from gpucoord.ledger.ledger import Ledger
from gpucoord.lifecycle import dependencies
from gpucoord.lifecycle.sweeps import member_of
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import LABEL, Lease

UNMADE = 0  # the id of a lease that is not in the ledger yet, such as a sweep's later member


def find(ledger: Ledger, label: str) -> Lease:
    match = re.fullmatch(LABEL, label)
    lease = ledger.lease(int(match[1])) if match else None
    # A member's own number is known only to a batch script, as its $SLURM_JOB_ID.
    if match is None or lease is None or (lease.sweep and not lease.request.is_batch):
        raise BadRequest(f"there is no lease {excerpt(label)!r}: `gpu status` and `gpu history` list them")
    if match[2] is None:
        return lease
    if not lease.request.members:
        raise BadRequest(f"lease {lease.id} is not a sweep, so there is no {label}: write {lease.id}")
    number = int(match[2])
    if made := ledger.member(lease.id, number):
        return made
    if number not in ledger.tally(lease).numbers:
        raise BadRequest(f"sweep {lease.id} has no member {number}: they are {excerpt(lease.request.members)}")
    return member_of(lease, number, UNMADE)


def ran_on(ledger: Ledger, lease: Lease) -> list[str]:
    """Return the nodes that have the files of a job or sweep. A job on many nodes is assumed to save on its first."""
    if not lease.is_sweep:
        return list(lease.nodes[:1])
    return sorted({nodes[0] for nodes in ledger.places(lease).values()})


class Awaiting:
    """Follows the jobs that wait for others with --after."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._looked_at = ledger, -1

    def follow(self, leases: Iterable[Lease], now: float) -> list[Change]:
        """Return the steps of jobs whose --after is decided. It may read the disk, so it looks only after events."""
        ledger = self._ledger
        if self._looked_at == ledger.events_logged:
            return []
        changes = []
        for lease in (lease for lease in leases if lease.awaits_others):
            awaited = [find(ledger, label) for label in lease.request.after]
            if change := dependencies.follow(lease, awaited, ledger.tallies, partial(ran_on, ledger), now):
                changes.append(change)
        self._looked_at = -1 if changes else ledger.events_logged  # Writing the changes may still fail.
        return changes
