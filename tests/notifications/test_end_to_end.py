"""From real jobs to a real HTTP server, and to terminals where there is no hook."""

import json
import signal
import sqlite3
from contextlib import closing

from tests.support.chat import SILENCE, TOKEN, discord_acts_on, slack_acts_on
from tests.support.waiting import eventually

QUICK = '[notices]\nlong_job = "3s"\nsettle = "1s"\n'
HOSTILE = "<!channel> @everyone <https://x.y|text> `a` & [b](c)"


def ledger_rows(cluster):
    with closing(sqlite3.connect(cluster.status()["coordinator"]["ledger"])) as db:
        return "\n".join(db.iterdump())


def test_a_failure_reaches_each_kind_of_hook_as_text_with_no_output_and_no_url(lab, chat):
    lab.boot(n1=2)
    command = json.dumps(["sh", "-c", f"cat > {lab.project}/event"])
    hooks = chat.hook("slack") + chat.hook("discord") + chat.hook("json") + chat.hook("json-others", 'users = ["bob"]')
    people = '[users.kim]\nslack = "U0KIM"\ndiscord = 123456789012345678\n'
    lab.serve(more=f'{people}{hooks}[[hooks]]\nkind = "command"\ncommand = {command}\n')
    (lab.project / "job").write_text("echo PRIVATE-OUTPUT; echo PRIVATE-OUTPUT >&2; exit 3")
    lab.detach("run", "--name", HOSTILE, "--note", HOSTILE, "--", "sh", "job", env={"GPU_USER": "kim"})

    [slack], [discord], [event] = map(chat.receives, ("slack", "discord", "json"))
    assert slack_acts_on(slack) == {"<@U0KIM>", "`gpu logs 1`"}
    assert discord_acts_on(discord) == {"<@123456789012345678>", "`gpu logs 1`"}
    assert "&lt;!channel&gt; @\u200beveryone &lt;https://x.y|text&gt; `a` &amp;" in slack["blocks"][0]["text"]["text"]
    assert "with exit code 3. Its log is on n1." in slack["text"]
    assert (event["version"], event["event"], event["lease"]) == (1, "failed", event["lease"] | {"note": HOSTILE})
    assert json.loads(lab.written("event")) == event
    assert "json-others" not in chat.posts
    assert "PRIVATE-OUTPUT" not in str(chat.posts)


def test_killing_the_coordinator_before_or_during_a_send_loses_nothing(lab, chat):
    lab.boot(n1=2).serve(more=chat.hook("json", 'timeout = "5m"'))
    chat.always["json"] = SILENCE, {}, ""
    lab.reaches(lab.detach("run", "--", "false"), "failed")
    eventually(lambda: chat.posts["json"])
    lab.reaches(lab.detach("run", "--", "false"), "failed")  # committed, and behind the first
    lab.kill_coordinator()
    chat.always.clear()
    lab.restart_coordinator()
    *events, back = chat.receives("json", 3)
    assert [event["lease"]["id"] for event in events] == ["1", "2"]
    assert (back["event"], "after a stop of unknown length" in back["text"]) == ("coordinator_back", True)
    assert events[0]["id"] == chat.posts["json"][0].json["id"] != events[1]["id"]


def test_a_hanging_hook_delays_no_grant_and_no_other_hook(lab, chat):
    lab.boot(n1=1).serve(more=chat.hook("slack", 'timeout = "10m"') + chat.hook("json"))
    chat.always["slack"] = SILENCE, {}, ""
    lab.detach("run", "--", "false")
    eventually(lambda: chat.posts["slack"])
    assert lab.gpu("run", "--", "echo", "granted").stdout == "granted\n"
    lab.detach("run", "--", "false")
    assert [event["lease"]["id"] for event in chat.receives("json", 2)] == ["1", "3"]
    lab.gpu("serve", "--stop")
    assert len(chat.posts["slack"]) == 1


