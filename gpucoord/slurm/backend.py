"""The back end that is a Slurm cluster: each operation, carried out with Slurm's own commands."""

import contextlib
import math
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import cast

from gpucoord import __version__
from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.api.cluster import Changes, Finding, Part, Status, WatchedCluster, WatchedLease, WatchedNode, Watcher
from gpucoord.api.leases import Advice, Extension, LeaseView, MyLeases, Preview, Tracking, UsageOverTime
from gpucoord.api.nodes import Route
from gpucoord.common.errors import AfterSubmitting, BadRequest, GpuError, NoRoom, NotYours, Unreachable
from gpucoord.common.strings import count
from gpucoord.common.supported_versions import version_problems
from gpucoord.common.units import iso
from gpucoord.config.paths import config_path
from gpucoord.model.lease import State
from gpucoord.model.settings import LOCAL, SlurmSettings
from gpucoord.slurm import notation, records, submitting, views
from gpucoord.slurm.access import LOGIN_NODE, Allocation, Refused
from gpucoord.slurm.cluster import Cluster
from gpucoord.slurm.tracking import JobRoute, follow, has_ended
from gpucoord.ssh.node_access import NodeAccess

WATCH_EVERY_S = 10
LOOKED_AT_S = 15  # how long Slurm gets to say whether a job with --no-wait has room
NOT_ON_SLURM: dict[type, str] = {
    ops.GetRoster: "`gpu team` does not work on Slurm: use Slurm's own `sacctmgr show associations`",
    ops.KeepOut: "`gpu leave --account` does not work on Slurm, whose admins decide who may use it",
    ops.LetBack: "`gpu team --allow` does not work on Slurm, whose admins decide who may use it",
    ops.FindAdoptable: "--adopt cannot be honoured on Slurm, where only a job has GPUs",
    ops.PrepareRetry: "`gpu retry` does not work on Slurm: submit it again, with --array for the members that failed",
    ops.GiveBack: "--gpu-ids cannot be honoured on Slurm, where a job keeps all its GPUs: release all of it",
    ops.SendSignal: "on Slurm, send a signal with Slurm's own `scancel --signal`",
    ops.Requeue: "on Slurm, requeue a job with Slurm's own `scontrol requeue`",
    **dict.fromkeys(
        (ops.CheckDestinations, ops.SetOwnUrl, ops.RemoveOwnUrl),
        "`gpu notify` does not work on Slurm: put --mail-type=END,FAIL in [slurm] `options`",
    ),
    ops.OfferSlackCode: "the Slack app needs a coordinator, so `gpu notify slack` does not work on Slurm",
    ops.UnlinkSlack: "the Slack app needs a coordinator, so `gpu notify unlink` does not work on Slurm",
    ops.MakeReport: "`gpu report` does not work on Slurm: use Slurm's own `sreport`",
}
NEEDS_COORDINATOR = 'that needs a coordinator, and the config has backend = "slurm"'
NO_GPU_ACCOUNTS = (
    "Slurm's accounts leave GPUs out, so the history has only recent jobs and your own from `gpu`. "
    "Its admins can add AccountingStorageTRES=gres/gpu to slurm.conf"
)

_cluster = cache(Cluster)  # All of a process's back ends share one, and so share its cached answers.


