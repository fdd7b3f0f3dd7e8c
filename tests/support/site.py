"""A lab with real, separate Unix accounts. Each machine has its own hostname, sshd and, unless shared, homes."""

import contextlib
import json
import os
import pwd
import shlex
import shutil
import signal
import subprocess
from functools import cache
from pathlib import Path

from gpucoord.demo.sshd import make_key
from tests.support.cluster import Cluster
from tests.support.installation import SYSTEM_PYTHON
from tests.support.user import User
from tests.support.waiting import eventually, is_running
from tests.support.warm.gpu import ForkServer

PASSWORD = os.urandom(12).hex()
# Sends each argument as a line, and prints each answer.
RAW_CLIENT = """
import os, socket, sys
line = socket.socket(socket.AF_UNIX)
line.connect("\\0gpucoord/" + os.environ["GPUCOORD_CLUSTER"])
answers = line.makefile()
answers.readline()
for request in sys.argv[1:]:
    line.sendall(request.encode() + b"\\n")
    print(answers.readline(), end="")
"""


class Person(User):
    """An account, logged in on one machine."""

    def __init__(self, site, name, machine):
        self.site, self.name, self.machine = site, name, machine
        self.root, self.project, self.children = site.root, site.project, site.children
        self.home = site.homes_of(machine) / name  # as the test sees it
        self.ssh, self.state = self.home / ".ssh", self.home / ".local/state/gpucoord"
        self.env = site.nodes[machine].env | {"HOME": pwd.getpwnam(name).pw_dir, "USER": name, "LOGNAME": name}

    @property
    def entry(self):
        machine = ["nsenter", f"--target={self.site.nodes[self.machine].sshd.process.pid}", "--mount", "--uts"]
        become = ["setpriv", f"--reuid={self.name}", f"--regid={self.name}", "--init-groups"]
        return [*machine, *become, "env", f"--chdir={self.project}"]

    @property
    def fork_server(self):
        return self.site.fork_server

    @property
    def fork_entry(self):
        machine = self.site.nodes[self.machine].sshd.process.pid
        return {"namespaces": [f"/proc/{machine}/ns/{kind}" for kind in ("uts", "mnt")], "account": self.name}

    def spawn(self, *words, **options):
        return super().spawn(*words, cwd="/", **options)  # `entry` goes to the project, as that machine has it

    def restart_coordinator(self):
        if self.fork_server and (self.name, self.machine) == (self.site.ann.name, self.site.ann.machine):
            self.site.fork_coordinator()
        super().restart_coordinator()

    def on(self, machine):
        return Person(self.site, self.name, machine)

    def called(self, gpu_user):
        other = self.on(self.machine)
        other.env["GPU_USER"] = gpu_user
        return other

    def join(self, *flags, **options):
        return self.gpu("join", "-y", self.site.address, *flags, **options)

    def write(self, path, content, mode=0o600):
        path.write_bytes(os.fsencode(content))
        path.chmod(mode)
        shutil.chown(path, self.name, self.name)

    def prepend(self, path, text):
        self.write(path, f"{text}\n{path.read_text() if path.exists() else ''}")

    def ask(self, *requests):
        """Send raw requests to this machine's socket, and return the answers."""
        heard = self.run(SYSTEM_PYTHON, "-c", RAW_CLIENT, *map(json.dumps, requests)).stdout
        return [json.loads(line) for line in heard.splitlines()]

    def log_out(self):
        """Close the logins that gpu keeps open."""
        folder = Path(self.env["XDG_RUNTIME_DIR"], f"gpucoord-{pwd.getpwnam(self.name).pw_uid}")
        for master in (path for path in folder.glob("*") if not path.is_symlink()):
            self.run("ssh", "-S", str(master), "-O", "exit", "any", code=None)
            eventually(lambda master=master: not master.exists())


