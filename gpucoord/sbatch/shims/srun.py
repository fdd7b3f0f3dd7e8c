"""`srun` outside a job. It becomes a batch job whose only command is the job's own `srun`, on the caller's streams."""

import os
from typing import NamedTuple

from gpucoord.common.errors import BadRequest
from gpucoord.node_programs.steps.command_line import by_name
from gpucoord.sbatch import options
from gpucoord.sbatch.options import Settings
from gpucoord.sbatch.script import Script
from gpucoord.sbatch.shims.install import SHELL

HELP = """\
usage: srun [OPTIONS] COMMAND [ARGUMENT ...]

Take GPUs, run the command's tasks there in the foreground, and exit with their
exit code. This is gpucoord's srun. It has the options of `gpu sbatch --help`
for GPUs, tasks, size and order, and these:
  --pty             Run one task on a terminal, as in `srun -G 1 --pty bash`.
  -I, --immediate   Do not wait for room.
  --jobid=ID        Run the command inside a lease that you hold.
  -l, -u, -K, -o, -e, -i, -W, --mpi, --cpu-bind, --exact and --overlap go to the tasks."""
ONLY_FOR_SBATCH = ("array", "ignore-pbs", "no-requeue", "parsable", "requeue", "test-only", "wait", "wrap", "json")
FOR_THE_STEP = "l/label u/unbuffered K/kill-on-bad-exit? W/wait= mpi= cpu-bind= cpu_bind= exact overlap E/preserve-env"
OWN = "pty I/immediate? jobid="
OPTIONS = {name: option for name, option in options.OPTIONS.items() if name not in ONLY_FOR_SBATCH}
OPTIONS |= by_name([*FOR_THE_STEP.split(), *OWN.split()])
STEP_OPTIONS = (
    *by_name(FOR_THE_STEP.split()),
    "input",
    "output",
    "error",
    "open-mode",
    "gpu-bind",
    "distribution",
)
AS_STEP = f'#!{SHELL}\nexec srun "$@"\n'
# As in Slurm, the shell of --pty has the whole job, and can start steps in it.
ON_TERMINAL = f'#!{SHELL}\nexec "$@"\n'


class Line(NamedTuple):
    settings: Settings
    command: list[str]

    @classmethod
    def read(cls, words: list[str]) -> "Line":
        settings, command = options.read_words(words, OPTIONS, "srun")
        if not command and "help" not in settings:
            raise BadRequest("No command given to execute. For a shell, use `srun --pty bash`")
        return cls(settings, command)

    def as_script(self) -> Script:
        own = (*STEP_OPTIONS, *by_name(OWN.split()))
        for_job = {name: value for name, value in self.settings.items() if name not in own}
        settings = options.combine(for_job, {"output": os.devnull, "no-requeue": ""})
        name = os.path.basename(self.command[0])
        if "pty" in self.settings:
            return Script(ON_TERMINAL, ["srun", *self.command], name, settings, None)
        passed = [(key, value) for key, value in self.settings.items() if key in (*STEP_OPTIONS, "cpus-per-task")]
        flags = [f"--{key}={value}" if value else f"--{key}" for key, value in passed]
        return Script(AS_STEP, ["srun", *flags, *self.command], name, settings, None)
