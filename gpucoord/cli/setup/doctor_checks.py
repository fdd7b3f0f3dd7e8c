"""The checks behind `gpu doctor`."""

import asyncio
import os
import pwd
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from gpucoord import __version__
from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.api.cluster import Finding, HookView
from gpucoord.api.nodes import NodeView, Route
from gpucoord.api.team import NodeMembership
from gpucoord.cli.setup import standby_report
from gpucoord.client.service.start_stop import refuse_second_ledger
from gpucoord.client.team.gate_upgrade import replace_if_older
from gpucoord.common.errors import BadRequest, GpuError, NotYours
from gpucoord.common.strings import commas, count, full_name
from gpucoord.common.supported_versions import version_problems
from gpucoord.common.units import format_bytes
from gpucoord.config.hooks import LONGEST_TIMEOUT_S, check_usable
from gpucoord.config.paths import can_anybody_read, log_path
from gpucoord.config.read import this_machine
from gpucoord.model.settings import LOCAL, Settings
from gpucoord.node_programs.common import host
from gpucoord.node_programs.common.json_types import DiskUse
from gpucoord.nodes.survey import survey
from gpucoord.notifications.hooks.attempt import attempt, check_url, trial_message
from gpucoord.notifications.hooks.payloads import handles
from gpucoord.text import describe

SOURCES = {"nvml": "NVML", "smi": "nvidia-smi"}
RESTART = "gpu serve --stop && gpu serve -d"
SLACK_S = 180  # A check makes several calls, and Slack may be slow to answer each.
LARGE_BYTES, MANY_FILES = 2**30, 5000


def check_config(path: Path, settings: Settings) -> Iterator[Finding]:
    yield Finding("ok", "config", str(path) if path.exists() else f"there is no {path}, so the defaults apply")
    for admin in settings.coordinator.admins:
        if not _is_account(admin):
            fix = "list accounts, as `id -un` gives"
            yield Finding("warning", "config", f"the admin {admin} has no account here", fix)
    if unknown := [name for name in settings.coordinator.may_join or () if not _is_account(name)]:
        text = f"`may_join` has {commas(unknown)}, and no account here is so called"
        yield Finding("warning", "config", text, "list accounts, as `id -un` gives")
    for hook in settings.hooks:
        if unknown := [name for name in hook.users if not _is_known(name, settings)]:
            text = f"{hook.label} is for {commas(unknown)}, and no account here or person in the config is so called"
            yield Finding("warning", "config", text, "correct its `users`; on a shared account, write ACCOUNT/NAME")
    if settings.unused:
        fix = "give a Slack member ID, as in U012AB3CD, or a Mattermost or Rocket.Chat @name"
        yield Finding("warning", "config", f"nobody can be mentioned through {commas(settings.unused)}", fix)
    sources = [secret for hook in settings.hooks for secret in (hook.url, hook.secret) if secret and not secret.env]
    for file in dict.fromkeys(Path(secret.file or path).resolve() for secret in sources):
        if can_anybody_read(file):
            yield Finding("warning", "config", f"every account can read a hook's secret in {file}", f"chmod 600 {file}")


def check_without_coordinator(settings: Settings) -> Iterator[Finding]:
    try:
        refuse_second_ledger()
    except GpuError as error:
        yield Finding("problem", "coordinator", str(error))
        return
    from gpucoord.coordinator.own_versions import own_versions  # loads the ledger's libraries

    yield from check_versions("coordinator", own_versions())
    if settings.nodes:
        yield Finding("problem", "coordinator", "not running", f"gpu serve -d (its log is {log_path()})")
    else:
        yield Finding("ok", "coordinator", "not running; the next command starts it")
    for found in survey(settings.nodes or (this_machine(),), settings.coordinator, ""):
        if found.reading and found.facts:
            yield _well(found.spec.name, len(found.reading.gpus), found.reading.source)
            yield from _check_facts(found.spec.name, found.facts["tmux"], found.facts["ends_at_logout"])
            yield from check_versions(found.spec.name, found.facts["versions"])
        else:
            yield Finding("problem", found.spec.name, str(found.problem), _how_to_look(found.spec.ssh))


def check_versions(subject: str, found: Mapping[str, str | None]) -> Iterator[Finding]:
    return (Finding("problem", subject, problem, fix) for problem, fix in version_problems(found))


