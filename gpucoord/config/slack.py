"""The [slack] table, and the app's tokens. No error here quotes a value, because it may be a token.

Backups and the ledger's copies hold the config. So the tokens can only be in a file of their own, which is not copied.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gpucoord.common.errors import BadRequest
from gpucoord.config.hooks import check_url
from gpucoord.model.settings import SlackSettings

LOOPBACK = ("127.0.0.1", "::1", "localhost")
TOKEN = r"\b(?:xox[a-z]|xapp)-[0-9A-Za-z-]{20,}"
KINDS = {"xoxb-": "bot token", "xapp-": "app-level token"}


@dataclass(frozen=True)
class Tokens:
    bot: str = field(repr=False)
    app: str = field(repr=False)


def build_slack(table: dict[str, Any] | None) -> SlackSettings | None:
    if table is None:
        return None
    if "tokens_file" not in table:
        raise BadRequest('slack.tokens_file is missing: add tokens_file = "~/.config/gpucoord/slack-tokens"')
    return SlackSettings(**table)


def refuse_tokens(table: object) -> None:
    """This comes before the table's other checks, whose errors quote its keys and values."""
    if re.search(r"xox[a-z][.-]|xapp-", repr(table)):
        raise BadRequest(
            "[slack] holds a token, and backups hold the config: save it in a file, named by `tokens_file`"
        )


def check_api_url(url: str) -> str:
    parts = urlsplit(check_url(url))
    if parts.scheme != "https" and parts.hostname not in LOOPBACK:
        raise BadRequest("the tokens are sent there, so it must start with https://")
    return url.rstrip("/") + "/"


def read_tokens(settings: SlackSettings) -> Tokens:
    """Find both tokens in the file, in any order and with any text around them."""
    path = Path(settings.tokens_file)
    if not path.is_file():
        raise BadRequest(f"there is no file {path}: save the app's two tokens in it. Backups and copies lack this file")
    try:
        words = set(re.findall(TOKEN, path.read_text(errors="replace")))
    except OSError as error:
        raise BadRequest(f"cannot read {path}: {error.strerror}") from None
    tokens = []
    for prefix, kind in KINDS.items():
        found = [word for word in words if word.startswith(prefix)]
        if len(found) != 1:
            fix = "keep only the current one" if found else "add it on a line of its own"
            raise BadRequest(f"{path} has {len(found) or 'no'} {kind}{'s' * bool(found)} ({prefix}...): {fix}")
        tokens += found
    return Tokens(*tokens)
