"""Forks the supervisors of later jobs, because starting Python and its imports costs more than all the rest of a start.

A job's supervisor that had to start as a new Python leaves this server behind, before it reads anything of its job. So
the server has what any pane inherits from the tmux server, including a cgroup that outlives a logout, and nothing else.
A forked supervisor has its own session, and needs nothing more from the server.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import time

from gpucoord.node_programs.common import host, procs
from gpucoord.node_programs.common.files import MAIN
from gpucoord.node_programs.jobs import recipes, unix_groups
from gpucoord.node_programs.jobs.starting import warm_start
from gpucoord.node_programs.supervisor import cgroups

IDLE_S = 30  # the server ends when no job has started for this long
LOOK_EVERY_S = 1
PANE_DUE_S = 30


def leave_behind() -> None:
    """Start a server, unless there is one. This returns in the caller, and again in each supervisor that is forked.

    A forked supervisor finds its own run in `sys.argv`, as if its pane had started it.
    """
    if "TMUX" not in os.environ or unix_groups.TRIED in os.environ:  # after `sg`, the groups are those of one job
        return
    try:
        tmux_server = int(os.environ["TMUX"].rsplit(",", 2)[1])
        tmux_identity, listener = procs.identify(tmux_server), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(warm_start.address(tmux_server, sys.argv[0]))
        go_between = os.fork()
    except (OSError, LookupError, ValueError):
        return
    if go_between:
        listener.close()
        os.waitpid(go_between, 0)
        return
    try:
        if os.fork():  # The server must not be a descendant of this job's supervisor, which would stop it with the job.
            os._exit(0)
        _detach(listener)
        _become_supervisor(_serve(listener, tmux_identity))
    except BaseException:  # Whatever went wrong, this process must not go on as a second supervisor of the first job.
        os._exit(1)


def _detach(listener: socket.socket) -> None:
    os.setsid()
    with open(os.devnull, "r+b") as nothing:
        for fd in range(3):
            os.dup2(nothing.fileno(), fd)
    procs.name_this_process(procs.FORK_SERVER)
    procs.set_command_line([procs.FORK_SERVER, sys.argv[0]])
    listener.listen(64)  # Only now, because a caller takes the process that did this for the server.
    _do_what_each_job_would()
    gc.freeze()  # a collection in a child would copy every page that it shares with the server


def _do_what_each_job_would() -> None:
    """Make the calls that are slow only the first time."""
    os.get_exec_path()  # This imports `warnings`.
    recipes.is_secret("A_KEY", "a value")  # This compiles every pattern for secrets.


def _serve(listener: socket.socket, tmux_identity: str) -> socket.socket:
    """Fork for each caller, and return the caller's connection in that child. The server itself never returns."""
    asked_at = time.monotonic()
    while time.monotonic() - asked_at < IDLE_S and procs.is_alive(tmux_identity):
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not select.select([listener], [], [], LOOK_EVERY_S)[0]:
            continue
        connection = listener.accept()[0]
        if host.peer_uid(connection) == os.getuid():
            asked_at = time.monotonic()
            if os.fork() == 0:
                listener.close()
                return connection
        connection.close()
    os._exit(0)


def _become_supervisor(connection: socket.socket) -> None:
    os.setsid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
    to_pane = os.pipe()
    for fd in (1, 2):
        os.dup2(to_pane[1], fd)
    for fd in to_pane:
        os.close(fd)
    with connection:
        connection.settimeout(PANE_DUE_S)
        sys.argv[1:] = [os.fsdecode(connection.recv(4096)), MAIN]
        procs.set_command_line([procs.SUPERVISOR, *sys.argv[1:]])  # the probe and the gate find the lease by this
        connection.send(b"%d" % os.getpid())
    pane = _await_pane()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGWINCH])
    # From now on, the gate counts on this process even if the pane closes. If it has closed already, the rest fails.
    procs.name_this_process(procs.SUPERVISOR)
    _take_over(pane)


def _await_pane() -> int:
    """Return the pid of the pane's shell, which sends WINCH as soon as it runs."""
    while sent := signal.sigtimedwait([signal.SIGWINCH], PANE_DUE_S):
        if procs.command_line(sent.si_pid) == warm_start.pane_command(os.getpid()):
            return sent.si_pid
    raise TimeoutError


def _take_over(pane: int) -> None:
    """Take the variables, the terminal and the cgroup that this process would have if the pane had started it."""
    env = procs.environment(pane)
    terminal = os.open(f"/proc/{pane}/fd/0", os.O_RDWR | os.O_NOCTTY)
    os.dup2(terminal, 0)
    os.close(terminal)
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)
    # Since version 3.4, tmux can give each pane a scope of its own, so that systemd-oomd ends only one of them.
    cgroups.join_that_of(pane)
