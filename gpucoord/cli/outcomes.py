"""Acting on several leases or nodes, so that a failure with one hides nothing about the others."""

from collections.abc import Callable, Mapping, Sequence

from gpucoord.cli.output.json_result import set_result
from gpucoord.common.errors import GpuError, Unreachable


class Outcomes:
    """What has become of each target. With --json this is the command's result, in the order of `targets`."""

    def __init__(self, key: str, targets: Sequence[str]) -> None:
        self._key, self._targets = key, targets
        self._entries: dict[str, Mapping[str, object]] = {}
        self._errors: dict[str, GpuError] = {}
        set_result([])

    def note(self, target: str, entry: Mapping[str, object]) -> None:
        self._entries[target] = {self._key: target, **entry}
        set_result([self._entries[each] for each in self._targets if each in self._entries])

    def attempt(self, target: str, action: Callable[[str], Mapping[str, object]]) -> None:
        """Note what the action returns, or its error. Once the back end is lost, no more is tried."""
        error: GpuError | None = next((each for each in self._errors.values() if isinstance(each, Unreachable)), None)
        if error is None:
            try:
                self.note(target, action(target))
                return
            except GpuError as failure:
                error = failure
        self._errors[target] = error
        self.note(target, {"error": error.as_json()})

    def raise_errors(self) -> None:
        """Raise one error of the first one's kind, which has the messages of all."""
        if not self._errors:
            return
        first = next(iter(self._errors.values()))
        if len(self._targets) == 1:
            raise first
        by_message: dict[str, list[str]] = {}
        for target, error in self._errors.items():
            by_message.setdefault(str(error), []).append(target)
        raise first.reworded("; ".join(f"for {', '.join(some)}: {text}" for text, some in by_message.items()))
