"""Writing CSV that is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import TextIO

from gpucoord.common.strings import printable


def write_csv(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    """Put a quote before text that begins like a formula, so that a spreadsheet does not run it."""
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f")  # Python would write 8e-06, which some programs read as text.
    if not isinstance(value, str):
        return value
    text = printable(value)
    if re.fullmatch(r"-[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?", text):  # A negative number is no formula.
        return text
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
