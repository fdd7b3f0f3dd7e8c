"""The flags of `gpu run` and `gpu reserve`, and checking and reading them. A new request flag goes here."""

import argparse
import contextlib
import os
import re
import stat
from collections.abc import Iterable

from gpucoord.cli.lookup.lease_ids import lease_id
from gpucoord.client.submit import job_name
from gpucoord.client.submit.job import Job
from gpucoord.client.submit.sweep_flags import Sweep
from gpucoord.common.errors import BadRequest
from gpucoord.common.records import replace
from gpucoord.common.units import parse_duration, parse_size
from gpucoord.model.needs import AUTO_PORT, PORT_RULE, Needs
from gpucoord.model.request import Kind, Request
from gpucoord.node_programs.common import procs
from gpucoord.node_programs.common.job_environment import OF_EVERY_LEASE

DESCRIPTOR = r"(?<![\w/.-])/(?:dev|proc/self)/fd/(\d{1,9})\b"
PROGRAM_FROM_INPUT = r"(python[\d.]*|(ba|da|k|z)?sh)( -[eulx]+)*( -s?( .*)?)?"
SHORT_LIVED_FILE = r"(?:\S*/\.psub\.\w+|/tmp/zsh\w{6})$"  # from fish's psub, and zsh's =(...)


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-d", "--detach", action="store_true", help="Print the lease's id, and return at once.")
    parser.add_argument("--json", action="store_true", help="Print JSON. This goes with -d or --dry-run.")
    group = parser.add_argument_group("what to lease")
    add_lease_flags(group, "Take this many GPUs on each node. The default is 1, and 0 takes none.")
    about = "Use GPUs of this booking of yours. The request waits until the booking has begun and has room."
    group.add_argument("--in", dest="booking", metavar="BOOKING", type=_booking_id, help=about)
    add_waiting_flags(parser)
    group = parser.add_argument_group("where it starts (by default, in your directory and environment)")
    group.add_argument("--chdir", metavar="DIR", help="Start in this directory.")
    add_env_flag(group)


def add_lease_flags(group: argparse._ActionsContainer, gpus_help: str) -> None:
    """Add the flags that say what to lease. `gpu retry` takes them too, so `retry_flags` must read each one."""
    add = group.add_argument
    add("-g", "--gpus", metavar="N", type=_how_many, help=gpus_help)
    add("--gpu-ids", metavar="0,3", help="Take exactly these GPUs, of this node or of the node in --on.")
    add("--on", metavar="NODE", help="Use only this node, or one of a list such as n1,n2.")
    add("--type", metavar="MODEL", help="Take only this model of GPU, such as a100, or one of a list: a100,h100.")
    add("--min-mem", metavar="SIZE", help="Take only GPUs that each have at least this much memory, such as 40G.")
    add("--share", metavar="SIZE", help="Take this much of one GPU's memory, such as 10G. Others may share that GPU.")
    add("--cpus", metavar="N", type=_cpu_count, help="Take this many CPUs on each node, and run only on those.")
    add("--mem", metavar="SIZE", help="Take this much RAM on each node, such as 64G. For GPU memory, use --min-mem.")
    add("--nodes", metavar="N", type=_node_count, help="Use this many nodes at once, and set them up for torchrun.")
    about = "Open a tunnel to your server on this port. `auto` takes a free port, which replaces {port} in the command."
    add("--port", metavar="N|auto", type=_port, action="append", default=[], help=f"{about} You may repeat the flag.")
    add("-t", "--time", help="Say how long you need the GPUs, such as 90m, 1h30m, 2d or 12:00:00.")
    add("--strict", action="store_true", help="Stop the work when --time has passed, even if it is still busy.")
    add("--name", help="Show the lease under this name in `gpu status`.")
    add("--note", metavar="TEXT", help="Show this note to your teammates in `gpu status`.")
    about = "Count the lease under this project in `gpu report`. The default is the name of your git repository."
    add("--project", metavar="NAME", help=about)


