"""Decides which braces in a command are gpucoord's to fill in, and finds mistakes before anything is queued.

With --param, every `{name}` is a placeholder. Without it, braces are often awk's, jq's or Python's, and stay as typed.
"""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from gpucoord.client.submit.param_values import NAME
from gpucoord.common.errors import BadRequest
from gpucoord.common.records import record
from gpucoord.common.strings import commas, excerpt
from gpucoord.node_programs.common.procs import SHELLS
from gpucoord.node_programs.jobs import ports as node_ports
from gpucoord.node_programs.jobs.sweep_grid import IDENTIFIER, pattern_for, spellings, variable_of

OF_A_MEMBER = {"id": "GPU_LEASE_ID", "index": "GPU_ARRAY_INDEX"}
LONE_PLACEHOLDER = rf"(?a)(?:(\+{{0,2}}[\w./@-]+)=)?\{{({NAME})\}}"
INERT = r"(?a)[\w.+:/@%=-]+"  # text that means nothing special to a shell, quoted or not
PLAIN = r"(?:[\w.,+:/@%=~-]|\$?\{[\w.:%-]+\}|\{\{\w+\}\}|\$\w)+"  # a path or a setting, and not code
QUOTED = r"""(?s)\\.|'[^']*'|"(?:\\.|[^"\\])*"|<<.*"""  # A here-document counts as quoted.
TAKE_A_SCRIPT = (*SHELLS, "ash", "mksh", "yash", "su", "runuser", "script", "flock")
RUN_A_SHELL = ("ssh", "eval", "watch")

Place = int | str  # an argument's position, or the name of a variable from -e


@record
class Placeholders:
    places: dict[str, list[Place]]  # where the node fills in each of {id}, {index} and the ports
    remarks: list[str]


def read_placeholders(
    command: list[str],
    env: Mapping[str, str],
    params: Mapping[str, list[str]],
    is_sweep: bool,
    ports: Sequence[int] = (),
    image: str = "",
) -> Placeholders:
    if not (params or ports or any("{" in word for word in (*command, *env.values()))):
        return Placeholders({}, [])
    of_ports = {node_ports.name_of(position): port for position, port in enumerate(ports)}
    variables = (OF_A_MEMBER if is_sweep else {}) | {name: f"GPU_{name.upper()}" for name in of_ports}
    variables = {name: variable for name, variable in variables.items() if name not in spellings(params)}
    words: dict[Place, str] = {**dict(enumerate(command)), **env}  # type: ignore[dict-item]
    _check_lone_placeholders(command, [*spellings(params), *variables], bool(params))
    if params:
        _check_params(command, words | {"--image": image}, params, variables)
    found = Placeholders({}, [])
    for name, variable in variables.items():
        is_automatic = of_ports.get(name) == node_ports.AUTO
        places = [place for place, word in words.items() if _count(name, word) or f"{{{{{name}}}}}" in word]
        ours = [at for at in places if params or is_automatic or _is_ours(name, variable, command, at, words[at])]
        if ours:
            found.places[name] = ours
        if any(_count(name, words[place]) for place in places if place not in ours):
            found.remarks.append(f"{{{name}}} stays as typed inside quotes or code. There, read ${variable} instead")
        if is_automatic and not ours and not any(variable in word for word in words.values()):
            found.remarks.append(f"the command has no {{{name}}}, so its server must take its port from ${variable}")
    if not is_sweep and any(_count("id", word) and re.fullmatch(PLAIN, word) for word in command):
        found.remarks.append("{id} stays as typed, because this is not a sweep. A job's id is in $GPU_LEASE_ID")
    if is_sweep and not params:
        paths = " ".join(word for word in command if re.fullmatch(PLAIN, word))
        for name in dict.fromkeys(re.findall(r"(?i)(?<![${])\{(id|idx|index|i)\}", paths)):
            if name not in variables:
                found.remarks.append(f"{{{name}}} stays as typed in every member. Write {{id}} or {{index}}")
    return found


def _count(name: str, text: str) -> int:
    return sum(match[2] == name for match in pattern_for(()).finditer(text))


