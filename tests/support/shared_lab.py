"""One lab for a row of tests, so that each is spared the start of its nodes and its coordinator."""

import contextlib
import os
import shutil
import signal

from gpucoord.model.lease import State
from gpucoord.node_programs.common import procs
from tests.support.builders import queued
from tests.support.waiting import eventually

PAST_LEASE = 1000  # A test that expects lease 1 then fails in any order, and not only after another test.
NODE_PROGRAMS = {"gpucoord-probe", "gpucoord-gate", "gpucoord-standby"}


class SharedLab:
    def __init__(self):
        self._lab = None
        self.is_wanted_next = False  # whether the next test of this worker has the same nodes

    @contextlib.contextmanager
    def borrow(self, boot):
        """Yield the lab of the last test, or the one that `boot` makes. Afterwards, make it like a new one."""
        with contextlib.ExitStack() as closing:
            lab, self._lab = closing.enter_context(self._lab or _first_use(boot())), None
            before = _what_must_stay(lab)
            lab.enter_new_project()
            yield lab
            assert _what_must_stay(lab) == before, "this test changes its lab, so it cannot have the mark `shared`"
            if self.is_wanted_next:
                _tidy(lab)
                self._lab = lab
                closing.pop_all()

    def close(self):
        if self._lab:
            self._lab.close()
            self._lab = None


def _first_use(lab):
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(lab).begin_with([queued(PAST_LEASE).end(State.RELEASED, 1, None)])
        on_failure.pop_all()
    return lab


def _what_must_stay(lab):
    drivers = [node.driver / name for node in lab.nodes.values() for name in ("driver", "gpus")]
    servers = [(node.sshd.process.pid, node.sshd.process.poll()) for node in lab.nodes.values()]
    files = [path.read_text() for path in (lab.config, lab.ssh_config, *drivers)]
    return lab.status()["coordinator"]["pid"], servers, files, dict(lab.env)


def _tidy(lab):
    eventually(lambda: not _release_leases(lab) and not _kill_leftovers(lab), lab.status)
    for node in lab.status()["nodes"]:
        lab.gpus_reach(node["name"], ["free"] * len(node["gpus"]))
    lab.ask("notices", on_terminal=True)
    for name, node in lab.nodes.items():
        for path in {*node.home.iterdir(), *node.home.glob(".config/*")}:
            if path.name not in (".local", ".config", "gpucoord"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        lab.login_env(name, node.home)  # This writes the start-up files again.


def _release_leases(lab):
    for lease in (leases := lab.status()["leases"]):
        lab.ask("release", lease=lease["id"])
    return leases


def _kill_leftovers(lab):
    """Kill terminals, tmux servers, logins, and all else that is no part of the coordinator or of its links."""
    spared = {lab.status()["coordinator"]["pid"], *(node.sshd.process.pid for node in lab.nodes.values())}
    found, leftovers = set(lab.processes()), []
    for pid in found - spared:
        with contextlib.suppress(OSError):
            if not _serves_coordinator(pid, spared, found):
                os.kill(pid, signal.SIGKILL)
                leftovers.append(pid)
    return leftovers


def _serves_coordinator(pid, spared, in_lab):
    """A node program does not descend from its sshd if it was forked, so it is known by its name."""
    while pid in in_lab and pid not in spared:
        if not NODE_PROGRAMS.isdisjoint(procs.command_line(pid)):
            return True
        pid = procs.Stat(pid).parent
    return pid in spared
