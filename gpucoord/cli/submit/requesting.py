"""What a command that asks for a lease, such as `gpu run`, does and says between the request and its start."""

import os
import shlex
from collections.abc import Sequence

from gpucoord.cli.interrupts import withdrawn_if_interrupted
from gpucoord.cli.output.json_result import set_result
from gpucoord.cli.output.terminal import say
from gpucoord.client.follow.tracker import Tracker
from gpucoord.client.follow.tunnel import learn_ports, ssh_line
from gpucoord.client.submit.submission import Submission
from gpucoord.common.errors import AfterSubmitting, NoRoom
from gpucoord.common.exit_codes import exit_code
from gpucoord.common.strings import commas, count, printable
from gpucoord.common.units import format_duration
from gpucoord.model.request import Kind, Request
from gpucoord.model.sweep import numbers
from gpucoord.text import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpucoord.api.leases import LeaseView
    from gpucoord.node_programs.common.json_types import Staged


def report_dry_run(submission: Submission, as_json: bool) -> int:
    outlook, start_at = submission.preview(with_advice=True), submission.request.start_at
    gpus, offers = outlook["spots"][0] if outlook["spots"] else [], outlook.get("offers", [])
    lease, members, starts_now = outlook.get("lease"), submission.request.members, bool(outlook["spots"])
    nodes = outlook.get("nodes_with_room", [])[: submission.request.needs.node_count]
    if as_json:
        eta, position = (lease["eta"], lease["position"]) if lease and not starts_now else (None, None)
        answer = {"starts_now": starts_now, "gpus": gpus, "reason": outlook["reason"], "eta": eta, "position": position}
        set_result(answer | {"offers": offers} | ({"members": len(numbers(members))} if members else {}))
    elif starts_now:
        print(printable(f"would start now on {describe.place(gpus) or ' '.join(nodes) or 'a node'}"))
    elif start_at:
        print(printable(f"from {describe.full_time(start_at)}, it would be {outlook['reason']}"))
    else:
        print("\n".join(map(printable, [f"would wait: {outlook['reason']}", *describe.advice_lines(lease, offers)])))
    _tell_of_max_time("it", lease)
    _tell_of_passed_limit(submission)
    _tell_of_other_directories(submission.other_directories)
    return NoRoom.exit_code if not starts_now and submission.request.wait_s == 0 else 0


def submit(submission: Submission) -> Tracker:
    """Submit the request, and print the terms that do not depend on where or when it starts."""
    tracker, request = submission.submit(say), submission.request
    if not submission.is_own(tracker):
        return tracker
    if sweep := tracker.lease["sweep"]:
        size = count(sweep["members"], "member")
        if request.at_once:
            size += f", {request.at_once} at a time"
        say(f"sweep {tracker.id} has {size}. See `gpu show {tracker.id}` and `gpu logs {tracker.id}`")
        _tell_of_time(request, "each member")
    _tell_of_max_time(f"lease {tracker.id}", tracker.lease)
    _tell_of_passed_limit(submission)
    if request.booking:
        _tell_of_booking_end(request)
    if request.restart:
        times = count(submission.first_preview["restart_limit"], "time")
        say(f"it is restarted after a crash or a lost node, and moved off a failed GPU, up to {times} in a row")
    if request.snapshot:
        say(f"it runs in a frozen copy of its code, in the project's {request.snapshot}")
    remarks = (each for staged in submission.other_directories.values() for each in staged.get("remarks", ()))
    for remark in dict.fromkeys(remarks):
        say(remark)
    for path in submission.left_out:
        say(f"{path} was not sent, because git ignores it. If the node lacks it, add --include {shlex.quote(path)}")
    return tracker


def submit_and_leave(submission: Submission, as_json: bool, others: Sequence[str] = ()) -> int:
    """Submit a request with -d, and print its id once it has started or is known to be waiting.

    `others` are earlier retries that run the rest of the work. A script that waits for the work needs their ids too.
    """
    try:
        tracker = submit(submission)
    except AfterSubmitting as error:
        if error.lease:
            set_result({"id": error.lease}) if as_json else print(error.lease)
        raise
    if not submission.is_own(tracker):
        return report_earlier_retry(tracker, as_json, others)
    set_result({"id": tracker.id})  # Whatever fails from here on, the script must learn of the lease.
    with withdrawn_if_interrupted(tracker):
        if submission.request.wait_s == 0:
            tracker.wait_for(lambda: tracker.state != "queued")
        submission.before_leaving(tracker)
        tracker.wait_briefly(lambda: tracker.blocked or tracker.state == "running", seconds=10)
    tracker.check_started()
    if tracker.state == "queued" and submission.request.start_at and not tracker.lease["position"]:
        _confirm_booking(tracker, submission)
    elif tracker.state == "queued":
        say(f"lease {tracker.id} waits, and will start by itself: {tracker.lease['reason']}")
        for line in describe.advice_lines(tracker.lease, tracker.advice()["offers"]):
            say(line)
        if not tracker.is_sweep:
            _tell_of_time(submission.request)
        if submission.request.needs.all_ports and not tracker.is_sweep:
            say(f"once it has started, `gpu logs {tracker.id} -f` opens a tunnel to its port")
        _tell_of_other_directories(submission.other_directories)
    elif not tracker.is_sweep:
        _announce(tracker, submission)
        if submission.request.needs.all_ports:
            by_hand = f", or: {ssh_line(tracker.node(), ports)}" if (ports := learn_ports(tracker)) else ""
            say(f"for a tunnel, keep `gpu logs {tracker.id} -f` running{by_hand}")
    if submission.sent_for(tracker):
        say(f"`gpu fetch {tracker.id}` brings back its results")
    return _print_lease(tracker, as_json, others)


