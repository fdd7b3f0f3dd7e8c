"""Gives a job of `gpu run` whose code sets CUDA_VISIBLE_DEVICES the GPUs that this code will use."""

from collections.abc import Callable, Sequence

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.client.named_gpus.setting import FIX, GpuSetting
from gpucoord.common.errors import BadRequest
from gpucoord.common.records import replace
from gpucoord.common.strings import commas
from gpucoord.model.request import Request, Staging


def with_gpus_as_numbered(
    request: Request, found: Sequence[GpuSetting], backend: Backend, tell: Callable[[str], None]
) -> Request:
    """A computed value is taken to count from 0, as in `for i in 0 1`, unless --gpu-ids says otherwise."""
    needs, taken = request.needs, set[int]()
    if not (certain := [setting for setting in found if setting.is_certain]):
        if needs.gpus and not needs.gpu_ids:
            tell(found[0].warning)
        return request
    for setting in certain:
        taken.update(setting.numbers)
        if not (taken <= set(needs.gpu_ids) if needs.gpu_ids else len(taken) <= needs.gpus):
            flag = "--gpu-ids " + ",".join(map(str, sorted(taken)))
            raise BadRequest(f"{setting.place} names a GPU that the job would not have. Ask for {flag}, or {FIX}")
    if needs.gpu_ids or not needs.gpus:
        return request
    if needs.node_count > 1:
        nodes = [
            node for node in backend.call(ops.GetStatus())["nodes"] if node["name"] in request.on or not request.on
        ]
        if any(len(node["gpus"]) > needs.gpus for node in nodes):
            raise BadRequest(f"{certain[0].place} could name other people's GPUs. Ask for whole nodes, or {FIX}")
        return request
    others = [index for index in range(needs.gpus) if index not in taken]
    gpu_ids = tuple(sorted([*taken, *others][: needs.gpus]))
    tied = replace(request, needs=replace(needs, gpu_ids=gpu_ids))
    those = f"GPU{'s' * (len(gpu_ids) > 1)} {commas(gpu_ids)}"
    if request.booking and _is_refused(tied, backend) and not _is_refused(request, backend):
        raise BadRequest(
            f"the job sets {certain[0].place}, so it needs {those}, which its booking is not sure to have. "
            f"Make a booking with --gpu-ids {','.join(map(str, gpu_ids))}, or {FIX}"
        )
    is_computed = any(not setting.numbers for setting in certain)
    check = " If it uses other numbers, ask for those with --gpu-ids." if is_computed else ""
    tell(f"the job sets {certain[0].place}, so it takes only {those} of a node.{check} To use any GPU, {FIX}")
    return tied


def _is_refused(request: Request, backend: Backend) -> bool:
    try:
        backend.call(ops.PreviewRequest(request=replace(request, members=None, at_once=None), staging=Staging()))
    except BadRequest:
        return True
    return False
