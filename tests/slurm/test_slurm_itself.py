"""The exported config, and what is only so on Slurm."""

import sys
from types import SimpleNamespace

import pytest

from gpucoord.node_programs.jobs.slurm_notation import host_names
from gpucoord.slurm import notation, tracking
from tests.support.waiting import eventually


def test_the_export_schedules_a_gpu_job_and_counts_it_in_fair_share(on_slurm):
    slurm = on_slurm.slurm
    if not slurm.has_gpu_accounts:
        pytest.skip("this Slurm runs without the export's accounts")
    script = "echo $CUDA_VISIBLE_DEVICES; scontrol show job $SLURM_JOB_ID"
    job = slurm.run("srun", "--chdir=/", "--gres=gpu:a100-sxm4-80gb:3", "sh", "-c", script)
    assert job.stdout.startswith("0,1,2\n"), job
    assert "billing=3" in job.stdout
    assert "PriorityDecayHalfLife   = 3-00:00:00" in slurm.run("scontrol", "show", "config").stdout
    exported = (on_slurm.root / "exported.conf").read_text()
    assert "CPUs=16 " in exported and f"RealMemory={65536 * 95 // 100} " in exported and "DefMemPerCPU=3891" in exported
    shares = slurm.run("sshare", "-anP", "-o", "account,user,rawshares").stdout.split()
    assert {"team|root|200", "vision|nobody|100"} <= set(shares)
    limits = slurm.run("scontrol", "-o", "show", "assoc_mgr", "users=nobody", "flags=assoc").stdout
    assert "gres/gpu=2(" in limits and "MaxWallPJ=120" in limits
    for said in ("users.nobody.cap", "o'dd name", "strict"):
        assert said in " ".join(on_slurm.export.split())


def test_a_rank_that_fails_while_another_is_still_starting_gives_the_job_its_exit_code(on_slurm):
    slow_python, config = on_slurm.project / "python", on_slurm.project / "slow.toml"
    slow_python.write_text(f'#!/bin/sh\n[ "$SLURM_NODEID" != 0 ] || sleep 3\nexec {sys.executable} "$@"\n')
    slow_python.chmod(0o755)
    config.write_text(f'backend = "slurm"\n[slurm]\npython = "{slow_python}"\n')
    job = ("sh", "-c", "[ $NODE_RANK = 0 ] && sleep 600; exit 7")
    on_slurm.gpu("run", "--nodes", "2", "--", *job, env={"GPUCOORD_CONFIG": str(config)}, code=7)


def test_doctor_asks_slurm_and_no_hint_names_what_it_lacks(on_slurm):
    assert "2 GPU nodes" in on_slurm.gpu("doctor").stdout
    said = on_slurm.gpu("run", "--array", "0-1", "false", code=1).stderr
    assert "gpu show" in said and "retry" not in said


def test_a_job_that_was_released_while_it_waited_leaves_its_recipe(on_slurm):
    blocker = on_slurm.hold("-g", "4")
    waiting = on_slurm.detach("run", "-g", "4", "--", "echo", "never ran", env={"HF_TOKEN": "hush"})
    on_slurm.gpu("release", "-y", waiting, blocker)
    on_slurm.gpu("wait", waiting, code=None)
    [recipe] = [text for path in on_slurm.root.rglob("recipes/*.json") if "never ran" in (text := path.read_text())]
    assert "hush" not in recipe
    assert "does not work on Slurm" in on_slurm.gpu("retry", waiting, "-g", "2", code=2).stderr


def test_no_coordinator_is_started_beside_slurm(on_slurm):
    for line in ("serve -d", "init n1", "node add n1", "join n1", "backup copy.db"):
        assert 'backend = "slurm"' in on_slurm.gpu(*line.split(), code=2).stderr


