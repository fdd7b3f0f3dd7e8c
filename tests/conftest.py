import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.cluster import Cluster
from tests.support.nvml import build_nvml

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=300)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    return build_nvml(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def lab(nvml):
    """No nodes yet. They get the oldest Python that nodes may have, which `scripts/test` looks for."""
    with Cluster(os.environ.get("GPUCOORD_OLDEST_PYTHON") or sys.executable, nvml) as cluster:
        yield cluster


@pytest.fixture
def cluster(lab):
    """A coordinator for n1, where the user is logged in and which has 4 GPUs, and n2, which has 2."""
    return lab.boot(n1=4, n2=2).serve()


@pytest.fixture(scope="session")
def captures():
    folder = Path(__file__).parents[2] / "shared" / "captures"
    if not folder.is_dir():
        pytest.skip("the real nvidia-smi captures are not beside this checkout")
    return folder
