"""Turning the hosts that somebody names into checked nodes in the config, with a key for the coordinator if needed."""

import contextlib
import os
import re
import socket
import subprocess
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpucoord.api import operations as ops
from gpucoord.cli.output.json_result import set_result
from gpucoord.cli.output.terminal import is_interactive, offer, say
from gpucoord.client.connection import Connection, NobodyListens, own_coordinator
from gpucoord.client.service.start_stop import refuse_second_ledger
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.strings import commas, printable
from gpucoord.common.supported_versions import too_old
from gpucoord.config.edit import add_nodes
from gpucoord.config.paths import config_path
from gpucoord.config.read import NODE_NAME, is_shell_words, load, this_machine
from gpucoord.coordinator.own_versions import own_versions
from gpucoord.model.settings import LOCAL, NodeSpec
from gpucoord.nodes.survey import Survey, survey
from gpucoord.ssh.coordinator_keys import ensure_key, own_key_path
from gpucoord.ssh.login import Login
from gpucoord.ssh.node_access import NodeAccess
from gpucoord.ssh.openssh import SshProblem, SshTarget, is_refusal

ALONE = ("IdentityAgent=none", "ControlPath=none", "GSSAPIAuthentication=no")


def running_coordinator() -> Connection | None:
    """Return the coordinator that runs on this machine. Refuse one that runs elsewhere, because its config is there."""
    try:
        backend = own_coordinator()
    except NobodyListens:
        refuse_second_ledger()
        return None
    backend.require_same_machine()
    return backend


def config_in_force(backend: Connection | None) -> Path:
    return Path(backend.call(ops.GetStatus())["coordinator"]["config"]) if backend else config_path()


def read_host(text: str) -> NodeSpec:
    """Return the node for NAME=HOST, or for a HOST as ssh takes it."""
    name, equals, target = text.partition("=")
    if not equals or not NODE_NAME.fullmatch(name):
        if text in (LOCAL, socket.gethostname(), this_machine().name):
            return this_machine()  # needs no ssh to itself
        address = re.sub(r"^(ssh://)?(.*@)?|:\d+$", "", (text.split() or [""])[-1])
        name, target = address if re.fullmatch(r"[\d.]+", address) else address.partition(".")[0], text
    if not (NODE_NAME.fullmatch(name) and is_shell_words(target)):
        raise BadRequest(f"{text!r} is not a host: write what you would after `ssh`, or NAME=HOST")
    return NodeSpec(name, target)


def enrol(specs: Sequence[NodeSpec], backend: Connection | None, yes: bool = False) -> list[dict[str, object]]:
    """Check the nodes and add the new ones to the config: all of them, or none. Return what --json says of each."""
    if problem := too_old(own_versions()):
        raise GpuError(f"on this machine, {problem}")
    path = config_in_force(backend)
    settings = load(path)
    listed = {spec.name: spec for spec in settings.nodes}
    for name, times in Counter(spec.name for spec in specs).items():
        if times > 1:
            raise BadRequest(f"two hosts would both be called {name}: name one yourself, as in {name}b=HOST")
    for spec in specs:
        if spec.name in listed and spec.ssh not in (spec.name, listed[spec.name].ssh):
            raise BadRequest(f"there is a node {spec.name} already: edit it in {path}, or use NAME={spec.ssh}")
    specs = [listed.get(spec.name, spec) for spec in specs]
    coordinator_id = backend.greeting["id"] if backend else ""
    surveys = survey(specs, settings.coordinator, coordinator_id)
    if is_interactive() and sum(map(_ask_about_host_key, surveys)):
        surveys = survey(specs, settings.coordinator, coordinator_id)
    if _offer_own_key(surveys, yes):
        surveys = survey(specs, settings.coordinator, coordinator_id)
    surveys = [replace(found, problem=too_old(found.facts["versions"])) if found.facts else found for found in surveys]
    for found in surveys:
        if found.problem:
            say(f"{found.spec.name}: {found.problem}")
        else:
            print(printable(f"{found.spec.name}: {_summary(found)}"))
    set_result([_as_json(found, is_added=False) for found in surveys])
    if failed := [found.spec.name for found in surveys if found.problem]:
        raise GpuError(f"nothing was changed. Fix {commas(failed)} or leave it out, and try again")
    _refuse_repeated_machines(surveys, backend, set(listed))
    if new := [spec for spec in specs if spec.name not in listed]:
        add_nodes(path, new)
        say(f"added {commas(spec.name for spec in new)} to {path}")
    else:
        say(f"{path} needed no change")
    set_result(results := [_as_json(found, is_added=found.spec in new) for found in surveys])
    return results


