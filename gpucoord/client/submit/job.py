"""What a lease will run. It goes from the client to nodes, and never through the coordinator."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from gpucoord.common.records import field, record
from gpucoord.model.needs import LONGEST_LABEL
from gpucoord.model.request import MOST_STARTS, Request
from gpucoord.node_programs.common.job_environment import without_a_lease
from gpucoord.node_programs.jobs import inheritance
from gpucoord.node_programs.project.listing import OWN_FOLDER, holds_home, top_of_repository

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import (
        Batch,
        CodeMode,
        EarlierJob,
        Foreground,
        JobContainer,
        SubmittedJob,
        SweepGrid,
    )


@record
class Job:
    command: list[str] | None = None  # None opens the user's shell
    chdir: str | None = None
    env: dict[str, str] = field(default_factory=dict)  # on top of this process's
    foreground: Foreground | None = None  # the terminal of a `gpu run` that waits for the job
    sweep: SweepGrid | None = None
    again: EarlierJob | None = None  # the earlier job to run again, in place of a command
    request: Request | None = None  # The job file says what this allows a gate to do.
    peers: dict[str, str] = field(default_factory=dict)
    peer_key: str = field(default_factory=lambda: os.urandom(32).hex(), repr=False)
    code_mode: CodeMode = "frozen"
    copy: str = field(default_factory=lambda: time.strftime("%m%d-%H%M-") + os.urandom(4).hex())  # a copy's name
    include: Sequence[str] = ()  # ignored files that travel too
    anywhere: bool = False  # whether it may travel to any node, although it was typed on a node
    container: JobContainer | None = None
    batch: Batch | None = None
    has_named_nodes: bool = True  # False if its request's `on` and `gpu_ids` were not typed by its owner
    placeholders: dict[str, list[int | str]] = field(default_factory=dict)  # as in the job file

    @property
    def snapshot(self) -> str | None:
        """Where in the project its snapshot is. The ledger gets this, so it does not say where the project is."""
        return f"{OWN_FOLDER}/{self.copy}" if self.code_mode == "snapshot" else None

    @property
    def may_travel(self) -> bool:
        """The home is never sent, and --chdir means a directory on the node."""
        directory = self.directory if self.command and self.chdir is None else None
        return directory is not None and not holds_home(os.path.realpath(directory))

    @property
    def directory(self) -> str | None:
        """The job's directory on this machine, if that exists."""
        try:
            here = os.getcwd()
        except OSError:
            here = ""
        # $PWD keeps the name that people use: /data may be a link to a different mount point on each node.
        named = os.environ.get("PWD", "")
        if here and os.path.isabs(named) and os.path.isdir(named) and os.path.samefile(named, here):
            here = named
        path = os.path.join(here, os.path.expanduser(self.chdir or "."))
        if not os.path.isabs(path) or not os.path.isdir(path):
            return None
        short = os.path.normpath(path)
        return short if os.path.isdir(short) and os.path.samefile(short, path) else os.path.realpath(path)

    @property
    def repository_name(self) -> str | None:
        """The name of the git repository that the job starts in. Asking git would cost a process."""
        directory = self.directory
        if not (top := directory and top_of_repository(os.path.realpath(directory))):
            return None
        return os.path.basename(_main_repository(top)).removesuffix(".git")[:LONGEST_LABEL] or None

    @property
    def directory_to_prove(self) -> str | None:
        """The directory that nodes are asked to recognize. A retry needs that only if its old node could not answer."""
        if not self.again:
            return self.directory
        carried = self.again.get("carried")
        directory = carried["job"]["directory"] if carried and not carried["proof"] else None
        return directory if directory and os.path.isdir(directory) else None

    def for_nodes(self, account: str | None) -> SubmittedJob:
        umask = os.umask(0o077)
        os.umask(umask)
        directory, request = self.directory, self.request
        assert request
        job: SubmittedJob = {
            "command": self.command and list(map(_portable, self.command)),
            "directory": directory and _portable(directory),
            "chdir": self.chdir and _portable(self.chdir),
            "env": {_portable(name): _portable(value) for name, value in without_a_lease(os.environ).items()},
            "extra_env": {_portable(name): _portable(value) for name, value in self.env.items()},
            "account": account,
            "umask": umask,
            "inherits": inheritance.describe(),
            "foreground": self.foreground,
            "awaits": bool(request.after),
            "share": bool(request.needs.share_mib),
            "has_gpus": bool(request.needs.gpus),
            "may_travel": self.may_travel,
            "code_mode": self.code_mode,
            "copy": self.copy,
        }
        if request.may_start_again:
            job["starts"], job["restart"] = MOST_STARTS, request.restart
        if self.peers:
            job["nodes"], job["peers"], job["peer_key"] = request.needs.node_count, self.peers, self.peer_key
        if request.needs.ports:
            job["ports"] = list(request.needs.ports)
        elif request.needs.port:
            job["port"] = request.needs.port
        if self.placeholders:
            job["placeholders"] = self.placeholders
        if self.container:
            mounts = list(map(_portable, self.container["mounts"]))
            job["container"] = {"image": _portable(self.container["image"]), "mounts": mounts}
        if self.batch:
            job["batch"] = self.batch
        if self.again:
            job["again"] = self.again
        if self.sweep:
            params = [(name, list(map(_portable, values))) for name, values in self.sweep["params"]]
            job["sweep"] = {**self.sweep, "params": params}
        return job


def _main_repository(top: str) -> str:
    """A linked worktree has a file in place of the folder `.git`, which says "gitdir: MAIN/.git/worktrees/NAME"."""
    try:
        with open(os.path.join(top, ".git"), "rb") as file:
            own = os.fsdecode(file.readline(4096)).removeprefix("gitdir:").strip()
    except OSError:
        return top
    worktrees = os.path.dirname(os.path.normpath(os.path.join(top, own)))
    shared, name = os.path.split(worktrees)
    if name != "worktrees":  # It is a submodule.
        return top
    return os.path.dirname(shared) if os.path.basename(shared).startswith(".") else shared


def _portable(text: str) -> str:
    """Return the text that gives the same bytes on a node, where programs run in UTF-8 mode whatever our locale."""
    return os.fsencode(text).decode("utf-8", "surrogateescape")
