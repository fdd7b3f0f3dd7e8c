"""The default of --project, in real git repositories."""

import subprocess

from gpucoord.client.submit.job import Job


def git(*words):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *map(str, words)], check=True)


def test_every_checkout_of_a_repository_has_its_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    main = tmp_path / "vision"
    git("init", "-q", tmp_path)  # The home's own repository has dotfiles, and is no project.
    git("init", "-q", main)
    git("-C", main, "commit", "-q", "--allow-empty", "-m", "first")
    git("-C", main, "worktree", "add", "-q", tmp_path / "fix-loss")
    git("clone", "-q", "--bare", main, tmp_path / "speech.git")
    git("-C", tmp_path / "speech.git", "worktree", "add", "-q", tmp_path / "trial")
    git("-C", main, "-c", "protocol.file.allow=always", "submodule", "add", "-q", tmp_path / "speech.git", "library")
    for folder in ("vision/src/deep", "notes"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "link").symlink_to(main / "src")

    expected = {"vision": "vision", "vision/src/deep": "vision", "link": "vision", "fix-loss": "vision"}
    expected |= {"trial": "speech", "vision/library": "library", "notes": None, "": None, "missing": None}
    assert {folder: Job(chdir=str(tmp_path / folder)).repository_name for folder in expected} == expected
