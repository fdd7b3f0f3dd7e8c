"""What hooks are sent, and its delivery to a real server."""

import asyncio
import base64
import html
import itertools
import json
import re
import sys
import time
from dataclasses import replace
from email.utils import formatdate
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpucoord.common.backoff import Backoff
from gpucoord.config.live import LiveConfig
from gpucoord.config.read import parse
from gpucoord.ledger.file import open_database
from gpucoord.model.messages import FILTERABLE, Event, Message, OutboxRow
from gpucoord.notifications import delivery
from gpucoord.notifications.delivery import Delivery
from gpucoord.notifications.hooks import chat_text, payloads
from gpucoord.notifications.hooks.attempt import attempt, trial_message
from gpucoord.notifications.hooks.payloads import handles
from gpucoord.notifications.hooks.responses import read_response
from gpucoord.notifications.notifier import wants
from tests.support.chat import (
    DRIP,
    SILENCE,
    TOKEN,
    Chat,
    discord_acts_on,
    discord_refusal,
    slack_acts_on,
    slack_refusal,
    zulip_mentions,
)
from tests.support.desk import Desk
from tests.support.waiting import eventually, is_running

URL = f"https://example.org/{TOKEN}"
MANUAL = (Path(__file__).parents[2] / "docs/hooks.md").read_text()
HOSTILE = ["<!channel>", "@everyone", "<https://x.y|text>", "[a](https://x.y)", "`", "```", "&", "&lt;", "<@1>", "\\"]


def message(text="text", event=Event.FAILED, to=("ann",)):
    return Message(event, time.time(), to, text, "gpu logs 1", id=text)


@pytest.fixture
def deliver(tmp_path, monkeypatch):
    """Puts messages in each hook's outbox, and runs the senders until the condition holds or nothing waits."""
    monkeypatch.setattr(delivery, "FIRST_READINGS_S", 0)
    monkeypatch.setattr(delivery, "BACKOFF", Backoff(0.1, 300))
    monkeypatch.setattr(delivery, "LOOK_EVERY_S", 0.02)
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)

    def deliver(config, texts=("one",), until=None, trial=False):
        (tmp_path / "config.toml").write_text(config)
        desk = Desk(db, LiveConfig(tmp_path / "config.toml"))
        messages, hooks = desk.ledger.messages, desk.config.settings.hooks
        made = [replace(message(text), lease_id=next(numbers)) for text in texts]
        messages.announce(
            [OutboxRow(hook.destination, each.id, each, time.time() - 60) for each in made for hook in hooks], {}
        )

        async def run():
            running = Delivery(messages, desk.notifier, desk.config, "ann@head")
            senders = running.senders
            if trial:
                await senders[0].trial(trial_message("ann"))
            async with asyncio.timeout(40):
                while not (
                    until(senders[0]) if until else not any(messages.count_waiting(h.destination) for h in hooks)
                ):
                    await asyncio.sleep(0.01)
            await running.close()
            return senders[0].health

        health = asyncio.run(run())
        assert TOKEN not in "".join(db.conn.iterdump())
        return health

    numbers = itertools.count(1)
    with open_database(tmp_path / "ledger.db", "here") as db:
        yield deliver


def has_failed(sender):
    return sender.health.problem


def gaps(posts):
    return [later.at - earlier.at for earlier, later in itertools.pairwise(posts)]


def test_filters_and_mentions_know_people_on_shared_accounts():
    settings = parse(
        '[users.lab]\nslack = "U0LAB"\n[users.kim]\nslack = "@kim"\n[users.ann]\nslack = "Ann Smith"\n'
        f'[[hooks]]\nkind = "slack"\nurl = "{URL}"\nevents = ["failed", "node_up"]\nusers = ["kim"]'
    )
    [hook], kims = settings.hooks, ("lab/kim",)
    tried = [message(to=kims), message(to=("lab/joe",)), message(to=kims, event=Event.FINISHED)]
    assert [wants(hook, each) for each in tried] == [True, False, False]
    summaries = [
        replace(message(to=kims, event=Event.SWEEP_ENDED), sweep={"states": {state: 9}})
        for state in ("failed", "completed")
    ]
    assert [wants(hook, each) for each in summaries] == [True, False]
    assert handles(hook, message(to=("lab/kim", "lab/joe", "ann")), settings) == ["kim", "U0LAB"]
    assert handles(hook, message(to=kims, event=Event.NODE_UP), settings) == []
    assert settings.unused == ("users.ann.slack",)


