"""Wording a message so that what users typed stays text in each service.

Apprise passes mentions on as they are, and several services that it calls plain text read Markdown. Each has its own
way to escape, and some have none. So every character that could be markup is replaced by one that looks like it.
"""

import re
from typing import TypedDict

from apprise import NotifyBase, NotifyFormat

from gpucoord.notifications.hooks.apprise_types import Text
from gpucoord.notifications.hooks.chat_text import GAP

LOOK_ALIKES = str.maketrans(
    {
        "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
        ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
        "*": "\N{ASTERISK OPERATOR}",
        "~": "\N{TILDE OPERATOR}",
        "|": "\N{DIVIDES}",
        "\\": "\N{SET MINUS}",
        "`": "'",
        "@": f"@{GAP}",
        "]": f"]{GAP}",
    }
)
EMPHASIS = re.compile(r"(?<![^\W_])_|_(?![^\W_])")  # Within a word, as in train_big.py, an underscore is no markup.
# These show text as it is, and have a title or a subject.
LITERAL = ("NotifyEmail", "NotifyNtfy", "NotifyJSON", "NotifyGotify", "NotifyPushover", "NotifyBark")


class Arguments(TypedDict):
    title: str
    body: str
    body_format: NotifyFormat | None


def as_text_for(service: NotifyBase, text: Text) -> Arguments:
    wanted = service.resolve_format(NotifyFormat.TEXT)
    is_literal = type(service).__name__ in LITERAL and wanted == NotifyFormat.TEXT
    sentence, footer = text["sentence"] if is_literal else defused(text["sentence"]), f"\nNext: {text['command']}"
    # Some services count bytes. The sentence is cut here, so that the command is not what gets lost.
    room = max(service.body_maxlen - len(footer) - len(text["title"]) - len("…".encode()), 40)
    if len(sentence.encode()) > room:
        sentence = sentence.encode()[:room].decode(errors="ignore") + "…"
    return {
        "title": text["title"] if is_literal else "",
        "body": sentence + footer,
        # For Markdown, Apprise would add backslashes, which Google Chat and others show.
        "body_format": None if wanted == NotifyFormat.MARKDOWN else NotifyFormat.TEXT,
    }


def defused(text: str) -> str:
    text = EMPHASIS.sub("\N{MODIFIER LETTER LOW MACRON}", text.translate(LOOK_ALIKES))
    return re.sub(r"&(?=#?\w+;)|:(?=//)", rf"\g<0>{GAP}", text)
