"""The copy of a project that a job runs in, when the real directory no longer has the code that was submitted.

ROOT/.gpu/NAME/          It is inside the project, so that it is on the same disk, and the same nodes see it.
    state.json           What `Mirror` has linked. The files resting-*.json have the rest of that.
    lock, user-*         The ranks of a job and the members of a sweep share one copy. The last one removes it.
    up/PARENT/PROJECT/   The copy. The two folders above it are mirrored too, so that ../data leads to the real data.
"""

import contextlib
import json
import os
from collections.abc import Callable, Collection
from itertools import islice

from gpucoord.node_programs.common import files, host
from gpucoord.node_programs.common.json_types import MirrorState, Sighting
from gpucoord.node_programs.project import listing
from gpucoord.node_programs.project.listing import OWN_FOLDER
from gpucoord.node_programs.project.mirror import NOT_MIRRORED, Mirror, stamp
from gpucoord.node_programs.project.origins import Origins
from gpucoord.node_programs.project.users import Users

SMALL_FOLDER, MOST_MIRRORED = 1000, 3000  # entries in one folder without code, and in all; each pass looks at them
# These calls, patterns and programs search, pack or remove a tree of folders, and stop at a link.
SEARCHES_FOLDERS = (
    rb"""\b(f?walk|rglob|rmtree|make_archive)[(,]|\bimport[\w, ]* (walk|tarfile)\b|["'/ ]\*\*/|glob\([^)\n]*\*\*"""
    rb"""|(?m:(^|[;|&(`"']|\b(then|do)\b)[ \t]*"""
    rb"""((find|du|rsync|tar)["' ]|(rm|cp|grep|zip|ls)( -\w+)* -[a-zA-Z]*[rRa]))"""
)
MOST_NEIGHBOURS = 5000  # in each folder above the project


class CodeCopy:
    def __init__(self, root: str, name: str) -> None:
        self._root = root
        self.folder = os.path.join(_parent_of_copies(root), name)
        self._real_top = os.path.dirname(os.path.dirname(root))
        self._top, self._inner = os.path.join(self.folder, "up"), os.path.relpath(root, self._real_top)
        self.root = os.path.normpath(os.path.join(self._top, self._inner))
        self._users = Users(self.folder)

    def enter(self, label: str, fill: Callable[[str], None], edited: Collection[str], hidden: Collection[str]) -> None:
        """Join the copy. If it is not there yet, `fill` writes the code into the folder that it is given.

        `edited` are the files that differ in the real directory. `hidden` are real files that the job does not see.
        """
        with contextlib.suppress(FileExistsError):  # Colleagues who share the project need this folder too.
            os.makedirs(os.path.dirname(self.folder))
            os.chmod(os.path.dirname(self.folder), os.stat(self._root).st_mode | 0o700)
        with self._users.locked():
            if self._state() is None:
                self._create(label, fill, edited, hidden)
            self._users.enter()
            self._pass(label)

    def sync(self, label: str) -> None:
        if self._state():
            with self._users.locked():
                self._users.enter()
                self._pass(label)

    def leave(self, label: str | None = None) -> tuple[MirrorState | None, list[OSError]]:
        """Bring the results to the real directory. Remove the copy if nobody uses it, and no result is only there."""
        import shutil  # imported here, so that a supervisor starts without it

        with self._users.locked():
            self._users.leave()
            is_last = not self._users.are_there_others()
            state, failures = self._pass(label, is_last) if label or is_last else (None, [])
            if failures or not is_last:
                return state, failures
            removed = f"{self.folder}.{os.urandom(4).hex()}.removed"
            os.rename(self.folder, removed)
        shutil.rmtree(removed, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(self.folder))
        return state, []

    def in_project(self, path: str) -> str:
        """Turn a path of `Mirror` into a path from the top of the project."""
        return os.path.relpath(f"/{path}", f"/{self._inner}")

    def _create(
        self, label: str, fill: Callable[[str], None], edited: Collection[str], hidden: Collection[str]
    ) -> None:
        files.write(os.path.join(self.folder, ".gitignore"), "*\n", mode=0o644)
        os.makedirs(self.root, exist_ok=True)
        fill(self.root)
        two_way = []
        fixed: dict[str, str] = {}
        for folder, inner, names in os.walk(self.root):
            inner[:] = [name for name in inner if name != ".git"]
            path = os.path.relpath(folder, self._top) + "/"
            two_way.append(path)
            links = [name for name in inner if os.path.islink(os.path.join(folder, name))]
            fixed.update((path + name, stamp(os.lstat(os.path.join(folder, name)))) for name in (*names, *links))
        for folder in {"", os.path.dirname(self._inner)}:
            fixed.update(self._link_neighbours(folder))
        state: MirrorState = {
            "label": label,
            "began_ns": os.stat(os.path.join(self.folder, ".gitignore")).st_mtime_ns,
            "has_begun": False,
            "two_way": two_way,
            "fixed": fixed,
            "edited": [os.path.join(self._inner, path) for path in edited],
            "hidden": [os.path.join(self._inner, path) for path in hidden],
            "linked": {},
            "resting": {},
            "made": [path.rstrip("/") for path in two_way],
            "missing": [],
            "rewritten": [],
            "kept_both": {},
        }
        self._save(state)

    def _link_neighbours(self, folder: str) -> dict[str, str]:
        made = {}
        with contextlib.suppress(PermissionError), os.scandir(os.path.join(self._real_top, folder)) as entries:
            for entry in islice(entries, MOST_NEIGHBOURS):
                path = os.path.join(folder, entry.name)
                if entry.name not in (".git", OWN_FOLDER, "__pycache__") and not entry.name.startswith(listing.MARKER):
                    with contextlib.suppress(FileExistsError):
                        os.symlink(entry.path, os.path.join(self._top, path))
                        made[path] = stamp(os.lstat(os.path.join(self._top, path)))
        return made

    def _pass(self, label: str | None, is_last: bool = False) -> tuple[MirrorState | None, list[OSError]]:
        state = self._state()
        if state is None:
            return None, []
        before = json.dumps(state)
        # Only the results of a place are fetched.
        is_place = os.path.exists(os.path.join(self._root, OWN_FOLDER, listing.SENT_RECORD))
        note = self._note_origins if is_place else None
        mirror = Mirror(self._top, self._real_top, state, label or state["label"], is_last, note)
        mirror.run()
        if json.dumps(state) != before:
            self._save(state)
        return state, mirror.failures

    def _note_origins(self, folder: str, seen: list[tuple[str, os.stat_result, Sighting]]) -> None:
        inner = self.in_project(folder)
        Origins(self._root).note(os.path.basename(self.folder), "" if inner == "." else inner, seen)

    def _state(self) -> MirrorState | None:
        state: MirrorState | None = files.read_json(os.path.join(self.folder, "state.json"))
        return state

    def _save(self, state: MirrorState) -> None:
        files.write(os.path.join(self.folder, "state.json"), json.dumps(state))


