"""`squeue`: the leases that wait or run."""

import argparse
import os
import time

from gpucoord.api.backend import Backend
from gpucoord.common.errors import GpuError
from gpucoord.node_programs.jobs.slurm_notation import node_list
from gpucoord.sbatch import values
from gpucoord.sbatch.shims import columns, spelling
from gpucoord.sbatch.shims.columns import Field
from gpucoord.sbatch.shims.jobs import LIVE_STATES, SHORT_STATES, Job, JobId, Queue, read_states
from gpucoord.sbatch.shims.options import Options, not_built, split_list

USUAL = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
STARTS = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
REMEMBERED_S = 300  # as Slurm's MinJobAge


def _where_or_why(job: Job) -> str:
    return node_list(job.nodes) if job.reason == "None" else f"({job.reason})"


def _time_left(job: Job) -> str:
    return spelling.short_span(None if job.limit_s is None else job.limit_s - job.elapsed_s)


FIELDS: list[Field[Job]] = [
    Field("i", "jobarrayid", "JOBID", lambda job: job.id),
    Field("A", "jobid", "JOBID", lambda job: job.raw_id),
    Field("F", "arrayjobid", "ARRAY_JOB_ID", lambda job: job.parent_id),
    Field("K", "arraytaskid", "ARRAY_TASK_ID", lambda job: job.indexes or "N/A"),
    Field("j", "name", "NAME", lambda job: job.name),
    Field("u", "username", "USER", lambda job: job.owner),
    Field("k", "comment", "COMMENT", lambda job: job.lease["note"] or "(null)"),
    Field("T", "state", "STATE", lambda job: job.state),
    Field("t", "statecompact", "ST", lambda job: SHORT_STATES[job.state]),
    Field("r", "reason", "REASON", lambda job: job.reason),
    Field("R", "reasonlist", "NODELIST(REASON)", _where_or_why),
    Field("E", "dependency", "DEPENDENCY", lambda job: job.dependency),
    Field("N", "nodelist", "NODELIST", lambda job: node_list(job.nodes)),
    Field("B", "batchhost", "EXEC_HOST", lambda job: next(iter(job.nodes), "n/a")),
    Field("D", "numnodes", "NODES", lambda job: job.lease["node_count"]),
    Field("C", "numcpus", "CPUS", lambda job: job.cpus),
    Field("c", "mincpus", "MIN_CPUS", lambda job: job.lease.get("cpus") or 1),
    Field("m", "minmemory", "MIN_MEMORY", lambda job: spelling.size(job.lease.get("memory_mib") or 0)),
    Field("b", "tres-per-node gres", "TRES_PER_NODE", lambda job: job.gres),
    Field("", "tres-alloc tres", "TRES_ALLOC", lambda job: job.tres),
    Field("M", "timeused", "TIME", lambda job: spelling.short_span(job.elapsed_s), is_never_cut=True),
    Field("l", "timelimit", "TIME_LIMIT", lambda job: spelling.short_span(job.limit_s), is_never_cut=True),
    Field("L", "timeleft", "TIME_LEFT", _time_left, is_never_cut=True),
    Field("V", "submittime", "SUBMIT_TIME", lambda job: spelling.moment(job.submitted_at, "N/A")),
    Field("S", "starttime", "START_TIME", lambda job: spelling.moment(job.expected_start, "N/A")),
    Field("e", "endtime", "END_TIME", lambda job: spelling.moment(job.expected_end, "N/A")),
    Field("", "exit_code", "EXIT_CODE", lambda job: job.exit_code),
    Field("P", "partition", "PARTITION", lambda job: values.PARTITION),
    # Leases have none of these. They are here because many people keep a format in their start-up files.
    Field("a", "account", "ACCOUNT", lambda job: "(null)"),
    Field("q", "qos", "QOS", lambda job: "(null)"),
    Field("f", "feature", "FEATURES", lambda job: "(null)"),
    Field("v", "reservation", "RESERVATION", lambda job: "(null)"),
    Field("Y", "schednodes", "SCHEDNODES", lambda job: "(null)"),
    Field("Q", "prioritylong", "PRIORITY", lambda job: "N/A"),
    Field("p", "priority", "PRIORITY", lambda job: "N/A"),
]


