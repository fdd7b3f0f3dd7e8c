"""A Slack workspace on loopback, written from Slack's docs: the Web API, Socket Mode, and response URLs.

To use it by hand, run `python -m tests.support.slack DIR`. It prints the lines for the config, and then all that the
app posts. It reads lines such as these:

  ann /gpu mine         ann types that, in the board's channel
  ann click 3 Release   ann clicks that button of message 3. A number after the label picks among several
  ann@other /gpu        the same, for somebody from another workspace
  show                  print every message as it is now
  delete 1              somebody deletes message 1
  repeat                send the last envelope again
  refresh | cut         Slack asks for a new connection, or the connection breaks
  down | up             Slack answers every call with HTTP 503, or works again
"""

import base64
import contextlib
import hashlib
import html
import json
import secrets
import socket
import struct
import sys
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from tests.support import slack_rules
from tests.support.waiting import eventually

WORKSPACE, CHANNEL, OTHER_CHANNEL = "T0LAB", "C0GPUS", "C0RANDOM"
TEXT, CLOSE, PING, PONG = 1, 8, 9, 10
ACK_S, MOST_CONNECTIONS = 3, 10
RESPONSE_USES, RESPONSE_S = 5, 1800
# How many calls are allowed in how many seconds. Posts are limited to one a second in each channel, with short bursts.
RATES = {
    "chat.postMessage": (5, 3),
    "chat.update": (50, 60),
    "chat.delete": (50, 60),
    "apps.connections.open": (50, 60),
}
SILENCE = "silence"


def user_id(name):
    return f"U0{name.upper()}"


class Message:
    def __init__(self, number, channel, body, only_for=None):
        self.number, self.channel, self.body, self.only_for = number, channel, body, only_for
        self.ts, self.edits = f"1700000000.{number:06}", 0

    @property
    def text(self):
        return slack_rules.render(self.body)

    @property
    def labels(self):
        return [button["text"]["text"] for button in slack_rules.buttons_of(self.body)]

    def __repr__(self):
        only_for = f", only for {self.only_for}" if self.only_for else ""
        return f"--- message {self.number} in {self.channel}{only_for}\n{self.text}"


class Exchange:
    """One thing that somebody did, with its envelope, and the messages that its response URL has made or changed."""

    def __init__(self, user, channel, source=None):
        self.user, self.channel, self.source = user, channel, source
        self.began, self.envelope, self.ack_s, self.replies = time.monotonic(), None, None, []

    def reply(self):
        return eventually(lambda: self.replies, lambda: f"an answer to {self.envelope}")[0]


