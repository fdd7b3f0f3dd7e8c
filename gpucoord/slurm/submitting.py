"""Saying whether a request would start now, and handing it to `sbatch`.

A new flag needs one row: a refusal in `_check_flags`, or an option in `_sbatch_options`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gpucoord.api import operations as ops
from gpucoord.api.leases import GpuSlot, Preview
from gpucoord.api.nodes import NodeView
from gpucoord.common.errors import AfterSubmitting, BadRequest, GpuError
from gpucoord.common.strings import commas, count, printable
from gpucoord.common.units import MINUTE, format_size
from gpucoord.model.lease import State
from gpucoord.model.needs import Needs
from gpucoord.model.request import Kind, Request
from gpucoord.model.sweep import FAILURES, numbers
from gpucoord.node_programs import bundle
from gpucoord.node_programs.common.json_types import SlurmSubmission
from gpucoord.resources.gpu_types import is_of_type
from gpucoord.slurm import notation, views
from gpucoord.slurm.access import LOGIN_NODE
from gpucoord.slurm.cluster import Cluster
from gpucoord.slurm.records import NodeRecord, write_about


def preview(cluster: Cluster, op: ops.PreviewRequest) -> Preview:
    """Only Slurm decides. This guesses that a request starts now if enough GPUs are free and nobody else waits."""
    request = op.request
    _check_flags(request)
    needs, kind = request.needs, _type_for(request.needs, cluster.nodes())
    fitting = {node.name: views.node_view(node, {}) for node in _fitting(request, cluster)}
    free = {
        name: [gpu["index"] for gpu in node["gpus"] if gpu["state"] == "free" and kind in (None, gpu["name"])]
        for name, node in fitting.items()
        if node["state"] == "up"
    }
    chosen = [name for name, indexes in free.items() if len(indexes) >= needs.gpus][: needs.node_count]
    must_wait = len(chosen) < needs.node_count or request.after or (op.with_advice and views.positions(cluster.queue()))
    spot = [GpuSlot(node=name, index=index, uuid=None) for name in chosen for index in free[name][: needs.gpus]]
    answer: Preview = {
        "spots": [] if must_wait else [spot],
        "nodes_with_room": [] if must_wait else chosen,
        "reason": "it would join Slurm's queue" if must_wait else None,
        "candidates": dict.fromkeys(fitting),
        "closed": {},
        "other_nodes": [],
        "account": None,
        "empty_limit_s": None,
        "restart_limit": 0,
        "no_show_s": 0,
        "staged_at": {"name": LOGIN_NODE},
    }
    if request.time_s:
        answer["strict_time_s"] = notation.minutes(request.time_s) * MINUTE
    return answer


def submit(cluster: Cluster, token: str, request: Request) -> str:
    """Submit the job, and return its id."""
    awaited = tuple(label for label in request.after if _is_still_awaited(cluster, label))
    flags = _sbatch_options(replace(request, after=awaited), cluster)
    needs = request.needs
    facts = {key: getattr(request, key) for key in ("kind", "note", "project", "snapshot", "at_once", "after")}
    size = request.members and len(numbers(request.members))
    supervisor = bundle.script("supervisor", on_channel=False)
    answer: SlurmSubmission = cluster.login.ask(
        "submit",
        "slurm_rpc",
        token=token,
        options=[*_without_overridden(cluster.settings.options, needs), *flags],
        cpus=_cpus_for(request, cluster),
        about=write_about(
            token, size=size, model=needs.model, gpus=needs.size, cpus=needs.cpus, memory_mib=needs.memory_mib, **facts
        ),
        starter=bundle.script("slurm_starter", on_channel=False, supervisor=supervisor),
        python=cluster.settings.python,
        ranks=needs.node_count,
        asked=[needs.gpus, needs.cpus or 0, needs.memory_mib or 0],
    )
    if "refusal" in answer:
        raise _refusal(answer["refusal"])
    cluster.forget()
    if answer["id"] is None:
        problem = cluster.login.cannot_read("sbatch", "the job's id", answer["output"])
        raise AfterSubmitting(f"{problem}. The job may be queued: see `squeue --me`", None)
    return answer["id"]


def _is_still_awaited(cluster: Cluster, label: str) -> bool:
    """Slurm itself would take a job that it has forgotten for a success, or for a mistake."""
    state = cluster.lease(label)[0]["state"]
    if state in (*FAILURES, State.RELEASED):
        raise BadRequest(f"it would never start: lease {label} has ended as {state}. Give --after another")
    return state is not State.COMPLETED


def _refusal(complaint: str) -> GpuError:
    kind = GpuError if "Unable to contact" in complaint else BadRequest
    is_of_the_site = any(word in complaint.lower() for word in ("partition", "account", "qos"))
    fix = ". `options` under [slurm] can add a partition or an account" if is_of_the_site else ""
    return kind(f"Slurm refused it: {complaint}{fix}")


def _check_flags(it: Request) -> None:
    refusals = [
        (it.needs.gpu_ids, "--gpu-ids", "Slurm chooses the GPUs: use -g, --type and --on"),
        (it.needs.min_mib, "--min-mem", "Slurm does not know GPUs' memory: use --type"),
        (it.needs.share_mib, "--share", "each site sets up shares in its own way: ask for a whole GPU"),
        (it.preemptible, "--preemptible", "preemption needs a QOS or a partition: name it in `options` under [slurm]"),
        (it.restart, "--restart", "Slurm does not start a job again after a crash: loop in a script"),
        (it.needs.all_ports, "--port", "a login node cannot reach a node's loopback: tunnel as your site advises"),
        (it.booking, "--in", "it has no bookings: for a reservation, put --reservation in `options` under [slurm]"),
        (it.booked_for, "--for", "only Slurm's admins make reservations: ask them"),
        (it.start_at, "--at", "only Slurm's admins make reservations: ask them"),
        (it.wait_s, "--wait", "nothing would cancel the job in time: use --no-wait, or leave out --wait"),
        (it.kind is Kind.PROCESS, "--export, or gpucoord.reserve(),", "only a job has GPUs: use `gpu reserve`"),
    ]
    if it.is_batch:
        raise BadRequest("this cluster has the real Slurm: give the script to its own `sbatch`, on the login node")
    for is_used, flag, why in refusals:
        if is_used:
            raise BadRequest(f"{flag} cannot be honoured on Slurm, since {why}")


def _without_overridden(options: Sequence[str], needs: Needs) -> list[str]:
    """Leave out those of the config's options that `sbatch` would refuse beside --cpus, --mem or -g 0."""
    clashes = {
        "--cpus-per-gpu": needs.cpus or not needs.gpus,
        "--mem-per-gpu": needs.memory_mib or not needs.gpus,
        "--mem-per-cpu": needs.memory_mib,
    }
    pairs = zip(["", *options], options, strict=False)
    return [word for before, word in pairs if not (clashes.get(word.partition("=")[0]) or clashes.get(before))]


