"""Starts coordinators and `gpu` commands by forking a process that has done their imports. Those cost the most.

This file is also the server's script. It may run on another Python than the tests, so it imports nothing from them.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import json
import os
import pkgutil
import pwd
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback

from gpucoord.common.errors import GpuError
from gpucoord.config.paths import log_path
from gpucoord.node_programs.common import procs

PR_SET_DUMPABLE = 4
PRELOADED = ("cli", "client", "coordinator", "node_programs.user", "sbatch", "slurm", "ssh")
ROOM = 32768  # for the arguments, and again for the environment, that /proc shows for a child


class Child:
    """A process that the server has forked. `line` gives its identity, and later its exit code."""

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
            return int(self._line.recv(ROOM))


class ForkServer:
    """The server starts when it is first needed, and ends when the tests do.

    A child enters the `namespaces`, which are paths in /proc, and then becomes the `account`.
    """

    def __init__(self, python, env):
        self._command = [python, "-P", __file__, " " * ROOM]
        self._env = env | {"LANG": "C.UTF-8", "ROOM": " " * ROOM}
        self._requests, self._starting = None, threading.Lock()

    def start_coordinator(self, env, namespaces=(), account=None):
        """Start one as `gpu serve -d` would."""
        return self._fork([], env=env, cwd="/", namespaces=namespaces, account=account)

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


def _main():
    for package in (importlib.import_module(f"gpucoord.{name}") for name in PRELOADED):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    gc.freeze()  # a collection in a child would copy every page that it shares with the server
    requests, lines = socket.socket(fileno=os.dup(0)), {}
    signal.signal(signal.SIGCHLD, lambda *_: _report_exits(lines))
    while (received := socket.recv_fds(requests, 8 * ROOM, 3))[0]:
        request, (line, *outputs) = json.loads(received[0]), received[1]
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if not (pid := os.fork()):
            requests.close()
            os.write(line, procs.identify(os.getpid()).encode())
            for other in (line, *lines.values()):
                os.close(other)
            _be_child(outputs, **request)
        lines[pid] = line
        for output in outputs:
            os.close(output)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])


def _report_exits(lines):
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with contextlib.suppress(OSError), open(lines.pop(ended[0]), "wb") as line:
                line.write(b"%d" % os.waitstatus_to_exitcode(ended[1]))


def _be_child(outputs, env, cwd, namespaces, account, words=None):
    """Never return. Without `words`, the child is a coordinator."""
    code = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        os.setsid()
        _look_like(["gpu", *(["serve"] if words is None else words)], env)
        _enter(namespaces, account)
        os.chdir(cwd)
        if words is None:
            log_path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            outputs = [os.open(log_path(), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666) for _ in range(2)]
        _use_streams(os.open(os.devnull, os.O_RDWR), *outputs)
        code = _serve() if words is None else _run_command()
    except SystemExit as end:
        code = end.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:  # This is Python's own exit, without the costly freeing of every module.
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)


def _run_command():
    del sys.modules["atexit"]  # An everyday command does not have it, and so ends without a last flush.
    return importlib.import_module("gpucoord.__main__").main()


def _serve():
    try:
        importlib.import_module("gpucoord.coordinator.daemon").serve()
    except GpuError as error:
        print(f"gpu: {error}", file=sys.stderr)
    return 0


def _look_like(arguments, env):
    """Take on these arguments and variables, also in /proc, where the lab finds its processes."""
    sys.argv = arguments
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    with open("/proc/self/stat") as file:
        places = [int(field) for field in file.read().rpartition(") ")[2].split()[45:49]]
    for strings, start, end in ((arguments, *places[:2]), (map("=".join, env.items()), *places[2:])):
        shown = os.fsencode("\0".join(strings))[: end - start - 1]
        ctypes.memmove(start, shown.ljust(end - start, b"\0"), end - start)


def _enter(namespaces, account):
    libc = ctypes.CDLL(None, use_errno=True)
    for path in namespaces:
        with open(path) as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
    if account:
        entry = pwd.getpwnam(account)
        os.initgroups(account, entry.pw_gid)
        os.setgid(entry.pw_gid)
        os.setuid(entry.pw_uid)
        libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)  # as after an exec, so that its files in /proc belong to the account


def _use_streams(*files):
    for number, (name, file) in enumerate(zip(("stdin", "stdout", "stderr"), files, strict=True)):
        os.dup2(file, number)
        os.close(file)
        style = {"errors": "backslashreplace", "buffering": 1} if number == 2 else {"errors": "surrogateescape"}
        stream = open(number, "w" if number else "r", closefd=False, **style)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


if __name__ == "__main__":
    _main()
