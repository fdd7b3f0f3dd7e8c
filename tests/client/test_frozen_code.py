"""A job runs the code that was submitted, with the data of the moment, and its results land in the real directory."""

import os
import time
from pathlib import Path

import pytest

from gpucoord.node_programs.jobs import preflight
from tests.support.projects import commit, git, write
from tests.support.waiting import eventually

MAIN = """
import os, lib
print(lib.LR, open("../config.yaml").read(), open("../data/set").read())
os.makedirs("out", exist_ok=True)
open(f"out/{lib.LR}", "w").close()
"""


@pytest.fixture
def repo(lab):
    """The one GPU is busy until `finish`."""
    lab.boot(n1=1).serve().hold()
    files = {"exp/main.py": MAIN, "lib.py": "LR = 1", "config.yaml": "a", "pyproject.toml": "", "data/set": "data"}
    lab.commit = commit(
        lab.project, files | {"stage.csv": "old", "docs/a.md": "", ".gitignore": "data/\n__pycache__/\nstarted.*\ndone"}
    )
    return lab


def output(lab, lease):
    result = lab.gpu("logs", lease, "-f")
    assert "its results" not in result.stdout + result.stderr
    return result.stdout


def test_each_waiting_job_runs_its_own_code_and_the_last_runs_in_place(repo):
    there = {"cwd": repo.project / "exp", "env": {"PYTHONPATH": str(repo.project)}}
    first = repo.detach("run", "--", "python", str(repo.project / "exp/main.py"), **there)
    write(repo.project, {"lib.py": "LR = 2", "config.yaml": "b"})
    second = repo.detach("run", "--", "python", "main.py", **there)
    (repo.project / "exp/main.py").unlink()
    write(repo.project, {"data/set": "more"})
    last = repo.detach("run", "pwd")
    repo.finish()
    assert [output(repo, each) for each in (first, second, last)] == ["1 a more\n", "2 b more\n", f"{repo.project}\n"]
    assert sorted(path.name for path in (repo.project / "exp/out").iterdir()) == ["1", "2"]
    assert not (repo.project / ".gpu").exists()
    assert "because config.yaml, exp/main.py, lib.py had changed" in " ".join(repo.gpu("show", first).stdout.split())


def test_code_or_a_command_that_searches_the_project_finds_a_large_data_folder(repo):
    write(repo.project, {f"data/images/{number}.jpg": "" for number in range(3499)})
    write(repo.project, {"data/cloned/.git/HEAD": "", "data/cloned/last.jpg": "", "data/env/pyvenv.cfg": ""})
    finds = repo.detach("run", "--snapshot", "sh", "-c", "find . -name '*.jpg' | wc -l")
    count = "import os; print(sum(name.endswith('.jpg') for _, _, names in os.walk('.') for name in names))"
    write(repo.project, {"count.py": count})
    lease = repo.detach("run", "--snapshot", "python", "count.py")
    repo.finish()
    assert [output(repo, each) for each in (finds, lease)] == ["3500\n"] * 2
    assert len(os.listdir(repo.project / "data/images")) == 3499


def test_a_change_of_branch_changes_neither_the_commit_nor_the_tracked_files(repo):
    lease = repo.detach(
        "run", "sh", "-c", "git rev-parse HEAD; git branch --show-current; git status -s; cat stage.csv"
    )
    git(repo.project, "checkout", "-q", "-b", "other")
    (repo.project / "lib.py").unlink()
    moved = commit(repo.project, {"stage.csv": "of the other branch"})
    repo.finish()
    assert output(repo, lease) == f"{repo.commit}\nmain\nold"
    assert (git(repo.project, "rev-parse", "HEAD"), git(repo.project, "status", "-s")) == (moved, "")


def test_a_job_sees_what_its_predecessor_wrote_in_tracked_files_but_not_its_owners_edits(repo):
    commit(repo.project, {"best.yaml": "none"})
    tunes = "touch began; until [ -e go ]; do sleep 0.15; done; printf new > stage.csv; printf tuned > best.yaml"
    first = repo.detach("run", "sh", "-c", tunes)
    second = repo.detach("run", "--after", first, "cat", "stage.csv", "best.yaml", "config.yaml", "lib.py")
    repo.finish()
    eventually((repo.project / "began").exists)
    write(repo.project, {"config.yaml": "edited", "lib.py": "edited", "go": ""})
    assert output(repo, second) == "newtunedaLR = 1"


def test_later_members_and_restarts_keep_the_code_and_find_earlier_results(repo):
    edits = 'cat lib.py; echo "$GPU_ARRAY_INDEX" >> seen; echo "LR = 9" > "$(printenv REAL | tr : /)/lib.py"'
    sweep = repo.detach("run", "--array", "0-2", "sh", "-c", edits, env={"REAL": str(repo.project).replace("/", ":")})
    crashes_once = "cat lib.py; [ -e checkpoint ] || { touch checkpoint; exit 1; }"
    restarted = repo.detach("run", "--restart", "--after", sweep, "sh", "-c", crashes_once)
    repo.finish()
    repo.gpu("wait", restarted)
    assert [output(repo, f"{sweep}.{n}") for n in range(3)] == ["LR = 1"] * 3
    assert output(repo, restarted) == "LR = 1LR = 1"
    assert (repo.project / "seen").read_text() == "0\n1\n2\n"


def test_a_snapshot_is_a_copy_from_the_start_and_its_results_are_not_left_there(repo):
    repo.finish()
    waits = "mkdir out; echo 1 > out/loss; until [ -e go ]; do sleep 0.15; done; cat lib.py; pwd > out/where"
    lease = repo.detach("run", "--snapshot", "sh", "-c", waits)
    assert repo.written("out/loss") == "1"
    copy = Path(repo.lease(lease)["snapshot"])
    assert ".gpu" not in git(repo.project, "status", "-s")
    write(repo.project, {"lib.py": "LR = 2", "go": ""})
    assert output(repo, lease) == "LR = 1"
    assert (repo.written("out/where"), copy.exists()) == (str(copy), False)


