"""`gpu run` as scripts use it."""

import ctypes.util
import json
import os
import signal
import subprocess

import pytest

from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually, is_running

REPORT = "import json, os, sys; print(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ), os.umask(0)]))"
AWKWARD = [
    "two words",
    "it's",
    '"quoted"',
    "#{pane_id}",
    "a;",
    "$(touch pwned)",
    "line\nbreak",
    "日本語",
    "",
    "--",
    "\udcff",
]
on_each_node = pytest.mark.parametrize("node", ["n1", "n2"], ids=["here", "over ssh"])


@pytest.mark.shared
@on_each_node
def test_the_job_gets_its_gpus_and_my_directory_and_environment(cluster, node):
    lease = cluster.next_id()
    directory = cluster.project / "a dir; #{x} 'é'\nb"
    directory.mkdir()
    mine = {"AWKWARD": "|".join(AWKWARD), "BIG": "x" * 100_000, "CUDA_VISIBLE_DEVICES": "7"}
    command = ["gpu", "run", "--on", node, "-g", "2", "-e", "EXTRA=a=b c", "--", "python", "-c", REPORT, *AWKWARD]
    result = cluster.run("sh", "-c", 'umask 027; exec "$@"', "-", *command, env=mine, cwd=directory)

    arguments, cwd, env, umask = json.loads(result.stdout)
    assert (arguments, cwd, umask) == (AWKWARD, str(directory), 0o027)
    assert (env["AWKWARD"], env["BIG"], env["EXTRA"], env["HOSTNAME"]) == (mine["AWKWARD"], mine["BIG"], "a=b c", node)
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"], env["GPU_LEASE_ID"]) == ("0,1", "PCI_BUS_ID", lease)
    assert env["NVIDIA_VISIBLE_DEVICES"] == ",".join(cluster.nodes[node].uuids[:2])
    assert list(directory.iterdir()) == []


@pytest.mark.shared
@pytest.mark.only("n1")
def test_exit_codes_are_the_jobs_own(cluster):
    endings = [
        ("true", 0, "completed", None),
        ("exit 3", 3, "failed", None),
        ("exit 137", 137, "failed", None),
        ("kill -9 $$", 137, "failed", 9),
    ]
    for number, (script, code, state, killer) in enumerate(endings, int(cluster.next_id())):
        cluster.gpu("run", "--", "sh", "-c", script, code=code)
        lease = cluster.lease(str(number))
        assert (lease["state"], lease["exit_code"], lease["signal"]) == (state, code, killer)
        cluster.gpu("wait", str(number), code=code)
        assert cluster.states("n1") == ["free"] * 4


@pytest.mark.shared
@on_each_node
def test_in_a_pipeline_the_streams_stay_apart_and_plain(cluster, node):
    data = bytes(range(256)) * 12_000
    result = cluster.gpu("run", "--on", node, "--", "sh", "-c", "echo oops >&2; cat; echo late >&2", input=data)
    assert os.fsencode(result.stdout) == data
    assert result.stderr == "oops\nlate\n"


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_detached_job_has_a_terminal_and_a_whole_log(cluster):
    script = "test -t 0 && test -t 1 && echo terminal; echo error >&2; seq 200000"
    lease = cluster.detach("run", "--on", "n2", "--", "sh", "-c", script)
    expected = "terminal\nerror\n" + "".join(f"{n}\n" for n in range(1, 200001))
    assert cluster.gpu("logs", lease, "-f").stdout == expected
    assert cluster.gpu("logs", lease).stdout == expected


def test_instant_jobs_lose_no_output_and_share_no_gpu(cluster):
    script = (
        'mkdir "held.$HOSTNAME.$CUDA_VISIBLE_DEVICES" && echo "job $0" && rmdir "held.$HOSTNAME.$CUDA_VISIBLE_DEVICES"'
    )
    jobs = [cluster.spawn("gpu", "run", "--", "sh", "-c", script, str(n)) for n in range(14)]
    assert [job.communicate()[0] for job in jobs] == [b"job %d\n" % n for n in range(14)]
    assert [lease["state"] for lease in cluster.json("history")] == ["completed"] * 14
    eventually(lambda: not cluster.job_files(), cluster.job_files)


@pytest.mark.shared
@pytest.mark.only("n2")
def test_output_through_a_tee_that_outlives_the_script_is_kept(cluster):
    lease = cluster.detach("run", "--", "bash", "-c", "exec > >(tee copy); echo result")
    assert cluster.gpu("logs", lease, "-f").stdout == "result\n"
    assert cluster.written("copy") == "result"


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_script_without_a_first_line_runs_as_in_a_shell(cluster):
    (cluster.project / "plain").write_text('echo "got $1"\n')
    (cluster.project / "plain").chmod(0o755)
    assert cluster.gpu("run", "./plain", "-g").stdout == "got -g\n"


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_reader_that_has_had_enough_stops_the_job(cluster):
    lease = cluster.next_id()
    script = "gpu run -- sh -c 'while echo y; do sleep 0.01; done' | head -1; exit ${PIPESTATUS[0]}"
    assert cluster.run("bash", "-c", script, code=141).stdout == "y\n"
    cluster.reaches(lease, "released")


