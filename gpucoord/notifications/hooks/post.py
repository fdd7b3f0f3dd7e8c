"""A program that makes one HTTP POST. It reads the request as JSON on standard input, and prints the answer.

Unlike a thread, a process can be killed at its deadline wherever it hangs, such as in DNS or on a very slow server.
"""

import base64
import json
import signal
import ssl
import sys
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import unquote, urlsplit

LONGEST_BODY = 4096


class NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow a redirect with a GET, which loses the message and looks like success."""

    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


def post(url: str, headers: dict[str, str], body: str, reads_answer: bool) -> dict[str, Any]:
    parts = urlsplit(url)
    login, at, host = parts.netloc.rpartition("@")
    if at:
        headers["Authorization"] = "Basic " + base64.b64encode(unquote(login).encode()).decode()
    request = urllib.request.Request(parts._replace(netloc=host).geturl(), body.encode(), headers)
    try:
        response = urllib.request.build_opener(NoRedirects).open(request)  # which reads https_proxy and no_proxy
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        text = response.read(LONGEST_BODY).decode(errors="replace") if reads_answer or response.status >= 300 else ""
        answer_headers = {name.lower(): value for name, value in response.headers.items()}
        return {"status": response.status, "headers": answer_headers, "body": text}


def cause_of(error: object) -> str:
    """Return a code of `responses.TLS_PROBLEMS`, or else the cause in words that cannot contain the URL."""
    if isinstance(error, urllib.error.URLError):
        return cause_of(error.reason)
    if isinstance(error, ssl.SSLCertVerificationError):
        return "untrusted_certificate"
    if isinstance(error, ssl.SSLError):
        return "tls_failed"
    if str(error).startswith("Tunnel connection failed"):
        return "the proxy refused"
    return getattr(error, "strerror", None) or type(error).__name__


def main() -> None:
    request = json.load(sys.stdin)
    signal.alarm(request.pop("deadline_s"))  # in case the coordinator is killed meanwhile
    try:
        answer = post(**request)
    except Exception as error:
        answer = {"error": cause_of(error)}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
