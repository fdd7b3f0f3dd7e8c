"""Reads shell text for what it runs, and for where it sets CUDA_VISIBLE_DEVICES."""

import re
from collections.abc import Iterator

from gpucoord.client.named_gpus.setting import FROM_THE_JOB, VARIABLE, GpuSetting, numbers_in, place

# The second form is Python's, as after `python -c`.
SETS = rf"""(?:(?<![\w$]){VARIABLE}=|os\.environ\[\\?["']{VARIABLE}\\?["']\] *= *\\?(?=["']\d))["']?([\d${{][^\s;]*)"""
READS = rf"\$\{{?{VARIABLE}"
IN_A_BRANCH = r"^[ \t]|\bthen\b|&&|\|\|"
# These have words that look like code, and run none of them. Text that goes into a pipe or a file may be run later.
COMMENT = r"(?m)(?:^|(?<=\s))#.*"
USAGE_TEXT = r"""(?ms)^[ \t]*cat +(?:>&2 +)?<<-? *["']?(\w+)["']?(?: +>&2)?\s*?\n.*?^\t*\1\r?$"""
ONLY_NAMES_FILES = (
    r"(?m)(?:^|(?<=[;&])|(?<=sh -c ))[ \t]*(?:echo|printf|cat|cp|mv|rsync|tar|git|wc|ls|chmod|ruff|black|mypy) "
    r"[^\n;&|>`(]*(?=$|[;&]|>&2)"
)


def what_runs(script: str) -> str:
    """Return the script without the parts that run no program of the project. Each line keeps its number."""
    if "<<" in script:
        script = re.sub(USAGE_TEXT, lambda text: "\n" * text[0].count("\n"), script)
    return re.sub(ONLY_NAMES_FILES, "", re.sub(COMMENT, "", script) if "#" in script else script)


def reads_variable(commands: str) -> bool:
    return any(re.search(READS, line) for _, line in _lines_with_variable(commands))


def settings_in(commands: str, name: str) -> Iterator[GpuSetting]:
    reads = reads_variable(commands)
    for number, line in _lines_with_variable(commands):
        for found in re.finditer(SETS, line):
            is_computed = re.search("[${]", value := found[1])
            may_be_own = is_computed or re.search(IN_A_BRANCH, line[: found.start()])  # a part of its own, or a default
            if not (re.search(FROM_THE_JOB, value) or (may_be_own and reads)):
                numbers = () if is_computed else numbers_in(re.sub(r"[^0-9,].*", "", value))
                yield GpuSetting(place(number, name), numbers, is_certain=True)


def _lines_with_variable(commands: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(commands.split("\n"), 1):
        if VARIABLE in line and line.split()[0] not in ("echo", "printf"):
            yield number, line
