"""A job gets what a child of its owner's shell would get, whatever the start-up files and the tmux server have."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.waiting import eventually

# As `conda init` writes it: every new shell is put in `base`, and the environment before it leaves the PATH.
CONDA_HOOK = """
PATH=${PATH#"$CONDA_PREFIX/bin:"}; PS1=${PS1#"$CONDA_PROMPT_MODIFIER"}
export CONDA_PREFIX=/opt/base CONDA_DEFAULT_ENV=base CONDA_PROMPT_MODIFIER='(base) '
PATH=$CONDA_PREFIX/bin:$PATH; PS1="(base) $PS1"; alias mine='echo my alias'
"""


@pytest.mark.shared
def test_a_job_that_is_bash_reads_no_bashrc(cluster):
    for node in cluster.nodes:
        cluster.add_to_file(node, ".bashrc", "export CUDA_VISIBLE_DEVICES=7 WHICH=base")
        command = ("--", "bash", "-c", "echo $WHICH $CUDA_VISIBLE_DEVICES")
        by_ssh = {"WHICH": "mine", "SSH_CLIENT": "127.0.0.1 1 22"}
        assert cluster.gpu("run", "--on", node, "--gpu-ids", "1", *command, env=by_ssh).stdout == "mine 1\n"


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_shell_that_does_read_start_up_files_keeps_the_leases_gpus(cluster):
    for shell, file, line in [
        ("bash -lc", ".profile", "export CUDA_VISIBLE_DEVICES=7"),
        ("bash -ic", ".bashrc", "export CUDA_VISIBLE_DEVICES=7"),
        ("zsh -c", ".zshenv", "export CUDA_VISIBLE_DEVICES=7"),
        ("fish -c", ".config/fish/config.fish", "set -gx CUDA_VISIBLE_DEVICES 7"),
        ("tcsh -c", ".cshrc", "setenv CUDA_VISIBLE_DEVICES 7"),
    ]:
        cluster.add_to_file("n1", file, line)
        job = (*shell.split(), "printenv CUDA_VISIBLE_DEVICES")
        assert cluster.gpu("run", "--gpu-ids", "2", "--on", "n1", "--", *job).stdout == "2\n", shell


@pytest.mark.shared
def test_limits_and_priorities_follow_the_job_and_not_the_tmux_server(cluster):
    for node in cluster.nodes:
        report = "ulimit -Sn; ulimit -Sc; ulimit -Ss; umask; nice; ionice; grep Cpus_allowed_list /proc/self/status"
        cluster.gpu("run", "--on", node, "true")
        setup = "ulimit -Sn 777; ulimit -Sc 3; ulimit -Ss 4000; umask 027; "
        setup += f"nice -n 5 ionice -c 3 taskset -c {min(os.sched_getaffinity(0))}"
        plain, leased = (
            cluster.run("sh", "-c", f"{setup} {gpu} sh -c '{report}'") for gpu in ("", f"gpu run --on {node} --")
        )
        assert leased.stdout == plain.stdout
        assert plain.stdout.startswith("777\n3\n4000\n0027\n")
        assert (
            cluster.gpu("run", "--on", node, "--", "sh", "-c", report).stdout == cluster.run("sh", "-c", report).stdout
        )


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_reservation_has_the_environment_that_was_active_and_the_aliases_of_the_start_up_files(cluster):
    lease = cluster.next_id()
    cluster.add_to_file("n1", ".bashrc", CONDA_HOOK)
    terminal = cluster.terminal(columns=200)
    activate = "PATH=/opt/vision/bin:${PATH#/opt/base/bin:} CONDA_PREFIX=/opt/vision CONDA_DEFAULT_ENV=vision"
    terminal.type(f"export {activate} CONDA_PROMPT_MODIFIER='(vision) '; gpu reserve --on n1")
    terminal.shows(f"(vision) [demo] n1 (lease {lease})")
    terminal.type('mine; echo "in $CONDA_DEFAULT_ENV ${PATH%%:*}."')
    assert "my alias" in terminal.shows("in vision /opt/vision/bin.")


@pytest.mark.shared
def test_exported_functions_reach_a_job_and_bash_env_does_not_move_it(cluster):
    for node in cluster.nodes:
        (cluster.project / "init.sh").write_text("export CUDA_VISIBLE_DEVICES=7 READ=yes")
        job = f"gpu run --on {node} --gpu-ids 1 -e BASH_ENV=init.sh -- bash -c 'module $READ $CUDA_VISIBLE_DEVICES'"
        assert cluster.run("bash", "-c", f'module() {{ echo "$@"; }}; export -f module; {job}').stdout == "yes 1\n"


def test_tmpdir_travels_only_to_where_it_exists(lab):
    (scratch := lab.root / "scratch/mine").mkdir(parents=True)
    lab.add_node("n1", 1)
    lab.add_node("n2", 1).sshd.launcher = lab.own_disk_at(scratch.parent)
    lab.boot().serve()
    job, env = ("--", "sh", "-c", 'mktemp -u >/dev/null && echo "${TMPDIR-none}"'), {"TMPDIR": str(scratch)}
    assert [lab.gpu("run", "--on", node, *job, env=env).stdout for node in ("n1", "n2")] == [f"{scratch}\n", "none\n"]
    assert lab.gpu("run", "--on", "n2", "-e", "TMPDIR", *job, env=env).stdout == f"{scratch}\n"


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_share_whose_limit_pytorch_would_ignore_is_refused_with_a_fix_that_works(cluster):
    older = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    job = "gpu run --share 10G -- printenv PYTORCH_ALLOC_CONF"
    fix = re.search(r"export .*?; unset \w+", cluster.run("sh", "-c", job, env=older, code=2).stderr)[0]
    assert cluster.run("sh", "-c", f"{fix}; {job}", env=older).stdout.startswith("expandable_segments:True,per_process")
    cluster.gpu("reserve", "--export", "--share", "10G", env=older, code=2)
    cluster.gpu("run", "true", env=older)


@pytest.mark.shared
def test_pythonpath_is_for_the_job_and_not_for_gpu(cluster):
    for name in ("json", "enum", "re", "argparse", "socket"):
        (cluster.project / f"lib/{name}.py").parent.mkdir(exist_ok=True)
        (cluster.project / f"lib/{name}.py").write_text("raise ImportError('made for another Python')")
    env, installed = {"PYTHONPATH": str(cluster.project / "lib")}, os.path.join(os.path.dirname(sys.executable), "gpu")
    for node in ("n1", "n2"):
        result = cluster.run(installed, "run", "--on", node, "--", "printenv", "PYTHONPATH", env=env)
        assert result.stdout == f"{cluster.project}/lib\n"


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_job_that_nobody_watches_starts_no_pager(cluster):
    assert shutil.which("less")
    cluster.run("sh", "-c", "git init -q && touch long && git add long && seq 5000 > long")
    for env in ({}, {"PAGER": "less", "GIT_PAGER": "less"}):
        lease = cluster.detach("run", "--", "git", "diff", env=env)
        cluster.reaches(lease, "completed")
        assert "5000" in cluster.gpu("logs", lease).stdout


def test_a_job_that_waits_for_a_key_is_reported_to_its_owner(cluster):
    asleep = cluster.hold()
    asking = [cluster.detach("run", "--", *words) for words in (["sh", "-c", "read answer"], ["less", "train.py"])]

    def is_told(lease):
        return "awaits_input" in [event["kind"] for event in cluster.ask("track", lease=lease)["events"]]

    eventually(lambda: all(map(is_told, asking)))
    assert not is_told(asleep)
    heard = []
    eventually(lambda: heard.append(cluster.gpu().stderr) or "waits for somebody to type" in "".join(heard))
    assert f"gpu attach {asking[0]}" in "".join(heard)


@pytest.mark.shared
@pytest.mark.only("n1")
def test_torchrun_is_told_of_the_gpus_and_of_the_time_to_save(cluster):
    listing = cluster.gpu("run", "-g", "2", "--", "env", stdin=subprocess.DEVNULL).stdout
    env = dict(line.partition("=")[::2] for line in listing.splitlines())
    assert env["PET_NPROC_PER_NODE"] == "2" and int(env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) >= 2
    assert not env.keys() & {"MASTER_ADDR", "NODE_RANK", "WORLD_SIZE", "LOCAL_RANK"}  # Lightning would not launch