def _sbatch_options(request: Request, cluster: Cluster) -> list[str]:
    needs, model = request.needs, _type_for(request.needs, cluster.nodes())
    after = ":".join(map(notation.job_id, request.after))
    options = {  # Those with no value are left out.
        "--job-name": printable(request.name or request.kind),
        "--gres": needs.gpus and (f"gpu:{model}:{needs.gpus}" if model else f"gpu:{needs.gpus}"),
        "--cpus-per-task": needs.cpus,
        "--mem": needs.memory_mib and f"{needs.memory_mib}M",
        "--nodes": needs.node_count,
        "--ntasks-per-node": 1,
        "--time": request.time_s and notation.write_time(request.time_s),
        "--exclude": ",".join(
            node.name for node in _nodes_for(needs, cluster) if request.on and node.name not in request.on
        ),
        "--array": f"{request.members}%{request.at_once}" if request.at_once else request.members,
        "--dependency": after and f"afterok:{after}",
        "--kill-on-invalid-dep": after and "yes",
    }
    return ["--no-requeue", *(f"{flag}={value}" for flag, value in options.items() if value)]


def _type_for(needs: Needs, nodes: Sequence[NodeView]) -> str | None:
    """Return Slurm's name for the model that --type asks for."""
    known = sorted({gpu["name"] for node in nodes for gpu in node["gpus"] if gpu["name"]})
    if needs.model is None or needs.model in known:
        return needs.model
    matching = [name for name in known if is_of_type(name, needs.model)]
    if len(matching) > 1:
        raise BadRequest(f"--type {needs.model} could be {commas(matching)}, and Slurm takes one type: say which")
    if not matching:
        there = f"the types are {commas(known)}" if known else "this cluster's GPUs have no types"
        raise BadRequest(f"there is no GPU of type {needs.model!r}: {there}")
    return matching[0]