class Slack:
    def __init__(self, echo=lambda text: None):
        self.bot_token, self.app_token = (f"{kind}-1-{secrets.token_hex(16)}" for kind in ("xoxb", "xapp"))
        self.scopes, self.joined = ["commands", "chat:write"], {CHANNEL}
        self.messages, self.calls, self.sockets = [], [], []
        self.broken_rules = []  # what the app did that Slack's docs forbid
        self.always, self.once = {}, defaultdict(list)  # by method or "*": SILENCE, or a status, headers and a body
        self.connections_made, self.last = 0, None
        self._tickets, self._exchanges, self._numbers = set(), {}, 0
        self._times, self._paused_until = defaultdict(list), {}
        self._echo, self._lock, self._closing = echo, threading.RLock(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"slack": self}))
        self._server.handle_error = lambda *_: isinstance(sys.exc_info()[1], OSError) or self._break(sys.exc_info()[1])
        self.host = f"127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._closing.set()
        self.cut()
        self._server.shutdown()
        self._server.server_close()
        assert not self.broken_rules

    def config(self, folder, channel=CHANNEL):
        """Write the tokens' file, and return the lines that point gpucoord at this server."""
        (path := Path(folder, "slack-tokens")).touch(0o600)
        path.write_text(f"{self.app_token}\n{self.bot_token}\n")
        return f'[slack]\ntokens_file = "{path}"\nchannel = "{channel}"\napi_url = "http://{self.host}/api/"\n'

    # What people do

    def type(self, name, line, channel=CHANNEL, workspace=WORKSPACE):
        command, _, text = line.partition(" ")
        payload = {"team_id": workspace, "channel_id": channel, "user_id": user_id(name), "user_name": name}
        payload |= {"command": command, "text": html.escape(text, quote=False)}
        return self._begin(Exchange(user_id(name), channel), "slash_commands", payload)

    def ask(self, *words, **where):
        return self.type(*words, **where).reply()

    def click(self, name, message, label, nth=0, body=None, workspace=WORKSPACE):
        """`body` is an earlier state of the message, as a phone that was offline would still show it."""
        body = body or message.body
        button = [each for each in slack_rules.buttons_of(body) if each["text"]["text"] == label][nth]
        payload = {
            "type": "block_actions",
            "team": {"id": WORKSPACE},
            "user": {"id": user_id(name), "username": name, "team_id": workspace},
            "channel": {"id": message.channel},
            "container": {"type": "message", "message_ts": message.ts, "is_ephemeral": bool(message.only_for)},
            "actions": [button | {"block_id": "x", "action_ts": str(time.time())}],
        } | ({} if message.only_for else {"message": body | {"ts": message.ts}})
        return self._begin(Exchange(user_id(name), message.channel, message), "interactive", payload)

    def direct(self, name):
        return [each for each in self.messages if each.channel == f"D{user_id(name)}" and not each.only_for]

    def receives(self, name, words):
        found = eventually(lambda: [each for each in self.direct(name) if words in each.text], lambda: self.messages)
        return found[-1]

    def in_channel(self, channel=CHANNEL):
        return [each for each in self.messages if each.channel == channel and not each.only_for]

    def board_shows(self, words):
        eventually(lambda: any(words in each.text for each in self.in_channel()), self.in_channel)
        [board] = self.in_channel()
        return board

    # What Slack does

    def send(self, envelope):
        eventually(lambda: self.sockets, lambda: "a Socket Mode connection")[-1].send(
            TEXT, json.dumps(envelope).encode()
        )

    def refresh(self, reason="refresh_requested"):
        old = eventually(lambda: self.sockets)[-1]
        old.send(TEXT, json.dumps({"type": "disconnect", "reason": reason, "debug_info": {}}).encode())
        return old

    def cut(self):
        for each in list(self.sockets):
            with contextlib.suppress(OSError, ValueError):
                self.sockets.remove(each)
                each.connection.shutdown(socket.SHUT_RDWR)

    def _begin(self, exchange, kind, payload):
        key = secrets.token_hex(12)
        payload |= {"response_url": f"http://{self.host}/respond/{key}", "trigger_id": secrets.token_hex(8)}
        exchange.envelope = {"envelope_id": key, "type": kind, "payload": payload, "accepts_response_payload": True}
        self.last = self._exchanges[key] = exchange
        self.send(exchange.envelope)
        return exchange

    def _break(self, rule):
        self.broken_rules.append(rule)
        self._echo(f"!!! the app broke a rule: {rule!r}")

    def _add(self, channel, body, only_for=None):
        self._numbers += 1
        self.messages.append(message := Message(self._numbers, channel, body, only_for))
        self._echo(repr(message))
        return message

    def _edit(self, message, body):
        message.body, message.edits = body, message.edits + 1
        self._echo(f"{message!r}\n(edited)")

    def _error_in(self, body, *limit):
        if error := slack_rules.error_in(body, *limit):
            self._break((error, body))
        if mentions := slack_rules.acts_on(body):
            self._break(("it mentions or links", mentions))
        return error

    def _is_too_fast(self, method, channel):
        most, seconds = RATES.get(method, (1000, 60))
        times, now = self._times[method, channel if method == "chat.postMessage" else None], time.monotonic()
        times[:] = [each for each in times if now - each < seconds] + [now]
        return len(times) > most

    def answer_call(self, method, token, body):
        """Return SILENCE, or a status, headers and a body."""
        with self._lock:
            self.calls.append((method, body))
            if time.monotonic() < self._paused_until.get(method, 0):
                self._break(f"{method} was called before its Retry-After had passed")
            answer = self.once[method].pop(0) if self.once[method] else self.always.get(method) or self.always.get("*")
            if not answer and self._is_too_fast(method, body.get("channel")):
                answer = rate_limited(3)
            if answer and answer[0] == 429:
                self._paused_until[method] = time.monotonic() + int(answer[1]["Retry-After"])
            if answer:
                return answer
            result = self._call(method, token, body)
            headers = {"x-oauth-scopes": ",".join(self.scopes)} if token == self.bot_token else {}
            return 200, headers, {"ok": False, "error": result} if isinstance(result, str) else {"ok": True, **result}

    def _call(self, method, token, body):
        if token not in (self.bot_token, self.app_token):
            return "invalid_auth" if token else "not_authed"
        if (token == self.app_token) != (method == "apps.connections.open"):
            return "not_allowed_token_type"
        if method == "auth.test":
            return {"team": "The Lab", "team_id": WORKSPACE, "user": "gpucoord", "user_id": "U0BOT"}
        if method == "apps.connections.open":
            self._tickets.add(ticket := secrets.token_hex(12))
            return {"url": f"ws://{self.host}/link/?ticket={ticket}"}
        if method not in ("chat.postMessage", "chat.update", "chat.delete"):
            self._break(f"{method} is beyond the manifest's scopes")
            return "unknown_method"
        if "chat:write" not in self.scopes:
            return "missing_scope"
        channel = body.get("channel", "")
        if method == "chat.postMessage" and channel.startswith("U"):
            channel = f"D{channel}"
        elif channel not in (CHANNEL, OTHER_CHANNEL):
            return "channel_not_found"
        elif channel not in self.joined:
            return "not_in_channel"
        if method == "chat.postMessage":
            return self._error_in(body) or {"channel": channel, "ts": self._add(channel, body).ts}
        if not (old := next((each for each in self.in_channel(channel) if each.ts == body.get("ts")), None)):
            return "message_not_found"
        if method == "chat.delete":
            self.messages.remove(old)
        elif error := self._error_in(body, slack_rules.LONGEST_UPDATE_TEXT):
            return error
        else:
            self._edit(old, body)
        return {"channel": channel, "ts": old.ts}

    def answer_response(self, key, body):
        with self._lock:
            exchange = self._exchanges[key]
            if answer := self.once["respond"].pop(0) if self.once["respond"] else self.always.get("*"):
                return answer
            if len(exchange.replies) >= RESPONSE_USES or time.monotonic() - exchange.began > RESPONSE_S:
                self._break("a response URL was used too often, or too late")
                return 404, {}, "used_url"
            if error := self._error_in(body):
                return 400, {}, error
            if body.get("replace_original") and exchange.source:
                self._edit(message := exchange.source, body)
            else:
                is_public = body.get("response_type") == "in_channel"
                message = self._add(exchange.channel, body, None if is_public else exchange.user)
            exchange.replies.append(message)
            return 200, {}, "ok"

    def hear_ack(self, ack):
        if (exchange := self._exchanges.get(ack["envelope_id"])) and exchange.ack_s is None:
            exchange.ack_s = time.monotonic() - exchange.began
            if exchange.ack_s > ACK_S:  # This is not a broken rule, because a busy machine can cause it in a test.
                self._echo(f"!!! the acknowledgement took {exchange.ack_s:.1f}s")


