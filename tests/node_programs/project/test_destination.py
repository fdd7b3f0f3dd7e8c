"""Nothing that a node sends is written outside the project, or over its owner's work."""

import os
import time
from pathlib import Path

import pytest

from gpucoord.client.travel.destination import Destination, Fetched
from gpucoord.client.travel.sent_record import SentRecord
from gpucoord.node_programs.project.digests import hash_of
from tests.support.projects import texts, write
from tests.support.waiting import eventually


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    write(tmp_path / "project", {"old.txt": "old", "edited.txt": "old", ".git/config": ""})
    (tmp_path / "outside").mkdir()
    (tmp_path / "project/away").symlink_to(tmp_path / "outside")
    (tmp_path / "project/hooks").symlink_to(".git")
    (tmp_path / "project/file-away").symlink_to(tmp_path / "outside/file")
    SentRecord("0" * 32, str(tmp_path / "project"), at_ns=(at := time.time_ns())).save()
    eventually(lambda: write(tmp_path / "project", {"edited.txt": "mine"}) or is_after(tmp_path, at))
    return tmp_path / "project"


def is_after(tmp_path, at):
    return (tmp_path / "project/edited.txt").stat().st_ctime_ns > at


def fetch(project, path, text="job", kind="f", node="n1", was_sent=True):
    fetched = Fetched()
    destination = Destination(str(project), SentRecord.read("0" * 32), "12", fetched)
    result = {"path": path, "source": path, "kind": kind, "size": len(text), "mtime_ns": time.time_ns()}
    result["sent_digest"] = "f" + hash_of([b"old"]) if was_sent else None
    if problem := destination.problem(result):
        return problem
    Path(destination.partial_of(result)).write_text(text)
    destination.put(result, node)
    destination.close()
    return fetched


@pytest.mark.parametrize(
    "path",
    ["../x", "/tmp/x", "a/../../x", "", "a\0b", "away/x", ".git/config", ".GIT/config", "hooks/x", "s/.g\u200cit/x"],
)
def test_a_path_that_leads_out_or_into_git_is_refused(project, path):
    assert isinstance(fetch(project, path), str)


@pytest.mark.parametrize("target", ["/etc", "..", "away", ".git/config"])
def test_a_link_that_leads_out_is_refused(project, target):
    assert fetch(project, "link", kind=f"l{target}") == "it is a link that leads out of the project"


def test_a_link_of_the_owner_is_replaced_and_not_followed(project):
    fetch(project, "file-away")
    assert os.listdir(project.parent / "outside") == []


def test_only_a_file_that_is_as_it_was_submitted_or_fetched_is_replaced(project):
    assert fetch(project, "old.txt").files == ["old.txt"]
    assert fetch(project, "edited.txt").kept_both == {"edited.gpu-12.txt": "edited.txt"}
    for name in ("old.txt", "edited.txt"):
        fetch(project, name, "later")
    assert texts(project) == {"old.txt": "later", "edited.txt": "mine", "edited.gpu-12.txt": "later"}
    write(project, {"old.txt": "edited after the fetch"})
    assert fetch(project, "old.txt", "last").kept_both == {"old.gpu-12.txt": "old.txt"}
    assert fetch(project, "edited.txt", "mine").files == []


def test_a_file_that_the_job_never_had_is_kept_although_it_is_older_than_the_job(project):
    assert fetch(project, "old.txt", was_sent=False).files == ["old.gpu-12.txt"]


def test_two_nodes_of_one_sweep_each_keep_their_file(project):
    for node, text in (("n1", "a"), ("n2", "b"), ("n1", "aa"), ("n2", "bb")):
        fetch(project, "rows.csv", text, node=node)
    assert texts(project).items() >= {"rows.csv": "aa", "rows.gpu-12.csv": "bb"}.items()
