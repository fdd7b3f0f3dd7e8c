"""Which of a node's GPUs go together best, by the links of `nvidia-smi topo -m`."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import combinations

from gpucoord.model.snapshot import Gpu

PCIE = {"PIX": 5, "PXB": 4, "PHB": 3, "NODE": 2, "SYS": 1, "SOC": 1}
UNKNOWN, NVLINK = PCIE["NODE"], 5  # NVLINK is added to the number of bonded links
UNKNOWN_DISTANCE = 2  # the same as between GPUs on one CPU socket
EXACT_UP_TO = 16  # among more GPUs than this, the search is greedy

Table = tuple[tuple[int, ...], ...]


def best_connected(pool: Sequence[Gpu], size: int, dislikes: tuple[int, ...] = ()) -> list[Gpu]:
    """Return the set whose weakest link is strongest, then its next weakest, and so on.

    Among equal sets, it has the weakest links to the GPUs that are left, so that linked groups stay whole.
    Among sets that are equal in that too, it has the least `dislikes`, which has a number for each GPU of the pool.
    """
    if size >= len(pool):
        return list(pool)
    table = tuple(tuple(_strength(_link(one, other)) for other in pool) for one in pool)
    return [pool[position] for position in _best(table, size, dislikes or (0,) * len(pool))]


def distance(gpus: Sequence[Gpu]) -> int:
    """Return how far apart the farthest two GPUs are: 0 for NVLink, 1 for a PCIe switch, 2 for a socket, or 3."""
    return max((_distance(_link(one, other)) for one, other in combinations(gpus, 2)), default=0)


def _link(one: Gpu, other: Gpu) -> str:
    links, index = one.reading.links, other.reading.index
    return "X" if one is other else links[index] if index < len(links) else ""


@cache
def _strength(link: str) -> int:
    return 0 if link == "X" else NVLINK + int(link[2:]) if link.startswith("NV") else PCIE.get(link, UNKNOWN)


@cache
def _distance(link: str) -> int:
    return sum(_strength(link) < each for each in (NVLINK + 1, PCIE["PXB"], PCIE["NODE"]))


@lru_cache(maxsize=512)
def _best(table: Table, size: int, dislikes: tuple[int, ...]) -> tuple[int, ...]:
    levels = sorted({each for row in table for each in row} - {0}, reverse=True)
    if len(levels) <= 1:
        return tuple(range(size))
    # One sum ranks the sets: a weaker link costs more than all stronger ones, and links to other GPUs cost least.
    base = size * size + 1
    ties = [sum(row) * (sum(dislikes) + 1) + each for row, each in zip(table, dislikes, strict=True)]
    price = {level: (sum(ties) + 1) * base**rank for rank, level in enumerate(levels)} | {0: 0}
    costs = [[price[each] for each in row] for row in table]
    return (_search if len(table) <= EXACT_UP_TO else _grow)(costs, ties, size)[1]


def _search(costs: list[list[int]], ties: list[int], size: int) -> tuple[int, tuple[int, ...]]:
    best = _grow(costs, ties, size)

    def extend(chosen: tuple[int, ...], cost: int, prices: list[int]) -> None:
        """`prices` are what each GPU would add."""
        nonlocal best
        for position in range(chosen[-1] + 1 if chosen else 0, len(costs) - size + len(chosen) + 1):
            total = cost + prices[position]
            if len(chosen) + 1 == size:
                best = min(best, (total, (*chosen, position)))
            elif total < best[0]:
                extend((*chosen, position), total, list(map(int.__add__, prices, costs[position])))

    extend((), 0, ties)
    return best


def _grow(costs: list[list[int]], ties: list[int], size: int) -> tuple[int, tuple[int, ...]]:
    """Start from each GPU in turn, and always add the cheapest GPU. Return the best of those sets."""

    def grown(position: int) -> tuple[int, tuple[int, ...]]:
        chosen, cost, prices = list[int](), 0, dict(enumerate(ties))
        while len(chosen) < size:
            position = min(prices, key=prices.__getitem__) if chosen else position
            chosen.append(position)
            cost += prices.pop(position)
            prices = {other: price + costs[position][other] for other, price in prices.items()}
        return cost, tuple(sorted(chosen))

    return min(map(grown, range(len(costs))))
