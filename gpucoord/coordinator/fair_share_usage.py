"""Keeping each person's past use up to date for the fair share, also for work that has no lease."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence

from gpucoord.common.errors import GpuError
from gpucoord.common.units import MINUTE
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.gate_orders import Change
from gpucoord.model.lease import Lease, State
from gpucoord.model.request import Kind
from gpucoord.model.use.past_use import History, Span

HALF_LIVES_LOADED = 10  # Older use counts for less than a thousandth.
LEASES_LOADED = 2000
SAVE_EVERY_S = 5 * MINUTE
LONGEST_STEP_S = 1 * MINUTE  # A longer step means that the clock has jumped, or that nothing was seen meanwhile.


class FairShareUsage:
    def __init__(self, ledger: Ledger, now: float) -> None:
        self._ledger = ledger
        self.history = History()
        self._is_loaded = False
        self._metered_at = self._saved_at = now
        self._unsaved: dict[str, float] = {}  # GPU-seconds by owner

    def load(self, half_life: float, now: float) -> None:
        """Read the past use from the ledger, unless it has been read already for this half-life."""
        if not self._is_loaded or self.history.half_life != half_life:
            self.save(now)
            self.history, self._is_loaded = History(half_life), True
            ended = reversed(list(self._ledger.history(LEASES_LOADED)))
            self.learn(self._ledger.usage(now - HALF_LIVES_LOADED * half_life), ended)

    def spans_ended_by(self, changes: Sequence[Change], now: float) -> list[Span]:
        """Return the use that these changes end. A start that never reached its node costs nothing."""
        spans = []
        for after in {change.lease.id: change.lease for change in changes}.values():
            if not (before := self._ledger.live.get(after.id)) or not before.holding:
                continue
            is_over = not after.holding and (after.ended or before.state is not State.STARTING)
            if is_over or (after.holding and after.counted_from != before.counted_from):
                spans += self._ledger.spans(before, after.ended_at or now)
        return spans

    def learn(self, spans: Iterable[Span], leases: Iterable[Lease]) -> None:
        for span in spans:
            self.history.charge(span)
        for lease in leases:
            if lease.ended_at and lease.started_at and _ran_its_course(lease):
                self.history.add_run(lease, lease.ended_at - lease.started_at)

    def meter(self, by_hand: Counter[str], now: float) -> None:
        step, self._metered_at = min(max(0, now - self._metered_at), LONGEST_STEP_S), now
        self.learn([Span(owner, gpus, now - step, now) for owner, gpus in by_hand.items()], ())
        for owner, gpus in by_hand.items():
            self._unsaved[owner] = self._unsaved.get(owner, 0) + gpus * step
        if abs(now - self._saved_at) >= SAVE_EVERY_S:
            self.save(now)

    def save(self, now: float) -> None:
        length = max(1.0, now - self._saved_at)
        spans = [Span(owner, seconds / length, now - length, now) for owner, seconds in self._unsaved.items()]
        with contextlib.suppress(GpuError):  # The next cycle tries again.
            if spans:
                self._ledger.commit((), now, spans)
            self._unsaved, self._saved_at = {}, now


def _ran_its_course(lease: Lease) -> bool:
    """A job that crashed or was released says nothing of how long the next one will take."""
    if lease.request.kind is Kind.JOB:
        return lease.state in (State.COMPLETED, State.EXPIRED)
    return lease.state not in (State.FAILED, State.LOST)
