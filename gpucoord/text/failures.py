"""The causes of failures in words."""

from __future__ import annotations

from gpucoord.common.strings import commas

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from gpucoord.api.leases import LeaseView

WORDS = {
    "gpu_out_of_memory": "out of GPU memory",
    "host_out_of_memory": "out of RAM",
    "shared_memory_full": "out of shared memory",
    "disk_full": "out of disk space",
    "cuda_error": "CUDA error",
    "nccl_timeout": "NCCL timeout",
    "nccl_error": "NCCL error",
    "peer_lost": "lost contact with another rank",
    "signal": "process killed by a signal",
    "exception": "exception",
}


# These are in the order of Linux's numbers. The module `signal` has other numbers where `gpu` runs on a Mac.
_SIGNAL_NAMES = """
HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ
VTALRM PROF WINCH IO PWR SYS
"""
SIGNALS = {number: f"SIG{name}" for number, name in enumerate(_SIGNAL_NAMES.split(), 1)}


def killed_by(signal: int) -> str:
    return f"killed by signal {signal}" + (f", {SIGNALS[signal]}" if signal in SIGNALS else "")


def in_words(cause: str | None, signal: int | None = None, node: str | None = None) -> str | None:
    """Return None for a signal that ended the command itself, because the lease's own `signal` says more."""
    if not cause or (cause == "signal" and signal):
        return None
    return WORDS.get(cause, cause) + (f" on {node}" if node else "")  # A newer coordinator may know more codes.


def for_table(cause: str | None, signal: int | None) -> str | None:
    """Return the cause for a table's cell. Without one, return the signal that has ended the command."""
    return in_words(cause, signal) or (SIGNALS.get(signal, f"signal {signal}") if signal else None)


def counted(causes: Mapping[str, int]) -> str | None:
    """Return a phrase such as `3 × out of GPU memory, 1 × exception`, with the most frequent first."""
    return commas(f"{causes[code]} × {in_words(code)}" for code in sorted(causes, key=lambda it: -causes[it])) or None


def of_lease(lease: LeaseView) -> str | None:
    if lease["sweep"]:
        return counted(lease["sweep"].get("causes", {})) if lease["ended_at"] else None
    failure = lease.get("failure")
    return failure and in_words(failure["cause"], lease["signal"], failure["node"] if lease["node_count"] > 1 else None)
