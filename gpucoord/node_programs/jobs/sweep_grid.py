"""Works out the command and the parameters of one member of a sweep, from the job file's `SweepGrid`."""

import re
from collections.abc import Iterable, Mapping

from gpucoord.node_programs.common.json_types import SweepGrid

IDENTIFIER = r"[A-Za-z_]\w*"


def pattern_for(names: Iterable[str]) -> re.Pattern[str]:
    """Match `{{x}}`, which stands for the text `{x}`, or `{x}`. Other names than identifiers match only if given."""
    name = "|".join([IDENTIFIER, *map(re.escape, names)])
    return re.compile(rf"\{{\{{({name})\}}\}}|(?<!\$)\{{({name})\}}", re.ASCII)


def spellings(params: Iterable[str]) -> dict[str, str]:
    """Return each parameter by the names of its placeholders. That of `+key` may leave out the plus."""
    return {typed: name for name in params for typed in (name, name.lstrip("+"))}


def has_placeholder(sweep: SweepGrid, word: str) -> bool:
    return bool(pattern_for(spellings(name for name, _ in sweep["params"])).search(word))


def variable_of(param: str) -> str:
    return "GPU_PARAM_" + re.sub(r"\W", "_", param.lstrip("+")).upper()


def token_of(sweep_token: str, member: int) -> str:
    import hashlib  # imported here, so that a supervisor starts without it

    return hashlib.sha256(f"{sweep_token}.{member}".encode()).hexdigest()[:32]


def point(sweep: SweepGrid, member: object) -> tuple[int, dict[str, str]]:
    """Return a member's array index and parameters. The last axis changes fastest, and --array is the last axis."""
    if type(member) is not int or not any(member in range(*each) for each in sweep["members"]):
        raise ValueError("its job file has no such member")
    index, rest, values = member, member, {}
    if sweep["params"] and sweep["array"]:
        parts = [range(*each) for each in sweep["array"]]
        rest, position = divmod(member, sum(map(len, parts)))
        for part in parts:
            if 0 <= position < len(part):
                index = part[position]
            position -= len(part)
    for name, choices in reversed(sweep["params"]):
        rest, values[name] = rest // len(choices), choices[rest % len(choices)]
    return index, dict(reversed(list(values.items())))


def fill(word: str, params: Mapping[str, str], built_in: Mapping[str, str] | None = None) -> str:
    """Fill in the placeholders in one pass, so that a value is never split or expanded again."""
    values = dict(built_in or {}, **{typed: params[name] for typed, name in spellings(params).items()})

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return f"{{{match[1]}}}" if params or match[1] in values else match[0]
        return values.get(match[2], match[0])

    return pattern_for(values).sub(replacement, word) if values else word


def built_in_at(place: int | str, places: Mapping[str, list[int | str]], values: Mapping[str, str]) -> dict[str, str]:
    """Return those of {id}, {index} and the ports that the client has found in this argument or variable."""
    return {name: value for name, value in values.items() if place in places.get(name, ())}
