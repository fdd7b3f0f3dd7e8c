"""The product as it is handed over: its wheel, its demo, its start-up and its docs."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from gpucoord.cli import verbs
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[1]


def leftovers(lab_root):
    marker = f"GPUCOORD_LAB={lab_root}"
    listing = subprocess.run(["ps", "-eww", "-o", "args", "e"], capture_output=True, text=True, errors="replace").stdout
    return [line for line in listing.splitlines() if marker in line or f"{lab_root}/" in line]


def test_the_wheel_plays_the_demo_outside_the_checkout_and_leaves_nothing(sshd, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True, capture_output=True
    )
    venv.create(tmp_path / "env")
    install = ["install", "--quiet", "--no-deps", "--no-index", *tmp_path.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python", *install], check=True)
    # The dependencies come from here, so that the test needs no network. The checkout does not.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert (packages / "gpucoord/tui/top.tcss").exists() and (packages / "gpucoord.pth").exists()
    home = tmp_path / "home"
    home.mkdir()

    env = {"PATH": os.environ["PATH"], "HOME": str(home), "TMUX_TMPDIR": str(home), "LANG": "C.UTF-8"}
    demo = subprocess.run([tmp_path / "env/bin/gpu", "demo"], cwd=home, env=env, capture_output=True, text=True)

    assert (demo.returncode, demo.stderr) == (0, ""), demo.stdout
    for text in ("simulated", "unleased", "Waiting", "training on node02", "completed", ".whl && ", "gpu join "):
        assert text in demo.stdout
    lab_root = re.search(r"/tmp/gpulab-\w+", demo.stdout)[0]
    assert (os.path.exists(lab_root), leftovers(lab_root), list(home.iterdir())) == (False, [], [])


def test_on_a_terminal_the_demo_is_a_shell_and_cleans_up_if_that_is_closed(lab):
    lab.boot(n1=1)
    (lab.bin / "ssh").unlink()
    terminal = lab.terminal()
    terminal.type("gpu demo")
    terminal.shows("[demo] node01")
    terminal.type("gpu top --filter user:bob")
    terminal.shows("finetune")
    terminal.press("q")
    terminal.wait_for_prompt()
    terminal.type("gpu run -g 2 -- python train.py 600")
    lab_root = re.search(r"/tmp/gpulab-\w+", terminal.shows("step 1/600"))[0]
    assert leftovers(lab_root)
    terminal.close()
    eventually(lambda: not os.path.exists(lab_root) and not leftovers(lab_root), lambda: leftovers(lab_root))


def test_everyday_commands_import_nothing_heavy(cluster):
    for line in ("status", "run -d true", "wait 1", "logs 1", "reserve -d", "extend 1h", "show", "release", "history"):
        imports = cluster.run(sys.executable, "-X", "importtime", "-m", "gpucoord", *line.split()).stderr
        imported = set(re.findall(r"\| +(\w+)", imports))
        assert "gpucoord" in imported
        assert not imported & {"asyncio", "asyncssh", "sqlite_utils", "sqlite3", "tomllib", "rich", "textual"}, line


def test_a_job_for_this_machine_is_submitted_by_one_light_process(cluster):
    source = """
import sys
from gpucoord.cli.main import main
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and print("it ran", args[0]))
sys.argv = "gpu run -d --on n1 true".split()
print(main(), sys.modules.keys() & {"pathlib", "tempfile", "typing", "dataclasses"})
"""
    assert cluster.run(sys.executable, "-c", source).stdout == "1\n0 set()\n"


def test_every_verb_has_examples_that_parse():
    for verb in verbs.VERBS:
        parser = verbs.load(verb)[1]
        examples = re.findall(rf"^  gpu {verb}\b([^#|$\n]*)(?:#.*)?$", parser.format_help(), re.MULTILINE)
        assert examples or f"gpu {verb}" in parser.epilog, verb
        for example in examples:
            parser.parse_args(shlex.split(example))


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="argparse lays out help differently from 3.13 on")
def test_the_command_reference_is_the_help():
    generated = subprocess.run([sys.executable, ROOT / "scripts/reference"], capture_output=True, text=True, check=True)
    assert generated.stdout == (ROOT / "docs/commands.md").read_text(), "run: scripts/reference > docs/commands.md"
