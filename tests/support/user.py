import json
import os
import re
import signal
import subprocess

from tests.support.terminal import Terminal
from tests.support.waiting import eventually, is_running

# Runs until the test makes the file `done`, and says when it has begun.
UNTIL_DONE = ["sh", "-c", "echo $$ > started.$GPU_LEASE_ID; until [ -e done ]; do sleep 0.15; done"]
COMMAND_S = 90
# These variables change how a process starts, so a fork would not feel them.
READ_AT_START = re.compile("PYTHON|BASH|LC_|LD_PRELOAD")


class User:
    """What somebody who is logged in can do. It needs `root`, `project`, `env` and `children`."""

    entry = ()  # the words in front of a command that make it run as this user
    fork_server = None  # Without one, each `gpu` command is a new process.

    @property
    def fork_entry(self):
        """What `entry` does, as arguments for the fork server. It is None if the server cannot do the same."""
        match self.entry:
            case ():
                return {}
            case ("nsenter", network) if network.startswith("--net="):
                return {"namespaces": [network.removeprefix("--net=")]}
        return None

    def restart_coordinator(self):
        """Subclasses first fork one where they can. This command then only finds it, and spares a second of imports."""
        self.gpu("serve", "-d")
        self.wait_for_nodes()

    def wait_for_nodes(self):
        eventually(lambda: all(node["state"] != "connecting" for node in self.status()["nodes"]), self.status)

    def kill_coordinator(self):
        pid = self.status()["coordinator"]["pid"]
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not is_running(pid))

    def spawn(self, *words, env=None, cwd=None, **streams):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        process = subprocess.Popen(
            [*self.entry, *words],
            env=self.env | (env or {}),
            cwd=cwd or self.project,
            start_new_session=True,
            **streams,
        )
        self.children.append(process)
        return process

    def run(self, *words, code=0, input=None, **options):
        if input is None and self._can_fork(words, **options):
            cwd = os.path.realpath(options.get("cwd") or self.project)
            env = {"PWD": cwd} | self.env | (options.get("env") or {})
            returned, out, err = self.fork_server.run_gpu(words[1:], env, cwd, COMMAND_S, **self.fork_entry)
        else:
            process = self.spawn(*words, **options, **({} if input is None else {"stdin": subprocess.PIPE}))
            out, err = process.communicate(input, timeout=COMMAND_S)
            returned = process.returncode
        result = subprocess.CompletedProcess(words, returned, os.fsdecode(out), os.fsdecode(err))
        assert "Traceback" not in result.stderr, result.stderr
        assert code is None or result.returncode == code, result
        return result

    def _can_fork(self, words, env=None, cwd=None, **streams):
        """Return whether a fork of the server would do just the same as a new `gpu` process."""
        if words[0] != "gpu" or "--export" in words or streams:  # --export looks at the command's parent
            return False
        if not self.fork_server or self.fork_entry is None:
            return False
        changed = self.env | (env or {})
        is_usual = changed.get("LANG") == "C.UTF-8" and not any(map(READ_AT_START.match, changed))
        return is_usual and "PATH" not in (env or {})

    def gpu(self, *words, **options):
        return self.run("gpu", *words, **options)

    def json(self, *words, **options):
        return json.loads(self.gpu(*words, "--json", **options).stdout)

    def status(self):
        return self.json("status")

    def node(self, name):
        return next(node for node in self.status()["nodes"] if node["name"] == name)

    def states(self, name):
        return [gpu["state"] for gpu in self.node(name)["gpus"]]

    def lease(self, lease_id):
        return self.json("show", lease_id)

    def detach(self, verb, *words, **options):
        return self.gpu(verb, "-d", *words, **options).stdout.strip()

    def hold(self, *flags):
        """Submit a job that runs until `finish` is called, and return its lease id."""
        return self.detach("run", *flags, "--", *UNTIL_DONE)

    def finish(self):
        (self.project / "done").touch()

    def written(self, name):
        """Wait until a job has written this file in the project, and return its text."""
        path = self.project / name
        return eventually(lambda: path.exists() and path.read_text().strip(), lambda: f"{name} being written")

    def state_of(self, lease_id):
        return self.lease(lease_id)["state"]

    def reaches(self, lease_id, state):
        eventually(lambda: self.state_of(lease_id) == state, lambda: self.lease(lease_id))
        return self.lease(lease_id)

    def node_reaches(self, name, state):
        return eventually(lambda: (it := self.node(name))["state"] == state and it, lambda: self.node(name))

    def gpus_reach(self, name, states):
        eventually(lambda: self.states(name) == states, lambda: self.node(name))

    def terminal(self, env=None, shell="bash", **options):
        return Terminal(self.root, self.env | (env or {}), self.project, " ".join([*self.entry, shell]), **options)
