"""The flags `--since`, `--until` and `--month`, which choose a period of the past."""

import argparse
import re
import time
from datetime import datetime, timedelta

from gpucoord.common.errors import BadRequest
from gpucoord.common.units import DAY, HOUR, parse_duration

EXAMPLES = '7d (ago), 2027-03-01, "2027-03-01 14:00", today or yesterday'


def add_flags(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--since", metavar="WHEN", help=f"Begin at this time: {EXAMPLES}. The default is {default}.")
    parser.add_argument("--until", metavar="WHEN", help="End just before this time. The default is now.")
    about = "Take this month, in place of --since and --until. You can also write `last` or `this`."
    parser.add_argument("--month", metavar="YYYY-MM", help=about)


def read(args: argparse.Namespace) -> tuple[float | None, float | None]:
    if args.month is None:
        since, until = (None if text is None else _moment(text) for text in (args.since, args.until))
        if (since or 0) >= (time.time() if until is None else until):
            raise BadRequest("that period is empty: --since must be in the past, and before --until")
        return since, until
    if args.since or args.until:
        raise BadRequest("--month is a whole period: leave out --since and --until")
    if (word := args.month.strip().lower()) in ("last", "this"):
        today = datetime.now()
        return _month(today.year, today.month - (word == "last"))
    if not re.fullmatch(r"(19[89]|2[0-9][0-9])[0-9]-(0?[1-9]|1[0-2])", word):
        raise BadRequest(f"--month {args.month!r} is not a month: write it like 2027-03, or write last or this")
    since, until = _month(*map(int, word.split("-")))
    if since > time.time():
        raise BadRequest(f"--month {word} has not begun: give an earlier month, or write last or this")
    return since, until


def before(since: float, until: float, is_month: bool) -> tuple[float, float] | None:
    """Return the period that ends at `since`. It is the month before, or is as long as the given one."""
    first = datetime.fromtimestamp(since)
    start, end = _month(first.year, first.month - 1) if is_month else (max(0, 2 * since - until), since)
    return (start, end) if start < end else None


def _month(year: int, month: int) -> tuple[float, float]:
    """Return the month's start and end. Month 0 is December of the year before."""
    start, end = (datetime(year + each // 12, each % 12 + 1, 1).timestamp() for each in (month - 1, month))
    return start, end


def edges(since: float, until: float) -> list[float]:
    """Return when a chart's bars begin. A bar is an hour, a day, a week or four weeks, by this machine's clock."""
    if until - since <= 1.5 * DAY:
        first = datetime.fromtimestamp(since).replace(minute=0, second=0, microsecond=0).timestamp()
        return [first + number * HOUR for number in range(int((until - first) / HOUR) + 1)]
    step, day = next((days for days in (1, 7) if until - since <= 45 * days * DAY), 28), _midnight(since)
    day -= timedelta(days=day.weekday() if step > 1 else 0)
    return [(day + timedelta(days=each)).timestamp() for each in range(0, int((until - since) / DAY) + 8, step)]


def _midnight(moment: float) -> datetime:
    return datetime.fromtimestamp(moment).replace(hour=0, minute=0, second=0, microsecond=0)


def _moment(text: str) -> float:
    word = text.strip().lower().removesuffix(" ago")
    if word in ("now", "today", "yesterday"):
        return time.time() if word == "now" else (_midnight(time.time()) - timedelta(days=word != "today")).timestamp()
    try:
        if re.match(r"[0-9]{4}-", word):
            return max(0, datetime.fromisoformat(word.upper()).timestamp())
        return time.time() - parse_duration(word)
    except (BadRequest, ValueError, OverflowError):
        raise BadRequest(f"{text!r} is not a time in the past: write it like {EXAMPLES}") from None
