"""Leases and GPUs in words, from their JSON."""

from __future__ import annotations

import time
from datetime import datetime

from gpucoord.model.text import full_name
from gpucoord.model.units import format_duration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Json = dict[str, Any]

STATE_STYLES = {"completed": "green", "failed": "red", "lost": "red", "expired": "yellow", "queued": "yellow"}


def seconds_since(moment: str) -> float:
    return time.time() - datetime.fromisoformat(moment).timestamp()


def local_time(moment: str, pattern: str = "%a %b %d %H:%M:%S") -> str:
    local = datetime.fromisoformat(moment).astimezone()
    return local.strftime(pattern if local.year == datetime.now().year else f"{pattern} %Y")


def full_time(moment: float) -> str:
    """With its zone, for a time that somebody has just typed."""
    return local_time(datetime.fromtimestamp(moment).astimezone().isoformat(), "%a %b %d %H:%M %Z")


def warning(lease: Json) -> str | None:
    """That its GPUs are about to be taken back."""
    if not lease.get("reclaim_at"):
        return None
    left = rough(-seconds_since(lease["reclaim_at"]))
    if lease["reclaim"] == "idle":
        return f"empty and needed: it ends in {left} unless it is used, or kept with `gpu extend {lease['id']} 1h`"
    return f"past its time and needed: it is stopped in {left}"


def max_time(lease: Json) -> str | None:
    limits = lease.get("max_time_s") or {}
    nodes: dict[float, list[str]] = {}
    for node, seconds in limits.items():
        nodes.setdefault(seconds, []).append(node)
    return ", ".join(f"{format_duration(seconds)} on {' or '.join(names)}" for seconds, names in nodes.items()) or None


def rough(seconds: float) -> str:
    """A running time, to the minute once it has one."""
    return format_duration(seconds if seconds < 60 else round(seconds / 60) * 60)


def owner(lease: Json) -> str:
    return full_name(lease.get("account") or lease["user"], lease["user"])


def place(gpus: list[Json]) -> str:
    """As in `node01:0,3`."""
    return f"{gpus[0]['node']}:{','.join(str(gpu['index']) for gpu in gpus)}" if gpus else ""


def held_s(lease: Json) -> float | None:
    if not lease["started_at"]:
        return None
    return seconds_since(lease["started_at"]) - (seconds_since(lease["ended_at"]) if lease["ended_at"] else 0)


def time_left(lease: Json) -> str | None:
    if not (end := lease["expires_at"] or lease.get("stop_at")):
        return None
    over = seconds_since(end)
    return f"{rough(over)} over" if over > 0 else f"{rough(-over)} left"


def ending(lease: Json) -> str:
    """How it ended, as in `failed (exit code 3)`."""
    facts = [lease["reason"]] if lease["reason"] else []
    if lease["exit_code"]:
        facts.append(f"killed by signal {lease['signal']}" if lease["signal"] else f"exit code {lease['exit_code']}")
    return str(lease["state"]) + (f" ({'; '.join(facts)})" if facts else "")


def model(gpu: Json) -> str:
    return str(gpu["name"] or "unknown model").removeprefix("NVIDIA ").removeprefix("GeForce ")


def figure(value: float | None, unit: str) -> str:
    return "-" if value is None else f"{value:.0f}{unit}"
