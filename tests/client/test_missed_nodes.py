"""A job that waits is also handed to the nodes that did not get it when it was submitted."""

import signal

from tests.support.projects import write
from tests.support.waiting import eventually

WHERE = ("--", "printenv", "HOSTNAME")


def test_a_job_whose_one_node_wedges_goes_to_the_node_that_was_slow_to_answer(lab):
    lab.boot(n1=1, n2=1).serve(coordinator='timeout = "4s"')
    lab.gpu("run", "--on", "n2", "true")  # The coordinator's links are open now, so the slow login is the client's.
    bashrc, once = lab.nodes["n2"].home / ".bashrc", lab.nodes["n2"].home / "once"
    bashrc.write_text(f"rm {once} 2>/dev/null && sleep 600\n{bashrc.read_text()}")
    for flags in ((), ("-d",)):
        lab.nodes["n1"].set_driver()
        lab.gpus_reach("n1", ["free"])
        lab.gpus_reach("n2", ["free"])
        once.touch()
        lab.nodes["n1"].set_driver("wedged")
        result = lab.gpu("run", *flags, *WHERE)
        assert (lab.gpu("logs", "-f", result.stdout.strip()) if flags else result).stdout == "n2\n"


def test_a_node_that_returns_gets_the_jobs_that_wait_unless_their_code_has_changed(lab):
    lab.boot(n1=1, n2=1).serve()
    lab.hold("--on", "n1")
    lab.nodes["n2"].set_driver("mismatch")
    lab.node_reaches("n2", "error")
    detached = lab.detach("run", *WHERE[1:])
    lab.signal_sshd("n2", signal.SIGKILL)
    lab.node_reaches("n2", "unreachable")
    write(lab.project, {"lib.py": "old"})
    outdated = lab.spawn("gpu", "run", "cat", "lib.py")
    eventually(lambda: lab.ask("track", lease="3"))
    write(lab.project, {"lib.py": "new"})
    sweep = lab.spawn("gpu", "run", "--array", "0-1", *WHERE)
    eventually(lambda: lab.ask("track", lease="4"))
    lab.nodes["n2"].set_driver()
    lab.nodes["n2"].start()
    assert sweep.wait() == 0
    assert [lab.gpu("logs", "-f", each).stdout for each in (detached, "4.0", "4.1")] == ["n2\n"] * 3
    eventually(lambda: "its code had changed" in lab.lease("3")["reason"])
    lab.gpu("release", "1")
    assert outdated.communicate()[0] == b"old"
