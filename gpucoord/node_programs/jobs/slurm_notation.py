"""Slurm's notation for nodes and times, which both the client and a job's own commands read and write."""

import math
import re
from collections.abc import Sequence
from itertools import groupby, product

MOST_HOSTS = 10_000


def repeated(numbers: Sequence[int]) -> str:
    """Write a number for each node as Slurm does: `2(x3),1`."""
    runs = ((number, len(list(same))) for number, same in groupby(numbers))
    return ",".join(f"{number}(x{times})" if times > 1 else str(number) for number, times in runs)


def node_list(nodes: Sequence[str]) -> str:
    """Write the nodes as Slurm does, and in their order: `gpu[01-03,07],other`."""
    lists = []
    for prefix, alike in groupby(nodes, key=lambda name: name.rstrip("0123456789")):
        numbers = [name[len(prefix) :] for name in alike]
        if len(numbers) == 1 or not all(numbers):
            lists += [prefix + number for number in numbers]
            continue
        runs: list[list[str]] = []
        for number in numbers:
            if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
                runs[-1][1:] = [number]
            else:
                runs.append([number])
        lists.append(f"{prefix}[{','.join(map('-'.join, runs))}]")
    return ",".join(lists)


def host_names(text: str) -> list[str]:
    """Return the names in `n[01-03,7],big`. Raise ValueError if it is no such list, or if it is absurdly long."""
    names: list[str] = []
    for item in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text):
        parts = re.split(r"\[([^\]]*)\]", item)
        if re.search(r"[\[\]]", "".join(parts[::2])):
            raise ValueError("a bracket has no partner")
        choices = [_numbers(part) if at % 2 else [part] for at, part in enumerate(parts)]
        if len(names) + math.prod(map(len, choices)) > MOST_HOSTS:
            raise ValueError("too many names")
        names += map("".join, product(*choices))
    return list(dict.fromkeys(names))


def _numbers(ranges: str) -> list[str]:
    found: list[str] = []
    for part in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part)
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not (match and numbers) or len(found) + len(numbers) > MOST_HOSTS:
            raise ValueError("a range is empty, unreadable or too long")
        found += (str(number).zfill(len(match[1])) for number in numbers)
    return found


def read_time_limit(text: str) -> int:
    """Return the seconds in a value of --time, or 0 for no limit. A bare number is minutes. Raise ValueError."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return 0
    if not (match := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)):
        raise ValueError(text)
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units))


def long_span(seconds: float | None) -> str:
    """Return a length of time as `sacct` and `scontrol` write it: `00:01:30` or `2-00:00:00`."""
    if seconds is None:
        return "UNLIMITED"
    days, rest = divmod(max(0, int(seconds)), 86400)
    return f"{days}-" * bool(days) + f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
