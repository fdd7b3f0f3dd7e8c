"""Logging in with asyncssh, set up from what `ssh -G` reports."""

import asyncio
import contextlib
import errno
import os
import shlex
import socket
import warnings
from pathlib import Path
from typing import Any

from gpucoord.ssh.openssh import LinkDown, LoginRefused, SshProblem, SshTarget

with warnings.catch_warnings(action="ignore"):  # cryptography's deprecations are not the user's concern
    import asyncssh

NOT_THERE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)


class _Client(asyncssh.SSHClient):
    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self._socket: socket.socket | None = conn.get_extra_info("socket")

    def debug_msg_received(self, msg: str, lang: str, always_display: bool) -> None:
        """After this message, sshd sends nothing until it has an acknowledgement, which Linux delays by 40 ms."""
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


async def connect(
    target: SshTarget, timeout: float, teammate: tuple[str, Path] | None = None
) -> asyncssh.SSHClientConnection | None:
    """Log in, or return None if the system's ssh should try. It knows more ways in, and people know its errors."""
    if target.get("revokedhostkeys") or target.get("proxyusefdpass") == "yes":
        return None
    try:
        options = await asyncio.to_thread(_options, target, teammate)
        async with asyncio.timeout(timeout):
            return await asyncssh.connect(
                target.get("hostname"),
                int(target.get("port")),
                client_factory=_Client,
                config=None,
                keepalive_interval=timeout / 5,
                keepalive_count_max=3,
                **options,
            )
    except TimeoutError:
        raise LinkDown(f"no answer from ssh in {timeout:g}s") from None
    except Exception as error:  # asyncssh raises many kinds of error about keys, agents and servers
        if teammate and isinstance(error, asyncssh.PermissionDenied):
            raise LoginRefused("the login was refused", SshProblem.LOGIN_REFUSED) from None
        if isinstance(error, OSError) and error.errno in NOT_THERE and not target.get("controlpath"):
            raise LinkDown(f"{os.strerror(error.errno)} ({target.get('hostname')} port {target.get('port')})") from None
        return None


def _options(target: SshTarget, teammate: tuple[str, Path] | None) -> dict[str, Any]:
    if teammate:
        identity = {"username": teammate[0], "client_keys": [teammate[1]], "agent_path": None}
    else:
        identity = _own_identity(target)
    return identity | {
        "known_hosts": _trusted_keys(target),
        "host_key_alias": target.get("hostkeyalias") or None,
        "preferred_auth": "publickey",
        "proxy_command": _proxy_command(target),
        "encryption_algs": "^aes256-gcm@openssh.com",  # asyncssh's first choice, ChaCha20, takes it much more CPU time
        "gss_host": None,
        "x509_trusted_certs": None,
    }


def _own_identity(target: SshTarget) -> dict[str, Any]:
    agent = target.get("identityagent") or "SSH_AUTH_SOCK"
    agent = os.environ.get(agent.lstrip("$"), "") if agent.lstrip("$").isidentifier() else target.expand(agent)
    keys: list[asyncssh.SSHKeyPair] = []
    for path in target.identity_files():
        with contextlib.suppress(OSError, ValueError):  # the key is missing, or has a passphrase and needs the agent
            keys += asyncssh.load_keypairs(path)
    only_these = target.get("identitiesonly") == "yes"
    public_halves = [f"{path}.pub" for path in target.paths("identityfile") if os.path.exists(f"{path}.pub")]
    if not keys and (not agent or (only_these and not public_halves)):
        raise ValueError("no key that asyncssh can use")
    return {
        "username": target.get("user"),
        "client_keys": keys or (),
        "agent_path": agent if agent and (public_halves or not only_these) else None,
        "agent_identities": public_halves if only_these else None,
    }


def _trusted_keys(target: SshTarget) -> object:
    """Return the keys that are known under the host's name. asyncssh would also accept one under its address."""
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
    if not command and (jump := target.jump()):
        ssh, *rest = SshTarget(jump).command("ControlMaster=no", timeout=30)
        command = shlex.join([ssh, "-W", f"[{target.get('hostname')}]:{target.get('port')}", *rest])
    # asyncssh reads a proxy's standard error as SSH traffic, and hangs up when that closes. So a shell keeps it open.
    return ["/bin/sh", "-c", f"({command}\n) 2>/dev/null; exit"] if command else None
