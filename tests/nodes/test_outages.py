"""Running work outlives the coordinator and the links."""

import os
import signal

from gpucoord.demo import driver
from gpucoord.node_programs.common import host
from tests.support.user import UNTIL_DONE
from tests.support.waiting import eventually, is_running


def test_a_restarted_coordinator_catches_up_with_what_it_missed(cluster):
    ends_meanwhile = cluster.detach("run", "-g", "4", "--", "sh", "-c", f"{UNTIL_DONE[-1]}; exit 6")
    goes_on = cluster.detach("run", "--on", "n2", "--", "sleep", "600")
    queued = cluster.detach("run", "-g", "4", "--", "sh", "-c", "echo once >> runs")
    pid = cluster.written(f"started.{ends_meanwhile}")
    cluster.kill_coordinator()
    assert "gpu serve -d" in cluster.gpu("status", code=69).stderr
    cluster.finish()
    eventually(lambda: not is_running(pid))

    cluster.restart_coordinator()
    cluster.gpu("wait", ends_meanwhile, code=6)
    cluster.gpu("wait", queued)
    assert cluster.written("runs") == "once"
    cluster.gpu("release", goes_on)
    assert cluster.reaches(goes_on, "released")["exit_code"] == 143


def test_foreground_clients_ride_out_a_stopped_coordinator(cluster):
    running = cluster.spawn("gpu", "run", "-g", "4", "--", "sh", "-c", f"echo begun; {UNTIL_DONE[-1]}; exit 8")
    assert running.stdout.readline() == b"begun\n"
    waiting = cluster.spawn("gpu", "run", "-g", "4", "--", "echo", "at last")
    assert b"waits" in waiting.stderr.readline()
    cluster.gpu("serve", "--stop")
    assert b"lost the coordinator" in waiting.stderr.readline()
    cluster.finish()
    assert running.wait() == 8

    cluster.restart_coordinator()
    assert waiting.communicate()[0] == b"at last\n"


def test_a_cut_link_ends_no_lease_and_holds_up_no_other_node(cluster):
    client = cluster.spawn("gpu", "run", "--on", "n2", "--", "sh", "-c", f"echo one; {UNTIL_DONE[-1]}; echo two")
    assert client.stdout.readline() == b"one\n"
    cluster.signal_sshd("n2", signal.SIGKILL)
    eventually(lambda: "Connection refused" in cluster.gpu().stdout)
    assert (cluster.node("n2")["state"], cluster.states("n2")) == ("unreachable", ["leased", "unknown"])
    cluster.gpu("run", "--", "true")
    assert "n2 is unreachable" in cluster.gpu("run", "--on", "n2", "--", "true", code=1).stderr

    cluster.kill_coordinator()
    cluster.restart_coordinator()
    assert cluster.states("n2") == ["leased", "unknown"]
    cluster.finish()
    cluster.nodes["n2"].start()
    assert (client.communicate()[0], client.returncode) == (b"two\n", 0)
    cluster.reaches("1", "completed")


def test_a_frozen_link_is_noticed_and_a_release_waits_for_the_node(lab):
    lab.boot(n1=1, n2=2).serve(coordinator='timeout = "4s"')
    released, forced = lab.hold("--on", "n2"), lab.hold("--on", "n2")
    pids = [lab.written(f"started.{lease}") for lease in (released, forced)]
    lab.signal_sshd("n2", signal.SIGSTOP)
    lab.gpu("run", "--", "true")
    lab.node_reaches("n2", "unreachable")
    assert "stops when it is back" in lab.gpu("release", released).stderr
    lab.gpu("release", "--force", forced)
    assert [lab.lease(lease)["state"] for lease in (released, forced)] == ["stopping", "lost"]

    lab.signal_sshd("n2", signal.SIGCONT)
    lab.reaches(released, "released")
    eventually(lambda: not any(map(is_running, pids)))


def test_a_start_that_never_arrived_is_not_made_late_over_other_work(lab):
    lab.boot(n1=1).serve()
    [gate] = lab.node_programs("gate")
    os.kill(gate, signal.SIGSTOP)
    lab.spawn("gpu", "run", "--", "sh", "-c", "echo once >> runs")
    eventually(lambda: [lease["state"] for lease in lab.status()["leases"]] == ["starting"])
    by_hand = lab.work_by_hand("n1", 0)
    lab.kill_coordinator()
    lab.restart_coordinator()
    eventually(lambda: "unleased" in (lab.lease("1")["reason"] or ""), lambda: lab.lease("1"))

    os.kill(gate, signal.SIGCONT)  # it now reads the old order
    eventually(lambda: not is_running(gate))
    assert not (lab.project / "runs").exists()
    by_hand.kill()
    lab.gpu("wait", "1")
    assert lab.written("runs") == "once"


def test_a_new_boot_id_is_proof_that_a_lease_is_lost(cluster):
    lease = cluster.hold("--on", "n2")
    cluster.kill_coordinator()
    [record] = cluster.state_dir("n2").glob("runs/*/main.window")
    record.write_text(record.read_text().replace(host.boot_id(), "0" * 36))
    cluster.restart_coordinator()
    assert cluster.reaches(lease, "lost")["reason"] == "the node rebooted"


def test_a_node_does_not_start_its_own_coordinator_while_the_real_one_is_away(cluster):
    cluster.gpu("serve", "--stop")
    assert "is a node of" in cluster.gpu("run", "--", "true", env=cluster.nodes["n2"].env, code=69).stderr


def test_a_request_that_waits_on_a_node_survives_a_drop_of_that_nodes_link(cluster):
    cluster.hold("--on", "n2", "-g", "2")
    waiting = cluster.spawn("gpu", "run", "--on", "n2", "--", "echo", "at last", env=cluster.nodes["n2"].env)
    assert b"waits" in waiting.stderr.readline()
    cluster.signal_sshd("n2", signal.SIGKILL)
    cluster.node_reaches("n2", "unreachable")
    cluster.nodes["n2"].start()
    cluster.finish()
    assert waiting.communicate()[0] == b"at last\n"


def test_compiled_code_that_was_cut_short_on_a_node_is_made_again(cluster):
    cluster.gpu("run", "--on", "n2", "--", "true")
    [cache] = (cluster.state_dir("n2") / "lib").glob("supervisor-*.cpython-*")
    cache.write_bytes(cache.read_bytes()[:1000])
    server = cluster.tmux("n2", "list-commands", "-F", "#{pid}").split()[0]
    cluster.tmux("n2", "kill-server")  # otherwise the next supervisor would be forked, and would read no code
    eventually(lambda: not is_running(server))
    assert cluster.gpu("run", "--on", "n2", "--", "echo", "fine").stdout == "fine\n"
    assert cache.stat().st_size > 1000


def test_a_drained_gpu_stays_drained_when_another_drops_out_and_the_driver_renumbers(lab):
    lab.boot(n1=3).serve().gpu("node", "drain", "n1:1")
    listing = lab.nodes["n1"].driver / "gpus"
    driver.replace_file(str(listing), listing.read_text().partition("\n")[2])
    lab.gpus_reach("n1", ["unhealthy", "drained", "free"])
    assert lab.gpu("run", "printenv", "CUDA_VISIBLE_DEVICES").stdout == f"{lab.nodes['n1'].uuids[2]}\n"