def report_earlier_retry(tracker: Tracker, as_json: bool, others: Sequence[str]) -> int:
    how = "has completed" if tracker.state == "completed" else f"is {tracker.state}"
    say(f"nothing was started: it has been retried as lease {tracker.id}, which {how}")
    return _print_lease(tracker, as_json, others)


def _print_lease(tracker: Tracker, as_json: bool, others: Sequence[str]) -> int:
    ids = list(dict.fromkeys([*others, tracker.id]))
    set_result({**tracker.lease, "ids": ids}) if as_json else print(",".join(ids))
    return 0


def wait_for_start(tracker: Tracker, submission: Submission) -> Tracker:
    request = submission.request
    with withdrawn_if_interrupted(tracker):
        tracker.wait_for_start()
        # In a pipeline we add to a job's stderr only what must be said.
        has_news = request.time_s is not None or submission.other_directories_on(tracker.nodes)
        if request.kind is not Kind.JOB or os.isatty(2) or has_news:
            _announce(tracker, submission)
    return tracker


def _announce(tracker: Tracker, submission: Submission) -> None:
    """Say where the lease runs, and which limit could end it."""
    request, terms = submission.request, ""
    if request.booking:
        ends = tracker.lease["expires_at"]
        terms = f" in booking {request.booking}" + (f", until {describe.short_time(ends)}" if ends else "")
    elif request.time_s is not None:
        terms = f" for {format_duration(request.time_s)}"
        if request.strict:
            terms += ", then it is stopped" if request.kind.has_session else ", then it ends"
        elif request.kind.has_session:
            terms += f"; after that it is stopped if somebody needs its {request.needs.in_words}"
    elif request.kind is not Kind.JOB and submission.first_preview["empty_limit_s"]:
        terms = f", until released or empty for {format_duration(submission.first_preview['empty_limit_s'])}"
    if not (request.needs.gpus or request.needs.cpus or request.needs.memory_mib or request.is_batch):
        terms += ". For GPU number 0, use --gpu-ids 0"  # Other tools' -g names a GPU.
    say(f"lease {tracker.id} has {describe.holdings(tracker.lease)}{terms}")
    _tell_of_other_directories(submission.other_directories_on(tracker.nodes))
    if last := submission.note_start(tracker):
        say(f"this project last ran on {last}. If the job needs files that only {last} has, add --on {last}")


def _tell_of_time(request: Request, subject: str = "the lease") -> None:
    if request.time_s is not None and request.kind.has_session:
        condition = "" if request.strict else f" if somebody needs its {request.needs.in_words}"
        say(f"{subject} can run for {format_duration(request.time_s)}. After that, it is stopped{condition}")


def _tell_of_booking_end(request: Request) -> None:
    then = "it is stopped" if request.strict else "it is stopped if somebody needs its GPUs"
    then = then if request.kind.has_session else "it ends once its GPUs are empty"
    say(f"its time is up at the latest when booking {request.booking} ends. After that, {then}")
    say("if the booking ends or is released before it has started, it waits in the ordinary queue for the same node")


def _tell_of_passed_limit(submission: Submission) -> None:
    if limit := submission.first_preview.get("passed_limit"):
        say(f"--for passes a limit: {limit}")


def _tell_of_max_time(subject: str, lease: "LeaseView | None") -> None:
    if lease and lease["max_time_s"]:
        say(f"{subject} is stopped after {describe.max_time(lease)}, whatever it is doing (max_time)")


def _confirm_booking(tracker: Tracker, submission: Submission) -> None:
    request, lease = submission.request, tracker.lease
    window = f"from {describe.full_time(request.start_at or 0)} for {format_duration(request.time_s or 0)}"
    say(f"lease {tracker.id}: {count(request.needs.gpus, 'GPU')} {window}, {lease['reason']}")
    if not lease["eta"]:
        say("the booking may start late. It will be first in line, but only work past its time is stopped for it")
    lapse = format_duration(submission.first_preview["no_show_s"])
    if request.kind is Kind.SHELL:
        say(f"when the booking starts, enter its shell with `gpu attach {tracker.id}`")
    else:
        told = "" if tracker.is_mine else f"it is {describe.owner(lease)}'s, who will be told. "
        say(f"{told}It opens no shell by itself: its owner gets one with `gpu reserve --in {tracker.id}`")
    say(f"`gpu run -d --in {tracker.id} -- COMMAND` queues a job, which starts by itself when the booking does")
    say(f"the booking is cancelled if it has no job, and its GPUs are not used in the first {lapse}")
    _tell_of_time(request)


def _tell_of_other_directories(places: "dict[str, Staged]") -> None:
    sent = {name: each["directory"] for name, each in places.items() if each.get("was_sent")}
    if sent:
        where = f", where the job runs in {next(iter(sent.values()))}" if len(sent) == 1 else ""
        say(f"the project travels to {commas(sorted(sent))}{where}")
    others = {name: each["directory"] for name, each in places.items() if name not in sent}
    for directory in dict.fromkeys(others.values()):
        nodes = " or ".join(sorted(name for name, path in others.items() if path == directory))
        say(f"{nodes} does not share this directory, so the lease starts in that node's {directory}")


def exit_code_of(lease: "LeaseView") -> int:
    runs_a_command = lease["kind"] == Kind.JOB and not lease["sweep"]
    return exit_code(lease["state"], lease["exit_code"], bool(lease["started_at"]), runs_a_command)
