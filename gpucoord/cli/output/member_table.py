"""The members of a sweep as a table, as CSV and as JSON."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict

from gpucoord.cli.output.terminal import Cell, clip, screen_size, table, table_width
from gpucoord.common.units import format_duration
from gpucoord.text import describe, failures

if TYPE_CHECKING:
    from gpucoord.api.leases import LeaseView
    from gpucoord.client.follow.sweep_facts import PrivateFacts

STATE_STYLES = {"completed": "green", "failed": "red", "lost": "red", "expired": "yellow"}
COLUMNS = ("id", "index", "state", "exit_code", "signal", "cause", "started_at", "ended_at", "held_s", "gpus")
WIDEST_VALUE, NARROWEST_VALUE = 60, 8


class Member(TypedDict):
    id: str
    index: int | None  # This and the next are known only to the sweep's owner.
    params: dict[str, str] | None
    state: str
    exit_code: int | None
    signal: int | None
    cause: str | None
    started_at: str | None
    ended_at: str | None
    held_s: float | None
    gpus: str | None


def number_of(lease_id: str) -> int:
    return int(lease_id.partition(".")[2])


def member(lease_id: str, state: str, lease: "LeaseView | None", facts: "PrivateFacts") -> Member:
    """`lease` is None for a member whose turn has not come."""
    index, params = facts.point(number_of(lease_id))
    failure, held_s = lease.get("failure") if lease else None, describe.held_s(lease) if lease else None
    return {
        "id": lease_id,
        "index": index,
        "params": params,
        "state": lease["state"] if lease else state,
        "exit_code": lease["exit_code"] if lease else None,
        "signal": lease["signal"] if lease else None,
        "cause": failure["cause"] if failure else None,
        "started_at": lease["started_at"] if lease else None,
        "ended_at": lease["ended_at"] if lease else None,
        "held_s": None if held_s is None else round(held_s, 1),
        "gpus": (describe.place(lease["gpus"]) or None) if lease else None,
    }


def param_names(members: Sequence[Member]) -> list[str]:
    return list(next((each["params"] for each in members if each["params"]), ()))


def csv_rows(members: Sequence[Member], columns: Sequence[str] = COLUMNS) -> Iterator[list[object]]:
    """Yield the titles, and then a row for each member. A prefix keeps a parameter such as `state` apart."""
    names = param_names(members)
    yield [*columns, *(f"param.{name}" for name in names)]
    for each in members:
        cells: Mapping[str, object] = each
        yield [*(cells[column] for column in columns), *map((each["params"] or {}).get, names)]


def lines(members: Sequence[Member]) -> list[str]:
    """Long values are cut until the table fits the terminal, so that the state and the cause stay in view."""
    for room in range(WIDEST_VALUE, NARROWEST_VALUE - 1, -4):
        rows = _rows(members, room)
        if table_width(rows) <= screen_size().columns:
            break
    return table(rows)


def _rows(members: Sequence[Member], room: int) -> list[list[Cell]]:
    names = param_names(members)
    has_index = any(each["index"] not in (None, number_of(each["id"])) for each in members)
    has_cause = any(map(_cause, members))
    titles = ["ID", *["INDEX"] * has_index, *(clip(name, room) for name in names), "STATE", "TIME"]
    rows: list[list[Cell]] = [[(title, "dim") for title in [*titles, "CAUSE" if has_cause else "", "GPUS"]]]
    for each in members:
        state, params, held_s = each["state"], each["params"] or {}, each["held_s"]
        code = f" ({each['exit_code']})" if state == "failed" and each["exit_code"] else ""
        rows.append(
            [
                each["id"],
                *[str(each["index"])] * has_index,
                *(clip(params.get(name, "?"), room) for name in names),
                (state + code, STATE_STYLES.get(state, "")),
                "-" if held_s is None else format_duration(held_s),
                _cause(each),
                each["gpus"] or "-",
            ]
        )
    return rows


def _cause(each: Member) -> str:
    return failures.for_table(each["cause"], each["signal"] if each["state"] == "failed" else None) or ""