def check_running(backend: Backend) -> Iterator[Finding]:
    status, routes = backend.call(ops.GetStatus()), backend.call(ops.GetRoutes())
    about = status["coordinator"]
    yield Finding("ok", "coordinator", f"{about['address']}, pid {about['pid']}, ledger {about['ledger']}")
    if about["version"] != __version__:
        fix = RESTART if backend.is_own else "none is needed while they work together; upgrade the older one"
        yield Finding("warning", "coordinator", f"it is version {about['version']}, and this is {__version__}", fix)
    you, membership = status["you"], backend.call(ops.GetMembership())
    yield Finding("ok", "you", full_name(you["account"], you["user"]) + (", an admin" if you["admin"] else ""))
    yield from check_versions("coordinator", membership.get("versions", {}))
    for problem in about["problems"]:
        yield Finding("problem", "coordinator", problem, "correct that; the coordinator notices without a restart")
    for node in status["nodes"]:
        yield from _check_node(node, routes[node["name"]])
        if node["state"] in ("up", "drained") and node["name"] in membership["nodes"]:  # it may just have been removed
            yield from _check_access(backend, routes[node["name"]], membership["nodes"][node["name"]])
    if backend.supports(ops.GetStandby):
        yield from standby_report.findings(backend.call(ops.GetStandby()))
    silent = {node["name"] for node in status["nodes"] if node["state"] not in ("up", "drained")}
    for lease in status["leases"]:
        if not silent.isdisjoint(describe.nodes(lease)):
            fix = f"if that node is gone for good: gpu release --force {lease['id']}"
            yield Finding("warning", f"lease {lease['id']}", "kept, though its node does not answer", fix)
        elif lease["gate_trouble"]:
            fix = f"if its owner cannot mend that, and its work is over: gpu release --force {lease['id']}"
            yield Finding("problem", f"lease {lease['id']}", lease["gate_trouble"], fix)


def _is_account(name: str) -> bool:
    try:
        return bool(pwd.getpwnam(name))
    except KeyError:
        return False


def _is_known(name: str, settings: Settings) -> bool:
    """Return whether the name is somebody's. In `lab/kim` only `lab` is checked, because anybody can set $GPU_USER."""
    members = (group.members for group in settings.quotas.groups.values())
    in_config = set(settings.quotas.users).union(*settings.handles.values(), *members)
    return name in in_config or _is_account(name.partition("/")[0])


def _check_node(node: NodeView, route: Route) -> Iterator[Finding]:
    name, detail = node["name"], node["detail"] or ""
    if node["state"] not in ("up", "drained"):
        has_own_fix = node["state"] == "error" and ("`gpu " in detail or "`kill " in detail)
        yield Finding(
            "problem", name, f"{node['state']}: {detail}", None if has_own_fix else _how_to_look(route.get("ssh"))
        )
        return
    if node["state"] == "drained":
        yield Finding("warning", name, detail, f"gpu node resume {name}")
    else:
        yield _well(name, len(node["gpus"]), node["source"])
    if route.get("is_slow") and node["state"] == "up":
        yield Finding("warning", name, detail, "turn on persistence mode there: sudo nvidia-smi -pm 1")
    yield from _check_facts(name, route.get("tmux", True), route.get("ends_at_logout", False))
    split = {gpu["mig_of"] for gpu in node["gpus"]}  # these are out of service on purpose
    for gpu in node["gpus"]:
        subject, text = f"{name}:{gpu['index']}", gpu["detail"] or ""
        if gpu["state"] in ("unhealthy", "unknown"):
            yield Finding("problem", subject, text, "it takes work again once nvidia-smi reads it without an error")
        elif gpu["state"] != "unleased" and text not in ("", detail) and gpu["index"] not in split:
            yield Finding("warning", subject, text)
        elif gpu["state"] == "unleased" and not gpu["processes"]:
            fix = "find its user with `sudo fuser -v /dev/nvidia*`, or raise `ignore_memory` under [policy]"
            yield Finding("warning", subject, text, fix)


