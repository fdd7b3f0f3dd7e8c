import contextlib
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from gpucoord.api.wire import BY_WIRE_NAME
from gpucoord.client.connection import Connection, Transport
from gpucoord.common.errors import GpuError
from gpucoord.demo import driver
from gpucoord.demo.lab import Lab
from gpucoord.ledger.file import open_database
from gpucoord.ledger.ledger import Ledger
from gpucoord.model.gate_orders import Change
from gpucoord.node_programs.common import host, procs
from tests.support.user import User
from tests.support.waiting import eventually
from tests.support.warm.gpu import ForkServer

_fork_server = ForkServer(sys.executable, {name: os.environ[name] for name in os.environ if name.startswith("LD_")})


class Cluster(Lab, User):
    """The lab, as seen by somebody who is logged in on its first node."""

    managed = ()  # the nodes in the config, if those are not all

    def __init__(self, python, nvml, python3=None):
        """`python3` comes from `node_python`. Without it, programs and commands cost what they really do."""
        super().__init__(python)
        if python3:
            (self.bin / "python3").write_text(f'#!/bin/sh\nexec {python3} "$@"\n')
            self.fork_server = _fork_server
        self._nvml = nvml
        self.children, self._coordinators = [], []

    def login_env(self, name, home):
        return super().login_env(name, home) | {"LD_LIBRARY_PATH": self._nvml, "LANG": "C.UTF-8", "TERM": "screen"}

    def own_disk_at(self, path, size="64m"):
        """Return a launcher for a node's sshd that gives the node an empty disk of its own at this path."""
        if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("a node with its own disk needs a mount namespace, and so root")
        return ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size={size} none "$0" && exec "$@"', str(path)]

    def boot(self, **gpus):
        for name, count in gpus.items():
            self.add_node(name, count)
        self.start()
        self.env = self.user_env(next(iter(gpus or self.nodes)))
        self.config = Path(self.env["HOME"], ".config/gpucoord/config.toml")
        return self

    def enter_new_project(self):
        """Give the next test in a shared lab a working directory of its own."""
        self.project = Path(tempfile.mkdtemp(prefix="project-", dir=self.root))
        self.project.chmod(0o755)
        shutil.copy(driver.__file__, self.project / "train.py")

    def configure(self, coordinator="", policy="", nodes=None, each_node="", more=""):
        """Write a config whose intervals are shorter than the defaults, so that tests wait less."""
        text = f'[coordinator]\npoll = "0.3s"\n{coordinator}\n[policy]\nkill_after = "2s"\n{policy}\n'
        text += "".join(f"[nodes.{name}]\n{each_node}\n" for name in nodes or self.managed or self.nodes) + more
        self.config.parent.mkdir(parents=True, exist_ok=True)
        driver.replace_file(str(self.config), text)

    def serve(self, **settings):
        self.configure(**settings)
        self.fork_coordinator()
        self.wait_for_nodes()
        return self

    def begin_with(self, leases):
        """Serve from a ledger that has these leases as well, which would take too long to make by running them."""
        self.ledger_path.parent.mkdir(parents=True, exist_ok=True)
        with open_database(self.ledger_path, socket.gethostname()) as db:
            Ledger(db).commit([Change(lease, str(lease.state)) for lease in leases], 0)
        return self.serve()

    def fork_coordinator(self):
        """Start a coordinator in the cheap way, and return its process once it listens."""
        self._coordinators.append(process := self._fork())
        eventually(lambda: self.ask("routes") is not None or not process.is_alive())
        return process

    def restart_coordinator(self):
        if self._can_fork(["gpu"]) and not self.entry:
            self.fork_coordinator()
        super().restart_coordinator()

    def _fork(self):
        return _fork_server.start_coordinator(self.env)

    def _connect(self, end):
        end.connect(host.socket_name(self.env["GPUCOORD_CLUSTER"]))

    def ask(self, op, **arguments):
        """Return what a `gpu` command would be told, at a fiftieth of its cost. Return None if there is no answer."""
        with contextlib.suppress(GpuError, OSError), socket.socket(socket.AF_UNIX) as end:
            self._connect(end)
            with Connection(Transport(end)) as connection:
                return connection.call(BY_WIRE_NAME[op](**arguments))
        return None

    def status(self):
        return self.ask("status") or super().status()

    def state_of(self, lease_id):
        return (
            tracking["lease"]["state"]
            if (tracking := self.ask("track", lease=lease_id))
            else super().state_of(lease_id)
        )

    def next_id(self):
        """Return the id that the next lease will get."""
        with contextlib.closing(sqlite3.connect(f"{self.ledger_path.as_uri()}?mode=ro", uri=True)) as db:
            return str(db.execute("SELECT coalesce(max(id), 0) + 1 FROM leases").fetchone()[0])

    def work_by_hand(self, node, index, mib=5000, kind="C", name="python", **options):
        process = self.spawn("sleep", "600", **options)
        driver.add_process(str(self.nodes[node].driver), process.pid, index, mib, kind, name)
        return process

    def set_model(self, node, index, model, mib):
        folder = str(self.nodes[node].driver)
        gpus = driver.read_gpus(folder)
        gpus[index][1], gpus[index][4] = str(mib), model
        driver.replace_file(f"{folder}/gpus", "".join(" ".join(gpu) + "\n" for gpu in gpus))

    def set_gpu(self, node, index, fault="ok", unlisted=0):
        folder = str(self.nodes[node].driver)
        gpus = driver.read_gpus(folder)
        gpus[index][2:4] = str(unlisted), fault
        driver.replace_file(f"{folder}/gpus", "".join(" ".join(gpu) + "\n" for gpu in gpus))

    def signal_sshd(self, node, number):
        """Signal the node's sshd and its connections. KILL cuts the links, and STOP freezes them."""
        pids = [self.nodes[node].sshd.process.pid]
        for stat in procs.descendants():
            if stat.parent in pids and stat.name.startswith("sshd"):
                pids.append(stat.pid)
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        if number == signal.SIGKILL:
            self.nodes[node].sshd.process.wait()

    def node_programs(self, name):
        """Return the pids of the lab's probes or gates."""
        pids = set()
        for pid in self.processes():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0").endswith(f"\0gpucoord-{name}".encode()):
                    pids.add(pid)
        return pids

    def tmux(self, node, *words, code=0):
        return self.run("tmux", "-L", "gpu", *words, env=self.nodes[node].env, code=code).stdout

    def add_to_file(self, node, name, text):
        """Append a line to a file in the user's home on that node."""
        path = self.nodes[node].home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(f"{text}\n")

    def state_dir(self, node):
        return self.nodes[node].home / ".local/state/gpucoord"

    @property
    def ledger_path(self):
        return Path(self.env["HOME"], ".local/state/gpucoord", f"ledger-{self.env['GPUCOORD_CLUSTER']}.db")

    def job_files(self):
        return [path for node in self.nodes for path in self.state_dir(node).glob("jobs/*")]

    def laptop(self):
        """Return the environment of a machine that has joined, and that reaches the coordinator only over ssh."""
        home = self.root / "laptop/home"
        home.mkdir(parents=True)
        env = self.env | self.login_env("laptop", home) | {"GPUCOORD_CLUSTER": f"{self.root.name}-laptop"}
        self.gpu("join", "-y", self.status()["coordinator"]["address"], "--ssh", next(iter(self.nodes)), env=env)
        return env

    def close(self):
        logs = "".join(path.read_text() for path in self.root.glob("**/coordinator*.log"))
        for process in self._coordinators:
            process.kill()
        super().close()
        for process in self.children:
            with process:
                process.kill()
        assert "Traceback" not in logs, logs
