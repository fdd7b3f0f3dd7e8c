"""Building messages within Slack's limits. Whatever a user wrote goes in `plain` blocks, where it mentions nobody."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from gpucoord.common.strings import printable
from gpucoord.notifications.hooks.chat_text import SLACK_PLAIN, escaped_size, fit, unlinked

Block = dict[str, Any]
Post = dict[str, Any]  # the arguments of chat.postMessage or chat.update, or the body for a response_url
LONGEST_SECTION, MOST_BLOCKS = 3000, 50
LONGEST_SUMMARY = 300  # A phone's notification shows less than this.
NEWS = "news"  # the id of the block that says what happened, which stays when a button changes the message
PATH = re.compile(r"(?<![\w/])~?/[^\s/]+/[^\s,;:)]*")


def size(text: str) -> int:
    return escaped_size(text, SLACK_PLAIN)


def plain(lines: str | Sequence[str], block_id: str | None = None) -> Block:
    text = "\n".join(map(printable, [lines] if isinstance(lines, str) else lines))
    literal = {"type": "plain_text", "text": fit(text, SLACK_PLAIN, LONGEST_SECTION), "emoji": False}
    block = {"type": "section", "text": literal}
    return block | ({"block_id": block_id} if block_id else {})


def markup(text: str) -> Block:
    """This is only for gpucoord's own words."""
    return {"type": "section", "text": {"type": "mrkdwn", "text": text, "verbatim": True}}


def footnote(text: str) -> Block:
    """This is only for gpucoord's own words."""
    return {"type": "context", "elements": [{"type": "mrkdwn", "text": text, "verbatim": True}]}


def button(label: str, action_id: str, value: str, style: str | None = None) -> Block:
    element = {"type": "button", "text": {"type": "plain_text", "text": label}, "action_id": action_id, "value": value}
    return element | ({"style": style} if style else {})


def row(buttons: Iterable[Block]) -> list[Block]:
    elements = list(buttons)
    return [{"type": "actions", "elements": elements}] if elements else []


def moment(at: float, fallback: str) -> str:
    """Return markup that Slack shows in each reader's own time zone."""
    return f"<!date^{int(at)}^{{date_short_pretty}} {{time}}|{fallback}>"


def post(summary: str, *blocks: Block) -> Post:
    """`summary` is what a notification shows. With no blocks, it is the whole message."""
    text = fit(unlinked(printable(summary)), SLACK_PLAIN, LONGEST_SUMMARY)
    shown = list(blocks[:MOST_BLOCKS]) or [plain(summary)]
    return {"text": text, "blocks": shown, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def without_paths(text: str) -> str:
    """A reason or an error may name somebody's folder or the ledger's file, and chat has no need of those."""
    return PATH.sub("(a path)", text)
