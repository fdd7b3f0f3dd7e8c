"""Removes old files from a node for `gpu clean`, and measures them for `gpu doctor`."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator, Mapping

from gpucoord.node_programs.common import files, host, wire
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.json_types import Any, Cleaned, DiskUse
from gpucoord.node_programs.jobs import recipes
from gpucoord.node_programs.jobs.starting import tmux
from gpucoord.node_programs.project import code_copy, store
from gpucoord.node_programs.project.listing import OWN_FOLDER

COUNTING_S = 5


def measure(node: str) -> DiskUse:
    """Count the files under `runs/` for at most COUNTING_S. Also check that the home is writable, and ask for tmux."""
    count = size = 0
    deadline = time.monotonic() + COUNTING_S
    for stat in _contents(_folder("runs")):
        count, size = count + 1, size + stat.st_blocks * 512
        if time.monotonic() > deadline:
            break
    versions, unwritable = {"tmux": tmux.version()}, None
    try:
        files.check_writable()
    except OSError as error:
        unwritable = error.strerror
    return {"folder": host.state_dir(), "files": count, "bytes": size, "versions": versions, "unwritable": unwritable}


def clean(node: str, others: list[str], live: list[str], user: str | None, older_s: float, dry_run: bool) -> Cleaned:
    """Remove the files of this user's leases that are older than `older_s`.

    `others` are the nodes that are cleaned separately, and that may share this home. `live` has the ids of the leases
    and sweeps that have not ended.
    """
    before, leases, size = time.time() - older_s, set(), 0

    def remove(path: str) -> None:
        nonlocal size
        size += sum(found.st_blocks * 512 for found in _contents(path))
        if not dry_run:
            delete = shutil.rmtree if os.path.isdir(path) else files.remove
            delete(path)

    for run in files.all_runs():
        lease = run.lease()
        label = str(lease.get("id", ""))
        is_ours = run.key[1] not in others and _is_users(lease, user) and label.partition(".")[0] not in live
        if is_ours and _has_ended(run, node) and _newest(run.directory) < before:
            leases.add(label)
            if not dry_run:
                run.give_up_claim()
                _finish_copy_of(run)
            remove(run.directory)
    for path in files.paths_in(recipes.folder()):
        with contextlib.suppress(OSError, ValueError):
            is_here = os.path.basename(path)[33 : -len(".json")] not in others
            if is_here and os.path.getmtime(path) < before and _is_users(files.read_json(path) or {}, user):
                remove(path)
    for path in files.paths_in(_folder("slurm")):
        if os.path.basename(path).partition(".")[0] not in live and os.path.getmtime(path) < before:
            remove(path)
    for path in store.unneeded_files(older_s):
        with contextlib.suppress(FileNotFoundError):
            remove(path)
    return {"leases": sorted(leases - {""}), "bytes": size}


def _finish_copy_of(run: Run) -> None:
    """If the node lost power, the job's copy of its project is still there, and may have its last results."""
    copy = (run.read("provenance.json") or {}).get("copy")
    if copy and os.path.isdir(copy):
        code_copy.finish_abandoned(copy.rpartition(f"/{OWN_FOLDER}/")[0])


def _is_users(record: Mapping[str, Any], user: str | None) -> bool:
    return (record.get("user") or "").strip() == (user or "")


def _has_ended(run: Run, node: str) -> bool:
    """A reservation's shell can outlive its lease. Another node's processes cannot be seen, so its files decide."""
    if run.key[1] == node:
        return not run.live_windows()
    return all(run.has(f"{window}.exit") for window in run.windows())


def _newest(folder: str) -> float:
    return max(found.st_mtime for found in _contents(folder))


def _contents(path: str) -> Iterator[os.stat_result]:
    """Yield the stat of the path, and of everything under it."""
    with contextlib.suppress(FileNotFoundError):
        yield os.lstat(path)
    for inner in () if os.path.islink(path) else files.paths_in(path):
        yield from _contents(inner)


def _folder(name: str) -> str:
    return os.path.join(host.state_dir(), name, "")  # the final slash makes lstat follow a link to another disk


def main(verb: str, args: dict[str, Any], state_home: str | None) -> None:
    wire.answer_call((measure, clean), verb, args, state_home)