class SlurmBackend(Backend):
    hides_other_gpus = True
    history_page = sys.maxsize  # Slurm's accounts come whole in any case.

    def __init__(self, settings: SlurmSettings, may_prompt: bool) -> None:
        self._cluster = _cluster(settings)
        where = socket.gethostname() if settings.ssh == LOCAL else settings.ssh.split()[-1].rpartition("@")[2]
        self.address = f"slurm@{where}"
        self._is_interrupted = threading.Event()
        self._watched, self._watched_at = set[str](), -math.inf  # the keys of the parts last sent, and when
        self._timeout: float | None = None  # for the operation that is being answered
        if may_prompt:
            try:
                self._cluster.login.log_in()
            except GpuError as error:
                raise error if isinstance(error, Unreachable) else Unreachable(str(error)) from None

    def supports(self, operation: type[ops.Operation[ops.Answer]]) -> bool:
        return operation in HANDLERS

    def start(self, operation: ops.Operation[ops.Answer]) -> Callable[[float | None], ops.Answer]:
        def answer(timeout: float | None) -> ops.Answer:
            if type(operation) not in HANDLERS:
                raise BadRequest(NOT_ON_SLURM.get(type(operation), NEEDS_COORDINATOR))
            self._timeout = timeout
            try:
                return cast("ops.Answer", HANDLERS[type(operation)](self, operation))
            finally:
                self._warn(*self._cluster.login.problems.values())

        return answer

    def node_access(self, route: Route) -> NodeAccess:
        if "lease" not in route:
            return self._cluster.login
        job = cast(JobRoute, route)
        label = job["lease"]
        if not job["is_ours"]:
            raise BadRequest(f"job {label} was not submitted with `gpu`: `scontrol show job` says where its output is")
        return Allocation(self._cluster.settings, job["name"], job["job"], lambda: has_ended(self._cluster, label))

    def routes_to_logs(self) -> dict[str, Route]:
        return {"the login node": {"name": LOGIN_NODE}}

    def check_itself(self) -> list[Finding]:
        """The user cannot repair the nodes, so a node's trouble is only a warning."""
        login = self._cluster.login
        lacks_gpu_accounts, status = records.lacks_gpu_accounts(login), self.call(ops.GetStatus())
        if nodes := status["nodes"]:
            found = [Finding("ok", "scheduler", f"{self.address} answers, with {count(len(nodes), 'GPU node')}")]
        else:
            fix = "ask its admins whether GPUs are set up as GRES"
            found = [Finding("problem", "scheduler", f"{self.address} shows no GPU", fix)]
        found += [Finding("problem", "scheduler", *each) for each in version_problems({"Slurm": login.slurm_version})]
        if lacks_gpu_accounts:
            found.append(Finding("warning", "scheduler", NO_GPU_ACCOUNTS))
        found += [Finding("problem", "scheduler", problem) for problem in status["coordinator"]["problems"]]
        return found + [Finding("warning", node["name"], node["detail"]) for node in nodes if node["detail"]]

    def interrupt(self) -> None:
        self._is_interrupted.set()

    def close(self) -> None:
        """Nothing is held open."""

    def _status(self, op: ops.GetStatus) -> Status:
        leases, me = self._cluster.live(), self._cluster.me
        nodes, problems = self._cluster.nodes(leases), list(self._cluster.login.problems.values())
        self._cluster.reported.update(problems)  # Whoever asks for the status shows these.
        return {
            "coordinator": {
                "address": self.address,
                "pid": None,
                "ledger": None,
                "version": __version__,
                "config": str(config_path()),
                "problems": problems,
            },
            "you": {"account": me, "user": me, "admin": False},
            "contended": any(lease["position"] and lease["reason"] for lease in leases),
            "contended_since": None,
            "shares": [],
            "boosts": [],
            "nodes": nodes,
            "leases": leases,
        }

    def _watch(self, op: ops.WatchCluster) -> Changes:
        """Slurm pushes nothing, so it is asked now and then, and soon after this process has changed something."""
        due = self._watched_at + WATCH_EVERY_S
        while (left := due - time.monotonic()) > 0 and self._cluster.changed_at < self._watched_at:
            if self._is_interrupted.wait(min(0.25, left)):
                raise Unreachable("the watch was ended")
        self._watched_at = time.monotonic()
        parts = _parts(self._status(ops.GetStatus()))
        removed, self._watched = self._watched - parts.keys(), set(parts)
        return {"changed": parts, "removed": list(removed)}

    def _preview(self, op: ops.PreviewRequest) -> Preview:
        return submitting.preview(self._cluster, op)

    def _submit(self, op: ops.Submit) -> Tracking:
        job = submitting.submit(self._cluster, op.token, op.request)
        try:
            tracking = follow(self._cluster, job)
            return self._unless_it_waits(tracking) if op.request.wait_s == 0 else tracking
        except NoRoom:
            raise
        except GpuError as error:
            raise AfterSubmitting(f"{error}. Lease {job} is queued all the same", job) from None

    def _track(self, op: ops.Track) -> Tracking:
        tracking = follow(self._cluster, op.lease, op.unless, self._timeout)
        if op.to_manage and not tracking["is_mine"]:
            owner = tracking["lease"]["user"]
            raise NotYours(f"lease {op.lease} is {owner}'s: ask them. Slurm's admins use its own commands")
        return tracking

    def _members(self, op: ops.GetSweepMembers) -> dict[str, list[int]]:
        by_state: dict[str, list[int]] = {}
        job, _ = notation.split_id(op.lease)
        for number, state in sorted(views.member_states(self._cluster.records_of(job)).items()):
            by_state.setdefault(state, []).append(number)
        return by_state

    def _mine(self, op: ops.GetMyLeases) -> MyLeases:
        me = self._cluster.me
        live = [each for each in self._cluster.live() if each["user"] == me and not each["member_of"]]
        past = [] if live else self._cluster.search(ops.SearchHistory(limit=1, user=me))
        return {"live": live, "last": past[0] if past else None}

    def _history(self, op: ops.SearchHistory) -> list[LeaseView]:
        leases = self._cluster.search(op)[: op.limit]
        if records.lacks_gpu_accounts(self._cluster.login):
            self._warn(NO_GPU_ACCOUNTS)
        return leases

    def _usage(self, op: ops.GetUsage) -> UsageOverTime | None:
        """Slurm has figures only for a job that has ended, and no series. `gpu top` asks about running jobs too."""
        usage = self._cluster.known_usage.get(op.lease)
        return {"usage": usage, "series": None, "gpu_memory_total_mib": None} if usage else None

    def _release(self, op: ops.Release) -> Tracking:
        if op.force:
            raise BadRequest("--force cannot be honoured on Slurm, which itself gives up on a node that is gone")
        if op.note:
            raise BadRequest("--note cannot be honoured on Slurm, which passes no message on: leave it out")
        before = self._track(ops.Track(lease=op.lease, to_manage=True))
        lease, progress = before["lease"], before["progress"]
        if not lease["ended_at"]:
            self._cluster.login.run("scancel", notation.job_id(op.lease))
            self._cluster.forget()
        if not (lease["member_of"] and lease["state"] == State.QUEUED):
            return follow(self._cluster, op.lease)
        # Slurm keeps no record of a member that is cancelled before it starts.
        lease = {**lease, "state": State.RELEASED, "reason": "cancelled", "ended_at": iso(time.time())}
        return {**before, "lease": lease, "progress": {**progress, "state": State.RELEASED}}

    def _extend(self, op: ops.Extend) -> Extension:
        lease = self._track(ops.Track(lease=op.lease, to_manage=True))["lease"]
        if lease["ended_at"] or not lease["time_s"]:
            why = "ended" if lease["ended_at"] else "no time limit"
            raise GpuError(f"lease {op.lease} has {why}, so it cannot be extended")
        minutes = notation.minutes(lease["time_s"] + op.seconds)
        try:
            self._cluster.login.run("scontrol", "update", f"JobId={notation.job_id(op.lease)}", f"TimeLimit={minutes}")
        except Refused as error:
            raise NotYours(f"{error}. Only its operators may lengthen a job: ask them") from None
        self._cluster.forget()
        return {**follow(self._cluster, op.lease), "delivered": True, "refusal": None}

    def _unless_it_waits(self, tracking: Tracking) -> Tracking:
        label = tracking["lease"]["id"]
        if tracking["progress"]["state"] == State.QUEUED and not tracking["progress"]["blocked"]:
            tracking = follow(self._cluster, label, tracking["progress"], LOOKED_AT_S)
        if tracking["progress"]["state"] != State.QUEUED:
            return tracking
        with contextlib.suppress(Refused):
            self._release(ops.Release(lease=label))
        raise NoRoom(f"gave up for lack of room: {tracking['progress']['blocked'] or 'Slurm did not start it at once'}")

    def _warn(self, *problems: str) -> None:
        for problem in problems:
            if problem not in self._cluster.reported:
                print(f"gpu: {problem}", file=sys.stderr)
                self._cluster.reported.add(problem)


