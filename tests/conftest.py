import gc
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from gpucoord.config.live import LiveConfig
from gpucoord.ledger.file import open_database
from tests.support.chat import Chat
from tests.support.cluster import Cluster
from tests.support.desk import Desk
from tests.support.installation import SYSTEM_PYTHON, shared_installation, skip_without_accounts
from tests.support.nvml import build_nvml
from tests.support.shared_lab import SharedLab
from tests.support.site import Site
from tests.support.warm.node_python import node_python

CHECKOUT = Path(__file__).parents[1]
SHARED_LAB = SharedLab()

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.register_profile("deep", derandomize=False, max_examples=10_000, parent=settings.get_profile("seeded"))
settings.register_profile("quick", max_examples=30, parent=settings.get_profile("seeded"))
settings.load_profile("seeded")

# Under nohup, or in a script's background, these signals are ignored. Every process of the tests would inherit that.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_configure(config):
    config.addinivalue_line("markers", "in_lab: given to every test that uses the fixture `sshd`, directly or not")
    config.addinivalue_line("markers", "only(node): the fixture `cluster` leaves its other node out of the config")
    config.addinivalue_line("markers", "shared: the fixture `cluster` gives a lab that other tests use too")
    config.addinivalue_line("markers", "thorough: it takes seconds of CPU time, so `--quick` leaves it out")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The garbage collector would walk through all the modules that the tests import, again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # -m, -k and xdist all read these marks
def pytest_collection_modifyitems(items):
    for item in items:
        if "sshd" in item.fixturenames:
            item.add_marker("in_lab")
        if item.path.parent.name == "simulation":
            item.add_marker("thorough")
        # With `--dist loadgroup`, one worker gets all tests that share a lab, so that the lab is started only once.
        if "real_slurm" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("slurm"))
        if name := shared_lab_of(item):
            item.add_marker(pytest.mark.xdist_group(name))
    # Long tests go first, so that no worker is still busy with one when the others have finished. The longest are
    # those that ask for a timeout of their own.
    items.sort(key=shared_lab_of)
    items.sort(key=lambda item: [not item.get_closest_marker(mark) for mark in ("timeout", "in_lab", "thorough")])


@pytest.hookimpl(tryfirst=True)  # before the fixtures end
def pytest_runtest_teardown(item, nextitem):
    SHARED_LAB.is_wanted_next = bool(nextitem) and shared_lab_of(nextitem) == shared_lab_of(item)


def managed_nodes(item):
    return only.args if (only := item.get_closest_marker("only")) else ()


def shared_lab_of(item):
    """Return a name for the lab that this test shares, or "" if it shares none."""
    return "-".join(["shared", *managed_nodes(item)]) if item.get_closest_marker("shared") else ""


@pytest.fixture(scope="session")
def sshd():
    """Whatever starts an sshd asks for this fixture. `scripts/test --quick` leaves those tests out."""


@pytest.fixture(scope="session")
def nvml():
    with tempfile.TemporaryDirectory(prefix="gpunvml-", dir="/tmp") as folder:
        yield build_nvml(folder)


@pytest.fixture(scope="session")
def new_lab(sshd, nvml):
    """A function that makes a lab with no nodes. Nodes run Python 3.8, if `scripts/test` has found one."""
    python = os.environ.get("GPUCOORD_OLDEST_PYTHON") or sys.executable
    with node_python(python, nvml) as python3:
        yield lambda: Cluster(python, nvml, python3)


@pytest.fixture(scope="session")
def shared_lab(new_lab):
    yield SHARED_LAB
    SHARED_LAB.close()


@pytest.fixture
def lab(new_lab):
    with new_lab() as lab:
        yield lab


@pytest.fixture
def cluster(new_lab, shared_lab, request):
    """A coordinator for two nodes. The user is logged in on n1, which has 4 GPUs. n2 has 2.

    With the mark `only("n1")` or `only("n2")`, the coordinator has just that node, and the lab costs half as much.
    With the mark `shared`, other tests have used the lab before: see docs/development.md.
    """

    def boot(lab):
        lab.managed = managed_nodes(request.node)
        return lab.boot(n1=4, n2=2)

    if request.node.get_closest_marker("shared"):
        with shared_lab.borrow(lambda: boot(new_lab())) as lab:
            yield lab
    else:
        yield boot(request.getfixturevalue("lab")).serve()


@pytest.fixture(scope="session")
def system_python3(nvml):
    skip_without_accounts()
    with node_python(SYSTEM_PYTHON, nvml) as python3:
        yield python3


@pytest.fixture(scope="session")
def installation(system_python3):
    with shared_installation(system_python3) as python:
        yield python


@pytest.fixture
def site(sshd, installation, nvml, system_python3):
    """A lab with separate Unix accounts. `site.build` makes its machines and accounts."""
    with Site(installation, nvml, system_python3) as site:
        yield site


@pytest.fixture
def team(site):
    """ann runs the coordinator on n1, for n1 and n2. bob has joined, and eve has not. Homes are not shared."""
    site.build(n1=2, n2=2).serve().bob.join()
    return site


@pytest.fixture(scope="session")
def captures():
    folder = CHECKOUT.parent / "shared" / "captures"
    if not folder.is_dir():
        pytest.skip("the real nvidia-smi captures are not beside this checkout")
    return folder


@pytest.fixture
def chat():
    with Chat() as server:
        yield server


@pytest.fixture
def desk(tmp_path):
    (tmp_path / "config.toml").write_text('[[hooks]]\nkind = "command"\ncommand = "true"')
    with open_database(tmp_path / "ledger.db", "here") as db:
        db.execute("PRAGMA synchronous = OFF")
        yield Desk(db, LiveConfig(tmp_path / "config.toml"))
