"""One attempt through Apprise, in a process of its own, and what its answer means."""

import json
import os
import sys
import time
from subprocess import PIPE

from gpucoord.common.strings import printable
from gpucoord.config.hooks import check_usable, url_of
from gpucoord.model.messages import Message
from gpucoord.model.settings import Hook
from gpucoord.notifications.hooks import short_process
from gpucoord.notifications.hooks.apprise_types import Answer, Request, Text
from gpucoord.notifications.hooks.responses import (
    NO_FIX_NEEDED,
    Result,
    Verdict,
    error_code_in,
    read_response,
    without_response,
)

PROGRAM = [sys.executable, "-P", "-m", "gpucoord.notifications.other_chats.main"]
# With a member's URL, the process gets only these of the coordinator's variables.
FOR_MEMBERS = ("https_proxy", "http_proxy", "no_proxy", "ssl_cert_file", "tz", "lang", "ld_library_path", "pythonhome")
CHECK_URL = "compare the URL with its service's page at https://appriseit.com/services/"
LISTED = "docs/hooks.md lists what a member's URL may have"
REFUSALS = {
    "url": ("Apprise does not understand the URL", CHECK_URL),
    "service": ("members may not use that service", LISTED),
    "option": ("the URL has an option, after its `?`, that members may not use", LISTED),
    "server": (
        "members may not use that server",
        'ask an admin to add its "HOST:PORT" to `member_servers`, under [notices] in the coordinator\'s config',
    ),
}


async def send(hook: Hook, message: Message | None) -> Result:
    """Without a message, only check that Apprise understands the URL."""
    check_usable(hook)
    request = Request(
        url=url_of(hook),
        text=_text(message) if message else None,
        member_servers=list(hook.servers) if hook.person else None,
        deadline_s=int(hook.timeout) + 2,
    )
    env = {name: value for name, value in os.environ.items() if not hook.person or name.lower() in FOR_MEMBERS}
    env["PYTHONPATH"] = os.pathsep.join(filter(os.path.isabs, sys.path))
    code, output = await short_process.run(PROGRAM, json.dumps(request), PIPE, hook.timeout, env)
    if code != 0:
        fix = f"{CHECK_URL}, and see that `{sys.executable} -m pip check` finds nothing"
        return Result(Verdict.FAILED, "Apprise stopped with an error", fix)
    return _result(json.loads(output), request["url"])


def _text(message: Message) -> Text:
    lease = f", lease {message.lease['id']}" if message.lease else ""
    title = f"gpucoord: {message.event.replace('_', ' ')}{lease}"
    return {"title": title, "sentence": printable(message.sentence(time.time())), "command": message.command}


def _result(answer: Answer, url: str) -> Result:
    if "is_sent" in answer:
        return Result(Verdict.SENT)
    if "refusal" in answer:  # The messages wait, because a change of the config may put it right.
        return Result(Verdict.RETRY, *REFUSALS[answer["refusal"]])
    if "error" in answer:
        return without_response(answer["error"])
    if code := answer.get("smtp_code"):
        if 400 <= code < 500:
            return Result(Verdict.RETRY, f"SMTP {code}", NO_FIX_NEEDED)
        # More tries with a wrong password could get the mail account locked.
        return Result(Verdict.REFUSED, f"SMTP {code}", "check the login and the addresses in the URL")
    if not (http := answer.get("http")):
        return Result(Verdict.FAILED, "Apprise could not send it", CHECK_URL)
    result = read_response(**http, url=url, now=time.time())
    if result.verdict is Verdict.SENT:  # Feishu and others put their refusal in the body.
        inner = error_code_in(http["status"], http["body"])
        how = f"the error code {inner}" if inner else "an answer that Apprise takes for a failure"
        return Result(Verdict.FAILED, f"HTTP {http['status']}, with {how}", CHECK_URL, result.pause_s)
    return result._replace(fix=CHECK_URL) if result.verdict is Verdict.REFUSED else result
