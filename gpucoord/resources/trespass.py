"""Finding other people's work on a leased GPU, and a lease's work on GPUs that it was not given."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from gpucoord.common.strings import printable
from gpucoord.model.lease import Lease
from gpucoord.model.reading import Process
from gpucoord.model.request import Kind
from gpucoord.model.snapshot import Node, Snapshot


class Trouble(StrEnum):
    TRESPASS = "trespass"
    WRONG_GPU = "wrong_gpu"


@dataclass(frozen=True)
class Incident:
    kind: Trouble
    lease: Lease  # the lease that is trespassed on, or whose process is on the wrong GPU
    node: str
    index: int
    process: Process
    culprit: str

    @property
    def text(self) -> str:
        return self._in_words(f"{self.culprit}'s")

    @property
    def text_for_culprit(self) -> str:
        return self._in_words("your")

    def _in_words(self, whose: str) -> str:
        what = f"{whose} {self.process.title} (pid {self.process.pid})"
        if self.kind is Trouble.TRESPASS:
            return printable(f"{what} is trespassing on {self.node}:{self.index}")
        return printable(f"{what} is on {self.node}:{self.index}, which this lease was not given")


def find_incidents(snapshot: Snapshot, now: float) -> Iterator[Incident]:
    holders = snapshot.holders()
    for node in snapshot.nodes:
        here = [lease for lease in snapshot.leases if lease.holding and node.name in lease.nodes]
        for gpu in node.gpus if here else ():
            theirs = holders.get(gpu.uuid, [])
            for process in gpu.work:
                parents = [lease for lease in here if has_started(lease, process, node, now)]
                if any(holder in parents or _has_adopted(holder, process, node) for holder in theirs):
                    continue
                culprit = parents[-1].owner if parents else process.user or "somebody"
                if parents:
                    yield Incident(Trouble.WRONG_GPU, parents[-1], node.name, gpu.index, process, culprit)
                    is_foreign = all(culprit != each.owner for each in theirs)
                else:
                    is_foreign = all(is_someone_elses(process, each, node) for each in theirs)
                # A share that named its GPU may have joined work that was there first.
                if is_foreign and not any(each.needs.share_mib and each.needs.gpu_ids for each in theirs):
                    for each in theirs:
                        yield Incident(Trouble.TRESPASS, each, node.name, gpu.index, process, culprit)


def has_started(lease: Lease, process: Process, node: Node, now: float) -> bool:
    if process.user != login_of(lease, node):  # anybody can name a process after a token
        return False
    if not lease.request.holder:
        return process.token == lease.token
    holder = int(lease.request.holder.split(":")[1])
    # What a shell started before it took its lease is not the lease's.
    began = now - (node.age_s or 0) - (process.age_s or 0)
    return holder in process.lineage and (holder == process.pid or began >= (lease.started_at or 0))


def _has_adopted(lease: Lease, process: Process, node: Node) -> bool:
    return lease.request.kind is Kind.ADOPTED and process.user == login_of(lease, node)


def is_someone_elses(process: Process, holder: Lease, node: Node) -> bool:
    """Processes of root or of unknown users count as the holder's, because containers look like that."""
    has_account = process.user is not None and not process.user.isdigit()
    return has_account and process.user not in ("root", login_of(holder, node))


def login_of(lease: Lease, node: Node) -> str:
    return node.access(lease.account).login or lease.account


def account_of(login: str, node: Node) -> str:
    """Return the account that has this login. If several do, prefer the one of that name, and then the first."""
    accounts = [account for account, access in node.team.items() if access.login == login]
    return login if login in accounts else min(accounts, default=login)
