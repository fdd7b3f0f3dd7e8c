"""Slack's documented rules for a message, and how a message would look. None of this uses gpucoord's own code."""

import html
import json
import re

MOST_BLOCKS = 50
LONGEST_UPDATE_TEXT, LONGEST_TEXT = 4000, 40000
LONGEST_BLOCKS = 13000  # Slack names the error, msg_blocks_too_long, and no number. People meet it near this size.
CONTROL = re.compile(r"<[^<>]*>")  # a mention, a link or a date


def error_in(message, longest_text=LONGEST_TEXT):
    """Return the error that Slack would answer with, or None."""
    blocks = message.get("blocks") or []
    if not (message.get("text") or blocks):
        return "no_text"
    if _length(message.get("text", "")) > longest_text:
        return "msg_too_long"
    ids = [block["block_id"] for block in blocks if "block_id" in block]
    if len(blocks) > MOST_BLOCKS or len(ids) != len(set(ids)) or not all(map(_is_block, blocks)):
        return "invalid_blocks"
    return "msg_blocks_too_long" if _length(json.dumps(blocks, ensure_ascii=False)) > LONGEST_BLOCKS else None


def acts_on(message):
    """Return the mentions and links that Slack would act on. Unless it is `verbatim`, markup also acts on @names."""
    texts = [{"type": "mrkdwn", "text": message.get("text", "")}, *_texts(message)]
    marked = [each for each in texts if each["type"] == "mrkdwn"]
    found = {control for each in marked for control in CONTROL.findall(each["text"])}
    found |= {name for each in marked if not each.get("verbatim") for name in re.findall(r"@\w+", each["text"])}
    return {each for each in found if not each.startswith("<!date^")}


def buttons_of(message):
    rows = (block["elements"] for block in message.get("blocks", ()) if block["type"] == "actions")
    return [button for row in rows for button in row]


def render(message):
    lines = []
    for block in message.get("blocks") or [{"type": "section", "text": message}]:
        if block["type"] == "actions":
            lines.append(" ".join(f"[{button['text']['text']}]" for button in block["elements"]))
        else:
            lines += [each["text"] for each in block.get("elements") or [block["text"]]]
    shown = re.sub(r"<!date\^[^|>]*\|([^>]*)>", r"\1", "\n".join(lines))
    return html.unescape(shown).replace("\N{ZERO WIDTH SPACE}", "")


def _texts(message):
    for block in message.get("blocks", ()):
        if block["type"] != "actions":
            yield from block.get("elements") or [block["text"]]


def _length(text):
    return len(text.encode("utf-16-le")) // 2


def _is_text(text, longest, kinds=("plain_text", "mrkdwn")):
    own_key = "emoji" if text.get("type") == "plain_text" else "verbatim"
    return (
        text.get("type") in kinds and text.keys() <= {"type", "text", own_key} and 0 < _length(text["text"]) <= longest
    )


def _is_button(button):
    return (
        button["type"] == "button"
        and _is_text(button["text"], 75, ["plain_text"])
        and 0 < len(button["action_id"]) <= 255
        and 0 < len(button["value"]) <= 2000
        and button.get("style", "primary") in ("primary", "danger")
    )


def _is_block(block):
    if len(block.get("block_id", "")) > 255:
        return False
    elements = block.get("elements", [])
    match block["type"]:
        case "section":
            return _is_text(block["text"], 3000)
        case "context":
            return 0 < len(elements) <= 10 and all(_is_text(each, 3000) for each in elements)
        case "actions":
            is_distinct = len({each["action_id"] for each in elements}) == len(elements)
            return 0 < len(elements) <= 25 and is_distinct and all(map(_is_button, elements))
    return False
