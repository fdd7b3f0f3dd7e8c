"""Chooses the files of a project that travel, and refuses a project that is too large."""

import contextlib
import os
import stat
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from gpucoord.client.travel.fetched_record import FetchedRecord
from gpucoord.common.errors import BadRequest
from gpucoord.common.meanwhile import meanwhile
from gpucoord.common.strings import commas, count, printable
from gpucoord.common.units import format_bytes, format_size
from gpucoord.node_programs.common import host
from gpucoord.node_programs.project import code_rule, freezing, git, listing
from gpucoord.node_programs.project.digests import Digests, hash_of
from gpucoord.node_programs.project.listing import MARKER, Project

if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import Offer

MIB = 2**20
MOST_MIB, MOST_FILES = 1024, 50_000
NAMED = 3
LARGEST_IN_COMMIT = "1m"  # git on the node needs a file's committed content only to show how it was changed


class Outgoing:
    """A project as it would be sent. Making one lists its files and checks their size, but reads none."""

    def __init__(self, directory: str, command: list[str], include: Sequence[str] = ()) -> None:
        self._project, self.directory, self.include = Project(directory), directory, list(include)
        self.root = self._project.root
        assert not listing.holds_home(self.root)
        if top := self._project.unreadable_repository:
            why = git.run(top, "status")[1] or "it takes too long"
            raise BadRequest(f"git must say which files of {top} to send, and `git status` fails there: {why}")
        cache = os.path.join(host.state_dir(), "sent", f"digests-{hash_of([os.fsencode(self.root)])}.json")
        self._digests, self.results = Digests(self.root, cache), FetchedRecord(self.root)
        self._included = [path for word in include for path in islice(self._included_by(word), MOST_FILES + 1)]
        self._untracked = [
            *self._project.untracked,
            *islice(self._project.files_in_untracked_folders(), MOST_FILES + 1),
        ]
        self._found = self._look_at([*self._project.tracked, *self._untracked, *self._included])
        self._named = self._project.named_code(command)
        self._check_size()

    @property
    def left_out(self) -> list[str]:
        """The code that the command names, and that stays here because git ignores it."""
        return sorted(
            os.path.relpath(f"{self.root}/{path}", self._project.directory) for path in self._named - self._found.keys()
        )

    @cached_property
    def at_ns(self) -> int:
        """A moment before any file's content was read."""
        return _time_on_disk(self.root)

    def size_of(self, path: str) -> int:
        return self._digests.sizes[path]

    @cached_property
    def _code(self) -> set[str]:
        paths = self._project.code_among([*self._untracked, *self._included]) | self._named
        return {path for path in paths if path in self._found and self._found[path].st_size <= code_rule.LARGEST}

    @cached_property
    def diff(self) -> bytes:
        return freezing.uncommitted(self._project, self._code)

    def offer(self, submission: str) -> "Offer":
        code: dict[str, str] = {}
        data: dict[str, str] = {}
        status, diff = self._project.status, meanwhile(lambda: self.diff)
        remote = meanwhile(lambda: git.origin(self.root) if status else None)
        for path, found in self._found.items():
            try:
                digest = self._digests.of(path, found)
            except PermissionError:
                raise BadRequest(
                    f"{printable(path)} cannot be read, so it cannot be sent: put it in .gitignore"
                ) from None
            if digest:
                (code if path in self._code else data)[path] = (
                    self._portable(path, digest) if digest[0] == "l" else digest
                )
        self._digests.save(self._found)
        return {
            "code": code,
            "data": data,
            "included": self._included,
            "fetched": {path: self._found[path].st_mtime_ns for path in data if self.results.untouched(path)},
            "submodules": self._project.submodules if status else {},
            "inner": os.path.relpath(self._project.directory, self.root),
            "commit": status.commit if status else None,
            "branch": status.branch if status else None,
            "dirty": bool(diff()) if status else None,
            "sent": {
                "id": submission,
                "root": self.root,
                "directory": self.directory,
                "remote": remote(),
            },
        }

    def pack_of(self, inner: str, commit: str, known: str | None) -> bytes:
        """Return a repository's commit without its history, and without what the commit `known` has."""
        folder = os.path.join(self.root, inner)
        has_known = known and known.isalnum() and git.line(folder, "cat-file", "-t", known) == "commit"
        flags = ("--objects", "--no-walk", f"--filter=blob:limit={LARGEST_IN_COMMIT}")
        objects = git.read(folder, "rev-list", *flags, commit, *([f"^{known}^{{tree}}"] if has_known else []))
        return git.run(folder, "pack-objects", "--stdout", "-q", "--window=0", "--compression=1", given=objects)[0]

    def _portable(self, path: str, digest: str) -> str:
        """A link with an absolute path into the project must lead into the project on the node too."""
        if not digest.startswith(f"l{self.root}/"):
            return digest
        return "l" + os.path.relpath(digest[1:], os.path.join(self.root, os.path.dirname(path)))

    def _included_by(self, word: str) -> Iterator[str]:
        path = self._project.relative(os.path.expanduser(word))
        if path is None or not listing.is_listed(path):
            raise BadRequest(f"--include {word} is not a part of the project {self.root}: copy it there, or link to it")
        if os.path.isdir(os.path.join(self.root, path)):
            found = listing.walk(self.root, "" if path == "." else f"{path}/")
            yield from (each for each in found if not each.endswith("/"))
        elif os.path.lexists(os.path.join(self.root, path)):
            yield path
        else:
            raise BadRequest(f"--include {word}: there is no such file or folder")

    def _look_at(self, paths: list[str]) -> dict[str, os.stat_result]:
        """Leave out what has been deleted, and a link that --include has asked to follow."""
        followed, found = {parent for path in self._included for parent in _parents(path)}, {}
        for path in paths:
            try:
                status = os.lstat(f"{self.root}/{path}")
            except (FileNotFoundError, NotADirectoryError):
                continue
            if stat.S_ISREG(status.st_mode) or (stat.S_ISLNK(status.st_mode) and path not in followed):
                found[path] = status
        return found

    def _check_size(self) -> None:
        total, is_crowded = sum(each.st_size for each in self._found.values()), len(self._found) > MOST_FILES
        if total <= MOST_MIB * MIB and not is_crowded:
            return
        sizes, numbers = Counter[str](), Counter[str]()
        for path, found in self._found.items():
            top = "".join(path.partition("/")[:2])
            sizes[top] += found.st_size
            numbers[top] += 1
        biggest = [
            f"{printable(top)} ({format_bytes(sizes[top])} in {count(numbers[top], 'file')})"
            for top, _ in (numbers if is_crowded else sizes).most_common(NAMED)
        ]
        how = "Put data in .gitignore" if self._project.status else "Run `git init`, put data in .gitignore"
        raise BadRequest(
            f"{self.root} is too large to send: the limit is {format_size(MOST_MIB)} in {MOST_FILES:,} files. "
            f"Its biggest parts are {commas(biggest)}. {how}, and copy it to the node once with rsync. "
            "Or add --chdir DIR, to run in a directory that is on the node already"
        )


def _parents(path: str) -> Iterator[str]:
    while path := os.path.dirname(path):
        yield path


def _time_on_disk(root: str) -> int:
    """The times of files come from their disk's clock, and a file server's clock can be behind this machine's."""
    path = os.path.join(root, MARKER + os.urandom(8).hex())
    with contextlib.suppress(OSError), open(path, "x") as file:
        os.unlink(path)
        return os.fstat(file.fileno()).st_mtime_ns
    return time.time_ns()
