"""One seed's story: people submit jobs through a storm of faults, the storm ends, and everything must finish."""

import asyncio
import contextlib
import gc
import logging
import math
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from unittest.mock import patch

from gpucoord.api import operations as ops
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.config.live import LiveConfig
from gpucoord.model.request import Request
from gpucoord.model.sweep import numbers
from tests.simulation import deadline_week
from tests.simulation.clock import Clock
from tests.simulation.network import Network
from tests.simulation.node import RAM_MIB, Node
from tests.simulation.process import Machine, blank_disk, make_task
from tests.simulation.promises import Promises
from tests.support.builders import asking

STORM_S, CALM_S = 12, 400
POLICY = '[policy]\nkill_after = "1s"\ngrace = "1s"\nrestart_after = "1s"\nrestart_limit = 2\n'
BATCH = {"is_batch": True, "requeue": True}
ASKS = [
    *[{}] * 4,
    {"gpus": 2},
    {"preemptible": True},
    {"restart": True},
    {"time_s": 1},
    {"time_s": 2, "strict": True},
    {"share_mib": 30_000},
    {"members": "0-2"},
    {"node_count": 2, "rendezvous": True},
    {"node_count": 2, "rendezvous": True, "restart": True},
]
ASKS_FOR_CPUS_AND_RAM = [
    {},
    {"cpus": 3},
    {"cpus": 5, "preemptible": True},
    {"cpus": 4, "memory_mib": 9000},
    {"memory_mib": 8000, "members": "0-2"},
    {"memory_mib": 7000, "time_s": 1},
    {"cpus": 3, "node_count": 2, "rendezvous": True},
    {"gpus": 0, "members": "0-4"},
    {"gpus": 0, "cpus": 3, "members": "0-2"},
    {"gpus": 0, "cpus": 2, "memory_mib": 5000, "restart": True},
    {"gpus": 0, "memory_mib": 4000, "preemptible": True, "members": "0-2"},
    {"gpus": 0, "cpus": 2, "node_count": 2, "rendezvous": True},
]
ASKS_OF_BATCH_JOBS = [
    {},
    BATCH,
    BATCH | {"time_s": 2, "strict": True},
    BATCH | {"time_s": 1},
    BATCH | {"preemptible": True},
    BATCH | {"gpus": 0, "cpus": 2},
    BATCH | {"members": "0-1"},
    *[BATCH | {"node_count": 2, "rendezvous": True}] * 2,
]
ALL_ASKS = ASKS + ASKS_FOR_CPUS_AND_RAM + ASKS_OF_BATCH_JOBS
THEMES = 12  # Seeds that are this far apart ask for the same kinds of job, and all or none of them have a booking.


@dataclass
class Job:
    token: str
    login: str
    request: Request
    seconds: float
    exit_code: int
    submitted_at: float
    is_acknowledged: bool = False
    is_released: bool = False
    ram_mib: int = 0  # what it really uses
    own_requeues: int = 0  # how often it runs `scontrol requeue`
    is_requeued_by_owner: bool = False

    @property
    def size(self):
        return len(numbers(self.request.members))

    @property
    def may_restart(self):
        return self.request.restart

    def gives_up_claim(self, ending, rank):
        has_crashed = ending["outcome"] == "lost" or (ending["outcome"] == "exited" and ending["exit_code"])
        may_follow_peer = self.request.rendezvous and (rank or not self.request.is_batch)
        is_cut_short = ending["outcome"] in ("preempted", "requeued") or may_follow_peer
        return self.request.may_start_again and (is_cut_short or (self.request.restart and has_crashed))


class BrokenPromise(AssertionError):
    pass


