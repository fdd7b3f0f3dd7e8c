"""The JSON that node programs read and write: their files, the gate's orders and reports, and the answers of RPCs.

A supervisor, its gate and a client may each be of a different release, so never remove or rename a key.
"""

from typing import Any as Any  # with `as`, node programs can import a name from here
from typing import BinaryIO as BinaryIO
from typing import Literal, NotRequired, TypedDict, final
from typing import NoReturn as NoReturn

Outcome = Literal["running", "unstarted", "exited", "stopped", "preempted", "requeued", "timed_out", "lost", "broken"]
Fault = Literal["node", "job"]  # whether no job could start on the node, or only this job could not
Cause = Literal[  # as in `model.failure`
    "gpu_out_of_memory", "host_out_of_memory", "shared_memory_full", "disk_full", "cuda_error", "nccl_timeout",
    "nccl_error", "peer_lost", "signal", "exception",
]  # fmt: skip
StopRequest = tuple[Outcome, int]  # the outcome to record, and the first signal to send

# A job, as the client submits it and as the node keeps it.

class Inherited(TypedDict, total=False):
    host: str
    limits: dict[str, tuple[int, int]]
    nice: int
    scheduler: int
    io_priority: int | None
    cpus: list[int]
    oom_score: int
    group: str | None  # the main group, if the user chose one with `newgrp`

class Foreground(TypedDict):
    streams: list[str]  # for standard input, output and error: "terminal" or "pipe"; the last may also be "stdout"
    raw: bool
    size: list[int]  # rows and columns

class SweepGrid(TypedDict):
    members: list[list[int]]  # each item is [start, stop, step]
    array: list[list[int]] | Literal[False] | None
    params: list[tuple[str, list[str]]]
    env: list[str]  # the variables in whose values the parameters are filled in too

class Engine(TypedDict):
    name: str  # docker, podman, apptainer or singularity
    program: str
    is_rootless: bool
    limits: list[str]  # which of "cpuset" and "memory" it can enforce

class JobContainer(TypedDict):
    image: str
    mounts: list[str]
    engine: NotRequired[Engine]  # the node adds this
    command: NotRequired[list[str] | None]  # only on disk: see `files.write_job`

class BatchSignal(TypedDict):
    number: int
    before_s: int  # how long before the time limit it is sent
    to_script: bool  # with B: only the script's shell gets it, and otherwise only the tasks of `srun`

class Batch(TypedDict):
    """A job from `gpu sbatch`. The job's command is the script's name and its arguments."""

    script: str  # its text, as it was submitted
    name: str
    submit_dir: str
    tasks_per_node: list[int]  # in the order of the ranks
    cpus_per_node: int
    input: str  # this and the next two are patterns, such as slurm-%j.out
    output: str
    error: str
    append: bool
    export: Literal["all", "login", "nothing"]  # whose variables it starts from: the client's, a login's, or none
    signal: BatchSignal | None
    requeue: bool  # False only with --no-requeue
    variables: dict[str, str]  # the SLURM_* variables that follow from the options, such as SLURM_CPUS_PER_TASK
    command: NotRequired[list[str] | None]  # only on disk: see `files.write_job`

class JobSettings(TypedDict, total=False):
    batch: Batch
    command: list[str] | None  # None opens the user's shell
    container: JobContainer  # only with --image
    env: dict[str, str]
    umask: int
    inherits: Inherited
    foreground: Foreground | None
    starts: int  # how many attempts the gate may start; without this key, only one
    restart: bool
    sweep: SweepGrid
    nodes: int
    peers: dict[str, str]  # the address of each node that may run a rank
    peer_key: str  # the secret by which the ranks know each other
    port: int  # only if it has one port, and that is fixed
    ports: list[int]  # in all other cases; 0 stands for `auto`
    # The arguments (by position) and variables (by name) that get each of {id}, {index} and the ports.
    placeholders: dict[str, list[int | str]]
    real_command: list[str] | None  # only on disk: see `files.write_job`
    awaits: bool  # whether the job waits for another lease, which may create its program or write its settings

class EarlierJob(TypedDict):
    token: str
    members: list[list[int]]
    carried: NotRequired[CarriedJob]  # for the nodes that have not kept the job

