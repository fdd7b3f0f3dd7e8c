"""Reading the names and the lists of values in `--param`."""

import re
from collections.abc import Sequence

from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import excerpt
from gpucoord.node_programs.jobs.sweep_grid import variable_of

NAME = r"\+{0,2}[A-Za-z_][\w./@-]*"  # Hydra writes a new key as +key, and a config group as db/engine@main.
# A quote counts only where a value or an item begins, so that the apostrophe in "it's" is a plain character.
PIECE = r"""(?s)\\[][(){},]|(?<![^,\[({:= ])(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')(?![^,\])}: ])|."""


def read_params(settings: Sequence[str]) -> dict[str, list[str]]:
    params: dict[str, list[str]] = {}
    for setting in settings:
        name, _, listed = setting.partition("=")
        values = _split(name, listed)
        if not re.fullmatch(NAME, name, re.ASCII) or not all(values):
            raise BadRequest(
                f"--param {excerpt(setting)!r} is not a name with values: write it like lr=1e-3,1e-4. "
                "A name begins with a letter, has only letters, digits and _.-/@, and no value is empty"
            )
        other = next((each for each in params if variable_of(each) == variable_of(name)), None)
        if other and other.upper() == name.upper():
            raise BadRequest(f"--param {name} is given twice: list all its values in one")
        if other:
            raise BadRequest(f"--param {other} and --param {name} would both be ${variable_of(name)}: rename one")
        params[name] = values
    return params


def _split(name: str, listed: str) -> list[str]:
    """Split at the commas outside brackets and quotes. Those stay in the value, for the program to read."""
    values, depth, has_inner_comma = [""], 0, False
    for piece in re.findall(PIECE, listed):
        if piece == "," and not depth:
            values.append("")
            continue
        depth = max(0, depth + (piece in ("[", "(", "{")) - (piece in ("]", ")", "}")))
        has_inner_comma = bool(depth) and (has_inner_comma or piece == ",")
        values[-1] += piece.replace("\\,", ",")
    if has_inner_comma:
        raise BadRequest(
            f"--param {excerpt(name)}: a bracket in {excerpt(values[-1])!r} is never closed, so it is not clear where "
            "that value ends. Close the bracket, or write \\, for each comma that belongs to the value"
        )
    return values
