"""Writing to the ledger what a plan finds but does not act on: warnings to owners, and times of contention."""

from dataclasses import replace

from gpucoord.ledger.ledger import Ledger
from gpucoord.lifecycle import steps
from gpucoord.model.gate_orders import Commit
from gpucoord.model.snapshot import NodeState
from gpucoord.notifications.rules.lease_warnings import MAINTENANCE, find_warnings
from gpucoord.scheduler.contention import Contention
from gpucoord.scheduler.plan import Plan

BEGAN, ENDED = "contention_began", "contention_ended"


class EventRecorder:
    def __init__(self, ledger: Ledger, commit: Commit, now: float) -> None:
        self._ledger, self._commit = ledger, commit
        self._given: set[tuple[int, str]] = set()  # the warnings that still apply and have been given
        last = ledger.events(None, [BEGAN, ENDED])[-1:]
        self.contention = Contention(last[0]["at"], now) if last and last[0]["kind"] == BEGAN else Contention()

    def follow(self, plan: Plan) -> None:
        self._follow_contention(plan)
        current = {(each.lease.id, each.text): each for each in find_warnings(plan)}
        for lease_id, text in sorted(current.keys() - self._given):
            warning, lease = current[lease_id, text], self._ledger.live.get(lease_id)
            kind = warning.kind
            # The ledger is asked too, so that a restart of the coordinator repeats no warning.
            given = self._ledger.events(lease_id, [kind])
            if kind == MAINTENANCE:  # It may have been called off, and planned again for the same time.
                given = given[-1:]
            if lease and (lease.holding or kind == MAINTENANCE) and all(each["detail"] != text for each in given):
                change = replace(
                    steps.give_notice(lease, kind, text, warning.other), detail_for_other=warning.text_for_other
                )
                self._commit([replace(change, orders=()) if warning.is_in_session else change], plan.capacity.now)
        self._given = set(current)

    def _follow_contention(self, plan: Plan) -> None:
        was_on, now = self.contention.since is not None, plan.capacity.now
        cannot_tell = any(node.state is NodeState.CONNECTING for node in plan.capacity.snapshot.nodes)
        contention = self.contention.after(plan.is_contended or (was_on and cannot_tell), now)
        if was_on != (contention.since is not None):
            self._ledger.log_event(None, ENDED if was_on else BEGAN, None, now)
        self.contention = contention
