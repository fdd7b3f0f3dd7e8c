"""Refused at once, with the cause and the fix, and nothing held."""

import pytest

REFUSALS = [
    ("run -g 9 -- true", "the most is -g 4, on n1"),
    ("run -g 3 --on n2 -- true", "the most is -g 2, on n2"),
    ("run -g 0 --type a100 -- true", "-g 0 takes no GPU"),
    ("run -g 0,1 -- true", "--gpu-ids 0,1"),
    ("run --gpu 1 -- true", "the nearest flag is --gpus"),
    ("run --gpu-ids 7 -- true", "n1 has 0, 1, 2, 3"),
    ("run --gpu-ids 1,1 -- true", "twice"),
    ("run --gpu-ids a -- true", "like 0,3"),
    ("run --gpu-ids 0,1 -g 3 -- true", "leave out one"),
    ("run --on n9 -- true", "the nodes are n1, n2"),
    ("run -t 30 -- true", "30m"),
    ("run -t 2:30 -- true", "2h30m or 2m30s"),
    ("run --wait soon -- true", "not a time"),
    ("run --strict -- true", "add --time"),
    ("run --no-wait --wait 1m -- true", "not allowed with"),
    ("run --chdir missing -- true", "no directory missing"),
    ("run -e NAME -- true", "NAME=VALUE"),
    ("run -e CUDA_VISIBLE_DEVICES=0 -- true", "--gpu-ids"),
    ("run --note " + "x" * 501 + " -- true", "shorten"),
    ("run", "gpu run -- python train.py"),
    ("run -- no-such-program", "no command 'no-such-program'"),
    ("run --on n2 -- no-such-program", "on n2, there is no command"),
    ("run -- train.py", "not executable"),
    ("run -- SEED=1 python", "--env"),
    ("reserve --on n2 --chdir missing", "on n2, there is no directory"),
    ("reserve --adopt -g 2", "leave out -g"),
    ("reserve --chdir missing", "no directory missing"),
    ("show 99", "no lease '99'"),
    ("logs 99999999999999999999999", "no lease"),
    ("extend 12", "gpu extend 12 1h"),
    ("history -n 0", "from 1"),
    ("node drain n9", "the nodes are n1, n2"),
    ("node drain n2:5", "it has 0, 1"),
    ("node remove n9", "lists n1, n2"),
    ("doctor --config missing.toml", "no file missing.toml"),
    ("staus", "gpu status"),
]


def test_each_is_refused_with_its_fix(cluster):
    wrong = {}
    for line, fix in REFUSALS:
        result = cluster.gpu(*line.split(), code=None)
        if (result.returncode, result.stdout, result.stderr.count("\n")) != (2, "", 1) or fix not in result.stderr:
            wrong[line] = result
    assert wrong == {}
    assert (cluster.status()["leases"], cluster.json("history"), cluster.job_files()) == ([], [], [])


@pytest.mark.shared
def test_a_deleted_working_directory_is_refused(cluster):
    script = "mkdir gone; cd gone; rmdir ../gone; exec gpu run -- true"
    assert "no longer exists" in cluster.run("bash", "-c", script, code=2).stderr


def test_a_broken_config_is_refused_by_name(lab):
    lab.boot(n1=1).configure(coordinator='pol = "2s"')
    for verb in ("status", "serve", "init", "doctor"):
        result = lab.gpu(verb, code=2)
        assert "nearest known one is `poll`" in result.stderr + result.stdout, verb
        assert str(lab.config) in result.stderr + result.stdout, verb
