"""A node in memory. Its gate and supervisors keep the rules of the real ones, and take random times over them."""

import base64
from dataclasses import dataclass, field

from gpucoord.node_programs.common import terms
from gpucoord.node_programs.gate.main import PROTOCOL
from gpucoord.scheduler.plan import FRESH_FOR_MANY_S
from tests.simulation.clock import after

TOTAL_MIB, RAM_MIB, CPUS = 80_000, 16_000, 8
STOPS = {"stop": "stopped", "preempt": "preempted", "requeue": "requeued"}
QUICKEST_REBOOT_S = FRESH_FOR_MANY_S + 0.2  # no real one is over while a reading from before it is still fresh


@dataclass(eq=False)
class Work:
    """A process, with its GPUs and the RAM that it uses. One that was started by hand has no run."""

    uuids: list
    since: float
    run: "Run | None" = None
    ram_mib: int = 0


@dataclass(eq=False)
class Run:
    """A folder under `runs/`."""

    token: str
    attempt: int
    job: object = None
    uuids: list = field(default_factory=list)
    cpus: list = field(default_factory=list)
    memory_mib: int | None = None
    rank: int = 0
    restarts: int = 0
    listed_as: dict = field(default_factory=dict)  # what the gate has written down of it
    ordered_at: float = 0
    has_supervisor: bool = False
    has_go: bool = False
    began_at: float | None = None
    stop: str | None = None
    ending: dict | None = None
    ended_at: float = 0


class Node:
    def __init__(self, world, name, gpus):
        self.world, self.name, self.boots = world, name, 0
        self.uuids = [f"GPU-{name}-{number}" for number in range(gpus)]
        self.job_files, self.claims, self.runs = {}, {}, {}
        self.work, self.links, self.gates = [], [], []
        self.failed_at = {}  # by UUID
        self.term, self.notes, self.copies, self.label = None, None, {}, None
        self.unreachable_until = self.wedged_until = 0

    def cut_off(self, seconds):
        self.unreachable_until = max(self.unreachable_until, self.world.clock.now + seconds)
        for link in list(self.links):
            link.cut()

    def end_earlier_probes(self):
        for link in [link for link in self.links if link.machine.term < self.term["number"]]:
            link.cut()

    def reboot(self):
        self.cut_off(QUICKEST_REBOOT_S + self.world.random.uniform(0, 2))
        self.world.promises.note_reboot(self.name)
        self.boots += 1
        self.gates, self.work, self.failed_at, self.wedged_until = [], [], {}, 0
        self.world.random.shuffle(self.uuids)
        for run in self.runs.values():
            if run.has_supervisor and not run.ending:
                self.lose(run, "the node rebooted")

    def lose(self, run, why):
        """A killed supervisor takes its job with it here, as the hang-up usually does."""
        self.world.promises.may_lose.add(run.token)
        self._end(run, outcome="lost", detail=why, is_gone=run.job.may_restart)

    def begin_supervisor(self, run, boots, seconds_left):
        if boots != self.boots or run.ending:
            return
        run.has_supervisor = True
        if seconds_left is not None:
            after(max(0, seconds_left), self.stop, run, "timed_out")
        self.go_on(run)
        self.tell_gates()

    def go_on(self, run):
        if not run.has_supervisor or run.ending or run.began_at is not None:
            return
        if run.stop:
            self._end(run, outcome="stopped" if run.stop == "timed_out" else run.stop, is_gone=True)
        elif run.has_go and self.claims.setdefault(run.token, run) is not run:
            self._end(run, outcome="broken", detail="it has been started before")
        elif run.has_go:
            self.world.promises.check_start(self, run)
            run.began_at = self.world.clock.now
            after(run.job.seconds * self.world.random.uniform(0, 0.9), self._open_gpus, run)
            if run.job.request.is_batch and run.rank:  # It only serves the script, which runs on the first node.
                return
            after(run.job.seconds, self._exit, run)
            if run.restarts < run.job.own_requeues and run.attempt < 5:
                after(run.job.seconds * self.world.random.uniform(0.3, 1), self._requeue_itself, run)

    def _requeue_itself(self, run):
        if run.ending or run.stop not in (None, "timed_out"):
            return
        run.stop = "requeued"
        after(self.world.random.uniform(0, 0.3), self._exit, run)
        for node, other in self.world.ranks_of(run):
            other.stop = other.stop or "requeued"
            node.go_on(other)

    def stop(self, run, cause):
        if run.stop or run.ending:
            return
        run.stop = cause
        if run.began_at is None:
            self.go_on(run)
        else:
            self.world.promises.check_stop(run)
            after(self.world.random.uniform(0, 1), self._exit, run)

    def _open_gpus(self, run):
        if not run.ending:
            self.work.append(Work(run.uuids, self.world.clock.now, run, run.job.ram_mib))

    def _exit(self, run):
        if run.ending:
            return
        if run.stop:
            self._end(run, outcome=run.stop, exit_code=143, signal=15, is_gone=True)
        else:
            is_helper = run.job.request.is_batch and run.rank
            self._end(run, outcome="exited", exit_code=0 if is_helper else run.job.exit_code, is_gone=True)

    def _end(self, run, **ending):
        run.ending, run.ended_at = ending, self.world.clock.now
        self.world.note(f"{self.name}: {run.token[:6]}.{run.attempt} {ending['outcome']}")
        if run.job.gives_up_claim(ending, run.rank) and self.claims.get(run.token) is run:
            del self.claims[run.token]
        was_on_gpus = any(work.run is run for work in self.work)
        self.work = [work for work in self.work if work.run is not run]
        if ending["outcome"] != "lost" and run.began_at is not None and self.world.strikes(0.1):
            self.work_by_hand(run.uuids, self.world.random.uniform(0.1, 3), is_leftover=was_on_gpus)
        self.tell_gates()
        if run.job.request.is_batch and not run.rank and run.began_at is not None:
            for node, other in self.world.ranks_of(run):
                after(self.world.random.uniform(0, 0.3), node.lose_script, other)

    def lose_script(self, run):
        if run.began_at is not None:
            self._exit(run)

    def work_by_hand(self, uuids, seconds, is_leftover=False, ram_mib=0):
        """A leftover, such as a container, was there before its lease ended."""
        work = Work(uuids, -1 if is_leftover else self.world.clock.now, ram_mib=ram_mib)
        self.work.append(work)
        after(seconds, lambda: work in self.work and self.work.remove(work))

    def tell_gates(self):
        for gate in self.gates:
            gate.check()