class SubmittedJob(JobSettings):
    directory: str | None
    chdir: str | None
    extra_env: dict[str, str]  # the variables that were given with --env
    account: str | None
    share: NotRequired[bool]
    has_gpus: NotRequired[bool]
    may_travel: NotRequired[bool]
    code_mode: CodeMode
    copy: str  # the name for a copy of its code
    again: NotRequired[EarlierJob]  # for `gpu retry`

class JobFile(JobSettings, total=False):
    directory: str
    code: JobCode
    frozen: bool  # only from 0.8: `directory` is in a copy that the client made
    given: list[str]  # the names of the variables that were given with --env
    user: str | None
    login: bool  # whether `env` comes from a login on the node, and not from the client
    secrets: list[str]  # only in a recipe: the names of the variables that were left out

class DirectoryProof(TypedDict, total=False):
    marker: str  # the name of a file that the client has just made in the job's directory
    stat: list[int]  # for a read-only directory: its inode and change time

# A job's code, and the project that it is in. Paths are relative to the top of the project.

# The job runs the submitted code in place or in a copy; always in a copy; or it runs the code that it finds.
CodeMode = Literal["frozen", "snapshot", "live"]
FileKind = Literal["code", "data"]

class SentFrom(TypedDict):
    id: str  # the token of the submission, by which the client finds its own record
    root: str  # this and the next are paths on the client's machine
    directory: str
    remote: str | None

class JobCode(TypedDict):
    root: str  # the top of the project on this node
    inner: str  # the job's directory in the project
    store: str
    mode: CodeMode
    version: str | None
    copy: str
    commit: str | None
    branch: str | None
    submodules: dict[str, str]  # the commit of each
    dirty: bool | None
    diff: str | None
    changed: list[str]  # the tracked files that differed from the commit
    fingerprint: NotRequired[str]  # the same on every node that has the same code and commit
    sent: NotRequired[SentFrom]  # only if the project has travelled

class Version(TypedDict, total=False):
    id: str
    code: dict[str, str]  # the digest of each file
    data: dict[str, str]  # only for a project that has travelled
    stored: dict[str, tuple[str, int, int]]  # by digest: the pack, the offset and the size

class Offer(TypedDict):
    code: dict[str, str]
    data: dict[str, str]
    included: list[str]
    fetched: dict[str, int]  # for each result that is still as it was fetched: when the job wrote it
    submodules: dict[str, str]
    inner: str
    commit: str | None
    branch: str | None
    dirty: bool | None
    sent: SentFrom

class Lacking(TypedDict):
    paths: list[str]
    commits: dict[str, str | None]  # by a repository's folder: the last commit that the node has

class SentFiles(TypedDict):
    code: dict[str, str]
    data: dict[str, str]
    lasting: list[str]  # data that is never removed: results that came back, and files from --include
    head: list[str | None] | None  # the branch and the commits
    other: str | None  # the node's own directory with the project's path

class MirroredFile(TypedDict):
    path: str  # in the real directory
    copy: str  # this and the next say which file each side had
    real: str
    mtime: int
    is_late: bool  # whether somebody else made it while the job ran

class RestingFolder(TypedDict):
    stamps: list[str]  # of the folder in the copy, and of the real one
    inner: list[str]  # the names of its folders
    record: str  # the name of the file that has its part of `linked`

# A file was made in a copy, was met in the real directory while a copy was in use, or was only linked.
Sighting = Literal["made", "met", "linked"]

class FileOrigin(TypedDict):
    stamp: str
    changed_ns: int
    made_in: NotRequired[str]  # the name of a copy
    met_by: list[str]

class MirrorState(TypedDict):
    label: str  # the lease that made the copy
    began_ns: int
    has_begun: bool
    two_way: list[str]  # the folders that came with the copy. New real files appear in these.
    fixed: dict[str, str]  # the stamp of each file that came with the copy
    edited: list[str]  # the real files that were changed before the copy was made
    hidden: list[str]
    linked: dict[str, MirroredFile]
    resting: dict[str, RestingFolder]  # the large folders in which neither side has added or removed anything
    made: list[str]  # the real folders that go when the job removes them, if they are empty
    missing: list[str]  # the linked files that the last pass did not find in the copy
    rewritten: list[str]  # the code files that the job has changed
    kept_both: dict[str, str]

