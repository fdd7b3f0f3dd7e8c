"""The figures behind reports. They are kept by the quarter of an hour, because days begin on one in every time zone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from gpucoord.common.strings import printable
from gpucoord.common.units import MINUTE

SLOT_S = 15 * MINUTE
NOBODY, UNKNOWN = "", "(unknown)"
NO_GROUP, NO_PROJECT = "(no group)", "(no project)"


class UsageKey(NamedTuple):
    owner: str  # NOBODY for a GPU that has no lease and no work on it
    node: str
    model: str
    project: str = ""  # empty for a lease that has none, and for work without a lease


@dataclass(slots=True)
class Figures:
    """The two waits are in seconds, and the other times are in GPU-seconds."""

    held: float = 0
    active: float = 0
    idle: float = 0
    unleased: float = 0
    seen: float = 0  # the GPU could be read
    joules: float = 0
    starts: float = 0
    waited: float = 0
    longest_wait: float = 0

    def add(self, other: Self) -> None:
        longest = max(self.longest_wait, other.longest_wait)
        for name in self.__slots__:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.longest_wait = longest


class JobShape(NamedTuple):
    """Leases with the same owner, name and size count as one job when a report suggests a smaller size."""

    owner: str
    name: str
    gpus: int
    share_mib: int  # 0 for whole GPUs
    total_mib: int


class Footprint(NamedTuple):
    seconds: float
    peak_mib: int  # on any one GPU
    gpus_used: int  # at once

    def plus(self, other: "Footprint") -> "Footprint":
        return Footprint(self.seconds + other.seconds, *map(max, self[1:], other[1:]))


class GaveUp(NamedTuple):
    """One person's requests in one project that waited, and ended without having started."""

    requests: int
    longest_s: float


@dataclass(frozen=True)
class PeriodUsage:
    by_key: dict[UsageKey, Figures]
    timeline: dict[int, Figures]  # by slot
    footprints: dict[JobShape, Footprint]
    contended_s: float
    trespasses: int
    covered_s: float  # how much of the period the ledger covers
    gave_up: dict[UsageKey, GaveUp] = field(default_factory=dict)  # These keys have no node and no model.


def project_key(project: str | None) -> str:
    """Return the project as the ledger stores it. A folder's name can have bytes that are not text."""
    return printable(project or "").strip()


def slot_of(moment: float) -> int:
    return math.floor(moment / SLOT_S)


def slices(start: float, end: float) -> Iterator[tuple[int, float]]:
    """Yield each slot that overlaps the time from `start` to `end`, with the overlap in seconds."""
    for slot in range(slot_of(start), math.ceil(end / SLOT_S)) if end > start else ():
        yield slot, min(end, (slot + 1) * SLOT_S) - max(start, slot * SLOT_S)
