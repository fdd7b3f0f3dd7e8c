"""The containers that a window has started, for which there is proof.

Podman's and Apptainer's processes stay below the supervisor. Docker's belong to its daemon, so they are found by id.
"""

import _thread
import contextlib
import os
import re
import termios
import time

from gpucoord.node_programs.common import procs
from gpucoord.node_programs.containers import engines, monitors

FIRST_LOOK_S, LONGEST_LOOK_S = 0.05, 1
LARGEST_REGION = 2**27
DOCKER_FLAGS_WITH_VALUE = (
    "-H",
    "--host",
    "-c",
    "--context",
    "--config",
    "-l",
    "--log-level",
    "--tlscacert",
    "--tlscert",
    "--tlskey",
)


class Container:
    """`engine` is the start of a command that reaches the container's engine, and `env` is for that command."""

    def __init__(self, engine: list[str], env: dict[str, str], name: str) -> None:
        self.engine, self.env, self.name = engine, env, name

    @property
    def id(self) -> str | None:
        return self.name

    def processes(self) -> list[procs.Stat]:
        """The monitor is looked for each time, because conmon forks into the background under the same command line."""
        wanted = self.id
        found = [each for each in procs.everything() if monitors.id_of(each) == wanted] if wanted else []
        return [each for monitor in found for each in procs.descendants(monitor.pid) if not monitors.is_monitor(each)]

    def may_run(self) -> bool:
        """Return False only if the engine says that the container has ended."""
        key = "id" if self.name == self.id else "name"
        return engines.answer_of([*self.engine, "ps", "--quiet", f"--filter={key}={self.name}"], self.env) != ""


class OwnContainer(Container):
    """The container of a job with --image."""

    def __init__(self, engine: list[str], env: dict[str, str], name: str, id_file: str, cpus: list[int] | None) -> None:
        super().__init__(engine, env, name)
        self._id_file, self._cpus = id_file, cpus
        self._id: str | None = None
        self.terminal_path = ""  # the terminal inside it, once it runs

    @property
    def id(self) -> str | None:
        if not self._id:
            with contextlib.suppress(OSError), open(self._id_file) as file:
                self._id = file.read().strip()
        return self._id or None

    def remove(self) -> bool:
        """Remove it, in case the engine's own command was killed before it could. Return whether it has ended."""
        if self.id and self.processes():  # Podman's `rm` would first wait for 10 s.
            engines.answer_of([*self.engine, "kill", self.id], self.env)
        return engines.answer_of([*self.engine, "rm", "--force", self.name], self.env) is not None or not self.may_run()

    def adjust_once_it_runs(self) -> None:
        began = time.monotonic()
        while not any(process.name in monitors.INITS for process in self.processes()):
            time.sleep(min(LONGEST_LOOK_S, FIRST_LOOK_S + (time.monotonic() - began) / 20))
        processes = self.processes()
        for process in processes if self._cpus else ():  # A runtime may reset the CPUs, and no cgroup may limit them.
            with contextlib.suppress(OSError):
                for thread in os.listdir(f"/proc/{process.pid}/task"):
                    os.sched_setaffinity(int(thread), self._cpus or ())
        with contextlib.suppress(OSError, IndexError, termios.error):
            self.terminal_path = f"/proc/{processes[0].pid}/fd/0"
            _turn_off_pause_keys(self.terminal_path)


class Containers:
    def __init__(self) -> None:
        self.own: OwnContainer | None = None
        self.of_docker_run: dict[int, Container] = {}  # by the pid of the `docker run` that made each
        self.has_own_left = False  # whether the job's own container may still run after `remove_own`
        self._examined_at: dict[int, float] = {}

    def watch(self) -> None:
        """Call this after the job has been forked, because it starts a thread."""
        if self.own:
            _thread.start_new_thread(self.own.adjust_once_it_runs, ())

    def remove_own(self) -> None:
        if self.own:
            self.has_own_left = not self.own.remove()

    def with_their_processes(self, descendants: list[procs.Stat]) -> list[procs.Stat]:
        """Return the supervisor's descendants, and after them the processes of the containers that those started."""
        for process in descendants:
            if process.name == "docker" and process.pid not in self.of_docker_run and not self.own:
                self._examine(process.pid)
        known = {process.pid for process in descendants}
        containers = [self.own] if self.own else self.of_docker_run.values()
        return [*descendants, *(each for it in containers for each in it.processes() if each.pid not in known)]

    def _examine(self, pid: int) -> None:
        if time.monotonic() - self._examined_at.get(pid, -LONGEST_LOOK_S) < LONGEST_LOOK_S:
            return
        self._examined_at[pid] = time.monotonic()
        flags = flags_before_run(procs.command_line(pid)[1:])
        if flags is not None and (found := _awaited_container(pid)):
            with contextlib.suppress(OSError):
                self.of_docker_run[pid] = Container(
                    [os.readlink(f"/proc/{pid}/exe"), *flags], procs.environment(pid), found
                )


def flags_before_run(arguments: list[str]) -> list[str] | None:
    """Return Docker's own flags if the command is `run`. Any other command may be about somebody else's container."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-"):
        at += 2 if arguments[at] in DOCKER_FLAGS_WITH_VALUE else 1
    is_run = arguments[at : at + 1] == ["run"] or arguments[at : at + 2] == ["container", "run"]
    return arguments[:at] if is_run else None


def _awaited_container(pid: int) -> str | None:
    """Return the id of the container that a `docker run` has made.

    Docker records nowhere which process made a container, and a name, an image or a time would be a guess. But the
    command waits for its container with a request that has the id in its path, and keeps that in its memory.
    """
    found = set()
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for start, end in re.findall(r"(?m)^(\w+)-(\w+) rw-p \w+ \S+ 0 ", maps.read()):
            with contextlib.suppress(OSError):
                region = os.pread(memory.fileno(), min(int(end, 16) - int(start, 16), LARGEST_REGION), int(start, 16))
                found.update(re.findall(rb"/containers/([0-9a-f]{64})/wait", region))
    typed = " ".join([*procs.command_line(pid), *procs.environment(pid).values()])
    made = [each.decode() for each in found if each.decode() not in typed]
    return made[0] if len(made) == 1 else None


def _turn_off_pause_keys(path: str) -> None:
    """As on a job's own terminal, Ctrl-Z and Ctrl-S would pause a job that no shell can resume."""
    terminal = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        mode = termios.tcgetattr(terminal)
        mode[0] &= ~termios.IXON
        mode[6][termios.VSUSP] = b"\0"
        termios.tcsetattr(terminal, termios.TCSANOW, mode)
    finally:
        os.close(terminal)
