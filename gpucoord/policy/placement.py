"""Where a request could ever run."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpucoord.model.errors import BadRequest, GpuError
from gpucoord.model.lease import Slot
from gpucoord.model.request import Request
from gpucoord.model.snapshot import Access, Gpu, Node, NodeState
from gpucoord.model.text import commas, count


@dataclass(frozen=True)
class Spot:
    node: Node
    gpus: tuple[Gpu, ...]

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(Slot(self.node.name, gpu.index, gpu.uuid) for gpu in self.gpus)


def candidates(request: Request, nodes: Sequence[Node]) -> list[Node]:
    """The nodes that are allowed and large enough, whatever is on them now."""
    return [
        node
        for node in _allowed(request, nodes)
        if len(wanted(request, node)) >= request.gpus and (node.has_tmux or not request.kind.has_session)
    ]


def wanted(request: Request, node: Node) -> list[Gpu]:
    """The node's GPUs that would do. A GPU split by MIG never does."""
    if not request.gpu_ids:
        return node.whole_gpus
    # A GPU that has vanished may have left its index to another.
    by_index = {gpu.index: gpu for gpu in sorted(node.whole_gpus, key=lambda gpu: gpu.reading.fault is None)}
    return [by_index[index] for index in request.gpu_ids if index in by_index]


def closed_because(request: Request, access: Access) -> str | None:
    if request.preemptible and not (access.closed or access.can_restart):
        return "its owner's gate there is too old for --preemptible: `gpu join` updates it"
    return access.closed if request.kind.has_session else None


def in_service(request: Request, nodes: Sequence[Node]) -> list[Node]:
    """The candidates that are up, with enough sound GPUs."""
    return [
        node
        for node in candidates(request, nodes)
        if node.state is NodeState.UP
        and (node.is_in_service or sum(gpu.in_service for gpu in wanted(request, node)) >= request.gpus)
    ]


def is_adoptable(gpu: Gpu, access: Access) -> bool:
    login = access.login
    return gpu.in_service and bool(login and gpu.work) and all(process.user == login for process in gpu.work)


def _allowed(request: Request, nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if not request.nodes or node.name in request.nodes]


def check_possible(request: Request, nodes: Sequence[Node]) -> None:
    """Refuse a request that would wait for ever."""
    names = [node.name for node in nodes]
    for name in request.nodes:
        if name not in names:
            raise BadRequest(f"there is no node {name!r}; the nodes are {commas(names)}")
    if candidates(request, nodes):
        return
    allowed = _allowed(request, nodes)
    unseen = [f"{node.name}: {node.detail}" for node in allowed if not node.gpus]
    if len(unseen) == len(allowed):
        raise GpuError(f"no GPUs have been seen ({'; '.join(unseen)}). `gpu doctor` says what to do")
    for node in allowed:
        if len(wanted(request, node)) >= request.gpus:
            raise GpuError(f"tmux is not installed on {node.name}: install it there, or use `gpu reserve --export`")
    largest = max(allowed, key=lambda node: len(node.whole_gpus))
    indexes = [gpu.index for gpu in largest.whole_gpus]
    aside = f" (not counting {'; '.join(unseen)})" if unseen else ""
    if not indexes:
        raise BadRequest(f"MIG is on for every GPU{aside}, and only whole GPUs are leased: turn it off for one")
    if request.gpu_ids:
        missing = commas(index for index in request.gpu_ids if index not in indexes)
        raise BadRequest(f"there is no GPU {missing} to lease{aside}: {largest.name} has {commas(indexes)}")
    raise BadRequest(
        f"{count(request.gpus, 'GPU')} can never fit{aside}: the most is -g {len(indexes)}, on {largest.name}"
    )
