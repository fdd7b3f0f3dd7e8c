"""What somebody asked for, where their client staged it, and the terms on which it was admitted."""

import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from itertools import chain

from gpucoord.common.errors import BadRequest
from gpucoord.common.records import field, record, replace
from gpucoord.common.strings import commas
from gpucoord.common.units import LONGEST_S
from gpucoord.model import sweep
from gpucoord.model.needs import LONGEST_LABEL, Needs

MOST_STARTS = 1000  # of one job that is preempted or restarted
MOST_AWAITED = 1000
LONGEST_PATH = 4096
HOLDER = r"[0-9a-f-]+:[0-9]{1,9}:[0-9]{1,20}"


class Kind(StrEnum):
    JOB = "job"  # gpu run
    SHELL = "shell"  # gpu reserve
    PROCESS = "process"  # gpu reserve --export, gpucoord.reserve()
    ADOPTED = "adopted"  # gpu reserve --adopt
    BOOKING = "booking"  # a booking with no shell: an admin made it with --for, or its shell has exited

    @property
    def has_session(self) -> bool:
        """Whether the lease starts something in tmux. The other kinds start nothing, so they signal nothing."""
        return self in (Kind.JOB, Kind.SHELL)


@record
class Request:
    """What somebody asked for. Making one that contradicts itself raises BadRequest."""

    kind: Kind
    needs: Needs = field(default_factory=Needs)
    on: tuple[str, ...] = ()  # the nodes in --on
    time_s: float | None = None
    strict: bool = False
    wait_s: float | None = None  # None waits for as long as it takes
    start_at: float | None = None  # when the booking starts
    booked_for: str | None = None  # the person that an admin books for
    booking: int | None = None  # the id of the booking in --in
    attended: bool = False  # a client waits in the foreground, and the request is withdrawn if that client ends
    holder: str | None = None  # the process that a PROCESS lease ends with
    name: str | None = None
    note: str | None = None
    project: str | None = None  # what reports count it under; until it is sent, None asks for the default
    fingerprint: int = 0  # tells apart jobs that have the same name and run different programs
    preemptible: bool = False
    restart: bool = False
    requeue: bool = False  # its owner, or the job itself, may put it back in the queue
    rendezvous: bool = False  # its nodes are told how to find each other
    members: str | None = None  # a sweep's numbers; the rest of the request then applies to each member
    at_once: int | None = None
    after: tuple[str, ...] = ()  # the leases that must end first. They must succeed, unless the next two name them
    after_any: tuple[str, ...] = ()
    after_failure: tuple[str, ...] = ()
    not_before: float | None = None  # when it may join the queue
    is_batch: bool = False  # it is from `gpu sbatch`, so it ends on all its nodes when it ends on the first
    snapshot: str | None = None  # the folder that it runs from

    def __post_init__(self) -> None:
        checks = self.needs.problems(), _gpu_problems(self), _cpu_problems(self), _time_problems(self)
        if problem := next(chain(*checks, _job_problems(self), _booking_problems(self), _label_problems(self)), None):
            raise BadRequest(problem)

    @property
    def may_start_again(self) -> bool:
        return self.preemptible or self.restart or self.requeue


@record
class Staging:
    """What the client found when it took the job's file to the nodes."""

    typed_on: str | None = None  # the node where the command was typed
    nodes: tuple[str, ...] = ()  # the nodes that can run it; empty if none was tried
    ruled_out: dict[str, str] = field(default_factory=dict)  # why each of the other nodes cannot
    files_on: tuple[str, ...] = ()  # the nodes that may hold its job file
    missed: tuple[str, ...] = ()  # the nodes that were down or not waited for, and that its client may still add
    alternatives: tuple[str, ...] = ()  # other nodes that could run it, if --on named them
    # The nodes where its directory is not the one that it was submitted in. Equal values mean the same directory.
    own_disks: dict[str, str] = field(default_factory=dict)

    def near(self, ran_on: Sequence[str]) -> "Staging":
        """Return this staging with only the nodes that see the files which the job wrote on `ran_on`."""
        if not (self.own_disks and ran_on):
            return self
        disks = {self.own_disks.get(node) for node in ran_on}
        nodes = tuple(node for node in self.nodes if disks == {self.own_disks.get(node)}) or tuple(ran_on)
        away = {node: f"its files are on {commas(ran_on)}" for node in self.nodes if node not in nodes}
        return replace(self, nodes=nodes, ruled_out=self.ruled_out | away)


@record
class Admission:
    """The terms that the coordinator set when the request joined the queue. No client can choose them."""

    ruled_out: dict[str, str] = field(default_factory=dict)  # the limit that keeps it off each of these nodes
    max_time: dict[str, float] = field(default_factory=dict)  # by node, as its owner was told
    booked_on: str | None = None
    booked_by: str | None = None  # the admin who booked it with --for, which passes the limits on bookings
    pins: dict[str, str] = field(default_factory=dict)  # for a retried sweep: by nodes, the members that ran there
    repeats_completed: bool = False  # it is a retry of completed work, and so is no rival of that work's other retries


