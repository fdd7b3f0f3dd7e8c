"""Asking Slurm about jobs and nodes. Fields are asked for by name, between marks that no user's text can hold."""

import base64
import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gpucoord.client.slurm import notation
from gpucoord.client.slurm.access import LoginNode, Refused

MARK = f"~{os.urandom(6).hex()}~"
SQUEUE = (
    *("ArrayJobID", "ArrayTaskID", "JobID", "UserName", "State", "Reason", "SubmitTime", "StartTime", "EndTime"),
    *("TimeLimit", "NodeList", "NumNodes", "tres-alloc", "tres-per-node", "exit_code", "PriorityLong"),
    *("Comment", "Name"),
)
SACCT = (
    *("JobID", "JobIDRaw", "User", "State", "Reason", "Submit", "Start", "End", "Timelimit", "NodeList", "NNodes"),
    *("ReqTRES", "ExitCode", "Comment", "JobName"),
)
SINFO = ("NodeList", "StateLong", "Gres", "GresUsed", "Reason")
BLANKS = ("(null)", "N/A", "None", "None assigned")
ABOUT = {"kind": str, "note": str, "model": str, "snapshot": str, "size": int, "at_once": int, "after": list}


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
    started_at: float | None  # or when it is expected to
    ended_at: float | None
    limit_s: float | None
    nodes: tuple[str, ...]
    node_count: int
    gpus: int
    exit_code: int
    signal: int
    priority: int
    comment: str
    name: str

    @cached_property
    def about(self) -> dict[str, Any]:
        return read_about(self.comment)


def write_about(token: str, **facts: object) -> str:
    known = {key: value for key, value in facts.items() if value}
    return f"gpucoord:{token}:{base64.urlsafe_b64encode(json.dumps(known).encode()).decode()}"


def read_about(comment: str) -> dict[str, Any]:
    """Anybody can write any comment."""
    with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
        if match := re.fullmatch(r"gpucoord:([0-9a-f]{32}):([\w=-]+)", comment):
            facts = json.loads(base64.urlsafe_b64decode(match[2]))
            return {key: value for key, value in facts.items() if type(value) is ABOUT.get(key)} | {"token": match[1]}
    return {}


def in_controller(login: LoginNode, job: str | None = None) -> list[Record]:
    """Those that have not ended, and those that did in the last few minutes."""
    which = [f"--jobs={job}"] if job else []
    try:
        text = login.run("squeue", "--noheader", "--all", "--states=all", _format(SQUEUE), *which)
    except Refused as error:
        if "Invalid job id" in str(error):
            return []
        raise
    return [_from_squeue(row) for row in _rows(text, SQUEUE)]


def in_accounts(login: LoginNode, *which: str) -> list[Record] | None:
    """None where the cluster keeps no accounts."""
    try:
        form = ("--noheader", "--parsable", "--allocations", f"--delimiter={MARK}", f"--format={','.join(SACCT)}")
        return [_from_sacct(row) for row in _rows(login.run("sacct", *form, *which), SACCT)]
    except Refused:
        return None


def nodes(login: LoginNode) -> list[dict[str, str]]:
    """Those with GPUs, once each, though every partition lists its own."""
    rows = _rows(login.run("sinfo", "--noheader", "--Node", _format(SINFO)), SINFO)
    return list({row["NodeList"]: row for row in rows if notation.gres(row["Gres"])}.values())


def granted(login: LoginNode, job: str | None = None) -> dict[str, list[tuple[str, int]]]:
    """By raw id, the node and index of each GPU of running jobs. Only `scontrol` tells."""
    try:
        text = login.run("scontrol", "-d", "-o", "show", "job", *([job] if job else []))
    except Refused:
        return {}
    return {entry.partition(" ")[0]: _gpus_of(entry) for entry in re.split(r"(?m)^JobId=", text)[1:]}


def _gpus_of(entry: str) -> list[tuple[str, int]]:
    parts = re.findall(r" Nodes=(\S+) CPU_IDs=\S+ Mem=\S+ GRES(?:_IDX)?=(\S*)", entry)
    return [
        (node, index) for names, held in parts for node in notation.hosts(names) for index in notation.indexes(held)
    ]


def _format(fields: Sequence[str]) -> str:
    return "--Format=" + ",".join(f"{field}:{MARK}" for field in fields)


def _rows(text: str, fields: Sequence[str]) -> Iterator[dict[str, str]]:
    cells = text.split(MARK)[:-1]
    for first in range(0, len(cells) - len(fields) + 1, len(fields)):
        row = [cells[first].strip(), *cells[first + 1 : first + len(fields)]]
        yield {field: "" if cell in BLANKS else cell for field, cell in zip(fields, row, strict=True)}


def _moment(text: str) -> float | None:
    return float(text) if text.isdigit() else None


def _node_count(text: str) -> int:
    """The least, of a range."""
    return int(re.sub(r"\D.*", "", text) or 1)


def _from_squeue(row: dict[str, str]) -> Record:
    status, node_count = int(row["exit_code"] or 0), _node_count(row["NumNodes"])
    return Record(
        job=row["ArrayJobID"] if row["ArrayTaskID"] else row["JobID"],
        members=notation.numbers(row["ArrayTaskID"]),
        raw_id=row["JobID"],
        user=row["UserName"],
        state=row["State"],
        reason=row["Reason"],
        submitted_at=_moment(row["SubmitTime"]),
        started_at=_moment(row["StartTime"]),
        ended_at=_moment(row["EndTime"]),
        limit_s=notation.read_limit(row["TimeLimit"]),
        nodes=tuple(notation.hosts(row["NodeList"])),
        node_count=node_count,
        gpus=notation.gpus_in_tres(row["tres-alloc"]) or node_count * notation.gpus_in_gres(row["tres-per-node"]),
        exit_code=status >> 8 & 255,
        signal=status & 127,
        priority=int(row["PriorityLong"] or 0),
        comment=row["Comment"],
        name=row["Name"],
    )


def _from_sacct(row: dict[str, str]) -> Record:
    (job, _, members), (exit_code, _, signal) = row["JobID"].partition("_"), row["ExitCode"].partition(":")
    return Record(
        job=job,
        members=notation.numbers(members),
        raw_id=row["JobIDRaw"],
        user=row["User"],
        state=row["State"].partition(" ")[0],
        reason=row["Reason"],
        submitted_at=_moment(row["Submit"]),
        started_at=_moment(row["Start"]),
        ended_at=_moment(row["End"]),
        limit_s=notation.read_limit(row["Timelimit"]),
        nodes=tuple(notation.hosts(row["NodeList"])),
        node_count=_node_count(row["NNodes"]),
        gpus=notation.gpus_in_tres(row["ReqTRES"]),
        exit_code=int(exit_code or 0),
        signal=int(signal or 0),
        priority=0,
        comment=row["Comment"],
        name=row["JobName"],
    )
