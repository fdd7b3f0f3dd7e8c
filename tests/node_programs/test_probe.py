"""Reading nodes, by NVML and by nvidia-smi, in health and otherwise."""

import getpass
import os
import signal
from pathlib import Path

import pytest

from tests.support.waiting import eventually

each_way = pytest.mark.parametrize("probe", ["nvml", "smi"])


@each_way
def test_every_figure_is_read(lab, probe):
    lab.boot(n1=2)
    work = lab.work_by_hand("n1", 1, mib=40200, name="/usr/bin/python train.py --key=secret")
    desktop = lab.work_by_hand("n1", 0, mib=22, kind="G", name="/usr/lib/xorg/Xorg")
    node = lab.serve(each_node=f'probe = "{probe}"').node("n1")

    assert (node["state"], node["source"], node["detail"]) == ("up", probe, None)
    assert (node["gpus"][0]["state"], node["gpus"][0]["processes"][0]["pid"]) == ("free", desktop.pid)
    me = getpass.getuser()
    assert node["gpus"][1] == {
        "mig_of": None,
        "index": 1,
        "uuid": lab.nodes["n1"].uuids[1],
        "name": "NVIDIA A100-SXM4-80GB",
        "state": "unleased",
        "detail": f"{me}'s python",
        "leases": [],
        "memory_total_mib": 81920,
        "memory_used_mib": 40200,
        "utilization_pct": 97,
        "temperature_c": 71,
        "power_w": 312,
        "power_limit_w": 400,
        "processes": [
            {"pid": work.pid, "type": "C", "name": "python", "user": me, "memory_mib": 40200, "container": None}
        ],
    }


@pytest.mark.skipif(os.getuid() != 0, reason="a process of another account needs root")
def test_somebody_elses_work_is_named_and_cannot_be_adopted(cluster):
    cluster.work_by_hand("n2", 0, user="nobody", cwd="/", env={"PATH": os.defpath})
    eventually(lambda: "nobody's python" in cluster.gpu().stdout)
    cluster.gpu("reserve", "--adopt", code=1)


def test_nvml_is_used_only_where_it_loads_and_can_be_trusted(lab):
    lab.add_node("no-library", 1).env["LD_LIBRARY_PATH"] = "/nonexistent"
    lab.boot(good=1, disagrees=1, scrambles=1)
    lab.nodes["disagrees"].set_driver("disagrees")
    lab.work_by_hand("disagrees", 0)
    lab.nodes["scrambles"].set_driver(version="535.54.03")
    sources = {node["name"]: node["source"] for node in lab.serve().status()["nodes"]}
    assert sources == {"good": "nvml", "no-library": "smi", "disagrees": "smi", "scrambles": "smi"}