@given(st.lists(st.sampled_from(HOSTILE) | st.text(max_size=4), max_size=6), st.sampled_from([1, 1, 900]))
def test_any_text_fits_and_pings_nobody_but_its_owner(parts, times):
    hostile = replace(message("".join(parts) * times), id="1")
    slack, discord = payloads.slack(hostile, ["U0ANN"], 0), payloads.discord(hostile, ["42"], 0)
    assert (slack_refusal(slack), slack_acts_on(slack)) == (None, {"<@U0ANN>", "`gpu logs 1`"})
    assert (discord_refusal(discord), discord_acts_on(discord)) == (None, {"<@42>", "`gpu logs 1`"})


def test_text_is_still_readable_once_it_is_defused():
    text = "see https://x.y/a_b?c=1&d=[2] @ann <b>"
    slack, discord = payloads.slack(message(text), [], 0), payloads.discord(message(text), [], 0)
    shown = [
        html.unescape(slack["text"]),
        html.unescape(slack["blocks"][0]["text"]["text"]),
        discord["content"].replace("\\", ""),
    ]
    assert [each.replace(chat_text.GAP, "").startswith(text) for each in shown] == [True] * 3


def test_a_note_pings_nobody_on_zulip():
    assert zulip_mentions(payloads.slack(message("@*all* @_*ann* @_admins_"), [], 0)) == []


def test_the_manual_has_every_event_and_field():
    assert [event for event in FILTERABLE if f"`{event}`" not in MANUAL] == []
    example = json.loads(re.search(r"```json\n(.*?)```", MANUAL, re.DOTALL)[1])
    assert example.keys() == payloads.event(message(), "ann@head", 0).keys()


@pytest.mark.parametrize(
    ("status", "headers", "body", "pause"),
    [
        (429, {"retry-after": "30"}, "", 30),
        (503, {"retry-after": formatdate(1060, usegmt=True)}, "", 60),
        (429, {"retry-after": "1"}, '{"retry_after": 1.5}', 1.5),
        (200, {"x-ratelimit-remaining": "0", "x-ratelimit-reset-after": "2.5"}, "", 2.5),
        (200, {"x-ratelimit-remaining": "3", "x-ratelimit-reset-after": "2.5"}, "", 0),
        (429, {"retry-after": "nan"}, '{"retry_after": []}', 0),
        (429, {"retry-after": "1e99"}, "[", 86400),
    ],
)
def test_pauses_are_read_as_services_write_them(status, headers, body, pause):
    assert read_response(status, headers, body, URL, 1000).pause_s == pause


@pytest.mark.parametrize("channel", ["slack", "discord"])
def test_chat_gets_one_message_a_second_in_order(chat, deliver, channel):
    deliver(chat.hook(channel), ["one", "two", "three"])
    posts = chat.posts[channel]
    assert [(post.headers["webhook-id"], post.status) for post in posts] == [("one", 200), ("two", 200), ("three", 200)]
    assert posts[0].target.endswith("?wait=true") == (channel == "discord")


def test_429_500_and_silence_are_retried_in_order_under_one_id(chat, deliver):
    chat.script["json"] += [(429, {"Retry-After": "2"}, ""), (500, {}, ""), (502, {}, ""), (SILENCE, {}, "")]
    chat.script["json"] += [(DRIP, {}, "")]
    health = deliver(chat.hook("json", 'timeout = "2s"'), ["one", "two"])
    assert [post.json["id"] for post in chat.posts["json"]] == ["one"] * 6 + ["two"]
    assert [gap >= least for gap, least in zip(gaps(chat.posts["json"]), (2, 0.2, 0.4), strict=False)] == [True] * 3
    assert health.problem is None


def test_a_pause_outlasts_a_restart(chat, deliver):
    chat.script["json"] += [(429, {"Retry-After": "2"}, "")]
    deliver(chat.hook("json"), until=has_failed)
    deliver(chat.hook("json"), [])
    assert gaps(chat.posts["json"])[0] >= 2


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ((404, {}, "no_service"), "HTTP 404 (no_service)"),
        ((404, {}, f"Cannot POST /json/{TOKEN}"), "HTTP 404"),
        ((400, {}, "invalid_payload"), "HTTP 400 (invalid_payload)"),
        ((301, {"Location": f"/elsewhere/{TOKEN}"}, ""), "HTTP 301, a redirect"),
    ],
)
def test_a_refusal_is_not_retried_and_blocks_nothing(chat, deliver, answer, problem):
    chat.always["json"] = answer
    health = deliver(chat.hook("json"), ["one", "two"])
    assert [post.json["id"] for post in chat.posts["json"]] == ["one", "two"]
    assert (health.problem, health.lost, list(chat.posts)) == (problem, 2, ["json"])


