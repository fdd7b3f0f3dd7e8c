"""The main view: a row for each GPU, grouped by node, and rows for the leases that have no GPU."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from gpucoord.api.cluster import WatchedLease, WatchedNode
from gpucoord.api.nodes import GpuView
from gpucoord.common.strings import commas
from gpucoord.common.units import format_size, rough
from gpucoord.text import cpus_and_ram, describe
from gpucoord.tui.scene import LOOKS, Page, Row, Scene, Target
from gpucoord.tui.styled_text import Line, bar, colour_of, cut, ends, fit, length, sparkline

USE = 11


class Widths(NamedTuple):
    bar: int
    trend: int  # 0 on a narrow screen, which leaves the trend, the power and the note to the details
    holder: int
    name: int
    use: int = 0  # of the columns for CPUs and RAM; 0 leaves them to the details


@cache
def widths(total: int) -> Widths:
    """Return the widths of the columns. The note gets the rest of the line."""
    if total < 100:
        name = max(4, (total - 57) // 2)
        return Widths(3, 0, max(6, total - 56 - name), name)
    if total < 125:
        return Widths(5, 8, 15, 12)
    if total < 175:  # The CPUs and RAM are shown only where they leave room for a lease's note.
        return Widths(6, 12, 18, 14, USE if total >= 145 else 0)
    return Widths(10, 30, 20, 18, USE)


def page(scene: Scene) -> Page:
    return Page(_heading, list(rows_by_node(scene, _gpu, with_gpuless=True)))


def rows_by_node(
    scene: Scene, draw: Callable[[Scene, WatchedNode, GpuView, int], Line], with_gpuless: bool = False
) -> Iterator[Row]:
    for node in scene.cluster.nodes:
        name, gpus = node["name"], scene.gpus_of(node)
        gpuless = list(_rows_without_gpus(scene, node)) if with_gpuless else []
        if gpus or gpuless or (not node["gpus"] and scene.shows((), [name])):
            yield Row(name, partial(_node, scene, node), Target(name))
        for position, gpu in enumerate(gpus):
            target = Target(name, gpu["index"], next(iter(gpu["leases"]), None))
            is_repeat = position and gpus[position - 1]["index"] == gpu["index"]
            key = f"{name}:{gpu['index']}" + (f" #{target.lease}" if is_repeat else "")
            yield Row(key, partial(draw, scene, node, gpu), target)
        yield from gpuless


def _rows_without_gpus(scene: Scene, node: WatchedNode) -> Iterator[Row]:
    """Many leases share a few rows. With a filter each has its own, so that it can be selected."""
    leases = list(filter(scene.shows_lease, cpus_and_ram.without_gpus(node, scene.cluster.leases)))
    for group in [[lease] for lease in leases] if scene.filter else cpus_and_ram.in_few_groups(leases):
        lease_id = group[0]["id"] if len(group) == 1 else cpus_and_ram.sweep_of(group)
        key = f"{node['name']} #{lease_id}" if lease_id else f"{node['name']} {cpus_and_ram.group_in_words(group)[0]}"
        yield Row(key, partial(_without_gpu, scene, node, group), Target(node["name"], None, lease_id))


def owner_cell(scene: Scene, lease: WatchedLease, width: int) -> tuple[str, str]:
    """Return the lease's id and owner, as both the GPU rows and the queue show them."""
    owner, number = describe.owner(lease), f"#{lease['id']} "
    account, slash, person = owner.partition("/")
    if person:  # On a shared account, the person's name tells more, so the account is cut first.
        account = fit(account, max(1, width - length([(number + slash + person, "")]))).rstrip()
    style = colour_of(owner) + (" bold" if scene.cluster.is_mine(lease) else "")
    return fit(number + account + slash + person, width), style


def trouble_of(node: WatchedNode) -> str | None:
    if node["state"] in ("up", "drained"):
        return node["detail"]
    since = node["stale_since"]
    age = f"last read {rough(describe.seconds_since(since))} ago" if since else "not read yet"
    return f"{node['state']}, {age}" + (f": {node['detail']}" if node["detail"] else "")


