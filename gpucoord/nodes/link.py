"""Links to nodes, and the programs that run over them.

A link is asyncssh, set up from what `ssh -G` reports. Where asyncssh cannot log in and ssh can (Kerberos, a
ControlMaster that has passed 2FA, a host key seen for the first time), the system's ssh carries it instead.
"""

import asyncio
import contextlib
import errno
import json
import os
import shlex
import sys
import warnings
from collections.abc import AsyncIterator
from typing import Any

from gpucoord.model.errors import GpuError
from gpucoord.model.settings import LOCAL, NodeSpec
from gpucoord.nodes import bundle
from gpucoord.nodes.openssh import SSH_FAILED, SshTarget, last_line
from gpucoord.nodes.payload.loader import READY
from gpucoord.nodes.payload.wire import Lines

with warnings.catch_warnings(action="ignore"):  # cryptography's deprecations are not the user's concern
    import asyncssh

NOT_THERE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)
Process = asyncio.subprocess.Process | asyncssh.SSHClientProcess[bytes]


class LinkDown(GpuError):
    """The node cannot be reached."""


class LoginRefused(LinkDown):
    """It can, but not by us. Trying again soon would only get us banned."""


class Program:
    """A running node program. Messages are whole JSON lines, so a cut link never reads as an answer."""

    def __init__(self, name: str, process: Process, target: SshTarget | None) -> None:
        self._name, self._process, self._target = name, process, target
        self._lines = Lines()
        self._unread: list[dict[str, Any]] = []
        self._complaints = asyncio.create_task(self._collect_stderr())

    def write(self, data: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # `receive` will say why
            self._process.stdin.write(data)

    def send(self, **message: Any) -> None:
        self.write(json.dumps(message).encode() + b"\n")

    async def wait_until_ready(self) -> None:
        seen = b""
        while READY not in seen:
            seen = seen[-len(READY) :] + await self._read()
        self._unread = self._lines.feed(seen.partition(READY)[2])

    async def receive(self) -> dict[str, Any]:
        while not self._unread:
            try:
                self._unread = self._lines.feed(await self._read())
            except ValueError:
                raise GpuError("something in the account's start-up files keeps printing: silence it") from None
        return self._unread.pop(0)

    async def close(self) -> None:
        self._complaints.cancel()
        if isinstance(self._process, asyncssh.SSHClientProcess):
            self._process.close()
            return
        assert self._process.stdin
        self._process.stdin.close()
        try:
            await asyncio.wait_for(self._process.wait(), 1)
        except TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
        # Or asyncio prints the broken pipe of a login that failed.
        with contextlib.suppress(OSError):
            await asyncio.wait_for(self._process.stdin.wait_closed(), 1)

    async def _read(self) -> bytes:
        assert self._process.stdout
        try:
            if chunk := await self._process.stdout.read(65536):
                return chunk
            await asyncio.wait([self._complaints], timeout=1)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), 1)
        except (OSError, asyncssh.Error) as error:
            raise LinkDown(f"the link dropped: {error}") from None
        stderr = self._complaints.result() if self._complaints.done() else ""
        code = self._process.returncode
        if self._target and code in (None, SSH_FAILED):
            refused = "Permission denied" in stderr or "Host key verification failed" in stderr
            raise (LoginRefused if refused else LinkDown)(self._target.explain(stderr))
        if code == 127:
            raise GpuError(f"{last_line(stderr)}: install Python 3.8 or later there, or set `python` for this node")
        raise GpuError(f"the {self._name} ended: {last_line(stderr) or f'exit code {code}'}")

    async def _collect_stderr(self) -> str:
        assert self._process.stderr
        tail = b""
        with contextlib.suppress(OSError, asyncssh.Error):
            while chunk := await self._process.stderr.read(4096):
                tail = (tail + chunk)[-4096:]
        return tail.decode(errors="replace")


class Link:
    def __init__(
        self, spec: NodeSpec, timeout: float, target: SshTarget | None, connection: asyncssh.SSHClientConnection | None
    ) -> None:
        self._spec, self._timeout, self._target, self._connection = spec, timeout, target, connection
        self.programs: list[Program] = []
        self.carrier = "asyncssh" if connection else "ssh" if target else LOCAL

    async def start(self, name: str, **args: object) -> Program:
        script = bundle.script(name, on_channel=True, **args).encode()
        command = bundle.python_command(self._spec.python if self._target else sys.executable, name, script)
        try:
            async with asyncio.timeout(2 * self._timeout):
                program = Program(name, await self._spawn(command), self._target)
                self.programs.append(program)
                program.write(script)
                await program.wait_until_ready()
        except TimeoutError:
            raise LinkDown(f"logged in, but Python did not start in {2 * self._timeout:g}s") from None
        except (OSError, asyncssh.Error) as error:
            raise LinkDown(f"cannot start the {name}: {error}") from None
        return program

    async def _spawn(self, command: list[str]) -> Process:
        if self._connection:
            return await self._connection.create_process(bundle.shell_line(command), encoding=None)
        if self._target:
            command = [*self._target.command("ControlMaster=no", timeout=self._timeout), bundle.shell_line(command)]
        pipe = asyncio.subprocess.PIPE
        return await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, cwd="/", start_new_session=True
        )


