"""INT and TERM as an exception, so that a command can undo what it began."""

import contextlib
import signal
from collections.abc import Iterator

from gpucoord.cli.terminal import say
from gpucoord.client.tracker import Tracker
from gpucoord.model.errors import GpuError


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


def raise_on_interrupt() -> None:
    def interrupt(number: int, frame: object) -> None:
        raise Interrupted(number)

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)


@contextlib.contextmanager
def withdrawn_if_interrupted(tracker: Tracker) -> Iterator[None]:
    """All or nothing: a grant that came this very instant is given back too."""
    try:
        yield
    except Interrupted:
        with contextlib.suppress(GpuError):
            tracker.release()
            say(f"lease {tracker.id} withdrawn")
        raise
