"""The demo's laptop: a machine that is not a node, with a small project that no node can see."""

import shlex
import shutil
import subprocess

from gpucoord.demo import driver
from gpucoord.demo.lab import Lab, kept_from_outside
from gpucoord.demo.own_disks import move_onto_own_disks

HOSTNAME = "gpucoord-demo-laptop"  # It must differ from this machine's name, which may well be "laptop".
TRAIN = '''\
"""Pretends to train for the seconds given (default 3), and writes result.txt."""

import os
import sys

from simulated_gpu import train

LEARNING_RATE = 0.1

if "GPU_LEASE_ID" not in os.environ:
    sys.exit("train.py: there is no GPU here. Try `gpu run -- python train.py`")
if exit_code := train(sys.argv[1:] or ["3"]):
    sys.exit(exit_code)
with open("result.txt", "w") as result:
    print(f"job {os.environ['GPU_LEASE_ID']} trained with learning rate {LEARNING_RATE}", file=result)
'''
GIT_CONFIG = "[user]\nname = Demo\nemail = demo@example.invalid\n[init]\ndefaultBranch = main\n"


def add_laptop(lab: Lab, greeting: str) -> None:
    """Install the command `laptop`. It opens a shell in the laptop's project, and takes bash's arguments.

    Add the nodes first, so that their homes are hidden from the laptop.
    """
    home = lab.root / "laptop" / "home"
    project = home / "my-model"
    project.mkdir(parents=True)
    # Without a cluster name of its own, the laptop would find a real coordinator that runs on this machine.
    env = lab.login_env("laptop", home) | {"GPUCOORD_CLUSTER": f"{lab.root.name}-laptop"}
    with (home / ".bashrc").open("a") as bashrc:
        bashrc.write(f'case $- in *i*) eval "$(gpu completion bash)"; echo {shlex.quote(greeting)} ;; esac\n')
    (project / "train.py").write_text(TRAIN)
    shutil.copy(driver.__file__, project / "simulated_gpu.py")
    if shutil.which("git"):
        (home / ".gitconfig").write_text(GIT_CONFIG)
        (project / ".gitignore").write_text("__pycache__/\nresult*.txt\n")
        for words in (["init"], ["add", "."], ["commit", "--message", "Train a first model"]):
            # The machine's own git settings could ask for a signature, or run hooks.
            subprocess.run(
                ["git", *words], cwd=project, env=env | {"GIT_CONFIG_NOSYSTEM": "1"}, capture_output=True, check=True
            )
    words = [
        *("env", "-i", *(f"{name}={value}" for name, value in (kept_from_outside() | env).items())),
        *move_onto_own_disks(lab, home, HOSTNAME),
        *("sh", "-c", 'cd "$0" || cd; exec bash "$@"', str(project)),
    ]
    (lab.bin / "laptop").write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    (lab.bin / "laptop").chmod(0o755)
