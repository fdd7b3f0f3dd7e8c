"""A job runs where its directory is the same directory, and says so where it is not."""

import pytest

from tests.support.waiting import eventually


@pytest.fixture
def apart(lab):
    """n2 has a project directory of its own, with the same name."""
    lab.add_node("n2", 2).sshd.launcher = lab.own_disk_at(lab.project)
    return lab.boot(n1=1)


def test_a_job_waits_rather_than_run_in_another_directory_of_the_same_name(apart):
    apart.serve().hold()
    lease = apart.detach("run", "--", "printenv", "HOSTNAME")
    assert "n2 has room, but it does not share this directory" in apart.lease(lease)["reason"]
    assert "To send the project there, add --anywhere" in apart.gpu("run", "-g", "2", "--", "true", code=2).stderr
    apart.finish()
    assert apart.gpu("logs", "-f", lease).stdout == "n1\n"


def test_chdir_on_a_named_node_is_that_nodes_directory_as_it_is(apart):
    result = apart.serve().gpu("run", "--on", "n2", "--chdir", ".", "--", "sh", "-c", "pwd; ls")
    assert result.stdout == f"{apart.project}\n"
    assert "n2 does not share this directory" in result.stderr
    (apart.project / "only-here").mkdir()
    assert (
        "on n2, there is no directory" in apart.gpu("run", "--on", "n2", "--chdir", "only-here", "true", code=2).stderr
    )


def test_a_shell_opens_on_any_node_if_need_be_in_the_home(apart):
    assert f"that node's {apart.nodes['n2'].home}" in apart.serve().gpu("reserve", "-d", "-g", "2").stderr


def test_off_the_nodes_a_job_gets_the_login_environment(apart):
    with (apart.nodes["n2"].home / ".profile").open("a") as profile:
        profile.write("export FROM_LOGIN=yes\n")
    apart.serve(nodes=["n2"])
    laptop = ["unshare", "--uts", "sh", "-c", 'hostname laptop && exec "$@"', "-", "gpu", "run", "-e", "GIVEN=too"]
    report = ["--", "sh", "-c", 'echo "$PWD $FROM_LOGIN $GIVEN [$LOCAL]"']
    result = apart.run(*laptop, "--chdir", "/nowhere/..", *report, env={"LOCAL": "only"})
    assert result.stdout == "/ yes too []\n"
    assert "does not share this directory" in result.stderr
    assert apart.run(*laptop, "--chdir", str(apart.project), *report).stdout == f"{apart.project} yes too []\n"
    assert "not a node" in apart.run(*laptop[:7], "reserve", "--export", code=2).stderr


@pytest.mark.only("n2")
def test_a_shared_directory_that_cannot_be_written_is_still_recognised(cluster):
    assert cluster.gpu("run", "--on", "n2", "--", "pwd", cwd="/proc/sys").stderr == ""


def test_nodes_that_share_a_home_keep_their_leases_apart(lab):
    home = lab.add_node("n1", 1).home
    other = lab.add_node("n2", 1)
    other.env["HOME"] = str(home)
    other.sshd.launcher = lab.own_disk_at(other.home)
    lab.boot().serve()
    first = lab.hold()
    assert lab.gpu("run", "--", "printenv", "HOSTNAME").stdout == "n2\n"
    assert lab.lease(first)["state"] == "running"
    lab.gpu("release", first)
    eventually(lambda: not lab.job_files(), lab.job_files)
