"""Runs a function beside the caller. `concurrent.futures` takes longer to import than these functions take to run."""

from __future__ import annotations

import _thread
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    Result = TypeVar("Result")


def meanwhile(work: Callable[[], Result]) -> Callable[[], Result]:
    """Start the work. Return a function that waits for it, and then returns its result or raises its error."""
    results: list[Result] = []
    errors: list[Exception] = []
    is_running = _thread.allocate_lock()

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:
            errors.append(error)
        is_running.release()

    def wait() -> Result:
        with is_running:
            if errors:
                raise errors[0]
            return results[0]

    is_running.acquire()
    _thread.start_new_thread(run, ())
    return wait
