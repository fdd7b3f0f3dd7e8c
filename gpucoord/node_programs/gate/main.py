"""The gate starts, stops and watches leases, and runs as their owner.

It takes no command, path or variable name from the coordinator, and it checks every value that it does take.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import time
from collections.abc import Callable

from gpucoord.node_programs.common import coordinator_marker, files, host, job_environment, terms, wire
from gpucoord.node_programs.common.files import MAIN, Run
from gpucoord.node_programs.common.json_types import (
    Any,
    FoundNotes,
    JobFile,
    LeaseFile,
    OrdersFile,
    Outcome,
    Ranks,
    SignalOrder,
    Term,
)
from gpucoord.node_programs.common.procs import uptime
from gpucoord.node_programs.gate import recovery, trespass_notice
from gpucoord.node_programs.jobs import preflight, recipes, sweep_grid, unix_groups, visible_gpus
from gpucoord.node_programs.jobs.lease_watch import HolderWatch, SessionWatch, Watch
from gpucoord.node_programs.jobs.starting import supervisor_start, tmux

PROTOCOL = 1  # increase this whenever a coordinator could not work with a gate of the previous protocol
LONGEST_LINE = 65536
MOST_CPUS, MOST_MIB = 2**16, 2**43
STOPS: dict[str, Outcome] = {"stop": "stopped", "preempt": "preempted", "requeue": "requeued"}
KEPT_SIGNALS = 64
REFUSED = (OSError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError, tmux.TmuxError)


class Gate:
    """`is_own` is true in the coordinator's own account, where a shell may be opened without a job file."""

    def __init__(self, node: str, supervisor: str, is_own: bool = False) -> None:
        self.node, self._supervisor, self._is_own = node, supervisor, is_own
        self.watches: dict[tuple[str, int], Watch] = {}
        self.when_accepted: Callable[[], None] | None = None
        self._term: Term | None = None  # of the coordinator that gives the orders

    def carry_out(self, verb: str, token: str, attempt: int, args: dict[str, Any]) -> object:
        if verb == "accept":
            return self._accept(Term(ledger=args["ledger"], number=args["number"], address=args["address"]))
        self._check_term()
        if verb == "note" and self._is_own and self._term:
            recovery.write_notes(self._term["ledger"], self.node, args)
            return None
        if verb == "waiting":
            return recovery.waiting_jobs(self.node)
        if verb == "ensure_tmux":  # `gpu join` checks whether the server survives a logout
            return tmux.ensure_server()
        if verb == "list":
            return recovery.recent_runs(
                self.node, float(args["seconds"]), int(args["page"]), bool(args.get("is_first"))
            )
        if verb == "tidy":
            recipes.remove_old()
            return _ages_of_job_files(self.node)
        if verb == "tell_trespasser":
            return trespass_notice.tell(args["trespass"], self._is_own)
        run = Run.of(token, self.node, attempt)
        if verb == "start":
            self.watches[token, attempt] = self._start(run, **args)  # the call refuses unknown and missing keys
        elif verb == "watch":
            holder = args["holder"]
            self.watches.setdefault((token, attempt), HolderWatch(holder) if holder else SessionWatch(run))
        elif verb == "forget":
            recipes.retire(files.job_path(token, self.node), args.get("keep_recipe") is True)
            self.watches = {key: each for key, each in self.watches.items() if key[0] != token or each.outlives_lease}
        elif verb == "discard":
            files.remove_job_file(token, self.node)
        else:
            _change_running_lease(run, verb, args)
        return None

    def _accept(self, term: Term) -> FoundNotes | None:
        terms.accept(term)
        if self.when_accepted and not self._term:
            self.when_accepted()
        self._term = term
        return recovery.read_notes(term["ledger"], self.node)

    def _check_term(self) -> None:
        if self._term:
            terms.check(self._term)

    def _start(
        self,
        run: Run,
        lease: int,  # the lease's id, or its sweep's id
        shell: bool,
        indexes: list[int] | None,
        uuids: list[str],
        seconds_left: float | None,  # until a strict time limit
        kill_after: float,
        share: tuple[int, int] | None = None,  # the MiB of the share, and of the whole GPU
        ranks: Ranks | None = None,
        member: tuple[str, int] | None = None,  # the sweep's token, and the member's number
        cpus: list[int] | None = None,
        memory_mib: int | None = None,
        restarts: int = 0,  # how often a batch job has been requeued
        job_id: int | None = None,  # for a task of a batch array
    ) -> SessionWatch:
        token, _, attempt = run.key
        label = f"{lease:d}.{member[1]:d}" if member else f"{lease:d}"
        orders = _limits(seconds_left, kill_after)
        usual = job_environment.of_lease(label, indexes, uuids)
        added = job_environment.of_share(*share) if share else {}
        cpus_and_memory = _cpus_and_memory(cpus, memory_mib)
        if not (type(restarts) is int and 0 <= restarts <= attempt):
            raise ValueError("malformed number of restarts")
        if os.path.exists(run.directory):
            return SessionWatch(run)  # the order is a repeat, or it came too late
        path, rank = files.job_path(member[0] if member else token, self.node), 0
        job = files.read_job(path)
        if job is None and not (shell and self._is_own):
            if os.path.lexists(files.started_path(token)):
                raise ValueError("it has been started before")
            return SessionWatch(run, lambda: supervisor_start.failure("job", "its job file is not there"))
        job = job or {}
        if ("sweep" in job, "peers" in job) != (bool(member), bool(ranks)):
            raise ValueError("its job file is for another kind of lease")
        if member:
            _check_member(job, token, *member)
        if ranks:
            rank = _rank_of(self.node, job, ranks["nodes"])
            address = job["peers"][ranks["nodes"][0]]
            added.update(job_environment.of_rank(rank, job["nodes"], len(uuids), address, ranks["port"]))
            if rank == 0 and preflight.is_listening(ranks["port"]):
                return SessionWatch(run)  # the lease goes back to the queue, and gets another port
        started = files.started_path(token, rank)
        if os.path.lexists(started):
            raise ValueError("it has been started before")
        if "starts" in job and not 1 <= attempt <= job["starts"]:
            raise ValueError("it has been started as often as its job file allows")
        record = LeaseFile(id=label if member else lease, job=path, started=started, rank=rank)
        record.update({"variables": usual, "added": added, "member": member[1] if member else None})
        record.update({"shell": not job.get("command"), "host": socket.gethostname(), "user": job.get("user")})
        record.update(cpus_and_memory)
        if restarts:
            record["restarts"] = restarts
        if ranks:
            record["nodes"] = ranks["nodes"]
        if job_id is not None:
            record["job_id"] = int(job_id)
        if record["shell"]:
            record["all_gpus"] = visible_gpus.as_pairs(usual)
        try:
            files.make_private_dir(run.directory)
            run.write("lease.json", record)
            run.write("orders.json", orders)
            supervisor = files.install("supervisor", self._supervisor)
        except OSError as error:
            report = supervisor_start.unwritable(error)
            return SessionWatch(run, lambda: report)
        # A later coordinator writes its term and then lists the runs. So it finds this run, or this check finds it.
        self._check_term()
        start = supervisor_start.Start(run, f"gpu-{label.replace('.', '_')}", supervisor, record["shell"], usual)
        return SessionWatch(run, start.failure)


