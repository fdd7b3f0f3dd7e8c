"""From the config file to `Settings`."""

import codecs
import os
import re
import shlex
import socket
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpucoord.model.errors import BadRequest
from gpucoord.model.settings import LOCAL, CoordinatorSettings, NodeSpec, Policy, Settings
from gpucoord.model.text import commas, nearest
from gpucoord.model.units import parse_duration, parse_size

NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


def this_machine() -> NodeSpec:
    """The one node of a config that lists none."""
    name = socket.gethostname().split(".")[0]
    return NodeSpec(name if NODE_NAME.fullmatch(name) else LOCAL, LOCAL)


def read_text(path: Path) -> tuple[str, str]:
    """The file's text and its encoding. A missing file is an empty one."""
    try:
        raw = path.read_bytes()
    except FileNotFoundError:
        raw = b""
    except OSError as error:
        raise BadRequest(f"cannot read the config {path}: {error.strerror}") from None
    marks = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
    encoding = next((name for mark, name in marks.items() if raw.startswith(mark)), "utf-8")
    try:
        # A comment saved in a Windows code page must survive, and so must an edit around it.
        return raw.decode(encoding, "surrogateescape"), encoding
    except UnicodeError:
        raise BadRequest(f"the config {path} is not text: save it as UTF-8") from None


def load(path: Path) -> Settings:
    try:
        return parse(read_text(path)[0])
    except BadRequest as error:
        raise BadRequest(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def parse(text: str) -> Settings:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise BadRequest(f'not valid TOML: {error}. Text and times need plain quotes, as in poll = "2s"') from None
    _check_keys(document, [*KEYS, "hooks"], "")
    tables = {name: _read_table(document.get(name, {}), name, name) for name in ("coordinator", "policy")}
    unused = [f"{name}.{key}" for name, table in tables.items() for key in table if key in RESERVED]
    in_effect = {name: {k: v for k, v in table.items() if k not in RESERVED} for name, table in tables.items()}
    for user, table in _table(document.get("users", {}), "users").items():
        _read_table(table, "users", f"users.{user}")
    return Settings(
        CoordinatorSettings(**in_effect["coordinator"]),
        Policy(**in_effect["policy"]),
        tuple(_read_node(name, table) for name, table in _table(document.get("nodes", {}), "nodes").items()),
        (*unused, *(name for name in ("users", "hooks") if name in document)),
    )


def _read_node(name: str, table: object) -> NodeSpec:
    if not NODE_NAME.fullmatch(name):
        raise BadRequest(f"{name!r} cannot name a node: use letters, digits and _.- and put the address in `ssh`")
    return NodeSpec(name, **{"ssh": name} | _read_table(table, "nodes", f"nodes.{name}"))


def _read_table(table: object, kind: str, where: str) -> dict[str, Any]:
    given = _table(table, where)
    _check_keys(given, list(KEYS[kind]), f"{where}.")
    values = {}
    for key, value in given.items():
        try:
            values[key] = KEYS[kind][key](value)
        except BadRequest as error:
            raise BadRequest(f"{where}.{key}: {error}") from None
    return values


def _table(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        example = f"{where}.NAME" if where in ("nodes", "users") else where
        raise BadRequest(f"{where} must be a table: start it with a line [{example}]")
    return value


def _check_keys(table: dict[str, Any], known: list[str], prefix: str) -> None:
    for key in table:
        if key in known:
            continue
        if home := next((kind for kind, keys in KEYS.items() if key in keys), None):
            header = f"{home}.NAME" if home in ("nodes", "users") else home
            raise BadRequest(f"unknown key {prefix + key!r}: `{key}` belongs under [{header}]")
        raise BadRequest(f"unknown key {prefix + key!r}: the nearest known one is `{nearest(key, known, cutoff=0)}`")


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise BadRequest(f"expected a line of text in quotes, not {value!r}")
    return value.strip()


def _texts(value: object) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise BadRequest(f'expected a list, as in ["one", "two"], not {value!r}')
    return tuple(map(_text, value))


def _duration(at_least: float = 0) -> Callable[[object], float]:
    def read(value: object) -> float:
        seconds = parse_duration(str(value))
        if seconds < at_least:
            raise BadRequest(f"{value} is too short: make it {at_least:g}s or more")
        return seconds

    return read


def _ssh_target(value: object) -> str:
    try:
        shlex.split(_text(value))
    except ValueError as error:
        raise BadRequest(f"{error}: write it as you would after `ssh`") from None
    return _text(value)


def _probe(value: object) -> str:
    choices = ("auto", "nvml", "smi")
    if _text(value).lower() not in choices:
        raise BadRequest(f"{value!r} is not one of {commas(choices)}")
    return _text(value).lower()


def _absolute_path(value: object) -> str:
    path = os.path.expanduser(_text(value))
    if not os.path.isabs(path):
        raise BadRequest(f"{value!r} is relative: start it with / or ~/")
    return path


def _weight(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise BadRequest(f"expected a number above zero, not {value!r}")
    return value


KEYS: dict[str, dict[str, Callable[[object], object]]] = {
    "coordinator": {"poll": _duration(0.1), "timeout": _duration(1), "ledger": _absolute_path, "admins": _texts},
    "nodes": {"ssh": _ssh_target, "probe": _probe, "python": _text},
    "policy": {
        "kill_after": _duration(),
        "empty_limit": _duration(),
        "ignore_processes": _texts,
        "ignore_memory": lambda value: parse_size(str(value)),
        "half_life": _duration(),
        "idle_after": _duration(),
        "grace": _duration(),
    },
    "users": {"weight": _weight, "slack": _text},
}
# Accepted, so that a config written for a team loads; `gpu doctor` says that they have no effect.
RESERVED = {"half_life", "idle_after", "grace"}
