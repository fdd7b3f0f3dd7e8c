"""Get the messages about your own leases on your phone, in a chat or by e-mail.

`show` lists where they go, and `test` sends a trial message there.

Examples:
  gpu notify
  gpu notify test
"""

import argparse
from collections.abc import Callable

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output.json_result import add_json_flag, set_result
from gpucoord.common.strings import count, printable

TRIAL_S = 90  # A trial may have to wait for the message that is being sent.


def _show(backend: Backend, args: argparse.Namespace, trial: bool = False) -> int:
    views = backend.call(ops.CheckDestinations(trial=trial), TRIAL_S)
    set_result({"destinations": views})
    for view in views:
        state = view["problem"] or ("the trial was accepted; see that it has arrived" if trial else "no failure seen")
        numbers = {"waiting": view["waiting"], "lost": view["lost"]}
        counts = [f"{count(number, 'message')} {fate}" for fate, number in numbers.items() if number]
        print(printable("; ".join([f"{view['hook']}: {state}", *counts])))
        if view["problem"] and view["fix"]:
            print(printable(f"  fix: {view['fix']}"))
    if not views:
        print("You have no destination of your own.")
    return int(trial and (not views or any(view["problem"] for view in views)))


def _test(backend: Backend, args: argparse.Namespace) -> int:
    return _show(backend, args, trial=True)


# Each action returns the exit code.
ACTIONS: dict[str, Callable[[Backend, argparse.Namespace], int]] = {
    "show": _show,
    "test": _test,
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", default="show", choices=list(ACTIONS), help="Say what to do.")
    add_json_flag(parser, "your destinations")


def run(args: argparse.Namespace) -> int:
    with connect_and_tell(only_on_terminal=args.json) as backend:
        return ACTIONS[args.action](backend, args)
