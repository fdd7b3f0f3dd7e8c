"""`gpu release --gpu-ids`: giving back some of a reservation's GPUs."""

import argparse
import contextlib

from gpucoord.api import operations as ops
from gpucoord.cli.lookup.lease_ids import implied_lease
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output.json_result import set_result
from gpucoord.cli.output.terminal import insist_on_yes, say
from gpucoord.cli.submit import flags, shell_export
from gpucoord.client.follow.tracker import Tracker
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.strings import commas
from gpucoord.text import describe


def give_back(args: argparse.Namespace) -> None:
    indexes = flags.read_gpu_ids(args)
    if args.all or args.force or len(args.ids) > 1:
        raise BadRequest("--gpu-ids is for one running lease: give one id, and leave out --all and --force")
    with connect_and_tell() as backend:
        if not backend.supports(ops.GiveBack):  # This raises the back end's own refusal, whatever the lease is.
            backend.call(ops.GiveBack(lease="", indexes=indexes))
        chosen = args.ids[0] if args.ids else implied_lease(backend, f"gpu release {{}} --gpu-ids {args.gpu_ids}")
        tracker = Tracker.find(backend, chosen, say, to_manage=True)
        if not (tracker.is_mine or args.yes):
            _ask(tracker, indexes)
        tells_holder = shell_export.can_change_shell(tracker)
        before, was = tracker.lease["gpus"], tracker.state
        request = ops.GiveBack(lease=chosen, indexes=indexes, tells_holder=tells_holder, note=args.note)
        tracker.tracking = backend.call(request, None)
        kept = tracker.lease["gpus"]
        given = [gpu for gpu in before if gpu not in kept]
        set_result([{**tracker.lease, "was": was, "given_back": given}])
        if tells_holder and tracker.holder:
            shell_export.change_shell(tracker, tracker.holder)
        say(f"lease {tracker.id} gave back {describe.place(given)}, and keeps {describe.place(kept)}")
        _warn_of_running_programs(tracker)


def _ask(tracker: Tracker, indexes: tuple[int, ...]) -> None:
    theirs = f"{describe.owner(tracker.lease)}'s {describe.title(tracker.lease)}"
    question = f"Take GPU {commas(indexes)} from {theirs} (lease {tracker.id})?"
    insist_on_yes(question, f"lease {tracker.id} is {theirs}", "nothing was given back")


def _warn_of_running_programs(tracker: Tracker) -> None:
    """Nobody can change the variables of a program that runs already, such as a notebook server."""
    with contextlib.suppress(GpuError):
        if tracker.is_mine and tracker.is_shell and (names := commas(tracker.programs())):
            say(f"what runs there already ({names}) still sees the GPUs that were given back, and must not use them")
