"""Starts a lease's shell, restores its owner's variables there, and takes its GPUs away when the lease has ended.

Our lines run after the user's start-up files, which could otherwise undo the lease.
"""

import contextlib
import os
import re
import shlex
import signal
import sys
from collections.abc import Mapping

from gpucoord.node_programs.common import files, host, procs
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.job_environment import OF_THE_MACHINE, OF_THE_TERMINAL, without_defaults
from gpucoord.node_programs.common.json_types import JobFile
from gpucoord.node_programs.jobs import command_check, inheritance
from gpucoord.node_programs.jobs.batch_environment import PROGRAMS
from gpucoord.node_programs.supervisor import shell_syntax
from gpucoord.node_programs.supervisor.child import Child
from gpucoord.node_programs.supervisor.shell_syntax import CSH, FISH, POSIX, exports, quote, syntax_of, unsets

SHELL_FLAG = re.compile(r"-\w+|--login")
PRINT_ENVIRONMENT = "--settle"  # makes the supervisor print what `restoring_commands` returns
USUAL_DATA_DIRS = "/usr/local/share:/usr/share"

BASH_LOGIN = """\
[ -r /etc/profile ] && . /etc/profile
for __gpu_file in ~/.bash_profile ~/.bash_login ~/.profile; do
    [ -r "$__gpu_file" ] && { . "$__gpu_file"; break; }
done
"""

OF_ONE_SHELL = r"TTY|_SESSION(_ID|_KEY)?$|SHELL$|^(PS\d|PWD|TERM|SHLVL|LINES|COLUMNS|ZDOTDIR)$|^(PROMPT|HIST)"
OF_AN_ACTIVATION = r"CONDA_(PREFIX|DEFAULT_ENV|PROMPT_MODIFIER|STACKED|SHLVL)|VIRTUAL_ENV"
START_UP_S = 10  # time for a window's own shell to run its start-up files and set its trap


def shell_command(run: Run, shell: str, env: dict[str, str], granted: dict[str, str], login: bool) -> list[str]:
    """Return the command that starts a lease's shell. Write its scripts to the run's folder, and update `env`.

    A start-up file may switch to another shell, as with `exec zsh`, so bash, zsh and fish are all prepared.
    """
    name, for_bash = os.path.basename(shell), _last_lines(run, granted, "bash")
    fish = _script(run, "last.fish", _last_lines(run, granted, "fish"))
    _prepare_zsh(run, env, _last_lines(run, granted, "zsh"), with_profile=login and name == "zsh")
    if name == "fish":
        _prepare_later_bash(run, env, for_bash)
        return [shell, *(["--login"] if login else []), "--init-command", f"source {quote(fish, FISH)}"]
    _prepare_later_fish(run, env, fish)
    if name == "bash":
        theirs = BASH_LOGIN if login else "[ -r ~/.bashrc ] && . ~/.bashrc\n"
        return [shell, "--rcfile", _script(run, "bashrc", theirs + for_bash), "-i"]
    _prepare_later_bash(run, env, for_bash)
    if name == "zsh":
        return [shell, "-i"]
    if syntax_of(shell) == CSH:
        _prepare_csh(run, env, _last_lines(run, granted, name), login)
        return [shell, "-i"]
    if name in ("sh", "dash", "ksh"):
        theirs = f". {shlex.quote(env['ENV'])}\n" if os.path.isfile(env.get("ENV", "")) else ""
        env["ENV"] = _script(run, "shrc", theirs + _last_lines(run, granted, name))
    return [shell, "-l"] if login else [shell]


def job_command(
    run: Run, command: list[str], directory: str, env: dict[str, str], granted: dict[str, str]
) -> list[str]:
    """Return the job's command. If it is a shell or a shell script, set the lease's GPUs after the start-up files."""
    path = command_check.find(command[0], directory, env)
    interpreter = command_check.interpreter(path) if path else []
    words = [*interpreter, path, *command[1:]] if path and interpreter else command
    name, syntax = os.path.basename(words[0]), syntax_of(words[0])
    grant = "; ".join(exports(without_defaults(granted), syntax))
    if PROGRAMS in granted and syntax == POSIX:  # With `#!/bin/bash -l`, /etc/profile sets a new PATH.
        grant += f'; PATH="${PROGRAMS}:$PATH"'
    flags = words[1 : next((at for at, word in enumerate(words) if at and word[:1] != "-"), len(words))]
    letters = "".join("l" if flag == "--login" else flag for flag in flags if SHELL_FLAG.fullmatch(flag))
    reads_profile = name in ("bash", "sh", "dash", "ksh") and bool(set(letters) & set("li"))
    if name == "zsh":
        _prepare_zsh(run, env, f"{grant}\n", with_profile=False)
    elif syntax == FISH:
        return [words[0], "--init-command", grant, *words[1:]]
    elif (reads_profile or syntax == CSH) and "c" in letters and words[len(flags) + 1 :]:
        return [words[0], *flags, f"{grant}; {words[len(flags) + 1]}", *words[len(flags) + 2 :]]
    elif name == "bash" and (reads_profile or env.get("BASH_ENV")):
        theirs = env.get("BASH_ENV")
        put_back = f'BASH_ENV={shlex.quote(theirs)}; . "$BASH_ENV"' if theirs else "unset BASH_ENV"
        env["BASH_ENV"] = _script(run, "bash_env", f"{put_back}\n{grant}\n")
    return command


