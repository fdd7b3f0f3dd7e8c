"""Looking for copies of the ledger, on this machine and on the nodes that it can reach."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import IO

from gpucoord.common.errors import GpuError
from gpucoord.model.custody import CopyLabel, KnownLogin
from gpucoord.model.settings import LOCAL, NodeSpec
from gpucoord.node_programs.common import files, terms
from gpucoord.node_programs.common.json_types import Term
from gpucoord.nodes.standby_client import StandbyClient
from gpucoord.ssh.link import open_link
from gpucoord.ssh.openssh import SshTarget, quoted

LOGIN_S = 5  # The old coordinator's machine may give no answer at all, and somebody is waiting.
HERE = NodeSpec("this machine", LOCAL)


@dataclass(frozen=True)
class Found:
    spec: NodeSpec  # with the `ssh` that has worked
    labels: list[CopyLabel] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    problem: str | None = None


def search(specs: Sequence[NodeSpec], known_logins: dict[str, KnownLogin]) -> list[Found]:
    async def ask_all() -> list[Found]:
        return await asyncio.gather(*(_ask_node(spec, known_logins.get(spec.name)) for spec in specs))

    return asyncio.run(ask_all())


def fetch(spec: NodeSpec, label: CopyLabel, target: IO[bytes]) -> None:
    async def read() -> None:
        async with open_link(spec, LOGIN_S) as link:
            await (await StandbyClient.start(link)).fetch(label, target)

    asyncio.run(read())


async def _ask_node(spec: NodeSpec, earlier: KnownLogin | None) -> Found:
    """The config's `ssh` may depend on the ssh config and the known hosts of the machine that is gone."""
    if earlier is None:
        return await _ask(spec)
    with contextlib.suppress(GpuError):
        if SshTarget(spec.ssh).get("user") != earlier.login:  # Another login would not see the leases that run there.
            spec = replace(spec, ssh=f"-l {shlex.quote(earlier.login)} {spec.ssh}")
    found = await _ask(spec)
    with contextlib.suppress(OSError):
        if found.problem and not (other := await _ask(replace(spec, ssh=_spelled_out(spec.name, earlier)))).problem:
            return other
    return found


async def _ask(spec: NodeSpec) -> Found:
    try:
        async with open_link(spec, LOGIN_S) as link:
            return Found(spec, *await (await StandbyClient.start(link)).describe())
    except (GpuError, ValueError) as error:
        return Found(spec, problem=str(error))


def _spelled_out(node: str, earlier: KnownLogin) -> str:
    """Return what follows `ssh` for a login that accepts only the host key which the earlier coordinator checked."""
    address = ["-l", earlier.login, "-p", str(earlier.port), earlier.hostname]
    if not earlier.host_key:
        return shlex.join(address)
    files.make_private_dir(terms.folder())
    files.write(known := os.path.join(terms.folder(), f"{node}.host-key"), f"{node} {earlier.host_key}\n")
    trust = ["-o", f"UserKnownHostsFile={quoted(known)}", "-o", f"HostKeyAlias={node}"]
    return shlex.join([*trust, *address])
