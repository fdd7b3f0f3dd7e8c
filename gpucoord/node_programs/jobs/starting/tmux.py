"""Controls the tmux server that holds leases. The server gets only paths and ids, and nothing that a user wrote."""

import contextlib
import glob
import os
import re
import shlex
import shutil
import subprocess

from gpucoord.node_programs.common import host
from gpucoord.node_programs.jobs import inheritance, unix_groups
from gpucoord.node_programs.jobs.starting import tmux_server

SERVER = ["tmux", "-L", "gpu"]
TIMEOUT_S = 10
# Sessions inherit the server's environment, so the server gets only the variables that every login has.
INHERITED = ("HOME", "USER", "LOGNAME", "SHELL", "PATH", "LANG", "HOSTNAME", "TMUX_TMPDIR", "LD_LIBRARY_PATH")
INHERITED_PREFIXES = ("LC_", "XDG_", "GPUCOORD_")
# These hooks run when a session or window is made, or when a client attaches or detaches. They could end a session.
HOOKS = (
    *("session-created", "session-closed", "session-window-changed", "window-linked", "window-unlinked"),
    *("client-attached", "client-detached", "client-session-changed"),
    *("after-new-session", "after-new-window", "after-set-option", "after-list-sessions"),
)
# A user's config could set these options so that a detached job is lost, or sees another job's variables.
FORCED = (
    ["set", "-s", "exit-empty", "off"],
    ["set", "-s", "exit-unattached", "off"],
    ["set", "-g", "destroy-unattached", "off"],
    ["set", "-g", "update-environment", ""],
    ["set", "-wg", "remain-on-exit", "off"],
    *(["set-hook", "-gu", hook] for hook in HOOKS),
)


class TmuxError(Exception):
    pass


def ensure_server() -> int:
    """Return the server's pid. Start a new server if there is none, or if its groups or limits are out of date."""
    path = tmux_server.socket_path(SERVER[-1])
    server = tmux_server.listening_at(path) or tmux_server.recover(SERVER[-1])
    if server and is_outdated(server):
        end_server_when_empty()
        tmux_server.move_socket_aside(server, path)
        server = None
    if not server:
        _start_server()
        # Before 3.2, `display-message` needs a pane, and a new server has none.
        server = _number(_tmux(["list-commands", "-F", "#{pid}"]).partition("\n")[0], "pid")
    inheritance.leave_lease(server)
    return server


def version() -> str | None:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        answer = subprocess.run(["tmux", "-V"], stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_S)
        return answer.stdout.decode(errors="replace").strip().rpartition(" ")[2][:32] or None
    return None


def _number(answer: str, field: str) -> int:
    if not re.fullmatch(r"[0-9]+", answer):
        raise TmuxError(host.cannot_read("tmux", version(), field, answer))
    return int(answer)


def is_outdated(server: int) -> bool:
    """Return whether that server has a group that a new login would not have, or has lower limits than one."""
    with contextlib.suppress(OSError):
        allowed = unix_groups.of_process(os.getpid()) | unix_groups.of_new_login()
        return not unix_groups.of_process(server) <= allowed or inheritance.has_lower_limits(server)
    return False


def end_server_when_empty() -> None:
    """Make the server exit with its last session, or now if it has none."""
    with contextlib.suppress(TmuxError):
        _tmux(["set", "-s", "exit-empty", "on"])


def end_server() -> None:
    with contextlib.suppress(TmuxError):
        _tmux(["kill-server"])


def open_session(name: str, suffix: str, first_window: list[str], other_windows: list[str], env: dict[str, str]) -> int:
    """Open a session and return its pane's pid. Ids repeat after a restore, so a name that is taken gets the suffix.

    `env` is for windows that are opened with their own command, and so have no supervisor to set their variables.
    """
    try:
        return _new_session(name, first_window, other_windows, env)
    except TmuxError as error:
        if "duplicate session" not in str(error):
            raise
    return _new_session(f"{name}-{suffix}", first_window, other_windows, env)


def _new_session(name: str, first_window: list[str], other_windows: list[str], env: dict[str, str]) -> int:
    """This is one call, because each takes several milliseconds. tmux skips the commands after one that fails."""
    target = f"={name}:"
    answer = _tmux(
        *FORCED,
        ["new-session", "-d", "-P", "-F", "#{pane_pid}", "-s", name, "-n", "gpu", *first_window],
        ["set", "-t", target, "destroy-unattached", "off"],
        ["set", "-t", target, "default-command", "exec " + shlex.join(other_windows)],
        ["set", "-t", target, "detach-on-destroy", "on"],
        *(["setenv", "-t", target, *variable] for variable in env.items()),
    )
    if not answer.strip():
        raise TmuxError("tmux opened no session: check ~/.tmux.conf")
    return _number(answer.strip(), "pane_pid")


def set_variables(session: str, env: dict[str, str]) -> None:
    """Set variables for the windows that a session opens later. `session` is the value of $TMUX inside it."""
    with contextlib.suppress(TmuxError, OSError, ValueError):
        first_path, server, number = session.rsplit(",", 2)
        if path := tmux_server.socket_of(int(server), first_path):
            _tmux(*(["setenv", "-t", f"${number}", *variable] for variable in env.items()), path=path)


def environment() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if name in INHERITED or name.startswith(INHERITED_PREFIXES)
    }


def _start_server() -> None:
    start = (["start-server"], FORCED[0])
    try:
        _tmux(*start, launcher=own_scope())
    except TmuxError:
        _tmux(*start)
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    for path in ("/etc/tmux.conf", os.path.expanduser("~/.tmux.conf"), f"{config_home}/tmux/tmux.conf"):
        if os.path.isfile(path):
            # This is one call, so that the server does not act on the user's settings before FORCED overrides them.
            with contextlib.suppress(TmuxError):
                _tmux(["source-file", path], *FORCED)
    # If a broken config made tmux skip the rest of that call, the server may have exited.
    _tmux(["start-server"], *FORCED)


def own_scope() -> list[str]:
    """Return a command prefix that moves a process out of our cgroup, which systemd may kill.

    Without lingering there is no prefix, because the user's systemd manager would then end even sooner.
    """
    has_manager = os.path.exists(os.path.join(os.environ.get("XDG_RUNTIME_DIR", "/nowhere"), "bus"))
    if has_manager and _lingers() and shutil.which("systemd-run"):
        return ["systemd-run", "--user", "--scope", "--quiet"]
    return []


def _lingers() -> bool:
    return os.path.exists(f"/var/lib/systemd/linger/{host.user_name(os.getuid())}")


def ends_at_logout(logind_conf: str = "/etc/systemd/logind.conf") -> bool:
    """Return whether logind would kill the server and its jobs when the login that started the server closes."""
    values = ["no"]
    for path in (logind_conf, *sorted(glob.glob(f"{logind_conf}.d/*.conf"))):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            values += re.findall(r"^\s*KillUserProcesses\s*=\s*(\w+)", file.read(), re.MULTILINE)
    return values[-1].lower() in ("yes", "true", "on", "1") and not _lingers()


def _tmux(*commands: list[str], launcher: list[str] | None = None, path: str | None = None) -> str:
    """Run tmux commands and return their output. `path` selects a server's socket, which may have been moved aside."""
    words = [word for command in commands for word in (";", *command)][1:]
    server = tmux_server.listening_at(path or tmux_server.socket_path(SERVER[-1]))
    program = tmux_server.program_of(server) if server else SERVER[0]
    try:
        result = subprocess.run(
            [*(launcher or []), program, *(["-S", path] if path else SERVER[1:]), "-f", "/dev/null", *words],
            env=environment(),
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