class Probe:
    def __init__(self, node, login, send):
        self._node, self._send = node, send

    def carry_out(self, request, asked_at=None):
        node, now = self._node, self._node.world.clock.now
        if now < node.wedged_until:
            after(node.wedged_until - now, self.carry_out, request, asked_at or now)
        elif node.world.strikes(0.01):
            self._send(error="NVML: Unknown Error")
        else:
            gpus = [self._read(index, uuid) for index, uuid in enumerate(node.uuids)]
            reading = {"source": "nvml", "driver": "570", "gpus": gpus, "host": self._read_host()}
            self._send(reading=reading, took_s=now - (asked_at or now))

    def finish(self, late_requests):
        pass

    def _read_host(self):
        work = self._node.work
        return {
            "cores": [[core, core + CPUS // 2] for core in range(CPUS // 2)],
            "memory_total_mib": RAM_MIB,
            "memory_available_mib": max(0, RAM_MIB - sum(each.ram_mib for each in work)),
            "leases": {each.run.token: {"cpus": 1.0, "memory_mib": each.ram_mib} for each in work if each.run},
        }

    def _read(self, index, uuid):
        if uuid in self._node.failed_at:
            return {"index": index, "fault": "fallen off the bus"}
        processes = [
            {"pid": 9, "type": "C", "name": "python", "memory_mib": 900, "token": work.run and work.run.token}
            | {"user": work.run.job.login if work.run else "eve"}
            for work in self._node.work
            if uuid in work.uuids
        ]
        memory = {"memory_total_mib": TOTAL_MIB, "memory_used_mib": 900 * len(processes)}
        return {"index": index, "uuid": uuid, "name": "A100", "processes": processes, **memory}


class Standby:
    def __init__(self, node, login, send):
        self._node, self._send = node, send

    def carry_out(self, request):
        node = self._node
        if request["verb"] == "write":
            rows, data = node.copies.setdefault(request["name"], bytearray()), base64.b64decode(request["data"])
            rows[request["offset"] : request["offset"] + len(data)] = data
        elif request["verb"] == "erase":
            node.label = None
        elif not node.label or node.label["term"] <= request["label"]["term"]:
            node.label = request["label"]
        self._send()

    def finish(self, late_requests):
        for request in late_requests:
            self.carry_out(request)


class Gate:
    def __init__(self, node, login, send):
        self._node, self._login, self._send = node, login or "keeper", send
        self._watches, self._reported = {}, []  # by token and attempt: whether it has been said to run
        self._term = None
        node.gates.append(self)
        send(
            protocol=PROTOCOL,
            node=node.name,
            versions={},
            boot_id=f"{node.name}-{node.boots}",
            account=self._login,
            tmux=True,
            seat={"machine": node.name},
            cluster="default",
        )

    def carry_out(self, order):
        if self not in self._node.gates:  # it went with a reboot
            return
        self._term = order["args"] if order["verb"] == "accept" else self._term
        if self.is_superseded():
            self._send(superseded=self._node.term)
            self._node.gates.remove(self)
            return
        try:
            answer = self._carry_out(**order)
        except ValueError as error:
            self._send(failed=str(error))
        else:
            self._send(done=True, answer=answer)
        self.check()

    def is_superseded(self):
        return self._node.term and terms.rank(self._node.term) > terms.rank(self._term)

    def finish(self, late_orders):
        for order in late_orders:
            self.carry_out(order)
        if self in self._node.gates:
            self._node.gates.remove(self)

    def check(self):
        world = self._node.world
        for key, was_told in list(self._watches.items()):
            run = self._node.runs[key]
            if run.ending:
                del self._watches[key]
                self._report(run, **run.ending, seconds_ago=world.clock.now - run.ended_at)
            elif run.has_supervisor and not was_told:
                self._watches[key] = True
                self._report(run, outcome="running")
        if self._reported and world.strikes(0.05):
            self._send(report=world.random.choice(self._reported))

    def _report(self, run, **news):
        self._reported.append(news | {"token": run.token, "attempt": run.attempt})
        self._send(report=self._reported[-1])

    def _carry_out(self, verb, token, attempt, args):
        node, key = self._node, (token, attempt)
        run = node.runs.get(key)
        if verb in ("accept", "note", "list", "waiting"):
            return self._help_recovery(verb, args)
        if verb == "start" and run is None:
            self._start(token, attempt, **args)
        elif verb == "start" or (verb == "watch" and key not in self._watches):
            run = node.runs.setdefault(key, Run(token, attempt))
            if not (run.has_supervisor or run.ending):
                run.ending, run.ended_at = {"outcome": "unstarted"}, node.world.clock.now
            self._watches[key] = False
        elif verb == "forget":
            node.job_files.pop(token, None)
        elif run and verb in STOPS:
            node.stop(run, STOPS[verb])
        elif run and verb == "go":
            run.has_go = True
            node.go_on(run)
        return None

    def _help_recovery(self, verb, args):
        node, now = self._node, self._node.world.clock.now
        if verb == "accept":
            node.term = args
            if args["number"]:
                after(node.world.random.uniform(0.1, 5), node.end_earlier_probes)
            return node.notes and {"notes": node.notes, "seconds_ago": 0}
        if verb == "note":
            node.notes = args
            return None
        if verb == "waiting":
            own = (job for job in node.job_files.values() if job.login == self._login)
            return [{"token": job.token, "user": None, "seconds_ago": now - job.submitted_at} for job in own]
        runs = [run for run in node.runs.values() if run.job and run.job.login == self._login]
        for run in runs:
            if args["is_first"] and not (run.has_supervisor or run.ending):
                run.ending, run.ended_at = {"outcome": "unstarted"}, now
        node.tell_gates()
        return [
            run.listed_as | {"seconds_ago": now - run.ordered_at, "ending": run.ending, "awaits_go": not run.has_go}
            for run in runs
            if run.has_supervisor
        ]

    def _start(self, token, attempt, lease, indexes, uuids, seconds_left, member=None, ranks=None, share=None, **more):
        node = self._node
        job = node.job_files.get(member[0] if member else token)
        if job is None or job.login != self._login or token in node.claims:
            raise ValueError("it has been started before, or its job file is not there")
        visible = uuids if indexes is None else [node.uuids[index] for index in indexes]
        assert visible == uuids, f"{token[:6]} was granted {uuids}, and its indexes mean {visible}"
        node.runs[token, attempt] = run = Run(token, attempt, job, uuids, has_go=ranks is None)
        run.ordered_at, run.rank = node.world.clock.now, ranks["nodes"].index(node.name) if ranks else 0
        run.cpus, run.memory_mib, run.restarts = more.get("cpus", []), more.get("memory_mib"), more.get("restarts", 0)
        run.listed_as = {"id": f"{lease}.{member[1]}" if member else lease, "token": token, "attempt": attempt}
        run.listed_as |= {
            "rank": run.rank,
            "cpus": run.cpus,
            "memory_mib": run.memory_mib or 0,
            "uuids": uuids,
            "share_mib": share[0] if share else 0,
            "shell": False,
            "user": None,
        }
        self._watches[token, attempt] = False
        delay = node.world.random.uniform(0, 3) if node.world.strikes(0.1) else 0.05
        after(delay, node.begin_supervisor, run, node.boots, seconds_left)
