"""Send one message through Apprise. The request is JSON on standard input, and the answer is JSON on standard output.

Apprise only says whether it has worked, and its log quotes URLs. So this program watches the traffic for the cause.
"""

import json
import logging
import os
import resource
import signal
import smtplib
import ssl
import sys
from typing import Any

import apprise
import requests
from apprise.plugins import url_to_dict

from gpucoord.notifications.hooks.apprise_types import Answer, Request
from gpucoord.notifications.hooks.post import LONGEST_BODY, cause_of
from gpucoord.notifications.other_chats import member_limits
from gpucoord.notifications.other_chats.plain_text import as_text_for

MOST_MEMORY = 2**30  # A server could send an answer that never ends.


class Traffic(logging.Handler):
    """Keeps the last HTTP answer, and the last error that Apprise has caught."""

    def __init__(self, guard: member_limits.ServerGuard | None) -> None:
        super().__init__()
        self.response: requests.Response | None = None
        self.error: BaseException | None = None
        send = requests.adapters.HTTPAdapter.send

        def watched(adapter: Any, request: requests.PreparedRequest, **options: Any) -> requests.Response:
            if guard:
                guard.check_request(request.url or "", options.get("proxies") or {})
            self.response = send(adapter, request, **options)
            return self.response

        requests.adapters.HTTPAdapter.send = watched  # type: ignore[assignment, method-assign]
        log = logging.getLogger("apprise")
        log.addHandler(self)
        log.setLevel(logging.DEBUG)  # No record is written anywhere.

    def emit(self, record: logging.LogRecord) -> None:
        self.error = sys.exception() or self.error  # Apprise logs while it handles the error.

    def failure(self) -> Answer:
        error = self.error
        while error and (inner := error.__cause__ or error.__context__) and not _smtp_code(error):
            error = inner
        if code := _smtp_code(error):
            return {"smtp_code": code}
        if self.response is not None and not (self.response.ok and isinstance(error, OSError)):
            headers = {name.lower(): value for name, value in self.response.headers.items()}
            body = self.response.content[:LONGEST_BODY].decode(errors="replace")
            return {"http": {"status": self.response.status_code, "headers": headers, "body": body}}
        return {"error": cause_of(error)} if isinstance(error, OSError) else {}


def _smtp_code(error: BaseException | None) -> int | None:
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        return max(code for code, _ in error.recipients.values())
    return error.smtp_code if isinstance(error, smtplib.SMTPResponseException) else None


def send(request: Request) -> Answer:
    servers = request["member_servers"]
    guard = None if servers is None else member_limits.ServerGuard(servers)
    if not (parts := url_to_dict(request["url"])):  # type: ignore[no-untyped-call]
        return {"refusal": "url"}
    # This comes before Apprise builds the service, because some services open files as they are built.
    if guard and (refusal := member_limits.refusal_of(parts)):
        return {"refusal": refusal}
    asset = apprise.AppriseAsset(
        app_id="gpucoord",
        app_desc="gpucoord",
        image_url_mask="",
        image_url_logo="",
        http_redirects=False,  # A redirect would turn the POST into a GET, which looks like success.
        interpret_emojis=False,
        allow_templates=guard is None,
    )
    service = apprise.Apprise.instantiate(parts, asset=asset)
    if service is None:
        return {"refusal": "url"}
    if request["text"] is None:
        return {"is_sent": True}
    traffic = Traffic(guard)
    if guard:
        sys.addaudithook(guard.audit)
    try:
        if service.notify(**as_text_for(service, request["text"])):
            return {"is_sent": True}
    except OSError as error:
        traffic.error = error
    return {"refusal": "server"} if guard and guard.has_refused else traffic.failure()


def main() -> None:
    request: Request = json.load(sys.stdin)
    signal.alarm(request["deadline_s"])  # in case the coordinator is killed meanwhile
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    os.environ["NETRC"] = os.devnull  # Otherwise requests would send the account's own passwords from ~/.netrc.
    if certificates := ssl.get_default_verify_paths().cafile:  # This follows $SSL_CERT_FILE, as the other hooks do.
        os.environ.setdefault("REQUESTS_CA_BUNDLE", certificates)
    output, sys.stdout = sys.stdout, sys.stderr
    json.dump(send(request), output)


if __name__ == "__main__":
    main()
