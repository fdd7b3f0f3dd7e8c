"""What `gpu top` draws. `UPDATE_SNAPSHOTS=1` rewrites tests/snapshots; read the diff."""

import os
import re
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
import time_machine
from rich.cells import cell_len

from gpucoord.client import actions
from gpucoord.common.units import HOUR, MINUTE
from gpucoord.model.reading import GpuReading, Process
from gpucoord.model.request import Kind
from gpucoord.model.settings import Policy
from gpucoord.model.snapshot import NodeState
from gpucoord.node_programs.common import wire
from gpucoord.resources.occupancy import judge
from gpucoord.tui.commands import COMMANDS
from gpucoord.tui.log_tail import LogTail, after_output
from gpucoord.tui.scene import LOOKS, Scene
from gpucoord.tui.styled_text import cut
from tests.support.builders import node
from tests.support.top import FakeWatch, running_top

SNAPSHOTS = Path(__file__).parents[1] / "snapshots"
HOSTILE = "ls [/data/x] [bold]\x1b[2J\x1b]0;x\x07 训练 👩‍👩‍👧❤️🇩🇪 \u202e\udcff\n[@click=app.quit]"


def machine(name, *users, process="python"):
    """Each user has a process on one GPU; `x` is a broken GPU, and None a clear one."""

    def gpu(index, user):
        figures = (81920, 40000, 90 - 10 * index, 70, 300) if user not in (None, "x") else (81920, 0, 0, 30, 60)
        processes = (Process(100 + index, "C", process, user, 40000),) * bool(figures[1])
        reading = GpuReading(index, f"GPU-{name}-{index}", "NVIDIA A100", None, None, *figures, 400)
        return judge(
            replace(reading, processes=processes, fault="fallen off the bus" * (user == "x") or None), Policy()
        )

    return replace(node(name, ""), gpus=tuple(gpu(index, user) for index, user in enumerate(users)))


@pytest.fixture(autouse=True)
def no_connections(monkeypatch):
    """No log is fetched, whose answer would race the screen, and the developer's own coordinator is not asked."""
    monkeypatch.setattr(LogTail, "run", lambda self: None)
    monkeypatch.setattr("gpucoord.tui.usage_watch.UsageWatch.run", lambda self: None)
    monkeypatch.setattr("gpucoord.client.actions.call", lambda op: [])


@pytest.fixture
def clock(desk):
    with time_machine.travel(datetime.fromtimestamp(desk.now, ZoneInfo("UTC")), tick=False) as traveller:
        yield traveller


def busy(desk, clock, text=None):
    """Every state of a GPU, a queue and a booking."""
    desk.nodes = {name: machine(name, *[None] * size) for name, size in (("n1", 4), ("n2", 3), ("n3", 1))}
    on = {"nodes": ("n1",)}
    desk.submit(gpus=2, time_s=3 * HOUR, name=text or "train.py", note=text or "ablation", **on)
    desk.submit(kind=Kind.SHELL, time_s=2 * HOUR, account="bob", user=text and "[bold]训练", **on)
    desk.submit(time_s=4 * HOUR, account="kim", name="serve.py", **on)
    desk.run(20 * MINUTE, MINUTE)
    desk.nodes["n1"] = machine("n1", "ann", "ann", None, "joe", process=text or "python")
    desk.nodes["n2"] = machine("n2", "joe", "x", None, process=text or "python")
    desk.nodes["n3"] = node("n3", "?", state=NodeState.UNREACHABLE, detail="Connection refused")
    desk.submit(gpus=4, time_s=HOUR, account="bob", name=text or "big.py", note=text)
    desk.submit(
        kind=Kind.SHELL, start_at=desk.now + 5 * HOUR, time_s=2 * HOUR, booked_on="n1", account="kim", note=text
    )
    desk.run(5 * MINUTE, 5)
    clock.move_to(desk.now)
    return desk.cluster_state()


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
def test_the_views_look_as_they_did(desk, clock, size):
    snapshot, screens = SNAPSHOTS / "top-{}x{}.txt".format(*size), []
    is_updating = os.environ.get("UPDATE_SNAPSHOTS")
    with running_top(FakeWatch(busy(desk, clock)), size) as top:
        for keys in (["down"], ["2", "minus"], ["3"], ["4"], ["1", "tab", "enter"], ["escape", "question_mark"]):
            top.press(*keys)
            title = f"=== after {' '.join(keys)}\n"
            wanted = "" if is_updating else snapshot.read_text().partition(title)[2].partition("=== after")[0]
            screens.append(title + top.shows(wanted))
    if is_updating:
        snapshot.write_text("".join(screens))
    assert "".join(screens) == snapshot.read_text()


