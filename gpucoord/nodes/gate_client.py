"""Carries one account's orders to its gate on one node, and that gate's reports back."""

import asyncio
import contextlib
import re
import time
from collections.abc import Mapping
from typing import Any, Protocol

from gpucoord.common.errors import GpuError
from gpucoord.common.strings import printable
from gpucoord.model.gate_orders import FoundRun, Order, Report, WaitingJob
from gpucoord.model.lease import TOKEN, Outcome
from gpucoord.model.needs import LONGEST_LABEL
from gpucoord.node_programs.common.json_types import FoundNotes, NodeNotes, Term
from gpucoord.node_programs.gate.recovery import RUNS_PER_PAGE
from gpucoord.ssh.link import Program
from gpucoord.ssh.openssh import LinkDown, LoginOutdated

ORDER_RETRY_S = 5
MOST_PAGES = 1000
AWAITED_VERBS = ("give_back", "signal")  # a client hears of their failure, so they are not tried again
MALFORMED = (ValueError, TypeError, KeyError, OverflowError)


class GateClientHost(Protocol):
    """What a gate client needs from the coordinator. An `account` of None means the coordinator's own account."""

    term: Term

    def supersede(self, later: Term) -> None: ...
    def notes_for(self, node: str) -> NodeNotes: ...
    def learn_notes(self, node: str, found: FoundNotes) -> None: ...
    def seconds_to_recover(self, node: str, account: str | None) -> float | None: ...
    def found(self, node: str, account: str | None, runs: list[FoundRun], waiting: list[WaitingJob]) -> None: ...
    def is_cleanup_due(self, node: str, account: str | None) -> bool: ...
    def orphans(self, node: str, account: str | None, ages: Mapping[str, float]) -> list[str]: ...
    def watch_orders(self, node: str, account: str | None) -> list[Order]: ...
    def pending_orders(self, node: str, account: str | None) -> dict[int, Order]: ...
    def is_obsolete(self, order: Order) -> bool: ...
    def order_done(self, order_id: int) -> None: ...
    def order_refused(self, order_id: int, why: str) -> None: ...
    def report(self, node: str, account: str | None, report: Report) -> None: ...
    def wake(self) -> None: ...


