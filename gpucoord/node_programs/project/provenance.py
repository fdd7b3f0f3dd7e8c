"""Tells a job's owner what ran: the command, the directory, the commit and the diff. The ledger has none of it."""

import contextlib
import json
import os
from collections.abc import Collection

from gpucoord.node_programs.common import files, host
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.json_types import JobFile, Provenance

MOST_NAMED = 100


def of_job(job: JobFile) -> Provenance:
    code = job.get("code")
    sent = code.get("sent") if code else None
    facts: Provenance = {
        "command": job.get("command"),
        "image": job["container"]["image"] if "container" in job else None,
        "directory": sent["directory"] if sent else job.get("directory"),
        "owner": job.get("env", {}).get("GPU_USER"),
        "sent_to": job["directory"] if sent else None,
        "copy": None,
        "frozen_files": [],
        "code": {
            "commit": code["commit"] if code else None,
            "branch": code["branch"] if code else None,
            "dirty": code["dirty"] if code else None,
        },
    }
    if batch := job.get("batch"):
        facts["streams"], facts["submitted_in"] = [batch["input"], batch["output"], batch["error"]], batch["submit_dir"]
    return facts


def record(run: Run, job: JobFile, command: list[str], copy: str | None, frozen_files: list[str]) -> None:
    """Keep the facts beside the log, because people ask about a checkpoint long after the job's recipe has gone."""
    with contextlib.suppress(OSError):
        run.write(
            "provenance.json", dict(of_job(job), command=command, copy=copy, frozen_files=frozen_files[:MOST_NAMED])
        )
        if diff := _diff_path(job):
            try:
                os.link(diff, run.path("code.diff"))  # The members of a sweep then share one file.
            except OSError:
                files.write(run.path("code.diff"), _read(diff) or "")


def find(tokens: Collection[str], with_diff: bool) -> dict[str, Provenance]:
    """Return the facts of those leases that have a run, a job file or a recipe in this home."""
    found: dict[str, Provenance] = {}
    for folder in ("runs", "jobs", "recipes"):
        for path in _paths_of(folder, set(tokens) - found.keys()):
            with contextlib.suppress(OSError, json.JSONDecodeError):
                facts, diff = _of_run(path) if folder == "runs" else _of_job_file(path)
                if facts and with_diff:
                    facts["diff"] = _read(diff) if diff else None
                if facts:
                    found[os.path.basename(path)[:32]] = facts
    return found


def remove_those_of(account: str | None) -> None:
    """Remove the commands and diffs of one account of a shared login, or of everybody. The logs stay."""
    login, runs = host.user_name(os.getuid()), os.path.join(host.state_dir(), "runs")
    for name in files.names_in(runs):
        with contextlib.suppress(OSError, ValueError):
            facts, diff = _of_run(os.path.join(runs, name))
            if facts and diff and account in (None, facts.get("owner") or login):
                files.remove(diff)
                files.remove(os.path.join(runs, name, "provenance.json"))


def _of_run(folder: str) -> tuple[Provenance | None, str | None]:
    return files.read_json(os.path.join(folder, "provenance.json")), os.path.join(folder, "code.diff")


def _of_job_file(path: str) -> tuple[Provenance | None, str | None]:
    job = files.read_job(path)
    return (of_job(job), _diff_path(job)) if job else (None, None)


def _paths_of(folder: str, tokens: Collection[str]) -> list[str]:
    """Return the paths in the folder that belong to these leases, with a lease's last attempt last."""
    full = os.path.join(host.state_dir(), folder)
    names = [name for name in files.names_in(full) if name[:32] in tokens] if tokens else []
    return [os.path.join(full, name) for name in sorted(names, key=lambda name: name.rpartition(".")[2].zfill(10))]


def _diff_path(job: JobFile) -> str | None:
    code = job.get("code")
    return (
        os.path.join(host.state_dir(), "code", code["store"], f"{code['diff']}.diff") if code and code["diff"] else None
    )


def _read(path: str) -> str | None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        return file.read().decode("utf-8", "surrogateescape")
    return None