def add_waiting_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("if the GPUs are busy (by default, you wait in the queue)")
    waiting = group.add_mutually_exclusive_group()
    waiting.add_argument("--no-wait", action="store_true", help="Give up at once, with exit code 75.")
    waiting.add_argument("--wait", metavar="TIME", help="Give up after waiting this long.")
    group.add_argument("--dry-run", action="store_true", help="Say what would happen, and take no GPUs.")


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that only `gpu run` has."""
    group = parser.add_argument_group("how the job runs")
    about = "Run once for each number, which replaces {index} in the command. After %% comes how many run at once."
    group.add_argument("--array", metavar="0-99%8", help=about)
    about = "Run once for each value, which replaces {K} in the command. Repeat the flag to run every combination."
    group.add_argument("--param", metavar="K=A,B", action="append", default=[], help=about)
    add_after_flag(group)
    group.add_argument("--restart", action="store_true", help="Start again after a crash, a lost node or a failed GPU.")
    about = "Run on spare GPUs. The job is stopped when others need them, and is started again later."
    group.add_argument("--preemptible", action="store_true", help=about)
    _add_code_flags(parser)


def _add_code_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which code runs")
    mode = group.add_mutually_exclusive_group()
    about = "Run the code as it is when the job starts, and not as you submitted it."
    mode.add_argument("--live", dest="code_mode", action="store_const", const="live", default="frozen", help=about)
    about = "Always run in a copy of the code, so that you can edit it while the job runs. A retry runs the same code."
    mode.add_argument("--snapshot", dest="code_mode", action="store_const", const="snapshot", help=about)
    about = "Send the project to a node that does not share this directory, if that lets the job start."
    group.add_argument("--anywhere", action="store_true", help=about)
    about = "Send this file or folder with the project, although git ignores it. Repeat the flag for more."
    group.add_argument("--include", metavar="PATH", action="append", default=[], help=about)


def add_after_flag(group: argparse._ActionsContainer) -> None:
    about = "Start only after this job or sweep has succeeded. You may repeat the flag."
    group.add_argument("--after", metavar="ID", action="append", default=[], help=about)


def add_env_flag(group: argparse._ActionsContainer) -> None:
    about = "Set this variable too. K alone takes its value from this shell. You may repeat the flag."
    group.add_argument("-e", "--env", metavar="K=V", action="append", default=[], help=about)


def _how_many(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", text.strip()):
        raise BadRequest(f"-g {text!r} is not a count: write -g 2 for any two GPUs, or --gpu-ids 0,1 for those two")
    return int(text)


def _node_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise BadRequest(f"--nodes {text!r} is not a count: write --nodes 2 for any two, and name them with --on")
    return int(text)


def _cpu_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise BadRequest(f"--cpus {text!r} is not a count: write a whole number, as in --cpus 8")
    return int(text)


def _port(text: str) -> int:
    if text != "auto" and not re.fullmatch(r"[1-9][0-9]{0,8}", text.strip()):
        raise BadRequest(f"{PORT_RULE}. For several ports, repeat the flag")
    return AUTO_PORT if text == "auto" else int(text)


def _booking_id(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", lease_id(text)):
        raise BadRequest(f"--in {text!r} is not the id of a booking: `gpu status` lists the bookings")
    return int(lease_id(text))


def read_after(args: argparse.Namespace) -> tuple[str, ...]:
    return tuple(lease_id(each) for listed in args.after for each in listed.split(","))


def read_gpu_ids(args: argparse.Namespace) -> tuple[int, ...]:
    if args.gpu_ids is not None and not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", args.gpu_ids):
        raise BadRequest(f"--gpu-ids {args.gpu_ids!r} is not a list of GPU numbers: write it like 0,3")
    return tuple(map(int, args.gpu_ids.split(","))) if args.gpu_ids else ()


def read_on(args: argparse.Namespace) -> tuple[str, ...]:
    return () if args.on is None else tuple(dict.fromkeys(map(str.strip, args.on.split(","))))


def read_request(
    args: argparse.Namespace, kind: Kind, attended: bool, holder: str | None = None, start_at: float | None = None
) -> Request:
    gpu_ids = read_gpu_ids(args)
    needs = Needs(
        gpus=(len(gpu_ids) or 1) if args.gpus is None else args.gpus,
        node_count=1 if args.nodes is None else args.nodes,
        gpu_ids=gpu_ids,
        model=args.type,
        min_mib=None if args.min_mem is None else parse_size(args.min_mem),
        share_mib=None if args.share is None else parse_size(args.share),
        cpus=args.cpus,
        memory_mib=None if args.mem is None else parse_size(args.mem),
    ).with_ports(args.port)
    wait_s = None if args.wait is None else parse_duration(args.wait)
    return Request(
        kind,
        needs,
        on=read_on(args),
        time_s=None if args.time is None else parse_duration(args.time),
        strict=args.strict,
        wait_s=0 if args.no_wait or kind is Kind.ADOPTED else wait_s,
        start_at=start_at,
        booking=args.booking,
        attended=attended,
        holder=holder,
        name=args.name or None,
        note=args.note,
        project=args.project,
        rendezvous=args.nodes is not None,
    )


def read_job_request(args: argparse.Namespace, job: Job, sweep: Sweep | None, attended: bool) -> Request:
    return replace(
        read_request(args, Kind.JOB, attended),
        name=args.name or job_name.default_name(job.command or ()),
        fingerprint=0 if args.name else job_name.fingerprint(job.command or ()),
        preemptible=args.preemptible,
        restart=args.restart,
        snapshot=job.snapshot,
        after=read_after(args),
        members=sweep.members if sweep else None,
        at_once=sweep.at_once if sweep else None,
    )


def check_code_flags(job: Job) -> None:
    if job.include and not job.may_travel:
        why = "--chdir uses a directory on the node as it is" if job.chdir else "your home directory is never sent"
        raise BadRequest(f"--include adds to a project that travels, and {why}: run this in the project's directory")
    for path in job.include:
        if not os.path.lexists(os.path.expanduser(path)):
            raise BadRequest(f"--include {path}: there is no such file or folder")
    if job.code_mode == "snapshot" and job.directory is None:
        raise BadRequest("--snapshot copies a directory of this machine, and it does not exist: check --chdir")


def read_environment(args: argparse.Namespace) -> dict[str, str]:
    _hide_values(args.env)
    refuse_borrowed_files(args.env)
    env = {}
    for setting in args.env:
        name, equals, value = setting.partition("=")
        if not name or (not equals and name not in os.environ):
            raise BadRequest(f"--env {setting!r} has no name or no value: write --env NAME=VALUE, or export it first")
        if name in OF_EVERY_LEASE:
            raise BadRequest(f"the lease sets {name}: to choose GPUs, use --gpu-ids")
        env[name] = value if equals else os.environ[name]
    return env


def _hide_values(settings: Iterable[str]) -> None:
    """Take the values of these NAME=VALUE arguments out of what `ps` shows, for as long as this command runs."""
    if not (hidden := [setting for setting in settings if setting.partition("=")[2]]):
        return
    with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        start, end = procs.Stat(os.getpid()).arguments_at
        shown = os.pread(memory.fileno(), end - start, start)
        for setting in hidden:
            shown = shown.replace(os.fsencode(f"{setting}\0"), os.fsencode(f"{setting.partition('=')[0]}=\0"))
        os.pwrite(memory.fileno(), shown.ljust(end - start, b"\0"), start)


def refuse_borrowed_files(words: Iterable[str]) -> None:
    """Refuse files from `<(...)` or `3<file`. They are open only in this process, and a job is not its child."""
    for word in (word for word in words if "/" in word):
        paths = [found[0] for found in re.finditer(DESCRIPTOR, word) if _is_from_the_shell(int(found[1]))]
        paths += [word] if re.match(SHORT_LIVED_FILE, word) and os.path.exists(word) else []
        if paths:
            raise BadRequest(
                f"{paths[0]} comes from <(...) or a redirection in this shell, and a job cannot open it. Save it "
                "to a file, or let the job's own shell make it: gpu run -- bash -c 'COMMAND <(...)'"
            )


def refuse_program_from_input(command: list[str]) -> None:
    """Refuse a command like `python - <<EOF` for a job that does not get our input, because it would wait for ever."""
    is_piped = stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFREG)
    if is_piped and re.fullmatch(PROGRAM_FROM_INPUT, " ".join([os.path.basename(command[0]), *command[1:]])):
        raise BadRequest(
            f"{command[0]} would read its program from standard input, which a sweep or a job with -d does not get. "
            "Save the program to a file, and name that in the command"
        )


def _is_from_the_shell(fd: int) -> bool:
    with contextlib.suppress(OSError):
        return fd > 2 and os.get_inheritable(fd)  # the files that Python opens are not inheritable
    return False
