"""Puts a job's results into a folder on this machine. It trusts no path that a node gives, and loses no file here."""

import contextlib
import filecmp
import os
import shutil
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import TYPE_CHECKING

from gpucoord.client.travel.fetched_record import FetchedRecord
from gpucoord.client.travel.sent_record import SentRecord
from gpucoord.node_programs.project import writing
from gpucoord.node_programs.project.digests import Digests, hash_of
from gpucoord.node_programs.project.listing import MARKER, OWN_FOLDER

if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import ResultFile

# A file in .git can make git run a program. A Mac's disk takes these names in any case.
CLOSED_FOLDERS = frozenset((".git", OWN_FOLDER))
INVISIBLE = dict.fromkeys([*range(0x200C, 0x2010), *range(0x202A, 0x202F), *range(0x206A, 0x2070), 0xFEFF])  # to HFS+


@dataclass
class Fetched:
    """What a fetch did. Paths are relative to the destination."""

    files: list[str] = field(default_factory=list)
    size: int = 0
    kept_both: dict[str, str] = field(default_factory=dict)  # by a file's second name, the path that it had
    refused: dict[str, str] = field(default_factory=dict)  # why each of these files is not here
    too_large: dict[str, int] = field(default_factory=dict)
    unchanged: int = 0
    later: list[str] = field(default_factory=list)  # the files that changed after the job's end
    is_whole: bool = True


class Destination:
    def __init__(self, folder: str, record: SentRecord, label: str, fetched: Fetched) -> None:
        self.folder, self._record, self._label, self._fetched = os.path.realpath(folder), record, label, fetched
        self._known = FetchedRecord(self.folder)
        self._partials = os.path.join(self.folder, OWN_FOLDER, "fetching")

    def problem(self, result: "ResultFile") -> str | None:
        """Return why this result must not be written."""
        path, kind = result["path"], result["kind"]
        if "\0" in path + kind or os.path.isabs(path) or {"", ".", ".."} & set(path.split("/")):
            return "its path is not a path in the project"
        parent = os.path.realpath(os.path.join(self.folder, os.path.dirname(path)))
        if not self._is_open(os.path.join(parent, os.path.basename(path))):
            return "it would be written outside the project. `gpu fetch --to DIR` puts it in another folder"
        if kind[0] == "l" and not self._is_safe_link(parent, kind[1:]):
            return "it is a link that leads out of the project"
        return None

    def has(self, result: "ResultFile") -> bool:
        """Whether this version was fetched before, and is still here."""
        return any(file.version == _version(result) for file in self._known.copies_of(result["path"]).values())

    def partial_of(self, result: "ResultFile") -> str:
        """Return where a result is collected. Its name fits only one version, so a later fetch can go on with it."""
        if not os.path.isdir(self._partials):
            os.makedirs(self._partials)
            writing.write(os.path.join(self._partials, ".gitignore"), "f", [b"*\n"])
        name = f"{self._record.submission} {result['source']} {_version(result)}"
        return os.path.join(self._partials, hash_of([os.fsencode(name)]))

    def put(self, result: "ResultFile", node: str) -> None:
        """Give a result that has arrived whole its name."""
        path, partial = result["path"], self.partial_of(result)
        if problem := self.problem(result):  # A link that came earlier may have changed where the path leads.
            self._fetched.refused[result["path"]] = problem
            os.unlink(partial)
            return
        if result["kind"][0] == "l":
            os.unlink(partial)
            os.symlink(result["kind"][1:], partial)
        else:
            mode = os.stat(partial).st_mode
            os.chmod(partial, mode | (mode & 0o444) >> 2 if result["kind"] == "x" else mode)
            os.utime(partial, ns=(result["mtime_ns"], result["mtime_ns"]))
        name = path if _are_equal(partial, self._full(path)) else None
        if name:
            os.unlink(partial)
            self._fetched.unchanged += 1
        else:
            name = self._name_for(result, node)
            _move(partial, self._full(name))
            self._fetched.files.append(name)
            self._fetched.size += result["size"]
        self._known.add(name, path, self._record.submission, node, _version(result))
        if name != path:
            self._fetched.kept_both[name] = path

    def close(self) -> None:
        """Keep only the parts of files that a later fetch can go on with."""
        self._known.save()
        with contextlib.suppress(OSError):
            if os.listdir(self._partials) == [".gitignore"]:
                shutil.rmtree(self._partials)
                os.rmdir(os.path.dirname(self._partials))

    def _name_for(self, result: "ResultFile", node: str) -> str:
        path = result["path"]
        if not os.path.lexists(self._full(path)):
            return path
        for name, file in self._known.copies_of(path).items():
            if (file.submission, file.node) == (self._record.submission, node) and self._known.untouched(name):
                return name  # This is an earlier state of the same file.
        if self._may_replace(result):
            return path
        return os.path.relpath(writing.second_name(self._full(path), self._label), self.folder)

    def _may_replace(self, result: "ResultFile") -> bool:
        """Our file must be as it was at the submission. It must also have been sent, or be an earlier result."""
        path = result["path"]
        if self.folder != self._record.root or os.lstat(self._full(path)).st_ctime_ns >= self._record.at_ns:
            return False
        sent = result["sent_digest"]
        return bool(self._known.untouched(path) or (sent and sent == Digests(self.folder).of(path)))

    def _full(self, path: str) -> str:
        return os.path.join(self.folder, path)

    def _is_safe_link(self, folder: str, target: str) -> bool:
        """In `a/..`, a later result could make `a` a link, and so change where this one leads."""
        after_a_name = dropwhile(lambda part: part in ("", ".", ".."), target.split("/"))
        return ".." not in after_a_name and self._is_open(os.path.realpath(os.path.join(folder, target)))

    def _is_open(self, path: str) -> bool:
        parts = os.path.relpath(path, self.folder).split("/")
        return parts[0] != ".." and CLOSED_FOLDERS.isdisjoint(part.translate(INVISIBLE).lower() for part in parts)


def _version(result: "ResultFile") -> str:
    return f"{result['kind']} {result['size']} {result['mtime_ns']}"


def _are_equal(new: str, old: str) -> bool:
    if os.path.islink(new) or os.path.islink(old):
        return os.path.islink(new) and os.path.islink(old) and os.readlink(new) == os.readlink(old)
    filecmp.clear_cache()
    return os.path.isfile(old) and filecmp.cmp(new, old, shallow=False)


def _move(partial: str, name: str) -> None:
    """The file's folder can be on another disk, and a copy must not follow a link that has the file's name."""
    os.makedirs(os.path.dirname(name), exist_ok=True)
    if os.path.isfile(name) and not os.path.islink(partial):  # A private file stays private.
        os.chmod(partial, os.stat(partial).st_mode & (os.stat(name).st_mode | 0o700))
    beside = os.path.join(os.path.dirname(name), MARKER + os.path.basename(partial))
    shutil.move(partial, beside)
    try:
        os.replace(beside, name)
    except OSError:
        os.unlink(beside)
        raise
