"""What is free and who has the rest, in lines that are short enough for a phone.

The whole channel reads this, so it has no job names, notes or errors. It needs no forecast, which is costly.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from gpucoord.common.strings import commas, count, excerpt
from gpucoord.common.units import MINUTE, format_duration
from gpucoord.model.lease import Lease, State
from gpucoord.model.snapshot import Gpu, GpuState, Node, NodeState, Snapshot
from gpucoord.slack_app import blocks
from gpucoord.slack_app.blocks import Block
from gpucoord.text.describe import without_brand
from gpucoord.text.lists import first_few

LONGEST = 9000  # of all the nodes' lines. Slack refuses a message whose blocks are too long together.
MOST_NAMED, LONGEST_NAME = 8, 32
OUT_OF_USE = {GpuState.UNHEALTHY: "unhealthy", GpuState.DRAINED: "drained", GpuState.UNKNOWN: "unknown"}
Holders = Mapping[str, list[Lease]]


def free_by_node(snapshot: Snapshot) -> dict[str, int]:
    """Count the whole GPUs that are free, because a request for GPUs gets no MIG instance unless it asks for one."""
    holders = snapshot.holders()
    return {node.name: sum(_is_free(gpu, holders) for gpu in node.whole_gpus) for node in snapshot.nodes}


def overview(snapshot: Snapshot, now: float) -> tuple[str, list[Block]]:
    """Return the headline, and the blocks that begin with it."""
    holders, free = snapshot.holders(), free_by_node(snapshot)
    total = sum(len(node.whole_gpus) for node in snapshot.nodes)
    headline = f"{sum(free.values())} of {count(total, 'GPU')} free"
    nodes = sorted(snapshot.nodes, key=lambda node: not free[node.name])
    sections, used = list[list[str]](), 0
    for number, node in enumerate(nodes):
        lines = _node_lines(node, holders, now)
        if (used := used + (size := blocks.size("\n".join(lines)) + 2)) > LONGEST:
            sections.append([f"…and {count(len(nodes) - number, 'more node')}: see `gpu status`"])
            break
        if sections and blocks.size("\n".join(sections[-1])) + size <= blocks.LONGEST_SECTION:
            sections[-1] += ["", *lines]
        else:
            sections.append(lines)
    if waiting := _waiting_line(snapshot, now):
        sections.append([waiting, "Free GPUs may be held for them."] if any(free.values()) else [waiting])
    return headline, [blocks.markup(f"*{headline}*"), *map(blocks.plain, sections)]


def time_left(lease: Lease, now: float) -> str | None:
    if not (end := lease.expires_at or (lease.stop_at if lease.started_at else None)):
        return None
    return f"{whole_minutes(end - now)} left" if end > now else "past its time"


def whole_minutes(seconds: float) -> str:
    """Seconds would change the board every time that it is looked at."""
    return format_duration(max(1, round(seconds / MINUTE)) * MINUTE)


def _is_free(gpu: Gpu, holders: Holders) -> bool:
    return gpu.state is GpuState.FREE and not holders.get(gpu.uuid)


def _node_lines(node: Node, holders: Holders, now: float) -> list[str]:
    free = sum(_is_free(gpu, holders) for gpu in node.whole_gpus)
    names = (gpu.reading.name for gpu in node.whole_gpus if gpu.reading.name)
    models = commas(dict.fromkeys(map(without_brand, names)))
    title = node.name + (f" ({excerpt(models, LONGEST_NAME)})" if models else "")
    if node.state is NodeState.UP:
        head = f"{'🟢' if free else '🔴'} {title}: {free} of {len(node.whole_gpus)} free"
    else:
        states = {NodeState.DRAINED: "drained", NodeState.CONNECTING: "connecting"}
        head = f"⚪ {title}: {states.get(node.state, 'not answering')}"
    uses = list(_uses(node, holders, now))
    more = [f"and {len(uses) - MOST_NAMED} more"] if len(uses) > MOST_NAMED else []
    return [head, *(f"• {each}" for each in (*uses[:MOST_NAMED], *more))]


def _uses(node: Node, holders: Holders, now: float) -> Iterator[str]:
    held, by_hand, others = dict[str, list[Lease]](), Counter[str](), Counter[str]()
    for gpu in node.devices:
        leases = holders.get(gpu.uuid, [])
        for owner, lease in {lease.owner: lease for lease in leases}.items():
            held.setdefault(owner, []).append(lease)
        if leases or not node.is_read:
            continue
        if gpu.state is GpuState.UNLEASED or gpu.work:
            by_hand.update({process.user or "somebody" for process in gpu.work} or {"somebody"})
        elif gpu.state in OUT_OF_USE and node.state is NodeState.UP:
            others[OUT_OF_USE[gpu.state]] += 1
        elif gpu.state is GpuState.FREE and gpu.reading.parent is not None:
            others["free as MIG instances"] += 1
    for owner, leases in held.items():  # The list has a lease once for each of its GPUs.
        ends = {time_left(lease, now) for lease in leases}
        is_shared = all(lease.needs.share_mib for lease in leases)
        facts = [count(len(leases), "GPU") + " shared" * is_shared, ends.pop() if len(ends) == 1 else None]
        yield f"{excerpt(owner, LONGEST_NAME)}: {commas(filter(None, facts))}"
    for login, number in by_hand.items():
        yield f"{excerpt(login, LONGEST_NAME)}: {count(number, 'GPU')}, no lease"
    yield from (f"{number} {state}" for state, number in others.items())


def _waiting_line(snapshot: Snapshot, now: float) -> str | None:
    queued = (lease for lease in snapshot.leases if lease.state is State.QUEUED and not lease.is_sweep)
    waiting = [lease for lease in queued if lease.joins_queue_at <= now and not lease.awaits_others]
    by_owner: dict[str, list[Lease]] = {}
    for lease in waiting:
        by_owner.setdefault(lease.owner, []).append(lease)
    named = [f"{excerpt(owner, LONGEST_NAME)} ({_wanted(each)})" for owner, each in by_owner.items()]
    return f"⏳ Waiting: {first_few(named, MOST_NAMED)}" if named else None


def _wanted(leases: list[Lease]) -> str:
    if any(lease.sweep for lease in leases):
        return "a sweep"
    if len(leases) > 1:
        return count(len(leases), "request")
    return count(leases[0].needs.size, "GPU") if leases[0].needs.gpus else "CPUs or RAM"