def _check_access(backend: Backend, route: Route, membership: NodeMembership) -> Iterator[Finding]:
    name, closed = route["name"], membership["closed"]
    if closed:
        yield Finding("problem", name, closed, "gpu join, which tries again and says what is in the way")
    elif why := membership.get("set_aside"):
        yield Finding("problem", name, f"set aside for you, because {why}", "fix that; the node is then tried again")
    try:
        node = backend.node_access(route).log_in()
        found = node.ask("measure", "cleaning")
        # The coordinator's own facts are as old as its link.
        yield from check_versions(name, route.get("versions", {}) | found["versions"])
        yield from _check_disk(name, found)
        if not closed and backend.supports(ops.GateReplaced):
            before = membership["gate_version"]
            if (after := replace_if_older(backend, node, before)) != before:
                yield Finding("ok", name, f"your gate was version {before}, and is now {after}")
    except GpuError as error:
        if not closed:
            is_ours = backend.is_own and "ssh" in route
            fix = _how_to_look(route["ssh"]) if is_ours else f"gpu join --ssh {name}=TARGET"
            yield Finding("problem", name, f"jobs cannot be handed to it from here: {error}", fix)


def _check_disk(name: str, use: DiskUse) -> Iterator[Finding]:
    clean = "`gpu clean` removes the logs that are older than 30 days, and `gpu clean --older 1d` more"
    if use["unwritable"]:
        text = f"your jobs cannot start there: {use['folder']} cannot be written to ({use['unwritable']})"
        yield Finding("problem", name, text, f"free some space there. {clean}")
    elif use["bytes"] >= LARGE_BYTES or use["files"] >= MANY_FILES:
        size = f"{format_bytes(use['bytes'])} in {use['files']:,} files"
        yield Finding("warning", name, f"your leases' logs take {size}, under {use['folder']}/runs", clean)


def _well(name: str, gpus: int, source: str | None) -> Finding:
    return Finding("ok", name, f"{count(gpus, 'GPU')}, read with {SOURCES.get(source or '', source)}")


def _check_facts(name: str, has_tmux: bool, ends_at_logout: bool) -> Iterator[Finding]:
    if not has_tmux:
        yield Finding("problem", name, "tmux is not installed", "sudo apt install tmux")
    if ends_at_logout:
        yield Finding("problem", name, "logind kills jobs at logout (KillUserProcesses)", "loginctl enable-linger")


def _how_to_look(ssh: str | None) -> str:
    if ssh is None:
        return "tell whoever runs the coordinator; it is retried by itself"
    if ssh == LOCAL:
        return "make `nvidia-smi` work here, or name other machines with `gpu init HOST...`"
    return f"make `ssh -o BatchMode=yes {ssh} nvidia-smi` work; it is retried by itself"


def check_hooks(backend: Backend, trial: bool) -> list[Finding]:
    try:
        views = backend.call(ops.CheckHooks(trial=trial), 2 * LONGEST_TIMEOUT_S + 10 if trial else 60)
    except NotYours as error:
        return [*check_hooks(backend, False), Finding("problem", "hooks", str(error))]
    return list(_hook_findings(views, trial))


def check_hooks_from_here(settings: Settings, trial: bool) -> list[Finding]:
    """Check the hooks from this process, for when no coordinator is running."""
    me, views = host.user_name(os.getuid()), []
    for hook in settings.hooks:
        problem = fix = None
        try:
            check_usable(hook)
            if trial:
                message = trial_message(me)
                sending = attempt(hook, message, handles(hook, message, settings), f"{me}@{socket.gethostname()}", None)
                _, problem, fix, *_ = asyncio.run(sending)
            else:
                _, problem, fix, *_ = asyncio.run(check_url(hook))
        except BadRequest as error:
            problem = str(error)
        views.append(HookView(hook=hook.label, problem=problem, fix=fix, waiting=0, lost=0))
    return list(_hook_findings(views, trial))


def check_slack(backend: Backend) -> list[Finding]:
    found = backend.call(ops.CheckSlack(), SLACK_S) if backend.supports(ops.CheckSlack) else []
    return [Finding(*each) for each in found]


def check_slack_from_here(settings: Settings) -> list[Finding]:
    if not settings.slack:
        return []
    from gpucoord.slack_app import checks

    return asyncio.run(checks.check(settings.slack, None))


def _hook_findings(views: list[HookView], trial: bool) -> Iterator[Finding]:
    if trial and not views:
        fix = "add a [[hooks]] table to the coordinator's config; see docs/hooks.md"
        yield Finding("problem", "hooks", "there are none to try", fix)
    for view in views:
        if view["problem"]:
            yield Finding(
                "problem", view["hook"], "; ".join([view["problem"], *describe.hook_backlog(view)]), view["fix"]
            )
        elif trial:
            yield Finding("ok", view["hook"], "the trial message was accepted; see that it has arrived")
        else:
            yield Finding("ok", view["hook"], "no failure seen; `gpu doctor --hooks` tries it")
