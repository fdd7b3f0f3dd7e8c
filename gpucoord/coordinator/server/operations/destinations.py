"""Operations on the destinations that belong to one person. No answer holds a URL."""

import asyncio

from gpucoord.api import operations as ops
from gpucoord.api.cluster import HookView
from gpucoord.coordinator.server.operations.admin import hook_view
from gpucoord.coordinator.server.session import Session


async def check(session: Session, op: ops.CheckDestinations) -> list[HookView]:
    name = session.member().name
    own = [sender for sender in session.coordinator.delivery.senders if sender.hook.person == name]
    return await asyncio.gather(*(hook_view(session, sender, name if op.trial else None) for sender in own))