class Site(Cluster):
    def __init__(self, python, nvml, python3):
        super().__init__(SYSTEM_PYTHON, nvml, python3)
        self._accounts, self._shared = [], ()
        self.driverless_bin = self.root / "driverless-bin"  # the programs of a machine with no driver
        self.driverless_bin.mkdir()
        self.set_gpu_command(f"{python} -P -m gpucoord")
        self.fork_server = _fork_server_for(python) if python3 else None
        (self.bin / "ssh").unlink()  # each account has a config of its own, in a real home
        self.root.chmod(0o755)
        self.project.chmod(0o1777)

    def set_gpu_command(self, command):
        self.fork_server = None  # the coordinator must come from this command too
        for folder in (self.bin, self.driverless_bin):
            (folder / "gpu").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / "gpu").chmod(0o755)

    def homes_of(self, machine):
        return self.root / "homes" if machine in self._shared else self.nodes[machine].folder / "homes"

    def build(self, shared=(), people=("ann", "bob", "eve"), **gpus):
        """Make the machines and the accounts. Everybody is logged in on the first machine, and has a key for all.

        A machine with no GPUs has no driver. The machines in `shared` have the same home folders.
        """
        self._shared = shared
        (self.root / "homes").mkdir()
        for name, count in gpus.items():
            self._add_machine(name, count)
        self.start()
        first = next(iter(gpus))
        for role in people:
            setattr(self, role, self._add_account(role).on(first))
        self.address = f"{self.ann.name}@{first}"
        self.config = self.ann.home / ".config/gpucoord/config.toml"
        self.env = self.nodes[first].env
        return self

    def serve(self, nodes=None, coordinator=""):
        self.configure(coordinator, nodes=nodes or [name for name, node in self.nodes.items() if node.uuids])
        if self.fork_server:
            self.fork_coordinator()
            self.wait_for_nodes()
        else:
            self.ann.restart_coordinator()
        return self

    def configure(self, *arguments, **options):
        super().configure(*arguments, **options)
        for folder in self.config.parents[:2]:
            shutil.chown(folder, self.ann.name)
        here = f"[nodes.{self.ann.machine}]\n"
        self.ann.write(self.config.with_name("new"), self.config.read_text().replace(here, here + 'ssh = "local"\n'))
        self.config.with_name("new").replace(self.config)

    def reconfigure_sshd(self, machine, **settings):
        sshd = self.nodes[machine].sshd
        sshd.settings |= settings
        config = self.nodes[machine].folder / "sshd_config"
        kept = [line for line in config.read_text().splitlines(keepends=True) if line.split()[0] not in settings]
        config.write_text("".join(kept) + "".join(f"{key} {value}\n" for key, value in settings.items()))
        listening = self.sshd_log(machine).count("Server listening")
        sshd.process.send_signal(signal.SIGHUP)
        eventually(lambda: self.sshd_log(machine).count("Server listening") > listening)

    def sshd_log(self, machine):
        return (self.nodes[machine].folder / "sshd.log").read_text()

    def close(self):
        try:
            super().close()
        finally:
            for name in self._accounts:
                eventually(lambda name=name: not _end_processes_of(name))
                subprocess.run(["crontab", "-u", name, "-r"], capture_output=True)
                # Without --force, it would also wait until init has reaped the account's dead processes.
                remove = ["userdel", "--force", name]
                eventually(lambda remove=remove: not subprocess.run(remove, capture_output=True).returncode)

    def _fork(self):
        return self.fork_server.start_coordinator(self.ann.env, **self.ann.fork_entry)

    def _connect(self, end):
        """Connect as ann, because the coordinator answers only its members."""
        os.seteuid(pwd.getpwnam(self.ann.name).pw_uid)
        try:
            super()._connect(end)
        finally:
            os.seteuid(0)

    def _add_machine(self, name, gpus):
        node = self.add_node(name, gpus)
        self.homes_of(name).mkdir(exist_ok=True)
        for folder in (node.folder, node.driver / "procs"):
            folder.chmod(0o1777)
        del node.env["HOME"], node.env["SHELL"]
        node.env["PATH"] = f"{self.bin if gpus else self.driverless_bin}:/usr/bin:/bin"
        if not gpus:
            del node.env["LD_LIBRARY_PATH"]
        setup = shlex.join(["mount", "--bind", str(self.homes_of(name)), str(self.root / "homes")])
        node.sshd.launcher = [
            "unshare",
            "--mount",
            "--uts",
            "sh",
            "-c",
            f'hostname {name} && {setup} && exec "$@"',
            "-",
        ]
        node.sshd.settings = {
            "AuthorizedKeysFile": ".ssh/authorized_keys",
            "AuthenticationMethods": "any",
            "AcceptEnv": "LANG LC_*",
            "StrictModes": "yes",
            "UsePAM": "no",
        }

    def _add_account(self, role):
        name = f"{role}{os.urandom(3).hex()}"
        add = ["useradd", "--no-create-home", "--no-log-init", "--user-group", "--shell", "/bin/bash"]
        add += ["--home-dir", self.root / "homes" / name, "--password", _hash(PASSWORD), name]
        eventually(lambda: not subprocess.run(add, capture_output=True).returncode)  # tests take turns at /etc/passwd
        self._accounts.append(name)
        public = make_key(self.root / name)
        hosts = "".join(f"Host {each}\n  Port {node.sshd.port}\n" for each, node in self.nodes.items())
        for person in (Person(self, name, machine) for machine in self.nodes):
            for folder in (person.home, person.ssh):
                folder.mkdir(mode=0o700, exist_ok=True)
                shutil.chown(folder, name, name)
            person.write(person.ssh / "id_ed25519", (self.root / name).read_text())
            person.write(person.ssh / "authorized_keys", public + "\n")
            person.write(person.ssh / "known_hosts", (self.root / "known_hosts").read_text())
            # Every name leads to loopback, so that nothing typed in the lab can reach a real host.
            person.write(person.ssh / "config", f"{hosts}Host *\n  HostName 127.0.0.1\n  Port 1\n")
            person.write(person.home / ".profile", f"PATH={self.nodes[person.machine].env['PATH']}\n")
            person.write(person.home / ".bashrc", "PS1='\\h\\$ '\n")
            person.home.chmod(0o755)
        return person


@cache
def _fork_server_for(python):
    return ForkServer(python, {})  # the accounts can read this environment, so it is not ours


@cache
def _hash(password):
    salted = ["perl", "-e", "print crypt(<STDIN>, q($6$gpucoord$))"]
    return subprocess.run(salted, input=password, capture_output=True, text=True, check=True).stdout


def _end_processes_of(name):
    """Kill whatever runs as an account that the test has made. Return whether anything did."""
    uid, has_found = pwd.getpwnam(name).pw_uid, False
    for entry in os.scandir("/proc"):
        with contextlib.suppress(OSError):
            if entry.name.isdigit() and entry.stat().st_uid == uid and is_running(entry.name):
                os.kill(int(entry.name), signal.SIGKILL)
                has_found = True
    return has_found
