"""What it costs to keep a job's code as it was submitted, and to send it to a node, beside rsync."""

import os
import statistics
import sys
import time
from itertools import count

from scripts.measuring import BIN, make_repository, report, running_lab
from tests.support.projects import write

ROUNDS = 21
FROZEN_FILES, SENT_FILES = 500, 5000
AS_LAPTOP = ["unshare", "--uts", "sh", "-c", 'hostname laptop && exec "$@"', "-"]
GPU = str(BIN / "gpu")


def milliseconds(lab, commands, before=lambda: None, after=lambda result: None):
    """Run each command in its directory, in turns. Return the time of each one's first run, and its median."""
    times = {name: [] for name in commands}
    for _ in range(ROUNDS):
        for name, (words, directory) in commands.items():
            before()
            began = time.perf_counter()
            result = lab.run(*words, cwd=directory)
            times[name].append((time.perf_counter() - began) * 1000)
            after(result)
    return {name: each[0] for name, each in times.items()}, {name: statistics.median(times[name]) for name in times}


def measure_freezing():
    with running_lab(1) as lab:
        make_repository(lab.project, FROZEN_FILES)
        (lab.root / "empty").mkdir()
        submit = [GPU, "run", "-d"]
        commands = {
            "frozen": ([*submit, "true"], lab.project),
            "bare": ([*submit, "--live", "true"], lab.root / "empty"),
        }
        holder = lab.detach("run", "-g", "8", "sleep", "600", cwd=lab.root / "empty")
        first, waits = milliseconds(lab, commands, after=lambda result: lab.gpu("release", result.stdout.strip()))
        lab.gpu("release", holder)
        _, starts = milliseconds(lab, commands, after=lambda result: lab.gpu("wait", result.stdout.strip()))
    print(f"gpu run -d in a clean repository of {FROZEN_FILES} files, and with --live in an empty directory:")
    print(
        f"  a job that waits {waits['frozen']:.0f} and {waits['bare']:.0f} ms; the first time {first['frozen']:.0f} ms"
    )
    print(f"  a job that starts at once {starts['frozen']:.0f} and {starts['bare']:.0f} ms")
    return [
        ("freezing adds, ms, to a job that waits", waits["frozen"] - waits["bare"], 30),
        ("freezing adds, ms, to a job that starts at once", starts["frozen"] - starts["bare"], 30),
    ]


def measure_travel():
    with running_lab(1, own_disks=True) as lab:
        make_repository(lab.project, SENT_FILES)
        lab.entry, edits = AS_LAPTOP, count()
        kept_open = f"ssh -o ControlMaster=auto -o ControlPersist=60 -o ControlPath={lab.root}/rsync-login"
        rsync = ["rsync", "-a", "--exclude=.git", "./"]
        commands = {
            "sent": ([GPU, "run", "true"], lab.project),
            "there": ([GPU, "run", "--chdir", "/nowhere/..", "true"], lab.project),
            "rsync": ([*rsync, f"node1:{lab.root}/by-rsync"], lab.project),
            "open": ([*rsync, "-e", kept_open, f"node1:{lab.root}/by-open-rsync"], lab.project),
        }
        first, ms = milliseconds(lab, commands, lambda: write(lab.project, {"pkg0/module0.py": "1" * next(edits)}))
        if lab.gpu("run", "cat", "pkg0/module0.py").stdout != (lab.project / "pkg0/module0.py").read_text():
            sys.exit("the edit did not arrive, so these figures would mean nothing")
    added = ms["sent"] - ms["there"]
    print(f"a foreground gpu run from a laptop, with {SENT_FILES} files and one edit: {ms['sent']:.0f} ms")
    print(f"  with --chdir, so that nothing travels, {ms['there']:.0f} ms; the first time {first['sent']:.0f} ms")
    print(f"  rsync -a {ms['rsync']:.0f} ms; the first time {first['rsync']:.0f} ms")
    print(f"  rsync -a over a login that is kept open, as gpucoord's is, {ms['open']:.0f} ms")
    return [("time that travelling adds / rsync -a", added / ms["rsync"], 1.5)]


def main():
    print(f"{os.cpu_count()} cores; Python {sys.version.split()[0]}; medians of {ROUNDS}")
    rows = [*measure_freezing(), *measure_travel()]
    print()
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
