"""Finding the lease that `gpu logs` or `gpu attach` is about, with the coordinator or without."""

import contextlib
from collections.abc import Iterator

from gpucoord.cli.lookup.lease_ids import lease_to_look_at
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output.terminal import say
from gpucoord.client.follow.offline_lookup import OfflineLease, find_offline
from gpucoord.client.follow.tracker import Tracker
from gpucoord.common.errors import BadRequest, Unreachable
from gpucoord.model.request import Kind
from gpucoord.text import describe


@contextlib.contextmanager
def lease_with_session(lease_id: str | None, verb: str, lacks: str) -> Iterator[Tracker | OfflineLease]:
    """Yield the lease. `lacks` is "log" or "session", for the errors that say what could not be found."""
    try:
        backend = connect_and_tell(only_on_terminal=True, needs_nodes=())
    except Unreachable as error:
        if not (offline := find_offline(lease_id)):
            raise type(error)(f"{error}. No node within reach has that lease's {lacks} either") from None
        say(f"the coordinator cannot be reached, so lease {offline.id} was looked up on its node")
        yield offline
        return
    with backend:
        chosen = lease_id or lease_to_look_at(backend, f"gpu {verb} {{}}")
        with contextlib.closing(Tracker.find(backend, chosen, say, to_manage=True)) as tracker:
            if tracker.lease["kind"] == Kind.BOOKING and not tracker.ended:
                raise BadRequest(describe.booking_without_shell(tracker.id))
            if not Kind(tracker.lease["kind"]).has_session:
                raise BadRequest(f"lease {chosen} started nothing, so it has no {lacks}: see `gpu show {chosen}`")
            yield tracker
