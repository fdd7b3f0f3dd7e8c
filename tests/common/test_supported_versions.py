"""Programs that are too old, or that answer in a way that cannot be read."""

import shutil

import pytest

from gpucoord.common.errors import GpuError
from gpucoord.common.supported_versions import OLDEST, version_problems
from gpucoord.ledger import file
from gpucoord.node_programs.jobs.starting import tmux
from tests.conftest import CHECKOUT


def replace_tmux(lab, script):
    (path := lab.bin / "tmux").write_text(f'#!/bin/sh\n{script}\nexec {shutil.which("tmux")} "$@"\n')
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("program", "version", "is_too_old"),
    [
        *(("tmux", "2.6", True), ("tmux", "2.7", False), ("tmux", "3.1c", False), ("tmux", "next-3.6", False)),
        *(("tmux", "master", False), ("SQLite", "3.7.17", True), ("SQLite", "3.26.0", False)),
        *(("OpenSSH", "6.6.1p1", True), ("OpenSSH", "10.0p2", False), ("Slurm", "21.08.8", True)),
        *(("Slurm", "22.05.8", False), ("Slurm", None, False)),
    ],
)
def test_versions_are_compared_by_number(program, version, is_too_old):
    assert bool(version_problems({program: version})) == is_too_old


def test_the_docs_give_the_minimums_that_are_checked():
    table = (CHECKOUT / "docs/systems.md").read_text()
    assert [program for program, version in OLDEST.items() if f"| {program} | {version} " not in table] == []


def test_init_and_doctor_name_the_tmux_that_was_found_and_the_one_needed(lab):
    replace_tmux(lab.boot(n1=1), '[ "$1" != -V ] || { echo tmux 1.8; exit; }')
    said = "tmux is version 1.8, and gpucoord needs 2.7 or later"
    assert said in " ".join(lab.gpu("init", "n1", code=1).stderr.split()) and not lab.config.exists()
    lab.configure()
    assert said in " ".join(lab.gpu("doctor", code=1).stdout.split())
    assert said in " ".join(lab.serve().gpu("doctor", code=1).stdout.split())
    (lab.bin / "tmux").unlink()
    lab.gpu("doctor")


def test_and_so_for_the_coordinators_own_ssh(lab):
    ssh = lab.boot(n1=1).bin / "ssh"
    ssh.write_text(ssh.read_text().replace("\n", '\n[ "$1" != -V ] || { echo OpenSSH_6.6.1p1 >&2; exit; }\n', 1))
    assert "OpenSSH is version 6.6.1p1" in lab.gpu("init", "n1", code=1).stderr
    assert "OpenSSH is version 6.6.1p1" in lab.serve().gpu("doctor", code=1).stdout


def test_a_ledger_is_not_touched_by_a_sqlite_that_is_too_old(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "SQLITE_VERSION", "3.7.17")
    with pytest.raises(GpuError, match=r"3\.7\.17, and gpucoord needs 3\.26"), file.open_database(tmp_path / "a", "h"):
        pass
    assert not list(tmp_path.iterdir())


def test_an_answer_of_tmux_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    (tmp_path / "tmux").write_text('#!/bin/sh\n[ "$1" = -V ] && echo tmux 9.9 || echo "#{pid}"\n')
    (tmp_path / "tmux").chmod(0o755)
    for name in ("PATH", "HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    for search in ("listening_at", "recover"):  # no real server is looked for
        monkeypatch.setattr(tmux.tmux_server, search, lambda where: None)
    with pytest.raises(tmux.TmuxError, match=r"tmux 9\.9 gave '#\{pid\}' for pid"):
        tmux.ensure_server()
