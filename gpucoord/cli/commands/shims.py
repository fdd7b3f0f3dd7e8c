"""Write Slurm's commands into a folder, for programs that speak only Slurm.

The folder gets sbatch, srun, squeue, sacct, scancel, sinfo and scontrol. With
it on your PATH, submitit, Hydra's submitit_slurm launcher, dask-jobqueue and
your own scripts make ordinary leases. Each command's --help lists what it has.

No file of yours is overwritten. Where a real Slurm is on the PATH, the shims
pass each command on to it, unless they were written with --shadow.

Examples:
  gpu shims ~/.local/bin
  gpu shims .venv/bin
  gpu shims --remove ~/.local/bin
"""

import argparse
import importlib
import os
import shlex
import signal
import sys
from typing import NoReturn

from gpucoord.cli.output.terminal import say
from gpucoord.client.connect import connect, is_slurm_configured
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.strings import commas, printable
from gpucoord.sbatch.shims import install

PASSED_ON = "GPUCOORD_SHIM_PID"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpu shims [--shadow | --remove] DIR"
    parser.add_argument("words", metavar="DIR", nargs="*", help="Name the folder. It is made if it is missing.")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--shadow", action="store_true", help="Use gpucoord even where a real Slurm is installed.")
    choice.add_argument("--remove", action="store_true", help="Remove the shims from the folder, and nothing else.")
    parser.add_argument("--as", dest="command", choices=install.COMMANDS, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if args.command:
        return _run_shim(args.command, args.words, args.shadow)
    if len(args.words) != 1 or not args.words[0]:
        raise BadRequest("name one folder, as in `gpu shims ~/.local/bin`")
    folder = os.path.abspath(os.path.expanduser(args.words[0]))
    if args.remove:
        removed = install.remove(folder)
        say(f"removed {commas(removed)} from {folder}" if removed else f"{folder} has no shims")
        return 0
    if is_slurm_configured():
        raise BadRequest("your jobs go to a real Slurm, which needs no shims: use its commands, on its login node")
    install.write(folder, args.shadow)
    say(f"wrote {commas(install.COMMANDS)} to {folder}")
    if not (first := next(install.on_path("sbatch"), None)) or not install.is_shim(first):
        say(f'to use them, run this, and add it to your ~/.bashrc: export PATH={shlex.quote(folder)}:"$PATH"')
    return 0


def _run_shim(command: str, words: list[str], may_shadow: bool) -> int:
    """Errors have Slurm's form and its exit code, which is 1 for all of them."""
    try:
        # The job's own commands go first, as they would on the job's own PATH. They pass on what they do not know.
        if (own := install.program_of_job(command)) and os.environ.pop(PASSED_ON, None) != str(os.getpid()):
            os.environ.update({} if command == "srun" else {PASSED_ON: str(os.getpid())})
            _become(own, words)
        has_moved, may_shadow = is_slurm_configured(), may_shadow or bool(install.program_of_job("srun"))
        if (has_moved or not may_shadow) and (real := install.real_program(command)):
            _become(real, words)
        if has_moved:
            raise BadRequest(f"your jobs go to a real Slurm, and its {command} is not here: run this on its login node")
        return _answer(command, words)
    except GpuError as error:
        print(printable(f"{command}: error: {error}"), file=sys.stderr)
        return 1


def _become(program: str, words: list[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program, *words])


def _answer(command: str, words: list[str]) -> int:
    if command in ("sbatch", "srun") and words in (["-V"], ["--version"]):
        command = "sinfo"
    if command == "sbatch":
        from gpucoord.cli.commands.sbatch import sbatch

        return sbatch(words)
    if command == "srun":
        from gpucoord.cli.foreground.srun import srun

        return srun(words)
    module = importlib.import_module(f"gpucoord.sbatch.shims.{command}")
    args = module.options().read(words)
    if command == "scontrol":  # Some of its commands need no coordinator.
        return int(module.run(args))
    with connect() as backend:
        return int(module.run(args, backend))
