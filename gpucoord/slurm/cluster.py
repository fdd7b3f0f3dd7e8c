"""The jobs and nodes of a Slurm cluster. Answers are cached briefly, so that no loop can overload its controller."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any, TypeVar

from gpucoord.api import operations as ops
from gpucoord.api.leases import LeaseView, UsageView
from gpucoord.api.nodes import NodeView
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.units import DAY
from gpucoord.model.lease import ENDED, HOLDING, State
from gpucoord.model.settings import SlurmSettings
from gpucoord.node_programs.common import host
from gpucoord.node_programs.common.json_types import Ending, SlurmComments
from gpucoord.node_programs.jobs.sweep_grid import token_of
from gpucoord.slurm import failures, notation, records, views
from gpucoord.slurm.access import LoginNode
from gpucoord.slurm.records import Record

T = TypeVar("T")

JOB_CACHED_S, NODES_CACHED_S, POSITIONS_CACHED_S = 0.3, 2.0, 60.0
HISTORY_S = 7 * DAY  # how far back to look without --since
FOR_GOOD = math.inf  # An answer that is cached for good has a tuple for its key, so that `forget` keeps it.


class Cluster:
    def __init__(self, settings: SlurmSettings) -> None:
        self.settings, self.login, self.began = settings, LoginNode(settings), time.monotonic()
        self._cache: dict[object, tuple[float, Any]] = {}
        self._has_accounts, self._retired = True, set[str]()
        self.changed_at = -math.inf  # when this process last changed a job
        self.known_usage: dict[str, UsageView | None] = {}  # of the ended leases that have been looked up, by id
        self.reported: set[str] = set()  # the problems that the user has seen

    @cached_property
    def me(self) -> str:
        return host.user_name(os.getuid()) if self.login.is_direct else self.login.run("id", "-un").split()[-1]

    def forget(self) -> None:
        self._cache = {key: kept for key, kept in self._cache.items() if isinstance(key, tuple)}
        self.changed_at = time.monotonic()

    def position_of(self, job: str) -> int | None:
        """Return the job's place in line. That takes the whole queue, so it is cached for longer."""
        return self._cached("positions", POSITIONS_CACHED_S, lambda: views.positions(self.queue())).get(job)

    def retire_job_file(self, token: str) -> None:
        if token not in self._retired:
            self._retired.add(token)
            with contextlib.suppress(GpuError):
                self.login.ask("retire", "slurm_rpc", token=token)

    def nodes(self, leases: Iterable[LeaseView] = ()) -> list[NodeView]:
        holders: dict[tuple[str, int | None], list[str]] = {}
        for lease in leases:
            for gpu in lease["gpus"]:
                holders.setdefault((gpu["node"], gpu["index"]), []).append(lease["id"])
        return [views.node_view(node, holders) for node in self.node_records() if node.models]

    def node_records(self) -> list[records.NodeRecord]:
        return self._cached("nodes", NODES_CACHED_S, lambda: records.nodes(self.login))

    def queue(self) -> list[Record]:
        everything = self._cached("all", JOB_CACHED_S, lambda: records.in_controller(self.login))
        return [each for each in everything if each.is_lease]

    def live(self) -> list[LeaseView]:
        """Return what `gpu status` lists: jobs, sweeps, and those of their members that hold GPUs."""
        everything = self.queue()
        jobs = {each.job for each in everything if views.state_of(each) not in ENDED}
        holding = [each for each in everything if views.state_of(each) in HOLDING]
        granted, places = records.granted(self.login) if holding else {}, views.positions(everything)
        found = self._with_forgotten_members([each for each in everything if each.job in jobs])
        leases = [self._whole(some, granted) for some in _by_job(found).values()]
        for lease in leases:
            lease["position"] = places.get(lease["id"])
        return leases + [views.lease_view(each, granted, each.members[0]) for each in holding if each.members]

    def search(self, wanted: ops.SearchHistory) -> list[LeaseView]:
        """Return the leases that have ended and that match, newest first."""
        job, member = notation.split_id(wanted.sweep) if wanted.sweep else (None, None)
        if member is not None:  # A member has no members of its own.
            return []
        since = wanted.since or (0 if job else (wanted.until or time.time()) - HISTORY_S)
        which = (
            "--allusers" if wanted.user is None else f"--user={wanted.user}",
            f"--jobs={job}" if job else f"--starttime=now-{math.ceil(time.time() - since)}",
        )
        on_the_node = None if wanted.node is None else self._ids_on(wanted.node, which)
        return [
            lease
            for lease in self._past(*which, with_members=bool(job))
            if since <= _end_of(lease) < (wanted.until or math.inf)
            and wanted.user in (None, lease["user"])
            and wanted.state in (None, lease["state"])
            and (wanted.name or "").lower() in (lease["name"] or "").lower()
            and (on_the_node is None or lease["id"] in on_the_node)
            and lease["member_of"] == job
        ]

    def records_of(self, job: str) -> list[Record]:
        return self._cached(job, JOB_CACHED_S, lambda: self._look_up(job))

    def lease(self, label: str) -> tuple[LeaseView, Record]:
        job, member = notation.split_id(label)
        found = [each for each in self.records_of(job) if member is None or member in each.members]
        if not found:
            why = "`gpu status` and `gpu history` list them"
            if any(each.members for each in self.records_of(job)):
                why = "Slurm keeps no record of a member that was released before it started"
            raise BadRequest(f"there is no lease {label!r}: {why}")
        record, granted = found[0], {}
        if member is not None and len(record.members) > 1:  # `squeue` merges waiting members, whatever their limits.
            alone = self._cached(label, JOB_CACHED_S, lambda: records.in_controller(self.login, f"{job}_{member}"))
            record = next(iter(alone), record)
        key = "gpus", record.raw_id
        if views.state_of(record) in HOLDING and (member is not None or not record.members):
            granted = self._cached(key, FOR_GOOD, lambda: records.granted(self.login, record.raw_id))
        elif kept := self._cache.get(key):
            granted = kept[1] if record.nodes else {}
        view = self._whole(found, granted) if member is None else views.lease_view(record, granted, member)
        if ending := self._own_ending(view, record, member):
            view["exit_code"], view["signal"] = ending["exit_code"], ending["signal"]
        self._add_causes(view, failures.failed_runs(found if member is None else [record]))
        if view["ended_at"] and view["started_at"] and not view["sweep"]:
            view["usage"] = self.known_usage[view["id"]] = self._usage(record)
        return view, record

    def _usage(self, record: Record) -> UsageView | None:
        seconds = (record.ended_at or 0) - (record.started_at or 0)
        if seconds < views.FEWEST_SAMPLES:  # Slurm takes at most one in a second.
            return None
        steps = self._cached(f"steps {record.raw_id}", NODES_CACHED_S, lambda: records.steps(self.login, record.raw_id))
        if not steps:
            return None
        every_s = self._cached(("sampling",), FOR_GOOD, lambda: records.sampled_every_s(self.login))
        return views.usage_view(steps, record.node_count, every_s)

    def _add_causes(self, view: LeaseView, failed: list[Record]) -> None:
        key = "failures", view["id"], len(failed)
        found = self._cached(key, FOR_GOOD, lambda: failures.look_up(self.login, failed, self.me)) if failed else []
        if view["sweep"]:
            view["sweep"]["causes"] = failures.counted(found)
        view["failure"] = found[0] if found and not view["sweep"] else None

    def _past(self, *which: str, with_members: bool = False) -> list[LeaseView]:
        """Return the leases that have ended, newest first. Without accounts, Slurm knows only the last few minutes."""
        recent, older = self.queue(), records.in_accounts(self.login, *which) or []
        known = _by_job(_merged(recent, [each for each in self._with_own_comments(older) if each.is_lease]))
        if with_members:
            found = (each for some in known.values() for each in some)
            leases = [views.lease_view(each, {}, number) for each in found for number in each.members]
        else:
            leases = [self._whole(some, {}) for some in known.values()]
        # Slurm counts in whole seconds, so ties are common. The later job then comes first.
        return sorted((each for each in leases if each["ended_at"]), key=_end_of)[::-1]

    def _ids_on(self, node: str, which: tuple[str, ...]) -> set[str | None]:
        """Return the leases that ran on the node. A sweep ran wherever one of its members did."""
        leases = self._past(*which, with_members=True) + self._past(*which)
        there = (lease for lease in leases if node in lease["nodes"])
        return {label for lease in there for label in (lease["id"], lease["member_of"])}

    def _own_ending(self, view: LeaseView, record: Record, member: int | None) -> Ending:
        """Return how the command itself ended, for a job of the user's that Slurm has stopped."""
        token, was_stopped = record.about.get("token"), view["state"] in (State.RELEASED, State.EXPIRED)
        if not (was_stopped and token and view["exit_code"] and record.user == self.me and len(record.nodes) == 1):
            return {}
        where = {"token": token if member is None else token_of(token, member), "ran_on": record.nodes[0]}
        ask: Callable[[], Ending] = partial(self.login.ask, "ending", "slurm_rpc", **where)
        return self._cached(("ending", view["id"]), FOR_GOOD, ask)

    def _look_up(self, job: str) -> list[Record]:
        known = self._with_forgotten_members(records.in_controller(self.login, job))
        known = known or records.in_accounts(self.login, f"--jobs={job}") or []
        # Slurm also finds a sweep's member by its raw id, which is not the id of a lease.
        return self._with_own_comments([each for each in known if each.job == job])

    def _with_own_comments(self, found: list[Record]) -> list[Record]:
        """Accounts usually keep no comments, so those of the user's own jobs are also kept in their home."""
        jobs = dict.fromkeys(it.job for it in found if it.user == self.me and it.job.isdigit() and not it.about)
        if not jobs:
            return found
        ask = partial(self.login.ask, "recall", "slurm_rpc", jobs=list(jobs))
        kept: SlurmComments = self._cached(("about", *jobs), FOR_GOOD, ask)
        return [replace(each, comment=kept["about"].get(each.job, each.comment)) for each in found]

    def _whole(self, found: list[Record], granted: views.Granted) -> LeaseView:
        if found[0].members:  # Accounts leave out the members that were cancelled before they started.
            return views.sweep_view(found, State.RELEASED if self._has_accounts else State.LOST)
        return views.lease_view(found[0], granted)

    def _with_forgotten_members(self, recent: list[Record]) -> list[Record]:
        """Add the members of sweeps that the controller has already forgotten."""
        arrays = {job: some for job, some in _by_job(recent).items() if some[0].members}
        short = [job for job, some in arrays.items() if len(views.member_states(some)) < some[0].about.get("size", 0)]
        older = records.in_accounts(self.login, "--allusers", f"--jobs={','.join(short)}") if short else []
        self._has_accounts = older is not None
        return _merged(recent, older or [])

    def _cached(self, key: object, seconds: float, fetch: Callable[[], T]) -> T:
        at, answer = self._cache.get(key, (0, None))
        if answer is None or time.monotonic() - at > seconds:
            answer = fetch()
            self._cache[key] = time.monotonic(), answer
        return answer  # type: ignore[no-any-return]


def _end_of(lease: LeaseView) -> float:
    return datetime.fromisoformat(lease["ended_at"] or "").timestamp()


def _by_job(found: list[Record]) -> dict[str, list[Record]]:
    jobs: dict[str, list[Record]] = {}
    for record in found:
        jobs.setdefault(record.job, []).append(record)
    return dict(sorted(jobs.items(), key=lambda each: (len(each[0]), each[0])))


def _merged(recent: list[Record], older: list[Record]) -> list[Record]:
    """Where both have a job, take the controller's record, because the accounts lag behind it."""
    listed = {(each.job, number) for each in recent for number in each.members or [-1]}
    merged = [*recent, *(each for each in older if not each.members and (each.job, -1) not in listed)]
    for each in older:
        if unlisted := tuple(number for number in each.members if (each.job, number) not in listed):
            merged.append(replace(each, members=unlisted))
    return merged
