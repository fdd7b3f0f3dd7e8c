"""`gpucoord.reserve()`: GPUs for the process that asks."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Self

from gpucoord.client.connect import connect
from gpucoord.client.follow.tracker import Tracker
from gpucoord.client.submit.submission import Submission
from gpucoord.common.errors import BadRequest, GpuError, Unreachable
from gpucoord.common.strings import printable
from gpucoord.common.units import parse_duration, parse_size
from gpucoord.model.needs import Needs
from gpucoord.model.request import Kind, Request
from gpucoord.node_programs.common import job_environment, procs

_ENDED: set[str] = set()  # this process's leases that are over


class Reservation:
    """GPUs held for this process, until `release`, the end of a `with` block, or the end of the process."""

    def __init__(self, tracker: Tracker) -> None:
        self.id = tracker.id
        self.node = tracker.nodes[0]
        self.gpu_ids = tuple(_indexes(tracker))
        self._tracker = tracker
        self._owner: int | None = os.getpid()
        granted = variables_of(tracker)
        self._before = {name: os.environ.get(name) for name in granted}
        os.environ.update(granted)
        tracker.call_at_end(self._give_up_gpus)

    def __repr__(self) -> str:
        return f"<Reservation {self.id}: GPU {','.join(map(str, self.gpu_ids))} on {self.node}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.release()
        except Unreachable:  # This must not hide what the block computed or raised.
            warnings.warn(f"no coordinator to release lease {self.id} to; it ends with this process", stacklevel=2)

    def release(self) -> None:
        """Give the GPUs back, and restore the variables. Nobody else gets a GPU while this process has memory on it."""
        if self._owner != os.getpid():  # It is released already, or this is a forked worker.
            return
        _ENDED.add(self.id)
        if os.environ.get("GPU_LEASE_ID") == self.id:
            for name, value in self._before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
            if self._before["GPU_LEASE_ID"] in _ENDED:
                _see_no_gpu()
        with contextlib.closing(self._tracker):
            self._tracker.release()
        self._owner = None

    def _give_up_gpus(self) -> None:
        """Hide the GPUs from this process, because they may be somebody else's in a moment."""
        _ENDED.add(self.id)
        if os.environ.get("GPU_LEASE_ID") == self.id:
            _see_no_gpu()
            print(f"gpu: lease {self.id} has ended, so this process sees no GPU. Reserve another", file=sys.stderr)


def _see_no_gpu() -> None:
    os.environ.update(job_environment.WITHOUT_GPUS)
    os.environ.pop("GPU_LEASE_ID", None)


def reserve(
    gpus: int | None = None,
    time: str | None = None,
    *,
    gpu_ids: Sequence[int] = (),
    type: str | None = None,
    min_mem: str | None = None,
    share: str | None = None,
    note: str | None = None,
    project: str | None = None,
    wait: str | bool = True,
) -> Reservation:
    """Lease GPUs on this machine, and point CUDA at them. Call it before anything uses CUDA.

    `gpus` is how many (one by default), or `gpu_ids` says which. `time` is like "2h". `wait` is True to wait
    for as long as it takes, False not to, or a time; `NoRoom` is raised when that runs out. `type`, `min_mem`
    and `share` are as the flags of those names: "a100", "40G", "10G". `gpu report` counts the lease under
    `project`, which by default is the name of the git repository that this process is in.
    """
    torch_cuda = sys.modules.get("torch.cuda")
    if torch_cuda and torch_cuda.is_initialized():
        raise BadRequest("CUDA has already chosen its GPUs in this process: restart it, and reserve first")
    request = Request(
        Kind.PROCESS,
        Needs(
            gpus=(len(gpu_ids) or 1) if gpus is None else gpus,
            gpu_ids=tuple(gpu_ids),
            model=type,
            min_mib=None if min_mem is None else parse_size(str(min_mem)),
            share_mib=None if share is None else parse_size(str(share)),
        ),
        time_s=None if time is None else parse_duration(str(time)),
        wait_s=None if wait is True else parse_duration(str(wait)) if wait else 0,
        attended=True,
        holder=holder_of(os.getpid),
        name="python",
        note=note,
        project=project,
    )
    with connect() as backend:
        tracker = Submission(backend, request).submit(lambda news: print(f"gpu: {printable(news)}", file=sys.stderr))
        with contextlib.closing(tracker):
            try:
                tracker.wait_for_start()
            except KeyboardInterrupt:
                with contextlib.suppress(GpuError):
                    tracker.release()  # It may have been granted at this very moment.
                raise
    return Reservation(tracker)


def holder_of(pid: Callable[[], int]) -> str:
    """Return the identity of the process that a lease will end with."""
    if sys.platform != "linux":
        raise BadRequest("this machine is not a node: run this on one, or use `gpu reserve` for a shell")
    return procs.identify(pid())


def variables_of(tracker: Tracker) -> dict[str, str]:
    gpus = tracker.lease["gpus"]
    indexes = None if tracker.tracking["needs_uuids"] else _indexes(tracker)
    share = tracker.lease["share_mib"]
    limits = job_environment.of_share(share, tracker.tracking["memory_total_mib"] or share) if share else {}
    for_torchrun = job_environment.for_torchrun(len(gpus))
    if for_torchrun.keys().isdisjoint(job_environment.without_a_lease(os.environ)):
        limits |= for_torchrun
    uuids = [gpu["uuid"] for gpu in gpus if gpu["uuid"]]
    return job_environment.together(job_environment.of_lease(tracker.id, indexes, uuids), limits, os.environ)


def _indexes(tracker: Tracker) -> list[int]:
    return [gpu["index"] for gpu in tracker.lease["gpus"] if gpu["index"] is not None]
