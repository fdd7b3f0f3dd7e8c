"""`gpu notify slack` and `gpu notify unlink`."""

import argparse

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.cli.output.json_result import set_result
from gpucoord.cli.output.terminal import confirm, is_interactive, say
from gpucoord.common.errors import GpuError, NeedsYes
from gpucoord.common.strings import printable

FINISH_S = 60  # The coordinator sends a first message before it answers.


def link(backend: Backend, args: argparse.Namespace) -> int:
    if not (args.yes or is_interactive()):
        raise NeedsYes("linking asks you to confirm the Slack account, and there is no terminal to ask on: add -y")
    code = backend.call(ops.OfferSlackCode())
    say(f"type this in your team's Slack, within 10 minutes: /gpu link {code}")
    say("give the code to nobody, because the Slack account that you link can release your leases")
    account = backend.call(ops.AwaitSlackClaim(code=code), None)
    title = printable(f"@{account['name']} ({account['id']})")
    is_accepted = args.yes or confirm(f"{title} has typed the code. Is that you?")
    backend.call(ops.FinishSlackLink(code=code, is_accepted=is_accepted), FINISH_S)
    if not is_accepted:
        raise GpuError("nothing was linked, and the code no longer works")
    set_result({"slack": account})
    print(f"{title} is linked, and gets the messages about your leases")
    return 0


def unlink(backend: Backend, args: argparse.Namespace) -> int:
    account = backend.call(ops.UnlinkSlack())
    set_result({"slack": account})
    print(printable(f"@{account['name']} ({account['id']}) is unlinked") if account else "no Slack account was linked")
    return 0
