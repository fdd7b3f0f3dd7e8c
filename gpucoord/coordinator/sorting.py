"""Taking letters out of the outbox. What has gone out of date while it waited is dropped here."""

import contextlib
from dataclasses import replace

from gpucoord.ledger.mail import Mail
from gpucoord.model.errors import GpuError
from gpucoord.model.messages import Letter, Message
from gpucoord.policy.news.relevance import HOOK_LIFETIME_S, NO_REPEAT_S, Situation


def inbox(owner: str, on_terminal: bool) -> str:
    """There are two, so that a script which runs `gpu` does not use up what its owner has yet to see."""
    return f"{'terminal' if on_terminal else 'script'} {owner}"


def next_for_hook(mail: Mail, destination: str, situation: Situation) -> Letter | None:
    """It stays in the outbox until it has been sent."""
    now, dropped, found = situation.now, [], None
    for letter in mail.waiting(destination):
        if now < situation.due_at(letter):
            continue
        message, topic = letter.message, situation.topic(letter.message)
        is_repeat = 0 <= now - mail.last_sent(destination, topic) < NO_REPEAT_S.get(message.event, 0)
        if not is_repeat and now <= message.at + HOOK_LIFETIME_S and situation.is_current(message):
            found = replace(letter, topic=topic)
            break
        dropped.append(letter)
    mail.drop(dropped)
    return found


def empty_inbox(
    mail: Mail, owner: str, on_terminal: bool, about: list[str] | None, situation: Situation
) -> list[Message]:
    """Oldest first. With `about`, only those leases'."""

    def take(destination: str) -> list[Letter]:
        letters = (each for each in mail.waiting(destination) if about is None or str(each.message.lease_id) in about)
        return [each for each in letters if not each.message.sweep or situation.now >= situation.due_at(each)]

    letters = take(inbox(owner, on_terminal))
    with contextlib.suppress(GpuError):  # then they are told again
        mail.drop(letters + (take(inbox(owner, False)) if on_terminal else []))
    return sorted((each.message for each in letters if situation.is_current(each.message)), key=lambda each: each.at)