@pytest.mark.shared
@pytest.mark.only("n2")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_client_stops_the_job(cluster, number):
    lease = cluster.next_id()
    client = cluster.spawn("gpu", "run", "--on", "n2", "--", "sh", "-c", "echo $$; exec sleep 600")
    pid = client.stdout.readline()
    client.send_signal(number)
    assert client.wait() == 128 + number
    assert not is_running(pid)
    assert cluster.lease(lease)["state"] == "released"


@pytest.mark.shared
@pytest.mark.only("n2")
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_a_running_job_outlives_its_client(cluster, number):
    lease = cluster.next_id()
    client = cluster.spawn("gpu", "run", "--", *UNTIL_DONE)
    cluster.written(f"started.{lease}")
    cluster.reaches(lease, "running")
    os.killpg(client.pid, number)
    client.wait()
    assert cluster.lease(lease)["state"] == "running"
    cluster.finish()
    cluster.gpu("wait", lease)


def test_a_secret_reaches_the_job_and_nothing_that_others_read(cluster):
    secret = "hunter2-" + os.urandom(8).hex()
    script = f'echo "$TOKEN" > seen; {UNTIL_DONE[-1]}'
    lease = cluster.detach("run", "--on", "n2", "--", "sh", "-c", script, env={"TOKEN": secret})
    assert cluster.written("seen") == secret
    assert [oct(path.stat().st_mode & 0o777) for path in cluster.job_files()] == ["0o600"]
    assert secret not in subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True).stdout
    assert secret not in cluster.tmux("n2", "show-environment", "-g")
    cluster.finish()
    cluster.gpu("wait", lease)
    eventually(lambda: not cluster.job_files())
    kept = [path for node in cluster.nodes for path in cluster.state_dir(node).rglob("*") if path.is_file()]
    assert len(kept) > 5
    assert [path for path in kept if secret.encode() in path.read_bytes()] == []


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_directory_that_goes_while_the_job_waits_fails_it_loudly(cluster):
    (cluster.project / "brief").mkdir()
    cluster.hold("-g", "4")
    lease = cluster.detach("run", "--on", "n1", "--chdir", "brief", "--", "true")
    (cluster.project / "brief").rmdir()
    cluster.finish()
    assert "could not start on n1: its directory is no longer there" in cluster.gpu("wait", lease, code=1).stderr


def test_with_no_config_this_machines_gpus_are_used(lab):
    lab.boot(solo=3)
    racers = [lab.spawn("gpu", "run", "--", "sh", "-c", "echo $CUDA_DEVICE_ORDER") for _ in range(3)]
    assert [racer.communicate() for racer in racers] == [(b"PCI_BUS_ID\n", b"")] * 3
    assert [len(node["gpus"]) for node in lab.status()["nodes"]] == [3]
    assert not lab.config.exists()


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has a real NVIDIA driver")
def test_with_no_config_and_no_driver_it_says_what_to_do(lab):
    lab.boot(laptop=1)
    (lab.bin / "nvidia-smi").unlink()
    result = lab.gpu("status", env={"PATH": str(lab.bin), "LD_LIBRARY_PATH": ""}, code=69)
    assert "gpu init HOST" in result.stderr
    assert not lab.state_dir("laptop").exists()


@pytest.mark.shared
def test_a_loop_that_reads_a_file_keeps_what_the_job_did_not_read(cluster):
    (cluster.project / "list").write_text("a\n1\nb\n2\n")
    loop = """while read name; do gpu run --on n2 -- sh -c 'read n; echo $0$n' $name; done < list"""
    assert cluster.run("bash", "-c", loop).stdout == "a1\nb2\n"


@pytest.mark.shared
@pytest.mark.only("n2")
def test_joined_streams_keep_their_order_and_closed_ones_do_no_harm(cluster):
    job = "gpu run -- sh -c 'for n in 1 2 3; do echo out$n; echo err$n >&2; done'"
    assert cluster.run("sh", "-c", f"{job} 2>&1").stdout.split() == ["out1", "err1", "out2", "err2", "out3", "err3"]
    assert cluster.run("sh", "-c", f"{job} >&- <&-").stderr.split() == ["err1", "err2", "err3"]


@pytest.mark.shared
@pytest.mark.only("n1")
def test_a_job_outlives_the_ssh_session_that_started_it(cluster):
    lease = cluster.next_id()
    job = "echo $$ > pid; while echo working; do sleep 0.05; done"
    ssh = cluster.spawn("ssh", "n1", f"cd {cluster.project}; gpu run -- sh -c '{job}'; echo $? > code")
    assert ssh.stdout.readline() == b"working\n"
    ssh.kill()
    assert cluster.written("code") == "141"
    assert (cluster.lease(lease)["state"], is_running(cluster.written("pid"))) == ("running", True)


@pytest.mark.shared
@pytest.mark.only("n2")
def test_a_crash_is_reported_and_the_last_lease_needs_no_id(cluster):
    result = cluster.gpu("run", "--", "sh", "-c", "echo last words; kill -SEGV $$", code=139)
    assert "killed by signal 11" in result.stderr
    assert cluster.gpu("logs").stdout == "last words\n"
    assert "failed (139, SIGSEGV)" in cluster.gpu("history").stdout
