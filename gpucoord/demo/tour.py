"""`gpu demo`: it sets up the machines, and then types a tour of commands, or opens a shell beside a simulated team."""

import contextlib
import itertools
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from gpucoord.common.errors import GpuError
from gpucoord.demo import own_disks
from gpucoord.demo.lab import Lab
from gpucoord.demo.laptop import add_laptop
from gpucoord.demo.machine import following_their_gpus
from gpucoord.demo.sshd import can_give_terminals
from gpucoord.model.reading import GpuReading

WELCOME = """\
This is gpucoord's demo: three nodes on loopback. The coordinator, ssh and tmux
are real; the GPUs are simulated, and train.py only pretends to use them."""
SUGGESTIONS = """
You are on node01, in a folder that {sharing}. Try:

  gpu top                              the whole cluster, live
  gpu                                  every GPU and who holds it
  gpu run -g 2 -- python train.py      a job; Ctrl-C interrupts it
  gpu run -d -g 4 -- python train.py   a background job; start three to see a queue
  gpu reserve -t 2h                    a shell on a GPU; `gpu release` ends it
  gpu --help
{travel}
`exit` ends the demo and removes all of it.
"""
TRAVEL_SUGGESTIONS = """
node03 and your laptop have their own disks, so a project has to travel:

  gpu run --on node03 -- python train.py 3   send this folder to node03
  laptop                                     a shell on the laptop: get a result
                                             back, and edit while a job waits
"""
TEAM_SUGGESTIONS = """\
A simulated team is at work too: every two minutes a queue builds up, and clears.
It has two months of history:

  gpu report                       who used the GPUs, the waits and the cost
  gpu report --html report.html    the same as one page, for your browser
"""
LAPTOP_SUGGESTIONS = """
You are on a laptop that has joined the team. No node can see this project.
A run sends it to a node, and brings the result back:

  gpu run -- python train.py
  cat result.txt

A job that waits runs the code that you submitted, whatever you edit later:

  gpu run -d --on node03 -- python train.py 30    take node03's only free GPU
  gpu run -d --on node03 -- python train.py       this job has to wait
  sed -i 's/= 0.1/= 0.5/' train.py                change the learning rate
  gpu wait ID; gpu fetch ID; cat result.txt       the second job still used 0.1

`exit` takes you back to node01.
"""
NO_OWN_DISKS = """
This machine does not let the demo use Linux namespaces, so there is no laptop,
and node03 has no disks of its own."""
# In a command, {3} is the id of the tour's third lease.
TOUR = [
    ("Somebody started work on node03 by hand. It is seen, and left alone.", "gpu status"),
    ("A job gets free GPUs, and this directory and environment.", "gpu run -g 2 -- python train.py 2"),
    ("Fill both large nodes.", "gpu run -d -g 4 -t 8h --note 'long run' -- python train.py 600"),
    ("", "gpu reserve -d -g 3 -t 2h"),
    ("Now a request for four has to wait.", "gpu run -d -g 4 --name next -- python train.py 1"),
    ("", "gpu status"),
    ("When four GPUs are free, the request starts by itself.", "gpu release {3}"),
    ("", "gpu wait {4}"),
    ("", "gpu logs {4}"),
    ("", "gpu release -y --all"),
    ("", "gpu history -n 4"),
]
REPORT_TOUR = [
    ("A simulated team has used these nodes for two months.", "gpu report"),
    ("The same as one page with charts, to send to whoever pays for the GPUs.", "gpu report --html report.html"),
]
LAPTOP_TOUR = [
    ("No node can see the laptop's project. It travels, and the result comes back.", "gpu run -- python train.py 1"),
    ("", "cat result.txt"),
    ("node03 has its own disks. Take its free GPU, so that the next job waits.", "gpu reserve -d --on node03"),
    ("", "gpu run -d --on node03 -- python train.py 1"),
    ("Edit the code while the job waits.", "sed -i 's/= 0.1/= 0.5/' train.py && grep ^LEARNING_RATE train.py"),
    ("The job runs the code as it was submitted.", "gpu release {6} && gpu wait {7}"),
    ("", "gpu fetch {7} && cat result.txt"),
]
WAVE_S = 120
# Each row has the seconds into the wave, the person, and what that person types after `gpu`.
WAVE = [
    (0, "bob", "run -d -g 2 -t 2m --name finetune --note 'due on Friday' -- python train.py 85"),
    (2, "kim", "reserve -d -t 70s --note 'debugging the data loader'"),
    (10, "kim", "run -d -g 2 -t 1m --name pretrain -- python train.py 50"),
    (14, "joe", "run -d -g 3 -t 50s --name evaluate -- python train.py 40"),
    (18, "joe", "run -d --anywhere --preemptible --name search -- python train.py 30"),
    (22, "bob", "run -d -g 4 -t 30s --name ablation -- python train.py 20"),
    (26, "kim", "run -d -g 2 -t 25s --name probe -- python train.py 15"),
    (30, "joe", "run -d --anywhere -t 20s --name plots -- sh -c 'python train.py 8; exit 1'"),
]


