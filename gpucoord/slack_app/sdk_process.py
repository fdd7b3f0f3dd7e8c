"""The process that talks to Slack, and the only user of slack_sdk. It is run as a script, and imports no gpucoord.

slack_sdk's client uses threads, spins while a connection is half closed, and may log URLs that hold secrets. In a
process of its own it delays no grant, and it acknowledges in time however busy the coordinator is.

Each line of its input and output is JSON. The first line of input has the settings. A later line is a call, or
`listen`, which opens Socket Mode, or a `farewell`, which is the call to make when the input ends. Its output has
`answer`, `envelope` and `socket` lines.
"""

import contextlib
import json
import logging
import os
import queue
import re
import select
import socket
import sys
import threading
import time
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

TIMEOUT_S, FAREWELL_S = 15, 5
LONGEST_PAUSE_S = 60  # between attempts to connect, unless Slack asks for more
STABLE_S = 10  # A connection that ends sooner counts as a failure, so that it is not opened again and again at once.
MOST_WAITING = 1000

output: "queue.Queue[dict[str, Any]]" = queue.Queue(MOST_WAITING)
is_alone = threading.Event()  # The coordinator has gone.


def tell(line: dict[str, Any]) -> None:
    """Never wait for the coordinator, because the caller may have to acknowledge the next envelope."""
    with contextlib.suppress(queue.Full):
        output.put_nowait(line)


def write_output() -> None:
    with contextlib.suppress(OSError):
        while True:
            print(json.dumps(output.get()), flush=True)


def summary(status: int, headers: Mapping[str, Any], body: object) -> dict[str, Any]:
    """Return an answer without any text of the server's own, because an error page may quote the request."""
    lower, data = {key.lower(): value for key, value in headers.items()}, body if isinstance(body, dict) else {}
    answer: dict[str, Any] = {key: str(data[key]) for key in ("ts", "team", "team_id", "user") if key in data}
    if status != 200 or not data.get("ok"):
        is_code = re.fullmatch(r"[a-z_]{1,60}", code := str(data.get("error")))
        answer["error"] = "ratelimited" if status == 429 else code if is_code and status < 500 else f"HTTP {status}"
    if re.fullmatch(r"[0-9]{1,5}", pause := str(lower.get("retry-after"))):
        answer["retry_after"] = int(pause)
    if "x-oauth-scopes" in lower:
        answer["scopes"] = re.findall(r"[\w:.]+", str(lower["x-oauth-scopes"]))
    return answer


def failure(error: Exception) -> dict[str, Any]:
    if (response := getattr(error, "response", None)) is not None:
        if isinstance(response, dict):  # The body was not JSON.
            return summary(response["status"], response["headers"], None)
        return summary(response.status_code, response.headers, response.data)
    cause = getattr(error, "reason", error)
    words = "no answer" if isinstance(cause, TimeoutError) else getattr(cause, "strerror", None)
    return {"error": f"no connection: {words or type(cause).__name__}"}


