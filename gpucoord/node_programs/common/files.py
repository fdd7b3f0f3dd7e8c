"""A lease's files on a node. The gate, the supervisors and the client share only these. `json_types` has their keys.

jobs/TOKEN.NODE.json        The job file: command, directory and environment. It is removed when the lease ends.
recipes/TOKEN.NODE.json     The job file of an ended job without its secrets, for `gpu retry`.
runs/TOKEN.started[.RANK]   A link from the first supervisor, so that a job file starts only once. If the job file
                            allows more `starts`, the link is removed when an attempt is cut short.
runs/TOKEN.NODE.ATTEMPT/
    lease.json              From the gate: what was granted.
    orders.json             From the gate: the strict limit, kill_after, the latest notice and signals, and `go`.
    provenance.json         The command, directory and commit of a job. `code.diff` has what was not committed.
    slurm_script            For a job from `gpu sbatch`: its script.
    bin/, steps.json        For such a job: its `srun`, `scontrol` and `scancel`, and the socket that they call.
    container.id, .env      For a job with --image: its container's id, and the paths that it gets as variables.
    params.json, ports.json The parameters of a sweep's member, and the ports that the lease has here.
    written.json            The files that a sweep's member was seen to write, each with a name for its folder.
    gpus.SYNTAX             From the gate: scripts that give open shells the GPUs which the lease has now.
    stop                    A link whose target is "OUTCOME SIGNAL".
    over                    The lease has ended. Shells that are still open see no GPU.
    over-ram                The lease has used more RAM than its --mem.
    WINDOW.window           The process and socket of a window's supervisor. The first window is `main`.
    WINDOW.closed           The window's shell has ended, and its supervisor stays for what the shell left running.
    WINDOW.status           The command waits for a key, or it has exited and left work running.
    WINDOW.exit             How the window's command ended.
    WINDOW.log, .streams    Every byte of the output, and the offsets at which the stream changes.
    WINDOW.trimmed          Which part of the log was dropped, because that output was piped elsewhere.
    without-tmux-ID.*       The window of one `gpu exec` or `ssh gpu-12`. It has a log only if its client has left.
    without-tmux-ID/        That window's scripts, and the config and keys of its sshd.
    without-tmux.closed     Its time says when the last such window closed.
    editor/                 The start-up files of the shells in an editor's terminals.
"""

import contextlib
import json
import os
import re
import socket
import time
from functools import lru_cache
from signal import SIGWINCH

from gpucoord.node_programs.common import host, json_types, procs
from gpucoord.node_programs.common.json_types import Any

MAIN = "main"
WITHOUT_TMUX = "without-tmux"  # it sorts last, so whoever looks for the tmux session meets the other windows first
GPU_SCRIPTS, OVER_RAM = "gpus", "over-ram"
RUN_NAME = r"[0-9a-f]{32}\..+\.[0-9]+"
WRITTEN = "written.json"
RESTORING_S = 3
MOST_SIGNAL = 64
TRIAL_BYTES = 2**14  # about what a start writes
NEEDS_NEWER_GATE = [
    "/bin/sh",
    "-c",
    'echo "$0" >&2; exit 125',
    "gpu: it needs a newer gpucoord on this node. Run `gpu join` again, or ask the coordinator's owner to upgrade",
]


def job_path(token: str, node: str) -> str:
    return os.path.join(host.state_dir(), "jobs", f"{_key(token, node)}.json")


def log_path(state_dir: str, token: str, node: str, attempt: int) -> str:
    return os.path.join(state_dir, "runs", f"{token}.{node}.{attempt}", f"{MAIN}.log")


def names_in(folder: str) -> list[str]:
    """Return no names if there is no such folder."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def paths_in(folder: str) -> list[str]:
    return [os.path.join(folder, name) for name in names_in(folder)]


def job_files(node: str) -> dict[str, list[str]]:
    """Return the paths of the node's job files by token, including files that a killed client left half written."""
    folder = os.path.join(host.state_dir(), "jobs")
    found: dict[str, list[str]] = {}
    for name in names_in(folder):
        if re.fullmatch(rf"[0-9a-f]{{32}}\.{re.escape(node)}\.json(\.\w+\.partial)?", name):
            found.setdefault(name[:32], []).append(os.path.join(folder, name))
    return found


def remove_job_file(token: str, node: str) -> None:
    for path in job_files(node).get(token, ()):
        remove(path)


