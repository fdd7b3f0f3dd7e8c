"""A job survives whatever happens to tmux, and whatever is in the user's tmux config."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from gpucoord.node_programs.jobs.starting import tmux
from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually, is_running

PROMPTS = ("--on", "n1", "--", "sh", "-c", "echo read$0; read word; echo got $word", "y")


def attaches(cluster, lease, **options):
    terminal = cluster.terminal(**options)
    terminal.type(f"gpu attach {lease}")
    terminal.shows("ready")
    terminal.type("it")
    terminal.shows(f"lease {lease} completed")


@pytest.mark.shared
@pytest.mark.only("n1")
def test_attach_uses_the_servers_own_program(cluster):
    lease = cluster.detach("run", *PROMPTS)
    cluster.reaches(lease, "running")
    (other := cluster.project / "conda/tmux").parent.mkdir()
    other.write_text('#!/bin/sh\necho "open terminal failed: not a terminal" >&2; exit 1\n')
    other.chmod(0o755)
    attaches(cluster, lease, shell=f"env PATH={other.parent}:{cluster.env['PATH']} sh")


@pytest.mark.only("n1")
@pytest.mark.parametrize("doomed", ["gpu", "."])
def test_a_socket_that_a_cleaner_removed_is_made_again(cluster, doomed):
    first = cluster.detach("run", *PROMPTS)
    cluster.reaches(first, "running")
    server, socket = cluster.tmux("n1", "display", "-p", "#{pid} #{socket_path}").split()

    def clean():
        Path(socket).unlink() if doomed == "gpu" else shutil.rmtree(Path(socket).parent)

    clean()
    cluster.reaches(cluster.hold("--on", "n1"), "running")
    assert cluster.tmux("n1", "display", "-p", "#{pid}").strip() == server
    clean()
    attaches(cluster, first)


def test_no_config_loses_a_job(lab):
    configs = {
        "destroys": "set-hook -g session-created 'set destroy-unattached on'",
        "kills-session": "set-hook -g session-created 'kill-session'",
        "kills-server": "set-hook -g after-new-session 'kill-server'",
        "kills-window": "set-hook -g window-linked 'kill-window'",
        "keeps-killing": "run -b 'while tmux -L gpu kill-session; sleep 0.05; do :; done'",
        "kills-at-once": "kill-server",
    }
    lab.boot(**dict.fromkeys(configs, 1))
    for node, line in configs.items():
        lab.add_to_file(node, ".tmux.conf", line)
    lab.serve()
    leases = {node: lab.hold("--on", node) for node in configs}
    for lease in leases.values():
        lab.written(f"started.{lease}")
    lab.finish()

    def states():
        return {node: lab.state_of(lease) for node, lease in leases.items()}

    eventually(lambda: set(states().values()) == {"completed"}, states)


def test_logind_killing_jobs_at_logout_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(tmux.host, "user_name", lambda uid: "somebody-who-does-not-linger")
    config = tmp_path / "logind.conf"
    config.write_text("[Login]\n#KillUserProcesses=yes\n")
    assert not tmux.ends_at_logout(str(config))
    (tmp_path / "logind.conf.d").mkdir()
    (tmp_path / "logind.conf.d/site.conf").write_text("KillUserProcesses = yes\n")
    assert tmux.ends_at_logout(str(config))


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_job_outlives_its_tmux_server(cluster):
    lease = cluster.detach("run", "--", "sh", "-c", f"{UNTIL_DONE[-1]}; echo after; exit 5")
    cluster.written(f"started.{lease}")
    server = cluster.tmux("n1", "display", "-p", "#{pid}")
    cluster.tmux("n1", "kill-server")
    eventually(lambda: not is_running(server))
    cluster.gpu("run", "--", "true")
    cluster.finish()
    cluster.gpu("wait", lease, code=5)
    assert cluster.gpu("logs", lease).stdout == "after\n"


@pytest.mark.only("n1")
def test_a_stalled_tmux_server_does_not_stall_the_job(cluster):
    lease = cluster.detach("run", "--", "sh", "-c", f"{UNTIL_DONE[-1]}; seq 500000")
    os.kill(int(cluster.tmux("n1", "display", "-p", "#{pid}")), signal.SIGSTOP)
    cluster.finish()
    cluster.gpu("wait", lease)
    assert cluster.gpu("logs", lease).stdout.count("\n") == 500000


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_huge_paste_that_the_job_never_reads_harms_nothing(cluster):
    lease = cluster.hold()
    (cluster.project / "paste").write_text("x" * 79 * 4000)
    cluster.tmux("n1", "load-buffer", "paste", ";", "paste-buffer", "-t", f"=gpu-{lease}:")
    cluster.gpu("release", lease)
    assert cluster.reaches(lease, "released")["exit_code"] == 143


@pytest.mark.parametrize("first_line", ["", "no-such-command\n"], ids=["hostile", "broken"])
def test_a_users_tmux_config_cannot_lose_a_job(lab, first_line):
    lab.boot(n1=2)
    settings = ["destroy-unattached on", "exit-unattached on", "remain-on-exit on", "base-index 1", "prefix C-a"]
    (lab.nodes["n1"].home / ".tmux.conf").write_text(first_line + "".join(f"set -g {line}\n" for line in settings))
    lab.serve()
    lease = lab.hold()
    lab.written(f"started.{lease}")
    assert lab.tmux("n1", "ls", "-F", "#S") == f"gpu-{lease}\n"
    assert first_line or lab.tmux("n1", "show", "-gv", "prefix") == "C-a\n"
    lab.finish()
    lab.gpu("wait", lease)
    eventually(lambda: lab.tmux("n1", "ls") == "")
