"""The answer behind `gpu report`. Scripts depend on it: add to it, and change nothing. docs/reports.md defines it."""

from typing import TypedDict


class Totals(TypedDict):
    held_h: float
    active_h: float
    idle_h: float
    unknown_h: float
    unleased_h: float
    starts: int
    mean_wait_h: float | None
    max_wait_h: float | None
    energy_kwh: float | None
    cost: float | None
    gave_up: int
    max_gave_up_wait_h: float | None


class ReportRow(Totals):
    name: str


class SizeTip(TypedDict):
    user: str
    name: str
    advice: str
    could_save_h: float


class Outgrowing(TypedDict):
    verdict: str
    text: list[str]
    gpus: int
    users: int
    contended: float
    trespasses_a_week: float


class TimelineStep(TypedDict):
    since: str
    held_h: float
    active_h: float
    unleased_h: float
    available_h: float
    idle_h: float
    recorded_h: float
    starts: int
    mean_wait_h: float | None


class StillWaiting(TypedDict):
    requests: int
    max_wait_h: float


class OneMoreNode(TypedDict):
    jobs: int
    gpus: int
    mean_wait_h: float
    mean_wait_with_h: float
    max_wait_h: float
    max_wait_with_h: float


class Summary(TypedDict):
    by: str
    currency: str
    rows: list[ReportRow]
    total: Totals
    available_h: float
    contended_h: float
    trespasses: int
    right_sizing: list[SizeTip]
    outgrowing: Outgrowing
    rows_by: dict[str, list[ReportRow]]  # for "user", "group" and "project", whatever `by` is
    unpriced_h: float


class Report(Summary):
    since: str
    until: str
    recorded_h: float  # the hours of the period about which the ledger has anything
    timeline: list[TimelineStep]
    still_waiting: StillWaiting | None


class FullReport(Report):
    one_more_node: OneMoreNode | None  # The client works this out, by replaying the history.
