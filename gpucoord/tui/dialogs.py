"""Small windows over the screen: a question, and the help."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Input

from gpucoord.tui import background
from gpucoord.tui.commands import COMMANDS
from gpucoord.tui.lines import Line, wrap
from gpucoord.tui.scene import LOOKS
from gpucoord.tui.widgets import ACTION, Lines

MEANINGS = {
    "free": "nothing on it",
    "leased": "held, and in use",
    "idle": "held, unused for 30 s",
    "unleased": "work with no lease",
    "trespass": "another's process on it",
    "unhealthy": "takes no work",
    "drained": "taken out by an admin",
    "stale": "no current reading",
}


def paragraph(text: str, style: str, width: int) -> list[Line]:
    """Only its first line has the style."""
    parts = enumerate(text.split("\n"))
    return [[(line, "" if number else style)] for number, part in parts for line in wrap(part, width) if line]


class Dialog(ModalScreen[str | None]):
    """Runs its work in the background, and stays open to show what went wrong. It ends with what the work says."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss"), Binding("enter", "accept")]
    ACCEPT_KEY = "Enter"

    def __init__(self, title: str, verb: str) -> None:
        super().__init__()
        self._title, self._verb, self._is_busy = title, verb, False
        self._remark = "", ""
        self._footer = Lines(self._draw_footer)

    def fields(self) -> Iterator[Widget]:
        yield from ()

    @abstractmethod
    def work(self) -> Callable[[], str]:
        """What accepting does. It is run off the screen's thread, so the fields are read here."""

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Lines(lambda width: [*paragraph(self._title, "bold", width), []])
            yield from self.fields()
            yield self._footer

    def remark(self, text: str, style: str = "red") -> None:
        self._remark = text, style
        self._footer.redraw()

    def action_accept(self) -> None:
        if not self._is_busy:
            self._is_busy = True
            self.remark("Asking the coordinator…", "dim")
            background.ask(self.app, self.work(), self._succeed, self._fail)

    def on_input_submitted(self) -> None:
        self.action_accept()

    def _succeed(self, news: str) -> None:
        if self.is_attached and self.is_current:
            self.dismiss(news)
        else:  # it was closed meanwhile, and the deed is done all the same
            self.app.notify(news, markup=False)

    def _fail(self, problem: str) -> None:
        self._is_busy = False
        if self.is_attached:
            self.remark(problem)
        else:
            self.app.notify(" ".join(wrap(problem, 80)), markup=False, severity="error")

    def _draw_footer(self, width: int) -> list[Line]:
        buttons = [
            (f" {self.ACCEPT_KEY} {self._verb} ", f"bold reverse{ACTION}accept"),
            ("  ", ""),
            (" Esc close (it is already sent) " if self._is_busy else " Esc cancel ", f"none{ACTION}dismiss"),
        ]
        remark = paragraph(*self._remark, width)[:8]
        return [*remark, *[Line()] * bool(remark), buttons]


class Question(Dialog):
    def __init__(self, title: str, verb: str, work: Callable[[str], str], answer: str = "", hint: str = "") -> None:
        super().__init__(title, verb)
        self._work, self._input = work, Input(answer, hint, compact=True, classes="last")

    def fields(self) -> Iterator[Widget]:
        yield self._input

    def work(self) -> Callable[[], str]:
        answer = self._input.value.strip()
        return lambda: self._work(answer)


class Confirmation(Dialog, inherit_bindings=False):
    """Enter is not a yes: it is too easily pressed twice."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,n,q", "dismiss"), Binding("y", "accept")]
    ACCEPT_KEY = "y"

    def __init__(self, title: str, verb: str, work: Callable[[], str]) -> None:
        super().__init__(title, verb)
        self._work = work

    def work(self) -> Callable[[], str]:
        return self._work


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,question_mark,enter", "dismiss")]

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog", id="help"):
            yield Lines(self._draw)

    def on_click(self) -> None:
        self.dismiss()

    def _draw(self, width: int) -> list[Line]:
        keys = [(each.key.replace("enter", "Enter"), each.name, each.help) for each in COMMANDS]
        keys.insert(4, ("↑ ↓", "select", "also j k, PgUp PgDn, g G; Tab for the queue; Esc goes back"))
        lines: list[Line] = [
            [(f"{key:>5}  ", "bold blue"), (f"{name:10}", "bold"), (text, "")] for key, name, text in keys
        ]
        marks: list[Line] = [
            [(f"{LOOKS[state][0]} {state}", LOOKS[state][1]), (f"{'':{10 - len(state)}}{text:24}", "dim")]
            for state, text in MEANINGS.items()
        ]
        return [*lines, [], *(left + right for left, right in zip(marks[:4], marks[4:], strict=True))]