def prepare_later_shells(run: Run, scripts: Run, env: dict[str, str], granted: dict[str, str]) -> None:
    """Update `env`, so that a shell which an editor starts later sets the lease's GPUs after its start-up files."""

    def last_lines(shell: str) -> str:
        grant = exports(without_defaults(granted), syntax_of(shell))
        return "\n".join([*grant, _following_line(run, granted, shell), ""])

    _prepare_later_bash(scripts, env, last_lines("bash"))
    _prepare_zsh(scripts, env, last_lines("zsh"), with_profile=False)
    _prepare_later_fish(scripts, env, _script(scripts, "last.fish", last_lines("fish")))


def _last_lines(run: Run, granted: dict[str, str], shell: str) -> str:
    """Return the lines that run after the start-up files. They read the job's variables, which may be secret, later."""
    syntax = syntax_of(shell)
    words = [sys.executable, *host.BARE_PYTHON, sys.argv[0], run.directory, PRINT_ENVIRONMENT, syntax]
    fetch = " ".join(quote(word, syntax) for word in words)
    restore = {POSIX: f'eval "$({fetch})"', FISH: f"{fetch} | source", CSH: f"{fetch} | source /dev/stdin"}[syntax]
    return "\n".join([restore, *exports(without_defaults(granted), syntax), _following_line(run, granted, shell), ""])


def _following_line(run: Run, granted: dict[str, str], shell: str) -> str:
    has_ended = ["-e", run.path("over")]
    return shell_syntax.on_lease_end(granted["GPU_LEASE_ID"], has_ended, run.path(files.GPU_SCRIPTS), shell)


def _prepare_zsh(run: Run, env: dict[str, str], last_lines: str, with_profile: bool) -> None:
    """zsh reads up to four files from $ZDOTDIR. Each of ours reads the user's, and the last one adds `last_lines`."""
    ours, theirs = shlex.quote(run.directory), env.get("ZDOTDIR")
    is_last = {".zshenv": "! -o login && ! -o interactive", ".zprofile": "-n ''", ".zshrc": "! -o login"}
    for name in (".zshenv", ".zprofile", ".zshrc", ".zlogin"):
        lines = [f"__gpu_zdotdir={shlex.quote(theirs or '')}"] if name == ".zshenv" else []
        lines.append("if [[ -n $__gpu_zdotdir ]]; then ZDOTDIR=$__gpu_zdotdir; else unset ZDOTDIR; fi")
        for file in [".zprofile", name] if with_profile and name == ".zshrc" else [name]:
            lines.append(f'if [[ -r ${{ZDOTDIR:-$HOME}}/{file} ]]; then . "${{ZDOTDIR:-$HOME}}/{file}"; fi')
        go_on = f"__gpu_zdotdir=${{ZDOTDIR-}}; ZDOTDIR={ours}"
        lines.append(f"if [[ {is_last.get(name, '-o login')} ]]; then\n{last_lines}else {go_on}; fi\n")
        _script(run, name, "\n".join(lines))
    env["ZDOTDIR"] = run.directory


def _prepare_later_fish(run: Run, env: dict[str, str], last_lines_path: str) -> None:
    """fish reads vendor files before the user's files, so our file waits for the first prompt."""
    os.makedirs(run.path("fish/vendor_conf.d"), exist_ok=True)
    body = f"functions -e __gpu_begin; source {quote(last_lines_path, FISH)}"
    _script(run, "fish/vendor_conf.d/gpu.fish", f"function __gpu_begin --on-event fish_prompt; {body}; end\n")
    env["XDG_DATA_DIRS"] = f"{env.get('XDG_DATA_DIRS') or USUAL_DATA_DIRS}:{run.directory}"


def _prepare_later_bash(run: Run, env: dict[str, str], last_lines: str) -> None:
    """Run the lines at bash's first prompt. The function that then replaces them keeps $? for the user's prompt."""
    call = f". {shlex.quote(run.path('last.bash'))}"
    once = f"__gpu_pass() {{ return; }}; __gpu_call={shlex.quote(call)}; export -n PROMPT_COMMAND\n"
    _script(run, "last.bash", once + 'PROMPT_COMMAND=${PROMPT_COMMAND//"$__gpu_call"/__gpu_pass}\n' + last_lines)
    env["PROMPT_COMMAND"] = call


