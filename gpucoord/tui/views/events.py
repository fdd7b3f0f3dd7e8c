"""The view of recent events, newest first."""

from functools import partial

from gpucoord.api.cluster import WatchedEvent
from gpucoord.common.strings import count
from gpucoord.common.units import DAY
from gpucoord.text import describe
from gpucoord.tui.scene import NO_MATCH, Page, Row, Scene, Target
from gpucoord.tui.styled_text import Line, colour_of

WORDS = {
    "granted": "started",
    "requeued": "is back in the queue",
    "overtime": "is past its time",
    **dict.fromkeys(("idle_warning", "overtime_warning", "no_show_warning", "time_low"), "was warned"),
    "over_memory": "is over its memory",
    "handed_on": "was handed to more nodes",
    "eligible": "joined the queue",
    "vacated": "gave back a node",
    "quiet": "is idle",
    "gave_back": "gave back GPUs",
    "left_booking": "joined the queue",
    "shell_closed": "goes on without its shell",
    "maintenance": "was told",
    "called_off": "keeps its GPUs",
    "wrong_gpu": "is on the wrong GPU",
    "trespasser_told": "has its trespasser told",
    "node_error": "cannot be read",
    "node_removed": "lost a node",
}
STYLES = {
    **dict.fromkeys(("completed", "node_up", "contention_ended", "resumed"), "green"),
    **dict.fromkeys(("failed", "lost", "trespass", "wrong_gpu", "unhealthy", "node_unreachable", "node_error"), "red"),
    **dict.fromkeys(("contention_began", "preempted", "expired", "idle_warning", "overtime_warning"), "yellow"),
}


def page(scene: Scene, heading: str | None = None) -> Page:
    rows = [
        Row(f"event {each['id']}", partial(_event, each), Target(lease=each["lease"]["id"] if each["lease"] else None))
        for each in reversed(scene.cluster.events)
        if not scene.filter or _is_shown(scene, each)
    ]
    title: list[Line] = [[(heading, "bold")]] if heading else []
    if scene.cluster.you.get("is_visitor"):
        return Page(lambda width: title, rows, "Only members see events.")
    return Page(lambda width: title, rows, NO_MATCH if scene.filter else "Nothing has happened yet.")


def _is_shown(scene: Scene, event: WatchedEvent) -> bool:
    people, nodes = [event["lease"]["owner"]] if event["lease"] else [], filter(None, [event["node"]])
    return scene.shows(people, nodes, [text for text, _ in _event(event, 0)])


def _event(event: WatchedEvent, width: int) -> Line:
    kind, lease = event["kind"], event["lease"]
    is_old = describe.seconds_since(event["at"]) > DAY / 2
    line: Line = [(describe.local_time(event["at"], "%b %d %H:%M" if is_old else "%H:%M:%S"), "dim"), (" ", "")]
    words = WORDS.get(kind) or kind.replace("node_", "is ").replace("_", " ")
    if lease:
        line += [(f"#{lease['id']} {lease['owner']}", colour_of(lease["owner"])), (f" {lease['name'][:24]} ", "")]
        words = f"asked for {count(lease['gpu_count'], 'GPU')}" if kind == "submitted" else words
        words += f" on {event['node']}" if kind == "granted" else ""
        words += f" with exit code {lease['exit_code']}" if kind == "failed" and lease["exit_code"] else ""
    elif kind.startswith("node_"):
        line += [(f"{event['node']} ", "bold")]
    said = event["detail"] if kind != "requeued" else None
    detail = [(said.removeprefix(words) if said.startswith(words) else f": {said}", "dim")] if said else []
    return [*line, (words, STYLES.get(kind, "")), *detail]
