"""Reading a server's answer: whether the message arrived, whether to try again, and how long to pause."""

import contextlib
import json
import re
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import NamedTuple

from gpucoord.common.units import DAY

LONGEST_PAUSE_S = 1.0 * DAY


class Verdict(Enum):
    SENT = auto()
    RETRY = auto()  # try again for as long as the message is current
    FAILED = auto()  # try a few more times
    REFUSED = auto()  # drop the message


class Result(NamedTuple):
    verdict: Verdict
    problem: str | None = None
    fix: str | None = None
    pause_s: float = 0  # the pause that the service asked for
    gone: str | None = None  # the digest of a URL that must not be used again


CHECK_NETWORK = "check that the coordinator's machine can reach it; a proxy goes in $https_proxy"
TLS_PROBLEMS = {  # the problem and its fix, by the code from `post.cause_of`
    "tls_failed": ("TLS failed", "check the URL's port, and that the server uses TLS there"),
    "untrusted_certificate": (
        "its certificate is not trusted",
        "check the server's certificate. A lab's own authority goes in $SSL_CERT_FILE",
    ),
}
NO_FIX_NEEDED = "none, unless it lasts; it is retried by itself"
NEW_URL = "make a new webhook, and give this hook its URL"
GONE = Result(Verdict.RETRY, "HTTP 404: Discord does not know this webhook, so it is not used again", NEW_URL)


def without_response(cause: str) -> Result:
    return Result(Verdict.RETRY, *TLS_PROBLEMS.get(cause, (cause, CHECK_NETWORK)))


def read_response(status: int, headers: Mapping[str, str], body: str, url: str, now: float) -> Result:
    is_spent = headers.get("x-ratelimit-remaining") == "0"
    pause = _seconds(headers.get("x-ratelimit-reset-after")) if is_spent else 0
    if 200 <= status < 300:
        return Result(Verdict.SENT, pause_s=pause)
    # Slack names the cause in one word. Any other page may quote the URL.
    is_code = re.fullmatch(r"[a-z_]{1,40}", body) and body not in url and body != "ok"
    problem = f"HTTP {status} ({body})" if is_code else f"HTTP {status}"
    if status in (408, 425, 429) or status >= 500:
        pause = max(pause, _retry_after(headers.get("retry-after"), now), _retry_after_in(body))
        return Result(Verdict.RETRY, problem, NO_FIX_NEEDED, pause)
    if status < 400:
        return Result(Verdict.REFUSED, f"{problem}, a redirect", "give this hook the URL that it leads to", pause)
    fix = NEW_URL if status in (401, 403, 404, 410) else "check that its `kind` is what that URL expects"
    return Result(Verdict.REFUSED, problem, fix, pause)


def hidden_failure(status: int, body: str) -> Result | None:
    """Find a failure in a 2xx answer. People use `kind = "slack"` for other services, and some drop the message."""
    fix = 'that URL does not take Slack\'s messages: use kind = "apprise"'
    if code := error_code_in(status, body):
        return Result(Verdict.REFUSED, f"HTTP {status}, with the error code {code}", fix)
    has_failed = body.startswith("Webhook message delivery failed")  # as Teams' older connectors have it
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        has_failed = False in map(json.loads(body).get, ("ok", "success"))
    if has_failed:
        return Result(Verdict.REFUSED, f"HTTP {status}, with an answer that says it failed", fix)
    if status == 202:
        problem = "HTTP 202, which does not say that the message was posted. A Teams workflow answers so, and drops it"
        return Result(Verdict.SENT, problem, 'use kind = "apprise"; or let a server of your own answer 200')
    return None


def error_code_in(status: int, body: str) -> str | None:
    """Return the error code that Feishu, DingTalk and WeCom put in a 2xx answer."""
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        for code in map(str, map(json.loads(body).get, ("code", "errcode", "StatusCode"))):
            if re.fullmatch(r"-?[0-9]{1,9}", code) and int(code) not in (0, status):
                return code
    return None


def _retry_after(header: str | None, now: float) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        return _seconds(parsedate_to_datetime(header or "").timestamp() - now)
    return _seconds(header)


def _retry_after_in(body: str) -> float:
    """Return the pause that Discord asks for in the body, where it is exact to the millisecond."""
    try:
        return _seconds(json.loads(body)["retry_after"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return 0


def _seconds(value: str | float | None) -> float:
    try:
        seconds = float(value or 0)
    except (ValueError, OverflowError):
        return 0
    return min(seconds, LONGEST_PAUSE_S) if seconds > 0 else 0
