"""Why a request waits, and why a lease ends. A reason is a code with fields, and `str` turns it into a sentence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from string import Formatter
from typing import Any

from gpucoord.common.strings import commas, count, printable
from gpucoord.common.units import format_duration, format_moment, format_size

MOST_NAMES = 4


class Code(Enum):
    """Each member's value is its sentence. A field may name one of FORMATS, as in `{limit:duration}`."""

    def __call__(self, **fields: object) -> "Reason":
        return Reason(self, tuple(fields.items()))


@dataclass(frozen=True, slots=True)
class Reason:
    code: Code
    fields: tuple[tuple[str, object], ...]

    def __str__(self) -> str:
        return printable(_Sentences().format(self.code.value, **dict(self.fields)))


def _first_names(names: Sequence[str]) -> str:
    shown = names if len(names) <= MOST_NAMES else names[: MOST_NAMES - 1]
    return commas(shown) + (f" and {len(names) - len(shown)} more" if shown != names else "")


FORMATS: dict[str, Callable[[Any], str]] = {
    "": str,
    "duration": format_duration,
    "size": format_size,
    "moment": format_moment,
    "commas": commas,
    "clauses": lambda reasons: "; ".join(map(str, filter(None, reasons))),
    "names": _first_names,
    "gpus": lambda number: count(number, "GPU"),
    "cpus": lambda number: count(number, "CPU"),
    "rounded": lambda number: f"{round(number, 2):g}",
    "are": lambda indexes: f"GPU {indexes[0]} is" if len(indexes) == 1 else f"GPUs {','.join(map(str, indexes))} are",
}


class _Sentences(Formatter):
    def format_field(self, value: object, format_spec: str) -> str:
        return FORMATS[format_spec](value)


class Wait(Code):
    """Why a request waits. Each sentence is short, and leaves out who holds what, because `gpu status` shows that."""

    SEVERAL = "{reasons:clauses}"

    # It fits, and is about to start.
    CLIENT_AWAY = "its `gpu` command has yet to reconnect"
    LOGGING_IN = "logging in to {node} as {login}"
    READING_NODE = "checking that {node} is still clear"
    READING_NODES = "checking that its nodes are still clear"

    # It has not joined the queue yet.
    AFTER = "it runs after lease {leases:commas}"
    BEGIN = "its --begin is {start:moment}"
    RESTART_PAUSE = "it is pausing before restart {number}"
    BOOKED = "booked on {node}"
    BOOKED_AT_RISK = "booked on {node}, where {risks:clauses}"

    # It has --in, and waits for its booking.
    BOOKING_AHEAD = "it runs in booking {label}, which begins {start:moment}"
    BOOKING_LATE = "it runs in booking {label}, which has not got its GPUs yet"
    IN_BOOKING = "in booking {label}, {why}"

    # These could keep a booking from its GPUs.
    MAINTENANCE = "{target} has maintenance {period}"
    TOO_FEW_GPUS = "too few GPUs are left"
    GPU_STATE = "GPU {index} is {state}"
    ENDS_LATER = "{lease} ends after the booking starts"
    OVERTIME = "{lease} is in overtime"
    NO_LIMIT = "{lease} has no time limit"
    UNLEASED_WORK = "{work} is there with no lease and no limit"
    UNLEASED_MEMORY = "some memory is in use with no lease and no limit"

    # These are about the whole request.
    HARD_CAP = "{who} may hold {cap:gpus} and would have {total:rounded}"
    CAP = "{who} may hold {cap:gpus} while others wait, and would have {total:rounded}"
    NODE_COUNT = "it needs {number} nodes at once"
    RULED_OUT = "{node} has room, but {why}"
    NO_NODE = "no node in the config can run it any more"

    # These are about a node, and are the `why` of ON_NODES. So is a cap of that node.
    ON_NODES = "{nodes:names}: {why}"
    NODE_STATE = "{state} ({detail})"
    SET_ASIDE = "set aside for {account}, because {why}"
    PORT_TAKEN = "{lease} has port {port}, so try --port auto"
    HOST_UNREAD = "its CPUs and RAM have not been read"
    FEW_CPUS = "{spare:cpus} left to lease, and it needs {wanted}"
    LITTLE_RAM = "{spare:size} of RAM left to lease, and it needs {wanted:size}"
    CPUS_FOR_GPUS = "{spare:cpus} left for jobs with no GPU (the rest is leased or kept for the GPUs)"
    RAM_FOR_GPUS = "{spare:size} of RAM left for jobs with no GPU (the rest is in use or kept for the GPUs)"
    HOST_KEPT = "its spare {what} kept for {lease}"
    NODE_MAINTENANCE_FIRST = "maintenance {period} begins before this request would end"
    BOTH = "{first}, and {second}"
    ALL_IN_USE = "all GPUs are in use"
    ONLY_FREE = "only {indexes:are} free"
    MIXED_MODELS = "the free GPUs are of different models"
    ON_GPUS = "{causes:commas}"

    # These are about a GPU, and are the `why` of GPUS.
    GPUS = "{indexes:are} {why}"
    FREE = "free"
    IN_USE = "in use"
    UNLEASED = "busy with unleased work"
    OUT_OF_SERVICE = "marked {state} ({detail})"
    TOO_FULL = "in use, with {mib:size} to spare"
    EXCLUSIVE = "in use, in exclusive compute mode"
    TAKEN_BACK = "being taken back from {lease}"
    KEPT = "kept for {lease}"
    BOOKED_FIRST = "booked for {lease}, which starts before this request would end"
    MAINTENANCE_FIRST = "due for maintenance {period}, which begins before this request would end"
    OWN_BOOKING = "in your booking {label}, which a job can use with --in {label}"