class GateClient:
    def __init__(self, node: str, account: str | None, coordinator: GateClientHost) -> None:
        self._whose, self._coordinator = (node, account), coordinator
        self._ordered: float | None = None  # when the order that has no answer yet was sent
        self._new_orders = asyncio.Event()
        self._notes: NodeNotes | None = None  # as the node has them
        self._has_listed = False
        self._single_tries: list[tuple[Order, asyncio.Future[object]]] = []

    @property
    def waited_s(self) -> float:
        return 0.0 if self._ordered is None else time.monotonic() - self._ordered

    def deliver_orders(self) -> None:
        self._new_orders.set()

    async def try_once(self, order: Order, timeout: float) -> object:
        """Give an order that is not in the outbox, after those that are. Return its answer, or None if it failed."""
        answer: asyncio.Future[object] = asyncio.get_running_loop().create_future()
        self._single_tries = [*(each for each in self._single_tries if not each[1].done()), (order, answer)]
        self._new_orders.set()
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(answer, timeout)
        return None

    def repeat_notes(self) -> None:
        """Give the gate an order, so that it checks whether a later coordinator has been there."""
        self._notes = None
        self._new_orders.set()

    async def open(self, gate: Program, tasks: asyncio.TaskGroup) -> None:
        """Have the gate accept this coordinator. From then on, it refuses all earlier ones."""
        self._gate = gate
        self._answers: asyncio.Queue[dict[str, Any]] = asyncio.Queue(1)
        tasks.create_task(self._hear())
        node, account = self._whose
        found = (await self._ask(Order(node, "accept", "", 0, dict(self._coordinator.term)))).get("answer")
        self._notes = None
        if found and account is None:
            self._notes = found["notes"]
            self._coordinator.learn_notes(node, found)

    async def begin(self, tasks: asyncio.TaskGroup) -> None:
        # Watch orders go first. The last link may have lost a start, and that must be known before it is repeated.
        for order in self._coordinator.watch_orders(*self._whose):
            await self._give(order)
        await self._list_if_due()
        tasks.create_task(self._give_orders())

    async def _list_if_due(self) -> None:
        if (seconds := self._coordinator.seconds_to_recover(*self._whose)) is not None:
            self._coordinator.found(*self._whose, await self._list_runs(seconds), await self._list_waiting_jobs())
            self._has_listed = True

    async def _list_waiting_jobs(self) -> list[WaitingJob]:
        with contextlib.suppress(*MALFORMED):
            listed = (await self._ask(Order(self._whose[0], "waiting", "", 0)))["answer"]
            return [WaitingJob.from_gate(job, time.time()) for job in listed]
        return []

    async def _update_notes(self) -> None:
        node, account = self._whose
        if account is None and (notes := self._coordinator.notes_for(node)) != self._notes:
            await self._give(Order(node, "note", "", 0, dict(notes)))
            self._notes = notes

    async def _list_runs(self, seconds: float) -> list[FoundRun]:
        """Return the runs of the last `seconds`. A refusal or a malformed answer ends the list."""
        node, runs = self._whose[0], list[FoundRun]()
        with contextlib.suppress(*MALFORMED):
            for page in range(MOST_PAGES):
                args = {"seconds": seconds, "page": page, "is_first": not self._has_listed}
                listed = (await self._ask(Order(node, "list", "", 0, args)))["answer"]
                runs += [FoundRun.from_gate(node, run, time.time()) for run in listed if run]
                if len(listed) < RUNS_PER_PAGE:
                    break
        return runs

    async def _discard_orphaned_job_files(self) -> None:
        node, ages = self._whose[0], {}
        with contextlib.suppress(*MALFORMED):
            listed = dict((await self._ask(Order(node, "tidy", "", 0)))["answer"])
            ages = {token: float(age) for token, age in listed.items() if re.fullmatch(TOKEN, token)}
        for token in self._coordinator.orphans(*self._whose, ages):
            await self._give(Order(node, "discard", token, 0))

    async def _give_orders(self) -> None:
        while True:
            self._new_orders.clear()
            # An order can fail, as on a full disk. Only later orders with the same lease and verb wait for it.
            stuck: set[tuple[str, str]] = set()
            for order_id, order in self._coordinator.pending_orders(*self._whose).items():
                if (order.token, order.verb) in stuck:
                    continue
                failure = None if self._coordinator.is_obsolete(order) else await self._give(order)
                if failure and order.verb not in ("start", *AWAITED_VERBS):
                    stuck.add((order.token, order.verb))
                    continue
                if failure and order.verb in AWAITED_VERBS:
                    self._coordinator.order_refused(order_id, failure)
                elif failure:
                    broken = Report(order.token, order.attempt, Outcome.BROKEN, time.time(), detail=failure)
                    self._coordinator.report(*self._whose, broken)
                self._coordinator.order_done(order_id)
            while self._single_tries and not self._new_orders.is_set():
                order, answer = self._single_tries.pop(0)
                reply = {} if answer.done() else await self._ask(order)
                if not answer.done():
                    answer.set_result(reply.get("answer"))
            await self._update_notes()
            await self._list_if_due()
            if self._coordinator.is_cleanup_due(*self._whose):
                await self._discard_orphaned_job_files()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(ORDER_RETRY_S if stuck else None):
                    await self._new_orders.wait()

    async def _give(self, order: Order) -> str | None:
        """Send the order. Return why it failed, or None. A waiting client says what failed, and needs the cause."""
        if "failed" not in (answer := await self._ask(order)):
            return None
        why = answer.get("cause") if order.verb in AWAITED_VERBS else None
        return printable(str(why or answer["failed"])[:LONGEST_LABEL])

    async def _ask(self, order: Order) -> dict[str, Any]:
        args = dict(order.args)
        if "stop_at" in args:  # the node's clock may differ from ours
            stop_at = args.pop("stop_at")
            args["seconds_left"] = None if stop_at is None else stop_at - time.time()
        self._ordered = time.monotonic()
        try:
            self._gate.send(verb=order.verb, token=order.token, attempt=order.attempt, args=args)
            return await self._answers.get()
        finally:
            self._ordered = None

    async def _hear(self) -> None:
        while True:
            message = await self._gate.receive()
            if "log_in_again" in message:
                raise LoginOutdated("logging in again, because the account's groups or limits have changed")
            if "superseded" in message:
                if self._whose[1] is None:  # A teammate can rewrite their gate, so it cannot end the coordinator.
                    self._coordinator.supersede(message["superseded"])
                raise LinkDown("another coordinator has taken over there")
            try:
                if "report" in message:
                    self._coordinator.report(*self._whose, Report.from_gate(dict(message["report"]), time.time()))
                else:
                    self._answers.put_nowait(message)
            except (*MALFORMED, asyncio.QueueFull):
                raise GpuError("the gate sent a message that the coordinator cannot read") from None
