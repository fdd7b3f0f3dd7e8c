"""What one lease has used over time. The record has the same size however long the lease runs."""

import math
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

MOST_STEPS, FIRST_STEP_S = 64, 2.0
LEAST_MEASURED_S = 2.0  # A shorter run can fall between two readings, and would seem to have used nothing.


class Measure(StrEnum):
    GPU_UTILIZATION = "gpu_utilization_pct"  # the mean of its GPUs
    GPU_MEMORY = "gpu_memory_mib"  # on its fullest GPU
    CPUS = "cpus"  # this and the next are added up over its nodes
    MEMORY = "memory_mib"


MEMORIES = (Measure.GPU_MEMORY, Measure.MEMORY)


@dataclass(frozen=True)
class UsageSample:
    """What a lease uses at one moment."""

    values: dict[Measure, float]  # An unknown measure is left out.
    used_gpus: frozenset[str] | None = None  # the UUIDs of the GPUs that have its work
    is_starved: bool | None = None  # its GPUs are mostly idle while its CPUs are full


@dataclass(slots=True)
class Stretch:
    """One measure over some time. `seconds` counts only the time in which the measure was known."""

    seconds: float = 0
    mean: float = 0
    peak: float = 0

    def add(self, seconds: float, mean: float, peak: float) -> None:
        if seconds > 0:
            self.seconds += seconds
            self.mean += (mean - self.mean) * seconds / self.seconds
            self.peak = max(self.peak, peak)


@dataclass(slots=True)
class UsageRecord:
    """Each measure is a list of equal steps from `since` on. When the lists are full, the steps become twice as long.

    A lease's record goes on over its restarts. A sweep's record gets the samples of all its members, so its means are
    those of one member, and its peaks are the highest of any.
    """

    since: float
    step_s: float = FIRST_STEP_S
    steps: dict[Measure, list[Stretch]] = field(default_factory=dict)
    measured_s: float = 0
    measured_until: float = 0
    starved: Stretch = field(default_factory=Stretch)  # 100 while it is starved, and otherwise 0
    gpus_used: int | None = None  # the most in any one start
    attempt: int = 0  # the start that `used_gpus` is about
    used_gpus: set[str] = field(default_factory=set)

    @property
    def is_telling(self) -> bool:
        return self.measured_s >= LEAST_MEASURED_S

    def add(self, sample: UsageSample, start: float, end: float) -> None:
        """Count the sample for the time from `start` to `end`."""
        # The clock may have been set back to before the first start.
        first = max(0, start - self.since)
        last = first + end - start
        self._make_room(last)
        for index in range(int(first // self.step_s), math.ceil(last / self.step_s)):
            seconds = min(last, (index + 1) * self.step_s) - max(first, index * self.step_s)
            for measure, value in sample.values.items():
                steps = self.steps.setdefault(measure, [])
                steps.extend(Stretch() for _ in range(index + 1 - len(steps)))
                steps[index].add(seconds, value, value)
        self.measured_s, self.measured_until = self.measured_s + end - start, end
        if sample.is_starved is not None:
            self.starved.add(end - start, 100 * sample.is_starved, 0)

    def note_gpus(self, uuids: frozenset[str], attempt: int) -> None:
        """A later start may have other GPUs, so each start is counted by itself."""
        self.used_gpus = self.used_gpus | uuids if attempt == self.attempt else set(uuids)
        self.attempt, self.gpus_used = attempt, max(self.gpus_used or 0, len(self.used_gpus))

    def whole(self, measure: Measure) -> Stretch | None:
        """Return the mean and the peak, or None if they would mislead."""
        whole = _joined(self.steps.get(measure, []))
        # These two are unknown while other work is on the GPU. What is left may be just the seconds of start-up.
        least_s = self.measured_s / 2 if measure in (Measure.GPU_UTILIZATION, Measure.GPU_MEMORY) else 0
        return whole if whole.seconds > least_s else None

    def series(self, measure: Measure, until: float) -> list[float | None]:
        """Return a value for each step until then. It is the peak for memory, the mean otherwise, and None in a gap."""
        values: list[float | None] = [
            round(step.peak if measure in MEMORIES else step.mean, 2) if step.seconds else None
            for step in self.steps.get(measure, [])
        ]
        # The step that has just begun counts only once it has a sample, so that it does not look like a gap.
        length = max([int((until - self.since) // self.step_s), *map(len, self.steps.values())])
        return values + [None] * (length - len(values))

    def reaching(self, until: float) -> Self:
        """Return a copy whose steps are long enough to reach this moment, however old the last sample is."""
        copy = replace(self, steps=dict(self.steps))
        copy._make_room(until - self.since)
        return copy

    def _make_room(self, length_s: float) -> None:
        while length_s > self.step_s * MOST_STEPS:
            self.step_s *= 2
            for measure, steps in self.steps.items():
                self.steps[measure] = [_joined(steps[at : at + 2]) for at in range(0, len(steps), 2)]


def _joined(stretches: list[Stretch]) -> Stretch:
    seconds = total = peak = 0.0
    for each in stretches:
        seconds += each.seconds
        total += each.seconds * each.mean
        peak = max(peak, each.peak)
    return Stretch(seconds, total / seconds, peak) if seconds else Stretch()
