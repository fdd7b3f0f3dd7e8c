"""Bringing a restored ledger up to date with the runs that started after the backup."""

from collections.abc import Sequence
from dataclasses import replace

from gpucoord.lifecycle import steps, sweeps
from gpucoord.lifecycle.progress import advance
from gpucoord.model.custody import Custody
from gpucoord.model.gate_orders import Change, FoundRun, Order
from gpucoord.model.lease import CpuSlot, Lease, Outcome, Reclaim, Slot, State
from gpucoord.model.needs import Needs
from gpucoord.model.request import Kind, Request, Staging
from gpucoord.model.snapshot import GpuState, Node, Snapshot
from gpucoord.text.reasons import End

FOUND = str(End.FOUND())
UNRECORDED = "an earlier coordinator has started work on it"
ID_STEP, ID_LANES = 1000, 10


def last_id_before(newest_id: int) -> int:
    """Return a round id that a coordinator cannot reach before it has told its nodes of the next round one."""
    return (newest_id + ID_STEP // 2) // ID_STEP * ID_STEP + ID_STEP


def id_lane(custody: Custody) -> int:
    """Return the thousands digit of every id that this ledger skips to. Each take-over or restore uses the next digit.

    A coordinator can skip again after its ledger was copied. Whoever takes over from that copy cannot know how far, and
    must still land elsewhere.
    """
    return (custody.last_id // ID_STEP + (not custody.has_skipped_ids)) % ID_LANES


def round_up_to_lane(last_id: int, lane: int) -> int:
    return last_id + (lane * ID_STEP - last_id) % (ID_LANES * ID_STEP)


def member_for(run: FoundRun, snapshot: Snapshot, lease_id: int) -> Lease | None:
    """Return the lease for a run whose sweep is in the backup, but whose turn had not come by then."""
    sweep = next((each for each in snapshot.leases if each.id == run.number and each.is_sweep), None)
    if sweep is None or run.member is None or run.member not in snapshot.tallies[sweep.id].numbers:
        return None
    member = sweeps.member_of(sweep, run.member, lease_id)
    return member if member.token == run.token else None


def lease_for(runs: Sequence[FoundRun], lease_id: int, account: str) -> Lease | None:
    """Return a lease for running work that was asked for after the backup. Its request is lost, so make one."""
    runs = _latest(runs)
    if all(run.ending or (run.lent and not run.uuids) for run in runs):
        return None
    first, nodes = runs[0], tuple(run.node for run in runs)
    share_mib = first.share_mib if len(runs) == len(first.uuids) == 1 else None
    kind = Kind.SHELL if first.is_shell else Kind.JOB
    needs = Needs(len(first.uuids), len(nodes), share_mib=share_mib)
    request = Request(kind, replace(needs, cpus=len(first.cpus) or None, memory_mib=first.memory_mib), note=FOUND)
    user = first.user or account
    return Lease(lease_id, first.token, account, user, request, first.started_at, Staging(files_on=nodes))


def unless_found(change: Change, found: Lease | None, now: float) -> Change:
    """End a new member of a sweep at once if its run was found before the sweep was known. No token is used twice."""
    if found is None or found.id == change.lease.id:
        return change
    member = replace(change.lease, token=change.lease.token[::-1])
    return steps.end(member, State.RELEASED, now, End.STARTED_EARLIER(label=found.label))


def is_behind(lease: Lease, runs: Sequence[FoundRun]) -> bool:
    return not (lease.ended or lease.is_sweep) and any(run.attempt > lease.attempt for run in runs)


def accounts_for(lease: Lease, run: FoundRun) -> bool:
    """Whether the lease holds the GPUs and CPUs of this run. It does not if two coordinators have each started it."""
    its_own = {slot.uuid for slot in lease.gpus if slot.node == run.node}
    its_cpus = {cpu for slot in lease.cpus if slot.node == run.node for cpu in slot.ids}
    return _has_start_of(lease, run) and its_own.issuperset(run.uuids) and its_cpus.issuperset(run.cpus)


def stops_for_stranded(lease: Lease, runs: Sequence[FoundRun]) -> list[Order]:
    """Return orders that end the ranks which wait for a `go` that nobody will give. They have run nothing."""
    waiting = (run for run in runs if run.awaits_go and not run.ending and not _has_start_of(lease, run))
    return [Order(run.node, "stop", run.token, run.attempt, {}, lease.runs_as) for run in waiting]


def _has_start_of(lease: Lease, run: FoundRun) -> bool:
    return lease.holding and run.node in lease.nodes and lease.attempt == run.attempt


def give_back_missing(lease: Lease, runs: Sequence[FoundRun], now: float) -> list[Change]:
    """Take from a reservation the GPUs that it has given back since the copy was made."""
    if lease.state is not State.RUNNING or len(lease.nodes) != 1:
        return []
    has = {uuid for run in runs if accounts_for(lease, run) and not run.ending for uuid in (*run.uuids, *run.lent)}
    its_own = {slot.uuid for slot in lease.gpus}
    if not (has and has < its_own):
        return []
    return [Change(lease.without(its_own - has, now), steps.GAVE_BACK, detail=FOUND, other=lease.owner)]


def with_unrecorded(runs: Sequence[FoundRun], node: Node) -> Node:
    """Return the node with what these runs have taken, although no lease holds it and it may look unused."""
    if not runs:
        return node
    unrecorded = tuple(
        lease.found((), run.attempt, run.started_at, (CpuSlot(run.node, run.cpus),))
        for run in runs
        if (lease := lease_for([run], 0, ""))
    )
    taken = {uuid for run in runs for uuid in run.uuids}
    marked = {
        gpu.uuid: replace(gpu, state=GpuState.UNLEASED, detail=UNRECORDED, empty=False, in_service=False)
        for gpu in node.gpus
        if gpu.uuid in taken and gpu.state is not GpuState.UNHEALTHY
    }
    return replace(node, gpus=tuple(marked.get(gpu.uuid, gpu) for gpu in node.gpus), unrecorded=unrecorded)


def catch_up(lease: Lease, runs: Sequence[FoundRun], snapshot: Snapshot, now: float) -> Change | None:
    """Bring a lease up to its latest start. Return None while its GPUs are unread, or another lease has them."""
    runs = _latest(runs)
    indexes = {(node.name, gpu.uuid): gpu.index for node in snapshot.nodes for gpu in node.gpus}
    lent = runs[0].lent if lease.request.start_at else ()
    places = [(run.node, uuid) for run in runs for uuid in (*run.uuids, *lent)]
    slots = tuple(Slot(node, indexes.get((node, uuid), 0), uuid) for node, uuid in places)
    cpus = tuple(CpuSlot(run.node, run.cpus) for run in runs if run.cpus or not slots)
    started = replace(lease.found(slots, runs[0].attempt, runs[0].started_at, cpus), lent=lent)
    endings = {started.report_key(run.node): run.ending for run in runs if run.ending}
    if len(endings) == len(runs):
        if lease.request.preemptible and any(each.outcome is Outcome.PREEMPTED for each in endings.values()):
            started = started.stop(FOUND, Reclaim.PREEMPTIBLE)
        return advance(started, replace(snapshot, reports=endings), now)
    holders = snapshot.holders()
    others = [each for slot in started.held_gpus for each in holders.get(slot.uuid, ()) if each.id != lease.id]
    is_clear = all(each.needs.share_mib and lease.needs.share_mib for each in others)
    if not (is_clear and set(places) <= indexes.keys()):
        return None
    if any(run.awaits_go and not run.ending for run in runs):  # Its other ranks may never have been started.
        can_repeat = all(run.awaits_go for run in runs) and lease.request.rendezvous
        stop = steps.stop_after_failure(started, Outcome.UNSTARTED if can_repeat else Outcome.LOST, End.NOT_READY())
        return replace(stop, orders=(*steps.watch_orders(started), *stop.orders))
    return Change(started, "found", steps.watch_orders(started), FOUND)


def _latest(runs: Sequence[FoundRun]) -> list[FoundRun]:
    """Return the runs of the latest start, in the order of their ranks.

    Two coordinators may each have started a rank, on different nodes. The run that still goes on then counts.
    """
    attempt = max(run.attempt for run in runs)
    by_node = {run.node: run for run in runs if run.attempt == attempt}
    by_rank = {run.rank: run for run in sorted(by_node.values(), key=lambda run: not run.ending)}
    return sorted(by_rank.values(), key=lambda run: run.rank)
