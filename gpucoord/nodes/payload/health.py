"""What can be wrong with a GPU, in the words that both ways of reading it use."""

from __future__ import annotations

LOST = "fallen off the bus; reboot the node"
NEEDS_RESET = "needs a reset (nvidia-smi -r) or a reboot"
MEMORY_ERRORS = "uncorrectable memory errors; reset it"
WORN_OUT = "its memory cannot be repaired; replace it"
PROHIBITED = "its compute mode is Prohibited"
UNSUPPORTED = "not supported"


class DriverError(Exception):
    """No reading of this node can be had."""


def blindness(memory: str | None, processes: str | None) -> str | None:
    """Why work could go unseen, given why each of the two could not be read.

    Some cards never report one of them, and the other is then enough. A failure of either is not.
    """
    if memory not in (None, UNSUPPORTED):
        return f"cannot read its memory: {memory}"
    if processes not in (None, UNSUPPORTED):
        return f"cannot list its processes: {processes}"
    return "it reports neither memory nor processes" if memory and processes else None
