"""What --cpus and --mem do on a node, for every way into a lease."""

import json
import os
import subprocess
import sys

import pytest

from gpucoord.node_programs.common import files, host, job_environment
from gpucoord.node_programs.jobs import inheritance
from gpucoord.node_programs.supervisor import cgroups, launch, memory_scope
from gpucoord.node_programs.supervisor.host_limits import HostLimits
from tests.node_programs.entry.test_exec import reserve
from tests.support.waiting import eventually

THREADS = job_environment.THREAD_COUNTS


def environment(tmp_path, command="train", gpus=1, env=None, **limits):
    variables = job_environment.of_lease("1", list(range(gpus)), [f"GPU-{index}" for index in range(gpus)])
    lease = {"variables": variables, "added": {}, **limits}
    return launch.surroundings(files.Run(str(tmp_path)), lease, {"command": [command], "env": env or {}}, 1)[2]


@pytest.mark.parametrize(
    ("command", "gpus", "env", "threads"),
    [
        ("python train.py", 1, {}, "12"),
        ("python prepare.py", 0, {}, "12"),
        ("torchrun train.py", 4, {}, "3"),
        ("torchrun --nproc-per-node=6 train.py", 0, {}, "2"),
        ("torchrun --nproc_per_node 1 train.py", 4, {}, "12"),
        ("torchrun --nproc-per-node 0 train.py", 4, {}, "3"),
        ("torchrun train.py", 4, {"PET_NPROC_PER_NODE": "2"}, "6"),
        ("torchrun train.py", 4, {"PET_NPROC_PER_NODE": "gpu"}, "3"),
        ("torchrun train.py", 16, {}, "1"),
    ],
)
def test_the_processes_on_a_node_share_its_cpus(tmp_path, command, gpus, env, threads):
    found = environment(tmp_path, command, gpus, env, cpus=list(range(12)))
    assert {found[name] for name in THREADS} == {threads}


def test_no_thread_count_overrides_the_users_or_is_set_without_cpus(tmp_path):
    def counts(env, **limits):
        return [environment(tmp_path, env=env, **limits).get(name) for name in THREADS]

    assert counts({"OMP_NUM_THREADS": "2"}, cpus=[0, 1, 2]) == ["2", None, None, None]
    assert counts({"MKL_NUM_THREADS": "1"}, cpus=[0, 1, 2]) == ["3", "1", "3", "3"]
    assert counts({}, memory_mib=100) == [None] * 4


def test_a_lease_inside_a_lease_keeps_only_the_thread_counts_that_the_user_has_set(tmp_path):
    inside = environment(tmp_path, env={"MKL_NUM_THREADS": "3"}, cpus=[0, 1, 2], memory_mib=100)
    passed_on = job_environment.without_a_lease(inside | {"OPENBLAS_NUM_THREADS": "1"})
    assert [passed_on.get(name) for name in THREADS] == [None, "3", "1", None]
    assert not passed_on.keys() & {job_environment.CPUS, job_environment.RAM, job_environment.DEFAULTS}


# This stands in for systemd. It follows org.freedesktop.systemd1(5), and writes the files that the kernel would have.
BUSCTL = """
import pathlib, sys
root = pathlib.Path(sys.argv[0]).parent
assert sys.argv[1:3] == ["--user", "call"]
method, signature, unit, *words = sys.argv[6:]
scope = root / "cgroup/app.slice" / unit
if method == "StartTransientUnit":
    assert (signature, words.pop(0), words.pop()) == ("ssa(sv)a(sa(sv))", "fail", "0")
    given = {}
    for _ in range(int(words.pop(0))):
        name, kind = words.pop(0), words.pop(0)
        given[name] = [words.pop(0) for _ in range(int(words.pop(0)))] if kind == "au" else words.pop(0)
    assert not words
    scope.mkdir(parents=True)
    (scope / "memory.max").write_text("max" if (root / "ignores").exists() else given["MemoryMax"])
    (scope / "memory.swap.max").write_text(given.get("MemorySwapMax", "max"))
    (scope / "delegated").write_text(given.get("Delegate", "false"))
    [pid] = given["PIDs"]
else:
    assert (method, signature, words[:2]) == ("AttachProcessesToUnit", "ssau", ["", "1"])
    assert (scope / "delegated").read_text() == "true"
    pid = words[2]
(root / pid).mkdir()
(root / pid / "cgroup").write_text(f"0::/app.slice/{unit}\\n")
"""


