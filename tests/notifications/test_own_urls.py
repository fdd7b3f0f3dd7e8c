"""`gpu notify` and the news for the team, with a real coordinator."""

import json
import stat
from pathlib import Path

from tests.support.chat import TOKEN
from tests.support.waiting import eventually

KIM = {"GPU_USER": "kim"}


def test_a_persons_url_gets_only_their_messages_and_is_in_no_log_copy_or_backup(lab, chat):
    lab.boot(n1=2, n2=1).serve()
    url = f"json://{chat.address}/own/{TOKEN}"
    shown = [lab.gpu("notify", "set", url, code=2), lab.gpu("notify", url, code=2)]
    shown.append(lab.gpu("notify", "set", input=url.encode(), env=KIM, code=1))
    assert ("history" in shown[0].stderr, "`member_servers`" in shown[2].stderr, chat.posts) == (True, True, {})
    lab.configure(more=f'[notices]\nmember_servers = ["{chat.address}"]')
    terminal = lab.terminal()
    terminal.type("GPU_USER=kim gpu notify set; echo done-$?")
    terminal.shows("Paste the URL")
    terminal.type(url)
    assert TOKEN not in terminal.shows("done-0")

    lab.reaches(lab.detach("run", "--", "false"), "failed")
    lab.reaches(lab.detach("run", "--name", "kims", "--", "false", env=KIM), "failed")
    assert lab.json("notify") == {"destinations": []}
    status = lab.status()["coordinator"]
    trial, failure = chat.receives("own", 2)
    assert ("trial" in trial["message"], "lease 2 (kims) failed" in failure["message"]) == (True, True)
    shown += [lab.gpu(*words.split(), env=KIM) for words in ("notify test", "notify --json", "status --json")]
    lab.gpu("backup", str(lab.project / "backup"))
    lab.gpu("serve", "--stop")
    assert [each.stdout + each.stderr for each in shown if TOKEN in each.stdout + each.stderr] == []
    files = (path for path in lab.root.rglob("*") if path.is_file() and not path.is_symlink())
    [kept] = [path for path in files if TOKEN.encode() in path.read_bytes()]
    assert (kept, stat.S_IMODE(kept.stat().st_mode)) == (Path(status["ledger"] + ".urls"), 0o600)

    lab.restart_coordinator()
    assert "no failure seen" in lab.gpu("notify", env=KIM).stdout
    lab.gpu("notify", "set", input=url.encode())
    assert [lab.json("notify", "remove")["is_changed"] for _ in range(2)] == [True, False]
    assert len(json.loads(kept.read_text())) == 1
    lab.gpu("serve", "--stop")
    kept.unlink()  # as on the machine that takes over
    lab.restart_coordinator()
    told = ["Next: gpu notify set" in lab.gpu("status", env=env).stderr for env in (KIM, KIM, {})]
    assert (told, len(chat.posts["own"])) == ([True, False, False], 4)


def test_the_team_hears_of_boosts_drains_maintenance_bookings_nodes_and_the_coordinators_return(lab, chat):
    more = chat.hook("json")
    lab.boot(n1=2, n2=1, n3=1).serve(more=more)
    me = lab.status()["you"]["account"]

    def posted(*events):
        eventually(lambda: set(events) <= {each["event"] for each in chat.accepted("json")}, lambda: chat.posts)
        return {each["event"]: each["text"] for each in chat.accepted("json")}

    lab.gpu("boost", me, "--until", "+2h", "--note", "paper")
    booking = lab.detach("reserve", "--at", "+2h", "-t", "1h", "--on", "n1")
    lab.gpu("node", "drain", "n1:1", "n2", "--note", "fans")
    lab.gpu("node", "drain", "n3", "--at", "+5h", "--until", "+1h")
    texts = posted("boosted", "booked", "drained", "maintenance_planned")
    assert texts["boosted"].startswith(f"{me} has put {me} first in the queue until ")
    assert texts["booked"].startswith(f"{me} has booked 1 GPU on n1 from ")
    chat.receives("json", 5)
    assert f'{me} has drained n2: "fans". Running work' in posted()["drained"]

    lab.gpu("boost", me, "--off")
    lab.gpu("release", booking)
    lab.gpu("node", "resume", "n2", "n3")
    lab.configure(nodes=["n1", "n2"], more=more)
    texts = posted("boost_ended", "booking_cancelled", "resumed", "maintenance_cancelled", "node_left")
    assert (texts["resumed"], "coordinator_back" in texts) == (f"{me} has resumed n2.", False)
    lab.gpu("serve", "--stop")
    lab.restart_coordinator()
    assert "unknown" not in posted("coordinator_back")["coordinator_back"]
    assert "Next:" not in lab.gpu("status").stderr