def _gpu_problems(request: Request) -> Iterator[str]:
    needs = request.needs
    if request.rendezvous and (not request.kind.has_session or request.start_at):
        yield "--nodes starts something on each node now: leave out --export, --adopt and --at"
    if needs.share_mib and (needs.size > 1 or request.rendezvous):
        yield "--share is part of one GPU: leave out -g and --nodes, or take whole GPUs with --min-mem"
    if needs.share_mib and request.start_at:
        yield "only whole GPUs can be booked: leave out --share or --at"
    if needs.is_selective and request.kind is Kind.ADOPTED:
        yield "--adopt takes the GPUs that are in use: leave out --type, --min-mem and --share"


def _cpu_problems(request: Request) -> Iterator[str]:
    needs = request.needs
    if not needs.gpus and (request.start_at is not None or request.booking is not None):
        yield "a booking is of GPUs, and -g 0 takes none: leave out --at and --in"
    if needs.takes_cpus_or_ram and request.start_at is not None:
        yield "only GPUs can be booked: leave out --cpus and --mem here, and give them to `gpu run --in BOOKING`"
    if not needs.gpus and not request.kind.has_session:
        yield "cannot lease 0 GPUs for a process: -g is how many. For GPU number 0, use --gpu-ids 0"
    if needs.takes_cpus_or_ram and not request.kind.has_session:
        yield "--cpus and --mem are for a job or a shell that gpucoord starts: leave out --export and --adopt"


def _time_problems(request: Request) -> Iterator[str]:
    if request.strict and request.time_s is None:
        yield "--strict needs a limit to enforce: add --time, as in -t 2h"
    if any(seconds is not None and not 0 <= seconds <= LONGEST_S for seconds in (request.time_s, request.wait_s)):
        yield "a time must be at most 3650d"
    if not 0 <= (request.not_before or 0) < 2**33:
        yield "--begin is too far ahead: give an earlier time"
    if request.start_at is None:
        return
    if not abs(request.start_at) < 2**63:
        yield "a booking can be at most 3650d ahead"
    if request.time_s is None:
        yield "a booking needs a length: add -t, as in -t 8h"
    if request.wait_s is not None:
        yield "a booking waits for its time: leave out --wait and --no-wait"
    if request.kind not in (Kind.SHELL, Kind.BOOKING) or request.attended:
        yield "a booking opens a shell when its time comes: leave out --export and --adopt"


def _job_problems(request: Request) -> Iterator[str]:
    is_job = request.kind is Kind.JOB
    if request.preemptible and not is_job:
        yield "only a job can be started again: --preemptible goes with `gpu run`"
    if (request.members is not None or request.after or request.restart or request.snapshot) and not is_job:
        yield "--array, --param, --after, --restart and --snapshot go with `gpu run`"
    if request.requeue and not is_job:
        yield "only a job can be requeued"
    if request.members is not None:
        sweep.numbers(request.members)  # raises if they cannot be read
    if request.at_once is not None and (request.at_once < 1 or not request.members):
        yield "the number after % is how many members may run at once: make it 1 or more"
    if (request.members or request.after) and request.wait_s is not None:
        yield "sweeps and jobs with --after always wait until they can start: leave out --wait and --no-wait"
    if len(request.after) > MOST_AWAITED:
        yield f"--after takes at most {MOST_AWAITED} ids: make those jobs a sweep, which has one id"
    if request.needs.all_ports and not request.kind.has_session:
        yield "--port is for a job or a shell: leave out --export and --adopt"
    if request.needs.fixed_ports and request.members:
        yield "a sweep's members cannot all have one port: use --port auto, with {port} in the command"


def _booking_problems(request: Request) -> Iterator[str]:
    if (request.booked_for is not None or request.kind is Kind.BOOKING) and request.start_at is None:
        yield "--for makes a booking: add --at and --time"
    if request.booked_for is not None and request.kind is not Kind.BOOKING:
        yield "a booking with --for starts nothing, because nobody may run commands as somebody else"
    if request.booking is None:
        return
    if not 0 < request.booking < 10**18:
        yield "--in is the id of a booking: `gpu status` lists the bookings"
    if request.start_at is not None or request.kind is Kind.ADOPTED:
        yield "--in takes GPUs that are booked already: leave out --at and --adopt"
    if request.rendezvous:
        yield "a booking is on one node: leave out --nodes or --in"
    if request.preemptible:
        yield "nobody takes GPUs from a job in a booking: leave out --preemptible or --in"


def _label_problems(request: Request) -> Iterator[str]:
    if not re.fullmatch(HOLDER if request.kind is Kind.PROCESS else "", request.holder or ""):
        yield "a lease that a process holds must name that process, and other leases must name none"
    if len(request.snapshot or "") > LONGEST_PATH:
        yield f"a snapshot's path may have at most {LONGEST_PATH} characters: move the project"
    labels = {"--name": request.name, "--note": request.note, "--project": request.project, "--for": request.booked_for}
    for flag, text in labels.items():
        if text is not None and (not isinstance(text, str) or len(text) > LONGEST_LABEL):
            yield f"{flag} must be text of at most {LONGEST_LABEL} characters: shorten it"
