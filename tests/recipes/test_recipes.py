"""docs/recipes.md with the real programs, on CPUs. `scripts/test-recipes` installs them, and runs these."""

import json
import os
import re

import pytest

from tests.support.waiting import eventually, fetch, free_port

ALL_REDUCE = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
os.write(1, f"sum {total.item()} on {os.environ['HOSTNAME']} port {os.environ['MASTER_PORT']}\\n".encode())
dist.destroy_process_group()
"""
RAY = """
import os, ray
ray.init(address="local", num_cpus=2, num_gpus=2, include_dashboard=False,
         object_store_memory=10**8, _node_ip_address="127.0.0.1")
@ray.remote(num_gpus=1)
class Worker:
    def gpu(self):
        return os.environ["CUDA_VISIBLE_DEVICES"]
workers = [Worker.remote() for _ in range(2)]
print("workers have", sorted(ray.get([each.gpu.remote() for each in workers])))
"""


@pytest.fixture
def programs():
    if not os.environ.get("GPUCOORD_RECIPES"):
        pytest.skip("`scripts/test-recipes` installs PyTorch, JupyterLab and Ray for these")
    return os.environ["GPUCOORD_RECIPES"]


def test_two_plain_torchruns_reduce_across_two_nodes_at_once(programs, lab):
    lab.boot(n1=3, n2=3).serve()
    (lab.project / "reduce.py").write_text(ALL_REDUCE)
    command = ("-e", "GLOO_SOCKET_IFNAME=lo", "--", f"{programs}/torchrun", "reduce.py")
    leases = [lab.detach("run", "--nodes", "2", "-g", gpus, *command) for gpus in "21"]
    lab.gpu("wait", *leases)
    large, small = (re.findall(r"sum (\d+) on (\w+) port (\d+)", lab.gpu("logs", each).stdout) for each in leases)
    assert [each[:2] for each in large] == [("10", "n1")] * 2 + [("10", "n2")] * 2
    assert [each[:2] for each in small] == [("3", "n1"), ("3", "n2")]
    assert large[0][2] != small[0][2]


def test_jupyterlab_is_reached_from_a_laptop(programs, cluster):
    port = str(free_port())
    server = (f"{programs}/jupyter-lab", "--no-browser", "--port", port, "--allow-root", "--IdentityProvider.token=t")
    run = cluster.spawn(
        "gpu", "run", "--on", "n2", "--share", "10G", "--port", port, "--", *server, env=cluster.laptop()
    )
    ours = int(re.search(r"localhost:(\d+) leads", run.stderr.readline().decode())[1])
    assert "kernels" in json.loads(eventually(lambda: fetch(ours, "/api/status?token=t")))
    assert "<title>JupyterLab</title>" in fetch(ours, "/lab?token=t")
    cluster.gpu("release", "1")
    eventually(lambda: run.poll() is not None and fetch(ours) is None)


def test_ray_hands_out_only_the_leases_gpus(programs, cluster):
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(cluster.root), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    result = cluster.gpu("run", "--gpu-ids", "1,3", "--", f"{programs}/python", "-c", RAY, env=quiet)
    assert "workers have ['1', '3']" in result.stdout
