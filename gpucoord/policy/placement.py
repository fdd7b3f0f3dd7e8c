"""Where a request could ever run, and where it fits now."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from gpucoord.model.errors import BadRequest, GpuError
from gpucoord.model.lease import Slot
from gpucoord.model.request import Kind, Request
from gpucoord.model.snapshot import Gpu, GpuState, Node, NodeState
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
    whole = [gpu for gpu in node.gpus if gpu.reading.mig_instances is None]
    if not request.gpu_ids:
        return whole
    # A GPU that has vanished may have left its index to another.
    by_index = {gpu.index: gpu for gpu in sorted(whole, key=lambda gpu: gpu.reading.fault is None)}
    return [by_index[index] for index in request.gpu_ids if index in by_index]


def closed_because(request: Request, node: Node) -> str | None:
    return node.access.closed if request.kind.has_session else None


def is_open(request: Request, node: Node) -> bool:
    return node.state is NodeState.UP and not closed_because(request, node)


def fit(request: Request, node: Node, taken: Container[str]) -> Spot | None:
    free = [gpu for gpu in wanted(request, node) if gpu.uuid not in taken and _is_available(request, node, gpu)]
    if not is_open(request, node) or len(free) < request.gpus:
        return None
    if not request.gpu_ids:
        free = sorted(sorted(free, key=lambda gpu: gpu.desktop)[: request.gpus], key=lambda gpu: gpu.index)
    return Spot(node, tuple(free))


def place(request: Request, nodes: Sequence[Node], taken: Container[str]) -> Spot | None:
    """The best spot: on a prompt node, off desktops, where it was typed, and then the tightest fit."""

    def cost(spot: Spot) -> tuple[bool, int, bool, int]:
        room = sum(gpu.state is GpuState.FREE and gpu.uuid not in taken for gpu in spot.node.gpus)
        return spot.node.lagging, sum(gpu.desktop for gpu in spot.gpus), spot.node.name != request.prefer, room

    spots = (fit(request, node, taken) for node in candidates(request, nodes))
    return min(filter(None, spots), key=cost, default=None)


def is_adoptable(node: Node, gpu: Gpu) -> bool:
    login = node.access.login
    return gpu.in_service and bool(login and gpu.work) and all(process.user == login for process in gpu.work)


def _is_available(request: Request, node: Node, gpu: Gpu) -> bool:
    return is_adoptable(node, gpu) if request.kind is Kind.ADOPTED else gpu.state is GpuState.FREE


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
    largest = max(allowed, key=lambda node: len(wanted(Request(Kind.JOB), node)))
    indexes = [gpu.index for gpu in wanted(Request(Kind.JOB), largest)]
    aside = f" (not counting {'; '.join(unseen)})" if unseen else ""
    if not indexes:
        raise BadRequest(f"MIG is on for every GPU{aside}, and only whole GPUs are leased: turn it off for one")
    if request.gpu_ids:
        missing = commas(index for index in request.gpu_ids if index not in indexes)
        raise BadRequest(f"there is no GPU {missing} to lease{aside}: {largest.name} has {commas(indexes)}")
    raise BadRequest(
        f"{count(request.gpus, 'GPU')} can never fit{aside}: the most is -g {len(indexes)}, on {largest.name}"
    )
