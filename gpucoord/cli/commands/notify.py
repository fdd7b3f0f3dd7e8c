"""Get the messages about your own leases on your phone, in a chat or by e-mail.

`show` lists where they go, and `test` sends a trial message there.

If your team has the Slack app, `slack` gives you a code that links your Slack
account. You can then answer from there. `unlink` ends that.

Examples:
  gpu notify
  gpu notify slack
  gpu notify test
"""

import argparse
from collections.abc import Callable

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.cli import slack_link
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
    "slack": slack_link.link,
    "unlink": slack_link.unlink,
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", default="show", choices=list(ACTIONS), help="Say what to do.")
    about = "With `slack`, link whoever types the code, and do not ask."
    parser.add_argument("-y", "--yes", action="store_true", help=about)
    add_json_flag(parser, "your destinations")


def run(args: argparse.Namespace) -> int:
    with connect_and_tell(only_on_terminal=args.json) as backend:
        return ACTIONS[args.action](backend, args)
