"""Finds the files that a job made or changed in its project's place."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from functools import cached_property

from gpucoord.node_programs.common import files
from gpucoord.node_programs.common.json_types import ResultFile, Results
from gpucoord.node_programs.project import listing, writing
from gpucoord.node_programs.project.digests import kind_of
from gpucoord.node_programs.project.origins import Origins
from gpucoord.node_programs.project.store import Store
from gpucoord.node_programs.project.travel import run_times
from gpucoord.node_programs.project.travel.place import Place, all_places

CACHES = frozenset((".cache", ".triton", ".pytest_cache", ".ruff_cache", ".mypy_cache"))


def find(token: str, label: str, wanted: list[str], seconds: float | None) -> Results | None:
    """Return None if the job has not run in any place here.

    With `wanted` paths, return all files under those, whichever job made them. The search ends after `seconds`.
    """
    for root in files.paths_in(all_places()):
        if spans := run_times.of(root, token):
            return _search(_Runs(root, token, spans), label, wanted, time.monotonic() + (seconds or float("inf")))
    return None


class _Runs:
    """A job's runs in a place. Where nothing says which of two jobs wrote a file, it counts for both."""

    def __init__(self, root: str, token: str, spans: list[tuple[int, int, str | None]]) -> None:
        self.root, self._token, self._spans = root, token, spans
        self.first = min(began for began, _, _ in spans)
        self._origins = Origins(root)

    @cached_property
    def _of_others(self) -> list[tuple[int, int, str | None]]:
        return run_times.of(self.root, self._token, of_others=True)

    def ran_at(self, moment: int) -> bool:
        return bool(_copies_at((moment,), self._spans))

    def have_written(self, path: str, status: os.stat_result) -> bool:
        origin = self._origins.of(path, status)
        times = status.st_mtime_ns, origin["changed_ns"] if origin else status.st_ctime_ns
        copies = _copies_at(times, self._spans)
        if not (origin and copies):
            return bool(copies)
        if "made_in" in origin:
            return origin["made_in"] in copies
        # A job in a copy can write to the place by its full path, so such a file is its own if no other job ran.
        return not (copies.issubset(origin["met_by"]) and _copies_at(times, self._of_others) - copies)


def _copies_at(times: tuple[int, ...], spans: list[tuple[int, int, str | None]]) -> set[str | None]:
    """Return where jobs ran at these times. None stands for the place itself."""
    return {copy for began, ended, copy in spans if any(began <= at <= ended for at in times)}


def _search(runs: _Runs, label: str, wanted: list[str], deadline: float) -> Results:
    root, first = runs.root, runs.first
    place = Place(root, Store.of(root))
    place.read_record()
    found: dict[str, ResultFile] = {}
    later = []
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
        if wanted or is_own or (not writer and runs.have_written(path, status)):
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
        elif not writer and status.st_mtime_ns > first and not runs.ran_at(status.st_mtime_ns):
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
