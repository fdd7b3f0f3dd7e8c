"""docs/recipes.md with the real programs, on CPUs. `scripts/test-recipes` installs them, and runs these."""

import json
import os
import re

import pytest

from tests.slurm.conftest import on_slurm, real_slurm  # noqa: F401
from tests.support.waiting import eventually, fetch

ALL_REDUCE = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
os.write(1, f"sum {total.item()} on {os.environ['HOSTNAME']} port {os.environ['MASTER_PORT']}\\n".encode())
dist.destroy_process_group()
"""
# Each rank says who it is, and takes longer to save than torchrun would allow by itself.
SLOW_TO_SAVE = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(40), os.write(1, b"saved\\n"), sys.exit()))
os.write(1, b"ready\\n")
time.sleep(600)
"""
LIGHTNING = """
import os, sys, time, lightning, torch
from lightning.pytorch.callbacks import ModelCheckpoint

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
    def training_step(self, batch):
        os.write(1, f"rank {self.global_rank} of {self.trainer.world_size} epoch {self.current_epoch}\\n".encode())
        time.sleep(0 if os.path.exists("hurry") else 0.5)
        return self.layer(batch).sum()

devices, last = int(sys.argv[1]), "saved/last.ckpt"
trainer = lightning.Trainer(accelerator="cpu", devices=devices, max_epochs=int(sys.argv[2]), logger=False,
                            enable_progress_bar=False, callbacks=[ModelCheckpoint("saved", save_last=True)])
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(devices, 1)),
            ckpt_path=last if os.path.exists(last) else None)
"""
ACCELERATE = """
import os, accelerate
state = accelerate.PartialState(cpu=True)
os.write(1, f"rank {state.process_index} of {state.num_processes}\\n".encode())
state.wait_for_everyone()
"""
ON_LOOPBACK = ("-e", "GLOO_SOCKET_IFNAME=lo")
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


@pytest.fixture(scope="session")  # so that it skips a test before that has started a Slurm
def programs():
    if not os.environ.get("GPUCOORD_RECIPES"):
        pytest.skip("`scripts/test-recipes` installs PyTorch, JupyterLab and Ray for these")
    return os.environ["GPUCOORD_RECIPES"]


def test_two_plain_torchruns_reduce_across_two_nodes_at_once(programs, lab):
    lab.boot(n1=3, n2=3).serve()
    (lab.project / "reduce.py").write_text(ALL_REDUCE)
    command = (*ON_LOOPBACK, "--", f"{programs}/torchrun", "reduce.py")
    leases = [lab.detach("run", "--nodes", "2", "-g", gpus, *command) for gpus in "21"]
    lab.gpu("wait", *leases)
    large, small = (re.findall(r"sum (\d+) on (\w+) port (\d+)", lab.gpu("logs", each).stdout) for each in leases)
    assert [each[:2] for each in large] == [("10", "n1")] * 2 + [("10", "n2")] * 2
    assert [each[:2] for each in small] == [("3", "n1"), ("3", "n2")]
    assert large[0][2] != small[0][2]


def test_torchrun_on_one_node_has_a_rank_for_each_gpu_and_a_port_of_its_own(programs, cluster):
    (cluster.project / "reduce.py").write_text(ALL_REDUCE)
    command = ("--on", "n1", "-g", "2", *ON_LOOPBACK, "--", f"{programs}/torchrun", "reduce.py")
    leases = [cluster.detach("run", *command) for _ in range(2)]
    cluster.gpu("wait", *leases)
    first, second = (re.findall(r"sum (\d+) on n1 port (\d+)", cluster.gpu("logs", each).stdout) for each in leases)
    assert [each[0] for each in first + second] == ["3"] * 4 and first[0][1] != second[0][1]


def test_torchrun_gives_its_ranks_all_of_kill_after(programs, cluster):
    cluster.config.write_text(cluster.config.read_text().replace('kill_after = "2s"', 'kill_after = "60s"'))
    (cluster.project / "slow.py").write_text(SLOW_TO_SAVE)
    lease = cluster.detach("run", "-g", "2", "--", f"{programs}/torchrun", "slow.py")
    eventually(lambda: cluster.gpu("logs", lease, code=None).stdout.count("ready") == 2)
    cluster.gpu("release", lease)
    assert cluster.gpu("wait", lease, code=None).returncode != 0
    assert cluster.gpu("logs", lease).stdout.count("saved") == 2


def test_lightning_that_is_stopped_says_so_and_a_retry_finishes(programs, cluster):
    def epochs(lease):
        return [int(each) for each in re.findall(r"epoch (\d+)", cluster.gpu("logs", lease, code=None).stdout)]

    (cluster.project / "fit.py").write_text(LIGHTNING)
    lease = cluster.detach("run", "-t", "30s", "--strict", "--", f"{programs}/python", "fit.py", "1", "200")
    assert "expired" in cluster.gpu("wait", lease, code=124).stderr
    assert cluster.lease(lease)["exit_code"] == 0  # which is why its own code cannot be the verdict
    (cluster.project / "hurry").touch()
    retry = cluster.gpu("retry", lease).stdout.strip()
    cluster.gpu("wait", retry)
    assert 0 < epochs(retry)[0] <= epochs(lease)[-1] + 1 < epochs(retry)[-1] == 199


def test_lightning_and_accelerate_still_launch_their_own_ranks(programs, cluster):
    (cluster.project / "fit.py").write_text(LIGHTNING)
    (cluster.project / "state.py").write_text(ACCELERATE)
    by_accelerate = f"{programs}/accelerate launch --multi_gpu --num_processes 2 state.py"
    for command in (f"{programs}/python fit.py 2 1", by_accelerate):
        result = cluster.gpu("run", "-g", "3", *ON_LOOPBACK, "--", *command.split())
        assert sorted(re.findall(r"rank \d of \d", result.stdout)) == ["rank 0 of 2", "rank 1 of 2"]


def test_so_does_lightning_on_slurm(programs, on_slurm):  # noqa: F811
    (on_slurm.project / "fit.py").write_text(LIGHTNING)
    result = on_slurm.gpu("run", "-g", "2", *ON_LOOPBACK, "--", f"{programs}/python", "fit.py", "2", "1")
    assert sorted(re.findall(r"rank \d of \d", result.stdout)) == ["rank 0 of 2", "rank 1 of 2"]


def test_jupyterlab_is_reached_from_a_laptop(programs, cluster):
    server = (
        f"{programs}/jupyter-lab",
        "--no-browser",
        "--port",
        "{port}",
        "--allow-root",
        "--IdentityProvider.token=t",
    )
    run = cluster.spawn(
        "gpu", "run", "--on", "n2", "--share", "10G", "--port", "auto", "--", *server, env=cluster.laptop()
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