@pytest.fixture
def systemd(tmp_path, monkeypatch):
    uid = os.getuid()
    (manager := tmp_path / f"cgroup/user.slice/user-{uid}.slice/user@{uid}.service").mkdir(parents=True)
    (manager / "cgroup.controllers").write_text("cpu memory pids\n")
    (tmp_path / host.user_name(uid)).touch()
    (tmp_path / "busctl").write_text(f"#!{sys.executable}\n{BUSCTL}")
    (tmp_path / "busctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(cgroups, "ROOT", str(tmp_path / "cgroup"))
    monkeypatch.setattr(cgroups, "PROC", str(tmp_path))
    monkeypatch.setattr(memory_scope, "LINGER", str(tmp_path))
    monkeypatch.setattr(memory_scope, "PATIENCE_S", 120)
    return tmp_path


def test_all_windows_of_a_lease_share_one_limit_with_no_swap(systemd):
    assert [memory_scope.enter(pid, "run", 3) for pid in (11, 12)] == [None, None]
    [scope] = (systemd / "cgroup/app.slice").iterdir()
    assert [(scope / name).read_text() for name in ("memory.max", "memory.swap.max")] == [str(3 * 2**20), "0"]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda root: next(root.rglob("cgroup.controllers")).write_text("pids"), "no systemd lets"),
        (lambda root: next(root.rglob("cgroup.controllers")).unlink(), "no systemd lets"),
        (lambda root: (root / host.user_name(os.getuid())).unlink(), "loginctl enable-linger"),
        (lambda root: (root / "busctl").unlink(), "refused"),
        (lambda root: (root / "busctl").write_text("#!/bin/sh\nexit 1\n"), "refused"),
        (lambda root: (root / "ignores").touch(), "did not apply"),
    ],
)
def test_a_limit_that_does_not_hold_is_never_called_enforced(systemd, change, said):
    change(systemd)
    assert said in memory_scope.enter(11, "run", 3)


MINE = os.sched_getaffinity(0)
REPORT = """\
import json, os, sys
names = ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
seen = [sorted(os.sched_getaffinity(0)), *map(os.environ.get, names), int(open("/proc/self/oom_score_adj").read())]
open(sys.argv[1], "w").write(json.dumps(seen))
"""
HOLD_RAM = """\
import os, sys, time
name, mib, forks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
held = b"x" * mib * 2**20
if all(os.fork() for _ in range(forks)):
    open(name, "w").write(str(os.getpid()))
while not os.path.exists("done"):
    held = None if os.path.exists("free") else held
    time.sleep(0.05)
"""


@pytest.fixture
def report(cluster):
    """Return a line that writes what a process has to a file of that name."""
    (cluster.project / "report.py").write_text(REPORT)
    (cluster.project / "hold.py").write_text(HOLD_RAM)
    return lambda name: f"{sys.executable} report.py {name}"


def seen(cluster, name):
    cpus, *others = json.loads(cluster.written(name))
    return set(cpus), *others


def cpus_of(cluster, lease):
    """A lab's node pretends to have 16 CPUs, and this machine may have none of those that it has granted."""
    [granted] = cluster.lease(lease)["cpu_ids"].values()
    return MINE.intersection(granted) or MINE


@pytest.mark.only("n2")
def test_every_way_into_a_lease_has_its_cpus(cluster, report):
    cluster.add_to_file("n2", ".bashrc", "export CUDA_VISIBLE_DEVICES=7")
    lease = reserve(cluster, "--on", "n2", "-g", "0", "--cpus", "2", "--mem", "1G")
    cpus, session = cpus_of(cluster, lease), f"=gpu-{lease}:"
    eventually(lambda: "--mem 1G is not enforced here" in cluster.tmux("n2", "capture-pane", "-pJt", session))
    cluster.tmux("n2", "send-keys", "-t", session, report("shell"), "Enter")
    cluster.tmux("n2", "new-window", "-t", session)
    cluster.tmux("n2", "send-keys", "-t", session, report("window"), "Enter")
    cluster.gpu("exec", lease, "--", "sh", "-c", report("exec"))
    cluster.gpu("ssh-config", "--install", "-y")
    cluster.run("ssh", f"gpu-{lease}", report("ssh"))
    for way in ("shell", "window", "exec", "ssh"):
        assert seen(cluster, way)[:3] == (cpus, "2", ""), way


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_jobs_output_starts_in_the_first_column_after_the_line_about_its_ram(cluster):
    terminal = cluster.terminal(columns=250)
    terminal.type("gpu run --mem 1G -- expr 600 + 54")
    assert "\n654\n" in terminal.shows("654")


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_start_up_file_may_set_a_thread_count(cluster):
    cluster.add_to_file("n1", ".profile", "export OMP_NUM_THREADS=5")
    job = ("bash", "-lc", "echo $OMP_NUM_THREADS $GPU_LEASE_CPUS")
    assert cluster.gpu("run", "--on", "n1", "--cpus", "2", "--", *job).stdout == "5 2\n"


