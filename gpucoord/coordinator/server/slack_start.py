"""Loading the Slack app only once the config asks for it, and ending the links of people who have left."""

import asyncio
import contextlib
import logging
import time

from gpucoord.common.errors import GpuError
from gpucoord.coordinator.cycle import Coordinator
from gpucoord.model.slack import Link

log = logging.getLogger(__name__)


async def serve_slack(coordinator: Coordinator) -> None:
    unlinking = asyncio.create_task(_unlink_former_members(coordinator))
    try:
        await coordinator.until(lambda: coordinator.config.settings.slack, None)
        from gpucoord.coordinator.server.chat import answering

        await answering.run(coordinator)
    except Exception:  # Grants go on without Slack.
        log.exception("the Slack app has stopped; restart the coordinator to start it again")
    finally:
        unlinking.cancel()


async def _unlink_former_members(coordinator: Coordinator) -> None:
    """This also runs without Slack, because the account's name may be somebody else's by the time Slack is back."""

    def outdated() -> list[Link]:
        return [
            link for link in coordinator.ledger.slack.links.values() if link.account not in coordinator.team.accounts
        ]

    while True:
        await coordinator.until(outdated, None)
        with contextlib.suppress(GpuError):
            for link in outdated():
                coordinator.ledger.slack.unlink(link, "who is no longer a member", time.time())
        await asyncio.sleep(1)
