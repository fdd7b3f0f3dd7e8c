"""Operations on the destinations that belong to one person. No answer holds a URL."""

import asyncio
import contextlib
import time

from gpucoord.api import operations as ops
from gpucoord.api.cluster import HookView
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.config.hooks import check_apprise_installed, check_apprise_url
from gpucoord.coordinator.server.operations.admin import hook_view
from gpucoord.coordinator.server.session import Session
from gpucoord.model.messages import Event, HookHealth, Message
from gpucoord.notifications.hooks.attempt import attempt, trial_message
from gpucoord.notifications.member_urls import MOST_FOR_ACCOUNT


async def check(session: Session, op: ops.CheckDestinations) -> list[HookView]:
    name = session.member().name
    own = [sender for sender in session.coordinator.delivery.senders if sender.hook.person == name]
    return await asyncio.gather(*(hook_view(session, sender, name if op.trial else None) for sender in own))


async def set_url(session: Session, op: ops.SetOwnUrl) -> None:
    caller, urls = session.member(), session.coordinator.member_urls
    hook = urls.hook_for(caller.name, check_apprise_url(op.url))
    check_apprise_installed()
    if not urls.has_room_for(caller.name):
        raise BadRequest(f"{MOST_FOR_ACCOUNT} people on your account have a URL: one must run `gpu notify remove`")
    if caller.account in urls.being_tried:  # Each trial is a process of the coordinator's account.
        raise GpuError("another URL of your account is being tried: try again in a moment")
    urls.being_tried.add(caller.account)
    try:
        result = await attempt(hook, trial_message(caller.name), (), session.coordinator.greeting["address"], None)
    finally:
        urls.being_tried.discard(caller.account)
    if result.problem:
        raise GpuError(f"the URL was not saved, because a trial message failed: {result.problem}. Fix: {result.fix}")
    session.member()  # They may have been taken out of the team meanwhile.
    urls.put(caller.name, op.url)
    session.ledger.messages.set_hook_health(hook.destination, HookHealth())
    session.coordinator.delivery.follow()


async def remove_url(session: Session, op: ops.RemoveOwnUrl) -> bool:
    name, urls = session.member().name, session.coordinator.member_urls
    had_one = name in urls
    urls.remove(name)
    session.coordinator.delivery.follow()
    session.ledger.messages.forget_destination(urls.hook_for(name).destination)
    return had_one


def tell_of_lost_url(session: Session, name: str) -> None:
    """Tell somebody once that their URL is gone. The ledger remembers that they had one, but not what it was."""
    urls, outbox, now = session.coordinator.member_urls, session.ledger.messages, time.time()
    if name not in urls and (destination := urls.hook_for(name).destination) in outbox.hook_health:
        text = "The coordinator no longer has your URL for messages, which is in no copy and no backup"
        message = Message(Event.RESTORED, now, (name,), text, "gpu notify set", is_posted=False)
        with contextlib.suppress(GpuError):  # The next command tries again.
            outbox.forget_destination(destination, session.coordinator.notifier.address(message, now))
