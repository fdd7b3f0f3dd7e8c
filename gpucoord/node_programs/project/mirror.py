"""Keeps a copy of a project and the real directory in step, so that only the code differs between them.

A large folder without code is a symbolic link to the real one. In the other folders, each data file is a hard link, so
the job can write it, rename it or delete it as usual. Each pass links what is new on one side to the other side.

A dataset can have millions of files. So a folder with many files *rests*: its links are recorded in a file of their
own, and a pass looks only at the folder's times, until one side adds or removes something there.
"""

import contextlib
import json
import os
import stat
from collections.abc import Callable

from gpucoord.node_programs.common import files
from gpucoord.node_programs.common.json_types import MirrorState, Sighting
from gpucoord.node_programs.project import writing
from gpucoord.node_programs.project.listing import MARKER, OWN_FOLDER

# SQLite keeps its journal beside the path that it opened, so a database must never be open under two hard links.
DATABASES = (".db", ".sqlite", ".sqlite3", ".duckdb")
JOURNALS = ("-journal", "-wal", "-shm", ".wal")
NOT_MIRRORED = (OWN_FOLDER, "__pycache__")
FILES_TO_REST = 50


def stamp(found: os.stat_result) -> str:
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns}"


class Mirror:
    """One pass over the folder `copy`, which stands for the folder `real`. It changes `state`."""

    def __init__(
        self,
        copy: str,
        real: str,
        state: MirrorState,
        label: str,
        is_last: bool,
        note: Callable[[str, list[tuple[str, os.stat_result, Sighting]]], None] | None,
    ) -> None:
        """`note` is told of the real files whose change times the links may alter, one folder at a time."""
        self._note, self._records = note, os.path.dirname(copy)
        self._sightings: dict[str, list[tuple[str, os.stat_result, Sighting]]] = {}
        self._copy, self._real = os.path.join(copy, ""), os.path.join(real, "")
        self._state, self._label, self._is_last = state, label, is_last
        self._fixed, self._linked = state["fixed"], state["linked"]
        self._two_way, self._hidden = set(state["two_way"]), set(state["hidden"])
        self._seen: set[str] = set()
        self._visited: set[str] = set()  # the folders of the copy
        self._is_first = not state["has_begun"]
        self.failures: list[OSError] = []

    def run(self) -> None:
        self._folder("")
        for folder in self._state["resting"].keys() - self._visited:
            self._wake(folder)  # The job has removed or renamed it.
        self._follow_deletions()
        self._state["has_begun"] = True

    def _folder(self, folder: str) -> None:
        self._visited.add(folder)
        resting = self._state["resting"].get(folder)
        if resting and resting["stamps"] == [_times(top + folder) for top in (self._copy, self._real)]:
            for name in resting["inner"]:
                self._seen.add(folder + name)
                self._try(self._entry, folder + name)
            return
        if resting:
            self._wake(folder)
        real = _lstat(self._real + folder) if self._is_first else None
        self._compare(folder)
        if real and folder and real.st_ctime_ns < self._state["began_ns"]:  # So any later change shows in its times.
            self._try(lambda _: self._let_rest(folder, real), folder)
        if self._note and (seen := self._sightings.pop(folder.rstrip("/"), None)):
            with contextlib.suppress(OSError):  # Without the note, a fetch only brings a file too many.
                self._note(folder, seen)

    def _let_rest(self, folder: str, real: os.stat_result) -> None:
        paths = [folder + name for name in os.listdir(self._copy + folder)]
        linked = {path: self._linked[path] for path in paths if path in self._linked}
        inner = [path[len(folder) :] for path in paths if f"{path}/" in self._two_way]
        if len(linked) < FILES_TO_REST or len(linked) + len(inner) < len(paths) or self.failures:
            return
        record = f"resting-{len(self._state['resting'])}.json"
        files.write(os.path.join(self._records, record), json.dumps(linked))
        os.utime(self._copy + folder, ns=(real.st_atime_ns, min(real.st_mtime_ns, real.st_ctime_ns)))
        stamps = [_times_of(os.stat(self._copy + folder)), _times_of(real)]
        self._state["resting"][folder] = {"stamps": stamps, "inner": inner, "record": record}
        for path in linked:
            del self._linked[path]
            self._seen.discard(path)

    def _wake(self, folder: str) -> None:
        record = self._state["resting"].pop(folder)["record"]
        self._linked.update(files.read_json(os.path.join(self._records, record)) or {})

    def _saw(self, path: str, real: os.stat_result, how: Sighting) -> None:
        if self._note:
            folder, name = os.path.split(path)
            self._sightings.setdefault(folder, []).append((name, real, how))

    def _compare(self, folder: str) -> None:
        with os.scandir(self._copy + folder) as listing:
            # A link to a folder that the job has renamed comes first, because a new folder may have its old name.
            entries = sorted(listing, key=lambda entry: not entry.is_symlink())
        for entry in entries:
            if not self._is_left_out(folder, entry.name):
                self._seen.add(folder + entry.name)
                self._try(self._entry, folder + entry.name)
        if folder in self._two_way:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                for name in os.listdir(self._real + folder):
                    path = folder + name
                    is_new = not (
                        path in self._seen or path in self._linked or path in self._hidden or path in self._fixed
                    )
                    if (
                        is_new
                        and f"{path}/" not in self._two_way
                        and not self._is_left_out(folder, name)
                        and not name.endswith(JOURNALS)
                    ):
                        self._seen.add(path)
                        self._try(self._bring_in, path)

    def _try(self, step: Callable[[str], None], path: str) -> None:
        try:
            step(path)
        except FileNotFoundError:  # a program has just removed or renamed it, and the next pass will see that
            pass
        except OSError as error:
            self.failures.append(error)

    def _is_left_out(self, folder: str, name: str) -> bool:
        return name in NOT_MIRRORED or name.startswith(MARKER) or (name == ".git" and folder in self._two_way)

    def _entry(self, path: str) -> None:
        found, link = os.lstat(self._copy + path), self._linked.get(path)
        if stat.S_ISDIR(found.st_mode):
            self._linked.pop(path, None)
            if f"{path}/" not in self._two_way and not os.path.isdir(self._real + path):
                self._try(self._make_folder, path)
            self._folder(f"{path}/")
        elif self._fixed.get(path) == stamp(found):
            pass
        elif link and link["copy"] == _identity(found):
            self._follow_real(path, found)
        elif stat.S_ISLNK(found.st_mode) or stat.S_ISREG(found.st_mode):
            self._put_out(path, found)

    def _make_folder(self, path: str) -> None:
        os.makedirs(self._real + path, stat.S_IMODE(os.stat(self._copy + path).st_mode) | 0o700, exist_ok=True)
        self._state["made"].append(path)

    def _follow_real(self, path: str, found: os.stat_result) -> None:
        """The job still has the file that was linked. See whether somebody has replaced or removed the real one."""
        link = self._linked[path]
        real = _lstat(self._real + link["path"])
        if real and _identity(real) == link["real"]:
            link["mtime"] = found.st_mtime_ns
            if self._is_last:
                self._saw(link["path"], real, "linked")
        elif link["path"] != path or (
            link["mtime"] != found.st_mtime_ns and found.st_nlink == 1 and not link["is_late"]
        ):
            self._put_out(path, found)  # The job may still be writing it, and it has no other name.
        elif real:
            self._bring_in(path)
        else:
            os.unlink(self._copy + path)
            del self._linked[path]

    def _bring_in(self, path: str) -> None:
        source, target = self._real + path, self._copy + path
        real, is_replaced = os.lstat(source), path in self._linked
        new = os.path.join(os.path.dirname(target), MARKER + "link") if is_replaced else target
        try:
            if stat.S_ISLNK(real.st_mode) and writing.stays_inside(path, os.readlink(source)):
                os.symlink(os.readlink(source), new)
            elif not stat.S_ISREG(real.st_mode) or path.endswith(DATABASES) or not _hard_link(source, new):
                os.symlink(source, new)
        except FileExistsError:  # the job has just made a file with this name
            return
        ours = os.lstat(new)
        if is_replaced:
            os.replace(new, target)
        self._remember(path, path, ours, ours if stat.S_ISREG(ours.st_mode) else real, is_late=not self._is_first)
        self._saw(path, real, "linked" if self._is_first else "met")

    def _put_out(self, path: str, found: os.stat_result) -> None:
        """Give a file that the job made its place in the real directory."""
        source = self._copy + path
        if stat.S_ISLNK(found.st_mode) and self._follow_rename(path):
            return
        if path.endswith(DATABASES + JOURNALS) and not self._is_last:
            return
        name = self._real_name(path)
        os.makedirs(os.path.dirname(self._real + name), exist_ok=True)
        new = os.path.join(os.path.dirname(self._real + name), MARKER + os.urandom(4).hex())
        if stat.S_ISLNK(found.st_mode):
            os.symlink(os.readlink(source).replace(self._copy, self._real), new)
        elif _hard_link(source, new):
            found = os.lstat(new)  # The job may have replaced the file a moment ago.
        elif self._is_last:
            import shutil  # imported here, because few file systems have no hard links

            shutil.copy2(source, new)
        else:
            return
        real = os.lstat(new)
        os.replace(new, self._real + name)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(new)  # A rename does nothing if both names are links to one file.
        if self._fixed.pop(path, None) and name == path:
            self._state["rewritten"].append(path)
        if name != path:
            self._state["kept_both"][path] = name
        self._remember(path, name, found, real)
        self._saw(name, real, "made")

    def _real_name(self, path: str) -> str:
        """A job replaces what it would have replaced in the real directory, but nothing that was changed meanwhile."""
        link = self._linked.get(path)
        name = link["path"] if link else path
        real = _lstat(self._real + name)
        if real is None:
            return name
        if link:
            may_replace = _identity(real) == link["real"]
        else:
            may_replace = path not in self._state["edited"] and real.st_mtime_ns < self._state["began_ns"]
        if may_replace and not stat.S_ISDIR(real.st_mode):
            return name
        return writing.second_name(self._real + path, self._label)[len(self._real) :]

    def _follow_rename(self, path: str) -> bool:
        """If the job has renamed our link to a real folder, rename that folder."""
        target = os.readlink(self._copy + path)
        old = target[len(self._real) :] if target.startswith(self._real) else ""
        is_ours = old in self._linked and self._linked[old]["copy"] == _identity(os.lstat(self._copy + path))
        if not is_ours or os.path.lexists(self._real + path):
            return False
        os.makedirs(os.path.dirname(self._real + path), exist_ok=True)
        os.rename(target, self._real + path)
        self._linked[path] = self._linked.pop(old)
        self._bring_in(path)
        return True

    def _remember(
        self, path: str, name: str, ours: os.stat_result, real: os.stat_result, is_late: bool = False
    ) -> None:
        self._linked[path] = {
            "path": name,
            "copy": _identity(ours),
            "real": _identity(real),
            "mtime": ours.st_mtime_ns,
            "is_late": is_late,
        }

    def _follow_deletions(self) -> None:
        """Delete the real files that the job has deleted, such as old checkpoints.

        Somebody who deletes the whole copy must not lose real files by that. So a file must be missing in two passes,
        and all the code must still be there.
        """
        missing, earlier = self._linked.keys() - self._seen, set(self._state["missing"])
        self._state["missing"] = sorted(missing)
        if self.failures or not self._seen.issuperset(self._fixed):
            return
        for path in missing if self._is_last else missing & earlier:
            link = self._linked[path]
            real = _lstat(self._real + link["path"])
            if real and _identity(real) == link["real"]:
                if stat.S_ISDIR(real.st_mode):
                    continue  # It stays in `linked`, so that the job does not see it again.
                self._try(os.unlink, self._real + link["path"])
            del self._linked[path]
        for path in sorted(set(self._state["made"]) - self._seen, reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(self._real + path)
                self._state["made"].remove(path)


def _identity(found: os.stat_result) -> str:
    """A file stays the same while it is written. A new link can get the inode of a link that was just removed."""
    return stamp(found) if stat.S_ISLNK(found.st_mode) else f"{stat.S_IFMT(found.st_mode)} {found.st_ino}"


def _times(folder: str) -> str | None:
    found = _lstat(folder)
    return _times_of(found) if found else None


def _times_of(found: os.stat_result) -> str:
    return f"{found.st_ino} {found.st_mtime_ns} {found.st_ctime_ns}"


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _hard_link(source: str, target: str) -> bool:
    """Return False if the file is on another disk or belongs to somebody else, or if its disk has no hard links."""
    try:
        os.link(source, target)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:
        return False
    return True
