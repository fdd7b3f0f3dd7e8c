"""Which files of a project are its code."""

import os

import pytest

from gpucoord.node_programs.project import code_rule, freezing, listing
from gpucoord.node_programs.project.listing import Project
from tests.support.projects import commit, git, write

CODE = ["train.py", "data/loader.py", "k.cu", "Makefile", "exp.yaml", "ds_config.json", "configs/a.json", "params.json"]
DATA = ["train.csv", "metrics.json", "best_params.json", "vocab.txt", "model.pt", "notes.ipynb", "confusion.json"]


def test_programs_and_settings_are_code_and_all_else_is_data_even_if_git_tracks_it():
    assert code_rule.code_among(CODE + DATA, []) == set(CODE)


def test_untracked_settings_are_code_only_among_code():
    among_code = ["new.yaml", "exp/b.yaml", "conf/model/big.yaml"]
    results = ["outputs/checkpoint-5/config.json", "outputs/.hydra/config.yaml", "logs/hparams.yaml"]
    assert code_rule.code_among(["exp/a.yaml"], among_code + results) == {"exp/a.yaml", *among_code}


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (["python", "my train.py", "--out", "results.json"], "my train.py"),
        (["bash", "-c", "cd . && python a.py; echo"], "a.py"),
        (["x", "--config=runs/7.json"], "runs/7.json"),
        (["x", "--deepspeed", "z3.json"], "z3.json"),
        (["papermill", "in.ipynb"], "in.ipynb"),
    ],
)
def test_a_command_names_its_code(command, named):
    assert named in code_rule.named_in(command)
    assert "results.json" not in code_rule.named_in(command)


def test_a_project_is_its_repository_with_submodules_and_without_what_git_ignores(tmp_path):
    commit(tmp_path / "lib", {"lib.py": ""})
    root = tmp_path / "project"
    commit(root, {"exp/a.py": "", "run": "#!/bin/sh", ".gitignore": "secret.py\nscratch/\n"})
    git(root, "submodule", "add", "-q", str(tmp_path / "lib"), "third party")
    write(root, dict.fromkeys(["new/b.py", "new/secret.py", "env/pyvenv.cfg", "env/c.py", "scratch/d.py"], ""))
    assert Project(str(root / "exp")).find_code([]) == {"exp/a.py", "run", "third party/lib.py", "new/b.py"}
    assert "scratch/d.py" in Project(str(root / "exp")).find_code(["python", "../scratch/d.py"])
    assert Project(str(root / "scratch")).root == str(root / "scratch")


def test_a_home_is_searched_only_where_the_command_leads_even_if_it_is_a_repository(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    commit(tmp_path, {"a/train.py": "", "a/model.py": "", "b/other.py": ""})
    assert Project(str(tmp_path)).find_code(["python", "a/train.py"]) == {"a/train.py", "a/model.py"}
    assert Project(str(tmp_path / "b")).root == str(tmp_path / "b")


def test_the_search_does_not_read_all_of_a_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MOST_DATA_SEEN", 10)
    write(tmp_path, {"src/a.py": "", "images/deep/late.py": ""} | {f"images/{n}.jpg": "" for n in range(20)})
    assert Project(str(tmp_path)).find_code([]) == {"src/a.py"}


def test_the_diff_rebuilds_the_code_and_has_no_ignored_file(tmp_path):
    root, clone = tmp_path / "project", tmp_path / "clone"
    commit(root, {"a.py": "1\n", "gone.py": "x\n", ".gitignore": "secret.yaml\n"})
    new = {"a.py": "2\n", 'odd "name".py': "no newline", "pkg/__init__.py": "", "pkg/é b.py": "x\r\n", "go": "#!sh\n"}
    write(root, new | {"secret.yaml": "hunter2", "out.csv": "result"})
    (root / "gone.py").unlink()
    project = Project(str(root))
    diff = freezing.uncommitted(project, project.find_code(["x", "secret.yaml"]))
    git(tmp_path, "clone", "-q", str(root), str(clone))
    (tmp_path / "patch").write_bytes(diff)
    git(clone, "apply", str(tmp_path / "patch"))
    assert {name: (clone / name).read_bytes().decode() for name in new} == new
    assert os.access(clone / "go", os.X_OK)
    assert not any((clone / name).exists() for name in ("gone.py", "secret.yaml", "out.csv"))
