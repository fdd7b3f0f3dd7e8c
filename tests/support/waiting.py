import contextlib
import http.client
import socket
import time

from gpucoord.nodes.payload import procs

PATIENCE_S = 40


def eventually(condition, describe=None):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"it never happened: {describe() if describe else condition}"
        time.sleep(0.03)
    return value


def is_running(pid):
    try:
        return not procs.Stat(int(pid)).dead
    except OSError:
        return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch(port, path="/"):
    """The page at that port of this machine, or None while there is none."""
    with (
        contextlib.suppress(OSError, http.client.HTTPException),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as line,
    ):
        line.request("GET", path)
        return line.getresponse().read().decode()
