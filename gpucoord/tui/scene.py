"""What a view is given (a `Scene`, which also applies the filter), and what it returns (a `Page` of rows)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gpucoord.api.cluster import Soonest, WatchedLease, WatchedNode
from gpucoord.api.nodes import GpuView
from gpucoord.client.follow.cluster_state import ClusterState
from gpucoord.common.strings import names_of
from gpucoord.text import describe
from gpucoord.tui.styled_text import Line

MINE = "is:mine"
NO_MATCH = "Nothing matches the filter. Esc clears it."
IDLE_AFTER_S, IDLE_SAMPLES = 30, 6


class Look(NamedTuple):
    mark: str  # so that the state can be recognised without colours
    style: str
    meaning: str | None = None  # for the help


LOOKS = {
    "free": Look("○", "green", "nothing runs on it"),
    "leased": Look("●", "blue", "held, and in use"),
    "idle": Look("◐", "yellow", "held, but unused for 30 s"),
    "unleased": Look("◇", "magenta", "in use with no lease"),
    "trespass": Look("!", "bold red", "used by the wrong person"),
    "unhealthy": Look("×", "bold reverse red", "faulty, so takes no work"),
    "drained": Look("-", "dim", "taken out by an admin"),
    "unknown": Look("?", "dim"),
    "stale": Look("?", "dim italic", "no fresh reading"),
}


class Target(NamedTuple):
    node: str | None = None
    gpu: int | None = None
    lease: str | None = None


class Row(NamedTuple):
    key: str  # the selection stays on the row with the same key after an update
    draw: Callable[[int], Line]  # takes the width, and is called only while the row is visible
    target: Target = Target()


class Page(NamedTuple):
    heading: Callable[[int], list[Line]]  # stays in place as the rows scroll
    rows: Sequence[Row]
    if_empty: str = NO_MATCH


@dataclass(frozen=True)
class Scene:
    cluster: ClusterState
    filter: str = ""
    is_away: bool = False  # the coordinator cannot be reached, so the state above is out of date
    soonest: list[Soonest] = field(default_factory=list)
    span_s: float = 0  # of the timeline

    def state_of(self, node: WatchedNode, gpu: GpuView) -> str:
        if self.is_away or node["state"] not in ("up", "drained"):
            return "stale"
        holder = self.cluster.holder(gpu)
        if gpu["state"] != "leased" or holder is None:
            return gpu["state"]
        if any(each["kind"] == "trespass" for each in describe.incidents_at(holder, node["name"], gpu["index"])):
            return "trespass"
        recent = [*self.cluster.trend(node["name"], gpu["index"])[-IDLE_SAMPLES:], gpu["utilization_pct"]]
        is_unused = gpu["utilization_pct"] == 0 or not gpu["processes"]
        is_still = is_unused and len(recent) > IDLE_SAMPLES and not any(recent)
        return "idle" if is_still and (describe.held_s(holder) or 0) >= IDLE_AFTER_S else "leased"

    def gpus_of(self, node: WatchedNode) -> list[GpuView]:
        """Return the GPUs that match the filter. A shared GPU is listed once for each of its leases."""
        gpus: list[GpuView] = []
        for gpu in node["gpus"]:
            gpus += [{**gpu, "leases": [each]} for each in gpu["leases"]] if gpu["leases"] else [gpu]
        return [gpu for gpu in gpus if not self.filter or self._shows_gpu(node, gpu)]

    def shows_lease(self, lease: WatchedLease) -> bool:
        if not self.filter:
            return True
        expected = (self._node_of[each] for each in lease.get("expected_gpus", ()) if each in self._node_of)
        nodes = describe.nodes(lease) or expected
        return self.shows([describe.owner(lease)], nodes, _words_of(lease))

    def shows(self, people: Sequence[str], nodes: Iterable[str], words: Iterable[object] = ()) -> bool:
        """Return whether every word of the filter matches. `user:` and `node:` need a whole name, other words don't."""
        names = {
            "user": {name for each in people for name in names_of(each.lower())},
            "node": {each.lower() for each in nodes},
        }
        text = " ".join([*names["user"], *names["node"], *(str(word).lower() for word in words if word)])
        names["is"] = {"mine"} if self.cluster.you["name"] in people else set()

        def matches(term: str) -> bool:
            kind, colon, name = term.partition(":")
            if colon and kind in names:
                return not name or name in names[kind]
            return term in text

        return all(map(matches, self.filter.lower().split()))

    def _shows_gpu(self, node: WatchedNode, gpu: GpuView) -> bool:
        holder, processes = self.cluster.holder(gpu), gpu["processes"]
        people = [describe.owner(holder)] if holder else []
        # On a shared account, everybody's leased processes have the same login.
        people += [each["user"] for each in (holder["incidents"] if holder else processes) if each["user"]]
        words = [f"{node['name']}:{gpu['index']}", gpu["name"], self.state_of(node, gpu)]
        words += [*map(describe.process_title, processes), *(_words_of(holder) if holder else ())]
        return self.shows(people, [node["name"]], words)

    @cached_property
    def _node_of(self) -> dict[str, str]:
        return {gpu["uuid"]: node["name"] for node in self.cluster.nodes for gpu in node["gpus"] if gpu["uuid"]}


def _words_of(lease: WatchedLease) -> list[object]:
    return [f"#{lease['id']}", describe.title(lease), lease["note"]]
