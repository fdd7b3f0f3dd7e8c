"""What a job does in a copy of its project happens to the real directory too, and no file is lost."""

import json
import os
import re
import shutil
import sqlite3
from pathlib import Path

import pytest

from gpucoord.node_programs.project import code_copy, mirror
from gpucoord.node_programs.project.code_copy import CodeCopy, add_folders, finish_abandoned
from tests.support.projects import texts, write
from tests.support.waiting import eventually

REAL = {"train.py": "new", "settings.yaml": "old", "log.txt": "one", "data/set": "data"}


class Running:
    def __init__(self, real, is_searched=False):
        self.real, self.copy = real, CodeCopy(str(real), "name")
        frozen = {"train.py": "old", "settings.yaml": "old", "gone/model.py": "old"}

        def fill(folder):
            write(Path(folder), frozen)
            add_folders(folder, str(real), (), is_searched)

        self.copy.enter("12", fill, ["train.py", "gone/model.py"], ["hidden.py"])
        self.here = Path(self.copy.root)

    def sync(self):
        self.copy.sync("12")

    def end(self):
        assert self.copy.leave("12")[1] == []
        assert not (self.real / ".gpu").exists()
        return texts(self.real)


@pytest.fixture
def real(tmp_path):
    write(tmp_path / "work/project", REAL)
    for path in (tmp_path / "work/project").iterdir():
        os.utime(path, (1, 1))
    return tmp_path / "work/project"


@pytest.fixture
def job(real):
    return Running(real)


def test_a_job_that_does_nothing_changes_nothing(job):
    assert [(job.here / name).read_text() for name in ("train.py", "log.txt", "data/set")] == ["old", "one", "data"]
    assert job.end() == REAL
    assert not (job.real / "gone").exists()


def test_results_arrive_while_the_job_runs_and_old_checkpoints_go(job):
    write(job.here, {"out/step-1/model": "1", "../beside/x": "x"})
    job.sync()
    assert (job.real / "out/step-1/model").read_text() == "1"
    assert (job.real.parent / "beside/x").read_text() == "x"
    write(job.here, {"out/tmp/model": "2"})
    job.sync()
    (job.here / "out/tmp").rename(job.here / "out/step-2")
    shutil.rmtree(job.here / "out/step-1")
    assert job.end() == REAL | {"out/step-2/model": "2"}
    assert os.listdir(job.real / "out") == ["step-2"]


def test_data_that_arrives_or_is_replaced_or_removed_reaches_the_job(job):
    write(job.real, {"STOP": "", "new": "two", "hidden.py": ""})
    (job.real / "new").rename(job.real / "log.txt")
    job.sync()
    assert ((job.here / "STOP").exists(), (job.here / "log.txt").read_text()) == (True, "two")
    assert not (job.here / "hidden.py").exists()
    (job.real / "STOP").unlink()
    job.sync()
    assert not (job.here / "STOP").exists()


@pytest.mark.parametrize("small", [0, 1000], ids=["a link to a large folder", "a small folder"])
def test_a_file_or_folder_that_the_job_moves_aside_keeps_its_content(real, small, monkeypatch):
    monkeypatch.setattr(code_copy, "SMALL_FOLDER", small)
    job = Running(real)
    assert (job.here / "data").is_symlink() == (not small)
    (job.here / "log.txt").rename(job.here / "log.old")
    (job.here / "data").rename(job.here / "data.old")
    write(job.here, {"log.txt": "two", "data/set": "fresh"})
    assert job.end() == REAL | {"log.old": "one", "log.txt": "two", "data.old/set": "data", "data/set": "fresh"}


def test_what_the_owner_changed_is_never_replaced(job):
    write(job.real, {"report.txt": "mine"})
    write(job.here, {"train.py": "the job's", "report.txt": "the job's", "settings.yaml": "tuned"})
    both = {"train.gpu-12.py": "the job's", "report.txt": "mine", "report.gpu-12.txt": "the job's"}
    assert job.end() == REAL | both | {"settings.yaml": "tuned"}


def test_a_result_that_is_still_written_comes_back_after_git_clean(job):
    write(job.here, {"loss.csv": "1"})
    job.sync()
    (job.real / "loss.csv").unlink()
    os.utime(job.here / "loss.csv", (5, 5))
    assert job.end()["loss.csv"] == "1"


def test_deleting_the_copy_deletes_no_real_file(job):
    write(job.here, {"model.pt": "weights"})
    job.sync()
    for name in ("model.pt", "log.txt", "train.py"):
        (job.here / name).unlink()
    job.sync()
    job.sync()
    assert job.end() == REAL | {"model.pt": "weights"}