class ResultFile(TypedDict):
    path: str
    source: str  # its path on the node
    kind: str  # like a digest without the hash
    size: int
    mtime_ns: int
    sent_digest: str | None  # of the file that the client sent for this path

class WantedResult(ResultFile):
    offset: int

class Results(TypedDict):
    root: str
    files: list[ResultFile]
    later: list[str]  # the files that were changed after the job's end
    is_whole: bool

class CodeFacts(TypedDict):
    commit: str | None
    branch: str | None
    dirty: bool | None

class Provenance(TypedDict):
    command: list[str] | None
    image: NotRequired[str | None]
    directory: str | None  # where the job was submitted
    owner: NotRequired[str | None]  # $GPU_USER, since members may share a login
    sent_to: str | None  # the directory on the node, if the project has travelled
    copy: str | None  # the copy that the job ran in
    frozen_files: list[str]  # the files that the copy had in another version than the real directory
    code: CodeFacts
    diff: NotRequired[str | None]
    streams: NotRequired[list[str]]  # only for a batch job: the patterns of its input, output and error
    submitted_in: NotRequired[str]  # only for a batch job, whose --chdir may name another directory

class Provenances(TypedDict):
    by_token: dict[str, Provenance]

class FoundJob(TypedDict):
    job: JobFile
    node: str  # whose job file or recipe this is
    home: str  # on the node that read it
    proof: DirectoryProof | None  # of its directory, if its own node read it

class CarriedJob(FoundJob):
    disk: str | None  # as in `Staged`, for the node that it comes from
    checked_on: list[str]  # the nodes where its directory was accepted when it was submitted
    is_named: bool  # whether a new --on names the node, so that any directory with the same path will do

# What the gate is told, and what it reports.

class ProcessLocation(TypedDict):
    machine: str  # processes with the same value see the same pids
    files: str  # processes with the same value also see the same paths
    state_dir: str

class Ranks(TypedDict):
    nodes: list[str]
    port: int

class Ending(TypedDict, total=False):
    outcome: Outcome
    exit_code: int | None
    signal: int | None
    detail: str | None  # every member of the team can read this, so it names no file
    is_gone: bool | None  # whether all processes have ended, so that the job could safely start again
    fault: Fault | None
    cause: Cause | None

class Report(Ending, total=False):
    token: str  # the gate adds `token` and `attempt` when it sends the report
    attempt: int
    code_changed: str | None
    awaits_input: bool
    was_over_ram: bool
    seconds_ago: float

class ListedRun(TypedDict):
    id: int | str | None
    token: str
    attempt: int
    rank: int
    shell: bool
    user: str | None

class RecentRun(ListedRun):
    uuids: list[str]
    share_mib: str | int
    cpus: NotRequired[list[int]]  # an older gate leaves out this and the next
    memory_mib: NotRequired[int]  # 0 without --mem
    seconds_ago: float
    lent: list[str]  # the GPUs of a booking that its shells do not see for now
    awaits_go: bool  # it is a rank that waits for the others to be ready
    ending: Report | None

class WaitingJob(TypedDict):
    token: str
    user: str | None
    seconds_ago: float

# What nodes keep for a coordinator that starts from a backup or a copy.

class Term(TypedDict):
    ledger: str  # the ledger's id
    number: int
    address: str  # the coordinator's

class NodeNotes(TypedDict):
    last_id: int  # no lease has a higher id
    drains: dict[str, str]
    logins: dict[str, str]  # of the members whose gates work here, by account
    node: str
    coordinator: str | None  # its address, or None on its own machine
    copies: list[dict[str, Any]]  # each is a `model.custody.CopyPlace`

class FoundNotes(TypedDict):
    notes: NodeNotes
    seconds_ago: float

class CopiesHere(TypedDict):
    labels: list[dict[str, Any]]  # each is a `model.custody.CopyLabel`
    terms: list[Term]

# The files in a run's folder.