def test_a_bar_follows_a_selection_that_moves_just_before_a_layout(desk, clock):
    with running_top(FakeWatch(busy(desk, clock))) as top:
        assert "ablation" not in top.screen()

        def move_and_measure():
            top.app.board.query_one("#main").action_move(1)
            top.app.board.query_one("#brief").get_content_height(top.app.size, top.app.size, top.app.size.width)

        top.on_screen(move_and_measure)
        top.shows("#1 train.py  ablation")


def test_a_trespass_under_a_lease_on_many_nodes_is_marked_on_its_own_node(desk, clock):
    desk.nodes = {name: machine(name, None) for name in ("n1", "n2")}
    desk.submit(node_count=2)
    desk.nodes = {"n1": machine("n1", "ann"), "n2": machine("n2", "joe")}
    with running_top(FakeWatch(desk.run(3).cluster_state()), (200, 50)) as top:
        assert re.findall(r"(?m)^ +\d \S (\w+) ", top.screen()) == ["leased", "trespass"]


def test_each_state_has_its_own_mark_and_no_colour_assumes_a_background(desk, clock):
    with running_top(FakeWatch(busy(desk, clock)), (200, 50)) as top:
        states = dict(re.findall(r"(?m)^ +\d (\S) (\w+) ", top.screen()))
        assert sorted(states.values()) == ["free", "idle", "leased", "stale", "trespass", "unhealthy", "unleased"]
        for key in "12341r":
            top.press(key)
            styles = [segment.style for strip in top.strips() for segment in strip if segment.style]
            assert all(style.bgcolor is None or style.bgcolor.is_default for style in styles)
            colours = {style.color.number for style in styles if style.color and not style.color.is_default}
            assert colours <= {1, 2, 3, 4, 5, 6, 8}


@pytest.mark.parametrize("size", [(80, 24), (120, 30), (200, 50), (30, 8)])
def test_users_text_stays_text_and_within_its_columns(desk, clock, size):
    seen = ""
    with running_top(FakeWatch(busy(desk, clock, HOSTILE)), size) as top:
        for key in ["down", "enter", "escape", "x", "n", "e", "escape", "tab", "x", "2", "3", "4", "1"]:
            top.press(key)
            strips = top.strips()
            assert {cell_len(strip.text) for strip in strips} == {size[0]}
            assert all(strip.text.isprintable() for strip in strips)
            seen += top.screen()
        rows = [line for line in top.screen().splitlines() if re.search(r"(leased|idle) .* 25m", line)]
    if size[0] >= 80:
        assert "ls [/data/x] [bold]" in seen
        assert "训练" in seen
        assert len(rows) == 3
        assert len({cell_len(line[: line.index(" 25m")]) for line in rows}) == 1


def test_it_scrolls_32_nodes_and_the_selection_follows_its_row(desk, clock):
    desk.nodes = {f"n{number}": machine(f"n{number}", *[None] * 8) for number in range(32)}
    desk.submit(gpu_ids=(7,), nodes=("n31",), name="last")
    watch = FakeWatch(desk.cluster_state())
    with running_top(watch) as top:
        top.press("end")
        assert ("n31" in top.shows("#1 last"), "leased" in top.selected()) == (True, True)
        del desk.nodes["n0"]
        watch.states.put(desk.cluster_state())
        top.shows("of 248 free")
        assert "leased" in top.selected()
        top.press("pageup", "pageup", "home")
        assert top.selected().startswith("▸n1 ")


