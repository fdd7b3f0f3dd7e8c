"""Turning a request into a lease: preview it, leave its job file on the nodes, and submit it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence

from gpucoord.api import operations as ops
from gpucoord.client.follow.tracker import Tell, Tracker
from gpucoord.client.node_routes import NotJoined, node_here, peer_addresses
from gpucoord.client.submit.job import Job
from gpucoord.client.submit.staging import ANSWER_FOR_ADVICE_S, ANSWER_S, Stager
from gpucoord.client.team.gate_upgrade import replace_if_older
from gpucoord.common.errors import AfterSubmitting, BadRequest, GpuError, NoRoom, Unreachable
from gpucoord.common.records import replace
from gpucoord.common.strings import commas, printable
from gpucoord.model.request import Kind, Request, Staging
from gpucoord.node_programs.common import job_environment
from gpucoord.ssh.login import LoginNeeded
from gpucoord.ssh.node_access import NodeAccess

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpucoord.api.backend import Backend
    from gpucoord.api.leases import Preview, Tracking
    from gpucoord.client.travel.sending import Progress
    from gpucoord.node_programs.common.json_types import Staged

NOT_ANSWERING = "it was not answering when the job was submitted"
NOT_LOGGED_IN = "its owner was not logged in there when the job was submitted"
GRANT_S = 5  # A job that has room is granted much sooner, unless its node has stopped answering.


class Submission:
    """Making one checks the request against the nodes. Nothing is held until `submit`."""

    def __init__(
        self,
        backend: Backend,
        request: Request,
        job: Job | None = None,
        dry_run: bool = False,
        staging: Staging | None = None,
        progress: Progress = lambda *_: None,
    ) -> None:
        self._progress = progress
        self._backend, self._dry_run, self._token = backend, dry_run, os.urandom(16).hex()
        self._stager: Stager | None = None
        self._tried: dict[str, str] = {}  # the state that each missed node had when it was last tried
        self._is_retry, self._will_stage = bool(job and job.again), bool(job and not dry_run)
        env = dict(os.environ, **(job.env if job else {}))
        if request.needs.share_mib and not self._is_retry and (problem := job_environment.share_problem(env)):
            raise BadRequest(problem)
        # The default project is only for `gpu report`, and Slurm and older coordinators make no report by project.
        is_from_here = not (self._is_retry or request.booked_for)
        if request.project is None and is_from_here and backend.supports(ops.MakeReport):
            request = replace(request, project=(job or Job()).repository_name)
        elif request.project is not None:
            request = replace(request, project=request.project.strip() or None)
        self.request, self._staging = request, staging or Staging()  # A retry comes with the nodes that have its files.
        self.first_preview = self.preview()  # This comes first, because it waits for nodes that are still connecting.
        if "strict_time_s" in self.first_preview:
            self.request = replace(request, strict=True, time_s=self.first_preview["strict_time_s"])
        self._routes = backend.call(ops.GetRoutes())
        self._here = node_here(self._routes)
        self._staging = replace(self._staging, typed_on=self._here)
        if request.kind is Kind.PROCESS:
            self._check_is_on_a_node()
        means_local_gpus = request.needs.gpu_ids and not (request.on or request.booking or self._staging.nodes)
        means_local_gpus = means_local_gpus and (not job or job.has_named_nodes)
        if self._here and (request.kind is Kind.PROCESS or means_local_gpus):
            self._staging = replace(self._staging, nodes=(self._here,))
            self.first_preview = self.preview()
        self._unstaged = self._staging
        if job and "staged_at" in self.first_preview:
            self._stage_in_one_place(job, backend.node_access(self.first_preview["staged_at"]))
        elif job:
            # A job that needs many nodes, now or later, waits to hear from them all.
            needs_all = request.needs.node_count > 1 or request.members or request.restart
            needs_all = needs_all or (request.preemptible and self._here is not None and not job.anywhere)
            self._stage(job, with_room=[] if needs_all else self.first_preview["nodes_with_room"])

    def preview(self, with_advice: bool = False) -> Preview:
        token = self._token if self._will_stage else None
        return self._backend.call(
            ops.PreviewRequest(request=self._as_sent(), staging=self._staging, with_advice=with_advice, token=token)
        )

    def submit(self, tell: Tell) -> Tracker:
        try:
            tracking = self._submit(only_with_room=bool(self._stager and self._stager.skipped_some))
            if self._stager and not tracking:  # The free GPUs have been taken, so the skipped nodes matter after all.
                self._stage(self._stager.job, with_room=())
                tracking = self._submit(only_with_room=False)
        except GpuError as error:
            if isinstance(error, Unreachable) and not isinstance(error, LoginNeeded):
                raise Unreachable(f"{error}. Then see in `gpu status` whether this request was taken") from None
            if not isinstance(error, AfterSubmitting):
                self.discard()
            raise
        assert tracking
        tracker = Tracker(self._backend, tracking, tell, attends=self.request.attended)
        if self._staging.missed and self.is_own(tracker):
            tracker.hand_on = self._hand_on
        return tracker

    def before_leaving(self, tracker: Tracker) -> None:
        """Only this process has the job. So it stays until the job has GPUs, or is on every node that answers."""
        if not (tracker.hand_on and tracker.missed):
            return
        if not tracker.is_sweep:
            tracker.wait_briefly(lambda: tracker.blocked or tracker.state != "queued", GRANT_S)
        if tracker.state == "queued" or tracker.is_sweep:
            tracker.try_missed_nodes()

    def is_own(self, tracker: Tracker) -> bool:
        """Return False if another `gpu retry` came first, and the tracker follows the lease that it made."""
        return tracker.files["token"] == self._token or not self._is_retry

    def discard(self) -> None:
        if self._stager:
            self._stager.discard()

    @property
    def token(self) -> str:
        return self._token

    @property
    def left_out(self) -> list[str]:
        """The code that the command names, and that did not travel because git ignores it."""
        was_sent = any(staged.get("was_sent") for staged in self.other_directories.values())
        return self._stager.outgoing.left_out if self._stager and was_sent and not self._is_retry else []

    def note_start(self, tracker: Tracker) -> str | None:
        """Remember where a project has travelled to. Return the node of its last job, if that has other files."""
        if not (self._stager and self.sent_for(tracker)) or self._is_retry:
            return None
        record, node = self._stager.outgoing.results, tracker.nodes[0]
        last, last_disk, disk = record.last_node, record.last_disk, self._staging.own_disks.get(node)
        if (last, last_disk) != (node, disk):
            record.last_node, record.last_disk = node, disk
            record.save()
        return None if last == node or (disk and disk == last_disk) else last

    def sent_for(self, tracker: Tracker) -> list[NodeAccess]:
        """Return the nodes that the project was sent to, and where the lease runs or may still run."""
        places = self.other_directories_on(tracker.nodes) if tracker.nodes else self.other_directories
        nodes = self._stager.nodes if self._stager else {}
        return [nodes[name] for name, staged in places.items() if staged.get("was_sent")]

    @property
    def other_directories(self) -> dict[str, Staged]:
        """Where the job runs on each node that does not share the directory that it was submitted from."""
        ready = self._stager.ready if self._stager else {}
        return {name: staged for name, staged in ready.items() if not staged["shared"]}

    def other_directories_on(self, nodes: Collection[str]) -> dict[str, Staged]:
        is_one_place = "staged_at" in self.first_preview
        return {name: staged for name, staged in self.other_directories.items() if is_one_place or name in nodes}

    def _as_sent(self) -> Request:
        """Leave out a retry's members. The coordinator knows them, and their list may be too long to send."""
        return replace(self.request, members=None, at_once=None) if self._is_retry else self.request

    def _submit(self, only_with_room: bool) -> Tracking | None:
        self._upgrade_gates(self._stager.ready if self._stager else ())
        return self._backend.call(
            ops.Submit(token=self._token, request=self._as_sent(), staging=self._staging, only_with_room=only_with_room)
        )

    def _hand_on(self, backend: Backend, tracking: Tracking) -> Tracking:
        """Try each missed node once, and again whenever its state changes, as after a reboot."""
        assert self._stager
        stager, states = self._stager, tracking["progress"].get("missed") or {}
        due = [name for name in self._staging.missed if name in states and states[name] != self._tried.get(name)]
        if not due:
            self._tried = states
            return tracking
        self._backend, self._routes = backend, backend.call(ops.GetRoutes())
        nodes, _ = self._access_to(name for name in due if name in self._routes)
        stager.add(nodes, ANSWER_FOR_ADVICE_S if {states[name] for name in due} == {"error"} else ANSWER_S)
        ready = {name: staged.get("disk") for name, staged in stager.ready.items() if name in nodes}
        answered = nodes.keys() - stager.unreached
        ruled_out = {name: printable(why) for name, why in _ruled_out(stager).items() if name in answered}
        self._upgrade_gates(ready)
        disks = {name: disk for name, disk in ready.items() if disk}
        self._staging = replace(self._staging, own_disks=self._staging.own_disks | disks)
        tracking = backend.call(ops.AddNodes(lease=tracking["lease"]["id"], ready=ready, ruled_out=ruled_out))
        self._tried = states
        if tracking["lease"]["ended_at"]:
            stager.discard(ready)
        return tracking

    def _upgrade_gates(self, names: Iterable[str]) -> None:
        for name in names if self._backend.team else ():
            assert self._stager
            with contextlib.suppress(GpuError):  # The gate that is there still works.
                replace_if_older(self._backend, self._stager.nodes[name], self._routes[name].get("gate_version"))

    def _check_is_on_a_node(self) -> None:
        if self._here is None:
            silent = [name for name, route in self._routes.items() if "seat" not in route]
            aside = f" (or it is {commas(silent)}, which the coordinator cannot reach)" if silent else ""
            raise BadRequest(f"this machine is not a node{aside}: run this on one, or use `gpu reserve` for a shell")
        if self.request.on and self._here not in self.request.on:
            raise BadRequest(f"a process here can only use the GPUs of {self._here}: leave out --on")

    def _stage_in_one_place(self, job: Job, place: NodeAccess) -> None:
        if job.container:  # This machine cannot tell which engine the job's node will have.
            raise BadRequest(
                "--image does not work with Slurm: start the container in the command, "
                "as in `gpu run -- apptainer exec --nv IMAGE python train.py`"
            )
        job = replace(job, request=self.request, peers={place.name: place.name} if self.request.rendezvous else {})
        self._stager = Stager(self._token, job, {place.name: place}, dry_run=self._dry_run, progress=self._progress)
        self._stager.stage(on_a_node=place.is_direct, node_was_named=False)
        if not self._stager.ready:
            raise self._stager.refusal()

    def _stage(self, job: Job, with_room: Sequence[str]) -> None:
        down = {name: trouble for name, trouble in self.first_preview["candidates"].items() if trouble}
        closed = self.first_preview["closed"]
        nodes, not_joined = self._access_to(name for name in self.first_preview["candidates"] if name not in closed)
        closed = closed | not_joined
        unread, _ = self._access_to(self.first_preview.get("unread", ()))
        later = [*unread, *(name for name, node in nodes.items() if name in down and not node.is_direct)]
        nodes = {name: node for name, node in nodes.items() if name not in later}
        peers: dict[str, str] = {}
        for names in ([*nodes, *later], nodes) if self.request.rendezvous and nodes else ():
            peers |= peer_addresses({name: self._routes[name] for name in names}, self._backend)
        job = replace(job, request=self.request, peers=peers)
        account = self.first_preview["account"]
        stager = self._stager = Stager(
            self._token, job, nodes, with_room, self._dry_run, account, progress=self._progress
        )
        try:
            is_named = bool((self.request.on and job.has_named_nodes) or self.request.booking)
            stager.stage(on_a_node=self._here is not None, node_was_named=is_named)
        except BaseException:
            self.discard()
            raise
        # A node that did not answer may have written the file all the same.
        silent = [name for name, error in stager.unreached.items() if not isinstance(error, LoginNeeded)]
        self._staging = replace(self._unstaged, files_on=(*stager.ready, *silent))
        has_settings = job.chdir or job.env or peers or self.request.needs.all_ports
        is_plain_shell = not (self.request.kind is Kind.JOB or has_settings)
        if is_plain_shell and self._backend.is_own:
            return  # The coordinator's own gate can open a shell on any node, if need be in the home.
        if len(stager.ready) < self.request.needs.node_count:
            self.discard()
            raise self._refusal(stager, down, closed)
        ruled_out = self._unstaged.ruled_out | dict.fromkeys(down, NOT_ANSWERING) | closed | _ruled_out(stager)
        # A node that has had all its time is tried again only after its state has changed.
        self._tried = {} if stager.skipped_some else dict.fromkeys(stager.missed, "up")
        self._staging = replace(
            self._staging,
            missed=() if self.request.start_at else (*later, *stager.missed),
            nodes=tuple(ready := stager.ready),
            ruled_out={name: printable(why) for name, why in ruled_out.items() if name not in ready},
            own_disks={name: disk for name, staged in ready.items() if (disk := staged.get("disk"))},
            alternatives=(*_worth_advising(stager), *self._other_nodes_that_would_do(job)),
        )

    def _access_to(self, names: Iterable[str]) -> tuple[dict[str, NodeAccess], dict[str, str]]:
        """Return the way onto each of these nodes that the user has joined, and the error for each of the others."""
        nodes, not_joined = {}, {}
        for name in names:
            try:
                nodes[name] = self._backend.node_access(self._routes[name])
            except NotJoined as error:
                not_joined[name] = str(error)
        return nodes, not_joined

    def _other_nodes_that_would_do(self, job: Job) -> list[str]:
        """If the job must wait for the nodes in its --on, try it on the others, so that only good ones are advised."""
        if self.first_preview["spots"] or self._is_retry or not job.command or self.request.needs.node_count > 1:
            return []
        nodes, _ = self._access_to(self.first_preview["other_nodes"])
        trial = Stager(self._token, job, nodes, dry_run=True, account=self.first_preview["account"], is_for_advice=True)
        with contextlib.suppress(BadRequest):  # The project is too large to send.
            trial.stage(on_a_node=self._here is not None, node_was_named=True)
        return list(trial.ready)

    def _refusal(self, stager: Stager, down: Mapping[str, str], closed: Mapping[str, str]) -> GpuError:
        if (
            not (down or closed)
            or stager.unreached
            or len(stager.refused) > len(stager.unshared) + len(stager.without_engine)
        ):
            return stager.refusal()
        causes = [f"{name} is {trouble}" for name, trouble in down.items()]
        causes += [f"{name}: {why}" for name, why in closed.items() if name not in down]
        causes += [f"{name}: {stager.refused[name]['problem']}" for name in stager.without_engine]
        kind = NoRoom if down and self.request.wait_s is not None else GpuError
        advice = ". Try again when it is back" if down else ""
        return kind(f"the job cannot be handed to a node that could run it: {'; '.join(causes)}{advice}")


def _worth_advising(stager: Stager) -> list[str]:
    """Return the nodes that --anywhere would add. If the job may have to wait, check that its project can be sent."""
    nodes = stager.usable_if_named
    try:
        if nodes and stager.job.may_travel and not stager.has_room():
            _ = stager.outgoing
    except BadRequest:
        return []
    return nodes


def _ruled_out(stager: Stager) -> dict[str, str]:
    """Return why each node that was asked cannot run the job. Teammates read this, so it names no file."""
    reasons = {name: refusal["summary"] for name, refusal in stager.refused.items()}
    for name, error in stager.unreached.items():
        reasons[name] = NOT_LOGGED_IN if isinstance(error, LoginNeeded) else NOT_ANSWERING
    for name in stager.usable_if_named:
        reasons[name] = "it does not share this directory (--anywhere overrides)"
    return reasons
