"""Asking Slurm about jobs and nodes. Fields are asked for by name, because their order and the JSON forms change."""

import base64
import contextlib
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict, TypeVar

import msgspec

from gpucoord.common.errors import GpuError
from gpucoord.node_programs.jobs.slurm_notation import host_names
from gpucoord.slurm import notation
from gpucoord.slurm.access import LoginNode, Refused

T = TypeVar("T")
U = TypeVar("U")

MARK = f"~{os.urandom(6).hex()}~"  # This ends each field. It is random, so that no user's text can contain it.
BLANKS = ("(null)", "N/A", "None", "None assigned")
SQUEUE = (
    *("ArrayJobID", "ArrayTaskID", "JobID", "UserName", "State", "Reason", "SubmitTime", "StartTime", "EndTime"),
    *("TimeLimit", "NodeList", "NumNodes", "NumTasks", "Sockets", "exit_code", "PriorityLong"),
    *("tres-alloc", "tres-per-job", "tres-per-node", "tres-per-task", "tres-per-socket"),
    *("Comment", "Name"),
)
SACCT = (
    *("JobID", "JobIDRaw", "User", "State", "Reason", "Submit", "Start", "End", "Timelimit", "NodeList", "NNodes"),
    *("ReqTRES", "ExitCode", "Comment", "JobName"),
)
STEPS = ("JobIDRaw", "ElapsedRaw", "TotalCPU", "TRESUsageInTot")
SINFO = ("NodeList", "StateLong", "CPUs", "CPUsState", "CPUsLoad", "Memory", "AllocMem", "Gres", "GresUsed", "Reason")


class About(TypedDict, total=False):
    """The parts of a request that Slurm has no field for. They are kept in the job's comment."""

    token: str
    kind: str
    note: str
    project: str
    model: str
    snapshot: str
    gpus: int
    cpus: int  # this and the next are for each node
    memory_mib: int
    size: int
    at_once: int
    after: list[str]


@dataclass(frozen=True)
class Record:
    """A job, a member of an array, or those members that have yet to start."""

    job: str  # an array's own id, for its members
    members: tuple[int, ...]
    raw_id: str
    user: str
    state: str
    reason: str
    submitted_at: float | None
    started_at: float | None  # for a job that waits, when it is expected to start
    ended_at: float | None
    limit_s: float | None
    nodes: tuple[str, ...]
    node_count: int
    listed_gpus: int | None  # None if Slurm's count of GPUs cannot be read
    exit_code: int | None
    signal: int
    priority: int
    comment: str
    name: str

    @cached_property
    def about(self) -> About:
        """Anybody can write any comment, so one with a value of the wrong type counts as not ours."""
        with contextlib.suppress(ValueError, RecursionError):
            if match := re.fullmatch(r"gpucoord:([0-9a-f]{32}):([\w=-]+)", self.comment):
                return {**msgspec.convert(json.loads(base64.urlsafe_b64decode(match[2])), About), "token": match[1]}
        return {}

    @property
    def gpus(self) -> int | None:
        """A job from `gpu` has the GPUs that it asked for, even where Slurm's accounts do not say so."""
        return self.about.get("gpus", self.listed_gpus or None) if self.about else self.listed_gpus

    @property
    def is_lease(self) -> bool:
        """A cluster may have many jobs without GPUs. Of those, only the ones from `gpu` are shown."""
        return bool(self.about) or self.gpus != 0


@dataclass(frozen=True)
class NodeRecord:
    name: str
    state: str
    reason: str
    cpus: int | None
    granted_cpus: int | None
    load: float | None
    memory_mib: int | None
    granted_mib: int | None
    models: tuple[str | None, ...]  # one for each GPU
    used: Sequence[int] | None  # indexes; None if that cannot be read


@dataclass(frozen=True)
class Step:
    name: str  # `batch`, `extern` or a number
    seconds: int
    cpu_s: float | None
    memory_mib: int | None  # the sum of its tasks' peaks


class Row:
    """One row of a command's output. A field that cannot be read is reported, and the rest of the row is used."""

    def __init__(self, login: LoginNode, program: str, cells: dict[str, str]) -> None:
        self._login, self._program, self._cells = login, program, cells

    def __getitem__(self, field: str) -> str:
        return "" if self._cells[field] in BLANKS else self._cells[field]

    def read(self, field: str, parse: Callable[[str], T], unknown: U) -> T | U:
        try:
            return parse(self[field])
        except ValueError:
            self._login.note_unread(self._program, field, self[field])
            return unknown

    def job_id(self, field: str) -> str:
        """Raise if the id cannot be read, because nothing else in the row can be trusted then."""
        if not re.match(r"[0-9]+", self[field]):
            raise GpuError(self._login.cannot_read(self._program, field, self[field]))
        return self[field]


