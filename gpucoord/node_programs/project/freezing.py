"""Records the code of a project that is on this node's disks, as it is when a job is submitted."""

import contextlib
import os

from gpucoord.node_programs.common.json_types import CodeMode, JobCode
from gpucoord.node_programs.project import code_rule, git, store
from gpucoord.node_programs.project.digests import Changed, Digests, hash_of
from gpucoord.node_programs.project.listing import Project
from gpucoord.node_programs.project.store import Store

MOST_FILES, MOST_MIB = 50_000, 500
TRIES = 3


class CannotFreeze(Exception):
    pass


def freeze(directory: str, command: list[str], mode: CodeMode, copy: str, dry_run: bool = False) -> JobCode:
    """Return what the job file says of its code. For a `live` job, record only the commit and the diff."""
    project = Project(directory, while_git_runs=lambda: hash_of([]))  # The first hash loads a large library.
    kept, status = Store.of(project.root), project.status
    paths = project.find_code(command) if status or mode != "live" else set()
    version, digests = (None, {}) if mode == "live" else _store_version(project.root, paths, kept, dry_run)
    if version and mode == "snapshot":
        kept.keep(version, as_snapshot=True)
    diff = uncommitted(project, paths)
    code: JobCode = {
        "root": project.root,
        "inner": os.path.relpath(project.directory, project.root),
        "store": kept.name,
        "mode": mode,
        "version": version,
        "copy": copy,
        "commit": status.commit if status else None,
        "branch": status.branch if status else None,
        "submodules": project.submodules if status else {},
        "dirty": bool(diff) if status else None,
        "diff": None if dry_run else kept.add_diff(diff),
        "changed": status.changed if status else [],
    }
    if version:
        code["fingerprint"] = fingerprint(digests, code["commit"])
    if not dry_run:
        store.tidy_once_a_day()
    return code


def fingerprint(digests: dict[str, str], commit: str | None) -> str:
    """Return a name that the same code has on every node."""
    text = "\0".join([commit or "", *map("\0".join, sorted(digests.items()))])
    return hash_of([os.fsencode(text)])


def uncommitted(project: Project, code: set[str]) -> bytes:
    """Return the changes to tracked files, and the code that git does not track yet."""
    if not project.status:
        return b""
    new = code.difference(project.tracked) if project.status.commit else code
    # The command can name a file that git ignores, and such a file may hold secrets.
    listed = new.intersection([*project.tracked, *project.untracked])
    return git.diff(project.root, project.status, new - git.ignored_among(project.root, new - listed))


def _store_version(root: str, paths: set[str], kept: Store, dry_run: bool) -> tuple[str | None, dict[str, str]]:
    def content_of(path: str) -> bytes:
        with contextlib.suppress(FileNotFoundError), open(os.path.join(root, path), "rb") as file:
            return file.read()
        raise Changed(path)

    _check_size(len(paths), 0)
    if dry_run:
        return None, {}
    digests = Digests(root, kept.path("digests.json"), may_be_remote=True, largest=code_rule.LARGEST)
    for _ in range(TRIES):
        code = {}
        for path in paths:
            with contextlib.suppress(PermissionError):  # the job cannot read such a file either
                if digest := digests.of(path):
                    code[path] = digest
        _check_size(len(code), sum(digests.sizes[path] for path in code))
        try:
            version = kept.add({"code": code}, kept.latest(), content_of)
        except Changed as error:
            changing = error.args[0]
        else:
            digests.save(code)
            return version, code
    raise CannotFreeze(f"{changing} keeps changing, so it cannot be kept as it is now: put it in .gitignore")


def _check_size(count: int, size: int) -> None:
    if count > MOST_FILES or size > MOST_MIB * 2**20:
        raise CannotFreeze(
            f"this project has more than {MOST_FILES:,} files or {MOST_MIB} MiB of code, and that is too much to keep "
            "as it is now. Put the code that the job does not need in .gitignore, or add --live"
        )