def test_the_form_in_top_gives_the_limit_that_slurm_will_enforce(on_slurm):
    terminal = on_slurm.terminal(rows=24)
    terminal.type("gpu top")
    terminal.shows("6 of 6 free")
    terminal.press("r")
    terminal.shows("Starts now, on n1:0.")
    terminal.press("Down", "1", "0", "s")
    terminal.shows("After 1m, it is stopped.")


def test_a_member_that_waits_is_extended_or_released_alone(on_slurm):
    on_slurm.hold("-g", "4")
    sweep = on_slurm.detach("run", "-g", "4", "-t", "5m", "--array", "0-3", "true")
    assert "15m" in on_slurm.gpu("extend", f"{sweep}.1", "10m").stdout
    assert "withdrawn" in on_slurm.gpu("release", f"{sweep}.2").stderr
    on_slurm.finish()
    assert on_slurm.json("wait", sweep, code=None)[0]["sweep"]["states"]["completed"] == 3


def test_of_jobs_that_end_in_the_same_second_history_has_the_newest_first(on_slurm):
    jobs = [on_slurm.slurm.run("sbatch", "--parsable", "--hold", "--gres=gpu:1", "--wrap=true") for _ in range(3)]
    on_slurm.slurm.run("scancel", *(ids := [job.stdout.strip() for job in jobs]))
    listed = [(lease["ended_at"], int(lease["id"])) for lease in on_slurm.json("history") if lease["id"] in ids]
    assert len(listed) == 3 and listed == sorted(listed, reverse=True)


def test_an_export_overwrites_nothing_unasked(cluster):
    cluster.gpu("slurm-config", "out")
    assert "--force" in cluster.gpu("slurm-config", "out", code=2).stderr
    cluster.gpu("slurm-config", "out", "--force")
    assert "DIR is empty" in cluster.gpu("slurm-config", "", code=2).stderr


def test_what_slurm_cannot_honour_is_refused_by_name(on_slurm):
    flags = ["--gpu-ids 0", "--min-mem 4G", "--share 4G", "--preemptible", "--restart", "--port 8888", "--wait 1m"]
    lines = [f"run {each} true" for each in flags] + ["reserve --export", "reserve --adopt", "reserve --at +1h -t 1h"]
    lines += ["run --in 1 true", "reserve --for bob --at +1h -t 1h", "release --gpu-ids 0 1"]
    lines += ["run --image busybox true", "run --port auto true"]
    for line in lines:
        assert line.split()[1] in on_slurm.gpu(*line.split(), code=2).stderr
    assert "sreport" in on_slurm.gpu("report", code=2).stderr
    assert "for 1h, then it is stopped" in on_slurm.gpu("run", "-t", "1h", "true").stderr


def test_through_ssh_to_a_login_node_with_secrets_kept_from_slurm(on_slurm):
    config = on_slurm.project / "laptop.toml"
    config.write_text('backend = "slurm"\n[slurm]\nssh = "n1"\noptions = ["--nice=7"]\n')
    laptop = {"GPUCOORD_CONFIG": str(config), "SLURM_CONF": "/dev/null", "HF_TOKEN": "hush-hush"}
    script = "echo $HF_TOKEN; until [ -e done ]; do sleep 0.15; done"
    lease = on_slurm.detach("run", "--", "sh", "-c", script, env=laptop)
    assert "Nice=7" in on_slurm.slurm.run("scontrol", "show", "job", lease).stdout
    kept_by_slurm = [path for path in (on_slurm.slurm.folder / "state").rglob("*") if path.is_file()]
    assert not [path for path in kept_by_slurm if b"hush" in path.read_bytes()]
    on_slurm.finish()
    assert on_slurm.gpu("logs", lease, "-f", env=laptop).stdout == "hush-hush\n"
    assert on_slurm.gpu("run", "cat", input=b"piped", env=laptop).stdout == "piped"
    config.write_text('backend = "slurm"\n[slurm]\nssh = "n2"\n')
    on_slurm.gpu("status", env=laptop, code=69)


