"""Find what is wrong, and say how to fix it.

The exit code is 1 if there is a problem, and 2 if the config has an error. On a
terminal, this command also logs in to each machine and keeps the logins open.

Examples:
  gpu doctor
  gpu doctor --hooks
  gpu doctor --config new.toml --json
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from gpucoord.api.cluster import Finding
from gpucoord.cli.output.json_result import print_json
from gpucoord.cli.output.terminal import labelled, wrap
from gpucoord.cli.setup import doctor_checks
from gpucoord.cli.team.new_nodes import join_new_nodes
from gpucoord.client import team_file
from gpucoord.client.connect import reach
from gpucoord.client.connection import NobodyListens
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.config.keys import LIMITS
from gpucoord.config.paths import config_path
from gpucoord.config.read import load
from gpucoord.model.settings import Hook, Settings

STYLES = {"ok": "green", "warning": "yellow", "problem": "red"}
MARGIN = 9


def configure(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--hooks", action="store_true", help="Send a trial message through each hook.")
    what.add_argument("--config", metavar="FILE", type=Path, help="Check only this file, and connect to nothing.")
    parser.add_argument("--json", action="store_true", help="Print JSON. With --config, print the settings as read.")


def run(args: argparse.Namespace) -> int:
    if args.config:
        if not args.config.exists():
            raise BadRequest(f"there is no file {args.config}: check the path")
        settings = load(args.config)
        if args.json:
            print_json(_as_understood(settings))
            return 0
        findings = list(doctor_checks.check_config(args.config, settings))
    else:
        findings = _examine(args.hooks)
    if args.json:
        print_json([finding._asdict() for finding in findings])
    else:
        for finding in findings:
            print(labelled(finding.level, f"{finding.subject}: {finding.text}", MARGIN, STYLES[finding.level]))
            if finding.fix:
                print("\n".join(wrap(f"fix: {finding.fix}", " " * MARGIN, "dim")))
    problems = {finding.subject for finding in findings if finding.level == "problem"}
    return BadRequest.exit_code if "config" in problems else int(bool(problems))


def _examine(trial: bool) -> list[Finding]:
    settings = None
    try:
        settings = load(config_path())
        findings = list(doctor_checks.check_config(config_path(), settings))
    except BadRequest as error:
        findings = [Finding("problem", "config", str(error), "edit that file; the edit applies at once")]
    try:
        with reach(may_prompt=True) as backend:
            if (its_own := backend.check_itself()) is not None:
                return findings + its_own
            join_new_nodes(backend, needed=())
            # A coordinator that reads the same broken config passes on the same error.
            running = doctor_checks.check_running(backend)
            findings += [each for each in running if settings or findings[0].text not in each.text]
            findings += doctor_checks.check_hooks(backend, trial)
            findings += doctor_checks.check_slack(backend)
    except GpuError as error:
        if not isinstance(error, NobodyListens) or team_file.load():
            findings.append(Finding("problem", "coordinator", str(error)))
        elif settings:
            findings += doctor_checks.check_without_coordinator(settings)
            findings += doctor_checks.check_hooks_from_here(settings, trial)
            findings += doctor_checks.check_slack_from_here(settings)
    return findings


def _as_understood(settings: Settings) -> dict[str, object]:
    """Return the settings as JSON, with times in seconds and sizes in MiB."""
    nodes = {spec.name: {key: value for key, value in vars(spec).items() if key != "name"} for spec in settings.nodes}
    understood = asdict(settings)
    quotas = understood.pop("quotas")
    for name, quota in quotas.pop("nodes").items():
        nodes[name] |= {key: quota[key] for key in LIMITS}
    return understood | dict(quotas) | {"nodes": nodes, "hooks": list(map(_without_secrets, settings.hooks))}


def _without_secrets(hook: Hook) -> dict[str, object]:
    """Return the hook as JSON. A command's arguments are left out too, because they may hold a secret URL."""
    shown = {key: getattr(hook, key) for key in ("label", "kind", "events", "users", "timeout")}
    for stem, secret in (("url", hook.url), ("secret", hook.secret)):
        if secret:
            shown[secret.key.rpartition(".")[2]] = secret.env or secret.file or f"(the {stem} is not shown)"
    return shown | ({"command": hook.command[0]} if hook.command else {})
