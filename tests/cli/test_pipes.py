"""What is piped into a job, and out of one."""

import hashlib
import os
import socket

import pytest

from gpucoord.node_programs.jobs.joblog import KEPT_AT_EACH_END
from tests.support.waiting import eventually


@pytest.mark.shared
@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_job_takes_from_a_pipe_only_what_it_reads(cluster, node):
    loop = f"while read n; do gpu run --on {node} -- echo $n || exit; done"
    assert cluster.run("sh", "-c", f"seq 3 | {loop}").stdout == "1\n2\n3\n"
    assert cluster.run("sh", "-c", f"seq 3 > list; {loop} < list").stdout == "1\n2\n3\n"
    halves = f"seq 3 | (gpu run --on {node} -- sh -c 'read n; echo job $n'; cat)"
    assert cluster.run("sh", "-c", halves).stdout == "job 1\n2\n3\n"


@pytest.mark.shared
@pytest.mark.only("n2")
def test_and_so_from_a_socket(cluster):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"1\n2\n")
        ours.shutdown(socket.SHUT_WR)
        assert (
            cluster.run("sh", "-c", "gpu run -- sh -c 'read n; echo job $n'; cat", stdin=theirs).stdout == "job 1\n2\n"
        )


@pytest.mark.shared
@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_long_pipe_arrives_whole(cluster, node):
    data = os.urandom(5_000_001)
    assert cluster.gpu("run", "--on", node, "sha256sum", input=data).stdout[:64] == hashlib.sha256(data).hexdigest()


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_job_that_has_read_from_a_pipe_does_not_start_again_without_it(cluster):
    lease = cluster.next_id()
    result = cluster.gpu("run", "--restart", "--", "sh", "-c", "cat >> got; exit 3", input=b"data\n", code=1)
    assert "cannot be given again" in result.stderr
    assert cluster.reaches(lease, "released") and cluster.written("got") == "data"


@pytest.mark.only("n2")
def test_output_that_was_piped_on_is_kept_only_at_its_ends(cluster):
    job = "echo first; head -c 60M /dev/zero; echo warning >&2; head -c 60M /dev/zero; echo last"
    assert cluster.run("sh", "-c", f"gpu run --on n2 -- sh -c '{job}' | wc -c").stdout == f"{120 * 2**20 + 11}\n"

    def kept():
        return sum(path.stat().st_size for path in cluster.state_dir("n2").glob("runs/*/*"))

    eventually(lambda: kept() < 2 * KEPT_AT_EACH_END + 2**20, kept)
    logs = cluster.gpu("logs", "1")
    assert logs.stdout.startswith("first\n") and logs.stdout.endswith("last\n")
    assert "warning" in logs.stdout + logs.stderr and "not kept here" in logs.stdout + logs.stderr


@pytest.mark.shared
@pytest.mark.only("n2")
def test_output_that_nobody_took_is_kept_whole(cluster):
    lease = cluster.detach("run", "--", "head", "-c", "20M", "/dev/zero")
    cluster.gpu("wait", lease)
    assert cluster.run("sh", "-c", f"gpu logs {lease} | wc -c").stdout == f"{20 * 2**20}\n"
