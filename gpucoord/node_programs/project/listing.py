"""Finds the project that a directory belongs to, and lists its files."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator

from gpucoord.node_programs.project import code_rule, git

OWN_FOLDER = ".gpu"
MARKER = ".gpucoord-"  # begins the name of each file that gpucoord leaves in a project for only a moment
SENT_RECORD = "sent.json"  # in the OWN_FOLDER of a project that has travelled
NEVER_LISTED = frozenset((".git", OWN_FOLDER, "__pycache__", "node_modules", ".ipynb_checkpoints", ".DS_Store"))
SIGNS_OF_AN_ENVIRONMENT = frozenset(("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"))
TRACKERS_FOLDERS = frozenset(("wandb", "mlruns"))  # these keep copies of the programs that ran
# In a folder that git does not track, the search for code ends after this many other entries. It ends sooner if
# there are many such folders, so that they all take about as long as ten.
MOST_DATA_SEEN, LEAST_DATA_SEEN = 2000, 100
SUBMODULE, LINK, EXECUTABLE = "160000", "120000", "100755"


class Project:
    """The git working tree that `directory` is in, or else the directory itself. Paths are relative to `root`."""

    def __init__(self, directory: str, while_git_runs: Callable[[], object] = lambda: None) -> None:
        self.directory = os.path.realpath(directory)
        top = top_of_repository(self.directory)
        self.root = top or self.directory
        self.status, index = _ask_git(top, while_git_runs) if top else (None, [])
        self.unreadable_repository = top if top and not self.status else None
        self.tracked: list[str] = []
        self.untracked: list[str] = []
        self.untracked_folders: list[tuple[str, str]] = []  # each with the repository that it is in
        self.submodules: dict[str, str] = {}  # the commit of each
        self._scripts: set[str] = set()
        if self.status:
            self._list_repository("", self.status, index)
        if not self.status or self._is_in_ignored_folder():
            self.root, self.status = self.directory, None
            self.tracked, self.untracked, self.untracked_folders, self._scripts = [], [], [], set()
            self._add_untracked("", _entries(self.root, ""))

    def relative(self, word: str) -> str | None:
        """Return the path in the project of a file that the job's command names, or None if it is outside."""
        folder, name = os.path.split(os.path.normpath(os.path.join(self.directory, word)))
        path = os.path.relpath(os.path.join(os.path.realpath(folder), name), self.root)
        return None if path.partition("/")[0] == ".." else path

    def named_code(self, command: list[str]) -> set[str]:
        paths = filter(None, map(self.relative, code_rule.named_in(command)))
        return {path for path in paths if os.path.isfile(os.path.join(self.root, path))}

    def code_among(self, untracked: list[str]) -> set[str]:
        """Return the code among the tracked files and these untracked ones."""
        bare = (path for path in untracked if not code_rule.ending_of(path))
        scripts = [path for path in bare if os.access(os.path.join(self.root, path), os.X_OK)]
        return code_rule.code_among(self.tracked, untracked, [*self._scripts, *scripts])

    def find_code(self, command: list[str]) -> set[str]:
        """Return the project's code. This stays quick when the project has a large dataset that git does not ignore."""
        named, folders = self.named_code(command), self.untracked_folders
        if holds_home(self.root):  # A home has many projects, so only those that the command names are searched.
            folders = [each for each in folders if any(path.startswith(each[1]) for path in named)]
        found, most = (
            list(self.untracked),
            min(MOST_DATA_SEEN, max(LEAST_DATA_SEEN, 10 * MOST_DATA_SEEN // (len(folders) or 1))),
        )
        for repository in dict.fromkeys(repository for repository, _ in folders):
            inside = [folder for each, folder in folders if each == repository]
            paths = [path for folder in inside for path in _search_for_code(self.root, folder, most)]
            short = [path[len(repository) :] for path in paths]
            ignored = git.ignored_among(os.path.join(self.root, repository), short) if self.status else set()
            found += [path for path, name in zip(paths, short) if name not in ignored]
        return self.code_among(found) | named

    def files_in_untracked_folders(self) -> Iterator[str]:
        """Yield them all, except those that git ignores. A repository that was cloned into the project counts too."""
        if not self.status:
            for _, folder in self.untracked_folders:
                yield from (path for path in walk(self.root, folder) if not path.endswith("/"))
            return
        for repository in dict.fromkeys(repository for repository, _ in self.untracked_folders):
            folders = tuple(folder for each, folder in self.untracked_folders if each == repository)
            yield from (path for path in self._not_ignored(repository, "--others") if path.startswith(folders))

    def _not_ignored(self, repository: str, *kinds: str) -> Iterator[str]:
        for name in git.names(os.path.join(self.root, repository), "ls-files", "-z", "--exclude-standard", *kinds):
            path = repository + name
            if os.path.exists(os.path.join(self.root, path, ".git")):
                yield from self._not_ignored(os.path.join(path, ""), "--others", "--cached")
            elif is_listed(path):
                yield path

    def _list_repository(self, folder: str, status: git.Status, index: list[str]) -> None:
        for entry in index:
            mode, path = entry[:6], folder + entry.partition("\t")[2]
            if mode == SUBMODULE:
                self._list_inner_repository(path + "/")
                continue
            self.tracked.append(path)
            if mode == LINK or (mode == EXECUTABLE and not code_rule.ending_of(path)):
                self._scripts.add(path)
        self._add_untracked(folder, (folder + name for name in status.untracked))

    def _list_inner_repository(self, folder: str) -> None:
        full = os.path.join(self.root, folder)
        status, index = _ask_git(full) if os.path.exists(full + ".git") else (None, [])
        if status:
            self._list_repository(folder, status, index)
        if status and status.commit:
            self.submodules[folder.rstrip("/")] = status.commit

    def _add_untracked(self, repository: str, paths: Iterable[str]) -> None:
        for path in filter(is_listed, paths):
            if not path.endswith("/"):
                self.untracked.append(path)
            elif not is_environment(os.path.join(self.root, path)):
                self.untracked_folders.append((repository, path))

    def _is_in_ignored_folder(self) -> bool:
        inner = os.path.relpath(self.directory, self.root) + "/"
        if inner == "./" or any(path.startswith(inner) for path in self.tracked):
            return False
        return bool(git.ignored_among(self.root, [inner]))


def holds_home(folder: str) -> bool:
    return os.path.join(os.path.realpath(os.path.expanduser("~")), "").startswith(os.path.join(folder, ""))


def is_listed(path: str) -> bool:
    parts = path.rstrip("/").split("/")
    return NEVER_LISTED.isdisjoint(parts) and not parts[-1].startswith(MARKER)


def is_environment(folder: str) -> bool:
    """Whether the folder has installed packages or a cache. Those belong to one machine."""
    return any(os.path.lexists(os.path.join(folder, sign)) for sign in SIGNS_OF_AN_ENVIRONMENT)


def walk(root: str, folder: str) -> Iterator[str]:
    """Yield the paths under a folder, nearest first, without environments. A folder's path ends with a slash."""
    folders = [folder]
    for each in folders:
        if each == folder or not is_environment(os.path.join(root, each)):
            for path in filter(is_listed, _entries(root, each)):
                yield path
                if path.endswith("/"):
                    folders.append(path)


def _search_for_code(root: str, folder: str, most: int) -> Iterator[str]:
    others = 0
    for path in () if folder.rstrip("/").rpartition("/")[2] in TRACKERS_FOLDERS else walk(root, folder):
        is_program = code_rule.is_program(path)
        if not path.endswith("/") and (
            is_program or code_rule.has_settings_format(path) or not code_rule.ending_of(path)
        ):
            yield path
        others += not is_program
        if others > most:
            return


def _ask_git(repository: str, meanwhile: Callable[[], object] = lambda: None) -> tuple[git.Status | None, list[str]]:
    status, index = git.start_status(repository), git.start_index(repository)
    meanwhile()
    return status(), index()


def _entries(root: str, folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(os.path.join(root, folder)) as entries:
        for entry in entries:
            yield folder + entry.name + ("/" if entry.is_dir(follow_symlinks=False) else "")


def top_of_repository(folder: str) -> str | None:
    """A repository that holds the home has its owner's dotfiles, and is not a project."""
    while not holds_home(folder):
        if os.path.exists(os.path.join(folder, ".git")):
            return folder
        folder = os.path.dirname(folder)
    return None
