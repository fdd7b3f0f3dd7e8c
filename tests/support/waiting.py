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
