"""Installing the block, as the real ssh then reads the config. Nothing here connects anywhere."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from gpucoord.client.entry import host_names, ssh_config
from gpucoord.demo.sshd import make_key
from tests.support.terminal import Terminal

# Every name leads to loopback, so that no name is looked up.
THEIRS = (
    "ServerAliveInterval 17\nHost *\n  User theirs\n  HostName 127.0.0.1\n  ProxyJump bastion\n  ControlPath /x/%C\n"
)


class Machine:
    """A home of the test's own, with an `ssh` that reads the config in it."""

    def __init__(self, root):
        self.home = root / "my home 100%"
        self.config = self.home / ".ssh/config"
        self.config.parent.mkdir(parents=True)
        self.config.write_text(THEIRS)
        (root / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F "$HOME/.ssh/config" "$@"\n')
        (root / "ssh").chmod(0o755)
        self.env = {"HOME": str(self.home), "PATH": f"{root}:{os.environ['PATH']}", "GPUCOORD_CLUSTER": root.name}

    def run(self, *words, code=0):
        result = subprocess.run(words, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert result.returncode == code, result
        return result

    def gpu(self, *flags, code=0):
        return self.run(sys.executable, "-m", "gpucoord", "ssh-config", *flags, code=code)

    def settings(self, name):
        return self.run("ssh", "-G", name).stdout

    def is_lease(self, name):
        return "--connect" in self.settings(name)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.thorough
def test_installing_changes_no_other_host_and_can_be_repeated_and_undone(machine):
    before = (
        "Compression yes\nHost gpu-2\n  Port 2202\nHost gpu-3\n  ForwardAgent yes\nHost gpu-4?\n  User cluster\n"
        + THEIRS
    )
    machine.config.write_text(before)
    others = ["gpu-2", "gpu-3", "gpu-41", "gpu-server", "gpu-01", "gpu-1.lab.example", "gpu-1-ib", "other"]
    settings = list(map(machine.settings, others))

    machine.gpu("--install", "-y")

    assert list(map(machine.settings, others)) == settings
    assert all(map(machine.is_lease, ["gpu-12", "gpu-12.3", "gpu-12-on-n2", "gpu-lease-2"]))
    ours = machine.settings("gpu-12")
    assert "user theirs" not in ours and "proxyjump" not in ours and "compression yes" in ours
    installed = machine.config.read_text()
    assert "already" in machine.gpu("--install").stderr and machine.config.read_text() == installed
    machine.gpu("--uninstall")
    assert machine.config.read_text() == before and not list(machine.home.glob(".local/state/gpucoord/ssh"))


def test_the_printed_block_works_when_it_is_pasted(machine):
    settings, block = machine.settings("other"), machine.gpu().stdout
    assert machine.config.read_text() == THEIRS and not (machine.home / ".local").exists()
    machine.config.write_text(block + THEIRS)
    assert machine.is_lease("gpu-12") and machine.settings("other") == settings


def test_a_linked_config_stays_a_link_with_its_mode_and_bytes(machine):
    real, content = machine.home / "dotfiles", b"# caf\xe9\r\n" + THEIRS.encode().rstrip()
    real.write_bytes(content)
    real.chmod(0o640)
    machine.config.unlink()
    machine.config.symlink_to(real)
    machine.gpu("--install", "-y")
    assert machine.config.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert real.read_bytes().endswith(content) and machine.is_lease("gpu-1")


def test_the_line_moves_back_above_settings_that_were_put_before_it(machine):
    machine.gpu("--install", "-y")
    machine.config.write_text("Host first\n  Port 2\n" + machine.config.read_text())
    assert not machine.is_lease("gpu-1")
    machine.gpu("--install", "-y")
    assert machine.is_lease("gpu-1") and machine.config.read_text().count("Include") == 1


def test_a_read_only_config_gets_a_fix_that_works(machine):
    machine.config.chmod(0o400)
    line = machine.gpu("--install", "-y", code=1).stderr.partition("yourself: ")[2]
    assert machine.config.read_text() == THEIRS
    machine.config.chmod(0o600)
    machine.config.write_text(line + THEIRS)
    assert machine.is_lease("gpu-1")


def test_it_asks_only_on_a_terminal(machine, tmp_path_factory):
    assert "add -y" in machine.gpu("--install", code=2).stderr
    terminal = Terminal(tmp_path_factory.mktemp("t"), machine.env, machine.home, "sh")
    try:
        terminal.type(f"{sys.executable} -m gpucoord ssh-config --install")
        terminal.shows("[y/N]")
        assert machine.config.read_text() == THEIRS
        terminal.type("y")
        terminal.shows("enters lease 12")
    finally:
        terminal.close()
    assert machine.is_lease("gpu-1")


def test_a_machine_that_is_a_node_or_known_or_in_dns_keeps_its_name(machine, monkeypatch, tmp_path):
    known = tmp_path / "known"
    known.write_text(f"gpu-1.lab {make_key(machine.home / 'key')}\n@cert-authority * {make_key(machine.home / 'ca')}\n")
    machine.run("ssh-keygen", "-H", "-f", str(known))
    machine.config.write_text(f"HostName %h.lab\nUserKnownHostsFile {known}\n")
    (machine.home / ".config/gpucoord").mkdir(parents=True)
    (machine.home / ".config/gpucoord/config.toml").write_text("[nodes.gpu-3]\n")

    def look_up(name, *_, **__):
        if name != "gpu-2.lab":
            raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)
    assert [host_names.means_lease(f"gpu-{number}") for number in (1, 2, 3, 4)] == [False, False, False, True]
    assert host_names.means_lease("gpu-lease-1")


def test_a_login_that_only_some_nodes_have_is_used_for_leases_there(machine, monkeypatch, tmp_path):
    """The stand-in for gpu says that only lease 2 is on the node with the other login."""
    (tmp_path / "gpu").write_text('#!/bin/sh\ncase "$6 $8" in "gpu-2 other" | *" ") exit 0 ;; esac; exit 1\n')
    (tmp_path / "gpu").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gpu"))
    machine.config.write_text(ssh_config.block(["other", "usual", "usual"]))
    assert "\nuser usual\n" in machine.settings("gpu-1") and "\nuser other\n" in machine.settings("gpu-2")


def test_a_missing_config_is_made_private(tmp_path):
    ssh_config.include(config := tmp_path / ".ssh/config")
    assert ssh_config.is_included(config)
    assert [path.stat().st_mode & 0o777 for path in (config.parent, config)] == [0o700, 0o600]
