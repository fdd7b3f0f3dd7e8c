"""What somebody asked for."""

import re
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Self

from gpucoord.model.errors import BadRequest
from gpucoord.model.units import LONGEST_S

LONGEST_LABEL = 500
MOST_STARTS = 1000  # of one preemptible job
HOLDER = r"[0-9a-f-]+:[0-9]{1,9}:[0-9]{1,20}"
NOT_FROM_CLIENTS = ("max_time", "spared", "node_count")


class Kind(StrEnum):
    JOB = "job"  # gpu run
    SHELL = "shell"  # gpu reserve
    PROCESS = "process"  # gpu reserve --export, gpucoord.reserve()
    ADOPTED = "adopted"  # gpu reserve --adopt

    @property
    def has_session(self) -> bool:
        """Whether the lease starts something in tmux. The others started nothing, so they signal nothing."""
        return self in (Kind.JOB, Kind.SHELL)


@dataclass(frozen=True)
class Request:
    kind: Kind
    gpus: int = 1
    gpu_ids: tuple[int, ...] = ()
    nodes: tuple[str, ...] = ()  # where it may run; empty means anywhere
    ruled_out: dict[str, str] = field(default_factory=dict)  # why a job cannot use the other nodes
    prefer: str | None = None  # the node it was typed on
    staged: tuple[str, ...] = ()  # nodes that may hold its job file
    time_s: float | None = None
    strict: bool = False
    wait_s: float | None = None  # None waits for as long as it takes
    attended: bool = False  # a client waits in the foreground, and the request goes if that client does
    holder: str | None = None  # the process that a PROCESS lease ends with
    name: str | None = None
    note: str | None = None
    preemptible: bool = False
    start_at: float | None = None  # a booking's

    # No client sets these.
    max_time: dict[str, float] = field(default_factory=dict)  # by node, as its owner was told when they asked
    spared: bool = False  # its owner was never told that overtime can be stopped
    node_count: int = 1  # `gpus` is on each. Only traces have more than one

    def __post_init__(self) -> None:
        if not self._is_well_typed():
            raise BadRequest("the request is malformed: make it with `gpu` or gpucoord.reserve()")
        if type(self.gpus) is not int or self.gpus < 1:
            raise BadRequest(f"cannot lease {self.gpus!r} GPUs: -g is how many. For GPU number 0, use --gpu-ids 0")
        if any(type(index) is not int or index < 0 for index in self.gpu_ids):
            raise BadRequest("GPU ids are the numbers in `gpu status`, as in --gpu-ids 0,3")
        if len(set(self.gpu_ids)) != len(self.gpu_ids):
            raise BadRequest("--gpu-ids names a GPU twice: name each once")
        if self.gpu_ids and len(self.gpu_ids) != self.gpus:
            raise BadRequest(f"-g says {self.gpus} but --gpu-ids names {len(self.gpu_ids)}: leave out one of them")
        if self.strict and self.time_s is None:
            raise BadRequest("--strict needs a limit to enforce: add --time, as in -t 2h")
        if any(seconds is not None and not 0 <= seconds <= LONGEST_S for seconds in (self.time_s, self.wait_s)):
            raise BadRequest("a time must be at most 3650d")
        if self.preemptible and self.kind is not Kind.JOB:
            raise BadRequest("only a job can be started again: --preemptible goes with `gpu run`")
        if self.start_at is not None and self.time_s is None:
            raise BadRequest("a booking needs a length: add -t, as in -t 8h")
        if self.start_at is not None and self.wait_s is not None:
            raise BadRequest("a booking waits for its time: leave out --wait and --no-wait")
        if self.start_at is not None and (self.kind is not Kind.SHELL or self.attended):
            raise BadRequest("a booking opens a shell when its time comes: leave out --export and --adopt")
        if not re.fullmatch(HOLDER if self.kind is Kind.PROCESS else "", self.holder or ""):
            raise BadRequest("a lease held by a process, and no other, must name that process")
        for flag, text in (("--name", self.name), ("--note", self.note)):
            if text is not None and (not isinstance(text, str) or len(text) > LONGEST_LABEL):
                raise BadRequest(f"{flag} must be text of at most {LONGEST_LABEL} characters: shorten it")

    def _is_well_typed(self) -> bool:
        """It is stored, and planned with everybody else's, so a hand-made one must not get further than this."""
        lists, flags = (self.gpu_ids, self.nodes, self.staged), (self.strict, self.attended, self.preemptible)
        if not all(type(each) is tuple for each in lists) or type(self.ruled_out) is not dict:
            return False
        texts = [*self.nodes, *self.staged, *self.ruled_out, *self.ruled_out.values()]
        return (
            all(type(text) is str for text in texts)
            and all(type(flag) is bool for flag in flags)
            and all(text is None or type(text) is str for text in (self.prefer, self.holder))
            and all(each is None or type(each) in (int, float) for each in (self.time_s, self.wait_s, self.start_at))
        )

    @property
    def size(self) -> int:
        return self.gpus * self.node_count

    def for_coordinator(self, knows_queue: bool) -> dict[str, Any]:
        """An older coordinator refuses fields that it does not know, so it gets them only if they are in use."""
        unused = () if knows_queue or self.preemptible or self.start_at else ("preemptible", "start_at")
        return {key: value for key, value in asdict(self).items() if key not in (*NOT_FROM_CLIENTS, *unused)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        values: dict[str, Any] = {key: tuple(item) if isinstance(item, list) else item for key, item in data.items()}
        values["kind"] = Kind(data["kind"])
        return cls(**values)
