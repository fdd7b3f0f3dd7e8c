"""The lasting place on a node of a project that travels. Environments, caches and results stay there between jobs.

~/gpu-projects/NAME-ID/
    .git/                The commits that were sent, without their history.
    .gpu/sent.json       What was last put in each path, so that a file that a job made is never taken for ours.
    .gpu/lock, user-*    The jobs that run in the place itself. While there are any, its code does not change.
    .gpu/runs/           When each job ran, which tells its results from the other files.
    .gpu/origins/        What the copies of the place know about who made a file.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator

from gpucoord.node_programs.common import files
from gpucoord.node_programs.common.json_types import FileKind, JobCode, SentFiles, Version
from gpucoord.node_programs.project import code_rule, git, git_checkout, listing, writing
from gpucoord.node_programs.project.digests import Changed, Digests, chunks_of, hash_of
from gpucoord.node_programs.project.listing import OWN_FOLDER
from gpucoord.node_programs.project.store import DAY_S, Store
from gpucoord.node_programs.project.users import Users


def all_places() -> str:
    return os.path.join(os.path.realpath(os.path.expanduser("~")), "gpu-projects")


def root_for(origin: str, owner: str) -> str:
    """Return the place of the project whose path is `origin` on its owner's machine. People may share a login."""
    name = re.sub(r"[^\w.-]+", "-", os.path.basename(origin))[:60].strip(".-") or "project"
    return os.path.join(all_places(), f"{name}-{hash_of([os.fsencode(f'{owner} {origin}')])[:8]}")


