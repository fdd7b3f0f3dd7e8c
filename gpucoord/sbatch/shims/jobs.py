"""Leases as Slurm's jobs. A sweep is an array, so its member 12.3 is the job 12_3."""

import contextlib
import re
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.api.leases import LeaseView
from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import excerpt, full_name, names_of
from gpucoord.model import sweep
from gpucoord.model.failure import Cause
from gpucoord.sbatch.shims import spelling
from gpucoord.text import describe

LIVE_STATES = {"queued": "PENDING", "starting": "RUNNING", "running": "RUNNING", "stopping": "COMPLETING"}
FINAL_STATES = {"completed": "COMPLETED", "failed": "FAILED", "expired": "TIMEOUT", "lost": "NODE_FAIL"}
# No lease is ever in the states after OUT_OF_MEMORY, but scripts name them in their filters.
SHORT_STATES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "OUT_OF_MEMORY": "OOM",
    "SUSPENDED": "S",
    "CONFIGURING": "CF",
    "PREEMPTED": "PR",
    "REQUEUED": "RQ",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "RESIZING": "RS",
    "STOPPED": "ST",
    "REQUEUE_HOLD": "RH",
    "REVOKED": "RV",
    "SPECIAL_EXIT": "SE",
    "SIGNALING": "SI",
    "STAGE_OUT": "SO",
}


@dataclass(frozen=True)
class JobId:
    lease: str
    members: tuple[int, ...] | None = None  # None is the whole job or array

    @classmethod
    def read(cls, text: str) -> "JobId":
        match = re.fullmatch(r"([0-9]{1,18})(?:_(?:([0-9]{1,9})|\[([0-9,:-]+)(?:%[0-9]+)?\]|\*))?", text)
        if not match:
            raise BadRequest(f"Invalid job id {excerpt(text)}: write 12, or 12_3 for a member of an array")
        members = match[2] or match[3]
        return cls(str(int(match[1])), sweep.numbers(members) if members else None)


@dataclass(frozen=True)
class Job:
    """One line of `squeue`: a job, one member of an array, or all its members that have not started."""

    lease: LeaseView  # For members that have not started, this is their sweep.
    members: tuple[int, ...] = ()

    @property
    def is_group(self) -> bool:
        return bool(self.lease["sweep"])

    @property
    def parent_id(self) -> str:
        return self.lease["member_of"] or self.lease["id"]

    @property
    def indexes(self) -> str:
        limit = self.lease["sweep"]["at_once"] if self.lease["sweep"] and len(self.members) > 1 else None
        return sweep.spell(self.members) + (f"%{limit}" if limit else "")

    @property
    def id(self) -> str:
        if len(self.members) > 1:
            return f"{self.parent_id}_[{self.indexes}]"
        return f"{self.parent_id}_{self.indexes}" if self.members else self.parent_id

    @property
    def raw_id(self) -> str:
        """What the job has as $SLURM_JOB_ID. A member of a sweep from `gpu run` has no such number."""
        return self.lease.get("job_id") or (self.parent_id if self.is_group else self.id)

    @property
    def labels(self) -> list[str]:
        """The ids of its leases."""
        return [f"{self.parent_id}.{number}" for number in self.members] or [self.parent_id]

    @property
    def name(self) -> str:
        return describe.title(self.lease)

    @property
    def owner(self) -> str:
        return describe.owner(self.lease)

    @property
    def state(self) -> str:
        lease = self.lease
        if self.is_group:
            return "PENDING" if lease["state"] in ("queued", "running") else "CANCELLED"
        if lease["state"] in LIVE_STATES:
            return LIVE_STATES[lease["state"]]
        if not lease["started_at"]:  # Slurm, too, cancels a job whose dependency has failed.
            return "CANCELLED"
        if lease["state"] == "failed" and (it := lease.get("failure")) and it["cause"] == Cause.HOST_OUT_OF_MEMORY:
            return "OUT_OF_MEMORY"
        return FINAL_STATES.get(lease["state"], "CANCELLED")

    @property
    def is_live(self) -> bool:
        return self.state in LIVE_STATES.values()

    @property
    def reason(self) -> str:
        lease = self.lease
        if self.state != "PENDING":
            ends = {"FAILED": "NonZeroExitCode", "TIMEOUT": "TimeLimit", "OUT_OF_MEMORY": "OutOfMemory"}
            return ends.get(self.state, "None")
        if lease["sweep"] and (limit := lease["sweep"]["at_once"]):
            holding = sum(lease["sweep"]["states"][state] for state in LIVE_STATES if state != "queued")
            if holding >= limit:
                return "JobArrayTaskLimit"
        if not lease["position"] and lease["after"] and not lease["started_at"]:
            return "Dependency"
        if not lease["position"] and (lease["booked_at"] or lease.get("in_booking")):
            return "BeginTime"
        return "Priority" if (lease["position"] or 1) > 1 else "Resources"

    @property
    def dependency(self) -> str:
        awaited = self.lease["after"] if self.reason == "Dependency" else []
        return ",".join(f"{label.replace('.', '_')}(unfulfilled)" for label in awaited) or "(null)"

    @property
    def exit_code(self) -> str:
        """This is `CODE:SIGNAL`. A job that failed without a code must not look as if it had succeeded."""
        if self.started_at is None:
            return "0:0"
        if self.lease["signal"]:
            return f"0:{self.lease['signal']}"
        return f"{self.lease['exit_code'] or int(self.lease['state'] in ('failed', 'lost'))}:0"

    @property
    def nodes(self) -> list[str]:
        return [] if self.is_group else describe.nodes(self.lease)

    @property
    def cpus(self) -> int:
        """Slurm counts one CPU on each node for a job that has asked for none."""
        return (self.lease.get("cpus") or 1) * self.lease["node_count"]

    @property
    def gres(self) -> str:
        number = (self.lease["gpu_count"] or 0) // self.lease["node_count"]
        return ":".join(filter(None, ("gres:gpu", self.lease["type"], str(number)))) if number else "N/A"

    @property
    def tres(self) -> str:
        nodes, mib = self.lease["node_count"], self.lease.get("memory_mib")
        amounts = {"gres/gpu": self.lease["gpu_count"], "mem": mib and spelling.size(mib * nodes), "node": nodes}
        return spelling.tres({"cpu": self.cpus, **amounts})

    @property
    def submitted_at(self) -> float | None:
        return _moment(self.lease["submitted_at"])

    @property
    def started_at(self) -> float | None:
        return None if self.is_group else _moment(self.lease["started_at"])

    @property
    def ended_at(self) -> float | None:
        return _moment(self.lease["ended_at"])

    @property
    def expected_start(self) -> float | None:
        return self.started_at or _moment(self.lease["eta"])

    @property
    def expected_end(self) -> float | None:
        return self.ended_at or _moment(self.lease["stop_at"] or self.lease["expires_at"])

    @property
    def elapsed_s(self) -> int:
        return max(0, int((self.ended_at or time.time()) - self.started_at)) if self.started_at else 0

    @property
    def limit_s(self) -> float | None:
        """The time limit, with its extensions."""
        end = _moment(self.lease["stop_at"] or self.lease["expires_at"])
        return round(end - self.started_at) if end and self.started_at else self.lease["time_s"]

    def is_of(self, users: Collection[str]) -> bool:
        return any(name in users for name in names_of(self.owner))

    def one_by_one(self) -> list["Job"]:
        return [Job(self.lease, (number,)) for number in self.members] or [self]


