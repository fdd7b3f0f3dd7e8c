"""The signals of a batch job: those that its owner sends, and the one from --signal before its time limit."""

import contextlib
import os

from gpucoord.node_programs.common import procs
from gpucoord.node_programs.common.files import Run
from gpucoord.node_programs.common.json_types import BatchSignal, JobFile, OrdersFile, SignalOrder
from gpucoord.node_programs.steps.first_node import FirstNode
from gpucoord.node_programs.supervisor.child import Child

SOONEST_S = 30  # Slurm looks at time limits this often, so its jobs have about this long to install their handlers.


class BatchSignals:
    def __init__(self, run: Run, job: JobFile, child: Child) -> None:
        self._child, self._warning = child, job["batch"]["signal"]
        self.steps = FirstNode(run, job, child.env, self.send)
        self._began = procs.uptime()
        self._sent: set[int] = set()
        self._has_warned = False

    def follow(self, orders: OrdersFile) -> None:
        for order in orders.get("signals", ()):
            if order["serial"] not in self._sent:
                self._sent.add(order["serial"])
                self.send(order)
        warning, stop_at = self._warning, orders.get("stop_at")
        if warning and stop_at is not None:
            is_due = procs.uptime() >= warning_time(warning, self._began, stop_at)
            if is_due and not self._has_warned:
                to_script = warning["to_script"]
                self.send({"serial": 0, "number": warning["number"], "to_steps": not to_script, "to_script": to_script})
            self._has_warned = is_due  # After `gpu extend`, it is due again before the new limit.

    def send(self, order: SignalOrder) -> None:
        if order["to_script"] and order["to_steps"]:
            for process in self._child.work():
                with contextlib.suppress(OSError):  # An srun would pass it on, and its tasks would get it twice.
                    if os.getpgid(process.pid) == self._child.pid and process.name != "srun":
                        os.kill(process.pid, order["number"])
        elif order["to_script"]:
            self._child.send_signal(order["number"])
        if order["to_steps"]:
            self.steps.signal_steps(order["number"])


def warning_time(warning: BatchSignal, began: float, stop_at: float) -> float:
    """A signal that is due from the very start would kill the job, or find no task. So it comes a little later."""
    at = stop_at - warning["before_s"]
    return at if at > began else began + min(SOONEST_S, (stop_at - began) / 2)
