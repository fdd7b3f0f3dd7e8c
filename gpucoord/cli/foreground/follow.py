"""Following the job or the sweep of a foreground `gpu run`, so that it behaves as the command itself would."""

import contextlib
import os
import select
import signal
import threading
import time
from itertools import groupby

from gpucoord.api import operations as ops
from gpucoord.cli.failure_advice import tell_owner
from gpucoord.cli.foreground.keyboard import Keyboard
from gpucoord.cli.interrupts import (
    Interrupted,
    on_interrupt,
    pass_ctrl_c_to_callers,
    raise_on_interrupt,
    withdrawn_if_interrupted,
)
from gpucoord.cli.notices import dismiss_notices
from gpucoord.cli.output.terminal import say
from gpucoord.cli.submit.requesting import exit_code_of, wait_for_start
from gpucoord.client.connect import reach
from gpucoord.client.follow.output import copy_output, trim_log
from gpucoord.client.follow.tracker import Tracker
from gpucoord.client.follow.tunnel import tunnel_to
from gpucoord.client.submit.submission import Submission
from gpucoord.common.backoff import Backoff
from gpucoord.common.errors import GpuError
from gpucoord.common.exit_codes import exit_code
from gpucoord.common.strings import count
from gpucoord.node_programs.common import wire
from gpucoord.ssh.login import NodeLost
from gpucoord.text import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import ExitRecord

CTRL_C_S = 60
VERDICT_S = 15  # how long the back end may take to say why a job was stopped
STATE_AFTER = {"exited": "completed", "timed_out": "expired", "lost": "lost"}  # if the back end is down
RETRY_S, LONGEST_RETRY_S = 5, 600  # frequent refused logins would get this address banned
PROGRESS_EVERY_S = 5


def stay(tracker: Tracker, submission: Submission, keyboard: Keyboard | None) -> int:
    """Follow the job to its end, and bring back its results if its project has travelled."""

    def has_results_away() -> bool:
        return bool(tracker.lease["started_at"] and submission.sent_for(tracker))

    try:
        code = _stay_with(wait_for_start(tracker, submission), keyboard) if keyboard else _stay_with_sweep(tracker)
        if not has_results_away():
            return code
        from gpucoord.cli.foreground.results import bring_back

        raise_on_interrupt()  # While the job ran, an interrupt went to the job.
        are_back = bring_back(tracker, submission)
    except KeyboardInterrupt:
        if has_results_away():
            say(f"`gpu fetch {tracker.id}` brings back its results")
        raise
    return code or (0 if are_back else GpuError.exit_code)


def _stay_with(tracker: Tracker, keyboard: Keyboard) -> int:
    """Follow the job, and return its exit code. If the terminal is lost, this process dies and the job goes on."""
    if tracker.lease["expires_at"] and not tracker.lease["strict"]:
        threading.Thread(target=_relay_warnings, args=(tracker.id,), daemon=True).start()
    with tunnel_to(tracker, say):
        received, record = _follow_each_start(tracker, keyboard)
    # Wait for the lease to end, so that the user's next command sees that it has.
    tracker.catch_up(lambda: False, VERDICT_S if record.get("outcome") == "stopped" else 3)
    # Like a shell, report a crash, but not a Ctrl-C or a plain exit code.
    has_cause = tracker.lease["signal"] != signal.SIGINT and (tracker.lease["signal"] or tracker.lease.get("failure"))
    if tracker.ended and (tracker.lease["reason"] or has_cause):
        say(f"lease {tracker.id} {describe.ending(tracker.lease)}")
    if len(tracker.nodes) > 1 and tracker.state == "failed":
        say(f"that was only rank 0's output: `gpu logs {tracker.id}` has every node's")
    tell_owner(tracker, has_seen_output=len(tracker.nodes) < 2)
    if tracker.lease["restarts"]:
        dismiss_notices([tracker.id])
    if record.get("exit_code") is None or (len(tracker.nodes) > 1 and not (received or keyboard.saw_ctrl_c)):
        return exit_code_of(tracker.lease)
    if keyboard.piped and (dropped := keyboard.piped.finish(record["input_read"])):
        say(f"the job did not read {count(dropped, 'byte')} of its input, and that is lost. </dev/null gives it none")
    if record["signal"] == signal.SIGINT and (received or keyboard.saw_ctrl_c):
        if not received:
            pass_ctrl_c_to_callers()
        raise Interrupted(signal.SIGINT)
    state = tracker.state if tracker.ended else STATE_AFTER.get(record["outcome"], "released")
    if code := record["exit_code"] or exit_code(state, 0):
        return code
    if record["lost_bytes"]:
        raise GpuError("the job succeeded, but its output here is incomplete: free some disk on the node")
    if keyboard.piped and keyboard.piped.was_cut_short(record["input_read"]):
        raise GpuError("the job exited with 0, but a broken link had cut its input short: run it again")
    return 0


