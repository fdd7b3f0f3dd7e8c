"""The details of the selected node, GPU or lease. For the user's own job, their pane also shows the live log."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from gpucoord.api.cluster import WatchedLease, WatchedNode
from gpucoord.api.leases import UsageOverTime
from gpucoord.api.nodes import GpuView
from gpucoord.common.strings import commas
from gpucoord.common.units import format_duration, format_size, rough
from gpucoord.text import cpus_and_ram, describe, usage_graphs
from gpucoord.tui import background
from gpucoord.tui.scene import LOOKS, Page, Row, Scene, Target
from gpucoord.tui.styled_text import Line, cut, fit, sparkline, wrap
from gpucoord.tui.views.gpus import trouble_of
from gpucoord.tui.widgets import Rows

if TYPE_CHECKING:
    from gpucoord.tui.log_tail import LogTail
    from gpucoord.tui.usage_watch import UsageWatch

LABEL = 10  # columns
LEAST_LOG = 6  # lines


class DetailsPane(Rows):
    def __init__(self) -> None:
        super().__init__("details", selects=False)
        self.tail: LogTail | None = None
        self._usage: UsageWatch | None = None
        self._target = Target()

    def follow(self, scene: Scene, target: Target) -> None:
        self._choose_log(scene, target)
        self._choose_usage(scene, target)
        lines = _in_full(scene, target, self.width, self._usage.latest if self._usage else None)
        if self.tail:
            lines += [[], [(f"Log of lease {self.tail.lease_id}", "bold")]]
            lines += [[(line, "red")] for line in wrap(self.tail.problem, self.width) if line]
            lines += [[(line, "")] for line in self.tail.last_lines(max(LEAST_LOG, self.size.height - len(lines)))]
        rows = [Row(str(number), partial(cut, line)) for number, line in enumerate(lines)]
        self.show(Page(lambda width: [], rows), from_top=target[:2] != self._target[:2])
        self._target = target

    def stop_following(self) -> None:
        self._drop_log()
        self._drop_usage()

    def on_unmount(self) -> None:
        self.stop_following()

    def _drop_log(self) -> None:
        if self.tail:
            self.tail.close()
        self.tail = None

    def _drop_usage(self) -> None:
        if self._usage:
            self._usage.close()
        self._usage = None

    def _choose_usage(self, scene: Scene, target: Target) -> None:
        lease = scene.cluster.lease(target.lease)
        may_ask = not (scene.is_away or scene.cluster.you.get("is_visitor"))
        wanted = lease["id"] if lease and lease["started_at"] and may_ask else None
        if (self._usage.lease_id if self._usage else None) != wanted:
            self._drop_usage()
            if wanted:
                from gpucoord.tui.usage_watch import UsageWatch  # loads ssh's helpers

                self._usage = UsageWatch(wanted)
                background.start(self._usage.run)

    def _choose_log(self, scene: Scene, target: Target) -> None:
        lease = scene.cluster.lease(target.lease)
        has_log = lease and lease["kind"] == "job" and not lease["sweep"] and lease["state"] in ("running", "stopping")
        wanted = lease["id"] if lease and has_log and scene.cluster.is_mine(lease) else None
        # How a job ended is the part worth reading, so its log stays until the selection moves.
        has_just_ended = lease is None and target[:2] == self._target[:2] and target.node is not None
        if (self.tail.lease_id if self.tail else None) != wanted and not has_just_ended:
            self._drop_log()
            if wanted:
                from gpucoord.tui.log_tail import LogTail  # loads ssh's helpers

                self.tail = LogTail(wanted)
                background.start(self.tail.run)


def _in_full(scene: Scene, target: Target, width: int, use: UsageOverTime | None) -> list[Line]:
    node, gpu, lease = _find(scene, target)
    lines: list[Line] = []
    if node:
        lines += _gpu(scene, node, gpu, width) if gpu else _node(scene, node, width)
    if lease:
        kind = f"preemptible {lease['kind']}" if lease["preemptible"] else lease["kind"]
        lines += [[]] if lines else []
        lines += [[(f"Lease {lease['id']}: {describe.owner(lease)}'s {kind}", "bold")], *_table(_facts(lease), width)]
        lines += _graphs(lease, use, width) if use else []
    elif target.lease:
        lines += [[(f"Lease {target.lease} has ended.", "bold")], [(f"gpu show {target.lease}", "dim")]]
    return lines or [[("Select a GPU or a lease to see more of it here.", "dim")]]


def in_brief(scene: Scene, target: Target) -> Line:
    """Return the line below the list on a narrow screen. It has what does not fit in the selected row."""
    node, gpu, lease = _find(scene, target)
    detail = gpu["detail"] if gpu else None
    if lease is None:
        return [(detail or (trouble_of(node) if node else None) or "", "")]
    alerts = [*(each["detail"] for each in lease["incidents"]), describe.warning(lease), detail]
    line: Line = [(f"#{lease['id']} ", "bold"), (fit(describe.title(lease), 24).rstrip() + "  ", "")]
    line += [(f"{describe.wants(lease)}  ", "")] if lease["share_mib"] else []
    line += [(f"{alert}  ", "red") for alert in alerts if alert]
    return [*line, (f"{lease['reason']}  " if lease["reason"] else "", ""), (lease["note"] or "", "italic")]


def _find(scene: Scene, target: Target) -> tuple[WatchedNode | None, GpuView | None, WatchedLease | None]:
    node = scene.cluster.node(target.node)
    gpu = next((gpu for gpu in node["gpus"] if gpu["index"] == target.gpu), None) if node else None
    return node, gpu, scene.cluster.lease(target.lease)


def _node(scene: Scene, node: WatchedNode, width: int) -> list[Line]:
    states = [scene.state_of(node, gpu) for gpu in node["gpus"]]
    holders = filter(None, map(scene.cluster.holder, node["gpus"]))
    watts = [gpu["power_w"] for gpu in node["gpus"] if gpu["power_w"] is not None]
    facts = [
        ("State", trouble_of(node) or node["state"]),
        ("GPUs", commas(f"{states.count(state)} {state}" for state in LOOKS if state in states)),
        ("Models", commas(dict.fromkeys(map(describe.model, node["gpus"])))),
        ("Power", f"{sum(watts):.0f} W" if watts else None),
        ("Machine", commas(phrase for phrase, _ in cpus_and_ram.figures(node))),
        ("Holders", commas(dict.fromkeys(map(describe.owner, holders)))),
    ]
    return [[(node["name"], "bold")], *_table(facts, width)]


def _gpu(scene: Scene, node: WatchedNode, gpu: GpuView, width: int) -> list[Line]:
    state, used, total = scene.state_of(node, gpu), gpu["memory_used_mib"], gpu["memory_total_mib"]
    power = f"{describe.figure(gpu['power_w'], 'W')} of {describe.figure(gpu['power_limit_w'], 'W')}"
    load = f"{describe.figure(gpu['utilization_pct'], '%')}, {describe.figure(gpu['temperature_c'], '°C')}, {power}"
    has_load = any(each is not None for each in (gpu["utilization_pct"], gpu["temperature_c"], gpu["power_w"]))
    facts = [
        ("Detail", gpu["detail"] or trouble_of(node)),
        ("Memory", f"{format_size(used)} of {format_size(total)}" if used is not None and total else None),
        ("Load", load if has_load else None),
    ]
    name, style = f"{node['name']}:{gpu['index']}", LOOKS[state].style
    title = [(name, "bold"), (f"  {describe.model(gpu)}  ", ""), (state, style)]
    trend = sparkline(scene.cluster.trend(node["name"], gpu["index"]), max(1, width - LABEL)).lstrip()
    lines = [title, *_table(facts, width), [("Trend".ljust(LABEL), "dim"), (trend, "green")]]
    for number, each in enumerate(gpu["processes"]):
        memory = "-" if each["memory_mib"] is None else format_size(each["memory_mib"])
        text = f"{each['pid'] or '?':<8}{fit(each['user'] or '?', 10)}{memory:>7}  {describe.process_title(each)}"
        lines.append([(("" if number else "Processes").ljust(LABEL), "dim"), (text, "")])
    return lines


def _facts(lease: WatchedLease) -> Iterator[tuple[str, str | None]]:
    yield "Name", lease["name"]
    yield "Note", lease["note"]
    yield from (("Warning", each["detail"]) for each in lease["incidents"])
    yield "Warning", describe.warning(lease) or lease["gate_trouble"]
    yield "Sweep", describe.progress(lease) if lease["sweep"] else None
    yield "Share", format_size(lease["share_mib"]) if lease["share_mib"] else None
    yield "Port", commas(port or "auto" for port in describe.ports(lease))
    if not describe.nodes(lease):
        length = f" for {format_duration(lease['time_s'])}" if lease["time_s"] else ""
        yield "Wants", describe.wants(lease) + length
        tier = f" ({lease['tier'].replace('_', ' ')})" if lease["tier"] else ""
        yield "In line", f"number {lease['position']}{tier}" if lease["position"] else None
        yield "Booked", describe.short_time(lease["booked_at"]) if lease["booked_at"] else None
        yield "Starts", describe.expected_start(lease["eta"]) if lease["position"] else None
        yield "Why", lease["reason"]
        return
    yield "State", None if lease["state"] == "running" else describe.ending(lease)
    if since := lease["started_at"]:
        held = rough(describe.held_s(lease) or 0)
        place = describe.place(lease["gpus"]) or f"no GPU, on {describe.where(lease)}"
        yield "Held", f"{place} since {describe.short_time(since)} ({held})"
        yield from usage_graphs.held_resources(lease)
    if end := lease["expires_at"] or lease["stop_at"]:
        yield "Ends", f"{describe.short_time(end)} ({describe.time_left(lease)}{', strict' if lease['strict'] else ''})"


def _graphs(lease: WatchedLease, use: UsageOverTime, width: int) -> list[Line]:
    lines: list[Line] = []
    for label, bars, text in usage_graphs.draw(lease, use, width - LABEL):
        if bars:
            lines.append([(label.ljust(LABEL), "dim"), (bars, "green"), (text, "")])
        elif label:
            lines += _table([(label, text)], width)
        else:
            lines += [[(" " * LABEL + line, "dim")] for line in wrap(text, width - LABEL)]
    return lines


def _table(facts: Iterable[tuple[str, str | None]], width: int) -> list[Line]:
    return [
        [(("" if number else label).ljust(LABEL), "dim"), (line, "red" if label == "Warning" else "")]
        for label, text in facts
        if text
        for number, line in enumerate(wrap(text, width - LABEL))
    ]
