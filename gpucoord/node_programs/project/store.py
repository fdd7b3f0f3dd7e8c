"""Keeps the versions of a project's code that jobs were submitted with. Each project has a folder under `code/`.

ID.version      The digest of each file of a version, and where its content is.
ID.snapshot     A sign that the version belongs to a job with --snapshot, and is kept as long as a recipe is.
ID.pack         The content of the files that were new in a version. On NFS, one file is far quicker than many.
ID.diff         What was not committed when a job was submitted.
DIGEST.data     A data file that was taken out of a project's place, and that a waiting job may need.
latest          The id of the last version.
latest-job.json What the last job that travelled says of its code.
digests.json    The cache of `Digests`.
written.json    The digests of settings files that jobs have written.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator

from gpucoord.node_programs.common import files, host
from gpucoord.node_programs.common.json_types import JobCode, Version
from gpucoord.node_programs.jobs import recipes
from gpucoord.node_programs.project.digests import Changed, hash_of

DAY_S = 86400
KEPT_S = 7 * DAY_S  # for `gpu retry --snapshot`
GRACE_S = 600  # a submission writes its version before its job file


class Store:
    def __init__(self, name: str) -> None:
        self.name, self._folder = name, os.path.join(all_stores(), name)

    @classmethod
    def of(cls, root: str) -> "Store":
        return cls(hash_of([os.fsencode(root)]))

    def path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def version(self, version_id: str) -> Version | None:
        version: Version | None = files.read_json(self.path(f"{version_id}.version"))
        return version

    def latest(self) -> Version | None:
        with contextlib.suppress(ValueError):
            return self.version(files.read_json(self.path("latest")))
        return None

    def add(self, version: Version, previous: Version | None, content_of: Callable[[str], bytes]) -> str:
        """Store a version and return its id. `content_of` is called for each path of `lacking`, in that order."""
        files.make_private_dir(self._folder)
        if previous and all(previous.get(key) == version.get(key) for key in ("code", "data")):
            self.keep(previous["id"])
            return previous["id"]
        version_id, old = os.urandom(8).hex(), previous["stored"] if previous else {}
        stored = {digest: old[digest] for digest in version["code"].values() if digest in old}
        if paths := lacking(version, previous):
            with open(os.open(self.path(f"{version_id}.pack"), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as pack:
                for path in paths:
                    content, digest = content_of(path), version["code"][path]
                    if hash_of([content]) != digest[1:]:
                        raise Changed(path)
                    stored[digest] = (version_id, pack.tell(), pack.write(content))
        files.write(self.path(f"{version_id}.version"), json.dumps(dict(version, id=version_id, stored=stored)))
        files.write(self.path("latest"), json.dumps(version_id))
        return version_id

    def keep(self, version_id: str, as_snapshot: bool = False) -> None:
        """Count a version's age from now."""
        os.utime(self.path(f"{version_id}.version"))
        if as_snapshot:
            files.write(self.path(f"{version_id}.snapshot"), "")

    def contents(self, version: Version, paths: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """Yield each of these code files with its content. A link has none."""
        with contextlib.ExitStack() as stack:
            packs: dict[str, int] = {}
            for path in paths:
                if version["code"][path][0] == "l":
                    yield path, b""
                    continue
                pack, offset, size = version["stored"][version["code"][path]]
                if pack not in packs:
                    packs[pack] = stack.enter_context(open(self.path(f"{pack}.pack"), "rb")).fileno()
                content = os.pread(packs[pack], size, offset)
                if hash_of([content]) != version["code"][path][1:]:  # the power failed before it reached the disk
                    files.remove(self.path("latest"))
                    raise Changed(path)
                yield path, content

    def note_latest_job(self, code: JobCode) -> None:
        files.write(self.path("latest-job.json"), json.dumps(code))

    def latest_job(self) -> JobCode | None:
        """Return the code of the last job that was sent. A job with --live runs that."""
        code: JobCode | None = files.read_json(self.path("latest-job.json"))
        return code if code and os.path.exists(self.path(f"{code['version']}.version")) else None

    def add_diff(self, diff: bytes) -> str | None:
        if not diff:
            return None
        diff_id = hash_of([diff])
        files.make_private_dir(self._folder)
        if not files.write(self.path(f"{diff_id}.diff"), diff, replace=False):
            os.utime(self.path(f"{diff_id}.diff"))
        return diff_id

    def written_by_jobs(self) -> dict[str, str]:
        with contextlib.suppress(ValueError):
            return files.read_json(self.path("written.json")) or {}
        return {}

    def note_written(self, digests: dict[str, str]) -> None:
        if digests:
            files.write(self.path("written.json"), json.dumps(dict(self.written_by_jobs(), **digests)))

    def unneeded(self, needed: set[str], older_s: float | None) -> list[str]:
        """Return the files that no job needs. `needed` are the versions and diffs of the jobs that have not ended."""
        names, now = os.listdir(self._folder), time.time()

        def is_young(name: str, seconds: float) -> bool:
            limit = seconds if older_s is None else max(GRACE_S, min(seconds, older_s))
            return name in names and now - os.path.getmtime(self.path(name)) < limit

        kept = {name for name in names if name.partition(".")[0] in needed or is_young(name, GRACE_S)}
        kept.update(name for name in names if name.endswith((".diff", ".snapshot")) and is_young(name, recipes.KEPT_S))
        for name in (name for name in names if name.endswith(".version")):
            version_id = name.partition(".")[0]
            if name in kept or f"{version_id}.snapshot" in kept or is_young(name, KEPT_S):
                version = self.version(version_id)
                assert version
                kept.update([name, "latest", "latest-job.json", "digests.json", "written.json"])
                kept.update(f"{pack}.pack" for pack, _, _ in version["stored"].values())
                kept.update(f"{digest}.data" for digest in version.get("data", {}).values())
        return [self.path(name) for name in names if name not in kept]


def lacking(version: Version, previous: Version | None) -> list[str]:
    """Return one path for each content that the version has, and the previous version has not."""
    stored = previous["stored"] if previous else {}
    new = {digest: path for path, digest in version["code"].items() if digest not in stored and digest[0] != "l"}
    return sorted(new.values())


def all_stores() -> str:
    return os.path.join(host.state_dir(), "code")


def unneeded_files(older_s: float | None = None) -> list[str]:
    """Return the files of all projects that no job needs. `older_s` shortens the times for which they are kept."""
    needed: set[str] = set()
    for path in files.paths_in(os.path.join(host.state_dir(), "jobs")):
        with contextlib.suppress(ValueError):
            if code := (files.read_job(path) or {}).get("code"):
                needed.update(filter(None, (code["version"], code["diff"])))
    found = []
    for path in filter(os.path.isdir, files.paths_in(all_stores())):
        with contextlib.suppress(OSError, ValueError):  # another node that shares this home may be removing them too
            found += Store(os.path.basename(path)).unneeded(needed, older_s)
    return found


def tidy_once_a_day() -> None:
    sign = os.path.join(all_stores(), "tidied")
    with contextlib.suppress(OSError):
        if not os.path.exists(sign) or time.time() - os.path.getmtime(sign) > DAY_S:
            files.write(sign, "")
            for path in unneeded_files():
                files.remove(path)
