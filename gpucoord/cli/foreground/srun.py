"""The `srun` shim outside a job: it waits for room, and then stays with the job as `gpu run` does."""

import os

from gpucoord.cli import verbs
from gpucoord.cli.foreground.follow import stay
from gpucoord.cli.foreground.keyboard import Keyboard
from gpucoord.cli.interrupts import raise_on_interrupt
from gpucoord.cli.notices import connect_and_tell
from gpucoord.cli.output.terminal import say
from gpucoord.cli.submit import requesting
from gpucoord.sbatch import submit, values
from gpucoord.sbatch.dependencies import lease_label
from gpucoord.sbatch.options import refusal
from gpucoord.sbatch.shims.srun import HELP, Line


def srun(words: list[str]) -> int:
    line = Line.read(words)
    settings = line.settings
    if "help" in settings:
        print(HELP)
        return 0
    if "jobid" in settings:
        return _enter(line)
    patience = settings.get("immediate")
    wait_s = None if patience is None else values.whole_number("immediate", patience) if patience else 0
    keyboard = Keyboard()
    keyboard.passes_ctrl_z = "pty" in settings
    raise_on_interrupt()
    with connect_and_tell(only_on_terminal=True) as backend:
        tell = (lambda _: None) if "quiet" in settings else say
        submission = submit.prepare(backend, line.as_script(), tell, keyboard.describe(), wait_s)
        return stay(requesting.submit(submission), submission, keyboard)


def _enter(line: Line) -> int:
    """Run one task in a lease that exists. Its size is fixed, so the options that would choose one are refused."""
    settings = line.settings
    for name, value in settings.items():
        is_one = name in ("ntasks", "nodes") and value == "1"
        if not (is_one or name in ("jobid", "overlap", "pty", "nodelist", "unbuffered", "quiet")):
            raise refusal(f"--{name} with --jobid", "the command runs once, with all that the job has. Leave it out")
    node = [f"--on={settings['nodelist']}"] if "nodelist" in settings else []
    module, parser = verbs.load("exec")
    return int(module.run(parser.read([*node, lease_label(settings["jobid"], os.environ), "--", *line.command])) or 0)