class End(Code):
    """Why a lease stops, ends or goes back to the queue."""

    SEVERAL = "{reasons:clauses}"

    # Somebody asked for it.
    RELEASED = "by {user}"
    WITHDRAWN = "withdrawn by {user}"
    GIVEN_UP = "given up by {user}"
    WITH_NOTE = '{reason}: "{note}"'
    INTERRUPTED = "interrupted"
    REQUEUED = "requeued by {user}"

    # It never started.
    CLIENT_GONE = "the command that waited for it is gone"
    NO_ROOM = "gave up for lack of room: {why}"
    BOOKING_PASSED = "its booked time passed before there was room"
    COULD_NOT_START = "could not start on {node}: {detail}"
    NOT_READY = "not all its nodes got ready in time"
    AFTER_UNMET = "--after can no longer be met: {why}"
    AWAITED_ENDED = "lease {label} has ended as {state}"
    AWAITED_MEMBER_FAILED = "a member of sweep {label} has failed"
    AWAITED_MEMBER_RELEASED = "a member of sweep {label} has been released"
    FILES_OUT_OF_REACH = (
        "lease {label} leaves its files on {nodes:commas}, and no node that could run this job sees all of them. "
        "Choose the node yourself with --on NODE"
    )

    # It reached a limit.
    TIME_UP = "its time was up"
    STRICT_LIMIT = "stopped at its strict time limit"
    MAX_TIME = "stopped at max_time"
    EMPTY = "its GPUs were empty for {limit:duration}"
    UNUSED = "nothing ran in it for {limit:duration}"
    BOOKING_UNUSED = "the booking was not used in its first {limit:duration}"
    BOOKING_DONE = "its shell had closed, and its last job has ended"

    # Its GPUs were taken back.
    IDLE = "its GPUs were empty, and {waiter} needed them"
    UNUSED_AND_NEEDED = "nothing ran in it, and {waiter} needed its CPUs or RAM"
    OVERTIME = "it was past its time, and {waiter} needed its {what}"
    PREEMPTED = "preempted, because {waiter} needed its {what}"

    # Something happened on its nodes.
    EXITED = "its {kind} exited"
    EXIT_CODE = "exit code {code}"
    FILES_GONE = "its files on the node are gone"
    GPU_FAILED = "{node}:{index} failed: {detail}"
    ON_RANK = "rank {rank}, on {node}: {why}"
    FIRST_TO_EXIT = "the first to exit"
    OUTCOME = "it was {outcome}"
    RESTARTING = "{causes:clauses}. Restart {number} of {limit} comes after {pause:duration}"
    MAY_STILL_RUN = "not restarted, because some of it may still be running"
    TOO_MANY_RESTARTS = "not restarted, because it has been restarted {number} times in a row"
    MEMBERS_FAILED = "{failed} of {size} members failed"
    MEMBERS_RELEASED = "some of its members were released"
    FOUND = "found after a restore"
    STARTED_EARLIER = "an earlier coordinator has started it: see lease {label}"


class Notice(Code):
    """The warnings that a lease's owner gets in its tmux session."""

    PAST_ITS_TIME = (
        "lease {label} is past its time and keeps running unless somebody needs its {what}. "
        "To add an hour: gpu extend {label} 1h"
    )
    IDLE = (
        "its GPUs are empty, and {waiter} needs them. It ends in {grace:duration} unless you use them, "
        "or: gpu extend {label} 1h"
    )
    UNUSED = (
        "nothing runs in it, and {waiter} needs its CPUs or RAM. It ends in {grace:duration} unless you use it, "
        "or: gpu extend {label} 1h"
    )
    OVERTIME = "it is past its time, and {waiter} needs its {what}. It is stopped in {grace:duration}: save your work"
    LEFT_BOOKING = "booking {label} has ended, so it now waits in the ordinary queue"
    CALLED_OFF = "the warning is withdrawn, and the lease goes on"
    PREEMPTED = "lease {label} is preempted: it has {grace:duration} to save, and will start again"


class NodeGone(Code):
    """What the removal of a node means for a request that waits. Each sentence follows the name of the lease."""

    STRANDED = (
        "waits for {nodes:commas}, which left the cluster. It cannot start on the other nodes, and is kept in case of "
        "a return. If you do not expect one, run `gpu release {label}`"
    )
    NARROWED = "waits for {nodes:commas}, which left the cluster. It can still start on {others:names}"
    BOOKING_MOVED = "was booked on {node}, which left the cluster. It is now booked on {other}"
    LEFT_BEHIND = (
        "was queued in booking {booking}, which has moved to another node. Its command is only on the node that left: "
        "run `gpu release {label}`, and submit it again with --in {booking}"
    )
    BOOKING_STRANDED = (
        "is booked on {node}, which left the cluster. It could not be moved to another node, and is kept in case of "
        "a return. If you do not expect one, run `gpu release {label}` and book again"
    )