def _is_ours(name: str, variable: str, command: list[str], place: Place, word: str) -> bool:
    """Return whether the word has the placeholder in a path or a setting, and not in some program's code."""
    if isinstance(place, int) and ("-I", f"{{{name}}}") in pairwise(command):  # xargs, or parallel, fills it in
        return False
    if re.fullmatch(PLAIN, word):
        return True
    if isinstance(place, str) or not _is_read_by_a_shell(command, place) or f"-I {{{name}}}" in word:
        return False
    # In a script, "out/{id}" is a path. But '{id}' may be for jq, and "print(f'{id}')" is for Python.
    in_code = [text for text in re.findall(QUOTED, word) if not _is_quoted_path(text)]
    theirs = sum(_count(name, text) for text in in_code)
    if 0 < theirs < _count(name, word):
        raise BadRequest(
            f"the script has {{{name}}} both inside and outside quotes, so it is not clear which to fill in: "
            f'write "${variable}" where the value goes'
        )
    return _count(name, word) > theirs


def _is_quoted_path(text: str) -> bool:
    return text[0] in "'\"" and bool(re.fullmatch(PLAIN, text[1:-1])) and not re.fullmatch(r"\{\w+\}", text[1:-1])


def _check_lone_placeholders(command: list[str], known: list[str], has_params: bool) -> None:
    """Refuse an argument that is just a placeholder with no value, because its flag was probably forgotten."""
    for before, word in pairwise(["", *command]):
        if not (match := re.fullmatch(LONE_PLACEHOLDER, word)):
            continue
        if before == "-I":  # xargs, or parallel, fills it in
            return
        key, name = match.groups()
        # Format strings have {a.b} too, so such a name is a mistake only after a flag or a key of the same name.
        is_ours = not has_params if re.fullmatch(IDENTIFIER, name) else (key or before).lstrip("+-") == name.lstrip("+")
        if is_ours and name not in known:
            raise BadRequest(f"{_missing(name)}. If the braces are the program's own, put the command in sh -c '...'")


def _missing(name: str, given: str = "") -> str:
    if re.fullmatch(r"port\d*", name):
        return f"the command has {{{name}}}, and no --port for it: add --port auto"
    if name in OF_A_MEMBER and not given:
        return f"{{{name}}} is for the members of a sweep: add --array or --param. A job's id is in $GPU_LEASE_ID"
    return f"the command has {{{name}}}, and no --param {name}{given}: add --param {name}=A,B"


def _check_params(
    command: list[str], words: dict[Place, str], params: Mapping[str, list[str]], built_in: Mapping[str, str]
) -> None:
    used, names = set(), spellings(params)
    for place, word in words.items():
        for typed in filter(None, (match[2] for match in pattern_for(names).finditer(word))):
            if typed in built_in and place != "--image":
                continue
            if not (name := names.get(typed)):
                missing = _missing(typed, f" (there is {commas(params)})")
                raise BadRequest(f"{missing}, or write {{{{{typed}}}}} to pass {{{typed}}} on as it is")
            risky = next((value for value in params[name] if not re.fullmatch(INERT, value)), None)
            if risky and isinstance(place, int) and _is_read_by_a_shell(command, place):
                raise BadRequest(
                    f"a shell would read the value {excerpt(risky)!r} of {{{name}}} as code: "
                    f'write "${variable_of(name)}" in its place, within the single quotes around the script'
                )
            used.add(name)
    for name in (name for name in params if name not in used):
        if not any(variable_of(name) in word for word in command):
            example = f"{name}={{{name}}}"
            raise BadRequest(
                f"the command never uses --param {name}: put {{{name}}} where its value goes, as in {example}"
            )


def _is_read_by_a_shell(command: list[str], position: int) -> bool:
    """A shell reads the script after `sh -c`, but not the later arguments. It reads all that `ssh` is given."""
    programs = [os.path.basename(word) for word in command[:position]]
    if any(program in RUN_A_SHELL for program in programs):
        return True
    is_in_shell = any(program in TAKE_A_SCRIPT for program in programs)
    flags = [at for at, word in enumerate(command[:position]) if re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*|--command", word)]
    return is_in_shell and any(_are_options(command[at + 1 : position]) for at in flags)


def _are_options(words: list[str]) -> bool:
    return all(word[:1] in "-+" or before in ("-o", "+o", "-O") for before, word in pairwise(["", *words]))
