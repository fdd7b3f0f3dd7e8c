"""A request and its staging as one flat JSON object, which is how they are sent and stored."""

from __future__ import annotations

from gpucoord.model.needs import Needs
from gpucoord.model.request import Kind, Request, Staging

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

STORED_AS = {"typed_on": "prefer", "files_on": "staged", "fingerprint": "shape"}
KEYS: dict[type, dict[str, str]] = {
    cls: {STORED_AS.get(name, name): name for name in cls.__annotations__ if name != "needs"}
    for cls in (Needs, Request, Staging)
}


def to_json(request: Request, staging: Staging) -> dict[str, Any]:
    """Leave out each value that is its default, so that a reader need know only the flags that are in use."""
    defaults = _flat(Request(Kind.JOB), Staging()) | {"kind": None, "holder": None}
    return {key: value for key, value in _flat(request, staging).items() if value != defaults[key]}


def from_json(data: dict[str, Any]) -> tuple[Request, Staging]:
    """Raise ValueError if a value has the wrong type. Keys that belong to neither part are ignored."""
    from msgspec import convert  # Everyday commands import this module, and only write.

    def values_of(cls: type) -> dict[str, Any]:
        return {name: data[key] for key, name in KEYS[cls].items() if key in data}

    return convert(values_of(Request) | {"needs": values_of(Needs)}, Request), convert(values_of(Staging), Staging)


def _flat(request: Request, staging: Staging) -> dict[str, Any]:
    parts = request.needs, request, staging
    return {key: getattr(part, name) for part in parts for key, name in KEYS[type(part)].items()}
