"""Reading the config file into `Settings`."""

import re
import shlex
import socket
import tomllib
from pathlib import Path
from typing import Any

from gpucoord.common.errors import BadRequest
from gpucoord.common.text_files import decode_text
from gpucoord.config.hooks import build_hooks
from gpucoord.config.keys import LIMITS, read_table
from gpucoord.config.slack import build_slack
from gpucoord.model.settings import (
    LOCAL,
    CoordinatorSettings,
    NodeSpec,
    NoticeSettings,
    Policy,
    Prices,
    Quota,
    Quotas,
    Settings,
    SlurmSettings,
)
from gpucoord.scheduler.order.quotas import check_consistent

SLACK_HANDLE = re.compile(r"<@(\w+)>|@?([\w.-]{1,64})")
NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


def this_machine() -> NodeSpec:
    """Return the node that is used when the config lists no nodes."""
    name = socket.gethostname().split(".")[0]
    return NodeSpec(name if NODE_NAME.fullmatch(name) else LOCAL, LOCAL)


def is_shell_words(text: str) -> bool:
    """Return whether the text can follow `ssh`: it has one word or more, and every quote is closed."""
    try:
        return text.isprintable() and bool(shlex.split(text))
    except ValueError:
        return False


def read_text(path: Path) -> str:
    """Return the config's text. A missing file counts as an empty one."""
    try:
        return decode_text(path.read_bytes(), f"the config {path}")
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise BadRequest(f"cannot read the config {path}: {error.strerror}") from None


def load(path: Path) -> Settings:
    text = read_text(path)
    try:
        return parse(text)
    except BadRequest as error:
        raise BadRequest(f"{path}: {error}") from None


def parse(text: str) -> Settings:
    config = read_table(_read_toml(text))
    policy, nodes, users = Policy(**config.get("policy", {})), config.get("nodes", {}), config.get("users", {})
    quotas = Quotas(_quotas(users), _quotas(config.get("groups", {})), _quotas(nodes))
    check_consistent(policy, quotas)
    slack = {name: SLACK_HANDLE.fullmatch(table["slack"]) for name, table in users.items() if "slack" in table}
    handles = {
        "slack": {name: match[1] or match[2] for name, match in slack.items() if match},
        "discord": {name: table["discord"] for name, table in users.items() if "discord" in table},
    }
    return Settings(
        coordinator=CoordinatorSettings(**config.get("coordinator", {})),
        policy=policy,
        nodes=tuple(_node(name, table) for name, table in nodes.items()),
        quotas=quotas,
        notices=NoticeSettings(**config.get("notices", {})),
        hooks=tuple(build_hooks(config.get("hooks", []))),
        handles={kind: known for kind, known in handles.items() if known},
        prices=Prices(**config.get("prices", {})),
        backend=config.get("backend", "ssh"),
        slurm=SlurmSettings(**config.get("slurm", {})),
        slack=build_slack(config.get("slack")),
        # A handle that cannot be mentioned must not stop the coordinator, so `gpu doctor` only warns about it.
        unused=tuple(f"users.{name}.slack" for name, match in slack.items() if not match),
    )


def _read_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        where = re.search(r"at line ([0-9]+)", str(error))
        if where and "\N{NO-BREAK SPACE}" in text.split("\n")[int(where[1]) - 1]:
            fix = "That line has a no-break space, perhaps copied from a web page: type its spaces again"
        else:
            fix = 'Write one [table] or key on each line. Text and times need plain quotes, as in poll = "2s"'
        raise BadRequest(f"not valid TOML: {error}. {fix}") from None


def _node(name: str, table: dict[str, Any]) -> NodeSpec:
    if not NODE_NAME.fullmatch(name):
        raise BadRequest(f"{name!r} cannot name a node: use letters, digits and _.- and put the address in `ssh`")
    return NodeSpec(name, **{"ssh": name} | {key: value for key, value in table.items() if key not in LIMITS})


def _quotas(tables: dict[str, dict[str, Any]]) -> dict[str, Quota]:
    known = vars(Quota())
    found = {name: {key: table[key] for key in table if key in known} for name, table in tables.items()}
    return {name: Quota(**values) for name, values in found.items() if values}