class LeaseFile(TypedDict, total=False):
    id: int | str  # a sweep member's id, and a Slurm job's, is a string
    job: str  # the path of the job file
    started: str  # the path of the link that claims the start
    variables: dict[str, str]  # those that every lease has
    added: dict[str, str]  # those that only some leases have
    all_gpus: list[tuple[str, str]]  # a reservation's GPUs, as CUDA names them and by UUID, lent ones included
    lent: list[str]  # the UUIDs that a booking's jobs have for now, and that `variables` leaves out
    has_old_shells: bool  # its open shells do not follow changes of `variables`
    cpus: list[int]  # only with --cpus: the CPUs that it runs on
    cpu_count: int  # only with --cpus under Slurm, which may allow more CPUs than it has granted
    memory_mib: int  # only with --mem
    restarts: int  # only for a batch job that has been requeued
    rank: int
    nodes: list[str]  # only with many nodes: all of them, in the order of the ranks
    member: int | None
    job_id: int  # only for a task of a batch array: a number that no other lease has
    shell: bool
    host: str
    user: str | None
    slurm_id: str  # this key and the next two are there only under Slurm
    ranks_on: list[str]
    tmpdir: str | None

class SignalOrder(TypedDict):
    serial: int
    number: int
    to_steps: bool
    to_script: bool

class OrdersFile(TypedDict, total=False):
    stop_at: float | None  # in seconds since the node booted
    kill_after: float
    go: bool  # whether every rank is ready
    notice: str
    notice_at: float
    signals: list[SignalOrder]  # the latest, for a batch job

class WindowFile(Report, total=False):
    """The keys of a report are there only if the start has failed."""

    process: str
    socket: str
    tmux: str | None  # the value of $TMUX in the window
    changed_files: list[str]
    confirms_input: bool

class StatusFile(TypedDict, total=False):
    awaits_input: bool
    left: str  # the names of the programs that the command left running

class ExitRecord(Ending, total=False):
    lost_bytes: int  # how much output could not be written to the log
    failure_line: str | None  # the output that shows the cause. Only the job's owner may see it
    input_read: int

# What `gpu exec` and `ssh gpu-12` exchange with a node.

class SshKeys(TypedDict):
    host_key: str  # the private key with which the lease's sshd names itself
    user_key: str  # the only public key that it accepts

class EntryRequest(TypedDict, total=False):
    command: list[str]  # an empty one opens the user's shell
    foreground: Foreground
    term: str | None
    ssh: SshKeys  # with this key, the command is an sshd

class EntryStart(TypedDict):
    is_shell: bool  # whether the command is a shell with job control

class EntryEnd(TypedDict, total=False):
    problem: str  # why nothing was started; it is then the only key
    exit_code: int | None
    signal: int | None
    is_stopped: bool  # whether the end of the lease stopped the command
    input_read: int

# The answers of RPC verbs. In place of any of them, a client may get Failed.

class Failed(TypedDict):
    failed: str

class Done(TypedDict):
    pass

@final
class Staged(TypedDict):
    directory: str
    shared: bool
    was_sent: NotRequired[bool]  # whether the project has travelled to this directory
    remarks: NotRequired[list[str]]  # for the job's owner
    sent_as: NotRequired[str]  # for a retry of the same code: the submission that sent it
    code: NotRequired[str | None]  # the fingerprint of the code that the job would run here
    disk: NotRequired[str | None]  # nodes that see the same unshared directory give the same value

class NeededProject(TypedDict):
    sent_as: str | None  # the submission that sent it before
    command: list[str]

@final
class StageRefusal(TypedDict):
    problem: str  # for the job's owner
    summary: str  # for everybody else, so it names none of the owner's files
    unshared: NotRequired[bool]
    would_run: NotRequired[bool]  # whether the job could run here with --on
    needs_project: NotRequired[NeededProject]  # for a retry, which can run here if the client sends its project
    is_unwritable: NotRequired[bool]
    lacks_engine: NotRequired[bool]  # whether no job with such an --image could run here

class LoggedRun(ListedRun):
    node: str
    at: float
    is_here: bool
    is_live: bool

class LoggedRuns(TypedDict):
    runs: list[LoggedRun]

class TmuxSession(TypedDict, total=False):
    tmux: str  # the program of the server
    socket: str
    server: str
    session: str

class Names(TypedDict):
    names: list[str]

class RunDetails(TypedDict):
    params: dict[str, str]
    changed_files: list[str] | None
    failure_line: str | None
    ports: list[int]

class SweepFacts(TypedDict):
    grid: SweepGrid | None
    params: dict[str, dict[str, str]]  # This and the next are by member. This is filled only if there is no grid.
    written: dict[str, dict[str, str]]  # as in a run's written.json

