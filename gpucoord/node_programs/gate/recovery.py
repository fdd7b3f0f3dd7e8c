"""What a gate tells a coordinator whose ledger is a copy, and so may lack the newest changes."""

import contextlib
import json
import os
import time

from gpucoord.node_programs.common import files, terms
from gpucoord.node_programs.common.files import MAIN, Run
from gpucoord.node_programs.common.json_types import Any, FoundNotes, RecentRun, Report, WaitingJob
from gpucoord.node_programs.jobs.lease_watch import SessionWatch

RUNS_PER_PAGE = 1000  # another page may follow a full page


def recent_runs(node: str, seconds: float, page: int, ends_starts: bool) -> list[RecentRun | None]:
    """Return one page of the runs that are recent or not over. A run that has not started is None.

    With `ends_starts`, such a run can no longer start. An earlier coordinator may have ordered it a moment ago.
    """
    runs, since = (
        [run for run in files.all_runs() if run.key[1] == node and run.has("lease.json")],
        time.time() - seconds,
    )
    recent = [run for run in runs if os.path.getmtime(run.path("lease.json")) >= since or not run.is_over]
    recent.sort(key=lambda run: run.directory)
    return [_describe(run, ends_starts) for run in recent[page * RUNS_PER_PAGE : (page + 1) * RUNS_PER_PAGE]]


def _describe(run: Run, ends_starts: bool) -> RecentRun | None:
    if not (ends_starts or run.has(f"{MAIN}.window")):
        return None
    (token, _, attempt), lease = run.key, run.lease()
    with contextlib.suppress(KeyError), contextlib.closing(SessionWatch(run)) as watch:
        report: Report | None = {"outcome": "exited"} if run.is_over and lease["shell"] else watch.check()
        if "process" not in run.window(MAIN):
            return None
        return {
            "id": lease["id"],
            "shell": lease["shell"],
            "user": lease.get("user"),
            "token": token,
            "attempt": attempt,
            "rank": lease["rank"],
            "uuids": [each for each in lease["variables"]["NVIDIA_VISIBLE_DEVICES"].split(",") if each != "none"],
            "lent": [uuid for _, uuid in lease.get("all_gpus", ()) if uuid in lease.get("lent", ())],
            "share_mib": lease["added"].get("GPU_MEMORY_MIB", 0),
            "cpus": lease.get("cpus", []),
            "memory_mib": lease.get("memory_mib", 0),
            "seconds_ago": time.time() - os.path.getmtime(run.path("lease.json")),
            "awaits_go": "NNODES" in lease["added"] and not run.orders().get("go"),
            "ending": report if report and report["outcome"] != "running" else None,
        }
    return None


def waiting_jobs(node: str) -> list[WaitingJob]:
    """Return whose job files are here. Their commands stay on the node."""
    found: list[WaitingJob] = []
    for token in files.job_files(node):
        with contextlib.suppress(OSError, ValueError):
            if job := files.read_job(path := files.job_path(token, node)):
                age = time.time() - os.path.getmtime(path)
                found.append({"token": token, "user": job.get("user"), "seconds_ago": age})
    return found


def read_notes(ledger: str, node: str) -> FoundNotes | None:
    with contextlib.suppress(OSError, ValueError):
        path = _notes_path(ledger, node)
        return {"notes": files.read_json(path), "seconds_ago": time.time() - os.path.getmtime(path)}
    return None


def write_notes(ledger: str, node: str, notes: dict[str, Any]) -> None:
    files.make_private_dir(terms.folder())
    files.write(_notes_path(ledger, node), json.dumps(notes))


def _notes_path(ledger: str, node: str) -> str:
    return os.path.join(terms.folder(), f"{ledger}.{node}.notes")
