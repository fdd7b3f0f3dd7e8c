"""Finding a lease from the files that it left on its node, when there is no coordinator to ask."""

from __future__ import annotations

import contextlib
import os
import queue
import re
import threading
import time
from functools import partial

from gpucoord.client import team_file
from gpucoord.client.connection import gpu_user
from gpucoord.client.node_routes import joined_access
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.strings import commas
from gpucoord.ssh.login import Login, LoginNeeded, can_prompt
from gpucoord.ssh.node_access import NodeAccess

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import LoggedRun, LoggedRuns
    from gpucoord.ssh.node_access import RunKey

ANSWER_S, ANSWER_ONCE_FOUND_S = 20, 1


class OfflineLease:
    """One attempt of a lease, with as much of a Tracker as it takes to read its output or enter its session."""

    ended = False  # Only the coordinator could say.

    def __init__(self, lease_id: str, node: NodeAccess, files: RunKey, is_shell: bool = False) -> None:
        self.id, self._node, self.files, self.is_shell = lease_id, node, files, is_shell

    def node(self) -> NodeAccess:
        return self._node

    def catch_up(self) -> None:
        """There is nobody to ask."""


def find_offline(lease_id: str | None) -> OfflineLease | None:
    """With no id, return the lease that this process is in, or else the user's only live lease, or else their last."""
    lease_id = lease_id or os.environ.get("GPU_LEASE_ID")
    if lease_id and not re.fullmatch(r"[0-9]+(\.[0-9]+)?", lease_id):
        return None
    found = _search(lease_id)
    if not lease_id:
        found = [(run, node) for run, node in found if (run["user"] or "").strip() == (gpu_user() or "")]
        if len(live := sorted({str(run["id"]) for run, _ in found if run["is_live"]}, key=float)) > 1:
            raise BadRequest(f"you have {len(live)} leases: {commas(live)}. Say which")
    if not found:
        return None
    # Ids repeat after a restore, so the newest run counts.
    run, node = max(
        found, key=lambda each: (not each[0]["rank"], each[0]["is_live"], each[0]["at"], each[0]["is_here"])
    )
    node = node.renamed(run["node"])  # Where homes are shared, any node has the files.
    return OfflineLease(str(run["id"]), node, {"token": run["token"], "attempt": run["attempt"]}, run["shell"])


def _search(lease: str | None) -> list[tuple[LoggedRun, NodeAccess]]:
    """Ask all nodes at once. Prompt for the passwords of the rest only while the lease has not been found."""
    answers: queue.Queue[tuple[NodeAccess, list[LoggedRun] | None]] = queue.Queue()
    found: list[tuple[LoggedRun, NodeAccess]] = []

    def ask(node: NodeAccess) -> list[LoggedRun] | None:
        """Return None if the login needs a prompt."""
        try:
            answer: LoggedRuns = node.ask("find", lease=lease)
        except GpuError as error:
            return None if isinstance(error, LoginNeeded) else []
        return [run for run in answer["runs"] if not names or run["node"] in names]

    def is_found() -> bool:
        return lease is not None and any(run["is_here"] for run, _ in found)

    places, names = _places()
    for node in places:
        threading.Thread(target=lambda node: answers.put((node, ask(node))), args=(node,), daemon=True).start()
    need_prompt, deadline = [], time.monotonic() + ANSWER_S
    with contextlib.suppress(queue.Empty):
        for _ in places:
            node, runs = answers.get(timeout=max(0, deadline - time.monotonic()))
            found += [(run, node) for run in runs or ()]
            if runs is None:
                need_prompt.append(node)
            if is_found():
                deadline = min(deadline, time.monotonic() + ANSWER_ONCE_FOUND_S)
    for node in need_prompt:
        if can_prompt() and not is_found():
            with contextlib.suppress(GpuError):
                found += [(run, node) for run in ask(node.log_in()) or ()]
    return found


def _places() -> tuple[list[NodeAccess], set[str]]:
    """Return where to look, and the nodes' names if they are known: this machine may have runs of another ledger."""
    # Most commands import this module, and only an outage needs the config.
    from gpucoord.config.paths import config_path
    from gpucoord.config.read import load
    from gpucoord.model.settings import LOCAL

    if team := team_file.load():
        return [NodeAccess(LOCAL), *(joined_access(team, name) for name in team["nodes"])], set(team["nodes"])
    specs = load(config_path()).nodes
    others = [NodeAccess(spec.name, partial(Login, spec.ssh), spec.python) for spec in specs if spec.ssh != LOCAL]
    return [NodeAccess(LOCAL), *others], {spec.name for spec in specs}
