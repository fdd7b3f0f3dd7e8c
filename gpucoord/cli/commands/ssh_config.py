"""Make `ssh gpu-12` land inside lease 12, and with it scp, rsync and VS Code.

This prints a block for the top of your ssh config. With --install, the block
goes into a file of its own, and one line in your ssh config includes that file.
You need to do this once on each machine from which you connect.

A machine that is really named gpu-12 keeps its name. `ssh gpu-lease-12` always
means the lease. For a lease on many nodes, there is `ssh gpu-12-on-NODE`.

Examples:
  gpu ssh-config --install
  gpu ssh-config
  gpu ssh-config --uninstall
"""

import argparse
import contextlib
import os
from typing import TYPE_CHECKING

from gpucoord.cli.output.json_result import add_json_flag, set_result
from gpucoord.cli.output.terminal import insist_on_yes, say
from gpucoord.client import team_file
from gpucoord.client.entry import host_names, ssh_config, ssh_keys
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.node_programs.common import host

if TYPE_CHECKING:
    from gpucoord.client.follow.offline_lookup import OfflineLease
    from gpucoord.client.follow.tracker import Tracker

# ssh runs this command twice for each connection, so what only some of its uses need is imported where it is used.


def configure(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--install", action="store_true", help="Add the block to your ssh config, or bring it up to date."
    )
    what.add_argument("--uninstall", action="store_true", help="Take the block out again, and remove its keys.")
    parser.add_argument("-y", "--yes", action="store_true", help="Do not ask before changing your ssh config.")
    add_json_flag(parser)
    # The block uses these flags, and it outlives upgrades, so they must keep their meaning.
    parser.add_argument("--is-lease", help=argparse.SUPPRESS)
    parser.add_argument("--login", help=argparse.SUPPRESS)
    parser.add_argument("--connect", nargs=2, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if args.is_lease is not None:
        return 0 if _is_lease(args.is_lease, args.login) else 1
    if args.connect:
        _connect(*args.connect)
    elif args.install:
        _install(args.yes)
    elif args.uninstall:
        config = ssh_config.user_config()
        had_line = ssh_config.exclude(config)
        say(f"removed gpucoord's line from {config}" if had_line else f"{config} has no line of ours")
        set_result({"config": str(config), "is_installed": False, "is_changed": had_line})
    elif args.json:
        set_result({"block": ssh_config.block(_logins())})
    else:
        print(ssh_config.block(_logins()), end="")
        say("put this at the top of your ssh config, or run `gpu ssh-config --install`")
    return 0


def _install(yes: bool) -> None:
    block, config = ssh_config.block(_logins()), ssh_config.user_config()
    is_new = not ssh_config.is_included(config)
    if is_new and not yes:
        insist_on_yes(f"Add an Include line at the top of {config}?", f"this would change {config}")
    ssh_config.write_block(block)
    if is_new:
        ssh_config.include(config)
    set_result({"config": str(config), "is_installed": True, "is_changed": is_new})
    if not ssh_config.is_in_effect():
        line = os.fsdecode(ssh_config.include_line().strip())
        raise GpuError(
            f"{config} includes the block, but ssh does not use it. `ssh -vG gpu-lease-1` lists the files that ssh "
            f"reads: make this the first line of the first one: {line}"
        )
    say(f"{config} {'now' if is_new else 'already'} includes {ssh_config.block_path()}. `ssh gpu-12` enters lease 12")
    if host_names.is_machine("gpu-1"):
        say("ssh already knows a machine named gpu-1. Such machines keep their names, so use `ssh gpu-lease-12`")


def _logins() -> list[str]:
    """Return the user's login on each node."""
    from gpucoord.client.connect import reach
    from gpucoord.client.entry.ssh_proxy import login_on

    if team := team_file.load():
        logins = [node["login"] or team["account"] for node in team["nodes"].values()] or [team["account"]]
    else:
        logins = []
        with contextlib.suppress(GpuError), reach() as backend:
            logins = [login_on(backend.node_access(route)) for route in backend.routes_to_logs().values()]
    return logins or [host.user_name(os.getuid())]


def _is_lease(name: str, login: str | None) -> bool:
    """With `login`, also require that the lease is on a node where the user has that login."""
    if not host_names.means_lease(name):
        return False
    ssh_keys.load()  # ssh reads its key before the ProxyCommand could make one.
    if login is None:
        return True
    from gpucoord.client.entry.ssh_proxy import login_on

    with contextlib.suppress(GpuError), _lease_named(name) as lease:  # The ProxyCommand reports any error.
        return login_on(lease.node()) == login
    return False


def _lease_named(name: str) -> "contextlib.AbstractContextManager[Tracker | OfflineLease]":
    from gpucoord.cli.lookup.entry_lookup import lease_to_enter

    if not (parts := host_names.parse(name)):
        raise BadRequest(f"{name!r} is not the name of a lease: for lease 12, use `ssh gpu-12`")
    os.environ[host_names.WITHOUT_LEASES] = "1"  # Our own ssh goes to machines, whatever their names are.
    return lease_to_enter(*parts, usage="ssh gpu-{}")


def _connect(name: str, user: str) -> None:
    from gpucoord.cli.lookup.entry_lookup import has_ended
    from gpucoord.client.entry import ssh_proxy
    from gpucoord.ssh.login import NodeLost

    with _lease_named(name) as lease:
        node = lease.node()
        if (login := ssh_proxy.login_on(node)) != user:
            raise BadRequest(
                f"your login on {node.name} is {login}, and ssh tried {user}. Use `ssh {login}@{name}`, or run "
                "`gpu ssh-config --install` again and name no user"
            )
        try:
            is_stopped = ssh_proxy.carry(lease, say)["is_stopped"]
        except NodeLost:
            if not (is_stopped := has_ended(lease)):
                raise
        if is_stopped:
            say(f"lease {lease.id} has ended, so this connection was closed")
