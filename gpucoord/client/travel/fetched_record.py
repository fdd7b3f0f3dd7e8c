"""What this machine remembers of the results that it has put in a folder.

A file that is still as it was fetched is not its owner's work. It may be replaced by a later result, and it must not go
back to a node in place of one.
"""

import contextlib
import json
import os
from typing import NamedTuple

from gpucoord.node_programs.common import files, host
from gpucoord.node_programs.project.digests import hash_of


class FetchedFile(NamedTuple):
    path: str  # the name that the job gave it
    submission: str
    node: str
    version: str  # on the node
    stamp: str  # here


class FetchedRecord:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._path = os.path.join(host.state_dir(), "sent", f"fetched-{hash_of([os.fsencode(folder)])}.json")
        self.last_node, self.last_disk, self._files = self._read()
        self._new: dict[str, FetchedFile] = {}
        self._names: dict[str, set[str]] = {}
        for name, file in self._files.items():
            self._names.setdefault(file.path, set()).add(name)

    def untouched(self, name: str) -> FetchedFile | None:
        """Return what is known of this file, if nobody has changed it since it was fetched."""
        file = self._files.get(name)
        return file if file and file.stamp == self._stamp(name) else None

    def copies_of(self, path: str) -> dict[str, FetchedFile]:
        """Return the files here that were fetched for this path of a job, by their names."""
        return {name: self._files[name] for name in self._names.get(path, ()) if self._stamp(name)}

    def add(self, name: str, path: str, submission: str, node: str, version: str) -> None:
        self._files[name] = self._new[name] = FetchedFile(path, submission, node, version, self._stamp(name))
        self._names.setdefault(path, set()).add(name)

    def save(self) -> None:
        """Read the record again first, because another `gpu` may have fetched meanwhile."""
        known = {name: file for name, file in (self._read()[2] | self._new).items() if self._stamp(name)}
        files.make_private_dir(os.path.dirname(self._path))
        files.write(self._path, json.dumps({"last_node": self.last_node, "last_disk": self.last_disk, "files": known}))

    def _read(self) -> tuple[str | None, str | None, dict[str, FetchedFile]]:
        with contextlib.suppress(ValueError):
            if found := files.read_json(self._path):
                known = {name: FetchedFile(*file) for name, file in found["files"].items()}
                return found["last_node"], found["last_disk"], known
        return None, None, {}

    def _stamp(self, name: str) -> str:
        try:
            found = os.lstat(os.path.join(self._folder, name))
        except (FileNotFoundError, NotADirectoryError):
            return ""
        return f"{found.st_size} {found.st_mtime_ns} {found.st_ino}"