class World(logging.Handler):
    COPIES = 0
    ASKS_IN_TURN = (ASKS, ASKS_FOR_CPUS_AND_RAM, ASKS_OF_BATCH_JOBS, ALL_ASKS)

    def __init__(self, seed, folder):
        super().__init__(logging.WARNING)
        self.seed, self.random, self.clock, self.story = seed, Random(seed), Clock(), []
        self.nodes = {f"n{n}": Node(self, f"n{n}", self.random.randint(2, 3)) for n in range(self.random.randint(2, 3))}
        Path(folder, "config.toml").write_text(
            f"[coordinator]\ncopies = {self.COPIES}\n{POLICY}" + "".join(f"[nodes.{name}]\n" for name in self.nodes)
        )
        self.config, self.machines = LiveConfig(Path(folder, "config.toml")), [Machine(self, "head", blank_disk())]
        self.disk.execute("INSERT INTO members VALUES ('bob')")
        self.disk.executemany("INSERT INTO logins VALUES ('bob', ?, 'bob', NULL, NULL)", zip(self.nodes))
        self.promises, self.jobs, self.faults = Promises(self), {}, Counter()
        self.is_stormy, self.has_had_failed_gpus, self.disk_full_until = True, False, 0
        self.longest_life = self.random.choice([200, 800, 10**6])  # in steps
        self._asks = self.ASKS_IN_TURN[seed % len(self.ASKS_IN_TURN)]
        self._failure = None

    def ranks_of(self, run):
        """The other runs of the same start, with their nodes."""
        found = ((node, node.runs.get((run.token, run.attempt))) for node in self.nodes.values())
        return [(node, other) for node, other in found if other and other is not run]

    def note(self, text):
        self.story.append(f"{self.clock.now:9.3f} {text}")

    def strikes(self, chance):
        return self.is_stormy and self.random.random() < chance

    def emit(self, record):
        """The coordinator logs what it survives, a broken promise included."""
        if record.exc_info:
            self.fail(record.exc_info[1])

    def fail(self, error):
        if error and not self._failure:
            self._failure = error
            self.note(f"FAILED: {error!r}")

    @property
    def disk(self):
        return self.machines[-1].disk

    @property
    def process(self):
        return self.machines[-1].process

    def process_for_client(self):
        return self.process

    def choose_faults(self):
        return self.random.sample(FAULTS, self.random.randint(1, len(FAULTS)))  # a few kinds at a time go deeper

    async def play(self):
        loop = asyncio.get_running_loop()
        loop.set_task_factory(make_task)
        loop.set_exception_handler(lambda _, report: self.fail(report.get("exception")))
        self.machines[0].start_coordinator()
        try:
            people = [asyncio.create_task(self._submit()) for _ in range(self.random.randint(4, 9))]
            if self.seed % 3 == 2:
                admin = Job("admin", "keeper", None, 0, 0, 0)
                people += map(asyncio.create_task, (deadline_week.book(self), deadline_week.maintain(self, admin)))
            await self._storm()
            await self._calm(people)
            self.promises.check_outcome()
        finally:
            for machine in self.machines:
                machine.process.kill(comes_back=False)

    async def _storm(self):
        faults = self.choose_faults()
        pause = self.random.choice([1, 2, 5])
        while self.clock.now < STORM_S:
            await asyncio.sleep(self.random.uniform(0, pause))
            fault, node = self.random.choice(faults), self.random.choice(list(self.nodes.values()))
            self.note(f"{fault.__name__} ({node.name})")
            self.faults[fault.__name__] += 1
            fault(self, node)
        self.is_stormy = False
        self.note("the storm is over")
        for node in self.nodes.values():
            if node.failed_at:
                node.reboot()

    async def _calm(self, people):
        unfinished = "SELECT id, state FROM leases WHERE ended_at IS NULL"
        while not self._failure:
            left = self.disk.execute(unfinished).fetchall(), self.process.coordinator.ledger.outbox
            # A coordinator that was killed just after a commit does not have those orders in its memory.
            if not (any(left) or self.process.is_dead) and all(person.done() for person in people):
                await asyncio.gather(*people)
                return
            self._skip_to_far_booking()
            assert self.clock.now < STORM_S + CALM_S, f"these never finished: {left}"
            await asyncio.sleep(0.5)
        raise self._failure

    def _skip_to_far_booking(self):
        """A booking rightly waits for its time of day, which is hours away if the clock has been set back."""
        if self.clock.now > STORM_S + CALM_S / 2:
            starts = [each.request.start_at or 0 for each in self.process.coordinator.ledger.live.values()]
            if (ahead := max(starts, default=0) - self.clock.wall()) > 1:
                self.clock.jump(ahead)

    async def _submit(self):
        random = self.random
        await asyncio.sleep(random.uniform(0, STORM_S * 0.7))
        request, staging = asking(files_on=tuple(self.nodes), **random.choice(self._asks))
        earlier = self.disk.execute("SELECT id FROM leases WHERE sweep IS NULL").fetchall()
        if earlier and random.random() < 0.1:
            request = replace(request, after=(str(random.choice(earlier)[0]),))
        token, login = f"{random.getrandbits(128):032x}", random.choice(["keeper", "bob"])
        job = Job(token, login, request, random.uniform(0.05, 4), random.choice([0, 0, 0, 3]), self.clock.now)
        job.ram_mib = random.choice([100, 100, request.needs.memory_mib or 100, 8000])
        job.own_requeues = random.choice([0, 0, 1, 2]) if request.requeue else 0
        self.jobs[token] = job
        for node in self.nodes.values():
            node.job_files[token] = job
        answer = await self.insist(job, ops.Submit(token=token, request=request, staging=staging))
        job.is_acknowledged = bool(answer)
        if answer and request.requeue and random.random() < 0.5:
            await asyncio.sleep(random.uniform(0, 2))
            job.is_requeued_by_owner = True
            with contextlib.suppress(GpuError):  # It is refused unless the job runs.
                await self._call(job, ops.Requeue(lease=answer["lease"]["id"]))
        if answer and random.random() < (0.4 if request.requeue else 0.2):
            await asyncio.sleep(random.uniform(0, 3))
            job.is_released, force = True, random.random() < 0.2
            self.promises.forced.update([token] * force)
            if await self.insist(job, ops.Release(lease=answer["lease"]["id"], force=force)):
                self.promises.note_release(job)

    async def submit(self, login, request, staging):
        """Submit exactly this request. Return its job, and the answer."""
        token = f"{self.random.getrandbits(128):032x}"
        job = self.jobs[token] = Job(token, login, request, self.random.uniform(0.05, 4), 0, self.clock.now)
        for name in staging.files_on:
            self.nodes[name].job_files[token] = job
        answer = await self.insist(job, ops.Submit(token=token, request=request, staging=staging))
        job.is_acknowledged = bool(answer)
        return job, answer

    async def _call(self, job, operation):
        process = self.process_for_client()
        account = process.coordinator.team.owner if job.login == "keeper" else job.login
        self.note(f"{job.login}: {operation.wire_name} {job.token[:6]}")
        answer = await process.call(account, operation)
        if isinstance(operation, ops.Submit):
            self.promises.check_answer(process.machine, answer)
        return answer

    async def insist(self, job, operation):
        """Until an answer gets through. None if it is a refusal."""
        while True:
            try:
                answer = await self._call(job, operation)
                if not self.strikes(0.1):
                    return answer
            except BadRequest:
                return None
            except GpuError:
                pass
            await asyncio.sleep(self.random.uniform(0.2, 1))


