"""Starts coordinators and `gpu` commands by forking a process that has done their imports. Those cost the most."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import threading
import time

from gpucoord.node_programs.common import procs
from tests.support.warm.forking import ROOM, command


class Child:
    """A process that the server has forked. `line` gives its identity, and later its wait status."""

    def __init__(self, line):
        self._line = line
        self._identity = line.recv(ROOM).decode()
        assert self._identity, "the fork server has ended: its error is in the standard error of its first test"
        self.pid = int(self._identity.split(":")[1])

    def is_alive(self):
        return procs.is_alive(self._identity)

    def kill(self):
        while self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            time.sleep(0.005)
        self._line.close()

    def wait(self, timeout):
        with self._line:
            self._line.settimeout(timeout)
            return os.waitstatus_to_exitcode(int(self._line.recv(ROOM)))


class ForkServer:
    """The server starts when it is first needed, and ends when the tests do.

    A child enters the `namespaces`, which are paths in /proc, and then becomes the `account`.
    """

    def __init__(self, python, env):
        self._command = command(python, ["-P"], "gpu_server")
        self._env = env | {"LANG": "C.UTF-8", "ROOM": " " * ROOM}
        self._requests, self._starting = None, threading.Lock()

    def start_coordinator(self, env, namespaces=(), account=None):
        """Start one as `gpu serve -d` would."""
        return self._fork([], words=["serve"], env=env, cwd="/", namespaces=namespaces, account=account)

    def run_gpu(self, words, env, cwd, timeout, namespaces=(), account=None):
        """Run a command with no input. Return its exit code, its standard output and its standard error."""
        deadline, (readers, writers) = time.monotonic() + timeout, zip(os.pipe(), os.pipe(), strict=True)
        with contextlib.ExitStack() as pipes:
            printed = {pipes.enter_context(open(end, "rb", buffering=0)): bytearray() for end in readers}
            with open(writers[0], "wb"), open(writers[1], "wb"):
                child = self._fork(writers, words=words, env=env, cwd=cwd, namespaces=namespaces, account=account)
            unfinished = set(printed)
            while unfinished:
                if not (ready := select.select(unfinished, [], [], max(0, deadline - time.monotonic()))[0]):
                    child.kill()
                    raise subprocess.TimeoutExpired(["gpu", *words], timeout, *map(bytes, printed.values()))
                for pipe in ready:
                    printed[pipe] += (chunk := pipe.read(65536))
                    if not chunk:
                        unfinished.remove(pipe)
        return child.wait(timeout), *map(bytes, printed.values())

    def _fork(self, outputs, **request):
        with self._starting:
            if not self._requests:
                self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    self._server = subprocess.Popen(self._command, env=self._env, stdin=theirs, start_new_session=True)
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            message = json.dumps(request, default=os.fsdecode).encode()
            socket.send_fds(self._requests, [message], [theirs.fileno(), *outputs])
        return Child(ours)
