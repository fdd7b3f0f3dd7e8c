"""The user's own login on another machine, with the system's ssh, so passwords, 2FA and jump hosts work as usual."""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import threading
from functools import cache

from gpucoord.common.errors import GpuError, Unreachable
from gpucoord.ssh import open_logins
from gpucoord.ssh.openssh import SshProblem, SshTarget, diagnose, is_refusal, last_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO

MOST_JUMPS = 6
UNATTENDED_S = 60
KEPT_OPEN, KEPT_OPEN_AFTER_PROMPT = "10m", "8h"
IN_OWN_SESSION = (sys.executable, "-ISc", "import os, sys; os.setsid(); os.execvp(sys.argv[1], sys.argv[1:])")
_opening: dict[str, threading.Lock] = {}  # by the path of the master socket


class NodeLost(GpuError):
    """The link to a machine could not be made, or broke."""


class NoPython(NodeLost):
    """The login works, but the Python that we named does not run there."""


class StartUpFile(NodeLost):
    """The login works, but the shell's start-up file keeps our program from running."""


class LoginNeeded(Unreachable):
    """The machine answers, and wants something that only a person can give."""

    code = "login_needed"


class HostKeyChanged(LoginNeeded):
    """The machine's host key differs from the known one, so a person must check it."""


class NoTerminal(LoginNeeded):
    """ssh must ask the user something, and there is no terminal."""

    def __init__(self, cause: str) -> None:
        self.cause = cause
        super().__init__(self.advising("`gpu doctor`"))

    def advising(self, command: str) -> str:
        """Return the message, with `command` as what the user should run to log in."""
        fix = f"In a terminal, run {command}, which logs in and keeps the login open for {KEPT_OPEN_AFTER_PROMPT}"
        return f"{self.cause}, and there is no terminal to ask on. {fix}"


def can_prompt() -> bool:
    """Return whether we are in a terminal's foreground. In the background, reading the terminal would stop us."""
    for fd in (0, 2):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(fd) == os.getpgrp() and threading.current_thread() is threading.main_thread()
    return False


def file_for_stderr() -> IO[bytes]:
    """Return a temporary file. A pipe would be held open by a shared ssh connection that outlives this process."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("stderr"), "w+b")
    import tempfile  # This takes as long to import as ssh takes to start.

    return tempfile.TemporaryFile()


def _digest(values: list[str | None]) -> str:
    import hashlib  # slow to import

    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


class Login:
    """`via` is the target to jump through. A jump host has its own Login, so that it asks for a password once."""

    def __init__(self, target: str, via: str | None = None, name: str | None = None, jumps: int = 0) -> None:
        self.ssh = ssh = _target(target)
        self.via = via
        self._host = name or ssh.get("host") or ssh.get("hostname")
        folder, via = open_logins.folder(), via or ssh.jump()
        if jumps > MOST_JUMPS:
            raise GpuError(f"the jump hosts of {self._host} lead back to each other: check ~/.ssh/config")
        self._jump = Login(via, jumps=jumps + 1) if via and folder else None
        # ssh's own %C cannot name the socket, because two nodes can have one address behind different jump hosts.
        way = self._jump._master if self._jump else ssh.get("proxycommand")
        name = _digest([way, *map(ssh.get, ("user", "hostname", "port"))])
        self._master: str | None = folder and f"{folder}/{name}"

    def open(self, may_prompt: bool = False) -> None:
        if not self._master:
            return
        with _opening.setdefault(self._master, threading.Lock()):
            if self.live_master():
                return
            prompts = may_prompt and can_prompt()
            if self._jump:
                self._jump.open(prompts)
            kept_open, timeout = (KEPT_OPEN_AFTER_PROMPT, 25) if prompts else (KEPT_OPEN, 15)
            sharing = ("ControlMaster=auto", f"ControlPath={self._master}", f"ControlPersist={kept_open}")
            ssh, *words = self.ssh.command(*sharing, *self._proxy(detached=prompts), prompts=prompts, timeout=timeout)
            with file_for_stderr() as stderr:
                try:
                    failed = subprocess.run(
                        [ssh, "-f", "-N", *words],
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.DEVNULL,
                        stderr=stderr,
                        start_new_session=not prompts,
                        timeout=None if prompts else UNATTENDED_S,
                    ).returncode
                except subprocess.TimeoutExpired:
                    raise NodeLost(f"cannot reach {self._host}: no answer from ssh in {UNATTENDED_S}s") from None
                if failed:
                    stderr.seek(0)
                    raise self.failure(stderr.read().decode(errors="replace"), prompts)

    def live_master(self) -> str | None:
        """Return the socket of an open login. The user's own master comes first, because it may have passed 2FA."""
        for path in filter(None, (self.ssh.expand(self.ssh.get("controlpath")), self._master)):
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(1)
                probe.connect(path)
                return path
        return None

    def command(self, line: str, terminal: bool = False) -> list[str]:
        master = self.live_master()
        sharing = (f"ControlPath={master.replace('%', '%%')}",) if master else ()
        return [*self.ssh.command("ControlMaster=no", *sharing, *self._proxy(), terminal=terminal), line]

    def to_port(self, port: int) -> list[str]:
        """Return a command whose standard input and output are a connection to that port of the machine."""
        ssh, *words, _ = self.command("")
        return [ssh, "-W", f"localhost:{port}", *words]

    def failure(self, stderr: str, was_asked: bool = False) -> GpuError:
        if not is_refusal(stderr):
            return NodeLost(f"cannot reach {self._host}: {self.ssh.explain(stderr)}")
        who, problem = f"{self.ssh.get('user')}@{self._host}", diagnose(stderr)
        if problem is SshProblem.HOST_KEY_CHANGED:
            return HostKeyChanged(f"cannot log in to {self._host}: {self.ssh.explain(stderr)}")
        if was_asked:
            target = self.ssh.target.removeprefix("ssh://")
            return LoginNeeded(f"cannot log in as {who} ({last_line(stderr)}): make `ssh {target}` work")
        if problem is SshProblem.HOST_KEY_UNKNOWN:
            return NoTerminal(f"the host key of {self._host} is not known yet")
        return NoTerminal(f"the login as {who} has expired, or was refused")

    def _proxy(self, detached: bool = False) -> tuple[str, ...]:
        """`detached` takes the proxy off the terminal, where a later Ctrl-C would end both it and the login."""
        if not (master := self._jump and self._jump.live_master()):
            return ()
        address = f"[{self.ssh.get('hostname')}]:{self.ssh.get('port')}"
        words = open_logins.command(master.replace("%", "%%"), "-W", address)
        return ("ProxyCommand=" + shlex.join([*IN_OWN_SESSION, *words] if detached else words).replace("%", "%%"),)


_target = cache(SshTarget)
