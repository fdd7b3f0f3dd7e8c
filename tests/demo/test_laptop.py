"""The demo's laptop, and its node with its own disks."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpucoord.demo import tour
from gpucoord.demo.lab import Lab
from tests.support.terminal import Terminal
from tests.support.waiting import eventually
from tests.test_package import leftovers

ENV = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8"}


def skip_without_namespaces(*become):
    """Ask util-linux, so that a fault in the demo's own check cannot skip these tests."""
    as_user = ["--user", "--map-root-user"] if become or os.getuid() else []
    if subprocess.run([*become, "unshare", *as_user, "--mount", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("this machine forbids the namespaces that the demo's laptop needs")


def play_tour(*launcher, flags=()):
    command = [*launcher, sys.executable, "-m", "gpucoord", "demo", "--tour", *flags]
    demo = subprocess.run(command, env=ENV, capture_output=True, text=True)
    assert (demo.returncode, demo.stderr) == (0, ""), demo.stdout
    lab_root = re.search(r"/tmp/gpulab-\w+", demo.stdout)[0]
    assert (os.path.exists(lab_root), leftovers(lab_root)) == (False, [])
    return demo.stdout


@pytest.fixture
def as_ordinary_user(installation):
    """The words that run a command under a new account, which has a second group as most people's accounts do."""
    name = f"gpudemo{os.urandom(3).hex()}"
    subprocess.run(["useradd", "-M", "-d", "/", "-s", "/bin/bash", "-p", "*", "-G", "users", name], check=True)
    yield ["setpriv", f"--reuid={name}", f"--regid={name}", "--init-groups"]
    eventually(lambda: not subprocess.run(["userdel", "--force", name], capture_output=True).returncode)


def test_the_tour_brings_a_result_back_and_an_edit_leaves_the_waiting_job_alone(sshd):
    skip_without_namespaces()
    output = play_tour()
    past = int(re.search(r"\$ gpu wait (\d+)", output)[1]) - 4  # The simulated team's leases come first.
    in_order = [
        "GPU-hours by project: ",
        "one more node of 4 GPUs",
        "report.html. Open it",
        "laptop$ gpu run",
        "the project travels to",
        f"job {past + 5} trained with learning rate 0.1",
        f"lease {past + 7} waits",
        "LEARNING_RATE = 0.5",
        f"job {past + 7} trained with learning rate 0.1",
    ]
    assert re.search(".*".join(map(re.escape, in_order)), output, re.DOTALL), output


def test_where_namespaces_are_forbidden_the_tour_says_so_and_plays_the_rest(installation, sshd):
    # This is what root may do in a container.
    output = play_tour("setpriv", "--bounding-set=-sys_admin", flags=["--alone"])
    assert "so there is no laptop" in output
    assert ("training on node02" in output, "laptop$" in output) == (True, False)


def test_without_git_the_laptop_has_a_plain_directory_that_no_node_sees(sshd, tmp_path, monkeypatch):
    skip_without_namespaces()
    programs = {path.name: path for folder in ("/bin", "/usr/bin") for path in Path(folder).iterdir()}
    for name in programs.keys() - {"git"}:
        (tmp_path / name).symlink_to(shutil.which(name) or programs[name])
    monkeypatch.setenv("PATH", str(tmp_path))
    with Lab() as lab:

        def output_of(*words):
            env = lab.user_env("node01")
            return subprocess.run(words, env=env, cwd=lab.project, capture_output=True, text=True).stdout

        assert tour.set_up(lab).has_laptop
        assert output_of("laptop", "-c", "ls -A") == "simulated_gpu.py\ntrain.py\n"
        files = f"find {lab.project} {lab.root}/laptop/home -type f"
        seen = {name: output_of("ssh", name, f"{files}; echo end") for name in lab.nodes}
        shared = f"{lab.project}/train.py\nend\n"
        assert seen == {"node01": shared, "node02": shared, "node03": "end\n"}
        output_of("laptop", "-c", "gpu run --on node02 -- python train.py 1")
        assert output_of("laptop", "-c", "cat result.txt") == "job 1 trained with learning rate 0.1\n"


def test_an_ordinary_user_works_from_the_laptop_and_gets_a_shell_on_node03(
    sshd, installation, as_ordinary_user, tmp_path
):
    skip_without_namespaces(*as_ordinary_user)
    demo = " ".join([*as_ordinary_user, installation, "-m", "gpucoord", "demo", "--alone"])
    terminal = Terminal(tmp_path, ENV | {"PATH": "/usr/bin:/bin"}, "/", demo)
    lab_root = re.search(r"/tmp/gpulab-\w+", terminal.shows("gpu: added"))[0]
    try:
        terminal.shows("[demo] node01")
        terminal.type("laptop")
        terminal.shows("[demo] laptop:my-model")
        terminal.type("gpu run --on node03 -- python train.py 1; cat result.txt")
        assert "group" not in terminal.shows("job 1 trained with learning rate 0.1")
        terminal.type("gpu reserve --on node03")
        terminal.shows("[demo] node03 (lease 2)")
    finally:
        terminal.close()
        eventually(lambda: not os.path.exists(lab_root) and not leftovers(lab_root), lambda: leftovers(lab_root))