def test_a_live_job_runs_the_edit_and_only_its_owner_learns_which_file(repo):
    lease, submitted = repo.detach("run", "--live", "--name", "job", "cat", "lib.py"), time.time()
    eventually(lambda: time.time() - submitted > preflight.AT_ONCE_S)
    ran = commit(repo.project, {"lib.py": "LR = 2"})
    repo.finish()
    assert (output(repo, lease), repo.lease(lease)["code"]["commit"]) == ("LR = 2", ran)
    assert "between submission and start: lib.py" in repo.gpu("show", lease).stdout
    assert "lib.py" not in repo.gpu("show", lease, "--json", env={"GPU_USER": "kim"}).stdout


def test_a_directory_without_git_is_frozen_too_and_so_are_many_submissions_at_once(lab):
    lab.boot(n1=1).serve().hold()
    write(lab.project, {"my run": "#!/bin/sh\ncat pkg/lib.py ../beside", "pkg/lib.py": "old ", "../beside": "data"})
    racers = [lab.spawn("gpu", "run", "-d", "./my run") for _ in range(6)]
    leases = [racer.communicate()[0].decode().strip() for racer in racers]
    write(lab.project, {"my run": "#!/bin/false", "pkg/lib.py": "new "})
    lab.finish()
    assert [output(lab, lease) for lease in leases] == ["old data"] * 6


def test_only_the_owner_learns_what_a_job_ran_and_the_ledger_never_does(repo):
    write(repo.project, {"lib.py": "LR = 7\n", "new.py": "fresh\n"})
    lease = repo.detach("run", "--snapshot", "echo", "private word", cwd=repo.project / "exp")
    facts = {
        "command": ["echo", "private word"],
        "directory": str(repo.project / "exp"),
        "code": {"commit": repo.commit, "branch": "main", "dirty": True},
    }
    assert repo.lease(lease).items() >= facts.items()
    diff = repo.gpu("show", lease, "--diff").stdout
    assert ("+LR = 7" in diff, "+fresh" in diff) == (True, True)
    commit(repo.project)
    repo.finish()
    repo.gpu("wait", lease)
    assert repo.gpu("show", lease, "--diff").stdout == diff
    assert repo.json("history", "--commands")[0].items() >= facts.items()
    assert f"{repo.commit[:8]}-dirty  exp" in repo.gpu("history", "--commands").stdout
    assert "echo 'private word'" in repo.gpu("history", "--commands", "--csv").stdout
    kim = {"env": {"GPU_USER": "kim"}}
    seen = [repo.gpu(*words, "--json", **kim).stdout.encode() for words in (("show", lease), ("history", "--commands"))]
    assert "only a job's owner" in repo.gpu("show", lease, "--diff", code=2, **kim).stderr
    for text in (*seen, *(path.read_bytes() for path in repo.ledger_path.parent.glob("ledger-*"))):
        assert not any(word.encode() in text for word in ("private word", repo.commit, str(repo.project), "LR = 7"))


def test_a_retry_takes_the_code_of_its_moment_unless_it_is_a_snapshot(repo):
    plain, snapshot = (repo.detach("run", *flags, "cat", "lib.py") for flags in ((), ("--snapshot",)))
    repo.gpu("release", plain, snapshot)
    write(repo.project, {"lib.py": "LR = 2"})
    retries = [repo.gpu("retry", lease).stdout.strip() for lease in (plain, snapshot)]
    write(repo.project, {"lib.py": "LR = 3"})
    repo.finish()
    assert [output(repo, lease) for lease in retries] == ["LR = 2", "LR = 1"]
    repo.gpu("wait", *retries)
    assert output(repo, repo.gpu("retry", retries[0], "--snapshot").stdout.strip()) == "LR = 2"


def test_in_a_copy_a_submodule_has_its_own_commit_and_the_log_names_a_file_that_was_kept_beside_mine(repo, tmp_path):
    inner = commit(tmp_path / "sub", {"inner.py": ""})
    git(repo.project, "submodule", "add", "-q", str(tmp_path / "sub"), "sub")
    commit(repo.project)
    lease = repo.detach("run", "sh", "-c", "git -C sub rev-parse HEAD; echo tuned > config.yaml")
    commit(repo.project / "sub", {"inner.py": "later"})
    write(repo.project, {"config.yaml": "mine"})
    repo.finish()
    log = repo.gpu("logs", "-f", lease)
    assert log.stdout.startswith(inner)
    assert "so the job's is config.gpu-2.yaml" in log.stdout + log.stderr
    assert [repo.written(name) for name in ("config.yaml", "config.gpu-2.yaml")] == ["mine", "tuned"]


def test_clean_removes_the_code_of_ended_jobs_and_not_that_of_a_waiting_one(repo):
    repo.gpu("release", repo.detach("run", "true"))  # The files that never change are stored together with this one.
    write(repo.project, {"lib.py": "LR = 'ended'"})
    repo.gpu("release", repo.detach("run", "true"))
    write(repo.project, {"lib.py": "LR = 'waits'"})
    lease = repo.detach("run", "cat", "lib.py")
    write(repo.project, {"lib.py": "LR = 'edit'"})
    kept = repo.state_dir("n1") / "code"
    for path in kept.rglob("*"):
        os.utime(path, (1, 1))
    repo.gpu("clean", "--older", "1s")
    assert not any(b"'ended'" in path.read_bytes() for path in kept.rglob("*") if path.is_file())
    repo.finish()
    assert output(repo, lease) == "LR = 'waits'"