def _change_running_lease(run: Run, verb: str, args: dict[str, Any]) -> None:
    if verb not in (*STOPS, "lapse", "limit", "go", "warn", "lend", "give_back", "signal"):
        raise ValueError(f"unknown verb {verb!r}")
    if not run.has("lease.json"):
        run.restore_files()
    if not os.path.isdir(run.directory) or run.is_over:
        return
    if verb in STOPS:
        run.ask_to_stop(STOPS[verb], signal.SIGTERM)
    elif verb == "signal":
        _order_signal(run, **args)
    elif verb == "lapse":
        tmux.set_variables(run.window(MAIN).get("tmux") or "", job_environment.WITHOUT_GPUS)
        run.mark_over()
    elif verb in ("lend", "give_back"):
        _change_gpus(run, verb, **args)
    elif verb == "go":
        _amend_orders(run, {"go": True})
    elif verb == "limit":
        _amend_orders(run, _limits(**args))
    else:
        _warn(run, **args)


def _change_gpus(run: Run, verb: str, uuids: list[str]) -> None:
    if not run.lease().get("shell"):
        raise ValueError("it is not a reservation")
    variables = (visible_gpus.lend if verb == "lend" else visible_gpus.give_back)(run, list(uuids))
    tmux.set_variables(run.window(MAIN).get("tmux") or "", variables)


def _ages_of_job_files(node: str) -> dict[str, float]:
    ages = {}
    for token, paths in files.job_files(node).items():
        with contextlib.suppress(FileNotFoundError):
            ages[token] = time.time() - max(map(os.path.getmtime, paths))
    return ages


def _check_member(job: JobFile, token: str, sweep_token: str, number: int) -> None:
    """Check that the token follows from the member's number, so that no member starts twice under two tokens."""
    sweep_grid.point(job["sweep"], number)
    if token != sweep_grid.token_of(sweep_token, number):
        raise ValueError("malformed member")


