"""Reading what Slack sends, and deciding which of it is answered."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from gpucoord.common.strings import excerpt
from gpucoord.common.units import MINUTE
from gpucoord.model.slack import SlackUser
from gpucoord.slack_app.blocks import NEWS, Block
from gpucoord.slack_app.buttons import Action, Ticket
from gpucoord.slack_app.connection import Envelope

ID = re.compile(r"[A-Z][A-Z0-9]{2,30}")
LONGEST_TEXT = 1000
TOO_OLD_S = 1.0 * MINUTE  # Somebody who has had no answer for this long no longer expects anything to happen.
REMEMBERED = 4000
PER_MINUTE = 60  # for each Slack account


@dataclass(frozen=True)
class Command:
    channel: str
    text: str


@dataclass(frozen=True)
class Click:
    action: Action
    ticket: Ticket
    news: list[Block]  # the part of the message that stays
    is_in_list: bool  # The message is an answer to `/gpu mine`.


@dataclass(frozen=True)
class Incoming:
    user: SlackUser
    response_url: str
    trigger: str  # Slack's id for what the person did
    what: Command | Click


def read(envelope: Envelope) -> Incoming | None:
    """Return None for anything but a command, or a click on one of our buttons."""
    payload = envelope["payload"]
    what: Command | Click
    try:
        if envelope["type"] == "slash_commands":
            workspace, user_id, name = payload["team_id"], payload["user_id"], payload.get("user_name")
            what = Command(str(payload["channel_id"]), str(payload.get("text") or "")[:LONGEST_TEXT])
        elif envelope["type"] == "interactive" and payload["type"] == "block_actions":
            user, [pressed] = payload["user"], payload["actions"]
            # In a shared channel, the person's own workspace is not the app's. One enterprise has one set of people.
            home = None if payload.get("enterprise") else user.get("team_id")
            workspace, user_id, name = home or payload["team"]["id"], user["id"], user.get("username")
            if not (ticket := Ticket.read(pressed["value"])):
                return None
            is_in_list = bool((payload.get("container") or {}).get("is_ephemeral"))
            what = Click(Action(pressed["action_id"]), ticket, _news_in(payload.get("message") or {}), is_in_list)
        else:
            return None
        if not (ID.fullmatch(workspace) and ID.fullmatch(user_id)):
            return None
        who = SlackUser(workspace, user_id, excerpt(str(name or "?"), 40))
        return Incoming(who, str(payload["response_url"]), str(payload.get("trigger_id") or envelope["id"]), what)
    except (KeyError, TypeError, ValueError, AttributeError):
        return None


def _news_in(message: dict[str, Any]) -> list[Block]:
    return [block for block in message.get("blocks", ()) if block.get("block_id") == NEWS][:1]


class EnvelopeFilter:
    """Lets each command or click through once, and stops a flood from one account."""

    def __init__(self) -> None:
        self._seen: dict[str, None] = {}  # oldest first
        self._minute, self._counts = 0, Counter[str]()

    def admits(self, envelope: Envelope, incoming: Incoming, now: float) -> bool:
        keys = str(envelope["id"]), incoming.trigger  # A repeat may come in a new envelope.
        if any(key in self._seen for key in keys) or now - envelope["at"] > TOO_OLD_S:
            return False
        self._seen |= dict.fromkeys(keys)
        while len(self._seen) > REMEMBERED:
            del self._seen[next(iter(self._seen))]
        if (minute := int(now // MINUTE)) != self._minute:
            self._minute, self._counts = minute, Counter()
        self._counts[incoming.user.id] += 1
        return self._counts[incoming.user.id] <= PER_MINUTE