def _prepare_csh(run: Run, env: dict[str, str], last_lines: str, login: bool) -> None:
    """csh reads a start-up file only from its home, so it starts with the run's folder as its home."""
    home = env.get("HOME") or os.path.expanduser("~")
    theirs = [path for path in (f"{home}/.tcshrc", f"{home}/.cshrc") if os.path.isfile(path)][:1]
    theirs += [path for path in ("/etc/csh.login", f"{home}/.login") if login and os.path.isfile(path)]
    lines = [f"set home = {quote(home, CSH)}", *(f"source {quote(path, CSH)}" for path in theirs), last_lines]
    _script(run, ".cshrc", "\n".join(lines))
    env["HOME"] = run.directory


def _script(run: Run, name: str, text: str) -> str:
    files.write(run.path(name), text)
    return run.path(name)


def restoring_commands(run: Run, syntax: str) -> list[str]:
    """Return the commands that restore the owner's variables in the shell that started this process.

    The start-up files have already run in the owner's shell. What the owner typed there afterwards, such as `conda
    activate vision`, must override them here too.
    """
    lease = run.lease()
    job = files.read_job(lease.get("job", "")) or {}
    if "env" in job:
        job["env"] = inheritance.environment(job, lease)
    now = procs.environment(os.getpid())
    wanted = _restored(now, job, run.directory)
    changed = {name: value for name, value in wanted.items() if now.get(name) != value}
    commands = [*unsets(now.keys() - wanted.keys(), syntax), *exports(changed, syntax)]
    before, after = (shlex.quote(env.get("CONDA_PROMPT_MODIFIER", "")) for env in (now, wanted))
    if syntax == POSIX and before != after:
        commands.append(f'PS1={after}"${{PS1#{before}}}"')
    return commands


def _restored(now: Mapping[str, str], job: JobFile, run_directory: str) -> dict[str, str]:
    """Return the variables that the shell should have. Start-up files may add to the owner's, but not replace them."""
    owners = job.get("env", {})
    result = _without_ours(now, owners, run_directory)
    given = {name: owners[name] for name in job.get("given", ()) if name in owners}
    if job.get("login"):  # the job has the node's environment, because its owner's shell is on another machine
        return dict(result, **given)
    activated = [now[name] + "/bin" for name in ("CONDA_PREFIX", "VIRTUAL_ENV") if name in now]
    has_chosen = any(re.match(OF_AN_ACTIVATION, name) for name in owners)
    if has_chosen:
        result = {name: value for name, value in result.items() if not re.match(OF_AN_ACTIVATION, name)}
    for name, value in owners.items():
        is_theirs = name not in (*OF_THE_MACHINE, *OF_THE_TERMINAL) and not re.search(OF_ONE_SHELL, name)
        if is_theirs and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            is_list = name.endswith("PATH") and (name == "PATH" or ":" in result.get(name, ""))
            result[name] = _merged(value, result.get(name, ""), activated, has_chosen) if is_list else value
    return dict(result, **given)


def _merged(owners: str, now: str, activated: list[str], has_chosen: bool) -> str:
    """Put the owner's folders first. An environment that start-up files activate counts only if the owner has none."""
    added = [folder for folder in dict.fromkeys(now.split(":")) if folder and folder not in owners.split(":")]
    first = [folder for folder in added if folder in activated and not has_chosen]
    return ":".join([*first, owners, *(folder for folder in added if folder not in activated)])


def _without_ours(now: Mapping[str, str], owners: Mapping[str, str], run_directory: str) -> dict[str, str]:
    """Undo our changes to the variables that made the shell run our lines."""
    result = dict(now)
    for name in ("ZDOTDIR", "ENV", "PROMPT_COMMAND"):
        if run_directory in now.get(name, ""):
            del result[name]
            if name in owners:
                result[name] = owners[name]
    if run_directory in now.get("XDG_DATA_DIRS", ""):
        result["XDG_DATA_DIRS"] = now["XDG_DATA_DIRS"].replace(f":{run_directory}", "")
        if result["XDG_DATA_DIRS"] == USUAL_DATA_DIRS:
            del result["XDG_DATA_DIRS"]
    return result


def signal_shells(child: Child) -> None:
    procs.send_signal([stat for stat in child.work() if stat.pid == child.pid or stat.is_shell], signal.SIGURG)


def close_shell_without_trap(child: Child) -> str | None:
    """Close a shell that was started by hand, and return its name. Leave it alone if it still runs anything.

    Such a shell has no trap, so the next command that is typed there would still get the GPUs.
    """
    with contextlib.suppress(OSError):
        shell = procs.Stat(os.tcgetpgrp(child.terminal))
        is_first = shell.pid == child.pid
        has_alias = is_first and syntax_of(shell.name) == syntax_of(child.program) == CSH
        if shell.catches(signal.SIGURG) or has_alias or (is_first and shell.age_s < START_UP_S):
            return None
        is_shell = shell.is_interactive_shell or (is_first and shell.name == os.path.basename(child.program))
        if is_shell and procs.environment(shell.pid).get("CUDA_VISIBLE_DEVICES") and not procs.descendants(shell.pid):
            os.kill(shell.pid, signal.SIGHUP)
            return shell.name
    return None
