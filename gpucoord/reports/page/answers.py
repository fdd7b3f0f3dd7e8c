"""The top of the page: was it used, by whom, did people wait, and would another node help."""

from typing import NamedTuple

from gpucoord.api.reports import FullReport, OneMoreNode, Report, ReportRow
from gpucoord.common.units import HOUR
from gpucoord.model.use.usage import NO_PROJECT, UNKNOWN
from gpucoord.reports import figures
from gpucoord.reports.figures import number, percent, used_h
from gpucoord.reports.page.elements import Content, user_text
from gpucoord.reports.page.words import duration, many
from gpucoord.reports.summary import NEARLY_ALL, OFTEN_CONTENDED, WEEK_S

HEAVY_USE, LIGHT_USE = 0.7, 0.3
AT_ONCE_H, NO_WAIT_H, SHORT_WAIT_H = 5 / 3600, 1 / 60, 0.25
REAL_GAIN = 0.25  # One more node helps if it takes this part off the mean wait.
MUCH_IDLE = 0.25


class Answer(NamedTuple):
    question: str
    verdict: str
    details: list[Content]


def answers(report: FullReport) -> list[Answer]:
    return [
        Answer("Were the GPUs used?", *_use(report)),
        Answer("By whom?", *_people(report)),
        Answer("Did people wait?", *_waits(report)),
        Answer("Buy another node?", *_purchase(report)),
    ]


def _use(report: Report) -> tuple[str, list[Content]]:
    used, part = number(used_h(report["total"])), figures.used_of_available(report)
    busy = figures.busy_of_held(report["total"])
    of_busy = None if busy is None else f" The GPUs that people held were busy {percent(busy)} of the time."
    if part is None:
        return "Yes.", [f"The team used {used} GPU-hours. The hours available were not fully measured.", of_busy]
    verdict = "Yes, heavily." if part >= HEAVY_USE else "Yes." if part >= LIGHT_USE else "Only lightly."
    if part == 1:
        return verdict, [f"The team used {used} GPU-hours, which is all that were available.", of_busy]
    return verdict, [f"The team used {used} of {number(report['available_h'])} available GPU-hours.", of_busy]


def _people(report: Report) -> tuple[str, list[Content]]:
    total = used_h(report["total"])
    people = [row for row in report["rows_by"]["user"] if used_h(row) and row["name"] != UNKNOWN]
    projects = [row for row in report["rows_by"]["project"] if used_h(row) and row["name"] != NO_PROJECT]
    if not people:
        return "That is unknown.", ["The nodes did not say whose work it was."]

    def with_share(row: ReportRow) -> list[Content]:
        return [user_text(row["name"]), f" ({percent(used_h(row) / total)})"]

    details = [*with_share(people[0]), " used the most" if people[1:] else " was the only one"]
    for row, joint in zip(people[1:3], (", then ", " and "), strict=False):
        details += [joint, *with_share(row)]
    if projects:
        details += [". The largest project was ", *with_share(projects[0])]
    return f"{many(len(people), 'person', 'people')}.", [*details, "."]


def _waits(report: Report) -> tuple[str, list[Content]]:
    total, waiting = report["total"], report["still_waiting"]
    mean, others = total["mean_wait_h"], without_a_start(report)
    if mean is None:
        return "Yes." if others else "No.", ["No request started in this period.", others]
    longest = total["max_wait_h"] or 0
    longest_of_all = max(longest, total["max_gave_up_wait_h"] or 0, waiting["max_wait_h"] if waiting else 0)
    verdict = "Sometimes." if longest_of_all >= SHORT_WAIT_H else "Hardly." if longest_of_all >= NO_WAIT_H else "No."
    verdict = "Yes." if mean >= SHORT_WAIT_H else verdict
    if longest < AT_ONCE_H:
        return verdict, [
            "Every request that started did so at once." if others else "Every request started at once.",
            others,
        ]
    return verdict, [f"A request waited {duration(mean)} on average, and {duration(longest)} at most.", others]


def without_a_start(report: Report) -> str:
    """The mean has only the requests that started, so the others must be named beside it."""
    total, text = report["total"], ""
    if total["gave_up"]:
        longest = duration(total["max_gave_up_wait_h"] or 0)
        text += f" {many(total['gave_up'], 'request')} gave up without starting, after {longest} at most."
    if waiting := report["still_waiting"]:
        requests = many(waiting["requests"], "request is", "requests are")
        text += f" {requests} still waiting, for {duration(waiting['max_wait_h'])} at most."
    return text


def _purchase(report: FullReport) -> tuple[str, list[Content]]:
    short, replay = report["outgrowing"]["contended"], report["one_more_node"]
    if report["recorded_h"] < NEARLY_ALL * WEEK_S / HOUR:
        return "It is too soon to say.", ["That needs at least a week of records."]
    if not report["contended_h"]:
        return "No.", ["GPUs were never short."]
    facts = f"GPUs were short {percent(short)} of the time."
    if replay:
        gain = 1 - replay["mean_wait_with_h"] / replay["mean_wait_h"] if replay["mean_wait_h"] else 0
        change = f"cut the mean wait by {percent(gain)}" if gain > 0 else "not cut the mean wait"
        facts += f" One more node of {many(replay['gpus'], 'GPU')} would have {change},"
        facts += f" in a replay of {many(replay['jobs'], 'request')}."
    if short < OFTEN_CONTENDED:
        return "Not yet.", [facts]
    if replay and not _helps(replay):
        return "Probably not.", [facts]
    if (busy := figures.busy_of_held(report["total"])) is not None and 1 - busy >= MUCH_IDLE:
        idle = number(report["total"]["idle_h"] / report["recorded_h"])
        return "Cut idle time first.", [facts, f" But on average, {idle} GPUs were held and did no work."]
    return "It would help." if replay else "Perhaps.", [facts]


def _helps(replay: OneMoreNode) -> bool:
    gain = replay["mean_wait_h"] - replay["mean_wait_with_h"]
    return gain >= max(NO_WAIT_H, REAL_GAIN * replay["mean_wait_h"])
