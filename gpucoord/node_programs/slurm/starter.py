"""Slurm runs this on each node of a job. It does the gate's work, and exits in the same way as the job's command."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

from gpucoord.node_programs.common import files, job_environment, procs
from gpucoord.node_programs.common.files import MAIN, Run
from gpucoord.node_programs.common.json_types import LeaseFile, Report
from gpucoord.node_programs.common.real_slurm import PAST_SHIMS
from gpucoord.node_programs.jobs import sweep_grid
from gpucoord.node_programs.jobs.lease_watch import SessionWatch
from gpucoord.node_programs.jobs.starting import supervisor_start, tmux

KILL_AFTER_S = 25  # within Slurm's usual KillWait
START_DEADLINE_S = 60
RANK_POLL_S = 0.05
ORDERS = {"stop_at": None, "kill_after": KILL_AFTER_S}
FIRST_PORT, PORTS = 20000, 9000
FROM_SLURM = ("SLURM_", "SLURMD_", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


def main(supervisor: str) -> None:
    state_dir, token, staged_at, *asked = sys.argv[1:]
    os.environ["XDG_STATE_HOME"] = os.path.dirname(state_dir)
    os.environ.pop("XDG_RUNTIME_DIR", None)  # otherwise tmux would be moved out of the job's cgroup
    gpus, cpus, memory_mib = map(int, asked)
    if not gpus:  # Slurm leaves these unset, and without cgroups CUDA would then see every GPU
        os.environ.update(job_environment.WITHOUT_GPUS)
    token, record = _lease(token, staged_at)
    if not gpus:
        record["variables"].update(job_environment.WITHOUT_GPUS)
    if cpus:
        record.update({"cpus": sorted(os.sched_getaffinity(0)), "cpu_count": cpus})
    if memory_mib:
        record["memory_mib"] = memory_mib
    procs.become_subreaper()  # jobacct_gather/linux measures only our descendants, and tmux would not be one
    run = Run.of(token, os.environ["SLURMD_NODENAME"], 1)
    files.make_private_dir(run.directory)
    run.write("lease.json", record)
    run.write("orders.json", dict(ORDERS, go=not record["ranks_on"]))
    asked_by_slurm: list[int] = []

    def stop(number: int, frame: object) -> None:
        asked_by_slurm.append(number)
        run.ask_to_stop("stopped", signal.SIGTERM)

    signal.signal(signal.SIGTERM, stop)
    report = _run_to_end(run, record, files.install("supervisor", supervisor))
    if report["outcome"] == "stopped" and not asked_by_slurm:  # `gpu run` stopped it, and Slurm should record that
        subprocess.run([*PAST_SHIMS, "scancel", record["slurm_id"]])
    # When Slurm stops a job, it sends TERM to all of the job's processes, and records the reason itself.
    if report["outcome"] == "broken" or (report["outcome"] == "lost" and not asked_by_slurm):
        sys.exit(f"gpu: {report['detail']}")
    if asked_by_slurm and int(os.environ["SLURM_JOB_NUM_NODES"]) > 1:
        os._exit(1)  # `srun` reports the highest code, which must be that of the rank that failed by itself
    if (killer := report.get("signal")) and not record["shell"]:
        with contextlib.suppress(OSError):  # KILL has no handler to reset
            signal.signal(killer, signal.SIG_DFL)
        os.kill(os.getpid(), killer)
    os._exit(0 if record["shell"] else report.get("exit_code") or 0)


def _lease(token: str, staged_at: str) -> tuple[str, LeaseFile]:
    """Return the token of this run, and the content of its lease.json."""
    env, path = os.environ, files.job_path(token, staged_at)
    job = files.read_job(path)
    if not job:
        sys.exit(f"gpu: {path} is not on this node. Nodes must share the login node's homes")
    member = int(env["SLURM_ARRAY_TASK_ID"]) if "sweep" in job else None
    label = env["SLURM_JOB_ID"] if member is None else f"{env['SLURM_ARRAY_JOB_ID']}.{member}"
    added, rank = {name: value for name, value in env.items() if name.startswith(FROM_SLURM)}, int(env["SLURM_NODEID"])
    nodes = []
    if "peers" in job:
        expand = [*PAST_SHIMS, "scontrol", "show", "hostnames", env["SLURM_JOB_NODELIST"]]
        nodes = subprocess.check_output(expand, text=True).split()
        gpus, port = len(env.get("CUDA_VISIBLE_DEVICES", "").split(",")), FIRST_PORT + int(env["SLURM_JOB_ID"]) % PORTS
        added.update(job_environment.of_rank(rank, job["nodes"], gpus, nodes[0], port))
    for name in ("SLURM_CONF", *job_environment.SLURM_TASK_COUNTS):  # SLURM_CONF describes the cluster, not this job
        added.pop(name, None)
    token = token if member is None else sweep_grid.token_of(token, member)
    return token, {
        "id": label,
        "slurm_id": label.replace(".", "_"),
        "job": path,
        "started": files.started_path(token, rank),
        "variables": {"GPU_LEASE_ID": label, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
        "added": added,
        "rank": rank,
        "member": member,
        "shell": not job["command"],
        "host": socket.gethostname(),
        "ranks_on": nodes,
        "tmpdir": env.get("TMPDIR") if env.get("TMPDIR") != "/tmp" else None,  # /tmp is only Slurm's default
    }


def _run_to_end(run: Run, record: LeaseFile, supervisor: str) -> Report:
    """Run the job in its own tmux server, which ends with it. Without tmux the job runs, but nobody can attach."""
    tmux.SERVER[-1] = f"gpu-slurm-{record['slurm_id']}-{record['rank']}"
    env = dict(
        record["variables"], **{name: os.environ[name] for name in job_environment.WITHOUT_GPUS if name in os.environ}
    )
    start = supervisor_start.Start(run, f"gpu-{record['slurm_id']}", supervisor, record["shell"], env)
    watch = SessionWatch(run, start.failure)
    while True:
        report = watch.check()
        if report and report["outcome"] != "running":
            tmux.end_server()
            return report
        if report and record["ranks_on"]:
            _start_with_other_ranks(run, record["ranks_on"])
        if watch.connection:
            with contextlib.suppress(OSError):
                watch.connection.recv(1)
        else:
            time.sleep(watch.poll_s)


def _start_with_other_ranks(run: Run, nodes: list[str]) -> None:
    """Wait for all ranks. Otherwise an early crash kills the ranks that are starting, and Slurm records their code."""
    ranks = [Run.of(run.key[0], node, 1) for node in nodes]
    deadline = time.monotonic() + START_DEADLINE_S
    while not (all(map(_is_ready, ranks)) or run.stop_request()) and time.monotonic() < deadline:
        time.sleep(RANK_POLL_S)
    run.write("orders.json", dict(ORDERS, go=True))


def _is_ready(rank: Run) -> bool:
    with contextlib.suppress(OSError):
        rank.refresh_nfs()
        main = rank.read(f"{MAIN}.window")
        return main is not None and "outcome" not in main
    return False
