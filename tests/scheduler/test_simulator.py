"""Reading a trace, and replaying it."""

import csv
import json
import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from gpucoord.cli.simulation_input import Scenario
from gpucoord.common.errors import BadRequest
from gpucoord.common.units import DAY
from gpucoord.model.settings import Policy, Quotas
from gpucoord.scheduler.simulator.live import Live
from gpucoord.scheduler.simulator.replay import replay
from gpucoord.scheduler.simulator.trace import TraceJob, parse_trace
from tests.support.saturation import shares_of_gpu_time

HEADER = "job,user,submit_s,duration_s,gpus,limit_s\n"
TRACE = HEADER + "a,ann,0,3600,4,3600\nb,bob,0,3600,16,\nc,cy,1800,900.5,4,1000\n"


def facts(text):
    return [(job.id, job.user, job.submit_s, job.duration_s, job.gpus, job.limit_s) for job in parse_trace(text)]


@pytest.mark.parametrize(
    "text",
    [
        TRACE.replace(",", ";"),
        TRACE.replace(",", "\t"),
        TRACE.replace(",", ", "),
        "\ufeff" + TRACE,
        TRACE.replace("\n", "\r\n"),
        "\n" + TRACE.replace("\n", "\n\n,,,,,\n"),
        TRACE.replace(HEADER, HEADER.title()),
        TRACE.replace("\n", ",extra\n").replace("ann", '"ann"'),
    ],
)
def test_an_untidy_trace_reads_like_a_clean_one(text):
    assert facts(text) == facts(TRACE)
    assert facts(text)[1:] == [("b", "bob", 0, 3600, 16, None), ("c", "cy", 1800, 900.5, 4, 1000)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "line 1: the header lacks"),
        (HEADER, "no job"),
        (HEADER.replace("limit_s", "limit"), "line 1, column 6: .* call it limit_s"),
        (TRACE + "\nd,ann,x,1,1,\n", r"line 6, column 3 \(submit_s\): 'x'"),
        (HEADER + "a,ann,0,-1,1,\n", r"line 2, column 4 \(duration_s\)"),
        (HEADER + "a,ann,0,nan,1,\n", r"line 2, column 4 \(duration_s\)"),
        (HEADER + "a,ann,0,1,1.5,\n", r"line 2, column 5 \(gpus\)"),
        (HEADER + "a,ann,0,1\n", r"line 2, column 5 \(gpus\): it is empty"),
        (HEADER + "a,,0,1,1,\n", r"line 2, column 2 \(user\)"),
        (HEADER + "a,ann,0,1,1,0\n", r"line 2, column 6 \(limit_s\)"),
        (HEADER + "a,ann,0,1,5,1,60\n", "line 2, column 7"),
        (TRACE + "a,ann,0,1,1,\n", r"line 5, column 1 \(job\): 'a' is on line 2"),
        (HEADER + 'a,"ann,0,1,1,\n', "line 2: not CSV"),
    ],
)
def test_a_malformed_trace_is_refused_by_line_and_column(text, complaint):
    with pytest.raises(BadRequest, match=complaint):
        parse_trace(text)


@pytest.fixture
def simulate(tmp_path):
    def run(trace, *flags, config=""):
        (tmp_path / "trace.csv").write_text(trace)
        (tmp_path / "config.toml").write_text(config)
        env = os.environ | {"GPUCOORD_CONFIG": str(tmp_path / "config.toml"), "HOME": str(tmp_path)}
        words = [sys.executable, "-m", "gpucoord", "simulate", "trace.csv", *flags]
        return subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("policy", "start"), [("default", 1800), ("slurm", 1800), ("fifo", 7200)])
def test_the_figures_and_the_schedule_are_as_worked_out_by_hand(simulate, tmp_path, policy, start):
    result = simulate(TRACE.replace("c,", "=c,"), "--nodes", "2", "--policy", policy, "--json", "--schedule", "out.csv")
    summary, rows = json.loads(result.stdout), list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows[0] == ["job", "start_s", "end_s", "nodes"]
    assert {row[0]: row[1:] for row in rows[1:]} == {
        "a": ["0", "3600", "0"],
        "b": ["3600", "7200", "0+1"],
        "'=c": [str(start), str(start + 900.5), "0"],
    }
    assert (summary["jobs"], summary["mean_wait_h"]) == (3, pytest.approx((3600 + start - 1800) / 3 / 3600))
    assert summary["utilization"] == pytest.approx((20 * 3600 + 4 * 900.5) / 16 / max(7200, start + 900.5))


@pytest.mark.parametrize(
    ("flags", "config", "complaint"),
    [
        ([], "", "add --nodes"),
        (["--nodes", "1"], "", "line 3, column gpus: job b needs 16 GPUs"),
        (["--nodes", "0"], "", "from 1 to"),
        (["--nodes", "2", "--schedule", "trace.csv"], "", "overwrite the trace"),
        (["--nodes", "2"], "[users.ann]\nguarantee = 17", "add up to 17 GPUs"),
        (["--nodes", "2"], "[users.bob]\nhard_cap = 8", "more than a hard cap"),
    ],
)
def test_what_cannot_be_replayed_is_refused(simulate, flags, config, complaint):
    result = simulate(TRACE, *flags, config=config)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr


def test_fifo_matches_an_independent_simulator(simulate):
    folder = Path(__file__).parents[3] / "shared" / "traces"
    if not folder.is_dir():
        pytest.skip("the real job traces are not beside this checkout")
    for row in list(csv.DictReader((folder / "reference.tsv").read_text().splitlines(), delimiter="\t"))[::4]:
        result = simulate((folder / row["trace"]).read_text(), "--nodes", row["nodes"], "--policy", "fifo", "--json")
        assert json.loads(result.stdout)["mean_wait_h"] == pytest.approx(float(row["fifo_mean_wait_h"]), rel=0.01)


@pytest.mark.thorough
@pytest.mark.parametrize("weights", [(1, 1, 1), (1, 1, 2)])
def test_saturating_users_get_their_weights_share(weights):
    shares = shares_of_gpu_time(weights, declared=False, length=7 * DAY)
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.05)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(4))
def test_showing_plan_only_the_first_of_each_line_changes_nothing(seed):
    class Whole(Live):
        def _snapshot(self, whole):
            return super()._snapshot(True)

    dice = random.Random(seed)
    pick = dice.choice
    jobs = [
        TraceJob(
            str(n), pick("ab"), n * 60, dice.randint(1, 3600), pick([1, 1, 4, 8]), pick([None, 3600]), pick([None, "x"])
        )
        for n in range(300)
    ]
    schedules = [replay(jobs, kind({"a": 4, "b": 4}, Policy(), Quotas())) for kind in (Live, Whole)]
    assert schedules[0] == schedules[1]
    assert Counter(run.job for run in schedules[0]) == Counter(jobs)


@pytest.mark.parametrize(("user", "is_told"), [("Ann", True), ("\uff41nn", True), ("ann", False), ("anna", False)])
def test_users_of_a_trace_who_look_alike_are_told_of(tmp_path, monkeypatch, capsys, user, is_told):
    monkeypatch.setenv("GPUCOORD_CONFIG", str(tmp_path / "none.toml"))
    (tmp_path / "trace.csv").write_text(TRACE.replace("bob", user), encoding="utf-8")
    assert Scenario.of_file(str(tmp_path / "trace.csv")).jobs[1].user == user
    assert ("on line 3 count as two users" in capsys.readouterr().err) == is_told
