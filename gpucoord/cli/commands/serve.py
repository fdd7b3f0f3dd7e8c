"""Run the coordinator, stop it, or make it start at boot.

Running jobs do not need the coordinator. While it is down, no new job starts.
When it comes back, it finds out what has happened. --install needs no root,
because it uses a systemd user unit, or else cron.

If the coordinator's machine is lost, run --take-over on another node, in the
coordinator's account. It carries on from the newest copy of the ledger.

Examples:
  gpu serve -d
  gpu serve --stop
  gpu serve --install
  gpu serve -d --take-over
"""

import argparse

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.api.cluster import Losses
from gpucoord.cli.output.json_result import add_json_flag, set_result
from gpucoord.cli.output.terminal import say
from gpucoord.cli.setup.standby_report import loss_lines
from gpucoord.client import team_file
from gpucoord.client.connect import refuse_on_slurm
from gpucoord.client.connection import NobodyListens, own_coordinator
from gpucoord.client.service import at_boot
from gpucoord.client.service.start_stop import (
    end_abandoned_probe,
    error_in_log,
    refuse_second_ledger,
    start_at_boot,
    start_coordinator,
    stop_coordinator,
)
from gpucoord.common.errors import BadRequest, GpuError, NotYours, Unreachable
from gpucoord.config.paths import config_path
from gpucoord.config.read import load
from gpucoord.coordinator import memory
from gpucoord.node_programs.jobs.starting import tmux

ALIVE_S = 8  # for an answer from the coordinator that is to be replaced
ASKING_S = 70  # longer than a coordinator waits for its nodes


def configure(parser: argparse.ArgumentParser) -> None:
    how = parser.add_mutually_exclusive_group()
    how.add_argument("-d", "--detach", action="store_true", help="Run the coordinator in the background.")
    how.add_argument("--stop", action="store_true", help="Stop the coordinator.")
    how.add_argument("--install", action="store_true", help="Start it now, and whenever this machine boots.")
    how.add_argument("--uninstall", action="store_true", help="Do not start it at boot any more.")
    about = "Carry on here, in the place of a coordinator that is gone."
    parser.add_argument("--take-over", action="store_true", help=about)
    parser.add_argument("--has-taken-over", action="store_true", help=argparse.SUPPRESS)  # from `-d --take-over`
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    if not (args.stop or args.uninstall):
        refuse_on_slurm("serve")
    if args.stop:
        _stop()
    elif args.detach:
        _start(args.take_over)
        warn_of_logout()
    elif args.install:
        started = _start(args.take_over, must_be_here=True)
        say(f"it starts at boot, through {start_at_boot()}")
        set_result({**started, "starts_at_boot": True})
    elif args.uninstall:
        was_installed = bool(at_boot.uninstall())
        say("it no longer starts at boot" if was_installed else "it was not set to start at boot")
        set_result({"starts_at_boot": False, "is_changed": was_installed})
    elif args.json:
        raise BadRequest("--json goes with -d, --stop, --install or --uninstall: in the foreground, there is no result")
    else:
        memory.import_lightly("gpucoord.coordinator.daemon")  # loads asyncssh and sqlite-utils
        if args.take_over and _is_replaceable():
            _take_over()
        elif not (args.take_over or args.has_taken_over):
            refuse_second_ledger()
        from gpucoord.coordinator.daemon import serve

        serve()


def warn_of_logout() -> None:
    if tmux.ends_at_logout():
        say("this machine ends your processes at logout, the coordinator too: `gpu serve --install` prevents that")


def _start(take_over: bool, must_be_here: bool = False) -> dict[str, object]:
    has_ledger = take_over and _is_replaceable() and _take_over()
    try:
        backend, was_running = own_coordinator(), True
    except NobodyListens:
        load(config_path())
        if not take_over:
            refuse_second_ledger()
        backend, was_running = start_coordinator(take_over), False
    with backend:
        if must_be_here:
            backend.require_same_machine()
        losses = None if was_running else _losses(backend)
        about = backend.call(ops.GetStatus())["coordinator"]
    set_result(result := {"coordinator": about, "was_running": was_running, "losses": losses})
    news = "was already running" if was_running else "is running"
    say(f"the coordinator {news} as {about['address']} (pid {about['pid']})")
    for line in loss_lines(losses) if losses and (has_ledger or losses["since"] is not None) else ():
        say(line)
    if has_ledger:
        say(f"members on nodes need do nothing. If a laptop cannot find it: {team_file.join_line(about['address'])}")
        if not must_be_here:
            say("Next: `gpu doctor`, and `gpu serve --install` to start it when this machine boots")
    return result


def _is_replaceable() -> bool:
    """Return False if a coordinator runs on this machine. Refuse to replace one that works elsewhere."""
    try:
        backend = own_coordinator()
    except NobodyListens:
        return True
    with backend:
        if not backend.is_relayed:
            return False
        try:
            backend.call(ops.GetStatus(), ALIVE_S)
        except Unreachable:
            end_abandoned_probe()
            return True
    raise GpuError(f"the coordinator {backend.address} works. To move it here, run `gpu serve --stop` there first")


def _take_over() -> bool:
    from gpucoord.coordinator.standby.take_over import prepare  # loads asyncssh and sqlite-utils

    team = team_file.load()
    if not (has_ledger := prepare(say, team["id"] if team else None)):
        if team:
            raise NotYours(
                f"only {team_file.owner(team)}'s account has the copies of the ledger: ask them to run this on a node. "
                "If the team must start again with an empty ledger, everybody runs `gpu leave --force` first"
            )
        say("this account has no ledger here and no copy of one, so the coordinator starts with a new ledger")
    return has_ledger


def _losses(backend: Backend) -> Losses:
    """Wait until the nodes have accepted the new coordinator. If they refuse it, it ends, and its log says why."""
    try:
        return backend.call(ops.GetStandby(patience_s=ASKING_S), 2 * ASKING_S)["losses"]
    except Unreachable:
        raise error_in_log() from None


def _stop() -> None:
    try:
        backend = own_coordinator()
    except NobodyListens:
        team = team_file.load()
        say("no coordinator is running here" + (f"; only {team['address']} can stop your team's" if team else ""))
        set_result({"coordinator": None, "was_running": False})
        return
    stop_coordinator(backend)
    set_result({"coordinator": None, "was_running": True})
    say("the coordinator has stopped; running work carries on")
    try:
        load(config_path())
    except GpuError as error:
        say(f"it will not start again until the config is put right: {error}")
