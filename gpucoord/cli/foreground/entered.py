"""Staying with a command that `gpu exec` runs: its input, output, signals and exit code."""

import contextlib
import json
import os
import signal
from typing import TYPE_CHECKING

from gpucoord.cli.foreground.keyboard import Keyboard
from gpucoord.cli.interrupts import Interrupted, on_interrupt, pass_ctrl_c_to_callers
from gpucoord.cli.lookup.entry_lookup import has_ended
from gpucoord.cli.output.terminal import say
from gpucoord.client.entry.link import EntryLink
from gpucoord.client.follow.offline_lookup import OfflineLease
from gpucoord.client.follow.tracker import Tracker
from gpucoord.common.errors import GpuError
from gpucoord.common.exit_codes import STOPPED
from gpucoord.node_programs.common import wire
from gpucoord.ssh.login import LoginNeeded, NodeLost

if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import EntryEnd


def run_inside(lease: Tracker | OfflineLease, command: list[str]) -> int:
    """Run the command, and return its exit code."""
    keyboard = Keyboard()
    link = EntryLink(lease, {"command": command, "foreground": keyboard.describe(), "term": os.environ.get("TERM")})
    keyboard.passes_ctrl_z, received = link.start["is_shell"], _pass_on_signals(link)
    try:
        with contextlib.closing(link), keyboard.taken():
            keyboard.connect(link, is_new_start=True, job_confirms=True)
            end = _copy_output(link, keyboard)
    except (NodeLost, LoginNeeded) as error:
        if not has_ended(lease):
            raise GpuError(f"{error}. The command may still run in lease {lease.id}") from None
        end = {"exit_code": None, "signal": None, "is_stopped": True, "input_read": 0}
    if keyboard.piped:
        keyboard.piped.settle(end["input_read"])
        keyboard.piped.finish(end["input_read"])
    if end["is_stopped"]:
        say(f"lease {lease.id} has ended, so the command was stopped")
        return end["exit_code"] or STOPPED  # Many programs save their work and exit with 0 when told to stop.
    if end["signal"] == signal.SIGINT and (received or keyboard.saw_ctrl_c):
        if not received:
            pass_ctrl_c_to_callers()
        raise Interrupted(signal.SIGINT)
    return GpuError.exit_code if end["exit_code"] is None else end["exit_code"]


def _pass_on_signals(link: EntryLink) -> list[int]:
    """Return a list, to which each signal is added when it arrives. HUP is not passed on: work outlives a terminal."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        link.send_soon(wire.SIGNAL, b"%d" % number)  # These three signals have the same numbers on every system.

    on_interrupt(pass_on)
    if signal.getsignal(signal.SIGQUIT) != signal.SIG_IGN:
        signal.signal(signal.SIGQUIT, pass_on)
    return received


def _copy_output(link: EntryLink, keyboard: Keyboard) -> "EntryEnd":
    destinations = {wire.STDOUT: 1, wire.STDERR: 2, wire.TERMINAL: 1 if os.isatty(1) else 2}
    for kind, data in link.frames():
        if kind in destinations:
            try:
                wire.write_all(destinations[kind], data)
            except OSError as error:
                link.send(wire.frame(wire.CLOSE_OUTPUT, kind))
                if not isinstance(error, BrokenPipeError):
                    raise GpuError(f"cannot write the command's output ({error.strerror})") from None
                del destinations[kind]
        elif kind == wire.INPUT_READ:
            keyboard.confirm()
        elif kind == wire.NOTICE and os.isatty(2):
            say(data.decode(errors="replace"))
        elif kind == wire.EXIT:
            break
    end: EntryEnd = json.loads(data)
    return end
