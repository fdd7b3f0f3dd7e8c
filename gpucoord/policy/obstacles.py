"""Why a request waits, in words."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpucoord.model.lease import Lease
from gpucoord.model.request import Request
from gpucoord.model.snapshot import Access, GpuState, Node, NodeState
from gpucoord.model.text import commas, printable
from gpucoord.policy.placement import candidates, closed_because, fit, wanted


def explain(request: Request, nodes: Sequence[Node], taken: Mapping[str, Lease]) -> str:
    """One clause a node. `taken` has GPUs that are held, and GPUs that are kept for earlier requests."""
    clauses = [f"{node.name}: {_obstacle(request, node, taken)}" for node in candidates(request, nodes)]
    clauses += [
        f"{node.name} has room, but {request.ruled_out[node.name]}"
        for node in nodes
        if node.name in request.ruled_out and fit(request, replace(node, access=Access()), taken)
    ]
    return printable("; ".join(clauses)) or "no node in the config can run it any more"


def _obstacle(request: Request, node: Node, taken: Mapping[str, Lease]) -> str:
    if node.state is not NodeState.UP:
        return f"{node.state} ({node.detail})" if node.detail else node.state
    if why := closed_because(request, node):
        return why
    indexes: dict[str, list[int]] = {}
    for gpu in wanted(request, node):
        if lease := taken.get(gpu.uuid):
            cause = f"{'held by' if lease.holding else 'kept for'} lease {lease.id} ({lease.owner})"
        elif gpu.state is GpuState.FREE:
            cause = "free"
        else:
            cause = f"{gpu.state} ({gpu.detail})"
        indexes.setdefault(cause, []).append(gpu.index)
    return commas(f"GPU {','.join(map(str, group))} {cause}" for cause, group in indexes.items())
