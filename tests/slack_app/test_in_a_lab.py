"""The Slack app in a real lab, with the real slack_sdk and the loopback workspace of `tests/support/slack.py`."""

import contextlib
import gzip
import json
import os
import re
import signal
import sqlite3
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.slack import OTHER_CHANNEL, SILENCE, Slack, rate_limited
from tests.support.slack_rules import buttons_of
from tests.support.waiting import eventually

HOSTILE = "<!channel> @here <@U0BOB> <https://x.y|z> *b*"
KIM = {"GPU_USER": "kim"}


@pytest.fixture
def slack():
    with Slack() as server:
        yield server


def link(user, slack, name, env=None):
    shell = user.spawn("gpu", "notify", "slack", "-y", env=env)
    line = eventually(lambda: re.search(r"/gpu link \S+", shell.stderr.readline().decode()))[0]
    assert "go back to the shell" in slack.ask(name, line).text
    assert shell.wait() == 0
    return line


def on_record(lab, kind):
    with contextlib.closing(sqlite3.connect(f"file:{lab.ledger_path}?mode=ro", uri=True)) as db:
        return [detail for (detail,) in db.execute("SELECT detail FROM events WHERE kind = ? ORDER BY id", [kind])]


def end_of(lab, lease):
    return datetime.fromisoformat(lab.ask("track", lease=lease)["lease"]["expires_at"]).timestamp()


def slack_findings(user, code=None):
    return [each for each in user.json("doctor", code=code) if each["subject"] == "Slack"]


@pytest.mark.timeout(400)
def test_somebody_links_looks_and_answers_from_slack(lab, slack):
    lab.boot(n1=2).serve(policy='idle_after = "1s"\ngrace = "1h"', more=slack.config(lab.root))
    slack.board_shows("2 of 2 GPUs free")
    assert "2 of 2 GPUs free" in slack.ask("guest", "/gpu").text
    assert "not linked" in slack.ask("guest", "/gpu", channel=OTHER_CHANNEL).text
    assert "own workspace" in slack.ask("ann", "/gpu", workspace="T0OTHER").text

    # Somebody else has seen the code, and the shell refuses them.
    assert "add -y" in lab.gpu("notify", "slack", code=2).stderr
    terminal = lab.terminal(columns=150)
    terminal.type("gpu notify slack")
    line = re.search(r"/gpu link \S+", terminal.shows("give the code to nobody"))[0]
    slack.ask("eve", line)
    terminal.shows("@eve (U0EVE) has typed the code. Is that you?")
    assert "not linked" in slack.ask("eve", "/gpu mine").text
    terminal.type("n")
    terminal.shows("nothing was linked")
    terminal.close()
    assert "not linked" in slack.ask("eve", "/gpu mine").text
    assert "wrong, used or too old" in slack.ask("ann", line).text
    assert "wrong, used or too old" in slack.ask("eve", link(lab, slack, "ann")).text
    link(lab, slack, "kim", KIM)
    assert "Slack @ann (U0ANN)" in lab.gpu("notify").stdout

    # kim needs the GPUs that ann has left empty, and ann answers from Slack.
    held = lab.detach("reserve", "-g", "2", "--time", "3h", "--name", HOSTILE)
    lab.reaches(held, "running")
    assert "told once" in slack.ask("ann", "/gpu tell 1").text
    assert "from 1 to 2" in slack.ask("ann", "/gpu tell 3").text
    job = lab.detach("run", "--", "sh", "-c", "echo PRIVATE; sleep 600", env=KIM)
    asked = slack.receives("ann", "has empty GPUs")
    assert (asked.labels, HOSTILE in asked.text) == (["Still using it", "Extend 2h", "Release"], True)
    assert "is number 1 in line" in slack.ask("kim", "/gpu mine").text
    assert "0 of 2 GPUs free" in slack.board_shows("kim (1 GPU)").text
    first = asked.body
    for _ in range(2):
        assert "not linked" in slack.click("eve", asked, "Release").reply().text
    assert "is not yours" in slack.click("kim", asked, "Release").reply().text
    assert "own workspace" in slack.click("ann", asked, "Release", workspace="T0OTHER").reply().text
    assert asked.body is first
    lab.configure(policy='idle_after = "1h"', more=slack.config(lab.root))
    assert "Noted" in slack.click("ann", asked, "Still using it").reply().text
    assert "Your lease" in asked.text and "has empty GPUs" in asked.text and not lab.lease(held)["reclaim_at"]
    assert "time has been changed since" in slack.click("ann", asked, "Release", body=first).reply().text

    # A click counts once, however often it arrives.
    lab.gpu("release", job, env=KIM)
    end, shown = end_of(lab, held), asked.body
    click = slack.click("ann", asked, "Extend 2h")
    slack.send(click.envelope)
    slack.send(click.envelope | {"envelope_id": "again"})
    assert "extended it by 2h" in click.reply().text
    assert "Nothing was done" in slack.click("ann", asked, "Extend 2h", body=shown).reply().text
    assert (end_of(lab, held) - end, len(click.replies)) == (pytest.approx(7200, abs=0.01), 1)

    assert "Whatever runs in its shell is stopped" in slack.click("ann", asked, "Release").reply().text
    assert "Nothing was done" in slack.click("ann", asked, "No, keep it").reply().text
    slack.click("ann", asked, "Release").reply()
    assert lab.state_of(held) == "running" and not [each for each in slack.direct("ann") if "free now" in each.text]
    slack.click("ann", asked, "Yes, release it").reply()
    lab.reaches(held, "released")
    slack.receives("ann", "1 GPU is free now, on n1")
    stale = slack.click("ann", asked, "Extend 2h", body=shown).reply()
    assert "has ended since this message" in stale.text and "released" in stale.text and not stale.labels

    for _ in range(2):
        lab.gpu("reserve", "--at", "+1d", "--time", "1h")
    listed = slack.click("ann", slack.ask("ann", "/gpu mine"), "Release").reply()
    assert "The booking is cancelled" in listed.text and "see your other leases" in listed.text

    assert "takes no new work" in slack.ask("ann", f"/gpu drain n1:1 {HOSTILE}").text
    assert slack.board_shows("1 drained").edits
    assert "takes work again" in slack.ask("ann", "/gpu resume n1:1").text
    assert "goes first until" in slack.ask("ann", "/gpu boost kim 2d").text
    assert [boost["user"] for boost in lab.status()["boosts"]] == ["kim"]
    assert "nobody here is called" in slack.ask("ann", "/gpu boost <!everyone> 1h").text
    assert "Jobs start only from a shell" in slack.ask("ann", "/gpu run rm -rf x").text
    assert "no longer acts" in slack.ask("kim", "/gpu unlink").text
    assert "unlinked" in lab.gpu("notify", "unlink").stdout
    assert "not linked" in slack.ask("ann", "/gpu drain n1").text

    done = [each.partition(": ")[2].split()[0] for each in on_record(lab, "slack_request")]
    assert done == ["extend", "extend", "release", "drain", "resume", "boost", "boost"]
    assert on_record(lab, "slack_refusal").count(f"@eve (U0EVE), not linked: release on lease {held}") == 1
    assert len([each for each in slack.direct("ann") if "free now" in each.text]) == 1
    assert "PRIVATE" not in repr(slack.calls) + repr(slack.messages)


