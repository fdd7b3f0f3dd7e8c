"""Puts `srun`, `scontrol` and `scancel` on a batch job's PATH. Their code is in the installed supervisor."""

import os
import shlex
import sys

from gpucoord.node_programs.common import files, host
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.real_slurm import SHIM_MARK
from gpucoord.node_programs.jobs.batch_environment import OTHER_NODE, PROGRAMS

RUN_AS = "--as"
USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"
LONGEST_FIRST_LINE = 127  # in Linux before 5.1


def install(run: Run, env: dict[str, str], granted: dict[str, str]) -> list[str]:
    """Write the programs, and add to the variables. Return the command for a node that does not run the script."""
    folder, supervisor = run.path("bin"), os.path.abspath(sys.argv[0])
    files.make_private_dir(folder)
    for name in ("srun", "scontrol", "scancel"):
        files.write(os.path.join(folder, name), _script([supervisor, run.directory, RUN_AS, name]), mode=0o700)
    env[PROGRAMS] = granted[PROGRAMS] = folder
    env["PATH"] = f"{folder}:{env.get('PATH', USUAL_PATH)}"
    return [sys.executable, *host.BARE_PYTHON, supervisor, run.directory, RUN_AS, OTHER_NODE]


def _script(words: list[str]) -> str:
    """Python is started directly if it can be, because dash would drop the functions that the script has exported."""
    first_line = f"#!{sys.executable} -ISXutf8"
    if len(os.fsencode(first_line)) > LONGEST_FIRST_LINE or len(first_line.split()) != 2:
        return f'#!/bin/sh\n{SHIM_MARK}\nexec {shlex.join([sys.executable, *host.BARE_PYTHON, *words])} "$@"\n'
    return f"{first_line}\n{SHIM_MARK}\nimport sys\nsys.argv[:1] = {words!a}\nexec(open(sys.argv[0], 'rb').read())\n"
