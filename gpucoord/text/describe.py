"""Short phrases that describe leases, GPUs, times, and when a waiting request should start."""

from __future__ import annotations

import time
from datetime import datetime

from gpucoord.common.strings import commas, count, full_name
from gpucoord.common.units import DAY, MINUTE, format_duration, format_size, rough
from gpucoord.text import failures

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpucoord.api.cluster import HookView, You
    from gpucoord.api.leases import GpuSlot, IncidentView, LeaseView, OfferView
    from gpucoord.api.nodes import GpuView, MaintenanceView, NodeView, ProcessView

HOT_C = 85


def waited_s(lease: LeaseView) -> float | None:
    """Return how long a request has waited, or None if the back end does not know."""
    since = lease["booked_at"] or lease["submitted_at"]
    return seconds_since(since) if since else None


def seconds_since(moment: str) -> float:
    return time.time() - datetime.fromisoformat(moment).timestamp()


def local_time(moment: str, pattern: str = "%a %b %d %H:%M:%S") -> str:
    local = datetime.fromisoformat(moment).astimezone()
    return local.strftime(pattern if local.year == datetime.now().year else f"{pattern} %Y")


def short_time(iso: str) -> str:
    """Return the time in this machine's zone, with only as much of the date as is needed."""
    local = datetime.fromisoformat(iso).astimezone()
    if local.date() == datetime.now().date():
        return local.strftime("%H:%M")
    return local.strftime("%a %H:%M" if 0 < local.timestamp() - time.time() < 6 * DAY else "%a %b %d %H:%M")


def full_time(moment: float) -> str:
    """Return the time with its zone, so that somebody who has just typed a time can check it."""
    return local_time(datetime.fromtimestamp(moment).astimezone().isoformat(), "%a %b %d %H:%M %Z")


def warning(lease: LeaseView) -> str | None:
    """Return the warning that the lease's GPUs will be taken back, in words that follow "lease 12 is"."""
    if not lease["reclaim_at"]:
        return None
    left = rough(-seconds_since(lease["reclaim_at"]))
    if lease["reclaim"] == "idle":
        return f"empty and needed: it ends in {left} unless it is used, or kept with `gpu extend {lease['id']} 1h`"
    return f"past its time and needed: it is stopped in {left}"


def incidents_at(lease: LeaseView, node: str, index: int) -> list[IncidentView]:
    return [each for each in lease["incidents"] if (each["node"], each["index"]) == (node, index)]


def extension(lease: LeaseView, seconds: float) -> str | None:
    """Say what an extension did to a lease that has no end time yet. Return None if it did nothing."""
    if lease["time_s"] and lease["sweep"]:
        return f"sweep {lease['id']}'s members that run have {format_duration(seconds)} more, and so will the rest"
    if lease["time_s"]:
        return f"lease {lease['id']} will have {format_duration(lease['time_s'])} once it starts"
    if lease["kind"] == "job":
        return None
    return f"lease {lease['id']} has no end, and is kept for at least {format_duration(seconds)} even if empty"


def nothing_to_extend(lease: LeaseView) -> str:
    if lease["max_time_s"]:
        return f"lease {lease['id']} already has all that max_time allows ({max_time(lease)}): save by then"
    return f"lease {lease['id']} has no time limit, so there is nothing to extend"


def max_time(lease: LeaseView) -> str | None:
    """Return a phrase such as `12h on n1 or n2, 2d on n3`."""
    nodes: dict[float, list[str]] = {}
    for node, seconds in lease["max_time_s"].items():
        nodes.setdefault(seconds, []).append(node)
    return commas(f"{format_duration(seconds)} on {' or '.join(names)}" for seconds, names in nodes.items()) or None


def owner(lease: LeaseView) -> str:
    return full_name(lease["account"], lease["user"])


def is_owned_by(lease: LeaseView, you: You) -> bool:
    return (lease["account"], lease["user"]) == (you["account"], you["user"])


def title(lease: LeaseView) -> str:
    return lease["name"] or lease["kind"]


