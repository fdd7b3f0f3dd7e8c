"""Models, links, shares, MIG instances and health, from the driver to the job."""

import sys

import pytest

from gpucoord.demo import driver
from tests.support.waiting import eventually

VISIBLE = ("--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize("probe", ["nvml", "smi"])
def test_a_job_gets_its_model_and_a_linked_pair(lab, probe):
    lab.boot(n1=4, n2=2)
    lab.set_model("n2", 1, "NVIDIA GeForce RTX 4090", 24564)
    rows = ["X SYS NV4 SYS", "SYS X SYS NV4", "NV4 SYS X SYS", "SYS NV4 SYS X"]
    (lab.nodes["n1"].driver / "topo").write_text("".join(f"GPU{n}\t{row}\t0-9\n" for n, row in enumerate(rows)))
    lab.serve(each_node=f'probe = "{probe}"')
    assert lab.gpu("run", "-g", "2", *VISIBLE).stdout == "0,2\n"
    assert lab.gpu("run", "--type", "4090", "--dry-run", "true").stdout == "would start now on n2:1\n"
    assert "GeForce RTX 4090" in lab.gpu("run", "--type", "h100", "true", code=2).stderr
    assert "the most is 80G" in lab.gpu("reserve", "--min-mem", "100G", code=2).stderr


@pytest.mark.only("n1")
def test_shares_are_packed_limited_and_told_when_they_take_more(cluster):
    first = cluster.hold("--share", "50G")
    limits = cluster.gpu("run", "--share", "20G", "--", "env").stdout.splitlines()
    assert {"CUDA_VISIBLE_DEVICES=0", "PYTORCH_ALLOC_CONF=per_process_memory_fraction:0.2406"} <= set(limits)
    second = cluster.hold("--share", "20G")
    assert cluster.node("n1")["gpus"][0]["leases"] == [first, second]
    assert "2 shares, 70G in all" in cluster.gpu("status").stdout
    assert "GPU 0 is in use" in cluster.gpu("run", "--gpu-ids", "0", "--no-wait", "true", code=75).stderr

    driver.add_process(str(cluster.nodes["n1"].driver), int(cluster.written(f"started.{second}")), 0, 25 * 1024)
    eventually(lambda: "more than its share of 20G" in cluster.gpu("status").stderr)
    assert (
        "with 5G to spare" in cluster.gpu("run", "--share", "6G", "--gpu-ids", "0", "--no-wait", "true", code=75).stderr
    )
    assert [cluster.lease(each)["state"] for each in (first, second)] == ["running"] * 2


def test_a_share_from_python_has_its_limits_and_an_unused_one_lapses_beside_a_busy_one(lab):
    lab.boot(n1=1).serve(policy='empty_limit = "2s"')
    lab.detach("run", "--share", "10G", "--", "python", "train.py", "600")
    script = "import gpucoord, os\nwith gpucoord.reserve(share='8G', type='a100'): print(os.environ['GPU_MEMORY_MIB'])"
    assert lab.run(sys.executable, "-c", script).stdout == "8192\n"
    lab.reaches(lab.detach("reserve", "--share", "10G"), "expired")


def test_mig_instances_are_leased_by_uuid_after_whole_gpus_and_their_gpu_never(lab):
    lab.boot(n1=2)
    (lab.nodes["n1"].driver / "mig").write_text("0 3g.40gb 40192 MIG-big\n0 1g.10gb 9728 MIG-GPU-old/9/0\n")
    lab.serve()
    assert lab.states("n1") == ["drained", "free", "free", "free"]
    assert lab.gpu("run", *VISIBLE).stdout == lab.nodes["n1"].uuids[1] + "\n"
    assert lab.gpu("run", "--type", "1g.10gb", *VISIBLE).stdout == "MIG-GPU-old/9/0\n"
    assert "no GPU 0 to lease" in lab.gpu("run", "--gpu-ids", "0", "true", code=2).stderr

    lease = lab.detach("run", "--gpu-ids", "2", "--", "python", "train.py", "600")
    eventually(lambda: [len(gpu["processes"]) for gpu in lab.node("n1")["gpus"]] == [0, 0, 1, 0])
    assert "MIG 3g.40gb of GPU 0" in lab.gpu("status").stdout
    lab.work_by_hand("n1", 3)
    lab.gpus_reach("n1", ["drained", "free", "leased", "unleased"])
    assert lab.lease(lease)["incidents"] == []


def test_an_unhealthy_gpu_takes_no_work_until_it_reads_healthy_and_its_holder_is_told(lab):
    lab.boot(n1=4).serve(more='[notices]\nsettle = "0.1s"')
    faults, told = {1: "lost", 2: "reset", 3: "ecc"}, []
    holders = [lab.hold("--gpu-ids", str(index)) for index in faults]
    for index, fault in faults.items():
        lab.set_gpu("n1", index, fault)

    def all_are_told():
        told.append(lab.gpu("status").stderr)
        return all(f"n1:{index} is unhealthy" in "".join(told) for index in faults)

    eventually(all_are_told, lambda: told)
    assert [lab.lease(holder)["state"] for holder in holders] == ["running"] * 3
    lab.finish()
    lab.gpu("wait", *holders)
    waiters = [lab.detach("run", "--gpu-ids", str(index), "true") for index in faults]
    assert all("unhealthy" in lab.lease(waiter)["reason"] for waiter in waiters)
    for index in faults:
        lab.set_gpu("n1", index)
    lab.gpu("wait", *waiters)
