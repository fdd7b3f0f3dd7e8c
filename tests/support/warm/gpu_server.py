"""The process that `ForkServer` starts. It has done the imports of `gpu`, and forks for each command."""

import importlib
import json
import os
import pkgutil
import pwd
import socket
import sys
from functools import partial

from gpucoord.__main__ import main as run_gpu
from gpucoord.config.paths import log_path
from gpucoord.node_programs import bundle
from gpucoord.node_programs.common import procs
from tests.support.warm import forking

PRELOADED = ("cli", "client", "coordinator", "node_programs.user", "sbatch", "slurm", "ssh")


def main():
    for package in (importlib.import_module(f"gpucoord.{name}") for name in PRELOADED):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    for program in bundle.PROGRAMS:
        bundle.sources_of(program)
    forking.serve([socket.socket(fileno=os.dup(0))], _read_request)


def _read_request(ready):
    message, descriptors, *_ = socket.recv_fds(ready[0], 8 * forking.ROOM, 3)
    if not message:
        return None
    line, *outputs = descriptors
    return line, partial(_run, line, outputs, **json.loads(message)), outputs


def _run(line, outputs, words, env, cwd, namespaces, account):
    """Without `outputs`, it writes to the coordinator's log."""
    sys.argv = ["gpu", *words]
    forking.look_like(sys.argv, env)
    os.write(line, procs.identify(os.getpid()).encode())
    forking.enter(namespaces)
    if account:
        entry = pwd.getpwnam(account)
        forking.become(entry.pw_uid, entry.pw_gid, os.getgrouplist(account, entry.pw_gid))
    os.chdir(cwd)
    if not outputs:
        log_path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        outputs = [os.open(log_path(), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)] * 2
    forking.use_streams(os.open(os.devnull, os.O_RDWR), *outputs)
    del sys.modules["atexit"]  # An everyday command does not have it, and so ends without a last flush.
    return run_gpu()
