"""The ways into a Slurm cluster: its login node, and through `srun` the nodes of one's own jobs."""

import contextlib
import re
import subprocess
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from gpucoord import __version__
from gpucoord.common.errors import GpuError, Unreachable
from gpucoord.common.strings import excerpt
from gpucoord.model.settings import LOCAL, SlurmSettings
from gpucoord.node_programs.common import wire
from gpucoord.node_programs.common.real_slurm import NOT_FOUND, PAST_SHIMS
from gpucoord.ssh.login import Login, NodeLost
from gpucoord.ssh.node_access import JobRpc, NodeAccess
from gpucoord.ssh.openssh import SSH_FAILED, last_line

LOGIN_NODE = "login"  # Job files are left under this name. All nodes share the login node's homes.
ANSWER_S, START_S = 60, 30
# A user's variables would filter what these commands list or cancel, whatever our flags say. The login node's start-up
# files may set them, so they are cleared there. Ours ask for times as numbers, and for arrays' indexes in full.
FILTERS = r"^(SQUEUE|SINFO|SCANCEL|SACCT|SCONTROL)_[A-Z0-9_]+"
PLAIN_OUTPUT = (
    *("env", "SLURM_TIME_FORMAT=%s", "SLURM_BITSTR_LEN=0", "sh", "-c"),
    *(f'unset SLURM_CLUSTERS $(env | grep -aoE "{FILTERS}"); exec "$@"', "sh"),
)


class Refused(GpuError):
    """One of Slurm's commands ran, and failed."""


class LoginNode(NodeAccess):
    def __init__(self, settings: SlurmSettings, name: str = LOGIN_NODE) -> None:
        super().__init__(name, None if settings.ssh == LOCAL else lambda: Login(settings.ssh), settings.python)
        self.problems: dict[tuple[str, str], str] = {}  # by the program and the field that could not be read

    @cached_property
    def slurm_version(self) -> str | None:
        with contextlib.suppress(GpuError):
            return next(iter(re.findall(r"slurm\S* ([0-9]\S*)", self.run("sbatch", "--version"))), None)
        return None

    def note_unread(self, program: str, field: str, text: str) -> None:
        if (program, field) not in self.problems:
            self.problems[program, field] = self.cannot_read(program, field, text)

    def cannot_read(self, program: str, field: str, text: str) -> str:
        return (
            f"{program} of Slurm {self.slurm_version or '(version unknown)'} gave {excerpt(text)!r} for {field}, which "
            f"gpucoord {__version__} cannot read: see whether a wrapper changes its output, or upgrade gpucoord"
        )

    def run(self, *words: str) -> str:
        try:
            command = self.command([*PLAIN_OUTPUT, *PAST_SHIMS, *words])
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=ANSWER_S)
        except subprocess.TimeoutExpired:
            raise Unreachable(f"Slurm's {words[0]} did not answer in {ANSWER_S}s: ask the cluster's admins") from None
        except NodeLost as error:
            raise Unreachable(str(error)) from None
        complaint = last_line(result.stderr.decode(errors="replace"))
        if result.returncode == NOT_FOUND:
            raise Unreachable(f"there is no {words[0]} here: set `ssh` under [slurm] to a login node that has it")
        if result.returncode == SSH_FAILED or "Unable to contact slurm controller" in complaint:
            raise Unreachable(f"cannot reach Slurm: {complaint}")
        if result.returncode:
            raise Refused(f"Slurm refused: {complaint}")
        return result.stdout.decode(errors="replace")


class Allocation(LoginNode):
    """One node of a job. Its files are read on the login node; only what needs the live job goes through `srun`."""

    is_plain_login = False

    def __init__(self, settings: SlurmSettings, name: str, job: str | None, has_ended: Callable[[], bool]) -> None:
        super().__init__(settings, name)
        self._job, self._has_ended, self._outside = job, has_ended, LoginNode(settings, name)
        self._python = settings.python  # The node may not have the Python that runs this process.

    def command(self, words: list[str], terminal: bool = False) -> list[str]:
        step = ["env", "-u", "TMPDIR", *PAST_SHIMS, "srun"]  # Slurm would make a $TMPDIR that the node lacks.
        step += [f"--jobid={self._job}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={self.name}"]
        step += ["--quiet", "--chdir=/", "--pty" if terminal else "--unbuffered"]
        return super().command([*step, *words], terminal)

    def start(self, verb: str, program: str = "job_rpc", /, **args: Any) -> JobRpc:
        if self._job is not None and program == "entry_rpc":  # A command in the job cannot move to the login node.
            return super().start(verb, program, patience=START_S, **args)
        if self._job is None or verb == "only_logs":
            return self._outside.start(verb, program, **args)
        if verb in ("details", "trim", "tail", "other_windows") or args.get("follow") is False:
            return self._outside.start(verb, program, patience=START_S, **args)
        inside = super().start(verb, program, patience=START_S, **args)
        return _Handover(inside, lambda read: self._after_its_end(verb, args, read))

    def _after_its_end(self, verb: str, args: dict[str, Any], read: int) -> JobRpc | None:
        moved = {"offset": args["offset"] + read if args["offset"] >= 0 else -1} if "offset" in args else {}
        return self._outside.start(verb, **args | moved) if self._has_ended() else None


class _Handover(JobRpc):
    """Slurm ends a job's steps with the job, so the rest of the answer is fetched from the login node."""

    def __init__(self, inside: JobRpc, outside: Callable[[int], JobRpc | None]) -> None:
        self._rpc, self._outside, self._read_so_far, self._is_abandoned = inside, outside, 0, False

    def answer(self) -> Any:
        try:
            return self._rpc.answer()
        except NodeLost as error:
            return self._hand_over(error)

    def frames(self) -> Iterator[tuple[bytes, bytes]]:
        try:
            for stream, data in self._rpc.frames():
                self._read_so_far += wire.length_in_log(stream, data)
                yield stream, data
        except NodeLost as error:
            self._hand_over(error)
            yield from self._rpc.frames()

    def send(self, data: bytes | bytearray) -> bool:
        return self._rpc.send(data)

    def abandon(self) -> None:
        self._is_abandoned = True
        self._rpc.abandon()

    def close(self) -> None:
        self._rpc.close()

    def _hand_over(self, error: NodeLost) -> Any:
        outside = None
        with contextlib.suppress(Unreachable):
            outside = None if self._is_abandoned else self._outside(self._read_so_far)
        if outside is None:
            raise error
        self._rpc.close()
        answer = outside.answer()  # This comes first, so that no input for the job gets mixed into its script.
        self._rpc = outside
        return answer
