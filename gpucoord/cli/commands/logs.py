"""Print all of a lease's output, while it runs or after it has ended.

If a lease has several windows, starts, sweep members or nodes, their output is
printed one after another. -f follows the first window on the first node, and
goes on into the next start or member. If the job has a --port, -f also opens
the tunnel to it.

--tail prints only the last lines of each member, node and window. A progress
bar counts as one line. With -f, what starts later is printed in full.

Examples:
  gpu logs 12
  gpu logs 12.3 -f
  gpu logs 12 --tail 20 -f
  gpu logs 12 --on node02
"""

import argparse
import contextlib
import re
from itertools import chain
from typing import TYPE_CHECKING

from gpucoord.cli.lookup.lease_ids import add_id_argument
from gpucoord.cli.lookup.session_lookup import lease_with_session
from gpucoord.cli.output.terminal import say
from gpucoord.client.follow.member_logs import MemberLogs
from gpucoord.client.follow.offline_lookup import OfflineLease
from gpucoord.client.follow.output import copy_output, find_tail
from gpucoord.client.follow.tracker import Tracker
from gpucoord.client.follow.tunnel import tunnel_to
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.common.strings import excerpt
from gpucoord.node_programs.common import wire
from gpucoord.node_programs.common.files import WITHOUT_TMUX
from gpucoord.ssh.login import NodeLost
from gpucoord.text import describe

if TYPE_CHECKING:
    from gpucoord.api.leases import LeaseView
    from gpucoord.node_programs.common.json_types import ExitRecord

TO_STDOUT = dict.fromkeys((wire.TERMINAL, wire.STDOUT, wire.STDERR), 1)


def configure(parser: argparse.ArgumentParser) -> None:
    add_id_argument(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="Keep printing until the lease ends.")
    parser.add_argument("--on", metavar="NODE", help="Print only the output from this node.")
    parser.add_argument("-n", "--tail", metavar="N", type=_line_count, help="Print only the last N lines.")


def _line_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text.strip()):
        raise BadRequest(f"--tail {excerpt(text)!r} is not a number of lines: write 0 or more, as in --tail 20")
    return int(text)


def run(args: argparse.Namespace) -> None:
    with lease_with_session(args.id, "logs", "log") as lease:
        if isinstance(lease, OfflineLease):
            _copy(lease, args.follow, args.tail)
        elif lease.is_sweep:
            _copy_members(lease, args)
        else:
            _copy_starts(lease, args, args.tail)


def _copy_members(sweep: Tracker, args: argparse.Namespace) -> None:
    members = sweep.members()
    wanted = (some for state, some in members.items() if args.follow or state != "queued")
    starts_later = set(members.get("queued", ()))
    with contextlib.closing(MemberLogs(sweep, _read_together(sweep, starts_later, args), args.tail)) as logs:
        for number in sorted(chain.from_iterable(wanted)):
            if not _copy_from(logs, number):
                with contextlib.closing(sweep.member(number)) as member:
                    _copy_member(member, args, None if number in starts_later else args.tail)
    if "queued" in members and not args.follow:
        say(f"{len(members['queued'])} of its members have yet to start; `gpu logs {sweep.id} -f` waits for them")


def _read_together(sweep: Tracker, starts_later: set[int], args: argparse.Namespace) -> "dict[int, LeaseView]":
    """Return the members whose logs need not be followed."""
    try:
        leases = sweep.member_leases()
    except GpuError:  # An older coordinator cannot list them.
        return {}
    return {
        number: lease
        for number, lease in leases.items()
        if number not in starts_later
        and (lease["ended_at"] or not args.follow)
        and (not args.on or describe.nodes(lease) == [args.on])
    }


def _copy_from(logs: MemberLogs, number: int) -> bool:
    """Print the member's log. Return False if `logs` does not have it, so that it must be fetched by itself."""
    try:
        record = logs.copy(number, TO_STDOUT, say)
    except GpuError as error:
        say(str(error))
        return True
    _tell_of_lost_bytes(record or {})
    return record is not None


def _copy_member(member: Tracker, args: argparse.Namespace, tail: int | None) -> None:
    """Print one member's log. A missing log is no error, because the other members' logs must still be printed."""
    member.wait_for(lambda: not args.follow or member.state != "queued")
    if not member.files["attempt"]:
        return
    say(f"lease {member.id}: {describe.ending(member.lease)}")
    try:
        _copy_starts(member, args, tail)
    except GpuError as error:
        say(str(error))


