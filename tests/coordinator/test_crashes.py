"""The real lab under the worst that can be done to it. Jobs keep their own record, which the ledger cannot touch."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest

from gpucoord.node_programs.common import host, procs
from tests.support.waiting import eventually, is_running

KILLS = int(os.environ.get("GPUCOORD_KILLS", 20))
# It locks its GPU, which fails if another job has it; and it says that it has run.
WITNESS = """
mkdir "lock.$NVIDIA_VISIBLE_DEVICES" || echo "$GPU_LEASE_ID" >> collisions
echo "$GPU_LEASE_ID" >> runs
{}
rmdir "lock.$NVIDIA_VISIBLE_DEVICES"
"""


def witness(work):
    return ["--", "sh", "-c", WITNESS.format(work)]


def jobs_that_ran(lab):
    assert not (lab.project / "collisions").exists()
    return sorted(lab.written("runs").split())


@pytest.mark.timeout(900)
def test_a_sweep_outlives_many_kills_of_the_coordinator(cluster):
    dice, size = random.Random(0), 2 * KILLS
    pid = cluster.status()["coordinator"]["pid"]
    # Members end only as they are let, so that the sweep is in motion for every kill, on any machine.
    sweep = cluster.detach(
        "run", "--array", f"1-{size}", *witness('until [ -e "go.$GPU_ARRAY_INDEX" ]; do sleep 0.2; done')
    )
    for number in range(1, size, 2):
        (cluster.project / f"go.{number}").touch()
        (cluster.project / f"go.{number + 1}").touch()
        if number % 10 == 1:  # Kills that left it no time to work would prove little.
            eventually(lambda: len(jobs_that_ran(cluster)) > number / 2)  # noqa: B023
        time.sleep(dice.uniform(0, 0.2))  # the moment of the kill
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not is_running(pid))  # noqa: B023
        pid = cluster.fork_coordinator().pid
    cluster.gpu("wait", sweep)
    assert jobs_that_ran(cluster) == sorted(f"{sweep}.{number}" for number in range(1, size + 1))


def test_a_sweep_outlives_cut_and_frozen_links_a_wedged_driver_and_a_killed_tmux(cluster):
    sweep = cluster.detach(
        "run", "--array", "1-40", *witness('until [ -e "go.$((GPU_ARRAY_INDEX / 10))" ]; do sleep 0.2; done')
    )

    def let_ten_go(tens):
        (cluster.project / f"go.{tens}").touch()
        # Any of the next ten: while one waits for the reading of a sick node, others may pass it.
        following = {f"{sweep}.{tens * 10 + 10 + ones}" for ones in range(10)}
        eventually(lambda: following & set(jobs_that_ran(cluster)), lambda: cluster.gpu().stdout)

    cluster.reaches(f"{sweep}.6", "running")
    cluster.signal_sshd("n2", signal.SIGSTOP)
    let_ten_go(0)
    cluster.signal_sshd("n2", signal.SIGKILL)
    cluster.nodes["n2"].start()
    cluster.node_reaches("n2", "up")
    cluster.nodes["n1"].set_driver("wedged")
    let_ten_go(1)
    cluster.nodes["n1"].set_driver("ok")
    eventually(lambda: cluster.lease(sweep)["sweep"]["states"]["running"] == 6)
    for node in cluster.nodes:
        os.kill(int(cluster.tmux(node, "display", "-p", "#{pid}")), signal.SIGKILL)
    let_ten_go(2), let_ten_go(3)
    (cluster.project / "go.4").touch()
    cluster.gpu("wait", sweep)
    assert jobs_that_ran(cluster) == sorted(f"{sweep}.{number}" for number in range(1, 41))


def test_fifty_clients_race_for_eight_gpus(lab):
    lab.boot(n1=8).serve()
    job = witness("until [ -e done ]; do sleep 0.2; done")
    clients = [lab.spawn("gpu", "run", "-d", *["--no-wait"] * (number % 2), *job) for number in range(50)]
    codes, leases = [client.wait() for client in clients], [client.stdout.read().decode().strip() for client in clients]
    assert set(codes[0::2]) == {0} and set(codes[1::2]) <= {0, 75}
    eventually(lambda: len(jobs_that_ran(lab)) == 8)
    lab.finish()
    lab.gpu("wait", *filter(None, leases))
    assert jobs_that_ran(lab) == sorted(filter(None, leases))


def test_a_rebooted_node_loses_its_jobs_and_comes_back_with_its_gpus_in_another_order(cluster):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("a node with a boot id of its own needs a mount namespace, and so root")
    node, report = cluster.nodes["n2"], "echo $CUDA_VISIBLE_DEVICES $NVIDIA_VISIBLE_DEVICES > seen"
    elsewhere, lost = cluster.hold("--on", "n1"), cluster.hold("--on", "n2")
    restarted = cluster.hold("--on", "n2", "--restart")
    waiting = cluster.detach("run", "--on", "n2", "--gpu-ids", "0", "--", "sh", "-c", report)
    cluster.configure(policy='restart_after = "1s"')

    cluster.signal_sshd("n2", signal.SIGKILL)
    tmux = int(cluster.tmux("n2", "display", "-p", "#{pid}"))
    supervisors = [each for run in cluster.state_dir("n2").glob("runs/*") for each in procs.supervisors_of(str(run))]
    roots = [procs.Stat(tmux), *supervisors]  # A forked supervisor does not descend from tmux.
    procs.send_signal([each for root in roots for each in (root, *procs.descendants(root.pid))], signal.SIGKILL)
    cluster.node_reaches("n2", "unreachable")
    assert cluster.state_of(lost) == "running"  # nothing is known yet
    gpus = node.driver / "gpus"
    gpus.write_text("".join(reversed(gpus.read_text().splitlines(keepends=True))))
    (node.folder / "boot_id").write_text(host.boot_id()[::-1])
    new_boot = 'mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"'
    node.sshd.launcher = ["unshare", "--mount", "sh", "-c", new_boot, str(node.folder / "boot_id")]
    node.start()

    assert cluster.reaches(lost, "lost")["reason"] == "the node rebooted"
    eventually(lambda: cluster.lease(restarted)["restarts"] == 1 and cluster.state_of(restarted) == "running")
    cluster.finish()
    cluster.gpu("wait", elsewhere, restarted, waiting)
    assert cluster.written("seen") == f"0 {node.uuids[1]}"


def test_a_full_ledger_disk_refuses_new_work_and_loses_none(lab):
    disk = lab.root / "disk"
    disk.mkdir()
    lab.boot(n1=1).configure(coordinator=f'ledger = "{disk}/ledger.db"')
    lab.run(*lab.own_disk_at(disk, "4m"), "gpu", "serve", "-d")
    first, second = lab.hold(), lab.detach("run", *witness("true"))
    ballast = Path(f"/proc/{lab.status()['coordinator']['pid']}/root{disk}/ballast")
    with pytest.raises(OSError, match="No space"):
        ballast.write_bytes(bytes(2**23))

    assert "cannot write the ledger" in lab.gpu("run", "-d", "true", code=1).stderr
    lab.finish()
    eventually(lambda: "check its disk" in lab.gpu("status").stderr and not is_running(lab.written(f"started.{first}")))
    assert not (lab.project / "runs").exists()
    ballast.unlink()
    lab.gpu("wait", first, second)
    assert (jobs_that_ran(lab), lab.status()["coordinator"]["problems"]) == ([second], [])
    eventually(lambda: not lab.job_files(), lab.job_files)


def test_a_coordinator_that_starts_on_a_full_disk_asks_for_space_and_for_no_restore(lab):
    (disk := lab.root / "disk").mkdir()
    lab.boot(n1=1).configure(coordinator=f'ledger = "{disk}/ledger.db"')
    steps = f"gpu serve -d && gpu run true && gpu serve --stop; cat /dev/zero > {disk}/ballast; gpu serve -d"
    result = lab.run(*lab.own_disk_at(disk, "4m"), "sh", "-c", f"{steps}; rm {disk}/ballast; gpu serve -d")
    assert "free some space" in result.stderr and "--restore" not in result.stderr
    assert lab.state_of("1") == "completed"


def test_a_coordinator_whose_own_log_cannot_be_written_goes_on(lab):
    lab.boot(n1=1).configure()
    with open("/dev/full", "wb") as full:
        lab.spawn("gpu", "serve", stdout=full, stderr=full)
    eventually(lambda: lab.ask("status"))
    assert lab.gpu("run", "--", "echo", "served").stdout == "served\n"
