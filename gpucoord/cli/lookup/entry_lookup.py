"""Finding the lease that `gpu exec` or `ssh gpu-12` is about, and saying why it cannot be entered or was left."""

import contextlib
from collections.abc import Iterator

from gpucoord.cli.lookup.lease_ids import lease_to_look_at
from gpucoord.cli.notices import connect_and_tell
from gpucoord.client.follow.offline_lookup import OfflineLease, find_offline
from gpucoord.client.follow.tracker import Tracker
from gpucoord.common.errors import BadRequest, GpuError, NoRoom, NotYours, Unreachable
from gpucoord.model.request import Kind
from gpucoord.text import describe

START_S = 15


@contextlib.contextmanager
def lease_to_enter(lease_id: str | None, on: str | None, usage: str) -> Iterator[Tracker | OfflineLease]:
    """Yield the user's own running lease. `usage` is the command, with `{}` where an id would go."""
    try:
        backend = connect_and_tell(only_on_terminal=True)
    except Unreachable as error:
        offline = find_offline(lease_id)
        if not offline or (on and on.lower() != offline.node().name.lower()):
            raise type(error)(f"{error}. The lease was not found on a node either") from None
        yield offline  # Its node knows whether it still runs.
        return
    with backend:
        chosen = lease_id or lease_to_look_at(backend, usage)
        tracker = Tracker.find(backend, chosen, tell=lambda news: None)
        with contextlib.closing(tracker):
            _check(tracker, usage)
            tracker.on = next((node for node in tracker.nodes if node.lower() == (on or "").lower()), on)
    yield tracker  # The connection is closed by now, because an editor may stay for days and needs no coordinator.


def _check(tracker: Tracker, usage: str) -> None:
    label = f"lease {tracker.id}"
    if not tracker.is_mine:
        owner = describe.owner(tracker.lease)
        raise NotYours(f"{label} is {owner}'s, and only its owner can enter it. `gpu reserve -d` makes one for you")
    if tracker.lease["kind"] == Kind.BOOKING and not tracker.ended:
        raise BadRequest(describe.booking_without_shell(tracker.id))
    if not (tracker.ended or Kind(tracker.lease["kind"]).has_session):
        raise BadRequest(f"{label} started nothing, so there is nothing to enter. `gpu reserve -d` makes one that does")
    if tracker.is_sweep and not tracker.ended:
        raise BadRequest(f"{label} is a sweep: name one member, as in `{usage.format(tracker.example_member())}`")
    if not (tracker.ended or tracker.has_begun or tracker.blocked):  # It was granted a moment ago.
        tracker.catch_up(lambda: tracker.has_begun or tracker.blocked or tracker.node_trouble, START_S)
    if tracker.ended:
        raise GpuError(f"{label} has ended: {describe.ending(tracker.lease)}. `gpu reserve -d` makes another")
    if not tracker.has_begun:
        why = tracker.blocked or tracker.node_trouble or "it is starting"
        raise NoRoom(f"{label} has not started yet: {why}. Try again when `gpu show {tracker.id}` says that it runs")
    if tracker.state == "stopping":
        raise GpuError(f"{label} is being stopped. `gpu reserve -d` makes another")


def has_ended(lease: Tracker | OfflineLease) -> bool:
    """Return whether the lease is over or being stopped, which explains a link that broke."""
    lease.catch_up()
    return isinstance(lease, Tracker) and (lease.ended or lease.state != "running")
