"""Reading a batch script and its options: the command line wins over SBATCH_* variables, and those over #SBATCH."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import excerpt
from gpucoord.sbatch import options
from gpucoord.sbatch.header import AN_OPTION, header_of
from gpucoord.sbatch.options import Settings

LARGEST_SCRIPT = 4 * 2**20  # as Slurm's default
DIRECTIVE = re.compile(r"#(?:SBATCH|SLURM)(.*)")
# The options that a variable SBATCH_NAME sets, and then those whose variable has another name.
BY_OWN_NAME = """
account constraint container cpus-per-gpu clusters distribution error exclusive export gpu-bind gpus gpus-per-node
gpus-per-socket gpus-per-task gres ignore-pbs input job-name mem-per-cpu mem-per-gpu no-requeue open-mode output
overcommit partition qos requeue reservation signal wait
"""
VARIABLES = {f"SBATCH_{name.upper().replace('-', '_')}": name for name in BY_OWN_NAME.split()}
VARIABLES |= {"SBATCH_ARRAY_INX": "array", "SBATCH_MEM_PER_NODE": "mem", "SBATCH_TIMELIMIT": "time"}


class Script(NamedTuple):
    text: str
    command: list[str]  # its name and its arguments
    default_name: str  # for the job
    settings: Settings
    unread_line: int | None  # the first #SBATCH line that stands after a command, where Slurm does not read it


def read(words: Sequence[str], env: Mapping[str, str]) -> Script:
    """Read the script that the words of an `sbatch` command name. Without a name, it is on standard input."""
    typed, command = options.read_words(words)
    if "wrap" in typed:
        if command:
            raise BadRequest(
                f"--wrap takes one word, and {excerpt(command[0])!r} follows it: put the command in quotes"
            )
        text = f"#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{typed['wrap']}\n"
        return Script(text, [typed["wrap"] or "wrap"], "wrap", options.combine(_from_variables(env), typed), None)
    name = command[0] if command else "the script"
    text = _text_of(command[0] if command else None)
    _check(text, name)
    written, unread_line = directives(text, name)
    settings = options.combine(written, _from_variables(env), typed)
    if "ignore-pbs" not in settings and (other := re.search(r"(?m)^#(PBS|BSUB)\s+-", header_of(text))):
        raise options.refusal(f"#{other[1]}", "write those lines as #SBATCH lines, or skip them with --ignore-pbs")
    return Script(
        text, command or ["sbatch"], os.path.basename(command[0]) if command else "sbatch", settings, unread_line
    )


def _text_of(path: str | None) -> str:
    if path is None and sys.stdin.isatty():
        raise BadRequest("there is no script: name one, as in `gpu sbatch job.sh`, or use --wrap 'COMMAND'")
    try:
        with open(0 if path is None else path, "rb", closefd=path is not None) as file:
            content = file.read(LARGEST_SCRIPT + 1)
    except OSError as error:
        raise BadRequest(f"cannot read the script {path}: {error.strerror}. Check its name") from None
    if len(content) > LARGEST_SCRIPT:
        raise BadRequest("a script may have at most 4M: keep its data in a file of its own")
    return content.decode("utf-8", "surrogateescape")


def _check(text: str, name: str) -> None:
    if not text.strip():
        raise BadRequest(f"{name} is empty: write #!/bin/bash and your commands in it")
    if text.startswith("\ufeff"):
        raise BadRequest(f"{name} begins with a byte order mark, which hides its #! line: save it as UTF-8 without one")
    if not text.startswith("#!"):
        raise BadRequest(f"{name} is not a batch script: its first line must name its interpreter, as in #!/bin/bash")
    if "\0" in text:
        raise BadRequest(f"{name} has a NUL byte, which a script must not have: remove it")
    if "\r\n" in text:
        raise BadRequest(f"{name} has DOS line ends (CR LF): convert it with `sed -i 's/\\r$//' {shlex.quote(name)}`")
    if "\r" in text.partition("\n")[0]:
        raise BadRequest(f"{name} has only CR as line ends: convert it with `sed -i 's/\\r/\\n/g' {shlex.quote(name)}`")


def directives(text: str, name: str) -> tuple[Settings, int | None]:
    """Return the options of the #SBATCH lines, and the number of the first such line that comes too late."""
    header, words = header_of(text), []
    for number, line in enumerate(header.split("\n"), start=1):
        if found := DIRECTIVE.match(line):
            words += _words_of(found[1], f"line {number} of {name}")
    if {"hetjob", "packjob"} & {word.lower() for word in words}:
        raise options.refusal("hetjob", "all nodes of a job get the same. Submit each part as a job of its own")
    settings, rest = options.read_words(words)
    if rest and rest[0][0] in "\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}":
        raise BadRequest(f"{excerpt(rest[0])!r} in an #SBATCH line of {name} begins with a long dash: type -- instead")
    if rest:
        raise BadRequest(
            f"{excerpt(rest[0])!r} in an #SBATCH line of {name} belongs to no option: "
            "write --option=value without spaces, and put quotes around a value that has some"
        )
    settings.pop("wrap", None)
    late = re.search(AN_OPTION, text[len(header) :])
    is_for_inner_job = late and "<<" in text[len(header) : len(header) + late.start()]
    return settings, text.count("\n", 0, len(header) + late.start()) + 1 if late and not is_for_inner_job else None


def _words_of(line: str, where: str) -> list[str]:
    """Split as Slurm does. Unlike in a shell, a backslash works in any quotes, and # starts a comment inside a word."""
    words: list[str] = []
    word, quote, is_escaped = "", "", False
    for character in line:
        if is_escaped:
            word, is_escaped = word + character, False
        elif character == "\\":
            is_escaped = True
        elif quote:
            word, quote = (word, "") if character == quote else (word + character, quote)
        elif character in "\"'":
            quote = character
        elif character == "#":
            break
        elif character in " \t\r\f\v":
            words, word = [*words, word], ""
        else:
            word += character
    if quote:
        raise BadRequest(f"{where} opens a quote {quote} and does not close it: close it")
    return list(filter(None, [*words, word]))


def _from_variables(env: Mapping[str, str]) -> Settings:
    settings = {}
    for variable, name in VARIABLES.items():
        value = env.get(variable)
        if value is not None and options.OPTIONS[name].takes_value:
            settings[name] = value
        elif value is not None and re.fullmatch(r"(?i)|yes|0*[1-9][0-9]*", value):
            settings[name] = ""
    return settings
