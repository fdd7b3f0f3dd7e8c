"""The fault simulation. If a seed fails, `scripts/simulate-faults SEED-SEED` prints all that happened in it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.take_overs import WorldOfTakeOvers
from tests.simulation.world import simulate

SEEDS, EACH, TAKE_OVER_SEEDS = 24, 12, 12
RARE_TAKE_OVERS = {
    "a sweep comes after its members were found": 1855,
    "the copy was made while the disk was full": 4090,
    "two coordinators have started one job": 7160,
    "a coordinator restarts while it recovers, and its older copy is used": 8610,
}


@pytest.mark.parametrize("first", range(0, SEEDS, EACH))
def test_promises_hold_through_faults_and_then_all_finishes(first):
    worlds = [simulate(seed) for seed in range(first, first + EACH)]
    assert sum(len(world.promises.runs()) for world in worlds) > 3 * EACH


@pytest.mark.parametrize("first", range(0, TAKE_OVER_SEEDS, EACH))
def test_no_gpu_has_two_holders_and_no_id_two_leases_however_people_take_over(first):
    worlds = [simulate(seed, WorldOfTakeOvers) for seed in range(first, first + EACH)]
    assert sum(len(world.machines) - 1 for world in worlds) > EACH / 2


@pytest.mark.parametrize("story", RARE_TAKE_OVERS)
def test_a_rare_take_over_keeps_the_promises(story):
    assert simulate(RARE_TAKE_OVERS[story], WorldOfTakeOvers).promises.runs()


def test_a_seed_tells_the_same_story_in_any_process():
    def story(hash_seed):
        words = [sys.executable, "-m", "scripts.simulate_faults", "1-1"]
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.run(words, cwd=Path(__file__).parents[2], env=env, capture_output=True, check=True).stdout

    assert story("1") == story("2") == "\n".join([*simulate(1).story, ""]).encode()
