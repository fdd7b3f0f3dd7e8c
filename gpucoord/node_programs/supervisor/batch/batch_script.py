"""Runs the script of a job from `gpu sbatch`. It writes to its own files, and the supervisor copies them to the log."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator

from gpucoord.node_programs.common import files, wire
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.json_types import Batch
from gpucoord.node_programs.jobs.batch_environment import MODULE_FIX, file_name

SCRIPT = "slurm_script"
LOOK_EVERY_S = 0.25
MOST_AT_ONCE = 2**22  # bytes, so that a job that prints without pause cannot keep the supervisor from its orders
NO_MODULE = re.compile(rb"\b(module|ml): (command )?not found|command not found: (module|ml)\b")
MODULE_HINT = f"this node has no `module` command, so `module load` has loaded nothing. {MODULE_FIX}"


class BatchScript:
    def __init__(self, run: Run, batch: Batch, env: dict[str, str]) -> None:
        """Save the script, and open its files. They are emptied only in `begin`, when the job is sure to start."""
        self.path, self._appends, self.lacks_module = run.path(SCRIPT), batch["append"], False
        files.write(self.path, batch["script"], mode=0o700)
        patterns = batch["input"], batch["output"], batch["error"]
        source, output, error = (os.path.join(env["PWD"], file_name(pattern, env)) for pattern in patterns)
        self._streams = [os.open(source, os.O_RDONLY | os.O_NONBLOCK), _open_output(output), _open_output(error)]
        self._followed: dict[bytes, int] = {}
        are_one = os.path.sameopenfile(self._streams[1], self._streams[2])
        for stream, path in [(wire.STDOUT, output), (wire.STDERR, error)][: 1 if are_one else 2]:
            with contextlib.suppress(OSError):
                if os.path.isfile(path):
                    self._followed[stream] = os.open(path, os.O_RDONLY)

    def begin(self) -> None:
        for fd in self._streams[1:]:
            if not self._appends and stat.S_ISREG(os.fstat(fd).st_mode):
                os.ftruncate(fd, 0)
        for fd in self._followed.values():
            os.lseek(fd, 0, os.SEEK_END)

    def redirect(self) -> None:
        """Call this in the script's own process."""
        for number, fd in enumerate(self._streams):
            os.dup2(fd, number)
            os.set_blocking(number, True)

    def new_output(self) -> Iterator[tuple[bytes, bytes]]:
        for stream, fd in self._followed.items():
            with contextlib.suppress(OSError):
                size, position = os.fstat(fd).st_size, os.lseek(fd, 0, os.SEEK_CUR)
                if size < position:  # The file has been emptied.
                    os.lseek(fd, 0, os.SEEK_SET)
                if data := os.read(fd, MOST_AT_ONCE):
                    self.lacks_module |= b"not found" in data and bool(NO_MODULE.search(data))
                    yield stream, data

    def last_output(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield the rest. There is a limit, because other jobs may be writing to the same file."""
        for _ in range(256):
            if not (chunks := list(self.new_output())):
                return
            yield from chunks

    def conclude(self, lease: object, outcome: str) -> None:
        """Say in the script's error file why it did not end by itself, as Slurm does."""
        how = {"timed_out": "has reached its time limit", "stopped": "was cancelled", "requeued": "was requeued"}
        if outcome in how:
            self.remark(f"job {lease} {how[outcome]}")

    def remark(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._streams[2], f"gpu: {text}\n".encode())


def _open_output(path: str) -> int:
    """Like Slurm since 23.02, make the folders too. Without O_NONBLOCK, a FIFO with no reader would stop us here."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
