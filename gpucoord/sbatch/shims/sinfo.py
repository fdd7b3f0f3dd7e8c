"""`sinfo`: the nodes, as one partition."""

import argparse
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence

from gpucoord.api import operations as ops
from gpucoord.api.backend import Backend
from gpucoord.api.nodes import GpuView, NodeView
from gpucoord.node_programs.jobs.slurm_notation import node_list
from gpucoord.sbatch import values
from gpucoord.sbatch.shims import columns
from gpucoord.sbatch.shims.columns import Field
from gpucoord.sbatch.shims.options import Options, not_built

USUAL = "%9P %.5a %.10l %.6D %.6t %N"
LONG = "%9P %.5a %.10l %.6D %.11T %N"
SUMMARY = "%9P %.5a %.10l %.16F %N"
BY_NODE = "%#N  %.6D %.9P %6t"
LONG_BY_NODE = "%#N  %.6D %.9P %.11T %4c %.6m %.8f %20E"
REASONS = "%20E %N"
SHORT_STATES = {"idle": "idle", "mixed": "mix", "allocated": "alloc", "down": "down", "unknown": "unk"}
SHORT_STATES |= {"drained": "drain", "draining": "drng"}
IN_USE, OUT_OF_SERVICE = ("mixed", "allocated", "draining"), ("down", "unknown", "drained", "draining")
TOTALS = ("N", "D", "A", "F", "C")  # Nodes share a line if all their other fields are equal.

Nodes = Sequence[NodeView]


def state_of(node: NodeView) -> str:
    """Work without a lease also makes a node busy, because nobody can be given those GPUs."""
    states = {gpu["state"] for gpu in node["gpus"]}
    is_busy = bool(states & {"leased", "unleased"} or ("host" in node and node["host"]["leases"]))
    if node["state"] == "drained":
        return "draining" if is_busy else "drained"
    if node["state"] != "up":
        return "unknown" if node["state"] == "connecting" else "down"
    if states and "free" not in states:
        return "allocated" if is_busy else "unknown" if "unknown" in states else "drained"
    return "mixed" if is_busy else "idle"


def _gres(gpus: Sequence[GpuView], only_used: bool = False) -> str:
    """Each type is written so that `--gres=gpu:TYPE:1` finds those GPUs."""
    types = [re.sub(r"[^\w.-]+", "_", (gpu["name"] or "").lower().removeprefix("nvidia ")) for gpu in gpus]
    counts = Counter[str]()
    for gpu, name in zip(gpus, types, strict=True):
        counts[name] += not only_used or gpu["state"] in ("leased", "unleased")
    return ",".join(f"gpu:{name}:{number}".replace("::", ":") for name, number in counts.items()) or "(null)"


def _node_counts(nodes: Nodes) -> list[int]:
    """Return how many nodes are in use, idle, or neither, and their total."""
    states = list(map(state_of, nodes))
    busy, idle = sum(state in IN_USE for state in states), states.count("idle")
    return [busy, idle, len(nodes) - busy - idle, len(nodes)]


def _cpu_counts(nodes: Nodes) -> str:
    leased = idle = total = 0
    for node in (each for each in nodes if "host" in each):
        cpus, taken = node["host"]["cpus"] or 0, node["host"]["cpus_leased"] or 0
        leased, total = leased + taken, total + cpus
        idle += 0 if state_of(node) in OUT_OF_SERVICE else cpus - taken
    return f"{leased}/{idle}/{total - leased - idle}/{total}"


def _of_host(key: str, minus: str | None = None) -> Callable[[Nodes], object]:
    def value(nodes: Nodes) -> object:
        host: dict[str, object] = dict(nodes[0].get("host", {}))
        amount, less = host.get(key), host.get(minus) if minus else 0
        if isinstance(amount, float):
            return f"{amount:.2f}"
        return amount - less if isinstance(amount, int) and isinstance(less, int) else "N/A"

    return value