def started_path(token: str, rank: int = 0) -> str:
    """All nodes use the same path, so that a job, or each of its ranks, starts only once where homes are shared."""
    return os.path.join(host.state_dir(), "runs", _key(token, f"started.{rank:d}" if rank else "started"))


def _key(token: str, node: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{32}", token) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", node):
        raise ValueError("malformed token or node name")
    return f"{token}.{node}"


def make_private_dir(path: str) -> None:
    os.makedirs(host.state_dir(), mode=0o700, exist_ok=True)
    os.makedirs(path, mode=0o700, exist_ok=True)


def check_writable() -> None:
    """Raise OSError if a lease's files cannot be written now. Only a real write shows that a quota is full."""
    make_private_dir(host.state_dir())
    path = os.path.join(host.state_dir(), f"trial-{os.urandom(4).hex()}")
    write(path, bytes(TRIAL_BYTES))
    remove(path)


def why_unwritable(error: OSError) -> str:
    return f"the home directory there cannot be written to ({error.strerror})"


def read_json(path: str) -> Any:
    """Return the file's JSON value, or None if there is no such file."""
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except FileNotFoundError:
        return None


def read_job(path: str) -> json_types.JobFile | None:
    job: json_types.JobFile | None = read_json(path)
    if job and "container" in job:
        job["command"] = job["container"].pop("command")
    if job and "batch" in job:
        job["command"] = job["batch"].pop("command")
    elif job and "real_command" in job:
        job["command"] = job.pop("real_command")
    return job


def write_job(path: str, job: json_types.JobFile) -> None:
    """A supervisor of 0.8 knows no containers, batch scripts or {id}, and must not run such a job.

    So in the file, its `command` only prints a refusal. `read_job` puts the real command back.
    """
    if "batch" in job:
        job = {**job, "command": NEEDS_NEWER_GATE, "batch": {**job["batch"], "command": job["command"]}}
    if "container" in job:
        job = {**job, "command": NEEDS_NEWER_GATE, "container": {**job["container"], "command": job["command"]}}
    elif "batch" not in job and job.get("command") and _has_newer_placeholders(job):
        job = {**job, "command": NEEDS_NEWER_GATE, "real_command": job["command"]}
    write(path, json.dumps(job))


def _has_newer_placeholders(job: json_types.JobFile) -> bool:
    params = job["sweep"]["params"] if "sweep" in job else []
    return "placeholders" in job or "ports" in job or not all(name.isidentifier() for name, _ in params)


def write(path: str, content: str | bytes, replace: bool = True, mode: int = 0o600, durable: bool = False) -> bool:
    """Write a file atomically. With `replace=False`, only the first writer succeeds, and the others get False."""
    partial = f"{path}.{os.urandom(4).hex()}.partial"
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(content if isinstance(content, bytes) else content.encode("utf-8", "surrogateescape"))
            if durable:  # Otherwise a power cut can leave the file empty.
                file.flush()
                os.fsync(file.fileno())
        (os.replace if replace else os.link)(partial, path)
    except FileExistsError:
        return False
    finally:
        remove(partial)
    return True


def install(name: str, program: str) -> str:
    """Save a program and return its path. The name has a hash, so an upgrade never changes a running lease's code."""
    path = os.path.join(host.state_dir(), "lib", f"{name}-{_digest(program)}")
    if not os.path.exists(path):
        make_private_dir(os.path.dirname(path))
        write(path, program)
    return path


@lru_cache(maxsize=1)
def _digest(program: str) -> str:
    import hashlib  # imported here, so that a supervisor starts without it

    return hashlib.sha256(program.encode()).hexdigest()[:16]


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


