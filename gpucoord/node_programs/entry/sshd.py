"""Sets up the user's own sshd for one connection. It talks on its input and output, so it needs no port and no root.

The config uses only keywords that OpenSSH 7.3 has and that 10 still accepts. SetEnv is not one of them.
"""

import contextlib
import os
import shlex
import signal
import time

from gpucoord.node_programs.common import files, host, json_types, procs
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.entry.commands import CannotEnter, this_program
from gpucoord.node_programs.jobs import command_check
from gpucoord.node_programs.supervisor.child import Child

START_SESSION = "--session"  # makes this program start one session of the sshd
SFTP = "gpucoord-sftp"  # the command that a session gets when its client asks for SFTP
SYSTEM_FOLDERS = "/usr/sbin:/usr/local/sbin:/sbin"
SFTP_FOLDERS = ("lib/openssh", "libexec/openssh", "libexec/ssh", "lib/ssh", "libexec")
EXIT_CODES_S = 0.3  # time for sshd to send the exit codes of its sessions


class Server(Child):
    """When the lease ends, sshd is stopped last, so that a program which saves its work keeps its terminal."""

    _unused_since: float | None = None

    def work(self) -> list[procs.Stat]:
        return [process for process in super().work() if not _is_sshd(process)]

    def hang_up_if_unused(self) -> None:
        self._unused_since = None if self.work() else self._unused_since or time.monotonic()
        if self._unused_since and time.monotonic() - self._unused_since >= EXIT_CODES_S:
            procs.send_signal(filter(_is_sshd, super().work()), signal.SIGTERM)


def _is_sshd(process: procs.Stat) -> bool:
    return process.name in ("sshd", "sshd-session", "sshd-auth")  # OpenSSH 9.8 and 10.0 split off the last two


def prepare(run: Run, folder: Run, keys: json_types.SshKeys) -> Server:
    """Write the server's files into the window's folder, and return the server, which has not been started."""
    if not (program := _find_sshd()):
        raise CannotEnter("there is no sshd on its node: ask for openssh-server to be installed, or use `gpu exec`")
    # sshd starts each session through the account's shell. With these values, that shell reads no start-up file.
    options = f'environment={_quoted(f"HOME={folder.directory}")},environment="SHLVL=1"'
    kept = [f"{name}={value}" for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"]  # Python may need it
    session = ["exec", "env", *kept, *this_program(run, START_SESSION, folder.directory, str(os.getpid()))]
    settings = {
        "HostKey": _quoted(folder.path("host_key")),
        "AuthorizedKeysFile": _quoted(folder.path("authorized_keys").replace("%", "%%")),
        "AuthenticationMethods": "publickey",
        "PasswordAuthentication": "no",
        "StrictModes": "no",  # a home that a group can write to must not lock its owner out
        "MaxAuthTries": "100",  # the user's ssh config may name many other keys
        "MaxSessions": "100",
        "PermitUserEnvironment": "yes",
        "PermitUserRC": "no",
        "PrintMotd": "no",
        "LogLevel": "ERROR",
        "Subsystem": f"sftp {SFTP}",
        "ForceCommand": shlex.join(session),
    }
    if _is_locked_root():  # an sshd that was built without PAM complains even about `UsePAM no`
        settings["UsePAM"] = "yes"
    files.write(folder.path("host_key"), keys["host_key"])
    files.write(folder.path("authorized_keys"), f"{options} {keys['user_key']}\n")
    files.write(folder.path("sshd_config"), "".join(f"{key} {value}\n" for key, value in settings.items()))
    if os.getuid() == 0:  # root's sshd needs this folder, and a container that runs no other sshd lacks it
        with contextlib.suppress(OSError):
            os.makedirs("/run/sshd", mode=0o755, exist_ok=True)
    command = [program, "-i", "-e", "-f", folder.path("sshd_config")]
    server = Server(command, "/", dict(os.environ), ["pipe"] * 3, lambda: None)
    server.has_dev_tty = False
    return server


def find_sftp_server() -> str | None:
    prefixes = [os.path.dirname(os.path.dirname(os.path.realpath(_find_sshd() or "/usr/sbin/sshd"))), "/usr"]
    folders = [os.path.join(prefix, folder) for prefix in prefixes for folder in SFTP_FOLDERS]
    return command_check.find("sftp-server", "/", {"PATH": ":".join(folders)})


def _find_sshd() -> str | None:
    """Return an absolute path, because sshd refuses to run by any other."""
    return command_check.find("sshd", "/", {"PATH": f"{os.environ.get('PATH', '')}:{SYSTEM_FOLDERS}"})


def _quoted(text: str) -> str:
    return '"{}"'.format(text.replace('"', '\\"'))


def _is_locked_root() -> bool:
    """Without PAM, sshd refuses even a key for an account whose password is locked. Only root can see that lock."""
    with contextlib.suppress(OSError), open("/etc/shadow", errors="replace") as file:
        return os.getuid() == 0 and any(line.startswith(f"{host.user_name(0)}:!") for line in file)
    return False
