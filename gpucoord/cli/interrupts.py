"""Turning the signals INT and TERM into an exception, so that a command can undo what it began."""

import contextlib
import math
import os
import signal
from collections.abc import Callable, Iterator

from gpucoord.cli.output.terminal import say
from gpucoord.client.follow.tracker import Tracker
from gpucoord.common.errors import GpuError
from gpucoord.node_programs.common import procs


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


class OutOfTime(BaseException):
    """The time of a `time_limit` is over. It is no Exception, so that code which retries after errors lets it pass."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise OutOfTime wherever the block is by then: in a call, in ssh, or asleep between two attempts."""

    def ring(number: int, frame: object) -> None:
        raise OutOfTime

    if seconds <= 0:
        raise OutOfTime
    signal.signal(signal.SIGALRM, ring)
    # The alarm repeats, because Python drops an exception that it raises in a finalizer.
    signal.setitimer(signal.ITIMER_REAL, 0 if math.isinf(seconds) else seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def raise_on_interrupt() -> None:
    def interrupt(number: int, frame: object) -> None:
        raise Interrupted(number)

    on_interrupt(interrupt)


def on_interrupt(handler: Callable[[int, object], None]) -> None:
    signal.signal(signal.SIGTERM, handler)
    # A script's `&` ignores INT so that Ctrl-C does not stop us. Without a terminal, an INT must be meant for us.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN or not _has_terminal():
        signal.signal(signal.SIGINT, handler)


def exit_code_for(interrupt: KeyboardInterrupt) -> int:
    return interrupt.exit_code if isinstance(interrupt, Interrupted) else 128 + signal.SIGINT


def pass_on_to_shell(interrupt: KeyboardInterrupt) -> int:
    """Return the exit code, or die of INT under a shell, which leaves a loop only if its child dies of that signal."""
    code = exit_code_for(interrupt)
    with contextlib.suppress(OSError):
        if code == 128 + signal.SIGINT and procs.Stat(os.getppid()).is_shell:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
    return code


def pass_ctrl_c_to_callers() -> None:
    """In raw mode only the job gets a Ctrl-C, and a script that called us must get it too."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.killpg(0, signal.SIGINT)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


@contextlib.contextmanager
def withdrawn_if_interrupted(tracker: Tracker) -> Iterator[None]:
    """Release the lease if the user interrupts, even if it was granted at that very moment."""
    try:
        yield
    except Interrupted:
        with contextlib.suppress(GpuError):
            tracker.release()
            if tracker.is_sweep and tracker.can_retry:
                say(f"sweep {tracker.id} released; `gpu retry {tracker.id}` runs the members that did not complete")
            else:
                say(f"lease {tracker.id} withdrawn")
        raise
