"""One place where a job's code sets CUDA_VISIBLE_DEVICES."""

import re

from gpucoord.common.records import record

VARIABLE = "CUDA_VISIBLE_DEVICES"
FIX = "remove that setting, because the job gets the variable with its own GPUs"
FROM_THE_JOB = f"{VARIABLE}|SLURM_(JOB|STEP)_GPUS"  # A value that is made from these has the real numbers.


@record
class GpuSetting:
    place: str  # in words
    numbers: tuple[int, ...]  # empty if the value is computed
    is_certain: bool  # False if the line may never run: under Python's `if`, or in a function that may not be called

    @property
    def warning(self) -> str:
        return f"the job may set {self.place}. If it does, it can end up on somebody else's GPU"


def place(line: int, name: str) -> str:
    return f"{VARIABLE} in line {line}" + (f" of {name}" if name else "")


def numbers_in(value: str) -> tuple[int, ...]:
    """Return the numbers of a value such as "2,3", or none if it has anything else."""
    is_plain = re.fullmatch(r"[0-9][0-9, ]*", value := value.strip("\"' "))
    return tuple(dict.fromkeys(map(int, re.findall(r"[0-9]{1,9}", value)))) if is_plain else ()