class Slack:
    def __init__(self, api_url: str, bot_token: str, app_token: str) -> None:
        from slack_sdk import WebClient

        self._api_url, self._app_token = api_url, app_token
        # The coordinator decides what is tried again. slack_sdk's own choice of a proxy ignores $no_proxy.
        self._web = WebClient(bot_token, api_url, TIMEOUT_S, retry_handlers=[])
        self._web.proxy = None

    def call(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            if method == "respond":
                return self._respond(arguments["url"], arguments["message"])
            if method == "apps.connections.open":
                response = self._web.apps_connections_open(app_token=self._app_token)
            else:
                response = self._web.api_call(method, json=arguments)
            return summary(response.status_code, response.headers, response.data)
        except Exception as error:
            return failure(error)

    def _respond(self, url: str, message: dict[str, Any]) -> dict[str, Any]:
        from slack_sdk import WebhookClient

        if urlsplit(url).scheme != "https" and urlsplit(url)[:2] != urlsplit(self._api_url)[:2]:
            return {"error": "invalid_url"}
        client = WebhookClient(url, TIMEOUT_S, retry_handlers=[])
        client.proxy = None
        response = client.send_dict(message)
        return summary(response.status_code, response.headers, {"ok": True})

    def listen(self) -> None:
        """Keep one connection open. The next is opened before the last is closed, as Slack advises."""
        last, failures = None, 0
        while not is_alone.is_set():
            began, answer = time.monotonic(), dict[str, Any]()
            try:
                client, is_ending = self._connect()
            except Exception as error:
                tell({"socket": (answer := failure(error))["error"]})
                client = None
            if last:
                threading.Timer(2, last.close).start()  # Envelopes may still be on their way to it.
            if last := client:
                tell({"socket": None})
                wait_for_end(client, is_ending)
            failures = 0 if client and time.monotonic() - began > STABLE_S else failures + 1
            pause = min(2 ** min(failures - 2, 10), LONGEST_PAUSE_S) if failures > 1 else 0
            time.sleep(max(pause, answer.get("retry_after", 0)))

    def _connect(self) -> tuple[Any, threading.Event]:
        from slack_sdk.socket_mode.builtin import SocketModeClient

        is_ending = threading.Event()

        class Client(SocketModeClient):
            def connect_to_new_endpoint(self, force: bool = False) -> None:
                """slack_sdk would leave its new connection unread for up to 3 s, while it closes the old one."""
                is_ending.set()

        url = self._web.apps_connections_open(app_token=self._app_token)["url"]
        client = Client(self._app_token, web_client=self._web, concurrency=2, receive_buffer_size=65536)
        is_direct = urllib.request.proxy_bypass(urlsplit(url).hostname or "")
        client.wss_uri, client.proxy = url, None if is_direct else urllib.request.getproxies().get("https")
        client.socket_mode_request_listeners.append(acknowledge)
        client.connect()
        if not client.is_connected():
            client.close()
            raise ConnectionError(0, "the WebSocket could not be opened")
        return client, is_ending


def wait_for_end(client: Any, is_ending: threading.Event) -> None:
    """slack_sdk takes half a minute to notice that the other side has hung up, so the kernel is asked."""
    hang_up = select.poll()
    with contextlib.suppress(AttributeError, ValueError):  # It has been closed already.
        hang_up.register(client.current_session.sock.fileno(), select.POLLRDHUP)
    while client.is_connected() and not is_ending.is_set():
        if hang_up.poll(500) or is_alone.is_set():
            time.sleep(0.1)  # for its last envelopes
            with contextlib.suppress(AttributeError, OSError):  # This wakes the thread that reads it.
                client.current_session.sock.shutdown(socket.SHUT_RDWR)
            client.disconnect()


def acknowledge(client: Any, request: Any) -> None:
    if is_alone.is_set():  # Slack then tells the person that it has failed.
        return
    # An acknowledgement with no message also keeps Slack from showing the command to the channel.
    with contextlib.suppress(Exception):  # Slack may then send the envelope again, and a repeat is ignored.
        client.send_socket_mode_response({"envelope_id": request.envelope_id})
    tell({"envelope": {"id": request.envelope_id, "type": request.type, "payload": request.payload, "at": time.time()}})


def main() -> None:
    logging.disable()
    settings = json.loads(sys.stdin.readline())
    sys.path[:] = settings["path"]
    if settings["is_loopback"]:
        os.environ["no_proxy"] = "*"
    slack, farewell = Slack(settings["api_url"], settings["bot_token"], settings["app_token"]), None

    def answer(call: dict[str, Any]) -> None:
        tell({"answer": slack.call(call["method"], call["arguments"]), "number": call["number"]})

    threading.Thread(target=write_output, daemon=True).start()
    for line in map(json.loads, sys.stdin):
        if "farewell" in line:
            farewell = line["farewell"]
        elif "listen" in line:
            threading.Thread(target=slack.listen, daemon=True).start()
        else:
            threading.Thread(target=answer, args=[line], daemon=True).start()
    is_alone.set()
    if farewell:
        (thread := threading.Thread(target=slack.call, args=["chat.update", farewell], daemon=True)).start()
        thread.join(FAREWELL_S)


if __name__ == "__main__":
    try:
        main()
    finally:
        os._exit(0)  # slack_sdk's threads would keep the process alive.
