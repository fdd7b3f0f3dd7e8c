"""Versions of code are kept for as long as a job needs them, and no longer."""

import json
import os
import time
from pathlib import Path

import pytest

from gpucoord.node_programs.common import files
from gpucoord.node_programs.project import freezing, store
from gpucoord.node_programs.project.store import DAY_S, Store
from tests.support.projects import write


@pytest.fixture
def freeze(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def freeze(text, mode="frozen"):
        write(tmp_path / "project", {"train.py": text, "lib.py": "same"})
        return freezing.freeze(str(tmp_path / "project"), [], mode, "copy")

    return freeze


def code_of(code):
    kept = Store(code["store"])
    version = kept.version(code["version"])
    return version and dict(kept.contents(version, version["code"]))


def tidy_after(days):
    for path in Path(store.all_stores()).rglob("*"):
        os.utime(path, (time.time() - days * DAY_S,) * 2)
    for path in store.unneeded_files():
        os.unlink(path)


def test_an_edit_of_the_same_size_in_the_same_moment_is_seen(freeze):
    versions = [freeze(f"LR = {n}") for n in range(10)]
    assert [code_of(each)["train.py"] for each in versions] == [f"LR = {n}".encode() for n in range(10)]
    assert freeze("LR = 9")["version"] == versions[-1]["version"]


def test_a_waiting_job_keeps_its_version_and_a_snapshot_lasts_as_long_as_a_recipe(freeze):
    ended, snapshot, waiting = freeze("1"), freeze("2", "snapshot"), freeze("3")
    path = Path(files.job_path("0" * 32, "n1"))
    write(path.parent, {path.name: json.dumps({"code": waiting})})
    tidy_after(8)
    assert (code_of(ended), code_of(snapshot)["train.py"]) == (None, b"2")
    tidy_after(31)
    assert (code_of(snapshot), code_of(waiting)) == (None, {"train.py": b"3", "lib.py": b"same"})
    path.unlink()
    tidy_after(31)
    assert os.listdir(Store(waiting["store"]).path("")) == []
