"""A command that cannot work is refused before it is queued, with a fix."""

import os
import subprocess

import pytest

from gpucoord.node_programs.jobs import command_check


def write_script(path, content):
    path.write_bytes(content)
    path.chmod(0o755)
    return path


def problem(script):
    return command_check.problem([f"./{script.name}"], str(script.parent), {"PATH": os.defpath})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"#!/bin/sh\r\necho hi\r\n", "DOS line ends"),
        (b"#!/usr/bin/env python\r\n", "DOS line ends"),
        (b"echo hi\r\n", "DOS line ends"),
        (b"\xef\xbb\xbf#!/bin/sh\n", "byte order mark"),
        (b"#!/no/such/python\n", "names /no/such/python, and there is no such program"),
        (b"#!sh\n", "names sh, and there is no such program"),
        (b"#!/usr/bin/env no-such\n", "no-such, which is not on the PATH"),
        (b"#!/usr/bin/env python -u\n", "env -S python -u"),
    ],
)
def test_the_cause_of_a_broken_script_is_named(tmp_path, content, cause):
    assert cause in problem(write_script(tmp_path / "x.sh", content))


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_the_advice_repairs_a_scripts_line_ends(tmp_path, line_end):
    script = write_script(tmp_path / "my job.sh", f"#!/bin/sh{line_end}echo hi".encode())
    subprocess.run(["sh", "-c", problem(script).split("`")[1]], cwd=tmp_path, check=True)
    assert problem(script) is None
    assert subprocess.check_output([script]) == b"hi\n"


@pytest.mark.only("n2")
def test_gpu_run_refuses_a_broken_script_and_runs_those_that_work(cluster):
    write_script(cluster.project / "x.sh", b"#!/bin/sh\r\necho hi\r\n")
    assert "`sed -i 's/\\r$//; s/\\r/\\n/g' ./x.sh`" in cluster.gpu("run", "-d", "--", "./x.sh", code=2).stderr
    assert cluster.status()["leases"] == cluster.json("history") == []
    for content in (b"#! /bin/sh -e\necho hi", b"#!/usr/bin/env -S sh -e\necho hi", b"echo hi"):
        write_script(cluster.project / "x.sh", content)
        assert cluster.gpu("run", "--", "./x.sh").stdout == "hi\n"


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_detached_job_that_would_wait_for_its_program_is_refused(cluster):
    for command in ("python -", "python3 -u - 7", "bash", "sh -s"):
        assert "to a file" in cluster.gpu("run", "-d", "--", *command.split(), input=b"1\n", code=2).stderr
    cluster.gpu("run", "-d", "--", "sh", "-c", "true", input=b"the rest of a loop's list\n")
    assert cluster.gpu("run", "--", "python", "-", input=b"print(6 * 7)").stdout == "42\n"


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_file_that_only_this_shell_has_open_is_refused_with_a_way_that_works(cluster):
    for command in ("cat <(echo hi)", "cat --number=<(echo hi)", "cat /dev/fd/3 3<train.py"):
        assert "bash -c" in cluster.run("bash", "-c", f"gpu run -- {command}", code=2).stderr
    assert cluster.gpu("run", "--", "bash", "-c", "cat <(echo hi)").stdout == "hi\n"
