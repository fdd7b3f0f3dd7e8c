"""Naming the items of a list that may be long."""

from collections.abc import Sequence

from gpucoord.common.strings import commas


def first_few(items: Sequence[str], most: int) -> str:
    """Return a phrase such as `3, 4, 5 and 12 more`."""
    return commas(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
