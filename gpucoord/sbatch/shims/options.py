"""Reading a shim's command line. An option that is not built is refused by name."""

import argparse
import re
from collections.abc import Iterator
from typing import NoReturn

from gpucoord import __version__
from gpucoord.common.errors import BadRequest

# Some clients choose their options by this number. The shims' output follows that release of Slurm.
VERSION = f"slurm 22.05.0 (gpucoord {__version__})"


class Options(argparse.ArgumentParser):
    """Like Slurm's commands, this accepts shortened long options, and leaves -h free for "no header"."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(prog=command, description=f"{description} This is gpucoord's {command}.", add_help=False)
        self.add_argument("--help", "--usage", action="help", help="Show this help.")
        self.add_argument("-V", "--version", action="version", version=VERSION, help="Print the version.")

    def switch(self, *flags: str, about: str) -> None:
        self.add_argument(*flags, action="store_true", help=about)

    def listing(self, *flags: str, about: str) -> None:
        """Add an option whose values may be joined with commas, and which may be repeated."""
        self.add_argument(*flags, action="extend", type=split_list, default=[], metavar="LIST", help=about)

    def ignored(self, *flags: str, has_value: bool = False) -> None:
        if has_value:
            self.add_argument(*flags, metavar="X", help="This has no meaning here, and is ignored.")
        else:
            self.switch(*flags, about="This has no meaning here, and is ignored.")

    def read(self, words: list[str]) -> argparse.Namespace:
        args, unknown = self.parse_known_intermixed_args(list(self._with_values_attached(words)))
        if unknown:
            raise not_built(self.prog, unknown[0].partition("=")[0])
        return args

    def _with_values_attached(self, words: list[str]) -> Iterator[str]:
        """As in getopt, the word after an option is its value even if it begins with a minus, as in `-S -t`."""
        valued = {flag for action in self._actions if action.nargs is None for flag in action.option_strings}
        rest = list(words)
        while rest:
            word = rest.pop(0)
            if word in valued and rest and rest[0].startswith("-"):
                word += ("=" if word.startswith("--") else "") + rest.pop(0)
            yield word

    def error(self, message: str) -> NoReturn:
        raise BadRequest(f"{message}. See `{self.prog} --help`")


def not_built(command: str, what: str) -> BadRequest:
    return BadRequest(f"gpucoord's {command} does not have {what}: `{command} --help` lists what it has")


def split_list(text: str) -> list[str]:
    """Split at the commas that are outside brackets, so that `12_[1,3],n[1,2]` has two parts."""
    return [part.strip() for part in re.findall(r"(?:\[[^\]]*\]|[^,])+", text)]