def rate_limited(seconds):
    return 429, {"Retry-After": str(seconds)}, {"ok": False, "error": "ratelimited"}


class _Handler(BaseHTTPRequestHandler):
    slack: Slack
    protocol_version = "HTTP/1.1"

    def log_message(self, *words):
        pass

    def do_POST(self):
        text = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        body = json.loads(text) if "json" in self.headers.get("Content-Type", "") and text else dict(parse_qsl(text))
        kind, _, name = self.path.strip("/").partition("/")
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        slack = self.slack
        answer = slack.answer_call(name, token, body) if kind == "api" else slack.answer_response(name, body)
        if answer == SILENCE:
            slack._closing.wait()
            self.close_connection = True
            return
        status, headers, content = answer
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for header in {**headers, "Content-Length": len(data)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        """Serve a WebSocket, as in RFC 6455. Each URL works once."""
        slack, ticket = self.slack, dict(parse_qsl(urlsplit(self.path).query)).get("ticket")
        if ticket not in slack._tickets or len(slack.sockets) >= MOST_CONNECTIONS:
            slack._break("a WebSocket's URL was used again, or there were too many connections")
            self.send_error(403)
            return
        slack._tickets.remove(ticket)
        proof = hashlib.sha1(f"{self.headers['Sec-WebSocket-Key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode())
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(proof.digest()).decode())
        self.end_headers()
        self.close_connection, self._sending = True, threading.Lock()
        self.send(TEXT, json.dumps({"type": "hello", "num_connections": len(slack.sockets) + 1}).encode())
        slack.sockets.append(self)
        slack.connections_made += 1
        try:
            while (frame := self._read_frame()) and frame[0] != CLOSE:
                if frame[0] == PING:
                    self.send(PONG, frame[1])
                elif frame[0] == TEXT:
                    slack.hear_ack(json.loads(frame[1]))
        finally:
            with contextlib.suppress(ValueError):
                slack.sockets.remove(self)

    def send(self, opcode, data):
        size = bytes([len(data)]) if len(data) < 126 else struct.pack("!BH", 126, len(data))
        with self._sending:
            self.wfile.write(bytes([0x80 | opcode]) + size + data)

    def _read_frame(self):
        if len(head := self.rfile.read(2)) < 2:
            return None
        assert head[1] & 0x80, "a client must mask its frames"
        size = head[1] & 0x7F
        size = int.from_bytes(self.rfile.read({126: 2, 127: 8}[size])) if size >= 126 else size
        mask = self.rfile.read(4)
        return head[0] & 0x0F, bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size)))


