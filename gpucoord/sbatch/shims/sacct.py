"""`sacct`: jobs that wait, run or have ended. A job that has started has one step, which is `ID.batch`."""

import argparse
import os
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from gpucoord.api.backend import Backend
from gpucoord.common.strings import excerpt, printable
from gpucoord.node_programs.jobs.slurm_notation import long_span, node_list
from gpucoord.sbatch import values
from gpucoord.sbatch.shims import spelling
from gpucoord.sbatch.shims.jobs import Job, JobId, Queue, read_states
from gpucoord.sbatch.shims.options import Options, not_built, split_list

USUAL = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
BRIEF = "JobID,State,ExitCode"
KIB_IN = {"K": 1, "M": 2**10, "G": 2**20, "T": 2**30}
STEP = ".batch"


class Memory(NamedTuple):
    """A size, which --units may ask for in another unit."""

    mib: int
    usual: str


Value = str | int | Memory | None


class Field(NamedTuple):
    width: int  # Below zero, the column is aligned left.
    of_job: Callable[[Job], Value]
    of_step: Callable[[Job], Value] | None = None  # None means that the step has the job's value.


def _nothing(job: Job) -> None:
    return None


def _measured(mib: int | None) -> Memory | None:
    return None if mib is None else Memory(mib, f"{mib * 1024}K")


def _asked_memory(job: Job) -> Memory | None:
    mib = (job.lease.get("memory_mib") or 0) * job.lease["node_count"]
    return Memory(mib, spelling.size(mib)) if mib else None


def _cpu_time(job: Job) -> str | None:
    usage = job.lease.get("usage")
    return long_span(usage["mean_cpus"] * job.elapsed_s) if usage and usage["mean_cpus"] is not None else None


def _step_state(job: Job) -> str:
    is_killed = job.state == "TIMEOUT" or (job.state == "FAILED" and job.lease["signal"])
    return "CANCELLED" if is_killed else job.state