class Place:
    """Change a place only inside `locked`."""

    def __init__(self, root: str, store: Store) -> None:
        self.root, self._store = root, store
        self._own = os.path.join(root, OWN_FOLDER)
        self.users, self.digests = Users(self._own), Digests(root, store.path("digests.json"))
        self._sent: SentFiles = {"code": {}, "data": {}, "lasting": [], "head": None, "other": None}
        self._real_folders = {""}
        self._has_news = False
        self.set_aside: dict[str, str] = {}  # the new name of each result that a file from the client has replaced

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        os.makedirs(all_places(), mode=0o700, exist_ok=True)
        with self.users.locked():
            if not self.read_record():
                files.write(os.path.join(self._own, ".gitignore"), "*\n")
            self._real_folders = {""}
            try:
                yield
            finally:  # What arrived before a link was cut is not sent again.
                self.digests.save()
                if self._has_news:
                    files.write(os.path.join(self._own, listing.SENT_RECORD), json.dumps(self._sent))

    def read_record(self) -> bool:
        record = files.read_json(os.path.join(self._own, listing.SENT_RECORD))
        self._sent, self._has_news = record or self._sent, False
        return bool(record)

    def sent_digest(self, path: str) -> str | None:
        return self._sent["code"].get(path) or self._sent["data"].get(path)

    def is_as_sent(self, path: str) -> bool:
        """Whether gpucoord wrote the file that has this path now, and not a job."""
        digest = self.sent_digest(path)
        return bool(digest) and path not in self._sent["lasting"] and self.digests.of(path) == digest

    def lacking_data(self, data: dict[str, str], fetched: dict[str, int]) -> list[str]:
        """Return the data files to send. One that a job has changed here stays, unless its owner has changed it too.

        `fetched` has the times of the results that their owner has only fetched. Those replace no newer file.
        """
        lacking = []
        for path, digest in data.items():
            if self._sent["data"].get(path) == digest:
                if not os.path.lexists(os.path.join(self.root, path)):
                    lacking.append(path)
            elif path in fetched and _modified_ns(os.path.join(self.root, path)) > fetched[path]:
                continue
            elif self.digests.of(path) == digest:  # It is a result that was fetched, and has come back.
                self._sent["data"][path], self._has_news = digest, True
                if self._sent["code"].pop(path, None) != digest:
                    self._sent["lasting"].append(path)
            else:
                lacking.append(path)
        return sorted(lacking)

    def has_arrived(self, path: str, version: Version) -> bool:
        """A link needs no content. A file may be here from a transfer that was cut."""
        return version["data"][path][0] == "l" or os.path.exists(self._arriving(path, version["data"][path]))

    def let_arrive(self, path: str, version: Version, chunks: Iterable[bytes]) -> None:
        """Write a data file beside the project. This needs no lock."""
        writing.write(self._arriving(path, version["data"][path]), version["data"][path], chunks)

    def put_arrived(self, paths: Iterable[str], version: Version, lasting: Collection[str] = ()) -> None:
        for path in paths:
            digest = version["data"][path]
            if digest[0] == "l":
                self.let_arrive(path, version, ())
            elif not self.has_arrived(path, version):  # Another submission has changed it meanwhile.
                raise Changed(path)
            self._put(path, digest, "data")
            if path in lasting:
                self._sent["lasting"].append(path)

    def remove_old_arrivals(self) -> None:
        """Remove what a transfer that was cut, and was never repeated, has left."""
        with os.scandir(self._own) as entries:
            for entry in entries:
                if (
                    entry.name.startswith(("arriving-", listing.MARKER))
                    and time.time() - entry.stat(follow_symlinks=False).st_mtime > DAY_S
                ):
                    files.remove(entry.path)

    def remove_other_data(self, version: Version) -> None:
        """Remove the data that the project no longer has, unless a job runs that may be reading it."""
        others = self._sent["data"].keys() - version["data"].keys() - version["code"].keys()
        if (others := others.difference(self._sent["lasting"])) and not self.users.are_there_others():
            for path in others:
                self._remove(path)

    def restore_data(self, version: Version) -> None:
        """Bring back the data that a later submission has removed, such as one from another branch."""
        for path in version["data"].keys() - self._sent["data"].keys():
            kept = self._store.path(f"{version['data'][path]}.data")
            if not os.path.lexists(os.path.join(self.root, path)):
                with contextlib.suppress(FileNotFoundError), open(kept, "rb") as file:
                    self.let_arrive(path, version, chunks_of(file.fileno(), os.path.getsize(kept)))
                if self.has_arrived(path, version):
                    self.put_arrived([path], version)

    def other_code(self, version: Version) -> set[str]:
        return self._sent["code"].keys() - version["code"].keys() - version["data"].keys()

    def has_commit_of(self, code: JobCode) -> bool:
        return self._sent["head"] == _head_of(code)

    def put_code(self, version: Version, paths: Collection[str], code: JobCode) -> None:
        """Make the place have this version. `paths` are its files that differ here."""
        for path in self.other_code(version):
            self._remove(path)
        for path, content in self._store.contents(version, sorted(paths)):
            digest = version["code"][path]
            writing.write(self._arriving(path, digest), digest, [content])
            self._put(path, digest, "code")
        if not self.has_commit_of(code):
            for inner, commit in git_checkout.commits_of(code).items():
                folder = os.path.join(self.root, inner)
                if commit in git_checkout.commits_in(folder):
                    git_checkout.check_out(
                        folder, commit, *((None, None) if inner else (code["branch"], code["sent"]["remote"]))
                    )
            self._sent["head"], self._has_news = _head_of(code), True

    def lacking_commits(self, commits: dict[str, str]) -> dict[str, str | None]:
        """Return the repositories whose commit must be sent, each with the last commit that it has here."""
        lacking = {}
        for inner, commit in commits.items():
            folder = os.path.join(self.root, inner)
            if commit not in (known := git_checkout.commits_in(folder)):
                self._make_folder(inner)
                if known or git_checkout.create(folder, commit):
                    lacking[inner] = known[-1] if known else None
        return lacking

    def link_ignored_files_of(self, other: str) -> None:
        """Make the data and environments in this node's own directory `other` visible here, but not its code."""
        if not os.path.isdir(other) or os.path.samefile(other, self.root):
            return
        if self._sent["other"] != other:
            self._sent["other"], self._has_news = other, True
        if git_checkout.commits_in(self.root):
            rules = os.path.join(self.root, ".gitignore")
            flags = ["--exclude-standard", *([f"--exclude-from={rules}"] if os.path.exists(rules) else [])]
            where = (f"--git-dir={self.root}/.git", f"--work-tree={other}")
            paths = git.names(other, *where, "ls-files", "-z", "--others", "--ignored", "--directory", *flags)
        else:
            paths = [name for name in os.listdir(other) if not _has_code(other, name)]
        new = [path.rstrip("/") for path in paths if not os.path.lexists(os.path.join(self.root, path.rstrip("/")))]
        for path in paths:
            with contextlib.suppress(OSError):
                self._link(other, path.rstrip("/"))
        if (new := list(filter(listing.is_listed, new))) and git_checkout.commits_in(self.root):
            git_checkout.overlook(self.root, new)

    def is_link_to_other(self, path: str) -> bool:
        other = self._sent["other"]
        return other is not None and os.readlink(os.path.join(self.root, path)) == os.path.join(other, path)

    def _link(self, other: str, path: str) -> None:
        source, target = os.path.join(other, path), os.path.join(self.root, path)
        if not (listing.is_listed(path) or path == "node_modules") or path.endswith(".pyc"):
            return
        if not os.path.lexists(target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.symlink(source, target)
        elif os.path.isdir(source) and not os.path.samefile(source, target) and not listing.is_environment(target):
            for name in os.listdir(source):
                if not code_rule.is_program(name):
                    self._link(other, f"{path}/{name}")

    def _arriving(self, path: str, digest: str) -> str:
        return os.path.join(self._own, "arriving-" + hash_of([os.fsencode(f"{digest} {path}")]))

    def _put(self, path: str, digest: str, kind: FileKind) -> None:
        self._make_folder(os.path.dirname(path))
        self._clear(path)
        os.replace(self._arriving(path, digest), os.path.join(self.root, path))
        self._sent[kind][path] = digest

    def _remove(self, path: str) -> None:
        if self.is_as_sent(path):
            self._clear(path)
            files.remove(os.path.join(self.root, path))
            with contextlib.suppress(OSError):  # Python would import an empty folder as a package.
                os.removedirs(os.path.dirname(os.path.join(self.root, path)))
            self._real_folders = {""}
        self._forget(path)

    def _clear(self, path: str) -> None:
        """Prepare to replace a file. What a job made gets another name, and data is kept for the jobs that wait."""
        full, found = os.path.join(self.root, path), self.digests.of(path)
        if found is None or found not in (self._sent["code"].get(path), self._sent["data"].get(path)):
            if os.path.lexists(full) and not os.path.islink(full):
                os.rename(full, kept := writing.second_name(full, "kept"))
                self.set_aside[path] = os.path.relpath(kept, self.root)
        elif path in self._sent["data"] and found[0] != "l":
            with contextlib.suppress(OSError):
                os.link(full, self._store.path(f"{found}.data"))
        if found and path.endswith(".py"):
            _remove_bytecode(full)
        self._forget(path)

    def _forget(self, path: str) -> None:
        self._sent["code"].pop(path, None)
        self._sent["data"].pop(path, None)
        if path in self._sent["lasting"]:
            self._sent["lasting"].remove(path)
        self._has_news = True

    def _make_folder(self, folder: str) -> None:
        """A link or a file that has the folder's name gives way, so that nothing is written outside the place."""
        if folder not in self._real_folders:
            self._make_folder(os.path.dirname(folder))
            full = os.path.join(self.root, folder)
            if os.path.islink(full) or os.path.isfile(full):
                self._clear(folder)
                files.remove(full)
            os.makedirs(full, exist_ok=True)
            self._real_folders.add(folder)


def _modified_ns(path: str) -> int:
    try:
        return os.lstat(path).st_mtime_ns
    except (FileNotFoundError, NotADirectoryError):
        return -1


def _head_of(code: JobCode) -> list[str | None]:
    return [code["branch"], *git_checkout.commits_of(code).values()]


def _has_code(folder: str, name: str) -> bool:
    """Without git, nothing says what is ignored. So everything counts as data that has no program near its top."""
    path = os.path.join(folder, name)
    if not os.path.isdir(path):
        return bool(code_rule.code_among([name], []))
    inside = (each for each, _ in zip(listing.walk(path, ""), range(listing.MOST_DATA_SEEN)))
    return not listing.is_environment(path) and any(map(code_rule.is_program, inside))


def _remove_bytecode(path: str) -> None:
    """Python trusts bytecode whose source has the same size, and was written in the same second."""
    cache, prefix = os.path.join(os.path.dirname(path), "__pycache__"), os.path.basename(path)[: -len("py")]
    with contextlib.suppress(OSError):
        for name in os.listdir(cache):
            if name.startswith(prefix):
                os.unlink(os.path.join(cache, name))
        os.rmdir(cache)
