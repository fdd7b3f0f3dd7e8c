"""Writing for a terminal. These functions remove escape sequences from text, so their callers need not."""

import contextlib
import os
import sys
import unicodedata
from collections.abc import Sequence

from gpucoord.common.errors import GpuError, NeedsYes
from gpucoord.common.strings import printable

STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
Cell = str | tuple[str, str]  # text, or text and its style
GAP = "  "
UNLIMITED = 10**6  # a number of columns or lines that cuts nothing


def say(message: str) -> None:
    """Print progress or advice on standard error."""
    with contextlib.suppress(OSError):  # the terminal may be gone, or in raw mode
        sys.stdout.flush()  # keep the order where both streams lead to one place
        print(f"gpu: {printable(message)}", end="\r\n" if os.isatty(2) else "\n", file=sys.stderr, flush=True)


def say_verbatim(lines: Sequence[str]) -> None:
    """Print lines that the user will copy, without the `gpu:` prefix."""
    print("", *(f"  {printable(line)}" for line in lines), "", sep="\n", file=sys.stderr, flush=True)


def confirm(question: str) -> bool:
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def insist_on_yes(question: str, why: str, outcome: str = "nothing was changed") -> None:
    """Raise unless the user says yes. Without a terminal, the error says `why` this command would have asked."""
    if not is_interactive():
        raise NeedsYes(f"{outcome}: {why}, and there is no terminal to ask on. To go ahead, add -y")
    if not confirm(question):
        raise GpuError(outcome)


def offer(question: str, yes: bool, otherwise: str) -> bool:
    """Return whether the user wants an optional step. Without a terminal, say `otherwise` and return False."""
    if yes or is_interactive():
        return yes or confirm(question)
    say(otherwise)
    return False


def is_interactive() -> bool:
    return os.isatty(0) and os.isatty(2)


def screen_size(otherwise: int = UNLIMITED) -> os.terminal_size:
    """Return the terminal's columns and lines. A pipeline has no size, and by default nothing is cut short there."""
    try:
        columns, lines = os.get_terminal_size(1)
    except OSError:
        columns = lines = 0
    return os.terminal_size((columns or otherwise, lines or otherwise))


def width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.category(char) in ("Mn", "Me") else 1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
    )


def clip(text: str, room: int) -> str:
    if width(text) <= room:
        return text
    text = text[:room]
    while text and width(text) >= room:
        text = text[:-1]
    return text + "…" if room > 0 else ""


def paint(text: str, style: str) -> str:
    is_wanted = style and os.isatty(1) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[{STYLES[style]}m{printable(text)}\x1b[0m" if is_wanted else printable(text)


def wrap(text: str, indent: str, style: str = "", most_lines: int = UNLIMITED) -> list[str]:
    lines, room = [""], screen_size().columns - len(indent)
    for word in printable(text).split():
        if lines[-1] and width(lines[-1]) + 1 + width(word) > room:
            lines.append("")
        lines[-1] += f" {word}" if lines[-1] else word
    if len(lines) > most_lines:
        lines[most_lines - 1 :] = [clip(" ".join(lines[most_lines - 1 :]), room)]
    return [indent + paint(line, style) for line in lines]


def labelled(label: str, text: str, margin: int, style: str = "") -> str:
    """Return the text, wrapped beside its label. Only the label has the style."""
    return paint(label.ljust(margin), style) + "\n".join(wrap(text, " " * margin))[margin:]


def table(rows: Sequence[Sequence[Cell]], align: str = "", indent: str = "") -> list[str]:
    """Return aligned lines, cut at the terminal's edge. `align` has a `>` for each column that is aligned right."""
    cells, widths = _measure(rows)
    limit, lines = screen_size().columns, []
    for row in cells:
        parts, room = [], limit - len(indent)
        last = max((number for number, (text, _) in enumerate(row) if text), default=-1)
        for number, (text, style) in enumerate(row[: last + 1]):
            if widths[number] and room > 0:
                padding = " " * (widths[number] - width(text))
                if align[number : number + 1] == ">":
                    text = padding + text
                elif number < last:
                    text += padding
                parts.append(paint(clip(text, room), style))
                room -= widths[number] + len(GAP)
        lines.append(indent + GAP.join(parts))
    return lines


def table_width(rows: Sequence[Sequence[Cell]]) -> int:
    return sum(each + len(GAP) for each in _measure(rows)[1] if each) - len(GAP)


def _measure(rows: Sequence[Sequence[Cell]]) -> tuple[list[list[tuple[str, str]]], list[int]]:
    """Return each cell as printable text with a style, and the width of each column."""
    styled = ([(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows)
    cells = [[(printable(text), style) for text, style in row] for row in styled]
    return cells, [max(width(text) for text, _ in column) for column in zip(*cells, strict=True)]
