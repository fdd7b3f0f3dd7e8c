import itertools
import re
import subprocess

import pytest

from gpucoord.demo.sshd import can_give_terminals
from tests.support.waiting import eventually

needs_ssh_terminals = pytest.mark.skipif(
    not can_give_terminals(), reason="only root's sshd can open terminals on this /dev/pts"
)
_numbers = itertools.count()


class Terminal:
    """A person's terminal: bash in a tmux server of the test's own."""

    def __init__(self, root, env, cwd, shell="bash", columns=80, rows=50):
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", str(root / f"terminal-{next(_numbers)}")]
        self._env = env
        size = ["-x", str(columns), "-y", str(rows)]
        self.tmux("new-session", "-d", *size, "-c", str(cwd), f"exec env -u TMUX -u TMUX_PANE {shell}")
        eventually(lambda: self.screen().strip())

    def tmux(self, *words):
        return subprocess.run([*self._tmux, *words], env=self._env, capture_output=True, check=True).stdout.decode()

    def type(self, line):
        self.tmux("send-keys", "-l", line, ";", "send-keys", "Enter")

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def screen(self, *flags):
        return re.sub(r" +\n", "\n", self.tmux("capture-pane", "-p", "-J", "-S", "-", *flags))

    def shows(self, text):
        return eventually(lambda: text in (screen := self.screen()) and screen, self.screen)

    def last_line(self):
        return self.screen().rstrip().rpartition("\n")[2]

    def wait_for_prompt(self):
        eventually(lambda: self.last_line().endswith(("$", "#")), self.screen)

    def close(self):
        self.tmux("kill-server")
