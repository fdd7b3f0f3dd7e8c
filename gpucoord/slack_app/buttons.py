"""A lease's buttons, and what each of them remembers of the lease.

Slack keeps a message for years. A button names its lease by a digest of the lease's random token, because ids can
repeat after a restore. It also has the lease's terms, so that it acts only on the lease as its message showed it.
"""

import hashlib
import json
from enum import StrEnum
from typing import NamedTuple, Self

from msgspec import convert

from gpucoord.common.units import HOUR, MINUTE
from gpucoord.model.lease import Lease
from gpucoord.model.request import Kind
from gpucoord.slack_app import blocks
from gpucoord.slack_app.blocks import Block

EXTENSION_S = 2.0 * HOUR


class Action(StrEnum):
    """Old messages have these names, so they must stay."""

    KEEP = "keep"
    EXTEND = "extend"
    RELEASE = "release"
    CONFIRM = "confirm_release"
    CANCEL = "cancel_release"


class Ticket(NamedTuple):
    """A button's value. Old messages have it as a list, so a new field goes last and needs a default."""

    lease: str
    digest: str
    attempt: int
    ends: list[float | None]  # all that an extension changes
    made_at: float

    @classmethod
    def of(cls, lease: Lease, now: float) -> Self:
        digest = hashlib.sha256(lease.token.encode()).hexdigest()[:16]
        return cls(lease.label, digest, lease.attempt, [lease.expires_at, lease.kept_until, lease.request.time_s], now)

    @classmethod
    def read(cls, value: str) -> Self | None:
        try:
            return convert(json.loads(value), cls)
        except (ValueError, RecursionError):
            return None


def keeping_s(lease: Lease) -> float:
    """Return what "Still using it" adds. Any extension ends a warning, so a lease that has an end gets the least."""
    return MINUTE if lease.expires_at or lease.request.time_s else HOUR


def for_lease(lease: Lease, now: float, is_asked: bool = False) -> list[Block]:
    """Return the buttons that can do something now. `is_asked` says that the message asks if it is still in use."""
    if lease.is_ending or lease.is_called_off:
        return []
    value, is_reservation = json.dumps(Ticket.of(lease, now)), lease.request.kind is not Kind.JOB
    offered = []
    if lease.holding and (is_asked or is_reservation):
        offered.append(blocks.button("Still using it", Action.KEEP, value, "primary" if is_asked else None))
    if lease.expires_at or lease.request.time_s or (is_reservation and lease.holding):
        offered.append(blocks.button("Extend 2h", Action.EXTEND, value))
    return blocks.row([*offered, blocks.button("Release", Action.RELEASE, value)])


def for_question(lease: Lease, now: float) -> list[Block]:
    value = json.dumps(Ticket.of(lease, now))
    yes = blocks.button("Yes, release it", Action.CONFIRM, value, "danger")
    return blocks.row([yes, blocks.button("No, keep it", Action.CANCEL, value)])
