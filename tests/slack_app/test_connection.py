"""The real slack_sdk in its process, against the loopback workspace."""

import asyncio
import subprocess
import sys

from gpucoord.config.read import parse
from gpucoord.config.slack import read_tokens
from gpucoord.slack_app.connection import connect
from tests.support.slack import Slack, rate_limited, user_id
from tests.support.waiting import eventually


def test_it_connects_again_after_each_kind_of_end_and_keeps_to_retry_after(tmp_path):
    async def play(slack, settings):
        heard = []

        async def until(condition):
            await asyncio.to_thread(eventually, condition)

        async def is_heard(text):
            typed = await asyncio.to_thread(slack.type, "ann", f"/gpu {text}")
            await until(lambda: typed.ack_s is not None and any(each["payload"]["text"] == text for each in heard))

        async with connect(settings.api_url, read_tokens(settings), heard.append) as connection:
            connection.send({"listen": True})
            await is_heard("first")
            old = slack.refresh("warning")
            await until(lambda: slack.sockets and slack.sockets[-1] is not old)
            await is_heard("😀" * 500)
            await until(lambda: old not in slack.sockets)
            slack.once["apps.connections.open"].append(rate_limited(3))
            slack.cut()
            await is_heard("after a cut")
            assert slack.connections_made == 3

            post = {"channel": user_id("ann"), "text": "x"}
            slack.once["chat.postMessage"] += [(502, {}, f"<h1>{slack.bot_token}</h1>"), rate_limited(600)]
            answers = [await connection.call("chat.postMessage", **post) for _ in range(3)]
            assert answers[:2] == [{"error": "HTTP 502"}, {"error": "ratelimited", "retry_after": 600}]
            assert answers[2]["error"] == "ratelimited" and not slack.messages
            assert (await connection.call("auth.test"))["scopes"] == slack.scopes
            assert await connection.call("respond", url=f"ftp://{slack.host}/", message={}) == {"error": "invalid_url"}
        await until(lambda: not slack.sockets)

    with Slack() as slack:
        asyncio.run(play(slack, parse(slack.config(tmp_path)).slack))


def test_a_coordinator_loads_the_app_only_for_slack_and_never_the_library():
    source = """
import sys, gpucoord.coordinator.daemon
print([name for name in sys.modules if name.startswith(("slack_sdk", "gpucoord.slack_app"))])
import gpucoord.coordinator.server.chat.answering
print("gpucoord.slack_app" in sys.modules, "slack_sdk" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "[]\nTrue False\n"