FIELDS: list[Field[Nodes]] = [
    Field("P", "partition", "PARTITION", lambda nodes: f"{values.PARTITION}*"),
    Field("R", "partitionname", "PARTITION", lambda nodes: values.PARTITION),
    Field("a", "available", "AVAIL", lambda nodes: "up"),
    Field("l", "time", "TIMELIMIT", lambda nodes: "infinite"),
    Field("N", "nodelist", "NODELIST", lambda nodes: node_list([node["name"] for node in nodes])),
    Field("n", "nodehost", "HOSTNAMES", lambda nodes: nodes[0]["name"]),
    Field("D", "nodes", "NODES", len),
    Field("A", "nodeai", "NODES(A/I)", lambda nodes: "/".join(map(str, _node_counts(nodes)[:2]))),
    Field("F", "nodeaiot", "NODES(A/I/O/T)", lambda nodes: "/".join(map(str, _node_counts(nodes)))),
    Field("t", "statecompact", "STATE", lambda nodes: SHORT_STATES[state_of(nodes[0])]),
    Field("T", "statelong", "STATE", lambda nodes: state_of(nodes[0])),
    Field("E", "reason", "REASON", lambda nodes: nodes[0]["detail"] or "none"),
    Field("G", "gres", "GRES", lambda nodes: _gres(nodes[0]["gpus"])),
    Field("", "gresused", "GRES_USED", lambda nodes: _gres(nodes[0]["gpus"], only_used=True)),
    Field("c", "cpus", "CPUS", _of_host("cpus")),
    Field("C", "cpusstate", "CPUS(A/I/O/T)", _cpu_counts),
    Field("O", "cpusload", "CPU_LOAD", _of_host("load")),
    Field("m", "memory", "MEMORY", _of_host("memory_total_mib")),
    Field("e", "freemem", "FREE_MEM", _of_host("memory_total_mib", minus="memory_used_mib")),
    Field("", "allocmem", "ALLOCMEM", _of_host("memory_leased_mib")),
    Field("f", "features", "AVAIL_FEATURES", lambda nodes: "(null)"),
]


def options() -> Options:
    parser, (letters, names) = Options("sinfo", "List the nodes."), columns.field_help(FIELDS)
    parser.switch("-N", "--Node", about="Give each node a line of its own.")
    parser.listing("-n", "--nodes", about="List only these nodes.")
    parser.listing("-t", "--states", about=f"List only these states: {', '.join(SHORT_STATES)}.")
    parser.switch("-R", "--list-reasons", about="List the nodes that are out of service, and why.")
    parser.add_argument("-o", "--format", help=letters)
    parser.add_argument("-O", "--Format", help=names)
    parser.switch("-h", "--noheader", about="Print no titles.")
    parser.switch("-l", "--long", about="Print more columns.")
    parser.switch("-s", "--summarize", about="Print one line for all nodes.")
    parser.ignored("-p", "--partition", has_value=True)
    parser.ignored("-a", "--all", "-e", "--exact", "--local", "--noconvert")
    return parser


def run(args: argparse.Namespace, backend: Backend) -> int:
    layout, names = _layout(args), values.host_names("nodelist", ",".join(args.nodes))
    states = {state for word in args.states for state in _states_for(word.lower())}
    states = states or set(OUT_OF_SERVICE if args.list_reasons else SHORT_STATES)
    groups: dict[tuple[object, ...], list[NodeView]] = {}
    for node in backend.call(ops.GetStatus())["nodes"]:
        if state_of(node) in states and (not names or node["name"] in names):
            own = (column.field.value([node]) for column in layout.columns if column.field.letter not in TOTALS)
            groups.setdefault((node["name"],) if args.Node else tuple(own), []).append(node)
    if args.long and not args.noheader:
        print(time.asctime())
    for line in layout.lines(groups.values(), not args.noheader):
        print(line)
    return 0


def _states_for(word: str) -> list[str]:
    if not (found := [state for state, short in SHORT_STATES.items() if state.startswith(word) or word == short]):
        raise not_built("sinfo", f"the state {word!r}")
    return found


def _layout(args: argparse.Namespace) -> columns.Layout[Nodes]:
    if args.Format:
        return columns.by_names("sinfo", args.Format, FIELDS)
    if args.list_reasons or args.summarize:
        usual = REASONS if args.list_reasons else SUMMARY
    elif args.Node:
        usual = LONG_BY_NODE if args.long else BY_NODE
    else:
        usual = LONG if args.long else os.environ.get("SINFO_FORMAT") or USUAL
    return columns.by_letters("sinfo", args.format or usual, FIELDS)