@pytest.mark.shared
def test_a_job_that_a_lease_submits_has_none_of_its_limits(cluster, report):
    inner = "; ".join(f"gpu run --on {node} -- {report(node)}" for node in cluster.nodes)
    lease = cluster.detach("run", "--on", "n1", "--cpus", "1", "--", "sh", "-c", f"{report('outer')}; {inner}")
    cluster.reaches(lease, "completed")
    assert seen(cluster, "outer")[:2] == (cpus_of(cluster, lease), "1")
    for node in cluster.nodes:
        cpus, threads, *_ = seen(cluster, node)
        assert cpus >= MINE and threads is None


@pytest.mark.only("n1")
def test_a_coordinator_that_a_pinned_job_has_started_pins_nothing(cluster, report):
    cluster.gpu("serve", "--stop")
    pinned = ("taskset", "-c", str(min(MINE)))
    cluster.run(*pinned, "gpu", "serve", "-d", env={job_environment.CPUS: "1", "OMP_NUM_THREADS": "1"})
    cluster.wait_for_nodes()
    cluster.gpu("run", "--on", "n1", "--chdir", str(cluster.project), "--", "sh", "-c", report("job"))
    server = int(cluster.tmux("n1", "list-commands", "-F", "#{pid}").split()[0])
    assert os.sched_getaffinity(server) >= MINE and seen(cluster, "job")[1] is None
    assert os.sched_getaffinity(cluster.status()["coordinator"]["pid"]) >= MINE


def test_cpus_that_are_not_there_fail_no_job(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        for cpus, usable, said in (([60000], MINE, "runs on others"), ([max(MINE), 60000], {max(MINE)}, "1 of")):
            limits = HostLimits(files.Run(str(tmp_path)), {"cpus": cpus}, None)
            limits.apply(process.pid)
            assert os.sched_getaffinity(process.pid) == usable and said in limits.remarks[0]


@pytest.mark.only("n1")
def test_a_job_is_killed_first_only_while_it_is_over_its_ram(cluster, report):
    def hold(name, flag, mib, forks):
        lease = cluster.detach("run", "--on", "n1", "--mem", flag, "--", sys.executable, "hold.py", name, mib, forks)
        return lease, int(cluster.written(name))

    (sharing, sharer), usual = hold("sharing", "200M", "80", "4"), inheritance.oom_score(os.getpid())
    greedy, pid = hold("greedy", "60M", "80", "0")
    eventually(lambda: "has --mem 60M" in cluster.gpu("logs", greedy).stdout)
    heard = []
    eventually(lambda: heard.append(cluster.gpu().stderr) or "than its --mem 60M" in " ".join("".join(heard).split()))
    assert (inheritance.oom_score(pid), inheritance.oom_score(sharer)) == (1000, usual)
    assert cluster.gpu("logs", sharing).stdout.count("--mem 200M") == 1  # It is told only how the limit works.
    cluster.gpu(
        "exec",
        greedy,
        "--",
        "sh",
        "-c",
        f"until grep -q 1000 /proc/$$/oom_score_adj; do sleep 0.1; done; gpu run --on n1 -- {report('inner')}",
    )
    assert seen(cluster, "inner")[3] < 1000
    (cluster.project / "free").touch()
    eventually(lambda: inheritance.oom_score(pid) == usual)
    cluster.finish()
    cluster.reaches(greedy, "completed")


@pytest.mark.only("n1")
def test_the_windows_of_a_lease_share_its_ram(cluster, report):
    lease = reserve(cluster, "--mem", "130M")
    for name in ("first", "second"):
        cluster.spawn("gpu", "exec", lease, "--", sys.executable, "hold.py", name, "80", "0")
    pids = [int(cluster.written(name)) for name in ("first", "second")]
    eventually(lambda: [inheritance.oom_score(pid) for pid in pids] == [1000, 1000])


@pytest.mark.only("n1")
def test_what_outlives_a_reservation_leaves_its_cpus(cluster, report):
    lease = reserve(cluster, "--on", "n1", "--cpus", "1")
    cpus = cpus_of(cluster, lease)
    cluster.tmux("n1", "send-keys", "-t", f"=gpu-{lease}:", "echo $$ > shell", "Enter")
    shell = int(cluster.written("shell"))
    assert os.sched_getaffinity(shell) == cpus
    files.Run(str(next(cluster.state_dir("n1").glob("runs/*.n1.*")))).mark_over()
    eventually(lambda: os.sched_getaffinity(shell) >= MINE)
