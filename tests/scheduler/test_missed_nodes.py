from dataclasses import replace

from gpucoord.model.settings import Quota, Quotas
from gpucoord.model.snapshot import Snapshot
from gpucoord.scheduler import missed_nodes
from tests.support.builders import node, queued

NODES = tuple(node(name, ".") for name in ("n1", "n2", "n3", "n4"))
ASKED = {"nodes": ("n1",), "files_on": ("n1",), "missed": ("n2", "n3"), "ruled_out": {"n2": "down", "n3": "down"}}


def add(lease, ready, ruled_out=None, **limits):
    quotas = Quotas(nodes={name: Quota(max_time=seconds) for name, seconds in limits.items()})
    return missed_nodes.add(lease, ready, ruled_out or {}, Snapshot(NODES, (), quotas=quotas))


def usable(lease):
    return [each.name for each in NODES if lease.may_use(each.name)]


def test_only_missed_nodes_are_added_and_each_only_once():
    lease = add(queued(1, **ASKED), {"n2": "disk", "n4": None}, {"n3": "no command"})
    assert (usable(lease), lease.ruled_out) == (["n1", "n2"], {"n3": "no command"})
    assert (lease.staging.files_on, lease.staging.own_disks) == (("n1", "n2"), {"n2": "disk"})
    assert add(lease, {"n2": None, "n3": None}) == lease


def test_a_job_that_has_run_stays_with_its_files():
    lease = replace(queued(1, preemptible=True, own_disks={"n1": "a"}, **ASKED), attempt=1)
    lease = add(lease, {"n2": "a", "n3": "b"})
    assert (usable(lease), lease.staging.files_on) == (["n1", "n2"], ("n1", "n2", "n3"))


def test_no_added_node_stops_the_job_sooner_than_its_owner_was_told():
    lease = add(queued(1, time_s=60, max_time={"n1": 600}, **ASKED), {"n2": None, "n3": None}, n1=600, n2=900, n3=300)
    assert (usable(lease), lease.admission.max_time) == (["n1", "n2"], {"n1": 600, "n2": 900})
