"""Run a command inside a lease that you hold, from any machine.

The command gets the lease's GPUs, directory and environment, and your input,
output and terminal. `gpu exec` exits with the command's exit code. The command
is stopped when the lease ends. Without a command, you get a shell.

No shell reads the arguments. For a pipe or a variable, use sh -c '...'.

Examples:
  gpu exec 12 -- python -m pdb train.py
  gpu exec 12 -- nvidia-smi
  gpu exec 12 --on node02 -- py-spy dump --pid 4242
  gpu exec 12
"""

import argparse
import os
import re

from gpucoord.cli.foreground.entered import run_inside
from gpucoord.cli.lookup.entry_lookup import lease_to_enter
from gpucoord.cli.lookup.lease_ids import lease_id
from gpucoord.cli.verbs import load
from gpucoord.common.errors import BadRequest

USAGE = "gpu exec {} -- COMMAND"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpu exec [ID] [--on NODE] [-- COMMAND [ARGUMENT ...]]"
    parser.add_argument("--on", metavar="NODE", help="Run on this node of the lease, and not on its first.")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    words, chosen, on = args.words, None, args.on
    if words and words[0] != "--":
        chosen = lease_id(words[0])
        if not re.fullmatch(r"[0-9]+([._][0-9]+)?", chosen):
            raise BadRequest(
                f"{words[0]!r} is not a lease's id: write the command after --, as in `{USAGE.format(12)}`"
            )
        later = load("exec")[1].read(words[1:])  # argparse leaves the flags that follow the id among the words
        words, on = later.words, later.on or on
    command = words[1:] if words[:1] == ["--"] else words
    if command[:1] == [""] or not (command or (not words and os.isatty(0) and os.isatty(1))):
        raise BadRequest(f"there is no command to run: write it after --, as in `{USAGE.format(chosen or 12)}`")
    with lease_to_enter(chosen, on, USAGE) as lease:
        return run_inside(lease, command)