def options() -> Options:
    parser, (letters, names) = Options("squeue", "List the jobs that wait or run."), columns.field_help(FIELDS)
    parser.add_argument("-j", "--jobs", "--job", nargs="?", const="", action="append", help="List only these jobs.")
    parser.listing("-u", "--user", "--users", about="List only the jobs of these people.")
    parser.switch("--me", about="List only your own jobs.")
    parser.listing("-n", "--name", about="List only the jobs with these names.")
    parser.listing("-t", "--states", about="List only these states. `all` adds the jobs that have just ended.")
    parser.listing("-w", "--nodelist", about="List only the jobs on these nodes.")
    parser.switch("-r", "--array", about="Give each waiting member of an array a line of its own.")
    parser.add_argument("-o", "--format", help=letters)
    parser.add_argument("-O", "--Format", help=names)
    parser.listing("-S", "--sort", about="Sort by these letters of --format. A minus before one reverses it.")
    parser.switch("-h", "--noheader", about="Print no titles.")
    parser.switch("-l", "--long", about="Print more columns.")
    parser.switch("--start", about="List the waiting jobs, with their expected starts.")
    for flags in (("-p", "--partition"), ("-A", "--account"), ("-q", "--qos")):
        parser.ignored(*flags, has_value=True)
    parser.ignored("-a", "--all", "--local", "--noconvert")
    return parser


def run(args: argparse.Namespace, backend: Backend) -> int:
    layout, ids = _layout(args), [JobId.read(word) for text in args.jobs or () for word in split_list(text)]
    states = read_states(args.states) or ({"PENDING"} if args.start else set(LIVE_STATES.values()))
    with_ended = not states <= set(LIVE_STATES.values())
    queue, nodes = Queue(backend, with_ended), set(values.host_names("nodelist", ",".join(args.nodelist)))
    if len(ids) == 1 and not queue.lease(ids[0].lease):  # With several ids, Slurm does not complain.
        raise GpuError("Invalid job id specified")
    found = queue.named(ids) if ids else queue.live() + (queue.ended(time.time() - REMEMBERED_S) if with_ended else [])
    jobs = [
        each
        for job in found
        if job.state in states
        and (not args.user or job.is_of(args.user))
        and (not args.me or queue.is_mine(job))
        and (not args.name or job.name in args.name)
        and (not nodes or nodes.intersection(job.nodes))
        for each in (job.one_by_one() if args.array else [job])
    ]
    jobs.sort(key=lambda job: (job.state != "PENDING", job.lease["position"] or 2**31, int(job.parent_id), job.members))
    for key in reversed(args.sort):
        _sort(jobs, key)
    if args.long and not args.noheader:
        print(time.asctime())
    for line in layout.lines(jobs, not args.noheader):
        print(line)
    return 0


def _layout(args: argparse.Namespace) -> columns.Layout[Job]:
    letters = args.format or (STARTS if args.start else LONG if args.long else os.environ.get("SQUEUE_FORMAT"))
    if names := args.Format or (None if letters else os.environ.get("SQUEUE_FORMAT2")):
        return columns.by_names("squeue", names, FIELDS)
    return columns.by_letters("squeue", letters or USUAL, FIELDS)


def _sort(jobs: list[Job], key: str) -> None:
    field = next((each for each in FIELDS if each.letter and each.letter == key.lstrip("+-")), None)
    if field is None:
        raise not_built("squeue", f"--sort={key}")

    def order(job: Job) -> tuple[object, ...]:
        if field.letter in "iAF":
            return int(job.parent_id), job.members
        text = str(field.value(job))
        return (len(text), text) if field.letter in "MlLDCc" else (text,)  # A longer number or time is larger.

    jobs.sort(key=order, reverse=key.startswith("-"))
