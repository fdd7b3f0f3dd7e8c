"""`gpu leave --account`: taking somebody else out of the team."""

import contextlib
import shlex
import time

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.api.leases import LeaseView
from gpucoord.cli.output.json_result import set_result
from gpucoord.cli.output.terminal import confirm, is_interactive, say
from gpucoord.client.connect import reach
from gpucoord.client.follow.tracker import Tracker
from gpucoord.common.errors import GpuError
from gpucoord.common.strings import commas, excerpt
from gpucoord.model.request import Kind
from gpucoord.text import describe

STOP_S = 90  # A job that ignores TERM is killed after 60 s, unless the config says otherwise.


def keep_out(account: str, force: bool, yes: bool) -> None:
    with reach(may_prompt=True) as backend:
        if force and not yes and is_interactive():
            _ask(backend, account)
        leases = backend.call(ops.KeepOut(account=account, force=force))
    set_result(result := {"account": account, "is_kept_out": True})
    say(f"{account} is kept out of the team. To undo that: gpu team --allow {shlex.quote(account)}")
    stuck = _wait_until_stopped([lease for lease in leases if describe.nodes(lease)])
    if ended := [each["id"] for each in leases if not each["member_of"] and not _is_among(each, stuck)]:
        say(f"{_named(ended)} {'has' if len(ended) == 1 else 'have'} ended")
    set_result({**result, "ended": ended, "not_stopped": stuck})
    if unsignalled := [each["id"] for each in leases if each["gpus"] and not Kind(each["kind"]).has_session]:
        say(f"{_named(unsignalled)} started nothing, so the work on those GPUs goes on, and shows as `unleased`")
    for label, why in stuck.items():
        say(f"lease {label} has not stopped yet: {why}")
    if stuck:
        raise GpuError(
            "the coordinator keeps trying to stop that work, and keeps its GPUs until then. "
            f"If it never can: gpu release --force {' '.join(stuck)}"
        )


def _ask(backend: Backend, account: str) -> None:
    members = backend.call(ops.GetRoster())["members"] if backend.supports(ops.GetRoster) else []
    leases = [label for member in members if member["account"] == account for label in member["leases"]]
    if leases and not confirm(f"Keep {account} out, and end their {_named(leases)}?"):
        raise GpuError("nothing was changed")


def _named(ids: list[str]) -> str:
    return f"{'lease' if len(ids) == 1 else 'leases'} {excerpt(commas(ids))}"


def _is_among(lease: LeaseView, stuck: dict[str, str]) -> bool:
    """A sweep has not ended while one of its members is stuck."""
    return any(label.partition(".")[0] == lease["id"] for label in stuck)


def _wait_until_stopped(leases: list[LeaseView]) -> dict[str, str]:
    """Return why each lease that still holds GPUs does so."""
    deadline, stuck = time.monotonic() + STOP_S, {}
    for lease in leases:
        with contextlib.closing(Tracker.find(reach(may_prompt=True), lease["id"], say)) as tracker:
            if why := _why_not_stopped(tracker, deadline):
                stuck[tracker.id] = why
    return stuck


def _why_not_stopped(tracker: Tracker, deadline: float) -> str | None:
    if not tracker.ended and (left := deadline - time.monotonic()) > 0:
        tracker.catch_up(lambda: tracker.node_trouble, left)
    return None if tracker.ended else tracker.node_trouble or "its processes have not exited"
