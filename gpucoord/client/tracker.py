"""Following one lease, across restarts of the coordinator."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from gpucoord.client.access import NodeAccess
from gpucoord.client.connection import Connection
from gpucoord.model.errors import GpuError, NoRoom, Unreachable

Tell = Callable[[str], None]
RETRY_S = 0.25
QUIET_S = 30  # behind many short jobs, the reason changes all the time


class Tracker:
    """`tell` hears what is being waited for, whenever that changes."""

    def __init__(self, connection: Connection, tracking: dict[str, Any], tell: Tell, attends: bool = False) -> None:
        self._connection, self._tracking, self._tell, self._attends = connection, tracking, tell, attends
        self._told: str | None = None
        self._told_at = 0.0

    @classmethod
    def find(cls, connection: Connection, lease_id: str, tell: Tell) -> "Tracker":
        return cls(connection, connection.call("track", lease=lease_id), tell)

    @property
    def lease(self) -> dict[str, Any]:
        """As `gpu show --json` prints it."""
        lease: dict[str, Any] = self._tracking["lease"]
        return lease

    @property
    def id(self) -> str:
        return str(self.lease["id"])

    @property
    def state(self) -> str:
        return str(self.lease["state"])

    @property
    def ended(self) -> bool:
        return self.lease["ended_at"] is not None

    @property
    def blocked(self) -> str | None:
        """What keeps it in the queue. A request that only awaits a fresh reading is not blocked."""
        reason: str | None = self._tracking["progress"]["blocked"]
        return reason

    @property
    def node_trouble(self) -> str | None:
        trouble: str | None = self._tracking["progress"]["node_trouble"]
        return trouble and f"{self.lease['gpus'][0]['node']} is not answering ({trouble})"

    @property
    def needs_uuids(self) -> bool:
        return bool(self._tracking["needs_uuids"])

    @property
    def files(self) -> dict[str, Any]:
        """The arguments by which an errand finds its files."""
        return {"token": self._tracking["token"], "attempt": self._tracking["progress"]["attempt"]}

    def node(self) -> NodeAccess:
        if not self._tracking["route"]:
            raise GpuError(f"lease {self.id} ran on {self.lease['gpus'][0]['node']}: `gpu node add` it again")
        return NodeAccess(self._tracking["route"], self._connection.greeting["address"])

    def wait_for(self, condition: Callable[[], object]) -> None:
        """Until the condition holds or the lease has ended."""
        while not self.ended and not condition():
            self._tell_news()
            self._await_progress()

    def wait_for_start(self) -> None:
        """Raises if it ends without having started."""
        self.wait_for(lambda: self.state not in ("queued", "starting"))
        self.check_started()

    def wait_for_end(self) -> None:
        self.wait_for(lambda: False)

    def check_started(self) -> None:
        if self.ended and not self.lease["started_at"] and self.state == "expired":
            raise NoRoom(self.lease["reason"])
        if self.ended and (not self.lease["started_at"] or (self.state == "failed" and not self.lease["exit_code"])):
            raise GpuError(f"lease {self.id} did not start: {self.lease['reason']}")

    def catch_up(self, condition: Callable[[], object] = lambda: True, seconds: float = 3) -> None:
        """Learn what the coordinator knows, if it is there. Waits a little for the condition or the end."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(GpuError):
            self._reconnect()
            self._tracking = self._connection.call("track", seconds, lease=self.id)
            while not self.ended and not condition() and (left := deadline - time.monotonic()) > 0:
                self._tracking = self._connection.call("track", left, lease=self.id, unless=self._tracking["progress"])

    def release(self, force: bool = False) -> None:
        self._reconnect()  # a call that was interrupted may have left its answer on the old line
        self._tracking = self._connection.call("release", lease=self.id, force=force)

    def close(self) -> None:
        self._connection.close()

    def _tell_news(self) -> None:
        news = self.blocked or self.node_trouble
        if news and news != self._told and (not self._told or time.monotonic() - self._told_at > QUIET_S):
            self._tell(f"lease {self.id} waits: {news}")
            self._told, self._told_at = news, time.monotonic()

    def _await_progress(self) -> None:
        is_down = False
        while True:
            try:
                if is_down or self._connection.closed:
                    self._reconnect()
                seen = self._tracking["progress"]
                self._tracking = self._connection.call("track", None, lease=self.id, unless=seen)
                return
            except Unreachable:
                if not is_down:
                    self._tell(f"lost the coordinator; lease {self.id} stands. Waiting for `gpu serve -d`")
                is_down = True
                time.sleep(RETRY_S)

    def _reconnect(self) -> None:
        fresh = Connection()
        try:
            # Ids repeat after a restore, and we must not take somebody's new lease for ours.
            if fresh.call("track", lease=self.id, attend=self._attends)["token"] != self._tracking["token"]:
                raise GpuError(f"the coordinator has another ledger now, without our lease {self.id}")
        except BaseException:
            fresh.close()
            raise
        self._connection.close()
        self._connection = fresh
