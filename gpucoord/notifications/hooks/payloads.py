"""The JSON that each kind of hook gets. The whole sentence is escaped, because users wrote parts of it."""

import re
from collections.abc import Sequence
from typing import Any

from gpucoord.common.strings import names_of, printable
from gpucoord.common.units import iso
from gpucoord.model.messages import MENTION_NOBODY, Message
from gpucoord.model.settings import Hook, Settings
from gpucoord.notifications.hooks.chat_text import DISCORD, SLACK_MARKUP, SLACK_PLAIN, fit, unlinked

SCHEMA_VERSION = 1
SLACK_LONGEST, DISCORD_LONGEST = 3000, 2000  # Slack's limit is for one block.
MOST_MENTIONS = 20
SLACK_ID = re.compile(r"[UW][A-Z0-9]{2,20}")
SUPPRESS_EMBEDS = 4


def handles(hook: Hook, message: Message, settings: Settings) -> list[str]:
    """Return the chat handles to mention. A person who has no handle gets the handle of their account."""
    known = settings.handles.get(hook.kind, {})
    people = () if message.event in MENTION_NOBODY else message.to
    found = (next((known[name] for name in names_of(owner) if name in known), None) for owner in people)
    return list(dict.fromkeys(filter(None, found)))


def slack(message: Message, handles: Sequence[str], now: float) -> dict[str, Any]:
    mentions = [f"<@{each}>" if SLACK_ID.fullmatch(each) else f"@{each}" for each in handles[:MOST_MENTIONS]]
    footer, sentence = " ".join([*mentions, f"`{message.command}`"]), printable(message.sentence(now))
    literal = {"type": "plain_text", "text": fit(sentence, SLACK_PLAIN, SLACK_LONGEST), "emoji": False}
    return {
        "text": f"{fit(unlinked(sentence), SLACK_MARKUP, SLACK_LONGEST)}\n{footer}",
        "blocks": [
            {"type": "section", "block_id": message.id, "text": literal},
            {"type": "section", "text": {"type": "mrkdwn", "text": footer, "verbatim": True}},
        ],
        "unfurl_links": False,
        "unfurl_media": False,
    }


def discord(message: Message, handles: Sequence[str], now: float) -> dict[str, Any]:
    users = list(handles[:MOST_MENTIONS])
    footer = "\n" + " ".join([*(f"<@{each}>" for each in users), f"`{message.command}`"])
    sentence = unlinked(printable(message.sentence(now)))
    return {
        "content": fit(sentence, DISCORD, DISCORD_LONGEST - len(footer)) + footer,
        "allowed_mentions": {"parse": [], "users": users},
        "flags": SUPPRESS_EMBEDS,
    }


def event(message: Message, coordinator: str, now: float) -> dict[str, Any]:
    """Return the JSON for `json` and command hooks. Receivers depend on it: add to it, and change nothing."""
    return {
        "version": SCHEMA_VERSION,
        "id": message.id,
        "event": message.event,
        "at": iso(message.at),
        "coordinator": coordinator,
        "users": message.to,
        "text": printable(message.sentence(now)),
        "command": message.command,
        "deadline": message.deadline and iso(message.deadline),
        "node": message.node,
        "gpus": message.gpus,
        "lease": message.lease,
        "sweep": message.sweep,
    }
