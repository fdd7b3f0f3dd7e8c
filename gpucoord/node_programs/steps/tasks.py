"""Runs one step's tasks on one node, as descendants of that node's supervisor, and passes on their output and ends."""

import contextlib
import errno
import json
import os
import queue
import select
import selectors
import shutil
import signal
import time
import tty

from gpucoord.node_programs.common import procs, wire
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.json_types import Launch, NoReturn
from gpucoord.node_programs.jobs import inheritance
from gpucoord.node_programs.jobs.batch_environment import file_name
from gpucoord.node_programs.steps import task_environment
from gpucoord.node_programs.steps.channel import Channel, in_background

NAME = "gpu-step"
LONGEST_LINE = 65536
AFTER_TASKS_S = 2  # time for a `tee` to finish after the last task has ended
LOOK_EVERY_S = 0.1
STREAMS = (wire.STDOUT, wire.STDERR)


class Output:
    """One stream of one task. It is passed on in whole lines, so that the lines of different tasks do not mix."""

    def __init__(self, stream: bytes, file: int | None, label: bytes, is_buffered: bool) -> None:
        self.stream, self.file, self._label, self._is_buffered = stream, file, label, is_buffered
        self._rest, self._begins_line = b"", True

    def take(self, chunk: bytes) -> bytes:
        """Return what can be passed on now. An empty chunk ends the stream."""
        data = self._rest + chunk
        waits = chunk and self._is_buffered and len(data) < LONGEST_LINE
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 if waits else len(data)
        data, self._rest = data[:end], data[end:]
        if not self._label:
            return data
        if not chunk and (data or not self._begins_line) and not data.endswith(b"\n"):
            data += b"\n"
        if not data:
            return data
        labelled = self._label * self._begins_line + data[:-1].replace(b"\n", b"\n" + self._label) + data[-1:]
        self._begins_line = data.endswith(b"\n")
        return labelled


