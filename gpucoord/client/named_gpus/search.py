"""Finds where a job's code sets CUDA_VISIBLE_DEVICES. Only a file that mentions the variable is read closely."""

import os
from collections.abc import Mapping

from gpucoord.client.named_gpus import shell
from gpucoord.client.named_gpus.programs import Programs, is_python
from gpucoord.client.named_gpus.setting import VARIABLE, GpuSetting


def settings_in(script: str, directory: str | None, env: Mapping[str, str], name: str = "") -> list[GpuSetting]:
    """`script` is shell text. Without a `directory` on this machine, only that text is read."""
    commands = shell.what_runs(script)
    is_passed_on = shell.reads_variable(commands)  # as in `--gpu $CUDA_VISIBLE_DEVICES`
    found = list(shell.settings_in(commands, name))
    for path, text, is_imported in Programs(directory, env).reached_from(script) if directory else ():
        if not is_python(path, text):
            commands += "\n" + (its_commands := shell.what_runs(text))
            found += shell.settings_in(its_commands, os.path.relpath(path, directory))
        elif VARIABLE in text:
            from gpucoord.client.named_gpus import python  # Most jobs start without Python's parser.

            found += python.settings_in(text, os.path.relpath(path, directory), is_imported, commands)
    return [setting for setting in found if setting.numbers or not is_passed_on]
