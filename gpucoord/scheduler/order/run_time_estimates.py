"""How long work is likely to run, from its declared time and its owner's earlier runs."""

import math
from statistics import median

from gpucoord.common.units import HOUR
from gpucoord.model.lease import Lease
from gpucoord.model.use.past_use import SHORT_S, History

USED_OF_LIMIT = 0.25  # people declare more time than they use
FIRST_GUESS_S = 12.0 * HOUR  # for a first job with no declared time


def expected_run(lease: Lease, history: History) -> float:
    """Return the mean of similar runs and of one guess, which comes from --time or the owner's other runs."""
    declared, runs = lease.request.time_s, history.runs_like(lease)
    if declared is not None:
        return min(declared, (sum(runs) + declared * USED_OF_LIMIT) / (len(runs) + 1))
    others = history.runs_of_owner(lease)
    guess = (sum(others) + FIRST_GUESS_S) / (len(others) + 1)
    return (sum(runs) + guess) / (len(runs) + 1)


def is_short(lease: Lease, history: History) -> bool:
    """Whether the declared time or earlier runs show that the work is short. A guess does not count."""
    if lease.request.time_s is not None and lease.request.time_s <= SHORT_S:
        return True
    runs = history.runs_like(lease)
    return bool(runs) and sum(runs) <= SHORT_S * len(runs)


def likely_length(lease: Lease, history: History, so_far: float = 0) -> float:
    """Return the median of the similar runs that lasted longer than `so_far`, or infinity if there are none."""
    longer = [seconds for seconds in history.runs_like(lease) if seconds > so_far]
    return median(longer) if longer else math.inf