def _copy_starts(lease: Tracker, args: argparse.Namespace, tail: int | None) -> None:
    shown = _copy_earlier_starts(lease, since=0, tail=tail)
    tail = tail if lease.has_begun else None
    if lease.state == "queued" and not args.follow:
        say(f"lease {lease.id} has not started{' again' if shown else ''}; `gpu logs {lease.id} -f` waits for it")
        return
    if shown and lease.ended and not lease.nodes:
        return
    lease.wait_for(lambda: lease.has_begun)
    _copy_earlier_starts(lease, since=shown)
    if len(lease.nodes) < 2:
        lease.check_started()
    with tunnel_to(lease, say) if args.follow else contextlib.nullcontext():
        while lease.nodes:
            attempt, record = lease.files["attempt"], _copy_nodes(lease, args, tail)
            tail = None
            if not (args.follow and lease.starts_again(record, attempt)):
                return
            _mark_cut(lease)
            lease.wait_for_restart(attempt)
            _copy_earlier_starts(lease, since=attempt)
            if lease.files["attempt"] == attempt:
                return


def _copy_earlier_starts(lease: Tracker, since: int, tail: int | None = None) -> int:
    """Print the logs of the starts after the attempt `since`. Return the last attempt that has now been printed."""
    starts = lease.earlier_starts(since)
    for start, lines in [(start, None) for start in starts] if tail is None else _with_last_lines(lease, starts, tail):
        try:
            _copy(start, follow=False, tail=lines)
        except GpuError as error:  # the job may have been restarted because that node was lost
            say(f"an earlier start's log cannot be read: {error}")
        _mark_cut(lease)
    return max((start.files["attempt"] for start in starts), default=since)


def _with_last_lines(lease: Tracker, starts: list[OfflineLease], tail: int) -> list[tuple[OfflineLease, int | None]]:
    """Return the earlier starts that have some of the lease's last lines, each with its number of them."""
    wanted: list[tuple[OfflineLease, int | None]] = []
    current: list[Tracker | OfflineLease] = [lease] if starts and lease.nodes and lease.has_begun else []
    for start in [*current, *reversed(starts)]:
        if not tail:
            break
        if isinstance(start, OfflineLease):
            wanted.insert(0, (start, tail))
        with contextlib.suppress(GpuError):  # The error is told when the log is printed.
            tail -= find_tail(start.node().log_in(), start.files, tail)["lines"]
    return wanted


def _mark_cut(lease: Tracker) -> None:
    say(f"lease {lease.id} {describe.cut_short(lease.lease)} here")


def _copy_nodes(lease: Tracker, args: argparse.Namespace, tail: int | None) -> "ExitRecord":
    """Print each node's log, and return the exit record from the first node."""
    if args.on or len(lease.nodes) == 1:
        lease.on = args.on
        return _copy(lease, args.follow, tail)
    records, problems = [], []
    for rank, name in enumerate(lease.nodes):
        say(f"lease {lease.id}, rank {rank}, on {name}:")
        lease.on = name
        try:
            records.append(_copy(lease, args.follow, tail) if name in lease.nodes else {})
        except GpuError as error:
            problems.append(error)
    lease.on = None
    if problems:
        lease.check_started()
        raise problems[0]
    return records[0]


def _copy(lease: Tracker | OfflineLease, follow: bool, tail: int | None) -> "ExitRecord":
    """Print the output of one start, and return its exit record."""
    node = lease.node()
    with contextlib.suppress(NodeLost):  # -f waits for it, and says so
        node.log_in()
    record = copy_output(lease, TO_STDOUT, follow, say, last_lines=tail)
    _tell_of_lost_bytes(record)
    if lease.is_shell:
        for number, window in enumerate(_other_windows(lease), 2):
            say(f"lease {lease.id}, window {number}:")
            copy_output(lease, TO_STDOUT, False, say, window=window, last_lines=tail)
    return record


def _tell_of_lost_bytes(record: "ExitRecord") -> None:
    if record.get("lost_bytes"):
        say(f"{record['lost_bytes']} bytes are missing from this log, because the node could not write them")


def _other_windows(lease: Tracker | OfflineLease) -> list[str]:
    """Return the other windows that have a log. The window of a `gpu exec` has one only after its client has left."""
    node = lease.node()

    def has_log(window: str) -> bool:
        answer = node.ask("output", **lease.files, window=window, offset=-1, follow=False, drive=False)
        return not answer.get("is_deleted")

    names: list[str] = node.ask("other_windows", **lease.files)["names"]
    return [name for name in names if not name.startswith(WITHOUT_TMUX) or has_log(name)]
