"""What must hold, judged by what really happens on the nodes and what is really on the disk."""

from gpucoord.model.lease import ENDED
from tests.simulation import grant_rules
from tests.simulation.node import CPUS, RAM_MIB

NEWS = """SELECT events.id, kind, at, token, attempt, leases.id, state FROM events JOIN leases ON leases.id = lease_id
    WHERE events.id > ? ORDER BY events.id"""
JOBS = """SELECT leases.token, coalesce(parent.token, leases.token), leases.state, leases.exit_code, leases.reason,
    leases.attempt    FROM leases LEFT JOIN leases AS parent ON parent.id = leases.sweep"""


class Promises:
    def __init__(self, world):
        self._world, self._seen = world, 0
        self.may_lose, self.forced = set(), set()  # tokens
        self._warned_at, self._tokens, self._left_booking, self._called_off = {}, {}, set(), set()

    def check_answer(self, machine, answer):
        label = answer["lease"]["id"]
        assert self._tokens.setdefault(label, answer["token"]) == answer["token"], f"the id {label} is given twice"

    def note_release(self, job):
        """A release has been acknowledged."""
        self._called_off.add(job.token)

    def runs(self, token=None):
        found = ((node, run) for node in self._world.nodes.values() for run in node.runs.values())
        return [(node, run) for node, run in found if run.began_at is not None and token in (None, run.token)]

    def note_reboot(self, node):
        """It is proof for every lease there, also one whose end the ledger had yet to hear of."""
        query = "SELECT token FROM leases JOIN lease_gpus ON lease_id = id WHERE held AND lease_gpus.node = ?"
        self.may_lose.update(token for (token,) in self._world.disk.execute(query, [node]))

    def check_ledger(self):
        """After every commit."""
        for self._seen, kind, at, token, attempt, number, state in self._world.disk.execute(NEWS, [self._seen]):  # noqa: B020
            self._world.note(f"ledger: {token[:6]}.{attempt} (lease {number}) {kind}")
            if kind == "granted":
                self._check_grant(number, at)
            elif kind == "left_booking":
                booking = self._world.jobs[self._submitted_as(number)].request.booking
                assert booking not in grant_rules.open_bookings(self._world, at), f"lease {number} loses its booking"
                self._left_booking.add(number)
            elif kind == "overtime_warning":
                self._warned_at[token] = at
            elif kind in (*ENDED, "requeued", "restarted") and not self._is_forced(number):
                assert all(run.ending for _, run in self.runs(token)), f"lease {number} is {state}, and its job runs on"
                assert kind != "lost" or self._may_be_lost(token), f"lease {number} is lost without proof"

    def _check_grant(self, number, at):
        job = self._world.jobs[self._submitted_as(number)]
        assert job.token not in self._called_off, f"lease {number} is granted after its release"
        grant = grant_rules.Grant(self._world, number, job, at)
        grant.check_gpus()
        grant.check_ram(self.forced)
        grant.check_bookings(self._left_booking)
        grant.check_maintenance()

    def check_start(self, node, run):
        self._world.note(f"{node.name}: {run.token[:6]}.{run.attempt} begins on {run.uuids}")
        request = run.job.request
        self.check_room(node, run)
        for _, other in self.runs(run.token):
            if other.attempt != run.attempt and run.job.token not in self.forced:
                may_repeat = request.preemptible or request.restart or other.attempt in self._requeues(run.token)
                assert may_repeat, f"{run.token[:6]} runs twice"
                assert other.ending, f"{run.token[:6]} runs beside itself"
        if request.requeue:
            earlier = [attempt for attempt in self._requeues(run.token) if attempt < run.attempt]
            assert run.restarts == len(earlier), f"{run.token[:6]} has a wrong SLURM_RESTART_COUNT"

    def _requeues(self, token):
        """The attempts that ended as requeued on the node with the script."""
        runs = (run for node in self._world.nodes.values() for run in node.runs.values())
        scripts = (run for run in runs if run.token == token and run.ending and not run.rank)
        return [run.attempt for run in scripts if run.ending["outcome"] == "requeued"]

    def check_room(self, node, run):
        """The run has what it asked for, and it fits beside those that still run on its node."""
        needs = run.job.request.needs
        given, asked = (
            (len(run.uuids), len(set(run.cpus)), run.memory_mib),
            (needs.gpus, needs.cpus or 0, needs.memory_mib),
        )
        assert given == asked, f"{run.token[:6]} asked for {asked} and got {given}"
        others = [other for there, other in self.runs() if there is node and not other.ending]
        others = [other for other in others if not self.forced & {run.job.token, other.job.token}]
        for other in others:
            is_sharing = needs.share_mib and other.job.request.needs.share_mib
            assert is_sharing or set(run.uuids).isdisjoint(other.uuids), f"two jobs have {run.uuids}"
            assert set(run.cpus).isdisjoint(other.cpus), f"two jobs have the CPUs {run.cpus}"
        everybody = [run, *others]
        assert sum(each.memory_mib or 0 for each in everybody) <= RAM_MIB * 0.95, "more RAM is leased than there is"
        without_gpus = [each for each in everybody if not each.uuids]
        assert sum(len(each.cpus) or 1 for each in without_gpus) <= CPUS / 2, "-g 0 has over half of the CPUs"
        assert sum(each.memory_mib or 0 for each in without_gpus) <= RAM_MIB / 2, "-g 0 has over half of the RAM"

    def check_stop(self, run):
        world, job = self._world, run.job
        if run.stop == "timed_out":
            has_jumped = any(at > job.submitted_at for at, _ in world.clock.jumps)
            assert job.request.strict and (has_jumped or world.clock.now >= job.submitted_at + job.request.time_s)
            return
        has_grounds = job.is_released or job.request.preemptible or run.token in self._warned_at
        has_grounds |= run.stop == "requeued" and job.is_requeued_by_owner
        has_lost_a_rank = any(other.ending for _, other in world.ranks_of(run))
        flees = job.request.restart and world.has_had_failed_gpus
        assert has_grounds or has_lost_a_rank or flees, f"{run.token[:6]} is stopped by surprise"

    def check_outcome(self):
        """Once all is quiet: what was acknowledged is on record, and the record is what happened."""
        world, rows = self._world, self._world.disk.execute(JOBS).fetchall()
        assert {token for token, job in world.jobs.items() if job.is_acknowledged} <= {row[0] for row in rows}
        left = [token for node in world.nodes.values() for token in node.job_files if world.jobs[token].is_acknowledged]
        assert not left, "job files are left, with their secrets"
        for token, submitted_as, state, exit_code, reason, attempt in rows:
            job, runs = world.jobs[submitted_as], [run for _, run in self.runs(token)]
            if job.request.members and token == submitted_as:
                members = [row for row in rows if row[1] == token != row[0]]
                assert job.is_released or job.request.after or len(members) == job.size, "a sweep lacks members"
            elif attempt in self._requeues(token):
                is_excused = job.is_released or token in self._warned_at
                assert is_excused, f"{token[:6]} was requeued, and is {state} without running again: {reason}"
            elif state == "completed":
                assert runs and job.exit_code == exit_code == 0, f"{token[:6]} completed, and did not"
            elif job.request.booking and state == "expired":
                assert token in self._warned_at, f"{token[:6]} is stopped after its booking, with no warning"
            elif not (job.is_released or self._may_be_lost(token) or job.request.after or job.request.time_s):
                assert (state, exit_code) == ("failed", job.exit_code) and runs, f"{token[:6]} is {state}: {reason}"

    def _may_be_lost(self, token):
        return token in self.may_lose or self._world.has_had_failed_gpus

    def _is_forced(self, number):
        return self._submitted_as(number) in self.forced

    def _submitted_as(self, number):
        query = "SELECT token FROM leases WHERE id = (SELECT coalesce(sweep, id) FROM leases WHERE id = ?)"
        return self._world.disk.execute(query, [number]).fetchone()[0]
