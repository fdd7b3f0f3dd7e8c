"""A foreground `gpu run`, once its job has started: behave as the command itself would."""

import contextlib
import os
import signal

from gpucoord.cli import describe
from gpucoord.cli.interrupts import Interrupted
from gpucoord.cli.keyboard import Keyboard
from gpucoord.cli.requesting import exit_code_of
from gpucoord.cli.terminal import say
from gpucoord.client.output import copy_output
from gpucoord.client.tracker import Tracker
from gpucoord.model.errors import GpuError
from gpucoord.nodes.payload import wire


def stay_with(tracker: Tracker, keyboard: Keyboard) -> int:
    """Returns the job's exit code. If our terminal is lost we die, and the job goes on."""
    _stop_job_on_interrupt(tracker)
    destinations = {wire.TERMINAL: 1 if os.isatty(1) else 2, wire.STDOUT: 1, wire.STDERR: 2}
    try:
        with keyboard.taken():
            record = copy_output(tracker, destinations, follow=True, tell=say, drive=keyboard.connect)
    except BrokenPipeError:
        _stop_job(tracker, signal.SIGTERM)  # as in `| head`: nobody wants the rest
        tracker.catch_up(lambda: False)
        raise
    except OSError as error:
        raise GpuError(f"cannot write its output ({error.strerror}); it keeps running: gpu logs {tracker.id}") from None

    tracker.catch_up(lambda: False)  # so that the next command sees it ended
    if tracker.ended and tracker.lease["reason"]:
        say(f"lease {tracker.id} {describe.ending(tracker.lease)}")
    if record.get("exit_code") is None:
        return exit_code_of(tracker.lease)
    if record["lost_bytes"] and not record["exit_code"]:
        raise GpuError("the job succeeded, but its output here is incomplete: free some disk on the node")
    return int(record["exit_code"])


def _stop_job_on_interrupt(tracker: Tracker) -> None:
    def leave(number: int, frame: object) -> None:
        say(f"not waiting for lease {tracker.id} to stop; see `gpu show {tracker.id}`")
        raise Interrupted(number)

    def stop(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, leave)
        signal.signal(signal.SIGTERM, leave)
        _stop_job(tracker, number)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)


def _stop_job(tracker: Tracker, number: int) -> None:
    """On the node itself, which works with the coordinator down; failing that, through the coordinator."""
    try:
        tracker.node().ask("interrupt", signal=int(number), **tracker.files)
    except GpuError:
        with contextlib.suppress(GpuError):
            tracker.release()
