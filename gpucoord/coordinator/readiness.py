"""Short waits for readings that are on their way, so that an answer is not out of date as it is given."""

import time

from gpucoord.coordinator.cycle import Coordinator
from gpucoord.model.request import Request
from gpucoord.model.snapshot import NodeState, Snapshot
from gpucoord.nodes.poller import Poller
from gpucoord.policy.placement import candidates, has_enough_nodes
from gpucoord.policy.refusals import check_possible

FIRST_READING_S = 3


async def settled(coordinator: Coordinator) -> Snapshot:
    """After a node's first reading, and the one that follows a lease's end. A slow node is not waited for."""
    snapshot = coordinator.snapshot(time.time())
    awaited = list(filter(_is_about_to_report, coordinator.fleet.pollers.values()))
    if not awaited:
        return snapshot
    await coordinator.until(lambda: not any(map(_is_about_to_report, awaited)), FIRST_READING_S)
    return coordinator.snapshot(time.time())


async def fitting(coordinator: Coordinator, request: Request) -> Snapshot:
    """Refuses a request that can never be met, but not before new nodes have had their say."""

    def can_tell() -> bool:
        nodes = coordinator.snapshot(time.time()).nodes
        named = [node for node in nodes if not request.nodes or node.name in request.nodes]
        connecting = [coordinator.fleet.pollers[node.name] for node in named if node.state is NodeState.CONNECTING]
        if has_enough_nodes(request, [node for node in candidates(request, nodes) if node.state is NodeState.UP]):
            return not any(map(_is_about_to_report, connecting))
        return not connecting

    await coordinator.until(can_tell, 3 * coordinator.config.settings.coordinator.timeout)
    snapshot = coordinator.snapshot(time.time())
    check_possible(request, snapshot.nodes)
    return snapshot


def _is_about_to_report(poller: Poller) -> bool:
    state = poller.condition()[0]
    if state is NodeState.CONNECTING:
        return time.monotonic() - poller.created < FIRST_READING_S
    return state is NodeState.UP and poller.outdated and not poller.lagging
