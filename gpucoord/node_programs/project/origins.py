"""What the copies of a place know about its files, so that a fetch can tell one job's results from another's.

A file's change time shows that a job has renamed it, or has copied it with its old date. But a copy's hard links set
that time too. So a copy notes each file's true change time, and on which side the file appeared.
"""

import json
import os
from collections.abc import Iterable

from gpucoord.node_programs.common import files
from gpucoord.node_programs.common.json_types import FileOrigin, Sighting
from gpucoord.node_programs.project.digests import hash_of
from gpucoord.node_programs.project.listing import OWN_FOLDER
from gpucoord.node_programs.project.users import Users


class Origins:
    """There is one record for each folder, so that a new checkpoint does not rewrite the record of a dataset."""

    def __init__(self, root: str) -> None:
        self._folder = os.path.join(root, OWN_FOLDER, "origins")
        self._last_read: tuple[str | None, dict[str, FileOrigin]] = None, {}

    def note(self, copy: str, folder: str, seen: Iterable[tuple[str, os.stat_result, Sighting]]) -> None:
        """`seen` has the names of files in one folder, each with its status from before the link."""
        with Users(self._folder).locked():
            known = self._read(folder)
            before = json.dumps(known)
            for name, status, how in seen:
                if name not in known or known[name]["stamp"] != _stamp(status):
                    known[name] = {"stamp": _stamp(status), "changed_ns": status.st_ctime_ns, "met_by": []}
                origin = known[name]
                origin["changed_ns"] = min(origin["changed_ns"], status.st_ctime_ns)
                if how == "made":
                    origin.update({"changed_ns": status.st_ctime_ns, "made_in": copy, "met_by": []})
                elif how == "met" and copy not in (*origin["met_by"], origin.get("made_in")):
                    origin["met_by"].append(copy)
            if (after := json.dumps(known)) != before:
                files.write(self._path(folder), after)

    def of(self, path: str, status: os.stat_result) -> FileOrigin | None:
        """Return None if the file has been written since, because any job may have done that."""
        folder, name = os.path.split(path)
        if folder != self._last_read[0]:
            self._last_read = folder, self._read(folder)
        origin = self._last_read[1].get(name)
        return origin if origin and origin["stamp"] == _stamp(status) else None

    def _read(self, folder: str) -> dict[str, FileOrigin]:
        return files.read_json(self._path(folder)) or {}

    def _path(self, folder: str) -> str:
        return os.path.join(self._folder, hash_of([os.fsencode(folder)]))


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_mode} {status.st_size} {status.st_mtime_ns}"
