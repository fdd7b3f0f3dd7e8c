"""A sweep's members: their numbers, written as in `0-99` or `1,5,10-20:2`, and their states."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from gpucoord.common import exit_codes
from gpucoord.common.errors import BadRequest
from gpucoord.common.strings import excerpt

MOST_MEMBERS = 20_000
SWEEP = 3  # The queue treats this many similar requests as a sweep, if they have a name.
FAILURES = ("failed", "lost", "expired")


def ranges(text: str) -> list[range]:
    found = []
    for part in text.split(","):
        match = re.fullmatch(r" *([0-9]{1,9})(?:-([0-9]{1,15})(?::([1-9][0-9]{0,8}))?)? *", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise BadRequest(
                f"--array {excerpt(text)!r} is not a list of indexes: write it like 0-99, 0-99%8 or 1,3,8-20:2"
            )
        found.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    check_size(sum(map(len, found)))
    return found


def for_nodes(text: str) -> list[list[int]]:
    """Return the ranges as a job file has them."""
    return [[each.start, each.stop, each.step] for each in ranges(text)]


def check_size(size: int) -> None:
    if size > MOST_MEMBERS:
        raise BadRequest(f"a sweep may have {MOST_MEMBERS:,} members, and this has {size:,}: give each more to do")


@lru_cache(maxsize=32)
def numbers(text: str) -> tuple[int, ...]:
    found = tuple(number for each in ranges(text) for number in each)
    if len(set(found)) < len(found):
        raise BadRequest(f"--array names index {Counter(found).most_common(1)[0][0]} twice: name each once")
    return found


def spell(members: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(members):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)


class Tally:
    """The states of a sweep's members. A member has a state, and a lease, only once its turn is near."""

    def __init__(self, members: str) -> None:
        self.numbers = numbers(members)
        self.states: dict[int, str] = {}
        self.counts: Counter[str] = Counter()
        self.causes: dict[int, str] = {}  # of the members that have failed
        self.started_at: float | None = None
        self.exit_code: int | None = None  # from the first member that failed with one
        self._made_so_far = 0

    @property
    def unmade(self) -> int:
        return len(self.numbers) - len(self.states)

    @property
    def have_all_started(self) -> bool:
        return not (self.unmade or self.counts["queued"])

    @property
    def failed(self) -> int:
        return sum(self.counts[state] for state in FAILURES)

    def note(self, number: int, state: str, started_at: float | None, exit_code: int | None, cause: str | None) -> None:
        if number in self.states:
            self.counts[self.states[number]] -= 1
        self.states[number] = state
        self.counts[state] += 1
        self.started_at = self.started_at or started_at
        if cause:
            self.causes[number] = cause
        if state in FAILURES and exit_code is not None:
            self.exit_code = self.exit_code or exit_codes.exit_code(state, exit_code)

    def next_numbers(self, most: int) -> list[int]:
        while self._made_so_far < len(self.numbers) and self.numbers[self._made_so_far] in self.states:
            self._made_so_far += 1
        ahead = self.numbers[self._made_so_far : self._made_so_far + max(0, most)]
        return [number for number in ahead if number not in self.states]
