"""The real notifier, feed, plan and ledger, under a clock and nodes that the test moves."""

import json
from dataclasses import replace

from gpucoord.client.follow.cluster_state import ClusterState
from gpucoord.common.units import iso
from gpucoord.coordinator.event_recorder import EventRecorder
from gpucoord.coordinator.idle_clocks import IdleClocks
from gpucoord.coordinator.views import lease_view
from gpucoord.coordinator.watch_feed import WatchFeed
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.gate_orders import Change, Report
from gpucoord.model.lease import Outcome, State
from gpucoord.model.snapshot import Snapshot
from gpucoord.notifications.notifier import Notifier
from gpucoord.notifications.outbox_filter import next_for_hook, take_inbox
from gpucoord.scheduler.explain.outlook import Outlook
from gpucoord.scheduler.plan import plan
from tests.support.builders import node, queued


class Desk:
    def __init__(self, db, config):
        self.db, self.config, self.now = db, config, 1e9
        self.nodes, self.posted, self.is_delivering = {"a": node("a", "....")}, [], True
        self._jobs, self.is_chat = {}, False
        self.restart()

    def restart(self):
        self.ledger, self._seen = Ledger(self.db), IdleClocks()
        self._outlook = Outlook(plan(Snapshot((), ()), self.now))
        self.notifier = Notifier(self.ledger, self.config, "root", lambda: self._outlook, lease_view)
        self.feed = WatchFeed(self.ledger)
        self._recorder = EventRecorder(self.ledger, self.commit, self.now)

    def commit(self, changes, now=None):
        if changes:
            self.ledger.commit(changes, self.now, (), self.notifier.rows_for(changes, (), self.now))
            self.notifier.learn(changes)

    def submit(self, runs_for=float("inf"), exit_code=0, **request):
        lease = replace(queued(self.ledger.newest_id + 1, **request), submitted_at=self.now)
        self.commit([Change(self.notifier.in_batch(lease), "submitted")])
        self._jobs[lease.id] = runs_for, exit_code
        self.cycle()
        return lease.id

    def run(self, seconds, step=1):
        for _ in range(int(seconds / step)):
            self.now += step
            self.cycle()
        return self

    def cycle(self):
        leases, nodes = tuple(self.ledger.live.values()), tuple(self.nodes.values())
        self._seen.follow(leases, nodes, self.now)
        reports = {lease.token: self._report(lease) for lease in leases if lease.holding}
        result = plan(Snapshot(nodes, leases, self.config.settings.policy, reports, **vars(self._seen)), self.now)
        self.commit(result.changes)
        self._recorder.follow(result)
        self._outlook = Outlook(result)
        self.feed.observe(result.capacity.snapshot, self.now)
        self.notifier.follow(self.now)
        messages, situation = self.ledger.messages, self.notifier.situation(self.now)
        while self.is_delivering and (
            row := next_for_hook(messages, self.config.settings.hooks[0].destination, situation, self.is_chat)
        ):
            self.posted.append(row.message)
            messages.mark_sent([row], self.now)

    @property
    def events(self):
        return [message.event for message in self.posted]

    def cluster_state(self, you="ann", is_admin=False):
        """What `gpu top` would be sent."""
        about = {"address": "root@head", "problems": [], "contended_since": iso(self._recorder.contention.since)}
        self.cycle()
        about["nodes"] = [node.name for node in self._outlook.plan.capacity.snapshot.nodes]
        self.feed.build(about, self._outlook.plan.capacity.snapshot, self._outlook, lambda lease: None)
        return ClusterState(json.loads(json.dumps(self.feed.parts | {"you": {"name": you, "admin": is_admin}})))

    def inbox(self, owner="ann", on_terminal=True):
        messages = take_inbox(self.ledger.messages, owner, on_terminal, None, self.notifier.situation(self.now))
        return [message.event for message in messages]

    def _report(self, lease):
        runs_for, exit_code = self._jobs[lease.id]
        if lease.state is State.STOPPING:
            outcome = Outcome.PREEMPTED if lease.request.preemptible else Outcome.STOPPED
        elif lease.state is State.RUNNING and self.now >= lease.started_at + runs_for:
            outcome = Outcome.EXITED
        else:
            outcome = Outcome.TIMED_OUT if self.now >= (lease.stop_at or float("inf")) else Outcome.RUNNING
        return Report(lease.token, lease.attempt, outcome, self.now, exit_code if outcome is Outcome.EXITED else None)
