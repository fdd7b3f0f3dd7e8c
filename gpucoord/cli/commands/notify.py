"""Get the messages about your own leases on your phone, in a chat or by e-mail.

`set` asks for an Apprise URL, such as ntfys://TOPIC or tgram://TOKEN/CHAT, or
reads it from standard input. It saves the URL if a trial message is accepted.
The URL is as secret as a password, so it is never an argument or shown again.

`show` lists where your messages go, `test` sends a trial message there, and
`remove` forgets the URL.

If your team has the Slack app, `slack` gives you a code that links your Slack
account. You can then answer from there. `unlink` ends that.

Examples:
  gpu notify set
  gpu notify set < my-url.txt
  gpu notify slack
  gpu notify test
"""

import argparse
import sys
from collections.abc import Callable

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output.json_result import add_json_flag, set_result
from gpucoord.cli.output.terminal import say
from gpucoord.cli.team import slack_link
from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import printable
from gpucoord.text import describe

TRIAL_S = 90  # A trial may have to wait for the message that is being sent.
LONGEST_INPUT = 4000
NO_ARGUMENT = "your shell's history and `ps` would show a URL here: run `gpu notify set` alone, and paste it when asked"


def _show(backend: Backend, args: argparse.Namespace, trial: bool = False) -> int:
    views = backend.call(ops.CheckDestinations(trial=trial), TRIAL_S)
    set_result({"destinations": views})
    for view in views:
        state = view["problem"] or ("the trial was accepted; see that it has arrived" if trial else "no failure seen")
        print(printable("; ".join([f"{view['hook']}: {state}", *describe.hook_backlog(view)])))
        if view["problem"] and view["fix"]:
            print(printable(f"  fix: {view['fix']}"))
    if not views:
        print("You have no destination of your own. To name one: gpu notify set")
    return int(trial and (not views or any(view["problem"] for view in views)))


def _test(backend: Backend, args: argparse.Namespace) -> int:
    return _show(backend, args, trial=True)


def _set(backend: Backend, args: argparse.Namespace) -> int:
    backend.call(ops.SetOwnUrl(url=args.url), TRIAL_S)
    set_result({"destinations": backend.call(ops.CheckDestinations())})
    print("The trial message was accepted. The messages about you now go to that URL too.")
    return 0


def _remove(backend: Backend, args: argparse.Namespace) -> int:
    had_one = backend.call(ops.RemoveOwnUrl())
    set_result({"destinations": backend.call(ops.CheckDestinations()), "is_changed": had_one})
    print("Your URL is forgotten." if had_one else "You have no URL, so nothing was changed.")
    return 0


def _read_url() -> str:
    try:
        if sys.stdin.isatty():
            from getpass import getpass

            say("the coordinator keeps this URL, and its owner could read it. So use a token that can only post")
            url = getpass("Paste the URL, which is not shown: ")
        else:
            url = sys.stdin.buffer.read(LONGEST_INPUT).decode("utf-8-sig")
    except (EOFError, UnicodeDecodeError):
        url = ""
    if not url.strip():
        raise BadRequest("no URL was given: paste one, such as ntfys://TOPIC, or give it on standard input")
    return url.strip()


def _not_a_url(word: str) -> str:
    """argparse would quote the word in its own error."""
    if "://" in word:
        raise BadRequest(NO_ARGUMENT)
    return word


# Each action returns the exit code.
ACTIONS: dict[str, Callable[[Backend, argparse.Namespace], int]] = {
    "show": _show,
    "set": _set,
    "test": _test,
    "remove": _remove,
    "slack": slack_link.link,
    "unlink": slack_link.unlink,
}


def configure(parser: argparse.ArgumentParser) -> None:
    about = "Say what to do. The default is `show`."
    parser.add_argument("action", nargs="?", default="show", type=_not_a_url, choices=list(ACTIONS), help=about)
    parser.add_argument("stray", nargs="*", type=_not_a_url, help=argparse.SUPPRESS)
    about = "With `slack`, link whoever types the code, and do not ask."
    parser.add_argument("-y", "--yes", action="store_true", help=about)
    add_json_flag(parser, "your destinations")


def run(args: argparse.Namespace) -> int:
    if args.stray:
        raise BadRequest(f"`gpu notify {args.action}` takes no further word. See `gpu notify --help`")
    args.url = _read_url() if args.action == "set" else None  # before ssh can take standard input
    with connect_and_tell(only_on_terminal=args.json) as backend:
        return ACTIONS[args.action](backend, args)
