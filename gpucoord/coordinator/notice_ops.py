"""People's inboxes, and the health of hooks."""

import asyncio
import secrets
import time

from gpucoord.coordinator.sender import Sender
from gpucoord.coordinator.session import Json, Names, Session
from gpucoord.coordinator.sorting import empty_inbox
from gpucoord.hooks.audience import trial_message
from gpucoord.hooks.secrets import check_usable
from gpucoord.model.errors import BadRequest
from gpucoord.model.units import iso


async def notices(session: Session, on_terminal: bool, about: Names | None = None) -> list[Json]:
    """What the caller has yet to be told, oldest first. Asking takes it out of their inbox."""
    situation = session.coordinator.newsroom.situation(time.time())
    about = about and [str(session.lease(label).id) for label in about]
    return [
        {"event": each.event, "at": iso(each.at), "text": each.sentence(situation.now), "command": each.command}
        for each in empty_inbox(session.ledger.mail, session.caller().name, on_terminal, about, situation)
    ]


async def hooks(session: Session, trial: bool = False) -> list[Json]:
    caller = session.admin("send a trial message") if trial else session.caller()

    async def view(sender: Sender) -> Json:
        problem, fix = sender.standing.problem, sender.standing.fix
        try:
            check_usable(sender.hook)
            if trial:
                _, problem, fix, *_ = await sender.trial(trial_message(secrets.token_hex(16), caller.name, time.time()))
        except BadRequest as error:
            problem, fix = str(error), None
        waiting = session.ledger.mail.count_waiting(sender.hook.destination)
        return {
            "hook": sender.hook.label,
            "problem": problem,
            "fix": fix,
            "waiting": waiting,
            "lost": sender.standing.lost,
        }

    return list(await asyncio.gather(*map(view, session.coordinator.postman.senders)))


OPERATIONS = (notices, hooks)
