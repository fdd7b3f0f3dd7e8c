"""The tmux server that holds leases. It is given paths and ids, and nothing that a user wrote."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shlex
import shutil
import subprocess

from . import host

SERVER = ["tmux", "-L", "gpu"]
TIMEOUT_S = 10
# Sessions inherit the server's environment, so it gets a login's and none of whoever started it first.
INHERITED = ("HOME", "USER", "LOGNAME", "SHELL", "PATH", "LANG", "HOSTNAME", "TMUX_TMPDIR", "LD_LIBRARY_PATH")
INHERITED_PREFIXES = ("LC_", "XDG_", "GPUCOORD_")
# A user's config may set these so that a detached job is lost, or sees another's variables.
FORCED = (
    ["set", "-s", "exit-empty", "off"],
    ["set", "-s", "exit-unattached", "off"],
    ["set", "-g", "destroy-unattached", "off"],
    ["set", "-g", "update-environment", ""],
    ["set", "-wg", "remain-on-exit", "off"],
)


class TmuxError(Exception):
    pass


def unused_session_name(wanted: str, suffix: str) -> str:
    """Ids repeat after a restore, and an old session may still be open."""
    return f"{wanted}-{suffix}" if wanted in _session_names() else wanted


def _session_names() -> list[str]:
    """Starts the server if need be."""
    try:
        return _tmux(["list-sessions", "-F", "#{session_name}"]).splitlines()
    except TmuxError:
        _start_server()
        return []


def ensure_server() -> str:
    """Returns its pid."""
    _session_names()
    return _tmux(["display-message", "-p", "#{pid}"]).strip()


def dismiss_server() -> None:
    """It leaves with its last session, or now if it has none."""
    with contextlib.suppress(TmuxError):
        _tmux(["set", "-s", "exit-empty", "on"])


def end_server() -> None:
    with contextlib.suppress(TmuxError):
        _tmux(["kill-server"])


def open_session(name: str, first_window: list[str], other_windows: list[str]) -> None:
    target = f"={name}:"
    _tmux(
        *FORCED,
        ["new-session", "-d", "-s", name, "-n", "gpu", *first_window],
        ["set", "-t", target, "default-command", "exec " + shlex.join(other_windows)],
        ["set", "-t", target, "detach-on-destroy", "on"],
    )


def _start_server() -> None:
    start = (["start-server"], FORCED[0])
    try:
        _tmux(*start, launcher=own_scope())
    except TmuxError:
        _tmux(*start)
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    for path in ("/etc/tmux.conf", os.path.expanduser("~/.tmux.conf"), f"{config_home}/tmux/tmux.conf"):
        if os.path.isfile(path):
            # In one call, so that the server does not act on the user's settings before they are undone.
            with contextlib.suppress(TmuxError):
                _tmux(["source-file", path], *FORCED)
    # If a broken config made tmux skip the rest of that call, the server may have left.
    _tmux(["start-server"], *FORCED)


def own_scope() -> list[str]:
    """Leave our cgroup, which systemd may end. Without lingering, the user's manager would end sooner still."""
    has_manager = os.path.exists(os.path.join(os.environ.get("XDG_RUNTIME_DIR", "/nowhere"), "bus"))
    is_possible = has_manager and _lingers() and shutil.which("systemd-run")
    return ["systemd-run", "--user", "--scope", "--quiet"] if is_possible else []


def _lingers() -> bool:
    return os.path.exists(f"/var/lib/systemd/linger/{host.user_name(os.getuid())}")


def ends_at_logout(logind_conf: str = "/etc/systemd/logind.conf") -> bool:
    """Whether logind would kill the server, and every job in it, when the login that started it closes."""
    values = ["no"]
    for path in (logind_conf, *sorted(glob.glob(f"{logind_conf}.d/*.conf"))):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            values += re.findall(r"^\s*KillUserProcesses\s*=\s*(\w+)", file.read(), re.MULTILINE)
    return values[-1].lower() in ("yes", "true", "on", "1") and not _lingers()


def _tmux(*commands: list[str], launcher: list[str] | None = None) -> str:
    words = [word for command in commands for word in (";", *command)][1:]
    try:
        result = subprocess.run(
            [*(launcher or []), *SERVER, "-f", "/dev/null", *words],
            env={k: v for k, v in os.environ.items() if k in INHERITED or k.startswith(INHERITED_PREFIXES)},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            start_new_session=True,
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise TmuxError(f"tmux did not answer in {TIMEOUT_S}s") from None
    except OSError as error:
        raise TmuxError(f"cannot run tmux: {error.strerror}") from None
    if result.returncode:
        raise TmuxError("tmux: " + result.stderr.decode(errors="replace").strip())
    return result.stdout.decode(errors="replace")
