"""`gpu logs --tail`."""

import random

import pytest

from gpucoord.node_programs.common import wire
from gpucoord.node_programs.common.files import MAIN, Run
from gpucoord.node_programs.jobs import joblog
from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually


def logged(folder, writes):
    run = Run(str(folder))
    log = joblog.LogWriter(run, MAIN)
    for stream, data in writes:
        log.write(stream, data)
    log.close()
    return run


@pytest.mark.parametrize("seed", range(20))
def test_the_tail_has_the_last_lines_each_in_its_own_stream(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(joblog, "BLOCK", 7)
    dice, letters = random.Random(seed), {wire.TERMINAL: b"t", wire.STDOUT: b"o", wire.STDERR: b"e"}
    streams = dice.choices(list(letters), k=seed * 5)
    writes = [(it, letters[it] * dice.randrange(12) + b"\n" * dice.randrange(3)) for it in streams]
    run, lines = logged(tmp_path, writes), b"".join(data for _, data in writes).splitlines(keepends=True)
    for wanted in (0, 1, 2, 9, 1000):
        found = joblog.find_tail(run, MAIN, wanted)
        output = list(joblog.LogReader(run, MAIN, found["offset"]).new_output())
        assert b"".join(data for _, data in output) == b"".join(lines[max(0, len(lines) - wanted) :])
        assert found["lines"] == min(wanted, len(lines))
        assert all(not data.strip(letters[stream] + b"\n") for stream, data in output)


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_a_progress_bar_keeps_its_last_state_and_every_byte_is_accounted_for(size):
    log = b"one\r\n\r 10%\r 50%\r100%\r\nkept\r\x1b[0m\r\n\r 1%\r\x1b[K 2%"
    frames = list(joblog.without_redraws((wire.TERMINAL, log[at : at + size]) for at in range(0, len(log), size)))
    assert b"".join(data for kind, data in frames if kind == wire.TERMINAL) == (
        b"one\r\n100%\r\nkept\r\x1b[0m\r\n\x1b[K 2%"
    )
    assert sum(wire.length_in_log(*frame) for frame in frames) == len(log)


def test_the_tail_of_a_job_a_sweep_and_each_rank(cluster):
    job = cluster.detach("run", "--on", "n2", "--", "sh", "-c", r"seq 50000; seq 90000 | tr '\n' '\r'; echo done")
    sweep = cluster.detach("run", "--array", "1-2", "--", "sh", "-c", "seq 3; echo member $GPU_ARRAY_INDEX")
    ranks = cluster.detach("run", "--nodes", "2", "--", "sh", "-c", "seq 3; echo rank $NODE_RANK")
    cluster.gpu("wait", job, sweep, ranks)
    assert cluster.gpu("logs", job, "--tail", "3").stdout == "49999\n50000\ndone\n"
    assert cluster.gpu("logs", job, "--tail", "0").stdout == ""
    assert cluster.gpu("logs", sweep, "-n", "1").stdout == "member 1\nmember 2\n"
    assert cluster.gpu("logs", ranks, "--tail", "2").stdout == "3\nrank 0\n3\nrank 1\n"
    assert cluster.gpu("logs", ranks, "--tail", "99", "--on", "n2").stdout == "1\n2\n3\nrank 1\n"
    for bad in ("-1", "ten", ""):
        assert "as in --tail 20" in cluster.gpu("logs", job, f"--tail={bad}", code=2).stderr
    cluster.kill_coordinator()
    assert cluster.gpu("logs", job, "--tail", "1").stdout == "done\n"


@pytest.mark.shared
def test_following_begins_at_the_tail_and_leaves_out_nothing_after_it(cluster):
    job = cluster.detach("run", "--on", "n2", "--", "sh", "-c", f"seq 9; {UNTIL_DONE[-1]}; seq 10 14")
    eventually(lambda: cluster.gpu("logs", job).stdout.endswith("9\n"))
    follower = cluster.spawn("gpu", "logs", job, "-f", "--tail", "2")
    assert follower.stdout.read(4) == b"8\n9\n"
    cluster.finish()
    assert follower.stdout.read() == b"10\n11\n12\n13\n14\n"


def test_the_last_lines_of_a_restarted_job_reach_into_its_earlier_start(lab):
    lab.boot(n1=1).serve(policy='restart_after = "1s"')
    script = "if [ -e ran ]; then echo c; else touch ran; echo a; echo b; exit 1; fi"
    lab.gpu("wait", lab.detach("run", "--restart", "--", "sh", "-c", script))
    assert [lab.gpu("logs", "1", "--tail", n).stdout for n in "129"] == ["c\n", "b\nc\n", "a\nb\nc\n"]
