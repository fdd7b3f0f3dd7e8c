"""The lines with which teammates install gpucoord and join.

They make a virtual environment, because conda would hide a `pip install --user`.
"""

import os
import shlex
import sys
from pathlib import Path

from gpucoord.api.versions import UNKNOWN_SOURCE
from gpucoord.cli.output.terminal import say, say_verbatim
from gpucoord.client.team_file import join_line
from gpucoord.config.paths import can_anybody_read

VENV = "~/.local/share/gpucoord"
PACKAGE = ("pyproject.toml", "README.md", "LICENSE", "gpucoord.pth", "gpucoord")  # what pip needs of a clone


def lines(address: str, source: str) -> list[str]:
    """Return the two lines for this machine. `source` is where this copy was installed from."""
    python = os.path.realpath(sys.executable)
    is_lasting = can_anybody_read(Path(python)) and python.startswith(("/usr/", "/opt/"))
    return [_install(python if is_lasting else "python3", shlex.quote(source)), f"~/.local/bin/{join_line(address)}"]


def install_elsewhere(address: str, source: str) -> str:
    """Return the first line for a machine that has neither this one's Python nor its files."""
    if not source.startswith("/"):
        return _install("python3", shlex.quote(source))
    if os.path.isdir(source):
        name, reading = "source.tar", ["tar", "-cf", "-", "-C", source, *PACKAGE]
    else:
        name, reading = os.path.basename(source), ["cat", source]  # pip reads the version in a wheel's name
    copy = f"{VENV}/{shlex.quote(name)}"
    # Without -n, ssh would read the second line when both are pasted together.
    fetch = shlex.join(["ssh", "-n", address.rpartition("@")[2], *map(shlex.quote, reading)])
    return _install("python3", copy, f"{fetch} > {copy}")


def tell(address: str, source: str) -> None:
    here = lines(address, source)
    say("each teammate runs these two lines; they need Python 3.11+ and no root:")
    say_verbatim(here)
    if source == UNKNOWN_SOURCE:
        say("in the first line, put where you installed gpucoord from")
    elif source.startswith("/") and not can_anybody_read(Path(source)):
        say(f"others cannot read {source}: in the first line, put a copy or a git URL that they can")
    elif (elsewhere := install_elsewhere(address, source)) != here[0]:
        say("on a laptop, or another machine without this one's files, the first line is:")
        say_verbatim([elsewhere])


def _install(python: str, source: str, *fetch: str) -> str:
    steps = [f"{shlex.quote(python)} -m venv {VENV}", *fetch, f"{VENV}/bin/pip install -qU {source}"]
    return " && ".join([*steps, "mkdir -p ~/.local/bin", f"ln -sf {VENV}/bin/gpu ~/.local/bin/"])
