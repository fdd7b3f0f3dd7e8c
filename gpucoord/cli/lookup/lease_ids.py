"""Which lease a command means when it is given no id."""

import argparse
import os

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.client.connection import gpu_user
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.strings import commas
from gpucoord.text import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpucoord.api.leases import LeaseView


def lease_id(text: str) -> str:
    """Return the id without its #, because `gpu status` writes ids as #12 and people paste that."""
    return text.strip().removeprefix("#")


def add_id_argument(parser: argparse.ArgumentParser) -> None:
    """Add the optional ID of a command that guesses with `lease_to_look_at`."""
    about = "Name the lease. The default is the one that this shell is in, your only one, or your last one."
    parser.add_argument("id", metavar="ID", nargs="?", type=lease_id, help=about)


def no_lease() -> str:
    return "you have no lease" + (f" as GPU_USER={gpu_user()}" if gpu_user() else "")


def implied_lease(backend: Backend, usage: str) -> str:
    """Return the lease that this shell is in, or the user's only one. `usage` has `{}` where an id would go."""
    # Even if this shell's lease has ended, the user surely does not mean another one.
    return os.environ.get("GPU_LEASE_ID") or _only_one(backend.call(ops.GetMyLeases())["live"], usage)


def lease_to_look_at(backend: Backend, usage: str) -> str:
    """Guess further than `implied_lease`, because looking harms nothing: skip an ended lease, or take the last."""
    mine, inside = backend.call(ops.GetMyLeases()), os.environ.get("GPU_LEASE_ID", "")
    if any(lease["id"] == inside for lease in mine["live"]):
        return inside
    return _only_one(mine["live"] or ([mine["last"]] if mine["last"] else []), usage)


def _only_one(mine: "list[LeaseView]", usage: str) -> str:
    if not mine:
        raise GpuError(f"{no_lease()}: `gpu run` and `gpu reserve` make one")
    if len(mine) > 1:
        listed = commas(f"{lease['id']} ({describe.title(lease)})" for lease in mine[:10])
        raise BadRequest(f"you have {len(mine)} leases: {listed}. Say which, as in `{usage.format(mine[0]['id'])}`")
    return mine[0]["id"]