class Tasks:
    def __init__(self, run: Run, srun: Channel, launch: Launch) -> None:
        self._run, self._srun, self._launch = run, srun, launch
        self._ranks: dict[int, int] = {}  # of the running tasks, by pid
        self._inputs: list[int] = []
        self._files: dict[str, int] = {}
        self._selector = selectors.PollSelector()
        self._chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def run_to_end(self) -> None:
        wakeup, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector.register(wakeup, selectors.EVENT_READ)
        os.umask(self._launch["umask"])
        lease = self._run.lease()
        for local_id, rank in enumerate(self._launch["part"]["ranks"]):
            self._start(rank, task_environment.of_task(self._launch, lease, local_id))
        in_background(self._obey)
        in_background(self._feed)
        while self._ranks:
            self._pump(None)
            self._reap()
        deadline = time.monotonic() + AFTER_TASKS_S
        while len(self._selector.get_map()) > 1 and time.monotonic() < deadline:
            self._pump(LOOK_EVERY_S)
        # The next step gets these GPUs. But while the lease is being stopped, a task's child may be saving its work.
        while self._reap():
            if not self._run.stop_request():
                kill_all()
            self._pump(LOOK_EVERY_S)
        while len(self._selector.get_map()) > 1 and self._pump(0):
            pass

    def _start(self, rank: int, env: dict[str, str]) -> None:
        launch, ours = self._launch, []
        source, *patterns = launch["files"]
        if launch["readers"] is None or rank in launch["readers"]:
            read_end, write_end = os.pipe()
            self._inputs.append(write_end)
        else:
            read_end = os.open(self._path(source, env) if source else os.devnull, os.O_RDONLY)
        streams = [read_end]
        label = f"{rank:{launch['label_width']}d}: ".encode() if launch["label_width"] else b""
        for stream, pattern in zip(STREAMS, patterns):
            file = self._open(self._path(pattern, env)) if pattern else None
            if file is not None and not label:
                streams.append(os.dup(file))
                continue
            # As in Slurm, --unbuffered gives a task a terminal, because only then does its C library write each line.
            has_terminal = stream == wire.STDOUT and not launch["is_buffered"]
            read_end, write_end = os.openpty() if has_terminal else os.pipe()
            if has_terminal:
                tty.setraw(write_end)
            streams.append(write_end)
            ours.append((read_end, Output(stream, file, label, launch["is_buffered"])))
        if (pid := os.fork()) == 0:
            _become_task(launch, env, streams)
        self._ranks[pid] = rank
        for fd in streams:
            os.close(fd)
        for fd, output in ours:
            self._selector.register(fd, selectors.EVENT_READ, output)

    def _path(self, pattern: str, env: dict[str, str]) -> str:
        return os.path.join(self._launch["directory"], file_name(pattern, env, env["SLURM_STEP_ID"]))

    def _open(self, path: str) -> int:
        if path not in self._files:
            self._files[path] = open_output(path, self._launch["appends"])
        return self._files[path]

    def _pump(self, timeout: float | None) -> bool:
        """Pass on what is ready. Return whether anything was."""
        ready = self._selector.select(timeout)
        for key, _ in ready:
            chunk, output = wire.read_ready(key.fd) or b"", key.data
            if output is None:
                continue
            if not chunk:
                self._selector.unregister(key.fd)
            if data := output.take(chunk):
                with contextlib.suppress(OSError):
                    if output.file is None:
                        self._srun.send(output.stream, data)
                    else:
                        wire.write_all(output.file, data)
        return bool(ready)

    def _reap(self) -> bool:
        """Tell srun of the tasks that have ended. Return whether any descendant is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if (rank := self._ranks.pop(pid, None)) is not None:
                self._pump(0)  # Its last output comes before the news of its end.
                self._srun.tell({"rank": rank, "status": status, "stop": self._run.stop_request()})

    def _obey(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                kind, data = self._srun.receive()
                if kind == wire.INPUT:
                    self._chunks.put(data)
                elif (order := json.loads(data))["to_all"]:
                    procs.send_signal(procs.descendants(), order["signal"])
                else:  # A task's children, such as data loaders, have no handler for a warning like USR1.
                    for pid in list(self._ranks):
                        with contextlib.suppress(OSError):
                            os.kill(pid, order["signal"])
        if not self._run.stop_request():  # srun has gone. In a stop, the supervisor gives the tasks their time to save.
            kill_all()

    def _feed(self) -> None:
        while chunk := self._chunks.get():
            for fd in self._inputs:
                with contextlib.suppress(OSError):
                    wire.write_all(fd, chunk)
            with contextlib.suppress(OSError):
                self._srun.send(wire.INPUT_TAKEN)
        for fd in self._inputs:
            os.close(fd)


def serve(run: Run, srun: Channel, here: dict[str, str] | None) -> NoReturn:
    """Be the parent of the tasks that srun asks for. `here` has the job's first variables, on a node without srun."""
    try:
        os.setsid()
        procs.become_subreaper()
        procs.name_this_process(NAME)
        outlive_stop_signals()
        launch: Launch = srun.hear()
        if here:
            task_environment.for_this_node(launch, here)
        try:
            Tasks(run, srun, launch).run_to_end()
        except OSError as error:
            kill_all()
            srun.tell({"problem": f"{error.filename}: {error.strerror}" if error.filename else str(error)})
        srun.tell({"done": True})
        # Closing with unread input would reset the connection, and lose the last output. So srun closes first.
        closing = select.poll()
        closing.register(srun.connection, select.POLLRDHUP)
        closing.poll()
    finally:
        os._exit(0)


def outlive_stop_signals() -> None:
    """At a lease's end, every process gets TERM. Those that carry the tasks' output must stay as long as the tasks."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)


def kill_all() -> None:
    procs.send_signal(procs.descendants(), signal.SIGKILL)


def open_output(path: str, appends: bool) -> int:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if appends else os.O_TRUNC), 0o666)


def _become_task(launch: Launch, env: dict[str, str], streams: list[int]) -> NoReturn:
    """As in Slurm, a task that cannot start exits with the error's number, and its directory is searched last."""
    code, program = 1, launch["command"][0]
    try:
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        os.setpgid(0, 0)
        for target, fd in enumerate(streams):
            os.dup2(fd, target)
        os.chdir(launch["directory"])
        path = shutil.which(program, path=f"{env.get('PATH', os.defpath)}:.") or program
        inheritance.apply(launch["inherits"], {})
        os.execve(path, launch["command"], dict(env, SLURM_TASK_PID=str(os.getpid())))
    except OSError as error:
        code = error.errno or errno.EPERM
        what = f"enter {error.filename}" if error.filename == launch["directory"] else f"run {program}"
        os.write(2, os.fsencode(f"srun: error: {launch['part']['node']}: cannot {what}: {error.strerror}\n"))
    finally:
        os._exit(code)
