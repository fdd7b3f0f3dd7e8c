"""A story in which people take over at any moment, while the earlier coordinators are dead, cut off, or quite well."""

import asyncio
import gzip
import sqlite3
import time

from gpucoord.ledger import custody, row_feed
from tests.simulation import world as one_coordinator
from tests.simulation.clock import after
from tests.simulation.process import Machine
from tests.simulation.promises import Promises
from tests.simulation.world import World


class PromisesOfNodes(Promises):
    """No ledger has the whole truth now. A job that two coordinators have in their queues may also run twice."""

    def check_ledger(self):
        pass

    def check_answer(self, machine, answer):
        """Two take-overs from one ledger that know nothing of each other may give out the same ids."""
        label = answer["lease"]["id"]
        for other, token in self._tokens.setdefault(label, []):
            is_related = other is machine or other in machine.earlier or machine in other.earlier
            assert token == answer["token"] or not is_related, f"the id {label} is given twice"
        self._tokens[label].append((machine, answer["token"]))

    def check_stop(self, run):
        """A take-over stops no job. Which coordinator has warned of what is unknown, so any limit is a reason."""
        job, request = run.job, run.job.request
        has_limit = request.time_s or request.booking or request.preemptible
        may_have_failed = request.rendezvous or (request.restart and self._world.has_had_failed_gpus)
        is_asked_for = job.is_released or job.is_requeued_by_owner
        assert has_limit or may_have_failed or is_asked_for, f"{run.token[:6]} is stopped by surprise"

    def check_start(self, node, run):
        self._world.note(f"{node.name}: {run.token[:6]}.{run.attempt} begins on {run.uuids}")
        self.check_room(node, run)

    def check_outcome(self):
        *earlier, last = self._world.machines
        assert not last.process.running.done(), "the last coordinator has ended"
        assert last.process.coordinator.ledger.copied_at is None, "the last coordinator still looks for lost work"
        for machine in earlier:
            assert machine.process.is_dead or machine.process.running.done(), f"{machine.name} still coordinates"


class WorldOfTakeOvers(World):
    COPIES = 2

    def __init__(self, seed, folder):
        super().__init__(seed, folder)
        self.promises = PromisesOfNodes(self)

    def process_for_client(self):
        """Clients reach whichever coordinator holds their node."""
        return self.random.choice([self.machines[-1], self.random.choice(self.machines)]).process

    def choose_faults(self):
        usual = [fault for fault in one_coordinator.FAULTS if fault is not one_coordinator.jump_clock]
        return [take_over, take_over, split_network, *self.random.sample(usual, self.random.randint(0, 3))]

    async def _calm(self, people):
        await asyncio.sleep(20)  # Each split heals, and each machine that comes back has done so.
        await super()._calm(people)
        await asyncio.sleep(10)


def split_network(world, node):
    machine, until = world.random.choice(world.machines), world.clock.now + world.random.uniform(1, 12)
    _cut_off(machine, node, until)


def take_over(world, node):
    """This asks no other node for a newer copy or a later term, as if none could be reached."""
    if not node.label:
        return
    disk, now = sqlite3.connect(":memory:", isolation_level=None), time.time()
    rows = gzip.decompress(node.copies[node.label["name"]][: node.label["size"]])
    row_feed.rebuild(rows.splitlines(), disk)
    disk.execute("PRAGMA foreign_keys = ON")
    custody.mark_as_copy(disk, node.label["at"], lost_since=node.label["at"])
    name = f"spare{len(world.machines)}"
    old, source = world.machines[-1], next(each for each in world.machines if each.term == node.label["term"])
    new = Machine(world, name, disk, max(int(now), old.term + 1), (*source.earlier, source))
    custody.begin_term(disk, new.term, name, None, now)
    if world.random.random() < 0.5:
        if not old.process.is_dead:
            old.process.kill(comes_back=False)
            after(world.random.uniform(0, 10), old.start_coordinator)
    else:
        for each in world.nodes.values():
            _cut_off(world.random.choice([old, new]), each, world.clock.now + world.random.uniform(0, 12))
    world.machines.append(new)
    new.start_coordinator()


def _cut_off(machine, node, until):
    machine.cut_off_until[node.name] = until
    for link in [link for link in node.links if link.machine is machine]:
        link.cut()