def test_other_peoples_jobs_and_plain_sbatch_jobs_are_shown_and_left_alone(on_slurm):
    submit = ("sbatch", "--parsable", "--gres=gpu:1", "--output=/dev/null", "--chdir=/", "--wrap=sleep 600")
    as_another = ("--uid=nobody", "--hold", "--comment=gpucoord:x\n", "-J", "two\nlines")
    theirs = on_slurm.slurm.run(*submit, *as_another).stdout.strip()
    plain = on_slurm.slurm.run(*submit).stdout.strip()
    on_slurm.reaches(plain, "running")
    shown = [(each["user"], each["name"]) for each in on_slurm.status()["leases"]]
    assert shown == [("nobody", "two\nlines"), ("root", "wrap")]
    on_slurm.gpu("release", theirs, code=77)
    assert "not submitted with `gpu`" in on_slurm.gpu("logs", plain, code=2).stderr
    on_slurm.slurm.run("scancel", theirs)


def test_a_wait_asks_the_controller_ever_less_often(monkeypatch):
    pauses, unchanged = [], {"state": "running"}
    monkeypatch.setattr(tracking, "time", SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append))
    monkeypatch.setattr(tracking, "_look_at", lambda cluster, label: {"progress": unchanged})
    tracking.follow(SimpleNamespace(began=0), "1", unless=unchanged, timeout=3600)
    assert pauses[:-1] == sorted(pauses[:-1])  # the timeout cuts the last one short
    assert (pauses[0], max(pauses)) == (0.35, 10)
    assert len(pauses) < 400


def test_a_job_that_the_controller_has_forgotten_is_found_in_the_accounts(on_slurm):
    script = "echo ran; exit $GPU_ARRAY_INDEX"
    sweep = on_slurm.detach("run", "--array", "0-1", "--note", "kept", "--", "sh", "-c", script)
    on_slurm.gpu("wait", sweep, code=1)
    eventually(lambda: "FAILED" in (seen := on_slurm.slurm.run("sacct", "-nXj", sweep).stdout) and "COMPLETED" in seen)
    forgetful = on_slurm.project / "squeue"
    forgetful.write_text("#!/bin/sh\necho 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1\n")
    forgetful.chmod(0o755)
    later = {"PATH": f"{on_slurm.project}:{on_slurm.env['PATH']}"}
    found = on_slurm.json("show", sweep, env=later)
    assert (found["state"], found["note"], found["members"]) == ("failed", "kept", {"completed": [0], "failed": [1]})
    assert on_slurm.gpu("logs", sweep, env=later).stdout == "ran\nran\n"


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("gpu:8(S:0-1)", [(None, 8)]),
        ("gpu:a100:4(S:0),gpu:4090:2,shard:16", [("a100", 4), ("4090", 2)]),
        ("gres:gpu:2", [(None, 2)]),
        ("gres/gpu:h100=2", [("h100", 2)]),
        ("gres/gpu", [(None, 1)]),
        ("gpumem:80", []),
        ("gpu:a100:2,gpu-mem:40G,gpu.shard:4", [("a100", 2)]),
        ("cpu=7,gres/gpu=1,gres/gpumem=4G", [(None, 1)]),
        ("gpu:a100:2(IDX:0,3),gpu:(null):0(IDX:N/A)", [("a100", 2), (None, 0)]),
    ],
)
def test_gres_as_several_versions_write_it(text, found):
    assert notation.gres(text) == found


def test_lists_of_hosts():
    names = ["n08", "n09", "n10", "n7", "big", "r1x1", "r1x2", "r2x1", "r2x2"]
    assert host_names("n[08-10,7],big,r[1-2]x[1-2]") == names


def test_a_limit_is_announced_as_slurm_rounds_it(on_slurm):
    assert "for 1m, then it is stopped" in on_slurm.gpu("run", "-t", "10s", "true").stderr
