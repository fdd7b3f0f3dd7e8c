"""Try gpucoord on three nodes whose GPUs are simulated.

The coordinator, ssh and tmux are real, and run on loopback. On a terminal you
get a shell to try things in; without one, a short tour plays. Your own config,
keys and tmux are not touched, and nothing is left behind. In the shell, a
simulated team keeps the GPUs busy in waves: watch that with `gpu top`.

Examples:
  gpu demo
  gpu demo --tour
"""

import argparse
import os

from gpucoord.cli.interrupts import raise_on_interrupt
from gpucoord.demo import show


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tour", action="store_true", help="play the tour, even on a terminal")
    parser.add_argument("--alone", action="store_true", help="without the simulated team")


def run(args: argparse.Namespace) -> None:
    raise_on_interrupt()
    show.play(interactive=os.isatty(0) and os.isatty(1) and not args.tour, with_team=not args.alone)