@pytest.mark.parametrize(("probe", "version"), [("nvml", "570.1"), ("smi", "570.1"), ("smi", "580.1")])
def test_a_lost_gpu_leaves_the_others_usable_by_uuid(lab, probe, version):
    node = lab.boot(n1=3).nodes["n1"]
    node.set_driver(version=version)
    lab.serve(each_node=f'probe = "{probe}"')
    lab.set_gpu("n1", 1, fault="lost")
    lab.gpus_reach("n1", ["free", "unhealthy", "free"])
    assert [(gpu["index"], gpu["uuid"]) for gpu in lab.node("n1")["gpus"]] == list(enumerate(node.uuids))
    assert "fallen off the bus" in lab.gpu().stdout
    visible = lab.gpu("run", "-g", "2", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout
    assert visible == f"{node.uuids[0]},{node.uuids[2]}\n"


@each_way
def test_unhealthy_gpus_take_no_work_until_they_read_healthy(lab, probe):
    lab.boot(n1=2)
    lab.set_gpu("n1", 0, fault="reset")
    lab.set_gpu("n1", 1, fault="ecc")
    lease = lab.serve(each_node=f'probe = "{probe}"').detach("run", "--", "true")
    assert "needs a reset" in lab.lease(lease)["reason"]
    assert "uncorrectable memory errors" in lab.gpu("doctor", code=1).stdout
    lab.set_gpu("n1", 1)
    lab.gpu("wait", lease)


@each_way
def test_a_contained_error_stops_no_service_and_only_a_request_to_drain_keeps_new_work_away(lab, probe):
    lease = lab.boot(n1=3).serve(each_node=f'probe = "{probe}"').hold("--restart", "--gpu-ids", "0")
    pid = lab.written(f"started.{lease}")
    for index, fault in enumerate(("drain", "remap", "contained")):
        lab.set_gpu("n1", index, fault)
    eventually(lambda: all(gpu["detail"] for gpu in lab.node("n1")["gpus"]))
    assert lab.gpu("run", "-g", "2", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "1,2\n"
    assert lab.gpu("doctor").stdout.count("warning") == 3 and "it still works" in lab.gpu("status").stdout
    assert (lab.lease(lease)["restarts"], lab.written(f"started.{lease}")) == (0, pid)
    lab.finish()
    lab.gpus_reach("n1", ["drained", "free", "free"])


@each_way
def test_a_gpu_that_uses_the_hosts_memory_can_be_shared(lab, probe):
    lab.boot(n1=1).set_model("n1", 0, "NVIDIA GB10", 0)
    lab.serve(each_node=f'probe = "{probe}"').gpu("run", "--min-mem", "1G", "true")
    lab.reaches(lab.hold("--share", "1G"), "running")
    lab.gpu("run", "--share", "1G", "--no-wait", "true")
    lab.work_by_hand("n1", 0, mib=700)
    eventually(lambda: lab.node("n1")["gpus"][0]["memory_used_mib"] == 700)
    assert lab.node("n1")["gpus"][0]["memory_total_mib"] == int(Path("/proc/meminfo").read_text().split()[1]) // 1024


@each_way
def test_a_gpu_in_exclusive_mode_takes_one_share_unless_my_mps_server_runs(lab, probe):
    lab.boot(n1=1).set_gpu("n1", 0, "exclusive")
    lab.reaches(lab.serve(each_node=f'probe = "{probe}"').hold("--share", "10G"), "running")
    second = lab.detach("run", "--share", "10G", "true")
    assert "exclusive compute mode" in lab.lease(second)["reason"]
    lab.work_by_hand("n1", 0, mib=30, name="nvidia-cuda-mps-server")
    lab.gpu("wait", second)


@each_way
def test_a_wedged_driver_blocks_only_its_node_and_ends_no_lease(lab, probe):
    lab.boot(n1=2, n2=2).serve(coordinator='timeout = "4s"', each_node=f'probe = "{probe}"')
    lease = lab.hold("--on", "n1")
    lab.nodes["n1"].set_driver("wedged")
    assert lab.gpu("run", "--", "printenv", "HOSTNAME").stdout == "n2\n"
    assert "wedged" in lab.node_reaches("n1", "error")["detail"]
    assert lab.states("n1") == ["leased", "unknown"]

    lab.nodes["n1"].set_driver()
    lab.gpus_reach("n1", ["leased", "free"])
    assert lab.lease(lease)["state"] == "running"


def test_a_new_probe_does_not_pile_onto_a_reading_that_is_stuck(lab):
    lab.boot(n1=1).serve(each_node='probe = "smi"')
    lab.nodes["n1"].set_driver("wedged")
    eventually(lambda: "slow" in (lab.node("n1")["detail"] or ""))
    [probe] = lab.node_programs("probe")
    os.kill(probe, signal.SIGKILL)  # its nvidia-smi stays, as one in a wedged driver would
    eventually(lambda: "still stuck" in (lab.node("n1")["detail"] or ""), lambda: lab.node("n1"))
    lab.nodes["n1"].set_driver()
    lab.node_reaches("n1", "up")


def test_a_slow_node_says_so_and_is_still_used(lab):
    lab.boot(n1=1).serve()
    lab.nodes["n1"].set_driver("slow", seconds=3.2)
    eventually(lambda: "slow: a reading takes 3s" in lab.gpu().stdout)
    lab.gpu("run", "--", "true")


def test_a_broken_driver_is_named_and_its_repair_noticed(cluster):
    cluster.nodes["n2"].set_driver("mismatch")
    eventually(lambda: "Driver/library version mismatch" in cluster.gpu().stdout)
    assert cluster.states("n2") == ["unknown"] * 2
    assert cluster.node("n2")["gpus"][0]["memory_used_mib"] is None
    cluster.nodes["n2"].set_driver()
    assert cluster.node_reaches("n2", "up")["source"] == "nvml"


def test_ignored_processes_and_memory_do_not_count_as_work(cluster):
    cluster.work_by_hand("n2", 0, name="/opt/monitor-agent")
    cluster.set_gpu("n2", 1, unlisted=900)
    cluster.gpus_reach("n2", ["unleased", "unleased"])
    cluster.configure(policy='ignore_processes = ["monitor-*"]\nignore_memory = "1G"')
    cluster.gpus_reach("n2", ["free", "free"])


def test_the_nodes_run_the_oldest_python_that_is_promised(cluster):
    if not os.environ.get("GPUCOORD_OLDEST_PYTHON"):
        pytest.skip("no Python 3.8 was found; `scripts/test` looks for one")
    lease = cluster.hold("--on", "n2")
    supervisor = cluster.tmux("n2", "display", "-p", "-t", f"=gpu-{lease}:", "#{pane_pid}").strip()
    assert cluster.run(os.readlink(f"/proc/{supervisor}/exe"), "-V").stdout.startswith("Python 3.8.")
