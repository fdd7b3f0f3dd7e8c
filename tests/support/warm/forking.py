"""What the two fork servers share. It runs on the nodes' Python too, which may be 3.8."""

import atexit
import contextlib
import ctypes
import gc
import os
import select
import signal
import sys
import threading
import time
import traceback

PR_SET_DUMPABLE = 4
ROOM = 32768  # for the arguments, and again for the environment, that /proc shows for a child
_libc = ctypes.CDLL(None, use_errno=True)


def command(python, flags, server, *arguments):
    """Return the command that calls `main` of a module in this package. Its environment must have `ROOM` too."""
    checkout = os.path.abspath(f"{__file__}/../../../..")
    start = f"import gc, sys; gc.disable(); sys.path.append({checkout!r})"
    start += f"; from {__package__}.{server} import main; sys.path.pop()"
    return [python, *flags, "-c", f"{start}; main(*{arguments!r})", " " * ROOM]


def serve(sources, read_request):
    """Call `read_request` with the sources that are readable, until it returns None, and fork for each request.

    A request is a socket's descriptor, a function that returns the child's exit code, and the descriptors that only
    the child needs. The child's wait status is written to that socket.
    """
    gc.freeze()  # a collection in a child would copy every page that it shares with the server
    gc.enable()
    # A handler alone would not run for a signal that comes just before `select` begins to wait.
    lines, (signals, wakeup) = {}, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while ready := select.select([signals, *sources], [], [])[0]:
        if signals in ready:
            os.read(signals, 4096)
            _report_exits(lines)
            continue
        if not (request := read_request(ready)):
            return
        line, work, passed_on = request
        if not (pid := os.fork()):
            _be_child(work)
        lines[pid] = line
        for descriptor in passed_on:
            os.close(descriptor)


def _report_exits(lines):
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with contextlib.suppress(OSError), open(lines.pop(ended[0]), "wb") as line:
                line.write(b"%d" % ended[1])


def _be_child(work):
    code = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        os.setsid()
        code = work() or 0
    except SystemExit as end:
        if isinstance(end.code, str):
            print(end.code, file=sys.stderr)
        else:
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


def look_like(arguments, env):
    """Take on these arguments and variables, also in /proc, where the lab finds its processes."""
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    with open("/proc/self/stat") as file:
        places = [int(field) for field in file.read().rpartition(") ")[2].split()[45:49]]
    variables = [*map("=".join, env.items()), "ROOM=" + " " * ROOM]  # Empty strings would be slow for each reader.
    for strings, start, end in ((arguments, *places[:2]), (variables, *places[2:])):
        shown = os.fsencode("\0".join(strings))[: end - start - 1]
        ctypes.memmove(start, shown.ljust(end - start, b"\0"), end - start)


def enter(namespaces):
    """Enter the namespaces at these paths in /proc."""
    for path in namespaces:
        with open(path) as namespace:
            if _libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter {path}")


def become(uid, gid, groups):
    if sorted(groups) != sorted(os.getgroups()):
        os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)
    _libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)  # as after an exec, so that its files in /proc belong to the account


def use_streams(*files):
    """Make these three descriptors the standard streams, and close all others."""
    for number, (name, file) in enumerate(zip(("stdin", "stdout", "stderr"), files)):
        os.dup2(file, number)
        style = {"errors": "backslashreplace", "buffering": 1} if number == 2 else {"errors": "surrogateescape"}
        stream = open(number, "w" if number else "r", closefd=False, **style)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