def _obey(slack, line):
    numbered = {str(message.number): message for message in slack.messages}
    match line.split():
        case ["show"]:
            print(*slack.messages, sep="\n")
        case ["delete", number]:
            slack.messages.remove(numbered[number])
        case ["repeat"]:
            slack.send(slack.last.envelope)
        case ["refresh" | "cut" as what]:
            getattr(slack, what)()
        case ["down" | "up" as state]:
            slack.always["*"] = (503, {}, "down") if state == "down" else None
        case [who, "click", number, *words]:
            name, _, other = who.partition("@")
            nth = int(words.pop()) - 1 if words[-1].isdigit() else 0
            slack.click(name, numbered[number], " ".join(words), nth, workspace="T0OTHER" if other else WORKSPACE)
        case [who, "/gpu", *words]:
            name, _, other = who.partition("@")
            slack.type(name, " ".join(["/gpu", *words]), workspace="T0OTHER" if other else WORKSPACE)
        case _:
            print(__doc__)


def _main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with Slack(lambda text: print(text, flush=True)) as slack, contextlib.suppress(KeyboardInterrupt):
        print(f"Add this to the coordinator's config:\n\n{slack.config(Path(sys.argv[1]).resolve())}", flush=True)
        for line in sys.stdin:
            try:
                _obey(slack, line)
            except (LookupError, AssertionError, AttributeError) as error:
                print(f"that cannot be done now: {error!r}")


if __name__ == "__main__":
    _main()