def _heading(width: int) -> list[Line]:
    size = widths(width)
    sensors, note = (f"{'TREND':{size.trend}} TEMP WATT", "  NOTE") if size.trend else (" TEMP", "")
    note = f"{'CPU':>5}{'RAM':>6}{note}" if size.use else note
    figures = f"{'':15}{'UTIL':{size.bar + 6}}{'MEMORY':{size.bar + 8}}{sensors}"
    return [[(f"{figures}  {'HOLDER':{size.holder}} {'NAME':{size.name}}{'HELD':>6}{'LEFT':>7}{note}", "dim")]]


def _node(scene: Scene, node: WatchedNode, width: int) -> Line:
    name: Line = [(node["name"], "bold"), ("  ", "")]
    if trouble := trouble_of(node):
        is_read = node["state"] in ("up", "drained")
        return _with_figures([*name, (trouble, "yellow" if is_read else "red")], [], scene, node, width)
    free = sum(scene.state_of(node, gpu) == "free" for gpu in node["gpus"])
    right = [(f"{free} free ", "green")] if free else []
    return _with_figures([*name, (describe.models(node), "dim")], right, scene, node, width, may_cut=True)


def _with_figures(left: Line, right: Line, scene: Scene, node: WatchedNode, width: int, may_cut: bool = False) -> Line:
    """Put the node's CPUs and RAM after `left`. If room is short, the load goes first, and then the end of `left`."""
    figures = Line()
    for with_load in (True, False) if node["state"] in ("up", "drained") and not scene.is_away else ():
        figures = [(f"  {text}", "bold red" if short else "") for text, short in cpus_and_ram.figures(node, with_load)]
        if length([*left, *figures, *right]) < width:
            return ends([*left, *figures], right, width)
    room = width - length([*figures, *right]) - 1
    return ends([*cut(left, room), *figures] if may_cut and room > length(left[:2]) else left, right, width)


def _without_gpu(scene: Scene, node: WatchedNode, group: list[WatchedLease], width: int) -> Line:
    size, first = widths(width), group[0]
    is_stale = scene.is_away or node["state"] not in ("up", "drained")
    room = 2 * size.bar + 21 + (size.trend + 5 if size.trend else 0)  # what the figures of a GPU take
    use = "" if is_stale or size.use else cpus_and_ram.use_in_words(node, group)
    line = [(" -", "bold"), (" ", ""), (fit("  no GPU", 12), "dim" if is_stale else "blue"), (fit(use, room), "")]
    if len(group) == 1:
        alert = describe.warning(first) or first["gate_trouble"]
        rest = [(f"  {alert}", "red")] if alert else [_use(node, group, size), (f"  {first['note'] or ''}", "italic")]
        return [*line, *_holder(scene, first, size), *(rest if size.trend else [])]
    who, what = cpus_and_ram.group_in_words(group)
    name = describe.title(first) if cpus_and_ram.sweep_of(group) else ""
    line += [(fit(who, size.holder), colour_of(describe.owner(first))), (" " + fit(name, size.name), "")]
    return [*line, (fit(what, 13, right=True), ""), _use(node, group, size)]


def _holder(scene: Scene, lease: WatchedLease, size: Widths) -> Line:
    line = [owner_cell(scene, lease, size.holder), (" " + fit(describe.title(lease), size.name), "")]
    return [*line, (fit(rough(describe.held_s(lease) or 0), 6, right=True), ""), _left(lease)]


def _use(node: WatchedNode, leases: list[WatchedLease], size: Widths) -> tuple[str, str]:
    """The figures are yellow if the leases use more RAM than they have leased."""
    use = cpus_and_ram.use_of(node, leases)
    text = f"{cpus_and_ram.cpus_in_words(use['cpus']):>5}{cpus_and_ram.ram_in_words(use['memory_mib']):>6}"
    sizes = [lease.get("memory_mib") or 0 for lease in leases]
    is_over = all(sizes) and (use["memory_mib"] or 0) > sum(sizes)
    return fit(text if leases else "", size.use), "yellow" if is_over else ""


