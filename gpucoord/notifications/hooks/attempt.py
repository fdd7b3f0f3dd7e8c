"""One attempt to deliver one message, within the hook's time limit."""

import base64
import hashlib
import hmac
import json
import os
import secrets
import sys
import time
from collections.abc import Awaitable, Sequence
from subprocess import DEVNULL, PIPE
from urllib.parse import urlsplit

from gpucoord import __version__
from gpucoord.common.errors import BadRequest
from gpucoord.common.units import format_duration
from gpucoord.config.hooks import signing_key_of, url_of
from gpucoord.model.messages import Event, Message
from gpucoord.model.settings import Hook
from gpucoord.notifications.hooks import payloads, short_process, through_apprise
from gpucoord.notifications.hooks.responses import (
    CHECK_NETWORK,
    GONE,
    Result,
    Verdict,
    hidden_failure,
    read_response,
    without_response,
)

POST = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "post.py")]


def trial_message(sender: str) -> Message:
    text = f"This is a trial from {sender}: gpucoord can post here"
    return Message(Event.TRIAL, time.time(), (sender,), text, "gpu status", id=secrets.token_hex(16))


async def attempt(hook: Hook, message: Message, handles: Sequence[str], coordinator: str, gone: str | None) -> Result:
    """Try once to deliver the message. `gone` is the digest of a URL that must not be used again."""
    if hook.kind == "apprise":
        return await _result_of(hook, through_apprise.send(hook, message))
    now = time.time()
    chat = {"slack": payloads.slack, "discord": payloads.discord}.get(hook.kind)
    body = json.dumps(chat(message, handles, now) if chat else payloads.event(message, coordinator, now))
    return await _result_of(hook, _run_command(hook, body) if hook.command else _post(hook, message.id, body, gone))


async def check_url(hook: Hook) -> Result:
    """Find out whether Apprise understands the hook's URL. This sends nothing."""
    return await _result_of(hook, through_apprise.send(hook, None)) if hook.kind == "apprise" else Result(Verdict.SENT)


async def _result_of(hook: Hook, sending: Awaitable[Result]) -> Result:
    try:
        return await sending
    except BadRequest as error:
        return Result(Verdict.RETRY, str(error), "correct that; its messages wait")
    except TimeoutError:
        limit = f"{hook.timeout:g}s" if hook.timeout < 1 else format_duration(hook.timeout)
        if hook.command:
            return Result(Verdict.FAILED, f"it was stopped after {limit}", "make it quicker, or raise its `timeout`")
        return Result(Verdict.RETRY, f"no answer in {limit}", CHECK_NETWORK)
    except OSError as error:
        return Result(Verdict.RETRY, f"it could not be run: {error.strerror}", "check its `command`")


async def _run_command(hook: Hook, body: str) -> Result:
    # Its output is not read, because it may contain secrets.
    code, _ = await short_process.run(hook.command, body + "\n", DEVNULL, hook.timeout)
    if code == 0:
        return Result(Verdict.SENT)
    problem = f"it exited with {code}" if code > 0 else f"it was killed by signal {-code}"
    return Result(Verdict.FAILED, problem, "have it log its errors, and try it with `gpu doctor --hooks`")


async def _post(hook: Hook, message_id: str, body: str, gone: str | None) -> Result:
    url, key, timestamp = url_of(hook), signing_key_of(hook), str(int(time.time()))
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]
    if digest == gone:
        return GONE._replace(gone=gone)
    headers = {
        "Content-Type": "application/json",
        "User-Agent": f"DiscordBot (gpucoord, {__version__})" if hook.kind == "discord" else f"gpucoord/{__version__}",
        "Webhook-Id": message_id,
        "Webhook-Timestamp": timestamp,
    }
    if key is not None:
        signature = hmac.digest(key, f"{message_id}.{timestamp}.{body}".encode(), "sha256")
        headers["Webhook-Signature"] = "v1," + base64.b64encode(signature).decode()
    if hook.kind == "discord":  # Without `wait`, Discord may answer before it has saved the message.
        parts = urlsplit(url)
        url = parts._replace(query=f"{parts.query}&wait=true".lstrip("&")).geturl()
    request = {"url": url, "headers": headers, "body": body, "deadline_s": int(hook.timeout) + 2}
    request["reads_answer"] = hook.kind == "slack"
    code, output = await short_process.run(POST, json.dumps(request), PIPE, hook.timeout)
    answer = json.loads(output) if code == 0 else {"error": "the request was cut short"}
    if "error" in answer:
        return without_response(answer["error"])
    if hook.kind == "discord" and answer["status"] == 404:  # Discord restricts an address that tries again
        return GONE._replace(gone=digest)
    result = read_response(**answer, url=url, now=time.time())
    if hook.kind == "slack" and result.verdict is Verdict.SENT:
        return hidden_failure(int(answer["status"]), answer["body"]) or result
    return result
