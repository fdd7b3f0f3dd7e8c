"""Finds the files that a job made or changed in its project's place."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator

from gpucoord.node_programs.common.json_types import ResultFile, Results
from gpucoord.node_programs.project import listing, writing
from gpucoord.node_programs.project.digests import kind_of
from gpucoord.node_programs.project.store import Store
from gpucoord.node_programs.project.travel import run_times
from gpucoord.node_programs.project.travel.place import Place, all_places

CACHES = frozenset((".cache", ".triton", ".pytest_cache", ".ruff_cache", ".mypy_cache"))


def find(token: str, label: str, wanted: list[str], seconds: float | None) -> Results | None:
    """Return None if the job has not run in any place here.

    With `wanted` paths, return all files under those, whichever job made them. The search ends after `seconds`.
    """
    for name in os.listdir(all_places()) if os.path.isdir(all_places()) else ():
        root = os.path.join(all_places(), name)
        if spans := run_times.of(root, token):
            return _search(root, spans, label, wanted, time.monotonic() + (seconds or float("inf")))
    return None


def _search(root: str, spans: list[tuple[int, int]], label: str, wanted: list[str], deadline: float) -> Results:
    place = Place(root, Store.of(root))
    place.read_record()
    found: dict[str, ResultFile] = {}
    first, later = min(began for began, _ in spans), []
    for path, status in _files(place, wanted, deadline):
        if not wanted and max(status.st_mtime_ns, status.st_ctime_ns) < first:
            continue
        is_link = stat.S_ISLNK(status.st_mode)
        target = os.readlink(os.path.join(root, path)).replace(f"{root}/", "../" * path.count("/")) if is_link else ""
        if (is_link and not writing.stays_inside(path, target)) or (path not in wanted and place.is_as_sent(path)):
            continue
        # Two jobs that ran side by side have written one path. Each gets its own file under the name that it gave.
        name, writer = writing.first_name(path)
        is_own = writer is not None and (writer == label or writer.startswith(f"{label}."))
        times = (status.st_mtime_ns, status.st_ctime_ns)
        if wanted or is_own or (not writer and any(began <= at <= ended for at in times for began, ended in spans)):
            entry: ResultFile = {
                "path": name if writer == label and path not in wanted else path,
                "source": path,
                "kind": "l" + target if is_link else kind_of(status),
                "size": 0 if is_link else status.st_size,
                "mtime_ns": status.st_mtime_ns,
                "sent_digest": place.sent_digest(name),
            }
            if entry["path"] not in found or writer:
                found[entry["path"]] = entry
        elif not writer and status.st_mtime_ns > first:
            later.append(path)
    is_whole = time.monotonic() < deadline
    return {"root": root, "files": list(found.values()), "later": later, "is_whole": is_whole}


def _files(place: Place, wanted: list[str], deadline: float) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the files under the wanted paths. Those in the node's own directory come last, because it may be huge."""
    folders = [] if wanted else [""]
    linked: list[str] = []
    for path in wanted:
        full = os.path.join(place.root, path)
        if os.path.isdir(full):
            folders.append("" if path == "." else f"{path}/")
        elif os.path.isfile(full):
            yield path, os.stat(full)
    named = set(folders)
    while (folders or linked) and time.monotonic() < deadline:
        folder = (folders or linked).pop()
        entries = []
        with contextlib.suppress(OSError), os.scandir(os.path.join(place.root, folder)) as listed:
            entries = list(listed)
        if folder not in named and any(entry.name in listing.SIGNS_OF_AN_ENVIRONMENT for entry in entries):
            continue
        for entry in entries:
            name, path = entry.name, folder + entry.name
            if name in listing.NEVER_LISTED or name in CACHES or name.startswith(listing.MARKER):
                continue
            with contextlib.suppress(OSError):
                is_ours = entry.is_symlink() and place.is_link_to_other(path)
                if entry.is_dir(follow_symlinks=is_ours):
                    (linked if is_ours else folders).append(f"{path}/")
                elif entry.is_symlink() or entry.is_file():
                    yield path, entry.stat(follow_symlinks=is_ours)
