"""Finding the #SBATCH lines of a script. `gpu run` looks for them too, so this module imports little."""

import contextlib
import os
import re
import shlex
from collections.abc import Sequence
from itertools import dropwhile

from gpucoord.node_programs.common.procs import SHELLS

AN_OPTION = r"(?m)^#SBATCH\s+-"


def header_of(text: str) -> str:
    """Return the lines before the first command."""
    first = re.search(r"(?m)^[^\S\n]*[^\s#]", text)
    return text[: first.start()] if first else text


def advice_for_run(command: Sequence[str]) -> str | None:
    """Return what to say if a command of `gpu run` is a script with #SBATCH lines."""
    is_interpreter = os.path.basename(command[0]) in SHELLS or os.path.basename(command[0]).startswith("python")
    words = list(dropwhile(lambda word: word.startswith("-"), command[1:])) if is_interpreter else command
    if not (words and os.path.isfile(words[0])):
        return None
    with contextlib.suppress(OSError), open(words[0], "rb") as file:
        text = file.read(2**16).decode(errors="replace")
        if "#SBATCH" in text and re.search(AN_OPTION, header_of(text)):
            return f"`gpu run` does not read #SBATCH lines. To have them read, use: gpu sbatch {shlex.join(words)}"
    return None
