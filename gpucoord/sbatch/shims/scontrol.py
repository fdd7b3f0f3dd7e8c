"""The part of `scontrol` that scripts use: showing a job, expanding a list of nodes, and requeueing."""

import argparse
import os
import pwd
import sys
from typing import TYPE_CHECKING

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.client.connect import connect
from gpucoord.client.follow import provenance
from gpucoord.client.follow.tracker import Tracker
from gpucoord.common.errors import BadRequest, GpuError, Unreachable
from gpucoord.common.strings import excerpt, printable
from gpucoord.node_programs.jobs.batch_environment import file_name
from gpucoord.node_programs.jobs.slurm_notation import long_span, node_list
from gpucoord.sbatch import values
from gpucoord.sbatch.shims import spelling
from gpucoord.sbatch.shims.jobs import Job, JobId, Queue
from gpucoord.sbatch.shims.options import Options, not_built, split_list

if TYPE_CHECKING:
    from gpucoord.node_programs.common.json_types import Provenance

Line = dict[str, object]


def options() -> Options:
    parser = Options("scontrol", "Show a job or a list of nodes, or put a running job back in the queue.")
    about = "One of: show job [ID], show hostnames [LIST], show hostlist NAMES, requeue ID."
    parser.add_argument("words", metavar="COMMAND", nargs="*", help=about)
    parser.switch("-o", "--oneliner", about="Print each job on one line.")
    parser.ignored("-a", "--all", "-d", "--details", "--local", "-Q", "--quiet")
    return parser


def run(args: argparse.Namespace) -> int:
    words: list[str] = [*args.words[:1], *"".join(args.words[1:2]).split("=", 1), *args.words[2:]]
    match [word.lower() for word in words[:2]], words[2:]:
        case ["show", "hostname" | "hostnames"], [] | [_] as given:
            if not (names := values.host_names("nodelist", "".join(given) or os.environ.get("SLURM_JOB_NODELIST", ""))):
                raise BadRequest("host list is empty: name the nodes, as in `scontrol show hostnames 'n[1-4]'`")
            print("\n".join(map(printable, names)))
        case ["show", "hostlist" | "hostlistsorted" as kind], [text]:
            names = values.host_names("nodelist", text)
            in_order = sorted(names, key=lambda name: (name.rstrip("0123456789"), len(name), name))
            print(printable(node_list(names if kind == "hostlist" else in_order)))
        case ["show", "job" | "jobs" | "jobid"], [] | [_] as given:
            with connect() as backend:
                _show_jobs(backend, [JobId.read(word) for word in given], args.oneliner)
        case ["requeue", first], rest if first and first != "incomplete":
            with connect() as backend:
                return _requeue(backend, split_list(",".join(rest if first in ("job", "jobid") else [first, *rest])))
        case ["update", *_], _ if any(word.lower().startswith("timelimit") for word in args.words):
            raise BadRequest("scontrol here cannot update a job: to add time, run `gpu extend ID 1h`")
        case _:
            raise not_built("scontrol", f"`{excerpt(' '.join(args.words[:2]))}`" if args.words else "a prompt")
    return 0


def _requeue(backend: Backend, ids: list[str]) -> int:
    """As with `scancel`, a wrong id in an admin's script must not cost somebody else their work."""
    queue, code = Queue(backend, with_ended=False), 0
    for text, job_id in [(text, JobId.read(text)) for text in ids]:
        try:
            if not (lease := queue.lease(job_id.lease)):
                raise GpuError("Invalid job id specified")
            if not queue.is_mine(Job(lease)):
                raise GpuError("Access/permission denied")
            for label in [f"{job_id.lease}.{number}" for number in job_id.members or ()] or [job_id.lease]:
                backend.call(ops.Requeue(lease=label))
        except Unreachable:
            raise
        except GpuError as error:
            print(printable(f"scontrol: error: job {text}: {error}"), file=sys.stderr)
            code = 1
    return code


