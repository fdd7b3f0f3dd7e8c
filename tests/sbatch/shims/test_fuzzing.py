"""Whatever words a shim gets, it answers or refuses in words, and it acts on nobody else's job."""

import contextlib
import importlib
import io
from unittest.mock import patch

from gpucoord.api import operations as ops
from gpucoord.common.errors import BadRequest, GpuError
from gpucoord.coordinator.views import lease_view, node_view
from gpucoord.model.snapshot import Snapshot
from gpucoord.scheduler.explain.outlook import Outlook
from gpucoord.scheduler.plan import plan
from tests.support.builders import node, queued, running
from tests.support.mutations import damaged_text, refusable, sound_and, words_of

# Each has a part of what it prints or does.
LINES = {
    "squeue -h -j 1,2,3_[1-4:2] -t R,PD -u ann -w n[1-2] -S -i,t -o %.8i|%10j|%T": "       1|job       |RUNNING",
    "squeue --me --start -O jobid:.8,name:5,tres": "       3",
    "sacct -a -S now-2days -E 2099-03-01T12:00 -o JobID%20,State,Elapsed -P --delimiter=; --units=G": "2;RUNNING",
    "sacct -j 1.batch,3 -s R -N n1 -S 03/01/20-12:00 --format=jobid%-9": "\n1         \n",
    "sinfo -N -n n[1,2] -t idle,alloc -o %#N|%.6D|%G": "n1",
    "scancel -v -s USR1 -t RUNNING -w n1 1,2,3_4": "SendSignal 1",
    "scancel --signal=9 --me -n job 1 3": "Release 3",
    "scontrol show hostnames n[01-03,7],big": "n02",
    "scontrol show hostlistsorted n3,n01,n[1-2],big": "n[",
    "scontrol requeue 1,2,3_[1-2]": "Requeue 1",
}


class Team(contextlib.nullcontext):
    """A back end in which ann has the leases 1 and 3, and bob has lease 2."""

    def __init__(self):
        super().__init__(self)
        leases = running(1, "n1", 0), running(2, "n1", 1, account="bob"), queued(3)
        outlook = Outlook(plan(Snapshot((node("n1", ".."),), leases), 9))
        self._leases = [lease_view(lease, outlook) for lease in leases]
        self._nodes = [node_view(each, "nvml", {}) for each in outlook.plan.capacity.snapshot.nodes]

    def call(self, op):
        if isinstance(op, ops.GetStatus):
            return {"you": {"account": "ann", "user": "ann"}, "leases": self._leases, "nodes": self._nodes}
        if isinstance(op, ops.Track):
            raise BadRequest("there is no such lease")
        assert op.lease.partition(".")[0] in ("1", "3")
        return print(type(op).__name__, op.lease)

    def past_leases(self, search):
        return []


@sound_and(damaged_text, LINES)
def test_words_of_a_shim(line):
    command, *words = words_of(line)
    if command not in ("squeue", "sacct", "sinfo", "scancel", "scontrol"):
        return
    module, said, team = importlib.import_module(f"gpucoord.sbatch.shims.{command}"), io.StringIO(), Team()
    with refusable(line, LINES, GpuError, SystemExit), contextlib.redirect_stdout(said):
        args = module.options().read(words)
        with patch("gpucoord.sbatch.shims.scontrol.connect", lambda: team):
            module.run(args) if command == "scontrol" else module.run(args, team)
        assert LINES.get(line, "") in said.getvalue()
