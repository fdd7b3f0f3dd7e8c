"""Run the coordinator, or stop it.

Running work does not need it. While it is down nothing new starts, and when it
returns it catches up with what happened.

Examples:
  gpu serve -d
  gpu serve --stop
"""

import argparse
import time

from gpucoord.cli.terminal import say
from gpucoord.client.connection import Connection, NobodyListens
from gpucoord.client.startup import start_coordinator
from gpucoord.config.paths import config_path
from gpucoord.config.read import load
from gpucoord.model.errors import GpuError
from gpucoord.nodes.payload import procs

STOP_S = 15


def configure(parser: argparse.ArgumentParser) -> None:
    how = parser.add_mutually_exclusive_group()
    how.add_argument("-d", "--detach", action="store_true", help="in the background")
    how.add_argument("--stop", action="store_true", help="stop the one that is running")
    parser.add_argument("--take-over", action="store_true", help="use a ledger that belonged to another host")


def run(args: argparse.Namespace) -> None:
    if args.stop:
        _stop()
    elif args.detach:
        _start(args.take_over)
    else:
        from gpucoord.coordinator.daemon import serve  # loads asyncssh and sqlite-utils

        serve(args.take_over)


def _start(take_over: bool) -> None:
    try:
        connection, news = Connection(), "was already running"
    except NobodyListens:
        load(config_path())
        connection, news = start_coordinator(take_over), "is running"
    with connection:
        about = connection.call("status")["coordinator"]
    say(f"the coordinator {news} as {about['address']} (pid {about['pid']})")


def _stop() -> None:
    try:
        connection = Connection()
    except NobodyListens:
        say("no coordinator is running here")
        return
    with connection:
        connection.require_same_machine()
        process = connection.call("shutdown")
    deadline = time.monotonic() + STOP_S
    while procs.is_alive(process):
        if time.monotonic() > deadline:
            raise GpuError(f"the coordinator has not stopped. It is safe to `kill -9 {process.split(':')[1]}`")
        time.sleep(0.02)
    say("the coordinator has stopped; running work carries on")
    try:
        load(config_path())
    except GpuError as error:
        say(f"it will not start again until the config is put right: {error}")
