"""Changing the config under a running coordinator."""

from tests.support.waiting import eventually


def names(lab):
    return [node["name"] for node in lab.status()["nodes"]]


def test_edits_apply_and_a_broken_one_leaves_the_old_settings(lab):
    lab.boot(n1=1, n2=1).serve(nodes=["n1"])
    lab.configure()
    lab.node_reaches("n2", "up")
    for broken in ("[nodes.n1\n", ""):
        lab.config.write_text(broken)
        assert "the old settings stay in force" in lab.gpu().stderr
        assert names(lab) == ["n1", "n2"]
    assert "is empty or gone" in lab.gpu("doctor", code=1).stdout
    lab.gpu("run", "--on", "n2", "--", "true")
    lab.configure(nodes=["n2"])
    eventually(lambda: names(lab) == ["n2"])
    assert lab.gpu().stderr == ""


def test_node_add_and_remove_keep_every_comment(lab):
    lab.boot(n1=1, n2=1).serve(nodes=["n1"])
    original = b"\xef\xbb\xbf# our lab\r\n[nodes.n1]  # under the desk\r\n"
    lab.config.write_bytes(original)
    lab.gpu("node", "add", "big=n2")
    assert lab.config.read_bytes() == original + b'\r\n[nodes.big]\r\nssh = "n2"\r\n'
    lease = lab.hold("--on", "big")
    assert f"still has lease {lease}" in lab.gpu("node", "remove", "big", code=1).stderr
    lab.gpu("node", "remove", "n1")
    assert b"# under the desk" in lab.config.read_bytes()
    assert names(lab) == ["big"]


def test_a_node_that_leaves_the_config_is_watched_until_its_leases_end(cluster):
    lease = cluster.hold("--on", "n2")
    cluster.configure(nodes=["n1"])
    assert "no longer in the config" in cluster.node_reaches("n2", "drained")["detail"]
    cluster.finish()
    cluster.gpu("wait", lease)
    eventually(lambda: names(cluster) == ["n1"])
    assert cluster.job_files() == []


def test_a_team_of_one_keeps_its_machine_and_its_job_when_it_adds_a_node(lab):
    lab.boot(n1=1, n2=1)
    lease = lab.hold()
    [here] = names(lab)
    lab.gpu("serve", "--stop")
    lab.gpu("node", "add", "n2")
    assert names(lab) == [here, "n2"]
    lab.node_reaches("n2", "up")
    assert lab.gpu("run", "--", "printenv", "HOSTNAME").stdout == "n2\n"
    lab.finish()
    lab.gpu("wait", lease)