def _rows_of(login: LoginNode, program: str, fields: Sequence[str], text: str) -> list[Row]:
    *cells, rest = text.split(MARK)
    if len(cells) % len(fields) or (rest.strip() and not cells):
        odd = (line for line in text.splitlines() if line.count(MARK) != len(fields))
        line = next(odd, text).replace(MARK, "|")
        raise GpuError(login.cannot_read(program, f"a row of {len(fields)} fields, from {fields[0]} on", line))
    rows, strays = [], [rest]
    for first in range(0, len(cells), len(fields)):
        before, _, cell = cells[first].rpartition("\n")
        # A login's banner may come before the first row. Text anywhere else may be what is left of a row.
        strays += [before] if first else re.findall(r"(?m)^[0-9].*", before)
        rows.append(dict(zip(fields, [cell.strip(), *cells[first + 1 : first + len(fields)]], strict=True)))
    if stray := next(filter(str.strip, strays), None):
        login.note_unread(program, "a whole row", stray.strip())
    return [Row(login, program, row) for row in rows]


def write_about(token: str, **facts: object) -> str:
    known = {key: value for key, value in facts.items() if value or key == "gpus"}
    return f"gpucoord:{token}:{base64.urlsafe_b64encode(json.dumps(known).encode()).decode()}"


def in_controller(login: LoginNode, job: str | None = None) -> list[Record]:
    """Return the jobs that have not ended, and those that ended in the last few minutes."""
    which = [f"--jobs={job}"] if job else []
    try:
        text = login.run("squeue", "--noheader", "--all", "--states=all", _format(SQUEUE), *which)
    except Refused as error:
        if "Invalid job id" in str(error):
            return []
        raise
    return [_from_squeue(row) for row in _rows_of(login, "squeue", SQUEUE, text)]


def in_accounts(login: LoginNode, *which: str) -> list[Record] | None:
    """Return the jobs that `sacct` lists, or None if the cluster keeps no accounts."""
    try:
        form = ("--noheader", "--parsable", "--allocations", f"--delimiter={MARK}", f"--format={','.join(SACCT)}")
        return [_from_sacct(row) for row in _rows_of(login, "sacct", SACCT, login.run("sacct", *form, *which))]
    except Refused:
        return None


def nodes(login: LoginNode) -> list[NodeRecord]:
    """Return each node once, although `sinfo` lists it for each of its partitions."""
    found = {}
    for row in _rows_of(login, "sinfo", SINFO, login.run("sinfo", "--noheader", "--Node", _format(SINFO))):
        found[row["NodeList"]] = NodeRecord(
            name=row["NodeList"],
            state=row["StateLong"],
            reason=row["Reason"],
            cpus=row.read("CPUs", notation.least, None),
            memory_mib=mib if (mib := row.read("Memory", notation.least, None)) != 1 else None,  # 1 is Slurm's default
            granted_cpus=row.read("CPUsState", lambda text: notation.least(text.partition("/")[0]), None),
            load=row.read("CPUsLoad", lambda text: float(text) if text else None, None),
            granted_mib=row.read("AllocMem", notation.least, None),
            models=tuple(kind for kind, number in row.read("Gres", notation.gres, ()) for _ in range(number)),
            used=row.read("GresUsed", notation.gpus_in_use, None),
        )
    return list(found.values())


def steps(login: LoginNode, raw_id: str) -> list[Step]:
    """Return the steps of a job that Slurm has measured, which it does only with a JobAcctGatherType."""
    form = ("--noheader", "--parsable", "--noconvert", f"--delimiter={MARK}", f"--format={','.join(STEPS)}")
    try:
        rows = _rows_of(login, "sacct", STEPS, login.run("sacct", *form, f"--jobs={raw_id}"))
    except Refused:
        return []
    return [
        Step(
            name=row["JobIDRaw"].partition(".")[2],
            seconds=row.read("ElapsedRaw", int, 0),
            cpu_s=row.read("TotalCPU", notation.read_span, None),
            memory_mib=row.read("TRESUsageInTot", notation.memory_in_tres, None),
        )
        for row in rows
        if row["JobIDRaw"].startswith(f"{raw_id}.") and row["TRESUsageInTot"]
    ]


def sampled_every_s(login: LoginNode) -> int:
    """Return how often Slurm measures a job's RAM. 0 means that its figures cannot be used."""
    config = login.run("scontrol", "show", "config")
    if not re.search(r"(?m)^ProctrackType\s*=.*cgroup", config):  # It then loses sight of all that runs under tmux.
        return 0
    found = re.search(r"(?mi)^JobAcctGatherFrequency\s*=\s*(?:\S*task=)?([0-9]+)", config)
    return int(found[1]) if found else 0


