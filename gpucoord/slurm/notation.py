"""How Slurm writes GPUs, numbers and times. A reader raises ValueError for text that it does not understand."""

import math
import re
from collections.abc import Sequence

from gpucoord.common.errors import BadRequest
from gpucoord.common.units import DAY, HOUR, MINUTE
from gpucoord.model.lease import State

NO_LIMIT_S = 365 * DAY  # what an unlimited job shows once it runs
NO_LIMITS = ("", "UNLIMITED", "NOT_SET", "INVALID", "Partition_Limit")
GPU = r"(?:gres[:/])?gpu(?![\w.-])"  # sites choose the names of other resources, such as `gpu-mem`
TYPE_AND_COUNT = r"(?::([^:=()]*[^:=()0-9][^:=()]*|[0-9]+(?=[:=])))?(?::no_consume)?(?:[:=]([0-9]+))?(?:\(.*\))?"
STATES = {
    **dict.fromkeys(("PENDING", "RESV_DEL_HOLD", "SPECIAL_EXIT", "EXPEDITING"), State.QUEUED),
    **dict.fromkeys(("REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED"), State.QUEUED),
    **dict.fromkeys(("CONFIGURING", "POWER_UP_NODE"), State.STARTING),
    **dict.fromkeys(("RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING"), State.RUNNING),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), State.STOPPING),
    "COMPLETED": State.COMPLETED,
    **dict.fromkeys(("FAILED", "OUT_OF_MEMORY"), State.FAILED),
    **dict.fromkeys(("CANCELLED", "REVOKED"), State.RELEASED),
    **dict.fromkeys(("TIMEOUT", "DEADLINE", "PREEMPTED"), State.EXPIRED),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL"), State.LOST),
}


def gres(text: str) -> list[tuple[str | None, int]]:
    """Return the types and counts in `gpu:a100:4(S:0-1),gpu:2`."""
    found = (_whole(GPU + TYPE_AND_COUNT, entry.replace(":(null)", "")) for entry in _gpu_entries(text))
    return [(match[1], int(match[2] or 1)) for match in found]


def gpus_in_gres(text: str) -> int:
    return sum(number for _, number in gres(text))


def gpus_in_tres(text: str) -> int:
    """Return the number of GPUs in `cpu=2,gres/gpu=4,gres/gpu:a100=4`, which lists them twice."""
    return max((number for _, number in gres(text)), default=0)


def gpus_in_use(text: str) -> Sequence[int]:
    """Return the indexes of the GPUs in use. If Slurm gives only their number, the first GPUs count as used."""
    return indexes(text) or range(gpus_in_gres(text))


def indexes(text: str) -> list[int]:
    """Return the indexes in `gpu:a100:3(IDX:0-1,3)`."""
    lists = (re.search(r"\(IDX:(?!N/A)([^)]*)\)", entry) for entry in _gpu_entries(text))
    return [number for listed in lists if listed for number in numbers(listed[1])]


def numbers(text: str) -> tuple[int, ...]:
    """Return the numbers in `1,4-10:2%3`."""
    _whole(r"\[?[0-9,:-]*(%[0-9]+)?\]?", text)
    found: list[int] = []
    for first, last, step in re.findall(r"([0-9]+)(?:-([0-9]+)(?::([0-9]+))?)?", text.partition("%")[0]):
        found += range(int(first), int(last or first) + 1, int(step or 1))
    return tuple(found)


def least(text: str) -> int | None:
    """Return the lowest value of a count such as `2`, `2-4`, `64+` or `1K`. `*` means that none was asked for."""
    if text in ("", "*"):
        return None
    match = _whole(r"([0-9]+)(K?)(-[0-9]+K?|\+)?", text)
    return int(match[1]) * (1024 if match[2] else 1)


def read_exit(text: str) -> tuple[int, int]:
    """Return the exit code and signal in `code:signal`. Before Slurm 23.02, `squeue` gives wait(2)'s number."""
    code, has_signal, signal = text.partition(":")
    return (int(code), int(signal)) if has_signal else (int(code or 0) >> 8 & 255, int(code or 0) & 127)


def read_moment(text: str) -> float | None:
    return None if text in ("", "Unknown", "NONE") else float(_whole(r"[0-9]{1,11}", text)[0])


def read_state(text: str) -> str:
    """`sacct` writes `CANCELLED by 1000`."""
    return _whole(rf"({'|'.join(STATES)})( .*)?", text)[1]


def read_limit(text: str) -> float | None:
    if text in NO_LIMITS:
        return None
    seconds = read_span(text)
    return seconds if 0 < seconds < NO_LIMIT_S else None


def read_span(text: str) -> float:
    """Return the seconds in `1-12:00:00`, `12:00:00` or `00:01.500`."""
    match = _whole(r"(?:([0-9]+)-)?(?:([0-9]+):)?([0-9]+):([0-9]+(?:\.[0-9]+)?)", text)
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (DAY, HOUR, MINUTE, 1), strict=True))


def memory_in_tres(text: str) -> int | None:
    """Return the MiB in `cpu=00:00:01,mem=2048K,vmem=0`. A number with no unit is in bytes."""
    if not (found := re.search(r"(?:^|,)mem=([^,]*)", text)):
        return None
    match = _whole(r"([0-9]+(?:\.[0-9]+)?)([KMGT]?)", found[1])
    return math.ceil(float(match[1]) * 2 ** (10 * " KMGT".index(match[2] or " ")) / 2**20) or None


def minutes(seconds: float) -> int:
    """Round up to whole minutes, as Slurm does."""
    return math.ceil(seconds / MINUTE)


def write_time(seconds: float) -> str:
    days, rest = divmod(minutes(seconds) * MINUTE, DAY)
    return f"{days}-{rest // HOUR:02}:{rest % HOUR // MINUTE:02}:00"


def job_id(label: str) -> str:
    """Our member `12.3` is Slurm's `12_3`."""
    return label.replace(".", "_")


def split_id(label: str) -> tuple[str, int | None]:
    """Return the job and the member's number in `12`, `12.3` or `12_3`."""
    if not (match := re.fullmatch(r"([0-9]{1,10})(?:[._]([0-9]{1,9}))?", label)):
        raise BadRequest(f"there is no lease {label!r}: `gpu status` and `gpu history` list them")
    return str(int(match[1])), None if match[2] is None else int(match[2])


def _gpu_entries(text: str) -> list[str]:
    return [entry for entry in re.findall(r"(?:\([^)]*\)|[^,])+", text) if re.match(GPU, entry)]


def _whole(pattern: str, text: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text)):
        raise ValueError(text)
    return match
