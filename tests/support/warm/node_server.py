"""A node's Python that has imported the standard library and pynvml, and runs node programs in forks.

`python3.c` calls it, and stays in the program's place until that ends. A fork takes on the caller's streams,
variables, directory, account, hostname and mounts. It declines if the caller differs in any other way, and the caller
then starts a new Python.
"""

import array
import fcntl
import importlib
import os
import signal
import socket
import struct
import sys
import types
from functools import partial

from tests.support.warm import forking

PRELOADED = """
    __future__ base64 ctypes.util errno glob grp hashlib hmac html importlib.machinery importlib.util json math pwd
    queue re resource shlex shutil stat string subprocess termios xml.etree.ElementTree
"""
COPIED_NAMESPACES, OTHER_NAMESPACES = ("uts", "mnt"), ("net", "pid", "user")


def main(address, pynvml):
    for name in PRELOADED.split():
        importlib.import_module(name)
    with open(pynvml, encoding="utf-8") as file:  # It takes half of a probe's start.
        sys.modules["pynvml"] = types.ModuleType("pynvml")
        exec(compile(file.read(), "pynvml", "exec"), vars(sys.modules["pynvml"]))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        os.chmod(address, 0o777)
        listener.listen()
        forking.serve([sys.stdin, listener], _read_request)


def _read_request(ready):
    if sys.stdin in ready:  # the tests close it at their end
        return None
    line = ready[0].accept()[0].detach()
    return line, partial(_run, line), ()


def _run(descriptor):
    line = socket.socket(fileno=descriptor)
    try:
        streams, arguments = _take_place_of_caller(line)
    except (OSError, ValueError, LookupError):
        return 1
    line.detach()
    forking.use_streams(*streams)
    sys.executable = arguments[0]
    if arguments[-3] == "-c":
        sys.argv, source = ["-c", arguments[-1]], arguments[-2]
    else:
        with open(arguments[-2], "rb") as script:
            sys.argv, source = arguments[-2:], script.read()
    exec(source, {"__name__": "__main__"})
    return 0


def _take_place_of_caller(line):
    streams = array.array("i", line.recvmsg(1, socket.CMSG_SPACE(12))[1][0][2])
    _end_with_caller(line)
    pid, uid, gid = struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    arguments, env, status = _strings(pid, "cmdline"), _variables(pid), _status(pid)
    if _surroundings(pid) != _surroundings(os.getpid()):
        raise ValueError("a fork would differ from a new process")
    directory = os.open(f"/proc/{pid}/cwd", os.O_PATH)
    forking.look_like(arguments, env)
    others = [kind for kind in COPIED_NAMESPACES if _namespace(pid, kind) != _namespace("self", kind)]
    forking.enter(f"/proc/{pid}/ns/{kind}" for kind in others)
    os.fchdir(directory)
    os.umask(int(status["Umask"], 8))
    forking.become(uid, gid, list(map(int, status["Groups"].split())))
    line.send(b"taken")
    return streams, arguments


def _end_with_caller(line):
    """Nothing more is sent on the line, so its next event is that the caller has ended."""
    fcntl.fcntl(line, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(line, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(line, fcntl.F_SETFL, os.O_ASYNC)


def _surroundings(pid):
    """Return what a new process would inherit or read at its start, and a fork cannot take on."""
    return (
        {name: value for name, value in _variables(pid).items() if name.startswith(("LANG", "LC_", "LD_"))},
        [_read(pid, name) for name in ("limits", "cgroup", "oom_score_adj")],
        [_namespace(pid, kind) for kind in OTHER_NAMESPACES],
        os.sched_getaffinity(pid),
        os.getpriority(os.PRIO_PROCESS, pid),
    )


def _read(pid, name):
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return os.fsdecode(file.read())


def _strings(pid, name):
    return _read(pid, name).split("\0")[:-1]


def _variables(pid):
    return dict(entry.split("=", 1) for entry in _strings(pid, "environ"))


def _status(pid):
    return dict(line.split(":", 1) for line in _read(pid, "status").splitlines())


def _namespace(pid, kind):
    return os.readlink(f"/proc/{pid}/ns/{kind}")
