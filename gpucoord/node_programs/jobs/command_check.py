"""Checks whether a command can run, and finds its interpreter."""

import codecs
import itertools
import os
import shlex

FIRST_BYTES = 256  # Linux reads only this much of a #! line
SHELLS_WITHOUT_DOS_LINES = ("sh", "bash", "dash", "ksh", "zsh")


def find(program: str, directory: str, env: dict[str, str]) -> str | None:
    folders = [""] if "/" in program else os.get_exec_path(env)
    paths = (os.path.join(directory, folder, program) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def interpreter(path: str) -> list[str]:
    """Return the words of the file's #! line without `env` and its flags, or [] if there is no such line."""
    line = _first_line(path)
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    if words and os.path.basename(words[0]) == "env":
        return list(itertools.dropwhile(lambda word: word.startswith("-"), words[1:]))
    return words


def problem(command: list[str], directory: str, env: dict[str, str]) -> str | None:
    """Return why the command cannot run and how to fix that, or None."""
    program = command[0]
    path = find(program, directory, env)
    if path is None:
        return _why_not_found(program, os.path.join(directory, program))
    if os.path.basename(program) in SHELLS_WITHOUT_DOS_LINES and command[1:]:
        script = os.path.join(directory, command[1])
        if os.path.isfile(script) and b"\r" in _first_line(script):
            return _dos_lines(command[1])
    return _script_problem(program, path, directory, env)


def _why_not_found(program: str, beside: str) -> str:
    if os.path.isfile(beside):
        if os.access(beside, os.X_OK):
            return f"{program} is not on the PATH: write ./{program}"
        return f"{program} is not executable: put its interpreter before it, or `chmod +x` it"
    if program.startswith("CUDA_VISIBLE_DEVICES="):
        return "the lease sets CUDA_VISIBLE_DEVICES: leave that out of the command. To choose GPUs, use --gpu-ids"
    if "=" in program.partition(" ")[0]:
        return "the command starts with a variable: set that with --env NAME=VALUE"
    if " " in program:
        return f"there is no command {program!r}: give its words separately, or use `bash -c '...'`"
    return f"there is no command {program!r}: check its spelling and your PATH"


def _script_problem(name: str, path: str, directory: str, env: dict[str, str]) -> str | None:
    line = _first_line(path)
    if line.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return f"{name} begins with a byte order mark, which hides its #! line: save it as UTF-8 without one"
    if b"\r" in line and b"\0" not in line:
        return _dos_lines(name)
    words = os.fsdecode(line[2:]).split(None, 1) if line.startswith(b"#!") else []
    if not words:
        return None
    fix = "correct that line, or put the interpreter before the script"
    # Linux does not search the PATH for an interpreter.
    if not find(os.path.join(".", words[0]), directory, env):
        return f"the #! line of {name} names {words[0]}, and there is no such program: {fix}"
    argument = "".join(words[1:]).strip()
    if os.path.basename(words[0]) != "env" or not argument:
        return None
    if len(argument.split()) > 1 and not argument.startswith("-"):
        return f"the #! line of {name} gives env several words, which it takes for one: write `env -S {argument}`"
    wanted = interpreter(path)[:1] if argument.split()[0] == "-S" or not argument.startswith("-") else []
    if wanted and not set(wanted[0]) & set("=$'\"") and not find(wanted[0], directory, env):
        return f"the #! line of {name} names {wanted[0]}, which is not on the PATH: {fix}"
    return None


def _dos_lines(name: str) -> str:
    convert = f"sed -i 's/\\r$//; s/\\r/\\n/g' {shlex.quote(name)}"  # the second rule is for a CR without an LF
    return f"{name} has DOS line ends (CR LF), which Linux cannot run: convert it with `{convert}`"


def _first_line(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(FIRST_BYTES).partition(b"\n")[0]
    except OSError:  # a program may be executable without being readable
        return b""
