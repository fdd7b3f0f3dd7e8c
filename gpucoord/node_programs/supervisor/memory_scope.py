"""Enforces a lease's --mem with a scope of the user's own systemd. All windows of the lease share that scope.

`busctl` moves a process that already runs. So, unlike with `systemd-run`, a failure cannot keep the job from starting,
and the job's command and variables do not pass through systemd. systemd removes the scope when it is empty.
"""

import contextlib
import os
import time

from gpucoord.node_programs.common import host
from gpucoord.node_programs.supervisor import cgroups

LINGER = "/var/lib/systemd/linger"
MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")
PATIENCE_S = 5


def enter(pid: int, name: str, mib: int) -> str | None:
    """Move the process into the scope of that name. Return None if the limit now holds, and otherwise why not."""
    uid, unit = os.getuid(), f"gpucoord-{name}.scope"
    manager = f"/user.slice/user-{uid}.slice/user@{uid}.service"
    if "memory" not in cgroups.setting(manager, "cgroup.controllers").split():
        return "no systemd lets your account limit RAM"
    if not os.path.exists(f"{LINGER}/{host.user_name(uid)}"):  # the user's systemd would take the job along at logout
        return "that needs `loginctl enable-linger`"
    properties = {
        "PIDs": f"au 1 {pid}",
        "MemoryMax": f"t {mib * 2**20}",
        "MemorySwapMax": "t 0",  # otherwise the job would fill the swap space, and slow the whole node down
        "CollectMode": "s inactive-or-failed",
        # Later windows can join only a delegated scope. It also gets OOMPolicy=continue, which a systemd before 253
        # would refuse by name.
        "Delegate": "b true",
    }
    words = [word for key, value in properties.items() for word in (key, *value.split())]
    start = ("StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", str(len(properties)), *words, "0")
    if not (_call(*start) or _call("AttachProcessesToUnit", "ssau", unit, "", "1", str(pid))):
        return "your systemd refused it"
    deadline = time.monotonic() + PATIENCE_S
    while not (cgroup := cgroups.of(pid) or "").endswith(f"/{unit}") and time.monotonic() < deadline:
        time.sleep(0.01)  # systemd answers before it has moved the process
    # systemd accepts a limit that it cannot apply, so only the kernel's own file is proof.
    is_limited = cgroup.endswith(f"/{unit}") and cgroups.setting(cgroup, "memory.max") == str(mib * 2**20)
    return None if is_limited else "your systemd did not apply it"


def _call(*words: str) -> bool:
    import subprocess  # imported here, because it is slow to load and most leases have no --mem

    env = {"PATH": os.environ.get("PATH", os.defpath)}
    env["XDG_RUNTIME_DIR"] = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = ["busctl", "--user", "call", *MANAGER, *words]
        return not subprocess.run(command, env=env, input=b"", capture_output=True, timeout=PATIENCE_S).returncode
    return False
