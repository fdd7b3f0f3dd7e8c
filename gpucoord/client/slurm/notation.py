"""How Slurm writes GPUs, hosts, numbers and times."""

import math
import re

from gpucoord.model.units import DAY, HOUR, MINUTE

NO_LIMIT_S = 365 * DAY  # what an unlimited job shows once it runs
GRES = re.compile(r"(?:^|,)(?:gres[:/])?gpu\b(?::([^:,=()]*[^:,=()0-9][^:,=()]*|[0-9]+(?=[:=])))?(?:[:=]([0-9]+))?")


def gres(text: str) -> list[tuple[str | None, int]]:
    """The types and counts in `gpu:a100:4(S:0-1),gpu:2`."""
    return [(kind or None, int(number or 1)) for kind, number in GRES.findall(text)]


def gpus_in_gres(text: str) -> int:
    return sum(number for _, number in gres(text))


def gpus_in_tres(text: str) -> int:
    """As in `cpu=2,gres/gpu=4,gres/gpu:a100=4`, which counts them twice."""
    return max(map(int, re.findall(r"gres/gpu(?::[^=,]+)?=([0-9]+)", text)), default=0)


def indexes(text: str) -> list[int]:
    """Those in `gpu:a100:3(IDX:0-1,3)`."""
    return [number for listed in re.findall(r"gpu\b[^,]*?\(IDX:([0-9,-]+)\)", text) for number in numbers(listed)]


def hosts(text: str) -> list[str]:
    """The names in `n[01-03,7],big`."""
    names = []
    for word in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        if not (match := re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", word)):
            names.append(word)
            continue
        before, ranges, after = match.groups()
        for first, _, last in (part.partition("-") for part in ranges.split(",")):
            for number in range(int(first), int(last or first) + 1):
                names += hosts(f"{before}{number:0{len(first)}}{after}")
    return names


def numbers(text: str) -> tuple[int, ...]:
    """Those in `1,4-10:2%3`."""
    found: list[int] = []
    for first, last, step in re.findall(r"([0-9]+)(?:-([0-9]+)(?::([0-9]+))?)?", text.partition("%")[0]):
        found += range(int(first), int(last or first) + 1, int(step or 1))
    return tuple(found)


def read_limit(text: str) -> float | None:
    if not (match := re.fullmatch(r"(?:([0-9]+)-)?(?:([0-9]+):)?([0-9]+):([0-9]+)", text)):
        return None
    seconds = sum(int(part or 0) * unit for part, unit in zip(match.groups(), (DAY, HOUR, MINUTE, 1), strict=True))
    return float(seconds) if 0 < seconds < NO_LIMIT_S else None


def minutes(seconds: float) -> int:
    """Rounded up, as Slurm would."""
    return math.ceil(seconds / MINUTE)


def write_time(seconds: float) -> str:
    days, rest = divmod(minutes(seconds) * MINUTE, DAY)
    return f"{days}-{rest // HOUR:02}:{rest % HOUR // MINUTE:02}:00"


def job_id(label: str) -> str:
    """Our member `12.3` is Slurm's `12_3`."""
    return label.replace(".", "_")