def test_a_selected_request_stays_selected_as_the_queue_moves_and_the_queue_goes_when_it_is_empty(desk, clock):
    for name in ("first", "second", "third", "fourth"):
        desk.submit(MINUTE, gpus=4, name=name)
    watch = FakeWatch(desk.run(5).cluster_state())
    with running_top(watch) as top:
        top.press("tab", "down")
        desk.restart()
        watch.states.put(desk.run(MINUTE).cluster_state())
        top.shows("Queue: 2 requests")
        assert re.match(r"▸ +1 #3 ann", top.selected())
        watch.states.put(desk.run(5 * MINUTE).cluster_state())
        top.hides("Queue")
        top.press("down")
        assert top.selected().startswith("▸ 0")


def test_the_filter(desk, clock):
    rows = {"user:bob": 1, "user:bo": 0, "user:joe": 2, "node:n2": 3, "ABLAT": 2, "node:n1 idle": 1, "is:mine": 2}
    cluster = busy(desk, clock)
    assert {text: sum(len(Scene(cluster, text).gpus_of(each)) for each in cluster.nodes) for text in rows} == rows
    with running_top(FakeWatch(cluster)) as top:
        for text in ("user:bo", "node:n1 idle"):
            top.press("slash", *text, "enter")
            assert len(re.findall(r"(?m)^. \d \S \w+ ", top.shows(f"filter: {text}"))) == rows[text]
            top.press("escape")
            top.shows("n3")


def test_what_is_not_mine_to_do_says_why(desk, clock):
    with running_top(FakeWatch(busy(desk, clock))) as top:
        for keys, why in [
            (["x"], "Select a lease to release"),
            (["d"], "Only an admin may drain"),
            (["down"] * 3 + ["x"], "Lease 2 is bob's, and you are not an admin: ask them, or root"),
            (["a"], "Lease 2 is bob's"),
            (["tab", "e"], "Lease 4 is bob's"),
        ]:
            top.press(*keys)
            top.tells(why)


def test_a_small_screen_has_the_leases_that_its_queue_names_and_the_whole_help(desk, clock):
    with running_top(FakeWatch(busy(desk, clock))) as top:
        assert re.findall(r"(#\d) (\w+) +(\S+) +25m", top.shows("behind #1 #2 #3")) == [
            *[("#1", "ann", "train.py")] * 2,
            ("#2", "bob", "shell"),
            ("#3", "kim", "serve.py"),
        ]
        top.press("question_mark")
        screen = top.shows("╰─")
    texts = [*(each.help for each in COMMANDS if each.name != "help"), "G work too.", "or filter."]
    texts += [look.meaning for look in LOOKS.values() if look.meaning]
    assert [text for text in texts if text not in screen] == []


def test_a_shared_account_is_cut_before_the_person_and_a_cut_reason_is_marked(desk, clock):
    desk.nodes = {"n1": machine("n1", None)}
    desk.submit(account="students", user="maria", note="why " * 30)
    with running_top(FakeWatch(desk.run(3).cluster_state())) as top:
        top.press("down")
        assert re.search(r"#1 st\w*…/maria(.|\n)*why.*…\n", top.shows("why why"))
    assert cut([("full", ""), ("more", "")], 4) == [("ful…", "")]


def test_a_log_has_only_what_the_job_has_printed(monkeypatch):
    frames = [(wire.TERMINAL, b"done\r\n"), (wire.LEFT_RUNNING, b"tensorboard"), (wire.STDERR, b"late\n")]
    rpc = SimpleNamespace(answer=dict, frames=lambda: frames, close=lambda: None)
    monkeypatch.setattr(actions, "follow_log", lambda *_: rpc)
    (tail := LogTail("1"))._follow()
    assert tail.last_lines(9) == ["done", "late"]


def test_a_log_is_shown_as_a_terminal_would_leave_it_and_is_bounded():
    tail = LogTail("1")
    for text in ("\x1b[31mred\x1b", "[0m\r", "\n 10%\r 50%", "\r100%\r\n", "x" * 10**6):
        tail._lines = after_output(tail._lines, text)
    assert tail.last_lines(9) == ["red", "100%", "x" * 1000]
    assert len(after_output([""], "line\n" * 10**4)) == 200