def _rank_of(node: str, job: JobFile, nodes: list[str]) -> int:
    if len(nodes) != job["nodes"] or len(set(nodes) & set(job["peers"])) != len(nodes):
        raise ValueError("its job file does not allow those peers")
    return nodes.index(node)


def _cpus_and_memory(cpus: list[int] | None, memory_mib: int | None) -> LeaseFile:
    found = LeaseFile()
    if cpus is not None:
        if not (type(cpus) is list and cpus and all(type(cpu) is int and 0 <= cpu < MOST_CPUS for cpu in cpus)):
            raise ValueError("malformed list of CPUs")
        found["cpus"] = sorted(set(cpus))
    if memory_mib is not None:
        if not (type(memory_mib) is int and 0 < memory_mib < MOST_MIB):
            raise ValueError("malformed size of RAM")
        found["memory_mib"] = memory_mib
    return found


def _limits(seconds_left: float | None, kill_after: float) -> OrdersFile:
    # The limit uses the boot clock, so that a wall clock that is wrong or jumps cannot stop a job early.
    now = uptime()
    return {"stop_at": None if seconds_left is None else now + float(seconds_left), "kill_after": float(kill_after)}


def _amend_orders(run: Run, changes: OrdersFile) -> None:
    run.write("orders.json", {**run.orders(), **changes})
    run.wake_supervisors()


def _order_signal(run: Run, serial: int, number: int, to_steps: bool, to_script: bool) -> None:
    if not (type(serial) is int and 0 <= serial < 2**63 and type(number) is int and 0 < number <= files.MOST_SIGNAL):
        raise ValueError("malformed signal")
    if "batch" not in (files.read_job(run.lease()["job"]) or {}):
        raise ValueError("only a job from `gpu sbatch` takes signals. To stop it, use `gpu release`")
    order = SignalOrder(serial=serial, number=number, to_steps=to_steps is True, to_script=to_script is True)
    if order not in (earlier := run.orders().get("signals", [])):
        _amend_orders(run, {"signals": [*earlier, order][-KEPT_SIGNALS:]})


def _warn(run: Run, text: str) -> None:
    if not text.isprintable():
        raise ValueError("a notice must be one plain line")
    _amend_orders(run, {"notice": text, "notice_at": time.time()})


def main(node: str, supervisor: str, cluster: str, coordinator: str | None) -> None:
    """Run the gate of the coordinator's own account. The coordinator sends this program over its link."""
    facts = {"cpus": os.cpu_count(), "memory_mib": host.memory_mib(), "versions": {"tmux": tmux.version()}}
    gate = Gate(node, supervisor, is_own=True)
    if address := coordinator:
        gate.when_accepted = lambda: coordinator_marker.keep_marker_fresh(host.cluster_name(cluster), address)
    serve(gate, **facts, cluster=host.cluster_name(cluster), hostname=socket.gethostname())


def serve(gate: Gate, **more_facts: object) -> None:
    lines, login = wire.Lines(LONGEST_LINE), unix_groups.Login()
    wire.send(
        protocol=PROTOCOL,
        seat=host.location(),
        boot_id=host.boot_id(),
        account=host.user_name(os.getuid()),
        tmux=bool(shutil.which("tmux")),
        ends_at_logout=tmux.ends_at_logout(),
        **more_facts,
    )
    while True:
        watches = gate.watches.values()
        timeout = min((watch.poll_s for watch in watches if not watch.connection), default=None)
        connections = [watch.connection.fileno() for watch in watches if watch.connection]
        ready = select.select([0, *connections], [], [], timeout)[0]
        if 0 in ready:
            chunk = os.read(0, 65536)
            if not chunk:
                return
            for order in lines.feed(chunk):
                if order.get("verb") == "start" and login.is_outdated:
                    wire.send(log_in_again=True)
                    return
                try:
                    answer = gate.carry_out(**order)
                except terms.Superseded as error:
                    wire.send(superseded=error.later)
                    return
                except REFUSED as error:
                    wire.send(failed=f"could not {order.get('verb')}: {error}", cause=str(error))
                else:
                    wire.send(done=True, answer=answer)
        for (token, attempt), watch in list(gate.watches.items()):
            is_due = not watch.connection or watch.connection.fileno() in ready
            if is_due and (report := watch.check()):
                wire.send(report=dict(report, token=token, attempt=attempt))
                if report["outcome"] != "running":
                    del gate.watches[token, attempt]