def _stay_with_sweep(tracker: Tracker) -> int:
    """Print the sweep's progress until it ends, and return its exit code. Its members' output goes to their logs."""
    from gpucoord.cli.sweep_members import warn_of_shared_output  # A single job need not load it.

    said, said_at = describe.progress(tracker.lease), time.monotonic()

    began, next_look, has_warned = said_at, said_at, False  # Each look asks every node, so they become rarer.

    def has_news() -> bool:
        return describe.progress(tracker.lease) != said and time.monotonic() - said_at >= PROGRESS_EVERY_S

    with withdrawn_if_interrupted(tracker):
        tracker.wait_for(has_news)
        while not tracker.ended:
            said, said_at = describe.progress(tracker.lease), time.monotonic()
            say(f"sweep {tracker.id}: {said}")
            if not has_warned and said_at >= next_look:
                has_warned, next_look = warn_of_shared_output(tracker), said_at + (said_at - began)
            tracker.wait_for(has_news)
    progress = "" if tracker.state == "failed" else f": {describe.progress(tracker.lease)}"  # or failures come twice
    say(f"sweep {tracker.id} {describe.ending(tracker.lease)}{progress}")
    if tracker.state == "failed":
        again = f", and `gpu retry {tracker.id}` runs them again" if tracker.can_retry else ""
        say(f"`gpu show {tracker.id}` lists those that failed{again}")
    tell_owner(tracker)
    warn_of_shared_output(tracker)
    dismiss_notices([tracker.id])
    return exit_code_of(tracker.lease)


def _follow_each_start(tracker: Tracker, keyboard: Keyboard) -> "tuple[list[int], ExitRecord]":
    _show_missed_starts(tracker, since=0)
    while True:
        attempt = tracker.files["attempt"]
        received, record = _follow(tracker, keyboard)
        raise_on_interrupt()
        with withdrawn_if_interrupted(tracker):
            if not tracker.starts_again(record, attempt):
                return received, record
            if received:
                raise Interrupted(received[0])
            if tracker.lease["restart"] and time.monotonic() - keyboard.ctrl_c_at < CTRL_C_S:
                raise Interrupted(signal.SIGINT)  # the job caught the Ctrl-C, and exited with a code of its own
            if keyboard.piped and not keyboard.piped.can_repeat:
                tracker.release()
                raise GpuError(
                    f"lease {tracker.id} {describe.cut_short(tracker.lease)}, and is released, because what it had "
                    "read from the pipe cannot be given again. Save its input to a file, and use < FILE"
                )
            say(f"lease {tracker.id} {describe.cut_short(tracker.lease)}, and starts again when there is room")
            tracker.wait_for_restart(attempt)
            _show_missed_starts(tracker, since=attempt)
        if not tracker.nodes or tracker.files["attempt"] == attempt:
            return received, record


def _show_missed_starts(tracker: Tracker, since: int) -> None:
    """Print the output of starts that crashed so quickly that they were over before we heard of them."""
    for _, ranks in groupby(tracker.earlier_starts(since), lambda start: start.files["attempt"]):
        with contextlib.suppress(GpuError):
            copy_output(next(ranks), _destinations(), follow=False, tell=say)
        say(f"lease {tracker.id} {describe.cut_short(tracker.lease)} here")


def _destinations() -> dict[bytes, int]:
    return {wire.TERMINAL: 1 if os.isatty(1) else 2, wire.STDOUT: 1, wire.STDERR: 2}


def _follow(tracker: Tracker, keyboard: Keyboard) -> "tuple[list[int], ExitRecord]":
    """Follow one start of the job. Return the signals that this process got, and the job's exit record."""
    with contextlib.suppress(NodeLost):  # the login may have expired while the request waited
        tracker.node().log_in()
    received, start = _stop_job_on_interrupt(tracker), tracker.files
    try:
        with keyboard.taken():
            record = copy_output(tracker, _destinations(), follow=True, tell=say, driver=keyboard)
    except BrokenPipeError:
        if not _ssh_session_was_cut():
            _stop_job(tracker, signal.SIGTERM)  # nobody wants the rest
            tracker.catch_up(lambda: False)
            trim_log(tracker.node(), start, None)
        raise
    except OSError as error:
        raise GpuError(f"cannot write its output ({error.strerror}); it keeps running: gpu logs {tracker.id}") from None
    if keyboard.piped:
        keyboard.piped.settle(record.get("input_read", 0))
    return received, record


def _stop_job_on_interrupt(tracker: Tracker) -> list[int]:
    """Pass INT and TERM on to the job. Return a list, to which each such signal is added when it arrives."""
    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        if len(received) > 1:
            say(f"not waiting for lease {tracker.id} to stop; see `gpu show {tracker.id}`")
            raise Interrupted(number)
        _stop_job(tracker, number)

    on_interrupt(stop)
    return received


def _ssh_session_was_cut() -> bool:
    """Tell a lost `ssh HOST gpu run ...`, which breaks both output pipes, from `| head`, which breaks only one."""
    if os.path.sameopenfile(1, 2):
        return "SSH_CONNECTION" in os.environ and "SSH_TTY" not in os.environ
    if not hasattr(select, "poll"):  # some Pythons for macOS
        return False
    errors = select.poll()
    errors.register(2, 0)
    return bool(errors.poll(100))


def _stop_job(tracker: Tracker, number: int) -> None:
    """Signal the job on its node, which needs no coordinator. If that fails, release its lease."""
    try:
        tracker.node().ask("interrupt", signal=int(number), **tracker.files)
    except GpuError:
        with contextlib.suppress(GpuError):
            tracker.release()


def _relay_warnings(lease_id: str) -> None:
    """Print the warnings that the job's tmux window gets. This asks for no password, and the job does not need it."""
    seen, due, pauses = None, None, Backoff(RETRY_S, LONGEST_RETRY_S)
    while True:
        with contextlib.suppress(GpuError), reach() as backend:
            pauses.reset()
            while True:
                tracking = backend.call(ops.Track(lease=lease_id, unless=seen), None)
                lease, seen = tracking["lease"], tracking["progress"]
                if lease["ended_at"]:
                    return
                if lease["state"] == "running" and lease["reclaim_at"] != due:
                    say(f"lease {lease_id} is {describe.warning(lease) or 'no longer needed, and goes on'}")
                due = lease["reclaim_at"]
        time.sleep(pauses.next())
