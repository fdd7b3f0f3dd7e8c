"""The coordinator's operations, carried out with Slurm's commands. Each is named as in the protocol."""

import contextlib
import math
import time
from datetime import datetime
from typing import Any

from gpucoord import __version__
from gpucoord.client.slurm import options, views
from gpucoord.client.slurm.access import LOGIN_NODE, Refused
from gpucoord.client.slurm.cluster import Cluster
from gpucoord.client.slurm.records import write_about
from gpucoord.client.slurm.views import iso
from gpucoord.config.paths import config_path
from gpucoord.model.errors import BadRequest, GpuError, NoRoom, NotYours
from gpucoord.model.lease import ENDED, HOLDING, State
from gpucoord.model.members import FAILURES, numbers
from gpucoord.model.request import Request
from gpucoord.model.units import DAY, MINUTE
from gpucoord.nodes import bundle
from gpucoord.nodes.payload.grid import token_of

Json = dict[str, Any]

SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.35, 10.0
HISTORY_S = 7 * DAY
LOOKED_AT_S = 15  # for Slurm to say whether a job that must not wait has room


class Operations:
    def __init__(self, cluster: Cluster, address: str) -> None:
        self._cluster, self._address = cluster, address

    def status(self) -> Json:
        leases, me = self._cluster.live(), self._cluster.me
        about = {"address": self._address, "pid": None, "ledger": None, "version": __version__}
        return {
            "coordinator": about | {"config": str(config_path()), "problems": []},
            "you": {"account": me, "user": me, "admin": False},
            "contended": any(lease["position"] and lease["reason"] for lease in leases),
            "contended_since": None,
            "shares": [],
            "boosts": [],
            "nodes": self._cluster.nodes(leases),
            "leases": leases,
        }

    def routes(self) -> Json:
        return {}

    def preview(self, request: Json, with_advice: bool = False) -> Json:
        """Slurm alone decides. This goes by the GPUs that are free while nobody else waits."""
        wanted = Request.from_json(request)
        options.check_flags(wanted)
        fitting = options.fitting(wanted, self._cluster.nodes())
        free = {name: [gpu["index"] for gpu in gpus if gpu["state"] == "free"] for name, gpus in fitting.items()}
        roomy = [name for name, indexes in free.items() if len(indexes) >= wanted.gpus][: wanted.node_count]
        has_room = len(roomy) == wanted.node_count and not (
            wanted.after or (with_advice and views.positions(self._cluster.queue()))
        )
        spot = [{"node": name, "index": index, "uuid": None} for name in roomy for index in free[name][: wanted.gpus]]
        return {
            "spots": [spot] * has_room,
            "reason": None if has_room else "it would join Slurm's queue",
            "candidates": dict.fromkeys(fitting),
            "staged_at": {"name": LOGIN_NODE},
            "is_always_strict": True,
            "empty_limit_s": None,
        }

    def submit(self, token: str, request: Json, only_with_room: bool = False) -> Json:
        it, cluster = Request.from_json(request), self._cluster
        after = [label for label in it.after if self._is_still_awaited(label)]
        size = it.members and len(numbers(it.members))
        answer = cluster.login.ask(
            "submit",
            "slurm_errand",
            token=token,
            options=[
                *cluster.settings.options,
                *options.sbatch_options(Request.from_json(request | {"after": after}), cluster.nodes()),
            ],
            about=write_about(
                token,
                kind=it.kind,
                note=it.note,
                model=it.model,
                snapshot=it.snapshot,
                size=size,
                at_once=it.at_once,
                after=it.after,
            ),
            starter=bundle.script(
                "slurm_starter", on_channel=False, supervisor=bundle.script("supervisor", on_channel=False)
            ),
            python=cluster.settings.python,
            ranks=it.node_count,
        )
        if "refusal" in answer:
            kind = GpuError if "Unable to contact" in answer["refusal"] else BadRequest
            is_of_the_site = any(word in answer["refusal"].lower() for word in ("partition", "account", "qos"))
            fix = ". `options` under [slurm] can add a partition or an account" * is_of_the_site
            raise kind(f"Slurm refused it: {answer['refusal']}{fix}")
        cluster.forget()
        tracking = self.track(answer["id"])
        return self._unless_it_waits(tracking) if it.wait_s == 0 else tracking

    def track(
        self,
        lease: str,
        unless: Json | None = None,
        attend: bool = False,
        to_manage: bool = False,
        timeout: float | None = None,
    ) -> Json:
        """The longer this process has waited, the less often it asks."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (tracking := self._tracking(lease))["progress"] == unless and time.monotonic() < deadline:
            pause = min(max(SHORTEST_PAUSE_S, (time.monotonic() - self._cluster.began) / 10), LONGEST_PAUSE_S)
            time.sleep(max(0, min(pause, deadline - time.monotonic())))
        if to_manage and not tracking["is_mine"]:
            raise NotYours(
                f"lease {lease} is {tracking['lease']['user']}'s: ask them. Slurm's admins use its own commands"
            )
        return tracking

    def advise(self, lease: str) -> Json:
        return {"behind": [], "offers": []}

    def members(self, lease: str) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for number, state in sorted(views.member_states(self._cluster.records_of(options.split_id(lease)[0])).items()):
            found.setdefault(state, []).append(number)
        return found

    def mine(self) -> Json:
        me = self._cluster.me
        live = [each for each in self._cluster.live() if each["user"] == me and not each["member_of"]]
        return {"live": live, "last": None if live else next(iter(self.history(1, user=me)), None)}

    def history(
        self,
        limit: int,
        since: float | None = None,
        until: float | None = None,
        sweep: str | None = None,
        **wanted: Any,
    ) -> list[Json]:
        job = sweep and options.split_id(sweep)[0]
        since = since or (0 if job else (until or time.time()) - HISTORY_S)
        which = [f"--jobs={job}"] if job else [f"--starttime=now-{math.ceil(time.time() - since)}"]
        whose = f"--user={wanted['user']}" if "user" in wanted else "--allusers"

        def past(with_members: bool) -> list[Json]:
            return self._cluster.past(whose, *which, with_members=with_members)

        on_the_node = {
            label
            for each in (past(True) + past(False) if "node" in wanted else ())
            if any(gpu["node"] == wanted["node"] for gpu in each["gpus"])
            for label in (each["id"], each["member_of"])
        }

        def matches(lease: Json) -> bool:
            return (
                since <= datetime.fromisoformat(lease["ended_at"]).timestamp() < (until or math.inf)
                and all(lease[key] == wanted[key] for key in ("user", "state") if key in wanted)
                and wanted.get("name", "").lower() in lease["name"].lower()
                and ("node" not in wanted or lease["id"] in on_the_node)
                and lease["member_of"] == job
            )

        return list(filter(matches, past(bool(job))))[:limit]

    def release(self, lease: str, force: bool = False) -> Json:
        if force:
            raise BadRequest("--force cannot be honoured on Slurm, which itself gives up on a node that is gone")
        before = self.track(lease, to_manage=True)
        if not before["lease"]["ended_at"]:
            self._cluster.login.run("scancel", lease.replace(".", "_"))
            self._cluster.forget()
        if before["lease"]["member_of"] and before["lease"]["state"] is State.QUEUED:  # it leaves no record to ask for
            end = {"state": State.RELEASED, "reason": "cancelled", "ended_at": iso(time.time())}
            return before | {"lease": before["lease"] | end, "progress": before["progress"] | {"state": State.RELEASED}}
        return self.track(lease)

    def extend(self, lease: str, seconds: float) -> Json:
        found = self.track(lease, to_manage=True)["lease"]
        if found["ended_at"] or not found["time_s"]:
            raise GpuError(
                f"lease {lease} has {'ended' if found['ended_at'] else 'no time limit'}, so it cannot be extended"
            )
        try:
            minutes = math.ceil((found["time_s"] + seconds) / MINUTE)
            self._cluster.login.run("scontrol", "update", f"JobId={lease.replace('.', '_')}", f"TimeLimit={minutes}")
        except Refused as error:
            raise NotYours(f"{error}. Only its operators may lengthen a job: ask them") from None
        self._cluster.forget()
        return self.track(lease) | {"delivered": True, "refusal": None}

    def notices(self, on_terminal: bool, about: list[str] | None = None) -> list[Json]:
        return []

    def soonest(self) -> list[Json]:
        return []

    def _tracking(self, label: str) -> Json:
        cluster = self._cluster
        lease, record = cluster.lease(label)
        token, member, state = record.about.get("token"), options.split_id(label)[1], lease["state"]
        if state is State.QUEUED and lease["reason"]:
            lease["position"] = cluster.position_of(record.job)
        if token and member is None and state in ENDED and record.user == cluster.me:
            cluster.discard_job_file(token)
        routes = {
            name: {
                "name": name,
                "job": record.raw_id if state in HOLDING else None,
                "lease": label,
                "is_ours": bool(token),
            }
            for name in record.nodes
        }
        counts = lease["sweep"] and list(lease["sweep"]["states"].values())
        blocked = lease["reason"] if state is State.QUEUED else None
        return {
            "lease": lease,
            "progress": {
                "state": state,
                "attempt": int(bool(lease["gpus"])),
                "blocked": blocked,
                "node_trouble": None,
                "members": counts,
            },
            "token": token_of(token, member) if token and member is not None else token,
            "route": next(iter(routes.values()), None),
            "routes": routes,
            "needs_uuids": False,
            "is_mine": record.user == cluster.me,
        }

    def _is_still_awaited(self, label: str) -> bool:
        """Slurm itself would take a job that it has forgotten for a success, or for a mistake."""
        lease = self._cluster.lease(label)[0]
        if lease["state"] in (*FAILURES, State.RELEASED):
            raise BadRequest(f"it would never start: lease {label} has ended as {lease['state']}. Give --after another")
        return lease["state"] is not State.COMPLETED

    def _unless_it_waits(self, tracking: Json) -> Json:
        label = tracking["lease"]["id"]
        if tracking["progress"]["state"] is State.QUEUED and not tracking["progress"]["blocked"]:
            tracking = self.track(label, tracking["progress"], timeout=LOOKED_AT_S)
        if tracking["progress"]["state"] is not State.QUEUED:
            return tracking
        with contextlib.suppress(Refused):
            self.release(label)
        raise NoRoom(f"gave up for lack of room: {tracking['progress']['blocked'] or 'Slurm did not start it at once'}")