def test_a_database_is_never_open_under_two_names(real):
    sqlite3.connect(real / "study.db").executescript("create table t(x)").connection.close()
    job = Running(real)
    assert (job.here / "study.db").is_symlink()
    write(job.here, {"new.db": "db", "new.db-journal": ""})
    job.sync()
    assert not list(real.glob("new.db*"))
    job.copy.leave("12")
    assert (real / "new.db").read_text() == "db"


def test_on_a_disk_without_hard_links_results_arrive_at_the_end(real, monkeypatch):
    monkeypatch.setattr(mirror, "_hard_link", lambda source, target: False)
    job = Running(real)
    write(job.here, {"log.txt": "two", "out/model": "weights"})
    job.sync()
    assert job.end() == REAL | {"log.txt": "two", "out/model": "weights"}


def test_a_result_that_cannot_be_placed_keeps_the_copy(job):
    write(job.real, {"out": "a file"})
    write(job.here, {"out/model": "weights"})
    assert job.copy.leave("12")[1]
    assert (job.here / "out/model").read_text() == "weights"


def test_the_copy_of_a_killed_supervisor_is_finished_by_the_next_job(real):
    if (child := os.fork()) == 0:
        write(Running(real).here, {"last.pt": "weights"})
        os._exit(0)
    os.waitpid(child, 0)
    finish_abandoned(str(real))
    assert texts(real) == REAL | {"last.pt": "weights"}


def test_a_search_finds_the_data_and_a_folder_can_be_emptied_for_new_results(real):
    write(real, {"out/step-1/model": "old", "env/pyvenv.cfg": ""})
    job = Running(real)
    assert [path.name for path in job.here.rglob("set")] == ["set"]
    assert (job.here / "env").is_symlink()
    shutil.rmtree(job.here / "out")
    write(job.here, {"out/new": "new"})
    job.sync()
    assert os.listdir(job.here / "out") == ["new"]
    job.end()
    assert os.listdir(real / "out") == ["new"]


def test_a_job_that_searches_gets_folders_of_any_size_and_those_cost_nothing_until_they_change(real, monkeypatch):
    monkeypatch.setattr(code_copy, "SMALL_FOLDER", 0)
    monkeypatch.setattr(mirror, "FILES_TO_REST", 2)
    folders = ("kept", "kept/inner", "added", "arrived", "thinned", "removed", "moved")
    data = {f"big/{folder}/{name}": folder for folder in folders for name in "ab"}
    write(real, data)
    newest = max(path.stat().st_ctime_ns for path in real.rglob("*"))
    eventually(lambda: (real.parent / "clock").touch() or (real.parent / "clock").stat().st_mtime_ns > newest)
    job = Running(real, is_searched=True)
    assert {str(path.relative_to(job.here)) for path in job.here.rglob("[ab]")} == data.keys()
    job.sync()
    assert not [
        path for path in json.loads(Path(job.copy.folder, "state.json").read_text())["linked"] if "big/" in path
    ]
    write(job.here, {"big/added/c": "new", "big/kept/a": "rewritten", "big/kept/inner/c": "deep"})
    write(real, {"big/arrived/c": "arrived"})
    (job.here / "big/thinned/a").unlink()
    shutil.rmtree(job.here / "big/removed")
    (job.here / "big/moved").rename(job.here / "big/there")
    job.sync()
    assert (job.here / "big/arrived/c").read_text() == "arrived"
    left = {path: text for path, text in data.items() if not re.search("thinned/a|moved", path)}
    new = {"added/c": "new", "kept/a": "rewritten", "kept/inner/c": "deep", "arrived/c": "arrived"}
    new |= {"there/a": "moved", "there/b": "moved"}
    assert job.end() == REAL | left | {f"big/{path}": text for path, text in new.items()}


@pytest.mark.parametrize(
    "text",
    [
        "os.walk(top)",
        "from os import path, walk",
        "ALL = '**/*.png'",
        "cd x && find .",
        "run(['tar', 'cf'])",
        "rm -f -r x",
    ],
)
def test_a_search_is_recognized(text):
    assert re.search(code_copy.SEARCHES_FOLDERS, text.encode())


def test_ordinary_code_is_not_taken_for_a_search():
    code = (
        b"y = x ** 2 / z\nf(**kw)\ntext.find('a')\n# We find that\nrm -f x\nos.listdir(d)\n/*****/\nls -l\ntarget = 1"
    )
    assert not re.search(code_copy.SEARCHES_FOLDERS, code)


def test_another_jobs_temporary_file_is_not_brought_back(job):
    write(job.real, {"data/ckpt.tmp": "half"})
    job.sync()
    os.utime(job.real / "data/ckpt.tmp", (5, 5))
    (job.real / "data/ckpt.tmp").unlink()
    assert job.end() == REAL