def add_folders(copy: str, real: str, coming: Collection[str], is_searched: bool = False) -> list[str]:
    """Give a copy that has only its code the real folders without code. Return those that must be links.

    A link is quick, but `os.walk` does not enter it and `shutil.rmtree` refuses it. So only large folders are links,
    and only if the job does not search folders. `coming` are files that will be written into the copy, and whose
    folders must not be links.
    """
    for path in coming:
        os.makedirs(os.path.dirname(os.path.join(copy, path)), exist_ok=True)
    missing = []
    for folder, inner, _ in os.walk(copy):
        missing += [path for path in _folders_in(real, folder[len(copy) + 1 :]) if os.path.basename(path) not in inner]
    if is_searched:
        return _add_all(copy, real, missing)
    contents = {path: _small_content(real, path) for path in missing}
    links, room = [], MOST_MIRRORED
    for path, content in sorted(contents.items(), key=lambda item: len(item[1] or ())):
        if content is None or len(content) > room:
            links.append(path)
            continue
        room -= len(content)
        for each in (f"{path}/", *content):
            if each.endswith("/"):
                os.makedirs(os.path.join(copy, each), exist_ok=True)
    return links


def _add_all(copy: str, real: str, folders: list[str]) -> list[str]:
    links = []
    for path in folders:
        if not is_plain_data(real, path) or not os.access(os.path.join(real, path), os.R_OK | os.X_OK):
            links.append(path)
            continue
        os.makedirs(os.path.join(copy, path), exist_ok=True)
        if os.path.lexists(repository := os.path.join(real, path, ".git")):  # such as a dataset that was cloned
            os.symlink(repository, os.path.join(copy, path, ".git"))
        folders += _folders_in(real, path)
    return links


def _folders_in(root: str, folder: str) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(os.path.join(root, folder)) as entries:
        return [os.path.join(folder, it.name) for it in entries if it.is_dir() and it.name not in NOT_MIRRORED]
    return []


def is_plain_data(real: str, folder: str) -> bool:
    """Whether a search in the real directory would enter the folder, and find something that a job wants there."""
    path = os.path.join(real, folder)
    return listing.is_listed(folder) and not (os.path.islink(path) or listing.is_environment(path))


def _small_content(root: str, folder: str) -> list[str] | None:
    """Return the paths under a folder, or None if it is a link, is large, or has an environment or a repository."""
    if os.path.islink(os.path.join(root, folder)):
        return None
    content = list(islice(listing.walk(root, f"{folder}/"), SMALL_FOLDER + 1))
    folders = [os.path.join(root, path) for path in (f"{folder}/", *content) if path.endswith("/")]
    if len(content) > SMALL_FOLDER or not listing.is_listed(folder):
        return None
    return None if any(listing.is_environment(each) or os.path.lexists(each + ".git") for each in folders) else content


def finish_abandoned(root: str) -> None:
    """Bring out the last results of copies whose supervisor was killed, as by a power cut, and remove those copies."""
    with contextlib.suppress(OSError):
        for name in os.listdir(_parent_of_copies(root)):
            with contextlib.suppress(OSError, ValueError):
                copy = CodeCopy(root, name)
                if os.stat(os.path.join(copy.folder, "state.json")).st_uid == os.getuid():
                    copy.leave()


def _parent_of_copies(root: str) -> str:
    inside = os.path.join(root, OWN_FOLDER)
    if os.access(inside if os.path.exists(inside) else root, os.W_OK):
        return inside
    return os.path.join(host.state_dir(), "copies", root.strip("/").replace("/", "-")[-200:])
