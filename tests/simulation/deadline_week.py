"""An admin who books GPUs and plans maintenance during the storm, and the jobs that are queued into the booking."""

import asyncio
import contextlib
import time

from gpucoord.api import operations as ops
from gpucoord.common.errors import GpuError
from gpucoord.model.request import Kind
from tests.support.builders import asking

ASKS_INSIDE = [{}, {}, {"gpus": 2}, {"members": "0-2"}, {"restart": True}, {"share_mib": 30_000}, {"cpus": 5}]


async def book(world):
    random = world.random
    await asyncio.sleep(random.uniform(0, 6))
    times = {"start_at": time.time() + random.uniform(0, 2), "time_s": random.uniform(2, 8)}
    booking, answer = await world.submit("keeper", *asking(Kind.BOOKING, 2, booked_for="bob", **times))
    if not answer:
        return
    label = answer["lease"]["id"]
    for _ in range(random.randint(1, 3)):
        await world.submit(
            "bob", *asking(files_on=tuple(world.nodes), booking=int(label), **random.choice(ASKS_INSIDE))
        )
    await asyncio.sleep(random.uniform(0, 4))
    if random.random() < 0.3:
        with contextlib.suppress(GpuError):  # It is refused while the GPU is in use.
            await world.process.call("bob", ops.GiveBack(lease=label, indexes=(random.randint(0, 1),)))
    await asyncio.sleep(random.uniform(0, 6))
    await world.insist(booking, ops.Release(lease=label))  # The clock may have been set back by days.


async def maintain(world, admin):
    random = world.random
    await asyncio.sleep(random.uniform(0, 8))
    node, at = random.choice(list(world.nodes)), time.time() + random.uniform(0, 3)
    index = random.choice([None, None, 0])
    await world.insist(admin, ops.PlanMaintenance(node=node, index=index, at=at, until=at + 3, note=None))
    await asyncio.sleep(random.uniform(0, 8))
    while any(each.node == node for each in world.process.coordinator.ledger.maintenance):
        await world.insist(admin, ops.Resume(node=node, index=None))
        await asyncio.sleep(0.5)
