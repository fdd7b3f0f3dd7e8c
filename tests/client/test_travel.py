"""A project goes to a node that does not share it, and the results come back."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.projects import commit, git, texts, write
from tests.support.waiting import eventually

AS_LAPTOP = ["unshare", "--uts", "sh", "-c", 'hostname laptop && exec "$@"', "-"]
UNTIL_GO = "until [ -e ~/go ]; do sleep 0.15; done"


@pytest.fixture
def laptop(lab):
    """The node n1 has an empty disk where the laptop has the project."""
    lab.add_node("n1", 2).sshd.launcher = lab.own_disk_at(lab.project)
    lab.boot(head=0).serve(nodes=["n1"])
    lab.entry, lab.home = AS_LAPTOP, lab.nodes["n1"].home
    lab.commit = commit(lab.project, {"lib.py": "LR = 1", "table.csv": "old", ".gitignore": "data/\n.env\n*.pt\n"})
    return lab


def shell(lab, script, *flags, **options):
    return lab.gpu("run", *flags, "--", "sh", "-c", script, **options)


def place(lab):
    (only,) = (lab.home / "gpu-projects").iterdir()
    return only


def test_the_working_tree_arrives_whole_and_without_what_git_ignores(laptop, tmp_path):
    commit(tmp_path / "sub", {"inner.py": "inner "})
    git(laptop.project, "submodule", "add", "-q", str(tmp_path / "sub"), "third party")
    head = commit(laptop.project, {"exp/my run": "#!/bin/sh\ncat link whole '../third party/inner.py' '../é $x\n.txt'"})
    write(laptop.project, {"lib.py": "edit ", "é $x\n.txt": "odd", "data/set": "", ".env": "", "env/pyvenv.cfg": ""})
    (laptop.project / "exp/link").symlink_to("../lib.py")
    (laptop.project / "exp/whole").symlink_to(laptop.project / "lib.py")
    result = laptop.gpu("run", "./my run", cwd=laptop.project / "exp")
    assert (result.stdout, "the project travels to n1" in result.stderr) == ("edit edit inner odd", True)
    assert not any((place(laptop) / name).exists() for name in ("data", ".env", "env"))
    asks_git = "git rev-parse HEAD; git diff --name-only; git log --format=%s"
    assert shell(laptop, asks_git).stdout == f"{head}\nlib.py\nwork\n"
    assert shell(laptop, "git -C third* rev-parse HEAD").stdout.strip() == git(tmp_path / "sub", "rev-parse", "HEAD")
    later = commit(laptop.project)
    assert (
        shell(laptop, "git rev-parse HEAD; git status -suno; ls data", "--include", "data").stdout
        == f"{later}\n M exp/whole\nset\n"
    )
    assert shell(laptop, "ls data").stdout == "set\n"


def test_the_place_lasts_and_only_changes_are_written_there(laptop):
    shell(laptop, "mkdir .venv; touch .venv/pyvenv.cfg; echo 1 > last.pt")
    assert not (laptop.project / ".venv").exists()
    before = {name: (place(laptop) / name).stat().st_ino for name in ("table.csv", "train.py")}
    (laptop.project / "lib.py").rename(laptop.project / "moved.py")
    (laptop.project / "last.pt").unlink()
    assert shell(laptop, "ls -A .venv; ls *.py *.pt").stdout == "pyvenv.cfg\nlast.pt\nmoved.py\ntrain.py\n"
    assert {name: (place(laptop) / name).stat().st_ino for name in before} == before
    assert not (laptop.project / "last.pt").exists()


def test_a_foreground_run_brings_back_what_it_made_even_if_it_failed(laptop):
    makes = "mkdir 'my out'; echo a > 'my out/a'; ln -s 'my out/a' best; echo new > table.csv; touch go; chmod +x go"
    result = shell(laptop, f"{makes}; ln -s /etc etc; truncate -s 300M big.pt; exit 3", code=3)
    assert texts(laptop.project).items() >= {"my out/a": "a\n", "best": "a\n", "table.csv": "new\n"}.items()
    assert ((laptop.project / "best").is_symlink(), os.access(laptop.project / "go", os.X_OK)) == (True, True)
    assert "brought back 4 files" in result.stderr
    assert "stayed on the node: big.pt. `gpu fetch 1`" in result.stderr
    assert not any(os.path.lexists(laptop.project / name) for name in ("etc", "big.pt", ".gpu"))


def test_jobs_with_different_code_wait_and_run_side_by_side_and_each_fetches_its_own(laptop):
    script = f"touch ~/began.$GPU_LEASE_ID; {UNTIL_GO}; cat lib.py table.csv | tee out.$GPU_LEASE_ID; ls -1 *.py"
    leases = []
    for lr in (1, 2, 3):
        write(laptop.project, {"lib.py": f"LR = {lr} "})
        leases.append(shell(laptop, script, "-d").stdout.strip())
        (laptop.project / "train.py").unlink(missing_ok=True)
    assert "has not started yet" in laptop.gpu("fetch", leases[2], code=2).stderr
    (laptop.project / "table.csv").unlink()
    leases.append(shell(laptop, "ls *.csv || true", "-d").stdout.strip())
    eventually(lambda: len(list(laptop.home.glob("began.*"))) == 2)
    (laptop.home / "go").touch()
    laptop.gpu("wait", *leases)
    logs = [laptop.gpu("logs", lease).stdout for lease in leases[:3]]
    assert logs == ["LR = 1 oldlib.py\ntrain.py\n", "LR = 2 oldlib.py\n", "LR = 3 oldlib.py\n"]
    assert "out.2" in laptop.json("fetch", leases[1])["files"]
    assert (laptop.project / "out.2").read_text() == "LR = 2 old"
    assert (laptop.project / "lib.py").read_text() == "LR = 3 "


def test_a_sweep_in_a_copy_and_a_job_in_the_place_fetch_neither_older_results_nor_each_others(laptop):
    laptop.gpu("wait", shell(laptop, "echo old > old.out; echo old > moved.out", "-d").stdout.strip())
    waits = "touch ~/began; until [ -e ~/%s ]; do sleep 0.15; done"
    script = f"{waits % 'write'}; echo beside > ~/new; mv ~/new beside.out; {UNTIL_GO}; echo late > both.out"
    beside = shell(laptop, script, "-d").stdout.strip()
    eventually((laptop.home / "began").exists)
    write(laptop.project, {"lib.py": "LR = 2"})
    member = "touch ~/write; until [ -e beside.out ]; do sleep 0.15; done; : > out.$GPU_ARRAY_INDEX > both.out"
    shell(laptop, f"{member}; mv moved.out renamed.out || true", "--array", "0-1")
    assert sorted(path.name for path in laptop.project.glob("*out*")) == ["both.out", "out.0", "out.1", "renamed.out"]
    (laptop.home / "go").touch()
    laptop.gpu("wait", beside)
    fetched = laptop.json("fetch", beside, "--to", str(laptop.root / "other"))
    assert sorted(fetched["files"]) == ["beside.out", "both.out"]


def test_fetch_works_while_the_job_runs_and_keeps_both_of_a_file_that_i_changed(laptop):
    lease = shell(laptop, f"echo 1 > loss; echo job > table.csv; {UNTIL_GO}; echo 2 >> loss", "-d").stdout.strip()
    eventually(lambda: (place(laptop) / "table.csv").read_text() == "job\n")
    write(laptop.project, {"table.csv": "mine"})
    assert laptop.json("fetch", lease, "loss")["files"] == ["loss"]
    (laptop.home / "go").touch()
    laptop.gpu("wait", lease)
    assert "table.csv here differs from the job's file" in laptop.gpu("fetch", lease).stderr
    assert texts(laptop.project).items() >= {"loss": "1\n2\n", "table.csv": "mine", "table.gpu-1.csv": "job\n"}.items()
    assert "you have all its results" in laptop.gpu("fetch", lease).stderr
    assert "no job has made a file at nothing" in laptop.gpu("fetch", lease, "nothing", code=2).stderr
    assert "For lease 77, run `gpu fetch 77`" in laptop.gpu("fetch", lease, "77", code=2).stderr
    assert "not in the job's project" in laptop.gpu("fetch", lease, "../x", code=2).stderr
    laptop.gpu("fetch", lease, "--to", str(laptop.root / "elsewhere"))
    assert texts(laptop.root / "elsewhere") == {"loss": "1\n2\n", "table.csv": "job\n"}


def test_a_result_on_the_node_outlives_a_new_file_of_the_same_name_and_reaches_the_next_job(laptop):
    first = shell(laptop, "echo result > table.csv", "-d").stdout.strip()
    assert shell(laptop, "cat table.csv", "--after", first).stdout == "result\n"
    write(laptop.project, {"table.csv": "mine"})
    result = shell(laptop, "cat table.csv table.gpu-kept.csv")
    assert (result.stdout, "that is now table.gpu-kept.csv" in result.stderr) == ("mineresult\n", True)


def test_the_nodes_own_directory_gives_its_ignored_files_and_none_of_its_code(laptop):
    old = "mkdir -p data oldpkg; echo set > data/set; echo old | tee lib.py stale.py oldpkg/a.py > w.pt"
    shell(laptop, old, "--chdir", str(laptop.project))
    result = shell(laptop, "cat lib.py data/set w.pt; ls; echo made > data/cache")
    assert result.stdout == "LR = 1set\nold\ndata\nlib.py\ntable.csv\ntrain.py\nw.pt\n"
    assert texts(laptop.project / "data") == {"cache": "made\n"}
    assert shell(laptop, "cat lib.py data/cache", "--chdir", str(laptop.project)).stdout == "old\nmade\n"


def test_the_home_is_never_sent_and_a_directory_without_git_is(laptop):
    home = Path(laptop.env["HOME"])
    write(home, {"plain/run.py": "sent"})
    laptop.nodes["n1"].sshd.launcher = laptop.own_disk_at(home)
    laptop.signal_sshd("n1", signal.SIGKILL)
    laptop.nodes["n1"].start()
    laptop.node_reaches("n1", "up")
    assert eventually(lambda: shell(laptop, "pwd", cwd=home, code=None).stdout) == f"{laptop.home}\n"
    assert not (laptop.home / "gpu-projects").exists()
    assert "never sent" in shell(laptop, "pwd", "--include", "plain", cwd=home, code=2).stderr
    assert shell(laptop, "cat run.py", cwd=home / "plain").stdout == "sent"


def test_a_project_that_is_too_large_is_refused_with_its_biggest_folders(laptop):
    write(laptop.project, {"images/a": "", "weights/w": ""})
    os.truncate(laptop.project / "images/a", 2 * 2**30)
    os.truncate(laptop.project / "weights/w", 5 * 2**20)
    assert "are images/ (2G in 1 file), weights/ (5M in 1 file)" in laptop.gpu("run", "true", code=2).stderr
    assert not (laptop.home / "gpu-projects").exists()


def test_a_cut_link_loses_nothing_in_either_direction(laptop):
    def cut_when(command, condition):
        process = laptop.spawn("gpu", *command)
        while not condition():  # `eventually` would sleep through the transfer.
            assert process.poll() is None
        laptop.signal_sshd("n1", signal.SIGKILL)
        return process

    write(laptop.project, {"a first": "small", "b large": ""})
    os.truncate(laptop.project / "b large", 300 * 2**20)
    process = cut_when(["run", "true"], lambda: list(laptop.home.glob("gpu-projects/*/.gpu/arriving-*")))
    assert process.wait() != 0
    laptop.nodes["n1"].start()
    makes = "wc -c < 'b large'; cat 'a first'; head -c 300M /dev/urandom > model.pt; cksum < model.pt > sum"
    result = eventually(lambda: (done := shell(laptop, makes, code=None)).returncode == 0 and done)
    assert result.stdout == f"{300 * 2**20}\nsmall"
    partials = laptop.project / ".gpu/fetching"
    process = cut_when(["fetch"], lambda: any(path.stat().st_size > 2**20 for path in partials.glob("[!.]*")))
    process.kill()
    process.wait()
    (partial,) = partials.glob("[!.]*")
    inode = partial.stat().st_ino
    assert not (laptop.project / "model.pt").exists()
    laptop.nodes["n1"].start()
    laptop.gpu("fetch")
    assert (laptop.project / "model.pt").stat().st_ino == inode
    assert laptop.run("sh", "-c", "cksum < model.pt").stdout == (laptop.project / "sum").read_text()


def test_from_a_node_a_job_waits_and_the_advice_lets_it_travel(lab):
    lab.add_node("n2", 1).sshd.launcher = lab.own_disk_at(lab.project)
    lab.boot(n1=1).serve().hold()
    write(lab.project, {"run.sh": "#!/bin/sh\necho $HOSTNAME $MINE | tee out"})
    assert "it would start now with --anywhere" in lab.gpu("run", "-d", "./run.sh").stderr
    assert lab.gpu("run", "--anywhere", str(lab.project / "run.sh"), env={"MINE": "x"}).stdout == "n2 x\n"
    assert lab.written("out") == "n2 x"
    assert lab.gpu("run", "--on", "n2", "./run.sh").stdout == "n2\n"
    os.truncate(lab.project / "out", 2 * 2**30)
    assert "start now" not in lab.gpu("run", "-d", "./run.sh").stderr
    assert "did not travel" in lab.gpu("fetch", "1").stderr


def test_a_retry_sends_the_fix_and_with_snapshot_runs_the_old_code(laptop):
    shell(laptop, f"cat {laptop.project}/lib.py | tee out.$GPU_LEASE_ID")
    write(laptop.project, {"lib.py": "LR = 2"})
    for flags, expected in (((), "LR = 2"), (("--snapshot",), "LR = 1")):
        lease = laptop.gpu("retry", "1", *flags).stdout.strip()
        laptop.gpu("wait", lease)
        laptop.gpu("fetch", lease)
        assert (laptop.project / f"out.{lease}").read_text() == expected
    for record in Path(laptop.env["HOME"]).glob(".local/state/gpucoord/sent/*"):
        record.unlink()
    assert f"on the machine that has {laptop.project}" in laptop.gpu("retry", "1", code=2).stderr
    assert "with --to DIR" in laptop.gpu("fetch", "1", code=2).stderr


def test_a_retry_on_a_node_with_its_own_disks_takes_the_project_along(lab):
    lab.add_node("n2", 1).sshd.launcher = lab.own_disk_at(lab.project)
    write(lab.boot(n1=1).serve().project, {"lib.py": "fixed"})
    lab.gpu("run", "sh", "-c", "cat lib.py; echo $HOSTNAME")
    assert lab.gpu("logs", "-f", lab.gpu("retry", "1", "--on", "n2").stdout.strip()).stdout == "fixedn2\n"


def test_what_i_only_fetched_does_not_go_back_over_the_newer_file_of_a_job_that_runs(laptop):
    trains = f"echo 1 > loss.csv; {UNTIL_GO}; echo 2 >> loss.csv; until [ -e ~/end ]; do sleep 0.15; done"
    lease = shell(laptop, trains, "-d").stdout.strip()
    eventually(lambda: laptop.json("fetch", lease)["files"])
    (laptop.home / "go").touch()
    eventually(lambda: (place(laptop) / "loss.csv").read_text() == "1\n2\n")
    assert shell(laptop, "cat loss*").stdout == "1\n2\n"


def test_a_second_run_replaces_the_first_ones_results_and_links_but_not_a_file_that_was_never_sent(laptop):
    write(laptop.project, {"mine.pt": "trained here"})
    for step in "12":
        shell(
            laptop,
            f"mkdir -p data/{step}; touch data/{step}/w; ln -sfn {step} data/last; echo {step} | tee a.pt mine.pt",
        )
    assert (os.readlink(laptop.project / "data/last"), (laptop.project / "a.pt").read_text()) == ("2", "2\n")
    assert (laptop.project / "mine.pt").read_text() == "trained here"


def test_a_link_out_of_the_project_is_named_and_include_sends_its_folder(laptop):
    write(laptop.root, {"common/util.py": "shared"})
    (laptop.project / "common").symlink_to("../common")
    assert "common was not sent" in shell(laptop, "test ! -L common").stderr
    assert shell(laptop, "cat common/util.py", "--include", "common").stdout == "shared"


def test_a_project_returns_to_the_node_of_its_last_job_or_says_that_it_cannot(lab):
    for name in ("n1", "n2"):
        lab.add_node(name, 1).sshd.launcher = lab.own_disk_at(lab.project)
    lab.boot(head=0).serve(nodes=["n1", "n2"]).entry = AS_LAPTOP
    for name in ("n1", "n2"):
        shell(lab, "true", "--on", name)
        assert shell(lab, "echo $HOSTNAME").stdout == f"{name}\n"
    lab.hold()
    assert "last ran on n2" in shell(lab, "true").stderr


def test_nodes_that_share_a_home_have_the_same_files_so_a_move_is_not_mentioned(lab):
    for name in ("n1", "n2"):
        node = lab.add_node(name, 1)
        node.sshd.launcher, node.env["HOME"] = lab.own_disk_at(lab.project), str(lab.nodes["n1"].home)
    lab.boot(head=0).serve(nodes=["n1", "n2"]).entry = AS_LAPTOP
    shell(lab, "touch made.pt", "--on", "n1")
    assert "last ran on" not in shell(lab, "ls made.pt", "--on", "n2").stderr


def test_chdir_to_the_home_gives_the_nodes_home_and_a_foreground_sweep_brings_back_its_results(lab):
    lab.add_node("head", 0)
    lab.add_node("n1", 2).sshd.launcher = lab.own_disk_at(lab.nodes["head"].home)
    lab.boot().serve(nodes=["n1"]).entry = AS_LAPTOP
    project = lab.nodes["head"].home / "project"
    write(project, {"train.py": ""})
    assert shell(lab, "pwd", "--chdir", "~", cwd=project).stdout == f"{lab.nodes['n1'].home}\n"
    shell(lab, "touch out.$GPU_ARRAY_INDEX", "--array", "0-2", cwd=project)
    assert sorted(os.listdir(project)) == ["out.0", "out.1", "out.2", "train.py"]


def test_a_batch_script_travels_with_its_project_and_its_output_comes_back(laptop):
    script = f"#!/bin/sh\n#SBATCH -o {laptop.project}/logs/%j.txt\ncd $SLURM_SUBMIT_DIR && cat lib.py\n"
    write(laptop.project, {"job.sh": script})
    done = laptop.gpu("sbatch", "--parsable", "--wait", "job.sh")
    job = done.stdout.strip()
    assert f"`gpu fetch {job}`" in done.stderr
    laptop.gpu("fetch", job)
    assert (laptop.project / f"logs/{job}.txt").read_text() == "LR = 1"