def lacks_gpu_accounts(login: LoginNode) -> bool:
    """Return whether the cluster keeps accounts that leave GPUs out, as is Slurm's default."""
    config = login.run("scontrol", "show", "config")
    if "AccountingStorageType" not in config:
        login.note_unread("scontrol", "AccountingStorageType", config)
    has_accounts = re.search(r"(?m)^AccountingStorageType\s*=.*slurmdbd", config)
    return bool(has_accounts) and not re.search(r"(?m)^AccountingStorageTRES\s*=.*gres/gpu(,|$)", config)


def granted(login: LoginNode, job: str | None = None) -> dict[str, list[tuple[str, int]]]:
    """Return the node and index of each GPU of running jobs, by raw id. Only `scontrol` shows these."""
    try:
        text = login.run("scontrol", "-d", "-o", "show", "job", *([job] if job else []))
    except Refused:
        return {}
    if not re.search(r"(?m)^(JobId=|No jobs)", text):
        login.note_unread("scontrol", "JobId", text)
    entries = {entry.partition(" ")[0]: entry for entry in re.split(r"(?m)^JobId=", text)[1:]}
    return {job: Row(login, "scontrol", {"GRES": entry}).read("GRES", _gpus_of, []) for job, entry in entries.items()}


def _gpus_of(entry: str) -> list[tuple[str, int]]:
    parts = re.findall(r" Nodes=(\S+) CPU_IDs=\S+ Mem=\S+ GRES(?:_IDX)?=(\S*)", entry)
    return [(node, index) for names, held in parts for node in host_names(names) for index in notation.indexes(held)]


def _format(fields: Sequence[str]) -> str:
    return "--Format=" + ",".join(f"{field}:{MARK}" for field in fields)


def _from_squeue(row: Row) -> Record:
    node_count = row.read("NumNodes", notation.least, None) or 1
    exit_code, signal = row.read("exit_code", notation.read_exit, (None, 0))
    return Record(
        job=row.job_id("ArrayJobID" if row["ArrayTaskID"] else "JobID"),
        members=row.read("ArrayTaskID", notation.numbers, ()),
        raw_id=row["JobID"],
        user=row["UserName"],
        state=row.read("State", notation.read_state, row["State"]),
        reason=row["Reason"],
        submitted_at=row.read("SubmitTime", notation.read_moment, None),
        started_at=row.read("StartTime", notation.read_moment, None),
        ended_at=row.read("EndTime", notation.read_moment, None),
        limit_s=row.read("TimeLimit", notation.read_limit, None),
        nodes=tuple(row.read("NodeList", host_names, [])),
        node_count=node_count,
        listed_gpus=_gpus_in_squeue(row, node_count),
        exit_code=exit_code,
        signal=signal,
        priority=row.read("PriorityLong", notation.least, None) or 0,
        comment=row["Comment"],
        name=row["Name"],
    )


def _gpus_in_squeue(row: Row, node_count: int) -> int | None:
    """Unless a site accounts for GPUs, they show only in the field that matches the option that asked for them."""
    tasks, sockets = (row.read(field, notation.least, None) or 1 for field in ("NumTasks", "Sockets"))
    times = {"tres-per-job": 1, "tres-per-node": node_count, "tres-per-task": tasks}
    times["tres-per-socket"] = sockets * node_count
    counts = [row.read("tres-alloc", notation.gpus_in_tres, None)]
    counts += [(each := row.read(field, notation.gpus_in_gres, None)) and each * times[field] for field in times]
    return next(filter(None, counts), None if None in counts else 0)


def _from_sacct(row: Row) -> Record:
    exit_code, signal = row.read("ExitCode", notation.read_exit, (None, 0))
    return Record(
        job=row.job_id("JobID").partition("_")[0],
        members=row.read("JobID", lambda text: notation.numbers(text.partition("_")[2]), ()),
        raw_id=row["JobIDRaw"],
        user=row["User"],
        state=row.read("State", notation.read_state, row["State"]),
        reason=row["Reason"],
        submitted_at=row.read("Submit", notation.read_moment, None),
        started_at=row.read("Start", notation.read_moment, None),
        ended_at=row.read("End", notation.read_moment, None),
        limit_s=row.read("Timelimit", notation.read_limit, None),
        nodes=tuple(row.read("NodeList", host_names, [])),
        node_count=row.read("NNodes", notation.least, None) or 1,
        listed_gpus=row.read("ReqTRES", notation.gpus_in_tres, None),
        exit_code=exit_code,
        signal=signal,
        priority=0,
        comment=row["Comment"],
        name=row["JobName"],
    )
