"""Check machines, write the config, and start the coordinator here.

HOST is whatever ssh takes, and must log in without a password. NAME=HOST picks
another name, and `local` is this machine. A node needs sshd, tmux, Python 3.8+
and the NVIDIA driver; nothing is installed on it. Safe to run again.

Examples:
  gpu init node01 node02
  gpu init local big=me@gpu7.example.org
"""

import argparse

from gpucoord.cli.onboarding import config_in_force, enrol, read_host, running_coordinator
from gpucoord.cli.terminal import say
from gpucoord.client.startup import start_coordinator
from gpucoord.config.read import load, this_machine


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hosts", metavar="HOST", nargs="*", help="default: those in the config, or this machine")


def run(args: argparse.Namespace) -> None:
    specs = list(map(read_host, args.hosts))
    connection = running_coordinator()
    enrol(specs or load(config_in_force(connection)).nodes or [this_machine()], connection)
    with connection or start_coordinator() as connection:
        about = connection.call("status")["coordinator"]
    say(f"the coordinator is running as {about['address']} (pid {about['pid']})")
    say("next: `gpu status`, `gpu run -- python train.py`, or `gpu reserve` for a shell")
