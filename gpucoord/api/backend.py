"""What commands talk to. `client.connection` implements it for a coordinator, and `slurm.backend` for Slurm."""

from __future__ import annotations

from abc import ABC, abstractmethod

from gpucoord.api.operations import Answer, GetRoutes, Operation, SearchHistory
from gpucoord.common.errors import GpuError, NotYours

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Self

    from gpucoord.api.cluster import Finding
    from gpucoord.api.leases import LeaseView
    from gpucoord.api.nodes import Route
    from gpucoord.api.team import Team
    from gpucoord.ssh.node_access import NodeAccess

ANSWER_S = 60
HISTORY_PAGE = 1000  # leases in one answer, so that the coordinator's memory does not grow with the history


class Backend(ABC):
    address: str  # as OWNER@HOST
    is_own = False  # this very account runs it, so all that it says can be trusted
    is_relayed = False  # it was reached through a node's socket
    team: Team | None = None  # what `gpu join` wrote down about it
    gpu_user: str | None = None  # the person within a shared account, if the back end tells people apart
    hides_other_gpus = False  # a job sees only its own GPUs, and they count from 0
    history_page = HISTORY_PAGE
    closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(self, operation: Operation[Answer], timeout: float | None = ANSWER_S) -> Answer:
        return self.start(operation)(timeout)

    def past_leases(self, search: SearchHistory) -> Iterator[LeaseView]:
        """Yield the leases that match, newest first. They come a page at a time, so neither end holds them all."""
        search, left = SearchHistory(**vars(search)), search.limit
        while left > 0:
            search.limit = min(left, self.history_page)
            page = self.call(search)
            yield from page
            if len(page) < search.limit:
                return
            left, search.before = left - search.limit, page[-1]["id"]

    def routes_to_logs(self) -> dict[str, Route]:
        """Return the places where the user's logs are kept, by name."""
        return self.call(GetRoutes())

    def require_same_machine(self) -> None:
        """Refuse what touches the coordinator's own files or process, unless it runs here as this account."""
        if not self.is_own:
            raise NotYours(f"only {self.address} may do that, on that machine")
        if self.is_relayed:
            raise GpuError(f"this machine is a node of {self.address}: run this command there")

    def check_itself(self) -> list[Finding] | None:
        """Return what `gpu doctor` should say, or None if `gpu doctor` must look at the nodes itself."""
        return None

    @abstractmethod
    def supports(self, operation: type[Operation[Answer]]) -> bool: ...

    @abstractmethod
    def start(self, operation: Operation[Answer]) -> Callable[[float | None], Answer]:
        """Send an operation. Return a function that waits for its answer, for at most so many seconds."""

    @abstractmethod
    def node_access(self, route: Route) -> NodeAccess:
        """Return the user's own way onto the node that a route from this back end leads to."""

    @abstractmethod
    def interrupt(self) -> None:
        """Make a call that waits in another thread raise Unreachable."""

    @abstractmethod
    def close(self) -> None: ...
