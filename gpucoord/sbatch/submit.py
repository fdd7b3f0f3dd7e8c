"""Submitting a batch script. `gpu sbatch`, and the shims `sbatch` and `srun`, all come here."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.client.follow.tracker import Tell
from gpucoord.client.submit.submission import Submission
from gpucoord.common.errors import BadRequest
from gpucoord.model.request import Kind, Request, Staging
from gpucoord.sbatch.script import Script
from gpucoord.sbatch.translation import translate

if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import Foreground


def prepare(
    backend: Backend, script: Script, tell: Tell, foreground: "Foreground | None" = None, wait_s: float | None = None
) -> Submission:
    """Check the job, and leave its file on the nodes. With --test-only, nothing is left there.

    Only `srun` gives the last two arguments: it stays with the job, and may limit how long that waits.
    """
    if not backend.supports(ops.Requeue):  # It is Slurm or an older coordinator, and its refusal says what to do.
        backend.call(ops.PreviewRequest(request=Request(Kind.JOB, is_batch=True), staging=Staging()))
    request, job, remarks, misfit = translate(script, backend.call(ops.GetStatus()), os.environ)
    if foreground:
        request, job = replace(request, attended=True, wait_s=wait_s), replace(job, foreground=foreground)
    try:
        submission = Submission(backend, request, job, dry_run="test-only" in script.settings)
    except BadRequest as error:
        # The coordinator decides, but its advice names the flags of `gpu run`.
        raise BadRequest(misfit) if misfit else error from None
    for remark in remarks:
        tell(remark)
    return submission