def place(gpus: list[GpuSlot]) -> str:
    """Return a phrase such as `node01:0,3` or `n1:0,1 n2:0,1`."""
    indexes: dict[str, list[str]] = {}
    for gpu in gpus:
        indexes.setdefault(gpu["node"], []).append("?" if gpu["index"] is None else str(gpu["index"]))
    return " ".join(f"{node}:{','.join(each)}" for node, each in indexes.items())


def nodes(lease: LeaseView) -> list[str]:
    """Return where a lease runs or ran, in the order of its ranks. The list is empty until it has started."""
    return lease.get("nodes") or list(dict.fromkeys(gpu["node"] for gpu in lease["gpus"]))


def ports(lease: LeaseView) -> list[int | None]:
    """Return the ports that were asked for, with None for `--port auto`. An older coordinator gives only `port`."""
    return lease["ports"] if "ports" in lease else [lease["port"]] * bool(lease["port"])


def where(lease: LeaseView) -> str:
    """Return a lease's GPUs as `place` does, or its nodes if it has no GPU."""
    return place(lease["gpus"]) or " ".join(nodes(lease))


def cpus_and_ram(lease: LeaseView) -> str:
    """Return a phrase such as `8 CPUs and 64G of RAM`, or an empty one if the request named neither."""
    cpus, memory = lease.get("cpus"), lease.get("memory_mib")
    parts = count(cpus, "CPU") if cpus else "", f"{format_size(memory)} of RAM" if memory else ""
    return " and ".join(filter(None, parts))


def holdings(lease: LeaseView) -> str:
    """Return all that a started lease has, such as `n1:0,1 with 8 CPUs` or `no GPU, on n1`."""
    share, host = f"{format_size(lease['share_mib'])} of " if lease["share_mib"] else "", cpus_and_ram(lease)
    if not lease["gpus"]:
        return f"{host} on {where(lease)}, with no GPU" if host else f"no GPU, on {where(lease)}"
    return share + where(lease) + (f" with {host}" if host else "")


def wants(lease: LeaseView) -> str:
    """Return a phrase such as `4 GPUs (a100) on 2 nodes` or `10G of a GPU`."""
    share, least, gpus = lease["share_mib"], lease["min_memory_mib"], lease["gpu_count"]
    text = f"{format_size(share)} of a GPU" if share else "? GPUs" if gpus is None else count(gpus, "GPU")
    text = "no GPU" if gpus == 0 else text
    if kinds := commas(filter(None, [lease["type"], least and f"{format_size(least)} or more"])):
        text += f" ({kinds})"
    if host := cpus_and_ram(lease):
        text += f", {host}"
    if lease["node_count"] > 1:
        text += f" on {lease['node_count']} nodes"
    return f"{text} each" if lease["sweep"] else text


def progress(sweep: LeaseView) -> str:
    """Return a phrase such as `40 of 100 done (2 failed), 8 running`."""
    assert sweep["sweep"]
    states, size = sweep["sweep"]["states"], sweep["sweep"]["members"]
    running = states["starting"] + states["running"] + states["stopping"]
    others = commas(f"{states[state]} {state}" for state in ("failed", "lost", "expired", "released") if states[state])
    done = f"{size - running - states['queued']} of {size} done" + (f" ({others})" if others else "")
    return f"{done}, {running} running" if running else done


def gpus_held(lease: LeaseView) -> int:
    """A GPU that a booking has lent counts for the lease that runs on it."""
    return len(lease["gpus"]) - len(lease.get("lent", ()))


def held_s(lease: LeaseView) -> float | None:
    if not lease["started_at"]:
        return None
    return seconds_since(lease["started_at"]) - (seconds_since(lease["ended_at"]) if lease["ended_at"] else 0)


def idle_time(lease: LeaseView) -> str | None:
    """Return a phrase such as `idle 25m`. A pause of less than a minute is normal, so it gives None."""
    since = lease.get("idle_since")
    return f"idle {rough(seconds_since(since))}" if since and seconds_since(since) >= MINUTE else None


def time_left(lease: LeaseView) -> str | None:
    if not (end := lease["expires_at"] or lease["stop_at"]):
        return None
    over = seconds_since(end)
    return f"{rough(over)} over" if over > 0 else f"{rough(-over)} left"