def _gpu(scene: Scene, node: WatchedNode, gpu: GpuView, width: int) -> Line:
    size, state = widths(width), scene.state_of(node, gpu)
    mark, style, _ = LOOKS[state]
    busy, heat = gpu["utilization_pct"], gpu["temperature_c"]
    used, total = gpu["memory_used_mib"], gpu["memory_total_mib"]
    quiet = "dim" if state in ("free", "stale", "drained") else ""
    full = used / total if used is not None and total else None
    memory = f"{used / 1024:.0f}/{total / 1024:.0f}G" if used is not None and total else "-"
    trend = scene.cluster.trend(node["name"], gpu["index"])[-size.trend :]
    return [
        (f"{gpu['index']:>2}", "bold"),
        ("-" if gpu["leases"] and (node["is_drained"] or gpu["index"] in node["drains"]) else " ", "bold yellow"),
        (f"{mark} {state}", style),
        (" " * (10 - len(state)), ""),
        *bar(None if busy is None else busy / 100, size.bar, quiet or "green"),
        (f"{describe.figure(busy, '%'):>5} ", quiet),
        *bar(full, size.bar, quiet or ("red" if (full or 0) > 0.95 else "cyan")),
        (fit(memory.rjust(7), 8), quiet),
        (sparkline(trend, size.trend) if size.trend else "", "green" if any(trend) and state != "stale" else "dim"),
        (f"{describe.figure(heat, '°C'):>5}", "bold red" if (heat or 0) >= describe.HOT_C else "dim"),
        (f"{describe.figure(gpu['power_w'], 'W'):>5}  " if size.trend else "  ", "dim"),
        *_occupant(scene, node, gpu, size, style),
    ]


def _occupant(scene: Scene, node: WatchedNode, gpu: GpuView, size: Widths, style: str) -> Line:
    lease, detail = scene.cluster.holder(gpu), None if gpu["detail"] == node["detail"] else gpu["detail"]
    if lease is None:
        kind = describe.what_sets_apart(gpu, node)
        return [(detail, style.removeprefix("bold reverse "))] if detail else [(kind or "", "dim")]
    line = _holder(scene, lease, size)
    if not size.trend:
        return line
    incidents = [each["detail"] for each in describe.incidents_at(lease, node["name"], gpu["index"])]
    if alert := next(filter(None, [*incidents, detail, describe.warning(lease), lease["gate_trouble"]]), None):
        return [*line, (f"  {alert}", "red")]  # It needs the room of the figures too.
    is_first_here = next((it["uuid"] for it in lease["gpus"] if it["node"] == node["name"]), None) == gpu["uuid"]
    line.append(_use(node, [lease] if is_first_here else [], size))
    if lease["gpus"][0]["uuid"] != gpu["uuid"]:  # Only the lease's first GPU has its remarks.
        return line
    share = f"{format_size(lease['share_mib'])} share" if lease["share_mib"] else ""
    remarks = [share, "preemptible" if lease["preemptible"] else "", lease["note"]]
    return [*line, ("  " + commas(filter(None, remarks)), "italic")]


def _left(lease: WatchedLease) -> tuple[str, str]:
    end = lease["expires_at"] or lease["stop_at"]
    if lease["state"] != "running":
        return {"starting": "  start", "stopping": "   stop"}.get(lease["state"], " " * 7), "yellow"
    if not end:
        return "      -", "bold reverse red" if lease["reclaim_at"] else "dim"
    over = describe.seconds_since(end)
    style = "bold reverse red" if lease["reclaim_at"] else "red" if over > 0 else ""
    return " " + fit(f"+{rough(over)}" if over > 0 else rough(-over), 6, right=True), style
