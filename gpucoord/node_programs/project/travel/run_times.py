"""Notes in a project's place when each job ran. A job's results are the files that changed between those times.

The times come from files in the place, because the clock of an NFS server can differ from the node's. Each run has the
file `.gpu/runs/SUBMISSION.TOKEN.NODE.ATTEMPT`. It outlasts `gpu clean`, so that results can always be fetched.
"""

import contextlib
import json
import os

from gpucoord.node_programs.common import files
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.project.listing import OWN_FOLDER

STILL_RUNS = 2**63


def path_for(root: str, run: Run) -> str:
    submission = os.path.basename(run.lease()["job"]).partition(".")[0]  # The members of a sweep have the sweep's.
    return os.path.join(_folder(root), f"{submission}.{os.path.basename(run.directory)}")


def begin(path: str, copy: str | None) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    files.write(path, json.dumps([None, copy]))


def end(path: str) -> None:
    files.write(path, json.dumps([os.stat(path).st_mtime_ns, files.read_json(path)[1]]))


def of(root: str, token: str, of_others: bool = False) -> list[tuple[int, int, str | None]]:
    """Return when each run of a job, a member or a sweep began and ended in this place, and the copy that it ran in."""
    spans = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for name in os.listdir(_folder(root)):
            if (token in name.split(".")[:2]) != of_others and not name.endswith(".partial"):
                path = os.path.join(_folder(root), name)
                (began, copy), written = files.read_json(path), os.stat(path).st_mtime_ns
                spans.append((began, written, copy) if began else (written, STILL_RUNS, copy))
    return spans


def _folder(root: str) -> str:
    return os.path.join(root, OWN_FOLDER, "runs")