def _nodes_for(needs: Needs, cluster: Cluster) -> list[NodeRecord]:
    return [node for node in cluster.node_records() if node.models or not needs.gpus]


def _fitting(request: Request, cluster: Cluster) -> list[NodeRecord]:
    """Return the nodes that are large enough. Refuse a request that could never start."""
    needs, kind = request.needs, _type_for(request.needs, cluster.nodes())
    nodes = _nodes_for(needs, cluster)
    names = [node.name for node in nodes]
    if unknown := next((name for name in request.on if name not in names), None):
        with_gpus = " with GPUs" if needs.gpus else ""
        raise BadRequest(f"there is no node {unknown!r}{with_gpus}; the nodes are {commas(names[:50])}")
    if not nodes:
        raise BadRequest(
            f"{count(needs.gpus, 'GPU')} can never fit: `sinfo` shows no {'GPU' if needs.gpus else 'node'}"
        )
    found = [node for node in nodes if not request.on or node.name in request.on]
    gpus = {node.name: sum(kind in (None, model) for model in node.models) for node in found}
    found = _large_enough(found, gpus, needs.gpus, count(needs.gpus, "GPU"), "-g {}".format)
    if needs.cpus:
        cpus = {node.name: node.cpus for node in found}
        found = _large_enough(found, cpus, needs.cpus, count(needs.cpus, "CPU"), "--cpus {}".format)
    if needs.memory_mib:
        sizes, wanted = {node.name: node.memory_mib for node in found}, f"{format_size(needs.memory_mib)} of RAM"
        found = _large_enough(found, sizes, needs.memory_mib, wanted, "--mem {}M".format)
    if len(found) < needs.node_count:
        what = "that much" if needs.cpus or needs.memory_mib else count(needs.gpus, "GPU")
        raise BadRequest(f"too few nodes have {what}: the most is --nodes {len(found)}")
    return found


def _large_enough(
    nodes: list[NodeRecord], sizes: Mapping[str, int | None], least: int, wanted: str, as_flag: Callable[[int], str]
) -> list[NodeRecord]:
    """Return the nodes that have the `least` size. Where Slurm does not give a size, it decides for itself."""
    if found := [node for node in nodes if (size := sizes[node.name]) is None or size >= least]:
        return found
    largest = max(sizes, key=lambda name: sizes[name] or 0)
    raise BadRequest(f"{wanted} can never fit: the most is {as_flag(sizes[largest] or 0)}, on {largest}")


def _cpus_for(request: Request, cluster: Cluster) -> int | None:
    """Return the GPUs' part of a node's CPUs, on the node where that is least. Slurm's default is a single CPU."""
    nodes, needs = _fitting(request, cluster), request.needs
    if needs.cpus or not needs.gpus:
        return None
    return min((node.cpus * needs.gpus // len(node.models) for node in nodes if node.cpus), default=0) or None
