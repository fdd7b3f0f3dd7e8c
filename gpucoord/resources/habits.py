"""Which GPUs people habitually start work on by hand. Leases keep off those, because that work would land on them."""

from collections.abc import Iterable, Mapping

from gpucoord.common.units import DAY
from gpucoord.model.snapshot import Snapshot
from gpucoord.model.use.past_use import HandStarts
from gpucoord.resources.trespass import Trouble, find_incidents

HALF_LIFE_S = 14 * DAY
HABITUAL = 2  # Fewer starts than this may be chance. One trespass counts this much, because it has done harm.
MOST = 10  # A loop of short scripts counts no more than this, so it is forgotten in six weeks.
FORGOTTEN = 0.1


def count_now(starts: HandStarts, now: float) -> float:
    return float(starts.count * 0.5 ** (max(0.0, now - starts.at) / HALF_LIFE_S))


def with_more(known: Mapping[str, HandStarts], more: Mapping[str, int], now: float) -> dict[str, HandStarts]:
    """Return the counts by UUID after these starts. GPUs whose starts are long ago are left out."""
    counts = {uuid: count_now(starts, now) for uuid, starts in known.items()}
    counts |= {uuid: min(MOST, counts.get(uuid, 0) + number) for uuid, number in more.items()}
    return {uuid: HandStarts(count, now) for uuid, count in counts.items() if count >= FORGOTTEN}


def strengths(known: Mapping[str, HandStarts], first_gpus: Iterable[str], now: float) -> dict[str, int]:
    """Return how strongly leases should avoid each GPU, by UUID. `first_gpus` has each node's GPU 0."""
    counts = {uuid: round(count_now(starts, now)) for uuid, starts in known.items()}
    habits = {uuid: count for uuid, count in counts.items() if count >= HABITUAL}
    # A program that is told nothing takes GPU 0. So where people start work by hand at all, every GPU 0 is at risk.
    return habits | {uuid: habits.get(uuid, 0) + 1 for uuid in first_gpus} if habits else {}


class StartSpotter:
    """Compares readings, to find the moments at which somebody begins to use a GPU without a lease."""

    def __init__(self) -> None:
        self._users: dict[str, set[str | None]] = {}  # by UUID, who had work there in the last reading

    def new_starts(self, snapshot: Snapshot, now: float) -> dict[str, int]:
        """Return what each GPU's count should grow by. Work that was there at the first reading is no start."""
        arrivals: dict[tuple[str, int], tuple[str, set[str | None]]] = {}
        for node in snapshot.nodes:
            for gpu in (gpu for gpu in node.gpus if gpu.empty or gpu.work):
                users = {process.user for process in gpu.work}
                before, self._users[gpu.uuid] = self._users.get(gpu.uuid, users), users
                newcomers = {process.user for process in gpu.work if not process.token} - before
                if newcomers and not node.outdated:  # An outdated reading may show a lease that has just ended.
                    arrivals[node.name, gpu.index] = gpu.uuid, newcomers
        if not arrivals:
            return {}
        holders = snapshot.holders()
        starts = {uuid: 1 for uuid, _ in arrivals.values() if uuid not in holders}
        for incident in find_incidents(snapshot, now):
            uuid, newcomers = arrivals.get((incident.node, incident.index), ("", set()))
            if incident.kind is Trouble.TRESPASS and incident.process.user in newcomers:
                starts[uuid] = HABITUAL
        return starts
