"""What people are told, through hooks and by their next command."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

from gpucoord.common.units import rough
from gpucoord.model.lease import State


class Event(StrEnum):
    """Config files and the receivers of hooks depend on these names."""

    STARTED = "started"
    FINISHED = "finished"
    FAILED = "failed"
    STOPPED = "stopped"
    SWEEP_ENDED = "sweep_ended"
    TIME_LOW = "time_low"
    IDLE = "idle"
    OVERTIME = "overtime"
    PREEMPTED = "preempted"
    RESTARTED = "restarted"
    OVER_MEMORY = "over_memory"
    SHORT_OF_CPUS = "short_of_cpus"
    SHORT_OF_RAM = "short_of_ram"
    AWAITS_INPUT = "awaits_input"
    TRESPASS = "trespass"
    WRONG_GPU = "wrong_gpu"
    NODE_DOWN = "node_down"
    NODE_UP = "node_up"
    NODE_REMOVED = "node_removed"
    NODE_LEFT = "node_left"
    GPU_DOWN = "gpu_down"
    GPU_UP = "gpu_up"
    MAINTENANCE = "maintenance"
    BOOKING = "booking"
    CONTENTION_BEGAN = "contention_began"
    CONTENTION_ENDED = "contention_ended"
    BOOSTED = "boosted"
    BOOST_ENDED = "boost_ended"
    DRAINED = "drained"
    RESUMED = "resumed"
    MAINTENANCE_PLANNED = "maintenance_planned"
    MAINTENANCE_CANCELLED = "maintenance_cancelled"
    BOOKED = "booked"
    BOOKING_CANCELLED = "booking_cancelled"
    JOINED = "joined"
    LEFT = "left"
    COORDINATOR_BACK = "coordinator_back"
    RESTORED = "restored"
    DIGEST = "digest"
    TRIAL = "trial"
    HOOK_FAILED = "hook_failed"


FILTERABLE = tuple(event for event in Event if event not in (Event.TRIAL, Event.HOOK_FAILED))
# These are news for the team. The people in their `to` know already, or need to do nothing.
FOR_THE_TEAM = frozenset(
    {Event.CONTENTION_BEGAN, Event.CONTENTION_ENDED, Event.BOOKED, Event.BOOKING_CANCELLED, Event.JOINED, Event.LEFT}
)
MENTION_NOBODY = FOR_THE_TEAM | {Event.NODE_UP, Event.GPU_UP}


class SweepOutcome(TypedDict):
    jobs: int
    states: dict[str, int]
    failed: list[str]
    seconds: float
    causes: NotRequired[dict[str, int]]  # The ledger may hold a message from 0.8, which lacks this.


@dataclass(frozen=True)
class Series:
    """How a message reads when it is posted together with others that have the same `before` and `after`."""

    before: str
    item: str
    after: str
    own_before: str | None = None  # as in `Message.own_texts`


@dataclass(frozen=True)
class Message:
    """The ledger stores messages as JSON, so the fields keep their names, and a new field needs a default."""

    event: Event
    at: float
    to: tuple[str, ...]  # owners, as in `ann` or `lab/kim`
    text: str  # may contain what users typed, and has no full stop
    command: str  # the command to type next, which never contains what users typed
    deadline: float | None = None  # when the thing that `text` ends with will happen
    aside: str | None = None  # whole sentences that follow the text and the deadline
    not_before: float = 0
    lease_id: int | None = None
    batch: int | None = None
    other: str | None = None  # the trespasser, or the person who takes too much of a node
    note: str | None = None  # what an admin wrote for the owner; it is in `text` too
    node: str | None = None
    gpus: tuple[int, ...] = ()
    alarms: tuple[str, ...] = ()  # the subjects of the alarms that this message raises or clears
    sweep: SweepOutcome | None = None
    subject: str | None = None  # of news for the team; later news of the same subject replaces it while it waits
    series: Series | None = None
    is_posted: bool = True  # hooks get it
    is_kept: bool = True  # the next command of each person in `to` prints it
    id: str = ""  # set when the message is put in the outbox
    lease: Mapping[str, Any] | None = None  # the lease's JSON for hooks, as the version that stored it wrote it
    # By person: `text` and `aside` as they read them in private, with "you" for their name.
    own_texts: dict[str, str] = field(default_factory=dict)
    own_asides: dict[str, str] = field(default_factory=dict)

    def for_reader(self, person: str) -> Self:
        return replace(self, text=self.own_texts.get(person, self.text), aside=self.own_asides.get(person, self.aside))

    def sentence(self, now: float) -> str:
        """Return the whole text. The time to the deadline counts from `now`, which may be long after `at`."""
        when = ""
        if self.deadline is not None:
            left = self.deadline - now
            when = f" in {rough(left)}" if left >= 1 else " now"
        return f"{self.text}{when}." + (f" {self.aside}" if self.aside else "")


@dataclass(frozen=True)
class OutboxRow:
    """A message on its way to one hook or one inbox."""

    destination: str
    topic: str  # a new row replaces a waiting row that has the same destination and topic
    message: Message
    queued_at: float  # a row that replaces another keeps the earlier time
    number: int = 0  # the row's id in the ledger
    merged: tuple[int, ...] = ()  # the ids of other rows, whose messages this one includes


class BatchJob(NamedTuple):
    id: str
    state: State
    submitted_at: float
    has_started: bool
    cause: str | None = None


class RaisedAlarm(NamedTuple):
    """An alarm that has been announced and has not been cleared yet."""

    since: float
    people: tuple[str, ...]


@dataclass(frozen=True)
class HookHealth:
    problem: str | None = None
    fix: str | None = None
    failures: int = 0  # in a row
    lost: int = 0  # the messages that were dropped during those failures
    not_before: float = 0  # the service has asked for a pause until then
    gone: str | None = None  # the digest of a URL that the service says must not be used again
