"""What the coordinator and a node's gate tell each other about a lease."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from gpucoord.common.strings import printable
from gpucoord.model.failure import Cause, known_cause
from gpucoord.model.lease import LABEL, TOKEN, Lease, Outcome
from gpucoord.model.needs import LONGEST_LABEL


@dataclass(frozen=True)
class Order:
    """One command for a gate. Carrying it out twice has the same effect as once."""

    node: str
    verb: str
    token: str
    attempt: int
    args: dict[str, Any] = field(default_factory=dict)
    account: str | None = None  # the owner of the gate; None means the coordinator's own account


class Fault(StrEnum):
    """What kept a lease from starting on a node."""

    NODE = "node"  # its owner can start nothing there now
    JOB = "job"  # something that only this job needs is missing there


@dataclass(frozen=True)
class Report:
    token: str
    attempt: int
    outcome: Outcome
    at: float
    exit_code: int | None = None
    signal: int | None = None
    detail: str | None = None
    is_gone: bool = False  # nothing of it still runs, so it could safely start again
    code_changed: str | None = None
    fault: Fault | None = None  # only with UNSTARTED
    was_over_ram: bool = False  # only with RUNNING: it has used more than its --mem
    awaits_input: bool = False  # only with RUNNING
    cause: Cause | None = None

    @classmethod
    def from_gate(cls, news: dict[str, Any], now: float) -> Self:
        """A teammate can rewrite their gate, so no value is taken on trust."""
        codes = [news.get(key) for key in ("exit_code", "signal")]
        if any(code is not None and (type(code) is not int or not 0 <= code <= 255) for code in codes):
            raise ValueError("malformed exit code")
        outcome = Outcome(news["outcome"])
        fault = Fault(news["fault"]) if outcome is Outcome.BROKEN and news.get("fault") else None
        return cls(
            str(news["token"]),
            int(news["attempt"]),
            Outcome.UNSTARTED if fault else outcome,
            _moment(news.get("seconds_ago", 0), now),
            exit_code=codes[0],
            signal=codes[1],
            detail=_text(news.get("detail")),
            is_gone=news.get("is_gone") is True,
            code_changed=_text(news.get("code_changed")),
            fault=fault,
            was_over_ram=news.get("was_over_ram") is True,
            awaits_input=news.get("awaits_input") is True,
            cause=known_cause(news.get("cause")),
        )


@dataclass(frozen=True)
class WaitingJob:
    """A job file on a node."""

    token: str
    user: str | None
    submitted_at: float

    @classmethod
    def from_gate(cls, job: dict[str, Any], now: float) -> Self:
        return cls(str(job["token"]), _text(job["user"]), _moment(job["seconds_ago"], now))


@dataclass(frozen=True)
class FoundRun:
    """One start of a lease on one node, as a gate lists it after a restore."""

    node: str
    token: str
    attempt: int
    number: int  # the id of its lease, or of its sweep
    member: int | None
    rank: int
    uuids: tuple[str, ...]
    share_mib: int | None
    is_shell: bool
    user: str | None
    started_at: float
    ending: Report | None
    awaits_go: bool = False
    lent: tuple[str, ...] = ()  # a booking's other GPUs, which its jobs have
    cpus: tuple[int, ...] = ()  # this and the next are what --cpus and --mem gave it
    memory_mib: int | None = None
    account: str | None = None  # the owner of the gate; None means the coordinator's own account

    @property
    def order(self) -> tuple[bool, int]:
        """Leases that keep their ids sort first. Members of sweeps follow, because they take the next free ids."""
        return self.member is not None, self.number

    @classmethod
    def from_gate(cls, node: str, run: dict[str, Any], now: float) -> Self:
        label, token = re.fullmatch(LABEL, str(run["id"])), str(run["token"])
        attempt, rank, share_mib = (int(run[key]) for key in ("attempt", "rank", "share_mib"))
        uuids = tuple(dict.fromkeys(printable(str(each)) for each in run["uuids"]))
        lent = tuple(dict.fromkeys(printable(str(each)) for each in run.get("lent", ()) if each not in uuids))
        is_in_range = 0 < attempt <= 10**6 and 0 <= rank <= 10**6 and 0 <= share_mib <= 10**9
        cpus, memory_mib = tuple(sorted(set(map(int, run.get("cpus", ()))))), int(run.get("memory_mib", 0))
        is_in_range &= all(0 <= cpu < 2**16 for cpu in cpus) and 0 <= memory_mib < 2**43
        if not (label and re.fullmatch(TOKEN, token) and is_in_range):
            raise ValueError("malformed run")
        return cls(
            node,
            token,
            attempt,
            number=int(label[1]),
            member=int(label[2]) if label[2] else None,
            rank=rank,
            uuids=uuids,
            share_mib=share_mib or None,
            is_shell=bool(run["shell"]),
            user=_text(run["user"]),
            started_at=_moment(run["seconds_ago"], now),
            ending=Report.from_gate(dict(run["ending"], token=token, attempt=attempt), now) if run["ending"] else None,
            lent=lent,
            cpus=cpus,
            memory_mib=memory_mib or None,
            awaits_go=bool(run.get("awaits_go")),
        )


def _moment(seconds_ago: float, now: float) -> float:
    return now - seconds_ago if 0 <= seconds_ago <= now else now


def _text(value: object) -> str | None:
    return printable(str(value)[:LONGEST_LABEL]) if value else None


@dataclass(frozen=True)
class Change:
    """A lease as it now is, the event to log, and the orders that follow. They are committed together."""

    lease: Lease
    event: str
    orders: tuple[Order, ...] = ()
    detail: str | None = None  # for the log, in place of the lease's reason
    other: str | None = None  # the other person involved, who needs its GPUs or trespasses on them
    detail_for_other: str | None = None  # `detail` with "your" for the name of that person
    removed_node: str | None = None  # the node that it still waits for, though that has left the config


Commit = Callable[[Sequence[Change], float], None]  # writes changes to the ledger, at the given time
