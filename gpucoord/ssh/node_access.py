"""The user's own way onto a node: directly if this is it, and otherwise with the system's ssh."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import re
import select
import shlex
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cached_property

from gpucoord.common.errors import GpuError
from gpucoord.common.strings import ACCOUNT
from gpucoord.node_programs import bundle
from gpucoord.node_programs.common import host, wire
from gpucoord.node_programs.loader import READY
from gpucoord.ssh.login import Login, NodeLost, NoPython, StartUpFile, file_for_stderr
from gpucoord.ssh.openssh import SSH_FAILED, blame_start_up_file, is_from_our_program, last_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any, TypedDict

    class RunKey(TypedDict):
        """The arguments by which a node program finds the files of one attempt of a lease."""

        token: str
        attempt: int


BEGIN_S = 25  # how long a program may take to begin, over a login that is open


class NodeAccess:
    """`login` makes the Login when it is first needed. Without `login`, the node is this machine."""

    is_plain_login = True  # whether only a shell stands between ssh and our program

    def __init__(
        self, name: str, login: Callable[[], Login] | None = None, python: str = "python3", state_dir: str | None = None
    ) -> None:
        self.name, self._make_login, self.is_direct = name, login, login is None
        self._python = sys.executable if self.is_direct else python
        self._state_home = state_dir and os.path.dirname(state_dir)

    def renamed(self, name: str) -> NodeAccess:
        other = copy.copy(self)
        other.name = name
        return other

    def as_other(self, name: str) -> NodeAccess:
        """Return the way onto the same node as another account, for somebody whose ssh can log in as that."""
        if not re.fullmatch(ACCOUNT, name):  # The name comes from the coordinator, and ssh may hand it to a shell.
            raise GpuError(f"{name!r} is not an account's name")
        target, via = (self.login.ssh.target, self.login.via) if self._make_login else (socket.gethostname(), None)
        return NodeAccess(self.name, lambda: Login(f"-l {shlex.quote(name)} {target}", via))

    @cached_property
    def login(self) -> Login:
        assert self._make_login
        return self._make_login()

    def log_in(self) -> NodeAccess:
        """Log in now, while the terminal is free for a prompt. No other method ever prompts."""
        if not self.is_direct:
            self.login.open(may_prompt=True)
        return self

    def prove_login(self) -> None:
        self.ask("discard", token="0" * 32)  # This is the cheapest call, and it changes nothing.

    def command(self, words: list[str], terminal: bool = False) -> list[str]:
        """Return the command to run on this machine so that `words` run on the node."""
        if self.is_direct:
            return words
        self.login.open()
        return self.login.command(bundle.shell_line(words), terminal)

    def start(self, verb: str, program: str = "job_rpc", /, **args: object) -> JobRpc:
        source = bundle.script(program, verb=verb, args=args | {"node": self.name}, state_home=self._state_home)
        words, script = bundle.python_command(self._python, program, source)
        return JobRpc(self, self.command(words), script)

    def ask(self, verb: str, program: str = "job_rpc", /, **args: object) -> Any:
        """Return the verb's answer. Callers give it its type, from `node_programs.common.json_types`."""
        with contextlib.closing(self.start(verb, program, **args)) as rpc:
            return rpc.answer()

    @property
    def state_dir(self) -> str | None:
        """The folder of the leases' files on the node, if that is known without asking."""
        if self._state_home:
            return os.path.join(self._state_home, "gpucoord")
        return host.state_dir() if self.is_direct else None

    @property
    def can_call_in_process(self) -> bool:
        """Whether this process finds and names files just as a node program would."""
        has_our_state = self._state_home in (None, os.path.dirname(host.state_dir()))
        return self.is_direct and has_our_state and sys.getfilesystemencoding() == "utf-8"

    def call_here(self, verb: Callable[..., object], /, **args: object) -> Any:
        """Do what `ask` does in this process, which saves the time that a second Python takes to start."""
        return _unless_failed(self, wire.call_verb(verb, args | {"node": self.name}))


class RpcFailed(GpuError):
    def __init__(self, node: str, cause: str) -> None:
        super().__init__(f"{node}: {cause}")
        self.cause = cause


def _unless_failed(node: NodeAccess, answer: Any) -> Any:
    if "failed" in answer:
        raise RpcFailed(node.name, answer["failed"])
    return answer


class JobRpc:
    """One run of a node program. Its arguments travel on its standard input, never in a command line."""

    def __init__(self, node: NodeAccess, command: list[str], script: bytes) -> None:
        self._node, self._script = node, script
        self._stderr = file_for_stderr()
        # The program gets a session of its own, so that Ctrl-C reaches only us.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr, start_new_session=True
        )
        assert self._process.stdin and self._process.stdout
        self._stdin: IO[bytes] = self._process.stdin
        self._stdout: IO[bytes] = self._process.stdout
        self._unread, self._awaits_shell = b"", node.is_plain_login and not node.is_direct

    def begin(self) -> None:
        """Let the program start, without waiting for its answer."""
        self.send(self._script)
        self._script = b""

    def answer(self) -> Any:
        self.begin()
        while b"\n" not in self._unread.partition(READY)[2]:
            if self._awaits_shell and not select.select([self._stdout], [], [], BEGIN_S)[0]:
                raise StartUpFile(f"no answer from {self._node.name}: it may hang, or {blame_start_up_file()}")
            self._unread += self._read()
            self._awaits_shell &= READY not in self._unread
        self._unread = self._unread.partition(READY)[2]
        return self.next_answer()

    def next_answer(self) -> Any:
        while b"\n" not in self._unread:
            self._unread += self._read()
        line, _, self._unread = self._unread.partition(b"\n")
        return _unless_failed(self._node, json.loads(line))

    def frames(self) -> Iterator[tuple[bytes, bytes]]:
        frames = wire.Frames()
        yield from frames.feed(self._unread)
        while True:
            yield from frames.feed(self._read())

    def send(self, data: bytes | bytearray) -> bool:
        try:
            wire.write_all(self._stdin.fileno(), data)
        except (OSError, ValueError):
            return False
        return True

    def abandon(self) -> None:
        """Make a call that waits in another thread raise NodeLost."""
        self._process.kill()

    def close(self) -> None:
        self.abandon()
        self._process.wait()
        self.close_streams()

    def close_streams(self) -> None:
        """Leave the program to end by itself."""
        for file in (self._stdin, self._stdout, self._stderr):
            file.close()

    def _read(self) -> bytes:
        if chunk := os.read(self._stdout.fileno(), 65536):
            return chunk
        code = self._process.wait()
        self._stderr.seek(0)
        stderr = self._stderr.read().decode(errors="replace")
        if code == SSH_FAILED and not self._node.is_direct:
            raise self._node.login.failure(stderr)
        if code in (126, 127):  # The shell cannot run the Python, or the loader finds it too old.
            raise NoPython(f"no usable Python on {self._node.name} ({last_line(stderr)})")
        if self._awaits_shell and code >= 0 and not is_from_our_program(stderr):
            raise StartUpFile(f"cannot use {self._node.name}: {blame_start_up_file(stderr)}")
        raise NodeLost(f"cannot reach {self._node.name}: {last_line(stderr) or 'no answer'}")
