"""A few nodes on loopback, each with its own sshd, home, tmux server and simulated driver.

Everything is under one temporary folder, and every process carries that folder's name in $GPUCOORD_LAB.
"""

import contextlib
import os
import pwd
import shlex
import shutil
import signal
import site
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from gpucoord.common.errors import GpuError
from gpucoord.demo import driver
from gpucoord.demo.machine import Machine
from gpucoord.demo.sshd import Sshd, find_sshd, make_key
from gpucoord.node_programs.common import procs

PACKAGES = {"tmux": "tmux", "ssh": "openssh-client", "ssh-keygen": "openssh-client"}
KEPT_FROM_OUTSIDE = ("USER", "LOGNAME", "TERM", "COLORTERM", "LANG", "LC_ALL", "NO_COLOR", "TZ")
# Every probe asks for this at its start, and the answer needs no Python.
PRINT_TOPOLOGY = '[ "$1" != topo ] || { cat "$GPUCOORD_LAB/${HOSTNAME:-$(uname -n)}/driver/topo" 2>&-; exit 0; }\n'


def kept_from_outside() -> dict[str, str]:
    return {name: os.environ[name] for name in KEPT_FROM_OUTSIDE if name in os.environ}


class LabNode:
    def __init__(self, lab: "Lab", name: str, gpus: int, model: str, memory_mib: int) -> None:
        self.name, self.model, self._lab = name, model, lab
        self.folder = lab.root / name
        self.driver, self.home = self.folder / "driver", self.folder / "home"
        (self.driver / "procs").mkdir(parents=True)
        self.home.mkdir()
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(gpus)]
        (self.driver / "gpus").write_text("".join(f"{each} {memory_mib} 0 ok {model}\n" for each in self.uuids))
        self.set_driver()
        self.env = lab.login_env(name, self.home) | {"GPUCOORD_CLUSTER": f"{lab.root.name}-{name}"}
        self.machine = Machine(self.folder / "machine", gpus)
        self.env["GPUCOORD_SYSROOT"] = str(self.machine.root)
        self.sshd = Sshd(self.folder, lab.root / "id.pub")

    def set_driver(self, condition: str = "ok", version: str = "570.86.15", seconds: float = 0) -> None:
        driver.replace_file(str(self.driver / "driver"), f"{version} {condition} {seconds}\n")

    def start(self) -> None:
        self.sshd.start(self.env, self._lab.marker)


