"""Scripts that set CUDA_VISIBLE_DEVICES, themselves or in a program that they name.

Slurm's cgroups hide the other GPUs, so there `0,1` means the job's first two. Here it means the node's GPUs 0 and 1. So
such a job must get the node's first GPUs, or it would run on somebody else's.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpucoord.common.strings import commas, count
from gpucoord.sbatch.layout import Layout, NodeSize
from gpucoord.sbatch.options import refusal
from gpucoord.sbatch.script import LARGEST_SCRIPT

ASSIGNMENT = r"""(?m)^(?!\s*(?:echo|printf)\b)[^#\n]*?(?<![\w$])CUDA_VISIBLE_DEVICES=["']?([\d$][^\s;]*)"""
IN_PYTHON = r"""(?m)^[^#\n]*?environ\[["']CUDA_VISIBLE_DEVICES["']\] *= *["'](\d[\d, ]*)["']"""
PROGRAMS, MOST_PROGRAMS = (".py", ".sh", ".bash", ".env"), 50
FROM_THE_JOB = "CUDA_VISIBLE_DEVICES|SLURM_(JOB|STEP)_GPUS"  # A value that is made from these has the real numbers.
FIX = "remove that line, because the job gets the variable with its own GPUs"


def with_gpus_as_numbered(
    text: str, directory: str, layout: Layout, nodes: Sequence[NodeSize]
) -> tuple[Layout, str | None]:
    """Return the layout in which the script's numbers are the job's own GPUs, and what to tell its owner."""
    found = [*_settings_in(text, ASSIGNMENT, "")]
    for name, content in _programs_named_in(text, directory).items():
        found += _settings_in(content, IN_PYTHON if name.endswith(".py") else ASSIGNMENT, f" of {name}")
    needs, usable = layout.needs, [node for node in nodes if node.name in layout.on or not layout.on]
    if not found:
        return layout, None
    for place, value in found:
        named = [] if "$" in value else [int(number) for number in re.findall(r"\d{1,9}", value)]
        if max(named, default=0) >= needs.gpus:
            raise refusal(place, f"the job has {count(needs.gpus, 'GPU')} on a node. Ask for more, or {FIX}")
    if all(len(node.models) <= needs.gpus for node in usable):
        return layout, None
    if needs.node_count > 1:
        raise refusal(found[0][0], f"those numbers could be other people's GPUs. Add --exclusive, or {FIX}")
    first = tuple(range(needs.gpus))
    remark = f"the script sets {found[0][0]}, so the job takes only GPU {commas(first)} of a node"
    # Without names, a request for numbered GPUs would stay on the node where it was typed.
    pinned = layout._replace(needs=replace(needs, gpu_ids=first), on=tuple(node.name for node in usable))
    return pinned, f"{remark}. To start sooner, {FIX}"


def _settings_in(text: str, pattern: str, of_file: str) -> Iterator[tuple[str, str]]:
    """Yield where the text sets the variable, in words, and the value."""
    for match in re.finditer(pattern, text) if "CUDA_VISIBLE_DEVICES" in text else ():
        if not re.search(FROM_THE_JOB, match[1]):
            number = text.count("\n", 0, match.end()) + 1
            yield f"CUDA_VISIBLE_DEVICES in line {number}{of_file}", match[1]


def _programs_named_in(script: str, directory: str) -> dict[str, str]:
    """Return the text of the Python and shell files that the script names, and of those that such shell files name."""
    programs: dict[str, str] = {}
    scripts = [script]
    for text in scripts:
        for name in re.split(r"""[\s=;&|()<>'"`]+""", re.sub(r"(?m)(^|\s)#.*", "", text)):
            path = os.path.join(directory, os.path.expanduser(name)) if name.endswith(PROGRAMS) else ""
            if name not in programs and len(programs) < MOST_PROGRAMS and os.path.isfile(path):
                with contextlib.suppress(OSError), open(path, errors="replace") as file:
                    programs[name] = file.read(LARGEST_SCRIPT)
                    if not name.endswith(".py"):
                        scripts.append(programs[name])
    return programs