def _limit_minutes(job: Job) -> Value:
    return "UNLIMITED" if job.limit_s is None else -int(-job.limit_s // 60)


FIELDS = {
    "JobID": Field(-12, lambda job: job.id, lambda job: job.id + STEP),
    "JobIDRaw": Field(-12, lambda job: job.raw_id, lambda job: job.raw_id + STEP),
    "JobName": Field(10, lambda job: job.name, lambda job: "batch"),
    "User": Field(9, lambda job: job.owner, _nothing),
    "Comment": Field(14, lambda job: job.lease["note"], _nothing),
    "Start": Field(19, lambda job: spelling.moment(job.started_at, "Unknown" if job.is_live else "None")),
    "State": Field(10, lambda job: job.state, _step_state),
    "Submit": Field(19, lambda job: spelling.moment(job.submitted_at, "Unknown")),
    "Elapsed": Field(10, lambda job: long_span(job.elapsed_s)),
    "ElapsedRaw": Field(10, lambda job: job.elapsed_s),
    "End": Field(19, lambda job: spelling.moment(job.ended_at, "Unknown")),
    "ExitCode": Field(8, lambda job: job.exit_code),
    "Reason": Field(22, lambda job: job.reason if job.is_live else "None", _nothing),
    "Timelimit": Field(10, lambda job: long_span(job.limit_s), _nothing),
    "TimelimitRaw": Field(10, _limit_minutes, _nothing),
    "NodeList": Field(15, lambda job: node_list(job.nodes) or "None assigned", lambda job: job.nodes[0]),
    "NNodes": Field(8, lambda job: job.lease["node_count"], lambda job: 1),
    "NCPUS": Field(10, lambda job: job.cpus, lambda job: job.cpus // job.lease["node_count"]),
    "AllocCPUS": Field(10, lambda job: job.cpus, lambda job: job.cpus // job.lease["node_count"]),
    "AllocNodes": Field(10, lambda job: len(job.nodes), lambda job: 1),
    "AllocTRES": Field(10, lambda job: job.tres if job.nodes else None),
    "ReqCPUS": Field(8, lambda job: job.cpus),
    "ReqMem": Field(10, _asked_memory, _nothing),
    "ReqNodes": Field(8, lambda job: job.lease["node_count"]),
    "ReqTRES": Field(10, lambda job: job.tres, _nothing),
    "CPUTime": Field(10, lambda job: long_span(job.cpus * job.elapsed_s)),
    "CPUTimeRAW": Field(10, lambda job: job.cpus * job.elapsed_s),
    "TotalCPU": Field(10, _cpu_time),
    "MaxRSS": Field(
        10, _nothing, lambda job: _measured(it["peak_memory_mib"] if (it := job.lease.get("usage")) else None)
    ),
    "AveRSS": Field(
        10, _nothing, lambda job: _measured(it["mean_memory_mib"] if (it := job.lease.get("usage")) else None)
    ),
    "Partition": Field(10, lambda job: values.PARTITION, _nothing),
    # Slurm, too, leaves a field empty when it has no value. Guides name these in their usual formats.
    **dict.fromkeys(("Account", "Cluster", "QOS", "MaxVMSize", "AveCPU"), Field(10, _nothing)),
    "NTasks": Field(8, _nothing),
}


def options() -> Options:
    parser = Options("sacct", "List jobs, also those that have ended. The default is your own since midnight.")
    parser.listing("-j", "--jobs", about="List only these jobs, whenever they ran.")
    parser.listing("-u", "--user", about="List the jobs of these people.")
    parser.switch("-a", "--allusers", about="List everybody's jobs.")
    parser.listing("--name", about="List only the jobs with these names.")
    parser.listing("-s", "--state", about="List only these states.")
    parser.listing("-N", "--nodelist", about="List only the jobs on these nodes.")
    parser.add_argument("-S", "--starttime", metavar="TIME", help="Leave out the jobs that had ended before this.")
    parser.add_argument("-E", "--endtime", metavar="TIME", help="Leave out the jobs that were submitted after this.")
    parser.switch("-X", "--allocations", about="Leave out the steps.")
    parser.switch("--array", about="Give each waiting member of an array a line of its own.")
    parser.listing("-o", "--format", "--fields", about=f"Choose the columns, as in JobName%%30: {', '.join(FIELDS)}.")
    parser.switch("-b", "--brief", about="Print only the id, the state and the exit code.")
    parser.switch("-n", "--noheader", about="Print no titles.")
    parser.switch("-p", "--parsable", about="Put | after each field.")
    parser.switch("-P", "--parsable2", about="Put | between the fields.")
    parser.add_argument("--delimiter", default="|", help="Use this in place of |.")
    parser.add_argument("--units", type=str.upper, choices=KIB_IN, help="Write sizes in this unit.")
    for flags in (("-r", "--partition"), ("-A", "--accounts"), ("-q", "--qos")):
        parser.ignored(*flags, has_value=True)
    parser.ignored("-L", "--allclusters", "--local", "--noconvert")
    return parser


def run(args: argparse.Namespace, backend: Backend) -> int:
    usual = BRIEF if args.brief else os.environ.get("SACCT_FORMAT") or USUAL
    chosen = [_column(word) for part in args.format or split_list(usual) for word in part.split()]
    whole = [word for word in args.jobs if not word.endswith(STEP)]
    rows: list[list[Value]] = [] if args.noheader else [[name for name, _ in chosen]]
    for job in _find(args, backend):
        if not args.jobs or whole:
            rows.append([field.of_job(job) for _, field in chosen])
        if job.started_at and job.nodes and not args.allocations:
            rows.append([(field.of_step or field.of_job)(job) for _, field in chosen])
    table = [[_text(value, args.units) for value in row] for row in rows]
    if args.parsable or args.parsable2:
        # A name that holds the delimiter would shift the fields after it, and so could pass for a state.
        is_typed = [bool(args.delimiter) and name in ("JobName", "Comment", "User") for name, _ in chosen]
        for cells in table:
            safe = (it.replace(args.delimiter, "_") if typed else it for it, typed in zip(cells, is_typed, strict=True))
            print(args.delimiter.join(safe) + args.delimiter * (not args.parsable2))
        return 0
    widths = [field.width for _, field in chosen]
    if not args.noheader:
        table[0] = [title[: abs(width)] for title, width in zip(table[0], widths, strict=True)]
        table.insert(1, ["-" * abs(width) for width in widths])
    for cells in table:
        print("".join(map(_fit, cells, widths)))
    return 0


def _find(args: argparse.Namespace, backend: Backend) -> list[Job]:
    now, states, nodes = (
        time.time(),
        read_states(args.state),
        set(values.host_names("nodelist", ",".join(args.nodelist))),
    )
    since = spelling.read_moment(args.starttime or "today", now) if args.starttime or not args.jobs else 0
    until = spelling.read_moment(args.endtime, now) if args.endtime else None
    ids, queue = [JobId.read(word.removesuffix(STEP)) for word in args.jobs], Queue(backend, with_ended=True)
    only_mine = not (ids or args.user or args.allusers)
    found = queue.named(ids) if ids else queue.live() + queue.ended(since, queue.you["account"] if only_mine else None)
    jobs = [
        each
        for job in found
        if (not only_mine or queue.is_mine(job))
        and (not args.user or job.is_of(args.user))
        and (not states or job.state in states)
        and (not args.name or job.name in args.name)
        and (not nodes or nodes.intersection(job.nodes))
        and (job.ended_at is None or job.ended_at >= since)
        and (until is None or (job.submitted_at or 0) <= until)
        for each in (job.one_by_one() if args.array else [job])
    ]
    return sorted(jobs, key=lambda job: (int(job.parent_id), job.members))


def _column(word: str) -> tuple[str, Field]:
    """Read `JobName%30`. As in Slurm, the start of a field's name is enough."""
    match = re.fullmatch(r"(\w+)(?:%(-?[0-9]{1,4})?)?", word)
    names = [name for name in FIELDS if match and name.lower().startswith(match[1].lower())]
    if not (match and names):
        raise not_built("sacct", f"the field {excerpt(word)!r}")
    name = next((each for each in names if len(each) == len(match[1])), names[0])
    return name, FIELDS[name]._replace(width=int(match[2] or 0) or FIELDS[name].width)


def _text(value: Value, unit: str | None) -> str:
    if isinstance(value, Memory):
        return f"{value.mib * 1024 / KIB_IN[unit]:.2f}".removesuffix(".00") + unit if unit else value.usual
    return "" if value is None else printable(str(value))


def _fit(text: str, width: int) -> str:
    room = abs(width)
    text = text if len(text) <= room else text[: room - 1] + "+"
    return (text.ljust(room) if width < 0 else text.rjust(room)) + " "