def test_doctor_tries_hooks_and_names_those_that_fail_and_nothing_shows_a_url(lab, chat):
    closed = f'[[hooks]]\nkind = "json"\nname = "closed"\nurl = "http://127.0.0.1:1/{TOKEN}"\n'
    lab.boot(n1=1).configure(more=chat.hook("slack") + chat.hook("slack-gone") + closed)
    chat.always["slack-gone"] = 404, {}, "no_service"
    shown = [lab.gpu("doctor", "--hooks", code=1)]  # with no coordinator
    lab.restart_coordinator()
    lab.detach("run", "--", "false")
    eventually(lambda: "Messages are not getting through hooks[2] (slack): HTTP 404" in lab.gpu("status").stderr)
    chat.receives("slack", 2)
    shown += [lab.gpu("doctor", code=1), lab.gpu("doctor", "--hooks", code=1)]
    assert "hooks[2] (slack): HTTP 404 (no_service); 1 message lost" in shown[1].stdout
    assert "hook closed: Connection refused; 1 message waiting" in shown[1].stdout
    assert ["hooks[1] (slack): the trial message was accepted" in each.stdout for each in shown] == [True, False, True]
    assert ["trial" in payload["text"] for payload in chat.accepted("slack")] == [True, False, True]

    shown += [lab.gpu("status", "--json"), lab.gpu("doctor", "--config", str(lab.config), "--json")]
    logged = "".join(path.read_text() for path in lab.root.glob("**/coordinator*.log"))
    assert "HTTP 404" in logged
    assert TOKEN not in str(shown) + logged + ledger_rows(lab)


def test_a_bad_hook_is_refused_at_start_up_but_one_that_has_worked_never_stops_it(lab, chat):
    lab.boot(n1=1).configure(more='[[hooks]]\nkind = "slack"\nurl = "hooks.example.org/' + TOKEN + '"')
    assert "hooks[1].url: expected one whole URL" in (refusal := lab.gpu("serve", "-d", code=2).stderr)
    assert TOKEN not in refusal
    lab.configure(more='[[hooks]]\nkind = "slack"\nurl_env = "LAB_HOOK"')
    assert "hooks[1].url_env: $LAB_HOOK is not set" in lab.gpu("serve", "-d", code=2).stderr
    lab.gpu("serve", "-d", env={"LAB_HOOK": chat.url("slack")})
    lab.gpu("doctor", "--hooks")
    lab.gpu("serve", "--stop")
    lab.restart_coordinator()
    assert "$LAB_HOOK is not set" in lab.gpu("doctor", code=1).stdout


def test_waits_and_nodes_are_posted_by_a_hook_added_while_it_runs(cluster, chat):
    cluster.configure(more=QUICK + chat.hook("json"))

    def posted(event):
        return eventually(
            lambda: [each for each in chat.accepted("json") if each["event"] == event], lambda: chat.posts
        )

    cluster.hold("-g", "4")
    waiter = cluster.detach("reserve", "-g", "4", env={"GPU_USER": "kim"})
    cluster.signal_sshd("n2", signal.SIGKILL)
    posted("contention_began")
    assert posted("node_down")[0]["node"] == "n2"
    cluster.finish()
    cluster.nodes["n2"].start()
    [started] = posted("started")
    assert (started["users"][0].endswith("/kim"), started["command"]) == (True, f"gpu attach {waiter}")
    assert [len(posted(event)) for event in ("finished", "contention_ended", "node_up")] == [1, 1, 1]


def test_with_no_hook_the_session_and_the_next_command_tell_the_owner_once(lab):
    lab.boot(n1=2).serve(more=QUICK)
    terminal = lab.terminal()
    strict = lab.hold("-t", "10s", "--strict")
    eventually(lambda: "its time of 10s is nearly up" in lab.tmux("n1", "capture-pane", "-pJ", "-t", f"gpu-{strict}:"))
    lab.reaches(strict, "expired")
    assert "Next:" not in lab.gpu("status", env={"GPU_USER": "kim"}).stderr
    assert lab.gpu("run", "--", "false", code=1).stderr == lab.gpu("status", "--json").stderr == ""
    assert [lab.gpu("history").stderr.count("Next: gpu logs") for _ in range(2)] == [1, 0]
    terminal.type("gpu; gpu; echo done-$?")
    screen = terminal.shows("done-0")
    assert (screen.count("Next:"), "stopped at its strict time limit" in screen) == (1, True)
    lab.gpu("wait", lab.detach("run", "--", "false"), code=1)
    assert lab.gpu("status").stderr == ""
