"""Starting a user's shell so that the lease's variables come after their start-up files, and go when it ends.

The shell drops its GPUs on SIGURG. A trap runs before the next command, where a prompt hook would run after it,
and a shell that has set no trap ignores this signal.
"""

from __future__ import annotations

import os
import shlex

from . import files
from .files import Run

WITHOUT_GPUS = {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "none"}
BASH_LOGIN = """\
[ -r /etc/profile ] && . /etc/profile
for __gpu_file in ~/.bash_profile ~/.bash_login ~/.profile; do
    [ -r "$__gpu_file" ] && { . "$__gpu_file"; break; }
done
"""


def shell_command(run: Run, shell: str, env: dict[str, str], variables: dict[str, str], login: bool) -> list[str]:
    """The command that starts `shell`. What it needs is written to the run's folder, and added to `env`."""
    lease = variables["GPU_LEASE_ID"]
    grant = _exports(variables)
    notice = f"echo; echo 'gpu: lease {lease} has ended, so this shell sees no GPU. For another: gpu reserve'"
    lapse = f"{_exports(WITHOUT_GPUS)}; {notice}"
    over = shlex.quote(run.path("over"))
    posix = f"{grant}\ntrap {shlex.quote(lapse + '; unset GPU_LEASE_ID; trap - URG')} URG\n"
    posix += f"if [ -e {over} ]; then kill -URG $$; fi\n"
    name = os.path.basename(shell)

    if name == "bash":
        theirs = BASH_LOGIN if login else "[ -r ~/.bashrc ] && . ~/.bashrc\n"
        return [shell, "--rcfile", _script(run, "bashrc", theirs + posix), "-i"]
    if name == "zsh":
        ours, theirs = shlex.quote(run.directory), shlex.quote(env.get("ZDOTDIR") or os.path.expanduser("~"))
        source = '[ -r "$ZDOTDIR/{0}" ] && . "$ZDOTDIR/{0}"\n'.format
        profile = source(".zprofile") if login else ""
        _script(run, ".zshenv", f"ZDOTDIR={theirs}\n{source('.zshenv')}__gpu_zdotdir=$ZDOTDIR\nZDOTDIR={ours}\n")
        _script(run, ".zshrc", f"ZDOTDIR=$__gpu_zdotdir\n{profile}{source('.zshrc')}{posix}")
        env["ZDOTDIR"] = run.directory
        return [shell, "-i"]
    if name == "fish":
        hook = f"function __gpu_lapse --on-signal URG; {lapse}; set -e GPU_LEASE_ID; functions -e __gpu_lapse; end"
        return [shell, *["--login"] * login, "--init-command", f"{grant}; {hook}; test -e {over}; and __gpu_lapse"]
    if name in ("sh", "dash", "ksh"):
        theirs = f". {shlex.quote(env['ENV'])}\n" if os.path.isfile(env.get("ENV", "")) else ""
        env["ENV"] = _script(run, "shrc", theirs + posix)
    return [shell, *["-l"] * login]


def _exports(variables: dict[str, str]) -> str:
    return "export " + " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def _script(run: Run, name: str, text: str) -> str:
    files.write(run.path(name), text)
    return run.path(name)
