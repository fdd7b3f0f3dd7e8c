"""The one JSON value that a command prints under --json, whether it succeeds, fails, or does part of its work.

A command calls `set_result` as soon as it knows something, and may call it again when it knows more. `main` prints the
last result at the end, together with any error. Until then, whatever is printed for people goes to standard error.
"""

from __future__ import annotations

import json
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import ArgumentParser
    from collections.abc import Iterable, Mapping, Sequence
    from typing import TextIO

    from gpucoord.common.errors import GpuError

    Result = Mapping[str, object] | Sequence[object]

IN_MEMORY = 2**20  # characters of a long list; the rest waits in a file

_stdout: TextIO | None = None  # the real standard output, while it is kept for the JSON
_result: Result = {}
_is_printed = False


def add_json_flag(parser: ArgumentParser, what: str = "what was done") -> None:
    parser.add_argument("--json", action="store_true", help=f"Print {what} as JSON.")


def begin() -> None:
    global _stdout, _result, _is_printed
    _stdout, _result, _is_printed = sys.stdout, {}, False
    sys.stdout = sys.stderr


def is_wanted() -> bool:
    return _stdout is not None


def set_result(result: Result) -> None:
    """Without --json, the result is never printed, so callers need not look at that flag."""
    global _result
    _result = result


def last_result() -> Result:
    return _result


def finish(error: GpuError | None) -> None:
    """Print the result and the error, unless the command has printed its value itself."""
    global _stdout
    if _stdout is None:
        return
    sys.stdout, _stdout = _stdout, None
    if _is_printed:
        return
    if error is None:
        print_json(_result)
    else:
        print_json({"error": error.as_json(), **(_result if isinstance(_result, dict) else {"results": _result})})


def print_json(value: object) -> None:
    """Print the value of a command that has nothing left to do, and so can no longer fail."""
    print(_dump(value), file=_take_stdout())


def print_json_list(items: Iterable[object]) -> None:
    """Print a list without holding it all in memory. If getting an item fails, none of the list is printed."""
    import shutil
    import tempfile

    with tempfile.SpooledTemporaryFile(IN_MEMORY, "w+") as text:
        before = "["
        for item in items:
            text.write(before + ("\n" + _dump(item)).replace("\n", "\n  "))
            before = ","
        text.write("[]\n" if before == "[" else "\n]\n")
        text.seek(0)
        shutil.copyfileobj(text, _take_stdout())


def _take_stdout() -> TextIO:
    global _is_printed
    _is_printed = True
    return _stdout or sys.stdout


def _dump(value: object) -> str:
    return json.dumps(value, indent=2).replace("\x7f", "\\u007f")
