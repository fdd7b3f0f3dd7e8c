import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from gpucoord.node_programs.common import procs


@pytest.mark.only("n2")
def test_a_new_coordinator_works_without_the_parts_of_libraries_that_it_leaves_out(cluster):
    """The other tests fork their coordinators from a process that has loaded everything."""
    cluster.gpu("serve", "--stop")
    cluster.configure(more='[[hooks]]\nkind = "command"\ncommand = ["true"]\n')  # A hook's name is a digest.
    subprocess.run(["ssh-keygen", "-H", "-f", cluster.root / "known_hosts"], capture_output=True, check=True)
    cluster.gpu("serve", "-d")
    assert cluster.gpu("run", "--", "printenv", "HOSTNAME").stdout == "n2\n"
    pid = cluster.status()["coordinator"]["pid"]
    assert not [each for each in procs.everything() if (each.parent, each.name) == (pid, "ssh")], "asyncssh has failed"
    mapped = Path(f"/proc/{pid}/maps").read_text()
    assert "/_rust." in mapped and "/_ssl." not in mapped
    assert "/_hashlib." not in mapped or not find_spec("_sha1")