def _as_json(found: Survey, is_added: bool) -> dict[str, object]:
    models = [gpu.name for gpu in found.reading.gpus] if found.reading else None
    entry = {"node": found.spec.name, "ssh": found.spec.ssh, "is_added": is_added, "gpus": models}
    return {**entry, **({"error": GpuError(found.problem).as_json()} if found.problem else {})}


def _summary(found: Survey) -> str:
    assert found.reading and found.facts
    models = Counter(gpu.name or "unreadable GPU" for gpu in found.reading.gpus)
    summary = commas(f"{number} × {model}" for model, number in models.items()) + f", driver {found.reading.driver}"
    return summary + ("" if found.facts["tmux"] else "; install tmux there before running jobs")


def _ask_about_host_key(found: Survey) -> bool:
    """Let ssh itself show the fingerprint and ask."""
    if found.ssh_problem is not SshProblem.HOST_KEY_UNKNOWN:
        return False
    with contextlib.suppress(GpuError):
        Login(found.spec.ssh).open(may_prompt=True)
    return True


def _refuse_repeated_machines(surveys: Sequence[Survey], backend: Connection | None, listed: set[str]) -> None:
    nodes = backend.call(ops.GetStatus())["nodes"] if backend else []
    names: dict[frozenset[str | None], str]
    names = {frozenset(gpu["uuid"] for gpu in node["gpus"]): node["name"] for node in nodes if node["name"] in listed}
    for found in surveys:
        assert found.reading
        first_name = names.setdefault(frozenset(gpu.uuid for gpu in found.reading.gpus), found.spec.name)
        if first_name != found.spec.name:
            raise BadRequest(f"{found.spec.name} has the same GPUs as {first_name}: name each machine once")


def _offer_own_key(surveys: Sequence[Survey], yes: bool) -> bool:
    """Offer the coordinator a key where logins need a password or an agent. Return whether the user accepted."""
    with ThreadPoolExecutor() as threads:
        keyless = [found.spec for found, needs in zip(surveys, threads.map(_needs_key, surveys), strict=True) if needs]
    if not keyless:
        return False
    say(
        f"logins to {commas(spec.name for spec in keyless)} need a password or an agent, and the coordinator runs alone"
    )
    question = f"Make it a key with no passphrase, {own_key_path()}, and add that to your authorized_keys there?"
    if not offer(question, yes, "`gpu init -y` gives it a key of its own"):
        return False
    key = ensure_key(own_key_path())
    for spec in keyless:
        try:
            node = NodeAccess(spec.name, partial(Login, spec.ssh), spec.python).log_in()
            answer = node.ask("add_own_key", "join", key=key, label=f"gpucoord-own-key@{socket.gethostname()}")
        except GpuError as error:
            say(str(error))
            continue
        if _is_refused_alone(spec):
            why = answer["obstacle"] or "the site may forbid user keys, or a jump host may need the key too"
            say(f"{spec.name} still refuses that key: {why}")
    return True


def _needs_key(found: Survey) -> bool:
    has_other_problem = found.problem and found.ssh_problem is not SshProblem.LOGIN_REFUSED
    return found.spec.ssh != LOCAL and not has_other_problem and _is_refused_alone(found.spec)


def _is_refused_alone(spec: NodeSpec) -> bool:
    """Return whether the login fails without an agent or an open connection, as it would after a reboot."""
    env = {name: value for name, value in os.environ.items() if name != "SSH_AUTH_SOCK"}
    command = [*SshTarget(spec.ssh).command(*ALONE), "true"]
    result = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True)
    return is_refusal(result.stderr.decode(errors="replace"))
