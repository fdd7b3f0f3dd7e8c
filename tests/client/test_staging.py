"""What a user is told when too few nodes can take their job."""

import pytest

from gpucoord.client.submit.job import Job
from gpucoord.client.submit.staging import Stager
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.model.request import Kind, Request
from gpucoord.ssh.login import LoginNeeded
from gpucoord.ssh.node_access import NodeAccess

READY = {"directory": "/project", "shared": True}
UNSHARED = {"problem": "unshared", "summary": "unshared", "unshared": True}
SAME_PATH = UNSHARED | {"would_run": True}
NO_COMMAND = {"problem": "there is no command x", "summary": "no command"}


def refusal(chdir=".", **results):
    nodes = {name: NodeAccess(name, None if name == "here" else object) for name in results}
    stager = Stager("token", Job(["x"], chdir, request=Request(Kind.JOB)), nodes)
    stager.results = results
    return stager.refusal()


@pytest.mark.parametrize(
    ("results", "kind", "start", "end"),
    [
        ({"n3": UNSHARED}, BadRequest, "n3 does not share this directory", "same path there, and add --on n3"),
        ({"n3": UNSHARED, "n2": SAME_PATH}, BadRequest, "n2, n3 do not share", "same path on n2, add --on n2"),
        ({"n1": READY, "n2": SAME_PATH}, BadRequest, "n2 does not share this directory, and too few", "--on n1,n2"),
        ({"n2": SAME_PATH, "chdir": None}, BadRequest, "n2 does not share", "add --anywhere"),
        ({"n2": UNSHARED, "n3": NO_COMMAND}, BadRequest, "on n3, there is", "no command x"),
        ({"a": NO_COMMAND, "here": NO_COMMAND | {"is_unwritable": True}}, GpuError, "there is", "no command x"),
        ({"n1": GpuError("n1 is slow"), "n2": UNSHARED}, GpuError, "n1 is slow; n2 does not", "this directory"),
        ({"n1": GpuError("n1 is slow"), "n2": LoginNeeded("log in to n2")}, LoginNeeded, "log in", "n2"),
    ],
)
def test_the_refusal_names_the_cause_that_the_user_can_act_on(results, kind, start, end):
    error = refusal(**results)
    assert type(error) is kind
    assert str(error).startswith(start) and str(error).endswith(end)
