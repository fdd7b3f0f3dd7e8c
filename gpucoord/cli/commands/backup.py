"""Copy the live ledger to a file, on the coordinator's machine.

To restore it: stop the coordinator, delete the ledger with its -wal and -shm
files, put the copy in its place, and start the coordinator.

Examples:
  gpu backup ledger-$(date +%F).db
"""

import argparse
import os

from gpucoord.cli.inbox import connect_and_tell
from gpucoord.cli.terminal import say
from gpucoord.client.connection import refuse_on_slurm


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="where to write the copy")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def run(args: argparse.Namespace) -> None:
    refuse_on_slurm("backup")
    path = os.path.abspath(args.file)
    with connect_and_tell() as connection:
        connection.require_same_machine()
        connection.call("backup", None, path=path, overwrite=args.force)
    say(f"wrote {path}")
