"""Following one lease, across restarts of the coordinator."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from itertools import chain

from gpucoord.api import operations as ops
from gpucoord.client.connect import reach
from gpucoord.client.connection import how_to_start
from gpucoord.client.follow.offline_lookup import OfflineLease
from gpucoord.common.backoff import Backoff
from gpucoord.common.errors import BadRequest, GpuError, KeptOut, NoRoom, NotYours, Unreachable
from gpucoord.common.strings import commas
from gpucoord.node_programs.common import host
from gpucoord.ssh.login import LoginNeeded
from gpucoord.text import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpucoord.api.backend import Backend
    from gpucoord.api.leases import Advice, LeaseEvent, LeaseView, Tracking
    from gpucoord.api.nodes import Route
    from gpucoord.node_programs.common.json_types import ExitRecord
    from gpucoord.ssh.node_access import NodeAccess, RunKey

Tell = Callable[[str], None]
RETRY_S, LONGEST_RETRY_S, LOGIN_RETRY_S = 0.25, 5, 600
QUIET_S = 30  # between two reasons for waiting, because behind many short jobs the reason changes all the time


class Tracker:
    """The last known state of a lease. While a method waits, it passes the reason to `tell`."""

    def __init__(self, backend: Backend, tracking: Tracking, tell: Tell, attends: bool = False) -> None:
        self._backend, self.tracking, self._tell, self._attends = backend, tracking, tell, attends
        self._told: str | None = None
        self._told_at = 0.0
        self._news: str | None = None  # the last that was told
        self.id, self.is_mine = self.lease["id"], tracking["is_mine"]
        self.is_shell, self.is_sweep = self.lease["kind"] == "shell", self.lease["sweep"] is not None
        self.holder = tracking.get("holder")  # the shell or process that the lease ends with
        self.can_retry = backend.supports(ops.PrepareRetry)
        self.on: str | None = None  # which of the lease's nodes `node()` leads to; the first by default
        # While the lease waits, the client that submitted it hands it to the nodes that it had missed.
        self.hand_on: Callable[[Backend, Tracking], Tracking] | None = None

    @classmethod
    def find(cls, backend: Backend, lease_id: str, tell: Tell, to_manage: bool = False) -> Tracker:
        """With `to_manage`, somebody else's lease is refused unless the caller is an admin."""
        return cls(backend, backend.call(ops.Track(lease=lease_id, to_manage=to_manage)), tell)

    @property
    def lease(self) -> LeaseView:
        return self.tracking["lease"]

    @property
    def state(self) -> str:
        return self.lease["state"]

    @property
    def ended(self) -> bool:
        return self.lease["ended_at"] is not None

    @property
    def has_begun(self) -> bool:
        """A lease that is stopping because one of its nodes could not start it has not begun."""
        return self.state not in ("queued", "starting") and not self.tracking["progress"]["is_false_start"]

    @property
    def blocked(self) -> str | None:
        """Why the lease is still queued. A request that waits only for a fresh reading is not blocked."""
        return self.tracking["progress"]["blocked"]

    @property
    def missed(self) -> dict[str, str]:
        """The nodes that do not have the job and may be reachable now, each with its state."""
        return self.tracking["progress"].get("missed") or {}

    @property
    def node_trouble(self) -> str | None:
        if not (trouble := self.tracking["progress"]["node_trouble"]):
            return None
        node = self.tracking["progress"]["troubled_node"] or self.nodes[0]
        scope = " for it" if trouble == self.lease["gate_trouble"] else ""
        return f"{node} is not answering{scope} ({trouble})"

    @property
    def events(self) -> list[LeaseEvent]:
        return self.tracking["events"]

    @property
    def nodes(self) -> list[str]:
        """The lease's nodes, in the order of their ranks."""
        return describe.nodes(self.lease)

    @property
    def files(self) -> RunKey:
        return {"token": self.tracking["token"], "attempt": self.tracking["progress"]["attempt"]}

    def node(self, name: str | None = None) -> NodeAccess:
        name = name or self.on or self.nodes[0]
        if name not in self.nodes:
            raise BadRequest(f"lease {self.id} is not on {name!r}: it is on {commas(self.nodes)}")
        if not (route := self.tracking["route"] if name == self.nodes[0] else self.tracking["routes"].get(name)):
            raise GpuError(f"lease {self.id} ran on {name}, which is not a node now: `gpu node add` it again")
        return self._access_to(route)

    def programs(self) -> list[str]:
        """Ask the node which programs run in a reservation's shells, apart from this command."""
        return list(dict.fromkeys(self.node().ask("programs", asker=os.getpid(), **self.files)["names"]))

    def is_from_a_node(self) -> bool:
        """Return whether this process runs on the same kernel as a node, and so may share its ports."""
        with contextlib.suppress(OSError, GpuError), reach() as backend:
            return any(route.get("boot_id") == host.boot_id() for route in backend.call(ops.GetRoutes()).values())
        return False

    def members(self) -> dict[str, list[int]]:
        """Return the numbers of a sweep's members, by state."""
        self._reconnect()
        return self._backend.call(ops.GetSweepMembers(lease=self.id))

    def example_member(self) -> str:
        """Return the id of one member, for an error that says how to name one. One that runs is preferred."""
        members = self.members()
        return f"{self.id}.{(members.get('running') or members.get('queued') or next(iter(members.values())))[0]}"

    def member_leases(self) -> dict[int, LeaseView]:
        """Return the members that have become leases, by number."""
        # The live ones come first, so that a member which ends meanwhile is not missed.
        live = [] if self.ended else self._backend.call(ops.GetStatus())["leases"]
        past = self._backend.past_leases(ops.SearchHistory(limit=sys.maxsize, sweep=self.id))
        numbered = ((lease["id"].removeprefix(f"{self.id}."), lease) for lease in chain(live, past))
        return {int(number): lease for number, lease in numbered if lease["member_of"] == self.id and number.isdigit()}

    def member(self, number: int) -> Tracker:
        return Tracker.find(reach(may_prompt=True), f"{self.id}.{number}", self._tell, to_manage=True)

    def earlier_starts(self, since: int) -> list[OfflineLease]:
        """Return the past attempts of a preempted or restarted job that came after attempt `since`, oldest first."""
        return [
            OfflineLease(self.id, self._access_to(start["route"]), {**self.files, "attempt": start["attempt"]})
            for start in self.tracking["earlier"]
            if start["attempt"] > since
        ]

    def advice(self) -> Advice:
        """Return who is ahead of the lease, and what would start now. The advice is empty if it cannot be had."""
        with contextlib.suppress(GpuError):
            if self.state == "queued":
                return self._backend.call(ops.GetAdvice(lease=self.id))
        return {"behind": [], "offers": []}

    def wait_for_restart(self, attempt: int) -> None:
        """Wait until a job that was preempted or has crashed runs again, or has ended."""
        self.wait_for(lambda: self.files["attempt"] > attempt and self.has_begun)

    def starts_again(self, record: ExitRecord, attempt: int) -> bool:
        """Return whether another attempt follows the one with this exit record, as soon as that is known."""
        is_crash = self.lease["restart"] and (record.get("outcome"), record.get("exit_code")) != ("exited", 0)
        if not (record.get("outcome") == "preempted" or is_crash or len(self.nodes) > 1):
            return False
        self.wait_for(lambda: self.files["attempt"] > attempt or self.state == "queued")
        return self.files["attempt"] > attempt or not self.nodes

    def wait_for(self, condition: Callable[[], object]) -> None:
        """Wait until the condition holds or the lease has ended."""
        while not self.ended and not condition():
            if (self.blocked or self.is_sweep) and self.try_missed_nodes():
                continue
            self._tell_why_it_waits()
            self._await_progress()

    def try_missed_nodes(self) -> bool:
        """Return whether that has changed anything. If it fails, the lease still has its other nodes."""
        before = self.tracking
        with contextlib.suppress(GpuError):
            if self.hand_on and not self.ended:
                if self.missed and self._backend.closed:
                    self._reconnect()
                self.tracking = self.hand_on(self._backend, before)
        return self.tracking is not before

    def wait_for_start(self) -> None:
        self.wait_for(lambda: self.has_begun)
        self.check_started()

    def wait_for_end(self) -> None:
        self.wait_for(lambda: False)

    def call_at_end(self, action: Callable[[], None]) -> None:
        """Have a silent thread call `action` when the lease ends. Close this tracker first."""

        def wait() -> None:
            follower = Tracker(self._backend, self.tracking, tell=lambda news: None)
            # Any error but LoginNeeded means that the coordinator does not have the lease.
            with contextlib.closing(follower), contextlib.suppress(GpuError):
                while not follower.ended:
                    try:
                        follower.wait_for_end()
                    except LoginNeeded:
                        time.sleep(LOGIN_RETRY_S)
            action()

        threading.Thread(target=wait, daemon=True).start()

    def check_started(self) -> None:
        """Raise if the lease has ended without starting."""
        if self.ended and not self.lease["started_at"] and self.state == "expired":
            raise NoRoom(self.lease["reason"])
        if self.ended and (not self.lease["started_at"] or (self.state == "failed" and not self.lease["exit_code"])):
            again = " again" if self.tracking["earlier"] else ""
            raise GpuError(f"lease {self.id} did not start{again}: {self.lease['reason']}")

    def catch_up(self, condition: Callable[[], object] = lambda: True, seconds: float = 3) -> None:
        """Refresh the lease if the back end answers, and wait at most `seconds` for the condition or the end."""
        deadline = time.monotonic() + seconds
        try:
            self._reconnect()
            self.tracking = self._backend.call(ops.Track(lease=self.id), seconds)
        except KeptOut as error:  # This is the only way to learn why the lease was stopped.
            self._tell_once(str(error))
        except GpuError:
            pass
        else:
            self.wait_briefly(condition, deadline - time.monotonic())

    def wait_briefly(self, condition: Callable[[], object], seconds: float) -> None:
        """Wait in silence for the condition or the end. Give up after `seconds`, or if the back end does not answer."""
        deadline = time.monotonic() + seconds
        try:
            while not self.ended and not condition() and (left := deadline - time.monotonic()) > 0:
                self._wait_for_change(left)
        except GpuError as error:
            self._backend.close()  # The answer may still come, and would be taken for that of the next call.
            if isinstance(error, KeptOut):
                self._tell_once(str(error))

    def release(self) -> None:
        self._reconnect()  # An interrupted call may have left its answer unread on the old connection.
        self.tracking = self._backend.call(ops.Release(lease=self.id))

    def close(self) -> None:
        self._backend.close()

    def _access_to(self, route: Route) -> NodeAccess:
        node = self._backend.node_access(route)
        if not (other := self.tracking["other_login"]):
            return node
        # The coordinator cannot read or enter a teammate's lease, so it cannot do that for an admin either.
        node = node.as_other(other)
        try:
            node.prove_login()
        except GpuError:
            raise NotYours(
                f"lease {self.id}'s output and session are private to {other} on {node.name}, and being an admin "
                f"gives no login as {other}. Ask them; or with sudo, run this as {other} there"
            ) from None
        return node

    def _tell_once(self, news: str | None) -> None:
        if news and news != self._news:
            self._tell(news)
        self._news = news

    def _tell_why_it_waits(self) -> None:
        news = self.tracking["progress"].get("news")
        self._tell_once(news and f"lease {self.id} {news}")
        why = None if self.is_sweep and self.state != "queued" else self.blocked or self.node_trouble
        if why and why != self._told and (not self._told or time.monotonic() - self._told_at > QUIET_S):
            advice = describe.advice_lines(self.lease, [] if self._told else self.advice()["offers"])
            self._tell(". ".join([f"lease {self.id} waits: {why}", *(line[0].upper() + line[1:] for line in advice)]))
            self._told, self._told_at = why, time.monotonic()

    def _wait_for_change(self, timeout: float | None) -> None:
        self.tracking = self._backend.call(ops.Track(lease=self.id, unless=self.tracking["progress"]), timeout)

    def _await_progress(self) -> None:
        # The user's own coordinator is on a local socket, where trying often costs nothing.
        is_down, backoff = False, Backoff(RETRY_S, RETRY_S if self._backend.is_own else LONGEST_RETRY_S)
        while True:
            try:
                if is_down or self._backend.closed:
                    self._reconnect(may_prompt=True)
                return self._wait_for_change(None)
            except LoginNeeded as error:  # Trying again would only get this address banned.
                raise LoginNeeded(f"{error}. Then see `gpu show {self.id}`") from None
            except Unreachable:
                if not is_down:
                    fix = f"If the coordinator is down, {how_to_start(self._backend.team)}"
                    self._tell(f"lost the coordinator; waiting for it to return. Lease {self.id} is kept. {fix}")
                is_down = True
                time.sleep(backoff.next())

    def _reconnect(self, may_prompt: bool = False) -> None:
        fresh = reach(may_prompt, may_ssh=not self._backend.is_relayed)
        try:
            # Ids repeat after a restore, and we must not take somebody's new lease for ours.
            if fresh.call(ops.Track(lease=self.id, attend=self._attends))["token"] != self.tracking["token"]:
                raise GpuError(f"the coordinator has another ledger now, without our lease {self.id}")
        except BaseException:
            fresh.close()
            raise
        self._backend.close()
        self._backend = fresh