@contextlib.asynccontextmanager
async def open_link(spec: NodeSpec, timeout: float) -> AsyncIterator[Link]:
    target = None if spec.ssh == LOCAL else await asyncio.to_thread(SshTarget, spec.ssh)
    connection = await _connect(target, timeout) if target else None
    link = Link(spec, timeout, target, connection)
    try:
        yield link
    finally:
        await asyncio.gather(*(program.close() for program in link.programs))
        if connection:
            connection.abort()


async def _connect(target: SshTarget, timeout: float) -> asyncssh.SSHClientConnection | None:
    """None if the system's ssh should try. It has the last word, and its errors are the ones people know."""
    if target.get("revokedhostkeys") or target.get("proxyusefdpass") == "yes":
        return None
    try:
        options = await asyncio.to_thread(_options, target)
        async with asyncio.timeout(timeout):
            return await asyncssh.connect(
                target.get("hostname"),
                int(target.get("port")),
                config=None,
                keepalive_interval=timeout / 5,
                keepalive_count_max=3,
                **options,
            )
    except TimeoutError:
        raise LinkDown(f"no answer from ssh in {timeout:g}s") from None
    except Exception as error:  # asyncssh has many ways to dislike a key, an agent or a server
        if isinstance(error, OSError) and error.errno in NOT_THERE and not target.get("controlpath"):
            raise LinkDown(f"{os.strerror(error.errno)} ({target.get('hostname')} port {target.get('port')})") from None
        return None


def _options(target: SshTarget) -> dict[str, Any]:
    agent = target.get("identityagent") or "SSH_AUTH_SOCK"
    agent = os.environ.get(agent.lstrip("$"), "") if agent.lstrip("$").isidentifier() else target.expand(agent)
    keys: list[asyncssh.SSHKeyPair] = []
    for path in target.paths("identityfile"):
        with contextlib.suppress(OSError, ValueError):  # missing, or locked by a passphrase and so the agent's
            keys += asyncssh.load_keypairs(path)
    only_these = target.get("identitiesonly") == "yes"
    public_halves = [f"{path}.pub" for path in target.paths("identityfile") if os.path.exists(f"{path}.pub")]
    if not keys and (not agent or (only_these and not public_halves)):
        raise ValueError("no key that asyncssh can use")
    return {
        "username": target.get("user"),
        "known_hosts": _trusted_keys(target),
        "host_key_alias": target.get("hostkeyalias") or None,
        "client_keys": keys or (),
        "agent_path": agent if agent and (public_halves or not only_these) else None,
        "agent_identities": public_halves if only_these else None,
        "preferred_auth": "publickey",
        "proxy_command": _proxy_command(target),
        "gss_host": None,
        "x509_trusted_certs": None,
    }


def _trusted_keys(target: SshTarget) -> object:
    """The keys known under the host's name. Left to itself, asyncssh would also take one known under its address."""
    known = asyncssh.SSHKnownHosts()
    for path in (*target.known_hosts_files(), *target.paths("globalknownhostsfile")):
        with contextlib.suppress(OSError), open(path, errors="replace") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # ssh skips a bad line too
                    known.load(line)
    alias, port = target.get("hostkeyalias"), int(target.get("port"))
    return known.match(alias or target.get("hostname"), "", None if alias or port == 22 else port)


def _proxy_command(target: SshTarget) -> list[str] | None:
    command = target.expand(target.get("proxycommand"))
    if not command and target.get("proxyjump"):
        *earlier, last = target.get("proxyjump").split(",")
        hop = ["ssh", *(target.words[target.words.index("-F") :][:2] if "-F" in target.words else [])]
        hop += ["-o", "BatchMode=yes", "-o", "ConnectTimeout=30", "-o", "ServerAliveInterval=10"]
        hop += ["-J", ",".join(earlier)] if earlier else []
        command = shlex.join([*hop, "-W", f"[{target.get('hostname')}]:{target.get('port')}", f"ssh://{last}"])
    # asyncssh takes a proxy's standard error for SSH traffic, and its closing for a hang-up. So a shell holds it.
    return ["/bin/sh", "-c", f"({command}\n) 2>/dev/null; exit"] if command else None
