"""Which lease a command means when it is given no id."""

import os
from typing import Any

from gpucoord.client.connection import Connection
from gpucoord.model.errors import BadRequest, GpuError
from gpucoord.model.text import commas


def lease_id(text: str) -> str:
    """`gpu status` writes ids as #12, and people paste that."""
    return text.strip().removeprefix("#")


def my_leases(connection: Connection) -> list[dict[str, Any]]:
    me = connection.greeting["address"].rpartition("@")[0]
    return [lease for lease in connection.call("status")["leases"] if lease["user"] == me]


def implied_lease(connection: Connection, usage: str) -> str:
    """The lease that this shell is in, or my only one. `usage` has `{}` where an id would go."""
    if inside := os.environ.get("GPU_LEASE_ID"):
        return inside  # even if it has ended: some other lease is surely not what was meant
    mine = my_leases(connection)
    if not mine:
        raise GpuError("you have no lease; `gpu history` lists past ones")
    if len(mine) > 1:
        listed = commas(f"{lease['id']} ({lease['name'] or lease['kind']})" for lease in mine[:10])
        raise BadRequest(f"you have {len(mine)} leases: {listed}. Say which, as in `{usage.format(mine[0]['id'])}`")
    return str(mine[0]["id"])
