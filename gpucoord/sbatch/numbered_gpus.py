"""Scripts that set CUDA_VISIBLE_DEVICES, themselves or in a program that they run.

Slurm's cgroups hide the other GPUs, so there `0,1` means the job's first two. Here it means the node's GPUs 0 and 1. So
such a job must get the node's first GPUs, or it would run on somebody else's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpucoord.client.named_gpus.search import settings_in
from gpucoord.client.named_gpus.setting import FIX
from gpucoord.common.strings import commas, count
from gpucoord.sbatch.layout import Layout, NodeSize
from gpucoord.sbatch.options import refusal


def with_gpus_as_numbered(
    text: str, directory: str, env: Mapping[str, str], layout: Layout, nodes: Sequence[NodeSize]
) -> tuple[Layout, str | None]:
    """Return the layout in which the script's numbers are the job's own GPUs, and what to tell its owner."""
    found = settings_in(text, directory, env)
    needs, usable = layout.needs, [node for node in nodes if node.name in layout.on or not layout.on]
    certain = [setting for setting in found if setting.is_certain]
    for setting in certain:
        if max(setting.numbers, default=0) >= needs.gpus:
            raise refusal(setting.place, f"the job has {count(needs.gpus, 'GPU')} on a node. Ask for more, or {FIX}")
    if not (found and needs.gpus) or all(len(node.models) <= needs.gpus for node in usable):
        return layout, None
    if not certain:
        return layout, found[0].warning
    if needs.node_count > 1:
        raise refusal(certain[0].place, f"those numbers could be other people's GPUs. Add --exclusive, or {FIX}")
    first = tuple(range(needs.gpus))
    remark = f"the script sets {certain[0].place}, so the job takes only GPU {commas(first)} of a node"
    # Without names, a request for numbered GPUs would stay on the node where it was typed.
    pinned = layout._replace(needs=replace(needs, gpu_ids=first), on=tuple(node.name for node in usable))
    return pinned, f"{remark}. To start sooner, {FIX}"