def ending(lease: LeaseView) -> str:
    """Return the state with its cause, such as `failed (exit code 3)`."""
    facts = list(filter(None, (lease["reason"], failures.of_lease(lease))))
    if lease["exit_code"]:
        facts.append(failures.killed_by(lease["signal"]) if lease["signal"] else f"exit code {lease['exit_code']}")
    return lease["state"] + (f" ({'; '.join(facts)})" if facts else "")


def cut_short(lease: LeaseView) -> str:
    """Say why a job that will start again has stopped, in words that follow "lease 12"."""
    return "went down" if lease["restart"] else "was preempted"


def expected_start(eta: str | None) -> str:
    """Return a phrase such as `in about 40m (15:20)`."""
    if eta is None:
        return "unknown"
    seconds = -seconds_since(eta)
    return "probably within a minute" if seconds < MINUTE else f"in about {rough(seconds)} ({short_time(eta)})"


def order_in_line(lease: LeaseView) -> tuple[bool, bool, int]:
    """Sort waiting requests. Those with no GPU have a line of their own, which is listed second."""
    return not lease["position"], lease["gpu_count"] == 0, lease["position"] or 0


def place_in_line(lease: LeaseView) -> str | None:
    """Return the request's place in the queue and its expected start, or None if it has no place yet."""
    position, line = lease["position"], "line for jobs with no GPU" if lease["gpu_count"] == 0 else "line"
    return f"number {position} in {line}; expected start: {expected_start(lease['eta'])}" if position else None


def alternatives(lease: LeaseView | None, offers: list[OfferView]) -> str | None:
    """Return the offers' flags. An offer of as many GPUs as were asked for means any GPUs, and not the named ones."""
    same = lease and f"-g {lease['gpu_count']}"
    return " or ".join(f"{same} in place of --gpu-ids" if it["flags"] == same else it["flags"] for it in offers) or None


def advice_lines(lease: LeaseView | None, offers: list[OfferView]) -> list[str]:
    offer = f"it would start now with {alternatives(lease, offers)}" if offers else None
    return [line for line in (place_in_line(lease) if lease else None, offer) if line]


def booking_without_shell(label: str) -> str:
    return f"booking {label} has no shell: open one with `gpu reserve --in {label}`, or use `gpu run --in {label}`"


def maintenance(node: str, planned: MaintenanceView) -> str:
    """Return a phrase such as `n1:3 from Fri 09:00 until Fri 12:00`."""
    target = node if planned["index"] is None else f"{node}:{planned['index']}"
    until = short_time(planned["until"]) if planned["until"] else "further notice"
    return f"{target} from {short_time(planned['at'])} until {until}"


def hook_backlog(hook: HookView) -> list[str]:
    """Return phrases such as `3 messages waiting` and `1 message lost`."""
    numbers = {"waiting": hook["waiting"], "lost": hook["lost"]}
    return [f"{count(number, 'message')} {fate}" for fate, number in numbers.items() if number]


def model(gpu: GpuView) -> str:
    return without_brand(gpu["name"] or "unknown model")


def without_brand(name: str) -> str:
    return name.removeprefix("NVIDIA ").removeprefix("GeForce ")


def models(node: NodeView) -> str:
    """Return a phrase such as `4 × A100`."""
    names = [model(gpu) for gpu in node["gpus"] if gpu["mig_of"] is None]
    return commas(f"{names.count(name)} × {name}" for name in dict.fromkeys(names))


def what_sets_apart(gpu: GpuView, node: NodeView) -> str | None:
    """Return how this GPU differs from the others on its node, or None if they are all alike."""
    if gpu["mig_of"] is not None:
        return f"MIG {model(gpu).partition(' MIG ')[2]} of GPU {gpu['mig_of']}"
    return model(gpu) if len({model(each) for each in node["gpus"] if each["mig_of"] is None}) > 1 else None


def figure(value: float | None, unit: str) -> str:
    return "-" if value is None else f"{value:.0f}{unit}"


def process_title(process: ProcessView) -> str:
    return f"{process['name']} in {container}" if (container := process.get("container")) else process["name"]