def _show_jobs(backend: Backend, ids: list[JobId], on_one_line: bool) -> None:
    queue = Queue(backend, with_ended=bool(ids))
    jobs = queue.named(ids) if ids else queue.live()
    if ids and not jobs:
        raise GpuError("Invalid job id specified")
    if not jobs:
        print("No jobs in the system")
    # Commands and paths are private. They are only on the nodes, where the caller's own login reads them.
    labels = {job.lease["id"] for job in jobs if queue.is_mine(job)}
    trackers = [Tracker.find(backend, label, lambda _: None) for label in labels]
    private = provenance.of_leases(backend, trackers) if trackers else {}
    for job in jobs:
        lines = [*_public_lines(job), *_private_lines(job, private.get(job.lease["id"]))]
        texts = [printable(" ".join(f"{key}={value}" for key, value in line.items())) for line in lines if line]
        print(" ".join(texts) if on_one_line else "\n   ".join(texts) + "\n")


def _public_lines(job: Job) -> list[Line]:
    lease, mib = job.lease, job.lease.get("memory_mib")
    array: Line = {"ArrayJobId": job.parent_id, "ArrayTaskId": job.indexes} if job.members else {}
    return [
        {"JobId": job.raw_id, **array, "JobName": job.name},
        {"UserId": f"{job.owner}({_uid(lease['account'])})"},
        {"JobState": job.state, "Reason": job.reason, "Dependency": job.dependency},
        {"Restarts": lease["restarts"], "ExitCode": job.exit_code},
        {"RunTime": long_span(job.elapsed_s), "TimeLimit": long_span(job.limit_s)},
        {"SubmitTime": spelling.moment(job.submitted_at, "Unknown")},
        {
            "StartTime": spelling.moment(job.expected_start, "Unknown"),
            "EndTime": spelling.moment(job.expected_end, "Unknown"),
        },
        {"Partition": values.PARTITION},
        {"NodeList": node_list(job.nodes) or "(null)"},
        {"BatchHost": job.nodes[0]} if job.nodes else {},
        {"NumNodes": lease["node_count"], "NumCPUs": job.cpus},
        {"TRES": job.tres},
        {"MinCPUsNode": lease.get("cpus") or 1, "MinMemoryNode": spelling.size(mib) if mib else 0},
        {"TresPerNode": job.gres} if lease["gpu_count"] else {},
        {"Comment": lease["note"]} if lease["note"] else {},
    ]


def _uid(account: str) -> object:
    try:
        return pwd.getpwnam(account).pw_uid
    except KeyError:
        return "N/A"


def _private_lines(job: Job, facts: "Provenance | None") -> list[Line]:
    if not facts:
        return []
    directory = facts["sent_to"] or facts["directory"] or ""
    program = "".join((facts["command"] or [])[:1])
    if "streams" not in facts:
        return [{"Command": program or "(null)"}, {"WorkDir": directory}]
    # What is not known before the start stays a pattern, as it does in Slurm.
    variables = {
        "SLURM_JOB_ID": "%j" if job.is_group else job.raw_id,
        "SLURM_JOB_NAME": job.name,
        "SLURM_JOB_USER": job.lease["account"],
        "SLURMD_NODENAME": next(iter(job.nodes), "%N"),
        **dict.fromkeys(("SLURM_NODEID", "SLURM_PROCID"), "0"),
    }
    if job.members:
        variables |= {"SLURM_ARRAY_JOB_ID": job.parent_id, "SLURM_ARRAY_TASK_ID": "%a" if job.is_group else job.indexes}
    source, output, error = (os.path.join(directory, file_name(each, variables)) for each in facts["streams"])
    script = "(null)" if program in ("wrap", "sbatch", "srun") else os.path.join(facts["submitted_in"], program)
    return [{"Command": script}, {"WorkDir": directory}, {"StdErr": error}, {"StdIn": source}, {"StdOut": output}]