class LogTail(TypedDict):
    offset: int  # where the last lines begin
    lines: int  # how many there are, which is fewer than was asked for in a short log

class OutputStart(TypedDict, total=False):
    is_deleted: bool  # if the log is deleted, this is the only key and no frames follow
    params: dict[str, str] | None
    confirms_input: bool | None

class DiskUse(TypedDict):
    folder: str
    files: int
    bytes: int
    versions: dict[str, str | None]
    unwritable: str | None

class Cleaned(TypedDict):
    leases: list[str]
    bytes: int

class Vouched(TypedDict):
    hostname: str
    cluster: str
    login: str
    state_dir: str

class KeyAdded(TypedDict):
    obstacle: str | None  # why sshd may refuse the key

class GateVersion(TypedDict):
    version: str

class Uninstalled(TypedDict, total=False):
    is_shared: bool  # whether the gate stays, because other members use this login

class SlurmSubmission(TypedDict, total=False):
    id: str | None  # None if `sbatch` succeeded and gave no id; `output` then has what it printed
    output: str
    refusal: str

class RankEndings(TypedDict):
    by_token: dict[str, list[tuple[float, str, bool, Cause | None]]]  # each is a `model.failure.RankEnd`

class SlurmComments(TypedDict):
    about: dict[str, str]  # by job id

# What people who have not joined are shown. Times are seconds since the epoch.

class PublicHolder(TypedDict):
    name: str
    until: float | None

class PublicBooking(TypedDict):
    name: str
    start: float

class PublicGpu(TypedDict):
    index: int
    state: str
    holders: list[PublicHolder]
    users: list[str]  # who works on it without a lease
    kept_for: str | None  # the owner of the waiting request that it is kept for
    booking: PublicBooking | None  # the next one
    maintenance_at: float | None  # when the next begins

class PublicStatus(TypedDict):
    node: str
    address: str  # the coordinator's
    gpus: list[PublicGpu]
    free_elsewhere: dict[str, list[int]]

class TrespassedGpu(TypedDict):
    index: int
    holder: PublicHolder | None  # None if the trespasser may not see who it is

class Trespass(TypedDict):
    node: str
    login: str
    pids: list[int]
    gpus: list[TrespassedGpu]
    free: list[int]
    address: str | None  # the coordinator's, unless the trespasser has joined
    may_search: bool  # whether another terminal of that login will do, if the work has none

# What `srun` exchanges with the other processes of its batch job.

class Allocation(TypedDict):
    nodes: list[str]
    gpus: int  # this and the next are for each node
    cpus: int
    has_own_cpus: bool  # whether it is kept to those CPUs

class StepWish(TypedDict):
    tasks: int | None
    nodes: list[int] | None  # the least and the most
    tasks_per_node: int | None
    required: list[str]
    excluded: list[str]
    relative: int | None
    is_cyclic: bool
    cpus_per_task: int
    needs_its_cpus: bool  # False if the number is only the job's, and then the step makes do with fewer
    gpus: int | None
    gpus_per_node: int | None
    gpus_per_task: int | None
    binding: list[int] | None  # as in `layout.gpus_of_task`
    overlaps: bool

class StepPart(TypedDict):
    node: str
    ranks: list[int]
    cpus: int
    gpus: list[int]  # places in the job's $CUDA_VISIBLE_DEVICES on that node

class StepGrant(TypedDict):
    id: int
    parts: list[StepPart]
    addresses: dict[str, str]
    first_env: dict[str, str]  # what the script began with

class Launch(TypedDict):
    part: StepPart
    node_id: int
    command: list[str]
    directory: str
    env: dict[str, str]
    first_env: dict[str, str]
    umask: int
    inherits: Inherited
    binding: list[int] | None
    has_exact_cpus: bool
    files: list[str | None]  # for input, output and error: a pattern, or None if that stream goes through srun
    appends: bool
    readers: list[int] | None  # the tasks that get srun's input; None means all
    label_width: int  # 0 without --label
    is_buffered: bool

class JobFacts(TypedDict):
    started_at: float
    ends_at: float | None
    env: dict[str, str]
    batch: Batch
    command: str
    addresses: dict[str, str]
