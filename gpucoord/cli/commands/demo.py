"""Try gpucoord on three nodes whose GPUs are simulated.

The coordinator, ssh and tmux are real, and they all run on this machine. On a
terminal you get a shell, in which a simulated team keeps the GPUs busy. Watch
it with `gpu top`, and see its last two months with `gpu report`. Without a
terminal, a short tour plays. The demo does not touch your own config, keys or
tmux, and it leaves nothing behind.

In that shell, `laptop` takes you to a laptop, whose project travels to the
nodes. node03 has its own disks. Both need Linux namespaces, and the demo leaves
them out on a machine that forbids those.

Examples:
  gpu demo
  gpu demo --tour
"""

import argparse
import os

from gpucoord.cli.interrupts import raise_on_interrupt
from gpucoord.demo import tour


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tour", action="store_true", help="Play the tour, even on a terminal.")
    parser.add_argument("--alone", action="store_true", help="Leave out the simulated team and its history.")


def run(args: argparse.Namespace) -> None:
    raise_on_interrupt()
    tour.play(interactive=os.isatty(0) and os.isatty(1) and not args.tour, with_team=not args.alone)
