"""Check GPU machines, write the config, and start the coordinator here.

HOST is what you would type after `ssh`, or `local` for this machine. Write
NAME=HOST to give the node another name. Each node needs sshd, tmux, the NVIDIA
driver and Python 3.8 or later.

If a login needs a password or an agent, this command offers to make a key for
the coordinator. It also offers to start the coordinator at boot. Then it prints
the lines that your teammates run to join, and a line that shows the GPUs' holders
at login. It is safe to run it again.

Examples:
  gpu init node01 node02
  gpu init -y local big=me@gpu7.example.org
"""

import argparse
from pathlib import Path

from gpucoord.api import operations as ops
from gpucoord.api.versions import installed_from
from gpucoord.cli.commands.serve import warn_of_logout
from gpucoord.cli.output.json_result import add_json_flag, set_result
from gpucoord.cli.output.terminal import offer, say
from gpucoord.cli.setup import invitation
from gpucoord.cli.setup.add_nodes import config_in_force, enrol, read_host, running_coordinator
from gpucoord.cli.setup.login_banner import tell_of_banner
from gpucoord.client.connect import refuse_on_slurm
from gpucoord.client.service import at_boot
from gpucoord.client.service.start_stop import start_at_boot, start_coordinator
from gpucoord.common.errors import GpuError
from gpucoord.common.strings import count
from gpucoord.config.read import load, this_machine


def configure(parser: argparse.ArgumentParser) -> None:
    about = "Name the machines. The default is those in the config, or else this machine."
    parser.add_argument("hosts", metavar="HOST", nargs="*", help=about)
    parser.add_argument("-y", "--yes", action="store_true", help="Accept both offers without being asked.")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    refuse_on_slurm("init")
    specs = list(map(read_host, args.hosts))
    backend = running_coordinator()
    nodes = enrol(specs or load(config_in_force(backend)).nodes or [this_machine()], backend, args.yes)
    with backend or start_coordinator() as backend:
        about = backend.call(ops.GetStatus())["coordinator"]
        routes = backend.call(ops.GetRoutes())
        copies = backend.call(ops.GetStandby())["wanted"] if backend.supports(ops.GetStandby) else 0
    say(f"the coordinator is running as {about['address']} (pid {about['pid']})")
    if copies:
        say(f"it keeps a private copy of its ledger and keys on {count(copies, 'other node')}, which can take over")
    starts_at_boot, source = _offer_start_at_boot(args.yes), installed_from(pinned=True)
    lines = invitation.lines(about["address"], source)
    set_result({"coordinator": about, "nodes": nodes, "starts_at_boot": starts_at_boot, "for_teammates": lines})
    warn_of_logout()
    invitation.tell(about["address"], source)
    if load(Path(about["config"])).coordinator.public_status:
        tell_of_banner(routes)
    say("next: `gpu status`, `gpu run -- python train.py`, or `gpu reserve` for a shell")


def _offer_start_at_boot(yes: bool) -> bool:
    """Return whether the coordinator now starts at boot."""
    try:
        if not at_boot.is_possible():
            return False
        if at_boot.installed_with():
            return True
        if offer("Start it whenever this machine boots?", yes, "`gpu serve --install` makes it start at boot"):
            say(f"it starts at boot, through {start_at_boot()}")
            return True
    except GpuError as error:
        say(f"it will not start at boot: {error}")
    return False
