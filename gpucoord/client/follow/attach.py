"""Entering a lease's tmux session."""

import contextlib
import os
import subprocess
from typing import TYPE_CHECKING

from gpucoord.client.follow.offline_lookup import OfflineLease
from gpucoord.client.follow.tracker import Tell, Tracker
from gpucoord.client.follow.tunnel import tunnel_to
from gpucoord.common.errors import GpuError
from gpucoord.text import describe

if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import TmuxSession


def enter(tracker: Tracker | OfflineLease, tell: Tell, with_way_back: bool = True) -> int:
    node = tracker.node().log_in()
    found: TmuxSession = node.ask("locate", **tracker.files)
    if not found:
        news = "has no tmux session any more"
        if isinstance(tracker, Tracker):
            news = f"has ended: {describe.ending(tracker.lease)}" if tracker.ended else f"goes on, but {news}"
        raise GpuError(f"lease {tracker.id} {news}; `gpu logs {tracker.id}` prints its output")
    # Inside the same tmux server, a second client would nest one session in another.
    is_inside = node.is_direct and os.environ.get("TMUX", "").split(",")[-2:-1] == [str(found["server"])]
    verb = "switch-client" if is_inside else "attach-session"
    words = [found["tmux"], "-u", "-S", found["socket"], verb, "-t", found["session"]]
    env = {name: value for name, value in os.environ.items() if is_inside or name != "TMUX"}
    with tunnel_to(tracker, tell) if isinstance(tracker, Tracker) else contextlib.nullcontext():
        code = subprocess.run(node.command(words, terminal=True), env=env).returncode
    is_open = code != 0 or bool(node.ask("locate", **tracker.files))
    if isinstance(tracker, Tracker):
        tracker.catch_up(lambda: is_open)
        if tracker.ended:
            tell(f"lease {tracker.id} {describe.ending(tracker.lease)}")
            return 0
        if not is_open and (tracker.lease["preemptible"] or tracker.lease["restart"]):
            tell(f"lease {tracker.id} {describe.cut_short(tracker.lease)}: `gpu attach` waits for its next start")
            return 0
    if not is_open:
        tell(f"lease {tracker.id}'s session has closed")
        return 0
    if code:
        raise GpuError(f"could not stay in lease {tracker.id}'s session. It goes on: `gpu logs {tracker.id} -f`")
    if with_way_back and not is_inside:
        tell(f"lease {tracker.id} goes on: `gpu attach {tracker.id}` returns to it, `gpu release {tracker.id}` ends it")
    return 0
