"""Every key of the config, and how its value is checked."""

import contextlib
import math
import os
import re
import shlex
from collections.abc import Callable
from typing import Any

from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import commas, nearest
from gpucoord.common.units import parse_duration, parse_size
from gpucoord.config.hooks import KINDS, LONGEST_TIMEOUT_S, check_secret
from gpucoord.config.slack import check_api_url, refuse_tokens
from gpucoord.model.messages import FILTERABLE

WORD = r"[\w.-]{1,40}"


class Expected(BadRequest):
    """Says what the value should be. `read_table` adds what it was, but not for a hook: that may be a secret URL."""


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise Expected("a line of text in quotes")
    return value.strip()


def _texts(value: object) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise Expected('a list, as in ["one", "two"]')
    return tuple(map(_text, value))


def _filter(value: object, read_item: Callable[[object], str]) -> tuple[str, ...]:
    if value == []:
        raise BadRequest("an empty list would let nothing through: add an item, or leave the key out")
    return tuple(map(read_item, _texts(value)))


def _matching(pattern: str, expected: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if not re.fullmatch(pattern, _text(value)):
            raise Expected(expected)
        return _text(value)

    return read


def _one_of(*known: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if (word := _text(value).lower()) in known:
            return word
        if guess := nearest(word, known):
            raise BadRequest(f"expected one of {commas(known)}; did you mean {guess}?")
        raise Expected(f"one of {commas(known)}")

    return read


def _number(expected: str, kinds: tuple[type, ...], is_allowed: Callable[[float], bool]) -> Callable[[Any], object]:
    def read(value: Any) -> object:
        if type(value) not in kinds or not is_allowed(value):
            raise Expected(expected)
        return value

    return read


def _duration(at_least: float = 0) -> Callable[[object], float]:
    def read(value: object) -> float:
        if (seconds := parse_duration(str(value))) < at_least:
            raise BadRequest(f"{value} is too short: make it {at_least:g}s or more")
        return seconds

    return read


def _hook_timeout(value: object) -> float:
    with contextlib.suppress(BadRequest):  # its message quotes the value
        if 0.1 <= (seconds := parse_duration(str(value))) <= LONGEST_TIMEOUT_S:
            return seconds
    raise Expected('a time from 0.1s to 10m, as in "10s"')


def _path(value: object) -> str:
    if not os.path.isabs(path := os.path.expanduser(_text(value))):
        raise Expected("a file's path, starting with / or ~/")
    return path


def _ssh_target(value: object) -> str:
    try:
        shlex.split(_text(value))
    except ValueError as error:
        raise BadRequest(f"{error}: write it as you would after `ssh`") from None
    return _text(value)


def _command(value: object) -> tuple[str, ...]:
    try:
        words = shlex.split(_text(value)) if isinstance(value, str) else value
    except ValueError:
        raise BadRequest('a quote is not closed: write it as a list, as in ["program", "argument"]') from None
    if not (isinstance(words, list) and words and all(isinstance(each, str) and "\0" not in each for each in words)):
        raise Expected('a program and its arguments, as in ["program", "argument"]')
    program, *arguments = words
    if isinstance(value, str) and {"|", "||", "&&", ";", ">", ">>", "<"} & set(arguments):
        raise BadRequest('no shell reads this command: put it in a script, or write ["sh", "-c", "..."]')
    return _path(program) if "/" in program or not program else program, *arguments


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise Expected("true or false, with no quotes")
    return value


def _prices(value: object) -> dict[str, object]:
    return {name: _price(each) for name, each in (value if isinstance(value, dict) else {"other": value}).items()}


def _discord_id(value: object) -> str:
    if not re.fullmatch(r"[0-9]{15,20}", str(value).strip()):
        raise BadRequest("expected a Discord user ID, of 15 to 20 digits: turn on Developer Mode, and Copy User ID")
    return str(value).strip()


_gpus = _number("a whole number of GPUs, as in 4", (int,), lambda number: number >= 0)
_copies = _number("a whole number of nodes, as in 2", (int,), lambda number: number >= 0)
_weight = _number("a number above zero", (int, float), lambda number: 0 < number < math.inf)
_gpu_hours = _number("a number of GPU-hours with no quotes, as in 400", (int, float), lambda number: 0 <= number <= 1e9)
_price = _number("a number with no quotes or currency, as in 1.50", (int, float), lambda number: 0 <= number < math.inf)
_server = _matching(r"(\*\.)?[A-Za-z0-9.-]+(:[0-9]{1,5})?", 'a HOST or HOST:PORT, as in "chat.example.org:8065"')
_variable = _matching(r"[A-Za-z_][A-Za-z0-9_]{0,79}", "the name of a variable, without its $")

NAMED = ("nodes", "users", "groups")  # these have one table for each name, as in [nodes.NAME]
LIMITS: dict[str, Callable[[object], object]] = {"cap": _gpus, "hard_cap": _gpus, "max_time": _duration(1)}
KEYS: dict[str, dict[str, Callable[[object], object]]] = {
    "coordinator": {
        "poll": _duration(0.1),
        "timeout": _duration(1),
        "ledger": _path,
        "admins": _texts,
        "copies": _copies,
        "public_status": _switch,
        "may_join": _texts,
    },
    "policy": {
        "kill_after": _duration(),
        "empty_limit": _duration(),
        "ignore_processes": _texts,
        "ignore_memory": lambda value: parse_size(str(value)),
        "half_life": _duration(),
        "idle_after": _duration(),
        "grace": _duration(),
        "hold_limit": _duration(),
        "booked_hours": _gpu_hours,
        "restart_after": _duration(),
        "restart_limit": _number("a whole number above zero, as in 5", (int,), lambda number: number > 0),
        **LIMITS,
    },
    "notices": {
        "long_job": _duration(),
        "settle": _duration(),
        "digest": _switch,
        "member_servers": lambda value: tuple(map(_server, _texts(value))),
    },
    "prices": {"gpu_hour": _prices, "kwh": _price, "currency": _text},
    "nodes": {"ssh": _ssh_target, "probe": _one_of("auto", "nvml", "smi"), "python": _text, **LIMITS},
    "users": {
        "weight": _weight,
        "slack": _text,
        "discord": _discord_id,
        "guarantee": _gpus,
        "booked_hours": _gpu_hours,
        **LIMITS,
    },
    "groups": {"members": _texts, "guarantee": _gpus, **LIMITS},
    "slurm": {"ssh": _ssh_target, "python": _text, "options": _texts},
    "slack": {
        "tokens_file": _path,
        "channel": _matching(r"[CG][A-Z0-9]{2,30}", "a channel's ID, as in C012AB3CD, from the end of its details"),
        "api_url": lambda value: check_api_url(_text(value)),
    },
    "hooks": {
        "kind": _one_of(*KINDS),
        "name": _matching(WORD, "a short name of letters, digits and _.-"),
        "url": _text,  # `build_hooks` checks it, because that depends on the kind
        "url_env": _variable,
        "url_file": _path,
        "secret": lambda value: check_secret(_text(value)),
        "secret_env": _variable,
        "secret_file": _path,
        "command": _command,
        "events": lambda value: _filter(value, _one_of(*FILTERABLE)),
        "users": lambda value: _filter(value, _matching(r"[^:]+", "people's names, as `gpu status` shows them")),
        "timeout": _hook_timeout,
    },
}
TOP_KEYS = {"backend": _one_of("ssh", "slurm")}  # these come before any table


def read_table(table: object, section: str = "", where: str = "") -> dict[str, Any]:
    """Check a table of that section, or else the whole file, and return its values. Errors call the table `where`."""
    readers, values = KEYS.get(section, TOP_KEYS), dict[str, Any]()
    for key, value in _as_table(table, where).items():
        name = f"{where}.{key}" if where else key
        if not section and key in KEYS:
            values[key] = _read_section(key, value)
            continue
        if key not in readers:
            if section == "hooks" and not re.fullmatch(WORD, key):  # the key itself may be a URL
                raise BadRequest(f"{where} has a key that is not one of {commas(readers)}")
            raise BadRequest(f"unknown key {name!r}: {_advice(key, [*readers] if section else [*KEYS, *TOP_KEYS])}")
        try:
            values[key] = readers[key](value)
        except Expected as error:
            raise BadRequest(f"{name}: expected {error}" + ("" if section == "hooks" else f", not {value!r}")) from None
        except BadRequest as error:
            raise BadRequest(f"{name}: {error}") from None
    return values


def _read_section(section: str, value: object) -> object:
    if section in NAMED:
        return {
            name: read_table(each, section, f"{section}.{name}") for name, each in _as_table(value, section).items()
        }
    if section == "slack":
        refuse_tokens(value)
    if section != "hooks":
        return read_table(value, section, section)
    if not isinstance(value, list) or not all(isinstance(table, dict) for table in value):
        raise BadRequest("hooks must be tables: start each with a line [[hooks]], in double brackets")
    return [read_table(table, section, f"hooks[{number}]") for number, table in enumerate(value, 1)]


def _as_table(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRequest(f"{where} must be a table: start it with a line {_header(where)}")
    return value


def _header(section: str) -> str:
    return "[[hooks]]" if section == "hooks" else f"[{section}.NAME]" if section in NAMED else f"[{section}]"


def _advice(key: str, known: list[str]) -> str:
    """Return what to do about an unknown key, in a table that takes the `known` keys."""
    if key in TOP_KEYS:
        return f"`{key}` belongs at the top, before any [table]"
    guess, section = nearest(key, known), next((section for section, keys in KEYS.items() if key in keys), None)
    if section and not (section == "hooks" and guess):
        return f"`{key}` belongs under {_header(section)}"
    return f"the nearest known one is `{guess}`" if guess else f"the keys here are {commas(known)}"
