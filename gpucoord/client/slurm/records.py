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

from gpucoord.client.slurm.access import LoginNode, Refused
from gpucoord.model.units import DAY

MARK = f"~{os.urandom(6).hex()}~"
SQUEUE = (
    *("ArrayJobID", "ArrayTaskID", "JobID", "UserName", "State", "Reason", "SubmitTime", "StartTime", "EndTime"),
    *(
        "TimeLimit",
        "NodeList",
        "NumNodes",
        "tres-alloc",
        "tres-per-node",
        "exit_code",
        "PriorityLong",
        "Comment",
        "Name",
    ),
)
SACCT = (
    *("JobID", "JobIDRaw", "User", "State", "Reason", "Submit", "Start", "End", "Timelimit", "NodeList", "NNodes"),
    *("ReqTRES", "ExitCode", "Comment", "JobName"),
)
SINFO = ("NodeList", "StateLong", "Gres", "GresUsed", "Reason")
NO_LIMIT_S = 365 * DAY  # what an unlimited job shows once it runs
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
    try:
        fields = ",".join(f"{field}:{MARK}" for field in SQUEUE)
        text = login.run(
            "squeue", "--noheader", "--all", "--states=all", f"--Format={fields}", *[f"--jobs={job}"] * bool(job)
        )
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
    fields = ",".join(f"{field}:{MARK}" for field in SINFO)
    rows = _rows(login.run("sinfo", "--noheader", "--Node", f"--Format={fields}"), SINFO)
    return list(
        {row["NodeList"]: row for row in rows if gres(row["Gres"])}.values()
    )  # each partition repeats its nodes


def granted(login: LoginNode, job: str | None = None) -> dict[str, list[tuple[str, int]]]:
    """By raw id, the node and index of each GPU of running jobs. Only `scontrol` tells."""
    found: dict[str, list[tuple[str, int]]] = {}
    with contextlib.suppress(Refused):
        for entry in re.split(
            r"(?m)^JobId=", login.run("scontrol", "-d", "-o", "show", "job", *[job or ""] * bool(job))
        )[1:]:
            parts = re.findall(r" Nodes=(\S+) CPU_IDs=\S+ Mem=\S+ GRES(?:_IDX)?=(\S*)", entry)
            found[entry.partition(" ")[0]] = [
                (node, index) for names, held in parts for node in hosts(names) for index in indexes(held)
            ]
    return found


def gres(text: str) -> list[tuple[str | None, int]]:
    """The types and counts in `gpu:a100:4(S:0-1),gpu:2`."""
    found = re.findall(
        r"(?:^|,)(?:gres[:/])?gpu\b(?::([^:,=()]*[^:,=()0-9][^:,=()]*|[0-9]+(?=[:=])))?(?:[:=]([0-9]+))?", text
    )
    return [(kind or None, int(number or 1)) for kind, number in found]


def indexes(text: str) -> list[int]:
    return [number for listed in re.findall(r"gpu\b[^,]*?\(IDX:([0-9,-]+)\)", text) for number in _numbers(listed)]


def hosts(text: str) -> list[str]:
    """The names in `n[01-03,7],big`."""
    names = []
    for word in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        match = re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", word)
        for part in match[2].split(",") if match else ():
            first, _, last = part.partition("-")
            numbers = range(int(first), int(last or first) + 1)
            names += [
                name
                for each in numbers
                for name in hosts(f"{match and match[1]}{each:0{len(first)}}{match and match[3]}")
            ]
        names += [] if match else [word]
    return names


def _rows(text: str, fields: Sequence[str]) -> Iterator[dict[str, str]]:
    cells = text.split(MARK)[:-1]
    for first in range(0, len(cells) - len(fields) + 1, len(fields)):
        row = [cells[first].strip(), *cells[first + 1 : first + len(fields)]]
        yield {
            field: "" if cell in ("(null)", "N/A", "None", "None assigned") else cell
            for field, cell in zip(fields, row, strict=True)
        }


def _numbers(text: str) -> tuple[int, ...]:
    found = re.findall(r"([0-9]+)(?:-([0-9]+)(?::([0-9]+))?)?", text.partition("%")[0])
    return tuple(
        each for first, last, step in found for each in range(int(first), int(last or first) + 1, int(step or 1))
    )


def _moment(text: str) -> float | None:
    return float(text) if text.isdigit() else None


def _limit(text: str) -> float | None:
    match = re.fullmatch(r"(?:([0-9]+)-)?(?:([0-9]+):)?([0-9]+):([0-9]+)", text)
    seconds = (
        sum(int(part or 0) * unit for part, unit in zip(match.groups(), (DAY, 3600, 60, 1), strict=True))
        if match
        else 0
    )
    return float(seconds) if 0 < seconds < NO_LIMIT_S else None


def _gpu_count(tres: str) -> int:
    return max(map(int, re.findall(r"gres/gpu(?::[^=,]+)?=([0-9]+)", tres)), default=0)


def _from_squeue(row: dict[str, str]) -> Record:
    status, node_count = int(row["exit_code"] or 0), int(re.sub(r"\D.*", "", row["NumNodes"]) or 1)
    return Record(
        job=row["ArrayJobID"] if row["ArrayTaskID"] else row["JobID"],
        members=_numbers(row["ArrayTaskID"]),
        raw_id=row["JobID"],
        user=row["UserName"],
        state=row["State"],
        reason=row["Reason"],
        submitted_at=_moment(row["SubmitTime"]),
        started_at=_moment(row["StartTime"]),
        ended_at=_moment(row["EndTime"]),
        limit_s=_limit(row["TimeLimit"]),
        nodes=tuple(hosts(row["NodeList"])),
        node_count=node_count,
        gpus=_gpu_count(row["tres-alloc"]) or node_count * sum(number for _, number in gres(row["tres-per-node"])),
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
        members=_numbers(members),
        raw_id=row["JobIDRaw"],
        user=row["User"],
        state=row["State"].partition(" ")[0],
        reason=row["Reason"],
        submitted_at=_moment(row["Submit"]),
        started_at=_moment(row["Start"]),
        ended_at=_moment(row["End"]),
        limit_s=_limit(row["Timelimit"]),
        nodes=tuple(hosts(row["NodeList"])),
        node_count=int(re.sub(r"\D.*", "", row["NNodes"]) or 1),
        gpus=_gpu_count(row["ReqTRES"]),
        exit_code=int(exit_code or 0),
        signal=int(signal or 0),
        priority=0,
        comment=row["Comment"],
        name=row["JobName"],
    )