class Run:
    """The folder of one attempt to run one lease on one node."""

    def __init__(self, directory: str) -> None:
        self.directory = directory

    @classmethod
    def of(cls, token: str, node: str, attempt: int) -> "Run":
        if not 0 <= attempt < 2**31:
            raise ValueError("malformed attempt")
        return cls(os.path.join(host.state_dir(), "runs", f"{_key(token, node)}.{attempt:d}"))

    @property
    def key(self) -> tuple[str, str, int]:
        """Return the run's token, node and attempt."""
        token, _, rest = os.path.basename(self.directory).partition(".")
        node, _, attempt = rest.rpartition(".")
        return token, node, int(attempt)

    def path(self, name: str) -> str:
        return os.path.join(self.directory, name)

    def read(self, name: str) -> Any:
        try:
            return read_json(self.path(name))
        except ValueError:  # the power failed before the content reached the disk
            return {}

    def lease(self) -> json_types.LeaseFile:
        return self.read("lease.json") or json_types.LeaseFile()

    def orders(self) -> json_types.OrdersFile:
        return self.read("orders.json") or json_types.OrdersFile()

    def window(self, window: str) -> json_types.WindowFile:
        return self.read(f"{window}.window") or json_types.WindowFile()

    def status(self, window: str) -> json_types.StatusFile:
        return self.read(f"{window}.status") or json_types.StatusFile()

    def exit_record(self, window: str) -> json_types.ExitRecord:
        return self.read(f"{window}.exit") or json_types.ExitRecord()

    def write(self, name: str, value: object, replace: bool = True) -> bool:
        return write(self.path(name), json.dumps(value), replace)

    @property
    def is_over(self) -> bool:
        return self.has("over")

    def refresh_nfs(self) -> None:
        """Notice files that another machine has made. NFS remembers a name as missing until its folder is opened."""
        runs = os.path.dirname(self.directory)
        with contextlib.suppress(OSError):
            for folder in (os.path.dirname(runs), runs, self.directory):
                os.close(os.open(folder, os.O_RDONLY))

    def has(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    def mark(self, name: str) -> None:
        os.close(os.open(self.path(name), os.O_WRONLY | os.O_CREAT, 0o600))

    def mark_over(self) -> None:
        self.mark("over")
        self.wake_supervisors()

    def ask_to_stop(self, outcome: json_types.Outcome, signal: int) -> None:
        """Only the first request counts. It is a link, which needs no disk block, so it works on a full disk."""
        if not self.is_over:
            with contextlib.suppress(FileExistsError):
                os.symlink(f"{outcome} {signal:d}", self.path("stop"))
            self.wake_supervisors()

    def stop_request(self) -> json_types.StopRequest | None:
        try:
            outcome, signal = os.readlink(self.path("stop")).split()
        except FileNotFoundError:
            return None
        return outcome, int(signal)  # type: ignore[return-value]

    def claim_start(self) -> bool:
        try:
            os.symlink(self._claim, self.lease()["started"])  # making a link is atomic, also on NFS
        except FileExistsError:
            return False
        return True

    def give_up_claim(self) -> None:
        """Allow the job to be started again. If a later attempt holds the claim, leave that claim alone."""
        with contextlib.suppress(OSError, KeyError):
            path = self.lease()["started"]
            if os.readlink(path) == self._claim:
                os.unlink(path)

    @property
    def _claim(self) -> str:
        return f"by {os.path.basename(self.directory)}"

    def is_live(self, window: str) -> bool:
        identity = self.window(window).get("process")
        return identity is not None and procs.is_alive(identity) and not self.has(f"{window}.exit")

    def windows(self) -> list[str]:
        return sorted(name[: -len(".window")] for name in names_in(self.directory) if name.endswith(".window"))

    def restore_files(self) -> bool:
        """If the run's files were deleted, ask its supervisors to write them again. Return whether they did."""

        def is_whole() -> bool:
            return bool(self.windows()) and (self.has(f"{MAIN}.log") or not self.is_live(MAIN))

        supervisors = [] if is_whole() else procs.supervisors_of(self.directory)
        procs.send_signal(supervisors, SIGWINCH)  # this signal wakes a supervisor, and does no harm
        deadline = time.monotonic() + RESTORING_S
        while supervisors and not is_whole() and time.monotonic() < deadline:
            time.sleep(0.01)
        return bool(supervisors) and is_whole()

    def live_windows(self) -> list[str]:
        return list(filter(self.is_live, self.windows()))

    def supervisor_pids(self) -> list[int]:
        return [int(self.window(window)["process"].split(":")[1]) for window in self.live_windows()]

    def connect(self, window: str) -> socket.socket | None:
        """Connect to a window's supervisor, which then rereads its orders. The socket closes when it exits."""
        connection = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(OSError, KeyError):
            connection.settimeout(1)
            connection.connect("\0" + self.window(window)["socket"])
            connection.settimeout(None)
            if host.peer_uid(connection) == os.getuid():
                return connection
        connection.close()
        return None

    def wake_supervisors(self) -> None:
        for connection in filter(None, map(self.connect, self.live_windows())):
            connection.close()


def all_runs() -> list[Run]:
    """Return the runs in this home, also those of other nodes that share it."""
    folder = os.path.join(host.state_dir(), "runs")
    entries = list(os.scandir(folder)) if os.path.isdir(folder) else []
    return [Run(each.path) for each in entries if re.fullmatch(RUN_NAME, each.name) and each.is_dir()]