def kill_coordinator(world, node):
    world.process.kill()


def cut_link(world, node):
    if node.links:
        world.random.choice(node.links).cut()


def cut_off(world, node):
    node.cut_off(world.random.uniform(0, 5))


def reboot(world, node):
    node.reboot()


def kill_supervisor(world, node):
    if live := [run for run in node.runs.values() if run.has_supervisor and not run.ending]:
        node.lose(world.random.choice(live), "its supervisor was killed")


def wedge_driver(world, node):
    node.wedged_until = world.clock.now + world.random.uniform(0.5, 6)


def fail_gpu(world, node):
    world.has_had_failed_gpus = True
    node.failed_at.setdefault(world.random.choice(node.uuids), world.clock.now)


def work_by_hand(world, node):
    node.work_by_hand(world.random.sample(node.uuids, 2), world.random.uniform(0.5, 6))


def use_ram_by_hand(world, node):
    node.work_by_hand([], world.random.uniform(2, 8), ram_mib=int(RAM_MIB * world.random.uniform(0.4, 0.9)))


def fill_disk(world, node):
    world.disk_full_until = world.clock.now + world.random.uniform(0.1, 3)


def jump_clock(world, node):
    world.clock.jump(world.random.choice([-1, 1]) * math.exp(world.random.uniform(0, 12)))


FAULTS = [
    *(kill_coordinator, cut_link, cut_off, reboot, kill_supervisor),
    *(wedge_driver, fail_gpu, work_by_hand, use_ram_by_hand, fill_disk, jump_clock),
]


def simulate(seed, kind=World):
    """Returns the world at its end. A failure carries the whole story."""
    with contextlib.ExitStack() as stack:
        world = kind(seed, stack.enter_context(tempfile.TemporaryDirectory()))
        network = Network(world)
        gc.disable()  # Collecting takes a tenth of the time, and one seed leaves only a few megabytes.
        stack.callback(gc.enable)
        stack.enter_context(patch("gpucoord.node_programs.bundle.script", lambda *_, **__: ""))  # No node runs it.
        stack.enter_context(patch("gpucoord.nodes.poller.open_link", network.open_link))
        stack.enter_context(patch("gpucoord.nodes.teammate_gate.open_gate", network.open_gate))
        stack.enter_context(patch("gpucoord.node_programs.common.coordinator_marker.post"))
        stack.enter_context(patch("gpucoord.coordinator.outsiders.publicity.Publicity.follow", lambda *_: None))
        stack.enter_context(patch.multiple(logging.getLogger("gpucoord"), handlers=[world], propagate=False))
        stack.callback(lambda: [machine.disk.close() for machine in world.machines])
        try:
            stack.enter_context(world.clock.running()).run(world.play())
        except Exception as error:
            raise BrokenPromise("\n".join([*world.story, f"seed {seed}: {error!r}"])) from error
    return world