@pytest.mark.timeout(400)
def test_the_app_outlasts_slacks_faults_and_the_coordinators(lab, slack):
    lab.boot(n1=2, n2=1).serve()
    pid = lab.status()["coordinator"]["pid"]
    assert "no Slack app" in lab.gpu("notify", "slack", "-y", code=2).stderr

    # The set-up, with its usual mistakes. Nothing needs a restart.
    lab.configure(more=slack.config(lab.root, OTHER_CHANNEL))
    slack.scopes = ["chat:write", "channels:history"]
    found = {each["text"]: each["fix"] for each in slack_findings(lab, code=1) if each["level"] != "ok"}
    assert list(found) == [
        "the app lacks commands",
        "the app has scopes that it does not need: channels:history",
        f"the board cannot be shown in {OTHER_CHANNEL} (not_in_channel)",
    ]
    slack.scopes, made = ["chat:write", "commands"], slack.connections_made
    lab.configure(more=slack.config(lab.root))
    slack.messages.remove(slack.board_shows("3 of 3 GPUs free"))
    eventually(lambda: slack.connections_made > made)
    assert {each["level"] for each in slack_findings(lab)} == {"ok"}
    board = slack.board_shows("3 of 3 GPUs free")
    link(lab, slack, "ann")

    # An envelope is acknowledged even while the coordinator cannot run.
    os.kill(pid, signal.SIGSTOP)
    try:
        typed = slack.type("ann", "/gpu help")
        eventually(lambda: typed.ack_s is not None)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert "/gpu drain" in typed.reply().text
    slack.once["respond"].append((503, {}, "later"))
    assert "You have no leases" in slack.ask("ann", "/gpu mine").text

    # While Slack hangs, GPUs are granted. Its messages wait, through a crash and a rate limit.
    lab.gpu("backup", backup := lab.root / "backup")
    slack.always["*"] = SILENCE
    lab.reaches(lab.detach("run", "--", "false"), "failed")
    held = lab.detach("reserve", "--time", "1h")
    lab.reaches(held, "running")
    lab.kill_coordinator()
    eventually(lambda: not slack.sockets)
    slack.once["chat.postMessage"] += [rate_limited(2), (500, {}, slack.bot_token)]
    slack.always.clear()
    lab.restart_coordinator()
    slack.receives("ann", "failed")
    assert slack.board_shows("2 of 3 GPUs free") is board
    mine = slack.ask("ann", "/gpu mine")
    lab.gpu("release", held)
    lab.kill_coordinator()
    slack.board_shows("The coordinator has stopped")
    assert [each["level"] for each in slack_findings(lab)] == ["ok", "ok", "warning"]

    # The link is in the backup. If an id is given out again after a restore, the old button leaves that lease alone.
    lab.gpu("backup", "--restore", backup)
    lab.restart_coordinator()
    end = lab.reaches(new := lab.detach("reserve", "--time", "1h"), "running")["expires_at"]
    body = json.loads(json.dumps(mine.body).replace(f'[\\"{held}\\"', f'[\\"{new}\\"'))
    assert json.loads(buttons_of(body)[0]["value"])[0] == new
    assert "that the coordinator does not have" in slack.click("ann", mine, "Extend 2h", body=body).reply().text
    assert lab.lease(new)["expires_at"] == end

    said = lab.gpu("doctor", code=None).stdout + lab.gpu("doctor", "--config", lab.config, "--json").stdout
    files = [path for path in lab.root.rglob("*") if path.is_file() and path.name != "slack-tokens"]
    assert backup in files and any(path.suffix == ".log" for path in files)
    for data in (said.encode(), repr(lab.status()).encode(), *map(contents, files)):
        assert slack.bot_token.encode() not in data and slack.app_token.encode() not in data


def contents(path: Path):
    with contextlib.suppress(FileNotFoundError):
        data = path.read_bytes()
        with contextlib.suppress(OSError, EOFError):
            return gzip.decompress(data)
        return data
    return b""