@pytest.mark.parametrize(
    ("status", "body", "problem"),
    [
        (200, '{"code": 19002, "msg": "params error"}', "error code 19002"),
        (200, '{"errcode": 310000}', "error code 310000"),
        (200, '{"success": false}', "says it failed"),
        (200, "Webhook message delivery failed with error: 400", "says it failed"),
        (202, "", "does not say that the message was posted"),
        *((200, body, None) for body in ("ok", '{"code": 0}', '{"success": true}', '{"code": 200}', "[]", "")),
    ],
)
def test_a_service_that_answers_2xx_and_drops_the_message_is_not_taken_for_slack(chat, status, body, problem):
    chat.script["slack"].append((status, {}, body))
    [hook] = parse(chat.hook("slack")).hooks
    found = asyncio.run(attempt(hook, message(), [], "ann@head", None)).problem
    assert problem in found if problem else found is None


def test_a_discord_url_that_is_gone_is_left_alone_until_it_is_replaced(chat, deliver, tmp_path):
    config = f'[[hooks]]\nkind = "discord"\nurl_file = "{tmp_path}/url"'
    (tmp_path / "url").write_text(chat.url("discord") + "\n")
    chat.always["discord"] = 404, {}, '{"code": 10015}'
    deliver(config, until=has_failed)
    deliver(config, ["two"], until=lambda sender: sender.health.failures >= 3)
    (tmp_path / "url").write_text(chat.url("discord-new") + "\r\n", "utf-8-sig")
    assert deliver(config, []).problem is None
    assert (len(chat.posts["discord"]), len(chat.accepted("discord-new"))) == (1, 2)


def test_a_trial_that_works_puts_a_hook_back_in_use(chat, deliver):
    chat.script["discord"] += [(404, {}, "")]
    deliver(chat.hook("discord"), until=has_failed)
    deliver(chat.hook("discord"), [], trial=True)
    refused, trial, again = chat.posts["discord"]
    assert refused.headers["webhook-id"] == again.headers["webhook-id"] == "one" != trial.headers["webhook-id"]


@pytest.mark.parametrize("secret", ["plain text", "whsec_" + base64.b64encode(b"plain text").decode()])
def test_the_manuals_receiver_verifies_a_signature(chat, deliver, monkeypatch, secret):
    monkeypatch.setenv("HOOK_SECRET", secret)
    deliver(chat.hook("json", 'secret_env = "HOOK_SECRET"') + chat.hook("json-unsigned"))
    receiver, [post] = {}, chat.posts["json"]
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], receiver)
    assert receiver["is_genuine"](b"plain text", post.headers, post.body)
    assert not receiver["is_genuine"](b"plain text", post.headers, post.body + b" ")
    assert "webhook-signature" not in chat.posts["json-unsigned"][0].headers


def test_proxies_from_the_environment_are_used_and_no_proxy_too(chat, deliver, monkeypatch):
    with Chat() as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
        deliver(chat.hook("json"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        deliver(chat.hook("json"), ["two"])
    assert [(post.target, post.json["id"]) for post in proxy.posts["json"]] == [(chat.url("json"), "one")]
    assert [event["id"] for event in chat.accepted("json")] == ["two"]


def test_https_needs_a_certificate_that_is_trusted(deliver, tmp_path, monkeypatch):
    with Chat().with_tls(tmp_path / "certificate.pem") as chat:
        assert deliver(chat.hook("json"), until=has_failed).problem == "its certificate is not trusted"
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate.pem"))
        deliver(chat.hook("json"), [])
    assert len(chat.posts["json"]) == 1


def test_a_login_in_the_url_is_sent_as_basic_authentication(chat, deliver):
    deliver(chat.hook("json").replace("//", "//ann:p%40ss@"))
    assert chat.posts["json"][0].headers["authorization"] == "Basic " + base64.b64encode(b"ann:p@ss").decode()


def test_a_command_gets_the_event_and_no_shell(deliver, tmp_path):
    program = "import sys; open(sys.argv[1], 'a').write(sys.stdin.read())"
    command = json.dumps([sys.executable, "-c", program, f"{tmp_path}/$HOME;*"])
    deliver(f'[[hooks]]\nkind = "command"\ncommand = {command}', ["$(one)", "two"])
    assert [json.loads(line)["text"] for line in (tmp_path / "$HOME;*").read_text().splitlines()] == ["$(one).", "two."]


def test_a_command_that_hangs_is_killed_with_its_children_and_given_up(deliver, tmp_path):
    command = json.dumps(["sh", "-c", f"sleep 600 & echo $! >> {tmp_path}/pids; echo {TOKEN} >&2; wait"])
    health = deliver(f'[[hooks]]\nkind = "command"\ncommand = {command}\ntimeout = "0.5s"')
    pids = (tmp_path / "pids").read_text().split()
    assert (health.problem, health.lost, len(pids)) == ("it was stopped after 0.5s", 1, delivery.MOST_TRIES)
    eventually(lambda: not any(map(is_running, pids)))