HANDLERS = dict(
    [
        ops.GetStatus.answered_by(SlurmBackend._status),
        ops.WatchCluster.answered_by(SlurmBackend._watch),
        ops.PreviewRequest.answered_by(SlurmBackend._preview),
        ops.Submit.answered_by(SlurmBackend._submit),
        ops.Track.answered_by(SlurmBackend._track),
        ops.GetSweepMembers.answered_by(SlurmBackend._members),
        ops.GetMyLeases.answered_by(SlurmBackend._mine),
        ops.SearchHistory.answered_by(SlurmBackend._history),
        ops.Release.answered_by(SlurmBackend._release),
        ops.Extend.answered_by(SlurmBackend._extend),
        ops.GetUsage.answered_by(SlurmBackend._usage),
        # Slurm has nothing to say to these.
        ops.GetRoutes.answered_by(lambda backend, op: {}),
        ops.GetAdvice.answered_by(lambda backend, op: Advice(behind=[], offers=[])),
        ops.TakeNotices.answered_by(lambda backend, op: []),
        ops.GetSoonest.answered_by(lambda backend, op: []),
    ]
)


def _parts(status: Status) -> dict[str, Part]:
    """Return the status in the parts that `gpu top` expects."""
    address, problems = status["coordinator"]["address"], status["coordinator"]["problems"]
    names = [node["name"] for node in status["nodes"]]
    parts: dict[str, Part] = {
        "about": WatchedCluster(address=address, problems=problems, contended_since=None, nodes=names),
        "you": Watcher(**status["you"], name=status["you"]["user"]),
    }
    for node in status["nodes"]:
        is_drained = node["state"] == "drained"
        parts[f"node {node['name']}"] = WatchedNode(**node, stale_since=None, drains=[], is_drained=is_drained)
    for lease in status["leases"]:
        parts[f"lease {lease['id']}"] = WatchedLease(**lease, expected_gpus=[], expected_end=lease["expires_at"])
    return parts
