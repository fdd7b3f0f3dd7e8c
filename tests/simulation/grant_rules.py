"""What must hold for each grant, at the moment when it reaches the disk."""

from gpucoord.common.units import DAY
from gpucoord.scheduler.plan import FRESH_FOR_MANY_S, FRESH_S
from tests.simulation.node import RAM_MIB

TRANSIT_S = 0.1


def open_bookings(world, at):
    """By id: the GPUs of each booking that is not over. It has none until it begins."""
    query = """SELECT id, coalesce(expires_at, start + json_extract(request, '$.time_s'))
        FROM (SELECT *, json_extract(request, '$.start_at') AS start FROM leases)
        WHERE start AND ended_at IS NULL AND NOT overtime"""
    return {
        number: {uuid for (uuid,) in world.disk.execute("SELECT uuid FROM lease_gpus WHERE lease_id = ?", [number])}
        for number, end in world.disk.execute(query).fetchall()
        if at < end
    }


class Grant:
    def __init__(self, world, number, job, at):
        self._world, self._number, self._job, self._at = world, number, job, at
        self._name, self._needs = f"lease {number}", job.request.needs
        fresh_s = FRESH_S if self._needs.node_count == 1 else FRESH_FOR_MANY_S
        self._known_by = max(job.submitted_at, world.clock.now - fresh_s - TRANSIT_S)
        query = "SELECT sweep, expires_at FROM leases WHERE id = ?"
        self._sweep, self._expires_at = world.disk.execute(query, [number]).fetchone()
        # A booking may begin around its owner's work, and does not hold those GPUs.
        query = "SELECT node, uuid FROM lease_gpus JOIN leases ON id = lease_id WHERE id = ? AND NOT instr(lent, uuid)"
        self._gpus = world.disk.execute(query, [number]).fetchall()
        self._uuids = {uuid for _, uuid in self._gpus}
        query = "SELECT json_extract(value, '$.node') FROM leases, json_each(cpus) WHERE leases.id = ?"
        self._nodes = sorted({name for name, *_ in (*self._gpus, *world.disk.execute(query, [number]))})
        assert self._nodes or job.request.start_at, f"{self._name} is granted nothing"

    def check_gpus(self):
        for name, uuid in self._gpus:
            node, known_by = self._world.nodes[name], self._known_by
            assert node.failed_at.get(uuid, known_by) >= known_by, f"{self._name} is granted the failed {uuid}"
            for work in (work for work in node.work if uuid in work.uuids and work.since < known_by):
                is_sharing = self._needs.share_mib and work.run and work.run.job.request.needs.share_mib
                assert is_sharing, f"{self._name} is granted {uuid} over work that began at {work.since:.3f}"

    def check_ram(self, forced):
        """Work counts with its --mem or with what a fresh reading would show, whichever is more."""
        for name in self._nodes if self._needs.memory_mib else ():
            seen = [work for work in self._world.nodes[name].work if work.since < self._known_by]
            leased = [work.run and work.run.job.token not in forced and work.run.memory_mib for work in seen]
            taken = sum(max(work.ram_mib, mib or 0) for work, mib in zip(seen, leased, strict=True))
            assert taken + self._needs.memory_mib <= RAM_MIB, f"{self._name} is granted RAM that is in use"

    def check_bookings(self, left_booking):
        request, bookings = self._job.request, open_bookings(self._world, self._at)
        if request.start_at:
            assert self._at >= request.start_at, f"booking {self._number} begins early"
        elif self._job.login != "bob":  # All bookings are his.
            assert all(map(self._uuids.isdisjoint, bookings.values())), f"{self._name} is granted another's booking"
        elif request.booking and left_booking.isdisjoint((self._number, self._sweep)):
            assert self._uuids <= bookings.get(request.booking, set()), f"{self._name} starts outside its booking"

    def check_maintenance(self):
        """A booking keeps the time that the maintenance leaves. All else must be expected to end before it."""
        end = self._at if self._job.request.start_at else self._expires_at or self._at + DAY
        for node, uuid, start, until in self._world.disk.execute("SELECT node, uuid, start, until FROM maintenance"):
            is_there = uuid in self._uuids if uuid else node in self._nodes
            is_clear = not (is_there and start < end and self._at < until)
            assert is_clear, f"{self._name} runs into maintenance {'on' if self._uuids else 'without'} a GPU"
