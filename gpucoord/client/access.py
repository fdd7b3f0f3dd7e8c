"""The user's own way onto a node: directly if this is it, and otherwise with the system's ssh."""

import contextlib
import hashlib
import json
import os
import re
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import IO, Any

from gpucoord.model.errors import GpuError
from gpucoord.nodes import bundle
from gpucoord.nodes.openssh import SSH_FAILED, SshTarget, last_line
from gpucoord.nodes.payload import host, wire
from gpucoord.nodes.payload.loader import READY


class NodeLost(GpuError):
    """The link to a node could not be made, or broke."""


def node_here(routes: Mapping[str, Mapping[str, Any]]) -> str | None:
    """The node that this process runs on, if it is on one."""
    seat = host.seat()
    here = [name for name, route in routes.items() if route.get("seat", {}).get("machine") == seat["machine"]]
    return min(here, key=lambda name: routes[name]["seat"] != seat, default=None)


class NodeAccess:
    """`route` is what the coordinator knows of the node, and `coordinator` is that one's address."""

    def __init__(self, route: Mapping[str, Any], coordinator: str) -> None:
        self.name: str = route["name"]
        self._python: str = route["python"]
        theirs, ours = route.get("seat"), host.seat()
        is_coordinators = route["ssh"] == "local"
        self.is_direct = theirs == ours or (is_coordinators and (not theirs or theirs["files"] == ours["files"]))
        self._state_home = os.path.dirname(theirs["state_dir"]) if self.is_direct and theirs else None
        self._target = coordinator if is_coordinators else route["ssh"]

    @cached_property
    def ssh(self) -> SshTarget:
        return SshTarget(self._target)

    def command(self, words: list[str], terminal: bool = False) -> list[str]:
        """What to run here to have `words` run there."""
        if self.is_direct:
            return words
        # Somebody who shares connections already may have passed 2FA on theirs.
        sharing = () if self.ssh.get("controlpath") else _connection_sharing(self.ssh)
        return [*self.ssh.command(*sharing, terminal=terminal), bundle.shell_line(words)]

    def start(self, verb: str, **args: object) -> "Errand":
        script = bundle.script("errand", verb=verb, args=args | {"node": self.name}, state_home=self._state_home)
        python = sys.executable if self.is_direct else self._python
        return Errand(self, self.command(bundle.python_command(python, "errand", script.encode())), script.encode())

    def ask(self, verb: str, **args: object) -> dict[str, Any]:
        with contextlib.closing(self.start(verb, **args)) as errand:
            return errand.answer()


class Errand:
    """One run of `payload/errand.py`. What it is told travels on its standard input, never in a command line."""

    def __init__(self, node: NodeAccess, command: list[str], script: bytes) -> None:
        self._node, self._script = node, script
        # Not a pipe: a shared ssh connection that outlives this process would hold that open.
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        # In a session of its own, so that Ctrl-C reaches us and not it.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr, start_new_session=True
        )
        assert self._process.stdin and self._process.stdout
        self._stdin: IO[bytes] = self._process.stdin
        self._stdout: IO[bytes] = self._process.stdout
        self._unread = b""

    def answer(self) -> dict[str, Any]:
        self.send(self._script)
        while b"\n" not in self._unread.partition(READY)[2]:
            self._unread += self._read()
        line, _, self._unread = self._unread.partition(READY)[2].partition(b"\n")
        answer: dict[str, Any] = json.loads(line)
        if "failed" in answer:
            raise GpuError(f"{self._node.name}: {answer['failed']}")
        return answer

    def frames(self) -> Iterator[tuple[bytes, bytes]]:
        frames = wire.Frames()
        yield from frames.feed(self._unread)
        while True:
            yield from frames.feed(self._read())

    def send(self, data: bytes) -> bool:
        try:
            wire.write_all(self._stdin.fileno(), data)
        except (OSError, ValueError):
            return False
        return True

    def abandon(self) -> None:
        """Safe from another thread: whoever waits for an answer gets NodeLost."""
        self._process.kill()

    def close(self) -> None:
        self.abandon()
        self._process.wait()
        for file in (self._stdin, self._stdout, self._stderr):
            file.close()

    def _read(self) -> bytes:
        if chunk := os.read(self._stdout.fileno(), 65536):
            return chunk
        self._stderr.seek(0)
        code, stderr = self._process.wait(), self._stderr.read().decode(errors="replace")
        cause = self._node.ssh.explain(stderr) if code == SSH_FAILED else last_line(stderr) or "no answer"
        raise NodeLost(f"cannot reach {self._node.name}: {cause}")


def _connection_sharing(ssh: SshTarget) -> tuple[str, ...]:
    """ssh options that keep a login open for the next command, which then costs a twenty-fifth."""
    directory = os.path.join(os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir(), f"gpucoord-{os.getuid()}")
    try:
        os.makedirs(directory, mode=0o700, exist_ok=True)
        found = os.lstat(directory)
    except OSError:
        return ()
    is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
    # We and ssh add 34 bytes to the directory, a socket's path may have 104, and an option may need no quoting.
    if not is_ours or not re.fullmatch(r"[\w/.-]{1,68}", directory, re.ASCII):
        return ()
    # Not ssh's own %C: two nodes can have one address behind different jump hosts.
    route = [ssh.target, *map(ssh.get, ("user", "hostname", "port", "proxyjump", "proxycommand"))]
    name = hashlib.sha256(ascii(route).encode()).hexdigest()[:16]
    return "ControlMaster=auto", f"ControlPath={directory}/{name}", "ControlPersist=10m"
