"""Chooses the folder in which a job finds the code that was submitted, and looks after it while the job runs."""

import _thread
import contextlib
import os
import re
import time
from collections.abc import Collection, Iterable
from functools import partial

from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.json_types import JobFile, Version
from gpucoord.node_programs.project import code_rule, git, git_checkout, users, writing
from gpucoord.node_programs.project.code_copy import (
    SEARCHES_FOLDERS,
    CodeCopy,
    add_folders,
    finish_abandoned,
    is_plain_data,
)
from gpucoord.node_programs.project.digests import Changed, Digests
from gpucoord.node_programs.project.store import Store
from gpucoord.node_programs.project.travel import run_times
from gpucoord.node_programs.project.travel.place import Place
from gpucoord.node_programs.project.writing import moved_paths, roots_of

SYNC_EVERY_S = 1
REST_FOR_WORK = 30  # a slow disk gets this many seconds of rest for each second that a pass took
OF_UV = ("pyproject.toml", "uv.lock", ".python-version")


class CodeIsGone(Exception):
    pass


class Workspace:
    """Making one prepares the folder. `root` is the top of the project as the job sees it."""

    def __init__(self, run: Run, job: JobFile) -> None:
        self._job, self._code, self._label = job, job["code"], str(run.lease()["id"])
        self._real = self.root = self._code["root"]
        self._store = Store(self._code["store"])
        self._copy: CodeCopy | None = None
        self._place = Place(self._real, self._store) if "sent" in self._code else None
        self._times = run_times.path_for(self._real, run) if self._place else None
        self._busy, self._is_closed = _thread.allocate_lock(), False
        self._settings: dict[str, str | None] = {}  # the digest of each settings file at the start
        self.changed: list[str] = []  # the files that the real directory has in another version
        self.unsearchable: list[str] = []  # the data folders that are links in the copy
        if self._code["mode"] == "live" and (latest := self._store.latest_job()):
            self._code = job["code"] = {
                **latest,
                "mode": "live",
                "inner": self._code["inner"],
                "sent": self._code["sent"],
            }
        version = self._store.version(self._code["version"] or "")
        if version is None:
            raise CodeIsGone
        finish_abandoned(self._real)
        try:
            self._enter_place(self._place, version) if self._place else self._enter_directory(version)
        except Changed:
            raise CodeIsGone from None
        if self._times:
            run_times.begin(self._times, self._code["copy"] if self._copy else None)

    @property
    def copy(self) -> str | None:
        return self.root if self._copy else None

    @property
    def directory(self) -> str:
        return os.path.normpath(os.path.join(self.root, self._code["inner"])) if self._copy else self._job["directory"]

    def moved(self, text: str) -> str:
        """Return a word of the command, or a variable, with its paths into the project changed to the copy."""
        roots = roots_of(self._real, self._job["directory"], self._code["inner"])
        return moved_paths(text, roots, self.root) if self._copy else text

    def adjust(self, env: dict[str, str]) -> None:
        """Keep Python and uv away from the code in the real directory, and from the old code beside a place."""
        for name in {"PYTHONPATH", *self._job.get("given", ())} & env.keys():
            env[name] = self.moved(env[name])
        is_package = any(os.path.exists(os.path.join(self.root, name)) for name in ("pyproject.toml", "setup.py"))
        if is_package and (self._copy or (self._place and os.path.isdir(self._code["sent"]["root"]))):
            source = os.path.join(self.root, "src")
            search = [env.get("PYTHONPATH"), source if os.path.isdir(source) else self.root]
            env["PYTHONPATH"] = ":".join(filter(None, search))
        if self._copy and os.path.exists(os.path.join(self.root, "pyproject.toml")):
            # Otherwise uv would install the copy into the project's own environment, and the copy will be removed.
            if set(OF_UV).isdisjoint(self.changed):
                env.setdefault("UV_PROJECT", self._real)
            else:
                env["UV_PROJECT_ENVIRONMENT"] = os.path.join(self._copy.folder, "venv")

    def watch(self) -> None:
        """Call this after the job has been forked, because it starts a thread."""
        if self._copy or self._place:
            _thread.start_new_thread(self._keep_in_step, ())

    def close(self) -> list[str]:
        """Finish after the job has ended, and return what its owner must be told."""
        with self._busy:
            if self._is_closed:
                return []
            self._is_closed = True
        try:
            if self._copy:
                return self._leave_copy(self._copy)
            # The owner edits settings while jobs run, too. If the name says "config", that is the likelier cause.
            self._note_written(path for path in self._settings if not code_rule.says_settings(path))
            return []
        except (OSError, ValueError) as error:
            return [f"some of its results may be only in {self.root}: {error}"] if self._copy else []
        finally:
            with contextlib.suppress(OSError):
                if self._place and self._times:
                    self._place.users.leave()
                    run_times.end(self._times)

    def _enter_directory(self, version: Version) -> None:
        digests = Digests(self._real, self._store.path("digests.json"), may_be_remote=True)
        status = git.start_status(self._real, with_untracked=False) if self._code["commit"] else lambda: None
        written, now = self._compare(version, digests), status()
        taken_away = self._data_taken_away(now) - version["code"].keys() if now else set()
        has_moved = bool(now and now.commit != self._code["commit"])
        if self.changed or taken_away or has_moved or self._code["mode"] == "snapshot":
            self._enter_copy(version, written, from_commit=taken_away)

    def _data_taken_away(self, now: git.Status) -> set[str]:
        """Return the tracked files that have been deleted, or that git has replaced with those of another branch."""
        paths, commit = set(now.deleted), self._code["commit"]
        if commit and now.commit and now.commit != commit:
            kinds = "D" if now.branch == self._code["branch"] else "DM"
            flags = ("-z", "--name-only", "--no-renames", "--ignore-submodules", f"--diff-filter={kinds}")
            replaced = git.names(self._real, "diff", *flags, commit, now.commit, "--")
            paths.update(set(replaced).difference(now.changed))
        if now.branch == self._code["branch"]:
            paths = {path for path in paths if not os.path.lexists(os.path.join(self._real, path))}
        return paths.difference(self._code["changed"])

    def _enter_place(self, place: Place, version: Version) -> None:
        with place.locked():
            place.restore_data(version)
            written = self._compare(version, place.digests)
            is_ready = not (self.changed or place.other_code(version)) and place.has_commit_of(self._code)
            is_usable = self._code["mode"] == "live" or is_ready or not place.users.are_there_others()
            if is_usable:
                place.put_code(version, self.changed, self._code)
                self._settings.update((path, version["code"][path]) for path in self._settings.keys() & self.changed)
                self.changed = []
                place.users.enter()
            place.link_ignored_files_of(self._code["sent"]["root"])
        if not is_usable:
            self._enter_copy(version, written, hidden=place.other_code(version))

    def _compare(self, version: Version, digests: Digests) -> set[str]:
        """Find the code that has changed. Return the settings files that an awaited job has written."""
        by_jobs = self._store.written_by_jobs() if self._job.get("awaits") else {}
        written = set()
        for path, submitted in version["code"].items():
            try:
                found = digests.of(path)
            except PermissionError:
                found = None
            if not path.endswith(".py") and code_rule.has_settings_format(path):  # The first test is much quicker.
                self._settings[path] = found
            if found != submitted:
                written.add(path) if found and by_jobs.get(path) == found else self.changed.append(path)
        self.changed.sort()
        return written

    def _enter_copy(
        self, version: Version, written: set[str], from_commit: Collection[str] = (), hidden: Collection[str] = ()
    ) -> None:
        self._copy = CodeCopy(self._real, self._code["copy"])
        fill = partial(self._fill, version, version["code"].keys() - written, from_commit)
        self._copy.enter(self._label, fill, [*self.changed, *from_commit], hidden)
        self.root = self._copy.root

    def _fill(self, version: Version, paths: set[str], from_commit: Collection[str], folder: str) -> None:
        os.makedirs(os.path.join(folder, self._code["inner"]), exist_ok=True)
        typed = [*(self._job["command"] or ()), self._job["batch"]["script"] if "batch" in self._job else ""]
        is_searched = bool(re.search(SEARCHES_FOLDERS, os.fsencode("\n".join([*typed, " ".join(typed)]))))
        for path, content in self._store.contents(version, sorted(paths)):
            is_searched = is_searched or (not path.endswith(".toml") and bool(re.search(SEARCHES_FOLDERS, content)))
            digest, target = version["code"][path], os.path.join(folder, path)
            if digest[0] == "l" and not writing.stays_inside(path, digest[1:]):
                outside = os.path.join(self._real, os.path.dirname(path), digest[1:])
                digest = "l" + (moved_paths(outside, [self._real], folder) if os.path.isabs(digest[1:]) else outside)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            writing.write(target, digest, [content])
            if digest[0] != "l" and path not in self.changed:
                with contextlib.suppress(FileNotFoundError):  # With a new time, make and ninja would build again.
                    real = os.stat(os.path.join(self._real, path))
                    os.utime(target, ns=(real.st_atime_ns, real.st_mtime_ns))
        links = add_folders(folder, self._real, from_commit, is_searched)
        self.unsearchable = sorted(link for link in links if is_plain_data(self._real, link))
        for inner, commit in git_checkout.commits_of(self._code).items():
            here, real_folder = os.path.join(folder, inner), os.path.join(self._real, inner)
            if os.path.isdir(here) and os.path.exists(f"{real_folder}/.git") and git_checkout.create(here, commit):
                git_checkout.borrow_objects(here, real_folder)
                git_checkout.check_out(here, commit, None if inner else self._code["branch"], git.origin(real_folder))
                if from_commit and not inner:
                    git_checkout.restore(folder, self._real, from_commit)
                git_checkout.overlook(
                    here,
                    [
                        os.path.relpath(f"/{link}", f"/{inner}")
                        for link in links
                        if f"/{link}".startswith(os.path.join("/", inner, ""))
                    ],
                )

    def _keep_in_step(self) -> None:
        rest: float = SYNC_EVERY_S if self._copy else users.TOUCH_EVERY_S
        while True:
            time.sleep(rest)
            began = time.monotonic()
            with self._busy, contextlib.suppress(OSError, ValueError):
                if self._is_closed:
                    return
                if self._copy:
                    self._copy.sync(self._label)
                    rest = min(users.TOUCH_EVERY_S, max(SYNC_EVERY_S, (time.monotonic() - began) * REST_FOR_WORK))
                elif self._place:
                    self._place.users.enter()

    def _leave_copy(self, copy: CodeCopy) -> list[str]:
        os.chdir("/")  # This process is in the copy, and that is about to be removed.
        state, failures = copy.leave(self._label)
        if state is None:
            return [f"its copy {copy.folder} was deleted while it ran, so its last results may be missing"]
        self._note_written(set(map(copy.in_project, state["rewritten"])) & self._settings.keys())
        news = [
            f"{copy.in_project(path)} was changed while the job ran, so the job's is {copy.in_project(name)}"
            for path, name in state["kept_both"].items()
            if path in state["linked"] and not self._place  # `gpu fetch` tells of these
        ]
        return [*news, *(f"some of its results are only in {self.root}: {error}" for error in failures[:1])]

    def _note_written(self, paths: Iterable[str]) -> None:
        digests = Digests(self._real, self._store.path("digests.json")) if self._settings else None
        found = {path: digests.of(path) for path in paths} if digests else {}
        self._store.note_written({path: now for path, now in found.items() if now and now != self._settings[path]})