class Lab:
    """`python` is the interpreter that the nodes have as python3."""

    def __init__(self, python: str = sys.executable) -> None:
        missing = {package for program, package in PACKAGES.items() if not shutil.which(program)}
        if missing := missing | (set() if find_sshd() else {"openssh-server"}):
            raise GpuError(f"the demo needs real ssh and tmux: sudo apt install {' '.join(sorted(missing))}")
        # $TMPDIR is ignored, because the paths of the sockets in this folder must stay short.
        self.root = Path(tempfile.mkdtemp(prefix="gpulab-", dir="/tmp")).resolve()
        self.marker = {"GPUCOORD_LAB": str(self.root)}
        self.bin, self.project, self.ssh_config = self.root / "bin", self.root / "project", self.root / "ssh_config"
        self.nodes: dict[str, LabNode] = {}
        for folder in (self.bin, self.project):
            folder.mkdir()
        make_key(self.root / "id")
        self._install_programs(os.path.realpath(python))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def add_node(self, name: str, gpus: int, model: str = "NVIDIA A100-SXM4-80GB", memory_mib: int = 81920) -> LabNode:
        self.nodes[name] = LabNode(self, name, gpus, model, memory_mib)
        return self.nodes[name]

    def start(self) -> None:
        for node in self.nodes.values():
            node.start()
        known = "".join(f"[127.0.0.1]:{node.sshd.port} {node.sshd.host_key}\n" for node in self.nodes.values())
        (self.root / "known_hosts").write_text(known)
        hosts = "".join(f"Host {name}\n  Port {node.sshd.port}\n" for name, node in self.nodes.items())
        # Every name leads to loopback, so that nothing typed in the lab can reach a real host.
        self.ssh_config.write_text(
            f"{hosts}Host *\n  HostName 127.0.0.1\n  Port 1\n  IdentityFile {self.root}/id\n  IdentitiesOnly yes\n"
            f"  UserKnownHostsFile {self.root}/known_hosts\n  GlobalKnownHostsFile /dev/null\n"
        )

    def login_env(self, name: str, home: Path) -> dict[str, str]:
        path = f"{self.bin}:{os.environ.get('PATH', os.defpath)}"
        (home / ".profile").write_text(f'PATH={shlex.quote(path)}\n[ -n "$BASH" ] && . ~/.bashrc\n')
        # sshd starts in the account's real home, whatever $HOME says.
        leave_real_home = f'[ "$PWD" != {shlex.quote(pwd.getpwuid(os.getuid()).pw_dir)} ] || cd\n'
        (home / ".bashrc").write_text(
            leave_real_home + "PS1='[demo] $HOSTNAME${GPU_LEASE_ID:+ (lease $GPU_LEASE_ID)}:\\W\\$ '\n"
        )
        (home / ".hushlogin").touch()
        places = dict.fromkeys(("TMUX_TMPDIR", "XDG_RUNTIME_DIR", "GPUCOORD_NOTICES"), str(home.parent))
        return self.marker | places | {"HOME": str(home), "HOSTNAME": name, "PATH": path, "SHELL": "/bin/bash"}

    def user_env(self, node: str) -> dict[str, str]:
        """Return the environment of somebody who is logged in on that node."""
        return kept_from_outside() | self.nodes[node].env

    def processes(self) -> Iterator[int]:
        """Yield the pid of every process that was started in the lab, even if it has detached."""
        servers = {node.sshd.process.pid for node in self.nodes.values() if node.sshd.process}
        for stat in procs.descendants():  # sshd writes its title over its environment
            if stat.pid in servers or stat.parent in servers:
                servers.add(stat.pid)
                yield stat.pid
        marker = os.fsencode(f"\0GPUCOORD_LAB={self.root}\0")
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb", buffering=0) as variables:
                if marker in b"\0" + variables.read():
                    yield pid

    def close(self) -> None:
        deadline = time.monotonic() + 10
        while (left := set(self.processes())) and time.monotonic() < deadline:
            for pid in left:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        for node in self.nodes.values():
            if node.sshd.process:
                node.sshd.process.wait()
        shutil.rmtree(self.root, ignore_errors=True)

    def _install_programs(self, python: str) -> None:
        shutil.copy(driver.__file__, self.project / "train.py")
        shutil.copy(driver.__file__, self.root / "driver.py")
        commands = {
            "nvidia-smi": [python, "-I", "-S", str(self.root / "driver.py")],
            # ssh finds its config by the account's home, whatever $HOME says.
            "ssh": [str(shutil.which("ssh")), "-F", str(self.ssh_config)],
            "gpu": [sys.executable, "-P", "-c", "from gpucoord.__main__ import main; raise SystemExit(main())"],
            "python": [python],
            "python3": [python],
        }
        for name, words in commands.items():
            shell, prefix = "/bin/sh", ""
            if name == "nvidia-smi":
                prefix = PRINT_TOPOLOGY
            if name == "gpu":
                shell = shutil.which("bash") or shell  # dash would drop exported functions
                if site.ENABLE_USER_SITE:  # with a user-site install, the changed $HOME would hide the package
                    prefix = f"PYTHONUSERBASE={shlex.quote(site.getuserbase())} "
            (self.bin / name).write_text(f'#!{shell}\n{prefix}exec {shlex.join(words)} "$@"\n')
            (self.bin / name).chmod(0o755)