def play(interactive: bool, with_team: bool) -> None:
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(1))  # a closed terminal must still clean up
    print(WELCOME, flush=True)
    with Lab() as lab, following_their_gpus(lambda: {node.driver: node.machine for node in [*lab.nodes.values()]}):
        has_laptop, past_leases = set_up(lab, with_history=with_team)
        ids = range(past_leases, past_leases + 10)
        if interactive:
            with simulated_team(lab) if with_team else contextlib.nullcontext():
                _open_shell(lab, with_team, has_laptop)
        else:
            for remark, command in [*TOUR, *(REPORT_TOUR if with_team else ())]:
                _type(lab, command.format(*ids), remark)
            for remark, command in LAPTOP_TOUR if has_laptop else ():
                _type(lab, command.format(*ids), remark, on_laptop=True)
    print("\nThe demo is over, and nothing of it is left.")


class SetUp(NamedTuple):
    has_laptop: bool  # If there is none, node03 shares the project too.
    past_leases: int


def set_up(lab: Lab, with_history: bool = False) -> SetUp:
    lab.add_node("node01", 4)
    lab.add_node("node02", 4)
    lab.add_node("node03", 2, "NVIDIA GeForce RTX 4090", 24564)
    with ThreadPoolExecutor() as meanwhile:  # Starting the machines is mostly waiting for other programs.
        past_leases = meanwhile.submit(_write_history, lab) if with_history else None
        has_laptop = _start_machines(lab)
    done = SetUp(has_laptop, past_leases.result() if past_leases else 0)
    _type(lab, "gpu init node01 node02 node03")
    if has_laptop:
        _type(lab, "gpu join -y node01", shown=False, on_laptop=True)
    return done


def _start_machines(lab: Lab) -> bool:
    """Return whether there is a laptop."""
    node03 = lab.nodes["node03"]
    for node in lab.nodes.values():
        (node.driver / "lively").touch()
    shutil.copy(lab.project / "train.py", node03.home)
    if has_laptop := own_disks.are_possible(lab):
        node03.sshd.launcher = own_disks.move_onto_own_disks(lab, node03.home)
        add_laptop(lab, LAPTOP_SUGGESTIONS)
    else:
        print(NO_OWN_DISKS, flush=True)
    lab.start()
    _type(lab, f"ssh node03 'nohup python {node03.home}/train.py 86400 >/dev/null 2>&1 &'", shown=False)
    return has_laptop


def _write_history(lab: Lab) -> int:
    from gpucoord.demo import history  # This loads the scheduler and SQLite, while the machines start.

    home = lab.nodes["node01"].home
    config, ledger = home / ".config/gpucoord/config.toml", home / ".local/state/gpucoord/ledger.db"
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(f'{history.CONFIG}\n[coordinator]\nledger = "{ledger}"\n')
    nodes = {
        name: [GpuReading(index, uuid, node.model) for index, uuid in enumerate(node.uuids)]
        for name, node in lab.nodes.items()
    }
    return history.write_history(ledger, nodes, time.time())


def _type(lab: Lab, command: str, remark: str = "", shown: bool = True, on_laptop: bool = False) -> None:
    if shown:
        prompt = "laptop$" if on_laptop else "$"
        print("\n" + (f"# {remark}\n" if remark else "") + f"{prompt} {command}", flush=True)
    result = subprocess.run(
        [lab.bin / "laptop" if on_laptop else "/bin/sh", "-c", command],
        env=lab.user_env("node01"),
        cwd=lab.project,
        stdin=subprocess.DEVNULL,
        stdout=None if shown else subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode:
        print(result.stdout or "", end="", flush=True)
        raise GpuError(f"the demo stopped, because `{command}` exited with {result.returncode}")


def _open_shell(lab: Lab, with_team: bool, has_laptop: bool) -> None:
    sharing = "node02 shares with it" if has_laptop else "all three nodes share"
    print(SUGGESTIONS.format(sharing=sharing, travel=TRAVEL_SUGGESTIONS if has_laptop else ""), flush=True)
    if with_team:
        print(TEAM_SUGGESTIONS, flush=True)
    if not can_give_terminals():
        print("On this machine the demo's sshd cannot open terminals, so reserve `--on node01`.\n", flush=True)
    with (lab.nodes["node01"].home / ".bashrc").open("a") as bashrc:
        bashrc.write('case $- in *i*) eval "$(gpu completion bash)" ;; esac\n')
    subprocess.run(["bash", "-i"], env=lab.user_env("node01"), cwd=lab.project)


@contextlib.contextmanager
def simulated_team(lab: Lab) -> Iterator[None]:
    """Let simulated people use the real `gpu` in waves, so that a queue builds up and clears."""
    is_over = threading.Event()
    team = threading.Thread(target=_work_in_waves, args=(lab, is_over))
    team.start()
    try:
        yield
    finally:
        is_over.set()
        team.join()


def _work_in_waves(lab: Lab, is_over: threading.Event) -> None:
    for began in itertools.count(time.monotonic(), WAVE_S):
        for at, person, line in WAVE:
            if is_over.wait(began + at - time.monotonic()):
                return
            verb, *words = shlex.split(line)
            subprocess.run(
                [lab.bin / "gpu", verb, "--wait", "2m", *words],  # so that nothing piles up behind the user
                env=lab.user_env("node01") | {"GPU_USER": person},
                cwd=lab.project,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                start_new_session=True,
            )