def _moment(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def read_states(words: Iterable[str]) -> set[str]:
    names = {name: name for name in SHORT_STATES} | {short: name for name, short in SHORT_STATES.items()}
    states = set[str]()
    for word in map(str.upper, words):
        if word not in names and word != "ALL":
            raise BadRequest(f"Invalid job state specified: {excerpt(word)}. The states are {','.join(SHORT_STATES)}")
        states |= set(SHORT_STATES) if word == "ALL" else {names[word]}
    return states


class Queue:
    """Looks jobs up. Members that have ended are asked for only `with_ended`, because there may be thousands."""

    def __init__(self, backend: Backend, with_ended: bool) -> None:
        status = backend.call(ops.GetStatus())
        self.backend, self._with_ended, self.you = backend, with_ended, status["you"]
        self._live = {lease["id"]: lease for lease in status["leases"]}
        self._known = dict(self._live)

    def is_mine(self, job: Job) -> bool:
        return describe.is_owned_by(job.lease, self.you)

    def is_me(self, name: str) -> bool:
        return name in names_of(full_name(self.you["account"], self.you["user"]))

    def live(self) -> list[Job]:
        return [job for lease in self._live.values() if not lease["member_of"] for job in self._jobs_of(lease)]

    def ended(self, since: float, user: str | None = None) -> list[Job]:
        leases = self.backend.past_leases(ops.SearchHistory(limit=2**31, since=since, user=user))
        return [job for lease in leases if lease["id"] not in self._live for job in self._jobs_of(lease)]

    def named(self, ids: Sequence[JobId]) -> list[Job]:
        """Return these jobs, and leave out those that do not exist."""
        found: list[Job] = []
        ids = [self.resolve(each) for each in ids]
        for label in dict.fromkeys(each.lease for each in ids):
            parts = [each.members for each in ids if each.lease == label]
            wanted = None if None in parts else {number for part in parts for number in part or ()}
            if (lease := self.lease(label)) and (lease["sweep"] or wanted is None):
                found += self._jobs_of(lease, wanted)
        return found

    def resolve(self, job_id: JobId) -> JobId:
        """Turn the $SLURM_JOB_ID of an array's member into its array and index."""
        if job_id.members is None and (lease := self.lease(job_id.lease)) and lease["member_of"]:
            return JobId(lease["member_of"], (int(lease["id"].partition(".")[2]),))
        return job_id

    def lease(self, label: str) -> LeaseView | None:
        if label not in self._known:
            with contextlib.suppress(BadRequest):
                self._known[label] = self.backend.call(ops.Track(lease=label))["lease"]
        return self._known.get(label)

    def _jobs_of(self, lease: LeaseView, wanted: Collection[int] | None = None) -> Iterator[Job]:
        if not lease["sweep"]:
            yield Job(lease)
            return
        by_state = self.backend.call(ops.GetSweepMembers(lease=lease["id"]))
        states = {n: state for state, numbers in by_state.items() for n in numbers if wanted is None or n in wanted}
        past: dict[str, LeaseView] = {}
        if self._with_ended and any(state not in LIVE_STATES for state in states.values()):
            search = ops.SearchHistory(limit=sweep.MOST_MEMBERS, sweep=lease["id"])
            past = {member["id"]: member for member in self.backend.past_leases(search)}
        waiting, called_off = [], []
        for number, state in sorted(states.items()):
            label = f"{lease['id']}.{number}"
            if label in past:
                yield Job(past[label], (number,))
            elif state == "queued":
                waiting.append(number)
            elif state in LIVE_STATES and (member := self.lease(label)):
                yield Job(member, (number,))
            elif self._with_ended:  # The sweep ended before this member's turn.
                called_off.append(number)
        if waiting:
            yield Job(lease, tuple(waiting))
        if called_off:
            yield Job({**lease, "state": "released"}, tuple(called_off))
